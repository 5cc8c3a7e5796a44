"""The database of a run: COLMAP's tables, and our records of what they were made from.

Both are in one file, so one transaction keeps them in step.
"""

import json
import sqlite3
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensight.collection import colmap
from tensight.collection.cameras import Camera, groups
from tensight.collection.colmap import ID_LIMIT, PAIR_TABLES, PairRow, pair_ids
from tensight.collection.extraction import Extracted, descriptor_type
from tensight.collection.folder import Entry
from tensight.collection.matching import Block
from tensight.collection.pairs import Pairs
from tensight.collection.recipe import Settings

FORMAT = 1
APPLICATION_ID = int.from_bytes(b"tsgt")

PHOTO_TABLES = colmap.PHOTO_TABLES | {
    "tensight_photos": "image_id INTEGER PRIMARY KEY REFERENCES images(image_id) ON DELETE CASCADE, "
    "stamp TEXT NOT NULL, digest TEXT NOT NULL, camera TEXT NOT NULL, camera_group TEXT",
    "tensight_signatures": "image_id INTEGER PRIMARY KEY REFERENCES images(image_id) ON DELETE CASCADE, "
    "model TEXT NOT NULL, data BLOB NOT NULL",
}
_SHELVES = {table: f"tensight_shelved_{table}" for table in PAIR_TABLES}


class Stored(NamedTuple):
    image_id: int
    stamp: str | None
    """None, like the digest, for an image that another program added."""
    digest: str | None
    keypoints: int | None
    """None if another program removed its features."""


class Totals(NamedTuple):
    pairs: int
    verified: int
    unmatched: list[str]


def columns_of(db: sqlite3.Connection, table: str) -> str:
    """Rows are copied by the names that we gave, since a later COLMAP may add columns to its own tables."""
    return ", ".join(column[1] for column in db.execute(f"PRAGMA main.table_info({table})"))


def create(db: sqlite3.Connection, settings: Settings) -> None:
    db.execute(f"PRAGMA user_version = {colmap.VERSION}")
    shelves = {shelf: PAIR_TABLES[table] for table, shelf in _SHELVES.items()}
    own = {"tensight": "format INTEGER NOT NULL, settings TEXT NOT NULL"}
    for table, columns in (PHOTO_TABLES | PAIR_TABLES | shelves | own).items():
        db.execute(f"CREATE TABLE {table} ({columns})")
    for index, columns in colmap.UNIQUE_INDEXES.items():
        db.execute(f"CREATE UNIQUE INDEX {index} ON {columns}")
    # It tells which pairs are done without reading their matches.
    db.execute("CREATE INDEX tensight_pairs ON two_view_geometries(pair_id, rows)")
    db.execute("INSERT INTO tensight VALUES (?, ?)", (FORMAT, json.dumps(settings._asdict())))


class Store:
    """The caller makes the transactions."""

    def __init__(self, db: sqlite3.Connection, settings: Settings) -> None:
        self._db, self._settings = db, settings

    def photos(self) -> dict[str, Stored]:
        rows = self._db.execute(
            "SELECT name, image_id, stamp, digest, min(keypoints.rows, descriptors.rows) FROM images "
            "LEFT JOIN tensight_photos USING (image_id) LEFT JOIN keypoints USING (image_id) "
            "LEFT JOIN descriptors USING (image_id)"
        )
        return {name: Stored(*fields) for name, *fields in rows}

    def descriptor_bytes(self) -> int:
        """The most that a photo has."""
        return int(self._db.execute("SELECT coalesce(max(rows * cols), 0) FROM descriptors").fetchone()[0])

    def restamp(self, image_id: int, stamp: str) -> None:
        self._db.execute("UPDATE tensight_photos SET stamp = ? WHERE image_id = ?", (stamp, image_id))

    def remove(self, image_id: int) -> None:
        partners = f"SELECT min(image_id, :id) * {ID_LIMIT} + max(image_id, :id) FROM images"
        for table in (*PAIR_TABLES, *_SHELVES.values()):
            self._db.execute(f"DELETE FROM {table} WHERE pair_id IN ({partners})", {"id": image_id})
        colmap.remove_image(self._db, image_id)

    def put(self, entry: Entry, image_id: int | None, photo: Extracted) -> None:
        """Add a photo, or replace the one with this id. It has a camera of its own until `share_cameras`."""
        if image_id is not None:
            self.remove(image_id)
        camera_id = colmap.add_camera(self._db, photo.camera)
        image_id = colmap.add_image(
            self._db, image_id, entry.name, camera_id, photo.keypoints, photo.descriptors
        )
        row = image_id, entry.stamp, photo.digest, json.dumps(photo.camera._asdict())
        self._db.execute("INSERT INTO tensight_photos VALUES (?, ?, ?, ?, NULL)", row)

    def share_cameras(self, sharing: str) -> None:
        """A photo whose group stays the same keeps its camera, which the user may have calibrated."""
        db = self._db
        rows = db.execute(
            "SELECT name, image_id, camera_id, camera_group, camera FROM images JOIN tensight_photos "
            "USING (image_id) ORDER BY image_id"
        ).fetchall()
        cameras = {row[0]: Camera(**json.loads(row[-1])) for row in rows}
        wanted = groups(cameras, sharing)
        shared = {group: camera_id for _, _, camera_id, group, _ in rows if group is not None}
        for name, image_id, camera_id, earlier, _ in rows:
            if (group := wanted[name]) == earlier:
                continue
            if group not in shared and earlier is not None:
                camera_id = colmap.add_camera(db, cameras[name])
            colmap.set_camera(
                db, image_id, camera_id if group is None else shared.setdefault(group, camera_id)
            )
            db.execute("UPDATE tensight_photos SET camera_group = ? WHERE image_id = ?", (group, image_id))
        colmap.remove_unused_cameras(db)

    def signatures(self, model: str) -> dict[int, NDArray[np.float32]]:
        rows = self._db.execute("SELECT image_id, data FROM tensight_signatures WHERE model = ?", (model,))
        return {image_id: np.frombuffer(data, np.float32) for image_id, data in rows}

    def sign(self, image_id: int, model: str, signature: NDArray[np.float32]) -> None:
        row = image_id, model, signature.tobytes()
        self._db.execute("INSERT OR REPLACE INTO tensight_signatures VALUES (?, ?, ?)", row)

    def choose(self, pairs: Pairs | None) -> int:
        """Show COLMAP only these pairs, or with None all, and shelve the rest. Returns how many are done."""
        db, wanted = self._db, "TRUE" if pairs is None else "pair_id IN temp.wanted"
        if pairs is not None:
            db.execute("CREATE TEMP TABLE wanted (pair_id INTEGER PRIMARY KEY)")
            db.executemany("INSERT INTO wanted VALUES (?)", zip(pair_ids(pairs).tolist()))
        for table, shelf in _SHELVES.items():
            columns = columns_of(db, shelf)
            for source, target, test in ((table, shelf, f"NOT {wanted}"), (shelf, table, wanted)):
                db.execute(f"REPLACE INTO {target} ({columns}) SELECT {columns} FROM {source} WHERE {test}")
                db.execute(f"DELETE FROM {source} WHERE {test}")
        return int(db.execute("SELECT count(*) FROM two_view_geometries").fetchone()[0])

    def block(self, pairs: Pairs) -> Block | None:
        """Those of the pairs that are not done, with their photos' features."""
        wanted = pair_ids(pairs)
        done = self._db.execute(
            "SELECT pair_id FROM two_view_geometries INDEXED BY tensight_pairs "
            "WHERE pair_id IN (SELECT value FROM json_each(?))",
            (json.dumps(wanted.tolist()),),
        )
        pairs = pairs[~np.isin(wanted, [pair_id for (pair_id,) in done])]
        if not len(pairs):
            return None
        ids = np.unique(pairs)

        def read(table: str, dtype: Any) -> list[NDArray[Any]]:
            return [colmap.read_matrix(self._db, table, image_id, dtype) for image_id in ids.tolist()]

        dtype = descriptor_type(self._settings.extractor)
        return Block(pairs, ids, read("keypoints", np.float32), read("descriptors", dtype))

    def add_pairs(self, rows: Sequence[PairRow]) -> None:
        colmap.add_pairs(self._db, rows)

    def totals(self) -> Totals:
        pairs = "two_view_geometries INDEXED BY tensight_pairs"
        counts = self._db.execute(f"SELECT count(*), count(nullif(rows, 0)) FROM {pairs}").fetchone()
        sides = (f"SELECT pair_id {sign} {ID_LIMIT} FROM {pairs} WHERE rows > 0" for sign in "/%")
        alone = self._db.execute(f"SELECT name FROM images WHERE image_id NOT IN ({' UNION '.join(sides)})")
        return Totals(counts[0], counts[1], [name for (name,) in alone])
