"""What reading and writing share: NumPy's rules for an index that has arrays in it, and checking bounds."""

from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import numpy as np

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.compact import partial_counts, select_flagged
from tensight.algorithms.copy import contiguous, copy
from tensight.array import Array, from_host, operands
from tensight.array.core import Shape
from tensight.array.dtypes import fitted
from tensight.array.recording import is_deferred, recording
from tensight.graph import fetched, primitive
from tensight.ops.elementwise.api import apply

_MODES = ("raise", "wrap", "clip")
_MOST_PADDING = 4  # `x[mask]` may hold up to so many times the memory of its elements


def check_mode(operation: str, mode: str) -> None:
    if mode not in _MODES:
        raise ValueError(f"{operation}: mode must be one of {', '.join(map(repr, _MODES))}, not {mode!r}")


def is_integer(item: Any) -> bool:
    return type(item) in (int, symbolic.Size) or isinstance(item, np.integer)


def is_basic(item: Any) -> bool:
    """Whether this entry of an index gives a view."""
    return item is None or item is Ellipsis or type(item) is slice or is_integer(item)


def is_host_data(x: Any) -> bool:
    return isinstance(x, np.ndarray | list | tuple | range | int | float | np.generic)


def as_index(item: Any, array: Array) -> Any:
    """An entry of an index as an array.

    Indices on the host stay NumPy arrays if the device is a GPU or a recording is being made. Their bounds can then be
    checked without waiting for the device or reading a placeholder.
    """
    index: Any
    if type(item) is Array and item.device is array.device:
        index = item
    elif is_host_data(item):
        index = np.asarray(item, None if hasattr(item, "dtype") or np.asarray(item).size else int)
        if array.device.kind == "cpu" and index.dtype in (k.bool_, k.i32, k.i64) and recording.get() is None:
            return from_host(index, array.device)
    else:
        index = operands("index", array, item).arrays[1] if hasattr(item, "shape") else np.asarray(item)
    if index.dtype.kind not in "iub":
        raise IndexError(f"an index must be of integers or bools, not {index.dtype}")
    return _signed(index) if type(index) is Array else index


def index_along(operation: str, given: Any, array: Array, ndim: int) -> Any:
    """`as_index`, for `take_along_axis` and `put_along_axis`."""
    index = as_index(given, array)
    if index.dtype.kind == "b":
        raise IndexError(f"{operation}: indices must be integers")
    if index.ndim != ndim:
        raise ValueError(f"{operation}: indices must have {ndim} axes, not shape {index.shape}")
    return index


def _signed(index: Array) -> Array:
    """Integers in a dtype that kernels hold as signed. Any that does not fit becomes the greatest, not negative."""
    if index.dtype.kind != "u" or index.dtype.itemsize < 4:
        return index
    dtype = fitted(k.i64, index.device)
    return copy(apply("minimum", index, min(np.iinfo(dtype).max, np.iinfo(index.dtype).max)), dtype)


def check_bounds(index: Any, array: Array, axis: int) -> None:
    size = array.shape[axis]
    for extreme in map(int, (index.min(), index.max()) if index.size else ()):
        if not -size <= extreme < size:
            raise IndexError(f"index {extreme} is out of bounds for axis {axis} of shape {array.shape}")


def on_device(index: Any, array: Array, axis: int, mode: str) -> tuple[Array, bool]:
    """An integer index as an `Array` on the device, and whether its bounds are still to be checked."""
    size = array.shape[axis]
    if not size or (mode == "raise" and type(index) is not Array):
        check_bounds(index, array, axis)
    integer = np.int32 if size < 2**31 else np.int64
    if type(index) is Array:
        return apply("remainder", index, integer(size)) if mode == "wrap" else index, mode == "raise"
    index = index.astype(np.int64)
    within = index.clip(0, size - 1) if mode == "clip" else index % max(size, 1)
    return from_host(np.asarray(within, integer), array.device), False


def _is_out_of_bounds(sources: tuple[k.Ref, k.Value], at: k.Value) -> k.Value:
    index, size = sources[0][at], sources[1]
    return (index ^ index >> 8 * index.dtype.itemsize - 1) >= size  # a negative index i becomes -i - 1


@primitive
def count_out_of_bounds(index: Array, size: int) -> Any:
    """Partial counts, on the host."""
    return fetched(partial_counts(index.size, _is_out_of_bounds, (contiguous(index), size), index.device))


def has_any(counts: Any) -> bool:
    return not is_deferred(counts) and bool(np.count_nonzero(np.asarray(counts)))


def checked(index: Any, array: Array, axis: int, mode: str) -> Array:
    """`on_device`, with the bounds checked at once, as they must be before a write."""
    index, is_unchecked = on_device(index, array, axis, mode)
    if is_unchecked and index.size and has_any(count_out_of_bounds(index, array.shape[axis])):
        check_bounds(index, array, axis)
    return cast(Array, index)


def common_shape(indices: Iterable[Array]) -> Shape:
    shapes = [index.shape for index in indices]
    try:
        return symbolic.broadcast_shapes(*shapes)
    except ValueError:
        raise IndexError(f"indices of shapes {' and '.join(map(str, shapes))} do not broadcast") from None


@primitive
def _selected(mask: Array, array: Array | None) -> tuple[Array, Any]:
    if mask.size >= 2**31:
        raise ValueError(f"a mask can have up to 2**31 - 1 elements, not shape {mask.shape}")
    padded, total = select_flagged(contiguous(mask), None if array is None else contiguous(array))
    return padded, fetched(total)


def masked(mask: Array, array: Array | None) -> Array:
    """The elements where a mask of the same shape is nonzero, or without an array their flat indices."""
    if array is None and not mask.device.target.is_gpu and recording.get() is None:
        # NumPy is at the limit for bools: it skips runs of zeros, and has no branch where they are rare.
        flags = mask if mask.dtype == k.bool_ and mask.is_contiguous else copy(mask, k.bool_)
        return from_host(flags.library_view().reshape(-1).nonzero()[0], mask.device)
    padded, total = _selected(mask, array)
    count = total.item()
    if array is not None and count < mask.size // _MOST_PADDING:
        return copy(padded.restrided((count,)))  # to less memory
    return padded.restrided((count,), (1,))


def flat_indices(mask: Any) -> Any:
    """Where a mask from `as_index` is set."""
    return masked(mask, None) if type(mask) is Array else np.flatnonzero(mask)


class Selection(NamedTuple):
    """What an index picks from an array."""

    view: Array
    """The array, indexed by the integers, slices and None."""
    entries: dict[int, Any]
    """The integer arrays and masks, from `as_index`, each by the first axis of the view that it indexes."""
    place: int
    """Where their common shape goes among the axes that they do not index."""


def axes_used(entry: Any) -> int:
    return int(entry.ndim) if entry.dtype.kind == "b" else 1


def view_of(array: Array, items: tuple[Any, ...]) -> Array:
    """`array[items]` for basic items, as a view even if it is one element."""
    return array[items if Ellipsis in items else (*items, ...)]


def select(array: Array, given: tuple[Any, ...]) -> Selection:
    items = [item if is_basic(item) else as_index(item, array) for item in given]
    if len(items) == 1 and not is_basic(items[0]) and items[0].dtype.kind != "b" and array.ndim:
        return Selection(array, {0: items[0]}, 0)  # the commonest, quickly
    counts = [
        item is not None and item is not Ellipsis if is_basic(item) else axes_used(item) for item in items
    ]
    ellipsis_axes = array.ndim - sum(counts)
    if ellipsis_axes < 0 or sum(item is Ellipsis for item in items) > 1:
        raise IndexError(f"too many indices for shape {array.shape}")
    basic, axis, entries, starts = list[Any](), 0, dict[int, Any](), dict[int, int]()
    for number, (item, count) in enumerate(zip(items, counts, strict=True)):
        if is_integer(item) or not is_basic(item):
            starts[number] = axis
        if is_basic(item):
            basic.append(item)
            axis += ellipsis_axes if item is Ellipsis else not is_integer(item)
        else:  # a 0-d mask indexes a new axis
            entries[axis] = item if count else item[None]
            basic += [slice(None)] * count or [None]
            axis += count or 1
    view = view_of(array, tuple(basic))
    for axis, entry in entries.items():
        if entry.dtype.kind == "b" and entry.shape != view.shape[axis : axis + entry.ndim]:
            raise IndexError(f"a mask of shape {entry.shape} does not match its axes of shape {array.shape}")
    # Arrays and integers that stand together keep their place; otherwise their shape comes first.
    is_together = bool(starts) and max(starts) - min(starts) < len(starts)
    return Selection(view, entries, min(starts.values()) if is_together else 0)
