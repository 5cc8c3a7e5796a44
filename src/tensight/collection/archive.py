"""Photos and pairs that COLMAP should not see now, kept for when they are wanted again.

An image id stands for one photo's bytes and is never used for others, so a shelved pair cannot go stale.
"""

import sqlite3

from tensight.collection import colmap
from tensight.collection.colmap import ID_LIMIT, PAIR_TABLES

PHOTO_SHELF = {
    "tensight_shelved_photos": "image_id INTEGER PRIMARY KEY, name TEXT, digest TEXT, camera TEXT, "
    "camera_group TEXT, model INTEGER, width INTEGER, height INTEGER, params BLOB, prior_focal_length INTEGER, "
    "rows INTEGER, keypoint_cols INTEGER, type INTEGER, descriptor_cols INTEGER, keypoints BLOB, descriptors BLOB"
}
PAIR_SHELVES = {f"tensight_shelved_{table}": columns for table, columns in PAIR_TABLES.items()}

PRESENT = " AND ".join(f"pair_id {sign} {ID_LIMIT} IN (SELECT image_id FROM images)" for sign in "/%")
"""Whether COLMAP sees both photos of a pair."""


def columns_of(db: sqlite3.Connection, table: str) -> str:
    """Rows are copied by the names that we gave, since a later COLMAP may add columns to its own tables."""
    return ", ".join(column[1] for column in db.execute(f"PRAGMA main.table_info({table})"))


def move_pairs(db: sqlite3.Connection, test: str, *, away: bool) -> None:
    for table, shelf in zip(PAIR_TABLES, PAIR_SHELVES, strict=True):
        columns, (source, target) = columns_of(db, shelf), (table, shelf) if away else (shelf, table)
        db.execute(f"REPLACE INTO {target} ({columns}) SELECT {columns} FROM {source} WHERE {test}")
        db.execute(f"DELETE FROM {source} WHERE {test}")


def put_away(db: sqlite3.Connection, image_id: int) -> None:
    """A photo whose features another program removed is only dropped. Its pairs are left to the caller."""
    db.execute(
        "INSERT INTO tensight_shelved_photos SELECT image_id, name, digest, camera, camera_group, model, width, "
        "height, params, prior_focal_length, k.rows, k.cols, d.type, d.cols, k.data, d.data FROM images "
        "JOIN tensight_photos USING (image_id) JOIN cameras USING (camera_id) JOIN keypoints k USING (image_id) "
        "JOIN descriptors d USING (image_id) WHERE image_id = ?",
        (image_id,),
    )
    colmap.remove_image(db, image_id)


def bring_back(db: sqlite3.Connection, image_id: int, name: str, shared: dict[str, int]) -> None:
    """With no stamp yet. Its camera is its group's in `shared`, or else as it was, with the user's edits."""
    row = "FROM tensight_shelved_photos WHERE image_id = ?"
    group, *camera = db.execute(
        f"SELECT camera_group, model, width, height, params, prior_focal_length {row}", (image_id,)
    ).fetchone()
    camera_id = shared.get(group) or colmap.add_camera_row(db, camera)
    if group is not None:
        shared[group] = camera_id
    colmap.name_image(db, image_id, name, camera_id)
    for table, columns in (
        ("keypoints", "rows, keypoint_cols, keypoints"),
        ("descriptors", "type, rows, descriptor_cols, descriptors"),
        ("tensight_photos", "'', digest, camera, camera_group"),
    ):
        db.execute(f"INSERT INTO {table} SELECT image_id, {columns} {row}", (image_id,))
    db.execute(f"DELETE {row}", (image_id,))
