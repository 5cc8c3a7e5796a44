"""The task that matches and verifies a block of pairs. Its photos are uploaded once, and its pairs go in batches."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensight import kernel as k
from tensight.algorithms.rounding import power_of_two, round_up
from tensight.array import Array, empty, from_host, launch
from tensight.backends import Device
from tensight.collection.colmap import PairRow, pair_ids
from tensight.collection.pairs import Pairs
from tensight.collection.settings import Settings
from tensight.geometry.models import FUNDAMENTAL
from tensight.geometry.search import search
from tensight.geometry.verify import PaddedGeometry
from tensight.graph import primitive
from tensight.ops.neighbors.lower import SetPairs, pairs_at_once
from tensight.ops.neighbors.match import PaddedMatches, match_sets

MIN_INLIERS = 15
"""COLMAP's mapper ignores a pair with fewer."""

# Sizes are rounded to these, so that most blocks share a cached plan.
CAPACITY_STEP = 512
_ROWS_STEP = 16_384


class PairBlock(NamedTuple):
    """Pairs that involve few photos, with those photos' features."""

    pairs: Pairs
    """Of image ids. The photo that comes first by name is the query, so a result does not depend on ids."""
    ids: NDArray[np.int64]
    """Ascending."""
    keypoints: Sequence[NDArray[np.float32]]
    descriptors: Sequence[NDArray[Any]]
    sizes: Sequence[tuple[int, int]]
    """Each photo's stored width and height."""


class PackedBlock(NamedTuple):
    """A block whose photos' features are concatenated."""

    pairs: Pairs
    spans: NDArray[np.int32]
    """As in `SetPairs`."""
    points: NDArray[np.float32]
    descriptors: NDArray[Any]


def concatenated(parts: Sequence[NDArray[Any]], rows: int) -> NDArray[Any]:
    """The parts, which have `rows` in all, concatenated and padded with zero rows."""
    whole = np.zeros(
        (round_up(rows + 1, _ROWS_STEP), max(1, *(part.shape[1] for part in parts))), parts[0].dtype
    )
    if rows:
        np.concatenate([part for part in parts if len(part)], out=whole[:rows])
    return whole


@k.kernel(block=(128, 1))
def _gather_matched_points(
    out: tuple[k.Ref, k.Ref], matches: PaddedMatches[Any], sets: SetPairs, pairs: k.Value, points: k.Ref
) -> None:
    """A thread looks up the (x, y) of both ends of one match."""
    row, pair = k.position()
    with k.if_(row < matches.size[pair]):
        at = 2 * (pair * sets.capacity + row)
        for side, matched in enumerate(out):
            first = sets.spans[2 * side * pairs + pair]
            matched.store_wide(at, points.load_wide(2 * (first + matches.indices[at + side]), 2))


@primitive
def _match_and_verify(
    points: Array, descriptors: Array, sets: SetPairs, settings: Settings
) -> tuple[PaddedMatches[Array], PaddedGeometry[Array]]:
    matches = match_sets(descriptors, sets, settings.ratio)
    first, second = (empty(matches.indices.shape, k.f32, points.device) for _ in range(2))
    launch(
        _gather_matched_points,
        (sets.capacity, first.shape[0]),
        (first, second),
        matches,
        sets,
        first.shape[0],
        points,
    )
    options = settings.threshold, settings.seed, FUNDAMENTAL.samples
    return matches, search(first, second, matches.size, FUNDAMENTAL, *options, 0)


class MatchingTask(NamedTuple):
    settings: Settings

    def prepare(self, block: PairBlock) -> PackedBlock:
        sizes = np.array([len(part) for part in block.keypoints])
        firsts, rows = sizes.cumsum() - sizes, int(sizes.sum())
        a, b = np.searchsorted(block.ids, block.pairs.T)
        spans = np.array([firsts[a], sizes[a], firsts[b], sizes[b]], np.int32)
        points = concatenated([part[:, :2] for part in block.keypoints], rows)
        return PackedBlock(block.pairs, spans, points, concatenated(block.descriptors, rows))

    def work(self, packed: PackedBlock, device: Device) -> Iterator[list[PairRow]]:
        points, descriptors = from_host(packed.points, device), from_host(packed.descriptors, device)
        capacity = round_up(max(1, int(packed.spans[1::2].max())), CAPACITY_STEP)
        # A GPU needs many pairs to hide the wait for each batch. A CPU should report and save more often.
        is_fast = device.target.is_gpu and not device.software
        batch = min(1024, 5 * pairs_at_once(capacity, descriptors.shape[1])) if is_fast else 16
        for first in range(0, len(packed.pairs), batch):
            pairs = packed.pairs[first : first + batch]
            spans = np.zeros((4, min(batch, power_of_two(len(pairs)))), np.int32)  # padded with empty sets
            spans[:, : len(pairs)] = packed.spans[:, first : first + batch]
            sets = SetPairs(from_host(spans, device), capacity)
            yield as_rows(pairs, *_match_and_verify(points, descriptors, sets, self.settings))


def as_rows(pairs: Pairs, matches: PaddedMatches[Any], geometry: PaddedGeometry[Any]) -> list[PairRow]:
    counts = np.asarray(matches.size)
    used = slice(None), slice(round_up(int(counts.max()) + 1, CAPACITY_STEP))
    indices, inliers = np.array(matches.indices[used]), np.asarray(geometry.inliers[used])
    models = np.asarray(geometry.models).astype(np.float64)
    # COLMAP keeps a pair with the lower id first.
    swapped = np.flatnonzero(pairs[:, 0] > pairs[:, 1])
    indices[swapped], models[swapped] = indices[swapped, :, ::-1], models[swapped].mT
    rows = []
    for pair_id, count, both, agree, model in zip(
        pair_ids(pairs).tolist(),
        counts.tolist(),
        indices.view(np.int64)[..., 0],
        inliers,
        models,
        strict=False,
    ):
        kept = both[:count][agree[:count]]
        verified = (kept.tobytes(), model.tobytes()) if len(kept) >= MIN_INLIERS else (b"", None)
        rows.append(PairRow(pair_id, both[:count].tobytes(), *verified))
    return rows
