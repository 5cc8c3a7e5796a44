"""The kernel that follows points through a pyramid, by Lucas and Kanade's method with a gain and a bias.

A subgroup takes one point, and a lane one column of its window, so on the CPU each row of a window is a vector load.
The steps are inverse compositional: the template's gradients and normal matrix are worked out once a level. The
gradients are made orthogonal to a constant and to the template, so neither a bias nor a gain moves the solution.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.rounding import ceil_div, power_of_two
from tensight.geometry.vectors import Vector, accumulate, add, assign, choose, dot, scaled, subtract
from tensight.vision.pyramid import Level

WINDOWS = range(5, 33)
"""The sides that a window may have. A pyramid's border has room for the largest."""

_MOST_STEPS, _MOST_COARSE_STEPS = 20, 10
_CONVERGED, _COARSE_CONVERGED = 0.02, 0.2  # a step's length, in the level's pixels
_LEAST_EIGENVALUE = 1e-11  # of the gradients' covariance, for white = 1. Less is rounding
_LEAST_EIGENVALUE_RATIO = 1e-3  # below it, the window shows one straight edge
_LEAST_CORRELATION = 0.5
_SCHARR = 10 / 32  # the middle tap of Scharr's filter
_EASY_MOTION = 1.5  # pixels, which one level is all but sure to follow


class TrackedPoints(NamedTuple):
    starts: Any
    guesses: Any
    ends: Any
    valid: Any


class _Window:
    """How a window's pixels are shared among the lanes. A window is placed by its corner, its first pixel.

    A warp that is wider than the window is divided into bands of rows. A narrower vector takes strips of columns.
    """

    def __init__(self, side: int, pitch: k.Value) -> None:
        lanes, lane = k.target().lanes, k.position()[0]
        self.side, self._pitch = side, pitch
        self._columns = min(lanes, power_of_two(side)) if k.target().is_gpu else lanes
        self._strips, self.rows = ceil_div(side, self._columns), ceil_div(side, lanes // self._columns)
        self.size = self._strips * self.rows
        self._column = lane if self._columns == lanes else lane % self._columns
        self._row: k.Operand = 0 if self._columns == lanes else lane // self._columns * self.rows

    def strips(self) -> Iterator[Any]:
        return iter([0]) if self._strips == 1 else k.loop(0, self._strips)

    def weights(self, strip: Any, level: Level, corners: Sequence[Vector]) -> list[k.Value]:
        """For each of this lane's rows, 1 if its pixel is in the window, and in the image from every corner."""
        spans = []
        for axis, length in enumerate((level.width, level.height)):
            low, high = (pick(*(corner[axis] for corner in corners)) for pick in (k.minimum, k.maximum))
            last = k.minimum(length - 1 + k.floor(-high).to(k.i32), self.side - 1)
            spans.append((-k.floor(low).to(k.i32), last))
        (left, right), (top, bottom) = spans
        column, top, bottom = self._column + strip * self._columns, top - self._row, bottom - self._row
        weight = ((column >= left) & (column <= right)).to(k.f32)
        return [k.where((top <= row) & (bottom >= row), weight, 0.0) for row in range(self.rows)]

    def load(self, image: k.Ref, strip: Any, level: Level, corner: Vector, extra: int) -> list[list[k.Value]]:
        """This lane's rows of its column, from a whole corner, and so many more rows and columns."""
        x, y = (value.to(self._pitch.dtype) for value in corner)
        first = level.at(self._pitch, x, y + self._row) + strip * self._columns + self._column
        return [image.load_wide(first + row * self._pitch, extra + 1) for row in range(self.rows + extra)]

    def middle(self, image: k.Ref, level: Level, corner: Vector) -> k.Value:
        """One pixel of a window. The others are measured from it, so that a faint window's sums do not cancel."""
        x, y = (value.to(self._pitch.dtype) + self.side // 2 for value in corner)
        return image[level.at(self._pitch, x, y)]

    def clamped(self, corner: Vector, level: Level) -> Vector:
        """Moved until the window's centre is within a pixel of the image."""
        half, lengths = 0.5 * (self.side - 1), (level.width, level.height)
        return [k.clamp(x, -1.0 - half, length - half) for x, length in zip(corner, lengths, strict=True)]


def _totals(values: Sequence[k.Value]) -> list[k.Value]:
    """Each value's sum over the subgroup. Values that are summed together share their shuffles."""
    totals, most = [], k.target().lanes
    for first in range(0, len(values), most):
        some = list(values[first : first + most])
        padding = [k.constant(0, k.f32)] * (power_of_two(len(some)) - len(some))
        totals += k.subgroup.from_first_lanes(k.subgroup.sums(some + padding), len(some))
    return totals


def _cubic_weights(f: k.Value) -> Vector:
    """Lagrange's, for the pixels at -1, 0, 1 and 2. Bilinear and Catmull-Rom weights both displace fine detail, by up
    to 0.02 pixels, which would be most of the error.
    """
    inner, outer = f * (f - 1.0) * (1 / 6), (f + 1.0) * (f - 2.0) * 0.5
    return [inner * (2.0 - f), outer * (f - 1.0), -outer * f, inner * (f + 1.0)]


class _Template:
    """A point's window in the first image, at one level: its weights, and those times its pixels and its gradients."""

    def __init__(self, window: _Window, image: k.Ref, level: Level, corner: Vector, guess: Vector) -> None:
        """Its `corner` is a whole pixel, so it needs no interpolation. `guess` is that of the other image's window."""
        self._window, self._level, self._stored = window, level, k.local(4 * window.size, k.f32)
        offset, sums = window.middle(image, level, corner), [k.var(0.0) for _ in range(10)]
        for strip in window.strips():
            lines = window.load(image, strip, level, [x - 1.0 for x in corner], 2)
            slopes, means = list[k.Value](), list[k.Value]()
            for row, weight in enumerate(window.weights(strip, level, [corner, guess])):
                for left, middle, right in lines[len(slopes) : row + 3]:
                    slopes.append(right - left)
                    means.append((left + right) * 0.3 + middle)
                # Scharr's gradients, over `_SCHARR`.
                gx = ((slopes[row] + slopes[row + 2]) * 0.3 + slopes[row + 1]) * weight
                gy, t = (means[row + 2] - means[row]) * weight, (lines[row + 1][1] - offset) * weight
                self._stored.store_wide(4 * (strip * window.rows + row), [weight, t, gx, gy])
                accumulate(sums, [weight, t, gx, gy, t * t, gx * t, gy * t, gx * gx, gx * gy, gy * gy])
        count, *totals = _totals(sums)
        self._inverse_count = 1.0 / k.maximum(count, 1.0)
        t, gx, gy, tt, xt, yt, xx, xy, yy = scaled(totals, self._inverse_count)
        self._means, self._variance = (t, gx, gy), k.maximum(tt - t * t, 1e-14)
        xt, yt = xt - gx * t, yt - gy * t
        self._along_template = along = scaled([xt, yt], 1.0 / self._variance)
        xx, xy, yy = xx - gx * gx - xt * along[0], xy - gx * gy - xt * along[1], yy - gy * gy - yt * along[1]
        trace, determinant = xx + yy, xx * yy - xy * xy
        least = k.maximum(_LEAST_EIGENVALUE, _LEAST_EIGENVALUE_RATIO * trace)
        self.has_texture = (trace > least) & (determinant > least * trace) & (count >= 0.2 * window.side**2)
        self._inverse = scaled([yy, -xy, -xy, xx], (-1 / _SCHARR) / determinant)

    def compare(self, image: k.Ref, corner: Vector) -> tuple[Vector, k.Value]:
        """The step from a window of the second image towards the template, and the correlation of the two."""
        window, sums, whole = self._window, [k.var(0.0) for _ in range(5)], [k.floor(x) for x in corner]
        across, down = map(_cubic_weights, subtract(corner, whole))
        offset = window.middle(image, self._level, whole)
        for strip in window.strips():
            pixels, lines = (
                window.load(image, strip, self._level, [x - 1.0 for x in whole], 3),
                list[k.Value](),
            )
            for row in range(window.rows):
                lines += [dot([*across, 1], [*line, -offset]) for line in pixels[len(lines) : row + 4]]
                weight, t, gx, gy = self._stored.load_wide(4 * (strip * window.rows + row), 4)
                j = dot(down, lines[row:]) * weight
                accumulate(sums, [j, j * j, j * t, j * gx, j * gy])
        j, jj, *products = scaled(_totals(sums), self._inverse_count)
        jt, *gradient = subtract(products, scaled(self._means, j))
        inverse_gain = k.sqrt(self._variance / k.maximum(jj - j * j, 1e-14))
        gradient = list(subtract(gradient, scaled(self._along_template, jt)))
        step = [dot(self._inverse[:2], gradient), dot(self._inverse[2:], gradient)]
        return scaled(step, inverse_gain), jt * inverse_gain / self._variance


def _level(first: Level, number: k.Value) -> Level:
    level = [k.var(value, number.dtype) for value in first]
    for _ in k.loop(0, number):
        assign(level, Level(*(value.get() for value in level)).following())
    return Level(*(value.get() for value in level))


def _is_inside(point: Vector, level: Level) -> k.Value:
    x, y = point
    in_range: k.Value = (x >= -0.5) & (y >= -0.5) & (x + 0.5 <= level.width) & (y + 0.5 <= level.height)
    return in_range & k.is_finite(x) & k.is_finite(y)


def _follow_at_level(
    images: tuple[k.Ref, k.Ref], window: _Window, base: Level, number: k.Value, start: Vector, end: Vector
) -> tuple[Vector, k.Value]:
    """Where the window around `start` is in the second image, from the guess `end`; and whether it was found."""
    level, size = _level(base, number), (k.constant(1, k.i32) << number).to(k.f32)
    corner = [k.rint(x - 0.5 * (window.side - 1)) for x in scaled(start, 1.0 / size)]
    guess = window.clamped(add(corner, scaled(subtract(end, start), 1.0 / size)), level)
    template = _Template(window, images[0], level, corner, guess)
    at, last, correlation = [k.var(x) for x in guess], [k.var(0.0), k.var(0.0)], k.var(0.0)
    steps_left = k.var(
        k.where(template.has_texture, k.where(number == 0, _MOST_STEPS, _MOST_COARSE_STEPS), 0)
    )
    tolerance = k.where(number == 0, _CONVERGED**2, _COARSE_CONVERGED**2)
    with k.while_(lambda: steps_left > 0):
        step, similarity = template.compare(images[1], [x.get() for x in at])
        # The smoothed gradients understate fine texture's, so a step that turns back has overshot.
        step = scaled(step, k.where(dot(step, last) < 0.0, 0.7, 1.0))
        step = choose(k.is_finite(dot(step, step)), step, [0.0, 0.0])
        assign([*at, *last, correlation], [*window.clamped(add(at, step), level), *step, similarity])
        steps_left.set(k.where(dot(step, step) < tolerance, 0, steps_left - 1))
    return add(start, scaled(subtract(at, corner), size)), correlation > _LEAST_CORRELATION


@k.kernel(subgroup=True)
def lucas_kanade(
    points: TrackedPoints,
    images: tuple[k.Ref, k.Ref],
    pitch: k.Value,
    base: Level,
    levels: k.Value,
    is_backward: k.Value,
    max_error: k.Value,
    *,
    window: int,
) -> None:
    """Forward, it writes `ends` and `valid`.

    Backward, with the images swapped, it tracks those ends, and clears `valid` unless they return to within
    `max_error` of their starts.
    """
    _, number = k.position()
    given, guess = points.starts.load_wide(2 * number, 2), points.guesses.load_wide(2 * number, 2)
    guess = choose(k.is_finite(guess[0]) & k.is_finite(guess[1]), guess, given)
    start, end = [k.var(x) for x in given], [k.var(x) for x in guess]
    is_valid, needed = k.var(_is_inside(given, base)), k.var(levels)
    with k.if_(is_backward != 0):
        assign(start, points.ends.load_wide(2 * number, 2))
        assign(end, subtract(start, subtract(guess, given)))
        is_valid.set(points.valid[number])
        # The way back takes only the levels that a motion of its length needs.
        distance = k.maximum(*map(abs, subtract(start, guess))) * (4 / _EASY_MOTION)
        with k.while_(lambda: (needed > 1) & (distance <= k.constant(1, k.i32) << needed)):
            needed.set(needed - 1)
    with k.if_(is_valid):
        for done in k.loop(0, needed):
            found, is_found = _follow_at_level(
                images, _Window(window, pitch), base, needed - 1 - done, start, end
            )
            # A level that found nothing leaves the guess for the next.
            assign(end, choose(is_found, found, end))
            is_valid.set(is_found)
        is_valid.set(is_valid & _is_inside(end, base))
    with k.subgroup.once():
        miss = subtract(end, given)
        points.valid[number] = is_valid & ((is_backward == 0) | (dot(miss, miss) <= max_error * max_error))
        with k.if_(is_backward == 0):
            points.ends.store_wide(2 * number, end)
