"""The task that matches a block of pairs with LightGlue, and verifies them."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from tensight.algorithms.rounding import power_of_two, round_up
from tensight.array import from_host
from tensight.backends import Device
from tensight.collection.colmap import PairRow
from tensight.collection.matching import (
    CAPACITY_STEP,
    MatchingTask,
    PackedBlock,
    PairBlock,
    as_rows,
    concatenated,
)
from tensight.collection.settings import RunConfig
from tensight.geometry.find import find_geometry_padded
from tensight.models.lightglue.matcher import PairMatches, normalised
from tensight.ops.neighbors.match import PaddedMatches
from tensight.vision.learned.matcher import LightGlueMatcher
from tensight.vision.turning import turned_back

_PAIRS_AT_ONCE = 256  # where they run in batches; elsewhere each is reported and saved alone


def _upright_positions(keypoints: NDArray[np.float32], size: tuple[int, int]) -> NDArray[np.float32]:
    """Stored keypoints, in the photo as the extractor saw it. Their angle is the turn that made it upright."""
    if not len(keypoints):
        return keypoints[:, :2]
    turns = round(float(keypoints[0, 3]) / (math.pi / 2))
    return normalised(
        turned_back(keypoints[:, :2] - 0.5, size, -turns % 4), size[::-1] if turns % 2 else size
    )


def _padded(found: list[PairMatches]) -> PaddedMatches[Any]:
    """The sizes are rounded up, so that most calls share a cached plan. It has no distances."""
    counts = np.zeros(power_of_two(len(found)), np.int32)
    counts[: len(found)] = [len(matches.scores) for matches in found]
    indices = np.zeros((len(counts), round_up(int(counts.max()) + 1, CAPACITY_STEP), 2), np.int32)
    for padded, matches in zip(indices, found, strict=False):
        padded[: len(matches.indices)] = matches.indices
    return PaddedMatches(indices, None, counts)


class LightGlueTask(NamedTuple):
    config: RunConfig

    def prepare(self, block: PairBlock) -> tuple[PackedBlock, NDArray[np.float32]]:
        positions = list(map(_upright_positions, block.keypoints, block.sizes))
        return MatchingTask(self.config.settings).prepare(block), concatenated(
            positions, sum(map(len, positions))
        )

    def work(
        self, prepared: tuple[PackedBlock, NDArray[np.float32]], device: Device
    ) -> Iterator[list[PairRow]]:
        (packed, upright), settings = prepared, self.config.settings
        network = cast(LightGlueMatcher, self.config.lightglue()).on(device)
        descriptors, positions = from_host(packed.descriptors, device), from_host(upright, device)
        points = np.broadcast_to(
            packed.points, (len(packed.points), 2)
        )  # it has one column if no photo has a keypoint
        step = _PAIRS_AT_ONCE if network.is_batched else 1
        for first in range(0, len(packed.pairs), step):
            spans = packed.spans[:, first : first + step].T.reshape(-1, 2, 2)
            matches = _padded(network.match(descriptors, positions, spans))
            starts = np.zeros((len(matches.size), 2, 1), np.int32)
            starts[: len(spans)] = spans[:, :, :1]
            ends = (points.take(matches.indices[..., side] + starts[:, side], axis=0) for side in (0, 1))
            arrays = (from_host(each, device) for each in (*ends, matches.size))
            geometry = find_geometry_padded(*arrays, threshold=settings.threshold, seed=settings.seed)
            yield as_rows(packed.pairs[first : first + step], matches, geometry)
