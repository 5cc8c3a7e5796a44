"""The public elementwise functions, and `fuse`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tensight.array import Array, operands, replayed, shortcut
from tensight.array.dtypes import named
from tensight.array.operators import registered
from tensight.backends import Device
from tensight.ops.elementwise.expression import ExpressionBuilder, Symbol


def _device_of(args: Any) -> Device:
    return next(arg.device for arg in args if type(arg) is Array)


@replayed
def apply(rule: str, *args: Any) -> Array:
    """One rule, on arrays and numbers."""
    sketch = ExpressionBuilder(rule, _device_of(args))
    return sketch.run([sketch.apply(rule, *args)])[0]


def _call(rule: str, *args: Any) -> Any:
    for arg in args:
        if type(arg) is Symbol:
            return arg.sketch.apply(rule, *args)
    arrays, restore = operands(rule, *args, numbers=True)
    return restore(apply(rule, *arrays))


def _named(name: str, function: Callable[..., Any]) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"As `numpy.{name}`, on the device that the arrays are on."
    return registered(shortcut(function))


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
@shortcut
def where(condition: Any, x: Any, y: Any, /) -> Any:
    """`x` where the condition holds, and `y` elsewhere."""
    return _call("where", condition, x, y)


@shortcut
def gelu(x: Any, /) -> Any:
    """x times the standard normal distribution function of x, in its exact form."""
    return _call("gelu", x)


def fuse(function: Callable[..., Any]) -> Callable[..., Any]:
    """Turn an elementwise function into one kernel, which reads each array once and stores no intermediate.

    The function may use operators, `astype`, and the elementwise functions of tensight or NumPy, and return
    one result or a tuple. Its Python runs once for each layout of the arrays and each value of the numbers.
    Half-precision intermediates keep float32 accuracy.

    >>> import numpy as np
    >>> @fuse
    ... def blend(a, b, share):
    ...     return a * share + b * (1 - share)
    >>> blend(np.float32([0, 4]), np.float32([8, 8]), 0.25)
    array([6., 7.], dtype=float32)
    """
    name = getattr(function, "__name__", "fuse").lstrip("_")

    @replayed
    def run(keywords: tuple[str, ...], *args: Any) -> Any:
        sketch = ExpressionBuilder(name, _device_of(args))
        symbols = [sketch.symbol(arg) if type(arg) is Array else arg for arg in args]
        positional = len(args) - len(keywords)
        result = function(*symbols[:positional], **dict(zip(keywords, symbols[positional:], strict=True)))
        results = sketch.run([sketch.symbol(x) for x in (result if isinstance(result, tuple) else [result])])
        return tuple(results) if isinstance(result, tuple) else results[0]

    @functools.wraps(function)
    def fused(*args: Any, **options: Any) -> Any:
        given = [*args, *options.values()]
        if any(type(arg) is Symbol for arg in given):
            return function(*args, **options)
        arrays, restore = operands(name, *(arg for arg in given if arg is not None), numbers=True)
        wrapped = iter(arrays)
        result = run(tuple(options), *(None if arg is None else next(wrapped) for arg in given))
        return tuple(map(restore, result)) if type(result) is tuple else restore(result)

    return shortcut(fused)


@fuse
def _clip(x: Any, low: Any, high: Any) -> Any:
    if x.dtype.kind in "iu":  # as in NumPy, a bound that the dtype cannot reach is no bound
        limits = np.iinfo(x.dtype)
        low = None if type(low) is int and low < limits.min else low
        high = None if type(high) is int and high > limits.max else high
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@registered
@shortcut
def clip(x: Any, /, min: Any = None, max: Any = None) -> Any:
    """`x` held between the bounds, either of which may be None. NaN stays NaN."""
    return _clip(x, min, max)


@replayed
def _converted(x: Array, dtype: Any) -> Array:
    sketch = ExpressionBuilder("astype", x.device)
    return sketch.run([sketch.astype(x, dtype)])[0]


@registered
@shortcut
def astype(x: Any, dtype: Any, /) -> Any:
    """A copy in another dtype. A float becomes an integer by truncation, and must fit it."""
    if type(x) is Symbol:
        return x.sketch.astype(x, dtype)
    (array,), restore = operands("astype", x)
    return restore(_converted(array, named(dtype)))
