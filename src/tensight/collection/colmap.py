"""COLMAP's database: its tables, and rows in its conventions."""

import sqlite3
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensight.collection.cameras import CameraGuess

VERSION = 4_02_01_00
"""The version of COLMAP's schema, which it keeps in SQLite's `user_version`."""
ID_LIMIT = 2**31 - 1
"""A pair's id is the lower image id times this, plus the higher."""

# Values of COLMAP's enums: a sensor type, a camera model, descriptor types, and two-view configurations.
_CAMERA_SENSOR = 0
_SIMPLE_RADIAL = 2
_SIFT, _OTHER_FEATURES = 0, -1
_DEGENERATE, _UNCALIBRATED = 1, 3

_AUTO_KEY = "INTEGER PRIMARY KEY AUTOINCREMENT NOT NULL"
_KEY = "INTEGER PRIMARY KEY NOT NULL"
_INT = "INTEGER NOT NULL"
_MATRIX = f"rows {_INT}, cols {_INT}, data BLOB"
_OF_IMAGE = f"image_id {_KEY} REFERENCES images(image_id) ON DELETE CASCADE"
_OF_RIG = f"rig_id {_INT} REFERENCES rigs(rig_id) ON DELETE CASCADE"

# COLMAP's tools may renumber frames and rigs, so these are found through the camera or the image.
_RIG_OF_CAMERA = (
    f"(SELECT rig_id FROM rigs WHERE ref_sensor_id = :camera AND ref_sensor_type = {_CAMERA_SENSOR})"
)
_DATA = f"data_id = :image AND sensor_type = {_CAMERA_SENSOR}"
_PRIOR = f"corr_data_id = :image AND corr_sensor_type = {_CAMERA_SENSOR}"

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
    "pose_priors": f"pose_prior_id {_KEY}, corr_data_id {_INT}, corr_sensor_id {_INT}, corr_sensor_type {_INT}, "
    f"position BLOB, position_covariance BLOB, gravity BLOB, coordinate_system {_INT}",
    "keypoints": f"{_OF_IMAGE}, {_MATRIX}",
    "descriptors": f"{_OF_IMAGE}, type {_INT}, {_MATRIX}",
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
    "pose_prior_data_assignment": "pose_priors(corr_data_id, corr_sensor_id, corr_sensor_type)",
}


class PairRow(NamedTuple):
    pair_id: int
    matches: bytes
    """Pairs of uint32 keypoint numbers."""
    inliers: bytes
    fundamental: bytes | None
    """Nine float64, row by row."""


def pair_ids(pairs: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.asarray(pairs.min(axis=1) * ID_LIMIT + pairs.max(axis=1))


def add_camera(db: sqlite3.Connection, camera: CameraGuess) -> int:
    parameters = np.array([camera.focal, camera.width / 2, camera.height / 2, 0.0]).tobytes()
    return add_camera_row(db, (_SIMPLE_RADIAL, camera.width, camera.height, parameters, camera.is_known))


def add_camera_row(db: sqlite3.Connection, row: Sequence[Any]) -> int:
    """Add a camera, and a rig that holds only it. Returns the camera's id."""
    number = db.execute("INSERT INTO cameras VALUES (NULL, ?, ?, ?, ?, ?)", row).lastrowid or 0
    db.execute("INSERT INTO rigs VALUES (NULL, ?, ?)", (number, _CAMERA_SENSOR))
    return number


def add_image_row(db: sqlite3.Connection, image_id: int | None, name: str, camera_id: int) -> int:
    """Add an image without features, and a frame that holds only it. Returns its id: the next free one for None."""
    image_id = db.execute("INSERT INTO images VALUES (?, ?, ?)", (image_id, name, camera_id)).lastrowid or 0
    frame = db.execute(f"INSERT INTO frames VALUES (NULL, {_RIG_OF_CAMERA})", {"camera": camera_id}).lastrowid
    db.execute("INSERT INTO frame_data VALUES (?, ?, ?, ?)", (frame, image_id, camera_id, _CAMERA_SENSOR))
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
        "INSERT INTO descriptors VALUES (?, ?, ?, ?, ?)", (image_id, kind, *shape, descriptors.tobytes())
    )
    return image_id


def set_camera(db: sqlite3.Connection, image_id: int, camera_id: int) -> None:
    for change in (
        "images SET camera_id = :camera WHERE image_id = :image",
        f"frames SET rig_id = {_RIG_OF_CAMERA} WHERE frame_id IN (SELECT frame_id FROM frame_data WHERE {_DATA})",
        f"frame_data SET sensor_id = :camera WHERE {_DATA}",
        f"pose_priors SET corr_sensor_id = :camera WHERE {_PRIOR}",
    ):
        db.execute(f"UPDATE {change}", {"camera": camera_id, "image": image_id})


def remove_image(db: sqlite3.Connection, image_id: int) -> None:
    """The caller removes its pairs and its camera."""
    for rows in (
        f"frames WHERE frame_id IN (SELECT frame_id FROM frame_data WHERE {_DATA})",
        f"pose_priors WHERE {_PRIOR}",
        "images WHERE image_id = :image",
    ):
        db.execute(f"DELETE FROM {rows}", {"image": image_id})


def has_rigs(db: sqlite3.Connection) -> bool:
    """Whether another program joined cameras into a rig, whose frames hold several images."""
    return db.execute("SELECT 1 FROM rig_sensors").fetchone() is not None


def remove_unused_cameras(db: sqlite3.Connection) -> None:
    db.execute("DELETE FROM cameras WHERE camera_id NOT IN (SELECT camera_id FROM images)")
    db.execute("DELETE FROM rigs WHERE rig_id NOT IN (SELECT rig_id FROM frames)")


def read_matrix(db: sqlite3.Connection, table: str, image_id: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    rows, data = db.execute(f"SELECT rows, data FROM {table} WHERE image_id = ?", (image_id,)).fetchone()
    return np.frombuffer(data, dtype).reshape(rows, -1) if rows else np.empty((0, 0), dtype)


def add_pairs(db: sqlite3.Connection, rows: Sequence[PairRow]) -> None:
    db.executemany(
        "REPLACE INTO matches VALUES (?, ?, 2, ?)",
        ((row.pair_id, len(row.matches) // 8, row.matches) for row in rows),
    )
    db.executemany(
        "INSERT INTO two_view_geometries (pair_id, rows, cols, data, config, F) VALUES (?, ?, 2, ?, ?, ?)",
        (
            (pair_id, len(inliers) // 8, inliers, _UNCALIBRATED if matrix else _DEGENERATE, matrix)
            for pair_id, _, inliers, matrix in rows
        ),
    )
