"""Fitting a matrix to all the matches near it: Gauss-Newton steps on Tukey's loss."""

from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.geometry import thread_groups
from tensight.geometry.candidates import (
    BLOCK_BITS,
    RECORD,
    Candidates,
    Proposals,
    best_so_far,
    closeness,
    score,
)
from tensight.geometry.models import TRIANGLE, Model, symmetric
from tensight.geometry.table import Table, Tables
from tensight.geometry.vectors import Vector, dot, less

_DAMPING = 1e-7  # of the trace; it holds still what the matches leave free, such as a plane's epipole
_SUMS = 48


class Refit(NamedTuple):
    """Reaches are in thresholds."""

    crews: Any
    """For each pair. A single crew starts from the best candidate, and several from the round's proposals."""
    steps: Any
    first_reach: Any
    last_reach: Any
    """The reach follows the errors, but stays below a bound that falls from the first reach to this."""
    tolerance: Any
    """A step that moves the matches by less than this many thresholds is the last."""


class _Sums(NamedTuple):
    score: k.Value
    weight: k.Value
    error: k.Value
    gradient: Vector
    curvature: Vector


def _measure(model: Model, table: Table, matrix: Vector, reach: k.Value) -> _Sums:
    """The 9x9 normal matrix is a sum of Kronecker products of symmetric 3x3s, so 36 sums hold it."""
    sums = [k.var(0.0) for _ in range(_SUMS)]
    inverse_reach = 1.0 / (reach * reach)
    for index in thread_groups.sweep(table.count):
        match, share = table.match(index), table.weight(index)
        error, weight, curvature, gradient = model.linearise(matrix, match, table.thresholds)
        near = closeness(error, inverse_reach)
        robust = near * near * share
        weight = weight * robust
        outer = [weight * match.p[row] * match.p[column] for row, column in TRIANGLE]
        terms = [score(model, error, share), robust, robust * k.minimum(error, 1e6)]
        terms += [weight * entry for entry in gradient] + [b * a for a in curvature for b in outer]
        for total, term in zip(sums, terms, strict=True):
            total.set(total + term)
    totals = k.workgroup.totals(sums)
    return _Sums(totals[0], totals[1], totals[2], totals[3:12], totals[12:])


def _solve_positive(upper: dict[tuple[int, int], k.Value], right: Vector) -> Vector:
    """Solve a positive definite system from its upper triangle. It needs no pivots, so this is a fifth of an LU."""
    upper, x, size = dict(upper), list(right), len(right)
    for at in range(size):
        inverse = 1.0 / upper[at, at]
        for row in range(at + 1, size):
            ratio = upper[at, row] * inverse
            for column in range(row, size):
                upper[row, column] -= ratio * upper[at, column]
            upper[at, row], x[row] = ratio, x[row] - ratio * x[at]
        x[at] *= inverse
    for at in reversed(range(size)):
        for known in range(at + 1, size):
            x[at] -= upper[at, known] * x[known]
    return x


def _step(model: Model, matrix: Vector, sums: _Sums) -> tuple[Vector, k.Value]:
    """The next matrix, and the fall in the weighted squares that it promises.

    Only the gradient decides where the steps end, so rounding in the normal matrix costs no accuracy.
    """
    blocks = symmetric([symmetric(sums.curvature[first : first + 6]) for first in range(0, 36, 6)])
    upper = {(a, b): blocks[a // 3][b // 3][a % 3][b % 3] for a in range(9) for b in range(a, 9)}
    trace = k.add_up(upper[n, n] for n in range(9))
    gradient = sums.gradient
    for direction in model.fixed_directions(matrix):
        gradient = less(gradient, dot(gradient, direction), direction)
        stiff = [part * trace for part in direction]
        upper = {
            (row, column): value + stiff[row] * direction[column] for (row, column), value in upper.items()
        }
    upper |= {(n, n): upper[n, n] + _DAMPING * trace for n in range(9)}
    change = _solve_positive(upper, gradient)
    return model.constrained([a - b for a, b in zip(matrix, change, strict=True)]), dot(change, gradient)


@k.kernel(subgroup=True)
def refine(
    tables: Tables, candidates: Candidates, proposals: Proposals, plan: Refit, *, model: Model
) -> None:
    """A crew refines one matrix and writes it, with its score, as a candidate. All its steps are one launch."""
    _, number = k.position()
    pair, own = number // plan.crews, number % plan.crews
    table, slot = Table(tables, pair), pair * candidates.slots + candidates.filled + own
    best, top = best_so_far(candidates, pair)
    leader, is_final = proposals.leaders[slot], plan.crews == 1
    proposed = (pair * proposals.blocks + (leader & (1 << BLOCK_BITS) - 1)) * 9
    held = [
        k.var(k.where(is_final, candidates.records[best + n], proposals.matrices[proposed + n]))
        for n in range(9)
    ]
    points, reach, bound = k.var(0.0), k.var(plan.first_reach), k.var(plan.first_reach)
    going, left = k.var(k.where(is_final, top > 0.0, leader > 0)), k.var(plan.steps)
    with k.while_(going.get):
        matrix = [entry.get() for entry in held]
        sums = _measure(model, table, matrix, reach.get())
        points.set(sums.score)
        going.set((left > 0) & (sums.weight > model.sample_size))
        with k.if_(going):
            moved, fall = _step(model, matrix, sums)
            going.set(k.is_finite(dot(moved, moved)))
            for variable, entry in zip(held, moved, strict=True):
                variable.set(k.where(going, entry, variable))
            bound.set(k.maximum(bound * 0.7, plan.last_reach))
            wanted = k.clamp(k.sqrt(model.spread * sums.error / sums.weight), 0.1, bound)
            still = abs(fall) < plan.tolerance * plan.tolerance * table.thresholds.second * sums.weight
            left.set(k.where(still & (abs(wanted - reach) < 10.0 * plan.tolerance * reach), 0, left - 1))
            reach.set(wanted)
    with k.subgroup.once():
        for n, entry in enumerate([*held, points]):
            candidates.records[slot * RECORD + n] = entry
