"""The settings that decide a database's contents."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from tensight.nn.weights import load_weights
from tensight.vision.features import prepare_extractor

METHOD = 1
"""Raise it when a release finds features that cannot be matched against those of earlier ones."""

MATCHING_ONLY = frozenset({"ratio", "threshold", "seed"})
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


class RunConfig(NamedTuple):
    """All that a worker needs to extract and match."""

    settings: Settings
    weights: str | None
    """Where to load the extractor's weights from."""

    def check_this_process(self) -> None:
        """Raise unless this process would give the results that the settings stand for."""
        if self.settings.method != METHOD:
            raise RuntimeError("a worker has another version of tensight; install the same one everywhere")
        if weights_digest(self.settings.extractor, self.weights) != self.settings.weights:
            raise RuntimeError(f"a worker has other weights at {self.weights}; give it the same ones")


def model_digest(source: str | Path) -> str:
    weights, digest = load_weights(source), hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode() + weights[name].tobytes())
    return digest.hexdigest()


def weights_digest(extractor: str, source: str | None) -> str | None:
    """It also checks the extractor, and that the weights suit it."""
    prepare_extractor(extractor, source)
    return None if source is None else model_digest(source)
