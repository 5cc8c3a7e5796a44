"""The public elementwise functions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensight.array import Array, operands
from tensight.array.dtypes import named
from tensight.array.operators import registered
from tensight.backends import Device
from tensight.graph import operation
from tensight.ops.elementwise.builder import ExpressionBuilder


def _device_of(args: Any) -> Device:
    return next(arg.device for arg in args if type(arg) is Array)


@operation(takes_floats=True)
def apply(rule: str, *args: Any) -> Array:
    """One rule, on `Array`s and numbers."""
    builder = ExpressionBuilder(rule, _device_of(args))
    return builder.run(builder.apply(rule, *args))


def _call(rule: str, *args: Any) -> Any:
    arrays, restore = operands(rule, *args, numbers=True)
    return restore(apply(rule, *arrays))


def _named(name: str, function: Callable[..., Any]) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"As `numpy.{name}`, on the device that the arrays are on."
    # Some exponents have kernels of their own, so the plan of a power depends on the number anyway.
    return registered(operation(takes_floats=name != "power")(function))


def _unary(name: str) -> Callable[[Any], Any]:
    function: Callable[[Any], Any] = _named(name, lambda x, /: _call(name, x))
    return function


def _binary(name: str) -> Callable[[Any, Any], Any]:
    function: Callable[[Any, Any], Any] = _named(name, lambda a, b, /: _call(name, a, b))
    return function


add = _binary("add")
subtract = _binary("subtract")
multiply = _binary("multiply")
divide = _binary("divide")
floor_divide = _binary("floor_divide")
remainder = _binary("remainder")
power = _binary("power")
maximum = _binary("maximum")
minimum = _binary("minimum")
equal = _binary("equal")
not_equal = _binary("not_equal")
less = _binary("less")
less_equal = _binary("less_equal")
greater = _binary("greater")
greater_equal = _binary("greater_equal")
logical_and = _binary("logical_and")
logical_or = _binary("logical_or")
logical_xor = _binary("logical_xor")
bitwise_and = _binary("bitwise_and")
bitwise_or = _binary("bitwise_or")
bitwise_xor = _binary("bitwise_xor")
left_shift = _binary("left_shift")
right_shift = _binary("right_shift")
arctan2 = _binary("arctan2")
hypot = _binary("hypot")
copysign = _binary("copysign")

negative = _unary("negative")
positive = _unary("positive")
absolute = _unary("absolute")
sign = _unary("sign")
square = _unary("square")
reciprocal = _unary("reciprocal")
sqrt = _unary("sqrt")
exp = _unary("exp")
exp2 = _unary("exp2")
expm1 = _unary("expm1")
log = _unary("log")
log2 = _unary("log2")
log10 = _unary("log10")
log1p = _unary("log1p")
sin = _unary("sin")
cos = _unary("cos")
tan = _unary("tan")
arcsin = _unary("arcsin")
arccos = _unary("arccos")
arctan = _unary("arctan")
sinh = _unary("sinh")
cosh = _unary("cosh")
tanh = _unary("tanh")
floor = _unary("floor")
ceil = _unary("ceil")
trunc = _unary("trunc")
rint = _unary("rint")
isnan = _unary("isnan")
isinf = _unary("isinf")
isfinite = _unary("isfinite")
logical_not = _unary("logical_not")
invert = _unary("invert")


@registered
@operation(takes_floats=True)
def where(condition: Any, x: Any, y: Any, /) -> Any:
    """`x` where the condition holds, and `y` elsewhere."""
    return _call("where", condition, x, y)


@operation
def gelu(x: Any, /) -> Any:
    """x times the standard normal distribution function of x, in its exact form."""
    return _call("gelu", x)


@operation
def sigmoid(x: Any, /) -> Any:
    """1 / (1 + exp(-x))."""
    return _call("sigmoid", x)


@operation
def silu(x: Any, /) -> Any:
    """x times its sigmoid."""
    return _call("silu", x)


@operation(takes_floats=True)
def _clip(x: Any, low: Any, high: Any) -> Array:
    builder = ExpressionBuilder("clip", _device_of((x, low, high)))
    held = builder.symbol(x)
    if held.dtype.kind in "iu":  # as in NumPy, a bound that the dtype cannot reach is no bound
        limits = np.iinfo(held.dtype)
        low = None if type(low) is int and low < limits.min else low
        high = None if type(high) is int and high > limits.max else high
    held = held if low is None else builder.apply("maximum", held, low)
    return builder.run(held if high is None else builder.apply("minimum", held, high))


@registered
@operation(takes_floats=True)
def clip(x: Any, /, min: Any = None, max: Any = None) -> Any:
    """`x` held between the bounds, either of which may be None. NaN stays NaN."""
    arrays, restore = operands("clip", *(given for given in (x, min, max) if given is not None), numbers=True)
    return restore(_clip(*(None if given is None else arrays.pop(0) for given in (x, min, max))))


@operation
def _converted(x: Array, dtype: Any) -> Array:
    builder = ExpressionBuilder("astype", x.device)
    return builder.run(builder.astype(x, dtype))


@registered
@operation
def astype(x: Any, dtype: Any, /) -> Any:
    """A copy in another dtype. A float becomes an integer by truncation, and must fit it."""
    (array,), restore = operands("astype", x)
    return restore(_converted(array, named(dtype)))
