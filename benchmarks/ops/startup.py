"""Rows for start-up time and peak memory, each in a new process. Times include starting Python."""

import atexit
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.ops import photos
from benchmarks.row import CannotRunError, Contest, Contestant, Device, Row, Target, require

OUR_SIFT = "import tensight as ts; ts.vision.extract(image, device='cpu')"
OPENCV_SIFT = "import cv2; cv2.SIFT_create().detectAndCompute(image, None)"
# A child's getrusage starts from its parent's peak, so read the peak of its own address space.
STATUS = "/proc/self/status"


def rows(device: Device) -> Iterator[Row]:
    if device.kind != "cpu":
        return
    yield Row("`import tensight`", _import, target=Target(0.4, 0.2, absolute=True))
    command = "`tensight match`, two 741x500 photos"
    yield Row(f"{command}, empty kernel cache", _cold_match, target=Target(10, 3, absolute=True))
    yield Row(f"{command}, warm kernel cache", _warm_match, target=Target(1.5, 0.6, absolute=True))
    yield Row("peak memory of SIFT, 6000x4000", _peak_memory, target=Target(1, 4), unit="bytes")


def _import() -> Contest:
    return Contest(Contestant(partial(_python, "-c", "import tensight")))


def _cold_match() -> Contest:
    return Contest(Contestant(lambda: _match(_scratch_folder())))


def _warm_match() -> Contest:
    return Contest(Contestant(partial(_match, _scratch_folder())))  # The warm-up calls fill the cache.


def _match(cache: Path) -> str:
    pair = [str(photos.sample_path(f"motorcycle_{side}.png")) for side in ("left", "right")]
    return _python("-m", "tensight", "match", *pair, "--device", "cpu", TENSIGHT_CACHE_DIR=str(cache))


def _peak_memory() -> Contest:
    if not Path(STATUS).exists():
        raise CannotRunError(f"peak memory is read from Linux's {STATUS}")
    path = _scratch_folder() / "photo.npy"
    np.save(path, photos.mosaic(6000, 4000))

    def peak_bytes(sift: str) -> int:
        script = f"import numpy; image = numpy.load({str(path)!r}); {sift}; print(open({STATUS!r}).read())"
        return 1024 * int(_python("-c", script).partition("VmHWM:")[2].split()[0])

    peers = {"OpenCV": lambda: Contestant(partial(peak_bytes, OPENCV_SIFT))}
    return Contest(Contestant(partial(peak_bytes, OUR_SIFT)), peers)


def _python(*arguments: str, **environment: str) -> str:
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    require(done.returncode == 0, f"exit status {done.returncode}: {done.stderr[-150:]}")
    return done.stdout


def _scratch_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="tensight-benchmark-")
    atexit.register(shutil.rmtree, folder)
    return Path(folder)
