"""The rigid motion, or the similarity, between two sets of 3D points."""

from collections.abc import Iterator, Sequence

from tensight import kernel as k
from tensight.geometry.models.base import LeastSquaresModel, Residuals, Solution
from tensight.geometry.points import WORLD_POINT, Metric, PointMatch
from tensight.geometry.vectors import (
    Vector,
    add,
    aligning,
    apply,
    cross,
    dot,
    rotated,
    rows,
    scaled,
    subtract,
    unit,
)

_LEAST_SINE = 1e-3  # of a triangle's angle
_IDENTITY = rows([1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0])


def sides(corners: Sequence[Vector]) -> list[Vector]:
    """The directions from a triangle's first corner to the others."""
    return [unit(subtract(corner, corners[0])) for corner in corners[1:]]


def is_triangle(corners: Sequence[Vector]) -> k.Value:
    normal = cross(*sides(corners))
    return dot(normal, normal) > _LEAST_SINE**2


def _centred(corners: Sequence[Vector]) -> tuple[Vector, k.Value]:
    """The centroid, and the sum of the squared distances from it."""
    centre = scaled(add(add(corners[0], corners[1]), corners[2]), 1 / 3)
    offsets = [entry for corner in corners for entry in subtract(corner, centre)]
    return centre, dot(offsets, offsets)


class Rigid(LeastSquaresModel):
    """q - b is s R (p - a) + t, and the parameters are R, t, the anchors a and b, and s. The error is the distance."""

    name, kinds, sample_size = "rigid motion", (WORLD_POINT, WORLD_POINT), 3
    parameter_count, freedoms, result_shape = 19, 6, (19,)
    samples = 8192
    score_scale, scale_factor = 1.5, 60.0

    def solve_minimal(self, sample: Sequence[PointMatch], metric: Metric) -> Iterator[Solution]:
        ps, qs = ([WORLD_POINT.relative_to(x, side[0]) for x in side] for side in zip(*sample, strict=True))
        rotation = aligning(sides(ps), sides(qs))
        (centre0, spread0), (centre1, spread1) = _centred(ps), _centred(qs)
        scale = k.sqrt(spread1 / spread0) if self.freedoms == 7 else k.constant(1, k.f32)
        t = subtract(centre1, scaled(apply(rotation, centre0), scale))
        yield [*rotation, *t, *sample[0].p[:3], *sample[0].q[:3], scale], is_triangle(ps) & is_triangle(qs)

    def _offset(self, motion: Vector, match: PointMatch) -> tuple[Vector, Vector]:
        """From q to where p goes; and p after all but the translation."""
        turned = apply(scaled(motion[:9], motion[18]), WORLD_POINT.relative_to(match.p, motion[12:15]))
        return subtract(add(turned, motion[9:12]), self.position(motion, match)), turned

    def squared_error_ratio(
        self, motion: Vector, match: PointMatch, metric: Metric
    ) -> tuple[k.Value, k.Value]:
        offset, _ = self._offset(motion, match)
        return dot(offset, offset), metric.second

    def residuals(self, motion: Vector, match: PointMatch, metric: Metric) -> Residuals:
        (offset, turned), weight = self._offset(motion, match), 1.0 / metric.second
        jacobian = [
            [*cross(turned, axis), *axis, turned[n]][: self.freedoms] for n, axis in enumerate(_IDENTITY)
        ]
        return Residuals(dot(offset, offset) * weight, weight, offset, jacobian)

    def moved(self, motion: Vector, step: Vector) -> Vector:
        scale = motion[18] * k.maximum(1.0 + step[6], 0.5) if self.freedoms == 7 else motion[18]
        return [*rotated(motion[:9], step[:3]), *add(motion[9:12], step[3:6]), *motion[12:18], scale]

    def position(self, motion: Vector, match: PointMatch) -> Vector:
        return WORLD_POINT.relative_to(match.q, motion[15:18])


class Similarity(Rigid):
    """The scale is free too."""

    name, freedoms = "similarity", 7


RIGID, SIMILARITY = Rigid(), Similarity()
