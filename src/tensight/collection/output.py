"""Opening an output folder's database: for one run at a time, only if it is ours, and with the right settings."""

import glob
import hashlib
import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from tensight.collection import store
from tensight.collection.settings import MATCHING_ONLY, Settings

_APPLICATION_ID = slice(68, 72)  # of SQLite's header
_PAGE_BYTES = 65536  # with which large blobs are written twice as fast as with the default
_BUSY_TIMEOUT = 2.0  # seconds to wait for another program's lock


def database_in(output: Path) -> Path:
    return output / "database.db"


@contextmanager
def open_database(output: Path, settings: Settings, notes: list[str]) -> Iterator[sqlite3.Connection]:
    """A database made with other settings is renamed as a backup, and restored when they are used again."""
    path = database_in(output)
    if path.is_symlink():  # the link stays, and leads to the present database
        path = Path(os.path.realpath(path))
    if output.exists() and not output.is_dir():
        raise NotADirectoryError(f"the output must be a folder, but {output} is a file")
    output.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(output / ".tensight.lock", blocking=False))
        except Timeout:
            raise RuntimeError(f"another run is writing to {output}; wait for it, or stop it") from None
        stack.enter_context(sqlite_errors(path))
        _switch_to_settings(path, settings, notes)
        db = stack.enter_context(closing(_connect(path)))
        if settings_of(db, path) is None:
            _create(db, settings, _with_same_features(path, settings))
        yield db


def _backup_path(path: Path, settings: Settings) -> Path:
    """Where a database is backed up. Its name has a digest of the features' settings, then one of all the settings."""
    stored = settings.as_stored()
    features = [value for name, value in stored.items() if name not in MATCHING_ONLY]
    digests = (
        hashlib.sha256(json.dumps(part).encode()).hexdigest()[:8] for part in (features, [*stored.values()])
    )
    return path.with_suffix(f".{'-'.join(digests)}.db")


def _with_same_features(path: Path, settings: Settings) -> Path | None:
    """The latest backup whose features were extracted with these settings."""
    start = _backup_path(path, settings).name.rpartition("-")[0]
    for other in sorted(path.parent.glob(f"{glob.escape(start)}-*.db"), key=os.path.getctime, reverse=True):
        with closing(_connect(other)) as db:
            if settings_of(db, other) is not None:
                return other
    return None


def _switch_to_settings(path: Path, settings: Settings, notes: list[str]) -> None:
    """Back up the database at `path` if it has other settings, and restore the backup of these if there is one."""
    if path.exists():
        with closing(_connect(path)) as db:
            earlier = settings_of(db, path)
        if earlier == settings:
            return
        if earlier is not None:
            if (backup := _backup_path(path, earlier)).exists():
                raise FileExistsError(
                    f"the settings have changed, but {backup} is in the way of keeping {path}"
                )
            path.rename(backup)
            changed = (name for name in Settings._fields if getattr(earlier, name) != getattr(settings, name))
            notes.append(
                f"Changed since the last run: {', '.join(changed)}. Its results are kept in {backup}"
            )
    # If these were left by a database that was deleted, SQLite would apply them to the next.
    for suffix in ("-journal", "-wal", "-shm"):
        path.with_name(path.name + suffix).unlink(missing_ok=True)
    if (kept := _backup_path(path, settings)).exists():
        check_ours(kept)
        kept.replace(path)
        notes.append(f"Restored the earlier results of these settings, from {kept}")


def check_ours(path: Path) -> None:
    """Reads the header directly, since SQLite may write to a database just by opening it."""
    with path.open("rb") as file:
        header = file.read(100)
    if header and int.from_bytes(header[_APPLICATION_ID]) != store.APPLICATION_ID:
        raise FileExistsError(
            f"{path} was not written by tensight, so it is left alone; choose another output"
        )


def _connect(path: Path) -> sqlite3.Connection:
    if path.exists():
        check_ours(path)
    db = sqlite3.connect(path, timeout=_BUSY_TIMEOUT, isolation_level=None, check_same_thread=False)
    try:
        db.execute(f"PRAGMA page_size = {_PAGE_BYTES}")  # only a new file heeds it
        # An exclusive lock keeps COLMAP out meanwhile. Its write-ahead log would write every match twice.
        db.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = DELETE; BEGIN EXCLUSIVE")
        # The id is a new file's first write, so that the file is recognised as ours wherever a run is cut short.
        if db.execute("PRAGMA application_id").fetchone() == (0,):
            db.execute(f"PRAGMA application_id = {store.APPLICATION_ID}")
        db.execute("COMMIT")
    except sqlite3.Error:
        db.close()
        raise
    return db


def settings_of(db: sqlite3.Connection, path: Path) -> Settings | None:
    """None for a database that holds nothing yet."""
    if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
        return None
    (version,) = db.execute("SELECT format FROM tensight").fetchone()
    if version > store.FORMAT:
        raise ValueError(
            f"{path} has format {version}, and this tensight reads up to {store.FORMAT}; upgrade it"
        )
    return Settings.from_stored(db.execute("SELECT settings FROM tensight").fetchone()[0])


def _create(db: sqlite3.Connection, settings: Settings, same_features: Path | None) -> None:
    if same_features is not None:
        db.execute("ATTACH ? AS earlier", (str(same_features),))
    db.execute("BEGIN")
    store.create(db, settings)
    if same_features is not None:
        store.copy_photos(db, "earlier")
    db.execute("COMMIT")
    if same_features is not None:
        db.execute("DETACH earlier")


@contextmanager
def sqlite_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        name = getattr(error, "sqlite_errorname", "")
        if name.startswith("SQLITE_BUSY"):
            raise OSError(f"another program has {path} open; close it and run again") from error
        if name.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
            raise OSError(
                f"cannot write {path}: {error}. Free some space and run again to continue"
            ) from error
        raise OSError(f"cannot use {path}: {error}") from error
