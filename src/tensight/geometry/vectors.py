"""Three-vectors and 3x3 matrices of a kernel's values. A matrix is its nine entries, row by row."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, TypeAlias

from tensight import kernel as k

Vector: TypeAlias = Sequence[Any]
"""Values, and Python numbers where an entry is known. A factor of 1 costs nothing."""

UPPER_TRIANGLE = [(0, 0), (0, 1), (0, 2), (1, 1), (1, 2), (2, 2)]
"""The entries of a symmetric 3x3 matrix that are stored, in order."""


def dot(a: Vector, b: Vector) -> k.Value:
    """Summed from the end, where a point's 1 is, so that every product fuses with an addition."""
    return k.add_up(x * y for x, y in zip(a[::-1], b[::-1], strict=True))


def cross(a: Vector, b: Vector) -> Vector:
    return [a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]]


def rows(matrix: Vector) -> list[Vector]:
    return [matrix[0:3], matrix[3:6], matrix[6:9]]


def transpose(matrix: Vector) -> Vector:
    return [*matrix[0::3], *matrix[1::3], *matrix[2::3]]


def apply(matrix: Vector, vector: Vector) -> list[k.Value]:
    """`matrix @ vector`."""
    return [dot(row, vector) for row in rows(matrix)]


def product(a: Vector, b: Vector) -> Vector:
    return [dot(row, column) for row in rows(a) for column in rows(transpose(b))]


def cofactors(matrix: Vector) -> Vector:
    """The transposed inverse, times the determinant."""
    a, b, c = rows(matrix)
    return [*cross(b, c), *cross(c, a), *cross(a, b)]


def unit(vector: Vector) -> Vector:
    factor = k.rsqrt(dot(vector, vector))
    return [entry * factor for entry in vector]


def subtract_scaled(vector: Vector, amount: k.Value, direction: Vector) -> Vector:
    return [entry - amount * part for entry, part in zip(vector, direction, strict=True)]


def add(a: Vector, b: Vector) -> Vector:
    return [x + y for x, y in zip(a, b, strict=True)]


def subtract(a: Vector, b: Vector) -> Vector:
    return [x - y for x, y in zip(a, b, strict=True)]


def scaled(vector: Vector, factor: k.Operand) -> Vector:
    return [entry * factor for entry in vector]


def choose(condition: k.Value, if_true: Vector, if_false: Vector) -> Vector:
    return [k.where(condition, a, b) for a, b in zip(if_true, if_false, strict=True)]


def longest(vectors: Sequence[Vector]) -> Vector:
    return reduce(lambda best, other: choose(dot(other, other) > dot(best, best), other, best), vectors)


def assign(variables: Sequence[k.Var], values: Vector) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.set(value)


def accumulate(totals: Sequence[k.Var], terms: Vector) -> None:
    for total, term in zip(totals, terms, strict=True):
        total.set(total + term)


def symmetric(upper: Vector) -> list[Vector]:
    """The rows of a symmetric matrix, from its `UPPER_TRIANGLE`."""
    return [[upper[UPPER_TRIANGLE.index((min(a, b), max(a, b)))] for b in range(3)] for a in range(3)]


def cross_columns(vector: Vector, matrix: Vector) -> Vector:
    """[vector]x matrix: the cross product of the vector with each column."""
    return transpose([entry for column in rows(transpose(matrix)) for entry in cross(vector, column)])


def left_null_vector(matrix: Vector) -> Vector:
    """For a matrix of rank 2. Each column of the cofactors is a multiple of it, and the longest is most accurate."""
    return unit(longest(rows(transpose(cofactors(matrix)))))


def perpendiculars(direction: Vector) -> tuple[Vector, Vector]:
    """Two unit vectors that make an orthonormal basis with a third."""
    x, y, z = direction
    first = unit(choose(abs(x) > abs(z), [-y, x, 0.0], [0.0, -z, y]))
    return first, cross(direction, first)


def frame(first: Vector, second: Vector) -> Vector:
    """The rotation whose first row is along `first`, and whose second is in the plane of both."""
    x, z = unit(first), unit(cross(first, second))
    y = unit(cross(z, x))
    return [*x, *y, *cross(x, y)]


def aligning(source: Sequence[Vector], target: Sequence[Vector]) -> Vector:
    """The rotation that takes the `frame` of two vectors to that of two others."""
    return product(transpose(frame(*target)), frame(*source))


def rotated(rotation: Vector, step: Vector) -> Vector:
    """A rotation followed by a small one, which is its axis times its angle. Cayley's formula needs no sine."""
    half = scaled(step, 0.5)
    once = cross_columns(half, rotation)
    return add(rotation, scaled(add(once, cross_columns(half, once)), 2.0 / (1.0 + dot(half, half))))


def solve_positive_definite(upper: dict[tuple[int, int], k.Value], rhs: Vector) -> Vector:
    """Solve by LDL', from the matrix's upper triangle. It needs no pivoting, so it costs a fifth of an LU."""
    upper, x, size = dict(upper), list(rhs), len(rhs)
    for at in range(size):
        inverse = 1.0 / upper[at, at]
        for row in range(at + 1, size):
            ratio = upper[at, row] * inverse
            for column in range(row, size):
                upper[row, column] -= ratio * upper[at, column]
            upper[at, row], x[row] = ratio, x[row] - ratio * x[at]
        x[at] *= inverse
    for at in reversed(range(size)):
        for known in range(at + 1, size):
            x[at] -= upper[at, known] * x[known]
    return x
