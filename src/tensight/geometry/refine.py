"""Local optimisation and the final refinement: Gauss-Newton steps on Tukey's loss, over all the matches."""

from typing import NamedTuple

from tensight import kernel as k
from tensight.geometry.candidates import (
    BLOCK_BITS,
    CandidateModels,
    Hypotheses,
    best_candidate,
    match_score,
    tukey_base,
)
from tensight.geometry.match_table import MatchTable, MatchTables
from tensight.geometry.models.base import GeometricModel, RefineSchedule
from tensight.geometry.points import TINY
from tensight.geometry.vectors import Vector, accumulate, assign, choose, dot
from tensight.geometry.workgroups import workgroup_loop

# As the errors' shape falls from the first of these below a Gaussian's to the second, Cauchy's scale falls from
# infinity to an eighth of the loss scale.
_LIGHT_TAILS, _HEAVY_TAILS = 0.04, 0.1
_MOST_SHARPNESS = 64.0


class _NormalEquations(NamedTuple):
    """Sums over a pair's matches."""

    score: k.Value
    weight: k.Value
    squared_error: k.Value
    """Weighted."""
    error: k.Value | None
    """Weighted, if the model has a `gaussian_shape`."""
    terms: Vector
    """The model's own."""


def _accumulate(
    model: GeometricModel, table: MatchTable, parameters: Vector, scale: k.Value, sharpness: k.Value
) -> _NormalEquations:
    follows_tails = model.gaussian_shape is not None
    sums = [k.var(0.0) for _ in range(3 + model.sum_count + follows_tails)]
    inverse_squared_scale = 1.0 / (scale * scale)
    for index in workgroup_loop(table.count):
        match_weight = table.weight(index)
        squared_error, terms = model.linearise(parameters, table.match(index), table.metric)
        tukey = tukey_base(squared_error, inverse_squared_scale)
        robust = tukey * tukey * match_weight
        score = match_score(model, squared_error, match_weight)
        bounded, weight, error = k.minimum(squared_error, 1e6), robust, []
        if follows_tails:
            weight = robust / (1.0 + bounded * inverse_squared_scale * sharpness)
            error = [robust * k.sqrt(bounded)]
        accumulate(sums, [score, robust, robust * bounded, *terms(weight), *error])
    totals = k.workgroup.sums(sums)
    last = totals.pop() if follows_tails else None
    return _NormalEquations(totals[0], totals[1], totals[2], last, totals[3:])


def refined(
    model: GeometricModel, table: MatchTable, start: Vector, is_wanted: k.Value, schedule: RefineSchedule
) -> tuple[Vector, k.Value]:
    """For a whole workgroup: the refined parameters, and their score, which is 0 unless `is_wanted`."""
    current = [k.var(entry) for entry in start]
    score, scale, scale_bound = k.var(0.0), k.var(schedule.first_scale), k.var(schedule.first_scale)
    active, steps_left = k.var(is_wanted), k.var(schedule.steps)
    sharpness = k.var(0.0)
    # After the last step, one more iteration only scores the result.
    with k.while_(active.get):
        parameters = [entry.get() for entry in current]
        sums = _accumulate(model, table, parameters, scale.get(), sharpness.get())
        score.set(sums.score)
        active.set((steps_left > 0) & (sums.weight > model.sample_size))
        with k.if_(active):
            stepped, decrease = model.step(parameters, sums.terms, table.metric)
            active.set(k.is_finite(dot(stepped, stepped)))
            assign(current, choose(active, stepped, current))
            scale_bound.set(k.maximum(scale_bound * 0.7, schedule.last_scale))
            next_scale = k.clamp(
                k.sqrt(model.scale_factor * sums.squared_error / sums.weight), 0.1, scale_bound
            )
            if model.gaussian_shape is not None and sums.error is not None:
                shape = sums.error * sums.error / k.maximum(sums.squared_error * sums.weight, TINY)
                heaviness = (model.gaussian_shape - shape - _LIGHT_TAILS) / (_HEAVY_TAILS - _LIGHT_TAILS)
                sharpness.set(_MOST_SHARPNESS * k.clamp(heaviness, 0.0, 1.0))
            tolerance = schedule.tolerance
            is_small = abs(decrease) < tolerance * tolerance * sums.weight
            has_converged = is_small & (abs(next_scale - scale) < 10.0 * tolerance * scale)
            steps_left.set(k.where(has_converged, 0, steps_left - 1))
            scale.set(next_scale)
    return [entry.get() for entry in current], score.get()


@k.kernel(subgroup=True)
def ransac_refine(
    tables: MatchTables,
    candidates: CandidateModels,
    hypotheses: Hypotheses,
    schedule: RefineSchedule,
    workgroups: k.Value,
    *,
    model: GeometricModel,
) -> None:
    """A workgroup refines one model and writes it, with its score, as a candidate. All its steps are one launch.

    Each pair has so many `workgroups`. One starts from the best candidate, and several from a round's hypotheses.
    """
    _, group = k.position()
    pair, own, size = group // workgroups, group % workgroups, model.parameter_count
    table, slot = MatchTable(model.kinds, tables, pair), pair * candidates.slots + candidates.filled + own
    best, best_score = best_candidate(model, candidates, pair)
    key, is_final = hypotheses.best_keys[slot], workgroups == 1
    hypothesis = (pair * hypotheses.blocks + (key & (1 << BLOCK_BITS) - 1)) * size
    start = choose(
        is_final, candidates.records.load_wide(best, size), hypotheses.parameters.load_wide(hypothesis, size)
    )
    parameters, score = refined(model, table, start, k.where(is_final, best_score > 0.0, key > 0), schedule)
    with k.subgroup.once():
        for n, entry in enumerate([*parameters, score]):
            candidates.records[slot * (size + 1) + n] = entry
