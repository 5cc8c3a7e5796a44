"""The steps of `match_images`, each one timed."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tensight.backends import Device, get_device
from tensight.geometry.models import MODELS
from tensight.vision.features import ExtractorName, default_ratio, extract, prepare_extractor
from tensight.vision.image import Pixels
from tensight.vision.matching import ImageMatches, match_features, verify


class Photo(NamedTuple):
    name: str
    pixels: Pixels


class TimedMatch(NamedTuple):
    """What `match_photos` was given, what it found, and how long each step took."""

    photos: tuple[Photo, Photo]
    device: Device
    matches: ImageMatches
    geometry: str | None
    threshold: float | None
    """In pixels; None without a `geometry`."""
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
    extractor: ExtractorName = "sift",
    weights: str | None = None,
    max_keypoints: int | None = None,
    ratio: float | None = None,
    geometry: str | None = "fundamental",
    threshold: float | None = None,
    seed: int = 0,
) -> TimedMatch:
    ratio = default_ratio(extractor) if ratio is None else ratio
    if weights is not None:
        with watch.timing("weights"):
            prepare_extractor(extractor, weights)
    with watch.timing("device"):
        device = get_device(device_name)
    with watch.timing("extract"):
        features0, features1 = (
            extract(photo.pixels, extractor, weights=weights, max_keypoints=max_keypoints, device=device_name)
            for photo in photos
        )
        device.synchronize()  # Otherwise queued work would be timed as matching.
    with watch.timing("match"):
        matches = match_features(features0, features1, ratio=ratio, geometry=None)
    if geometry is None:
        return TimedMatch(photos, device, matches, None, None, watch.seconds)
    threshold = MODELS[geometry].threshold if threshold is None else threshold
    with watch.timing("verify"):
        matches = verify(matches, geometry, threshold, seed, device)
    return TimedMatch(photos, device, matches, geometry, threshold, watch.seconds)
