"""Deciding whether a matrix has more inliers than chance would give it, and writing the results.

The test is a contrario: a matrix passes if unrelated matches would seldom give any matrix so many inliers.
"""

from functools import reduce
from typing import Any, Generic, NamedTuple

from tensight import kernel as k
from tensight.array.typing import ArrayT
from tensight.geometry.candidates import RECORD_LENGTH, CandidateModels, best_candidate
from tensight.geometry.hypotheses import hash_bits, random_below
from tensight.geometry.match_table import DUPLICATE_WINDOW, MatchTable, MatchTables
from tensight.geometry.models import GeometricModel
from tensight.geometry.vectors import Vector
from tensight.geometry.workgroups import workgroup_loop
from tensight.kernel.math.elementary import log

_RANDOM_PAIRINGS = 2048
_FALSE_ALARMS = 0.01  # the most matrices, on average, that may pass for a pair of unrelated images
_MOST_TRIALS = 1e7  # the number of matrices that the samples and their refinement are taken to try


class PaddedGeometry(NamedTuple, Generic[ArrayT]):
    """The geometry of each pair of a batch."""

    models: ArrayT
    """float32, (pairs, 3, 3). Zeros for a pair with no model."""
    inliers: ArrayT
    """bool, (pairs, capacity). False past a pair's count, and for a pair with no model."""
    inlier_counts: ArrayT
    """int32, (pairs,). 0 for a pair with no model, and for no other."""


def _is_distinct(table: MatchTable, index: k.Value) -> k.Value:
    """Whether none of the next matches has a point in the same cell. Detectors report many points twice."""
    own, distinct = table.cells(index), k.var(table.usable(index))
    unroll = 32 if k.target().is_gpu else 8  # a GPU waits for memory once in each iteration
    for first in k.loop(1, DUPLICATE_WINDOW + 1, unroll):
        for other in [index + (first + n) for n in range(unroll)]:
            cells = table.cells(other)
            distinct.set(distinct & ((cells[0] != own[0]) & (cells[1] != own[1]) | (other >= table.count)))
    return distinct.get()


def _random_pairings(model: GeometricModel, table: MatchTable, matrix: Vector) -> list[k.Value]:
    """Pair points of different matches at random. Returns how many pairings this thread tried, and how many fit.

    Their ratio is the inlier rate by chance. It sees what `chance_inlier_rate` does not: points in clusters or on a
    line, and matrices that collapse them.
    """
    tried, fitted = k.var(0.0), k.var(0.0)
    unroll = 4 if k.target().is_gpu else 1
    for first in workgroup_loop(_RANDOM_PAIRINGS // unroll):
        for trial in range(unroll):
            bits = hash_bits(first.to(k.u32) * unroll + (trial + 1))
            index, partner = random_below(bits, table.count), random_below(hash_bits(bits), table.count)
            counted = ((index != partner) & table.usable(index) & table.usable(partner)).to(k.f32)
            squared_error = model.squared_error(matrix, table.match(index, partner), table.thresholds)
            tried.set(tried + counted)
            fitted.set(fitted + k.where(squared_error <= 1.0, counted, 0.0))
    return [tried.get(), fitted.get()]


def _is_significant(
    model: GeometricModel, matches: k.Value, inliers: k.Value, chance_rate: k.Value
) -> k.Value:
    """Whether the number of trials, times the probability of so many inliers in one, is below `_FALSE_ALARMS`.

    The trials are the possible samples, up to `_MOST_TRIALS`. A sample fits its own matrix, so only the extra inliers
    count. The probability is Chernoff's bound, exp(-surprise).
    """
    size = model.sample_size
    samples = reduce(k.Value.__mul__, [k.clamp(matches - n, 1.0, 1e4) / (size - n) for n in range(size)])
    extra, expected = k.maximum(inliers - size, 1e-9), k.maximum((matches - size) * chance_rate, 1e-20)
    surprise = extra * log(extra / expected) - extra + expected
    needed = log(k.minimum(samples, _MOST_TRIALS) / _FALSE_ALARMS)
    return (extra > 1.5 * expected) & (extra >= 1.0) & (surprise > needed)


@k.kernel(subgroup=True)
def ransac_verify(
    tables: MatchTables,
    candidates: CandidateModels,
    out: PaddedGeometry[Any],
    capacity: k.Value,
    exact_count: k.Value,
    *,
    model: GeometricModel,
) -> None:
    """A workgroup tests a pair's final matrix. If the pair has `exact_count` matches, all inliers, it needs no test."""
    _, pair = k.position()
    table = MatchTable(tables, pair)
    best, best_score = best_candidate(candidates, pair)
    final = (pair * candidates.slots + candidates.filled) * RECORD_LENGTH
    # If the final refinement lost half the score, it diverged, and the matrix that it started from is used.
    start = k.where(candidates.records[final + 9] > 0.5 * best_score, final, best)
    matrix = [candidates.records[start + n] for n in range(9)]

    def is_inlier(index: k.Value) -> k.Value:
        return (model.squared_error(matrix, table.match(index), table.thresholds) <= 1.0) & table.usable(
            index
        )

    inlier_count = k.var(0, k.i32)
    with k.if_(best_score > 0.0):
        sums = [k.var(0.0) for _ in range(3)]
        for index in workgroup_loop(table.count):
            inlier, distinct = is_inlier(index), _is_distinct(table, index)
            for total, flag in zip(sums, (inlier, distinct, inlier & distinct), strict=True):
                total.set(total + flag.to(k.f32))
        sums_and_pairings = [*sums, *_random_pairings(model, table, matrix)]
        inliers, distinct_matches, distinct_inliers, tried, fitted = k.workgroup.sums(sums_and_pairings)
        chance_rate = k.maximum(model.chance_inlier_rate(table.thresholds), fitted / k.maximum(tried, 1.0))
        is_exact = (table.count == exact_count) & (inliers == exact_count)
        passes = is_exact | _is_significant(model, distinct_matches, distinct_inliers, chance_rate)
        inlier_count.set(k.where(passes, inliers, 0.0))
    for index in workgroup_loop(capacity):
        with k.if_(index < capacity):
            out.inliers[pair * capacity + index] = (
                is_inlier(index) & (index < table.count) & (inlier_count > 0)
            )
    with k.subgroup.once():
        out.inlier_counts[pair] = inlier_count
        for n, entry in enumerate(model.denormalise(matrix, table.transform(0), table.transform(1))):
            out.models[pair * 9 + n] = k.where(inlier_count > 0, entry, 0.0)
