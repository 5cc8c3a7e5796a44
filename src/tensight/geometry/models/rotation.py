"""A camera that only turned. A relative pose is compared with this simpler model."""

from collections.abc import Iterator, Sequence

from tensight import kernel as k
from tensight.geometry.models.base import NO_FIT, LeastSquaresModel, Residuals, Solution
from tensight.geometry.points import RAY, Metric, PointMatch
from tensight.geometry.vectors import Vector, aligning, apply, cross, dot, rotated, scaled


def ray_residuals(h: Vector, q: Vector, metric: Metric) -> Residuals:
    """The image's vector from the ray q to the point h, with its Jacobian by h."""
    offset, depth = RAY.offset(h, q, metric.is_fisheye[1])
    # A point that is all but beside the ray is no inlier, and must not overflow the sums.
    is_ahead = depth > 1e-3 * (abs(h[0]) + abs(h[1]) + abs(h[2]))
    inverse, weight = k.where(is_ahead, 1.0 / depth, 0.0), 1.0 / metric.second
    offset, normal = scaled(offset, inverse), RAY.normal(q, metric.is_fisheye[1])
    jacobian = [[(float(a == b) - h[a] * inverse * normal[b]) * inverse for b in range(3)] for a in range(3)]
    return Residuals(k.where(is_ahead, dot(offset, offset) * weight, NO_FIT), weight, offset, jacobian)


def ray_error_ratio(h: Vector, q: Vector, metric: Metric) -> tuple[k.Value, k.Value]:
    numerator, denominator = RAY.squared_distance_ratio(h, q, metric)
    is_ahead = RAY.offset(h, q, metric.is_fisheye[1])[1] > 0.0
    return k.where(is_ahead, numerator, NO_FIT * denominator), denominator


class Rotation(LeastSquaresModel):
    """q is along R p. The error is the distance in the second image."""

    name, kinds, sample_size = "rotation", (RAY, RAY), 2
    parameter_count, freedoms, result_shape = 9, 3, (3, 3)
    score_scale, scale_factor = 2.0, 60.0

    def solve_minimal(self, sample: Sequence[PointMatch], metric: Metric) -> Iterator[Solution]:
        ps, qs = zip(*sample, strict=True)
        normal = cross(*qs)
        yield aligning(ps, qs), dot(normal, normal) > metric.second

    def squared_error_ratio(
        self, rotation: Vector, match: PointMatch, metric: Metric
    ) -> tuple[k.Value, k.Value]:
        return ray_error_ratio(apply(rotation, match.p), match.q, metric)

    def residuals(self, rotation: Vector, match: PointMatch, metric: Metric) -> Residuals:
        residuals = ray_residuals(turned := apply(rotation, match.p), match.q, metric)
        return residuals._replace(jacobian=[cross(turned, row) for row in residuals.jacobian])

    def moved(self, rotation: Vector, step: Vector) -> Vector:
        return rotated(rotation, step)


ROTATION = Rotation()
