"""Functions that are a few steps over the exponential and the logarithm, within a few units in the last place."""

import math

from tensight.kernel.ir import f32, i32
from tensight.kernel.math.basic import (
    floor,
    fma,
    is_finite,
    is_nan,
    maximum,
    optimization_barrier,
    polynomial,
    rint,
    sqrt,
    where,
)
from tensight.kernel.math.elementary import (
    copysign,
    divide,
    exp,
    exp2,
    format_of,
    gaussian_tail,
    log1p,
    log2,
    native_on_cuda,
    power_of_two,
    series_terms,
    split_exponent,
)
from tensight.kernel.math.trigonometry import sin
from tensight.kernel.values import Value

_HUGE = 1e17  # 1 is negligible beside it, and float32 still holds its square


def _log1p_or_log_twice(x: Value, excess: Value) -> Value:
    """log(1 + excess), or log(2 x) for a huge x, whose `excess` may have overflowed."""
    is_huge = x > _HUGE
    return log1p(where(is_huge, x, excess)) + is_huge.to(x.dtype) * math.log(2)


@native_on_cuda("asinh")
def arcsinh(x: Value) -> Value:
    size, square = abs(x), x * x
    result = _log1p_or_log_twice(size, size + square / (1.0 + sqrt(1.0 + square)))
    return where(is_finite(x), copysign(result, x), x)


@native_on_cuda("acosh")
def arccosh(x: Value) -> Value:
    above = optimization_barrier(x - 1.0)
    result = _log1p_or_log_twice(x, above + sqrt(above * (above + 2.0)))
    return where(is_nan(x) | (x < 1.0), math.nan, result)


@native_on_cuda("atanh")
def arctanh(x: Value) -> Value:
    size = abs(x)
    result = where(size == 1.0, math.inf, 0.5 * log1p(2.0 * size / (1.0 - size)))
    return where(is_nan(x) | (size > 1.0), math.nan, copysign(result, x))


@native_on_cuda("cbrt")
def cbrt(x: Value) -> Value:
    mantissa, exponent = split_exponent(abs(x))
    third = rint(exponent.to(f32) * (1 / 3)).to(i32)
    cube = mantissa * power_of_two(exponent - 3 * third, x)
    root = optimization_barrier(exp2(log2(cube) * (1 / 3)))
    # One Newton step, so that the root of a perfect cube is exact.
    step = optimization_barrier(fma(root * root, root, -cube)) / (3.0 * root * root)
    root = optimization_barrier(root - step) * power_of_two(third, x)
    return where(is_finite(x) & (x.bits(format_of(x)[0]) << 1 != 0), copysign(root, x), x)


def logaddexp(a: Value, b: Value) -> Value:
    gap = where(a == b, 0.0, abs(a - b))  # equal infinities have no difference
    return where(is_nan(a) | is_nan(b), math.nan, maximum(a, b) + log1p(exp(-gap)))


def sinc(x: Value) -> Value:
    """sin(pi x) / (pi x). The nearest integer is taken from x exactly, so the zeros are exact."""
    whole = floor(x + 0.5)  # Mesa's `rint` of a large float64 is wrong
    wave = sin(optimization_barrier(x - whole) * math.pi) * (1 / math.pi)
    result = divide(where(floor(whole * 0.5) * 2.0 == whole, wave, -wave), x)
    return where(is_finite(x), where(abs(x) < 1e-10, 1.0, result), math.nan)


@native_on_cuda("erf")
def erf(x: Value) -> Value:
    """Near zero the tail's complement would cancel, so Taylor's series takes over."""
    terms = [
        2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1))
        for n in series_terms(x, 10, 18)
    ]
    far = copysign(1.0 - 2.0 * gaussian_tail(x * math.sqrt(2)), x)
    return where(is_nan(x), x, where(abs(x) < 0.875, x * polynomial(x * x, terms), far))
