"""Two photos in, matching points out: read, `extract`, then `match_features`, which ends with `verify`."""

import os
from numbers import Real
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensight.array import on
from tensight.backends import Device
from tensight.geometry.find import check_options, find_model
from tensight.geometry.models import MODELS
from tensight.ops.neighbors.match import match
from tensight.vision.features import Extractor, Features, check_limit, default_ratio, extract
from tensight.vision.image import ImageLike, as_mask, as_pixels


class ImageMatches(NamedTuple):
    """The matches between two images. Points are (x, y), with the first pixel's centre at (0, 0)."""

    points0: NDArray[np.float32]
    """(m, 2): each match's position in the first image."""
    points1: NDArray[np.float32]
    """(m, 2): its position in the second."""
    inliers: NDArray[np.bool_]
    """(m,): which matches agree with `model`. None do if no model was found, and all if none was asked for."""
    model: NDArray[np.float64] | None
    """(3, 3): the fundamental matrix or homography. None if none was found, or none was asked for."""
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
    extractor: Extractor = "sift",
    geometry: Literal["fundamental", "homography"] | None = "fundamental",
    threshold: float | None = None,
    seed: int = 0,
    device: str | Device = "auto",
    weights: str | os.PathLike[str] | None = None,
    max_keypoints: int | None = None,
    mask0: ImageLike | None = None,
    mask1: ImageLike | None = None,
    ratio: float | Literal["auto"] | None = "auto",
    mutual: bool = True,
    max_distance: float | None = None,
) -> ImageMatches:
    """Find the points that two images have in common.

    Args:
        image0, image1: Each a path, a Pillow image or an array.
        extractor, weights, device: As in `extract`.
        geometry: What the matches are verified against: "fundamental" for any two views of a rigid scene,
            "homography" for a plane or a camera that only rotated, or None to rely on the descriptors alone.
        threshold, seed: As in `find_fundamental` and `find_homography`. The threshold is in pixels.
        max_keypoints: For each image, as in `extract`.
        mask0, mask1: A mask for each image, as in `extract`.
        ratio, mutual, max_distance: As in `ts.match`. "auto" is the extractor's own ratio.

    Returns:
        `ImageMatches`, of NumPy arrays. Images with nothing to match give empty ones. Unrelated photos give a few
        matches, but no model and no inliers.

    >>> scene = np.kron(np.random.default_rng(0).random((30, 30)), np.ones((4, 4)))
    >>> found = ts.vision.match_images(scene[:, :100], scene[:, 8:108], geometry="homography", device="cpu")
    >>> np.median(found.points0 - found.points1, axis=0).round().tolist()
    [8.0, 0.0]
    """
    if isinstance(ratio, str) and ratio == "auto":
        ratio = default_ratio(extractor)
    _check_options(max_keypoints, ratio, max_distance)
    _check_geometry("match_images", geometry, threshold, seed)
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
    return match_features(
        features0,
        features1,
        geometry=geometry,
        threshold=threshold,
        seed=seed,
        ratio=ratio,
        mutual=mutual,
        max_distance=max_distance,
    )


def match_features(
    features0: Features,
    features1: Features,
    *,
    geometry: Literal["fundamental", "homography"] | None = "fundamental",
    threshold: float | None = None,
    seed: int = 0,
    ratio: float | None = 0.8,
    mutual: bool = True,
    max_distance: float | None = None,
) -> ImageMatches:
    """Match and verify two results of `extract` on their device, and bring the points to the host.

    Args:
        features0, features1: Results of `extract`, from one extractor and on one device.
        geometry, threshold, seed: As in `match_images`.
        ratio, mutual, max_distance: As in `ts.match`. The default ratio is SIFT's; 0.9 suits the learned extractors.

    Returns:
        `ImageMatches`, as `match_images` does.

    >>> scene = np.kron(np.random.default_rng(0).random((30, 30)), np.ones((4, 4)))
    >>> left, right = (ts.vision.extract(view, device="cpu") for view in (scene[:, :100], scene[:, 8:108]))
    >>> found = ts.vision.match_features(left, right, geometry="homography")
    >>> found.model.shape, bool(found.inliers.mean() > 0.9)
    ((3, 3), True)
    """
    _check_geometry("match_features", geometry, threshold, seed)
    pairs = match(
        features0.descriptors, features1.descriptors, max_distance=max_distance, ratio=ratio, mutual=mutual
    )
    indices = np.asarray(pairs.indices)
    keypoints0, keypoints1 = np.asarray(features0.keypoints), np.asarray(features1.keypoints)
    matches = ImageMatches(
        points0=keypoints0[indices[:, 0]],
        points1=keypoints1[indices[:, 1]],
        inliers=np.ones(len(indices), dtype=np.bool_),
        model=None,
        distances=np.asarray(pairs.distances),
        keypoints0=keypoints0,
        keypoints1=keypoints1,
    )
    if geometry is None:
        return matches
    return verify(matches, geometry, threshold, seed, features0.descriptors.device)


def verify(
    matches: ImageMatches, geometry: str, threshold: float | None, seed: int, device: Device
) -> ImageMatches:
    """The matches, with `model` and `inliers` filled in by RANSAC."""
    with on(device):
        model, inliers = find_model(
            "verify", MODELS[geometry], matches.points0, matches.points1, threshold, seed
        )
    return matches._replace(inliers=inliers, model=None if model is None else model.astype(np.float64))


def _check_geometry(operation: str, geometry: object, threshold: object, seed: object) -> None:
    if geometry is None:
        return
    if not (isinstance(geometry, str) and geometry in MODELS):
        raise ValueError(
            f'{operation}: geometry must be "fundamental", "homography" or None, not {geometry!r}'
        )
    check_options(operation, MODELS[geometry], threshold, seed)


def _check_options(max_keypoints: object, ratio: object, max_distance: object) -> None:
    check_limit("match_images", max_keypoints)
    if ratio is not None and not (isinstance(ratio, Real) and 0 < float(ratio) <= 1):
        raise ValueError(f"match_images: ratio must be above 0 and at most 1, 'auto' or None, not {ratio!r}")
    if max_distance is not None and not (isinstance(max_distance, Real) and float(max_distance) >= 0):
        raise ValueError(f"match_images: max_distance must be 0 or more, or None, not {max_distance!r}")
