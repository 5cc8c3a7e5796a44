"""Variances and standard deviations, in one pass."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from numpy.typing import DTypeLike

from tensight import kernel as k
from tensight.algorithms.copy import fill
from tensight.algorithms.reduce import State, reduce_axes
from tensight.array import Array, empty, operands
from tensight.array.docstrings import as_in_numpy
from tensight.array.dtypes import as_dtype, fitted
from tensight.array.typing import ArrayT, HostData
from tensight.graph import operation, primitive
from tensight.ops.reduction.api import Axes, reduced_shape


class _Moments(NamedTuple):
    """The `Reducer`. Its state is a count, a mean and the sum of squared distances from it, merged by Chan's rule.

    The counts of an unrolled tree are constants, so most of the divisions are done by the compiler.
    """

    state: tuple[k.DType, ...]
    correction: float
    is_root: bool
    skips_nan: bool

    def identity(self) -> State:
        return [k.constant(0, dtype) for dtype in self.state]

    def start(self, values: Sequence[k.Value], index: k.Value) -> State:
        value, (zero, *_) = values[0].to(self.state[0]), self.identity()
        if not self.skips_nan:
            return [zero + 1, value, zero]
        return [k.where(k.is_nan(value), zero, 1), k.where(k.is_nan(value), zero, value), zero]

    def merge(self, a: State, b: State) -> State:
        count, distance = a[0] + b[0], b[1] - a[1]
        shift = distance * (b[0] / k.maximum(count, 1))
        return [count, a[1] + shift, a[2] + b[2] + distance * a[0] * shift]

    def finish(self, state: State, count: k.Value) -> State:
        freedom = state[0] - self.correction
        variance = k.where(
            freedom > 0,
            state[2] / freedom,
            k.where((state[2] > 0) & (not self.skips_nan), math.inf, math.nan),
        )
        variance = k.where(k.is_finite(state[1]), variance, math.nan)
        return [k.sqrt(variance) if self.is_root else variance]


@primitive
def spread(name: str, array: Array, axis: Axes, keepdims: bool, dtype: Any, correction: float) -> Array:
    """`name` is "var", "std", "nanvar" or "nanstd"."""
    axes, shape = reduced_shape(name, array, axis, keepdims)
    usual = array.dtype if k.is_float(array.dtype) else fitted(k.f64, array.device)
    if not k.is_float(dtype := usual if dtype is None else as_dtype(dtype, array.device)):
        raise TypeError(f"{name}: dtype must be a float, not {dtype}")
    if not array.size:
        fill(result := empty(shape, dtype, array.device), math.nan)
        return result
    moments = _Moments((k.register_type(dtype),) * 3, correction, "std" in name, "nan" in name)
    return reduce_axes(moments, [array], axes, (dtype,))[0].restrided(shape)


def _spread(
    name: str,
    x: ArrayT | HostData,
    axis: Axes,
    keepdims: bool,
    dtype: Any,
    ddof: float,
    correction: float | None,
) -> ArrayT:
    if ddof and correction is not None:
        raise ValueError(f"{name}: ddof and correction are two names for one number; pass one")
    (array,), restore = operands(name, x)
    axes = tuple(axis) if type(axis) is list else axis
    return cast(ArrayT, restore(spread(name, array, axes, keepdims, dtype, float(correction or ddof))))


@as_in_numpy
@operation
def var(
    x: ArrayT | HostData, axis: Axes = None, dtype: DTypeLike | None = None, *,
    ddof: float = 0, keepdims: bool = False, correction: float | None = None,
) -> ArrayT:  # fmt: skip
    """The variance: the mean of the squared distances from the mean.

    >>> float(ts.var([1, 5]))
    4.0
    """
    return _spread("var", x, axis, keepdims, dtype, ddof, correction)


@as_in_numpy
@operation
def std(
    x: ArrayT | HostData, axis: Axes = None, dtype: DTypeLike | None = None, *,
    ddof: float = 0, keepdims: bool = False, correction: float | None = None,
) -> ArrayT:  # fmt: skip
    """The standard deviation: the square root of `var`.

    >>> float(ts.std([1, 5]))
    2.0
    """
    return _spread("std", x, axis, keepdims, dtype, ddof, correction)


@as_in_numpy
@operation
def nanvar(
    x: ArrayT | HostData, axis: Axes = None, dtype: DTypeLike | None = None, *,
    ddof: float = 0, keepdims: bool = False, correction: float | None = None,
) -> ArrayT:  # fmt: skip
    """`var` of the elements that are not NaN.

    >>> float(ts.nanvar([1, np.nan, 5]))
    4.0
    """
    return _spread("nanvar", x, axis, keepdims, dtype, ddof, correction)


@as_in_numpy
@operation
def nanstd(
    x: ArrayT | HostData, axis: Axes = None, dtype: DTypeLike | None = None, *,
    ddof: float = 0, keepdims: bool = False, correction: float | None = None,
) -> ArrayT:  # fmt: skip
    """`std` of the elements that are not NaN.

    >>> float(ts.nanstd([1, np.nan, 5]))
    2.0
    """
    return _spread("nanstd", x, axis, keepdims, dtype, ddof, correction)
