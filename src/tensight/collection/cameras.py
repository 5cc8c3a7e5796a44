"""A first guess at a photo's camera, from its EXIF tags, and at which photos share one."""

import math
from collections import defaultdict
from collections.abc import Mapping
from numbers import Real
from posixpath import dirname
from typing import Any, NamedTuple

from PIL import ExifTags, Image

from tensight.vision.decoding import exif_tags

_FILM_DIAGONAL = 43.27  # of a 35 mm frame, in mm
_MILLIMETRES = {2: 25.4, 3: 10.0, 4: 1.0, 5: 0.001}  # in each FocalPlaneResolutionUnit
# Focal lengths, as multiples of the longer side. The default is COLMAP's.
_DEFAULT_FOCAL = 1.2
_PLAUSIBLE_FOCALS = (0.1, 100.0)


class CameraGuess(NamedTuple):
    """The database stores it as JSON, so the fields keep their names."""

    width: int
    height: int
    focal: float
    """In pixels."""
    is_known: bool
    """Whether the focal length is more than a guess."""
    body: str
    """The make and model, if they are given."""


def camera_groups(cameras: Mapping[str, CameraGuess], sharing: str) -> dict[str, str | None]:
    """For each photo's name, a key that is equal for photos that share a camera. None for a camera of its own.

    Without a focal length, one size is weak evidence, as photos from the web often have the same. So such photos
    share a camera only if all of them in their subfolder are of one size, like the frames of a video.
    """
    sizes = defaultdict(set)
    for name, camera in cameras.items():
        if not camera.is_known:
            sizes[dirname(name)].add(frozenset(camera[:2]))

    def group(name: str, camera: CameraGuess) -> str | None:
        size = f"{camera.width}x{camera.height}"
        if sharing != "auto":
            return size if sharing == "single" else None
        if camera.is_known:
            return f"{size} {camera.focal:.2f} {camera.body}"
        return f"{size} {camera.body} in {dirname(name)}" if len(sizes[dirname(name)]) == 1 else None

    return {name: group(name, camera) for name, camera in cameras.items()}


def _positive(value: Any) -> float:
    """0 for a tag that is missing or malformed."""
    return float(value) if isinstance(value, Real) and 0 < float(value) < math.inf else 0.0


def guess_camera(exif: dict[int, Any], width: int, height: int) -> CameraGuess:
    def number(tag: int) -> float:
        return _positive(exif.get(tag))

    names, longer = ExifTags.Base, max(width, height)
    by_film = number(names.FocalLengthIn35mmFilm) / _FILM_DIAGONAL * math.hypot(width, height)
    # The sensor's resolution refers to the size that EXIF records, which a resized photo no longer has.
    recorded = max(number(names.ExifImageWidth), number(names.ExifImageHeight)) or longer
    unit = _MILLIMETRES.get(int(number(names.FocalPlaneResolutionUnit) or 2), math.inf)
    by_sensor = number(names.FocalLength) * number(names.FocalPlaneXResolution) / unit * longer / recorded
    focal = next(
        (f for f in (by_film, by_sensor) if _PLAUSIBLE_FOCALS[0] <= f / longer <= _PLAUSIBLE_FOCALS[1]), None
    )
    body = " ".join(ascii(exif[tag]) for tag in (names.Make, names.Model) if tag in exif)
    return CameraGuess(width, height, focal or _DEFAULT_FOCAL * longer, focal is not None, body)


def camera_tags(image: Image.Image) -> dict[int, Any]:
    return exif_tags(image) | exif_tags(image, ExifTags.IFD.Exif)
