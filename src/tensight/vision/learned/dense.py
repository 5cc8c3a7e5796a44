"""A user's own function from an image to a score map and a descriptor map, as an extractor."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, TypeAlias

from tensight import kernel as k
from tensight.algorithms.copy import contiguous, copy
from tensight.array import Array, asarray, on
from tensight.vision.learned.pipeline import LearnedExtractor
from tensight.vision.learned.sample import ImageToMap, sample_map
from tensight.vision.learned.select import KeypointRules, Peaks, find_peaks
from tensight.vision.planes import as_planes

MapFunction: TypeAlias = Callable[[Array], tuple[Any, Any]]

_LARGEST_RADIUS = 16  # the suppression kernel is unrolled over its window


def _without_leading_ones(array: Array, ndim: int) -> Array:
    while array.ndim > ndim and array.shape[0] == 1:
        array = array[0]
    return array


class DenseExtractor(LearnedExtractor):
    """A function from an image to its maps, with the rules for choosing keypoints. Pass it to `extract`.

    Args:
        function: Takes a float32 RGB `Array` of shape (3, H, W) in [0, 1]. Returns scores (H, W), and
            descriptors (C, h, w) of any size that cover the image. Either may have leading axes of length 1.
        radius: A keypoint has the highest score within this many pixels.
        threshold: A keypoint's score is above this, which is 0 or more.
        border: No keypoint lies in this many pixels along each edge.

    >>> image = np.zeros((32, 32, 3))
    >>> image[10, 20] = 1
    >>> extractor = ts.vision.DenseExtractor(lambda rgb: (rgb[0], rgb), radius=2)
    >>> ts.vision.extract(image, extractor, device="cpu").keypoints.tolist()
    [[20.0, 10.0]]
    """

    def __init__(
        self, function: MapFunction, *, radius: int = 4, threshold: float = 0.0, border: int = 4
    ) -> None:
        if not callable(function):
            raise TypeError(f"DenseExtractor: expected a function, not {type(function).__name__}")
        if not (isinstance(radius, Integral) and 0 <= radius <= _LARGEST_RADIUS):
            raise ValueError(
                f"DenseExtractor: radius must be an integer from 0 to {_LARGEST_RADIUS}, not {radius!r}"
            )
        if not (isinstance(threshold, Real) and 0 <= threshold < math.inf):
            raise ValueError(f"DenseExtractor: threshold must be finite and 0 or more, not {threshold!r}")
        if not (isinstance(border, Integral) and 0 <= border < 2**31):
            raise ValueError(f"DenseExtractor: border must be an integer, 0 or more, not {border!r}")
        super().__init__(KeypointRules(int(radius), float(threshold), int(border), int(border)))
        self._function: MapFunction = function

    def detect(self, image: Array, mask: Array | None) -> tuple[Array, tuple[Array, ...], Peaks]:
        # Not compiled, so that the function is free to use NumPy or another library.
        scores, maps = self.maps(image, mask)
        return scores, maps, find_peaks(scores, mask, self.rules)

    def maps(self, image: Array, mask: Array | None) -> tuple[Array, tuple[Array, ...]]:
        with on(image.device):
            result = self._function(as_planes(image, 3))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(
                f"extract: the function must return a pair (scores, descriptors), not {type(result).__name__}"
            )
        given = [asarray(part, device=image.device) for part in result]
        scores, descriptors = (part if part.dtype == k.f32 else copy(part, k.f32) for part in given)
        scores, descriptors = _without_leading_ones(scores, 2), _without_leading_ones(descriptors, 3)
        if scores.shape != image.shape[:2]:
            raise ValueError(
                f"extract: the function's scores must have the image's height and width {image.shape[:2]}, "
                f"not shape {given[0].shape}"
            )
        if descriptors.ndim != 3 or descriptors.size == 0:
            raise ValueError(
                f"extract: the function's descriptors must be a map (C, h, w), not of shape {given[1].shape}"
            )
        return contiguous(scores), (descriptors,)

    def describe(self, maps: tuple[Array, ...], points: Array, size: tuple[int, ...]) -> Array:
        y_scale, x_scale = (cells / pixels for cells, pixels in zip(maps[0].shape[1:], size, strict=True))
        return sample_map(maps[0], points, ImageToMap(x_scale, (x_scale - 1) / 2, y_scale, (y_scale - 1) / 2))
