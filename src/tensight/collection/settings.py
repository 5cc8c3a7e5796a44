"""The settings that decide a database's contents."""

import hashlib
import json
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensight.backends import Device
from tensight.nn.weights import WeightsSource, load_weights
from tensight.vision.features import PreparedExtractor, placed, prepare_extractor
from tensight.vision.matchers import prepare_matcher

if TYPE_CHECKING:
    from tensight.vision.learned.matcher import LightGlueMatcher

METHOD = 1
"""Raise it when a release finds features that cannot be matched against those of earlier ones."""

MATCHING_ONLY = frozenset({"ratio", "threshold", "seed", "lightglue"})
"""The settings that features do not depend on."""


class Settings(NamedTuple):
    """The database stores them as JSON, so the fields keep their names."""

    extractor: str
    weights: str | None
    """A digest of the tensors, so that it does not matter where their file is."""
    masks: bool
    max_size: int
    max_keypoints: int
    ratio: float
    threshold: float
    seed: int
    method: int = METHOD
    contrast: float | None = None
    lightglue: str | None = None
    """A digest of its weights, or None to match nearest descriptors."""
    camera_model: str = "SIMPLE_RADIAL"
    camera_params: tuple[float, ...] | None = None
    """In COLMAP's pixels."""

    @classmethod
    def from_stored(cls, text: str) -> "Settings":
        settings = cls(**json.loads(text))
        return settings._replace(camera_params=settings.camera_params and tuple(settings.camera_params))

    def as_stored(self) -> dict[str, Any]:
        """The fields that release 0.1.0 lacked are left out while they are unset, so its backups keep their names."""
        return {
            name: value
            for name, value in self._asdict().items()
            if name == "method" or value != self._field_defaults.get(name, ...)
        }


_functions: dict[str, Any] = {}
"""The extractor function of this process's latest run, by its `run_id`."""


class RunConfig(NamedTuple):
    """All that a worker needs to extract and match."""

    settings: Settings
    weights: str | None
    """Where to load the extractor's weights from. Like the next, None for the published ones."""
    matcher_weights: str | None = None
    function: Any = None
    """The user's own extractor."""
    run_id: str = ""
    """Unique to one call of `collect`. Settings are not: two functions may find the same in the test image."""

    def extractor(self) -> PreparedExtractor:
        """A worker gets a new copy of the user's function with each task, and keeps the first, with its plans."""
        settings, given = self.settings, self.settings.extractor
        if self.function is not None:
            if self.run_id not in _functions:
                _functions.clear()
            given = _functions.setdefault(self.run_id, self.function)
        return prepare_extractor(given, self.weights, settings.contrast, settings.max_size)

    def lightglue(self) -> "LightGlueMatcher | None":
        matcher = "nearest" if self.settings.lightglue is None else "lightglue"
        return prepare_matcher("collect", self.settings.extractor, matcher, self.matcher_weights).network

    def check_this_process(self) -> None:
        """Raise unless this process would give the results that the settings stand for."""
        if self.settings.method != METHOD:
            raise RuntimeError("a worker has another version of tensight; install the same one everywhere")
        if self.function is None and self.extractor().digest != self.settings.weights:
            raise RuntimeError(f"a worker has other weights at {self.weights}; give it the same ones")
        if (network := self.lightglue()) and network.digest != self.settings.lightglue:
            raise RuntimeError(f"a worker has other weights at {self.matcher_weights}; give it the same ones")


def model_digest(source: WeightsSource) -> str:
    return load_weights(source).digest()


def probed(extractor: PreparedExtractor, device: Device) -> PreparedExtractor:
    """A user's function, with the `digest` and the `width` of what it finds in a test image.

    A function has no name or file that would show a change, so that digest stands for it.
    """
    blocks = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    found = extractor(*placed(blocks.repeat(8, 0).repeat(8, 1), None, device), None)
    digest = hashlib.sha256(b"".join(part.tobytes() for part in found)).hexdigest()
    return extractor._replace(digest=digest, width=found.descriptors.shape[1])
