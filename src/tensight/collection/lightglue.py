"""The task that matches a block of pairs with LightGlue, and verifies them."""

from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from tensight.algorithms.rounding import power_of_two, round_up
from tensight.array import from_host
from tensight.backends import Device
from tensight.collection.blocks import CAPACITY_STEP, PackedBlock, PairBlock, concatenated
from tensight.collection.colmap import PairRow
from tensight.collection.pair_rows import verified_rows
from tensight.collection.pictures import stored_turns
from tensight.collection.settings import RunConfig
from tensight.collection.verification import MatchLists
from tensight.models.lightglue.matcher import PairMatches
from tensight.vision.learned.matcher import LightGlueMatcher, upright_positions

_PAIRS_AT_ONCE = 256  # where they run in batches; elsewhere each is reported and saved alone


def _upright_positions(keypoints: NDArray[np.float32], size: tuple[int, int]) -> NDArray[np.float32]:
    return upright_positions(keypoints[:, :2] - 0.5, size, stored_turns(keypoints))


def _padded(found: list[PairMatches], device: Device) -> MatchLists:
    """The sizes are rounded up, so that most calls share a cached plan."""
    counts = np.zeros(power_of_two(len(found)), np.int32)
    counts[: len(found)] = [len(matches.scores) for matches in found]
    indices = np.zeros((len(counts), round_up(int(counts.max()) + 1, CAPACITY_STEP), 2), np.int32)
    for padded, matches in zip(indices, found, strict=False):
        padded[: len(matches.indices)] = matches.indices
    return MatchLists(from_host(indices, device), from_host(counts, device))


class LightGlueTask(NamedTuple):
    config: RunConfig

    def prepare(self, block: PairBlock) -> tuple[PackedBlock, NDArray[np.float32]]:
        return block.packed(), concatenated(list(map(_upright_positions, block.keypoints, block.sizes)))

    def work(
        self, prepared: tuple[PackedBlock, NDArray[np.float32]], device: Device
    ) -> Iterator[list[PairRow]]:
        (packed, upright), settings = prepared, self.config.settings
        network = cast(LightGlueMatcher, self.config.lightglue()).on(device)
        descriptors, positions, points = (
            from_host(x, device) for x in (packed.descriptors, upright, packed.points)
        )
        step = _PAIRS_AT_ONCE if network.is_batched else 1
        for first in range(0, len(packed.pairs), step):
            part = packed.part(first, step)
            found = network.match(descriptors, positions, part.spans.T.reshape(-1, 2, 2))
            yield list(verified_rows(part, points, _padded(found, device), settings))
