"""The rerank: turns the coarse search's keys into exact neighbours."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.ops.neighbors.kernels import any_codes, any_exact
from tensight.ops.neighbors.problem import (
    GROUP,
    INVALID_SCORE,
    KEYS_PER_BUCKET,
    MAX_VALID_SCORE,
    STEP_BITS,
    Buckets,
    DescriptorRows,
    EncodedRows,
    SearchConfig,
)

_MOST_BOUNDED_RANK = 256
"""For a neighbour past this rank no key is looked up as a bound, and every distance is computed."""

_NONE = 2**31 - 1
_MARGIN = 1 + 2.0**-18  # for the rounding of the bounds themselves, and of exact distances


class RerankOutput(NamedTuple):
    """The results, and the `size` columns from `first` on that one launch fills: at most one for each lane."""

    distances: Any
    indices: Any
    stride: Any
    first: Any
    size: Any
    resume: Any
    """Nonzero if those columns already hold the best of earlier panels of targets."""


class Cutoff(NamedTuple):
    """A query that is certain to fail these tests is given no neighbours. Infinity turns a test off."""

    ratio: Any = math.inf
    distance: Any = math.inf


class _DistanceBounds:
    """Relates one query's keys to true distances, which it measures in the codes' units.

    By the triangle inequality a distance between codes is off by at most their two roundings.
    """

    def __init__(self, half_square: k.Value, header: k.Ref, config: SearchConfig) -> None:
        self._square, self._scale, self._config = 2.0 * half_square, any_codes.scale(header, config), config
        measured = header[1].bits(k.f32) if config.code == "uint7" else 0.0
        self._slack, self._rounding = config.slack(k.target().lanes), 2 * (config.rounding + measured)

    def linear(self, distance: k.Value) -> k.Value:
        """What is proportional to the distance between codes: for cosine and Hamming, the square root."""
        return distance if self._config.metric == "l2" else k.sqrt(distance)

    def in_code_units(self, distance: k.Value) -> k.Value:
        return self.linear(distance) * self._scale * (math.sqrt(2) if self._config.metric == "cosine" else 1)

    def upper(self, key: k.Value) -> k.Value:
        """An upper bound on the distance to the nearest target of the key's group."""
        square = k.maximum(2.0 * key + self._square + self._slack, 0.0)
        return k.where(key < int(MAX_VALID_SCORE), (k.sqrt(square) + self._rounding) * _MARGIN, 1e9)

    def lower(self, key: k.Value) -> k.Value:
        """A lower bound on the distance to every target of the key's group."""
        return (k.sqrt(k.maximum(2.0 * key + self._square - self._slack, 0.0)) - self._rounding) / _MARGIN

    def worst_key(self, bound: k.Value) -> k.Value:
        """The greatest key of a group that can hold a target within `bound`."""
        limit = (bound + self._rounding) * _MARGIN
        return k.minimum((limit * limit - self._square + self._slack) * 0.5, MAX_VALID_SCORE).to(k.i32)


def _precedes(distance: k.Value, index: k.Value, other: k.Value, other_index: k.Value) -> k.Value:
    return (distance < other) | (distance == other) & (index < other_index)


class _SortedNeighbours:
    """A query's nearest targets so far, sorted by distance and then index, one in each lane."""

    def __init__(self, out: RerankOutput, row: k.Value) -> None:
        self._out, (self._lane, _) = out, k.position()
        start = row * out.stride + out.first
        self._slot, self._is_used = start + self._lane, self._lane < out.size
        resumed = self._is_used & (out.resume != 0)
        self._distance = k.var(k.where(resumed, out.distances.load(self._slot, resumed), math.inf))
        self._index = k.var(k.where(resumed, out.indices.load(self._slot, resumed), -1))
        # Neighbours up to this one were found by earlier launches.
        self._floor = k.where(out.first > 0, out.distances.load(start - 1, out.first > 0), -1.0)
        self._floor_index = out.indices.load(start - 1, out.first > 0)
        self.worst = k.var(self._last())

    def _last(self) -> k.Value:
        return k.subgroup.max(k.where(self._is_used, self._distance, 0.0))

    def insert(self, distance: k.Value, index: k.Value, possible: k.Value) -> None:
        """Insert the targets of the lanes where `possible` holds, nearest first. Lanes may hold duplicates."""
        possible = possible & ~_precedes(distance, index, self._floor, self._floor_index + 1)
        pending, nearest = k.var(k.where(possible, distance.bits(k.i32), _NONE)), k.var(0, k.i32)

        def more() -> k.Value:
            nearest.set(k.subgroup.min(pending.get()))  # distances order as their bits do
            return nearest <= self.worst.bits(k.i32)

        with k.while_(more):
            new, new_index = nearest.bits(k.f32), k.subgroup.min(k.where(pending == nearest, index, _NONE))
            pending.set(k.where(index == new_index, _NONE, pending))
            lower = k.subgroup.shuffle_up(self._distance.get())
            lower_index = k.subgroup.shuffle_up(self._index.get())
            moves = _precedes(new, new_index, self._distance, self._index)
            shifts = (self._lane > 0) & _precedes(new, new_index, lower, lower_index)
            self._distance.set(k.where(shifts, lower, k.where(moves, new, self._distance)))
            self._index.set(k.where(shifts, lower_index, k.where(moves, new_index, self._index)))
            self.worst.set(self._last())

    def save(self) -> None:
        with k.if_(self._is_used):
            self._out.distances[self._slot] = self._distance
            self._out.indices[self._slot] = self._index


def _next_key(keys: k.Ref, start: k.Value, count: k.Value, after: k.Operand) -> k.Value:
    """The least key above `after`. Skipping equal keys only makes a bound looser."""
    lane, _ = k.position()
    least = k.var(_NONE, k.i32)
    for first in k.loop(0, count, k.target().lanes):
        key = keys.load(start + first + lane, first + lane < count)
        least.set(k.minimum(least, k.where((first + lane < count) & (key > after), key, _NONE)))
    return k.subgroup.min(least.get())


def _candidates(
    keys: k.Ref, start: k.Value, buckets: Buckets, worst: k.Value
) -> Iterator[tuple[k.Value, k.Value]]:
    """Loop over the bucket and step of each group that may have a key up to `worst`.

    If all of a bucket's keys pass, the coarse search may have dropped others that would, so all its groups are given.
    """
    lane, _ = k.position()
    step_mask = (1 << STEP_BITS) - 1
    for first in k.loop(0, buckets.total, k.target().lanes):
        exists = first + lane < buckets.total
        ranked = [
            keys.load(start + rank * buckets.total + first + lane, exists) for rank in range(KEYS_PER_BUCKET)
        ]
        passing = k.add_up((exists & (key <= worst)).to(k.i32) for key in ranked)
        # Pack the lane's number, its count of passing keys and their steps into one integer, so that one reduction
        # hands them to the whole subgroup.
        packed = lane.to(k.i32) << 2 | passing
        for key in reversed(ranked[:-1]):
            packed = packed << STEP_BITS | key & step_mask
        packed = k.where(passing > 0, packed, _NONE)
        current = k.var(k.subgroup.min(packed))
        with k.while_(lambda: current != _NONE):  # noqa: B023 (traced at once)
            head = current >> (KEYS_PER_BUCKET - 1) * STEP_BITS
            overflowed = head & 3 == KEYS_PER_BUCKET
            for iteration in k.loop(0, k.where(overflowed, buckets.steps, head & 3)):
                listed = current >> (iteration & 1) * STEP_BITS & step_mask
                yield first + (head >> 2), k.where(overflowed, iteration, listed)
            current.set(k.subgroup.min(k.where(packed > current, packed, _NONE)))


@k.kernel(subgroup=True)
def rerank(
    out: RerankOutput,
    keys: k.Ref,
    buckets: Buckets,
    queries: DescriptorRows,
    query_codes: EncodedRows,
    targets: DescriptorRows,
    target_codes: EncodedRows,
    header: k.Ref,
    cutoff: Cutoff | None,
    *,
    config: SearchConfig,
) -> None:
    """A subgroup finds one query's exact neighbours, among the groups that its keys cannot rule out."""
    lane, slot = k.position()
    pair, position = slot // query_codes.capacity, slot % query_codes.capacity
    queries, query_codes = any_codes.for_pair(queries, query_codes, pair, header)
    targets, target_codes = any_codes.for_pair(targets, target_codes, pair, header)
    with k.if_(position < query_codes.size):
        query = any_codes.source_row(queries, query_codes, pair, position)
        half_square = query_codes.half_squares[slot]
        bounds = _DistanceBounds(half_square, header, config)
        best = _SortedNeighbours(out, pair * queries.size + query)
        start, count = slot * KEYS_PER_BUCKET * buckets.total, KEYS_PER_BUCKET * buckets.total
        rank = out.first + out.size
        # Each key is the score of a different target, so the nth least key bounds the nth neighbour's distance.
        nearest = _next_key(keys, start, count, -_NONE)
        ranked = k.var(k.where(rank > _MOST_BOUNDED_RANK, _NONE, nearest))
        for _ in k.loop(1, k.where(rank > _MOST_BOUNDED_RANK, 0, rank)):
            ranked.set(_next_key(keys, start, count, ranked))
        bound = k.minimum(bounds.upper(ranked), bounds.in_code_units(best.worst) * _MARGIN + 1.0)
        may_match = half_square < INVALID_SCORE
        if cutoff is not None:
            limit = k.minimum(
                bound * bounds.linear(cutoff.ratio), bounds.in_code_units(cutoff.distance) + 1.0
            )
            may_match = may_match & (bounds.lower(nearest) <= limit)
        with k.if_(may_match):
            for bucket, step in _candidates(keys, start, buckets, bounds.worst_key(bound)):
                group = partial(config.target_position, bucket, step, buckets.steps)
                for first in range(0, GROUP, size := any_exact.batch_size()):
                    members = [first + member for member in (*range(size), lane & size - 1)]
                    *rows, row = (
                        target_codes.start + k.minimum(group(member), target_codes.size - 1)
                        for member in members
                    )
                    distance = any_exact.distances(queries, query, targets, rows, config)
                    is_valid = (group(members[-1]) < target_codes.size) & k.is_finite(distance)
                    best.insert(distance, row.to(k.i32), is_valid & (bounds.in_code_units(distance) <= bound))
        best.save()
