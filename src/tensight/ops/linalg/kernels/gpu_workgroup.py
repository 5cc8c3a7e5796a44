"""Limits and helpers for the GPU kernels in which several threads work on one matrix."""

from collections.abc import Sequence

from tensight import kernel as k
from tensight.ops.linalg.batches import VECTOR_BYTES

SIZE_STEP = 4
"""A matrix's size is compiled in, rounded up to a multiple of this so that nearby sizes share a kernel."""
SHARED_BYTES = {"cuda": 48 << 10, "webgpu": 16 << 10}
"""The shared memory that a workgroup can count on."""


def odd_pitch(length: int, dtype: k.DType) -> int:
    """The pitch for rows of this length in shared memory: an odd number of vectors, which avoids bank conflicts."""
    vector = VECTOR_BYTES // dtype.itemsize
    return (length // vector | 1) * vector


def select_by_index(values: Sequence[k.Value], index: k.Value) -> k.Value:
    """`values[index]` by a tree of selects. Indexing would move the values from registers to memory."""
    level, bit = list(values), 1
    while len(level) > 1:
        odd = index & bit != 0
        pairs = [k.where(odd, second, first) for first, second in zip(level[::2], level[1::2], strict=False)]
        level, bit = pairs + level[2 * len(pairs) :], 2 * bit
    return level[0]


def interleaved_sum(values: Sequence[k.Value]) -> k.Value:
    """A sum with four accumulators, which shortens the chain of dependent additions and rounds less."""
    return k.add_up(k.add_up(values[first::4]) for first in range(min(4, len(values))))
