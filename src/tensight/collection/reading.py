"""`open`: a collection's results, in the forms that `ts.vision` uses."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensight.array import asarray
from tensight.backends import Device
from tensight.collection import colmap
from tensight.collection.colmap import ID_LIMIT
from tensight.collection.extraction import descriptor_type
from tensight.collection.folder import natural_key
from tensight.collection.output import check_ours, database_in, settings_of, sqlite_errors
from tensight.collection.pictures import stored_turns
from tensight.collection.reconstruction import Reconstruction, read_model
from tensight.geometry.camera import Camera
from tensight.vision.keypoints import Features
from tensight.vision.matching import ImageMatches

_TO_COLMAP = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])


class Collection:
    """What `collect` stored in a folder. Get one from `ts.collection.open`.

    Points and cameras are in the pixels that each file stores, whatever its EXIF orientation, with the first pixel's
    centre at (0, 0). Each method reads the database anew, and none keeps it open.
    """

    names: list[str]
    """The photos, by their paths from the photo folder, as they were when this was opened."""

    def __init__(self, output: Path) -> None:
        if output.is_file():
            raise NotADirectoryError(f"{output} is a file; pass the folder that holds database.db")
        self._output, self._database = output, database_in(output)
        with self._connected() as db:
            settings = settings_of(db, self._database)
            if settings is None:
                raise ValueError(f"{self._database} holds nothing yet; run collect")
            self._settings = settings
            self.names = sorted((name for (name,) in db.execute("SELECT name FROM images")), key=natural_key)

    def __repr__(self) -> str:
        return f"<Collection of {len(self.names):,} photos in {self._output}>"

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        check_ours(self._database)
        # It must be writable, to roll back what a killed run left unfinished. This mode creates no file.
        address = f"{self._database.resolve().as_uri()}?mode=rw"
        with sqlite_errors(self._database), closing(sqlite3.connect(address, uri=True)) as db:
            yield db

    def _id(self, name: str) -> int:
        with self._connected() as db:
            row = db.execute("SELECT image_id FROM images WHERE name = ?", (name,)).fetchone()
        if row is None:
            raise KeyError(f"{self._database} has no photo {name!r}")
        return int(row[0])

    def _stored(self, name: str) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Keypoints with our pixel centres, and descriptors of length 1."""
        image_id = self._id(name)
        with self._connected() as db:
            if settings_of(db, self._database) != self._settings:
                raise ValueError(f"{self._database} was made again with other settings; open it again")
            keypoints = colmap.read_matrix(db, "keypoints", image_id, np.dtype(np.float32))
            stored = colmap.read_matrix(
                db, "descriptors", image_id, descriptor_type(self._settings.extractor)
            )
        descriptors = stored.astype(np.float32)
        descriptors /= np.maximum(
            np.linalg.norm(descriptors, axis=1, keepdims=True), np.finfo(np.float32).tiny
        )
        return keypoints - np.array([0.5, 0.5, 0, 0], np.float32), descriptors

    def _camera_row(self, name: str) -> Any:
        cameras = "cameras JOIN images USING (camera_id) WHERE image_id = ?"
        with self._connected() as db:
            return db.execute(
                f"SELECT model, width, height, params FROM {cameras}", (self._id(name),)
            ).fetchone()

    def camera(self, name: str) -> Camera:
        """The photo's camera as the database has it, which may be a guess. `reconstruction` has refined ones."""
        if (camera := colmap.as_camera(*(row := self._camera_row(name)), shift=-0.5)) is None:  # type: ignore[misc]
            raise ValueError(f"{name} has COLMAP's camera model {row[0]}, which ts.vision.Camera lacks")
        return camera

    def features(self, name: str, device: str | Device = "auto") -> Features:
        """As `extract` gives them, so the two can be matched. Scores are not stored, and are NaN."""
        keypoints, descriptors = self._stored(name)
        parts = keypoints[:, :2], np.full(len(keypoints), np.nan, np.float32), descriptors, *keypoints.T[2:]
        settings, found = self._settings, Features(*(asarray(part.copy(), device=device) for part in parts))
        weights = None if settings.extractor == "function" else settings.weights
        return found._with(
            extractor=settings.extractor,
            weights=weights,
            image_size=self._camera_row(name)[1:3],
            quarter_turns=0 if settings.extractor == "sift" else stored_turns(keypoints),
        )

    def pairs(self) -> dict[tuple[str, str], int]:
        """The verified pairs, each with its number of inliers."""
        with self._connected() as db:
            names = dict(db.execute("SELECT image_id, name FROM images"))
            rows = db.execute("SELECT pair_id, rows FROM two_view_geometries WHERE rows > 0").fetchall()
        return {(names[pair_id // ID_LIMIT], names[pair_id % ID_LIMIT]): count for pair_id, count in rows}

    def matches(self, name0: str, name1: str) -> ImageMatches:
        """As `match_images` gives them, with the fundamental matrix as the model. The names may come in any order."""
        ids = np.array([[self._id(name0), self._id(name1)]])
        with self._connected() as db:
            row = db.execute(
                "SELECT matches.data, verified.data, F FROM matches JOIN two_view_geometries verified USING (pair_id) "
                "WHERE pair_id = ?",
                colmap.pair_ids(ids).tolist(),
            ).fetchone()
        if row is None:
            raise KeyError(f"{name0} and {name1} were not among the pairs that were matched")
        matched, verified = (np.frombuffer(blob or b"", np.int64) for blob in row[:2])
        is_swapped, model = ids[0, 0] > ids[0, 1], None
        indices = matched.view(np.int32).reshape(-1, 2)[:, :: -1 if is_swapped else 1].copy()
        if row[2] and (stored := np.frombuffer(row[2]).reshape(3, 3)).any():
            model = _TO_COLMAP.T @ (stored.T if is_swapped else stored) @ _TO_COLMAP
            model /= np.linalg.norm(model)
        (first, a), (second, b) = self._stored(name0), self._stored(name1)
        distances = np.linalg.norm(a[indices[:, 0]] - b[indices[:, 1]], axis=1)
        return ImageMatches(
            first[indices[:, 0], :2], second[indices[:, 1], :2], np.isin(matched, verified), model, distances,
            first[:, :2].copy(), second[:, :2].copy(),
        )._with(indices=indices)  # fmt: skip

    def reconstruction(self, number: int = 0) -> Reconstruction:
        """The model in `sparse/number`, from `collect(map=True)` or from COLMAP's own mapper.

        Raises ValueError if the database no longer has the photos and keypoints that it refers to.
        """
        if not (folder := self._output / "sparse" / str(number)).is_dir():
            others = sorted(path.name for path in folder.parent.glob("[0-9]*"))
            advice = f"the models are {', '.join(others)}" if others else "run collect with --map"
            raise FileNotFoundError(f"there is no model in {folder}; {advice}")
        pixels: dict[str, NDArray[np.float64]] = {}
        model = read_model(folder, pixels)
        with self._connected() as db:
            ids = dict(db.execute("SELECT name, image_id FROM images"))
            for name, used in pixels.items():
                if name not in ids or not np.array_equal(
                    colmap.read_matrix(db, "keypoints", ids[name], np.dtype(np.float32))[:, :2], used
                ):
                    raise ValueError(
                        f"{name} or its keypoints have changed since {folder} was made; run collect with --map again"
                    )
        return model


def open(output: str | os.PathLike[str]) -> Collection:
    """Open the results of `collect`.

    Args:
        output: The folder that holds database.db.

    Returns:
        A `Collection`, with the photos' `names`, and methods for their `features`, `camera`, `pairs`, `matches` and
        `reconstruction`.

    >>> import pathlib, PIL.Image
    >>> pathlib.Path("photos").mkdir()
    >>> PIL.Image.effect_mandelbrot((150, 150), (-2, -1.5, 1, 1.5), 50).save("photos/a.png")
    >>> summary = ts.collect("photos", "out", max_keypoints=10, device="cpu")
    >>> collection = ts.collection.open("out")
    >>> collection.names, collection.features("a.png", "cpu").descriptors.shape
    (['a.png'], (10, 128))
    """
    return Collection(Path(output))
