"""The files that the commands read and write."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tensight.cli.matching import Photo
from tensight.vision.image import as_pixels
from tensight.vision.matching import ImageMatches

_PLOT_FORMATS = {
    ".png": "PNG",
    ".jpg": "JPEG",
    ".jpeg": "JPEG",
    ".webp": "WEBP",
    ".tif": "TIFF",
    ".tiff": "TIFF",
}


def read_photo(path: Path) -> Photo:
    # libtiff and Pillow print their own complaints about a damaged file, on top of the error that names it.
    with _stderr_silenced():
        return Photo(str(path), as_pixels(path))


def check_outputs(
    *, photos: Sequence[Path], plot: Path | None, output: Path | None, weights: Sequence[str | None] = ()
) -> None:
    """Refuse, before any work is done, an output that cannot be written or that would destroy an input."""
    if plot is not None and plot.suffix.lower() not in _PLOT_FORMATS:
        raise ValueError(f"cannot write {plot}: a plot's name must end in one of {', '.join(_PLOT_FORMATS)}")
    if plot is not None and output is not None and _same_file(plot, output):
        raise ValueError(f"cannot write {output}: --plot and --output name the same file")
    for path in filter(None, (plot, output)):
        if any(_same_file(path, photo) for photo in photos):
            raise ValueError(f"cannot write {path}: it is one of the photos to match")
        if any(_same_file(path, file) for source in filter(None, weights) for file in _weights_files(source)):
            raise ValueError(f"cannot write {path}: it holds the weights to match with")
        _check_writable(path)


def save_matches(path: Path, matches: ImageMatches, pose: Mapping[str, Any]) -> None:
    # Not those that are None, which numpy.load could only read back by unpickling.
    fields = matches._asdict() | {"indices": matches.indices, "scores": matches.scores, **pose}
    arrays: dict[str, Any] = {name: value for name, value in fields.items() if value is not None}
    contents = io.BytesIO()  # Given a name, NumPy would add ".npz" to it.
    np.savez(contents, **arrays)
    with _writing(path):
        path.write_bytes(contents.getvalue())


def save_plot(
    path: Path,
    photos: tuple[Photo, Photo],
    points0: ArrayLike,
    points1: ArrayLike,
    good: ArrayLike | None,
    labels: tuple[str, str],
) -> None:
    from tensight.vision.drawing import draw_matches

    picture = draw_matches(photos[0].pixels, photos[1].pixels, points0, points1, good=good, labels=labels)
    file_format = _PLOT_FORMATS[path.suffix.lower()]
    # Pillow's defaults smear thin lines in JPEG and WebP, and are slow for PNG.
    options = {"quality": 92} if file_format in ("JPEG", "WEBP") else {"compress_level": 1}
    with _writing(path):
        picture.save(path, file_format, **options)


def _weights_files(source: str) -> list[Path]:
    from tensight.nn.weights import files_in

    path = Path(source).expanduser()
    return files_in(path, source) if path.is_dir() else [path]


def _same_file(a: Path, b: Path) -> bool:
    if a.exists() and b.exists():
        return a.samefile(b)
    return a.resolve() == b.resolve()


def _check_writable(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    if not path.exists():
        target = path.resolve()  # Leaves a link to a file that is not there yet in place.
        with _writing(path):
            target.touch(exist_ok=False)
            target.unlink()
    elif not os.access(path, os.W_OK):
        raise PermissionError(f"cannot write {path}: it is read-only")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    """Name the file in errors such as a full disk, which do not say it themselves."""
    try:
        yield
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def _stderr_silenced() -> Iterator[None]:
    saved = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as sink:
            os.dup2(sink.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
