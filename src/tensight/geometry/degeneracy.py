"""Simpler explanations of a model's inliers: a line, a plane, or a camera that only turned.

Each leaves some of the model's freedoms open, and those can always fit a few wrong matches. So the model *rests on* the
simpler explanation unless, among the matches that it leaves unexplained, the model has more inliers than chance would.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tensight import kernel as k
from tensight.geometry.chance import is_significant
from tensight.geometry.guided_sampling import squared_parallax
from tensight.geometry.match_table import MatchTable
from tensight.geometry.models.base import EpipolarModel, GeometricModel, RefineSchedule
from tensight.geometry.models.rotation import ROTATION
from tensight.geometry.points import TINY, PointMatch
from tensight.geometry.refine import refined
from tensight.geometry.vectors import (
    UPPER_TRIANGLE,
    Vector,
    accumulate,
    assign,
    cofactors,
    dot,
    frame,
    longest,
    scaled,
    subtract,
    subtract_scaled,
    symmetric,
    unit,
)
from tensight.geometry.workgroups import workgroup_loop

_EXPLAINED = 2.0  # the most error under the simpler explanation, in thresholds
_LINE_PASSES = 5
_ROTATION_FIT = RefineSchedule(steps=8, first_scale=20.0, last_scale=3.0, tolerance=0.002)

DEGENERACY_PASSES = _LINE_PASSES + _ROTATION_FIT.steps + 1
"""The most passes over the matches that the fits here take."""


class Evidence(NamedTuple):
    """Sums over the matches. All but the first count distinct matches that the explanation leaves unexplained."""

    explained: k.Value
    matches: k.Value
    inliers: k.Value
    expected: k.Value
    """How many of them their nearness to the explanation would make inliers."""


class Explanation(NamedTuple):
    is_possible: k.Value
    squared_error: Callable[[PointMatch], k.Value]
    open_matches: int
    """How many matches the freedoms that it leaves open can fit."""
    is_parallax: bool
    """Whether its error is a displacement that the model takes for parallax if it is along the epipolar line."""

    def explains(self, match: PointMatch) -> k.Value:
        return self.squared_error(match) <= _EXPLAINED**2

    def evidence(self, match: PointMatch, usable: k.Value, distinct: k.Value, inlier: k.Value) -> Evidence:
        """One match's terms."""
        explained = self.explains(match)
        counts = distinct & ~explained
        # A displacement of d thresholds, in a random direction, fits with probability asin(sqrt(2) / d) / (pi / 2).
        nearness = k.rsqrt(self.squared_error(match)) if self.is_parallax else 0.0
        flags = explained & usable, counts, counts & inlier
        return Evidence(*(flag.to(k.f32) for flag in flags), k.where(counts, nearness, 0.0))  # type: ignore[call-arg]

    def suffices(self, evidence: Evidence, distinct_inliers: k.Value, chance_rate: k.Value) -> k.Value:
        rate = k.maximum(evidence.expected / k.maximum(evidence.matches, 1.0), chance_rate)
        is_refuted = is_significant(self.open_matches, evidence.matches, evidence.inliers, rate)
        return self.is_possible & (2.0 * evidence.inliers < distinct_inliers) & ~is_refuted


def plane_of(
    model: EpipolarModel, table: MatchTable, homography: Vector, is_dominant: k.Value
) -> Explanation:
    return Explanation(is_dominant, partial(squared_parallax, model, table, homography), 2, True)


def rotation_of(table: MatchTable, homography: Vector, is_dominant: k.Value) -> tuple[Explanation, Vector]:
    """If the camera only turned, the dominant plane's homography is near that rotation, at some scale and sign."""
    homography = scaled(homography, dot(homography[:3], cofactors(homography)[:3]))
    rotation, score = refined(
        ROTATION, table, frame(homography[:3], homography[3:6]), is_dominant, _ROTATION_FIT
    )
    return Explanation(
        score > 0.0, lambda match: ROTATION.squared_error(rotation, match, table.metric), 2, True
    ), rotation


def line_of(
    model: GeometricModel, table: MatchTable, parameters: Vector, is_inlier: Callable[[k.Value], k.Value]
) -> Explanation:
    """The principal axis of the inliers. Each pass leaves out those that were far from the last one's."""
    centre, direction = [k.var(0.0) for _ in range(3)], [k.var(0.0) for _ in range(3)]
    bound = k.var(1e30)

    def squared_error(match: PointMatch) -> k.Value:
        offset = subtract(model.position(parameters, match), centre)
        across = subtract_scaled(offset, dot(offset, direction), direction)
        return dot(across, across) / table.metric.second

    for _ in k.loop(0, _LINE_PASSES):
        sums = [k.var(0.0) for _ in range(10)]  # a count, and the first and second moments
        for index in workgroup_loop(table.count):
            match = table.match(index)
            weight = (is_inlier(index) & (squared_error(match) <= bound)).to(k.f32)
            offset = scaled(subtract(model.position(parameters, match), centre), weight)
            accumulate(sums, [weight, *offset, *(offset[a] * offset[b] for a, b in UPPER_TRIANGLE)])
        count, *totals = k.workgroup.sums(sums)
        moments = scaled(totals, 1.0 / k.maximum(count, 1.0))
        upper = [moments[3 + n] - moments[a] * moments[b] for n, (a, b) in enumerate(UPPER_TRIANGLE)]
        trace = k.maximum(upper[0] + upper[3] + upper[5], TINY)
        covariance = symmetric(scaled(upper, 1.0 / trace))
        axis = longest(covariance)
        for _ in range(
            3
        ):  # the power method, which is quick where it matters: when the points are near a line
            axis = [dot(row, axis) + TINY**0.5 for row in covariance]
        assign(direction, axis := unit(axis))
        accumulate(centre, moments[:3])
        variance = trace * (1.0 - dot(axis, [dot(row, axis) for row in covariance]))
        bound.set(k.maximum(3.0 * variance / table.metric.second, _EXPLAINED**2))
    return Explanation(k.constant(True, k.bool_), squared_error, model.sample_size - 2, False)
