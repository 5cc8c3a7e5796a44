"""The models that a search keeps between its kernels, and the score that ranks them.

A hypothesis is a solution of one minimal sample. A candidate is a hypothesis after local optimisation, with its score
on all the matches. Each round fills `CANDIDATES_PER_ROUND` slots, and the final refinement one more.
"""

from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.geometry.models import GeometricModel

CANDIDATES_PER_ROUND = 4
"""How many of a round's hypotheses get local optimisation."""
BLOCK_SAMPLES = 32
"""Samples are drawn in blocks of this many. Only a block's best hypothesis is stored."""
BLOCK_BITS = 16
"""The low bits of a key of `Hypotheses.best_keys`, which hold the block's number."""


class Hypotheses(NamedTuple):
    """The best hypothesis of each block of the current round."""

    parameters: Any
    """(pairs, blocks, parameter_count)"""
    best_keys: Any
    """(pairs, slots): for each candidate, the key of the hypothesis that it starts from, or 0 for none.

    A key has the score above the block's number, so that one atomic maximum picks the best block.
    """
    blocks: Any


class CandidateModels(NamedTuple):
    records: Any
    """(pairs, slots, parameter_count + 1): a candidate's parameters, and then its score, which is 0 if it has none."""
    slots: Any
    filled: Any
    """The number of slots that earlier rounds filled."""


def tukey_base(squared_error: k.Value, inverse_squared_scale: k.Operand) -> k.Value:
    """max(1 - (error / scale)^2, 0). Its square is Tukey's biweight, and its cube is 1 minus Tukey's loss."""
    base = 1.0 - squared_error * inverse_squared_scale
    return k.where(base > 0.0, base, 0.0)


def match_score(model: GeometricModel, squared_error: k.Value, weight: k.Value) -> k.Value:
    """What a match adds to a model's score: its weight for no error, falling to 0 at the model's `score_scale`."""
    base = tukey_base(squared_error, model.score_scale**-2)
    if model.fine_scale is None:
        return base * base * (base * weight)
    fine = tukey_base(squared_error, model.fine_scale**-2)
    return (base * base * base + fine * fine * fine) * (0.5 * weight)


def best_candidate(
    model: GeometricModel, candidates: CandidateModels, pair: k.Value
) -> tuple[k.Value, k.Value]:
    """The offset of the best record of the rounds so far, and its score. Ties go to the earliest."""
    length = model.parameter_count + 1
    first = pair * candidates.slots * length
    best, best_score = k.var(first), k.var(0.0)
    for start in k.loop(first, first + candidates.filled * length, CANDIDATES_PER_ROUND * length):
        for at in [start + n * length for n in range(CANDIDATES_PER_ROUND)]:
            score = candidates.records[at + model.parameter_count]
            best.set(k.where(score > best_score, at, best))
            best_score.set(k.maximum(score, best_score))
    return best.get(), best_score.get()
