"""The last kernel of a search: it decides whether the model stands, says what it rests on, and writes the results."""

from typing import Any, Generic, NamedTuple

from tensight import kernel as k
from tensight.array.typing import ArrayT
from tensight.geometry.candidates import CandidateModels, best_candidate
from tensight.geometry.chance import is_distinct, is_significant, random_pairings
from tensight.geometry.degeneracy import Evidence, line_of, plane_of, rotation_of
from tensight.geometry.guided_sampling import GuidedPools
from tensight.geometry.match_table import MatchTable, MatchTables
from tensight.geometry.models.base import EpipolarModel, GeometricModel
from tensight.geometry.points import PIXEL, RAY
from tensight.geometry.results import WithAttributes
from tensight.geometry.vectors import accumulate, choose
from tensight.geometry.workgroups import workgroup_loop


class _PaddedFields(NamedTuple, Generic[ArrayT]):
    models: ArrayT
    """float32, (pairs, 3, 3). Zeros for a pair with no model."""
    inliers: ArrayT
    """bool, (pairs, capacity). False past a pair's count, and for a pair with no model."""
    inlier_counts: ArrayT
    """int32, (pairs,). 0 for a pair with no model, and for no other."""


class PaddedGeometry(WithAttributes, _PaddedFields[ArrayT]):
    """The geometry of each pair of a batch. It unpacks as `(models, inliers, inlier_counts)`."""

    planar: ArrayT | None = None
    """bool, (pairs,): as `Geometry.planar`. It is no item of the tuple, so a compiled function must return it apart."""


class Estimates(NamedTuple):
    """As `PaddedGeometry`, for any model."""

    models: Any
    """(pairs, *result_shape)"""
    inliers: Any
    inlier_counts: Any
    flags: Any
    """bool, (pairs, 3): whether there is a model, whether it rests on one plane, and whether the camera only turned."""


@k.kernel(subgroup=True)
def ransac_verify(
    tables: MatchTables,
    candidates: CandidateModels,
    pools: GuidedPools | None,
    out: Estimates,
    capacity: k.Value,
    exact_count: k.Value,
    *,
    model: GeometricModel,
) -> None:
    """A workgroup tests a pair's final model. If the pair has `exact_count` matches, all inliers, it needs no test."""
    _, pair = k.position()
    table, size = MatchTable(model.kinds, tables, pair), model.parameter_count
    best, best_score = best_candidate(model, candidates, pair)
    final = (pair * candidates.slots + candidates.filled) * (size + 1)
    # If the final refinement lost half the score, it diverged, and the model that it started from is used.
    start = k.where(candidates.records[final + size] > 0.5 * best_score, final, best)
    parameters = candidates.records.load_wide(start, size)

    def is_inlier(index: k.Value) -> k.Value:
        squared_error = model.squared_error(parameters, table.match(index), table.metric)
        return (squared_error <= 1.0) & table.usable(index)

    simpler = {"line": line_of(model, table, parameters, is_inlier)}
    if pools is not None and isinstance(model, EpipolarModel):
        *homography, flag = pools.planes.load_wide(pair * 10, 10)
        is_dominant = (flag > 0.0) & (best_score > 0.0)
        simpler["plane"] = plane_of(model, table, homography, is_dominant)
        if model.kinds[0] is RAY:
            simpler["rotation"], rotation = rotation_of(table, homography, is_dominant)

    inlier_count, rests_on = k.var(0, k.i32), {name: k.var(False) for name in ("plane", "rotation")}
    with k.if_(best_score > 0.0):
        sums = [k.var(0.0) for _ in range(3)]
        evidence_sums = {name: [k.var(0.0) for _ in Evidence._fields] for name in simpler}
        for index in workgroup_loop(table.count):
            inlier, distinct = is_inlier(index), is_distinct(table, index)
            accumulate(sums, [flag.to(k.f32) for flag in (inlier, distinct, inlier & distinct)])
            for name, explanation in simpler.items():
                with k.if_(explanation.is_possible):
                    terms = explanation.evidence(table.match(index), table.usable(index), distinct, inlier)
                    accumulate(evidence_sums[name], terms)
        others = [total for each in evidence_sums.values() for total in each]
        totals = k.workgroup.sums([*sums, *random_pairings(model, table, parameters), *others])
        inliers, distinct_matches, distinct_inliers, tried, fitted = totals[:5]
        evidence = {name: Evidence(*totals[5 + 4 * n : 9 + 4 * n]) for n, name in enumerate(simpler)}
        chance_rate = k.maximum(model.chance_inlier_rate(table.metric), fitted / k.maximum(tried, 1.0))
        suffices = {
            name: simpler[name].suffices(evidence[name], distinct_inliers, chance_rate) for name in simpler
        }
        # Only a further, distinct match can choose among a sample's several solutions.
        counted = distinct_inliers if model.most_solutions > 1 else inliers
        is_exact = (table.count == exact_count) & (counted == exact_count)
        passes = is_significant(
            model.sample_size, distinct_matches, distinct_inliers, chance_rate, model.most_solutions
        )
        passes &= ~suffices["line"]
        # A map through given pixels is wanted even if they are nearly in line.
        if model.kinds[0] is not PIXEL:
            is_exact &= evidence["line"].explained < inliers
        for name, variable in rests_on.items():
            variable.set(passes & suffices.get(name, False))
        if "rotation" in simpler:
            inliers = k.where(rests_on["rotation"], evidence["rotation"].explained, inliers)
        inlier_count.set(k.where(is_exact | passes, inliers, 0.0))

    for index in workgroup_loop(capacity):
        with k.if_(index < capacity):
            inlier = is_inlier(index)
            if "rotation" in simpler:
                explained = simpler["rotation"].explains(table.match(index)) & table.usable(index)
                inlier = k.where(rests_on["rotation"], explained, inlier)
            out.inliers[pair * capacity + index] = inlier & (index < table.count) & (inlier_count > 0)
    with k.subgroup.once():
        result = model.denormalise(parameters, table.transform(0), table.transform(1))
        if "rotation" in simpler:
            result = choose(rests_on["rotation"], [*rotation, 0.0, 0.0, 0.0], result)
        for n, entry in enumerate(result):
            out.models[pair * len(result) + n] = k.where(inlier_count > 0, entry, 0.0)
        out.inlier_counts[pair] = inlier_count
        out.flags.store_wide(
            3 * pair, [inlier_count > 0, rests_on["plane"] & ~rests_on["rotation"], rests_on["rotation"]]
        )
