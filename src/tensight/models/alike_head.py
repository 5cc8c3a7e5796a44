"""ALIKE's head, computed without its full-size feature map.

The published head upsamples four levels of features to full size, concatenates them and applies a 1x1 convolution.
Both steps are linear, so here each level is projected to its term of the score before it is upsampled, and the
features are concatenated only at the pixels that descriptors are read from.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight import symbolic
from tensight.array import Array, empty, launch
from tensight.graph.primitives import primitive
from tensight.models.bilinear import CORNERS, FeatureMap, as_feature_map, interpolate


class _CoarseMap(NamedTuple):
    """A map, and the factors that take full-size coordinates to its own, as with `align_corners=True`."""

    source: FeatureMap
    x_scale: Any
    y_scale: Any


def _coarse_map(coarse: Array, stem: Array) -> _CoarseMap:
    x_scale, y_scale = ((coarse.shape[axis] - 1) / (stem.shape[axis] - 1) for axis in (2, 1))
    return _CoarseMap(as_feature_map(coarse), x_scale, y_scale)


def _upsampled(coarse: _CoarseMap, channel: k.Operand, x: k.Value, y: k.Value) -> k.Value:
    return interpolate(coarse.source, channel, x.to(k.f32) * coarse.x_scale, y.to(k.f32) * coarse.y_scale)


@k.kernel()
def _alike_project_level(out: k.Ref, level: k.Ref, pixels: k.Value, weights: k.Ref, *, channels: int) -> None:
    pixel, _ = k.position()
    out[pixel] = k.add_up(level[channel * pixels + pixel] * weights[channel] for channel in range(channels))


@k.kernel(block=(32, 8))
def _alike_scores(
    out: k.Ref,
    width: k.Value,
    stem: FeatureMap,
    terms: tuple[_CoarseMap, ...],
    to_finest: k.Ref,
    to_score: k.Ref,
    channels: k.Value,
    *,
    inputs: int,
) -> None:
    """A thread scores one pixel. It is fast because the finest level exists only in registers, a channel at a time."""
    x, y = k.position()
    values = [stem.values[number * stem.channel_stride + y * stem.row_stride + x] for number in range(inputs)]
    total, per_load = k.var(k.add_up(_upsampled(term, 0, x, y) for term in terms)), symbolic.gcd(inputs, 4)
    for channel in k.loop(0, channels):
        feature = k.constant(0, k.f32)
        for first in range(0, inputs, per_load):
            weights = to_finest.load_wide(channel * inputs + first, per_load, aligned=True)
            for number, weight in enumerate(weights):
                feature = k.fma(values[first + number], weight, feature)
        total.set(k.fma(k.maximum(feature, 0.0), to_score[channel], total))
    out[y * width + x] = 1.0 / (1.0 + k.exp(-total))


@primitive
def score_map(
    stem: Array, levels: Sequence[Array], to_finest: Array, to_score: Array, size: tuple[int, ...]
) -> Array:
    """The scores of the top left `size` pixels.

    Args:
        stem: The first block's output, (inputs, H, W). It and the three coarser `levels` are contiguous.
        to_finest: (channels, inputs): the 1x1 convolution that, with a ReLU, makes the finest level from `stem`.
        to_score: (4, channels): the head's weights for the score, a row for each level.
    """
    terms, (channels, inputs) = [], to_finest.shape
    for number, level in enumerate(levels, start=1):
        term = empty((1, *level.shape[1:]), k.f32, stem.device)
        launch(_alike_project_level, term.size, term, level, term.size, to_score[number], channels=channels)
        terms.append(_coarse_map(term, stem))
    out, (height, width) = empty(size, k.f32, stem.device), size
    launch(
        _alike_scores, (width, height), out, width, as_feature_map(stem), tuple(terms), to_finest, to_score,
        channels, inputs=inputs,
    )  # fmt: skip
    return out


@k.kernel(block=(32, CORNERS))
def _alike_corner_features(
    out: k.Ref,
    points: k.Ref,
    stem: FeatureMap,
    levels: tuple[_CoarseMap, ...],
    to_finest: k.Ref,
    channels: k.Value,
    *,
    inputs: int,
) -> None:
    """A thread computes one channel of every level. The low two bits of its row say which corner of a point."""
    channel, row = k.position()
    left, top = points.load_wide(2 * (row >> 2), 2)
    x = k.minimum(left.to(k.i32) + (row & 1), stem.width - 1)
    y = k.minimum(top.to(k.i32) + (row >> 1 & 1), stem.height - 1)
    feature = k.add_up(
        stem.values[number * stem.channel_stride + y * stem.row_stride + x]
        * to_finest[number * channels + channel]
        for number in range(inputs)
    )
    features = [k.maximum(feature, 0.0), *(_upsampled(level, channel, x, y) for level in levels)]
    for number, value in enumerate(features):
        out[(row * len(features) + number) * channels + channel] = value


@primitive
def corner_features(stem: Array, levels: Sequence[Array], to_finest: Array, points: Array) -> Array:
    """All four levels at the four pixels around each of n points, as (4 n, 4 channels).

    `to_finest` is the transpose of `score_map`'s: (inputs, channels).
    """
    inputs, channels = to_finest.shape
    out = empty((CORNERS * points.shape[0], (1 + len(levels)) * channels), k.f32, stem.device)
    coarse = tuple(_coarse_map(level, stem) for level in levels)
    launch(
        _alike_corner_features, (channels, out.shape[0]), out, points, as_feature_map(stem), coarse, to_finest,
        channels, inputs=inputs,
    )  # fmt: skip
    return out
