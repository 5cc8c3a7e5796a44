"""Builds the Gaussian pyramid of a batch of tiles."""

import math
from collections.abc import Sequence

from tensight import kernel as k
from tensight.algorithms.copy import copy_into
from tensight.array import Array, empty
from tensight.vision.planes import as_planes
from tensight.vision.sift.blur import blur_into, gaussian
from tensight.vision.sift.tiles import BASE_SIGMA, LAYERS, LEVELS, OctaveTile

_ENLARGED_SIGMA = 1.0  # a photo is assumed to be blurred by half a pixel already, and is then enlarged twice
_SIGMAS = [BASE_SIGMA * 2 ** (layer / LEVELS) for layer in range(LAYERS)]
# Each layer is blurred directly from the octave's source, and not from the layer before it.
_FROM_IMAGE = tuple(gaussian(math.sqrt(sigma**2 - _ENLARGED_SIGMA**2), enlarge=True) for sigma in _SIGMAS)
_FROM_FIRST_LAYER = tuple(gaussian(math.sqrt(sigma**2 - BASE_SIGMA**2)) for sigma in _SIGMAS)


def _fill_from_image(layers: Array, image: Array, tile: OctaveTile) -> None:
    halo, x, y = _FROM_IMAGE[-1].radius, tile.x // 2, tile.y // 2
    left, top = max(x - halo, 0), max(y - halo, 0)
    part = image[top : y + tile.rows // 2 + halo, left : x + tile.pitch // 2 + halo]
    blur_into(layers, as_planes(part, 1)[0], _FROM_IMAGE, x - left, y - top)


def build(source: Array, tiles: Sequence[OctaveTile], next_octave: Array | None) -> Array:
    """The tiles' layers, as one array.

    Args:
        source: The contiguous image for octave 0, and for a later octave its first layer.
        next_octave: The first layer of the octave after this batch's last. The batch fills its own part of it.
    """
    pyramid = empty((tiles[-1].start + LAYERS * tiles[-1].layer_size,), k.f32, source.device)
    for tile in tiles:
        layers = pyramid.restrided((LAYERS, tile.rows, tile.pitch), skip=tile.start)
        if tile.octave == 0:
            _fill_from_image(layers, source, tile)
        else:
            blur_into(layers, source, _FROM_FIRST_LAYER, tile.x, tile.y)
        # This layer has twice the first one's blur, so its even pixels are the next octave's first layer.
        source = layers[LEVELS, tile.top : tile.bottom : 2, tile.left : tile.right : 2]
    if next_octave is not None:
        left, top = (tile.x + tile.left) // 2, (tile.y + tile.top) // 2
        copy_into(next_octave[top : top + source.shape[0], left : left + source.shape[1]], source)
    return pyramid
