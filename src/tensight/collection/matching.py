"""The task that matches and verifies a block of pairs. Its photos are uploaded once, and its pairs go in batches."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensight.algorithms.rounding import power_of_two, round_up
from tensight.array import from_host
from tensight.backends import Device
from tensight.collection.blocks import CAPACITY_STEP, PackedBlock, PairBlock
from tensight.collection.colmap import PairRow
from tensight.collection.pair_rows import verified_rows
from tensight.collection.settings import Settings
from tensight.collection.verification import MatchLists
from tensight.ops.neighbors.lower import SetPairs, pairs_at_once
from tensight.ops.neighbors.match import match_sets


class MatchingTask(NamedTuple):
    settings: Settings

    def prepare(self, block: PairBlock) -> PackedBlock:
        return block.packed()

    def work(self, packed: PackedBlock, device: Device) -> Iterator[list[PairRow]]:
        points, descriptors = from_host(packed.points, device), from_host(packed.descriptors, device)
        capacity = round_up(max(1, int(packed.spans[1::2].max())), CAPACITY_STEP)
        # A GPU needs many pairs to hide the wait for each batch. A CPU should report and save more often.
        is_fast = device.target.is_gpu and not device.software
        batch = min(1024, 5 * pairs_at_once(capacity, descriptors.shape[1])) if is_fast else 16
        earlier: Iterator[PairRow] | None = None
        for first in range(0, len(packed.pairs), batch):
            part = packed.part(first, batch)
            # The batch is padded with empty sets, so that most batches share a cached plan.
            spans = np.zeros((4, min(batch, power_of_two(len(part.pairs)))), np.int32)
            spans[:, : len(part.pairs)] = part.spans
            sets = SetPairs(from_host(spans, device), capacity)
            found = match_sets(descriptors, sets, self.settings.ratio, self.settings.extractor == "sift")
            if earlier is not None:  # its rows are made while a GPU matches this batch
                yield list(earlier)
            earlier = verified_rows(part, points, MatchLists(found.indices, found.size), self.settings)
            if not is_fast or first + batch >= len(packed.pairs):
                yield list(earlier)
                earlier = None
