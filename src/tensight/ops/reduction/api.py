"""`sum`, `mean`, `max`, `min`, `argmax`, `argmin`, `any` and `all`."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import DTypeLike

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms import ordering
from tensight.algorithms.copy import fill
from tensight.algorithms.predicates import truth
from tensight.algorithms.reduce import Reducer, State, reduce_axes
from tensight.algorithms.views import reshaped
from tensight.array import Array, empty, operands
from tensight.array.dtypes import as_dtype, fitted
from tensight.array.typing import ArrayT, HostData
from tensight.graph import operation, primitive
from tensight.ops.shape.views import reduced_axes

Axes = int | Sequence[int] | None
_EMPTY_RESULTS = {"sum": 0, "mean": math.nan, "any": False, "all": True}
_HEADROOM = 2.0**64  # more than any array has elements


class Total(NamedTuple):
    """The `Reducer` for the sum or the mean of one array, or of the elementwise product of several."""

    state: tuple[k.DType, ...]
    averages: bool = False

    def identity(self) -> State:
        return [k.constant(0, self.state[0])]

    def start(self, values: Sequence[k.Value], index: k.Value) -> State:
        return [functools.reduce(operator.mul, (value.to(self.state[0]) for value in values))]

    def merge(self, a: State, b: State) -> State:
        return [a[0] + b[0]]

    def finish(self, state: State, count: k.Value) -> State:
        return [state[0] / count] if self.averages else state


class _OverflowSafeMean(NamedTuple):
    """The `Reducer` for the mean of floats whose sum may overflow.

    Beside the plain sum, its backup is the sum of the elements divided by `_HEADROOM`, which cannot overflow. The
    backup alone would not do, since small elements underflow in it.
    """

    state: tuple[k.DType, ...]

    def without_backup(self) -> Total:
        return Total(self.state[:1], averages=True)

    def identity(self) -> State:
        return [k.constant(0, dtype) for dtype in self.state]

    def start(self, values: Sequence[k.Value], index: k.Value) -> State:
        value = values[0].to(self.state[0])
        return [value, k.optimization_barrier(value * (1 / _HEADROOM))]

    def restore_backup(self, state: State) -> State:
        return [state[0], k.where(k.is_finite(state[0]), state[0] * (1 / _HEADROOM), state[1])]

    def merge(self, a: State, b: State) -> State:
        return [a[0] + b[0], a[1] + b[1]]

    def finish(self, state: State, count: k.Value) -> State:
        total, scaled = state[0], k.optimization_barrier(state[1] / count)
        # Rounding must not take the mean of finite numbers past the largest float.
        limit = float(np.finfo(total.dtype).max) / _HEADROOM
        scaled = k.where(k.is_finite(scaled), k.clamp(scaled, -limit, limit), scaled)
        return [k.where(k.is_finite(total), total / count, scaled * _HEADROOM)]


class _Extreme(NamedTuple):
    """The `Reducer` for `max`, `min`, `argmax`, `argmin`, `any` and `all`.

    Its state is the greatest `ordering` key and, for `argmax` and `argmin`, the first index that has it.
    """

    state: tuple[k.DType, ...]
    kind: str
    source: k.DType

    @property
    def reverse(self) -> bool:
        return self.kind in ("min", "argmin", "all")

    def identity(self) -> State:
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
    """The dtype of a sum of `count` elements: NumPy's choice, but int64 for the unsigned types too."""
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
    """The dtype of a reduction's result, and those of its accumulators."""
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
    # The index has some slack, since a kernel may step past the end before it checks.
    return fitted(k.i64, array.device), (key, k.i32 if count < 2**31 - 2**20 else k.i64)


def _can_overflow(source: k.DType, total: k.DType) -> bool:
    """Whether floats have the whole range of the type that they are added in."""
    is_wide = k.is_float(source) and source != k.f16
    return is_wide and k.is_float(total) and k.register_type(source).itemsize >= total.itemsize


@primitive
def reduced(kind: str, array: Array, axis: Axes, keepdims: bool = False, dtype: Any = None) -> Array:
    """The reduction that `kind` names, such as "sum" or "argmax"."""
    axes = tuple(range(array.ndim)) if axis is None else reduced_axes(kind, array, axis)
    shape = [1 if n in axes else size for n, size in enumerate(array.shape) if keepdims or n not in axes]
    count = math.prod(array.shape[n] for n in axes)
    result_type, state = _types(kind, array, count, dtype)
    if not array.size:
        if not count and kind not in _EMPTY_RESULTS:
            raise ValueError(f"{kind}: axis {axis} of shape {array.shape} is empty")
        fill(
            result := empty(shape, result_type, array.device), _EMPTY_RESULTS.get(kind, 0) if not count else 0
        )
        return result
    if len(state) == 2 and len(axes) > 1:  # an index counts through the flattened array
        array, axes = reshaped(array, (count,)), (0,)
    reducer: Reducer
    if kind not in ("sum", "mean"):
        reducer = _Extreme(state, kind, array.dtype)
    elif kind == "mean" and _can_overflow(array.dtype, state[0]):
        reducer = _OverflowSafeMean(state * 2)
    else:
        reducer = Total(state, kind == "mean")
    return reduce_axes(reducer, [array], axes, (result_type,))[0].restrided(shape)


def _reduce(kind: str, x: ArrayT | HostData, axis: Axes, keepdims: bool, dtype: Any = None) -> ArrayT:
    (array,), restore = operands(kind, x)
    return cast(
        ArrayT, restore(reduced(kind, array, tuple(axis) if type(axis) is list else axis, keepdims, dtype))
    )


@operation
def sum(
    x: ArrayT | HostData, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> ArrayT:
    """The sum along some axes. It adds by a tree, and half precision in float32, so it is more accurate than NumPy's.

    Args:
        x: An array.
        axis: The axis or axes to reduce; by default all.
        dtype: That of the result. By default floats keep theirs, and integers and bools give int64. A device without
            int64 gives int32 if the sum cannot overflow it, and otherwise raises `TypeError`.
        keepdims: Whether the reduced axes stay, with size 1.

    Returns:
        The sums. That of no elements is 0.

    >>> ts.sum([[1, 2], [3, 4]], axis=1)
    array([3, 7])
    """
    return _reduce("sum", x, axis, keepdims, dtype)


@operation
def mean(
    x: ArrayT | HostData, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> ArrayT:
    """The mean along some axes. It is as accurate as `sum`, and finite for finite floats even where their sum is not.

    Args:
        x: An array.
        axis: The axis or axes to reduce; by default all.
        dtype: That of the result. By default floats keep theirs, and integers and bools give float64, or float32 on a
            device without it.
        keepdims: Whether the reduced axes stay, with size 1.

    Returns:
        The means. That of no elements is NaN.

    >>> ts.mean([[1, 2], [3, 4]], axis=0)
    array([2., 3.])
    """
    return _reduce("mean", x, axis, keepdims, dtype)


@operation
def max(x: ArrayT | HostData, axis: Axes = None, *, keepdims: bool = False) -> ArrayT:
    """The greatest value along some axes.

    Args:
        x: An array.
        axis: The axis or axes to reduce; by default all. None of them may be empty.
        keepdims: Whether the reduced axes stay, with size 1.

    Returns:
        An array of the dtype of `x`, which is NaN wherever one of the reduced elements is.

    >>> ts.max([[1, 5], [4, 2]], axis=1)
    array([5, 4])
    """
    return _reduce("max", x, axis, keepdims)


@operation
def min(x: ArrayT | HostData, axis: Axes = None, *, keepdims: bool = False) -> ArrayT:
    """The least value along some axes.

    Args:
        x: An array.
        axis: The axis or axes to reduce; by default all. None of them may be empty.
        keepdims: Whether the reduced axes stay, with size 1.

    Returns:
        An array of the dtype of `x`, which is NaN wherever one of the reduced elements is.

    >>> ts.min([[1, 5], [4, 2]], axis=1)
    array([1, 2])
    """
    return _reduce("min", x, axis, keepdims)


@operation
def argmax(x: ArrayT | HostData, axis: int | None = None, *, keepdims: bool = False) -> ArrayT:
    """The index of the greatest value along an axis. Ties go to the lowest index, and a NaN wins over any number.

    Args:
        x: An array.
        axis: The axis to search, which must not be empty, or None for the flattened array.
        keepdims: Whether the reduced axes stay, with size 1.

    Returns:
        int64 indices, or int32 on a device without int64.

    >>> ts.argmax([[1, 5, 5], [4, 2, 2]], axis=1)
    array([1, 0])
    """
    return _reduce("argmax", x, None if axis is None else symbolic.index(axis), keepdims)


@operation
def argmin(x: ArrayT | HostData, axis: int | None = None, *, keepdims: bool = False) -> ArrayT:
    """The index of the least value along an axis. Ties go to the lowest index, and a NaN wins over any number.

    Args:
        x: An array.
        axis: The axis to search, which must not be empty, or None for the flattened array.
        keepdims: Whether the reduced axes stay, with size 1.

    Returns:
        int64 indices, or int32 on a device without int64.

    >>> ts.argmin([[1, 5, 5], [4, 2, 2]], axis=1)
    array([0, 1])
    """
    return _reduce("argmin", x, None if axis is None else symbolic.index(axis), keepdims)


@operation
def any(x: ArrayT | HostData, axis: Axes = None, *, keepdims: bool = False) -> ArrayT:
    """Whether some element along some axes is nonzero. NaN is.

    Args:
        x: An array.
        axis: The axis or axes to reduce; by default all.
        keepdims: Whether the reduced axes stay, with size 1.

    Returns:
        Bools; False where there are no elements.

    >>> ts.any([[0, 3], [0, 0]], axis=1)
    array([ True, False])
    """
    return _reduce("any", x, axis, keepdims)


@operation
def all(x: ArrayT | HostData, axis: Axes = None, *, keepdims: bool = False) -> ArrayT:
    """Whether every element along some axes is nonzero. NaN is.

    Args:
        x: An array.
        axis: The axis or axes to reduce; by default all.
        keepdims: Whether the reduced axes stay, with size 1.

    Returns:
        Bools; True where there are no elements.

    >>> ts.all([[1, 3], [0, 2]], axis=1)
    array([ True, False])
    """
    return _reduce("all", x, axis, keepdims)
