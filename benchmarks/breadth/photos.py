"""Cases for photos. PyTorch has none of this, so the peer is OpenCV on the host."""

from collections.abc import Iterator
from functools import partial

import cv2
import numpy as np

import tensight as ts
from benchmarks.breadth.case import Case, Draw, Operation
from benchmarks.ops.geometry_scenes import scene
from benchmarks.ops.photos import mosaic
from benchmarks.ops.startup import OPENCV_MATCH
from benchmarks.processes import python, scratch_folder
from benchmarks.row import require


def _photo(d: Draw) -> np.ndarray:
    pixels = {"tiny": 2e4, "small": 1e5, "usual": 6e5, "large": 3e6}[d.size]
    height = round((pixels * d.rng.uniform(0.5, 1.5)) ** 0.5)
    return mosaic(round(pixels / height), height)


def _extract(d: Draw) -> Case:
    photo, sift = _photo(d), cv2.SIFT_create()

    def ours() -> None:
        require(
            len(ts.vision.extract(photo, contrast=0.06, device=d.device).keypoints) > photo.size / 2000,
            "too few keypoints",
        )

    return Case([], ours, None, str(photo.shape), opencv=lambda: sift.detectAndCompute(photo, None))


def _geometry(kind: str, d: Draw) -> Case:
    count = d.between(
        *{"tiny": (40, 80), "small": (100, 400), "usual": (500, 3000), "large": (5000, 30_000)}[d.size]
    )
    share = d.rng.uniform(0.45, 0.95)
    made = scene(kind, count, share, count)
    threshold, peer = {"homography": (3.0, cv2.findHomography), "fundamental": (1.0, cv2.findFundamentalMat)}[
        kind
    ]

    def ours() -> None:
        with ts.on(d.device):
            inliers = getattr(ts.vision, f"find_{kind}")(made.points0, made.points1).inliers
        require(inliers.sum() > 0.8 * share * count, "too few inliers")

    opencv = partial(peer, made.points0, made.points1, cv2.USAC_MAGSAC, threshold)
    return Case([], ours, None, f"{count} matches, {share:.0%} inliers", opencv=opencv)


def _command(d: Draw) -> Case:
    photo, folder = _photo(d), scratch_folder()
    paths = [str(folder / name) for name in ("a.png", "b.png")]
    for path, crop in zip(paths, (photo[9:, 13:], photo[:-9, :-13]), strict=True):
        cv2.imwrite(path, crop)
    ours = partial(python, "-m", "tensight", "match", *paths, "--max-keypoints", "4000", "--device", d.device)
    return Case([], ours, None, str(photo.shape), opencv=partial(python, "-c", OPENCV_MATCH, *paths))


def operations() -> Iterator[Operation]:
    yield Operation("vision.extract", "photos", 5, _extract)
    for kind in ("homography", "fundamental"):
        yield Operation(f"vision.find_{kind}", "photos", 5, partial(_geometry, kind))
    yield Operation("tensight match", "photos", 2, _command)
