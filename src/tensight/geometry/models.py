"""What the search needs to know of a homography and of a fundamental matrix.

Points are homogeneous, (x, y, 1), in normalised coordinates. Errors are in units of the threshold.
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
    less,
    product,
    rows,
    transpose,
    unit,
)
from tensight.ops.linalg.kernels.small_matrices import solve

TRIANGLE = [(0, 0), (0, 1), (0, 2), (1, 1), (1, 2), (2, 2)]
"""The entries that a symmetric 3x3 matrix is kept as."""

_TINY = 1e-20
_THINNEST = 1e-4  # twice the area of a triangle that still counts as one, where points spread by about 1
_DITHER = 1e-5


def symmetric(kept: Vector) -> list[Vector]:
    """The rows of a symmetric matrix, from its `TRIANGLE`."""
    return [[kept[TRIANGLE.index((min(a, b), max(a, b)))] for b in range(3)] for a in range(3)]


class Match(NamedTuple):
    p: Vector
    q: Vector


class Thresholds(NamedTuple):
    """The squared threshold in each image's normalised coordinates."""

    first: k.Value
    second: k.Value


class Linearised(NamedTuple):
    """A match's share of a Gauss-Newton step, to be multiplied by `weight`."""

    error: k.Value
    """Squared."""
    weight: k.Value
    curvature: Vector
    """A symmetric matrix. Its Kronecker product with p p' is the share of the normal matrix."""
    gradient: Vector


class Model(ABC):
    """A relation between two images that a 3x3 matrix expresses."""

    name: str
    sample_size: int
    threshold: float
    """The default, in pixels."""
    samples: int
    """The default limit. Guided samples make up for a fundamental matrix's fewer."""
    reach: float
    """The error, in thresholds, at which a match stops adding to a matrix's score."""
    spread: float
    """A refit's squared reach over the weighted mean of the squared errors."""

    @abstractmethod
    def through(self, sample: Sequence[Match]) -> tuple[Vector, k.Value]:
        """The matrix that fits a sample exactly, and whether a real scene could have given it."""

    @abstractmethod
    def linearise(self, matrix: Vector, match: Match, thresholds: Thresholds) -> Linearised: ...

    @abstractmethod
    def error_ratio(self, matrix: Vector, match: Match, thresholds: Thresholds) -> tuple[k.Value, k.Value]:
        """The squared error, as a numerator and a positive denominator."""

    @abstractmethod
    def chance(self, thresholds: Thresholds) -> k.Value:
        """The share of evenly scattered, unrelated matches that would agree with a matrix."""

    @abstractmethod
    def in_pixels(self, matrix: Vector, first: Vector, second: Vector) -> Vector:
        """The matrix in the caller's coordinates, given each image's normalising transform."""

    def error(self, matrix: Vector, match: Match, thresholds: Thresholds) -> k.Value:
        """Squared."""
        numerator, denominator = self.error_ratio(matrix, match, thresholds)
        return numerator / denominator

    def fixed_directions(self, matrix: Vector) -> list[Vector]:
        """Orthonormal directions that a step from this matrix of length 1 must not take."""
        return [matrix]

    def constrained(self, matrix: Vector) -> Vector:
        """The closest matrix of this kind, at length 1."""
        return unit(matrix)


def _every(conditions: Sequence[k.Value]) -> k.Value:
    return reduce(k.Value.__and__, conditions)


def _same_sign(values: Sequence[k.Value]) -> k.Value:
    return _every([values[0] * value > 0.0 for value in values[1:]])


def _barycentric(points: Sequence[Vector]) -> tuple[Vector, k.Value]:
    """The matrix that sends the first three points to the axes, and twice their triangle's area."""
    matrix = cofactors([*points[0], *points[1], *points[2]])
    return matrix, dot(matrix[:3], points[0])


class Homography(Model):
    """q is H p, up to scale. The error is the distance between them in the second image."""

    name, sample_size = "homography", 4
    threshold, samples = 3.0, 16384
    reach, spread = 1.5, 60.0

    def through(self, sample: Sequence[Match]) -> tuple[Vector, k.Value]:
        """Between the frames of the first three matches H is diagonal, and the fourth gives the diagonal."""
        ps, qs = zip(*sample, strict=True)
        (frame0, area0), (frame1, area1) = _barycentric(ps), _barycentric(qs)
        areas0, areas1 = [*apply(frame0, ps[3]), area0], [*apply(frame1, qs[3]), area1]
        scaled = [
            entry * ratio
            for row, ratio in zip(rows(frame0), map(k.Value.__truediv__, areas1, areas0[:3]), strict=False)
            for entry in row
        ]
        # No three points are in line, and a view of a plane turns over all its triangles or none.
        possible = _every([abs(area) > _THINNEST for area in areas0 + areas1])
        possible &= _same_sign([a * b for a, b in zip(areas0, areas1, strict=True)])
        return product(transpose([*qs[0], *qs[1], *qs[2]]), scaled), possible

    def error_ratio(self, matrix: Vector, match: Match, thresholds: Thresholds) -> tuple[k.Value, k.Value]:
        x, y, w = apply(matrix, match.p)
        miss = [x - match.q[0] * w, y - match.q[1] * w]
        return dot(miss, miss), thresholds.second * (w * w) + _TINY

    def linearise(self, matrix: Vector, match: Match, thresholds: Thresholds) -> Linearised:
        x, y, w = apply(matrix, match.p)
        inverse = 1.0 / k.where(abs(w) > 1e-6, w, 1e-6)
        x, y = x * inverse, y * inverse
        miss = [x - match.q[0], y - match.q[1]]
        pull = [miss[0] * w, miss[1] * w, -dot(miss, [x, y]) * w]
        return Linearised(
            error=dot(miss, miss) * (1.0 / thresholds.second),
            weight=inverse * inverse,
            curvature=[1, 0.0, -x, 1, -y, x * x + y * y],
            gradient=[a * b for a in pull for b in match.p],
        )

    def chance(self, thresholds: Thresholds) -> k.Value:
        return thresholds.second * 0.5  # a disc in a square of side 2.5

    def in_pixels(self, matrix: Vector, first: Vector, second: Vector) -> Vector:
        matrix = unit(product(product(transpose(cofactors(second)), matrix), first))
        corner = k.where(abs(matrix[8]) > 1e-12, matrix[8], 1.0)
        return [*(entry / corner for entry in matrix[:8]), k.where(corner == matrix[8], 1.0, matrix[8])]


def _cubic_roots(c3: k.Value, c2: k.Value, c1: k.Value, c0: k.Value) -> tuple[list[k.Value], k.Value]:
    """Three roots, and whether the last two are real. Newton's method finds the outermost one."""
    inverse = 1.0 / c3
    shift, linear = c2 * inverse * (1 / 3), c1 * inverse
    p, q = linear - 3.0 * shift * shift, (2.0 * shift * shift - linear) * shift + c0 * inverse
    size = abs(q)
    cube_root = ((size.bits(k.i32).to(k.f32) * (1 / 3)).to(k.i32) + 0x2A555555).bits(k.f32)  # within 6%
    root = k.where(p > 0.0, k.minimum(cube_root, size / p), cube_root + k.sqrt(abs(p)))
    for _ in range(5):
        square = root * root
        root = (2.0 * square * root + size) / (3.0 * square + p)
    root = k.where(q > 0.0, -root, root)
    discriminant = -0.75 * root * root - p
    middle, gap = -0.5 * root - shift, k.sqrt(abs(discriminant))
    return [root - shift, middle + gap, middle - gap], discriminant >= 0.0


def _cubic(a: Vector, b: Vector) -> Vector:
    """The coefficients, highest first, of the product of three factors a t + b."""
    square, linear, constant = a[0] * a[1], a[0] * b[1] + a[1] * b[0], b[0] * b[1]
    return [square * a[2], square * b[2] + linear * a[2], linear * b[2] + constant * a[2], constant * b[2]]


class _Epipolar(NamedTuple):
    residual: k.Value
    in_first: Vector
    """The normal of q's line in the first image."""
    in_second: Vector
    variance: k.Value


def _epipolar(matrix: Vector, match: Match, thresholds: Thresholds) -> _Epipolar:
    line = apply(matrix, match.p)
    normal0, normal1 = [dot(column, match.q) for column in rows(transpose(matrix))[:2]], line[:2]
    variance = dot(normal0, normal0) * thresholds.first + (dot(normal1, normal1) * thresholds.second + _TINY)
    return _Epipolar(dot(line, match.q), normal0, normal1, variance)


class Fundamental(Model):
    """q' F p is 0, and F has rank 2. The error is Sampson's: how far the points must move to make it so."""

    name, sample_size = "fundamental", 7
    threshold, samples = 1.0, 8192
    reach, spread = 2.0, 40.0

    def through(self, sample: Sequence[Match]) -> tuple[Vector, k.Value]:
        """Between the frames of the first three matches F has a zero diagonal, which leaves a 4x4 system.

        The matches are dithered, or those of a perfect plane would make the system singular.
        """
        ps = [match.p for match in sample]
        qs = [
            [q[0] + _DITHER * (n % 2), q[1] + _DITHER * (n % 3), 1] if n > 2 else q
            for n, (_, q) in enumerate(sample)
        ]
        (frame0, area0), (frame1, area1) = _barycentric(ps), _barycentric(qs)
        others = [Match(apply(frame0, p), apply(frame1, q)) for p, q in zip(ps[3:], qs[3:], strict=True)]
        places = [(0, 1), (1, 2), (2, 0), (1, 0), (0, 2), (2, 1)]
        system = [[q[row] * p[column] for row, column in places] for p, q in others]
        solved = solve([row[:4] for row in system], [row[4:] for row in system]).x
        a: Vector = [*(row[0] for row in solved), -1.0, 0.0]
        b: Vector = [*(row[1] for row in solved), 0.0, -1.0]
        # The entries are a t + b, and the determinant is the product of the first three plus that of the rest.
        halves = _cubic(a[:3], b[:3]), _cubic(a[3:], b[3:])
        roots, all_real = _cubic_roots(*(x + y for x, y in zip(*halves, strict=True)))

        def at(root: k.Value) -> Vector:
            f01, f12, f20, f10, f02, f21 = (x * root + y for x, y in zip(a, b, strict=True))
            return [0.0, f01, f02, f10, 0.0, f12, f20, f21, 0.0]

        chosen, possible = k.var(roots[0]), k.var(False)
        for number in k.loop(0, 3):
            root = k.where(number == 0, roots[0], k.where(number == 1, roots[1], roots[2]))
            passes = self._in_front(at(root), area0 * area1, others) & (all_real | (number == 0))
            chosen.set(k.where(passes, root, chosen))
            possible.set(possible | passes)
        matrix = product(transpose(frame1), product(at(chosen.get()), frame0))
        return matrix, possible & (abs(area0) > _THINNEST) & (abs(area1) > _THINNEST)

    def _in_front(self, matrix: Vector, areas: k.Value, matches: Sequence[Match]) -> k.Value:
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

    def error_ratio(self, matrix: Vector, match: Match, thresholds: Thresholds) -> tuple[k.Value, k.Value]:
        residual, _, _, variance = _epipolar(matrix, match, thresholds)
        return residual * residual, variance

    def linearise(self, matrix: Vector, match: Match, thresholds: Thresholds) -> Linearised:
        residual, normal0, normal1, variance = _epipolar(matrix, match, thresholds)
        weight = 1.0 / variance
        # The gradient of Sampson's error is that of the residual at the points moved onto their lines.
        p = [*less(match.p[:2], residual * weight * thresholds.first, normal0), 1]
        q = [*less(match.q[:2], residual * weight * thresholds.second, normal1), 1]
        return Linearised(
            error=residual * residual * weight,
            weight=weight * thresholds.first,
            curvature=[match.q[row] * match.q[column] for row, column in TRIANGLE],
            gradient=[pull * entry for pull in [residual * entry for entry in q] for entry in p],
        )

    def chance(self, thresholds: Thresholds) -> k.Value:
        return k.sqrt(thresholds.first + thresholds.second)  # a band across a square of side 2.5

    def in_pixels(self, matrix: Vector, first: Vector, second: Vector) -> Vector:
        return unit(product(product(transpose(second), matrix), first))

    def fixed_directions(self, matrix: Vector) -> list[Vector]:
        return [matrix, unit(cofactors(matrix))]

    def constrained(self, matrix: Vector) -> Vector:
        """Newton's method on the determinant, whose gradient is the cofactors."""
        held = [k.var(entry) for entry in matrix]
        for _ in k.loop(0, 3):
            matrix = [entry.get() for entry in held]
            slope = cofactors(matrix)
            moved = less(matrix, dot(matrix[:3], slope[:3]) / dot(slope, slope), slope)
            for variable, entry in zip(held, moved, strict=True):
                variable.set(entry)
        return unit([entry.get() for entry in held])


FUNDAMENTAL, HOMOGRAPHY = Fundamental(), Homography()
MODELS = {model.name: model for model in (FUNDAMENTAL, HOMOGRAPHY)}
