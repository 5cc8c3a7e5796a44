"""The fundamental matrix between two views of a rigid scene, from cameras that are unknown."""

from collections.abc import Sequence
from typing import NamedTuple

from tensight import kernel as k
from tensight.geometry.models.base import EpipolarModel, Solution
from tensight.geometry.models.matrix import COLLINEAR, KroneckerTerms, MatrixModel, barycentric, same_sign
from tensight.geometry.points import TINY, Metric, PointMatch
from tensight.geometry.vectors import (
    UPPER_TRIANGLE,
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

_DITHER = 1e-5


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


def _sampson_terms(matrix: Vector, match: PointMatch, metric: Metric) -> _SampsonTerms:
    line = apply(matrix, match.p)
    normal0, normal1 = [dot(column, match.q) for column in rows(transpose(matrix))[:2]], line[:2]
    variance = dot(normal0, normal0) * metric.first + (dot(normal1, normal1) * metric.second + TINY)
    return _SampsonTerms(dot(line, match.q), normal0, normal1, variance)


class Fundamental(MatrixModel, EpipolarModel):
    """q' F p is 0, and F has rank 2. The error is Sampson's: how far the points must move to make it so."""

    name, sample_size = "fundamental", 7
    threshold, samples = 1.0, 8192
    score_scale, scale_factor = 2.0, 40.0
    inlier_samples = 256

    def epipolar_matrix(self, matrix: Vector) -> Vector:
        return matrix

    def from_epipolar_matrix(self, matrix: Vector, sample: Sequence[PointMatch]) -> Vector:
        return matrix

    def solve_matrix(self, sample: Sequence[PointMatch]) -> Solution:
        """The 7-point solver, which keeps the last root of det F = 0 that passes the oriented epipolar constraint.

        In the bases of the first three matches F has a zero diagonal, which leaves a 4x4 system for the other four.
        Those are dithered, or a perfect plane would make the system singular.
        """
        ps = [match.p for match in sample]
        qs = [
            [q[0] + _DITHER * (n % 2), q[1] + _DITHER * (n % 3), 1] if n > 2 else q
            for n, (_, q) in enumerate(sample)
        ]
        (basis0, area0), (basis1, area1) = barycentric(ps), barycentric(qs)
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
        return matrix, is_valid & (abs(area0) > COLLINEAR) & (abs(area1) > COLLINEAR)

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
        return same_sign(corners + [dot(cross(epipole, q), apply(matrix, p)) for p, q in matches])

    def squared_error_ratio(
        self, matrix: Vector, match: PointMatch, metric: Metric
    ) -> tuple[k.Value, k.Value]:
        residual, _, _, variance = _sampson_terms(matrix, match, metric)
        return residual * residual, variance

    def kronecker_terms(self, matrix: Vector, match: PointMatch, metric: Metric) -> KroneckerTerms:
        residual, normal0, normal1, variance = _sampson_terms(matrix, match, metric)
        weight = 1.0 / variance
        # The gradient of Sampson's error is that of the residual at the points moved onto their lines.
        p = [*subtract_scaled(match.p[:2], residual * weight * metric.first, normal0), 1]
        q = [*subtract_scaled(match.q[:2], residual * weight * metric.second, normal1), 1]
        return KroneckerTerms(
            squared_error=residual * residual * weight,
            weight=weight * metric.first,
            curvature=[match.q[row] * match.q[column] for row, column in UPPER_TRIANGLE],
            gradient=[a * b for a in [residual * entry for entry in q] for b in p],
        )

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


FUNDAMENTAL = Fundamental()
