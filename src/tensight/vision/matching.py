"""Two photos in, matching points out: read, extract, match, verify."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from tensight.array import Array, on
from tensight.backends import Device
from tensight.geometry.find import find_model
from tensight.geometry.fitting import check_options
from tensight.geometry.models import MODELS
from tensight.geometry.results import WithAttributes
from tensight.vision import turning
from tensight.vision.alignment import aligned_points
from tensight.vision.features import (
    Extractor,
    Features,
    PreparedExtractor,
    check_limit,
    placed,
    prepare_extractor,
)
from tensight.vision.image import ImageLike, Pixels, as_mask, as_pixels
from tensight.vision.matchers import (
    MatcherName,
    PreparedMatcher,
    Ratio,
    checked_pair,
    common_extractor,
    prepare_matcher,
)

_NETWORKS = ("aliked", "superpoint", "alike")


class _MatchArrays(NamedTuple):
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


class ImageMatches(WithAttributes, _MatchArrays):
    """The matches between two images. Points are (x, y), with the first pixel's centre at (0, 0).

    It is a named tuple of `points0`, `points1`, `inliers`, `model`, `distances`, `keypoints0` and `keypoints1`, with
    the attributes below besides.
    """

    indices: NDArray[np.int32] | None = None
    """(m, 2): each match's rows of `keypoints0` and `keypoints1`."""
    scores: NDArray[np.float32] | None = None
    """(m,): LightGlue's confidence in each match, from 0.1 to 1. None from the other matcher."""
    quarter_turns: int = 0
    """How often the second image was turned anticlockwise to match. Points are in its own pixels all the same."""


class PairPipeline(NamedTuple):
    """The steps of `match_images`, with their options."""

    extractor: PreparedExtractor
    matcher: PreparedMatcher
    max_keypoints: int | None
    device: str | Device
    geometry: str | None
    threshold: float | None
    seed: int
    try_turns: bool
    refine: bool | None
    timing: Callable[[str], AbstractContextManager[Any]] = nullcontext
    """Given each step's name, it gives a context to run the step in."""

    def __call__(
        self, pixels: Sequence[Pixels], masks: Sequence[Pixels | None] = (None, None)
    ) -> ImageMatches:
        with self.timing("extract"):
            (image0, mask0), (image1, mask1) = (
                placed(*each, self.device) for each in zip(pixels, masks, strict=True)
            )
            first, second = (self._extracted(*each) for each in ((image0, mask0), (image1, mask1)))
        best = upright = self._matched((image0, image1), first, second, 0)
        if not (self.try_turns and self.geometry and self.extractor.name in _NETWORKS):
            return upright
        for turns in turning.ORDER:
            if turning.is_solved(best.inliers) or not (len(first.scores) and len(second.scores)):
                break
            with self.timing("extract"):
                mask = None if mask1 is None else turning.turned(mask1, turns)
                turned = self._extracted(turning.turned(image1, turns), mask)
            found = self._matched((image0, image1), first, turned, turns)
            if turning.is_better(found.inliers, best.inliers, upright.inliers):
                best = found
        return best

    def _extracted(self, image: Array, mask: Array | None) -> Features:
        return self.extractor(image, mask, self.max_keypoints)

    def _matched(
        self, images: tuple[Array, Array], first: Features, second: Features, turns: int
    ) -> ImageMatches:
        with self.timing("match"):
            matches = _unverified(first, second, self.matcher, turns)
            if self.extractor.name in _NETWORKS if self.refine is None else self.refine:
                matches = _refined(
                    matches, images, images[0].shape[1] / self.extractor.size_for(images[0])[1]
                )
        if self.geometry is None:
            return matches
        with self.timing("verify"):
            return verify(matches, self.geometry, self.threshold, self.seed, first.descriptors.device)


def match_images(
    image0: ImageLike,
    image1: ImageLike,
    *,
    extractor: Extractor = "sift",
    matcher: MatcherName = "nearest",
    geometry: Literal["fundamental", "homography"] | None = "fundamental",
    threshold: float | None = None,
    seed: int = 0,
    device: str | Device = "auto",
    weights: str | os.PathLike[str] | None = None,
    matcher_weights: str | os.PathLike[str] | None = None,
    max_keypoints: int | None = None,
    contrast: float | None = None,
    max_size: int | None = None,
    mask0: ImageLike | None = None,
    mask1: ImageLike | None = None,
    ratio: Ratio = "auto",
    mutual: bool = True,
    max_distance: float | None = None,
    try_turns: bool = True,
    refine: bool | None = None,
) -> ImageMatches:
    """Find the points that two images have in common.

    Args:
        image0, image1: Each a path, a Pillow image or an array.
        extractor, weights, contrast, max_size, device: As in `extract`.
        matcher: "nearest" compares descriptors one by one. "lightglue", for the extractors "aliked" and "superpoint",
            is a network that sees both images' features together, and matches much harder pairs.
        matcher_weights: LightGlue's, as a file, a folder or a hub name. None downloads its authors'.
        geometry: What the matches are verified against: "fundamental" for any two views of a rigid scene,
            "homography" for a plane or a camera that only rotated, or None to rely on the descriptors alone.
        threshold, seed: As in `find_fundamental` and `find_homography`. The threshold is in pixels.
        max_keypoints: For each image, as in `extract`.
        mask0, mask1: A mask for each image, as in `extract`.
        ratio, mutual, max_distance: For "nearest", as in `ts.match`. "auto" is the extractor's own ratio.
        try_turns: If a published network's features give no clear geometry, try the second image at each quarter
            turn. A pair with nothing in common then takes up to four times as long. With `geometry=None`,
            no turn is tried.
        refine: Move each matched keypoint of the second image, by up to 2 pixels, to where its surroundings best fit
            its partner's. None does so for the published networks, and not for SIFT or a function.

    Returns:
        `ImageMatches`, of NumPy arrays. Images with nothing to match give empty ones. Unrelated photos give a few
        matches, but no model and no inliers.

    >>> scene = np.kron(np.random.default_rng(0).random((30, 30)), np.ones((4, 4)))
    >>> found = ts.vision.match_images(scene[:, :100], scene[:, 8:108], geometry="homography", device="cpu")
    >>> np.median(found.points0 - found.points1, axis=0).round().tolist()
    [8.0, 0.0]
    """
    check_limit("match_images", max_keypoints)
    _check_geometry("match_images", geometry, threshold, seed)
    find = prepare_extractor(extractor, weights, contrast, max_size)
    match = prepare_matcher("match_images", find.name, matcher, matcher_weights, ratio, mutual, max_distance)
    # Both are read first, so that a bad second file is reported before the first has been worked on.
    images = [as_pixels(image0), as_pixels(image1)]
    masks = [
        None if mask is None else as_mask(mask, image.shape)
        for image, mask in zip(images, (mask0, mask1), strict=True)
    ]
    return PairPipeline(find, match, max_keypoints, device, geometry, threshold, seed, try_turns, refine)(
        images, masks
    )


def match_features(
    features0: Features,
    features1: Features,
    *,
    matcher: MatcherName = "nearest",
    matcher_weights: str | os.PathLike[str] | None = None,
    geometry: Literal["fundamental", "homography"] | None = "fundamental",
    threshold: float | None = None,
    seed: int = 0,
    ratio: Ratio = "auto",
    mutual: bool = True,
    max_distance: float | None = None,
) -> ImageMatches:
    """Match and verify two results of `extract` on their device, and bring the points to the host.

    Args:
        features0, features1: Results of `extract`, on one device. Those of different extractors, or of different
            weights, are refused.
        matcher, matcher_weights, geometry, threshold, seed, ratio, mutual, max_distance: As in `match_images`.

    Returns:
        `ImageMatches`, as `match_images` does.

    >>> scene = np.kron(np.random.default_rng(0).random((30, 30)), np.ones((4, 4)))
    >>> left, right = (ts.vision.extract(view, device="cpu") for view in (scene[:, :100], scene[:, 8:108]))
    >>> found = ts.vision.match_features(left, right, geometry="homography")
    >>> found.model.shape, bool(found.inliers.mean() > 0.9)
    ((3, 3), True)
    """
    _check_geometry("match_features", geometry, threshold, seed)
    features0, features1 = checked_pair("match_features", features0, features1)
    extractor = common_extractor("match_features", features0, features1)
    match = prepare_matcher(
        "match_features", extractor, matcher, matcher_weights, ratio, mutual, max_distance
    )
    matches = _unverified(features0, features1, match, 0)
    if geometry is None:
        return matches
    return verify(matches, geometry, threshold, seed, features0.descriptors.device)


def _unverified(first: Features, second: Features, matcher: PreparedMatcher, turns: int) -> ImageMatches:
    """`second` is of an image that was given this many quarter turns."""
    keypoints = [np.asarray(features.keypoints) for features in (first, second)]
    indices, distances, scores = matcher((first, second), keypoints)
    if turns and second.image_size:
        keypoints[1] = turning.turned_back(keypoints[1], second.image_size, turns)
    points0, points1 = (points[rows] for points, rows in zip(keypoints, indices.T, strict=True))
    matches = ImageMatches(points0, points1, np.ones(len(indices), np.bool_), None, distances, *keypoints)
    return matches._with(indices=indices, scores=scores, quarter_turns=turns)


def _refined(matches: ImageMatches, images: tuple[Array, Array], unit: float) -> ImageMatches:
    """The keypoints move with the points, so `indices` stays true. One that several matches share stays in place."""
    rows, keypoints = cast(NDArray[np.int32], matches.indices)[:, 1], matches.keypoints1.copy()
    is_alone = np.bincount(rows)[rows] == 1
    keypoints[rows[is_alone]] = aligned_points(images, matches.points0, matches.points1, unit)[is_alone]
    return matches._replace(points1=keypoints[rows], keypoints1=keypoints)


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
