"""Builds the Gaussian pyramid of a batch of tiles."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensight import kernel as k
from tensight.array import Array, empty, launch
from tensight.ops.conv.blur import blur_into, half_gaussian
from tensight.ops.copy import copy_into
from tensight.vision.sift.tiles import BASE_SIGMA, LAYERS, LEVELS, Tile

_ENLARGED_SIGMA = 1.0  # a photo is taken to be blurred by half a pixel already
_LUMA = (0.299, 0.587, 0.114)
_WHITE = {np.dtype(np.uint8): 255, np.dtype(np.uint16): 65535}
_SIGMAS = [_ENLARGED_SIGMA, *(BASE_SIGMA * 2 ** (layer / LEVELS) for layer in range(LAYERS))]
_BLURS = [half_gaussian(math.sqrt(_SIGMAS[layer + 1] ** 2 - _SIGMAS[layer] ** 2)) for layer in range(LAYERS)]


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
            blur_into(layers[0], layers[1], _BLURS[0])
        else:
            _fill(layers[0], source, tile.x, tile.y)
        for layer in range(1, LAYERS):
            blur_into(layers[layer], layers[layer - 1], _BLURS[layer])
        source = layers[LEVELS, tile.top : tile.bottom : 2, tile.left : tile.right : 2]
    if following is not None:
        left, top = (tile.x + tile.left) // 2, (tile.y + tile.top) // 2
        copy_into(following[top : top + source.shape[0], left : left + source.shape[1]], source)
    return pyramid
