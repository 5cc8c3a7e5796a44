"""The matrices that a search keeps between its kernels, and how they are scored."""

from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.geometry.models import Model

PER_ROUND = 4
"""How many of a round's proposals are refined."""
RECORD = 10
"""Floats in a candidate: its matrix, and then its score, which is 0 if it has no matrix."""
BLOCK = 32
"""Samples that share one proposal, the best of them."""
BLOCK_BITS = 16
"""A leader is a proposal's score above its block's number, so that one atomic maximum picks the best."""


class Proposals(NamedTuple):
    """A round's matrices, before refinement."""

    matrices: Any
    """(pairs, blocks, 9)"""
    leaders: Any
    """(pairs, slots): for each candidate, the proposal that it will start from, or 0."""
    blocks: Any


class Candidates(NamedTuple):
    records: Any
    """(pairs, slots, RECORD)"""
    slots: Any
    filled: Any
    """The slots that earlier rounds filled."""


def closeness(error: k.Value, inverse_reach: k.Operand) -> k.Value:
    """1 for no error, falling to 0 at the reach. Its square is Tukey's weight and its cube Tukey's score."""
    left = 1.0 - error * inverse_reach
    return k.where(left > 0.0, left, 0.0)


def score(model: Model, error: k.Value, weight: k.Value) -> k.Value:
    near = closeness(error, model.reach**-2)
    return near * near * (near * weight)


def best_so_far(candidates: Candidates, pair: k.Value) -> tuple[k.Value, k.Value]:
    """Where the best candidate's record starts, and its score. Ties go to the earliest."""
    first = pair * candidates.slots * RECORD
    best, top = k.var(first), k.var(0.0)
    for start in k.loop(first, first + candidates.filled * RECORD, PER_ROUND * RECORD):
        for at in [start + n * RECORD for n in range(PER_ROUND)]:
            found = candidates.records[at + 9]
            best.set(k.where(found > top, at, best))
            top.set(k.maximum(found, top))
    return best.get(), top.get()
