"""`take`, indexing by integer arrays and masks, and assignment. `Array` itself handles integers and slices."""

from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any, Literal, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.compact import partial_counts, select_flagged
from tensight.algorithms.copy import IndexLookup, contiguous, copy, copy_into, fill, gather
from tensight.algorithms.views import broadcast, reshaped
from tensight.array import Array, empty, from_host, operands
from tensight.array.operators import operations
from tensight.array.recording import Trace, recording
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.backends import ArraySpec
from tensight.graph import Primitive, fetched, operation, primitive
from tensight.ops.elementwise.api import apply
from tensight.ops.elementwise.expression import conversion, elementwise

_MODES = ("raise", "wrap", "clip")
_MOST_PADDING = 4  # `x[mask]` may hold up to so many times the memory of its elements


def _as_index(item: Any, array: Array) -> Any:
    """One entry of an index: None, Ellipsis or a slice as it is, and anything else as an array.

    Indices on the host stay NumPy arrays if the device is a GPU or a recording is being made. Their bounds can then be
    checked without waiting for the device or reading a placeholder.
    """
    if item is None or item is Ellipsis or type(item) is slice:
        return item
    if isinstance(item, np.ndarray | list | tuple | range | int | np.generic):
        index = np.asarray(item, None if hasattr(item, "dtype") or np.size(item) else int)
        if array.device.kind == "cpu" and index.dtype in (k.bool_, k.i32, k.i64) and recording.get() is None:
            return from_host(index, array.device)
    else:
        index = operands("index", array, item).arrays[1] if hasattr(item, "shape") else np.asarray(item)
    if index.dtype.kind not in "iub":
        raise IndexError(f"an index must be of integers or bools, not {index.dtype}")
    return index


def _check_bounds(index: Any, array: Array, axis: int) -> None:
    size = array.shape[axis]
    for extreme in map(int, (index.min(), index.max()) if index.size else ()):
        if not -size <= extreme < size:
            raise IndexError(f"index {extreme} is out of bounds for axis {axis} of shape {array.shape}")


def _on_device(index: Any, array: Array, axis: int, mode: str) -> tuple[Array, bool]:
    """An integer index as an `Array` on the device, and whether its bounds are still to be checked."""
    size = array.shape[axis]
    if not size or (mode == "raise" and type(index) is not Array):
        _check_bounds(index, array, axis)
    integer = np.int32 if size < 2**31 else np.int64
    if type(index) is Array:
        return apply("remainder", index, integer(size)) if mode == "wrap" else index, mode == "raise"
    index = index.astype(np.int64)
    within = index.clip(0, size - 1) if mode == "clip" else index % max(size, 1)
    return from_host(np.asarray(within, integer), array.device), False


def _is_out_of_bounds(sources: tuple[k.Ref, k.Value], at: k.Value) -> k.Value:
    index, size = sources[0][at], sources[1]
    return (index < -size) | (index >= size)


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
    try:
        common = symbolic.broadcast_shapes(*(index.shape for index in indices))
    except ValueError:
        shapes = " and ".join(str(index.shape) for index in indices)
        raise IndexError(f"indices of shapes {shapes} do not broadcast") from None
    kept = array.permuted([axis for axis in range(array.ndim) if axis not in axes])
    target = empty((*kept.shape[:place], *common, *kept.shape[place:]), array.dtype, array.device)
    strides = (*kept.strides[:place], *[0] * len(common), *kept.strides[place:])
    placed = [index[(..., *[None] * (kept.ndim - place))] for index in indices]
    gather(target, array, strides, list(zip(placed, axes, strict=True)), IndexLookup(from_end=mode != "clip"))

    def count_out_of_bounds(n: int) -> Any:
        sources = contiguous(indices[n]), array.shape[axes[n]]
        return fetched(partial_counts(indices[n].size, _is_out_of_bounds, sources, array.device))

    return target, *map(count_out_of_bounds, unchecked)


def _has_any(counts: Any) -> bool:
    return bool(np.count_nonzero(np.asarray(counts)))


def _indexed(array: Array, indices: dict[int, tuple[Array, bool]], place: int, mode: str) -> tuple[Any, ...]:
    """`_gathered`, given what `_on_device` returned for each indexed axis."""
    arrays, needs_check = zip(*indices.values(), strict=True)
    unchecked = tuple(compress(range(len(arrays)), needs_check))
    return _gathered(array, arrays, unchecked, tuple(indices), place, mode)


def _take_operands(x: Any, indices: Any, axis: int | None) -> tuple[Array, Any, int, Callable[[Array], Any]]:
    (array,), restore = operands("take", x)
    array = reshaped(array, (array.size,)) if axis is None or not array.ndim else array
    axis, index = normalize_axis_index(axis or 0, array.ndim, "take"), _as_index(indices, array)
    if index.dtype.kind == "b":
        raise TypeError("take: indices must be integers; index with a mask as x[mask]")
    return array, index, axis, restore


@operation
def _take(x: Any, indices: Any, axis: int | None, mode: str) -> tuple[Any, ...]:
    array, index, axis, restore = _take_operands(x, indices, axis)
    result, *out_of_bounds = _indexed(array, {axis: _on_device(index, array, axis, mode)}, axis, mode)
    return restore(result), *out_of_bounds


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
    if mode not in _MODES:
        raise ValueError(f"take: mode must be one of {', '.join(map(repr, _MODES))}, not {mode!r}")
    if type(indices) is np.ndarray and indices.dtype.kind == "u":  # an `Array` cannot be uint32 or uint64
        indices = indices.astype(np.int64)
    result, *out_of_bounds = _take(x, indices, axis, mode)
    if out_of_bounds and _has_any(out_of_bounds[0]):  # find one such index, and raise
        array, index, axis, _ = _take_operands(x, indices, axis)
        _check_bounds(index, array, axis)
    return cast(ArrayT, result)


@primitive
def _selected(mask: Array, array: Array | None) -> tuple[Array, Any]:
    if mask.size >= 2**31:
        raise ValueError(f"a mask can have up to 2**31 - 1 elements, not shape {mask.shape}")
    padded, total = select_flagged(contiguous(mask), None if array is None else contiguous(array))
    return padded, fetched(total)


def _masked(mask: Array, array: Array | None) -> Array:
    """The elements where a mask of the same shape is set, or without an array their flat indices."""
    padded, total = _selected(mask, array)
    count = total.item()
    if array is not None and count < mask.size // _MOST_PADDING:
        return copy(padded.restrided((count,)))  # to less memory
    return padded.restrided((count,), (1,))


def pick(array: Array, given: tuple[Any, ...]) -> Array:
    """`array[given]`, where some entry is an array or a list: NumPy's advanced indexing."""
    items = [_as_index(item, array) for item in given]
    first = items[0]
    if (
        len(items) == 1
        and type(first) is Array
        and first.dtype == k.bool_
        and first.shape == array.shape != ()
    ):
        return _masked(first, array)
    is_array = [hasattr(item, "dtype") for item in items]
    axes_used = [
        item.ndim if flag and item.dtype.kind == "b" else item is not None
        for item, flag in zip(items, is_array, strict=True)
    ]
    ellipsis_axes = array.ndim - sum(
        count for item, count in zip(items, axes_used, strict=True) if item is not Ellipsis
    )
    if ellipsis_axes < 0 or sum(item is Ellipsis for item in items) > 1:
        raise IndexError(f"too many indices for shape {array.shape}")
    view, axis, indices = array, 0, dict[int, tuple[Array, bool]]()
    for item, flag in zip(items, is_array, strict=True):
        if item is Ellipsis:
            axis += ellipsis_axes
        elif not flag:
            view, axis = view[(*[slice(None)] * axis, item)], axis + 1
        elif item.dtype.kind != "b":
            indices[axis], axis = _on_device(item, view, axis, "raise"), axis + 1
        elif item.shape != view.shape[axis : axis + item.ndim]:
            raise IndexError(f"a mask of shape {item.shape} does not match its axes of shape {array.shape}")
        else:  # the mask's axes become one, which for a 0-d mask is a new one
            view = reshaped(view, (*view.shape[:axis], item.size, *view.shape[axis + item.ndim :]))
            flat_indices = _masked(item, None) if type(item) is Array else np.flatnonzero(item)
            indices[axis], axis = _on_device(flat_indices, view, axis, "clip"), axis + 1
    # Index arrays that stand together keep their place; otherwise their shape comes first.
    start, end = is_array.index(True), len(items) - is_array[::-1].index(True)
    result, *out_of_bounds = _indexed(view, indices, min(indices) if all(is_array[start:end]) else 0, "raise")
    if any(map(_has_any, out_of_bounds)):
        for axis, (index, _) in indices.items():
            _check_bounds(index, view, axis)
    return cast(Array, result)


@partial(Primitive, writes=True)
def store(target: Array, value: Array | np.generic, overlapping: bool) -> None:
    """Write `value` into `target`. If they may be `overlapping`, the value is copied first."""
    if not isinstance(value, Array):
        return fill(target, value)
    while value.ndim > target.ndim and value.shape[0] == 1:
        value = value[0]
    return copy_into(target, broadcast("assignment", copy(value) if overlapping else value, target.shape))


def _may_overlap(a: Array, b: Array) -> bool:
    if a.buffer.handle is None or b.buffer.handle is None:
        # In a recording, an array that it allocates overlaps no other, but any two of its inputs may share memory.
        return a.buffer is b.buffer or not any(x.buffer.handle is None and x.buffer.owner for x in (a, b))
    if not a.device.addressed:
        return a.buffer is b.buffer
    (a_low, a_high), (b_low, b_high) = ([x.buffer.handle + edge for edge in x.byte_range[2:]] for x in (a, b))
    return bool(a_low < b_high and b_low < a_high)


def assign(array: Array, index: Any, value: Any) -> None:
    """`array[index] = value`, for a view, or for one mask and a number."""
    items = index if type(index) is tuple else (index,)
    if array.read_only or any(
        size > 1 and not step for size, step in zip(array.shape, array.strides, strict=True)
    ):
        raise ValueError("assignment: the array is read-only, or a broadcast view")
    if isinstance(value, int | float | np.generic):
        value = np.array(value, array.dtype)[()]
    else:
        on_host = isinstance(value, np.ndarray | list | tuple)
        value = (
            from_host(np.asarray(value, array.dtype), array.device)
            if on_host
            else operands("assignment", array, value).arrays[1]
        )
    if not all(
        item is None or item is Ellipsis or type(item) in (slice, int) or isinstance(item, np.integer)
        for item in items
    ):
        mask = _as_index(items[0], array)
        if len(items) > 1 or mask.dtype.kind != "b" or value.ndim or mask.shape != array.shape[: mask.ndim]:
            raise IndexError(
                "assignment takes integers and slices, or a mask of the array's shape and a number"
            )
        mask = mask if type(mask) is Array else from_host(mask, array.device)
        value, items = apply("where", mask[(..., *[None] * (array.ndim - mask.ndim))], value, array), ()
    target = array[items]
    context = recording.get()
    if (
        isinstance(context, Trace)
        and type(value) is Array
        and value.shape == target.shape
        and context.can_replace(target)
    ):
        # As a new value rather than a change in place, `y += x` can be fused like `y = y + x`.
        spec = ArraySpec(target.shape, target.strides, target.dtype)
        context.replace(target, elementwise(conversion(value.dtype, target.dtype), (value,), (spec,))[0])
    else:
        store(target, value, type(value) is Array and _may_overlap(target, value))


def update(array: Array, name: str, other: Any) -> Array:
    """`array += other` and the like."""
    result = operations[name](array, other)
    # The result may be narrowed, but not to a lower kind: bool is 0, an integer 1 and a float 2.
    kinds = [2 if k.is_float(x.dtype) else x.dtype != k.bool_ for x in (result, array)]
    if kinds[0] > kinds[1]:
        raise TypeError(f"{name}: the result, {result.dtype}, cannot be stored in place in {array.dtype}")
    assign(array, (), result)
    return array
