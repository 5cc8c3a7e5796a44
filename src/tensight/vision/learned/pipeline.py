"""Runs a learned extractor as two compiled functions: detection, then description.

Between them the host reads the number of peaks, which sizes the second function's arrays.
"""

from abc import ABC, abstractmethod
from typing import Any

from tensight.algorithms.copy import contiguous
from tensight.array import Array
from tensight.nn.base import compile_network
from tensight.vision.keypoints import Features, unpadded
from tensight.vision.learned.select import KeypointRules, Peaks, find_peaks, strongest_keypoints


class LearnedExtractor(ABC):
    """A network, and the rules that turn its output into features."""

    digest: str | None = None
    """Of its weights."""
    bytes_per_pixel = 0
    """In its largest map, if that is known."""
    width = 0
    """Of its descriptors, if that is known."""

    def __init__(self, rules: KeypointRules) -> None:
        self.rules = rules
        # The instance owns its plans, so that they and the weights that they hold are freed with it.
        self._compiled_detect = compile_network(self._detect)
        self._compiled_describe = compile_network(self._select_and_describe)

    def __getstate__(self) -> dict[str, Any]:
        """Compiled functions cannot be pickled, so a copy compiles its own."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_compiled_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        LearnedExtractor.__init__(self, self.rules)

    @abstractmethod
    def maps(self, image: Array, mask: Array | None) -> tuple[Array, tuple[Array, ...]]:
        """A contiguous (H, W) score map, and whatever `describe` needs."""

    @abstractmethod
    def describe(self, maps: tuple[Array, ...], points: Array, size: tuple[int, ...]) -> Array:
        """The unit descriptors of (n, 2) points of a score map whose shape is `size`."""

    def _detect(self, image: Array, mask: Array | None) -> tuple[Array, tuple[Array, ...], Peaks]:
        scores, maps = self.maps(image, mask)
        return scores, maps, find_peaks(scores, mask, self.rules)

    def _select_and_describe(
        self, scores: Array, maps: tuple[Array, ...], peaks: Peaks, *, max_peaks: int, capacity: int
    ) -> Features:
        points, strengths, scales, angles = strongest_keypoints(
            scores, peaks, self.rules, max_peaks, capacity
        )
        return Features(points, strengths, self.describe(maps, points, scores.shape), scales, angles)

    def detect(self, image: Array, mask: Array | None) -> tuple[Array, tuple[Array, ...], Peaks]:
        """What `maps` returns, and the score map's peaks."""
        return self._compiled_detect(image, mask)

    def features(self, image: Array, mask: Array | None, limit: int | None) -> Features:
        """The features of an (H, W) or (H, W, C) image, or the `limit` strongest, row by row."""
        scores, maps, peaks = self.detect(image, None if mask is None else contiguous(mask))
        count = peaks.total.item()
        max_peaks = max(count, 1)
        capacity = min(max_peaks, limit or self.rules.default_limit or max_peaks)
        padded = self._compiled_describe(scores, maps, peaks, max_peaks=max_peaks, capacity=capacity)
        return unpadded(padded, count)
