"""The minimal solvers, errors and derivatives of a homography and of a fundamental matrix, for use in kernels.

Points are homogeneous, (x, y, 1), in normalised coordinates: each image's are centred, at a mean distance of 1.
Errors are in units of the threshold, so an inlier's is at most 1.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from tensight import kernel as k
from tensight.geometry.vectors import (
    Vector,
    apply,
    cofactors,
    cross,
    dot,
    product,
    rows,
    subtract_scaled,
    transpose,
    unit,
)
from tensight.ops.linalg.kernels.small_matrices import solve

UPPER_TRIANGLE = [(0, 0), (0, 1), (0, 2), (1, 1), (1, 2), (2, 2)]
"""The entries of a symmetric 3x3 matrix that are stored, in order."""

_TINY = 1e-20  # keeps denominators positive
_COLLINEAR = 1e-4  # three points are in line if twice their triangle's area is no more than this
_DITHER = 1e-5


def symmetric(upper: Vector) -> list[Vector]:
    """The rows of a symmetric matrix, from its `UPPER_TRIANGLE`."""
    return [[upper[UPPER_TRIANGLE.index((min(a, b), max(a, b)))] for b in range(3)] for a in range(3)]


class PointMatch(NamedTuple):
    """A point p in the first image, and its partner q in the second."""

    p: Vector
    q: Vector


class SquaredThresholds(NamedTuple):
    """The squared threshold in each image's normalised coordinates."""

    first: k.Value
    second: k.Value


class LinearisedMatch(NamedTuple):
    """A match's terms of the Gauss-Newton normal equations. Both are still to be multiplied by `weight`."""

    squared_error: k.Value
    weight: k.Value
    curvature: Vector
    """The upper triangle of a symmetric 3x3 matrix, whose Kronecker product with p p' is the normal matrix's term."""
    gradient: Vector


class GeometricModel(ABC):
    """A relation between two images that a 3x3 matrix expresses."""

    name: str
    sample_size: int
    threshold: float
    """The default, in pixels."""
    samples: int
    """The default `max_samples`. A fundamental matrix has fewer, and makes up for them by guided sampling."""
    score_scale: float
    """The error, in thresholds, at which a match stops adding to a matrix's score."""
    scale_factor: float
    """During refinement, the squared loss scale is this times the weighted mean of the squared errors."""

    @abstractmethod
    def solve_minimal(self, sample: Sequence[PointMatch]) -> tuple[Vector, k.Value]:
        """The matrix that fits a minimal sample exactly, and whether a real scene could have given it."""

    @abstractmethod
    def linearise(
        self, matrix: Vector, match: PointMatch, thresholds: SquaredThresholds
    ) -> LinearisedMatch: ...

    @abstractmethod
    def squared_error_ratio(
        self, matrix: Vector, match: PointMatch, thresholds: SquaredThresholds
    ) -> tuple[k.Value, k.Value]:
        """The squared error, as a numerator and a positive denominator."""

    @abstractmethod
    def chance_inlier_rate(self, thresholds: SquaredThresholds) -> k.Value:
        """The share of unrelated matches that would be a matrix's inliers, if their points were scattered evenly.

        Normalised points then fill a square of side about 2.5.
        """

    @abstractmethod
    def denormalise(self, matrix: Vector, first: Vector, second: Vector) -> Vector:
        """The matrix in the caller's coordinates, given each image's normalising transform."""

    def squared_error(self, matrix: Vector, match: PointMatch, thresholds: SquaredThresholds) -> k.Value:
        numerator, denominator = self.squared_error_ratio(matrix, match, thresholds)
        return numerator / denominator

    def fixed_directions(self, matrix: Vector) -> list[Vector]:
        """Orthonormal directions that a step from this matrix of norm 1 must not take. Here, that of scaling it."""
        return [matrix]

    def project(self, matrix: Vector) -> Vector:
        """The closest matrix of this kind, with norm 1."""
        return unit(matrix)


def _all(conditions: Sequence[k.Value]) -> k.Value:
    return reduce(k.Value.__and__, conditions)


def _same_sign(values: Sequence[k.Value]) -> k.Value:
    return _all([values[0] * value > 0.0 for value in values[1:]])


def _barycentric(points: Sequence[Vector]) -> tuple[Vector, k.Value]:
    """The change of basis that sends the first three points to the axes, and twice their triangle's signed area."""
    matrix = cofactors([*points[0], *points[1], *points[2]])
    return matrix, dot(matrix[:3], points[0])


class Homography(GeometricModel):
    """q is H p, up to scale. The error is the distance between them in the second image."""

    name, sample_size = "homography", 4
    threshold, samples = 3.0, 16384
    score_scale, scale_factor = 1.5, 60.0

    def solve_minimal(self, sample: Sequence[PointMatch]) -> tuple[Vector, k.Value]:
        """The 4-point solver. In the bases of the first three matches H is diagonal; the fourth gives its entries."""
        ps, qs = zip(*sample, strict=True)
        (basis0, area0), (basis1, area1) = _barycentric(ps), _barycentric(qs)
        areas0, areas1 = [*apply(basis0, ps[3]), area0], [*apply(basis1, qs[3]), area1]
        scaled = [
            entry * ratio
            for row, ratio in zip(rows(basis0), map(k.Value.__truediv__, areas1, areas0[:3]), strict=False)
            for entry in row
        ]
        # No three points are in line, and a view of a plane reverses the orientation of all its triangles or of none.
        is_valid = _all([abs(area) > _COLLINEAR for area in areas0 + areas1])
        is_valid &= _same_sign([a * b for a, b in zip(areas0, areas1, strict=True)])
        return product(transpose([*qs[0], *qs[1], *qs[2]]), scaled), is_valid

    def squared_error_ratio(
        self, matrix: Vector, match: PointMatch, thresholds: SquaredThresholds
    ) -> tuple[k.Value, k.Value]:
        x, y, w = apply(matrix, match.p)
        residual = [x - match.q[0] * w, y - match.q[1] * w]
        return dot(residual, residual), thresholds.second * (w * w) + _TINY

    def linearise(self, matrix: Vector, match: PointMatch, thresholds: SquaredThresholds) -> LinearisedMatch:
        x, y, w = apply(matrix, match.p)
        inverse = 1.0 / k.where(abs(w) > 1e-6, w, 1e-6)
        x, y = x * inverse, y * inverse
        residual = [x - match.q[0], y - match.q[1]]
        row_gradient = [residual[0] * w, residual[1] * w, -dot(residual, [x, y]) * w]
        return LinearisedMatch(
            squared_error=dot(residual, residual) * (1.0 / thresholds.second),
            weight=inverse * inverse,
            curvature=[1, 0.0, -x, 1, -y, x * x + y * y],
            gradient=[a * b for a in row_gradient for b in match.p],
        )

    def chance_inlier_rate(self, thresholds: SquaredThresholds) -> k.Value:
        return thresholds.second * 0.5  # the area of a disc, over the square's

    def denormalise(self, matrix: Vector, first: Vector, second: Vector) -> Vector:
        matrix = unit(product(product(transpose(cofactors(second)), matrix), first))
        corner = k.where(abs(matrix[8]) > 1e-12, matrix[8], 1.0)
        return [*(entry / corner for entry in matrix[:8]), k.where(corner == matrix[8], 1.0, matrix[8])]


def _cubic_roots(c3: k.Value, c2: k.Value, c1: k.Value, c0: k.Value) -> tuple[list[k.Value], k.Value]:
    """The three roots of a cubic, and whether the last two are real.

    Newton's method finds the outermost root of the depressed cubic t^3 + p t + q, and the quadratic formula the rest.
    """
    inverse = 1.0 / c3
    shift, linear = c2 * inverse * (1 / 3), c1 * inverse
    p, q = linear - 3.0 * shift * shift, (2.0 * shift * shift - linear) * shift + c0 * inverse
    size = abs(q)
    # A float's bits are nearly linear in its logarithm, so a third of them, rebiased, is its cube root within 6%.
    cube_root = ((size.bits(k.i32).to(k.f32) * (1 / 3)).to(k.i32) + 0x2A555555).bits(k.f32)
    root = k.where(p > 0.0, k.minimum(cube_root, size / p), cube_root + k.sqrt(abs(p)))
    for _ in range(5):
        square = root * root
        root = (2.0 * square * root + size) / (3.0 * square + p)
    root = k.where(q > 0.0, -root, root)
    discriminant = -0.75 * root * root - p
    middle, gap = -0.5 * root - shift, k.sqrt(abs(discriminant))
    return [root - shift, middle + gap, middle - gap], discriminant >= 0.0


def _expand_cubic(a: Vector, b: Vector) -> Vector:
    """The coefficients, highest first, of the product of three factors a t + b."""
    square, linear, constant = a[0] * a[1], a[0] * b[1] + a[1] * b[0], b[0] * b[1]
    return [square * a[2], square * b[2] + linear * a[2], linear * b[2] + constant * a[2], constant * b[2]]


class _SampsonTerms(NamedTuple):
    residual: k.Value
    """q' F p"""
    normal0: Vector
    """The normal of q's epipolar line in the first image."""
    normal1: Vector
    variance: k.Value
    """The residual's, if each coordinate's standard deviation is the threshold."""


def _sampson_terms(matrix: Vector, match: PointMatch, thresholds: SquaredThresholds) -> _SampsonTerms:
    line = apply(matrix, match.p)
    normal0, normal1 = [dot(column, match.q) for column in rows(transpose(matrix))[:2]], line[:2]
    variance = dot(normal0, normal0) * thresholds.first + (dot(normal1, normal1) * thresholds.second + _TINY)
    return _SampsonTerms(dot(line, match.q), normal0, normal1, variance)


class Fundamental(GeometricModel):
    """q' F p is 0, and F has rank 2. The error is Sampson's: how far the points must move to make it so."""

    name, sample_size = "fundamental", 7
    threshold, samples = 1.0, 8192
    score_scale, scale_factor = 2.0, 40.0

    def solve_minimal(self, sample: Sequence[PointMatch]) -> tuple[Vector, k.Value]:
        """The 7-point solver, which keeps the last root of det F = 0 that passes the oriented epipolar constraint.

        In the bases of the first three matches F has a zero diagonal, which leaves a 4x4 system for the other four.
        Those are dithered, or a perfect plane would make the system singular.
        """
        ps = [match.p for match in sample]
        qs = [
            [q[0] + _DITHER * (n % 2), q[1] + _DITHER * (n % 3), 1] if n > 2 else q
            for n, (_, q) in enumerate(sample)
        ]
        (basis0, area0), (basis1, area1) = _barycentric(ps), _barycentric(qs)
        others = [PointMatch(apply(basis0, p), apply(basis1, q)) for p, q in zip(ps[3:], qs[3:], strict=True)]
        off_diagonal = [(0, 1), (1, 2), (2, 0), (1, 0), (0, 2), (2, 1)]
        system = [[q[row] * p[column] for row, column in off_diagonal] for p, q in others]
        solved = solve([row[:4] for row in system], [row[4:] for row in system]).x
        a: Vector = [*(row[0] for row in solved), -1.0, 0.0]
        b: Vector = [*(row[1] for row in solved), 0.0, -1.0]
        # The entries are a t + b, and the determinant is the product of the first three plus that of the rest.
        halves = _expand_cubic(a[:3], b[:3]), _expand_cubic(a[3:], b[3:])
        roots, all_real = _cubic_roots(*(x + y for x, y in zip(*halves, strict=True)))

        def matrix_at(root: k.Value) -> Vector:
            f01, f12, f20, f10, f02, f21 = (x * root + y for x, y in zip(a, b, strict=True))
            return [0.0, f01, f02, f10, 0.0, f12, f20, f21, 0.0]

        chosen, is_valid = k.var(roots[0]), k.var(False)
        for number in k.loop(0, 3):
            root = k.where(number == 0, roots[0], k.where(number == 1, roots[1], roots[2]))
            passes = self._is_oriented(matrix_at(root), area0 * area1, others) & (all_real | (number == 0))
            chosen.set(k.where(passes, root, chosen))
            is_valid.set(is_valid | passes)
        matrix = product(transpose(basis1), product(matrix_at(chosen.get()), basis0))
        return matrix, is_valid & (abs(area0) > _COLLINEAR) & (abs(area1) > _COLLINEAR)

    def _is_oriented(self, matrix: Vector, areas: k.Value, matches: Sequence[PointMatch]) -> k.Value:
        """The oriented epipolar constraint: F p and epipole x q point the same way for every match, or the
        opposite way for every one. Otherwise some point would be behind a camera. The first three
        matches lie on the axes, scaled by the areas whose product is `areas`.
        """
        columns = rows(transpose(matrix))
        epipole = cross(columns[0], columns[1])
        corners = [
            areas * (line[n - 2] * epipole[n - 1] - line[n - 1] * epipole[n - 2])
            for n, line in enumerate(columns)
        ]
        return _same_sign(corners + [dot(cross(epipole, q), apply(matrix, p)) for p, q in matches])

    def squared_error_ratio(
        self, matrix: Vector, match: PointMatch, thresholds: SquaredThresholds
    ) -> tuple[k.Value, k.Value]:
        residual, _, _, variance = _sampson_terms(matrix, match, thresholds)
        return residual * residual, variance

    def linearise(self, matrix: Vector, match: PointMatch, thresholds: SquaredThresholds) -> LinearisedMatch:
        residual, normal0, normal1, variance = _sampson_terms(matrix, match, thresholds)
        weight = 1.0 / variance
        # The gradient of Sampson's error is that of the residual at the points moved onto their lines.
        p = [*subtract_scaled(match.p[:2], residual * weight * thresholds.first, normal0), 1]
        q = [*subtract_scaled(match.q[:2], residual * weight * thresholds.second, normal1), 1]
        return LinearisedMatch(
            squared_error=residual * residual * weight,
            weight=weight * thresholds.first,
            curvature=[match.q[row] * match.q[column] for row, column in UPPER_TRIANGLE],
            gradient=[a * b for a in [residual * entry for entry in q] for b in p],
        )

    def chance_inlier_rate(self, thresholds: SquaredThresholds) -> k.Value:
        # The area of a band along the epipolar line, over the square's.
        return k.sqrt(thresholds.first + thresholds.second)

    def denormalise(self, matrix: Vector, first: Vector, second: Vector) -> Vector:
        return unit(product(product(transpose(second), matrix), first))

    def fixed_directions(self, matrix: Vector) -> list[Vector]:
        """Scaling the matrix, and changing its determinant."""
        return [matrix, unit(cofactors(matrix))]

    def project(self, matrix: Vector) -> Vector:
        """Restore rank 2 by Newton's method on the determinant, whose gradient is the cofactors."""
        current = [k.var(entry) for entry in matrix]
        for _ in k.loop(0, 3):
            matrix = [entry.get() for entry in current]
            slope = cofactors(matrix)
            moved = subtract_scaled(matrix, dot(matrix[:3], slope[:3]) / dot(slope, slope), slope)
            for variable, entry in zip(current, moved, strict=True):
                variable.set(entry)
        return unit([entry.get() for entry in current])


FUNDAMENTAL, HOMOGRAPHY = Fundamental(), Homography()
MODELS = {model.name: model for model in (FUNDAMENTAL, HOMOGRAPHY)}
