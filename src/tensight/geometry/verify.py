"""Deciding whether a matrix has more inliers than chance would give it, and writing the results."""

from functools import reduce
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.geometry import thread_groups
from tensight.geometry.candidates import RECORD, Candidates, best_so_far
from tensight.geometry.models import Model
from tensight.geometry.propose import pick, scramble
from tensight.geometry.table import NEIGHBOURS, Table, Tables
from tensight.geometry.vectors import Vector
from tensight.kernel.math.elementary import log

_MISPAIRINGS = 2048
_FALSE_ALARMS = 0.01
_MOST_TRIALS = 1e7  # what the samples and their refinement amount to


class PaddedGeometry(NamedTuple):
    """The geometry of each pair of a batch."""

    models: Any
    """float32, (pairs, 3, 3). Zeros for a pair with no model."""
    inliers: Any
    """bool, (pairs, capacity). False past a pair's count, and for a pair with no model."""
    inlier_counts: Any
    """int32, (pairs,). 0 for a pair with no model, and for no other."""


def _is_distinct(table: Table, index: k.Value) -> k.Value:
    """Whether none of the next matches has a point in the same place. Detectors report many points twice."""
    own, distinct = table.cells(index), k.var(table.usable(index))
    at_once = 32 if k.target().is_gpu else 8  # a GPU waits for memory once in each turn
    for first in k.loop(1, NEIGHBOURS + 1, at_once):
        for other in [index + (first + n) for n in range(at_once)]:
            cells = table.cells(other)
            distinct.set(distinct & ((cells[0] != own[0]) & (cells[1] != own[1]) | (other >= table.count)))
    return distinct.get()


def _mispaired(model: Model, table: Table, matrix: Vector) -> list[k.Value]:
    """How many wrong pairings of the points were tried, and how many agree with the matrix.

    This sees what the areas alone do not: points in clusters or on a line, and matrices that collapse them.
    """
    tried, agreed = k.var(0.0), k.var(0.0)
    at_once = 4 if k.target().is_gpu else 1
    for first in thread_groups.sweep(_MISPAIRINGS // at_once):
        for trial in range(at_once):
            bits = scramble(first.to(k.u32) * at_once + (trial + 1))
            index, partner = pick(bits, table.count), pick(scramble(bits), table.count)
            counted = ((index != partner) & table.usable(index) & table.usable(partner)).to(k.f32)
            error = model.error(matrix, table.match(index, partner), table.thresholds)
            tried.set(tried + counted)
            agreed.set(agreed + k.where(error <= 1.0, counted, 0.0))
    return [tried.get(), agreed.get()]


def _is_significant(model: Model, matches: k.Value, inliers: k.Value, chance: k.Value) -> k.Value:
    """Whether the number of trials times the odds of so many inliers in one, by Chernoff's bound, is small."""
    size = model.sample_size
    samples = reduce(k.Value.__mul__, [k.clamp(matches - n, 1.0, 1e4) / (size - n) for n in range(size)])
    extra, expected = k.maximum(inliers - size, 1e-9), k.maximum((matches - size) * chance, 1e-20)
    surprise = extra * log(extra / expected) - extra + expected
    needed = log(k.minimum(samples, _MOST_TRIALS) / _FALSE_ALARMS)
    return (extra > 1.5 * expected) & (extra >= 1.0) & (surprise > needed)


@k.kernel(subgroup=True)
def judge(
    tables: Tables,
    candidates: Candidates,
    out: PaddedGeometry,
    capacity: k.Value,
    trusted: k.Value,
    *,
    model: Model,
) -> None:
    """A crew takes a pair's final matrix. If the pair has `trusted` matches, all inliers, it needs no test."""
    _, pair = k.position()
    table = Table(tables, pair)
    best, top = best_so_far(candidates, pair)
    final = (pair * candidates.slots + candidates.filled) * RECORD
    start = k.where(candidates.records[final + 9] > 0.5 * top, final, best)  # unless the refit went astray
    matrix = [candidates.records[start + n] for n in range(9)]

    def agrees(index: k.Value) -> k.Value:
        return (model.error(matrix, table.match(index), table.thresholds) <= 1.0) & table.usable(index)

    found = k.var(0, k.i32)
    with k.if_(top > 0.0):
        sums = [k.var(0.0) for _ in range(3)]
        for index in thread_groups.sweep(table.count):
            inlier, distinct = agrees(index), _is_distinct(table, index)
            for total, flag in zip(sums, (inlier, distinct, inlier & distinct), strict=True):
                total.set(total + flag.to(k.f32))
        inliers, matches, support, tried, agreed = k.workgroup.totals(
            [*sums, *_mispaired(model, table, matrix)]
        )
        chance = k.maximum(model.chance(table.thresholds), agreed / k.maximum(tried, 1.0))
        exact = (table.count == trusted) & (inliers == trusted)
        found.set(k.where(exact | _is_significant(model, matches, support, chance), inliers, 0.0))
    for index in thread_groups.sweep(capacity):
        with k.if_(index < capacity):
            out.inliers[pair * capacity + index] = agrees(index) & (index < table.count) & (found > 0)
    with k.subgroup.once():
        out.inlier_counts[pair] = found
        for n, entry in enumerate(model.in_pixels(matrix, table.transform(0), table.transform(1))):
            out.models[pair * 9 + n] = k.where(found > 0, entry, 0.0)
