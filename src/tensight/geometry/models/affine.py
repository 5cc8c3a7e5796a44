"""The affine map between two images."""

from collections.abc import Iterator, Sequence

from tensight import kernel as k
from tensight.geometry.models.base import LeastSquaresModel, Residuals, Solution
from tensight.geometry.models.matrix import COLLINEAR, barycentric
from tensight.geometry.points import PIXEL, Metric, PointMatch
from tensight.geometry.vectors import Vector, add, cofactors, dot, product, scaled, transpose


def _offset(rows: Vector, match: PointMatch) -> Vector:
    return [dot(rows[:3], match.p) - match.q[0], dot(rows[3:], match.p) - match.q[1]]


class Affine(LeastSquaresModel):
    """q is A p, and the parameters are the first two rows of A. The error is the distance in the second image."""

    name, kinds, sample_size = "affine", (PIXEL, PIXEL), 3
    parameter_count, freedoms, result_shape = 6, 6, (3, 3)
    threshold, samples = 3.0, 8192
    score_scale, scale_factor = 1.5, 60.0

    def solve_minimal(self, sample: Sequence[PointMatch], metric: Metric) -> Iterator[Solution]:
        ps, qs = zip(*sample, strict=True)
        (basis, area0), (_, area1) = barycentric(ps), barycentric(qs)
        matrix = product(transpose([*qs[0], *qs[1], *qs[2]]), scaled(basis, 1.0 / area0))
        yield matrix[:6], (abs(area0) > COLLINEAR) & (abs(area1) > COLLINEAR)

    def squared_error_ratio(self, rows: Vector, match: PointMatch, metric: Metric) -> tuple[k.Value, k.Value]:
        offset = _offset(rows, match)
        return dot(offset, offset), metric.second

    def residuals(self, rows: Vector, match: PointMatch, metric: Metric) -> Residuals:
        offset, weight, zeros = _offset(rows, match), 1.0 / metric.second, [0.0] * 3
        return Residuals(
            dot(offset, offset) * weight, weight, offset, [[*match.p, *zeros], [*zeros, *match.p]]
        )

    def moved(self, rows: Vector, step: Vector) -> Vector:
        return add(rows, step)

    def denormalise(self, rows: Vector, first: Vector, second: Vector) -> Vector:
        inverse = scaled(transpose(cofactors(second)), 1.0 / (second[0] * second[4]))
        return [*product(product(inverse, [*rows, 0.0, 0.0, 1.0]), first)[:6], 0.0, 0.0, 1.0]


AFFINE = Affine()
