"""The archive: photos and pairs that COLMAP should not see now, kept in `tensight_shelved_` tables for a later run.

An image id stands for one photo's bytes and is never used for others, so an archived pair cannot go stale.
"""

import sqlite3

from tensight.collection import colmap, priors
from tensight.collection.colmap import ID_LIMIT, PAIR_TABLES

PHOTO_ARCHIVE = {
    "tensight_shelved_photos": "image_id INTEGER PRIMARY KEY, name TEXT, digest TEXT, camera TEXT, "
    "camera_group TEXT, model INTEGER, width INTEGER, height INTEGER, params BLOB, prior_focal_length INTEGER, "
    "rows INTEGER, keypoint_cols INTEGER, type INTEGER, descriptor_cols INTEGER, keypoints BLOB, descriptors BLOB"
} | priors.ARCHIVE
PAIR_ARCHIVES = {f"tensight_shelved_{table}": columns for table, columns in PAIR_TABLES.items()}

BOTH_PRESENT = " AND ".join(f"pair_id {sign} {ID_LIMIT} IN (SELECT image_id FROM images)" for sign in "/%")
"""An SQL condition: both photos of a pair are in COLMAP's `images` table."""


def columns_of(db: sqlite3.Connection, table: str) -> str:
    """A table's columns, for SQL. Rows are copied by column name, since a later COLMAP may add columns."""
    return ", ".join(column[1] for column in db.execute(f"PRAGMA main.table_info({table})"))


def move_pairs(db: sqlite3.Connection, condition: str, *, to_archive: bool) -> None:
    """Move the pairs that meet an SQL condition into the archive, or out of it."""
    for table, archive in zip(PAIR_TABLES, PAIR_ARCHIVES, strict=True):
        columns = columns_of(db, archive)
        source, target = (table, archive) if to_archive else (archive, table)
        db.execute(f"REPLACE INTO {target} ({columns}) SELECT {columns} FROM {source} WHERE {condition}")
        db.execute(f"DELETE FROM {source} WHERE {condition}")


def archive_photo(db: sqlite3.Connection, image_id: int) -> None:
    """Move a photo to the archive, or only its prior if its features were removed. The caller moves its pairs.

    Foreign keys are not enforced, so rows in the user's own tables stay, and refer to the photo again when it is back.
    """
    db.execute(
        "INSERT INTO tensight_shelved_photos SELECT image_id, name, digest, camera, camera_group, model, width, "
        "height, params, prior_focal_length, k.rows, k.cols, d.type, d.cols, k.data, d.data FROM images "
        "JOIN tensight_photos USING (image_id) JOIN cameras USING (camera_id) JOIN keypoints k USING (image_id) "
        "JOIN descriptors d USING (image_id) WHERE image_id = ?",
        (image_id,),
    )
    priors.archive(db, image_id)
    (camera_id,) = db.execute("SELECT camera_id FROM images WHERE image_id = ?", (image_id,)).fetchone()
    for table in ("tensight_photos", "tensight_signatures"):
        db.execute(f"DELETE FROM {table} WHERE image_id = ?", (image_id,))
    colmap.remove_image(db, image_id)
    colmap.remove_camera_if_unused(db, camera_id)


def restore_photo(db: sqlite3.Connection, image_id: int, name: str, shared: dict[str, int]) -> None:
    """Move a photo out of the archive. The caller sets its stamp.

    It gets its group's camera from `shared`, or else the camera that it had, with the user's edits.
    """
    row = "FROM tensight_shelved_photos WHERE image_id = ?"
    group, *camera = db.execute(
        f"SELECT camera_group, model, width, height, params, prior_focal_length {row}", (image_id,)
    ).fetchone()
    camera_id = shared.get(group) or colmap.add_camera_row(db, camera)
    if group is not None:
        shared[group] = camera_id
    colmap.add_image_row(db, image_id, name, camera_id)
    for table, columns in (
        ("keypoints", "rows, keypoint_cols, keypoints"),
        ("descriptors", "type, rows, descriptor_cols, descriptors"),
        ("tensight_photos", "'', digest, camera, camera_group"),
    ):
        db.execute(f"INSERT INTO {table} SELECT image_id, {columns} {row}", (image_id,))
    db.execute(f"DELETE {row}", (image_id,))
    priors.restore(db, image_id)
