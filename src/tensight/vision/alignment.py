"""Refines matches to a fraction of a pixel, by aligning a patch of the second image with one of the first.

Two images' keypoints are found independently, so they seldom mark quite the same spot. Each match's neighbours give the
affine map between the images around it. Under that map, Lucas-Kanade iterations move the second point. The patches are
normalised, so a change of exposure does not matter.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensight import kernel as k
from tensight.algorithms.copy import contiguous
from tensight.array import Array, empty, from_host, launch
from tensight.graph import primitive
from tensight.models.bilinear import linear_taps
from tensight.vision.planes import read_pixel

# Distances are in the pixels that the extractor saw, which are larger than the image's if it was reduced.
_SIDE, _SPACING = 8, 1.25  # of a patch's samples
_SIGMA = 0.35 * _SIDE  # of their Gaussian weights, in samples
_GRADIENT_STEP = 0.75
# The distance, in both images together, beyond which a match soon stops counting as a neighbour.
_NEIGHBOURHOOD = 40.0
_FEWEST_MATCHES = 100  # with fewer, neighbours are too far apart and too often wrong to give the map
_ITERATIONS = 5
# A match stays where it was unless its patches agree this well, and it moved no further than this.
_LEAST_CORRELATION, _FARTHEST = 0.8, 2.0
_TOTAL_WEIGHT = sum(math.exp(-((n - (_SIDE - 1) / 2) ** 2) / (2 * _SIGMA**2)) for n in range(_SIDE)) ** 2


class _Image(NamedTuple):
    pixels: Any
    width: Any
    height: Any


def _grey(image: _Image, channels: int, x: k.Value, y: k.Value) -> k.Value:
    """Bilinear, with the border repeated."""
    columns = linear_taps(x, image.width)
    return k.add_up(
        read_pixel(image.pixels, (row * image.width + column) * channels, channels, 1)[0] * (down * across)
        for row, down in linear_taps(y, image.height)
        for column, across in columns
    )


def _sums(count: int, terms: Iterator[Sequence[k.Value]]) -> list[k.Value]:
    """Sums over the subgroup. `terms` runs a loop of the kernel, and yields `count` values from its body."""
    totals = [k.var(0.0) for _ in range(count)]
    for values in terms:
        for total, value in zip(totals, values, strict=True):
            total.set(total + value)
    return [k.subgroup.sum(total.get()) for total in totals]


def _local_map(matches: k.Ref, count: k.Value, own: list[k.Value], unit: k.Value) -> list[list[k.Value]]:
    """The 2x2 matrix that best takes the offsets to nearby matches from the first image to the second."""

    def terms() -> Iterator[list[k.Value]]:
        for first in k.loop(0, count, k.target().lanes):
            other = first + k.position()[0]
            x, y, u, v = (matches.load(n * count + other, other < count) - at for n, at in enumerate(own))
            nearness = 1.0 / (
                1.0 + (x * x + y * y + u * u + v * v) / (_NEIGHBOURHOOD * unit * _NEIGHBOURHOOD * unit)
            )
            weight = k.where(other < count, nearness * nearness * nearness, 0.0)
            yield [weight * a * b for a, b in ((x, x), (x, y), (y, y), (u, x), (u, y), (v, x), (v, y))]

    xx, xy, yy, ux, uy, vx, vy = _sums(7, terms())
    # A slight pull toward the best similarity decides what neighbours along one line leave open.
    pull, cos, sin = 0.02 * (xx + yy), 0.02 * (ux + vy), 0.02 * (vx - uy)
    xx, yy = xx + pull, yy + pull
    inverse = 1.0 / k.maximum(xx * yy - xy * xy, 1e-30)
    return [
        [(a * yy - b * xy) * inverse, (b * xx - a * xy) * inverse]
        for a, b in ((ux + cos, uy - sin), (vx + sin, vy + cos))
    ]


def _over_patch(visit: Callable[[k.Value, k.Value, k.Value], Sequence[k.Value]]) -> Iterator[list[k.Value]]:
    """The weighted values of `visit(slot, dx, dy)`, which gets each of this lane's samples and its offset."""
    for slot in k.loop(0, _SIDE * _SIDE // k.target().lanes):
        sample = slot * k.target().lanes + k.position()[0]
        dx, dy = (n.to(k.f32) - (_SIDE - 1) / 2 for n in (sample % _SIDE, sample // _SIDE))
        weight = k.fast_exp((dx * dx + dy * dy) * (-0.5 / _SIGMA**2)) * (1 / _TOTAL_WEIGHT)
        yield [weight * value for value in visit(slot, dx * _SPACING, dy * _SPACING)]


@k.kernel(subgroup=True)
def _align_matches(
    out: k.Ref,
    matches: k.Ref,
    count: k.Value,
    images: tuple[_Image, _Image],
    unit: k.Value,
    *,
    channels: tuple[int, int],
) -> None:
    """A subgroup takes one match, with the patch's samples across its lanes."""
    match = k.position()[1]
    x0, y0, x1, y1 = own = [matches[n * count + match] for n in range(4)]
    linear, patch = (
        _local_map(matches, count, own, unit),
        k.local(3 * _SIDE * _SIDE // k.target().lanes, k.f32),
    )

    def read_first(slot: k.Value, dx: k.Value, dy: k.Value) -> list[k.Value]:
        """Keeps the first patch's value and gradient."""
        steps = [
            (0.0, 0.0),
            *(
                (sign * _GRADIENT_STEP * a, sign * _GRADIENT_STEP * b)
                for a, b in ((1, 0), (0, 1))
                for sign in (1, -1)
            ),
        ]
        value, right, left, below, above = (
            _grey(images[0], channels[0], x0 + (dx + a) * unit, y0 + (dy + b) * unit) for a, b in steps
        )
        values = [value, (right - left) * (0.5 / _GRADIENT_STEP), (below - above) * (0.5 / _GRADIENT_STEP)]
        patch.store_wide(3 * slot, values)
        return values

    means = _sums(3, _over_patch(read_first))

    def centred(slot: k.Value) -> list[k.Value]:
        return list(map(k.Value.__sub__, patch.load_wide(3 * slot, 3), means))

    def products(slot: k.Value, *_: k.Value) -> list[k.Value]:
        t, x, y = centred(slot)
        return [t * t, t * x, t * y, x * x, x * y, y * y]

    tt, tx, ty, xx, xy, yy = _sums(6, _over_patch(products))
    # Normalising a patch undoes the part of a move that only changes its gain, so the gradients lose that part too.
    tt = k.maximum(tt, 1e-18)
    tx, ty = tx / tt, ty / tt
    xx, xy, yy = xx / tt - tx * tx, xy / tt - tx * ty, yy / tt - ty * ty
    xx, yy = xx + 0.002 * (xx + yy), yy + 0.002 * (xx + yy)
    inverse = unit / k.maximum(xx * yy - xy * xy, 1e-30)
    point, correlation, origin = [k.var(x1), k.var(y1)], k.var(0.0), _grey(images[1], channels[1], x1, y1)

    def read_second(slot: k.Value, dx: k.Value, dy: k.Value) -> list[k.Value]:
        x, y = (at + (row[0] * dx + row[1] * dy) * unit for at, row in zip(point, linear, strict=True))
        value = _grey(images[1], channels[1], x, y) - origin  # so that its variance does not cancel
        return [value, value * value, *(value * each for each in centred(slot))]

    for _ in k.loop(0, _ITERATIONS):
        mean, squares, vt, vx, vy = _sums(5, _over_patch(read_second))
        scale = 1.0 / (k.sqrt(k.maximum(squares - mean * mean, 1e-18)) * k.sqrt(tt))
        ex, ey = (vx - tx * vt) * scale, (vy - ty * vt) * scale
        dx, dy = (yy * ex - xy * ey) * inverse, (xx * ey - xy * ex) * inverse
        for at, row in zip(point, linear, strict=True):
            at.set(at - (row[0] * dx + row[1] * dy))
        correlation.set(vt * scale)
    moved = k.sqrt((point[0] - x1) * (point[0] - x1) + (point[1] - y1) * (point[1] - y1))
    is_good = (correlation > _LEAST_CORRELATION) & (moved < _FARTHEST * unit) & k.is_finite(moved)
    with k.subgroup.once():
        out.store_wide(
            2 * match, [k.where(is_good, at, given) for at, given in zip(point, (x1, y1), strict=True)]
        )


@primitive
def _aligned(images: tuple[Array, ...], matches: Array, unit: float) -> Array:
    out, count = empty((matches.shape[1], 2), k.f32, matches.device), matches.shape[1]
    sources = tuple(_Image(contiguous(image), image.shape[1], image.shape[0]) for image in images)
    channels = tuple(int((*image.shape, 1)[2]) for image in images)
    launch(_align_matches, count, out, matches, count, sources, unit, channels=channels)
    return out


def aligned_points(
    images: Sequence[Array], points0: NDArray[np.float32], points1: NDArray[np.float32], unit: float
) -> NDArray[np.float32]:
    """`points1`, refined. `unit` is the factor by which the first image was reduced for its extractor."""
    if len(points0) < _FEWEST_MATCHES:
        return points1
    matches = from_host(np.array([*points0.T, *points1.T], np.float32), images[0].device)
    return np.asarray(_aligned(tuple(images), matches, unit))
