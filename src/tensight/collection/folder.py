"""Finding the photos under a folder, and reading their files."""

import hashlib
import os
import re
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tensight.collection.summary import Skipped
from tensight.vision.decoding import FORMAT_NAMES

SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".tif", ".tiff", ".webp", ".avif", ".heic", ".heif", ".hif",
    ".bmp", ".pbm", ".pgm", ".ppm", ".pnm",
)  # fmt: skip
LARGEST_FILE = 1 << 30
MAP_OUTPUTS = ("sparse", "points.ply", "reconstruction.png")


class FolderEntry(NamedTuple):
    name: str
    """The path from the folder, with forward slashes."""
    files: tuple[Path, ...]
    """The photo, and its mask if there are masks."""
    stamp: str
    """Changes whenever one of the files is written or replaced."""
    nbytes: int


class PhotoBytes(NamedTuple):
    """The bytes of an entry's files. Workers get these, so they need not see the folder."""

    name: str
    contents: tuple[bytes, ...]

    def digest(self) -> str:
        return " ".join(hashlib.sha256(content).hexdigest() for content in self.contents)


def natural_key(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts frame2 before frame10."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if number % 2 else part for number, part in enumerate(parts)], name


def scan(folder: Path, masks: Path | None, output: Path) -> tuple[list[FolderEntry], list[Skipped]]:
    """The photos in order of name, and the other files. Hidden ones, the masks and the output are ignored."""
    for given in filter(None, (folder, masks)):
        if not given.is_dir():
            raise NotADirectoryError(f"there is no folder {given}")
    if masks is not None and masks.samefile(folder):
        raise ValueError(f"the masks need a folder of their own, or they would be taken for photos: {masks}")
    entries, skipped = [], []
    seen = {path.resolve() for path in filter(None, (folder, masks, output))}
    is_output = output.resolve() == folder.resolve()
    for path in _walk(folder, seen):
        name = path.relative_to(folder).as_posix()
        if is_output and (name.startswith("database.") or name.partition("/")[0] in MAP_OUTPUTS):
            continue
        try:
            entries.append(_entry(path, name, masks))
        except (OSError, ValueError) as error:
            skipped.append(Skipped(name.encode(errors="backslashreplace").decode(), reason(error)))
    return sorted(entries, key=lambda entry: natural_key(entry.name)), skipped


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Files, and folders that cannot be listed. Links are followed, to each folder once."""
    # Links come last, so that a folder is found under its real name if it has one.
    for path in sorted(folder.iterdir(), key=lambda path: (path.is_symlink(), path.name)):
        if path.name.startswith("."):
            continue
        if not (path.is_dir() and os.access(path, os.R_OK | os.X_OK)):
            yield path
        elif (real := path.resolve()) not in seen:
            seen.add(real)
            yield from _walk(path, seen)


def _entry(path: Path, name: str, masks: Path | None) -> FolderEntry:
    if path.is_dir():
        raise ValueError("the folder cannot be read")
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"not named as a {FORMAT_NAMES} image")
    if name.encode(errors="replace").decode() != name:
        raise ValueError("its name is not valid UTF-8")
    files = [path] if masks is None else [path, _mask_of(masks, name)]
    return FolderEntry(name, tuple(files), _stamp(files), sum(file.stat().st_size for file in files))


def _mask_of(masks: Path, name: str) -> Path:
    for path in (masks / f"{name}.png", (masks / name).with_suffix(".png")):
        if path.exists():
            return path
    raise ValueError(f"it has no mask in {masks}")


def _stamp(files: Sequence[Path]) -> str:
    found = [path.stat() for path in files]
    if not all(stat.S_ISREG(each.st_mode) for each in found):
        raise ValueError("not a regular file")
    if max(each.st_size for each in found) > LARGEST_FILE:
        raise ValueError("the file is over the limit of 1 GiB")
    return " ".join(f"{each.st_size}:{each.st_mtime_ns}:{each.st_ctime_ns}" for each in found)


def read(entry: FolderEntry) -> PhotoBytes | Skipped:
    try:
        return PhotoBytes(entry.name, tuple(path.read_bytes() for path in entry.files))
    except OSError as error:
        return Skipped(entry.name, reason(error))


def reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
