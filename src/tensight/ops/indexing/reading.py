"""`take`, and reading by integer arrays and masks."""

from collections.abc import Callable
from itertools import compress
from typing import Any, Literal, cast

from numpy.lib.array_utils import normalize_axis_index

from tensight import kernel as k
from tensight.algorithms.axes import broadcast_strides
from tensight.algorithms.copy import IndexLookup, gather
from tensight.algorithms.views import reshaped
from tensight.array import Array, empty, operands
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.graph import differentiable, operation, primitive
from tensight.ops.indexing.indices import (
    as_index,
    check_bounds,
    check_mode,
    common_shape,
    count_out_of_bounds,
    flat_indices,
    has_any,
    masked,
    on_device,
    select,
)


@primitive
def _gathered(
    array: Array,
    indices: tuple[Array, ...],
    unchecked: tuple[int, ...],
    axes: tuple[int, ...],
    place: int,
    mode: str,
) -> tuple[Any, ...]:
    """Index `axes` of `array` by `indices`, whose common shape goes at `place` among the other axes.

    Returns the result and then, for each of the index arrays whose numbers are in `unchecked`, partial counts of its
    indices that are out of bounds. The gather clips its indices, so it need not wait for that check.
    """
    common = common_shape(indices)
    kept = array.permuted([axis for axis in range(array.ndim) if axis not in axes])
    target = empty((*kept.shape[:place], *common, *kept.shape[place:]), array.dtype, array.device)
    strides = (*kept.strides[:place], *[0] * len(common), *kept.strides[place:])
    placed = [index[(..., *[None] * (kept.ndim - place))] for index in indices]
    gather(target, array, strides, list(zip(placed, axes, strict=True)), IndexLookup(from_end=mode != "clip"))
    return target, *(count_out_of_bounds(indices[n], array.shape[axes[n]]) for n in unchecked)


def _indexed(array: Array, indices: dict[int, tuple[Array, bool]], place: int, mode: str) -> tuple[Any, ...]:
    """`_gathered`, given what `on_device` returned for each indexed axis."""
    arrays, needs_check = zip(*indices.values(), strict=True)
    unchecked = tuple(compress(range(len(arrays)), needs_check))
    return _gathered(array, arrays, unchecked, tuple(indices), place, mode)


def _take_operands(x: Any, indices: Any, axis: int | None) -> tuple[Array, Any, int, Callable[[Array], Any]]:
    (array,), restore = operands("take", x)
    array = reshaped(array, (array.size,)) if axis is None or not array.ndim else array
    axis, index = normalize_axis_index(axis or 0, array.ndim, "take"), as_index(indices, array)
    if index.dtype.kind == "b":
        raise TypeError("take: indices must be integers; index with a mask as x[mask]")
    return array, index, axis, restore


@operation
def _take(x: Any, indices: Any, axis: int | None, mode: str) -> tuple[Any, ...]:
    array, index, axis, restore = _take_operands(x, indices, axis)
    result, *out_of_bounds = _indexed(array, {axis: on_device(index, array, axis, mode)}, axis, mode)
    return restore(result), *out_of_bounds


@differentiable
def take(
    x: ArrayT | HostData,
    indices: ArrayLike,
    axis: int | None = None,
    *,
    mode: Literal["raise", "wrap", "clip"] = "raise",
) -> ArrayT:
    """The elements at the given indices along an axis, as `numpy.take`.

    Args:
        x: The array to read.
        indices: Integers, of any shape.
        axis: The axis to index, or None for the flattened array.
        mode: What to do with an index that is out of bounds. "raise" raises `IndexError`, and so waits for the device
            if the indices are on a GPU. "wrap" takes it modulo the axis's size. "clip" moves it to the nearest end,
            and takes every negative index as 0. Those two never wait.

    Returns:
        A copy, in which the shape of `indices` replaces the axis.

    >>> ts.take([10, 20, 30], [2, 0, -1])
    array([30, 10, 30])
    >>> ts.take([10, 20, 30], [5, -1], mode="clip")
    array([30, 10])
    """
    check_mode("take", mode)
    result, *out_of_bounds = _take(x, indices, axis, mode)
    if out_of_bounds and has_any(out_of_bounds[0]):  # find one such index, and raise
        array, index, axis, _ = _take_operands(x, indices, axis)
        check_bounds(index, array, axis)
    return cast(ArrayT, result)


@primitive
def gathered_along(array: Array, index: Array, axis: int, mode: str = "clip") -> Array:
    """`take_along_axis`, with indices clipped as by `_gathered`."""
    rest = array.restrided((*array.shape[:axis], 1, *array.shape[axis + 1 :]), array.strides)
    target = empty(common_shape([rest, index]), array.dtype, array.device)
    gather(
        target,
        array,
        broadcast_strides(rest, rest.ndim),
        [(index, axis)],
        IndexLookup(from_end=mode != "clip"),
    )
    return target


def pick(array: Array, given: tuple[Any, ...]) -> Array:
    """`array[given]`, where some entry is an array or a list: NumPy's advanced indexing."""
    view, entries, place = select(array, given)
    first = entries.get(0)
    if type(first) is Array and first.dtype == k.bool_ and first.ndim == view.ndim:
        return masked(first, view)
    indices, merged = dict[int, tuple[Array, bool]](), 0
    for start, entry in entries.items():
        axis = start - merged
        if entry.dtype.kind == "b":  # the mask's axes become one
            view = reshaped(view, (*view.shape[:axis], entry.size, *view.shape[axis + entry.ndim :]))
            indices[axis] = on_device(flat_indices(entry), view, axis, "clip")
            merged += entry.ndim - 1
        else:
            indices[axis] = on_device(entry, view, axis, "raise")
    result, *out_of_bounds = _indexed(view, indices, place, "raise")
    if any(map(has_any, out_of_bounds)):
        for axis, (index, _) in indices.items():
            check_bounds(index, view, axis)
    return cast(Array, result)
