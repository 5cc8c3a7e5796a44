"""`top_k`, in up to three stages.

1. For a large k on a long axis, threshold select drops most elements, without sorting those that it keeps.
2. Bitonic select gives the sorted top k of each segment of what is left.
3. If there are several segments, a merge sort joins their results in pairs, and keeps only k of each pair.
"""

import math
from typing import Any, Generic, NamedTuple

from numpy.lib.array_utils import normalize_axis_index

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms import axis_slices
from tensight.algorithms.axis_slices import SliceGroup
from tensight.algorithms.bitonic_select import INDEX_BITS, SortOrder, bitonic_select
from tensight.algorithms.copy import contiguous, copy
from tensight.algorithms.rounding import power_of_two, round_up
from tensight.algorithms.threshold_select import max_segment_length, threshold_select
from tensight.algorithms.views import axis_last
from tensight.array import Array, empty, launch, operands
from tensight.array.dtypes import fitted
from tensight.array.typing import ArrayT, HostData
from tensight.graph import operation, primitive

_MAX_PER_THREAD = {"cpu": 256, "cuda": 16, "webgpu": 8}  # the entries of a bitonic list that one thread holds
_MAX_LIST_THREADS = 256  # on CUDA, the threads that one bitonic list is spread over
# Bitonic select is faster without a threshold select before it if k is this small, by the bytes of an element, or if
# the axis is this short.
_SMALL_K = {1: 64, 2: 64, 4: 24, 8: 8}
_SHORT_AXIS = 512


class TopK(NamedTuple, Generic[ArrayT]):
    """What `top_k` returns. Both arrays have the input's shape, with `k` as the size of the axis."""

    values: ArrayT
    indices: ArrayT
    """Where the values are along the axis: int64, or int32 on a device without it."""


class _SortedRuns(NamedTuple):
    """Rows of `length` values and indices, in sorted runs of `run`. The last run of a row may be shorter."""

    values: Any
    indices: Any
    length: Any
    run: Any


@k.kernel(block=(32, 4))
def _merge_sorted_runs(out: _SortedRuns, given: _SortedRuns, *, order: SortOrder) -> None:
    """Merge runs in pairs. Each element finds its rank in the other run by bisection, and so its merged position."""
    x, row = k.position()
    start, number = row * given.length, x // given.run
    value, other = given.values[start + x], k.minimum((number ^ 1) * given.run, given.length)
    key, low, high = order.key(value), k.var(other), k.var(k.minimum(other + given.run, given.length))
    with k.while_(lambda: low < high):
        middle = low + (high - low >> 1)
        other_key = order.key(given.values[start + middle])
        comes_first = (other_key > key) | (other_key == key) & (middle < x)
        low.set(k.where(comes_first, middle + 1, low))
        high.set(k.where(comes_first, high, middle))
    rank = x - number * given.run + low - other
    with k.if_(rank < out.run):
        to = row * out.length + (number >> 1) * out.run + rank
        out.values[to], out.indices[to] = value, given.indices[start + x]


class _BitonicSchedule(NamedTuple):
    group: SliceGroup
    list_length: int
    per_thread: int
    """The entries of the list that each thread holds."""
    segment_length: int


def _schedule(source: Array, axis: int, wanted: int) -> _BitonicSchedule:
    device, length = source.device, source.shape[axis]
    target, slices = device.target, source.size // length
    is_innermost = axis_slices.innermost_axis(source) == axis
    max_per_thread, subgroup = _MAX_PER_THREAD[device.kind], 1 if device.kind == "webgpu" else target.lanes
    max_list_threads = _MAX_LIST_THREADS if device.kind == "cuda" else subgroup
    # Even for one result the list has a few entries, so that several loads are in flight.
    list_length = min(power_of_two(max(wanted, min(length // 64, 4))), max_per_thread * max_list_threads)
    if target.is_gpu:
        # Enough threads to keep the device busy and to coalesce loads, so long as each has several blocks to read.
        to_fill = axis_slices.threads_to_fill(device, slices)
        threads = min(max(to_fill, 8 * is_innermost), power_of_two(length // max(4 * list_length, 8)))
        threads = max(min(max(threads, list_length // 8), subgroup), list_length // max_per_thread)
    else:
        if is_innermost:
            lanes_share_slice = length > axis_slices.SHORT_SLICE
        else:
            lanes_share_slice = axis_slices.adjacent_slices(source, axis) <= 4 and length >= 32
        threads = target.lanes if lanes_share_slice or list_length > max_per_thread else 1
    if list_length < wanted:  # a segment is one list, which is only sorted: nothing is dropped
        per_thread, segment_length = list_length // threads, list_length
    else:
        per_thread = list_length
        if threads > 1:
            per_thread = max(
                list_length // threads, min(list_length, 8, power_of_two(length // threads // 2))
            )
        # Each group's share of the elements if the device is just full, but at least several blocks.
        share, block = source.size * threads // (device.parallelism * target.lanes), per_thread * threads
        segment_length = min(round_up(max(share, 8 * block, 16 * threads), block), 1 << INDEX_BITS)
    spacing = 1 if is_innermost or not target.is_gpu else max(k.WARP // threads, 1)
    return _BitonicSchedule(SliceGroup(threads, 1, spacing), list_length, per_thread, segment_length)


@primitive
def _top_k(array: Array, wanted: int, axis: int, largest: bool) -> tuple[Array, Array]:
    axis, device = normalize_axis_index(axis, array.ndim, "top_k"), array.device
    length, order = array.shape[axis], SortOrder(array.dtype, largest)
    if not 0 <= wanted <= length < 2**31:
        raise ValueError(
            f"top_k: k={wanted} is out of range for axis {axis} of shape {array.shape}"
            if length < 2**31
            else f"top_k: axis {axis} of shape {array.shape} has 2**31 elements or more"
        )
    shape, index_type = (*array.shape[:axis], wanted, *array.shape[axis + 1 :]), fitted(k.i64, device)
    if 0 in shape:
        return empty(shape, array.dtype, device), empty(shape, index_type, device)
    (rows, back), origins = axis_last("top_k", array, axis), list[Array]()
    while _suits_threshold_select(rows, wanted):
        source = rows if abs(rows.strides[-1]) <= 2 else contiguous(rows)
        rows, *origins = threshold_select(source, origins, wanted, order)
    if not origins:
        return sorted_top(array, [], wanted, axis, order)
    values, indices = sorted_top(rows, origins, wanted, array.ndim - 1, order)
    return contiguous(values.permuted(back)), contiguous(indices.permuted(back))


def _suits_threshold_select(rows: Array, wanted: int) -> bool:
    is_long = rows.shape[-1] > max(power_of_two(wanted), _SHORT_AXIS)
    return is_long and _SMALL_K[rows.dtype.itemsize] < wanted <= max_segment_length(rows) // 4


def sorted_top(
    array: Array, origins: list[Array], wanted: int, axis: int, order: SortOrder
) -> tuple[Array, Array]:
    """Stages 2 and 3. `origins` is empty, or holds the original indices of the elements that stage 1 kept."""
    length, device, index_type = array.shape[axis], array.device, fitted(k.i64, array.device)
    group, list_length, per_thread, segment_length = _schedule(array, axis, wanted)
    moved, back = axis_last("top_k", array, axis)

    def allocate_runs(total: int, every: int, run: int) -> _SortedRuns:
        """Memory for the top `run` of each `every` elements, in rows that had `total`."""
        size = total // every * run + min(total % every, run)
        shape = (*moved.shape[:-1], size)
        values = empty(shape, array.dtype, device)
        return _SortedRuns(values, empty(shape, index_type if size == run else k.i32, device), size, run)

    runs = allocate_runs(length, segment_length, min(wanted, segment_length))
    if length <= segment_length:
        shape = (*array.shape[:axis], wanted, *array.shape[axis + 1 :])
        found = [empty(shape, dtype, device) for dtype in (array.dtype, index_type)]
    else:
        found = [x.permuted(back) for x in runs[:2]]
    axis_slices.launch_per_slice(
        bitonic_select, group, [array, *found, *origins], axis, runs.run,
        segment_length=segment_length, order=order, length=list_length, per_thread=per_thread,
        is_one_block=min(length, segment_length) <= per_thread * group.threads,
    )  # fmt: skip
    while runs.length > runs.run:
        merged = allocate_runs(runs.length, 2 * runs.run, min(2 * runs.run, wanted))
        launch(_merge_sorted_runs, (runs.length, array.size // length), merged, runs, order=order)
        runs, found = merged, [x.permuted(back) for x in merged[:2]]
    return contiguous(found[0]), contiguous(found[1])


@k.kernel()
def _pad_scores(
    padded: k.Ref, total: k.Ref, values: k.Ref, length: k.Ref, capacity: k.Value, wanted: k.Value
) -> None:
    x, count = k.position()[0], k.minimum(length[0], capacity)
    padded[x] = k.where(x < count, values.load(x, x < count), -math.inf)
    with k.if_(x == 0):
        total[0] = k.minimum(count, wanted)


def top_indices(values: Array, length: Array, wanted: int, total: Array) -> Array:
    """The indices, in ascending order, of the `wanted` largest among the first `length[0]` float32 values.

    Ties go to the lowest index. `total[0]` gets their count, and the rest of the result is padding.
    """
    # A power of two, so that all capacities share a few compiled kernels.
    size, order = power_of_two(values.shape[0]), SortOrder(k.f32, True)
    scores, wanted = empty((size,), k.f32, values.device), min(wanted, size)
    launch(_pad_scores, size, scores, total, values, length, values.shape[0], wanted)
    if size > max_segment_length(scores) < 2 * wanted:  # each pass of threshold select would drop too little
        _, best = sorted_top(scores, [], wanted, 0, order)
        return copy(sorted_top(best, [], wanted, 0, SortOrder(best.dtype, False))[0], k.i32)
    scores, indices = threshold_select(scores, [], wanted, order)
    while scores.shape[0] > wanted:
        scores, indices = threshold_select(scores, [indices], wanted, order)
    return indices


@operation
def top_k(x: ArrayT | HostData, k: int, axis: int = -1, *, largest: bool = True) -> TopK[ArrayT]:
    """The `k` largest or smallest values along an axis, in order, and their indices.

    Ties go to the lowest index, and NaN counts as larger than any number.

    Args:
        x: An array.
        k: How many to keep, from 0 to the size of the axis.
        axis: The axis to search.
        largest: True for the largest in descending order, or False for the smallest in ascending order.

    Returns:
        A `TopK` of `values` and `indices`.

    >>> ts.top_k([3, 9, 9, 5], 3)
    TopK(values=array([9, 9, 5]), indices=array([1, 2, 3]))
    """
    (array,), restore = operands("top_k", x)
    return TopK(*map(restore, _top_k(array, symbolic.index(k), symbolic.index(axis), bool(largest))))
