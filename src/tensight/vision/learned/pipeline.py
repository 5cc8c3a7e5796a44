"""Runs a learned extractor as two compiled functions. The host reads one count between them, which sizes the second."""

from abc import ABC, abstractmethod
from typing import Any

from tensight.algorithms.copy import contiguous
from tensight.algorithms.rounding import round_up
from tensight.array import Array
from tensight.transforms.compile import compile
from tensight.vision.keypoints import Features, unpadded
from tensight.vision.learned.select import Peaks, Selection, find_peaks, place

_LEAST_ROOM = 256


def _rounded_up(count: int) -> int:
    """By a quarter at most, to one of few sizes, so that similar photos replay the same plan."""
    step = max(_LEAST_ROOM, 1 << max(count.bit_length() - 3, 0))
    return int(round_up(count, step))


class LearnedExtractor(ABC):
    """A network, and the rules that make features of its output."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        # Plans are kept by the instance, so that they and the weights that they hold go when it does.
        self._compiled_detect = compile(self._detect)
        self._compiled_finish = compile(self._finish)

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle records for itself."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_compiled_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        LearnedExtractor.__init__(self, self.selection)

    @abstractmethod
    def maps(self, image: Array) -> tuple[Array, tuple[Array, ...]]:
        """A contiguous (H, W) score map, and whatever `describe` needs."""

    @abstractmethod
    def describe(self, maps: tuple[Array, ...], points: Array, size: tuple[int, ...]) -> Array:
        """The unit descriptors of (n, 2) points of a score map whose shape is `size`."""

    def _detect(self, image: Array, mask: Array | None) -> tuple[Array, tuple[Array, ...], Peaks]:
        scores, maps = self.maps(image)
        return scores, maps, find_peaks(scores, mask, self.selection)

    def _finish(
        self, scores: Array, maps: tuple[Array, ...], peaks: Peaks, *, listed: int, room: int
    ) -> Features:
        points, strengths, scales, angles = place(scores, peaks, self.selection, listed, room)
        return Features(points, strengths, self.describe(maps, points, scores.shape), scales, angles)

    def detect(self, image: Array, mask: Array | None) -> tuple[Array, tuple[Array, ...], Peaks]:
        return self._compiled_detect(image, mask)

    def features(self, image: Array, mask: Array | None, wanted: int | None) -> Features:
        """The features of an (H, W) or (H, W, C) image, or the `wanted` strongest, row by row."""
        scores, maps, peaks = self.detect(image, None if mask is None else contiguous(mask))
        count = peaks.total.item()
        listed = min(_rounded_up(max(count, 1)), scores.size)
        room = min(listed, wanted or self.selection.most or listed)
        padded = self._compiled_finish(scores, maps, peaks, listed=listed, room=room)
        return unpadded(padded, count)
