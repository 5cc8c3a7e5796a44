"""Turns the screen's keys into exact neighbours."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.ops.neighbors.kernels import any_codes, any_exact
from tensight.ops.neighbors.problem import (
    DEPTH,
    GROUP,
    NEVER,
    STEP_BITS,
    WORST_REAL,
    Piece,
    Rows,
    Scheme,
    Streams,
)

DEEPEST_BOUND = 256
"""Past this rank no key is looked up as a bound, and every distance is computed."""

_NONE = 2**31 - 1
_MARGIN = 1 + 2.0**-18  # for the rounding of the bounds themselves, and of exact distances


class Neighbours(NamedTuple):
    """Rows of results, and the part of each that one launch fills: at most a subgroup's worth, a lane for each."""

    distances: Any
    indices: Any
    stride: Any
    first: Any
    size: Any
    resume: Any
    """Nonzero if that part already holds the best of earlier targets."""


class Cutoff(NamedTuple):
    """A query that is certain to fail these tests is given no neighbours. Infinity turns a test off."""

    ratio: Any = math.inf
    distance: Any = math.inf


class _Bounds:
    """Relates one query's keys to true distances, which it measures in the codes' units.

    By the triangle inequality a distance between codes is off by at most their two roundings.
    """

    def __init__(self, half: k.Value, scale: k.Operand, scheme: Scheme) -> None:
        self._square, self._scale, self._scheme = 2.0 * half, scale, scheme
        self._slack, self._rounding = scheme.slack(k.target().lanes), 2 * scheme.rounding

    def root(self, distance: k.Value) -> k.Value:
        """What grows in proportion to the distance between codes."""
        return distance if self._scheme.metric == "l2" else k.sqrt(distance)

    def of(self, distance: k.Value) -> k.Value:
        return self.root(distance) * self._scale * (math.sqrt(2) if self._scheme.metric == "cosine" else 1)

    def above(self, key: k.Value) -> k.Value:
        square = k.maximum(2.0 * key + self._square + self._slack, 0.0)
        return k.where(key < int(WORST_REAL), (k.sqrt(square) + self._rounding) * _MARGIN, 1e9)

    def below(self, key: k.Value) -> k.Value:
        return (k.sqrt(k.maximum(2.0 * key + self._square - self._slack, 0.0)) - self._rounding) / _MARGIN

    def worst_key(self, bound: k.Value) -> k.Value:
        """The greatest key of a group that can hold a target within `bound`."""
        reach = (bound + self._rounding) * _MARGIN
        return k.minimum((reach * reach - self._square + self._slack) * 0.5, WORST_REAL).to(k.i32)


def _precedes(distance: k.Value, index: k.Value, other: k.Value, other_index: k.Value) -> k.Value:
    return (distance < other) | (distance == other) & (index < other_index)


class _Best:
    """A query's nearest targets so far, sorted by distance and then index, one in each lane."""

    def __init__(self, out: Neighbours, row: k.Value) -> None:
        self._out, (self._lane, _) = out, k.position()
        start = row * out.stride + out.first
        self._slot, self._mine = start + self._lane, self._lane < out.size
        resumed = self._mine & (out.resume != 0)
        self._distance = k.var(k.where(resumed, out.distances.load(self._slot, resumed), math.inf))
        self._index = k.var(k.where(resumed, out.indices.load(self._slot, resumed), -1))
        # Neighbours up to this one were found by earlier launches.
        self._floor = k.where(out.first > 0, out.distances.load(start - 1, out.first > 0), -1.0)
        self._floor_index = out.indices.load(start - 1, out.first > 0)
        self.worst = k.var(self._last())

    def _last(self) -> k.Value:
        return k.subgroup.greatest(k.where(self._mine, self._distance, 0.0))

    def offer(self, distance: k.Value, index: k.Value, possible: k.Value) -> None:
        """Take in the targets that the lanes hold, nearest first. Lanes may repeat one another."""
        possible = possible & ~_precedes(distance, index, self._floor, self._floor_index + 1)
        waiting, nearest = k.var(k.where(possible, distance.bits(k.i32), _NONE)), k.var(0, k.i32)

        def more() -> k.Value:
            nearest.set(k.subgroup.least(waiting.get()))  # distances order as their bits do
            return nearest <= self.worst.bits(k.i32)

        with k.while_(more):
            new, new_index = nearest.bits(k.f32), k.subgroup.least(k.where(waiting == nearest, index, _NONE))
            waiting.set(k.where(index == new_index, _NONE, waiting))
            lower, lower_index = (
                k.subgroup.from_below(self._distance.get()),
                k.subgroup.from_below(self._index.get()),
            )
            moves = _precedes(new, new_index, self._distance, self._index)
            shifts = (self._lane > 0) & _precedes(new, new_index, lower, lower_index)
            self._distance.set(k.where(shifts, lower, k.where(moves, new, self._distance)))
            self._index.set(k.where(shifts, lower_index, k.where(moves, new_index, self._index)))
            self.worst.set(self._last())

    def save(self) -> None:
        with k.if_(self._mine):
            self._out.distances[self._slot] = self._distance
            self._out.indices[self._slot] = self._index


def _next_key(keys: k.Ref, start: k.Value, count: k.Value, after: k.Operand) -> k.Value:
    """The least key above `after`. Skipping equal keys only makes a bound looser."""
    lane, _ = k.position()
    least = k.var(_NONE, k.i32)
    for first in k.loop(0, count, k.target().lanes):
        key = keys.load(start + first + lane, first + lane < count)
        least.set(k.minimum(least, k.where((first + lane < count) & (key > after), key, _NONE)))
    return k.subgroup.least(least.get())


def _candidates(
    keys: k.Ref, start: k.Value, streams: Streams, worst: k.Value
) -> Iterator[tuple[k.Value, k.Value]]:
    """Loop over the stream and step of each group that may have a key up to `worst`."""
    lane, _ = k.position()
    step_mask = (1 << STEP_BITS) - 1
    for first in k.loop(0, streams.total, k.target().lanes):
        exists = first + lane < streams.total
        ranked = [keys.load(start + depth * streams.total + first + lane, exists) for depth in range(DEPTH)]
        passing = k.add_up((exists & (key <= worst)).to(k.i32) for key in ranked)
        # All that a lane has to say goes into one integer, so that one reduction hands it to the subgroup.
        note = lane.to(k.i32) << 2 | passing
        for key in reversed(ranked[:-1]):
            note = note << STEP_BITS | key & step_mask
        note = k.where(passing > 0, note, _NONE)
        current = k.var(k.subgroup.least(note))
        with k.while_(lambda: current != _NONE):  # noqa: B023 (traced at once)
            head = current >> (DEPTH - 1) * STEP_BITS
            overflowed = head & 3 == DEPTH
            for turn in k.loop(0, k.where(overflowed, streams.steps, head & 3)):
                listed = current >> (turn & 1) * STEP_BITS & step_mask
                yield first + (head >> 2), k.where(overflowed, turn, listed)
            current.set(k.subgroup.least(k.where(note > current, note, _NONE)))


@k.kernel(subgroup=True)
def settle(
    out: Neighbours,
    keys: k.Ref,
    streams: Streams,
    queries: Rows,
    own: Piece,
    targets: Rows,
    theirs: Piece,
    header: k.Ref,
    cutoff: Cutoff | None,
    *,
    scheme: Scheme,
) -> None:
    """A subgroup for each query."""
    lane, place = k.position()
    pair, position = place // own.room, place % own.room
    queries, own = any_codes.of_pair(queries, own, pair, header)
    targets, theirs = any_codes.of_pair(targets, theirs, pair, header)
    with k.if_(position < own.size):
        query, half = any_codes.source_row(queries, own, pair, position), own.halves[place]
        bounds, best = (
            _Bounds(half, any_codes.scale(header, scheme), scheme),
            _Best(out, pair * queries.size + query),
        )
        start, count, rank = place * DEPTH * streams.total, DEPTH * streams.total, out.first + out.size
        # Each key vouches for one target, so the key of the last rank wanted bounds that neighbour's distance.
        nearest = _next_key(keys, start, count, -_NONE)
        ranked = k.var(k.where(rank > DEEPEST_BOUND, _NONE, nearest))
        for _ in k.loop(1, k.where(rank > DEEPEST_BOUND, 0, rank)):
            ranked.set(_next_key(keys, start, count, ranked))
        bound = k.minimum(bounds.above(ranked), bounds.of(best.worst) * _MARGIN + 1.0)
        hopeful = half < NEVER
        if cutoff is not None:
            reach = k.minimum(bound * bounds.root(cutoff.ratio), bounds.of(cutoff.distance) + 1.0)
            hopeful = hopeful & (bounds.below(nearest) <= reach)
        with k.if_(hopeful):
            for stream, step in _candidates(keys, start, streams, bounds.worst_key(bound)):
                group = partial(scheme.member, stream, step, streams.steps)
                for first in range(0, GROUP, size := any_exact.batch_size()):
                    members = [first + member for member in (*range(size), lane & size - 1)]
                    *rows, row = (
                        theirs.start + k.minimum(group(member), theirs.size - 1) for member in members
                    )
                    distance = any_exact.distances(queries, query, targets, rows, scheme)
                    real = (group(members[-1]) < theirs.size) & k.is_finite(distance)
                    best.offer(distance, row.to(k.i32), real & (bounds.of(distance) <= bound))
        best.save()
