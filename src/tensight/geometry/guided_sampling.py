"""Choosing, from the best epipolar model so far, the matches that a last round of samples is drawn from.

In a mostly flat scene nearly every sample lies on the plane. Its model fits the whole plane, so it scores well, but its
epipole is arbitrary, or for a pose one of two. The cure, known as plane and parallax, is to find the plane, and then
the epipole from pairs of matches off it. In other scenes the pool is the model's inliers, whose samples seldom hold an
outlier.
"""

from typing import Any, NamedTuple, cast

from tensight import kernel as k
from tensight.geometry.candidates import CandidateModels, best_candidate, tukey_base
from tensight.geometry.match_table import SUBSET_SIZE, MatchTable, MatchTables
from tensight.geometry.models.base import EpipolarModel, Solution
from tensight.geometry.models.matrix import with_unit_norm
from tensight.geometry.points import ImagePoint, PointMatch
from tensight.geometry.vectors import (
    UPPER_TRIANGLE,
    Vector,
    accumulate,
    apply,
    cross,
    cross_columns,
    dot,
    left_null_vector,
    symmetric,
)
from tensight.geometry.workgroups import workgroup_loop
from tensight.ops.linalg.kernels.small_matrices import solve

_PLANE_FIT_STEPS = 5
_LOOSE_INLIER = 2.0  # the most error under the model, in thresholds
_ON_PLANE = 3.0  # the most error under the plane's homography, in thresholds
_DOMINANT_SHARE = 0.6  # a plane is dominant if it holds more than this share of the inliers


class GuidedPools(NamedTuple):
    """For each pair, the matches that the guided round draws from."""

    indices: Any
    """(pairs, column_length): how many matches the pool has, and then their indices."""
    planes: Any
    """(pairs, 10): a homography, and 1 if it is a dominant plane's. The pool is then the matches off that plane."""


def solve_plane_and_parallax(
    plane: Vector, first: PointMatch, second: PointMatch, is_valid: k.Value
) -> Solution:
    """The epipolar matrix of a plane and two matches off it, whose parallax lines meet at the epipole."""
    lines = [cross(apply(plane, p), q) for p, q in (first, second)]
    return with_unit_norm(cross_columns(cross(*lines), plane), is_valid)


def squared_parallax(model: EpipolarModel, table: MatchTable, plane: Vector, match: PointMatch) -> k.Value:
    """A match's squared error under a homography."""
    kind = cast(ImagePoint, model.kinds[1])
    numerator, denominator = kind.squared_distance_ratio(apply(plane, match.p), match.q, table.metric)
    return numerator / denominator


def _is_loose_inlier(model: EpipolarModel, table: MatchTable, parameters: Vector, index: k.Value) -> k.Value:
    squared_error = model.squared_error(parameters, table.match(index), table.metric)
    return (squared_error < _LOOSE_INLIER**2) & table.usable(index)


def _dominant_plane(model: EpipolarModel, table: MatchTable, parameters: Vector) -> tuple[Vector, k.Value]:
    """The homography that fits most inliers of an epipolar matrix F, and whether it fits enough of them.

    The homographies that agree with F are [e]x F + e v' for its epipole e. So this is a linear fit of the three
    numbers v, by iteratively reweighted least squares with Tukey's weights.
    """
    matrix, kind = model.epipolar_matrix(parameters), cast(ImagePoint, model.kinds[1])
    epipole = left_null_vector(matrix)
    base = cross_columns(epipole, matrix)
    plane, inverse_squared_scale, is_dominant = [k.var(entry) for entry in base], k.var(0.0), k.var(False)
    for _ in k.loop(0, _PLANE_FIT_STEPS):
        sums = [k.var(0.0) for _ in range(13)]  # 4 statistics, and the normal equations' 3 + 6 entries
        for index in workgroup_loop(table.count):
            p, q = match = table.match(index)
            inlier = k.where(_is_loose_inlier(model, table, parameters, index), table.weight(index), 0.0)
            squared_error = k.minimum(squared_parallax(model, table, plane, match), 1e12)
            tukey = tukey_base(squared_error, inverse_squared_scale)
            weight = tukey * tukey * inlier
            # The match's algebraic error is residual + slope * dot(v, p).
            residual, slope = (
                kind.offset(h, q, table.metric.is_fisheye[1])[0] for h in (apply(base, p), epipole)
            )
            curvature, descent = weight * dot(slope, slope), -weight * dot(slope, residual)
            terms = [
                inlier,
                k.where(squared_error < _ON_PLANE**2, inlier, 0.0),
                weight,
                weight * k.sqrt(squared_error),
            ]
            terms += [descent * entry for entry in p] + [curvature * p[a] * p[b] for a, b in UPPER_TRIANGLE]
            accumulate(sums, terms)
        inliers, on_plane, weights, errors, *system = k.workgroup.sums(sums)
        v = [row[0] for row in solve(symmetric(system[3:]), [[entry] for entry in system[:3]]).x]
        for n, variable in enumerate(plane):
            variable.set(base[n] + epipole[n // 3] * v[n % 3])
        scale = k.maximum(2.5 * errors / weights, _ON_PLANE)
        # The first step's errors are those of v = 0, an arbitrary plane, so they do not set the loss scale.
        inverse_squared_scale.set(k.where(inverse_squared_scale > 0.0, 1.0 / (scale * scale), 1e-20))
        is_dominant.set((on_plane > _DOMINANT_SHARE * inliers) & k.is_finite(dot(v, v)))
    return [entry.get() for entry in plane], is_dominant.get()


@k.kernel(subgroup=True)
def ransac_guided_pools(
    tables: MatchTables, candidates: CandidateModels, pools: GuidedPools, *, model: EpipolarModel
) -> None:
    """A workgroup lists its pair's pool: one pass counts each thread's matches, and after a scan a second writes them.

    The matches off a plane also replace the scoring subset, since only they tell epipoles apart.
    """
    _, pair = k.position()
    table, start = MatchTable(model.kinds, tables, pair), pair * tables.column_length
    best, best_score = best_candidate(model, candidates, pair)
    parameters = candidates.records.load_wide(best, model.parameter_count)
    plane, is_dominant = _dominant_plane(model, table, parameters)
    with k.subgroup.once():
        for n, entry in enumerate([*plane, is_dominant.to(k.f32)]):
            pools.planes[pair * 10 + n] = entry
    position = k.var(0, k.i32)
    for stage in k.loop(0, 2):
        for index in workgroup_loop(table.count):
            off_plane = squared_parallax(model, table, plane, table.match(index)) > _ON_PLANE**2
            in_pool = k.where(is_dominant, off_plane, _is_loose_inlier(model, table, parameters, index))
            with k.if_(in_pool & table.usable(index) & (best_score > 0.0)):
                with k.if_(stage == 1):
                    pools.indices[start + 1 + position] = index
                    with k.if_(is_dominant & (position < SUBSET_SIZE)):
                        table.set_subset_match(position, index)
                position.set(position + 1)
        with k.if_(stage == 0):
            before, size = k.workgroup.scan(position.get())
            position.set(before)
            with k.subgroup.once():
                pools.indices[start] = size
            for spare in workgroup_loop(SUBSET_SIZE):
                with k.if_(is_dominant & (spare >= size)):
                    table.set_subset_match(spare, None)
