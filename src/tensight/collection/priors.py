"""Pose priors: a photo's position from EXIF, and COLMAP's table of them.

A new database has the table as COLMAP 3.11 to 3.13 do, since those cannot open the later layout. COLMAP 4 converts it
on opening, so every statement here serves both.
"""

import json
import math
import sqlite3
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags

Position: TypeAlias = tuple[float, float, float]
"""Latitude and longitude in degrees, and altitude in metres."""

TABLE = {
    "pose_priors": "image_id INTEGER PRIMARY KEY NOT NULL REFERENCES images(image_id) ON DELETE CASCADE, "
    "position BLOB, coordinate_system INTEGER NOT NULL, position_covariance BLOB"
}
ARCHIVE = {
    "tensight_shelved_pose_priors": "image_id INTEGER PRIMARY KEY, position BLOB, coordinate_system INTEGER, "
    "position_covariance BLOB, gravity BLOB"
}
_WGS84, CAMERA_SENSOR = 0, 0  # values of COLMAP's enums
_EARTH_RADIUS = 6_371_000.0


def gps_position(tags: dict[int, Any]) -> Position | None:
    """From the tags of EXIF's GPS directory. As in COLMAP, it takes all three coordinates."""
    names = ExifTags.GPS
    try:
        latitude, longitude = (
            float(np.dot([float(part) for part in tags[tag]], [1, 1 / 60, 1 / 3600]))
            for tag in (names.GPSLatitude, names.GPSLongitude)
        )
        altitude = float(tags[names.GPSAltitude])
    except (KeyError, TypeError, ValueError):  # a tag is missing or malformed
        return None
    # A receiver without a fix writes zeros, or the status "V" for void.
    has_fix = bool(latitude or longitude) and tags.get(names.GPSStatus) != "V"
    if not (has_fix and abs(latitude) <= 90 and abs(longitude) <= 180 and math.isfinite(altitude)):
        return None
    return (
        -latitude if tags.get(names.GPSLatitudeRef) == "S" else latitude,
        -longitude if tags.get(names.GPSLongitudeRef) == "W" else longitude,
        -altitude if tags.get(names.GPSAltitudeRef) in (1, b"\1") else altitude,
    )


def _has_sensors(db: sqlite3.Connection) -> bool:
    """Whether the table has the layout of COLMAP 4."""
    return "corr_data_id" in (column[1] for column in db.execute("PRAGMA main.table_info(pose_priors)"))


def _rows(db: sqlite3.Connection) -> str:
    """For SQL: the photos' priors, in the archive's columns."""
    values, table = "position, coordinate_system, position_covariance", "pose_priors"
    if _has_sensors(db):
        of_cameras = f"{table} WHERE corr_sensor_type = {CAMERA_SENSOR}"
        return f"(SELECT corr_data_id AS image_id, {values}, gravity FROM {of_cameras})"
    return f"(SELECT image_id, {values}, NULL AS gravity FROM {table})"


def _insert(db: sqlite3.Connection, rows: str, values: Sequence[Any] = ()) -> None:
    """`rows` is SQL with the archive's columns. A photo that has a prior keeps it."""
    source = f"FROM {rows} JOIN main.images USING (image_id)"
    if _has_sensors(db):
        columns = (
            "corr_data_id, corr_sensor_id, corr_sensor_type, position, coordinate_system, position_covariance"
        )
        selected = (
            f"image_id, camera_id, {CAMERA_SENSOR}, position, coordinate_system, position_covariance, gravity"
        )
        db.execute(
            f"INSERT OR IGNORE INTO main.pose_priors ({columns}, gravity) SELECT {selected} {source}", values
        )
    else:
        columns = "image_id, position, coordinate_system, position_covariance"
        db.execute(f"INSERT OR IGNORE INTO main.pose_priors ({columns}) SELECT {columns} {source}", values)


def add(db: sqlite3.Connection, image_id: int, position: Position) -> None:
    row = (
        f"? AS image_id, ? AS position, {_WGS84} AS coordinate_system, ? AS position_covariance, ? AS gravity"
    )
    unknown = (np.full(count, np.nan).tobytes() for count in (9, 3))
    _insert(db, f"(SELECT {row})", (image_id, np.array(position).tobytes(), *unknown))


def _of_photo(db: sqlite3.Connection) -> str:
    return f"corr_data_id = ? AND corr_sensor_type = {CAMERA_SENSOR}" if _has_sensors(db) else "image_id = ?"


def archive(db: sqlite3.Connection, image_id: int) -> None:
    db.execute(
        f"REPLACE INTO tensight_shelved_pose_priors SELECT * FROM {_rows(db)} WHERE image_id = ?", (image_id,)
    )
    db.execute(f"DELETE FROM pose_priors WHERE {_of_photo(db)}", (image_id,))


def restore(db: sqlite3.Connection, image_id: int) -> None:
    own = "tensight_shelved_pose_priors WHERE image_id = ?"
    _insert(db, f"(SELECT * FROM {own})", (image_id,))
    db.execute(f"DELETE FROM {own}", (image_id,))


def set_camera(db: sqlite3.Connection, image_id: int, camera_id: int) -> None:
    if _has_sensors(db):
        db.execute(f"UPDATE pose_priors SET corr_sensor_id = ? WHERE {_of_photo(db)}", (camera_id, image_id))


def copy_from(db: sqlite3.Connection, schema: str) -> None:
    """Replace the table by that of an attached database, with its layout, so that no column is lost."""
    db.execute("DROP TABLE main.pose_priors")
    definitions = f"SELECT sql FROM {schema}.sqlite_master WHERE tbl_name = 'pose_priors' AND sql IS NOT NULL"
    for (definition,) in db.execute(f"{definitions} ORDER BY type DESC").fetchall():
        db.execute(definition)
    db.execute(f"INSERT INTO main.pose_priors SELECT * FROM {schema}.pose_priors")


def positions(db: sqlite3.Connection, image_ids: Sequence[int]) -> NDArray[np.float64]:
    """(photos, 3), in metres or in the user's own unit; NaN without a prior. GPS's altitude is poor, and is ignored."""
    found = np.full((len(image_ids), 3), np.nan)
    listed = f"json_each(?) JOIN {_rows(db)} ON image_id = value WHERE length(position) = 24"
    rows = db.execute(
        f"SELECT key, position, coordinate_system FROM {listed}", (json.dumps(list(image_ids)),)
    )
    for number, blob, system in rows:
        found[number] = position = np.frombuffer(blob)
        if system == _WGS84:
            (north, east), (cos_north, cos_east) = np.sin(angles := np.radians(position[:2])), np.cos(angles)
            found[number] = _EARTH_RADIUS * np.array([cos_north * cos_east, cos_north * east, north])
    return found
