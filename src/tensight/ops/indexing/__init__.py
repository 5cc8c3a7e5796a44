"""`take`, indexing by integer arrays and masks, and assignment. `Array` itself handles integers and slices."""

from tensight.ops.indexing.assignment import assign, store, update
from tensight.ops.indexing.reading import pick, take

__all__ = ["assign", "pick", "store", "take", "update"]
