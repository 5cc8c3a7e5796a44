"""Decoding a photo for extraction, and mapping its keypoints back to the pixels that the file stores.

COLMAP ignores EXIF orientation, but networks need photos upright. So a photo is rotated, and its keypoints are
rotated back.
"""

import io
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags

from tensight.array import asarray
from tensight.collection.folder import PhotoBytes
from tensight.ops.resample import resize
from tensight.vision.decoding import UPRIGHT, ImageFile
from tensight.vision.depth import stretched
from tensight.vision.image import flattened, not_black

_COPIES = 3  # of its pixels that decoding a photo may hold at once


class DecodedPhoto(NamedTuple):
    """A photo and its mask, upright. It is not mirrored, since no camera could then have taken the stored pixels."""

    pixels: NDArray[Any]
    mask: NDArray[np.bool_] | None
    size: tuple[int, int]
    """The stored width and height."""
    scale: tuple[float, float]
    """The stored pixels that one of these spans, across and down the stored photo."""
    quarter_turns: int
    tags: dict[int, Any]
    gps_tags: dict[int, Any]

    def to_stored(
        self, x: NDArray[Any], y: NDArray[Any], scales: NDArray[Any], angles: NDArray[Any]
    ) -> NDArray[np.float32]:
        """COLMAP's keypoints, in which the first stored pixel's centre is (0.5, 0.5)."""
        (height, width), x, y = self.pixels.shape[:2], x + 0.5, y + 0.5
        for _ in range(self.quarter_turns):
            x, y, width, height = height - y, x, height, width
        across, down = self.scale
        rotated = (angles + self.quarter_turns * math.pi / 2) % math.tau
        return np.stack([x * across, y * down, scales * (across + down) / 2, rotated], 1, dtype=np.float32)


def stored_turns(keypoints: NDArray[np.float32]) -> int:
    """For a network that gives no angles: the quarter turns that made the photo upright, which `to_stored` recorded."""
    return round(float(keypoints[0, 3]) / (math.pi / 2)) if len(keypoints) else 0


def _reduced_size(size: tuple[int, ...], max_size: int) -> tuple[int, int]:
    width, height = size[:2]
    scale = min(1, max_size / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


def _opened(source: PhotoBytes, max_size: int, grey: bool) -> tuple[ImageFile, tuple[float, float]]:
    """Also the size that it will be decoded at. With a mask that is its own."""
    image = ImageFile(io.BytesIO(source.contents[0]), "image")
    return image, image.draft(
        grey, image.size if source.contents[1:] else _reduced_size(image.size, max_size)
    )


def decoding_bytes(source: PhotoBytes, max_size: int, grey: bool) -> int:
    """About the most memory that `decode` takes, from the header alone."""
    try:
        image, (width, height) = _opened(source, max_size, grey)
    except (OSError, ValueError):  # `decode` will raise it again, at once
        return 0
    return sum(map(len, source.contents)) + int(_COPIES * width * height * image.bytes_per_pixel)


def decode(source: PhotoBytes, max_size: int, grey: bool) -> DecodedPhoto:
    """At no less than `max_size`, if it is that large. Raises OSError or ValueError for a file that cannot be used."""
    image, (width, height) = _opened(source, max_size, grey)
    pixels, turns, mask = stretched(flattened(image.pixels())), UPRIGHT[image.orientation][0], None
    if source.contents[1:]:
        mask = not_black(ImageFile(io.BytesIO(source.contents[1]), "mask").pixels())
        if mask.shape != pixels.shape[:2]:
            raise ValueError(
                f"mask: shape {mask.shape} differs from the image's height and width {pixels.shape[:2]}"
            )
    return DecodedPhoto(
        np.ascontiguousarray(np.rot90(pixels, turns)),
        None if mask is None else np.ascontiguousarray(np.rot90(mask, turns)),
        image.size,
        (image.size[0] / width, image.size[1] / height),
        turns,
        image.tags() | image.tags(ExifTags.IFD.Exif),
        image.tags(ExifTags.IFD.GPSInfo),
    )


def thumbnail(source: PhotoBytes, max_size: int) -> DecodedPhoto:
    """In colour if it has any, without its mask, and no larger than `max_size`."""
    photo = decode(source._replace(contents=source.contents[:1]), max_size, grey=False)
    if (size := _reduced_size(photo.pixels.shape, max_size)) == photo.pixels.shape[:2]:
        return photo
    whole = asarray(np.atleast_3d(photo.pixels), device="cpu")
    pixels = np.asarray(resize(whole, size, antialias=True, layout="channels_last"))
    return photo._replace(pixels=pixels.reshape(*size, *photo.pixels.shape[2:]))
