"""The demo's stereo pair, and matches scored against its true disparity."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensight.cli.matching import Photo


class StereoScore(NamedTuple):
    """The matches whose true disparity is known, and which of them are within 1 px of it."""

    points0: NDArray[np.float32]
    points1: NDArray[np.float32]
    correct: NDArray[np.bool_]

    def describe(self) -> str:
        known = len(self.correct)
        if known == 0:
            return "No match has a known disparity"
        return (
            f"{self.correct.mean():.1%} within 1 px of the true disparity "
            f"({self.correct.sum():,} of the {known:,} where it is known)"
        )


def load_sample() -> tuple[tuple[Photo, Photo], NDArray[np.float32]]:
    """The motorcycle of the Middlebury 2014 stereo benchmark, and the disparity of its left view."""
    try:
        from skimage.data import stereo_motorcycle
    except ImportError as error:
        raise RuntimeError(
            f"the demo's photos come from scikit-image ({error}); install tensight's `demo` extra"
        ) from error
    left, right, disparity = stereo_motorcycle()
    return (Photo("motorcycle (left)", left), Photo("motorcycle (right)", right)), disparity


def score(
    points0: NDArray[np.float32], points1: NDArray[np.float32], disparity: NDArray[np.float32]
) -> StereoScore:
    """Check each match's horizontal shift: (x, y) on the left is at x - disparity[y, x] on the right."""
    height, width = disparity.shape
    columns, rows = np.rint(points0).astype(np.intp).clip(0, (width - 1, height - 1)).T
    shift = disparity[rows, columns]
    known = np.isfinite(shift)
    error = np.abs(points0[:, 0] - points1[:, 0] - shift)
    return StereoScore(points0[known], points1[known], error[known] <= 1)
