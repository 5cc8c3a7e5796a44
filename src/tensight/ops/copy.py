"""Copying, converting and filling arrays of any layout."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensight import kernel as k
from tensight.array import Array, empty, launch, operands, replayed
from tensight.array.core import operations


class _Axis(NamedTuple):
    size: Any
    target_stride: Any
    source_stride: Any


@k.kernel(block=(64, 4))
def _copy(
    target: k.Ref, source: k.Ref, row: _Axis, outer: tuple[_Axis, ...], *, unit: tuple[bool, bool]
) -> None:
    x, y = k.position()
    to = x if unit[0] else x * row.target_stride
    at = x if unit[1] else x * row.source_stride
    for axis in reversed(outer):
        to, at = to + y % axis.size * axis.target_stride, at + y % axis.size * axis.source_stride
        y = y // axis.size
    target[to] = source[at]


@k.kernel()
def _zero(target: k.Ref) -> None:
    target[k.position()[0]] = 0


def _pieces(arrays: Sequence[Array]) -> Iterator[Sequence[Array]]:
    """Views of same-shaped arrays, each small enough for the device to bind."""
    widest = max(arrays, key=lambda array: array.window.high - array.window.low)
    if widest.window.high - widest.window.low <= widest.device.window_limit:
        yield arrays
        return
    axis = max(range(widest.ndim), key=lambda axis: abs(widest.strides[axis]) * (widest.shape[axis] - 1))
    middle = widest.shape[axis] // 2
    for half in (slice(middle), slice(middle, None)):
        yield from _pieces([array[(*[slice(None)] * axis, half)] for array in arrays])


def copy_into(target: Array, source: Array) -> None:
    """Copy `source` into `target`, which has its shape, converting the dtype."""
    for to, of in _pieces([target, source]):
        axes = [_Axis(1, 1, 1)]
        for axis in map(_Axis, to.shape, to.strides, of.strides):
            last = axes[-1]
            if axis.size == 1:
                continue
            if last.size == 1 or last[1:] == (axis.size * axis.target_stride, axis.size * axis.source_stride):
                axes[-1] = axis._replace(size=last.size * axis.size)
            else:
                axes.append(axis)
        *outer, row = axes
        unit = (row.target_stride == 1, row.source_stride == 1)
        launch(_copy, (row.size, to.size // max(row.size, 1)), to, of, row, tuple(outer), unit=unit)


@replayed
def copy(source: Array, dtype: k.DType | None = None) -> Array:
    """A contiguous copy."""
    target = empty(source.shape, source.dtype if dtype is None else dtype, source.device)
    copy_into(target, source)
    return target


def contiguous(array: Array) -> Array:
    return array if array.is_contiguous else copy(array)


def ascontiguousarray(x: Any) -> Any:
    """`x` in row-major order, copied only if it is not so already."""
    (array,), restore = operands("ascontiguousarray", x)
    return restore(contiguous(array))


def join(arrays: Sequence[Array]) -> Array:
    """Arrays of one dtype, concatenated along their first axis."""
    first = arrays[0]
    joined = empty((sum(map(len, arrays)), *first.shape[1:]), first.dtype, first.device)
    for array, end in zip(arrays, np.cumsum([len(array) for array in arrays]).tolist(), strict=True):
        copy_into(joined[end - len(array) : end], array)
    return joined


@k.kernel(block=(32, 8))
def _take_rows(target: k.Ref, source: k.Ref, rows: k.Ref, width: k.Value) -> None:
    x, y = k.position()
    target[y * width + x] = source[rows[y] * width + x]


def take_rows(source: Array, rows: Array) -> Array:
    """`source[rows]`, for rows that are known to exist."""
    target = empty((len(rows), *source.shape[1:]), source.dtype, source.device)
    width = source.size // max(len(source), 1)
    launch(_take_rows, (width, len(rows)), target, contiguous(source), rows, width)
    return target


def zero_counters(count: int, like: Array) -> Array:
    counters = empty((count,), k.i32, like.device)
    launch(_zero, count, counters)
    return counters


operations["copy"] = copy
