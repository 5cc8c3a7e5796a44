"""Exponentials, logarithms and powers in float32 and float64, within a few units in the last place.

They are written in the kernel language because LLVM's intrinsics call libm once for each lane, and because WGSL's
built-ins are inexact, undefined on special values and missing in float64. On CUDA most are replaced by its own, which
use the special-function units.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import numpy as np

from tensight import locks
from tensight.kernel.control import if_, target, var, while_
from tensight.kernel.ir import DType, f32, f64, i32, i64
from tensight.kernel.math.basic import (
    clamp,
    constant,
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
from tensight.kernel.values import Value, combine, emit

Function = TypeVar("Function", bound=Callable[..., Value])


def native_on_cuda(name: str) -> Callable[[Function], Function]:
    """On CUDA, use the function of this name in its maths library, which is as accurate."""

    def decorate(portable: Function) -> Function:
        @functools.wraps(portable)
        def function(*args: Value) -> Value:
            if target().kind != "cuda":
                return portable(*args)
            return emit(f"library{len(args)}", args[0].dtype, *(arg.op for arg in args), attr=name)

        return cast(Function, function)

    return decorate


def format_of(value: Value) -> tuple[DType, int, int]:
    """The integer type of a float's size, its stored mantissa bits, and its exponent bias."""
    return (i64, 52, 1023) if value.dtype == f64 else (i32, 23, 127)


def series_terms(value: Value, single: int, double: int) -> range:
    """The term numbers of a series that needs `single` terms in float32 and `double` in float64."""
    return range(double if value.dtype == f64 else single)


def split_constant(numerator: int, shift: int, bits: int, count: int) -> list[float]:
    """`numerator / 2**shift` as a sum of `count` floats, for Cody and Waite's range reduction.

    All but the last have at most `bits` significant bits, so their products with small integers are exact.
    """
    found = []
    for piece in range(count):
        drop = max(numerator.bit_length() - (bits if piece < count - 1 else 53), 0)
        found.append(math.ldexp(numerator >> drop, drop - shift))
        numerator &= (1 << drop) - 1
    return found


_LN2 = sum((1 << 200) // (n << n) for n in range(1, 200))  # ln(2) times 2**200


def is_negative(x: Value) -> Value:
    """Whether the sign bit is set, as it is in -0."""
    return x.bits(format_of(x)[0]) < 0


def copysign(size: Value, sign: Value) -> Value:
    integer, _, _ = format_of(size)
    top = -(1 << 8 * integer.itemsize - 1)
    return (size.bits(integer) & ~top | sign.bits(integer) & top).bits(size.dtype)


def power_of_two(exponent: Value, like: Value) -> Value:
    """2**exponent in the float type of `like`. The exponent must be in the range of normal numbers."""
    integer, mantissa, bias = format_of(like)
    return (exponent.to(integer) + bias << mantissa).bits(like.dtype)


def ldexp(x: Value, exponent: Value) -> Value:
    """x * 2**exponent for x near 1, in two steps so that it overflows and underflows as it should."""
    if target().is_avx512:
        return combine("scale", x, exponent)
    integer, mantissa, _ = format_of(x)
    whole = exponent.to(i32)
    # The first step adds to the exponent's bits, which keeps a compiler from joining the two.
    halfway = (x.bits(integer) + ((whole >> 1).to(integer) << mantissa)).bits(x.dtype)
    return halfway * power_of_two(whole - (whole >> 1), x)


def split_exponent(x: Value) -> tuple[Value, Value]:
    """A positive x as m * 2**e, with m within a factor of sqrt(2) of 1."""
    integer, mantissa, _ = format_of(x)
    bits = x.bits(integer)
    tiny = bits >> mantissa == 0  # subnormal: its bits count units of the smallest number
    bits = where(tiny, bits.to(x.dtype), x).bits(integer)
    exponent = bits - _root_half_bits(x) >> mantissa
    unit = 1074 if x.dtype == f64 else 149  # the smallest number is 2**-unit
    return (bits - (exponent << mantissa)).bits(x.dtype), exponent.to(i32) - where(tiny, unit, 0).to(i32)


def _root_half_bits(x: Value) -> int:
    """The bits of sqrt(1/2) in x's type."""
    _, mantissa, bias = format_of(x)
    return (bias - 1 << mantissa) + int((math.sqrt(2) - 1) * 2**mantissa)


def _expm1_near_zero(x: Value) -> Value:
    """For |x| up to ln(2) / 2."""
    return x + x * x * polynomial(x, [1 / math.factorial(n + 2) for n in series_terms(x, 6, 12)])


def _reduced(x: Value) -> tuple[Value, Value]:
    """Range reduction: (n, r) such that x = n ln(2) + r. First x is clamped, past where exp(x) is 0 or infinite."""
    limit = 760.0 if x.dtype == f64 else 110.0
    rest = clamp(x, -limit, limit)
    whole = rint(rest * (1 / math.log(2)))
    for piece in split_constant(_LN2, 200, 40 if x.dtype == f64 else 15, 2):
        rest = optimization_barrier(fma(whole, -piece, rest))
    return whole, rest


def _exp(x: Value, twos: int = 0) -> Value:
    """exp(x) * 2**twos, for an x that is not NaN."""
    whole, rest = _reduced(x)
    return ldexp(polynomial(rest, [1 / math.factorial(n) for n in series_terms(x, 8, 14)]), whole + twos)


@native_on_cuda("exp")
def exp(x: Value) -> Value:
    return where(is_nan(x), x, _exp(x))


def fast_exp(x: Value) -> Value:
    """exp(x) for x up to 0, with an absolute error under 3e-7. A quicker `exp`, for softmax weights."""
    if x.dtype == f64:
        return exp(x)
    power = x * (1 / math.log(2))
    if target().is_gpu:
        return combine("exp2", power)
    whole = rint(maximum(power, -127.0))
    fraction = polynomial(power - whole, [math.log(2) ** n / math.factorial(n) for n in range(7)])
    return where(power < -126.0, 0.0, fraction * power_of_two(whole, x))


DECAY_SCALE = 2.0**32


def _interleaved_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """`polynomial`, with its even and odd terms apart. Half as many steps wait for each other."""
    square = x * x
    return fma(polynomial(square, coefficients[1::2]), x, polynomial(square, coefficients[::2]))


def scaled_decay(size: Value, rate: float) -> Value:
    """exp(-rate * size) * `DECAY_SCALE` on a CPU, for a float32 with `rate * size` from 0 to 106, or NaN.

    The scale keeps it a normal number, so its exponent comes from one shift. `rate` must be a power of two.
    """
    # A sum with this has a biased exponent in its last bits.
    rounder = 1.5 * 2**23 + 127 + math.log2(DECAY_SCALE)
    shifted = fma(size, -rate / math.log(2), rounder)
    whole, rest = shifted - rounder, size
    for piece in split_constant(_LN2, 200, 15, 2):
        rest = fma(whole, piece / rate, rest)
    series = _interleaved_polynomial(rest, [(-rate) ** n / math.factorial(n) for n in range(1, 8)])
    return fma(series, rest, 1.0) * (shifted.bits(i32) << 23).bits(f32)


def _expm1(whole: Value, rest: Value) -> Value:
    """exp(x) - 1 from the result of `_reduced(x)`, for a `whole` within 60 of 0."""
    unit = ldexp(constant(1, rest.dtype), whole) if target().is_avx512 else power_of_two(whole, rest)
    return fma(_expm1_near_zero(rest), unit, unit - 1.0)


@native_on_cuda("expm1")
def expm1(x: Value) -> Value:
    whole, rest = _reduced(x)
    large = ldexp(1.0 + _expm1_near_zero(rest), whole)
    result = where(whole > 60.0, large, _expm1(clamp(whole, -60.0, 60.0), rest))
    return where(is_nan(x) | (x == 0.0), x, result)


def _exp2_near_zero(x: Value, rough: bool = False) -> Value:
    """For |x| up to a half."""
    return polynomial(
        x, [math.log(2) ** n / math.factorial(n) for n in series_terms(x, 5 if rough else 8, 14)]
    )


def _exp2(whole: Value, fraction: Value) -> Value:
    """2 ** (whole + fraction), where `whole` is a whole number and `fraction` is at most a half."""
    limit = format_of(whole)[2] + 70.0
    return ldexp(_exp2_near_zero(fraction), clamp(whole, -limit, limit))


@native_on_cuda("exp2")
def exp2(x: Value) -> Value:
    bounded = clamp(x, -2000.0, 2000.0)
    whole = rint(bounded)
    return where(is_nan(x), x, _exp2(whole, bounded - whole))


def _log1p_near_zero(x: Value) -> Value:
    """For 1 + x within a factor of sqrt(2) of 1, by the series of 2 atanh(x / (2 + x))."""
    s = x / (2.0 + x)
    return x - s * (x - s * s * polynomial(s * s, [2 / (2 * n + 3) for n in series_terms(x, 4, 10)]))


def _with_special_cases(x: Value, ordinary: Value) -> Value:
    """A logarithm of x: `ordinary` if x is positive and finite, and otherwise what C's gives."""
    bits = x.bits(format_of(x)[0])
    special = where(bits << 1 == 0, -math.inf, where(bits < 0, math.nan, x))
    return where((bits > 0) & is_finite(x), ordinary, special)


@native_on_cuda("log")
def log(x: Value) -> Value:
    mantissa, exponent = split_exponent(x)
    return _with_special_cases(x, fma(exponent.to(x.dtype), math.log(2), _log1p_near_zero(mantissa - 1.0)))


@native_on_cuda("log2")
def log2(x: Value) -> Value:
    mantissa, exponent = split_exponent(x)
    return _with_special_cases(
        x, fma(_log1p_near_zero(mantissa - 1.0), 1 / math.log(2), exponent.to(x.dtype))
    )


@native_on_cuda("log10")
def log10(x: Value) -> Value:
    return log2(x) * math.log10(2)


@native_on_cuda("log1p")
def log1p(x: Value) -> Value:
    return where((abs(x) < 0.29) & ~is_nan(x), _log1p_near_zero(x), log(1.0 + x))


@native_on_cuda("tanh")
def tanh(x: Value) -> Value:
    grown = _expm1(*_reduced(2.0 * minimum(abs(x), 20.0)))
    return where(is_nan(x), x, copysign(grown / (grown + 2.0), x))


@native_on_cuda("cosh")
def cosh(x: Value) -> Value:
    half = _exp(abs(x), -1)  # which overflows no sooner than the result
    return where(is_nan(x), x, half + 0.25 / half)


@native_on_cuda("sinh")
def sinh(x: Value) -> Value:
    half, square = _exp(abs(x), -1), x * x
    small = x + x * square * polynomial(
        square, [1 / math.factorial(2 * n + 3) for n in series_terms(x, 5, 8)]
    )
    return where((abs(x) < 1.0) | is_nan(x), small, copysign(half - 0.25 / half, x))


def divide(a: Value, b: Value) -> Value:
    """a / b, right over the whole range and for exact quotients, which WebGPU's own float32 division is not."""
    if target().kind != "webgpu" or a.dtype != f32:
        return a / b
    # It multiplies by the reciprocal, which past 2^126 is subnormal and is taken for zero.
    scale = where(abs(b) > 2.0**126, 0.25, constant(1, f32))
    a, b = optimization_barrier(a * scale), optimization_barrier(b * scale)
    # It may also be a few ulps off, even for 6 / 3. One step on the residual corrects that.
    quotient = optimization_barrier(a / b)
    better = quotient + optimization_barrier(fma(-quotient, b, a)) / b
    return where(is_finite(better) & (quotient != 0.0), better, quotient)


def hypot(x: Value, y: Value) -> Value:
    """CUDA's own is not used: it rounds the greatest float64 up to infinity."""
    x, y = abs(x), abs(y)
    # Very large and very small operands are scaled by a power of two, so that their squares stay in range.
    far = 2.0 ** (format_of(x)[2] * 5 // 8)
    is_large, is_small, one = x + y > far**0.7, x + y < far**-0.7, constant(1, x.dtype)
    unit, scale = (where(is_large, a, where(is_small, 1 / a, one)) for a in (far, 1 / far))
    across, down = optimization_barrier(x * scale), optimization_barrier(y * scale)
    size = sqrt(across * across + down * down) * unit
    infinite = ~is_finite(x) & ~is_nan(x) | ~is_finite(y) & ~is_nan(y)
    return where(infinite, math.inf, size)


def whole_power(base: Value, exponent: Value) -> Value:
    """By repeated squaring, for an integer exponent that is not negative."""
    result, square, left = var(1, base.dtype), var(base), var(exponent)
    with while_(lambda: left > 0):
        result.set(where(left & 1 == 1, result * square, result))
        square.set(square * square)
        left.set(left >> 1)
    return result.get()


def power(x: Value, y: Value) -> Value:
    """C's pow. The error grows with |y|, by about one unit in the last place for every 3."""
    mantissa, exponent = split_exponent(abs(x))
    bounded = clamp(y, -1e30, 1e30)
    # The high half of y times the exponent is exact, which keeps large results accurate.
    integer, stored, _ = format_of(y)
    high = (bounded.bits(integer) & -(1 << stored // 2 + 1)).bits(y.dtype)
    whole = rint(high * exponent)
    logarithm = _log1p_near_zero(mantissa - 1.0) * (1 / math.log(2))
    fraction = fma(high, exponent, -whole) + fma(bounded, logarithm, (bounded - high) * exponent)
    carry = rint(fraction)
    size = var(_exp2(whole + carry, where(is_finite(fraction), fraction - carry, 0.0)))
    is_whole = (rint(y) == y) & ~is_nan(y)
    with if_(is_whole & (y > 0.0) & (y <= 16.0)):  # so that 3 ** 3 is 27
        size.set(whole_power(abs(x), y.to(i32)))
    is_zero = x.bits(integer) << 1 == 0
    size.set(where(is_zero | ~is_finite(x), where(is_zero ^ (y > 0.0), math.inf, 0.0).to(x.dtype), size))
    signed = where(is_negative(x) & is_whole & (rint(y * 0.5) != y * 0.5), copysign(size, x), size)
    undefined = is_nan(x) | is_nan(y) | is_negative(x) & ~is_zero & is_finite(x) & ~is_whole
    is_one = (y == 0.0) & ~is_nan(y) | (x == 1.0) & ~is_nan(x)
    return where(is_one, 1.0, where(undefined, math.nan, signed))


@native_on_cuda("fmod")
def fmod(x: Value, y: Value) -> Value:
    """C's fmod, exact, by long division."""
    usable = is_finite(x) & ~is_nan(y) & (y != 0.0)
    rest, step = var(where(usable, abs(x), 0.0)), var(where(usable, abs(y), 1.0))
    least = step.get()
    with while_(lambda: (step <= rest * 0.5) & (step > 0.0)):
        step.set(step * 2.0)
    with while_(lambda: (rest >= least) & (step > 0.0)):
        rest.set(where(rest >= step, rest - step, rest))
        step.set(step * 0.5)
    return where(usable, copysign(rest, x), math.nan)


_TAIL_END = (14.5, 39.0)  # past which the tail is 0, in float32 and in float64


def _reciprocal(x: Value) -> Value:
    """1 / x for an x of ordinary size, for which CUDA's quick division is within a unit in the last place."""
    if target().kind == "cuda" and x.dtype != f64:
        return emit("library2", x.dtype, constant(1, x.dtype).op, x.op, attr="__fdividef")
    return 1.0 / x


def gaussian_tail(x: Value, rough: bool = False) -> Value:
    """The chance that a standard normal variable exceeds |x|, with a small relative error: if `rough`, 1e-4."""
    size = minimum(abs(x), _TAIL_END[x.dtype == f64])
    t, square, rate = _reciprocal(0.5 + 0.125 * size), size * size, -0.5 / math.log(2)
    if x.dtype == f32 and not (target().is_gpu or target().is_avx512 or rough):  # AVX-512 has a quick `ldexp`
        series = [term / DECAY_SCALE for term in _tail_series(False, False)]
        return t * _interleaved_polynomial(t - 1.0, series) * scaled_decay(square, 0.5)
    if target().is_gpu:
        bell = exp(-0.5 * square)
    else:  # with a true fma, this reduction is as exact as exp's, and shorter
        high, whole = float(x.dtype.type(rate)), rint(square * rate)
        fraction = fma(square, high, -whole)
        fraction = fraction if rough else fma(square, rate - high, fraction)
        bell = ldexp(_exp2_near_zero(fraction, rough), whole)
    return t * polynomial(t - 1.0, _tail_series(x.dtype == f64, rough)) * bell


@functools.cache
def _tail_series(double: bool, rough: bool) -> list[float]:
    """The coefficients of a polynomial in t - 1 that fits Mills' ratio divided by t sqrt(2 pi).

    Here t = 2 / (1 + x / 4), in which that function is smooth all the way to an infinite x.
    """
    with locks.setup:
        from numpy.polynomial import Chebyshev, Polynomial

    def ratio(t: float) -> float:
        x = 8 / t - 4
        if x < 3:
            return 0.5 * math.erfc(x / math.sqrt(2)) * math.exp(x * x / 2) / t
        fraction = x
        for n in range(200, 0, -1):  # Laplace's continued fraction
            fraction = x + n / fraction
        return 1 / (fraction * t * math.sqrt(2 * math.pi))

    degree, least = (24, 0) if double else (5 if rough else 8, 8 / (4 + _TAIL_END[double]))
    fitted = Chebyshev.interpolate(np.vectorize(ratio), degree, [least, 2])
    return [float(coefficient) for coefficient in fitted.convert([0, 2], Polynomial).coef]
