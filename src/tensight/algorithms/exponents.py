"""A float as a mantissa and an int32 exponent, for products that must overflow only if their result does."""

from tensight import kernel as k
from tensight.kernel.math.elementary import format_of, power_of_two


def _clamped(exponent: k.Value, like: k.Value) -> k.Value:
    """To the range in which a power of two and its inverse are both normal numbers."""
    most = format_of(like)[2] - 1
    return k.clamp(exponent, -most, most)


def separated(x: k.Value) -> tuple[k.Value, k.Value]:
    """A normal number's mantissa is from 1 to 4 in magnitude. Zero, infinity and NaN are their own."""
    integer, stored, bias = format_of(x)
    exponent = _clamped(((x.bits(integer) >> stored).to(k.i32) & 2 * bias + 1) - bias, x)
    return x * power_of_two(-exponent, x), exponent


def joined(mantissa: k.Value, exponent: k.Value, zero: float = -0.0) -> k.Value:
    """The exponent is applied in two halves, since 2 to the whole of it may be out of range. `zero` is added."""
    first = _clamped(exponent >> 1, mantissa)
    second = _clamped(exponent - first, mantissa)
    return k.fma(mantissa * power_of_two(first, mantissa), power_of_two(second, mantissa), zero)
