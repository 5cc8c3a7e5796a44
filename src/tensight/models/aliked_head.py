"""The inputs of ALIKED's two heads, computed without its full-size feature map.

The published network upsamples four levels of features to full size and concatenates them. The score head begins with
a 1x1 convolution, so here each level is projected before it is upsampled. The descriptor head reads a few pixels for
each keypoint, so only those are computed.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from tensight import kernel as k
from tensight import symbolic
from tensight.array import Array, empty, launch
from tensight.graph import primitive
from tensight.models.bilinear import linear_taps

SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772

Levels: TypeAlias = tuple[Array, ...]
"""The first block's output (C, H, W), from which the finest level is made, and three coarser levels (h, w, C)."""


def _selu(x: k.Value) -> k.Value:
    below = k.fma(k.fast_exp(k.minimum(x, 0.0)), SELU_SCALE * SELU_ALPHA, -SELU_SCALE * SELU_ALPHA)
    return k.fma(k.maximum(x, 0.0), SELU_SCALE, below)


def _to_coarse(coarse: int, full: int) -> float:
    """The factor from a full-size coordinate to a level's own, as with `align_corners=True`."""
    return (coarse - 1) / (full - 1)


class _Term(NamedTuple):
    """A level's term of the score features, which has the full width but the level's own height."""

    values: Any
    height: Any
    y_scale: Any


@k.kernel(block=(32, 8))
def _aliked_score_features(
    out: k.Ref, stem: k.Ref, width: k.Value, plane: k.Value, terms: tuple[_Term, ...],
    to_finest: k.Ref, to_score: k.Ref, *, inputs: int, channels: int, outputs: int,
) -> None:  # fmt: skip
    """A thread takes one pixel. It is fast because the finest level exists only in registers."""
    x, y = k.position()
    pixel, group = y * width + x, symbolic.gcd(channels, 8)
    taps = [(term, tap) for term in terms for tap in linear_taps(y.to(k.f32) * term.y_scale, term.height)]
    sums = [
        k.var(
            k.add_up(
                term.values[(n * term.height + row) * width + x] * weight for term, (row, weight) in taps
            )
        )
        for n in range(outputs)
    ]
    values = [stem[number * plane + pixel] for number in range(inputs)]

    def row_of(matrix: k.Ref, start: k.Value, length: int) -> list[k.Value]:
        run = symbolic.gcd(length, 4)
        return [w for at in range(0, length, run) for w in matrix.load_wide(start + at, run, aligned=True)]

    for first in k.loop(0, channels, group):
        features = [k.constant(0, k.f32)] * group
        for number, value in enumerate(values):
            weights = row_of(to_finest, number * channels + first, group)
            features = [k.fma(value, weight, x) for weight, x in zip(weights, features, strict=True)]
        for number, feature in enumerate(list(map(_selu, features))):
            for total, weight in zip(
                sums, row_of(to_score, (first + number) * outputs, outputs), strict=True
            ):
                total.set(k.fma(feature, weight, total))
    for number, total in enumerate(sums):
        out[number * plane + pixel] = _selu(total.get())


@primitive
def score_features(stem: Array, terms: Sequence[Array], to_finest: Array, to_score: Array) -> Array:
    """The score head's first layer, with its activation: (outputs, H, W). All the arrays are contiguous.

    Args:
        stem: The first block's output, (inputs, H, W).
        terms: Each coarser level's term, upsampled only along its rows: (outputs, h, W).
        to_finest: (inputs, channels): the 1x1 convolution that, with a SELU, makes the finest level from `stem`.
        to_score: (channels, outputs): the layer's weights for the finest level.
    """
    (inputs, height, width), (channels, outputs) = stem.shape, to_score.shape
    out = empty((outputs, height, width), k.f32, stem.device)
    coarse = tuple(_Term(term, term.shape[1], _to_coarse(term.shape[1], height)) for term in terms)
    launch(
        _aliked_score_features, (width, height), out, stem, width, width * height, coarse, to_finest, to_score,
        inputs=inputs, channels=channels, outputs=outputs,
    )  # fmt: skip
    return out


class _Axis(NamedTuple):
    """The image's rows or its columns."""

    length: Any
    margin: Any
    """The padding before them in the levels."""


class _CoarseLevel(NamedTuple):
    values: Any
    width: Any
    height: Any
    x_scale: Any
    y_scale: Any


class _Pyramid(NamedTuple):
    stem: Any
    pitch: Any
    plane: Any
    to_finest: Any
    coarse: tuple[_CoarseLevel, ...]
    axes: tuple[_Axis, _Axis]
    """For x and for y."""


def _stem_pixels(pyramid: _Pyramid, pixels: list[list[k.Value]], inputs: int) -> list[tuple[k.Value, ...]]:
    """Each pixel's channels. They are read plane by plane, since the planes evict each other from a CPU's cache."""
    offsets = [y * pyramid.pitch + x for x, y in pixels]
    return list(
        zip(*([pyramid.stem[n * pyramid.plane + at] for at in offsets] for n in range(inputs)), strict=True)
    )


def _unit_features(
    pyramid: _Pyramid, x: k.Value, y: k.Value, stem: Sequence[k.Value], channels: int
) -> tuple[list[k.Value], k.Value]:
    """This lane's channels of each level at a pixel of the padded image, and one over the whole vector's length."""
    lane, lanes = k.position()[0], k.target().lanes
    starts = range(0, channels, lanes)
    own = [
        first + lane if first + lanes <= channels else k.minimum(first + lane, channels - 1)
        for first in starts
    ]
    sums = [k.constant(0, k.f32) for _ in own]
    for number, value in enumerate(stem):
        sums = [
            k.fma(value, pyramid.to_finest[number * channels + c], s) for c, s in zip(own, sums, strict=True)
        ]
    features = list(map(_selu, sums))
    for level in pyramid.coarse:
        columns = linear_taps(x.to(k.f32) * level.x_scale, level.width)
        taps = [
            ((row * level.width + column) * channels, row_weight * column_weight)
            for row, row_weight in linear_taps(y.to(k.f32) * level.y_scale, level.height)
            for column, column_weight in columns
        ]
        features += [k.add_up(level.values[at + c] * weight for at, weight in taps) for c in own]
    squares = [
        value * value if first + lanes <= channels else k.where(first + lane < channels, value * value, 0.0)
        for value, first in zip(features, [*starts] * (1 + len(pyramid.coarse)), strict=True)
    ]
    return features, 1.0 / k.sqrt(k.maximum(k.subgroup.sum(k.add_up(squares)), 1e-24))


def _taps_with_zeros(at: k.Value, axis: _Axis) -> list[tuple[k.Value, k.Value]]:
    """The two pixels of the padded image around a coordinate, each with its weight, which is 0 outside the image."""
    taps = []
    for whole in (k.floor(at), k.floor(at) + 1.0):
        inside = k.clamp(whole, 0.0, (axis.length - 1).to(k.f32))
        taps.append((inside.to(k.i32) + axis.margin, k.where(inside == whole, 1.0 - abs(at - whole), 0.0)))
    return taps


@k.kernel(subgroup=True)
def _aliked_sample_features(
    out: k.Ref, points: k.Ref, moves: k.Ref | None, pyramid: _Pyramid, *,
    samples: int, patch: int, inputs: int, channels: int,
) -> None:  # fmt: skip
    """A subgroup takes one sample, with its channels across the lanes, so that all its reads are contiguous."""
    (lane, row), lanes = k.position(), k.target().lanes
    point = points.load_wide(2 * (row // samples), 2)
    places = [
        (level, first) for level in range(1 + len(pyramid.coarse)) for first in range(0, channels, lanes)
    ]
    if moves is None:
        # As in the authors' code, a patch at the far border stops one pixel short of it.
        x, y = (
            k.maximum(k.minimum(at.to(k.i32) - patch // 2, axis.length - 1 - patch), 0) + step + axis.margin
            for at, axis, step in zip(point, pyramid.axes, (row % patch, row % samples // patch), strict=True)
        )
        features, scale = _unit_features(pyramid, x, y, _stem_pixels(pyramid, [[x, y]], inputs)[0], channels)
        results = [value * scale for value in features]
    else:
        across, down = (
            _taps_with_zeros(at + move, axis)
            for at, move, axis in zip(point, moves.load_wide(2 * row, 2), pyramid.axes, strict=True)
        )
        corners = [([x, y], x_weight * y_weight) for y, y_weight in down for x, x_weight in across]
        stems, results = (
            _stem_pixels(pyramid, [pixel for pixel, _ in corners], inputs),
            [k.constant(0, k.f32)] * len(places),
        )
        for ((x, y), weight), stem in zip(corners, stems, strict=True):
            features, scale = _unit_features(pyramid, x, y, stem, channels)
            results = [
                k.fma(value, weight * scale, total) for value, total in zip(features, results, strict=True)
            ]
    for (level, first), value in zip(places, results, strict=True):
        at = (row * (1 + len(pyramid.coarse)) + level) * channels + first + lane
        if first + lanes <= channels:
            out[at] = value
        else:
            with k.if_(first + lane < channels):
                out[at] = value


@primitive
def sample_features(
    levels: Levels, to_finest: Array, points: Array, moves: Array | None, size: tuple[int, ...], patch: int
) -> Array:
    """The feature map, each pixel of which has length 1, around each of n points: (n, samples, channels).

    Args:
        to_finest: As for `score_features`.
        moves: (n, 2 samples): offsets (x, y) from each point, at which the map is read bilinearly, with zeros outside
            it. None reads the `patch` by `patch` pixels around each point, row by row.
        size: The image's height and width. It lies in the middle of the levels.
    """
    (stem, *coarse), channels = levels, to_finest.shape[1]
    inputs, height, width = stem.shape
    samples = patch * patch if moves is None else moves.shape[1] // 2
    out = empty((points.shape[0], samples, len(levels) * channels), k.f32, stem.device)
    pyramid = _Pyramid(
        stem, width, width * height, to_finest,
        tuple(
            _CoarseLevel(x, x.shape[1], x.shape[0], _to_coarse(x.shape[1], width), _to_coarse(x.shape[0], height))
            for x in coarse
        ),
        (_Axis(size[1], (width - size[1]) // 2), _Axis(size[0], (height - size[0]) // 2)),
    )  # fmt: skip
    launch(
        _aliked_sample_features, points.shape[0] * samples, out, points, moves, pyramid,
        samples=int(samples), patch=patch, inputs=int(inputs), channels=int(channels),
    )  # fmt: skip
    return out
