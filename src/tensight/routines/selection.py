"""Finding, taking, dropping and repeating elements. The functions that write in place come from `writing.py`."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, cast

import numpy as np

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.copy import copy
from tensight.algorithms.views import with_axis
from tensight.array import Array, asarray, operands
from tensight.array.docstrings import as_in_numpy
from tensight.array.dtypes import fitted, result_type
from tensight.array.recording import Trace, recording
from tensight.array.typing import AnyArray, ArrayLike, ArrayT, HostData
from tensight.graph import differentiable, fetched, operation
from tensight.ops.elementwise.api import apply
from tensight.ops.indexing.assignment import assign
from tensight.ops.indexing.coordinates import unraveled
from tensight.ops.indexing.indices import (
    as_index,
    check_bounds,
    check_mode,
    count_out_of_bounds,
    has_any,
    index_along,
    is_host_data,
    masked,
    on_device,
)
from tensight.ops.indexing.reading import gathered_along, take
from tensight.ops.indexing.scatter import segment_sum
from tensight.ops.reduction.api import reduced
from tensight.ops.reduction.cumsum import cumsum
from tensight.ops.shape.creation import full
from tensight.routines.base import arrays, routine
from tensight.routines.writing import copyto, fill_diagonal, put, put_along_axis, putmask, ufunc_at

__all__ = [
    "argwhere", "compress", "copyto", "delete", "extract", "fill_diagonal", "flatnonzero", "nonzero", "put",
    "put_along_axis", "putmask", "repeat", "select", "take_along_axis", "ufunc_at",
]  # fmt: skip


def _along(name: str, x: ArrayT | HostData, axis: int | None) -> tuple[Array, int, Callable[[Array], ArrayT]]:
    """The array, flattened if there is no axis; the axis; and the way back."""
    (array,), restore = arrays(name, x)
    return *with_axis(name, array, axis), restore


@as_in_numpy
@differentiable
def nonzero(a: ArrayT | HostData) -> tuple[ArrayT, ...]:
    """The indices of the nonzero elements, as an array for each axis. It waits for their count.

    >>> ts.nonzero([[0, 3], [4, 0]])
    (array([0, 1]), array([1, 0]))
    """
    (array,), restore = arrays("nonzero", a)
    if not array.ndim:
        raise ValueError("nonzero: a 0-d array has no indices; use flatnonzero")
    return tuple(map(restore, unraveled(masked(array, None), array.shape)))


@as_in_numpy
@differentiable
def flatnonzero(a: ArrayT | HostData) -> ArrayT:
    """The indices of the nonzero elements in the flattened array. It waits for their count.

    >>> ts.flatnonzero([[0, 3], [4, 0]])
    array([1, 2])
    """
    (array,), restore = arrays("flatnonzero", a)
    return restore(unraveled(masked(array, None), (array.size,))[0])


@as_in_numpy
@differentiable
def argwhere(a: ArrayT | HostData) -> ArrayT:
    """The indices of the nonzero elements, as a row for each element. It waits for their count.

    >>> ts.argwhere([[0, 3], [0, 0]])
    array([[0, 1]])
    """
    (array,), restore = arrays("argwhere", a)
    return restore(unraveled(masked(array, None), array.shape or (1,))[: array.ndim].T)


@as_in_numpy
@routine
def select(
    condlist: Sequence[ArrayLike], choicelist: Sequence[ArrayLike], default: ArrayLike = 0
) -> AnyArray:
    """For each element, the choice of the first condition that is true, or else the default.

    >>> x = np.arange(4)
    >>> ts.select([x < 1, x < 3], [-1, x * 10], 7)
    array([-1, 10, 20,  7])
    """
    if not condlist or len(condlist) != len(choicelist):
        raise ValueError(
            f"select: needs a choice for each condition, not {len(choicelist)} for {len(condlist)}"
        )
    (*given, result), restore = operands("select", *condlist, *choicelist, default, numbers=True)
    conditions, choices = given[: len(condlist)], given[len(condlist) :]
    if any(getattr(x, "dtype", type(x)) != np.bool_ and type(x) is not bool for x in conditions):
        raise TypeError("select: the conditions must be bools")
    device = next(x.device for x in (*given, result) if type(x) is Array)
    dtype = result_type([getattr(x, "dtype", x.__class__) for x in (*choices, result)], device)
    result = asarray(result, dtype, device)
    for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
        result = apply("where", condition, choice, result)
    return cast(AnyArray, restore(result))


@operation
def _take_along(arr: Any, indices: Any, axis: int | None, mode: str) -> tuple[Any, Any]:
    array, axis, restore = _along("take_along_axis", arr, axis)
    given = index_along("take_along_axis", indices, array, array.ndim)
    index, is_unchecked = on_device(given, array, axis, mode)
    result = restore(gathered_along(array, index, axis, mode))
    return result, count_out_of_bounds(index, array.shape[axis]) if is_unchecked else None


@as_in_numpy
@differentiable
def take_along_axis(
    arr: ArrayT | HostData,
    indices: ArrayLike,
    axis: int | None = -1,
    *,
    mode: Literal["raise", "wrap", "clip"] = "raise",
) -> ArrayT:
    """From each slice along an axis, the elements at that slice's own indices, as from `argsort`.

    NumPy has no `mode`. It is as for `take`: "wrap" and "clip" never wait, so they take any indices under `compile`.

    >>> ts.take_along_axis([[5, 6], [7, 8]], [[1], [0]], axis=1)
    array([[6],
           [7]])
    """
    check_mode("take_along_axis", mode)
    result, out_of_bounds = _take_along(arr, indices, axis, mode)
    if out_of_bounds is not None and has_any(out_of_bounds):  # find one such index, and raise
        array, axis, _ = _along("take_along_axis", arr, axis)
        check_bounds(as_index(indices, array), array, axis)
    return cast(ArrayT, result)


def _compressed(name: str, condition: Any, x: Any, axis: int | None, any_shape: bool) -> Any:
    given, restore = operands(name, x) if is_host_data(condition) else operands(name, x, condition)
    array, axis, _ = _along(name, given[0], axis)
    flags = np.asarray(condition) if is_host_data(condition) else given[1]
    if flags.ndim != 1 and not any_shape:
        raise ValueError(f"{name}: the condition must have one axis, not shape {flags.shape}")
    if type(flags) is not Array:
        if array.device.target.is_gpu or recording.get() is not None:
            return restore(take(array, np.flatnonzero(flags), axis))
        flags = as_index(flags.astype(bool, copy=False), array)
    if array.shape == (flags.size,):
        return restore(masked(flags, array))
    return restore(
        take(array, masked(flags, None), axis, mode="raise" if flags.size > array.shape[axis] else "clip")
    )


@as_in_numpy
@differentiable
def compress(condition: ArrayLike, a: ArrayT | HostData, axis: int | None = None) -> ArrayT:
    """The slices along an axis for which a condition is true. It waits for their count.

    >>> ts.compress([False, True], [[1, 2], [3, 4]], axis=0)
    array([[3, 4]])
    """
    return cast(ArrayT, _compressed("compress", condition, a, axis, any_shape=False))


@as_in_numpy
@differentiable
def extract(condition: ArrayLike, arr: ArrayT | HostData) -> ArrayT:
    """The elements for which a condition is true, after flattening both. It waits for their count.

    >>> ts.extract([[1, 0], [0, 1]], [[1, 2], [3, 4]])
    array([1, 4])
    """
    return cast(ArrayT, _compressed("extract", condition, arr, None, any_shape=True))


@as_in_numpy
@differentiable
def delete(arr: ArrayT | HostData, obj: ArrayLike | slice, axis: int | None = None) -> ArrayT:
    """A copy without the slices along an axis that an index names.

    >>> ts.delete([10, 20, 30, 40], [0, -1])
    array([20, 30])
    """
    array, axis, restore = _along("delete", arr, axis)
    size = array.shape[axis]
    if (isinstance(obj, slice) or is_host_data(obj)) and isinstance(recording.get(), Trace):
        return restore(take(array, np.delete(np.arange(size), cast(Any, obj)), axis))
    index = obj if isinstance(obj, slice) else as_index(obj, array)
    if not isinstance(index, slice) and index.dtype.kind == "b" and index.shape != (size,):
        raise ValueError(
            f"delete: a mask of shape {index.shape} does not match axis {axis} of shape {array.shape}"
        )
    assign(kept := full((size,), True, device=array.device), index, False)
    return restore(_compressed("delete", kept, array, axis, any_shape=False))


@operation
def _repeat_all(x: Any, count: int, axis: int | None) -> Any:
    array, axis, restore = _along("repeat", x, axis)
    if count < 0:
        raise ValueError(f"repeat: the count cannot be negative, as {count} is")
    (*before, size), after, strides = array.shape[: axis + 1], array.shape[axis + 1 :], array.strides
    spread = array.restrided((*before, size, count, *after), (*strides[: axis + 1], 0, *strides[axis + 1 :]))
    return restore(copy(spread, None, (*before, size * count, *after)))


@operation
def _run_ends(counts: Array) -> tuple[Array, Any, Any]:
    ends = cumsum(counts, dtype=fitted(k.i64, counts.device))
    return ends, fetched(ends[-1]), fetched(reduced("min", counts, None))


@as_in_numpy
@differentiable
def repeat(a: ArrayT | HostData, repeats: ArrayLike, axis: int | None = None) -> ArrayT:
    """Repeat each slice along an axis, by one count or by a count for each. It waits for counts that are on a GPU.

    >>> ts.repeat([1, 2], 2)
    array([1, 1, 2, 2])
    >>> ts.repeat([1, 2, 3], [2, 0, 1])
    array([1, 1, 3])
    """
    if isinstance(repeats, int | np.integer):
        return cast(ArrayT, _repeat_all(a, symbolic.index(repeats), axis))
    array, axis, restore = _along("repeat", a, axis)
    size = array.shape[axis]
    try:
        counts = as_index(repeats, array)
    except IndexError as error:
        raise TypeError("repeat: the counts must be integers") from error
    if counts.shape not in ((), (1,), (size,)):
        raise ValueError(
            f"repeat: counts of shape {counts.shape} do not match axis {axis} of shape {array.shape}"
        )
    if counts.size <= 1:
        return restore(_repeat_all(array, int(counts.item()) if counts.size else 0, axis))
    ends, total, least = _run_ends(counts) if type(counts) is Array else (None, None, counts.min())
    if least < 0:
        raise ValueError(f"repeat: a count cannot be negative, as {least} is")
    if ends is None:
        return restore(take(array, np.repeat(np.arange(size), counts.astype(np.intp)), axis))
    # The source of each result is the number of runs that end at or before it.
    sources = cumsum(segment_sum(ends, None, int(cast(Any, total)), k.i32), dtype=k.i32)
    return restore(take(array, sources, axis, mode="clip"))
