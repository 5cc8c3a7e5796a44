"""Descriptors at keypoints: the four pixels around each are normalised, interpolated, and normalised again."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.array import Array, empty, launch
from tensight.graph import primitive
from tensight.models.bilinear import CORNERS, FeatureMap, as_feature_map, corners
from tensight.ops.reduction.normalization import unit_for

_LEAST_SQUARED_LENGTH = 1e-24  # so that a zero vector stays zero
_SAFE_MAGNITUDE = 2.0**32  # a vector whose largest element is within this factor of 1 needs no scaling


class ImageToMap(NamedTuple):
    """Where an image's (x, y) lies in a map: at `x * x_scale + x_shift`, and likewise for y."""

    x_scale: Any = 1.0
    x_shift: Any = 0.0
    y_scale: Any = 1.0
    y_shift: Any = 0.0


def _inverse_length(squares: k.Var) -> k.Value:
    return 1.0 / k.sqrt(k.maximum(k.subgroup.sum(squares.get()), _LEAST_SQUARED_LENGTH))


def _blend(
    out: k.Ref, width: k.Value, source: k.Ref, stride: k.Operand, taps: list[tuple[k.Value, k.Value]]
) -> None:
    """A subgroup normalises the vector at each tap, an (offset, weight), and stores their normalised weighted sum."""
    lane, point = k.position()
    lanes = k.target().lanes

    def vectors(channel: k.Value) -> list[k.Value]:
        return [source.load(at + channel * stride, channel < width) for at, _ in taps]

    def measure(read: Callable[[k.Value], list[k.Value]]) -> list[k.Value]:
        """Set this lane's sums of `squares`, and return its greatest magnitude in each vector."""
        largest = [k.var(0.0) for _ in taps]
        for total in squares:
            total.set(0.0)
        for first in k.loop(0, width, lanes):
            for total, most, value in zip(squares, largest, read(first + lane), strict=True):
                total.set(total + value * value)
                most.set(k.maximum(most, abs(value)))
        return [most.get() for most in largest]

    def scaled(channel: k.Value) -> list[k.Value]:
        return [
            k.optimization_barrier(value * factor)
            for value, factor in zip(vectors(channel), factors, strict=True)
        ]

    # A user's map may have any magnitude. A vector whose squares could overflow or vanish is measured again, scaled.
    squares = [k.var(0.0) for _ in taps]
    factors = [unit_for(k.subgroup.max(most)) for most in measure(vectors)]
    factors = [
        k.where((each > 1 / _SAFE_MAGNITUDE) & (each < _SAFE_MAGNITUDE), 1.0, each) for each in factors
    ]
    with k.if_((k.minimum(*factors) < 1.0) | (k.maximum(*factors) > 1.0)):
        measure(scaled)
    weights = [weight * _inverse_length(total) for (_, weight), total in zip(taps, squares, strict=True)]
    total = k.var(0.0)
    for first in k.loop(0, width, lanes):
        value = k.add_up(map(k.Value.__mul__, scaled(first + lane), weights))
        total.set(total + value * value)
        with k.if_(first + lane < width):
            out[point * width + first + lane] = value
    scale = _inverse_length(total)
    for first in k.loop(0, width, lanes):
        with k.if_(first + lane < width):
            out[point * width + first + lane] *= scale


@k.kernel(subgroup=True)
def _descriptors_from_map(
    out: k.Ref, width: k.Value, points: k.Ref, source: FeatureMap, to_map: ImageToMap
) -> None:
    x, y = points.load_wide(2 * k.position()[1], 2)
    x, y = x * to_map.x_scale + to_map.x_shift, y * to_map.y_scale + to_map.y_shift
    _blend(out, width, source.values, source.channel_stride, corners(source, x, y))


@k.kernel(subgroup=True)
def _descriptors_from_corners(out: k.Ref, width: k.Value, points: k.Ref, vectors: k.Ref) -> None:
    _, point = k.position()
    right, down = (at - k.floor(at) for at in points.load_wide(2 * point, 2))
    weights = [row * column for row in (1.0 - down, down) for column in (1.0 - right, right)]
    _blend(out, width, vectors, 1, [((point * CORNERS + n) * width, weights[n]) for n in range(CORNERS)])


@primitive
def sample_map(descriptors: Array, points: Array, to_map: ImageToMap) -> Array:
    """Unit descriptors at (n, 2) points from a (C, h, w) map, whose pixels are each normalised first."""
    width = descriptors.shape[0]
    out = empty((points.shape[0], width), k.f32, points.device)
    launch(_descriptors_from_map, points.shape[0], out, width, points, as_feature_map(descriptors), to_map)
    return out


@primitive
def sample_corners(vectors: Array, points: Array) -> Array:
    """As `sample_map`, given only the four pixels around each point, row by row, as a contiguous (4 n, C)."""
    out = empty((points.shape[0], vectors.shape[1]), k.f32, points.device)
    launch(_descriptors_from_corners, points.shape[0], out, vectors.shape[1], points, vectors)
    return out
