"""Functions of a kernel's numbers, with NumPy's names and meanings."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from numpy.typing import DTypeLike

from tensight import kernel as k
from tensight.language.values import Number, Value, apply, as_type, common_type, dtype_named, operand


def cast(x: Number, dtype: DTypeLike) -> Value:
    """`x.astype(dtype)`, for Python's numbers too."""
    return Value(as_type(operand(x), dtype_named(dtype)))


def where(condition: Number, if_true: Number, if_false: Number) -> Value:
    """One of two numbers. Both are computed, so guard an index that may be out of bounds with `if_` or `clip`."""
    a, b = operand(if_true), operand(if_false)
    dtype = common_type(a, b)
    return Value(k.where(as_type(operand(condition), k.bool_), as_type(a, dtype), as_type(b, dtype)))


def minimum(a: Number, b: Number, *others: Number) -> Value:
    """The least of two or more numbers, or NaN if any is."""
    return reduce(partial(apply, "minimum"), others, apply("minimum", a, b))


def maximum(a: Number, b: Number, *others: Number) -> Value:
    """The greatest of two or more numbers, or NaN if any is."""
    return reduce(partial(apply, "maximum"), others, apply("maximum", a, b))


def clip(x: Number, low: Number, high: Number) -> Value:
    """`x`, or the nearer of `low` and `high` if it is outside them."""
    clipped = minimum(maximum(x, low), high)._raw
    return Value(clipped, as_type(operand(x), clipped.dtype))


def _named(function: Any, name: str) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`numpy.{name}`, for a kernel's numbers."
    return function


def _unary(name: str) -> Callable[[Number], Value]:
    def function(x: Number) -> Value:
        return apply(name, x)

    return _named(function, name)  # type: ignore[no-any-return]


def _binary(name: str) -> Callable[[Number, Number], Value]:
    def function(a: Number, b: Number) -> Value:
        return apply(name, a, b)

    return _named(function, name)  # type: ignore[no-any-return]


sqrt, exp, exp2, expm1 = map(_unary, ("sqrt", "exp", "exp2", "expm1"))
log, log2, log10, log1p = map(_unary, ("log", "log2", "log10", "log1p"))
sin, cos, tan, sinh, cosh, tanh = map(_unary, ("sin", "cos", "tan", "sinh", "cosh", "tanh"))
arcsin, arccos, arctan = map(_unary, ("arcsin", "arccos", "arctan"))
floor, ceil, trunc, rint, sign = map(_unary, ("floor", "ceil", "trunc", "rint", "sign"))
isnan, isinf, isfinite = map(_unary, ("isnan", "isinf", "isfinite"))
arctan2, hypot, copysign = map(_binary, ("arctan2", "hypot", "copysign"))
