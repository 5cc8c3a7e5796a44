"""What the kernels that give a GPU workgroup to each matrix have in common."""

from collections.abc import Sequence

from tensight import kernel as k

ORDER_STEP = 4
"""A matrix's order is compiled in, rounded up to a multiple of this."""
SHARED_BYTES = {"cuda": 48 << 10, "webgpu": 16 << 10}


def odd_pitch(length: int, dtype: k.DType) -> int:
    """For rows in shared memory: an odd number of whole vectors, which spreads the banks."""
    vector = 16 // dtype.itemsize
    return (length // vector | 1) * vector


def pick(values: Sequence[k.Value], index: k.Value) -> k.Value:
    """`values[index]` by a tree of selects. Indexing would move the values from registers to memory."""
    level, bit = list(values), 1
    while len(level) > 1:
        odd = index & bit != 0
        pairs = [k.where(odd, second, first) for first, second in zip(level[::2], level[1::2], strict=False)]
        level, bit = pairs + level[2 * len(pairs) :], 2 * bit
    return level[0]


def total(values: Sequence[k.Value]) -> k.Value:
    """A sum in four strands, which wait less for each other and round less."""
    return k.add_up(k.add_up(values[strand::4]) for strand in range(min(4, len(values))))


def subtract(held: Sequence[k.Var], direction: Sequence[k.Value], amount: k.Value) -> None:
    for entry, part in zip(held, direction, strict=True):
        entry.set(entry - part * amount)
