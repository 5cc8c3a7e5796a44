"""The kernel that follows points through a pyramid, by Lucas and Kanade's method with a gain and a bias.

A subgroup takes one point, and a lane one column of its window, so on the CPU each row of a window is a vector load.
The steps are inverse compositional: the template's gradients and normal matrix are worked out once a level. The
gradients are made orthogonal to a constant and to the template, so neither a bias nor a gain moves the solution.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.rounding import ceil_div, power_of_two
from tensight.geometry.vectors import Vector, accumulate, assign, choose, dot, subtract
from tensight.vision.pyramid import Level

WINDOWS = range(5, 33)
"""The sides that a window may have. A pyramid's border has room for the largest."""

_MOST_STEPS, _MOST_COARSE_STEPS = 20, 10
_CONVERGED, _COARSE_CONVERGED = 0.01, 0.1  # a step's length, in the level's pixels
_LEAST_EIGENVALUE = (
    1e-7  # of the gradients' covariance, for white = 1. Rounding to 8 bits alone gives about 3e-7
)
_LEAST_EIGENVALUE_RATIO = 1e-3  # below it, the window shows one straight edge
_LEAST_CORRELATION = 0.5


class TrackedPoints(NamedTuple):
    starts: Any
    guesses: Any
    ends: Any
    valid: Any


class _Window:
    """How a window's pixels are shared among the lanes.

    A warp that is wider than the window is divided into bands of rows. A narrower vector takes several strips of columns.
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

    def corner(self, centre: Vector) -> Vector:
        return [value - 0.5 * (self.side - 1) for value in centre]

    def weights(self, strip: Any, level: Level, centres: Sequence[Vector]) -> list[k.Value]:
        """For each of this lane's rows, 1 if its pixel is in the window, and in the image around every centre."""
        corners, column = [self.corner(centre) for centre in centres], self._column + strip * self._columns
        spans = []
        for axis, length in enumerate((level.width, level.height)):
            low, high = (pick(*(corner[axis] for corner in corners)) for pick in (k.minimum, k.maximum))
            spans.append((-low, k.minimum(length.to(k.f32) - 1.0 - high, self.side - 1.0)))
        is_column = (column >= spans[0][0]) & (column <= spans[0][1])
        rows = [self._row + row for row in range(self.rows)]
        return [(is_column & (spans[1][0] <= row) & (spans[1][1] >= row)).to(k.f32) for row in rows]

    def sample(
        self, image: k.Ref, strip: Any, level: Level, centre: Vector, margin: int = 0
    ) -> list[list[k.Value]]:
        """This lane's rows, interpolated bilinearly. Each has its column, and there is a `margin` on all sides."""
        corner = self.corner(centre)
        x, y = (k.floor(value) for value in corner)
        right, down, index_type = corner[0] - x, corner[1] - y, self._pitch.dtype
        first = level.index(self._pitch, x.to(index_type) - margin, y.to(index_type) - margin + self._row)
        first, lines = first + strip * self._columns + self._column, []
        for row in range(self.rows + 2 * margin + 1):
            pixels = image.load_wide(first + row * self._pitch, 2 * margin + 2)
            lines.append([a + right * (b - a) for a, b in zip(pixels, pixels[1:], strict=False)])
        return [
            [a + down * (b - a) for a, b in zip(upper, lower, strict=True)]
            for upper, lower in zip(lines, lines[1:], strict=False)
        ]


def _totals(values: Sequence[k.Value]) -> list[k.Value]:
    """Each value's sum over the subgroup. A GPU shares its shuffles among them."""
    if not k.target().is_gpu:
        return [k.subgroup.sum(value) for value in values]
    padded = [*values, *[k.constant(0, k.f32)] * (power_of_two(len(values)) - len(values))]
    return k.subgroup.from_first_lanes(k.subgroup.sums(padded), len(values))


class _Template:
    """A point's window in the first image, at one level: its weights w, and w times its pixels T and its gradients."""

    def __init__(self, window: _Window, image: k.Ref, level: Level, start: Vector, guess: Vector) -> None:
        self._window, self._level, self._stored = window, level, k.local(4 * window.size, k.f32)
        # Pixels are measured from one of them, so that the sums of squares of a faint window do not cancel.
        self._offset = image[level.index(window._pitch, *(value.to(level.top.dtype) for value in start))]
        sums = [k.var(0.0) for _ in range(10)]
        for strip in window.strips():
            lines = window.sample(image, strip, level, start, margin=1)
            slopes = [right - left for left, _, right in lines]
            means = [(left + right) * (3 / 32) + middle * (10 / 32) for left, middle, right in lines]
            for row, weight in enumerate(window.weights(strip, level, [start, guess])):  # Scharr's gradients
                gx = ((slopes[row] + slopes[row + 2]) * (3 / 32) + slopes[row + 1] * (10 / 32)) * weight
                gy, t = (means[row + 2] - means[row]) * weight, (lines[row + 1][1] - self._offset) * weight
                self._stored.store_wide(4 * (strip * window.rows + row), [weight, t, gx, gy])
                accumulate(sums, [weight, t, gx, gy, t * t, gx * t, gy * t, gx * gx, gx * gy, gy * gy])
        count, *totals = _totals(sums)
        self._inverse_count = 1.0 / k.maximum(count, 1.0)
        t, gx, gy, tt, xt, yt, xx, xy, yy = (total * self._inverse_count for total in totals)
        self._means, self._variance = (t, gx, gy), k.maximum(tt - t * t, 1e-12)
        xt, yt = xt - gx * t, yt - gy * t
        self._along_template = xt / self._variance, yt / self._variance
        xx, yy = xx - gx * gx - xt * self._along_template[0], yy - gy * gy - yt * self._along_template[1]
        xy = xy - gx * gy - xt * self._along_template[1]
        trace, determinant = xx + yy, xx * yy - xy * xy
        least = k.maximum(_LEAST_EIGENVALUE, _LEAST_EIGENVALUE_RATIO * trace)
        self.has_texture = (trace > least) & (determinant > least * trace) & (count >= 0.2 * window.side**2)
        self._inverse = [[yy / determinant, -xy / determinant], [-xy / determinant, xx / determinant]]

    def compare(self, image: k.Ref, centre: Vector) -> tuple[Vector, k.Value]:
        """The step from a window of the second image towards the template, and the correlation of the two."""
        window, sums = self._window, [k.var(0.0) for _ in range(5)]
        offset = image[
            self._level.index(window._pitch, *(value.to(self._level.top.dtype) for value in centre))
        ]
        for strip in window.strips():
            for row, (pixel,) in enumerate(window.sample(image, strip, self._level, centre)):
                weight, t, gx, gy = self._stored.load_wide(4 * (strip * window.rows + row), 4)
                j = (pixel - offset) * weight
                accumulate(sums, [j, j * j, j * t, j * gx, j * gy])
        j, jj, *products = (total * self._inverse_count for total in _totals(sums))
        jt, jx, jy = (product - j * mean for product, mean in zip(products, self._means, strict=True))
        inverse_gain = k.sqrt(self._variance / k.maximum(jj - j * j, 1e-12))
        gradient = [jx - self._along_template[0] * jt, jy - self._along_template[1] * jt]
        return [
            -inverse_gain * dot(row, gradient) for row in self._inverse
        ], jt * inverse_gain / self._variance


def _level(first: Level, number: k.Value) -> Level:
    level = [k.var(value, number.dtype) for value in first]
    for _ in k.loop(0, number):
        assign(level, Level(*(value.get() for value in level)).following())
    return Level(*(value.get() for value in level))


def _clamped(point: Vector, level: Level) -> Vector:
    """Within a pixel of the image."""
    return [
        k.clamp(x, -1.0, size.to(k.f32)) for x, size in zip(point, (level.width, level.height), strict=True)
    ]


def _is_inside(point: Vector, level: Level) -> k.Value:
    x, y = point
    is_finite = k.is_finite(x) & k.is_finite(y)
    return is_finite & (x >= -0.5) & (y >= -0.5) & (x + 0.5 <= level.width) & (y + 0.5 <= level.height)


def _follow(
    images: tuple[k.Ref, k.Ref],
    window: _Window,
    base: Level,
    levels: k.Value,
    start: Vector,
    end: list[k.Var],
) -> k.Value:
    """Move `end` from a guess to where the window around `start` is in the second image. Returns whether it was found."""
    is_found = k.var(False)
    for done in k.loop(0, levels):
        number = levels - 1 - done
        level, size = _level(base, number), (k.constant(1, k.i32) << number).to(k.f32)
        guess = _clamped([x / size for x in end], level)
        template = _Template(window, images[0], level, [x / size for x in start], guess)
        at, last = [k.var(x) for x in guess], [k.var(0.0), k.var(0.0)]
        steps_left = k.var(
            k.where(template.has_texture, k.where(number == 0, _MOST_STEPS, _MOST_COARSE_STEPS), 0)
        )
        tolerance, correlation = k.where(number == 0, _CONVERGED**2, _COARSE_CONVERGED**2), k.var(0.0)
        with k.while_(lambda: steps_left > 0):  # noqa: B023
            step, similarity = template.compare(images[1], [x.get() for x in at])
            # The smoothed gradients understate fine texture's, so a step that turns back has overshot.
            factor = k.where(dot(step, last) < 0.0, 0.6, 1.0)
            step = choose(k.is_finite(dot(step, step)), [x * factor for x in step], [0.0, 0.0])
            assign(at, _clamped([x + change for x, change in zip(at, step, strict=True)], level))
            assign([*last, correlation], [*step, similarity])
            steps_left.set(k.where(dot(step, step) < tolerance, 0, steps_left - 1))
        is_found.set(correlation > _LEAST_CORRELATION)
        # A level that found nothing like the template leaves the guess for the next.
        assign(end, choose(is_found, [x * size for x in at], end))
    return is_found & _is_inside(end, base)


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
    """Forward, it writes `ends` and `valid`. Backward, with the images swapped, it tracks those ends and clears `valid`
    unless they return to within `max_error` of their starts.
    """
    _, number = k.position()
    given, guess = points.starts.load_wide(2 * number, 2), points.guesses.load_wide(2 * number, 2)
    guess = choose(k.is_finite(guess[0]) & k.is_finite(guess[1]), guess, given)
    start, end = [k.var(x) for x in given], [k.var(x) for x in guess]
    is_valid = k.var(_is_inside(given, base))
    with k.if_(is_backward != 0):
        assign(start, points.ends.load_wide(2 * number, 2))
        assign(end, subtract(start, subtract(guess, given)))
        is_valid.set(points.valid[number])
    with k.if_(is_valid):
        is_valid.set(_follow(images, _Window(window, pitch), base, levels, [x.get() for x in start], end))
    with k.subgroup.once():
        miss = subtract(end, given)
        points.valid[number] = is_valid & ((is_backward == 0) | (dot(miss, miss) <= max_error * max_error))
        with k.if_(is_backward == 0):
            points.ends.store_wide(2 * number, end)
