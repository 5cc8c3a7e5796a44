"""Rows for start-up time and peak memory, each in a new process. Times include starting Python."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.ops import photos
from benchmarks.processes import python, scratch_folder, with_peak_bytes
from benchmarks.row import Contest, Contestant, Device, Row, Target

OUR_SIFT = "import tensight as ts; ts.vision.extract(image, device='cpu')"
OPENCV_SIFT = "import cv2; cv2.SIFT_create().detectAndCompute(image, None)"


def rows(device: Device) -> Iterator[Row]:
    if device.kind != "cpu":
        return
    yield Row("`import tensight`", _import, target=Target(0.4, 0.2, absolute=True))
    command = "`tensight match`, two 741x500 photos"
    yield Row(f"{command}, empty kernel cache", _cold_match, target=Target(10, 3, absolute=True))
    yield Row(f"{command}, warm kernel cache", _warm_match, target=Target(1.5, 0.6, absolute=True))
    yield Row("peak memory of SIFT, 6000x4000", _peak_memory, target=Target(1, 4), unit="bytes")


def _import() -> Contest:
    return Contest(Contestant(partial(python, "-c", "import tensight")))


def _cold_match() -> Contest:
    return Contest(Contestant(lambda: _match(scratch_folder())))


def _warm_match() -> Contest:
    return Contest(Contestant(partial(_match, scratch_folder())))  # The warm-up calls fill the cache.


def _match(cache: Path) -> str:
    pair = [str(photos.sample_path(f"motorcycle_{side}.png")) for side in ("left", "right")]
    return python("-m", "tensight", "match", *pair, "--device", "cpu", TENSIGHT_CACHE_DIR=str(cache))


def _peak_memory() -> Contest:
    path = scratch_folder() / "photo.npy"
    np.save(path, photos.mosaic(6000, 4000))

    def peak_bytes(sift: str) -> int:
        return with_peak_bytes(f"import numpy; image = numpy.load({str(path)!r}); {sift}")[1]

    peers = {"OpenCV": lambda: Contestant(partial(peak_bytes, OPENCV_SIFT))}
    return Contest(Contestant(partial(peak_bytes, OUR_SIFT)), peers)
