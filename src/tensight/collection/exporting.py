"""A reconstruction for people to look at: its points' colours, a PLY file and a picture."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from tensight.collection.folder import PhotoBytes
from tensight.collection.pictures import thumbnail
from tensight.collection.reconstruction import Reconstruction
from tensight.vision.image import white_of

_THUMBNAIL_SIDE = 1024
_SIDE = 1200  # of the picture
_BACKGROUND, _CAMERA_COLOUR = (250, 250, 250), (220, 30, 30)


def colours_at(source: PhotoBytes, keypoints: NDArray[np.float32]) -> NDArray[np.float64]:
    """(n, 3), from 0 to 255, at stored keypoints. It does not ask COLMAP, which reads fewer formats."""
    photo = thumbnail(source, _THUMBNAIL_SIDE)
    pixels = np.atleast_3d(np.rot90(photo.pixels, -photo.quarter_turns))
    size = np.array(pixels.shape[1::-1])
    x, y = (keypoints[:, :2] * size / photo.size).astype(np.intp).clip(0, size - 1).T
    return np.broadcast_to(pixels[y, x] * (255 / white_of(pixels)), (len(x), 3)).clip(0, 255)


def write_ply(model: Reconstruction, path: Path) -> None:
    vertices = np.empty(len(model.points), [("position", "<f4", 3), ("colour", "u1", 3)])
    vertices["position"], vertices["colour"] = model.points, model.colours
    properties = [
        *(f"float {axis}" for axis in "xyz"),
        *(f"uchar {name}" for name in ("red", "green", "blue")),
    ]
    lines = ["ply", "format binary_little_endian 1.0", f"element vertex {len(vertices)}"]
    header = "\n".join([*lines, *(f"property {each}" for each in properties), "end_header\n"])
    path.write_bytes(header.encode() + vertices.tobytes())


def draw(model: Reconstruction, path: Path) -> None:
    """The points and the cameras, along the direction in which they spread least, which is often from above."""
    photos = list(model.photos.values())
    centres, middle = np.array([photo.centre for photo in photos]), np.median(model.points, 0)
    distances = np.linalg.norm(model.points - middle, axis=1)
    # Far points are left out of the frame, since a few would shrink the rest.
    near = model.points[distances <= 1.3 * np.quantile(distances, 0.85)]
    both = np.concatenate([near, centres])
    weights = np.repeat([1 / len(near), 1 / len(centres)], [len(near), len(centres)])
    axes = np.linalg.eigh(np.cov(both.T, aweights=weights, ddof=0))[1][:, ::-1]
    # The view looks down, which is along the cameras' y axes.
    axes[:, 2] *= np.copysign(1, sum(photo.rotation[1] for photo in photos) @ axes[:, 2])
    axes[:, 1] = np.cross(axes[:, 2], axes[:, 0])
    low, extent = (both @ axes).min(0)[:2], np.ptp(both @ axes, axis=0)[:2]
    scale, margin = 0.9 * _SIDE / extent.max(), 0.05 * _SIDE

    def on_page(points: NDArray[Any]) -> NDArray[np.float64]:
        return np.asarray(((points @ axes)[:, :2] - low) * scale + margin)

    width, height = (extent * scale + 2 * margin).astype(int)
    page, order = np.full((height, width, 3), _BACKGROUND, np.uint8), np.argsort(-model.points @ axes[:, 2])
    x, y = on_page(model.points[order]).clip(-1, _SIDE).astype(int).T
    shown = (x >= 0) & (x < width - 1) & (y >= 0) & (y < height - 1)
    for down, across in np.ndindex(2, 2):
        page[y[shown] + down, x[shown] + across] = model.colours[order][shown]
    pen = ImageDraw.Draw(picture := Image.fromarray(page))
    corners = np.array([[-0.5, -0.35, 1], [0.5, -0.35, 1], [0.5, 0.35, 1], [-0.5, 0.35, 1]]) * (
        0.5 * margin / scale
    )
    for photo in photos:
        apex, *base = map(tuple, on_page(photo.centre + np.vstack([np.zeros(3), corners @ photo.rotation])))
        pen.line(
            [apex, base[0], base[1], apex, base[2], base[3], apex, base[0], base[3], base[2], base[1]],
            _CAMERA_COLOUR,
        )
    picture.save(path)
