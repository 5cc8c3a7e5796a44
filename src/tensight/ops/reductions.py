"""`sum`, `mean`, `max`, `min`, `argmax`, `argmin`, `any` and `all`."""

import builtins
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tensight import kernel as k
from tensight.array import Array, empty, operands, replayed
from tensight.array.dtypes import as_dtype, fitted
from tensight.array.operators import operations, registered
from tensight.ops import ordering
from tensight.ops.copy import contiguous, fill, join
from tensight.ops.folding import Reducer, fold
from tensight.ops.shapes import reshaped

Axes = int | Sequence[int] | None
_OF_NOTHING = {"sum": 0, "mean": math.nan, "any": False, "all": True}


def sum_type(operation: str, array: Array, count: int, dtype: Any) -> k.DType:
    """NumPy's choice, with int64 for the unsigned types too."""
    if dtype is not None or k.is_float(array.dtype):
        return as_dtype(array.dtype if dtype is None else dtype, array.device)
    largest = 1 if array.dtype == k.bool_ else 1 << 8 * array.dtype.itemsize
    if not array.device.supports(k.i64) and count * largest >= 2**31:
        raise TypeError(
            f"{operation}: {array.device} has no int64, and {count} values of {array.dtype} can overflow int32; "
            'pass dtype="float32", or dtype="int32" if they do not'
        )
    return fitted(k.i64, array.device)


def _types(kind: str, array: Array, count: int, dtype: Any) -> tuple[k.DType, tuple[k.DType, ...]]:
    """Of the result, and of the state."""
    if kind in ("sum", "mean"):
        if kind == "mean" and dtype is None and not k.is_float(array.dtype):
            dtype = fitted(k.f64, array.device)
        result = sum_type(kind, array, count, dtype)
        return result, (k.i32 if result == k.bool_ else k.register_type(result),)
    if kind in ("any", "all"):
        return k.bool_, (k.i32,)
    key = ordering.key_type(array.dtype)
    if kind in ("max", "min"):
        return array.dtype, (key,)
    return fitted(k.i64, array.device), (key, k.i32 if count < 2**31 - 2**20 else k.i64)


def _in_memory_order(array: Array, axes: Sequence[int]) -> tuple[Array, list[bool], list[int]]:
    """A view with neighbouring reduced axes merged; which of its axes are reduced; and the kept axes' order."""
    order = sorted(range(array.ndim), key=lambda n: (array.shape[n] != 1, -abs(array.strides[n])))
    shape, strides, reducing = [1], [0], [True]
    for axis in order:
        size, stride = array.shape[axis], array.strides[axis]
        if axis in axes and reducing[-1] and (shape[-1] == 1 or strides[-1] == size * stride):
            shape[-1], strides[-1] = shape[-1] * size, stride
        else:
            shape, strides, reducing = [*shape, size], [*strides, stride], [*reducing, axis in axes]
    return array.restrided(shape, strides), reducing, [axis for axis in order if axis not in axes]


def _fold_all(
    reducer: Reducer, array: Array, reducing: list[bool], first_index: int, last: tuple[k.DType, int] | None
) -> list[Array]:
    """The result or, without `last`, the states that give it."""
    states = [array]
    index: int | None = first_index
    if array.window.high - array.window.low > array.device.window_limit:
        reaches = [(size - 1) * abs(stride) for size, stride in zip(array.shape, array.strides, strict=True)]
        axis = reaches.index(builtins.max(reaches))
        middle, before = array.shape[axis] // 2, [slice(None)] * axis
        halves = [
            _fold_all(
                reducer,
                array[(*before, half)],
                reducing,
                first_index + skip * reducing[axis],
                last=None if reducing[axis] else last,
            )
            for half, skip in ((slice(middle), 0), (slice(middle, None), middle))
        ]
        states, index = [join(parts, axis) for parts in zip(*halves, strict=True)], None
        if not reducing[axis]:
            return states
    while True:
        axes = sorted((n for n in range(array.ndim) if reducing[n]), key=lambda n: -states[0].shape[n])
        is_last = len(axes) == 1 or states[0].shape[axes[1]] == 1
        states = fold(reducer, states, axes[0], first_index=index, last=last if is_last else None)
        if is_last and states[0].shape[axes[0]] == 1:
            return states
        index = None


@replayed
def reduced(kind: str, array: Array, axis: Axes, keepdims: bool = False, dtype: Any = None) -> Array:
    axes = normalize_axis_tuple(range(array.ndim) if axis is None else axis, array.ndim, kind)
    shape = [1 if n in axes else size for n, size in enumerate(array.shape) if keepdims or n not in axes]
    count = math.prod(array.shape[n] for n in axes)
    result_type, state = _types(kind, array, count, dtype)
    if not array.size:
        if not count and kind not in _OF_NOTHING:
            raise ValueError(f"{kind}: axis {axis} of shape {array.shape} is empty")
        fill(result := empty(shape, result_type, array.device), _OF_NOTHING.get(kind, 0) if not count else 0)
        return result
    if len(state) == 2 and len(axes) > 1:  # an index counts through the flattened array
        array, axes = reshaped(array, (count,)), (0,)
    view, reducing, order = _in_memory_order(array, axes)
    (result,) = _fold_all(Reducer(kind, array.dtype, state), view, reducing, 0, (result_type, count))
    result = result.restrided([array.shape[n] for n in order]).permuted(np.argsort(order).tolist())
    return contiguous(result).restrided(shape)


def _reduce(kind: str, x: Any, axis: Axes, keepdims: bool, dtype: Any = None) -> Any:
    (array,), restore = operands(kind, x)
    return restore(reduced(kind, array, tuple(axis) if type(axis) is list else axis, keepdims, dtype))


@registered
def sum(x: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    """Sums by a tree, in float32 for half-precision data. Integers and bools give int64."""
    return _reduce("sum", x, axis, keepdims, dtype)


@registered
def mean(x: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    """Means, as accurate as `sum`. Integers and bools give float64."""
    return _reduce("mean", x, axis, keepdims, dtype)


@registered
def max(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    """The greatest values, or NaN where there is one."""
    return _reduce("max", x, axis, keepdims)


@registered
def min(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    """The least values, or NaN where there is one."""
    return _reduce("min", x, axis, keepdims)


@registered
def argmax(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    """Where the first greatest value, or the first NaN, is."""
    return _reduce("argmax", x, None if axis is None else operator.index(axis), keepdims)


@registered
def argmin(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    """Where the first least value, or the first NaN, is."""
    return _reduce("argmin", x, None if axis is None else operator.index(axis), keepdims)


@registered
def any(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    """Whether some value is nonzero."""
    return _reduce("any", x, axis, keepdims)


@registered
def all(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    """Whether every value is nonzero."""
    return _reduce("all", x, axis, keepdims)


operations.update(amax=max, amin=min)
