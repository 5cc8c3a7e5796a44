"""From two images' features to their matches, by nearest descriptors or by LightGlue."""

import os
from numbers import Integral, Real
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensight import locks
from tensight.array import Array, asarray
from tensight.ops.neighbors.match import match
from tensight.vision.features import default_ratio
from tensight.vision.keypoints import Features

if TYPE_CHECKING:
    from tensight.vision.learned.matcher import LightGlueMatcher

MatcherName: TypeAlias = Literal["nearest", "lightglue"]
Ratio: TypeAlias = float | Literal["auto"] | None


class Correspondences(NamedTuple):
    indices: NDArray[np.int32]
    distances: NDArray[np.float32]
    scores: NDArray[np.float32] | None


class PreparedMatcher(NamedTuple):
    """A matcher whose options are checked and whose weights are loaded."""

    ratio: float | None
    mutual: bool
    max_distance: float | None
    network: "LightGlueMatcher | None"

    def __call__(
        self, pair: tuple[Features, Features], keypoints: list[NDArray[np.float32]]
    ) -> Correspondences:
        """`keypoints` are the features', on the host."""
        if self.network is not None:
            found, distances = self.network.match(pair, keypoints)
            return Correspondences(found.indices, distances, found.scores)
        descriptors = (features.descriptors for features in pair)
        pairs = match(*descriptors, max_distance=self.max_distance, ratio=self.ratio, mutual=self.mutual)
        return Correspondences(np.asarray(pairs.indices), np.asarray(pairs.distances), None)


def prepare_matcher(
    operation: str,
    extractor: str | None,
    matcher: str,
    weights: str | os.PathLike[str] | None,
    ratio: Ratio = "auto",
    mutual: bool = True,
    max_distance: float | None = None,
) -> PreparedMatcher:
    """`extractor` is as `Features` names it."""
    is_auto = isinstance(ratio, str) and ratio == "auto"
    if not (is_auto or ratio is None or (isinstance(ratio, Real) and 0 < float(ratio) <= 1)):
        raise ValueError(f"{operation}: ratio must be above 0 and at most 1, 'auto' or None, not {ratio!r}")
    if max_distance is not None and not (isinstance(max_distance, Real) and float(max_distance) >= 0):
        raise ValueError(f"{operation}: max_distance must be 0 or more, or None, not {max_distance!r}")
    if matcher == "nearest":
        if weights is not None:
            raise ValueError(f'{operation}: matcher_weights are for matcher="lightglue"')
        return PreparedMatcher(
            default_ratio(extractor) if isinstance(ratio, str) else ratio, mutual, max_distance, None
        )
    if matcher != "lightglue":
        raise ValueError(f'{operation}: matcher must be "nearest" or "lightglue", not {matcher!r}')
    if not (is_auto or ratio is None) or not mutual or max_distance is not None:
        raise ValueError(
            f'{operation}: ratio, mutual and max_distance are for matcher="nearest", not for LightGlue'
        )
    with locks.setup:
        from tensight.vision.learned.matcher import load_lightglue

    return PreparedMatcher(None, True, None, load_lightglue(operation, extractor, weights))


def checked_pair(operation: str, first: Features, second: Features) -> tuple[Features, Features]:
    """Features that a user may have built, with their descriptors as `Array`s on one device."""
    for features in first, second:
        if not isinstance(features, Features):
            raise TypeError(f"{operation}: expected Features, not {type(features).__name__}")
    device = next((x.descriptors.device for x in (first, second) if isinstance(x.descriptors, Array)), None)

    def checked(features: Features) -> Features:
        points, descriptors, size = features.keypoints, features.descriptors, features.image_size
        if not isinstance(descriptors, Array):
            descriptors = asarray(descriptors, "float32", device=device)
        if not isinstance(points, Array):
            points = asarray(points, "float32", device="cpu")
        if descriptors.ndim != 2 or points.shape != (len(descriptors), 2):
            raise ValueError(
                f"{operation}: keypoints must be (n, 2) and descriptors (n, width), "
                f"not {points.shape} and {descriptors.shape}"
            )
        if size is not None and not (np.shape(size) == (2,) and all(0 < side < np.inf for side in size)):
            raise ValueError(f"{operation}: image_size must be a positive (width, height), not {size!r}")
        if not isinstance(features.quarter_turns, Integral):
            raise ValueError(f"{operation}: quarter_turns must be an integer, not {features.quarter_turns!r}")
        return features._replace(keypoints=points, descriptors=descriptors)

    return checked(first), checked(second)


def common_extractor(operation: str, first: Features, second: Features) -> str | None:
    """The extractor of both. Raises if they are known to differ, since their descriptors are then unrelated."""
    if first.extractor and second.extractor and first.extractor != second.extractor:
        raise ValueError(
            f'{operation}: the features are from "{first.extractor}" and "{second.extractor}"; extract both alike'
        )
    if first.weights and second.weights and first.weights != second.weights:
        raise ValueError(
            f'{operation}: the features are from "{first.extractor}" with different weights; extract both alike'
        )
    return first.extractor or second.extractor
