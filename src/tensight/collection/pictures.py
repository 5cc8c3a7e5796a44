"""Decoding a photo for extraction, and mapping its keypoints back to the pixels that the file stores.

COLMAP ignores EXIF orientation, but networks need photos upright. So a photo is rotated, and its keypoints are
rotated back.
"""

import io
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tensight.collection.cameras import CameraGuess, camera_tags, guess_camera
from tensight.collection.folder import PhotoBytes
from tensight.vision.decoding import UPRIGHT, decoding_errors, opened, orientation
from tensight.vision.image import as_mask, as_pixels

# For each EXIF orientation, the anticlockwise quarter turns that make a photo upright. Mirroring is not applied, since
# no camera could then have taken the stored pixels.
_QUARTER_TURNS = {3: 2, 4: 2, 5: 3, 6: 3, 7: 1, 8: 1}


class DecodedPhoto(NamedTuple):
    """A photo and its mask, reduced and upright."""

    pixels: NDArray[Any]
    mask: NDArray[np.bool_] | None
    camera: CameraGuess
    quarter_turns: int

    def to_stored(
        self, x: NDArray[Any], y: NDArray[Any], scales: NDArray[Any], angles: NDArray[Any]
    ) -> NDArray[np.float32]:
        """COLMAP's keypoints, in which the first stored pixel's centre is (0.5, 0.5)."""
        (height, width), x, y = self.pixels.shape[:2], x + 0.5, y + 0.5
        for _ in range(self.quarter_turns):
            x, y, width, height = height - y, x, height, width
        across, down = self.camera.width / width, self.camera.height / height
        rotated = (angles + self.quarter_turns * math.pi / 2) % math.tau
        return np.stack([x * across, y * down, scales * (across + down) / 2, rotated], 1, dtype=np.float32)


def _reduced_size(width: int, height: int, max_size: int) -> tuple[int, int]:
    scale = min(1, max_size / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


def decode(source: PhotoBytes, max_size: int, grey: bool) -> DecodedPhoto:
    """Raises OSError or ValueError for a file that cannot be used."""
    with opened(io.BytesIO(source.contents[0]), "image") as image:
        with decoding_errors("image"):
            exif_orientation, exif, (width, height) = orientation(image), camera_tags(image), image.size
            # A JPEG decodes much faster without its colours, or at a fraction of its size.
            draft = image.draft("L" if grey else None, _reduced_size(width, height, max_size))
            image.load()
            if image.format == "TIFF" and exif_orientation != 1:  # Pillow has made it upright, so undo that
                image = image.transpose(UPRIGHT[{6: 8, 8: 6}.get(exif_orientation, exif_orientation)])
                width, height = image.size
        pixels = np.asarray(as_pixels(image))
    size, quarter_turns = _reduced_size(width, height, max_size), _QUARTER_TURNS.get(exif_orientation, 0)
    if size != (width, height):
        box = None if draft is None else draft[1]
        pixels = np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC, box))
    mask = _mask(source.contents[1], (width, height), size) if source.contents[1:] else None
    return DecodedPhoto(
        np.ascontiguousarray(np.rot90(pixels, quarter_turns)),
        None if mask is None else np.ascontiguousarray(np.rot90(mask, quarter_turns)),
        guess_camera(exif, width, height),
        quarter_turns,
    )


def _mask(content: bytes, stored: tuple[int, int], size: tuple[int, int]) -> NDArray[np.bool_]:
    with opened(io.BytesIO(content), "mask") as image:
        with decoding_errors("mask"):
            image.load()
        keep = np.asarray(as_mask(image, stored[::-1]))
    if size == stored:
        return keep
    # A reduced pixel is kept only if no black one lies under it.
    black = Image.fromarray(~keep * np.float32(1)).resize(size, Image.Resampling.BILINEAR)
    return np.asarray(np.asarray(black) == 0)
