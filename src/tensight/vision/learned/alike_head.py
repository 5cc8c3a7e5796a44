"""ALIKE's head, without its full-size feature map.

The head and the upsampling are both linear, so each level is reduced to its share of the score before it is
upsampled, and features are put together only at the pixels that descriptors are read from.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.array import Array, empty, launch
from tensight.graph import primitive
from tensight.vision.learned.sample import CORNERS, Grid, as_grid, interpolate


class _Level(NamedTuple):
    """A coarse map, and the factors that align its corners with the full size's."""

    grid: Grid
    x_scale: Any
    y_scale: Any


def _level(coarse: Array, stem: Array) -> _Level:
    x_scale, y_scale = ((coarse.shape[axis] - 1) / (stem.shape[axis] - 1) for axis in (2, 1))
    return _Level(as_grid(coarse), x_scale, y_scale)


def _upsampled(level: _Level, channel: k.Operand, x: k.Value, y: k.Value) -> k.Value:
    return interpolate(level.grid, channel, x.to(k.f32) * level.x_scale, y.to(k.f32) * level.y_scale)


@k.kernel()
def _project(out: k.Ref, level: k.Ref, plane: k.Value, weights: k.Ref, *, channels: int) -> None:
    pixel, _ = k.position()
    out[pixel] = k.add_up(level[channel * plane + pixel] * weights[channel] for channel in range(channels))


@k.kernel(block=(32, 8))
def _score(
    out: k.Ref,
    width: k.Value,
    stem: Grid,
    shares: tuple[_Level, ...],
    finest: k.Ref,
    to_score: k.Ref,
    channels: k.Value,
    *,
    inputs: int,
) -> None:
    x, y = k.position()
    values = [stem.values[number * stem.plane + y * stem.pitch + x] for number in range(inputs)]
    total, run = k.var(k.add_up(_upsampled(share, 0, x, y) for share in shares)), math.gcd(inputs, 4)
    for channel in k.loop(0, channels):
        feature = k.constant(0, k.f32)
        for first in range(0, inputs, run):
            for number, weight in enumerate(finest.load_wide(channel * inputs + first, run, aligned=True)):
                feature = k.fma(values[first + number], weight, feature)
        total.set(k.fma(k.maximum(feature, 0.0), to_score[channel], total))
    out[y * width + x] = 1.0 / (1.0 + k.exp(-total))


@primitive
def score_map(
    stem: Array, levels: Sequence[Array], finest: Array, to_score: Array, size: tuple[int, ...]
) -> Array:
    """The scores of the top left `size` pixels.

    Args:
        stem: The first block's output, (inputs, H, W). It and the three coarser `levels` are contiguous.
        finest: (channels, inputs), which with a ReLU makes the first level of `stem`.
        to_score: (4, channels), the head's last row for each level.
    """
    shares, (channels, inputs) = [], finest.shape
    for number, level in enumerate(levels, start=1):
        share = empty((1, *level.shape[1:]), k.f32, stem.device)
        launch(_project, share.size, share, level, share.size, to_score[number], channels=channels)
        shares.append(_level(share, stem))
    out, (height, width) = empty(size, k.f32, stem.device), size
    launch(
        _score, (width, height), out, width, as_grid(stem), tuple(shares), finest, to_score, channels,
        inputs=inputs,
    )  # fmt: skip
    return out


@k.kernel(block=(32, CORNERS))
def _gather(
    out: k.Ref,
    points: k.Ref,
    stem: Grid,
    levels: tuple[_Level, ...],
    finest: k.Ref,
    channels: k.Value,
    *,
    inputs: int,
) -> None:
    channel, row = k.position()
    left, top = points.load_wide(2 * (row >> 2), 2)
    x = k.minimum(left.to(k.i32) + (row & 1), stem.width - 1)
    y = k.minimum(top.to(k.i32) + (row >> 1 & 1), stem.height - 1)
    feature = k.add_up(
        stem.values[number * stem.plane + y * stem.pitch + x] * finest[number * channels + channel]
        for number in range(inputs)
    )
    features = [k.maximum(feature, 0.0), *(_upsampled(level, channel, x, y) for level in levels)]
    for number, value in enumerate(features):
        out[(row * len(features) + number) * channels + channel] = value


@primitive
def corner_features(stem: Array, levels: Sequence[Array], finest: Array, points: Array) -> Array:
    """All four levels at the four pixels around each point, as (4 n, 4 channels). `finest` is (inputs, channels)."""
    inputs, channels = finest.shape
    out = empty((CORNERS * len(points), (1 + len(levels)) * channels), k.f32, stem.device)
    coarse = tuple(_level(level, stem) for level in levels)
    launch(_gather, (channels, len(out)), out, points, as_grid(stem), coarse, finest, channels, inputs=inputs)
    return out
