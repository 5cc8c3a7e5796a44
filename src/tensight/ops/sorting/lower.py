"""The primitives that sort and select, and their choice of method.

Short slices go through a bitonic network in registers. Long ones go to a radix sort on a GPU, and to NumPy on the CPU.
"""

from functools import partial
from typing import NamedTuple

from tensight import kernel as k
from tensight.algorithms import ordering, threshold_select
from tensight.algorithms.bitonic_select import SortOrder
from tensight.algorithms.copy import IndexLookup, contiguous, copy, gather
from tensight.algorithms.map.schedule import map_into
from tensight.algorithms.views import axis_last, broadcast, reshaped
from tensight.array import Array, call_library, empty, launch
from tensight.array.dtypes import fitted
from tensight.graph import primitive
from tensight.ops.sorting.kernels import cpu_numpy
from tensight.ops.sorting.kernels.gpu_radix import radix_sort
from tensight.ops.sorting.topk import sorted_top

_MAX_NETWORK_LENGTH = {"cpu": 32, "cuda": 4096, "webgpu": 512}
_MIN_NETWORK_SIZE = 2048  # on the CPU, NumPy sorts fewer elements in no time, with no kernel to compile
_MAX_MERGED_SIZE = 1 << 16  # on CUDA, a network and merges take fewer launches than a radix sort
_MIN_THRESHOLD_LENGTH = 256  # on a GPU, from which counting finds a rank sooner than sorting
_MAX_THRESHOLD_RANKS = 4


def _suits_network(array: Array, axis: int) -> bool:
    is_short, kind = array.shape[axis] <= _MAX_NETWORK_LENGTH[array.device.kind], array.device.kind
    if kind == "cpu":
        return is_short and array.size >= _MIN_NETWORK_SIZE
    return is_short or (kind == "cuda" and array.size <= _MAX_MERGED_SIZE)


def _suits_numpy(array: Array, axis: int) -> bool:
    return array.device.kind == "cpu" and array.size > 0 and not _suits_network(array, axis)


def _as_matrix(array: Array) -> Array:
    return reshaped(array, (array.size // array.shape[-1], array.shape[-1]))


def _numpy_copy(array: Array) -> Array:
    """A contiguous matrix for NumPy to reorder. It sorts half precision slowly or wrongly, so that is widened."""
    return _as_matrix(copy(array, k.register_type(array.dtype) if k.is_float(array.dtype) else None))


def _converted(array: Array, dtype: k.DType) -> Array:
    return contiguous(array) if array.dtype == dtype else copy(array, dtype)


class _ToKey(NamedTuple):
    descending: bool

    def __call__(self, value: k.Value) -> list[k.Value]:
        return [SortOrder(value.dtype, not self.descending).key(value)]


@primitive
def sort_along(array: Array, axis: int, descending: bool = False, gives_indices: bool = False) -> Array:
    """The sorted values, or the indices of a stable sort. NaN is the greatest value. `axis` is not negative."""
    device, length = array.device, array.shape[axis]
    dtype = fitted(k.i64, device) if gives_indices else array.dtype
    if length >= 2**31 - 2**20:
        raise ValueError(f"sort: axis {axis} of shape {array.shape} is too long for 32-bit indices")
    if not array.size:
        return empty(array.shape, dtype, device)
    if _suits_network(array, axis):
        return sorted_top(array, [], length, axis, SortOrder(array.dtype, descending))[gives_indices]
    moved, back = axis_last("sort", array, axis)
    if device.target.is_gpu:
        rows = radix_sort(_as_matrix(contiguous(moved)), descending, gives_indices)
    elif gives_indices:
        keys = empty(moved.shape, ordering.key_type(array.dtype), device)
        map_into([keys], _ToKey(descending), [moved])
        call_library(
            cpu_numpy.argsort, rows := _as_matrix(empty(moved.shape, dtype, device)), _as_matrix(keys)
        )
    else:
        call_library(cpu_numpy.sort, rows := _numpy_copy(moved))
        rows = rows[:, ::-1] if descending else rows
    return _converted(reshaped(rows, moved.shape).permuted(back), dtype)


@primitive
def partition_along(array: Array, axis: int, ranks: tuple[int, ...], gives_indices: bool) -> Array:
    """As `sort_along`, but only the elements at `ranks`, which ascend, need be in their places."""
    if not _suits_numpy(array, axis) or not ranks:
        return sort_along(array, axis, False, gives_indices)
    moved, back = axis_last("partition", array, axis)
    rows = values = _numpy_copy(moved)
    if gives_indices:
        rows = empty(values.shape, k.i64, array.device)
        call_library(partial(cpu_numpy.argpartition, ranks=ranks), rows, values)
    else:
        call_library(partial(cpu_numpy.partition, ranks=ranks), rows)
    return _converted(reshaped(rows, moved.shape).permuted(back), k.i64 if gives_indices else array.dtype)


@primitive
def gather_along(array: Array, indices: Array, axis: int) -> Array:
    """`take_along_axis`, with indices that are clipped."""
    taken = empty(indices.shape, array.dtype, array.device)
    strides = [0 if number == axis else stride for number, stride in enumerate(array.strides)]
    gather(taken, array, strides, [(indices, axis)], IndexLookup(from_end=False))
    return taken


@primitive
def order_statistics(rows: Array, ranks: Array) -> tuple[Array, Array]:
    """The values that each row would have, if it were sorted, at its int32 `ranks` and just after them.

    `ranks` broadcasts to one row for each of `rows`. After the last rank, the value is the last again.
    """
    (count, length), device = rows.shape, rows.device
    ranks = broadcast("quantile", ranks, (count, ranks.shape[1]))
    if not ranks.size:
        return empty(ranks.shape, rows.dtype, device), empty(ranks.shape, rows.dtype, device)
    is_mid_length = _MIN_THRESHOLD_LENGTH <= length <= threshold_select.max_segment_length(rows)
    if device.target.is_gpu and is_mid_length and ranks.shape[1] <= _MAX_THRESHOLD_RANKS:
        return threshold_select.select_ranks(contiguous(rows), ranks)
    if _suits_numpy(rows, 1):
        call_library(cpu_numpy.partition_at_pairs, ordered := _numpy_copy(rows), ranks)
    else:
        ordered = sort_along(rows, 1)
    next_ones = ordered[:, 1:] if length > 1 else ordered
    lower, upper = (_converted(gather_along(each, ranks, 1), rows.dtype) for each in (ordered, next_ones))
    return lower, upper


@k.kernel()
def _unsort(out: k.Ref, values: k.Ref, order: k.Ref) -> None:
    x, _ = k.position()
    out[order[x]] = values[x]


@primitive
def unsorted(values: Array, order: Array) -> Array:
    """The 1-D array that gives `values` when it is indexed by the permutation `order`."""
    out = empty(values.shape, values.dtype, values.device)
    launch(_unsort, out.size, out, contiguous(values), contiguous(order))
    return out
