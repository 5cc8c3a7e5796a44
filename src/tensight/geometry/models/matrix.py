"""What the homography and the fundamental matrix share: nine parameters of norm 1, and their refinement."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensight import kernel as k
from tensight.geometry.models.base import GeometricModel, LinearisedMatch, Solution, all_of
from tensight.geometry.points import PIXEL, Metric, PointMatch
from tensight.geometry.vectors import (
    UPPER_TRIANGLE,
    Vector,
    cofactors,
    dot,
    solve_positive_definite,
    subtract,
    subtract_scaled,
    symmetric,
    unit,
)

COLLINEAR = 1e-4
"""Three normalised points are in line if twice their triangle's area is no more than this."""

# Times the trace, it is added to the diagonal. It holds still what the matches leave free, such as a plane's epipole.
_DAMPING = 1e-7


class KroneckerTerms(NamedTuple):
    """A match's terms of the Gauss-Newton normal equations. Both are still to be multiplied by `weight`."""

    squared_error: k.Value
    weight: k.Value
    curvature: Vector
    """The upper triangle of a symmetric 3x3 matrix, whose Kronecker product with p p' is the normal matrix's term."""
    gradient: Vector


def same_sign(values: Sequence[k.Value]) -> k.Value:
    return all_of([values[0] * value > 0.0 for value in values[1:]])


def barycentric(points: Sequence[Vector]) -> tuple[Vector, k.Value]:
    """The change of basis that sends the first three points to the axes, and twice their triangle's signed area."""
    matrix = cofactors([*points[0], *points[1], *points[2]])
    return matrix, dot(matrix[:3], points[0])


def with_unit_norm(matrix: Vector, is_valid: k.Value) -> Solution:
    square = dot(matrix, matrix)
    return unit(matrix), is_valid & k.is_finite(square) & (square > 1e-30)


class MatrixModel(GeometricModel):
    """A relation between two images that a 3x3 matrix expresses, up to scale."""

    kinds, parameter_count, result_shape = (PIXEL, PIXEL), 9, (3, 3)
    # The 9x9 normal matrix is a sum of Kronecker products of symmetric 3x3s, so 36 sums hold it.
    sum_count = 9 + 36

    @abstractmethod
    def solve_matrix(self, sample: Sequence[PointMatch]) -> Solution:
        """The matrix of a minimal sample, at any scale."""

    @abstractmethod
    def kronecker_terms(self, matrix: Vector, match: PointMatch, metric: Metric) -> KroneckerTerms: ...

    def fixed_directions(self, matrix: Vector) -> list[Vector]:
        """Orthonormal directions that a step from this matrix of norm 1 must not take. Here, that of scaling it."""
        return [matrix]

    def project(self, matrix: Vector) -> Vector:
        """The closest matrix of this kind, with norm 1."""
        return unit(matrix)

    def solve_minimal(self, sample: Sequence[PointMatch], metric: Metric) -> Iterator[Solution]:
        yield with_unit_norm(*self.solve_matrix(sample))

    def linearise(self, matrix: Vector, match: PointMatch, metric: Metric) -> LinearisedMatch:
        squared_error, own_weight, curvature, gradient = self.kronecker_terms(matrix, match, metric)

        def terms(weight: k.Value) -> Vector:
            weight = own_weight * weight
            outer = [weight * match.p[row] * match.p[column] for row, column in UPPER_TRIANGLE]
            return [weight * entry for entry in gradient] + [b * a for a in curvature for b in outer]

        return LinearisedMatch(squared_error, terms)

    def step(self, matrix: Vector, sums: Vector, metric: Metric) -> tuple[Vector, k.Value]:
        """Only the gradient decides where the steps end, so rounding in the normal matrix costs no accuracy."""
        gradient = sums[:9]
        blocks = symmetric([symmetric(sums[first : first + 6]) for first in range(9, 45, 6)])
        upper = {(a, b): blocks[a // 3][b // 3][a % 3][b % 3] for a in range(9) for b in range(a, 9)}
        trace = k.add_up(upper[n, n] for n in range(9))
        # Project each fixed direction out of the gradient, and penalise a step along it.
        for direction in self.fixed_directions(matrix):
            gradient = subtract_scaled(gradient, dot(gradient, direction), direction)
            penalty = [part * trace for part in direction]
            upper = {(a, b): value + penalty[a] * direction[b] for (a, b), value in upper.items()}
        upper |= {(n, n): upper[n, n] + _DAMPING * trace for n in range(9)}
        change = solve_positive_definite(upper, gradient)
        return self.project(subtract(matrix, change)), dot(change, gradient) / metric.second
