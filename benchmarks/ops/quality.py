"""Rows for the quality of photo matches, on pairs whose true homography is known.

Precision is pooled: all the correct matches of all pairs, over all their matches.
"""

import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

import tensight as ts
from benchmarks.ops.host_search import mutual_pairs, opencv_search
from benchmarks.ops.photos import read_grey
from benchmarks.row import CannotRunError, Contest, Contestant, Device, Row, Target, require

CORRECT_PIXELS = 3
Matcher = Callable[[Path, Path], tuple[np.ndarray, np.ndarray]]


class Quality(NamedTuple):
    correct_a_pair: float
    precision: float


def rows(device: Device) -> Iterator[Row]:
    def contest(figure: Callable[[Quality], float]) -> Contest:
        ours = Contestant(lambda: figure(_our_quality(str(device))), lambda x: require(x, "no correct match"))
        return Contest(ours, {"OpenCV": lambda: Contestant(lambda: figure(_opencv_quality()))})

    yield Row(
        "correct matches a pair",
        partial(contest, lambda quality: quality.correct_a_pair),
        target=Target(1000, 1600, absolute=True),
        unit="count",
    )
    yield Row(
        "precision, pooled",
        partial(contest, lambda quality: quality.precision),
        target=Target(0.9, 0.95, absolute=True),
        unit="fraction",
    )


@cache
def _our_quality(device: str) -> Quality:
    def match(first: Path, second: Path) -> tuple[np.ndarray, np.ndarray]:
        matches = ts.vision.match_images(read_grey(first), read_grey(second), geometry=None, device=device)
        return matches.points0, matches.points1

    return _quality(match)


@cache
def _opencv_quality() -> Quality:
    @cache
    def extract(path: Path) -> tuple[np.ndarray, np.ndarray]:
        keypoints, descriptors = cv2.SIFT_create().detectAndCompute(read_grey(path), None)
        return cv2.KeyPoint_convert(keypoints), descriptors

    def match(first: Path, second: Path) -> tuple[np.ndarray, np.ndarray]:
        (points0, a), (points1, b) = extract(first), extract(second)
        queries, targets = mutual_pairs(opencv_search, a, b, "l2", 0.8).T
        return points0[queries], points1[targets]

    return _quality(match)


def _quality(match: Matcher) -> Quality:
    root = os.environ.get("TENSIGHT_TEST_DATA")
    truths = sorted(Path(root).glob("data/homography/*/H1to?p")) if root else []
    if not truths:
        raise CannotRunError("set TENSIGHT_TEST_DATA to the folder that holds data/homography")
    correct = total = 0
    for truth in truths:
        number = truth.name.removeprefix("H1to").removesuffix("p")
        points0, points1 = match(truth.with_name("img1.png"), truth.with_name(f"img{number}.png"))
        mapped = np.column_stack([points0, np.ones(len(points0))]) @ np.loadtxt(truth).T
        errors = np.linalg.norm(mapped[:, :2] / mapped[:, 2:] - points1, axis=1)
        correct += int((errors <= CORRECT_PIXELS).sum())
        total += len(errors)
    return Quality(correct / len(truths), correct / max(total, 1))
