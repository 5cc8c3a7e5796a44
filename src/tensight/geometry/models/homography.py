"""The homography between two views of a plane, or two views from one place."""

from collections.abc import Sequence

from tensight import kernel as k
from tensight.geometry.models.base import Solution, all_of
from tensight.geometry.models.matrix import COLLINEAR, KroneckerTerms, MatrixModel, barycentric, same_sign
from tensight.geometry.points import PIXEL, Metric, PointMatch
from tensight.geometry.vectors import Vector, apply, cofactors, dot, product, rows, transpose, unit


class Homography(MatrixModel):
    """q is H p, up to scale. The error is the distance between them in the second image."""

    name, sample_size = "homography", 4
    threshold, samples = 3.0, 16384
    score_scale, scale_factor = 1.5, 60.0

    def solve_matrix(self, sample: Sequence[PointMatch]) -> Solution:
        """The 4-point solver. In the bases of the first three matches H is diagonal; the fourth gives its entries."""
        ps, qs = zip(*sample, strict=True)
        (basis0, area0), (basis1, area1) = barycentric(ps), barycentric(qs)
        areas0, areas1 = [*apply(basis0, ps[3]), area0], [*apply(basis1, qs[3]), area1]
        scaled = [
            entry * ratio
            for row, ratio in zip(rows(basis0), map(k.Value.__truediv__, areas1, areas0[:3]), strict=False)
            for entry in row
        ]
        # No three points are in line, and a view of a plane reverses the orientation of all its triangles or of none.
        is_valid = all_of([abs(area) > COLLINEAR for area in areas0 + areas1])
        is_valid &= same_sign([a * b for a, b in zip(areas0, areas1, strict=True)])
        return product(transpose([*qs[0], *qs[1], *qs[2]]), scaled), is_valid

    def squared_error_ratio(
        self, matrix: Vector, match: PointMatch, metric: Metric
    ) -> tuple[k.Value, k.Value]:
        return PIXEL.squared_distance_ratio(apply(matrix, match.p), match.q, metric)

    def kronecker_terms(self, matrix: Vector, match: PointMatch, metric: Metric) -> KroneckerTerms:
        x, y, w = apply(matrix, match.p)
        inverse = 1.0 / k.where(abs(w) > 1e-6, w, 1e-6)
        x, y = x * inverse, y * inverse
        residual = [x - match.q[0], y - match.q[1]]
        row_gradient = [residual[0] * w, residual[1] * w, -dot(residual, [x, y]) * w]
        return KroneckerTerms(
            squared_error=dot(residual, residual) * (1.0 / metric.second),
            weight=inverse * inverse,
            curvature=[1, 0.0, -x, 1, -y, x * x + y * y],
            gradient=[a * b for a in row_gradient for b in match.p],
        )

    def denormalise(self, matrix: Vector, first: Vector, second: Vector) -> Vector:
        matrix = unit(product(product(transpose(cofactors(second)), matrix), first))
        corner = k.where(abs(matrix[8]) > 1e-12, matrix[8], 1.0)
        return [*(entry / corner for entry in matrix[:8]), k.where(corner == matrix[8], 1.0, matrix[8])]


HOMOGRAPHY = Homography()
