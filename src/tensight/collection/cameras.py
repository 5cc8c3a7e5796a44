"""A first guess at a photo's camera, from the settings or its EXIF tags, and at which photos share one."""

import math
from collections import defaultdict
from collections.abc import Mapping
from numbers import Real
from posixpath import dirname
from typing import Any, NamedTuple

from PIL import ExifTags

from tensight.collection.settings import Settings
from tensight.geometry.camera import PARAMETERS, Camera

_FILM_DIAGONAL = 43.27  # of a 35 mm frame, in mm
_MILLIMETRES = {2: 25.4, 3: 10.0, 4: 1.0, 5: 0.001}  # in each FocalPlaneResolutionUnit
# Focal lengths, as multiples of the longer side. The default is COLMAP's.
_DEFAULT_FOCAL = 1.2
_PLAUSIBLE_FOCALS = (0.1, 100.0)
_MOST_OFF_CENTRE = 0.2  # of a side, for a principal point that the user gives
# In mm. No camera's sensor is narrower than the first, and those with large pixels are no narrower than the second.
_NARROWEST_SENSOR, _NARROWEST_WITH_LARGE_PIXELS, _LARGE_PIXEL = 3.0, 12.0, 0.0035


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

    def camera(self, settings: Settings) -> Camera:
        """In COLMAP's pixels."""
        guessed = dict.fromkeys(("f", "fx", "fy"), self.focal) | {"cx": self.width / 2, "cy": self.height / 2}
        params = settings.camera_params or [
            guessed.get(name, 0.0) for name in PARAMETERS[settings.camera_model].split()
        ]
        return Camera(settings.camera_model, self.width, self.height, params)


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


def _focal_by_sensor(exif: dict[int, Any], longer: int) -> float:
    """From the focal length in mm and the sensor's pixels per mm, which refer to the photo as it was taken."""
    names = ExifTags.Base
    unit = _MILLIMETRES.get(int(_positive(exif.get(names.FocalPlaneResolutionUnit)) or 2), math.inf)
    density = _positive(exif.get(names.FocalPlaneXResolution)) / unit
    recorded = (
        max(_positive(exif.get(tag)) for tag in (names.ExifImageWidth, names.ExifImageHeight)) or longer
    )
    if density and recorded == longer:
        # An editor that resizes a photo may update the recorded size too, and then the size as taken is lost.
        taken = exif.get(names.DateTimeOriginal)
        is_original = taken is not None and exif.get(names.DateTime) == taken
        narrowest = _NARROWEST_WITH_LARGE_PIXELS if density < 1 / _LARGE_PIXEL else _NARROWEST_SENSOR
        if not is_original or recorded / density < narrowest:
            return 0.0
    return _positive(exif.get(names.FocalLength)) * density * longer / recorded


def guess_camera(exif: dict[int, Any], width: int, height: int, settings: Settings) -> CameraGuess:
    """Raises ValueError if the settings have a camera that is not for a photo of this size."""
    names, longer = ExifTags.Base, max(width, height)
    if settings.camera_params:
        guess = CameraGuess(width, height, settings.camera_params[0], True, "")
        x, y = guess.camera(settings).matrix[:2, 2]
        if abs(x / width - 0.5) > _MOST_OFF_CENTRE or abs(y / height - 0.5) > _MOST_OFF_CENTRE:
            raise ValueError(
                f"it is {width}x{height}, so the camera's principal point ({x:g}, {y:g}) is not for it"
            )
        return guess
    by_film = _positive(exif.get(names.FocalLengthIn35mmFilm)) / _FILM_DIAGONAL * math.hypot(width, height)
    body = " ".join(ascii(exif[tag]) for tag in (names.Make, names.Model) if tag in exif)
    guess = CameraGuess(width, height, _DEFAULT_FOCAL * longer, False, body)
    return with_focal(with_focal(guess, by_film), _focal_by_sensor(exif, longer))


def with_focal(guess: CameraGuess, focal: float) -> CameraGuess:
    """The guess with this focal length, if that is plausible and it has none."""
    is_plausible = _PLAUSIBLE_FOCALS[0] <= focal / max(guess[:2]) <= _PLAUSIBLE_FOCALS[1]
    return guess._replace(focal=focal, is_known=True) if is_plausible and not guess.is_known else guess


def lens_of(exif: dict[int, Any]) -> tuple[str, str, float] | None:
    """The make, the model and the focal length in mm, by which a database of sensors gives one in pixels."""
    make, model, focal = (
        exif.get(tag) for tag in (ExifTags.Base.Make, ExifTags.Base.Model, ExifTags.Base.FocalLength)
    )
    is_whole = isinstance(make, str) and isinstance(model, str) and _positive(focal)
    return (str(make).strip("\0 "), str(model).strip("\0 "), _positive(focal)) if is_whole else None
