"""Loading and storing consecutive elements by the widest vector accesses that their alignment allows."""

from collections.abc import Sequence

from tensight import kernel as k
from tensight import symbolic
from tensight.ops.linalg.batches import VECTOR_BYTES


def vector_width(memory: k.Ref, count: int, aligned: bool) -> int:
    """The elements per access for `count` consecutive ones. `aligned` says whether the array starts on a vector."""
    return symbolic.gcd(count, VECTOR_BYTES // memory.dtype.itemsize) if aligned else 1


def load_consecutive(
    memory: k.Ref, start: k.Operand, count: int, aligned: bool = True, mask: k.Value | None = None
) -> list[k.Value]:
    """`count` elements from `start`, which must be a multiple of their `vector_width`."""
    width = vector_width(memory, count, aligned)
    return [
        part
        for at in range(0, count, width)
        for part in memory.load_wide(start + at, width, aligned=True, mask=mask)
    ]


def store_consecutive(
    memory: k.Ref, start: k.Operand, values: Sequence[k.Value], aligned: bool = True
) -> None:
    """The counterpart of `load_consecutive`."""
    width = vector_width(memory, len(values), aligned)
    for at in range(0, len(values), width):
        memory.store_wide(start + at, values[at : at + width], aligned=True)
