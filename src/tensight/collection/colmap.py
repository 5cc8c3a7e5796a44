"""COLMAP's database: its tables, and rows in its conventions."""

import sqlite3
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensight.collection import priors
from tensight.collection.priors import CAMERA_SENSOR
from tensight.geometry.camera import PARAMETERS, Camera

VERSION = 3900
"""What COLMAP 3.11 to 3.13 keep in SQLite's `user_version`. COLMAP 4 upgrades such a database when it opens it."""
ID_LIMIT = 2**31 - 1
"""A pair's id is the lower image id times this, plus the higher."""

# Values of COLMAP's enums: descriptor types and camera models.
_SIFT, _OTHER_FEATURES = 0, -1
CAMERA_MODELS = {
    "SIMPLE_PINHOLE": 0, "PINHOLE": 1, "SIMPLE_RADIAL": 2, "RADIAL": 3, "OPENCV": 4, "OPENCV_FISHEYE": 5,
    "FULL_OPENCV": 6, "SIMPLE_RADIAL_FISHEYE": 8, "RADIAL_FISHEYE": 9, "THIN_PRISM_FISHEYE": 10,
}  # fmt: skip

_AUTO_KEY = "INTEGER PRIMARY KEY AUTOINCREMENT NOT NULL"
_KEY = "INTEGER PRIMARY KEY NOT NULL"
_INT = "INTEGER NOT NULL"
_MATRIX = f"rows {_INT}, cols {_INT}, data BLOB"
_OF_IMAGE = f"image_id {_KEY} REFERENCES images(image_id) ON DELETE CASCADE"
_OF_RIG = f"rig_id {_INT} REFERENCES rigs(rig_id) ON DELETE CASCADE"

# COLMAP's tools may renumber frames and rigs, so these are found through the camera or the image.
_RIG_OF_CAMERA = (
    f"(SELECT rig_id FROM rigs WHERE ref_sensor_id = :camera AND ref_sensor_type = {CAMERA_SENSOR})"
)
_DATA = f"data_id = :image AND sensor_type = {CAMERA_SENSOR}"

PHOTO_TABLES = {
    "cameras": f"camera_id {_AUTO_KEY}, model {_INT}, width {_INT}, height {_INT}, params BLOB, "
    f"prior_focal_length {_INT}",
    "rigs": f"rig_id {_AUTO_KEY}, ref_sensor_id {_INT}, ref_sensor_type {_INT}",
    "rig_sensors": f"{_OF_RIG}, sensor_id {_INT}, sensor_type {_INT}, sensor_from_rig BLOB",
    "frames": f"frame_id {_AUTO_KEY}, {_OF_RIG}",
    "frame_data": f"frame_id {_INT} REFERENCES frames(frame_id) ON DELETE CASCADE, data_id {_INT}, "
    f"sensor_id {_INT}, sensor_type {_INT}",
    "images": f"image_id {_AUTO_KEY} CHECK (image_id >= 0 AND image_id < {ID_LIMIT}), name TEXT NOT NULL UNIQUE, "
    f"camera_id {_INT} REFERENCES cameras(camera_id)",
    **priors.TABLE,
    "keypoints": f"{_OF_IMAGE}, {_MATRIX}",
    "descriptors": f"{_OF_IMAGE}, type {_INT} DEFAULT {_SIFT}, {_MATRIX}",
}
PAIR_TABLES = {
    "matches": f"pair_id {_KEY}, {_MATRIX}",
    "two_view_geometries": f"pair_id {_KEY}, {_MATRIX}, config {_INT}, F BLOB, E BLOB, H BLOB, qvec BLOB, "
    "tvec BLOB, camera1 BLOB, camera2 BLOB",
}
UNIQUE_INDEXES = {
    "rig_ref_sensor_assignment": "rigs(ref_sensor_id, ref_sensor_type)",
    "rig_sensor_assignment": "rig_sensors(sensor_id, sensor_type)",
    "frame_sensor_assignment": "frame_data(data_id, sensor_type)",
    "index_name": "images(name)",
}


class Configuration(IntEnum):
    """What explains a pair's inliers."""

    DEGENERATE = 1
    CALIBRATED = 2
    UNCALIBRATED = 3
    PLANAR = 4
    PANORAMIC = 5
    PLANAR_OR_PANORAMIC = 6


class PairRow(NamedTuple):
    """Matrices are float64, row by row."""

    pair_id: int
    matches: bytes
    """Pairs of uint32 keypoint numbers."""
    inliers: bytes
    configuration: Configuration
    fundamental: bytes | None = None
    essential: bytes | None = None
    homography: bytes | None = None
    rotation: bytes | None = None
    """A quaternion: w, x, y, z."""
    translation: bytes | None = None


def pair_ids(pairs: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.asarray(pairs.min(axis=1) * ID_LIMIT + pairs.max(axis=1))


def camera_row(camera: Camera, is_known: bool) -> tuple[Any, ...]:
    """The camera is in COLMAP's pixels."""
    return (
        CAMERA_MODELS[camera.model],
        camera.width,
        camera.height,
        np.array(camera.params).tobytes(),
        is_known,
    )


def as_camera(model: int, width: int, height: int, params: bytes, shift: float = 0.0) -> Camera | None:
    """None for a model that we lack. A `shift` of -0.5 takes COLMAP's principal point to ours."""
    if (name := next((name for name, number in CAMERA_MODELS.items() if number == model), None)) is None:
        return None
    is_centre = np.isin(PARAMETERS[name].split(), ("cx", "cy"))
    return Camera(name, width, height, np.frombuffer(params) + shift * is_centre)


def add_camera_row(db: sqlite3.Connection, row: Sequence[Any]) -> int:
    """Add a camera, and a rig that holds only it. Returns the camera's id."""
    number = db.execute("INSERT INTO cameras VALUES (NULL, ?, ?, ?, ?, ?)", row).lastrowid or 0
    db.execute("INSERT INTO rigs VALUES (NULL, ?, ?)", (number, CAMERA_SENSOR))
    return number


def add_image_row(db: sqlite3.Connection, image_id: int | None, name: str, camera_id: int) -> int:
    """Add an image without features, and a frame that holds only it. Returns its id: the next free one for None."""
    image_id = db.execute("INSERT INTO images VALUES (?, ?, ?)", (image_id, name, camera_id)).lastrowid or 0
    frame = db.execute(f"INSERT INTO frames VALUES (NULL, {_RIG_OF_CAMERA})", {"camera": camera_id}).lastrowid
    db.execute("INSERT INTO frame_data VALUES (?, ?, ?, ?)", (frame, image_id, camera_id, CAMERA_SENSOR))
    return image_id


def add_image(
    db: sqlite3.Connection,
    name: str,
    camera_id: int,
    keypoints: NDArray[np.float32],
    descriptors: NDArray[Any],
) -> int:
    image_id = add_image_row(db, None, name, camera_id)
    db.execute("INSERT INTO keypoints VALUES (?, ?, ?, ?)", (image_id, *keypoints.shape, keypoints.tobytes()))
    kind = _SIFT if descriptors.dtype == np.uint8 else _OTHER_FEATURES
    shape = len(descriptors), descriptors.shape[1] * descriptors.itemsize
    db.execute(
        "INSERT INTO descriptors (image_id, type, rows, cols, data) VALUES (?, ?, ?, ?, ?)",
        (image_id, kind, *shape, descriptors.tobytes()),
    )
    return image_id


def set_camera(db: sqlite3.Connection, image_id: int, camera_id: int) -> None:
    for change in (
        "images SET camera_id = :camera WHERE image_id = :image",
        f"frames SET rig_id = {_RIG_OF_CAMERA} WHERE frame_id IN (SELECT frame_id FROM frame_data WHERE {_DATA})",
        f"frame_data SET sensor_id = :camera WHERE {_DATA}",
    ):
        db.execute(f"UPDATE {change}", {"camera": camera_id, "image": image_id})
    priors.set_camera(db, image_id, camera_id)


def remove_image(db: sqlite3.Connection, image_id: int) -> None:
    """The caller removes its pairs, its prior and its camera."""
    for rows in (
        f"frames WHERE frame_id IN (SELECT frame_id FROM frame_data WHERE {_DATA})",
        f"frame_data WHERE {_DATA}",
        *(f"{table} WHERE image_id = :image" for table in ("keypoints", "descriptors", "images")),
    ):
        db.execute(f"DELETE FROM {rows}", {"image": image_id})


def has_rigs(db: sqlite3.Connection) -> bool:
    """Whether another program joined cameras into a rig, whose frames hold several images."""
    return db.execute("SELECT 1 FROM rig_sensors").fetchone() is not None


def remove_camera_if_unused(db: sqlite3.Connection, camera_id: int) -> None:
    if not db.execute("SELECT 1 FROM images WHERE camera_id = ?", (camera_id,)).fetchone():
        db.execute(f"DELETE FROM rigs WHERE rig_id = {_RIG_OF_CAMERA}", {"camera": camera_id})
        db.execute("DELETE FROM cameras WHERE camera_id = ?", (camera_id,))


def read_matrix(db: sqlite3.Connection, table: str, image_id: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    rows, columns, data = db.execute(
        f"SELECT rows, cols, data FROM {table} WHERE image_id = ?", (image_id,)
    ).fetchone()
    # The columns of descriptors are counted in bytes.
    return np.frombuffer(data or b"", dtype).reshape(
        rows, columns // (dtype.itemsize if table == "descriptors" else 1)
    )


def add_pairs(db: sqlite3.Connection, rows: Sequence[PairRow]) -> None:
    db.executemany(
        "REPLACE INTO matches (pair_id, rows, cols, data) VALUES (?, ?, 2, ?)",
        ((row.pair_id, len(row.matches) // 8, row.matches) for row in rows),
    )
    db.executemany(
        "INSERT INTO two_view_geometries (pair_id, rows, cols, data, config, F, E, H, qvec, tvec) "
        "VALUES (?, ?, 2, ?, ?, ?, ?, ?, ?, ?)",
        ((row.pair_id, len(row.inliers) // 8, *row[2:]) for row in rows),
    )
