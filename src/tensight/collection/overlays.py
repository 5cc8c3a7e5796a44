"""Finds the matches between overlays, such as a date or a logo, which stay in place whatever the photos show.

A fixed camera's matches stay in place too. They differ in being spread over the photo as its keypoints are.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensight import kernel as k
from tensight.array import Array, empty, launch
from tensight.collection.verification import MatchLists, with_points
from tensight.graph import primitive

_CELLS = 16  # along each side of a photo
FEWEST = 8
"""Stationary matches. Fewer cannot mislead a search."""
_LEAST_TOLERANCE, _TOLERANCE_OF_SIDE = 1.5, 0.001  # pixels
_MOST_COVERED = 0.25  # of the cells that have keypoints
_MOST_SPREAD = 0.45  # of the cells that so many keypoints, drawn at random, would fall in


@k.kernel(subgroup=True)
def _flag_stationary_matches(
    flags: k.Ref, totals: k.Ref, points: tuple[k.Ref, k.Ref], counts: k.Ref, sizes: k.Ref, capacity: k.Value
) -> None:
    """In photos of different sizes, an overlay keeps its distance from the nearest corner, or is scaled with them.

    Either file may store its photo on its side or upside down, so each quarter turn is tried.
    """
    (lane, pair), total = k.position(), k.var(0, k.i32)
    own, other = (sizes.load_wide(4 * pair + 2 * side, 2) for side in (0, 1))
    tolerance = k.maximum(_TOLERANCE_OF_SIDE * k.maximum(*own), _LEAST_TOLERANCE)
    for first in k.loop(0, counts[pair], k.target().lanes):
        with k.if_(first + lane < counts[pair]):
            at = pair * capacity + first + lane
            p, q = (side.load_wide(2 * at, 2) for side in points)
            distances, size = [], own
            for _ in range(4):
                axes = list(zip(p, size, other, strict=True))
                from_corner = [x + k.where(2 * x > a, b - a, 0.0) for x, a, b in axes]
                for x, y in (p, from_corner, [x * b / a for x, a, b in axes]):
                    distances.append(k.maximum(abs(x - q[0]), abs(y - q[1])))
                p, size = [size[1] - p[1], p[0]], size[::-1]
            distance = k.minimum(*distances)
            flags[at] = distance < tolerance
            total.set(total + (distance < tolerance).to(k.i32))
    found = k.subgroup.sum(total.get())
    with k.subgroup.once():
        totals[pair] = found


@primitive
def stationary_matches(
    matches: MatchLists, firsts: Array, points: Array, sizes: Array
) -> tuple[Array, Array]:
    """A flag for each match, and each pair's count of them. `sizes` is (pairs, 2, 2): widths and heights, as floats."""
    *both, counts = with_points(matches, firsts, points)
    flags, totals = (
        empty(matches.indices.shape[:2], k.bool_, points.device),
        empty(counts.shape, k.i32, points.device),
    )
    launch(_flag_stationary_matches, counts.size, flags, totals, tuple(both), counts, sizes, flags.shape[1])
    return flags, totals


def _cell_counts(points: NDArray[np.float32], size: NDArray[Any]) -> NDArray[np.intp]:
    x, y = ((points[:, n] * (_CELLS / int(size[n]))).astype(np.intp).clip(0, _CELLS - 1) for n in (0, 1))
    return np.bincount(y * _CELLS + x)


def is_overlay(keypoints: NDArray[np.float32], size: NDArray[Any], stationary: NDArray[np.int32]) -> bool:
    """Whether the keypoints of these numbers are confined to a small part of their photo."""
    covered, counts = (
        np.count_nonzero(_cell_counts(keypoints[stationary], size)),
        _cell_counts(keypoints, size),
    )
    by_chance = (1 - (1 - counts / len(keypoints)) ** len(stationary)).sum()
    return bool(covered < _MOST_COVERED * np.count_nonzero(counts) and covered < _MOST_SPREAD * by_chance)
