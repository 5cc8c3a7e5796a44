"""What each elementwise function does to one element, by NumPy's names.

Arguments arrive converted to the types that NumPy computes in, with bools as integers.
"""

import math
import operator
from functools import partial

import numpy as np

from tensight import kernel as k
from tensight.algorithms.epilogue import ACTIVATIONS, gelu, normal_cdf
from tensight.algorithms.predicates import Rule, comparison, is_float, is_nan, truth
from tensight.kernel.math import composed, elementary, narrow, trigonometry


def _is_finite(x: k.Value) -> k.Value:
    return k.is_finite(x) if is_float(x) else k.constant(True, k.bool_)


def _wrapping(operation: Rule) -> Rule:
    """Do int32 arithmetic as unsigned, so that it wraps as NumPy's does. Compilers assume that signed never does."""

    def rule(*args: k.Value) -> k.Value:
        if args[0].dtype != k.i32:
            return operation(*args)
        return operation(*(arg.bits(k.u32) for arg in args)).bits(k.i32)

    return rule


def _comparison(operation: Rule) -> Rule:
    """`comparison`, also of a signed integer and an unsigned one that is at least as wide."""

    def rule(a: k.Value, b: k.Value) -> k.Value:
        if a.dtype == b.dtype:
            return comparison(operation)(a, b)
        if a.dtype.kind == "u":
            return k.where(b < 0, operation(0, -1), operation(a, b.to(a.dtype)))
        return k.where(a < 0, operation(-1, 0), operation(a.to(b.dtype), b))

    return rule


def _is_infinite(x: k.Value) -> k.Value:
    return ~_is_finite(x) & ~is_nan(x)


_equal = _comparison(operator.eq)
_negative = _wrapping(operator.neg)


def _truncated_quotient(a: k.Value, b: k.Value) -> k.Value:
    """C's integer division. The CPU has no vector form of it, but float64's is exact for integers that it holds."""
    if k.target().is_gpu:
        return a // b
    quotient = k.var((a.to(k.f64) / b).to(a.dtype))
    if a.dtype.itemsize == 8:
        with k.if_((a > 2**52) | (a.dtype == k.i64 and a < -(2**52))):
            quotient.set(a // b)
    return quotient.get()


def _truncated_divmod(a: k.Value, b: k.Value) -> tuple[k.Value, k.Value]:
    """C's quotient and remainder of integers, except that both are 0 for a divisor of 0."""
    negates = b == -1 if b.dtype.kind == "i" else k.constant(False, k.bool_)
    safe = k.where((b == 0) | negates, 1, b)  # both would trap
    whole = _truncated_quotient(a, safe)
    return k.where(b == 0, 0, k.where(negates, _negative(a), whole)), a - whole * safe


def _divmod(a: k.Value, b: k.Value) -> tuple[k.Value, k.Value]:
    """As Python's `divmod`: the remainder has the divisor's sign."""
    if is_float(a):
        rest = elementary.fmod(a, b)
        whole = k.rint(elementary.divide(a - rest, b))
    else:
        whole, rest = _truncated_divmod(a, b)
    borrow = (rest != 0) & ((rest < 0) ^ (b < 0)) & ~is_nan(rest)
    whole, rest = k.where(borrow, whole - 1, whole), k.where(borrow, rest + b, rest)
    if not is_float(a):
        return whole, rest
    integer, _, _ = elementary.format_of(a)
    # A quotient of zero needs its sign too.
    whole = elementary.copysign(whole, (a.bits(integer) ^ b.bits(integer)).bits(a.dtype))
    return k.where(truth(b), whole, a / b), elementary.copysign(rest, b)


def _power(a: k.Value, b: k.Value) -> k.Value:
    if is_float(a):
        return elementary.power(a, b)
    # A negative exponent gives the whole part of the true power.
    return k.where(b < 0, k.where(abs(a) == 1, k.where(b & 1 == 1, a, 1), 0), elementary.whole_power(a, b))


def _shift(a: k.Value, b: k.Value, *, left: bool) -> k.Value:
    bits = 8 * a.dtype.itemsize
    within = (b >= 0) & (b < bits)
    if left or a.dtype.kind == "u":
        return k.where(within, a << (b & bits - 1) if left else a >> (b & bits - 1), 0)
    return a >> k.where(within, b, bits - 1)


def _minimum(a: k.Value, b: k.Value) -> k.Value:
    return -k.maximum_or_nan(-a, -b) if is_float(a) else k.minimum(a, b)


def _ignoring_nan(extreme: Rule) -> Rule:
    return lambda a, b: k.where(is_nan(a), b, k.where(is_nan(b), a, extreme(a, b)))


def _bitwise_count(x: k.Value) -> k.Value:
    size = RULES["absolute"](x)
    words = [size] if size.dtype.itemsize == 4 else [size, size >> 32]
    return k.add_up(k.popcount(word.to(k.i32)) for word in words)


def _next_after(a: k.Value, b: k.Value, dtype: k.DType) -> k.Value:
    """The neighbour of `a` toward `b` among the floats of `dtype`. It works on bits, as a GPU may flush subnormals."""
    integer, _, _ = elementary.format_of(a)
    is_half, magnitude = dtype.itemsize == 2, (1 << 8 * dtype.itemsize - 1) - 1
    start, end = (narrow.to_bits(x, dtype) << 16 >> 16 if is_half else x.bits(integer) for x in (a, b))
    size, end_size = start & magnitude, end & magnitude
    grows = (start ^ end >= 0) & (end_size > size)
    moved = k.where(size == 0, end & ~magnitude | 1, k.where(grows, start + 1, start - 1))
    bits = k.where((start == end) | (size | end_size == 0), end, moved)
    result = narrow.from_bits(bits, dtype) if is_half else bits.bits(dtype)
    return k.where(is_nan(a) | is_nan(b), math.nan, result)


def _rint(x: k.Value) -> k.Value:
    if k.target().kind != "webgpu" or x.dtype != k.f64:
        return k.rint(x)
    # Mesa's rounding of float64 takes ties toward zero, and drops the sign of a zero.
    low = k.floor(abs(x))
    rest, is_odd = k.optimization_barrier(abs(x) - low), k.floor(low * 0.5) * 2.0 != low
    nearest = k.where((rest > 0.5) | (rest == 0.5) & is_odd, low + 1.0, low)
    return k.where(k.is_finite(x), elementary.copysign(nearest, x), x)


def _rounding(operation: Rule) -> Rule:
    """`operation` for floats. Integers are left as they are."""
    return lambda x: operation(x) if is_float(x) else x


def _whole_part(like: k.Value, x: k.Value) -> k.Value:
    """A float32 truncated to the integer type of `like`, or the nearest end of that type's range."""
    limits = np.iinfo(like.dtype)
    fits = k.is_finite(x) & (x >= float(limits.min)) & (x < float(limits.max + 1))
    end = k.constant(limits.max, like.dtype)
    return k.where(fits, k.where(fits, x, 0.0).to(like.dtype), k.where(elementary.is_negative(x), ~end, end))


def _rest_part(whole: k.Value, x: k.Value) -> k.Value:
    """What `_whole_part` left of `x`. The greatest integer rounds up by 1 on its way to float32."""
    return k.optimization_barrier(x - whole.to(k.f32)) + (whole == np.iinfo(whole.dtype).max).to(k.f32)


def _difference(x: k.Value, whole: k.Value, rest: k.Value) -> k.Value:
    """x - (whole + rest) in float32, with the exact sign: integers that could cancel are subtracted as integers."""
    exact = RULES["subtract"](x, whole).to(k.f32)
    if x.dtype.kind == "u":
        exact = k.where(x < whole, -(whole - x).to(k.f32), exact)
    return k.optimization_barrier(k.where((x < 0) ^ (whole < 0), x.to(k.f32) - whole.to(k.f32), exact)) - rest


RULES: dict[str, Rule] = {
    "add": _wrapping(operator.add),
    "subtract": _wrapping(operator.sub),
    "multiply": _wrapping(operator.mul),
    "divide": elementary.divide,
    "floor_divide": lambda a, b: _divmod(a, b)[0],
    "remainder": lambda a, b: _divmod(a, b)[1],
    "fmod": lambda a, b: elementary.fmod(a, b) if is_float(a) else _truncated_divmod(a, b)[1],
    "power": _power,
    "negative": _negative,
    "positive": lambda x: x,
    "absolute": lambda x: abs(x) if is_float(x) else k.where(x < 0, _negative(x), x),
    "fabs": abs,
    "conjugate": lambda x: x,
    "imag": lambda x: k.constant(0, x.dtype),
    "signbit": elementary.is_negative,
    "heaviside": lambda x, at_zero: k.where(is_nan(x), x, k.where(x == 0.0, at_zero, (x > 0.0).to(x.dtype))),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "sign": lambda x: k.where(is_nan(x), x, (x > 0).to(x.dtype) - (x < 0).to(x.dtype)),
    "square": _wrapping(lambda x: x * x),
    "reciprocal": lambda x: (
        elementary.divide(k.constant(1, x.dtype), x) if is_float(x) else k.where(abs(x) == 1, x, 0)
    ),
    "maximum": k.maximum_or_nan,
    "minimum": _minimum,
    "fmax": _ignoring_nan(k.maximum),
    "fmin": _ignoring_nan(k.minimum),
    "equal": _equal,
    "not_equal": lambda a, b: ~_equal(a, b),
    "less": _comparison(operator.lt),
    "less_equal": _comparison(operator.le),
    "greater": _comparison(operator.gt),
    "greater_equal": _comparison(operator.ge),
    "logical_and": lambda a, b: truth(a) & truth(b),
    "logical_or": lambda a, b: truth(a) | truth(b),
    "logical_xor": lambda a, b: truth(a) ^ truth(b),
    "logical_not": lambda x: ~truth(x),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    "bitwise_count": _bitwise_count,
    "left_shift": lambda a, b: _shift(a, b, left=True),
    "right_shift": lambda a, b: _shift(a, b, left=False),
    "isnan": is_nan,
    "isfinite": _is_finite,
    "isinf": _is_infinite,
    "isposinf": lambda x: _is_infinite(x) & (x > 0),
    "isneginf": lambda x: _is_infinite(x) & (x < 0),
    "floor": _rounding(k.floor),
    "ceil": _rounding(lambda x: -k.floor(-x)),
    "trunc": _rounding(lambda x: elementary.copysign(k.floor(abs(x)), x)),
    "rint": _rint,
    "sqrt": lambda x: k.where(x < 0.0, math.nan, k.sqrt(x)),
    "copysign": elementary.copysign,
    "nextafter": _next_after,  # it takes the dtype too
    "where": lambda condition, a, b: k.where(truth(condition), a, b),
    "astype": lambda x: x,
    # For `ExpressionBuilder`, where integers meet floats on a device without float64.
    "whole_part": _whole_part,
    "rest_part": _rest_part,
    "difference": _difference,
    # For `Expression.unfusing`. "stored" rounds a value as if it had gone through memory.
    "stored": k.optimization_barrier,
    "unfused_add": partial(k.unfused, "add"),
    "unfused_subtract": partial(k.unfused, "sub"),
    "unfused_multiply": partial(k.unfused, "mul"),
    "unfused_square": lambda x: k.unfused("mul", x, x),
    "sigmoid": ACTIVATIONS["sigmoid"],
    "silu": ACTIVATIONS["silu"],
    "hardsigmoid": ACTIVATIONS["hardsigmoid"],
    "hardswish": ACTIVATIONS["hardswish"],
    "gelu": gelu,
    "normal_cdf": normal_cdf,  # for the gradient of gelu
    # Less accurate, for a result that is at once rounded to half precision.
    "half_gelu": lambda x: gelu(x, rough=True),
}
_ELEMENTARY = ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sinh", "cosh", "tanh", "hypot")
_TRIGONOMETRIC = ("sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2")
_COMPOSED = ("arcsinh", "arccosh", "arctanh", "cbrt", "erf", "logaddexp", "sinc")
RULES |= {name: getattr(composed, name) for name in _COMPOSED}
RULES |= {name: getattr(elementary, name) for name in _ELEMENTARY}
RULES |= {name: getattr(trigonometry, name) for name in _TRIGONOMETRIC}

COMPUTE_BOUND = frozenset(
    [
        *_ELEMENTARY,
        *_TRIGONOMETRIC,
        *_COMPOSED,
        "power",
        "gelu",
        "normal_cdf",
        "sigmoid",
        "silu",
        "floor_divide",
        "remainder",
        "fmod",
    ]
)
"""The rules that take dozens of instructions."""
