"""Extracting from a smaller copy of an image, which bounds a network's memory."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensight.array import Array, asarray
from tensight.ops.resample import resize
from tensight.vision.keypoints import Features

_MOST_PADDING = 31  # that a network adds to a side


def reduced_size(image: Array, max_size: int | None, bytes_per_pixel: int) -> tuple[int, int]:
    """The height and width at which no side passes `max_size`, and the device can bind a network's largest map."""
    height, width = image.shape[:2]
    scale, limit = min(1, (max_size or math.inf) / max(height, width)), image.device.binding_limit
    while (scale * height + _MOST_PADDING) * (scale * width + _MOST_PADDING) * bytes_per_pixel > limit:
        scale *= 0.98
    return max(1, round(scale * height)), max(1, round(scale * width))


def _resized(image: Array, size: tuple[int, int]) -> Any:
    return resize(
        image if image.ndim == 3 else image[..., None], size, antialias=True, layout="channels_last"
    )


def from_reduced(
    find: Callable[[Array, Array | None, int | None], Features],
    image: Array, mask: Array | None, limit: int | None, size: tuple[int, int],
) -> Features:  # fmt: skip
    """What `find` gives for the image at this height and width, in the pixels of the image itself."""
    if mask is not None:  # a reduced pixel is kept only if no masked one lies under it
        mask = _resized((mask == 0).astype("uint16") * 65535, size)[..., 0] == 0
    found = find(_resized(image, size), mask, limit)
    factors = np.divide(image.shape[:2], size, dtype=np.float32)[::-1]
    keypoints = (found.keypoints + 0.5) * asarray(factors.copy(), device=image.device) - 0.5
    return found._replace(keypoints=keypoints, scales=found.scales * float(factors.mean()))
