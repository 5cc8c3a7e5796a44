"""Builds the Gaussian pyramid of a batch of tiles."""

import math
from collections.abc import Sequence

from tensight import kernel as k
from tensight.algorithms.copy import copy_into
from tensight.array import Array, empty
from tensight.vision.planes import as_planes
from tensight.vision.sift.blur import blur_into, gaussian
from tensight.vision.sift.tiles import BASE_SIGMA, LAYERS, LEVELS, Tile

_ENLARGED_SIGMA = 1.0  # a photo is taken to be blurred by half a pixel already
_SIGMAS = [BASE_SIGMA * 2 ** (layer / LEVELS) for layer in range(LAYERS)]
_FROM_IMAGE = tuple(gaussian(math.sqrt(sigma**2 - _ENLARGED_SIGMA**2), enlarge=True) for sigma in _SIGMAS)
_FROM_FIRST_LAYER = tuple(gaussian(math.sqrt(sigma**2 - BASE_SIGMA**2)) for sigma in _SIGMAS)


def _fill_from_image(layers: Array, image: Array, tile: Tile) -> None:
    reach, x, y = _FROM_IMAGE[-1].radius, tile.x // 2, tile.y // 2
    left, top = max(x - reach, 0), max(y - reach, 0)
    part = image[top : y + tile.rows // 2 + reach, left : x + tile.pitch // 2 + reach]
    blur_into(layers, as_planes(part, 1)[0], _FROM_IMAGE, x - left, y - top)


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
            _fill_from_image(layers, source, tile)
        else:
            blur_into(layers, source, _FROM_FIRST_LAYER, tile.x, tile.y)
        source = layers[LEVELS, tile.top : tile.bottom : 2, tile.left : tile.right : 2]
    if following is not None:
        left, top = (tile.x + tile.left) // 2, (tile.y + tile.top) // 2
        copy_into(following[top : top + source.shape[0], left : left + source.shape[1]], source)
    return pyramid
