"""The TIFFs that Pillow reads wrongly or not at all, through tifffile: deep, signed, float, or compressed as WebP."""

from importlib.util import find_spec
from typing import Any, BinaryIO

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image

from tensight.vision.decoding import INSTALL_EXTRA, NeedsExtraError

_UNSIGNED, _WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 1, 0, 1, 2
_PREMULTIPLIED, _ALPHA = 1, 2  # kinds of extra sample
_WEBP = (34927, 50001)


class DeepTiff:
    def __init__(self, file: BinaryIO, page: Any) -> None:
        self._file, self._page = file, page
        self.size: tuple[int, int] = int(page.imagewidth), int(page.imagelength)
        self.bytes_per_pixel: int = page.samplesperpixel * page.dtype.itemsize
        self.bits, self.is_negative = int(page.bitspersample), page.photometric == _WHITE_IS_ZERO

    def exif(self) -> Image.Exif:
        exif = Image.Exif()
        exif.bigtiff, exif.endian = self._page.parent.is_bigtiff, self._page.parent.byteorder
        exif.load_from_fp(self._file, self._page.offset)
        return exif

    def read(self) -> NDArray[Any]:
        """Grey or RGB, and alpha if there is one. Other extra samples, such as further bands, are left out."""
        page, colours = self._page, 3 if self._page.photometric == _RGB else 1
        if _is_truncated(page):  # newer versions of tifffile would fill it with zeros
            raise EOFError("the file ends within its pixels")
        # The axes are (planes, height, width, interleaved samples).
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        samples = np.moveaxis(planes[..., 0], 0, -1) if len(planes) > 1 else planes[0]
        kind = page.extrasamples[0] if page.extrasamples else None
        samples = samples[..., : colours + (kind in (_PREMULTIPLIED, _ALPHA))]
        if kind == _PREMULTIPLIED:
            opaque = 1 if samples.dtype.kind == "f" else (1 << self.bits) - 1
            colour, alpha = samples[..., :-1], samples[..., -1:]
            np.divide(
                np.minimum(colour, alpha), alpha / opaque, out=colour, where=alpha > 0, casting="unsafe"
            )
        return np.asarray(samples[..., 0] if samples.shape[2] == 1 else samples)


def _is_truncated(page: Any) -> bool:
    """Some writers give the last of the uncompressed strips a whole strip's length, which is no fault."""
    size, strips = page.parent.filehandle.size, zip(page.dataoffsets, page.databytecounts, strict=False)
    missing = sum(min(length, max(start + length - size, 0)) for start, length in strips)
    spare = sum(page.databytecounts) - page.size * page.bitspersample // 8 if page.compression == 1 else 0
    return bool(missing > max(spare, 0))


def _is_right_in_pillow(page: Any) -> bool:
    """Of the deep TIFFs that only Pillow's codecs can unpack. It keeps 8 bits of each colour."""
    if page.photometric == _WHITE_IS_ZERO or (page.samplesperpixel > 1 and page.planarconfig != 1):
        return False
    is_native_grey = (
        page.samplesperpixel == 1 and page.parent.byteorder == "<" and page.bitspersample in (16, 32)
    )
    return bool(
        (page.dtype, page.bitspersample) == (np.uint16, 16) or (is_native_grey and page.dtype.char in "hif")
    )


def deep_tiff(file: BinaryIO) -> DeepTiff | None:
    """None for a TIFF that is left to Pillow."""
    page: Any = tifffile.TiffFile(file, name="image").pages.first
    is_shallow = (
        page.bitspersample in (1, 2, 4, 8)
        and page.sampleformat == _UNSIGNED
        and page.compression not in _WEBP
    )
    if is_shallow or page.dtype is None or page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB):
        return None
    if _has_codecs(page):
        return DeepTiff(file, page)
    if _is_right_in_pillow(page):
        return None
    raise NeedsExtraError(f"to read this kind of TIFF, {INSTALL_EXTRA}")


def _has_codecs(page: Any) -> bool:
    """Without imagecodecs, tifffile reads whole bytes that are plain or deflated, and no predictor for floats."""
    is_plain = page.compression in (1, 8, 32946) and page.predictor in (1, 2) and page.bitspersample % 8 == 0
    return is_plain or find_spec("imagecodecs") is not None
