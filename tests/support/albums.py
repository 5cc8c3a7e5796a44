"""Folders of photos, and reading the databases made from them."""

import sqlite3
from contextlib import closing
from functools import cache

import numpy as np
from PIL import ExifTags, Image
from PIL.ExifTags import GPS
from skimage import data

LIMIT = 2**31 - 1
STEP = 40
SIZE = (240, 180)


@cache
def _scene():
    return Image.fromarray(data.stereo_motorcycle()[0])


def view(number):
    """Photo n shows the scene from `STEP` * n pixels on, so near numbers overlap."""
    return _scene().crop((STEP * number, 150, STEP * number + SIZE[0], 150 + SIZE[1]))


def album(folder, count=4):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        view(number).save(folder / f"{number}.png")
    return folder


def query(output, sql):
    with closing(sqlite3.connect(output / "database.db")) as db, db:
        return db.execute(sql).fetchall()


def contents(output):
    """Every row of every table."""
    assert query(output, "PRAGMA integrity_check") == [("ok",)]
    assert query(output, "PRAGMA foreign_key_check") == []
    tables = query(output, "SELECT name FROM sqlite_master WHERE type = 'table'")
    return {table: sorted(query(output, f"SELECT * FROM {table}"), key=repr) for (table,) in tables}


def keypoints(output):
    rows = query(output, "SELECT name, data FROM images JOIN keypoints USING (image_id)")
    return {name: np.frombuffer(blob, np.float32).reshape(-1, 4) for name, blob in rows}


def pairs(output, table="two_view_geometries"):
    """Each pair's matches, by the names in order, whatever the ids."""
    names, found = dict(query(output, "SELECT image_id, name FROM images")), {}
    for pair_id, blob in query(output, f"SELECT pair_id, data FROM {table}"):
        both = names[pair_id // LIMIT], names[pair_id % LIMIT]
        found[tuple(sorted(both))] = np.frombuffer(blob, np.uint32).reshape(-1, 2)[:, np.argsort(both)]
    return found


def assert_alike(output, other):
    """The same but for the ids."""
    for read in (keypoints, pairs, lambda folder: pairs(folder, "matches")):
        np.testing.assert_equal(read(output), read(other))


def with_gps(path, number, seconds):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.GPSInfo).update({
        GPS.GPSLatitudeRef: "S", GPS.GPSLatitude: (33, 30, seconds), GPS.GPSLongitudeRef: "W",
        GPS.GPSLongitude: (70, 15, 0), GPS.GPSAltitudeRef: b"\1", GPS.GPSAltitude: 12.5,
    })  # fmt: skip
    view(number).save(path, exif=exif)
