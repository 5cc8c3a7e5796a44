"""The essential matrices that fit five pairs of rays, by Nistér's method.

Its matrices are in local arrays and its steps are loops, since unrolled it would take many seconds to compile.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations_with_replacement
from typing import TypeAlias

from tensight import kernel as k
from tensight.geometry.models.roots import evaluate, real_roots
from tensight.geometry.points import PointMatch
from tensight.geometry.vectors import (
    Vector,
    assign,
    choose,
    cofactors,
    dot,
    longest,
    rows,
    scaled,
    subtract,
    subtract_scaled,
    unit,
)

_Polynomial: TypeAlias = dict[str, k.Value]
"""Homogeneous in w, x, y and z. A key is a monomial's letters, in order."""

_LINEAR = "xyzw"
_QUADRATIC = ["".join(pair) for pair in combinations_with_replacement("wxyz", 2)]
# The first ten are eliminated. The rest are x, y and 1, each times falling powers of z.
_CUBIC = (
    "xxx", "yyy", "xxy", "xyy", "xxz", "wxx", "yyz", "wyy", "xyz", "wxy",
    "xzz", "wxz", "wwx", "yzz", "wyz", "wwy", "zzz", "wzz", "wwz", "www",
)  # fmt: skip
_INTERVALS = 128


def _sum_of_products(pairs: Sequence[tuple[_Polynomial, _Polynomial]]) -> _Polynomial:
    result: _Polynomial = {}
    for first, second in pairs:
        for left, a in first.items():
            for right, b in second.items():
                key = "".join(sorted(left + right))
                result[key] = a * b + result.get(key, 0)
    return result


def _null_space(sample: Sequence[PointMatch]) -> k.Ref:
    """Four orthonormal matrices X, Y, Z and W that fit the sample, by Gram-Schmidt.

    They start from arbitrary numbers, so that no ordinary motion, such as one along an axis, is a special case.
    """
    vectors = k.local(81, k.f32)
    vectors.store_wide(0, [a * b for p, q in sample for a in q for b in p])
    vectors.store_wide(45, [math.sin(n * n) for n in range(1, 37)])
    for start in k.loop(0, 81, 9):
        own = [k.var(entry) for entry in vectors.load_wide(start, 9)]
        for earlier in k.loop(0, start, 9):
            other = vectors.load_wide(earlier, 9)
            assign(own, subtract_scaled(own, dot(own, other), other))
        vectors.store_wide(start, unit(own))
    return vectors.shifted(45)


def _constraints(basis: k.Ref) -> k.Ref:
    """Ten rows of `_CUBIC` coefficients: for E = x X + y Y + z Z + w W, (E E' - trace(E E') / 2) E and det E are 0."""

    def entry(row: k.Operand, column: k.Operand) -> _Polynomial:
        return {letter: basis[9 * n + 3 * row + column] for n, letter in enumerate(_LINEAR)}

    def store(row: k.Operand, cubic: _Polynomial) -> None:
        system.store_wide(20 * row, [cubic[key] for key in _CUBIC])

    def store_factor(number: k.Value, quadratic: _Polynomial) -> None:
        factors.store_wide(10 * number, [quadratic[key] for key in _QUADRATIC])

    def factor(number: int) -> _Polynomial:
        return dict(zip(_QUADRATIC, factors.load_wide(10 * number, 10), strict=True))

    system, factors = k.local(200, k.f32), k.local(30, k.f32)
    for row in k.loop(0, 3):
        for other in k.loop(0, 3):
            square = _sum_of_products([(entry(row, n), entry(other, n)) for n in range(3)])
            # The basis is orthonormal, so the trace is the sum of the four squares.
            half = k.where(row == other, 0.5, 0.0)
            store_factor(other, square | {2 * letter: square[2 * letter] - half for letter in _LINEAR})
        for column in k.loop(0, 3):
            store(3 * row + column, _sum_of_products([(factor(n), entry(n, column)) for n in range(3)]))
    for column in k.loop(0, 3):
        a, b = (column + 1) % 3, (column + 2) % 3
        negated = {letter: -value for letter, value in entry(1, b).items()}
        store_factor(column, _sum_of_products([(entry(1, a), entry(2, b)), (negated, entry(2, a))]))
    store(9, _sum_of_products([(factor(n), entry(0, n)) for n in range(3)]))
    return system


def _eliminate(system: k.Ref) -> None:
    """Gauss-Jordan elimination, as far as the last six rows need. Pivoting by pairs of rows needs no gather."""
    for at in k.loop(0, 10):
        pivot_row, pivot = [k.var(x) for x in system.load_wide(20 * at, 20)], k.var(system[21 * at])
        for below in k.loop(at + 1, 10):
            row, lead = system.load_wide(20 * below, 20), system[20 * below + at]
            swaps = abs(lead) > abs(pivot)
            upper, lower = (
                choose(swaps, [*row, lead], [*pivot_row, pivot]),
                choose(swaps, [*pivot_row, pivot], [*row, lead]),
            )
            system.store_wide(20 * below, subtract_scaled(lower[:20], lower[20] / upper[20], upper[:20]))
            assign([*pivot_row, pivot], upper)
        reduced = scaled(pivot_row, 1.0 / pivot)
        system.store_wide(20 * at, reduced)
        for above in k.loop(4, at):
            row = system.load_wide(20 * above, 20)
            system.store_wide(20 * above, subtract_scaled(row, system[20 * above + at], reduced))


def essential_matrices(sample: Sequence[PointMatch]) -> Iterator[Vector]:
    """A loop over the real solutions, of which there are up to ten, each at any scale."""
    basis = _null_space(sample)
    _eliminate(system := _constraints(basis))
    # Rows 4, 6 and 8 lead with z times what the next row leads with. So a row less z times the next is linear in x and
    # y, and the three make a matrix of polynomials in z whose null vector is (x, y, 1).
    polynomials = []
    for row in 4, 6, 8:
        first, second = (system.load_wide(20 * n + 10, 10) for n in (row, row + 1))
        for part in slice(0, 3), slice(3, 6), slice(6, 10):
            polynomials.append(subtract([0.0, *first[part]], [*second[part], 0.0]))

    def matrix_at(z: k.Value, w: k.Value) -> Vector:
        return [evaluate(polynomial, z, w) for polynomial in polynomials]

    def determinant(z: k.Value, w: k.Value) -> k.Value:
        matrix = matrix_at(z, w)
        return dot(matrix[:3], cofactors(matrix)[:3])

    for z, w in real_roots(determinant, 10, _INTERVALS):
        x, y, one = unit(longest(rows(cofactors(matrix_at(z, w)))))
        weights = [x, y, one * z, one * w]
        yield [dot(weights, [basis[9 * n + at] for n in range(4)]) for at in range(9)]
