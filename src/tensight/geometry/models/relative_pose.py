"""The motion between two views from known cameras: a rotation R, and the direction t of the translation."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensight import kernel as k
from tensight.geometry.models.base import (
    EpipolarModel,
    LinearisedMatch,
    RefineSchedule,
    Residuals,
    Solution,
    all_of,
    normal_terms,
    solve_normal_equations,
)
from tensight.geometry.models.five_point import essential_matrices
from tensight.geometry.models.rotation import ROTATION
from tensight.geometry.points import RAY, TINY, Metric, PointMatch
from tensight.geometry.vectors import (
    Vector,
    add,
    apply,
    cofactors,
    cross,
    cross_columns,
    dot,
    frame,
    left_null_vector,
    perpendiculars,
    rotated,
    scaled,
    subtract,
    subtract_scaled,
    transpose,
    unit,
)

# Noise puts half of the distant points behind the cameras. So such a match is judged by how far it is from a point at
# infinity, which may be this many times the threshold.
_BEHIND_TOLERANCE = 1.5
_SAMPLE_TOLERANCE = 3.0  # in thresholds, for the tests on a sample, whose pose is rough
_DAMPING = 1e-9  # times the rotation's curvature. It holds t still if there is no parallax


class _SampsonTerms(NamedTuple):
    residual: k.Value
    """q' E p"""
    slopes: tuple[Vector, Vector]
    """The residual's gradient in each image."""
    variance: k.Value
    """The residual's, if each coordinate's standard deviation is the threshold."""


def _sampson_terms(matrix: Vector, match: PointMatch, metric: Metric) -> _SampsonTerms:
    """At a right match, a fisheye's whole epipolar normal is tangent to the sphere; a pinhole's z does not count."""
    lines = apply(transpose(matrix), match.q), apply(matrix, match.p)
    first, second = ([x, y, z * flag] for (x, y, z), flag in zip(lines, metric.is_fisheye, strict=True))
    variance = dot(first, first) * metric.first + (dot(second, second) * metric.second + TINY)
    return _SampsonTerms(dot(lines[1], match.q), (first, second), variance)


def _depths(pose: Vector, match: PointMatch) -> tuple[k.Value, k.Value, Vector]:
    """The point's depth along each ray, times one positive number; and the cross product of the rays."""
    turned, t = apply(pose[:9], match.p), pose[9:]
    parallax = cross(turned, match.q)
    return dot(cross(match.q, t), parallax), dot(cross(turned, t), parallax), parallax


def _squared_error_behind(pose: Vector, match: PointMatch, metric: Metric) -> k.Value:
    """0 for a point in front of both cameras."""
    first, second, parallax = _depths(pose, match)
    distance = dot(parallax, parallax) * (_BEHIND_TOLERANCE**-2 / (metric.first + metric.second))
    return k.where((first > 0.0) & (second > 0.0), 0.0, distance)


def _sign(value: k.Value) -> k.Value:
    return k.where(value < 0.0, -1.0, 1.0)


def _decompose(matrix: Vector, sample: Sequence[PointMatch]) -> Vector:
    """Of an essential matrix's four poses, the one that the sample favours.

    For E = [t]x R and a unit t, R is cofactors(E) - [t]x E.
    """
    matrix = scaled(unit(matrix), 2**0.5)
    t = left_null_vector(matrix)
    # Both depths have one sign if t x q and E p point the same way.
    t = scaled(t, _sign(k.add_up(dot(cross(t, q), apply(matrix, p)) for p, q in sample)))
    rotation = subtract(cofactors(matrix), cross_columns(t, matrix))
    rotation = frame(rotation[:3], rotation[3:6])
    return [*rotation, *scaled(t, _sign(k.add_up(_depths([*rotation, *t], match)[0] for match in sample)))]


class RelativePoseModel(EpipolarModel):
    """q' [t]x R p is 0, and the point is in front of both cameras. The error is Sampson's."""

    name, kinds, sample_size, most_solutions = "relative pose", (RAY, RAY), 5, 11
    parameter_count, result_shape = 12, (12,)
    sum_count = 5 + 15 + 1  # the gradient, the normal matrix, and a vote on the sign of t
    threshold, samples, inlier_samples = 1.0, 16384, 1024
    # Among repeated windows, a wrong pose often has more matches within a pixel than the true one has, but fewer within
    # a fraction of one. So the score rewards a close fit, and refinement does not start so wide as to lose it.
    score_scale, fine_scale, scale_factor = 1.5, 0.3, 40.0
    local = RefineSchedule(steps=6, first_scale=2.0, last_scale=0.3, tolerance=0.02)
    final = RefineSchedule(steps=12, first_scale=0.5, last_scale=2.0, tolerance=0.002)
    gaussian_shape = 2 / math.pi
    work_per_sample = 60_000

    def epipolar_matrix(self, pose: Vector) -> Vector:
        return cross_columns(pose[9:], pose[:9])

    def from_epipolar_matrix(self, matrix: Vector, sample: Sequence[PointMatch]) -> Vector:
        return _decompose(matrix, sample)

    def solve_minimal(self, sample: Sequence[PointMatch], metric: Metric) -> Iterator[Solution]:
        for matrix in essential_matrices(sample):
            pose = _decompose(matrix, sample)
            behind = [_squared_error_behind(pose, match, metric) for match in sample]
            yield pose, all_of([error < _SAMPLE_TOLERANCE**2 for error in behind])
        # Without parallax the five-point problem is singular. Then the sample's rotation fits, with any t.
        for rotation, is_valid in ROTATION.solve_minimal(sample[:2], metric):
            errors = [ROTATION.squared_error(rotation, match, metric) for match in sample[2:]]
            is_valid &= all_of([error < _SAMPLE_TOLERANCE**2 for error in errors])
            yield [*rotation, *unit(subtract(sample[2].q, sample[3].q))], is_valid

    def squared_error_ratio(self, pose: Vector, match: PointMatch, metric: Metric) -> tuple[k.Value, k.Value]:
        residual, _, variance = _sampson_terms(self.epipolar_matrix(pose), match, metric)
        return k.maximum(residual * residual, variance * _squared_error_behind(pose, match, metric)), variance

    def linearise(self, pose: Vector, match: PointMatch, metric: Metric) -> LinearisedMatch:
        residual, slopes, variance = _sampson_terms(self.epipolar_matrix(pose), match, metric)
        weight, t = 1.0 / variance, pose[9:]
        # The gradient of Sampson's error is that of the residual at the points moved onto their lines.
        turned = apply(pose[:9], subtract_scaled(match.p, residual * weight * metric.first, slopes[0]))
        q = subtract_scaled(match.q, residual * weight * metric.second, slopes[1])
        slope = [*cross(turned, cross(q, t)), *(dot(cross(turned, q), axis) for axis in perpendiculars(t))]
        squared_error = self.squared_error(pose, match, metric)
        residuals = Residuals(squared_error, weight, [residual], [slope])
        vote = _depths(pose, match)[0]
        return LinearisedMatch(
            squared_error, lambda robust: [*normal_terms(residuals, robust), robust * vote]
        )

    def step(self, pose: Vector, sums: Vector, metric: Metric) -> tuple[Vector, k.Value]:
        """With little parallax, t can drift to its opposite, so it takes the sign that puts the points in front."""
        *system, vote = sums
        change, decrease = solve_normal_equations(system, 5, _DAMPING * (system[5] + system[10] + system[14]))
        first, second = perpendiculars(pose[9:])
        t = unit(add(pose[9:], add(scaled(first, change[3]), scaled(second, change[4]))))
        return [*rotated(pose[:9], change[:3]), *scaled(t, _sign(vote))], decrease

    def position(self, pose: Vector, match: PointMatch) -> Vector:
        return RAY.on_plane(match.q)


RELATIVE_POSE = RelativePoseModel()
