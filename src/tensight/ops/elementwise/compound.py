"""The elementwise functions that are several rules, or have other arguments than a ufunc's."""

from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from tensight import kernel as k
from tensight import locks, symbolic
from tensight.array import Array, asarray, operands
from tensight.array.docstrings import as_in_numpy
from tensight.array.dtypes import named, result_type
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.backends import Device, get_device
from tensight.graph import operation
from tensight.ops.elementwise.builder import ExpressionBuilder, Symbol, device_of, type_of
from tensight.ops.elementwise.output import stored
from tensight.ops.elementwise.ufuncs import Out, call


def _start(name: str, *given: Any) -> tuple[ExpressionBuilder, list[Any], Any]:
    """A builder, the arguments as its operands (None stays None), and the way back to the caller's library."""
    arrays, restore = operands(name, *(x for x in given if x is not None), numbers=True)
    builder = ExpressionBuilder(name, device_of(arrays))
    return builder, [None if x is None else arrays.pop(0) for x in given], restore


@operation(takes_floats=True)
def where(condition: ArrayT | HostData, x: ArrayLike, y: ArrayLike, /) -> ArrayT:
    """Choose each element from one of two arrays.

    Args:
        condition: Where this is nonzero the result is `x`, and elsewhere `y`.
        x, y: Arrays or Python numbers. All three arguments broadcast together.

    Returns:
        A new array of their common shape, with the dtype that `x` and `y` promote to.

    >>> x = np.array([-1, 2, -3])
    >>> ts.where(x > 0, x, 0)
    array([0, 2, 0])
    """
    return call("where", condition, x, y)


@operation
def gelu(x: ArrayT | HostData, /) -> ArrayT:
    """`x` times the standard normal distribution function of `x`: the exact GELU, not the form with tanh.

    Args:
        x: An array, or Python numbers.

    Returns:
        A new array of the shape of `x`. Floats keep their dtype, and other dtypes become floats as for `exp`.

    >>> ts.gelu([0.0, 1.0])
    array([0.        , 0.84134475])
    """
    return call("gelu", x)


@operation
def sigmoid(x: ArrayT | HostData, /) -> ArrayT:
    """The logistic function, `1 / (1 + exp(-x))`.

    Args:
        x: An array, or Python numbers.

    Returns:
        A new array of the shape of `x`. Floats keep their dtype, and other dtypes become floats as for `exp`.

    >>> ts.sigmoid([0.0, np.inf])
    array([0.5, 1. ])
    """
    return call("sigmoid", x)


@operation
def silu(x: ArrayT | HostData, /) -> ArrayT:
    """`x * sigmoid(x)`, also called swish.

    Args:
        x: An array, or Python numbers.

    Returns:
        A new array of the shape of `x`. Floats keep their dtype, and other dtypes become floats as for `exp`.

    >>> ts.silu([0.0, 1.0])
    array([0.        , 0.73105858])
    """
    return call("silu", x)


@operation
def erf(x: ArrayT | HostData, /) -> ArrayT:
    """The error function.

    Args:
        x: An array, or Python numbers.

    Returns:
        A new array of the shape of `x`. Floats keep their dtype, and other dtypes become floats as for `exp`.

    >>> ts.erf([0.0, 1.0])
    array([0.        , 0.84270079])
    """
    return call("erf", x)


@operation
def hardsigmoid(x: ArrayT | HostData, /) -> ArrayT:
    """`clip(x / 6 + 0.5, 0, 1)`.

    Args:
        x: An array, or Python numbers.

    Returns:
        A new array of the shape of `x`. Floats keep their dtype, and other dtypes become floats as for `exp`.

    >>> ts.hardsigmoid([-4.0, 0.0, 3.0])
    array([0. , 0.5, 1. ])
    """
    return call("hardsigmoid", x)


@operation
def hardswish(x: ArrayT | HostData, /) -> ArrayT:
    """`x * hardsigmoid(x)`.

    Args:
        x: An array, or Python numbers.

    Returns:
        A new array of the shape of `x`. Floats keep their dtype, and other dtypes become floats as for `exp`.

    >>> ts.hardswish([1.5, 4.0])
    array([1.125, 4.   ])
    """
    return call("hardswish", x)


@operation(takes_floats=True)
def _clip(x: Any, low: Any, high: Any) -> Any:
    builder, (x, low, high), restore = _start("clip", x, low, high)
    value = builder.symbol(x)
    if value.dtype.kind in "iu":  # as in NumPy, a bound that the dtype cannot reach is no bound
        limits = np.iinfo(value.dtype)
        low = None if low.__class__ is int and low < limits.min else low
        high = None if high.__class__ is int and high > limits.max else high
    value = value if low is None else builder.apply("maximum", value, low)
    return restore(builder.run(value if high is None else builder.apply("minimum", value, high)))


@operation(takes_floats=True)
def clip(
    x: ArrayT | HostData,
    /,
    min: ArrayLike | None = None,
    max: ArrayLike | None = None,
    out: Out = None,
    *,
    a_min: ArrayLike | None = None,
    a_max: ArrayLike | None = None,
) -> ArrayT:
    """Limit each element to a range. NaN stays NaN.

    Args:
        x: An array, or Python numbers.
        min, max: The bounds, which broadcast with `x`. None is no bound.
        out: An array to store the result in, which may be `x`.
        a_min, a_max: NumPy's older names for `min` and `max`.

    Returns:
        `out`, or a new array of `minimum(maximum(x, min), max)`.

    >>> ts.clip([-5, 3, 300], 0, 255)
    array([  0,   3, 255])
    """
    if (min is not None and a_min is not None) or (max is not None and a_max is not None):
        raise ValueError("clip: a bound is given twice, as min or max and as a_min or a_max")
    result = _clip(x, a_min if min is None else min, a_max if max is None else max)
    return cast(ArrayT, stored("clip", result, out))


@operation
def _converted(x: Array, dtype: Any) -> Array:
    builder = ExpressionBuilder("astype", x.device)
    return builder.run(builder.astype(x, dtype))


@operation
def astype(
    x: ArrayT | HostData, dtype: DTypeLike, /, *, copy: bool = True, device: str | Device | None = None
) -> ArrayT:
    """Convert to another dtype. A float becomes an integer by truncation, and must fit it.

    Args:
        x: An array, or Python numbers.
        dtype: A NumPy dtype or its name, or "bfloat16".
        copy: Whether to make a new array even if nothing changes.
        device: Where the result is to be. If `x` is elsewhere, the result is an `Array`.

    Returns:
        A new array, or without `copy` perhaps `x`.

    >>> ts.astype([1.9, -1.9], "int8")
    array([ 1, -1], dtype=int8)
    """
    if device is not None and get_device(device) != asarray(x).device:
        return cast(ArrayT, asarray(x, dtype, device))
    (array,), restore = operands("astype", x)
    return cast(
        ArrayT, restore(_converted(array, named(dtype)) if copy or named(dtype) != array.dtype else array)
    )


@operation
@as_in_numpy
def real(x: ArrayT | HostData, /) -> ArrayT:
    """The real part, which is `x` itself, as there are no complex dtypes.

    >>> ts.real([1, 2])
    array([1, 2])
    """
    (array,), restore = operands("real", x)
    return cast(ArrayT, restore(array))


@operation
@as_in_numpy
def imag(x: ArrayT | HostData, /) -> ArrayT:
    """The imaginary part, which is zero, as there are no complex dtypes.

    >>> ts.imag([1, 2])
    array([0, 0])
    """
    return call("imag", x)


def _round_integers(builder: ExpressionBuilder, x: Symbol, unit: int) -> Symbol:
    """To a multiple of a power of ten, exactly."""
    f = builder.apply
    if unit > np.iinfo(x.dtype).max:
        return f("multiply", x, 0)
    whole, rest = f("floor_divide", x, unit), f("remainder", x, unit)
    # A tie goes up if `whole` is odd.
    goes_up = f("greater", f("add", rest, f("bitwise_and", whole, 1)), unit // 2)
    return f("multiply", f("add", whole, goes_up), unit)


def _round_floats(builder: ExpressionBuilder, x: Symbol, decimals: int, wide: k.DType) -> Symbol:
    if not decimals:
        return builder.apply("rint", x)
    there, back = ("multiply", "divide") if decimals > 0 else ("divide", "multiply")
    unit = 10.0 ** min(abs(decimals), 308)
    scaled = builder.apply(there, builder.astype(x, wide), unit)
    return builder.astype(builder.apply(back, builder.apply("rint", scaled), unit), x.dtype)


@operation
@as_in_numpy
def round(x: ArrayT | HostData, /, decimals: int = 0, out: Out = None) -> ArrayT:
    """Round to a number of decimal places, with ties to even. A negative number rounds to tens, hundreds and so on.

    >>> ts.round([0.125, 2.718], 2)
    array([0.12, 2.72])
    """
    builder, (array,), restore = _start("round", x)
    value, decimals = builder.symbol(array), int(symbolic.index(decimals))
    if value.dtype.kind not in "iu":
        if value.dtype == k.bool_ and decimals:
            raise TypeError("round: bools have no decimal places")
        value = _round_floats(builder, value, decimals, k.register_type(value.dtype))
    elif decimals < 0:
        value = _round_integers(builder, value, 10 ** min(-decimals, 20))
    return cast(ArrayT, stored("round", restore(builder.run(value)), out))


around = round


@operation(takes_floats=True)
@as_in_numpy
def divmod(a: ArrayT | HostData, b: ArrayLike, /) -> tuple[ArrayT, ArrayT]:
    """`a // b` and `a % b`, from one kernel.

    >>> ts.divmod([7, -7], 2)
    (array([ 3, -4]), array([1, 1]))
    """
    builder, given, restore = _start("divmod", a, b)
    args = [builder.symbol(x) if type(x) is Array else x for x in given]
    whole, rest = builder.run_all([builder.apply(rule, *args) for rule in ("floor_divide", "remainder")])
    return restore(whole), restore(rest)


@operation(takes_floats=True)
@as_in_numpy
def isclose(
    a: ArrayT | HostData,
    b: ArrayLike,
    rtol: ArrayLike = 1e-05,
    atol: ArrayLike = 1e-08,
    equal_nan: bool = False,
) -> ArrayT:
    """Whether `abs(a - b) <= atol + rtol * abs(b)`. An infinity is close only to itself.

    >>> ts.isclose([1.0, 1.0, np.inf], [1.000001, 1.1, np.inf])
    array([ True, False,  True])
    """
    builder, given, restore = _start("isclose", a, b, rtol, atol)
    (*pair, relative, absolute), f = given, builder.apply
    dtype = result_type([*map(type_of, pair), float], device_of(given))
    x, y = (builder.symbol(item, dtype) for item in pair)
    # The default `atol` would be 0 in half precision.
    reference = builder.astype(y, k.register_type(dtype))
    bound = f("add", absolute, f("multiply", relative, f("absolute", reference)))
    is_near = f("less_equal", f("absolute", f("subtract", x, reference)), bound)
    close = f("logical_or", f("logical_and", is_near, f("isfinite", y)), f("equal", x, y))
    if equal_nan:
        close = f("logical_or", close, f("logical_and", f("isnan", x), f("isnan", y)))
    return cast(ArrayT, restore(builder.run(close)))


@operation(takes_floats=True)
@as_in_numpy
def nan_to_num(
    x: ArrayT | HostData,
    copy: bool = True,
    nan: ArrayLike = 0.0,
    posinf: ArrayLike | None = None,
    neginf: ArrayLike | None = None,
) -> ArrayT:
    """Replace NaN, and by default put the dtype's extremes in the place of infinities.

    >>> ts.nan_to_num([np.nan, -np.inf, 2.0], neginf=-1)
    array([ 0., -1.,  2.])
    """
    builder, (array, *given), restore = _start("nan_to_num", x, nan, posinf, neginf)
    value = source = builder.symbol(array)
    if k.is_float(dtype := source.dtype):
        largest = float((locks.imported("ml_dtypes") if k.is_bfloat16(dtype) else np).finfo(dtype).max)
        for test, new, default in zip(
            ("isnan", "isposinf", "isneginf"), given, (0.0, largest, -largest), strict=True
        ):
            number = builder.astype(builder.symbol(default if new is None else new, dtype), dtype)
            value = builder.apply("where", builder.apply(test, source), number, value)
    in_place = not copy and not isinstance(x, list | tuple | int | float | np.generic)
    return cast(ArrayT, stored("nan_to_num", restore(builder.run(value)), x if in_place else None))
