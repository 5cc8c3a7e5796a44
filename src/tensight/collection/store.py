"""The database of a run: COLMAP's tables, and our records of what they were made from.

Both are in one file, so one transaction keeps them in step.
"""

import json
import sqlite3
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensight.collection import archive, colmap, priors
from tensight.collection.blocks import PairBlock
from tensight.collection.cameras import CameraGuess, camera_groups
from tensight.collection.changes import FolderChanges, KnownPhoto
from tensight.collection.colmap import ID_LIMIT, PAIR_TABLES, PairRow, pair_ids
from tensight.collection.extraction import ExtractedPhoto, descriptor_type
from tensight.collection.folder import FolderEntry
from tensight.collection.pairs import Pairs
from tensight.collection.settings import Settings

FORMAT = 2
APPLICATION_ID = int.from_bytes(b"tsgt")

_CAMERA = "model, width, height, params"
_OF_IMAGE = "image_id INTEGER PRIMARY KEY REFERENCES images(image_id) ON DELETE CASCADE"
_RECORDS = {
    "tensight_photos": f"{_OF_IMAGE}, stamp TEXT NOT NULL, digest TEXT NOT NULL, camera TEXT NOT NULL, "
    "camera_group TEXT",
    "tensight_signatures": f"{_OF_IMAGE}, model TEXT NOT NULL, data BLOB NOT NULL",
}
_PHOTO_TABLES = colmap.PHOTO_TABLES | _RECORDS | archive.PHOTO_ARCHIVE
_INDEXES = {
    # It tells which pairs are done without reading their matches.
    "tensight_pairs": "two_view_geometries(pair_id, rows)",
    # Without these, SQLite reads a whole table for each camera, rig or frame that is deleted.
    "tensight_camera_images": "images(camera_id)",
    "tensight_rig_frames": "frames(rig_id)",
    "tensight_frame_data": "frame_data(frame_id)",
}


class StoredPhoto(NamedTuple):
    image_id: int
    stamp: str | None
    """None, like the digest, for an image that another program added."""
    digest: str | None
    keypoints: int | None
    """None if another program removed its features or its camera."""


class PairTotals(NamedTuple):
    pairs: int
    verified: int
    unmatched: list[str]


def create(db: sqlite3.Connection, settings: Settings) -> None:
    db.execute(f"PRAGMA user_version = {colmap.VERSION}")
    own = {"tensight": "format INTEGER NOT NULL, settings TEXT NOT NULL"}
    for table, columns in (_PHOTO_TABLES | PAIR_TABLES | archive.PAIR_ARCHIVES | own).items():
        db.execute(f"CREATE TABLE {table} ({columns})")
    for index, columns in colmap.UNIQUE_INDEXES.items():
        db.execute(f"CREATE UNIQUE INDEX {index} ON {columns}")
    for index, columns in _INDEXES.items():
        db.execute(f"CREATE INDEX {index} ON {columns}")
    db.execute("INSERT INTO tensight VALUES (?, ?)", (FORMAT, json.dumps(settings.as_stored())))


def copy_photos(db: sqlite3.Connection, schema: str) -> None:
    """Everything but the pairs, from an attached database. Its counters come too, so that no id is used again."""
    priors.copy_from(db, schema)
    present = {name for (name,) in db.execute(f"SELECT name FROM {schema}.sqlite_master")}
    for table in (*_PHOTO_TABLES, "sqlite_sequence"):
        if table in present and table not in priors.TABLE:
            columns = archive.columns_of(db, table)
            db.execute(f"DELETE FROM main.{table}")
            db.execute(f"INSERT INTO main.{table} SELECT {columns} FROM {schema}.{table}")
    # Photos that were stored in an earlier format still need its upgrade.
    db.execute(f"UPDATE main.tensight SET format = (SELECT format FROM {schema}.tensight)")


class Store:
    """The queries and updates of a run. The caller begins and commits the transactions."""

    def __init__(self, db: sqlite3.Connection, settings: Settings) -> None:
        self._db, self._settings = db, settings

    def is_format_1(self) -> bool:
        return bool(self._db.execute("SELECT format = 1 FROM tensight").fetchone()[0])

    def upgrade(self, positions: Mapping[int, priors.Position]) -> None:
        """From format 1, which had no priors from GPS and no archive for them."""
        for table, columns in priors.ARCHIVE.items():
            self._db.execute(f"CREATE TABLE IF NOT EXISTS {table} ({columns})")
        for image_id, position in positions.items():
            priors.add(self._db, image_id, position)
        self._db.execute("UPDATE tensight SET format = ?", (FORMAT,))

    def positions(self, image_ids: Sequence[int]) -> NDArray[np.float64]:
        return priors.positions(self._db, image_ids)

    def _camera_row(self, guess: CameraGuess) -> tuple[Any, ...]:
        return colmap.camera_row(guess.camera(self._settings), guess.is_known)

    def photos(self) -> dict[str, StoredPhoto]:
        rows = self._db.execute(
            "SELECT name, image_id, stamp, digest, "
            "CASE WHEN model NOT NULL THEN min(keypoints.rows, descriptors.rows) END FROM images "
            "LEFT JOIN tensight_photos USING (image_id) LEFT JOIN keypoints USING (image_id) "
            "LEFT JOIN descriptors USING (image_id) LEFT JOIN cameras USING (camera_id)"
        )
        return {name: StoredPhoto(*fields) for name, *fields in rows}

    def descriptor_bytes(self) -> int:
        """The largest size of one photo's descriptors."""
        return int(self._db.execute("SELECT coalesce(max(rows * cols), 0) FROM descriptors").fetchone()[0])

    def archived_photos(self) -> list[KnownPhoto]:
        rows = self._db.execute("SELECT image_id, name, digest FROM tensight_shelved_photos")
        return [KnownPhoto(*row) for row in rows]

    def _check_no_rigs(self) -> None:
        if colmap.has_rigs(self._db):
            raise ValueError(
                "the database has a rig of several cameras, so its photos and cameras cannot change; "
                "choose another output"
            )

    def apply(self, changes: FolderChanges) -> None:
        db = self._db
        if changes.removed or changes.restored:
            self._check_no_rigs()
        for image_id in changes.removed:
            archive.archive_photo(db, image_id)
        if changes.removed:
            archive.move_pairs(db, f"NOT ({archive.BOTH_PRESENT})", to_archive=True)
        for prefix in ("/", ""):  # first to temporary names, since two photos may have swapped theirs
            names = ((prefix + entry.name, image_id) for image_id, entry in changes.renamed.items())
            db.executemany("UPDATE images SET name = ? WHERE image_id = ?", names)
        grouped = "SELECT camera_group, camera_id FROM images JOIN tensight_photos USING (image_id)"
        shared = {group: camera_id for group, camera_id in db.execute(grouped) if group is not None}
        for image_id, entry in changes.restored.items():
            archive.restore_photo(db, image_id, entry.name, shared)
        for image_id, entry in (changes.touched | changes.renamed | changes.restored).items():
            db.execute("UPDATE tensight_photos SET stamp = ? WHERE image_id = ?", (entry.stamp, image_id))

    def add(self, entry: FolderEntry, photo: ExtractedPhoto) -> None:
        """Add a photo. It has a camera of its own until `share_cameras`."""
        self._check_no_rigs()
        camera_id = colmap.add_camera_row(self._db, self._camera_row(photo.camera))
        image_id = colmap.add_image(self._db, entry.name, camera_id, photo.keypoints, photo.descriptors)
        row = image_id, entry.stamp, photo.digest, json.dumps(photo.camera._asdict())
        self._db.execute("INSERT INTO tensight_photos VALUES (?, ?, ?, ?, NULL)", row)
        if photo.position is not None:
            priors.add(self._db, image_id, photo.position)

    def share_cameras(self, sharing: str) -> None:
        """A photo whose group stays the same keeps its camera, which the user may have calibrated."""
        db = self._db
        rows = db.execute(
            "SELECT name, image_id, camera_id, camera_group, camera FROM images JOIN tensight_photos "
            "USING (image_id) ORDER BY image_id"
        ).fetchall()
        cameras = {row[0]: CameraGuess(**json.loads(row[-1])) for row in rows}
        wanted = camera_groups(cameras, sharing)
        shared = {group: camera_id for _, _, camera_id, group, _ in rows if group is not None}
        for name, image_id, camera_id, earlier, _ in rows:
            if (group := wanted[name]) == earlier:
                continue
            self._check_no_rigs()
            guessed, former = self._camera_row(cameras[name]), camera_id
            if group not in shared and earlier is not None:
                camera_id = colmap.add_camera_row(db, guessed)
            colmap.set_camera(
                db, image_id, camera_id if group is None else shared.setdefault(group, camera_id)
            )
            db.execute("UPDATE tensight_photos SET camera_group = ? WHERE image_id = ?", (group, image_id))
            # One that the user has edited stays in the table, even if no photo has it now.
            stored = db.execute(
                f"SELECT {_CAMERA}, prior_focal_length FROM cameras WHERE camera_id = ?", (former,)
            )
            if stored.fetchone() == guessed:
                colmap.remove_camera_if_unused(db, former)

    def global_descriptors(self, model: str) -> dict[int, NDArray[np.float32]]:
        rows = self._db.execute("SELECT image_id, data FROM tensight_signatures WHERE model = ?", (model,))
        return {image_id: np.frombuffer(data, np.float32) for image_id, data in rows}

    def add_global_descriptor(self, image_id: int, model: str, descriptor: NDArray[np.float32]) -> None:
        row = image_id, model, descriptor.tobytes()
        self._db.execute("INSERT OR REPLACE INTO tensight_signatures VALUES (?, ?, ?)", row)

    def select_pairs(self, pairs: Pairs | None) -> int:
        """Show COLMAP only these pairs, or with None all, and archive the rest. Returns how many are done."""
        db, wanted = self._db, archive.BOTH_PRESENT if pairs is None else "pair_id IN temp.wanted"
        if pairs is not None:
            db.execute("CREATE TEMP TABLE wanted (pair_id INTEGER PRIMARY KEY)")
            db.executemany("INSERT INTO wanted VALUES (?)", zip(pair_ids(pairs).tolist()))
        archive.move_pairs(db, f"NOT ({wanted})", to_archive=True)
        archive.move_pairs(db, wanted, to_archive=False)
        return int(db.execute("SELECT count(*) FROM two_view_geometries").fetchone()[0])

    def load_block(self, pairs: Pairs) -> PairBlock | None:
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
        rows = self._db.execute(
            f"SELECT json_extract(camera, '$.width'), json_extract(camera, '$.height'), prior_focal_length, {_CAMERA} "
            "FROM tensight_photos JOIN images USING (image_id) JOIN cameras USING (camera_id) "
            "WHERE image_id IN (SELECT value FROM json_each(?)) ORDER BY image_id",
            (json.dumps(ids.tolist()),),
        ).fetchall()
        known = {camera: colmap.as_camera(*camera) for camera in {row[3:] for row in rows if row[2]}}
        sizes, cameras = [row[:2] for row in rows], [known[row[3:]] if row[2] else None for row in rows]
        return PairBlock(
            pairs, ids, read("keypoints", np.dtype(np.float32)), read("descriptors", dtype), sizes, cameras
        )

    def add_pairs(self, rows: Sequence[PairRow]) -> None:
        colmap.add_pairs(self._db, rows)

    def totals(self) -> PairTotals:
        pairs = "two_view_geometries INDEXED BY tensight_pairs"
        counts = self._db.execute(f"SELECT count(*), count(nullif(rows, 0)) FROM {pairs}").fetchone()
        sides = (f"SELECT pair_id {sign} {ID_LIMIT} FROM {pairs} WHERE rows > 0" for sign in "/%")
        alone = self._db.execute(f"SELECT name FROM images WHERE image_id NOT IN ({' UNION '.join(sides)})")
        return PairTotals(counts[0], counts[1], [name for (name,) in alone])
