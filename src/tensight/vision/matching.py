"""Two photos in, matching points out: read, `extract`, then `match_features`."""

import os
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensight.ops.match import match
from tensight.vision.features import Features, extract
from tensight.vision.image import ImageLike, as_mask, as_pixels


class ImageMatches(NamedTuple):
    """The matches between two images. Points are (x, y), with the first pixel's centre at (0, 0)."""

    points0: NDArray[np.float32]
    """(m, 2): each match's position in the first image."""
    points1: NDArray[np.float32]
    """(m, 2): its position in the second."""
    inliers: NDArray[np.bool_]
    """(m,): which matches agree with `model`; all of them when there is no verification."""
    model: NDArray[np.float64] | None
    """The geometry that relates the images; None when there is no verification."""
    distances: NDArray[np.float32]
    """(m,): the distance between each match's two descriptors."""
    keypoints0: NDArray[np.float32]
    """(n0, 2): every keypoint of the first image, matched or not."""
    keypoints1: NDArray[np.float32]
    """(n1, 2): every keypoint of the second."""


def match_images(
    image0: ImageLike,
    image1: ImageLike,
    *,
    extractor: str = "sift",
    geometry: str | None = None,
    device: str = "auto",
    weights: str | os.PathLike[str] | None = None,
    max_keypoints: int | None = None,
    mask0: ImageLike | None = None,
    mask1: ImageLike | None = None,
    ratio: float | None = 0.8,
    mutual: bool = True,
    max_distance: float | None = None,
) -> ImageMatches:
    """Find the points that two images have in common.

    Each image and mask is a path, a Pillow image or an array. `extractor`, `weights`, `max_keypoints` (for
    each image), the masks and `device` are as in `extract`; `ratio`, `mutual` and `max_distance` as in
    `ts.match`. Images with nothing to match give empty arrays.

    `geometry` must be None. Matches are judged by their descriptors alone, so some are wrong, and even
    unrelated photos give a few.
    """
    _check_options(geometry, max_keypoints, ratio, max_distance)
    # Both are read first, so that a bad second file is reported before the first has been worked on.
    images = [as_pixels(image0), as_pixels(image1)]
    masks = [
        None if mask is None else as_mask(mask, image.shape)
        for image, mask in zip(images, (mask0, mask1), strict=True)
    ]
    features0, features1 = (
        extract(image, extractor, weights=weights, max_keypoints=max_keypoints, mask=mask, device=device)
        for image, mask in zip(images, masks, strict=True)
    )
    return match_features(features0, features1, ratio=ratio, mutual=mutual, max_distance=max_distance)


def match_features(
    features0: Features,
    features1: Features,
    *,
    ratio: float | None = 0.8,
    mutual: bool = True,
    max_distance: float | None = None,
) -> ImageMatches:
    """Match two results of `extract` on their device, and bring the points to the host."""
    pairs = match(
        features0.descriptors, features1.descriptors, max_distance=max_distance, ratio=ratio, mutual=mutual
    )
    indices = np.asarray(pairs.indices)
    keypoints0, keypoints1 = np.asarray(features0.keypoints), np.asarray(features1.keypoints)
    return ImageMatches(
        points0=keypoints0[indices[:, 0]],
        points1=keypoints1[indices[:, 1]],
        inliers=np.ones(len(indices), dtype=np.bool_),
        model=None,
        distances=np.asarray(pairs.distances),
        keypoints0=keypoints0,
        keypoints1=keypoints1,
    )


def _check_options(geometry: object, max_keypoints: object, ratio: object, max_distance: object) -> None:
    if geometry is not None:
        raise ValueError(f"match_images: geometry={geometry!r} is not supported; pass geometry=None")
    if max_keypoints is not None and not (isinstance(max_keypoints, Integral) and int(max_keypoints) > 0):
        raise ValueError(
            f"match_images: max_keypoints must be a positive integer or None, not {max_keypoints!r}"
        )
    if ratio is not None and not (isinstance(ratio, Real) and 0 < float(ratio) <= 1):
        raise ValueError(f"match_images: ratio must be above 0 and at most 1, or None, not {ratio!r}")
    if max_distance is not None and not (isinstance(max_distance, Real) and float(max_distance) >= 0):
        raise ValueError(f"match_images: max_distance must be 0 or more, or None, not {max_distance!r}")
