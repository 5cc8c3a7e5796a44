"""Pairs of images between which every point's motion is known."""

from typing import NamedTuple

import cv2
import numpy as np
from scipy.ndimage import map_coordinates
from skimage import data

from benchmarks.ops.geometry_scenes import mapped


class Motion(NamedTuple):
    image0: np.ndarray
    image1: np.ndarray
    points: np.ndarray
    truth: np.ndarray
    """Where the points are in `image1`. NaN if that is unknown, or outside it."""

    def errors(self, found: np.ndarray, valid: np.ndarray) -> np.ndarray:
        """In pixels, for the points that have a truth. Infinite for one that was given up."""
        distances = np.linalg.norm(np.asarray(found) - self.truth, axis=1)
        return np.where(valid, distances, np.inf)[np.isfinite(self.truth[:, 0])]


def _corners(image: np.ndarray, count: int) -> np.ndarray:
    return cv2.goodFeaturesToTrack(image, count, 0.001, 7)[:, 0]


def warped(
    image: np.ndarray, count: int, seed: int = 0, *, shift: float = 12.0, gain: float = 1.0, bias: float = 0.0
) -> Motion:
    """A grey photo and its next frame: each corner of the frame moves by about `shift` pixels, and both have noise."""
    rng, (height, width) = np.random.default_rng(seed), image.shape
    corners = np.float32([[0, 0], [width, 0], [width, height], [0, height]])
    matrix = cv2.getPerspectiveTransform(
        corners, np.float32(corners + rng.normal(0, shift / 2**0.5, 2) + rng.normal(0, shift / 3, (4, 2)))
    )
    # OpenCV's own interpolation moves detail by as much as the trackers err.
    sources = mapped(np.linalg.inv(matrix), np.indices(image.shape)[::-1].reshape(2, -1).T)
    moved = map_coordinates(np.float32(image), sources.T[::-1], order=5, mode="reflect").reshape(image.shape)
    frames = [
        np.uint8(np.clip(each + rng.normal(0, 1.5, image.shape), 0, 255).round())
        for each in (image, gain * moved + bias)
    ]
    points = _corners(frames[0], count)
    truth = mapped(matrix, points)
    truth[((truth < 0) | (truth > [width - 1, height - 1])).any(axis=1)] = np.nan
    return Motion(*frames, points, truth)


def stereo(count: int) -> Motion:
    """Middlebury's motorcycle, which has occlusions, and disparities of up to 60 pixels."""
    left, right, disparity = data.stereo_motorcycle()
    frames = [cv2.cvtColor(each, cv2.COLOR_RGB2GRAY) for each in (left, right)]
    points = _corners(frames[0], count)
    truth = points.astype(np.float64)
    truth[:, 0] -= disparity[points[:, 1].astype(int), points[:, 0].astype(int)]
    truth[~(truth[:, 0] >= 0)] = np.nan
    return Motion(*frames, points, truth)


def opencv_track(
    image0: np.ndarray, image1: np.ndarray, points: np.ndarray, max_error: float | None = 1.0
) -> tuple:
    """OpenCV's Lucas-Kanade with its defaults, and the same forward-backward check as ours."""
    found, valid, _ = cv2.calcOpticalFlowPyrLK(image0, image1, points, None)
    if max_error is None:
        return found, valid[:, 0] > 0
    back, returns, _ = cv2.calcOpticalFlowPyrLK(image1, image0, found, None)
    return found, (valid & returns)[:, 0].astype(bool) & (np.linalg.norm(back - points, axis=1) <= max_error)
