"""Image files and Pillow images, turned into NumPy arrays without losing depth."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from tensight import locks

MAX_PIXELS = 250_000_000

# Pillow reads only the header of these on opening, so a huge one is refused before it is decoded.
_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "TIFF", "WEBP")

# What Pillow's parsers raise on a damaged file.
_PARSER_ERRORS = (
    OSError, ValueError, SyntaxError, EOFError, TypeError, LookupError, OverflowError, struct.error,
)  # fmt: skip

# ImageOps.exif_transpose also rewrites the metadata, and fails on photos whose other tags are malformed.
# So this table gives, for each EXIF orientation, the transposition that makes a photo upright.
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class _PillowLimit:
    """Switches Pillow's pixel limit off while any thread reads a file. It is a global, and lower than `MAX_PIXELS`."""

    def __init__(self) -> None:
        self._lock = locks.held_across_fork()
        self._readers = 0
        self._saved: int | None = None

    @contextmanager
    def lifted(self) -> Iterator[None]:
        with self._lock:
            if self._readers == 0:
                self._saved, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
            self._readers += 1
        try:
            yield
        finally:
            with self._lock:
                self._readers -= 1
                if self._readers == 0:
                    Image.MAX_IMAGE_PIXELS = self._saved


_pillow_limit = _PillowLimit()


def check_pixel_count(height: int, width: int, name: str) -> None:
    if height * width > MAX_PIXELS:
        raise ValueError(
            f"{name}: {width}x{height} is over the limit of {MAX_PIXELS:,} pixels; reduce or crop it"
        )


def decode_file(path: str | os.PathLike[str]) -> NDArray[Any]:
    """The first frame of an image file, turned upright, in the form that `decode_image` gives."""
    name = os.fspath(path)
    with Path(path).open("rb") as file, opened(file, name) as image:
        with decoding_errors(name):
            image.load()  # which turns a TIFF upright, and drops its orientation
            if (transposition := UPRIGHT.get(orientation(image))) is not None:
                image = image.transpose(transposition)
        return decode_image(image, name)


@contextmanager
def opened(file: BinaryIO, name: str) -> Iterator[Image.Image]:
    """An image whose header has been read and whose size is allowed."""
    Image.preinit()  # Registers the common formats, so that opening one does not import every plugin.
    with _pillow_limit.lifted():
        with decoding_errors(name):
            image = Image.open(file, formats=_FORMATS)
        check_pixel_count(image.height, image.width, name)
        yield image


def decode_image(image: Image.Image, name: str) -> NDArray[Any]:
    """uint8, uint16 or float32 pixels: (H, W) grey, or (H, W, C) grey and alpha, RGB, or RGB and alpha."""
    check_pixel_count(image.height, image.width, name)
    if image.mode == "F" or image.mode.startswith("I"):
        return _high_depth_grey(image, name)
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.has_transparency_data:
        mode += "A"
    return np.asarray(image if image.mode == mode else image.convert(mode))


@contextmanager
def decoding_errors(name: str) -> Iterator[None]:
    """Turn whatever Pillow raises on a bad file into an `OSError` that names the file."""
    try:
        yield
    except UnidentifiedImageError:
        raise OSError(f"{name}: not a readable JPEG, PNG, TIFF, WebP, PGM/PPM or BMP image") from None
    except _PARSER_ERRORS as error:
        raise OSError(f"{name}: the image is truncated or damaged ({error})") from error


def exif_tags(image: Image.Image, directory: int | None = None) -> dict[int, Any]:
    """The main EXIF tags, or those of a directory."""
    found = {}
    with suppress(*_PARSER_ERRORS):  # Unreadable metadata is ignored, and so is each unreadable tag.
        exif = image.getexif() if directory is None else image.getexif().get_ifd(directory)
        for tag in list(exif):
            with suppress(*_PARSER_ERRORS):
                found[tag] = exif[tag]
    return found


def orientation(image: Image.Image) -> int:
    given = exif_tags(image).get(ExifTags.Base.Orientation)
    return int(given) if given in UPRIGHT else 1


def _high_depth_grey(image: Image.Image, name: str) -> NDArray[Any]:
    """Grey of more than 8 bits, which Pillow's `convert` would clip at 255."""
    pixels = np.asarray(image)
    low, high = float(pixels.min(initial=0)), float(pixels.max(initial=1))
    if not np.isfinite(high - low):
        raise ValueError(f"{name}: holds NaN or infinity; replace them, for example with numpy.nan_to_num")
    if image.mode == "F" or low < 0 or high > 65535:
        # Such pixels have no agreed range. Values in [0, 1] stay as they are; any others are fitted into it.
        if (low, high) != (0, 1):
            pixels = (pixels.astype(np.float64) - low) / (high - low)
        return pixels.astype(np.float32, copy=False)
    pixels = pixels.astype(np.uint16, copy=False)
    if "transparency" in image.info:
        alpha = np.where(pixels == image.info["transparency"], np.uint16(0), np.uint16(65535))
        return np.stack([pixels, alpha], axis=-1)
    return pixels
