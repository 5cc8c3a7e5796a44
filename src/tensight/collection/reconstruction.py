"""A sparse model, read from COLMAP's binary files."""

import io
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensight.collection.colmap import CAMERA_MODELS, as_camera
from tensight.collection.rotations import rotation_matrix
from tensight.geometry.camera import PARAMETERS, Camera

_OBSERVATION = np.dtype([("pixel", "<f8", 2), ("point", "<i8")])
_POINT = np.dtype(
    [("id", "<i8"), ("position", "<f8", 3), ("colour", "u1", 3), ("error", "<f8"), ("track", "<u8")]
)


class RegisteredPhoto(NamedTuple):
    """A world point x is `rotation @ x + translation` in its camera's frame."""

    camera: Camera
    rotation: NDArray[np.float64]
    translation: NDArray[np.float64]
    point_indices: NDArray[np.intp]
    """For each of its keypoints, the row of `points` that it sees, or -1."""

    @property
    def centre(self) -> NDArray[np.float64]:
        return -self.rotation.T @ self.translation


class Reconstruction(NamedTuple):
    """Cameras and 3D points, at an arbitrary scale."""

    photos: dict[str, RegisteredPhoto]
    """By name. Each has a refined `camera`, a `rotation`, a `translation`, a `centre` and `point_indices`."""
    points: NDArray[np.float64]
    """(n, 3)"""
    colours: NDArray[np.uint8]
    """(n, 3)"""
    errors: NDArray[np.float64]
    """(n,): each point's mean reprojection error, in pixels."""


def _unpack(file: io.BytesIO, layout: str) -> tuple[Any, ...]:
    return struct.unpack(f"<{layout}", file.read(struct.calcsize(f"<{layout}")))


def _point_bytes(content: bytes) -> NDArray[np.intp]:
    """Where the fixed part of each point's record lies in points3D.bin. Its track follows that."""
    starts, at = [], 8
    for _ in range(struct.unpack_from("<Q", content)[0]):
        starts.append(at)
        at += _POINT.itemsize + 8 * struct.unpack_from("<Q", content, at + _POINT.itemsize - 8)[0]
    return np.array(starts, np.intp)[:, None] + np.arange(_POINT.itemsize)


def _cameras(file: io.BytesIO) -> dict[int, Camera]:
    counts, cameras = {number: len(PARAMETERS[name].split()) for name, number in CAMERA_MODELS.items()}, {}
    for _ in range(*_unpack(file, "Q")):
        number, model, width, height = _unpack(file, "IiQQ")
        if (camera := as_camera(model, width, height, file.read(8 * counts.get(model, 0)), -0.5)) is None:
            raise ValueError(f"camera {number} has COLMAP's model {model}, which ts.vision.Camera lacks")
        cameras[number] = camera
    return cameras


def read_model(folder: Path, pixels: dict[str, NDArray[np.float64]] | None = None) -> Reconstruction:
    """It puts each photo's keypoints, as the model has them, into `pixels` if that is given."""
    content, images = (folder / "points3D.bin").read_bytes(), io.BytesIO((folder / "images.bin").read_bytes())
    try:
        points = np.frombuffer(content, np.uint8)[_point_bytes(content)].view(_POINT)[:, 0]
        cameras, photos = _cameras(io.BytesIO((folder / "cameras.bin").read_bytes())), {}
        order = np.argsort(points["id"])
        ids, rows = np.append(-1, points["id"][order]), np.append(-1, order)
        for _ in range(*_unpack(images, "Q")):
            _, *pose, camera = _unpack(images, "I7dI")
            name = b"".join(iter(lambda: _unpack(images, "c")[0], b"\0")).decode()
            seen = np.frombuffer(images.read(_unpack(images, "Q")[0] * _OBSERVATION.itemsize), _OBSERVATION)
            indices = rows[np.searchsorted(ids, seen["point"])]
            if pixels is not None:
                pixels[name] = seen["pixel"]
            photos[name] = RegisteredPhoto(
                cameras[camera], rotation_matrix(*pose[:4]), np.array(pose[4:]), indices
            )
    except (struct.error, LookupError, ValueError, OverflowError) as error:
        raise OSError(f"{folder} is not a readable model ({error})") from error
    return Reconstruction(
        dict(sorted(photos.items())), *(points[name].copy() for name in ("position", "colour", "error"))
    )


def write_colours(folder: Path, colours: NDArray[np.uint8]) -> None:
    content = (path := folder / "points3D.bin").read_bytes()
    changed, start = np.frombuffer(content, np.uint8).copy(), _POINT.fields["colour"][1]  # type: ignore[index]
    changed[_point_bytes(content)[:, start : start + 3]] = colours
    path.write_bytes(changed.tobytes())
