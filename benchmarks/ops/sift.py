"""Rows for `ts.vision.extract` with SIFT, against OpenCV's on the CPU."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import cv2
import numpy as np

import tensight as ts
from benchmarks.ops import photos
from benchmarks.row import Contest, Contestant, Device, Row, Target, Work, require

STRONGEST = 500
NEAR_PIXELS = 1.5
LEAST_FOUND = 0.6
OPENCV_CONTRAST = 0.04 / 3 * 255


@dataclass(frozen=True)
class Photo:
    width: int
    height: int
    max_keypoints: int | None = None

    def __str__(self) -> str:
        limit = f", best {self.max_keypoints:,} keypoints" if self.max_keypoints else ""
        return f"{self.width}x{self.height}{limit}"

    def pixels(self) -> np.ndarray:
        return photos.motorcycle() if self == MOTORCYCLE else photos.mosaic(self.width, self.height)

    def work(self) -> Work:
        """Lowe's scale space alone: in each octave, six layers written and read, and five separable blurs."""
        pixels = self.width * self.height * 4 * 4 / 3  # Doubled first, then all the octaves.
        taps = 11 + 13 + 17 + 21 + 27
        return Work(operations=pixels * taps * 2 * 2, bytes=pixels * 6 * 4 * 2)


MOTORCYCLE = Photo(741, 500)
TWO_MEGAPIXELS = Photo(1600, 1080, 5000)
GPU_TARGETS = {"cuda": Target(30, 300), "webgpu": Target(8, 50)}


def rows(device: Device) -> Iterator[Row]:
    def row(photo: Photo, target: Target | None = None, resident: bool = False) -> Row:
        name = f"{photo}, already on the device" if resident else str(photo)
        return Row(name, partial(_contest, photo, device, resident), photo.work(), target)

    if device.kind == "cpu":
        yield row(MOTORCYCLE, Target(1.5, 4))
    else:
        yield row(TWO_MEGAPIXELS, GPU_TARGETS[device.kind])
        yield row(TWO_MEGAPIXELS, resident=True)
    yield row(Photo(1237, 829))
    yield row(Photo(4000, 3000, 10000))


def _contest(photo: Photo, device: Device, resident: bool) -> Contest:
    pixels = photo.pixels()
    image = ts.asarray(pixels, device=str(device)) if resident else pixels
    contrast = OPENCV_CONTRAST / float(pixels.std())  # so that both do the same work
    extract = partial(
        ts.vision.extract, image, max_keypoints=photo.max_keypoints, contrast=contrast, device=str(device)
    )

    def opencv() -> Contestant:
        call = partial(cv2.SIFT_create(photo.max_keypoints or 0).detectAndCompute, pixels, None)
        return Contestant(call, lambda found: f"{len(found[0]):,} keypoints")

    return Contest(Contestant(extract, partial(_check, photo)), {"OpenCV": opencv})


def _check(photo: Photo, features: Any) -> str:
    keypoints, descriptors = np.asarray(features.keypoints), np.asarray(features.descriptors)
    require(len(keypoints), "no keypoints")
    require(len(descriptors) == len(keypoints), "keypoints and descriptors differ in number")
    require(np.isfinite(descriptors).all(), "descriptors are not finite")
    found = np.mean([np.hypot(*(keypoints - point).T).min() <= NEAR_PIXELS for point in _strongest(photo)])
    require(found >= LEAST_FOUND, f"only {found:.0%} of OpenCV's strongest keypoints were found")
    return f"{len(keypoints):,} keypoints"


@cache
def _strongest(photo: Photo) -> np.ndarray:
    return cv2.KeyPoint_convert(cv2.SIFT_create(STRONGEST).detect(photo.pixels()))
