"""Distinct values and set operations. All but `isin` wait for the device, to size their results.

Values are sorted, except for many integers of a narrow range, such as labels, which are counted.
"""

import math
from itertools import compress
from typing import Any, Generic, NamedTuple

from tensight import kernel as k
from tensight.algorithms.copy import copy
from tensight.algorithms.rounding import power_of_two
from tensight.algorithms.views import axis_last, reshaped
from tensight.array import Array, from_host, limits
from tensight.array.docstrings import as_in_numpy
from tensight.array.dtypes import fitted, result_type
from tensight.array.recording import recording
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.graph import differentiable
from tensight.ops.elementwise.api import apply
from tensight.ops.indexing import take
from tensight.ops.indexing.indices import masked
from tensight.ops.indexing.reading import gathered_along
from tensight.ops.indexing.scatter import segment_sum
from tensight.ops.reduction.api import reduced
from tensight.ops.reduction.cumsum import cumsum
from tensight.ops.shape.creation import arange, full
from tensight.ops.shape.joining import concatenate
from tensight.ops.sorting.lower import sort_along, unsorted
from tensight.ops.sorting.search import binary_search
from tensight.routines.base import arrays, routine
from tensight.routines.counting import extremes
from tensight.routines.sorting import lexical_order

_FEWEST_COUNTED = 1 << 16  # fewer integers are sorted sooner than their range is known


class UniqueAllResult(NamedTuple, Generic[ArrayT]):
    """What `unique_all` returns."""

    values: ArrayT
    indices: ArrayT
    inverse_indices: ArrayT
    counts: ArrayT


class UniqueCountsResult(NamedTuple, Generic[ArrayT]):
    """What `unique_counts` returns."""

    values: ArrayT
    counts: ArrayT


class UniqueInverseResult(NamedTuple, Generic[ArrayT]):
    """What `unique_inverse` returns."""

    values: ArrayT
    inverse_indices: ArrayT


def _flat(array: Array) -> Array:
    return reshaped(array, (array.size,))


@routine
def _sorted_runs(items: Array, needs_order: bool, needs_inverse: bool, equal_nan: bool) -> tuple[Any, ...]:
    """Sort numbers, or the rows of a matrix, into runs of equal ones.

    Returns the sorted items, a mask of each run's first, and if they are needed the order and each item's run.
    """
    count, order = items.shape[0], None
    if items.ndim == 1 and not needs_order:
        ordered = sort_along(items, 0)
    else:
        keys = [items] if items.ndim == 1 else list(items.T)[::-1]
        order = lexical_order(keys, 0) if keys else arange(count, device=items.device)
        ordered = take(items, order, 0, mode="clip")
    differs = apply("not_equal", ordered[1:], ordered[:-1])
    if items.ndim == 2:
        differs = reduced("any", differs, 1)
    elif equal_nan and k.is_float(items.dtype):  # only NaN follows NaN
        differs = differs & ~apply("isnan", ordered[:-1])
    is_first = concatenate([full(min(count, 1), True, device=items.device), differs])
    inverse = unsorted(cumsum(is_first) - 1, order) if needs_inverse and order is not None else None
    return ordered, is_first, order, inverse


@routine
def _of_runs(ordered: Array, starts: Array, order: Array | None, needs_lengths: bool) -> tuple[Any, ...]:
    """Each run's item; its place before the sort, if there is an `order`; and its length, if that is needed."""
    starts, lengths = starts.astype(fitted(k.i64, starts.device), copy=False), None
    if needs_lengths:
        end = full(min(starts.shape[0], 1), ordered.shape[0], starts.dtype, device=starts.device)
        lengths = concatenate([starts[1:], end]) - starts
    places = None if order is None else gathered_along(order, starts, 0)
    return take(ordered, starts, 0, mode="clip"), places, lengths


@routine
def _counts(values: Array, least: Array, span: int) -> tuple[Array, Array]:
    """Each value's distance from the least, and how often each distance occurs."""
    wide = k.register_type(values.dtype)
    labels = (values.astype(wide) - least.astype(wide)).astype(k.i32)
    return labels, segment_sum(labels, None, span, k.i32)


@routine
def _of_counts(counts: Array, present: Array, least: Array, labels: Array | None) -> tuple[Any, ...]:
    wide, index_type = k.register_type(least.dtype), fitted(k.i64, least.device)
    values = (present.astype(wide) + least.astype(wide)).astype(least.dtype)
    ranks = None if labels is None else take(cumsum(counts > 0, 0, index_type) - 1, labels, mode="clip")
    return values, ranks, take(counts, present, mode="clip").astype(index_type)


def _by_counting(array: Array, needs_inverse: bool) -> tuple[Any, ...] | None:
    """The distinct values, the inverse if it is needed, and the counts; or None where sorting is better."""
    if (
        array.dtype.kind not in "iu"
        or recording.get() is not None
        or not _FEWEST_COUNTED <= array.size < 2**31
    ):
        return None
    bounds = extremes(array)
    span = int(bounds[1]) - int(bounds[0]) + 1
    bins = power_of_two(span)  # so that most ranges share a plan
    words = max(array.size, bins)  # the labels and the counts are both int32
    if span > array.size or bins >= 2**31 or not limits.fits_launch(array.device, nbytes=4 * words):
        return None
    least = from_host(bounds[:1], array.device, copy=True)
    labels, counts = _counts(array, least, bins)
    return _of_counts(counts, masked(counts, None), least, labels if needs_inverse else None)


@as_in_numpy
@differentiable
def unique(
    ar: ArrayT | HostData,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> ArrayT | tuple[ArrayT, ...]:
    """The distinct values, or with `axis` the distinct slices, always in ascending order.

    >>> ts.unique([3, 1, 3], return_counts=True)
    (array([1, 3]), array([1, 2]))
    >>> ts.unique([[1, 2], [0, 5], [1, 2]], axis=0).tolist()
    [[0, 5], [1, 2]]
    """
    (array,), restore = arrays("unique", ar)
    if axis is None and not return_index and (found := _by_counting(array, bool(return_inverse))):
        wanted = [restore(x) for x in compress(found, (True, return_inverse, return_counts))]
        return tuple(wanted) if wanted[1:] else wanted[0]
    moved = _flat(array) if axis is None else axis_last("unique", array, axis)[0]
    moved = moved.permuted([-1, *range(moved.ndim - 1)])
    count, *others = moved.shape
    items = reshaped(moved, (count, math.prod(others))) if others else moved
    needs_order = bool(return_index or return_inverse)
    ordered, is_first, order, inverse = _sorted_runs(
        items, needs_order, bool(return_inverse), bool(equal_nan)
    )
    if not (others or return_index or return_counts):
        results = [ordered[is_first]]
    else:
        starts, place = masked(is_first, None), (axis or 0) % moved.ndim
        values, places, lengths = _of_runs(
            ordered, starts, order if return_index else None, bool(return_counts)
        )
        values = reshaped(values, (starts.shape[0], *others))
        results = [values.permuted([*range(1, place + 1), 0, *range(place + 1, moved.ndim)])]
    if return_index:
        results.append(places)
    if return_inverse:
        results.append(reshaped(inverse, array.shape) if axis is None else inverse)
    if return_counts:
        results.append(lengths)
    return tuple(map(restore, results)) if results[1:] else restore(results[0])


def _unique(x: ArrayLike, index: bool = False, inverse: bool = False, counts: bool = False) -> Any:
    """As the array API has it: each NaN is distinct."""
    return unique(x, index, inverse, counts, equal_nan=False)


@as_in_numpy
def unique_all(x: ArrayT | HostData, /) -> UniqueAllResult[ArrayT]:
    """The distinct values, where each first occurs, the indices that rebuild `x` from them, and their counts.

    >>> ts.unique_all([3, 1, 3]).indices
    array([1, 0])
    """
    return UniqueAllResult(*_unique(x, index=True, inverse=True, counts=True))


@as_in_numpy
def unique_counts(x: ArrayT | HostData, /) -> UniqueCountsResult[ArrayT]:
    """The distinct values, and how often each occurs.

    >>> ts.unique_counts([3, 1, 3]).counts
    array([1, 2])
    """
    return UniqueCountsResult(*_unique(x, counts=True))


@as_in_numpy
def unique_inverse(x: ArrayT | HostData, /) -> UniqueInverseResult[ArrayT]:
    """The distinct values, and the indices that rebuild `x` from them.

    >>> ts.unique_inverse([3, 1, 3]).inverse_indices
    array([1, 0, 1])
    """
    return UniqueInverseResult(*_unique(x, inverse=True))


@as_in_numpy
def unique_values(x: ArrayT | HostData, /) -> ArrayT:
    """The distinct values, in ascending order. Each NaN is distinct.

    >>> ts.unique_values([3, 1, 3])
    array([1, 3])
    """
    values: ArrayT = _unique(x)
    return values


@routine
def _is_in(values: Array, table: Array, invert: bool) -> Array:
    if not table.size:
        return full(values.shape, invert, device=values.device)
    table = sort_along(_flat(table), 0)
    candidates = take(table, binary_search(table, values), mode="clip")
    return apply("not_equal" if invert else "equal", candidates, values)


@as_in_numpy
def isin(
    element: ArrayT | HostData,
    test_elements: ArrayLike,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: str | None = None,
) -> ArrayT:
    """Whether each element is among `test_elements`. `assume_unique` and `kind` are hints that change nothing.

    >>> ts.isin([1, 2, 3], [3, 1])
    array([ True, False,  True])
    """
    if kind not in (None, "sort", "table"):
        raise ValueError(f"isin: kind must be None, 'sort' or 'table', not {kind!r}")
    (values, table), restore = arrays("isin", element, test_elements)
    return restore(_is_in(values, table, bool(invert)))


@as_in_numpy
def intersect1d(
    ar1: ArrayT | HostData, ar2: ArrayLike, assume_unique: bool = False, return_indices: bool = False
) -> ArrayT | tuple[ArrayT, ...]:
    """The distinct values that are in both arrays, in ascending order.

    >>> ts.intersect1d([1, 3, 4, 3], [3, 1, 2])
    array([1, 3])
    """
    (first, second), restore = arrays("intersect1d", ar1, ar2)
    dtype = result_type([first.dtype, second.dtype], first.device)
    if not return_indices:
        values = _unique(first)
        return restore(copy(values[_is_in(values, second, False)], dtype))
    (values, indices), (others, other_indices) = (_unique(each, index=True) for each in (first, second))
    is_shared = _is_in(values, others, False)
    values = copy(values[is_shared], dtype)
    in_second = gathered_along(other_indices, binary_search(others, values), 0)
    return restore(values), restore(indices[is_shared]), restore(in_second)


@as_in_numpy
def union1d(ar1: ArrayT | HostData, ar2: ArrayLike) -> ArrayT:
    """The distinct values that are in either array, in ascending order.

    >>> ts.union1d([3, 1], [2, 3])
    array([1, 2, 3])
    """
    both, restore = arrays("union1d", ar1, ar2)
    values: Any = unique(concatenate(both, None))
    return restore(values)


@as_in_numpy
def setdiff1d(ar1: ArrayT | HostData, ar2: ArrayLike, assume_unique: bool = False) -> ArrayT:
    """The distinct values of `ar1` that are not in `ar2`: ascending, or with `assume_unique` in their own order.

    >>> ts.setdiff1d([3, 1, 2, 1], [2])
    array([1, 3])
    """
    (first, second), restore = arrays("setdiff1d", ar1, ar2)
    values: Any = _flat(first) if assume_unique else unique(first)
    return restore(values[_is_in(values, second, True)])
