"""Image files and Pillow images, turned into NumPy arrays without losing depth."""

import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from tensight import locks
from tensight.vision.depth import in_range

MAX_PIXELS = 250_000_000
FORMAT_NAMES = "JPEG, PNG, TIFF, WebP, AVIF, HEIC, PBM/PGM/PPM or BMP"
INSTALL_EXTRA = "install tensight's `formats` extra"

# Pillow reads only the header of these on opening, so a huge one is refused before it is decoded.
_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "TIFF", "WEBP", "AVIF")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftyphevx", b"ftypmif1", b"ftypmsf1")
_JPEG_BLOCK, _JPEG_PADDING = 1 << 22, bytes(16)

# What the parsers and codecs raise on a damaged file.
_PARSER_ERRORS = (
    OSError, ValueError, SyntaxError, EOFError, TypeError, LookupError, OverflowError, struct.error,
    RuntimeError, ZeroDivisionError, zlib.error,
)  # fmt: skip

# For each EXIF orientation, the anticlockwise quarter turns that make a photo upright, and whether to mirror it then.
UPRIGHT = {
    1: (0, False),
    2: (0, True),
    3: (2, False),
    4: (2, True),
    5: (3, True),
    6: (3, False),
    7: (1, True),
    8: (1, False),
}


class NeedsExtraError(OSError):
    """A file is of a format whose library is not installed."""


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


@contextmanager
def _decoding(name: str) -> Iterator[None]:
    """Turn whatever a library raises on a bad file into an `OSError` that names the file."""
    try:
        with _pillow_limit.lifted():
            yield
    except NeedsExtraError as error:
        raise OSError(f"{name}: {error}") from None
    except UnidentifiedImageError:
        raise OSError(f"{name}: not a readable {FORMAT_NAMES} image") from None
    except _PARSER_ERRORS as error:
        raise OSError(f"{name}: the image is truncated or damaged ({error})") from error


def _open_heic(file: BinaryIO) -> Image.Image:
    try:
        image: Image.Image = locks.imported("pillow_heif").HeifImageFile(file)
    except ModuleNotFoundError:
        raise NeedsExtraError(f"to read HEIC, {INSTALL_EXTRA}") from None
    return image


class ImageFile:
    """The first frame of an open file. Making one reads only the header, and refuses an image that is too large.

    Its `size`, a width and a height, and its pixels are as the file stores them, whatever its `orientation`.
    """

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._name, start = file, name, file.read(32)
        file.seek(0)
        with _decoding(name):
            self._tiff = (
                locks.imported("tensight.vision.tiff").deep_tiff(file) if start[:4] in _TIFF_STARTS else None
            )
            if self._tiff is not None:
                self.size, self.bytes_per_pixel = self._tiff.size, self._tiff.bytes_per_pixel
            else:
                Image.preinit()  # Registers the common formats, so that opening one does not import every plugin.
                is_heic = start[4:12] in _HEIC_BRANDS and b"avif" not in start
                self._image = image = _open_heic(file) if is_heic else Image.open(file, formats=_FORMATS)
                # Pillow turns a TIFF upright by itself, and then forgets that it was not.
                self._pillow_turn = self.orientation if image.format == "TIFF" else 1
                self.size = image.size[::-1] if self._pillow_turn > 4 else image.size
                self.bytes_per_pixel = 1 if image.mode in ("1", "L") else 4
        check_pixel_count(self.size[1], self.size[0], name)

    def tags(self, directory: int | None = None) -> dict[int, Any]:
        """The main EXIF tags, or those of a directory. Ask after `pixels`: a PNG may have them at its end."""
        found = {}
        with suppress(*_PARSER_ERRORS):  # Unreadable metadata is ignored, and so is each unreadable tag.
            exif = self._image.getexif() if self._tiff is None else self._tiff.exif()
            part = exif if directory is None else exif.get_ifd(directory)
            for tag in list(part):
                with suppress(*_PARSER_ERRORS):
                    found[tag] = part[tag]
        return found

    @cached_property
    def orientation(self) -> int:
        given = self.tags().get(ExifTags.Base.Orientation)
        return int(given) if given in UPRIGHT else 1

    def draft(self, grey: bool, least_size: tuple[int, int]) -> tuple[float, float]:
        """Let a JPEG be decoded without its colours, or at a fraction of its size, which is much faster.

        Returns the width and the height that the whole image will then have, which may end within a pixel.
        """
        found = self._image.draft("L" if grey else None, least_size) if self._tiff is None else None
        if found and self._image.mode == "L":
            self.bytes_per_pixel = 1
        return found[1][2:] if found else self.size

    def pixels(self) -> NDArray[Any]:
        """In the form that `decode_image` gives."""
        if self._tiff is not None:
            with _decoding(self._name):
                samples = self._tiff.read()
            return in_range(samples, self._name, self._tiff.bits, self._tiff.is_negative)
        image, padding = self._image, iter([_JPEG_PADDING])
        grey = None
        if image.format in ("JPEG", "MPO"):
            # libjpeg reads a few bytes ahead, so without these it cannot finish a file that lacks its end marker.
            vars(image)["load_read"] = lambda _: self._file.read(_JPEG_BLOCK) or next(padding, b"")
            if image.mode == "L":  # straight into the array, since copying it out would hold the GIL
                grey = np.empty(image.size[::-1], np.uint8)
                image.im = Image.frombuffer("L", image.size, grey, "raw", "L", 0, 1).im
        with _decoding(self._name):
            image.load()
        if grey is not None:
            return grey
        turns, is_mirrored = UPRIGHT[self._pillow_turn]
        pixels = decode_image(image, self._name)
        return np.rot90(pixels[:, ::-1] if is_mirrored else pixels, -turns)


def decode_file(path: str | os.PathLike[str]) -> NDArray[Any]:
    """The first frame of an image file, turned upright, in the form that `decode_image` gives."""
    with Path(path).open("rb") as file:
        pixels = (image := ImageFile(file, os.fspath(path))).pixels()
        turns, is_mirrored = UPRIGHT[image.orientation]
    return np.rot90(pixels, turns)[:, :: -1 if is_mirrored else 1]


def decode_image(image: Image.Image, name: str) -> NDArray[Any]:
    """uint8, uint16 or float32 pixels: (H, W) grey, or (H, W, C) grey and alpha, RGB, or RGB and alpha."""
    check_pixel_count(image.height, image.width, name)
    if image.mode == "F" or image.mode.startswith("I"):  # which Pillow's `convert` would clip at 255
        pixels = in_range(np.asarray(image), name)
        if pixels.dtype == np.uint16 and "transparency" in image.info:
            alpha = np.where(pixels == image.info["transparency"], np.uint16(0), np.uint16(65535))
            return np.stack([pixels, alpha], axis=-1)
        return pixels
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.has_transparency_data:
        mode += "A"
    return np.asarray(image if image.mode == mode else image.convert(mode))
