"""Rows for start-up time and peak memory, each in a new process. The commands' times include starting Python."""

import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.ops import photos
from benchmarks.ops.quality import data_folder
from benchmarks.processes import python, scratch_folder, with_peak_bytes
from benchmarks.row import Contest, Contestant, Device, Row, Target

OUR_SIFT = "import tensight as ts; ts.vision.extract(image, device='cpu')"
OPENCV_SIFT = "import cv2; cv2.SIFT_create().detectAndCompute(image, None)"
OPENCV_MATCH = """
import sys, cv2, numpy as np
sift = cv2.SIFT_create(4000)
(a, first), (b, second) = (sift.detectAndCompute(cv2.imread(path, 0), None) for path in sys.argv[1:])
good = [m for m, n in cv2.BFMatcher().knnMatch(first, second, 2) if m.distance < 0.8 * n.distance]
points = np.float32([[a[m.queryIdx].pt, b[m.trainIdx].pt] for m in good])
cv2.findFundamentalMat(points[:, 0], points[:, 1], cv2.USAC_MAGSAC, 1.0)
"""
IMPORT = (
    "import time, numpy; start = time.perf_counter(); import tensight; print(time.perf_counter() - start)"
)


def rows(device: Device) -> Iterator[Row]:
    if device.kind != "cpu":
        return
    name = "`import tensight`, beyond NumPy's own import"
    yield Row(name, _import, target=Target(0.06, 0.02, absolute=True), times_itself=True)
    command = "`tensight match`, two 1024x682 photos"
    yield Row(f"{command}, empty kernel cache", _cold_match, target=Target(2.5, 1.5, absolute=True))
    yield Row(f"{command}, warm kernel cache", _warm_match, target=Target(1, 2))
    yield Row("peak memory of SIFT, 6000x4000", _peak_memory, target=Target(1, 4), unit="bytes")


def _import() -> Contest:
    return Contest(Contestant(lambda: statistics.median(float(python("-c", IMPORT)) for _ in range(5))))


def _cold_match() -> Contest:
    return Contest(Contestant(lambda: _match(scratch_folder())))


def _warm_match() -> Contest:
    peers = {"OpenCV": lambda: Contestant(partial(python, "-c", OPENCV_MATCH, *_pair()))}
    return Contest(Contestant(partial(_match, scratch_folder())), peers)  # The warm-up calls fill the cache.


def _pair() -> list[str]:
    return [str(path) for path in sorted((data_folder("fountain") / "images").iterdir())[:2]]


def _match(cache: Path) -> str:
    options = "--max-keypoints", "4000", "--device", "cpu"
    return python("-m", "tensight", "match", *_pair(), *options, TENSIGHT_CACHE_DIR=str(cache))


def _peak_memory() -> Contest:
    path = scratch_folder() / "photo.npy"
    np.save(path, photos.mosaic(6000, 4000))

    def peak_bytes(sift: str) -> int:
        return with_peak_bytes(f"import numpy; image = numpy.load({str(path)!r}); {sift}")[1]

    peers = {"OpenCV": lambda: Contestant(partial(peak_bytes, OPENCV_SIFT))}
    return Contest(Contestant(partial(peak_bytes, OUR_SIFT)), peers)
