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
    Vector,
    accumulate,
    assign,
    cofactors,
    dot,
    frame,
    scaled,
    subtract,
    subtract_scaled,
    unit,
)
from tensight.geometry.workgroups import workgroup_loop

_EXPLAINED = 2.0  # the most error under the simpler explanation, in thresholds
_NEAR_LINE = 3.0  # the same for a line, if the inliers' errors are as large as the threshold allows
_NEAREST_LINE = 0.1  # and if they are zero
# In photos of a plane, the lens and repeated texture put a few matches off it in a way that is not random.
_OFF_PLANE_SHARE = 0.04
_LISTED = 16  # the inliers among which a line is first looked for
_LINE_PASSES = 3
_ROTATION_FIT = RefineSchedule(steps=8, first_scale=20.0, last_scale=3.0, tolerance=0.002)

DEGENERACY_PASSES = _LINE_PASSES + _ROTATION_FIT.steps + 2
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
    least_share: float = 0.0
    """Of the inliers, that must be unexplained to refute it."""
    is_parallax: bool = True
    """Whether the model takes a miss for parallax, if it is along the epipolar line."""

    def explains(self, match: PointMatch) -> k.Value:
        return self.squared_error(match) <= _EXPLAINED**2

    def evidence(self, match: PointMatch, usable: k.Value, distinct: k.Value, inlier: k.Value) -> Evidence:
        """One match's terms."""
        explained = self.explains(match)
        counts = distinct & ~explained
        # A miss of d thresholds in a random direction is parallax about once in d times. Any small miss may be noise.
        nearness = k.rsqrt(self.squared_error(match))
        nearness = nearness if self.is_parallax else nearness * nearness
        return Evidence(
            (explained & usable).to(k.f32),
            counts.to(k.f32),
            (counts & inlier).to(k.f32),
            k.where(counts, nearness, 0.0),
        )

    def suffices(self, evidence: Evidence, distinct_inliers: k.Value, chance_rate: k.Value) -> k.Value:
        rate = k.maximum(evidence.expected / k.maximum(evidence.matches, 1.0), chance_rate)
        is_refuted = is_significant(self.open_matches, evidence.matches, evidence.inliers, rate)
        is_refuted &= evidence.inliers >= self.least_share * distinct_inliers
        return self.is_possible & (2.0 * evidence.inliers < distinct_inliers) & ~is_refuted


def plane_of(
    model: EpipolarModel, table: MatchTable, homography: Vector, is_dominant: k.Value
) -> Explanation:
    return Explanation(is_dominant, partial(squared_parallax, model, table, homography), 2, _OFF_PLANE_SHARE)


def rotation_of(table: MatchTable, homography: Vector, is_dominant: k.Value) -> tuple[Explanation, Vector]:
    """If the camera only turned, the dominant plane's homography is near that rotation, at some scale and sign."""
    homography = scaled(homography, dot(homography[:3], cofactors(homography)[:3]))
    rotation, score = refined(
        ROTATION, table, frame(homography[:3], homography[3:6]), is_dominant, _ROTATION_FIT
    )

    def squared_error(match: PointMatch) -> k.Value:
        return ROTATION.squared_error(rotation, match, table.metric)

    return Explanation(score > 0.0, squared_error, 2), rotation


def _squared_distance(point: Vector, centre: Vector, direction: Vector, table: MatchTable) -> k.Value:
    """From a line, in thresholds."""
    offset = subtract(point, centre)
    across = subtract_scaled(offset, dot(offset, direction), direction)
    return dot(across, across) * (1.0 / table.metric.second)


def _rough_line(
    table: MatchTable, position: Callable[[k.Value], Vector], is_inlier: Callable[[k.Value], k.Value]
) -> tuple[Vector, Vector, k.Value]:
    """Among lines through two of the first inliers, the one that is near most: a point, a direction, and if it is."""
    listed, count, first = k.shared(3 * _LISTED, k.f32), k.var(0, k.i32), k.var(0, table.count.dtype)
    with k.while_(lambda: (count < _LISTED) & (first < table.count)):
        index = first + k.position()[0]
        inlier = is_inlier(index)
        before, total = k.workgroup.scan(inlier.to(k.i32))
        if not k.target().is_gpu:  # so that the printer knows that all lanes agree
            total = k.subgroup.max(total)
        with k.if_(inlier & (count + before < _LISTED)):
            listed.store_wide(3 * (count + before), position(index))
        assign([count, first], [k.minimum(count + total, _LISTED), first + k.workgroup.size()])
    k.barrier()

    def line(number: k.Value) -> tuple[Vector, Vector]:
        """From one of the listed to the next, or to the one half the list later."""
        start = number >> 1
        end = start + k.where(number & 1 == 0, 1, count >> 1)
        a, b = (listed.load_wide(3 * k.where(n < count, n, n - count), 3) for n in (start, end))
        return a, unit([x + TINY**0.5 for x in subtract(b, a)])

    best = k.var(0, k.i32)
    for number in workgroup_loop(2 * count):
        with k.if_(number < 2 * count):
            candidate, near = line(number.to(k.i32)), k.var(0, k.i32)
            for other in k.loop(0, count):
                is_near = (
                    _squared_distance(listed.load_wide(3 * other, 3), *candidate, table) <= _NEAR_LINE**2
                )
                near.set(near + is_near.to(k.i32))
            best.set(k.maximum(best, near * (2 * _LISTED) + number.to(k.i32)))
    (key,) = k.workgroup.reduce(lambda a, b: [k.maximum(a[0], b[0])], [best.get()])
    most = key // (2 * _LISTED)  # of a few points, three or four are often near a line by chance
    return *line(key % (2 * _LISTED)), (2 * most > count) & (most >= k.minimum(count - 1, 5))


def _squared_band(model: GeometricModel, squared_errors: k.Value, inliers: k.Value) -> k.Value:
    """How far from a line, in thresholds, noise may put a point, from the sum over the inliers near it."""
    spare = k.maximum(inliers - model.sample_size, 1.0)
    deviations = 4.0 + 26.0 / spare  # a few matches often fit much better than their noise
    return k.maximum(deviations * deviations * squared_errors / spare, _NEAREST_LINE**2)


def line_of(
    model: GeometricModel, table: MatchTable, parameters: Vector, is_inlier: Callable[[k.Value], k.Value]
) -> Explanation:
    """If most of the first inliers are near one line, the principal axis of all that are near it."""

    def position(index: k.Value) -> Vector:
        return model.position(parameters, table.match(index))

    point, along, is_possible = _rough_line(table, position, is_inlier)
    centre, direction = [k.var(x) for x in point], [k.var(x) for x in along]
    squared_band = k.var(_NEAR_LINE**2)
    for _ in k.loop(0, k.where(is_possible, _LINE_PASSES, 0)):
        # A count, squared errors, offsets, and second moments times the direction.
        sums = [k.var(0.0) for _ in range(8)]
        for index in workgroup_loop(table.count):
            is_near = _squared_distance(position(index), centre, direction, table) <= _NEAR_LINE**2
            is_counted = is_inlier(index) & is_near
            weight = is_counted.to(k.f32)
            error = k.where(
                is_counted, model.squared_error(parameters, table.match(index), table.metric), 0.0
            )
            offset = scaled(subtract(position(index), centre), weight)
            accumulate(sums, [weight, error, *offset, *scaled(offset, dot(offset, direction))])
        count, errors, *totals = k.workgroup.sums(sums)
        if not isinstance(model, EpipolarModel):  # whose errors do not show noise along its lines
            squared_band.set(_squared_band(model, errors, count))
        moments = scaled(totals, 1.0 / k.maximum(count, 1.0))
        # A step of the power method.
        axis = subtract_scaled(moments[3:], dot(moments[:3], direction), moments[:3])
        assign(direction, unit([x + TINY**0.75 for x in axis]))
        accumulate(centre, moments[:3])

    def squared_error(match: PointMatch) -> k.Value:
        point = model.position(parameters, match)
        # A match that is noisier than the rest has a wider band.
        band = k.maximum(squared_band, _NEAR_LINE**2 * model.squared_error(parameters, match, table.metric))
        # A fisheye's errors are angles, which the plane z = 1 stretches by up to a point's squared length.
        stretch = k.where(table.metric.is_fisheye[1] > 0.0, dot(point, point), 1.0)
        band *= stretch * stretch
        band = k.where(band < _NEAR_LINE**2, band, _NEAR_LINE**2)
        return _squared_distance(point, centre, direction, table) * _EXPLAINED**2 / band

    return Explanation(is_possible, squared_error, model.sample_size - 2, is_parallax=False)
