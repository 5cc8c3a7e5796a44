"""Three-vectors and 3x3 matrices of a kernel's values. A matrix is its nine entries, row by row."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from tensight import kernel as k

Vector: TypeAlias = Sequence[Any]
"""Values, and Python numbers where an entry is known. A factor of 1 costs nothing."""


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
