"""Calls pycolmap in a process of its own. Its bundled zlib clashes with Pillow's, and it cannot be interrupted."""

import io
import json
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

from PIL import ExifTags, Image
from PIL.TiffImagePlugin import IFDRational

_SCRIPT = Path(__file__).with_name("pycolmap_script.py")


def is_installed() -> bool:
    return find_spec("pycolmap") is not None


def messages(function: str, *args: Any) -> Iterator[Any]:
    """What a function of the script reports, as it does."""
    command = [sys.executable, "-P", str(_SCRIPT), function, json.dumps(args, default=str)]
    with (
        TemporaryFile() as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log) as process,
    ):
        # The script ends when its input is closed, as it is on leaving this block or if this process is killed.
        yield from map(json.loads, process.stdout or io.BytesIO())
        if status := process.wait():
            log.seek(0)
            last = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise RuntimeError(f"pycolmap failed with status {status}: {last}")


@cache
def relative_focal(make: str, model: str, millimetres: float) -> float:
    """A focal length over the photo's longer side, by COLMAP's table of sensors; 0 without that, or if it has none."""
    if not is_installed():
        return 0.0
    exif, side = Image.Exif(), 64
    exif.update({ExifTags.Base.Make: make, ExifTags.Base.Model: model})
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLength] = IFDRational(millimetres)
    with TemporaryDirectory() as folder:  # COLMAP looks a camera up only for a file
        Image.new("L", (side, side)).save(path := Path(folder, "photo.jpg"), exif=exif)
        (focal,) = messages("known_focal", path)
    return float(focal) / side
