"""Quarter turns of an image, for networks whose descriptors match only between photos that are the same way up."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensight.algorithms.copy import copy
from tensight.array import Array

ORDER = (1, 3, 2)
"""A camera is held sideways more often than upside down."""
# The wrong turn of a photo now and then gives a model, with some 15 inliers.
_FEWEST_INLIERS, _ENOUGH_INLIERS = 25, 40
_MARGIN = 2  # a turned image must give this many times the upright one's inliers


def is_solved(inliers: NDArray[np.bool_]) -> bool:
    return bool(inliers.sum() >= _ENOUGH_INLIERS)


def is_better(inliers: NDArray[np.bool_], best: NDArray[np.bool_], upright: NDArray[np.bool_]) -> bool:
    return bool(inliers.sum() > max(_FEWEST_INLIERS, best.sum(), _MARGIN * upright.sum()))


def turned(image: Array, turns: int) -> Array:
    """Anticlockwise, as by `rot90`."""
    for _ in range(turns):
        image = image.swapaxes(0, 1)[::-1]
    return copy(image)


def turned_back(points: NDArray[Any], size: tuple[int, int], turns: int) -> NDArray[np.float32]:
    """Where (n, 2) points of a turned image, of this width and height, lay before it was turned."""
    (x, y), (width, height) = points.T, size
    for _ in range(turns):
        x, y, width, height = height - 1 - y, x, height, width
    return np.stack([x, y], 1, dtype=np.float32)
