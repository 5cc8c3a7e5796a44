"""The last stage: COLMAP's mapper, and keeping its results without replacing anyone else's.

A record beside the results has the digest of each file that we wrote, and of the rows that the model was made from.
"""

import hashlib
import json
import shutil
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from tensight.backends import get_device
from tensight.collection import colmap, exporting, pycolmap_process
from tensight.collection.folder import MAP_OUTPUTS, FolderEntry, PhotoBytes, natural_key
from tensight.collection.reconstruction import Reconstruction, read_model, write_colours
from tensight.collection.summary import MapSummary, Progress, Skipped

_SPARSE, _PLY, _PICTURE = MAP_OUTPUTS
_RECORD, _SCRATCH = ".tensight-map.json", ".tensight-map-"


def _digests(folder: Path) -> dict[str, str]:
    paths = (path for name in MAP_OUTPUTS for path in (folder / name, *(folder / name).rglob("*")))
    return {
        path.relative_to(folder).as_posix(): ""
        if path.is_symlink()
        else hashlib.sha256(path.read_bytes()).hexdigest()
        for path in paths
        if path.is_symlink() or path.is_file()
    }


def _record(output: Path) -> dict[str, Any]:
    path = output / _RECORD
    return json.loads(path.read_text()) if path.exists() else {"inputs": None, "files": {}, "replaced": {}}


def check(output: Path) -> None:
    """Raise if mapping could not be done, or would replace a file that is not as we wrote it."""
    if not pycolmap_process.is_installed():
        raise ModuleNotFoundError("mapping needs pycolmap: install tensight's `colmap` extra")
    record = _record(output)
    for name, digest in _digests(output).items():
        if digest not in (record["files"].get(name), record["replaced"].get(name)):
            raise FileExistsError(
                f"{output / name} was not written by tensight, or was changed since; move it, or choose another output"
            )


class MappingJob:
    def __init__(self, db: sqlite3.Connection, output: Path, mapper: str, seed: int) -> None:
        self._db, self._output, self._options = db, output, (mapper, seed)
        self._ids = dict(db.execute("SELECT name, image_id FROM images"))
        self._tables = [table for table in colmap.PHOTO_TABLES | colmap.PAIR_TABLES if table != "descriptors"]
        digest = hashlib.sha256(repr(self._options).encode())
        for table in self._tables:
            for row in db.execute(f"SELECT * FROM {table}"):
                digest.update(b"".join(x if type(x) is bytes else f"{x!r},".encode() for x in row))
        self._inputs = digest.hexdigest()

    def is_done(self) -> bool:
        record = _record(self._output)
        return bool(record["inputs"] == self._inputs and record["files"] == _digests(self._output))

    def _copy_database(self, path: Path) -> None:
        """The mapper gets a copy, since it changes what it opens."""
        with closing(sqlite3.connect(path)) as copy, copy:
            for table in self._tables:
                copy.execute(
                    *self._db.execute("SELECT sql FROM sqlite_master WHERE name = ?", (table,)).fetchone()
                )
                rows = self._db.execute(f"SELECT * FROM {table}")
                copy.executemany(
                    f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows.description))})", rows
                )
            copy.execute(f"PRAGMA user_version = {self._db.execute('PRAGMA user_version').fetchone()[0]}")

    def _coloured(self, model: Reconstruction, sources: Iterable[PhotoBytes | Skipped]) -> Reconstruction:
        totals = np.zeros((len(model.points), 4))
        for source in sources:
            if isinstance(source, Skipped):
                raise OSError(f"{source.name} can no longer be read: {source.reason}")
            indices = model.photos[source.name].point_indices
            keypoints = colmap.read_matrix(
                self._db, "keypoints", self._ids[source.name], np.dtype(np.float32)
            )
            colours = exporting.colours_at(source, keypoints[indices >= 0])
            np.add.at(totals, indices[indices >= 0], np.c_[colours, np.ones(len(colours))])
        return model._replace(colours=np.rint(totals[:, :3] / totals[:, 3:]).astype(np.uint8))

    def run(
        self,
        entries: Sequence[FolderEntry],
        read: Callable[[Any], Iterator[PhotoBytes | Skipped]],
        progress: Progress,
    ) -> None:
        for stale in self._output.glob(f"{_SCRATCH}*"):  # of a run that was killed
            shutil.rmtree(stale)
        with TemporaryDirectory(prefix=_SCRATCH, dir=self._output) as name:
            made, total = Path(name), len(entries)
            self._copy_database(database := made / "database.db")
            progress("map", 0, total)
            arguments = database, made / _SPARSE, *self._options, get_device("cpu").parallelism
            for done, _ in enumerate(pycolmap_process.messages("reconstruct", *arguments), 1):
                progress("map", min(done, total - 1), total)
            if not (made / _SPARSE).exists():
                raise RuntimeError(
                    "the mapper found no model: it needs photos that overlap, taken from different places"
                )
            for folder in sorted((made / _SPARSE).iterdir(), reverse=True):
                model = read_model(folder)
                model = self._coloured(model, read(entry for entry in entries if entry.name in model.photos))
                write_colours(folder, model.colours)
            exporting.write_ply(model, made / _PLY)
            exporting.draw(model, made / _PICTURE)
            self._publish(made)
        progress("map", total, total)

    def _publish(self, made: Path) -> None:
        """The record comes first and allows both old and new files, so a run may be killed between any two steps."""
        check(self._output)
        record = {"inputs": self._inputs, "files": _digests(made), "replaced": _digests(self._output)}
        (made / _RECORD).write_text(json.dumps(record))
        (made / _RECORD).replace(self._output / _RECORD)
        if (self._output / _SPARSE).exists():
            (self._output / _SPARSE).rename(made / "replaced")
        for name in MAP_OUTPUTS:
            (made / name).replace(self._output / name)

    def summary(self) -> MapSummary:
        model = read_model(folder := self._output / _SPARSE / "0")
        left_out = sorted(self._ids.keys() - model.photos.keys(), key=natural_key)
        models = len(list(folder.parent.iterdir()))
        return MapSummary(
            folder, len(model.photos), len(model.points), float(model.errors.mean()), left_out, models
        )
