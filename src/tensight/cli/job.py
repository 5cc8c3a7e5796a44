"""The steps of `match_images`, each one timed."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tensight.backends import Device, get_device
from tensight.vision.features import extract
from tensight.vision.image import Pixels
from tensight.vision.matching import ImageMatches, match_features


class Photo(NamedTuple):
    name: str
    pixels: Pixels


class Job(NamedTuple):
    photos: tuple[Photo, Photo]
    device: Device
    matches: ImageMatches
    seconds: dict[str, float]


class Stopwatch:
    """The seconds that each named step took, in the order that they ran."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def timing(self, step: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[step] = time.perf_counter() - start


def match_photos(
    photos: tuple[Photo, Photo],
    device_name: str,
    watch: Stopwatch,
    *,
    max_keypoints: int | None = None,
    ratio: float = 0.8,
) -> Job:
    with watch.timing("device"):
        device = get_device(device_name)
    with watch.timing("extract"):
        features0, features1 = (
            extract(photo.pixels, max_keypoints=max_keypoints, device=device_name) for photo in photos
        )
        device.synchronize()  # Or work still queued would be counted as matching.
    with watch.timing("match"):
        matches = match_features(features0, features1, ratio=ratio)
    return Job(photos, device, matches, watch.seconds)
