"""Reading by integer arrays and masks, and assigning."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tensight import kernel as k
from tensight.array import Array, empty, from_host, operands, replayed
from tensight.array.operators import operations, registered
from tensight.ops.compaction import find_items, is_set
from tensight.ops.copy import Lookup, contiguous, copy, copy_into, fill, gather
from tensight.ops.elementwise.functions import apply
from tensight.ops.reductions import reduced
from tensight.ops.shapes import broadcast, reshaped

_LOOKUPS = {"raise": Lookup(), "wrap": Lookup(wraps=True), "clip": Lookup(from_end=False)}


def _as_index(item: Any, array: Array) -> Any:
    """Indices on the host stay NumPy arrays, so that they can be checked without waiting for the device."""
    if isinstance(item, np.ndarray | list | tuple | range | int | np.generic):
        index = np.asarray(item, None if np.size(item) or hasattr(item, "dtype") else int)
    elif item is None or item is Ellipsis or isinstance(item, slice):
        return item
    else:
        index = operands("index", array, item).arrays[1] if hasattr(item, "shape") else np.asarray(item)
    if index.dtype.kind not in "iub":
        raise IndexError(f"an index must be of integers or bools, not {index.dtype}")
    return index


def _on_device(index: Any, array: Array, axis: int, mode: str) -> Array:
    size = array.shape[axis]
    if index.size and (mode == "raise" or not size):
        extremes = (index.min(), index.max()) if type(index) is not Array else np.asarray(_extremes(index))
        for extreme in map(int, extremes):
            if not -size <= extreme < size:
                raise IndexError(f"index {extreme} is out of bounds for axis {axis} of shape {array.shape}")
    if type(index) is Array:
        return index
    index = index.astype(np.int64)
    within = index.clip(0, size - 1) if mode == "clip" else index % max(size, 1)
    return from_host(np.asarray(within, np.int32 if size < 2**31 else np.int64), array.device)


@replayed
def _extremes(index: Array) -> Array:
    both = empty((2,), index.dtype, index.device)
    for number, kind in enumerate(("min", "max")):
        copy_into(both[number], reduced(kind, index, tuple(range(index.ndim))))
    return both


@replayed
def _gathered(
    array: Array, indices: tuple[Array, ...], axes: tuple[int, ...], place: int, mode: str
) -> Array:
    """The indices' common shape goes at `place` among the axes that are not indexed."""
    try:
        common = np.broadcast_shapes(*(index.shape for index in indices))
    except ValueError:
        shapes = " and ".join(str(index.shape) for index in indices)
        raise IndexError(f"indices of shapes {shapes} do not broadcast") from None
    kept = array.permuted([axis for axis in range(array.ndim) if axis not in axes])
    target = empty((*kept.shape[:place], *common, *kept.shape[place:]), array.dtype, array.device)
    ramp = (*kept.strides[:place], *[0] * len(common), *kept.strides[place:])
    placed = [index[(..., *[None] * (kept.ndim - place))] for index in indices]
    gather(target, array, ramp, list(zip(placed, axes, strict=True)), _LOOKUPS[mode])
    return target


@registered
def take(x: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Any:
    """As `numpy.take`. Only `mode="raise"` with indices on a GPU waits for it; "clip" and "wrap" never do."""
    if mode not in _LOOKUPS:
        raise ValueError(f"take: mode must be one of {', '.join(map(repr, _LOOKUPS))}, not {mode!r}")
    (array,), restore = operands("take", x)
    array = reshaped(array, (array.size,)) if axis is None else array
    axis, index = normalize_axis_index(axis or 0, array.ndim, "take"), _as_index(indices, array)
    if index.dtype.kind == "b":
        raise TypeError("take: indices must be integers; index with a mask as x[mask]")
    return restore(_gathered(array, (_on_device(index, array, axis, mode),), (axis,), axis, mode))


@replayed
def _set_places(mask: Array) -> tuple[Array, Array]:
    places, count = empty((mask.size,), k.i32, mask.device), empty((1,), k.i32, mask.device)
    find_items(is_set, contiguous(mask), places, count)
    return places, count


def _coordinates(mask: Any) -> Sequence[Any]:
    """One index array for each axis of a mask."""
    if type(mask) is not Array:
        return np.nonzero(mask)
    if mask.size >= 2**31:
        raise ValueError(f"a mask can have up to 2**31 - 1 elements, not shape {mask.shape}")
    places, count = _set_places(mask)
    places = places[: int(count)]
    if mask.ndim == 1:
        return [places]
    return [places // math.prod(mask.shape[axis + 1 :]) % (size or 1) for axis, size in enumerate(mask.shape)]


@registered
def pick(array: Array, given: tuple[Any, ...]) -> Array:
    """NumPy's advanced indexing."""
    items = [_as_index(item, array) for item in given]
    is_array = [hasattr(item, "dtype") for item in items]
    used = [
        item.ndim if flag and item.dtype.kind == "b" else item is not None
        for item, flag in zip(items, is_array, strict=True)
    ]
    spare = array.ndim - sum(count for item, count in zip(items, used, strict=True) if item is not Ellipsis)
    if spare < 0 or sum(item is Ellipsis for item in items) > 1:
        raise IndexError(f"too many indices for shape {array.shape}")
    view, axis, indices = array, 0, dict[int, Array]()
    for item, flag in zip(items, is_array, strict=True):
        if item is Ellipsis:
            axis += spare
        elif not flag:
            view, axis = view[(*[slice(None)] * axis, item)], axis + 1
        elif item.dtype.kind != "b":
            indices[axis], axis = _on_device(item, view, axis, "raise"), axis + 1
        elif not item.ndim or item.shape != view.shape[axis : axis + item.ndim]:
            raise IndexError(f"a mask of shape {item.shape} does not match its axes of shape {array.shape}")
        else:
            for coordinate in _coordinates(item):
                indices[axis], axis = _on_device(coordinate, view, axis, "clip"), axis + 1
    # Index arrays that stand together keep their place; otherwise their shape comes first.
    first, last = is_array.index(True), len(items) - is_array[::-1].index(True)
    return _gathered(
        view,
        tuple(indices.values()),
        tuple(indices),
        min(indices) if all(is_array[first:last]) else 0,
        "raise",
    )


@replayed
def _assign(target: Array, value: Array | np.generic, overlapping: bool) -> None:
    if not isinstance(value, Array):
        return fill(target, value)
    while value.ndim > target.ndim and len(value) == 1:
        value = value[0]
    return copy_into(target, broadcast("assignment", copy(value) if overlapping else value, target.shape))


def _may_overlap(a: Array, b: Array) -> bool:
    if a.buffer.handle is None or b.buffer.handle is None:
        # What a recording makes is its own, but any two arrays that it is given may turn out to be one.
        return a.buffer is b.buffer or not any(x.buffer.handle is None and x.buffer.owner for x in (a, b))
    if not a.device.addressed:
        return a.buffer is b.buffer
    (a_low, a_high), (b_low, b_high) = ([x.buffer.handle + edge for edge in x.window[2:]] for x in (a, b))
    return bool(a_low < b_high and b_low < a_high)


@registered
def assign(array: Array, index: Any, value: Any) -> None:
    """`array[index] = value`, for a view, or for one mask and a number."""
    items = index if type(index) is tuple else (index,)
    if array.buffer.read_only or any(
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
    _assign(target, value, type(value) is Array and _may_overlap(target, value))


@registered
def update(array: Array, name: str, other: Any) -> Array:
    """`array += other` and the like."""
    result = operations[name](array, other)
    kinds = [2 if k.is_float(x.dtype) else x.dtype != k.bool_ for x in (result, array)]
    if kinds[0] > kinds[1]:
        raise TypeError(f"{name}: the result, {result.dtype}, cannot be stored in place in {array.dtype}")
    assign(array, (), result)
    return array
