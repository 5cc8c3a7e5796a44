"""The real roots of a minimal solver's polynomial, in float32 and with the same steps in every lane."""

from collections.abc import Callable, Iterator

from tensight import kernel as k
from tensight.geometry.vectors import Vector, dot

_BISECTIONS = 7


def _fraction(t: k.Value) -> tuple[k.Value, k.Value]:
    """As t goes from -1 to 1, this numerator over this denominator goes through all the real numbers."""
    return t, 1.0 - abs(t)


def evaluate(coefficients: Vector, numerator: k.Value, denominator: k.Value) -> k.Value:
    """A polynomial, highest coefficient first, at a fraction; times the denominator to the polynomial's degree."""
    ups: list[k.Operand] = [1]
    downs: list[k.Operand] = [1]
    for _ in coefficients[1:]:
        ups.append(numerator * ups[-1])
        downs.append(denominator * downs[-1])
    return dot(coefficients, [up * down for up, down in zip(ups[::-1], downs, strict=True)])


def real_roots(
    polynomial: Callable[[k.Value, k.Value], k.Value], degree: int, intervals: int
) -> Iterator[tuple[k.Value, k.Value]]:
    """A loop over the roots, each as a numerator and a denominator, of a function that is built from `evaluate`.

    It looks for a change of sign in each interval, and bisects. A polynomial that is left in factors rounds far less
    than its expansion and its Sturm chain would. Two roots in one interval are missed; another sample will serve.
    """
    width, starts, count = 2.0 / intervals, k.local(degree, k.f32), k.var(0, k.i32)
    was_negative = k.var(False)
    for number in k.loop(0, intervals + 1):
        t = number.to(k.f32) * width - 1.0
        is_negative = polynomial(*_fraction(t)) < 0.0
        with k.if_((is_negative ^ was_negative) & (number > 0) & (count < degree)):
            # The interval's end that is not negative, plus 4 if it is the right one.
            starts[count] = k.where(is_negative, t - width, t + 4.0)
            count.set(count + 1)
        was_negative.set(is_negative)
    for number in k.loop(0, count):
        start = starts[number]
        is_rising = start > 2.0
        above = k.var(k.where(is_rising, start - 4.0, start))
        below = k.var(above + k.where(is_rising, -width, width))
        high, low = k.var(0.0), k.var(0.0)
        for _ in k.loop(0, _BISECTIONS):
            middle = 0.5 * (above + below)
            value = polynomial(*_fraction(middle))
            for end, end_value, moves in (above, high, value >= 0.0), (below, low, value < 0.0):
                end.set(k.where(moves, middle, end))
                end_value.set(k.where(moves, value, end_value))
        # The secant's root. An end that never moved has the value 0, and is taken as the root.
        yield _fraction(above + (below - above) * (high / k.maximum(high - low, 1e-37)))
