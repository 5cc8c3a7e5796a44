"""Trigonometry in radians, in float32 and float64, within a few units in the last place for any argument."""

import functools
import math

from tensight.kernel.control import if_, var
from tensight.kernel.ir import f64, i32
from tensight.kernel.math.basic import (
    add_up,
    constant,
    floor,
    fma,
    is_finite,
    is_nan,
    maximum,
    minimum,
    optimization_barrier,
    polynomial,
    rint,
    sqrt,
    where,
)
from tensight.kernel.math.elementary import (
    copysign,
    divide,
    format_of,
    is_negative,
    native_on_cuda,
    power_of_two,
    series_terms,
    split_constant,
)
from tensight.kernel.memory import local
from tensight.kernel.values import Value

_PRECISION = 1400  # fractional bits of the fixed-point pi
_DIGIT = 12  # bits; a few products of two digits add up within an int32


def _arccot(n: int) -> int:
    """atan(1 / n) times 2**_PRECISION."""
    return sum(
        (-1) ** term * (1 << _PRECISION) // (2 * term + 1) // n ** (2 * term + 1) for term in range(320)
    )


@functools.cache
def _pi() -> int:
    """Pi times 2**_PRECISION, by Machin's formula."""
    return 16 * _arccot(5) - 4 * _arccot(239)


def _reduce_exactly(size: Value) -> tuple[Value, Value]:
    """Payne and Hanek's reduction: multiply, digit by digit, by just the part of 1 / (2 pi) that matters.

    Returns the angle as a number of quarter turns, and a remainder in radians.
    """
    integer, mantissa, bias = format_of(size)
    input_digits, result_digits = (mantissa + 2 * _DIGIT - 1) // _DIGIT + 1, len(series_terms(size, 7, 12))
    count = bias // _DIGIT + 2 * input_digits + result_digits
    inverse, table = (1 << 2 * _PRECISION) // (2 * _pi()), local(count, i32)
    for number in range(count):  # `input_digits` zeros come first
        table[number] = inverse >> _PRECISION - _DIGIT * (number - input_digits + 1) & (1 << _DIGIT) - 1
    place = ((size.bits(integer) >> mantissa).to(i32) - bias - mantissa + input_digits * _DIGIT) // _DIGIT
    rest, digits = size * power_of_two((input_digits - place) * _DIGIT, size), []
    for _ in range(input_digits):
        higher = floor(rest * 2.0**-_DIGIT)
        digits.append(fma(higher, -(2.0**_DIGIT), rest).to(i32))
        rest = higher
    window = [table[place + number] for number in range(input_digits + result_digits - 1)]
    product, carry = list[Value](), constant(0, i32)
    for number in reversed(range(result_digits)):
        carry = add_up(map(Value.__mul__, digits, window[number:])) + (carry >> _DIGIT)
        product.insert(0, carry & (1 << _DIGIT) - 1)
    quarters = product[0] + (1 << _DIGIT - 3) >> _DIGIT - 2
    fraction = (product[0] - (quarters << _DIGIT - 2)).to(size.dtype)
    for digit in product[1:]:
        fraction = fma(fraction, 2.0**_DIGIT, digit)
    return quarters, fraction * (2 * math.pi * 2.0 ** (-_DIGIT * result_digits))


def _cos_sin(x: Value) -> tuple[Value, Value]:
    size, double = abs(x), x.dtype == f64
    # Cody and Waite's range reduction serves angles of moderate size. Larger ones take the slow, exact one.
    near = size < (1e6 if double else 3000.0)
    whole = rint(where(near, size, 0.0) * (2 / math.pi))
    reduced = size
    for piece in split_constant(_pi(), _PRECISION + 1, 32 if double else 12, 4):
        reduced = optimization_barrier(fma(whole, -piece, reduced))
    quarters, rest = var(whole.to(i32)), var(reduced)
    with if_(~near & is_finite(x)):
        for variable, value in zip((quarters, rest), _reduce_exactly(size), strict=True):
            variable.set(value)
    square = rest * rest
    cos = polynomial(square, [(-1) ** n / math.factorial(2 * n) for n in series_terms(x, 6, 10)])
    sin = rest - rest * square * polynomial(
        square, [(-1) ** n / math.factorial(2 * n + 3) for n in series_terms(x, 4, 8)]
    )
    cos, sin = where(quarters & 1 == 1, -sin, cos), where(quarters & 1 == 1, cos, sin)
    cos, sin = where(quarters & 2 == 2, -cos, cos), where((quarters & 2 == 2) ^ is_negative(x), -sin, sin)
    return where(is_finite(x), cos, math.nan), where(is_finite(x), sin, math.nan)


@native_on_cuda("cos")
def cos(x: Value) -> Value:
    return _cos_sin(x)[0]


@native_on_cuda("sin")
def sin(x: Value) -> Value:
    return _cos_sin(x)[1]


@native_on_cuda("tan")
def tan(x: Value) -> Value:
    cosine, sine = _cos_sin(x)
    return sine / cosine


@native_on_cuda("atan2")
def arctan2(y: Value, x: Value) -> Value:
    low, high = minimum(abs(x), abs(y)), maximum(abs(x), abs(y))
    slope = where(
        high == 0.0, 0.0, where(is_finite(low), where(is_finite(high), divide(low, high), 0.0), 1.0)
    )
    steep = slope > math.tan(math.pi / 8)
    slope = where(steep, (slope - 1.0) / (slope + 1.0), slope)
    angle = slope * polynomial(slope * slope, [(-1) ** n / (2 * n + 1) for n in series_terms(x, 9, 20)])
    angle = where(steep, angle + math.pi / 4, angle)
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return where(is_nan(x) | is_nan(y), math.nan, copysign(where(is_negative(x), math.pi - angle, angle), y))


@native_on_cuda("atan")
def arctan(x: Value) -> Value:
    return arctan2(x, constant(1, x.dtype))


def _other_side(x: Value) -> Value:
    """sqrt(1 - x**2), without cancellation near 1."""
    return where(abs(x) <= 1.0, sqrt((1.0 - x) * (1.0 + x)), math.nan)


@native_on_cuda("asin")
def arcsin(x: Value) -> Value:
    return arctan2(x, _other_side(x))


@native_on_cuda("acos")
def arccos(x: Value) -> Value:
    return arctan2(_other_side(x), x)
