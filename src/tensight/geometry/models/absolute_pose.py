"""A known camera's pose, from 3D points and the rays to them."""

import math
from collections.abc import Iterator, Sequence

from tensight import kernel as k
from tensight.geometry.models.base import LeastSquaresModel, Residuals, Solution
from tensight.geometry.models.rigid import is_triangle, sides
from tensight.geometry.models.roots import real_roots
from tensight.geometry.models.rotation import ray_error_ratio, ray_residuals
from tensight.geometry.points import RAY, WORLD_POINT, Metric, PointMatch
from tensight.geometry.vectors import (
    Vector,
    add,
    aligning,
    apply,
    choose,
    cross,
    dot,
    rotated,
    scaled,
    subtract,
    unit,
)

_INTERVALS = 64


def _squared_sides(corners: Sequence[Vector]) -> list[k.Value]:
    differences = [subtract(corners[a], corners[b]) for a, b in ((0, 1), (0, 2), (1, 2))]
    return [dot(side, side) for side in differences]


def _p3p(points: Sequence[Vector], rays: Sequence[Vector]) -> Iterator[Vector]:
    """A loop over the distances at which three unit rays make a triangle equal to that of the points.

    With distances d (1, 1 + u, 1 + v), the law of cosines gives two quadratics in u, whose resultant is a quartic
    in v. It is written in the rays' squared chords c, since in float32 their cosines would cancel in a narrow view.
    """
    (a01, a02, a12), (c01, c02, c12) = _squared_sides(points), _squared_sides(rays)
    ratio01, ratio12 = a01 / a02, a12 / a02
    size = k.sqrt(c02)  # the usual magnitude of v

    def quadratics(v: k.Value, one: k.Operand) -> tuple[k.Value, Vector, Vector]:
        """The side from point 0 to 2, squared, over d squared; and (b, c) of each u^2 + b u + c, all homogeneous."""
        side = v * v + c02 * one * (one + v)
        first = [c01 * one, c01 * one * one - ratio01 * side]
        return side, first, [c12 * (one + v) - 2.0 * v, v * v + c12 * one * (one + v) - ratio12 * side]

    def resultant(numerator: k.Value, denominator: k.Value) -> k.Value:
        _, (b, c), second = quadratics(numerator * size, denominator)
        slope, gap = second[0] - b, c - second[1]
        return dot([gap, slope], [gap, b * gap + c * slope])

    for numerator, denominator in real_roots(resultant, 4, _INTERVALS):
        v = numerator * size / denominator
        side, (b, c), second = quadratics(v, 1.0)
        root = k.sqrt(k.maximum(0.25 * b * b - c, 0.0))
        low, high = -0.5 * b - root, -0.5 * b + root
        misses = [abs((u + second[0]) * u + second[1]) for u in (low, high)]
        yield scaled([1.0, 1.0 + k.where(misses[0] < misses[1], low, high), 1.0 + v], k.sqrt(a02 / side))


def _turned(pose: Vector, point: Vector) -> Vector:
    return apply(pose[:9], WORLD_POINT.relative_to(point, pose[12:]))


class AbsolutePoseModel(LeastSquaresModel):
    """q is along R (p - anchor) + t. The parameters are R, t and the anchor, and the error is in the image."""

    name, kinds, sample_size, most_solutions = "absolute pose", (WORLD_POINT, RAY), 3, 4
    parameter_count, freedoms, result_shape = 15, 6, (15,)
    threshold, samples = 4.0, 16384
    score_scale, scale_factor = 1.5, 60.0
    gaussian_shape = math.pi / 4
    work_per_sample = 30_000

    def solve_minimal(self, sample: Sequence[PointMatch], metric: Metric) -> Iterator[Solution]:
        points = [WORLD_POINT.relative_to(p, sample[0].p) for p, _ in sample]
        rays = [unit(q) for _, q in sample]
        for depths in _p3p(points, rays):
            seen = list(map(scaled, rays, depths))
            rotation = aligning(sides(points), sides(seen))
            # The nearest point is the anchor, since an error in position moves its pixel most.
            nearest = [*seen[0], *sample[0].p, depths[0]]
            for n in 1, 2:
                nearest = list(choose(depths[n] < nearest[9], [*seen[n], *sample[n].p, depths[n]], nearest))
            t = subtract(nearest[:3], apply(rotation, nearest[6:9]))
            yield [*rotation, *t, *nearest[3:6]], is_triangle(points) & (nearest[9] > 0.0)

    def squared_error_ratio(self, pose: Vector, match: PointMatch, metric: Metric) -> tuple[k.Value, k.Value]:
        return ray_error_ratio(add(_turned(pose, match.p), pose[9:12]), match.q, metric)

    def residuals(self, pose: Vector, match: PointMatch, metric: Metric) -> Residuals:
        turned = _turned(pose, match.p)
        residuals = ray_residuals(add(turned, pose[9:12]), match.q, metric)
        return residuals._replace(jacobian=[[*cross(turned, row), *row] for row in residuals.jacobian])

    def moved(self, pose: Vector, step: Vector) -> Vector:
        return [*rotated(pose[:9], step[:3]), *add(pose[9:12], step[3:]), *pose[12:]]

    def position(self, pose: Vector, match: PointMatch) -> Vector:
        return RAY.on_plane(match.q)


ABSOLUTE_POSE = AbsolutePoseModel()
