"""The settings that decide a database's contents."""

from typing import TYPE_CHECKING, Any, NamedTuple

from tensight.nn.weights import WeightsSource, load_weights
from tensight.vision.features import PreparedExtractor, prepare_extractor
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

    def as_stored(self) -> dict[str, Any]:
        """The fields that release 0.1.0 lacked are left out while they are unset, so its backups keep their names."""
        return {
            name: value
            for name, value in self._asdict().items()
            if value is not None or name not in ("contrast", "lightglue")
        }


class RunConfig(NamedTuple):
    """All that a worker needs to extract and match."""

    settings: Settings
    weights: str | None
    """Where to load the extractor's weights from. Like the next, None for the published ones."""
    matcher_weights: str | None = None

    def extractor(self) -> PreparedExtractor:
        return prepare_extractor(
            self.settings.extractor, self.weights, self.settings.contrast, self.settings.max_size
        )

    def lightglue(self) -> "LightGlueMatcher | None":
        matcher = "nearest" if self.settings.lightglue is None else "lightglue"
        return prepare_matcher("collect", self.settings.extractor, matcher, self.matcher_weights).network

    def check_this_process(self) -> None:
        """Raise unless this process would give the results that the settings stand for."""
        if self.settings.method != METHOD:
            raise RuntimeError("a worker has another version of tensight; install the same one everywhere")
        if self.extractor().digest != self.settings.weights:
            raise RuntimeError(f"a worker has other weights at {self.weights}; give it the same ones")
        if (network := self.lightglue()) and network.digest != self.settings.lightglue:
            raise RuntimeError(f"a worker has other weights at {self.matcher_weights}; give it the same ones")


def model_digest(source: WeightsSource) -> str:
    return load_weights(source).digest()
