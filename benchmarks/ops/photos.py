"""Grey photos of any size, made from the ones that scikit-image ships."""

from importlib.resources import files
from pathlib import Path

import cv2
import numpy as np

MOSAIC = (
    ("astronaut.png", "brick.png", "camera.png", "chelsea.png"),
    ("coffee.png", "coins.png", "motorcycle_left.png", "ihc.png"),
    ("gravel.png", "hubble_deep_field.jpg", "rocket.jpg", "motorcycle_right.png"),
)


def sample_path(name: str) -> Path:
    return Path(str(files("skimage.data") / name))


def read_grey(path: Path) -> np.ndarray:
    image = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
    if image is None:
        raise OSError(f"cannot read {path}")
    return image


def motorcycle() -> np.ndarray:
    return read_grey(sample_path("motorcycle_left.png"))


def mosaic(width: int, height: int) -> np.ndarray:
    """Twelve photos in 1600x1080, cropped or repeated, so that every size is about as rich in detail."""
    tiles = [[cv2.resize(read_grey(sample_path(name)), (400, 360)) for name in row] for row in MOSAIC]
    return np.pad(np.block(tiles), ((0, height), (0, width)), mode="wrap")[:height, :width].copy()
