"""Arrays, and launching kernels on them."""

from tensight.array.core import Array, from_host
from tensight.array.interop.kinds import asarray, on, operands
from tensight.array.launching import call_library, empty, launch
from tensight.array.replay import fetched, replayed
from tensight.array.shortcut import shortcut

__all__ = [
    "Array",
    "asarray",
    "call_library",
    "empty",
    "fetched",
    "from_host",
    "launch",
    "on",
    "operands",
    "replayed",
    "shortcut",
]
