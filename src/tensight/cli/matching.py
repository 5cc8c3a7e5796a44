"""The steps of `match_images`, each one timed."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from tensight.backends import Device, get_device
from tensight.geometry.models import MODELS
from tensight.vision.features import ExtractorName, prepare_extractor
from tensight.vision.image import Pixels
from tensight.vision.matchers import MatcherName, prepare_matcher
from tensight.vision.matching import ImageMatches, PairPipeline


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
    """The seconds that each named step took in all, in the order that they first ran."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def timing(self, step: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[step] = self.seconds.get(step, 0) + time.perf_counter() - start


def match_photos(
    photos: tuple[Photo, Photo],
    device_name: str,
    watch: Stopwatch,
    *,
    extractor: ExtractorName = "sift",
    weights: str | None = None,
    matcher: MatcherName = "nearest",
    matcher_weights: str | None = None,
    max_keypoints: int | None = None,
    contrast: float | None = None,
    max_size: int | None = None,
    try_turns: bool = True,
    refine: bool | None = None,
    ratio: float | None = None,
    geometry: str | None = "fundamental",
    threshold: float | None = None,
    seed: int = 0,
) -> TimedMatch:
    with nullcontext() if extractor == "sift" else watch.timing("weights"):
        find = prepare_extractor(extractor, weights, contrast, max_size)
        match = prepare_matcher("match", extractor, matcher, matcher_weights, ratio or "auto")
    with watch.timing("device"):
        device = get_device(device_name)

    @contextmanager
    def timing(step: str) -> Iterator[None]:
        with watch.timing(step):
            yield
            device.synchronize()  # Otherwise queued work would be timed as the next step.

    threshold = None if geometry is None else MODELS[geometry].threshold if threshold is None else threshold
    pipeline = PairPipeline(
        find, match, max_keypoints, device, geometry, threshold, seed, try_turns, refine, timing
    )
    return TimedMatch(
        photos, device, pipeline([photo.pixels for photo in photos]), geometry, threshold, watch.seconds
    )
