"""`sum`, `mean`, `max`, `min`, `argmax`, `argmin`, `any` and `all`."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensight import kernel as k
from tensight.algorithms import ordering
from tensight.algorithms.copy import fill
from tensight.algorithms.predicates import truth
from tensight.algorithms.reduce import Reducer, State, reduce_axes
from tensight.algorithms.views import reshaped
from tensight.array import Array, empty, operands
from tensight.array.dtypes import as_dtype, fitted
from tensight.array.operators import operations, registered
from tensight.graph import operation, primitive
from tensight.ops.shape.views import reduced_axes

Axes = int | Sequence[int] | None
_OF_NOTHING = {"sum": 0, "mean": math.nan, "any": False, "all": True}
_HEADROOM = 2.0**64  # more than any array has elements


class Total(NamedTuple):
    """The sum, or the mean, of the arrays' products."""

    state: tuple[k.DType, ...]
    averages: bool = False

    def nothing(self) -> State:
        return [k.constant(0, self.state[0])]

    def start(self, values: Sequence[k.Value], index: k.Value) -> State:
        return [functools.reduce(operator.mul, (value.to(self.state[0]) for value in values))]

    def merge(self, a: State, b: State) -> State:
        return [a[0] + b[0]]

    def finish(self, state: State, count: k.Value) -> State:
        return [state[0] / count] if self.averages else state


class _WideMean(NamedTuple):
    """The mean of floats whose sum may overflow. Its backup is the sum of the elements over `_HEADROOM`.

    That alone would not do, since small elements vanish from it.
    """

    state: tuple[k.DType, ...]

    def without_backup(self) -> Total:
        return Total(self.state[:1], averages=True)

    def nothing(self) -> State:
        return [k.constant(0, dtype) for dtype in self.state]

    def start(self, values: Sequence[k.Value], index: k.Value) -> State:
        value = values[0].to(self.state[0])
        return [value, k.pinned(value * (1 / _HEADROOM))]

    def resumed(self, state: State) -> State:
        return [state[0], k.where(k.is_finite(state[0]), state[0] * (1 / _HEADROOM), state[1])]

    def merge(self, a: State, b: State) -> State:
        return [a[0] + b[0], a[1] + b[1]]

    def finish(self, state: State, count: k.Value) -> State:
        total, small = state[0], k.pinned(state[1] / count)
        # Rounding must not take the mean of finite numbers past the largest float.
        limit = float(np.finfo(total.dtype).max) / _HEADROOM
        small = k.where(k.is_finite(small), k.clamp(small, -limit, limit), small)
        return [k.where(k.is_finite(total), total / count, small * _HEADROOM)]


class _Extreme(NamedTuple):
    """The greatest key, and perhaps the first index that has it."""

    state: tuple[k.DType, ...]
    kind: str
    source: k.DType

    @property
    def reverse(self) -> bool:
        return self.kind in ("min", "argmin", "all")

    def nothing(self) -> State:
        key, *index = self.state
        return [
            k.constant(~ordering.greatest(key), key),
            *(k.constant(ordering.greatest(t), t) for t in index),
        ]

    def start(self, values: Sequence[k.Value], index: k.Value) -> State:
        key = ordering.to_key(
            truth(values[0]) if self.kind in ("any", "all") else values[0], reverse=self.reverse
        )
        return [key, *(index.to(dtype) for dtype in self.state[1:])]

    def merge(self, a: State, b: State) -> State:
        if len(a) == 1:
            return [k.maximum(a[0], b[0])]
        first = (a[0] > b[0]) | (a[0] == b[0]) & (a[1] < b[1])
        return [k.where(first, x, y) for x, y in zip(a, b, strict=True)]

    def finish(self, state: State, count: k.Value) -> State:
        dtype = k.bool_ if self.kind in ("any", "all") else self.source
        return state[1:] or [ordering.from_key(state[0], dtype, reverse=self.reverse)]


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


def _can_overflow(source: k.DType, total: k.DType) -> bool:
    """Whether floats have the whole range of the type that they are added in."""
    is_wide = k.is_float(source) and source != k.f16
    return is_wide and k.is_float(total) and k.register_type(source).itemsize >= total.itemsize


@primitive
def reduced(kind: str, array: Array, axis: Axes, keepdims: bool = False, dtype: Any = None) -> Array:
    axes = tuple(range(array.ndim)) if axis is None else reduced_axes(kind, array, axis)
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
    reducer: Reducer
    if kind not in ("sum", "mean"):
        reducer = _Extreme(state, kind, array.dtype)
    elif kind == "mean" and _can_overflow(array.dtype, state[0]):
        reducer = _WideMean(state * 2)
    else:
        reducer = Total(state, kind == "mean")
    return reduce_axes(reducer, [array], axes, (result_type,))[0].restrided(shape)


def _reduce(kind: str, x: Any, axis: Axes, keepdims: bool, dtype: Any = None) -> Any:
    (array,), restore = operands(kind, x)
    return restore(reduced(kind, array, tuple(axis) if type(axis) is list else axis, keepdims, dtype))


@registered
@operation
def sum(x: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    """Sums by a tree, in float32 for half-precision data. Integers and bools give int64."""
    return _reduce("sum", x, axis, keepdims, dtype)


@registered
@operation
def mean(x: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    """Means, as accurate as `sum`, even where that overflows. Integers and bools give float64."""
    return _reduce("mean", x, axis, keepdims, dtype)


@registered
@operation
def max(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    """The greatest values, or NaN where there is one."""
    return _reduce("max", x, axis, keepdims)


@registered
@operation
def min(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    """The least values, or NaN where there is one."""
    return _reduce("min", x, axis, keepdims)


@registered
@operation
def argmax(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    """Where the first greatest value, or the first NaN, is."""
    return _reduce("argmax", x, None if axis is None else operator.index(axis), keepdims)


@registered
@operation
def argmin(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    """Where the first least value, or the first NaN, is."""
    return _reduce("argmin", x, None if axis is None else operator.index(axis), keepdims)


@registered
@operation
def any(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    """Whether some value is nonzero."""
    return _reduce("any", x, axis, keepdims)


@registered
@operation
def all(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    """Whether every value is nonzero."""
    return _reduce("all", x, axis, keepdims)


operations.update(amax=max, amin=min)
