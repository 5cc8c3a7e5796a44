"""Rows for the quality of photo matches, on pairs whose true homography is known.

Precision is pooled: all the correct matches of all pairs, over all their matches.
"""

import os
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

import tensight as ts
from benchmarks.ops.geometry_scenes import mapped, transfer_errors
from benchmarks.ops.host_search import mutual_pairs, opencv_search
from benchmarks.ops.photos import read_grey
from benchmarks.row import CannotRunError, Contest, Contestant, Device, Row, Target, require

CORRECT_PIXELS = 3
SEEDS = 15
Fit = Callable[[np.ndarray, np.ndarray, int], np.ndarray | None]
Matcher = Callable[[Path, Path], tuple[np.ndarray, np.ndarray]]


class TruePair(NamedTuple):
    first: Path
    second: Path
    matrix: np.ndarray


class Quality(NamedTuple):
    correct_a_pair: float
    precision: float


def rows(device: Device) -> Iterator[Row]:
    def contest(figure: Callable[[Quality], float]) -> Contest:
        ours = Contestant(
            lambda: figure(_quality(our_matcher(str(device)))), lambda x: require(x, "no correct match")
        )
        return Contest(ours, {"OpenCV": lambda: Contestant(lambda: figure(_quality(_opencv_match)))})

    yield Row(
        "correct matches a pair",
        partial(contest, lambda quality: quality.correct_a_pair),
        target=Target(1700, 2200, absolute=True),
        unit="count",
    )
    yield Row(
        "precision, pooled",
        partial(contest, lambda quality: quality.precision),
        target=Target(0.92, 0.95, absolute=True),
        unit="fraction",
    )
    for pixels, must, goal in (1, 9, 15), (3, 16, 22), (5, 19, 24):
        yield Row(
            f"pairs with corner error under {pixels} px, median over seeds",
            partial(_corner_contest, pixels, str(device)),
            target=Target(must, goal, absolute=True),
            unit="count",
        )


def _corner_contest(pixels: int, device: str) -> Contest:
    def contestant(match: Matcher, fit: Fit) -> Contestant:
        return Contestant(lambda: float(np.median((corner_errors(match, fit) < pixels).sum(axis=1))))

    ours, theirs = our_fit("homography", device), magsac_fit("homography")
    peers = {
        "OpenCV": partial(contestant, _opencv_match, theirs),
        "USAC_MAGSAC on our matches": partial(contestant, our_matcher(device), theirs),
    }
    return Contest(contestant(our_matcher(device), ours), peers)


@cache
def our_matcher(device: str) -> Matcher:
    extract = lru_cache(16)(lambda path: ts.vision.extract(read_grey(path), device=device))

    @cache
    def match(first: Path, second: Path) -> tuple[np.ndarray, np.ndarray]:
        matches = ts.vision.match_features(extract(first), extract(second), geometry=None)
        return matches.points0, matches.points1

    return match


@lru_cache(2)
def _opencv_extract(path: Path) -> tuple[np.ndarray, np.ndarray]:
    keypoints, descriptors = cv2.SIFT_create().detectAndCompute(read_grey(path), None)
    return cv2.KeyPoint_convert(keypoints), descriptors


@cache
def _opencv_match(first: Path, second: Path) -> tuple[np.ndarray, np.ndarray]:
    (points0, a), (points1, b) = _opencv_extract(first), _opencv_extract(second)
    queries, targets = mutual_pairs(opencv_search, a, b, "l2", 0.8).T
    return points0[queries], points1[targets]


def true_homographies() -> list[TruePair]:
    truths = sorted(data_folder("homography").glob("*/H1to?p"))
    return [
        TruePair(
            truth.with_name("img1.png"), truth.with_name(f"img{truth.name[4:-1]}.png"), np.loadtxt(truth)
        )
        for truth in truths
    ]


def data_folder(name: str) -> Path:
    root = os.environ.get("TENSIGHT_TEST_DATA")
    if not (root and (folder := Path(root, "data", name)).is_dir()):
        raise CannotRunError(f"set TENSIGHT_TEST_DATA to the folder that holds data/{name}")
    return folder


def _quality(match: Matcher) -> Quality:
    pairs = true_homographies()
    errors = np.concatenate([transfer_errors(pair.matrix, *match(pair.first, pair.second)) for pair in pairs])
    correct = int((errors <= CORRECT_PIXELS).sum())
    return Quality(correct / len(pairs), correct / max(len(errors), 1))


def corner_errors(match: Matcher, fit: Fit) -> np.ndarray:
    """(seeds, pairs): how far a fitted homography puts the first photo's corners from where they belong."""
    errors = np.full((SEEDS, len(pairs := true_homographies())), np.inf)
    for number, pair in enumerate(pairs):
        height, width = read_grey(pair.first).shape
        corners = np.array([[0, 0], [width - 1, 0], [0, height - 1], [width - 1, height - 1]])
        for seed in range(SEEDS):
            if (model := fit(*match(pair.first, pair.second), seed)) is not None:
                errors[seed, number] = transfer_errors(model, corners, mapped(pair.matrix, corners)).mean()
    return errors


def our_fit(geometry: str, device: str) -> Fit:
    find = ts.vision.find_homography if geometry == "homography" else ts.vision.find_fundamental

    def fit(points0: np.ndarray, points1: np.ndarray, seed: int) -> np.ndarray | None:
        with ts.on(device):
            return find(points0, points1, seed=seed).model

    return fit


def magsac(geometry: str, points0: np.ndarray, points1: np.ndarray, **options: float) -> np.ndarray | None:
    """At our default thresholds."""
    if geometry == "homography":
        return cv2.findHomography(points0, points1, cv2.USAC_MAGSAC, 3.0, **options)[0]
    options = {"confidence": 0.99, "maxIters": 1000} | options
    return cv2.findFundamentalMat(points0, points1, cv2.USAC_MAGSAC, 1.0, **options)[0]


def magsac_fit(geometry: str) -> Fit:
    """USAC_MAGSAC with ample samples. It takes no seed, so the seed shuffles the matches."""

    def fit(points0: np.ndarray, points1: np.ndarray, seed: int) -> np.ndarray | None:
        order = np.random.default_rng(seed).permutation(len(points0))
        return magsac(geometry, points0[order], points1[order], confidence=0.999, maxIters=10_000)

    return fit
