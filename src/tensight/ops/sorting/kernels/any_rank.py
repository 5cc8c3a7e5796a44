"""A stable sort of short slices: each element counts those that come before it, and is written at that rank.

The work is quadratic, but it has no exchanges and no branches on the data, and one kernel serves every length.
"""

import math
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms import ordering
from tensight.algorithms.bitonic_select import SortOrder
from tensight.array import Array, launch

MAX_CPU_LENGTH = 64
_GPU_WORKGROUP = 128
_MAX_PER_THREAD = 256  # for longer slices, 32 GPU threads share the counting for each element


class _RankSort(NamedTuple):
    """Contiguous arrays of shape (any, `length`, `stride`), whose slices lie along the middle axis."""

    out: Any
    source: Any
    length: Any
    stride: Any
    """Both are `k.Divisor`s."""


@k.kernel()
def _cpu_rank_sort(given: _RankSort, *, order: SortOrder, gives_indices: bool) -> None:
    """A lane takes a slice, so that each comparison of two elements serves a whole vector of slices."""
    length, stride, key_type = given.length.size, given.stride.size, ordering.key_type(order.dtype)
    outer, inner = given.stride.divide(k.position()[0])
    start, keys = outer * length * stride + inner, k.local(MAX_CPU_LENGTH, key_type)
    values = k.local(MAX_CPU_LENGTH, k.register_type(order.dtype))
    for at in k.loop(0, length):
        values[at] = value = given.source[start + at * stride]
        keys[at] = order.key(value)
    for at in k.loop(0, length):
        key, rank = keys[at], k.var(at, key_type)
        for other in k.loop(0, at):
            rank.set(rank - (keys[other] < key).to(rank.dtype))
        for other in k.loop(at + 1, length):
            rank.set(rank + (keys[other] > key).to(rank.dtype))
        given.out[start + rank.to(at.dtype) * stride] = at if gives_indices else values[at]


@k.kernel(block=(_GPU_WORKGROUP, 1), padded=True)
def _gpu_rank_sort(
    given: _RankSort, size: k.Value, *, order: SortOrder, gives_indices: bool, threads: int
) -> None:
    """A group of `threads` takes an element. Spare groups redo the last one, so that all reach the reduction."""
    x, length, stride = k.position()[0], given.length.size, given.stride.size
    element = k.minimum(x // threads, size - 1)
    _, at = given.length.divide(given.stride.divide(element)[0])
    start, value, count = element - at * stride, given.source[element], k.var(0, k.i32)
    key = order.key(value)
    for other in k.loop(x & threads - 1, length, threads):
        other_key = order.key(given.source[start + other * stride])
        count.set(count + ((other_key > key) | (other_key == key) & (other < at)).to(k.i32))
    (rank,) = k.workgroup.reduce(lambda a, b: [a[0] + b[0]], [count.get()], threads)
    with k.if_(x == element * threads):
        given.out[start + rank * stride] = at if gives_indices else value


def rank_sort(out: Array, source: Array, axis: int, order: SortOrder, gives_indices: bool) -> None:
    """Both arrays are contiguous."""
    length, size = source.shape[axis], source.size
    given = _RankSort(out, source, k.divisor(length), k.divisor(math.prod(source.shape[axis + 1 :])))
    if not source.device.target.is_gpu:
        launch(_cpu_rank_sort, size // length, given, order=order, gives_indices=gives_indices)
        return
    threads = 1 if length <= _MAX_PER_THREAD else k.WARP
    launch(
        _gpu_rank_sort, size * threads, given, size, work=size * length,
        order=order, gives_indices=gives_indices, threads=threads,
    )  # fmt: skip
