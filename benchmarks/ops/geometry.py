"""Rows for `find_homography` and `find_fundamental`, beside OpenCV's USAC_MAGSAC on the CPU.

OpenCV is timed with its default limit on samples, which is its fastest; the remarks say how often each side
finds the true model. For accuracy both get the same matches, and OpenCV more samples.
"""

import json
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import combinations
from typing import Any

import cv2
import numpy as np

import tensight as ts
from benchmarks.ops import quality
from benchmarks.ops.geometry_scenes import Scene, sampson_errors, scene
from benchmarks.ops.quality import Fit
from benchmarks.row import Contest, Contestant, Device, Row, Target, require

SCENES = 8
GOOD_PIXELS = 0.5
FEWEST_TRUE_MATCHES = 30
TARGETS = {"cpu": Target(1, 3), "cuda": Target(3, 20)}


def rows(device: Device) -> Iterator[Row]:
    for count, share in (2000, 0.25), (2000, 0.9), (100, 0.5), (20_000, 0.5):
        for geometry in "homography", "fundamental":
            yield Row(
                f"{geometry}, {count:,} matches, {share:.0%} inliers, {SCENES} scenes in turn",
                partial(_in_turn, geometry, count, share, str(device)),
                target=TARGETS.get(device.kind) if (count, share) == (2000, 0.25) else None,
            )
    yield Row("fundamental, a batch of 256 pairs of 500 matches, 50% inliers", partial(_batch, str(device)))
    for pixels in 0.1, 0.5:
        yield Row(
            f"fountain: share of pairs within {pixels} px of the true cameras",
            partial(_accuracy, pixels, str(device)),
            unit="fraction",
        )


def _checker(geometry: str, scenes: list[Scene]) -> Callable[[Any], str]:
    def check(models: Any) -> str:
        errors = np.array([made.error(geometry, model) for made, model in zip(scenes, models, strict=True)])
        summary = (
            f"{(errors < GOOD_PIXELS).sum()} of {len(errors)} found, median error {np.median(errors):.3f} px"
        )
        require(np.mean(errors < GOOD_PIXELS) > 0.98, summary)
        return summary

    return check


def _beside_magsac(geometry: str, scenes: list[Scene], ours: Callable[[], Any]) -> Contest:
    def theirs() -> list[np.ndarray | None]:
        return [quality.magsac(geometry, made.points0, made.points1) for made in scenes]

    check = _checker(geometry, scenes)
    return Contest(Contestant(ours, check), {"USAC_MAGSAC": partial(Contestant, theirs, check)})


def _in_turn(geometry: str, count: int, share: float, device: str) -> Contest:
    scenes = [scene(geometry, count, share, seed) for seed in range(SCENES)]
    find = ts.vision.find_homography if geometry == "homography" else ts.vision.find_fundamental
    inputs = [[ts.asarray(points, device=device) for points in made[:2]] for made in scenes]
    return _beside_magsac(geometry, scenes, lambda: [find(*points).model for points in inputs])


def _batch(device: str) -> Contest:
    scenes = [scene("fundamental", 500, 0.5, seed) for seed in range(256)]
    points = [ts.asarray(np.stack([made[image] for made in scenes]), device=device) for image in range(2)]
    return _beside_magsac(
        "fundamental", scenes, lambda: np.asarray(ts.vision.find_geometry_padded(*points).models)
    )


def _accuracy(pixels: float, device: str) -> Contest:
    def contestant(fit: Fit) -> Contestant:
        return Contestant(lambda: float(np.mean(fountain_errors(device, fit) < pixels)))

    peers = {"USAC_MAGSAC": partial(contestant, quality.magsac_fit("fundamental"))}
    return Contest(contestant(quality.our_fit("fundamental", device)), peers)


@cache
def _fountain(device: str) -> list[tuple[np.ndarray, ...]]:
    """For each pair that overlaps: its matches, and the right ones moved onto their true epipolar lines."""
    folder, pairs = quality.data_folder("fountain"), []
    cameras = json.loads((folder / "cameras.json").read_text())
    for names in combinations(sorted(cameras), 2):
        (k0, r0, t0), (k1, r1, t1) = (
            [np.array(cameras[name][key]) for key in ("K", "R_cam_from_world", "t")] for name in names
        )
        turn = r1 @ r0.T
        truth = np.linalg.inv(k1).T @ np.cross(np.eye(3), t1 - turn @ t0) @ turn @ np.linalg.inv(k0)
        points = quality.our_matcher(device)(*(folder / "images" / name for name in names))
        right = sampson_errors(truth, *points) < 1
        if right.sum() >= FEWEST_TRUE_MATCHES:
            exact = cv2.correctMatches(truth, *(some[None, right].astype(np.float64) for some in points))
            pairs.append((*points, exact[0][0], exact[1][0]))
    return pairs


def fountain_errors(device: str, fit: Fit) -> np.ndarray:
    """(seeds, pairs): the mean distance of true correspondences from a fitted fundamental matrix."""
    errors = np.full((quality.SEEDS, len(pairs := _fountain(device))), np.inf)
    for number, (points0, points1, *exact) in enumerate(pairs):
        for seed in range(quality.SEEDS):
            if (model := fit(points0, points1, seed)) is not None:
                errors[seed, number] = sampson_errors(model, *exact).mean()
    return errors
