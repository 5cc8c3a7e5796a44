"""From a photo's file to the pixels that are worked on, and from those back to the pixels that it stores.

COLMAP ignores EXIF orientation, but networks need photos upright. So a photo is turned, and its keypoints are
turned back.
"""

import io
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tensight.collection.cameras import Camera, camera_of, camera_tags
from tensight.collection.folder import Source
from tensight.vision.decoding import UPRIGHT, naming_damage, opened, orientation
from tensight.vision.image import as_mask, as_pixels

# Anticlockwise quarter turns. A mirroring is left out, since no camera could then have taken the stored pixels.
_TURNS = {3: 2, 4: 2, 5: 3, 6: 3, 7: 1, 8: 1}


class Picture(NamedTuple):
    pixels: NDArray[Any]
    mask: NDArray[np.bool_] | None
    camera: Camera
    turns: int

    def to_stored(
        self, x: NDArray[Any], y: NDArray[Any], scales: NDArray[Any], angles: NDArray[Any]
    ) -> NDArray[np.float32]:
        """COLMAP's keypoints, in which the first stored pixel's centre is (0.5, 0.5)."""
        (height, width), x, y = self.pixels.shape[:2], x + 0.5, y + 0.5
        for _ in range(self.turns):
            x, y, width, height = height - y, x, height, width
        across, down = self.camera.width / width, self.camera.height / height
        turned = (angles + self.turns * math.pi / 2) % math.tau
        return np.stack([x * across, y * down, scales * (across + down) / 2, turned], 1, dtype=np.float32)


def _reduced(width: int, height: int, max_size: int) -> tuple[int, int]:
    scale = min(1, max_size / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


def decode(source: Source, max_size: int, grey: bool) -> Picture:
    """Raises OSError or ValueError for a file that cannot be used."""
    with opened(io.BytesIO(source.contents[0]), "image") as image:
        with naming_damage("image"):
            turn, exif, (width, height) = orientation(image), camera_tags(image), image.size
            # A JPEG decodes much faster without its colours, or at a fraction of its size.
            draft = image.draft("L" if grey else None, _reduced(width, height, max_size))
            image.load()
            if image.format == "TIFF" and turn != 1:  # Pillow has turned it
                image = image.transpose(UPRIGHT[{6: 8, 8: 6}.get(turn, turn)])
                width, height = image.size
        pixels = np.asarray(as_pixels(image))
    size, turns = _reduced(width, height, max_size), _TURNS.get(turn, 0)
    if size != (width, height):
        box = None if draft is None else draft[1]
        pixels = np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC, box))
    mask = _mask(source.contents[1], (width, height), size) if source.contents[1:] else None
    return Picture(
        np.ascontiguousarray(np.rot90(pixels, turns)),
        None if mask is None else np.ascontiguousarray(np.rot90(mask, turns)),
        camera_of(exif, width, height),
        turns,
    )


def _mask(content: bytes, stored: tuple[int, int], size: tuple[int, int]) -> NDArray[np.bool_]:
    with opened(io.BytesIO(content), "mask") as image:
        with naming_damage("mask"):
            image.load()
        keep = np.asarray(as_mask(image, stored[::-1]))
    if size == stored:
        return keep
    # A reduced pixel is kept only if no black one lies under it.
    black = Image.fromarray(~keep * np.float32(1)).resize(size, Image.Resampling.BILINEAR)
    return np.asarray(np.asarray(black) == 0)
