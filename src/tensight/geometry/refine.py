"""Local optimisation and the final refinement: Gauss-Newton steps on Tukey's loss, over all the matches."""

from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.geometry.candidates import (
    BLOCK_BITS,
    RECORD_LENGTH,
    CandidateModels,
    Hypotheses,
    best_candidate,
    match_score,
    tukey_base,
)
from tensight.geometry.match_table import MatchTable, MatchTables
from tensight.geometry.models import UPPER_TRIANGLE, GeometricModel, symmetric
from tensight.geometry.vectors import Vector, dot, subtract_scaled
from tensight.geometry.workgroups import workgroup_loop

# Times the trace, it is added to the diagonal. It holds still what the matches leave free, such as a plane's epipole.
_DAMPING = 1e-7


class RefineSchedule(NamedTuple):
    """How a launch of `ransac_refine` runs. A loss scale is the error, in thresholds, at which a weight reaches 0."""

    workgroups: Any
    """For each pair. A single workgroup starts from the best candidate, and several from the round's hypotheses."""
    steps: Any
    """At most."""
    first_scale: Any
    last_scale: Any
    """The loss scale follows the errors, but stays below a bound that falls from `first_scale` to this."""
    tolerance: Any
    """A step that moves the matches by less than this many thresholds, and barely changes the scale, is the last."""


class _NormalEquations(NamedTuple):
    """Sums over a pair's matches."""

    score: k.Value
    weight: k.Value
    squared_error: k.Value
    """Weighted."""
    gradient: Vector
    curvature: Vector
    """The 9x9 normal matrix is a sum of Kronecker products of symmetric 3x3s, so these 36 sums hold it."""


def _accumulate(model: GeometricModel, table: MatchTable, matrix: Vector, scale: k.Value) -> _NormalEquations:
    sums = [k.var(0.0) for _ in range(3 + 9 + 36)]
    inverse_squared_scale = 1.0 / (scale * scale)
    for index in workgroup_loop(table.count):
        match, match_weight = table.match(index), table.weight(index)
        squared_error, weight, curvature, gradient = model.linearise(matrix, match, table.thresholds)
        tukey = tukey_base(squared_error, inverse_squared_scale)
        robust = tukey * tukey * match_weight
        weight = weight * robust
        outer = [weight * match.p[row] * match.p[column] for row, column in UPPER_TRIANGLE]
        terms = [
            match_score(model, squared_error, match_weight),
            robust,
            robust * k.minimum(squared_error, 1e6),
        ]
        terms += [weight * entry for entry in gradient] + [b * a for a in curvature for b in outer]
        for total, term in zip(sums, terms, strict=True):
            total.set(total + term)
    totals = k.workgroup.sums(sums)
    return _NormalEquations(totals[0], totals[1], totals[2], totals[3:12], totals[12:])


def _solve_positive_definite(upper: dict[tuple[int, int], k.Value], rhs: Vector) -> Vector:
    """Solve by LDL', from the matrix's upper triangle. It needs no pivoting, so it costs a fifth of an LU."""
    upper, x, size = dict(upper), list(rhs), len(rhs)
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


def _gauss_newton_step(
    model: GeometricModel, matrix: Vector, sums: _NormalEquations
) -> tuple[Vector, k.Value]:
    """The next matrix, and the predicted decrease in the weighted squared errors.

    Only the gradient decides where the steps end, so rounding in the normal matrix costs no accuracy.
    """
    blocks = symmetric([symmetric(sums.curvature[first : first + 6]) for first in range(0, 36, 6)])
    upper = {(a, b): blocks[a // 3][b // 3][a % 3][b % 3] for a in range(9) for b in range(a, 9)}
    trace = k.add_up(upper[n, n] for n in range(9))
    gradient = sums.gradient
    # Project each fixed direction out of the gradient, and penalise a step along it.
    for direction in model.fixed_directions(matrix):
        gradient = subtract_scaled(gradient, dot(gradient, direction), direction)
        penalty = [part * trace for part in direction]
        upper = {
            (row, column): value + penalty[row] * direction[column] for (row, column), value in upper.items()
        }
    upper |= {(n, n): upper[n, n] + _DAMPING * trace for n in range(9)}
    change = _solve_positive_definite(upper, gradient)
    return model.project([a - b for a, b in zip(matrix, change, strict=True)]), dot(change, gradient)


@k.kernel(subgroup=True)
def ransac_refine(
    tables: MatchTables,
    candidates: CandidateModels,
    hypotheses: Hypotheses,
    schedule: RefineSchedule,
    *,
    model: GeometricModel,
) -> None:
    """A workgroup refines one matrix and writes it, with its score, as a candidate. All its steps are one launch."""
    _, group = k.position()
    pair, own = group // schedule.workgroups, group % schedule.workgroups
    table, slot = MatchTable(tables, pair), pair * candidates.slots + candidates.filled + own
    best, best_score = best_candidate(candidates, pair)
    key, is_final = hypotheses.best_keys[slot], schedule.workgroups == 1
    hypothesis = (pair * hypotheses.blocks + (key & (1 << BLOCK_BITS) - 1)) * 9
    current = [
        k.var(k.where(is_final, candidates.records[best + n], hypotheses.matrices[hypothesis + n]))
        for n in range(9)
    ]
    score, scale, scale_bound = k.var(0.0), k.var(schedule.first_scale), k.var(schedule.first_scale)
    active, steps_left = k.var(k.where(is_final, best_score > 0.0, key > 0)), k.var(schedule.steps)
    # After the last step, one more iteration only scores the result.
    with k.while_(active.get):
        matrix = [entry.get() for entry in current]
        sums = _accumulate(model, table, matrix, scale.get())
        score.set(sums.score)
        active.set((steps_left > 0) & (sums.weight > model.sample_size))
        with k.if_(active):
            stepped, decrease = _gauss_newton_step(model, matrix, sums)
            active.set(k.is_finite(dot(stepped, stepped)))
            for variable, entry in zip(current, stepped, strict=True):
                variable.set(k.where(active, entry, variable))
            scale_bound.set(k.maximum(scale_bound * 0.7, schedule.last_scale))
            next_scale = k.clamp(
                k.sqrt(model.scale_factor * sums.squared_error / sums.weight), 0.1, scale_bound
            )
            tolerance = schedule.tolerance
            is_small = abs(decrease) < tolerance * tolerance * table.thresholds.second * sums.weight
            has_converged = is_small & (abs(next_scale - scale) < 10.0 * tolerance * scale)
            steps_left.set(k.where(has_converged, 0, steps_left - 1))
            scale.set(next_scale)
    with k.subgroup.once():
        for n, entry in enumerate([*current, score]):
            candidates.records[slot * RECORD_LENGTH + n] = entry
