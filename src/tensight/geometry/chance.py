"""The test against chance, a contrario: a model passes if unrelated matches would seldom give any so many inliers."""

from functools import reduce

from tensight import kernel as k
from tensight.geometry.hypotheses import hash_bits, random_below
from tensight.geometry.match_table import DUPLICATE_WINDOW, MatchTable
from tensight.geometry.models import GeometricModel
from tensight.geometry.vectors import Vector
from tensight.geometry.workgroups import workgroup_loop
from tensight.kernel.math.elementary import log

_RANDOM_PAIRINGS = 2048
_FALSE_ALARMS = 0.01  # the most models, on average, that may pass for a pair of unrelated images
_MOST_TRIALS = 1e7  # the number of models that the samples and their refinement are taken to try


def is_distinct(table: MatchTable, index: k.Value) -> k.Value:
    """Whether none of the next matches has a point in the same cell. Detectors report many points twice."""
    own, distinct = table.cells(index), k.var(table.usable(index))
    unroll = 32 if k.target().is_gpu else 8  # a GPU waits for memory once in each iteration
    for first in k.loop(1, DUPLICATE_WINDOW + 1, unroll):
        for other in [index + (first + n) for n in range(unroll)]:
            cells = table.cells(other)
            distinct.set(distinct & ((cells[0] != own[0]) & (cells[1] != own[1]) | (other >= table.count)))
    return distinct.get()


def random_pairings(model: GeometricModel, table: MatchTable, parameters: Vector) -> list[k.Value]:
    """Pair points of different matches at random. Returns how many pairings this thread tried, and how many fit.

    Their ratio is the inlier rate by chance. It sees what `chance_inlier_rate` does not: points in clusters or on a
    line, and models that collapse them.
    """
    tried, fitted = k.var(0.0), k.var(0.0)
    unroll = 4 if k.target().is_gpu else 1
    for first in workgroup_loop(_RANDOM_PAIRINGS // unroll):
        for trial in range(unroll):
            bits = hash_bits(first.to(k.u32) * unroll + (trial + 1))
            index, partner = random_below(bits, table.count), random_below(hash_bits(bits), table.count)
            counted = ((index != partner) & table.usable(index) & table.usable(partner)).to(k.f32)
            squared_error = model.squared_error(parameters, table.match(index, partner), table.metric)
            tried.set(tried + counted)
            fitted.set(fitted + k.where(squared_error <= 1.0, counted, 0.0))
    return [tried.get(), fitted.get()]


def is_significant(
    size: int, matches: k.Value, inliers: k.Value, chance_rate: k.Value, solutions: int = 1
) -> k.Value:
    """Whether the number of trials, times the probability of so many inliers in one, is below `_FALSE_ALARMS`.

    The trials are the solutions of all samples of `size` matches, up to `_MOST_TRIALS`. A sample fits its own model,
    so only the extra inliers count. The probability is Chernoff's bound, exp(-surprise).
    """
    samples = reduce(k.Value.__mul__, [k.clamp(matches - n, 1.0, 1e4) / (size - n) for n in range(size)])
    extra, expected = k.maximum(inliers - size, 1e-9), k.maximum((matches - size) * chance_rate, 1e-20)
    surprise = extra * log(extra / expected) - extra + expected
    needed = log(k.minimum(samples * solutions, _MOST_TRIALS) / _FALSE_ALARMS)
    return (extra > 1.5 * expected) & (extra >= 1.0) & (surprise > needed)
