"""Rows for `track` and `find_corners`, beside OpenCV's Lucas-Kanade and `goodFeaturesToTrack` with their defaults."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import cv2
import numpy as np

import tensight as ts
from benchmarks.ops.photos import read_grey
from benchmarks.ops.quality import data_folder
from benchmarks.ops.tracking_scenes import Motion, opencv_track, stereo, warped
from benchmarks.row import Contest, Contestant, Device, Row, Target, require

POINTS = 2000
TARGETS = {"cpu": Target(2, 4), "cuda": Target(20, 60)}
MOTIONS = {
    "2 px of motion": {"shift": 2},
    "12 px of motion": {},
    "12 px of motion, 0.6 times as bright": {"gain": 0.6},
    "a stereo pair": None,
}


def rows(device: Device) -> Iterator[Row]:
    name, size = str(device), f"{POINTS:,} points at 1024x682"
    target = TARGETS.get(device.kind)
    yield Row(f"track {size}, there and back", partial(_timed, name, 1.0), target=target)
    yield Row(f"track {size}, one way", partial(_timed, name, None), target=target)
    yield Row(f"find {POINTS:,} corners at 1024x682", partial(_corners, name))
    for motion in MOTIONS:
        pixels = 0.1 if MOTIONS[motion] is not None else 1
        yield Row(
            f"share tracked to {pixels} px: {motion}",
            partial(_accuracy, motion, pixels, name),
            unit="fraction",
        )


@cache
def _motion(name: str = "12 px of motion") -> Motion:
    if (options := MOTIONS[name]) is None:
        return stereo(POINTS)
    return warped(read_grey(data_folder("fountain") / "images" / "0003.jpg"), POINTS, **options)


def _check(found: Any) -> str:
    errors = _motion().errors(*map(np.asarray, found))
    summary = f"{np.mean(errors < 0.5):.1%} within 0.5 px, median error {np.median(errors):.3f} px"
    require(np.mean(errors < 0.5) > 0.98, summary)
    return summary


def _ours(motion: Motion, device: str, max_error: float | None = 1.0) -> Callable[[], Any]:
    return partial(ts.vision.track, *(ts.asarray(x, device=device) for x in motion[:3]), max_error=max_error)


def _timed(device: str, max_error: float | None) -> Contest:
    """Both sides build both pyramids."""
    theirs = partial(Contestant, partial(opencv_track, *_motion()[:3], max_error), _check)
    return Contest(Contestant(_ours(_motion(), device, max_error), _check), {"OpenCV": theirs})


def _corners(device: str) -> Contest:
    def check(corners: np.ndarray) -> str:
        require(len(corners) > POINTS / 2, "too few corners")
        cells = np.unique(corners.reshape(-1, 2) // 64, axis=0)
        return f"{len(corners):,} corners, in {len(cells)} of 176 cells"

    image = _motion().image0
    theirs = partial(Contestant, lambda: cv2.goodFeaturesToTrack(image, POINTS, 0.01, 8), check)
    ours = partial(ts.vision.find_corners, ts.asarray(image, device=device), POINTS)
    return Contest(Contestant(ours, check), {"OpenCV": theirs})


def _accuracy(name: str, pixels: float, device: str) -> Contest:
    motion = _motion(name)

    def contestant(track: Callable[[], Any]) -> Contestant:
        return Contestant(lambda: float(np.mean(motion.errors(*map(np.asarray, track())) < pixels)))

    peers = {"OpenCV": partial(contestant, partial(opencv_track, *motion[:3]))}
    return Contest(contestant(_ours(motion, device)), peers)
