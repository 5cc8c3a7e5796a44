"""A block: pairs that involve few photos, with those photos' features."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensight.algorithms.rounding import round_up
from tensight.collection.pairs import Pairs
from tensight.geometry.camera import Camera

# Sizes are rounded to these, so that most blocks share a cached plan.
CAPACITY_STEP = 512
_ROWS_STEP = 16_384


class PackedBlock(NamedTuple):
    """A block whose photos' features are concatenated."""

    pairs: Pairs
    spans: NDArray[np.int32]
    """As in `SetPairs`."""
    sizes: NDArray[np.int64]
    """(pairs, 2, 2)"""
    cameras: list[tuple[Camera | None, Camera | None]]
    points: NDArray[np.float32]
    descriptors: NDArray[Any]

    def part(self, first: int, count: int) -> "PackedBlock":
        """Some of the pairs, with all the features."""
        some = slice(first, first + count)
        return self._replace(
            pairs=self.pairs[some],
            spans=self.spans[:, some],
            sizes=self.sizes[some],
            cameras=self.cameras[some],
        )


class PairBlock(NamedTuple):
    """Pairs to match, and their photos' features. The fields after `ids` have an item for each of those ids."""

    pairs: Pairs
    """Of image ids. The photo that comes first by name is the query, so a result does not depend on ids."""
    ids: NDArray[np.int64]
    """Ascending."""
    keypoints: Sequence[NDArray[np.float32]]
    descriptors: Sequence[NDArray[Any]]
    sizes: Sequence[tuple[int, int]]
    """The stored width and height."""
    cameras: Sequence[Camera | None]
    """In COLMAP's pixels, as the keypoints are. None where the focal length is a guess."""

    def packed(self) -> PackedBlock:
        lengths, numbers = (
            np.array([len(part) for part in self.keypoints]),
            np.searchsorted(self.ids, self.pairs),
        )
        firsts, (a, b) = lengths.cumsum() - lengths, numbers.T
        return PackedBlock(
            self.pairs,
            np.array([firsts[a], lengths[a], firsts[b], lengths[b]], np.int32),
            np.array(self.sizes)[numbers],
            [(self.cameras[first], self.cameras[second]) for first, second in numbers.tolist()],
            concatenated([part[:, :2] for part in self.keypoints]),
            concatenated(self.descriptors),
        )


def concatenated(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """The parts' rows in one array, padded with zero rows to a multiple of `_ROWS_STEP`."""
    rows, width = sum(map(len, parts)), max(1, *(part.shape[1] for part in parts))
    whole = np.zeros((round_up(rows + 1, _ROWS_STEP), width), parts[0].dtype)
    if rows:
        np.concatenate([part for part in parts if len(part)], out=whole[:rows])
    return whole
