"""`concatenate`, `stack` and `pad`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tensight.array import Array, empty, operands, replayed, shortcut
from tensight.array.dtypes import result_type
from tensight.array.operators import registered
from tensight.ops.copy import copy_into, fill, join

_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


@replayed
def _joined(operation: str, arrays: tuple[Array, ...], axis: int) -> Array:
    shapes = [array.shape for array in arrays]
    stacking = operation == "stack"
    axis = normalize_axis_index(axis, arrays[0].ndim + stacking, operation)
    others = {shape if stacking else (len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}
    if len(others) > 1:
        raise ValueError(
            f"{operation}: shapes {', '.join(map(str, dict.fromkeys(shapes)))} do not fit together"
        )
    parts = [array[(*[slice(None)] * axis, None)] for array in arrays] if stacking else arrays
    return join(parts, axis, result_type([array.dtype for array in arrays], arrays[0].device))


def _join(operation: str, given: Sequence[Any], axis: int) -> Any:
    if not len(given):
        raise ValueError(f"{operation}: needs at least one array")
    arrays, restore = operands(operation, *given)
    return restore(_joined(operation, tuple(arrays), axis))


@registered
@shortcut
def concatenate(arrays: Sequence[Any], axis: int = 0) -> Any:
    """Join arrays along an axis that they have."""
    return _join("concatenate", arrays, axis)


@registered
@shortcut
def stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    """Join arrays of one shape along a new axis."""
    return _join("stack", arrays, axis)


def _extend(line: Array, start: int, size: int, mode: str) -> None:
    """Fill the end of `line`'s first axis from the `size` entries at `start`, by views alone."""
    stop = start + size
    while stop < len(line):
        # What is filled repeats with a period, so each copy can be as long as all before it.
        if mode == "edge" or size == 1:
            source = line[stop - 1 : stop]
        elif mode == "wrap":
            source = line[start:stop]
        else:
            source = line[start : stop - (mode == "reflect")][::-1]
        count = (
            len(line) - stop
            if len(source) == size == 1 or mode == "edge"
            else min(len(source), len(line) - stop)
        )
        copy_into(line[stop : stop + count], source[:count])
        stop += count


@replayed
def _padded(array: Array, widths: tuple[tuple[int, int], ...], mode: str, value: Any) -> Array:
    shape = [before + size + after for size, (before, after) in zip(array.shape, widths, strict=True)]
    padded = empty(shape, array.dtype, array.device)
    inner = [slice(before, before + size) for size, (before, _) in zip(array.shape, widths, strict=True)]
    copy_into(padded[tuple(inner)], array)
    for axis, (size, ends) in enumerate(zip(array.shape, widths, strict=True)):
        inner[axis] = slice(None)
        line = padded[tuple(inner)].permuted([axis, *range(axis), *range(axis + 1, array.ndim)])
        for side, start in zip((line, line[::-1]), ends, strict=True):
            if mode == "constant":
                fill(side[start + size :], value)
            else:
                _extend(side, start, size, mode)
    return padded


@registered
@shortcut
def pad(x: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    """As `numpy.pad`, in the modes "constant" (of one number), "edge", "reflect", "symmetric" and "wrap"."""
    (array,), restore = operands("pad", x)
    if mode not in _MODES or np.ndim(constant_values):
        raise ValueError(f"pad: mode must be one of {', '.join(_MODES)}, and constant_values one number")
    try:
        widths = np.broadcast_to(np.asarray(pad_width).astype(int, casting="safe"), (array.ndim, 2))
    except (ValueError, TypeError):
        raise ValueError(
            f"pad: {pad_width} is not a (before, after) of integers for shape {array.shape}"
        ) from None
    if widths.min(initial=0) < 0 or (mode != "constant" and widths[np.equal(array.shape, 0)].any()):
        raise ValueError(f"pad: cannot pad shape {array.shape} by {pad_width} in mode {mode!r}")
    value = np.array(constant_values, array.dtype)[()]
    return restore(_padded(array, tuple(map(tuple, widths.tolist())), mode, value))
