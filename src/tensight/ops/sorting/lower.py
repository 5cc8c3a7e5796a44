"""The primitives that sort and partition, and their choice of method.

Short slices are sorted by counting ranks. On the CPU the rest go to NumPy. A GPU sorts those that fit a workgroup by a
bitonic network, and longer ones by radix.
"""

from functools import partial
from typing import NamedTuple

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms import ordering
from tensight.algorithms.bitonic_select import SortOrder
from tensight.algorithms.copy import contiguous, contiguous_as, copy
from tensight.algorithms.map.schedule import map_into
from tensight.algorithms.views import axis_last, reshaped
from tensight.array import Array, call_library, empty, launch
from tensight.array.dtypes import fitted
from tensight.graph import primitive
from tensight.ops.sorting.kernels import any_rank, cpu_numpy
from tensight.ops.sorting.kernels.gpu_radix import radix_sort
from tensight.ops.sorting.topk import sorted_top

_MAX_RANKED_LENGTH = {"cpu": 32, "cuda": 32, "webgpu": 128}
_MIN_RANKED_SLICES = 128  # on the CPU, NumPy sorts fewer in no time, with no kernel to compile
# One launch compares so many pairs sooner than any sort ends.
_MAX_RANKED_PAIRS = {"cuda": 1 << 27, "webgpu": 1 << 23}
_MAX_NETWORK_LENGTH = {"cuda": 4096, "webgpu": 512}


def _suits_rank_sort(array: Array, axis: int, gives_indices: bool = False) -> bool:
    length, kind = array.shape[axis], array.device.kind
    if kind != "cpu":
        # A bitonic network is one launch too, so it takes over sooner than the radix sort's dozen.
        most_pairs = _MAX_RANKED_PAIRS[kind] // (4 if length <= _MAX_NETWORK_LENGTH[kind] else 1)
        return length <= _MAX_RANKED_LENGTH[kind] or array.size * length <= most_pairs
    most = any_rank.MAX_CPU_LENGTH if gives_indices else _MAX_RANKED_LENGTH[kind]  # NumPy's argsort is slower
    return length <= most and array.size >= _MIN_RANKED_SLICES * length


def suits_numpy(array: Array, axis: int) -> bool:
    return array.device.kind == "cpu" and array.size > 0 and not _suits_rank_sort(array, axis)


def _as_matrix(array: Array) -> Array:
    return reshaped(array, (array.size // array.shape[-1], array.shape[-1]))


def numpy_copy(array: Array) -> Array:
    """A contiguous matrix for NumPy to reorder. It sorts half precision slowly or wrongly, so that is widened."""
    return _as_matrix(copy(array, k.register_type(array.dtype) if k.is_float(array.dtype) else None))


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
    order = SortOrder(array.dtype, descending)
    if _suits_rank_sort(array, axis, gives_indices):
        any_rank.rank_sort(
            out := empty(array.shape, dtype, device), contiguous(array), axis, order, gives_indices
        )
        return out
    if device.target.is_gpu and length <= _MAX_NETWORK_LENGTH[device.kind]:
        return sorted_top(array, [], length, axis, order)[gives_indices]
    moved, back = axis_last("sort", array, axis)
    if device.target.is_gpu:
        rows = radix_sort(_as_matrix(contiguous(moved)), descending, gives_indices)
    elif gives_indices:
        keys = empty(moved.shape, ordering.key_type(array.dtype), device)
        map_into([keys], _ToKey(descending), [moved])
        call_library(
            cpu_numpy.argsort, rows := _as_matrix(empty(moved.shape, dtype, device)), _as_matrix(keys)
        )
    elif moved.is_contiguous and not descending and not (k.is_float(dtype) and dtype.itemsize == 2):
        # Each thread copies its own rows. After a kernel's copy, the pool's threads would spin on their cores.
        call_library(
            cpu_numpy.sort_copy, rows := _as_matrix(empty(moved.shape, dtype, device)), _as_matrix(moved)
        )
    else:
        step = -1 if descending else 1  # reversed before and after, so that equal values keep their order
        call_library(cpu_numpy.sort, rows := numpy_copy(moved[..., ::step]))
        rows = rows[:, ::step]
    return contiguous_as(reshaped(rows, moved.shape).permuted(back), dtype)


@primitive
def partition_along(array: Array, axis: int, ranks: tuple[int, ...], gives_indices: bool) -> Array:
    """As `sort_along`, but only the elements at `ranks` need be in their places."""
    if not suits_numpy(array, axis) or not ranks:
        return sort_along(array, axis, False, gives_indices)
    moved, back = axis_last("partition", array, axis)
    rows = values = numpy_copy(moved)
    if gives_indices:
        rows = empty(values.shape, k.i64, array.device)
        call_library(symbolic.deferred(partial, cpu_numpy.argpartition, ranks), rows, values)
    else:
        call_library(symbolic.deferred(partial, cpu_numpy.partition, ranks), rows)
    return contiguous_as(reshaped(rows, moved.shape).permuted(back), k.i64 if gives_indices else array.dtype)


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
