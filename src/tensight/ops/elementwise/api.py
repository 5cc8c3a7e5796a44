"""The public elementwise functions."""

from collections.abc import Callable
from typing import Any, Protocol, cast, overload

import numpy as np
from numpy.typing import DTypeLike

from tensight.array import Array, operands
from tensight.array.dtypes import named
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.backends import Device
from tensight.graph import operation
from tensight.ops.elementwise.builder import ExpressionBuilder


def _device_of(args: Any) -> Device:
    return next(arg.device for arg in args if type(arg) is Array)


@operation(takes_floats=True)
def apply(rule: str, *args: Any) -> Array:
    """Apply one of `RULES`, by name, to `Array`s and numbers."""
    builder = ExpressionBuilder(rule, _device_of(args))
    return builder.run(builder.apply(rule, *args))


def _call(rule: str, first: ArrayT | HostData, *others: ArrayLike) -> ArrayT:
    """`apply`, for any library's arrays."""
    arrays, restore = operands(rule, first, *others, numbers=True)
    return cast(ArrayT, restore(apply(rule, *arrays)))


_DOCSTRING = """{meaning}

Applied to each element as `numpy.{name}` is, on the device that the data is on.

Args:
    {args}

Returns:
    A new array of {shape}, with the dtype that NumPy would give.

>>> ts.{name}({example})
array({result})
"""


class UnaryFunction(Protocol):
    """The type of `exp` and the like."""

    def __call__(self, x: ArrayT | HostData, /) -> ArrayT: ...


class BinaryFunction(Protocol):
    """The type of `add` and the like. Either operand may be the one whose kind of array the result has."""

    @overload
    def __call__(self, a: ArrayLike, b: Array, /) -> Array: ...
    @overload
    def __call__(self, a: ArrayT, b: ArrayLike, /) -> ArrayT: ...
    @overload
    def __call__(self, a: HostData, b: ArrayT | HostData, /) -> ArrayT: ...


def _as_operation(function: Callable[..., Any], name: str, **text: str) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = _DOCSTRING.format(name=name, **text)
    # Some exponents have kernels of their own, so the plan of a power depends on the number anyway.
    return operation(takes_floats=name != "power")(function)


def _unary(name: str, meaning: str, example: str, result: str) -> UnaryFunction:
    """The public function for a rule. Its docstring has the arguments of an `example`, and their printed `result`."""

    def function(x: ArrayT | HostData, /) -> ArrayT:
        return _call(name, x)

    args, shape = "x: An array, or Python numbers.", "the shape of `x`"
    public: UnaryFunction = _as_operation(
        function, name, meaning=meaning, args=args, shape=shape, example=example, result=result
    )
    return public


def _binary(name: str, meaning: str, example: str, result: str) -> BinaryFunction:
    """As `_unary`, for a rule of two operands."""

    def function(a: ArrayT | HostData, b: ArrayLike, /) -> ArrayT:
        return _call(name, a, b)

    args, shape = "a, b: Arrays or Python numbers, which broadcast together.", "their common shape"
    public: BinaryFunction = _as_operation(
        function, name, meaning=meaning, args=args, shape=shape, example=example, result=result
    )
    return public


add = _binary("add", "The sum `a + b`.", "[1, 2, 3], 10", "[11, 12, 13]")
subtract = _binary("subtract", "The difference `a - b`.", "[5, 7], [1, 2]", "[4, 5]")
multiply = _binary("multiply", "The product `a * b`.", "[1, 2, 3], 2", "[2, 4, 6]")
divide = _binary("divide", "The quotient `a / b`, as floats even for integers.", "[1, 3], 2", "[0.5, 1.5]")
floor_divide = _binary(
    "floor_divide",
    "The quotient `a // b`, rounded down. An integer divided by 0 gives 0.",
    "[7, -7], 2",
    "[ 3, -4]",
)
remainder = _binary("remainder", "The remainder `a % b`, which has the sign of `b`.", "[7, -7], 3", "[1, 2]")
power = _binary("power", "`a` raised to the power `b`.", "[2, 3], 2", "[4, 9]")
maximum = _binary("maximum", "The greater of `a` and `b`, or NaN if either is.", "[1, 5], 3", "[3, 5]")
minimum = _binary("minimum", "The lesser of `a` and `b`, or NaN if either is.", "[1, 5], 3", "[1, 3]")
equal = _binary("equal", "Whether `a == b`.", "[1, 2], 2", "[False,  True]")
not_equal = _binary("not_equal", "Whether `a != b`.", "[1, 2], 2", "[ True, False]")
less = _binary("less", "Whether `a < b`.", "[1, 2], 2", "[ True, False]")
less_equal = _binary("less_equal", "Whether `a <= b`.", "[2, 3], 2", "[ True, False]")
greater = _binary("greater", "Whether `a > b`.", "[2, 3], 2", "[False,  True]")
greater_equal = _binary("greater_equal", "Whether `a >= b`.", "[1, 2], 2", "[False,  True]")
logical_and = _binary(
    "logical_and", "Whether both `a` and `b` are nonzero.", "[0, 2], [1, 1]", "[False,  True]"
)
logical_or = _binary("logical_or", "Whether `a` or `b` is nonzero.", "[0, 2], [0, 0]", "[False,  True]")
logical_xor = _binary(
    "logical_xor", "Whether exactly one of `a` and `b` is nonzero.", "[0, 2], [1, 1]", "[ True, False]"
)
bitwise_and = _binary("bitwise_and", "The bitwise `a & b` of integers or bools.", "[5, 6], 3", "[1, 2]")
bitwise_or = _binary("bitwise_or", "The bitwise `a | b` of integers or bools.", "[4, 6], 1", "[5, 7]")
bitwise_xor = _binary("bitwise_xor", "The bitwise `a ^ b` of integers or bools.", "[5, 6], 3", "[6, 5]")
left_shift = _binary("left_shift", "The integers `a << b`.", "[1, 2], 2", "[4, 8]")
right_shift = _binary(
    "right_shift", "The integers `a >> b`, which keep their sign.", "[8, -8], 2", "[ 2, -2]"
)
arctan2 = _binary(
    "arctan2",
    "The angle of the point x = `b`, y = `a`, in radians.",
    "[0, 1], [-1, 0]",
    "[3.14159265, 1.57079633]",
)
hypot = _binary(
    "hypot", "`sqrt(a**2 + b**2)`, even where the squares would overflow.", "[3, 5], [4, 12]", "[ 5., 13.]"
)
copysign = _binary(
    "copysign", "The magnitude of `a` with the sign of `b`.", "[1.0, -2.0], [-1.0, 1.0]", "[-1.,  2.]"
)

negative = _unary("negative", "The negation `-x`.", "[1, -2]", "[-1,  2]")
positive = _unary("positive", "`+x`, which is a copy.", "[1, -2]", "[ 1, -2]")
absolute = _unary("absolute", "The absolute value.", "[1, -2]", "[1, 2]")
abs = absolute
sign = _unary("sign", "-1, 0 or 1, by the sign of `x`. NaN stays NaN.", "[-5, 0, 3]", "[-1,  0,  1]")
square = _unary("square", "The square `x * x`.", "[2, -3]", "[4, 9]")
reciprocal = _unary(
    "reciprocal", "`1 / x`. For integers it is truncated to an integer.", "[2.0, 4.0]", "[0.5 , 0.25]"
)
sqrt = _unary("sqrt", "The square root, or NaN if `x` is negative.", "[4.0, 9.0]", "[2., 3.]")
exp = _unary("exp", "The exponential `e**x`.", "[0.0, 1.0]", "[1.        , 2.71828183]")
exp2 = _unary("exp2", "`2**x`.", "[1.0, 3.0]", "[2., 8.]")
expm1 = _unary("expm1", "`exp(x) - 1`, accurate even for `x` near 0.", "[1e-20]", "[1.e-20]")
log = _unary("log", "The natural logarithm.", "[1.0, np.e]", "[0., 1.]")
log2 = _unary("log2", "The logarithm to base 2.", "[2.0, 8.0]", "[1., 3.]")
log10 = _unary("log10", "The logarithm to base 10.", "[10.0, 1000.0]", "[1., 3.]")
log1p = _unary("log1p", "`log(1 + x)`, accurate even for `x` near 0.", "[1e-20]", "[1.e-20]")
sin = _unary("sin", "The sine of an angle in radians.", "[0.0, np.pi / 2]", "[0., 1.]")
cos = _unary("cos", "The cosine of an angle in radians.", "[0.0, np.pi]", "[ 1., -1.]")
tan = _unary("tan", "The tangent of an angle in radians.", "[0.0, np.pi / 4]", "[0., 1.]")
arcsin = _unary("arcsin", "The inverse sine, from -pi/2 to pi/2.", "[1.0]", "[1.57079633]")
arccos = _unary("arccos", "The inverse cosine, from 0 to pi.", "[-1.0]", "[3.14159265]")
arctan = _unary("arctan", "The inverse tangent, from -pi/2 to pi/2.", "[1.0]", "[0.78539816]")
sinh = _unary("sinh", "The hyperbolic sine.", "[1.0]", "[1.17520119]")
cosh = _unary("cosh", "The hyperbolic cosine.", "[1.0]", "[1.54308063]")
tanh = _unary("tanh", "The hyperbolic tangent.", "[1.0]", "[0.76159416]")
floor = _unary("floor", "`x` rounded down.", "[1.5, -1.5]", "[ 1., -2.]")
ceil = _unary("ceil", "`x` rounded up.", "[1.5, -1.5]", "[ 2., -1.]")
trunc = _unary("trunc", "`x` rounded toward zero.", "[1.5, -1.5]", "[ 1., -1.]")
rint = _unary(
    "rint", "`x` rounded to the nearest whole number, with ties to even.", "[0.5, 1.5, 2.6]", "[0., 2., 3.]"
)
isnan = _unary("isnan", "Whether `x` is NaN.", "[np.inf, np.nan]", "[False,  True]")
isinf = _unary("isinf", "Whether `x` is infinite, of either sign.", "[-np.inf, np.nan]", "[ True, False]")
isfinite = _unary(
    "isfinite", "Whether `x` is neither infinite nor NaN.", "[1.0, np.inf, np.nan]", "[ True, False, False]"
)
logical_not = _unary("logical_not", "Whether `x` is zero.", "[0, 2]", "[ True, False]")
invert = _unary("invert", "The bitwise `~x` of integers, or the logical not of bools.", "[0, 5]", "[-1, -6]")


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
    return _call("where", condition, x, y)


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
    return _call("gelu", x)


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
    return _call("sigmoid", x)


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
    return _call("silu", x)


@operation(takes_floats=True)
def _clip(x: Any, low: Any, high: Any) -> Array:
    builder = ExpressionBuilder("clip", _device_of((x, low, high)))
    value = builder.symbol(x)
    if value.dtype.kind in "iu":  # as in NumPy, a bound that the dtype cannot reach is no bound
        limits = np.iinfo(value.dtype)
        low = None if low.__class__ is int and low < limits.min else low
        high = None if high.__class__ is int and high > limits.max else high
    value = value if low is None else builder.apply("maximum", value, low)
    return builder.run(value if high is None else builder.apply("minimum", value, high))


@operation(takes_floats=True)
def clip(x: ArrayT | HostData, /, min: ArrayLike | None = None, max: ArrayLike | None = None) -> ArrayT:
    """Limit each element to a range. NaN stays NaN.

    Args:
        x: An array, or Python numbers.
        min, max: The bounds, which broadcast with `x`. None is no bound.

    Returns:
        A new array of `minimum(maximum(x, min), max)`.

    >>> ts.clip([-5, 3, 300], 0, 255)
    array([  0,   3, 255])
    """
    arrays, restore = operands("clip", *(given for given in (x, min, max) if given is not None), numbers=True)
    return cast(
        ArrayT, restore(_clip(*(None if given is None else arrays.pop(0) for given in (x, min, max))))
    )


@operation
def _converted(x: Array, dtype: Any) -> Array:
    builder = ExpressionBuilder("astype", x.device)
    return builder.run(builder.astype(x, dtype))


@operation
def astype(x: ArrayT | HostData, dtype: DTypeLike, /) -> ArrayT:
    """Convert to another dtype. A float becomes an integer by truncation, and must fit it.

    Args:
        x: An array, or Python numbers.
        dtype: A NumPy dtype or its name, or "bfloat16".

    Returns:
        A new array, even if the dtype is the same.

    >>> ts.astype([1.9, -1.9], "int8")
    array([ 1, -1], dtype=int8)
    """
    (array,), restore = operands("astype", x)
    return cast(ArrayT, restore(_converted(array, named(dtype))))
