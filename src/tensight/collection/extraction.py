"""The task that turns a photo's file into keypoints and descriptors."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensight import kernel as k
from tensight.algorithms.map.schedule import map_into
from tensight.array import Array, empty
from tensight.backends import Device
from tensight.collection.cameras import CameraGuess, guess_camera, lens_of
from tensight.collection.folder import PhotoBytes
from tensight.collection.pictures import DecodedPhoto, decode, decoding_bytes
from tensight.collection.priors import Position, gps_position
from tensight.collection.settings import RunConfig
from tensight.collection.summary import Skipped
from tensight.vision.features import Features, PreparedExtractor, placed
from tensight.vision.reduction import from_reduced

_NO_MEMORY = "there is not enough memory to read it"
_SIFT_SCALE = 512.0  # COLMAP stores a descriptor's element as a byte, after multiplying it by this


class ExtractedPhoto(NamedTuple):
    digest: str
    camera: CameraGuess
    keypoints: NDArray[np.float32]
    """(n, 4): x, y, scale and angle."""
    descriptors: NDArray[Any]
    position: Position | None
    lens: tuple[str, str, float] | None


def descriptor_type(extractor: str) -> k.DType:
    return np.dtype(np.uint8 if extractor == "sift" else np.float16)


def _as_byte(element: k.Value) -> list[k.Value]:
    """Quantise an element of a RootSIFT descriptor as COLMAP does."""
    return [k.minimum(k.rint(element * _SIFT_SCALE), 255.0)]


def _as_half(element: k.Value) -> list[k.Value]:
    return [element]


def _features(extractor: PreparedExtractor, photo: DecodedPhoto, limit: int, device: Device) -> Features:
    """The extractor reduces the photo on its device, unless that cannot bind so large a one."""
    if photo.pixels.nbytes <= device.binding_limit // 4:
        return extractor(*placed(photo.pixels, photo.mask, device), limit)

    def on_device(image: Array, mask: Array | None, limit: int | None) -> Features:
        return Features(*(x.to("cpu") for x in extractor(*placed(image, mask, device), limit)))

    image, mask = placed(photo.pixels, photo.mask, "cpu")
    height, width = extractor.size_for(image)
    return from_reduced(on_device, image, mask, limit, (height, width))


class _Prepared(NamedTuple):
    name: str
    digest: str
    photo: DecodedPhoto
    camera: CameraGuess


class ExtractionTask(NamedTuple):
    config: RunConfig

    def _options(self) -> tuple[int, bool]:
        return self.config.settings.max_size, self.config.settings.extractor == "sift"

    def memory(self, source: PhotoBytes | Skipped) -> int:
        return 0 if isinstance(source, Skipped) else decoding_bytes(source, *self._options())

    def prepare(self, source: PhotoBytes | Skipped) -> _Prepared | Skipped:
        if isinstance(source, Skipped):
            return source
        try:
            photo = decode(source, *self._options())
            camera = guess_camera(photo.tags, *photo.size, self.config.settings)
        except (OSError, ValueError) as error:
            return Skipped(source.name, str(error).removeprefix("image: "))
        except MemoryError:
            return Skipped(source.name, _NO_MEMORY)
        return _Prepared(source.name, source.digest(), photo, camera)

    def work(self, prepared: _Prepared | Skipped, device: Device) -> Iterator[ExtractedPhoto | Skipped]:
        if isinstance(prepared, Skipped):
            yield prepared
            return
        (name, digest, photo, camera), settings = prepared, self.config.settings
        try:
            found = _features(self.config.extractor(), photo, settings.max_keypoints, device)
        except MemoryError:
            if max(photo.pixels.shape[:2]) <= 2 * settings.max_size:  # then its size is not the cause
                raise
            yield Skipped(name, _NO_MEMORY)
            return
        quantised = empty(
            found.descriptors.shape, descriptor_type(settings.extractor), found.descriptors.device
        )
        map_into([quantised], _as_byte if settings.extractor == "sift" else _as_half, [found.descriptors])
        points, scales, angles = map(np.asarray, (found.keypoints, found.scales, found.angles))
        keypoints = photo.to_stored(points[:, 0], points[:, 1], scales, angles)
        yield ExtractedPhoto(
            digest,
            camera,
            keypoints,
            np.asarray(quantised),
            gps_position(photo.gps_tags),
            lens_of(photo.tags),
        )
