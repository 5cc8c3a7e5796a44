"""Finds the matches between overlays, such as a date or a logo, which stay in place whatever the photos show.

A fixed camera's matches stay in place too. They differ in being spread over the photo as its keypoints are.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_CELLS = 16  # along each side of a photo
_FEWEST = 8  # stationary matches; fewer cannot mislead a search
_LEAST_TOLERANCE, _TOLERANCE_OF_SIDE = 1.5, 0.001  # pixels
_MOST_COVERED = 0.25  # of the cells that have keypoints
_MOST_SPREAD = 0.45  # of the cells that so many keypoints, drawn at random, would fall in

Points = NDArray[np.complex64]
"""x + iy, with which NumPy gathers and subtracts points several times faster than as rows."""


def _cell_counts(points: Points, size: NDArray[Any]) -> NDArray[np.intp]:
    x, y = (
        (part * (_CELLS / side)).astype(np.intp).clip(0, _CELLS - 1)
        for part, side in zip((points.real, points.imag), size, strict=True)
    )
    return np.bincount(y * _CELLS + x)


def on_overlays(
    keypoints: list[Points], sizes: NDArray[Any], matches: NDArray[np.int32]
) -> NDArray[np.bool_] | None:
    """Which of a pair's matches are on overlays, or None if none is. `sizes` has each photo's width and height."""
    first, second = (points.take(matches[:, side]) for side, points in enumerate(keypoints))
    (width, height), (wider, higher) = sizes[0].tolist(), (sizes[1] - sizes[0]).tolist()
    tolerance = max(_LEAST_TOLERANCE, _TOLERANCE_OF_SIDE * max(width, height))
    is_still: NDArray[np.bool_] = abs(second - first) < tolerance
    if (
        wider or higher
    ):  # then an overlay keeps its distance from the nearest corner, or is scaled with the photo
        corner = wider * (first.real > width / 2) + 1j * higher * (first.imag > height / 2)
        scaled = wider * first.real / width + 1j * higher * first.imag / height
        is_still |= (abs(second - first - corner) < tolerance) | (abs(second - first - scaled) < tolerance)
    if (count := np.count_nonzero(is_still)) < _FEWEST:
        return None
    covered, shares = (
        np.count_nonzero(_cell_counts(first[is_still], sizes[0])),
        _cell_counts(keypoints[0], sizes[0]),
    )
    by_chance = (1 - (1 - shares / len(keypoints[0])) ** count).sum()
    is_confined = covered < _MOST_COVERED * np.count_nonzero(shares) and covered < _MOST_SPREAD * by_chance
    return is_still if is_confined else None
