"""The task that turns a photo's file into keypoints and descriptors."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensight import kernel as k
from tensight.algorithms.map.schedule import map_into
from tensight.array import asarray, empty
from tensight.backends import Device
from tensight.collection.cameras import CameraGuess
from tensight.collection.folder import PhotoBytes
from tensight.collection.pictures import DecodedPhoto, decode
from tensight.collection.settings import RunConfig
from tensight.collection.summary import Skipped


class ExtractedPhoto(NamedTuple):
    digest: str
    camera: CameraGuess
    keypoints: NDArray[np.float32]
    """(n, 4): x, y, scale and angle."""
    descriptors: NDArray[Any]


def descriptor_type(extractor: str) -> k.DType:
    return np.dtype(np.uint8 if extractor == "sift" else np.float16)


def _as_byte(element: k.Value) -> list[k.Value]:
    """Quantise an element of a RootSIFT descriptor as COLMAP does."""
    return [k.minimum(k.rint(element * 512.0), 255.0)]


def _as_half(element: k.Value) -> list[k.Value]:
    return [element]


class ExtractionTask(NamedTuple):
    config: RunConfig

    def prepare(self, source: PhotoBytes | Skipped) -> tuple[str, DecodedPhoto] | Skipped:
        if isinstance(source, Skipped):
            return source
        settings = self.config.settings
        try:
            return source.digest(), decode(source, settings.max_size, grey=settings.extractor == "sift")
        except (OSError, ValueError) as error:
            return Skipped(source.name, str(error).removeprefix("image: "))

    def work(
        self, prepared: tuple[str, DecodedPhoto] | Skipped, device: Device
    ) -> Iterator[ExtractedPhoto | Skipped]:
        if isinstance(prepared, Skipped):
            yield prepared
            return
        (digest, photo), settings = prepared, self.config.settings
        image = asarray(photo.pixels, device=device)
        mask = None if photo.mask is None else asarray(photo.mask, device=device)
        found = self.config.extractor()(image, mask, settings.max_keypoints)
        quantised = empty(found.descriptors.shape, descriptor_type(settings.extractor), device)
        map_into([quantised], _as_byte if settings.extractor == "sift" else _as_half, [found.descriptors])
        points, scales, angles = map(np.asarray, (found.keypoints, found.scales, found.angles))
        keypoints = photo.to_stored(points[:, 0], points[:, 1], scales, angles)
        yield ExtractedPhoto(digest, photo.camera, keypoints, np.asarray(quantised))
