"""Builds the Gaussian pyramid of a batch of tiles."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensight import kernel as k
from tensight.array import Array, empty, launch
from tensight.ops.copy import copy_into
from tensight.vision.sift.tiles import BASE_SIGMA, LAYERS, LEVELS, Tile

_ENLARGED_SIGMA = 1.0  # a photo is taken to be blurred by half a pixel already
_LUMA = (0.299, 0.587, 0.114)
_WHITE = {np.dtype(np.uint8): 255, np.dtype(np.uint16): 65535}


def _half_gaussian(sigma: float) -> tuple[float, ...]:
    """Weights from the centre outward."""
    weights = [math.exp(-0.5 * (tap / sigma) ** 2) for tap in range(round(3.3 * sigma) + 1)]
    return tuple(weight / (2 * sum(weights) - weights[0]) for weight in weights)


_SIGMAS = [_ENLARGED_SIGMA, *(BASE_SIGMA * 2 ** (layer / LEVELS) for layer in range(LAYERS))]
_BLURS = [_half_gaussian(math.sqrt(_SIGMAS[layer + 1] ** 2 - _SIGMAS[layer] ** 2)) for layer in range(LAYERS)]


class _Source(NamedTuple):
    pixels: Any
    row_stride: Any
    width: Any
    height: Any


def _mirror(at: k.Value, size: k.Value) -> k.Value:
    return k.clamp(k.where(at < 0, -1 - at, k.minimum(at, 2 * size - 1 - at)), 0, size - 1)


@k.kernel(block=(32, 8), padded=True)
def _pad(
    target: k.Ref, pitch: k.Value, source: _Source, left: k.Value, top: k.Value, *, step: int, channels: int
) -> None:
    """Grey floats from (`left`, `top`) on, mirrored past the source's edges."""
    x, y = k.position()
    row, column = _mirror(y + top, source.height) * source.row_stride, x + left

    def convert(at: k.Value) -> None:
        white = _WHITE.get(source.pixels.dtype, 1)
        values = [
            value.to(k.f32) * (1 / white) for value in source.pixels.load_wide(row + at * step, channels)
        ]
        grey = values[0] if channels == 1 else k.add_up(map(k.Value.__mul__, values, _LUMA))
        target[y * pitch + x] = 0.5 + (grey - 0.5) * values[3] if channels == 4 else grey

    with k.if_(k.every((column >= 0) & (column < source.width))):
        convert(column)
    with k.else_():
        convert(_mirror(column, source.width))


@k.kernel(block=(16, 8), padded=True)
def _enlarge(target: k.Ref, pitch: k.Value, source: k.Ref) -> None:
    """Each pixel becomes four, a quarter of a pixel from it, so that all are blurred alike."""
    x, y = k.position()
    halves = []
    for row in range(3):
        before, centre, after = source.load_wide((y + row) * pitch + x, 3)
        halves.append((0.75 * centre + 0.25 * before, 0.75 * centre + 0.25 * after))
    for row, beside in enumerate((halves[0], halves[2])):
        pair = [0.75 * centre + 0.25 * other for centre, other in zip(halves[1], beside, strict=True)]
        target.store_wide((2 * y + row) * pitch + x * 2, pair, aligned=True)


@k.kernel(block=(32, 4), padded=True)
def _blur(
    target: k.Ref, source: k.Ref, pitch: k.Value, rows: k.Value, strip: k.Value, *, weights: tuple[float, ...]
) -> None:
    """An item walks down `strip` rows of a column.

    It is fast because both passes are one: each row is blurred across, and then added to running sums, kept
    in registers, for the rows that it reaches. Reads past a row's end land in the next, in the margin.
    """
    x, y = k.position()
    radius = len(weights) - 1
    taps = [*weights[:0:-1], *weights]
    sums = [k.var(0.0) for _ in taps[1:]]
    top = y * strip
    bottom = k.minimum(top + strip, rows)

    def blur_across(row: k.Value) -> k.Value:
        start = k.clamp(row, 1, rows - 2) * pitch + x
        source.prefetch(start + 48)
        near = source.load_wide(start - radius, len(taps))
        pairs = [near[radius], *(near[radius - tap] + near[radius + tap] for tap in range(1, radius + 1))]
        return k.add_up(map(k.Value.__mul__, pairs, weights))

    together = (
        4 if k.target().is_gpu else 1
    )  # a GPU waits long for a load, so it starts several rows' at once
    for first in k.loop(top - radius, bottom + radius, together):
        for later_by, across in enumerate([blur_across(first + row) for row in range(together)]):
            row = first + (later_by - radius)
            with k.if_((row >= top) & (row < bottom)):
                target.prefetch(row * pitch + x + 32)
                target[row * pitch + x] = sums[0] + across * taps[0]
            for held, later, tap in zip(sums, [*sums[1:], None], taps[1:], strict=True):
                held.set(across * tap + (0 if later is None else later))


def _fill(target: Array, source: Array, left: int, top: int) -> None:
    """Fill a float image from (`left`, `top`) of `source`, binding only the part that is read."""
    rows, columns = target.shape
    source = source[max(top, 0) : top + rows, max(left, 0) : left + columns]
    described = _Source(source, source.strides[0], source.shape[1], source.shape[0])
    channels = source.shape[2] if source.ndim == 3 else 1
    launch(
        _pad, (columns, rows), target, target.strides[0], described, min(left, 0), min(top, 0),
        step=source.strides[1], channels=channels,
    )  # fmt: skip


def _blur_layer(target: Array, source: Array, layer: int) -> None:
    device, (rows, pitch) = target.device, target.shape
    # Longer strips repeat less work at their ends, but a GPU needs many items, and a CPU rows that stay cached.
    strip = max(2, min(48, rows * pitch // (32 * device.parallelism))) if device.target.is_gpu else 64
    launch(_blur, (pitch, -(-rows // strip)), target, source, pitch, rows, strip, weights=_BLURS[layer])


def build(source: Array, tiles: Sequence[Tile], following: Array | None) -> Array:
    """The tiles' layers, as one array.

    Args:
        source: The contiguous image for octave 0, and for a later octave its first layer.
        following: The first layer of the next batch's octave, of which this batch fills its part.
    """
    pyramid = empty((tiles[-1].start + LAYERS * tiles[-1].layer_size,), k.f32, source.device)
    for tile in tiles:
        layers = pyramid.restrided((LAYERS, tile.rows, tile.pitch), skip=tile.start)
        if tile.octave == 0:
            # Two layers that are yet to be written serve as scratch.
            grey = layers[2, : tile.rows // 2 + 2, : (tile.pitch // 64 + 1) * 32]
            _fill(grey, source, tile.x // 2 - 1, tile.y // 2 - 1)
            launch(_enlarge, (tile.pitch // 2, tile.rows // 2), layers[1], tile.pitch, grey)
            _blur_layer(layers[0], layers[1], 0)
        else:
            _fill(layers[0], source, tile.x, tile.y)
        for layer in range(1, LAYERS):
            _blur_layer(layers[layer], layers[layer - 1], layer)
        source = layers[LEVELS, tile.top : tile.bottom : 2, tile.left : tile.right : 2]
    if following is not None:
        left, top = (tile.x + tile.left) // 2, (tile.y + tile.top) // 2
        copy_into(following[top : top + source.shape[0], left : left + source.shape[1]], source)
    return pyramid
