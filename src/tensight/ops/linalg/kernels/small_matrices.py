"""Factorisations of one item's own matrix, for use inside a kernel.

A matrix is a list of rows of float32 or float64 values. It stays in registers, and items never disagree about
a branch, so a CPU vector or a GPU warp factorises as many matrices as it has lanes. Make the kernel `padded`:
the CPU's masked copy of it would take many seconds to compile.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import chain, zip_longest
from typing import NamedTuple, TypeAlias

from tensight import kernel as k
from tensight.ops.linalg.kernels.orthogonal import (
    MOST_SWEEPS,
    Tournament,
    dot,
    needs_another,
    noise_level,
    reflection,
    rotation,
)
from tensight.ops.linalg.kernels.scaling import Product, epsilon, scale_for, top_magnitude

Matrix: TypeAlias = list[list[k.Value]]
Rows: TypeAlias = Sequence[Sequence[k.Value]]

_MOST_UNROLLED_COLUMNS = 4


def transposed(matrix: Rows) -> Matrix:
    return [list(column) for column in zip(*matrix, strict=True)]


def identity(size: int, dtype: k.DType) -> Matrix:
    return [[k.constant(row == column, dtype) for column in range(size)] for row in range(size)]


def _exchange(rows: Matrix, first: int, second: int, condition: k.Value, start: int = 0) -> None:
    a, b = rows[first], rows[second]
    for at in range(start, len(a)):
        a[at], b[at] = k.where(condition, b[at], a[at]), k.where(condition, a[at], b[at])


class Svd(NamedTuple):
    u: Matrix
    """Empty unless asked for."""
    values: list[k.Value]
    """One for each column of the matrix, descending."""
    vt: Matrix
    """The right singular vectors as rows, so the last is the null vector. Empty unless asked for."""
    failed: k.Value
    """Whether the matrix is not finite or the sweeps did not converge. The rest then means nothing."""


def svd(matrix: Rows, *, u: bool = True, v: bool = True, full: bool = False, twins: bool = False) -> Svd:
    """The SVD of an m x n matrix of any shape, scale and rank, by one-sided Jacobi.

    `vt` is n x n. `u` is m x min(m, n), or m x m if `full`. Both are orthonormal whatever the rank.
    With `twins`, each even lane of a CUDA warp and the next are given the same matrix, and share the sweeps.
    """
    height, width, dtype = len(matrix), len(matrix[0]), matrix[0][0].dtype
    scale = scale_for(top_magnitude(chain(*matrix)), dtype)
    columns = [[entry * scale.factor for entry in column] for column in transposed(matrix)]
    squares = [dot(column, column) for column in columns]
    if v:  # V's columns turn with the matrix's, so they hang below them
        columns = [top + bottom for top, bottom in zip(columns, identity(width, dtype), strict=True)]
    sweep = _orthogonalise_halves if twins else _orthogonalise
    columns, unfinished = sweep(columns, height, noise_level(k.add_up(squares)), scale.finite)
    columns = [[*column, dot(column[:height], column[:height])] for column in columns]
    for step in range(width):
        for left in range(step % 2, width - 1, 2):
            _exchange(columns, left, left + 1, columns[left][-1] < columns[left + 1][-1])
    tops = [column[:height] for column in columns[:height]]
    # What is left of a column that cancelled, far under the rounding of any column, is a zero.
    dust = reduce(k.minimum, squares) * epsilon(dtype) ** 3
    return Svd(
        transposed(_basis(tops, height if full else len(tops))) if u else [],
        [k.where(column[-1] < dust, 0.0, k.sqrt(column[-1]) * scale.inverse) for column in columns],
        [column[height:-1] for column in columns] if v else [],
        unfinished | ~scale.finite,
    )


def _orthogonalise(
    columns: Matrix, height: int, noise: k.Value, wanted: k.Value, twins: bool = False
) -> tuple[Matrix, k.Value]:
    """Rotate pairs of columns until their first `height` entries are orthogonal. Also whether that failed."""
    games = Tournament(len(columns))
    held = [[k.var(entry) for entry in column] for column in columns]
    going, sweeps = k.var(wanted), k.var(0)

    def any_going() -> k.Value:
        return k.subgroup.greatest(going.to(k.i32)) != 0 if twins else ~k.every(~going)

    with k.while_(lambda: any_going() & (sweeps < MOST_SWEEPS)):
        marks = k.var(0)
        for _ in range(games.rounds) if len(columns) <= _MOST_UNROLLED_COLUMNS else k.loop(0, games.rounds):
            now = [[entry.get() for entry in column] for column in held]
            for first, second in games.pairs:
                a, b = now[first][:height], now[second][:height]
                dots = dot(a, a), dot(b, b), dot(a, b)
                aa, bb, ab = (part + k.subgroup.shuffle_xor(part, 1) if twins else part for part in dots)
                turn, mark = rotation(aa, bb, ab, noise, going)
                now[first], now[second] = transposed(list(map(turn.apply, now[first], now[second])))
                marks.set(marks | mark)
            for variable, entry in zip(chain(*held), chain(*games.moved(now)), strict=True):
                variable.set(entry)
        going.set(needs_another(marks))
        sweeps.set(sweeps + 1)
    return [[entry.get() for entry in column] for column in held], going.get()


def _orthogonalise_halves(
    columns: Matrix, height: int, noise: k.Value, wanted: k.Value
) -> tuple[Matrix, k.Value]:
    """`_orthogonalise` by two lanes that take alternate rows, for a matrix that one's registers cannot hold."""
    halves = [_half(column[:height]) + _half(column[height:]) for column in columns]
    top = (height + 1) // 2
    halves, unfinished = _orthogonalise(halves, top, noise, wanted, twins=True)
    return [
        _whole(half[:top], height) + _whole(half[top:], len(columns[0]) - height) for half in halves
    ], unfinished


def _half(entries: Sequence[k.Value]) -> list[k.Value]:
    """The even entries in an even lane, and the odd ones in its twin."""
    odd = k.position()[0] & 1 != 0
    return [
        k.where(odd, second, first)
        for first, second in zip_longest(entries[::2], entries[1::2], fillvalue=0.0)
    ]


def _whole(half: Sequence[k.Value], count: int) -> list[k.Value]:
    odd, both = k.position()[0] & 1 != 0, [(own, k.subgroup.shuffle_xor(own, 1)) for own in half]
    return [k.where(odd, *order) for own, other in both for order in ((other, own), (own, other))][:count]


def _basis(columns: Matrix, count: int) -> Matrix:
    """`count` orthonormal vectors, the first ones along the given orthogonal columns, longest first.

    Householder reflections give them even where a column is zero or noise, which dividing by its length
    would not.
    """
    height, dtype = len(columns[0]), columns[0][0].dtype
    columns, basis = [list(column) for column in columns], identity(height, dtype)[:count]
    mirrors = []

    def reflect(vectors: Matrix, normal: list[k.Value], weight: k.Value) -> None:
        for vector in vectors:
            tail = vector[-len(normal) :]
            along = dot(normal, tail) * weight
            vector[-len(normal) :] = [entry - along * part for entry, part in zip(tail, normal, strict=True)]

    for at, column in enumerate(columns):
        head, *rest = tail = column[at:]
        negative = head < 0.0
        if not rest:
            basis[at][at] = k.where(negative, -basis[at][at], basis[at][at])
            break
        basis[at][at] = k.where(negative, basis[at][at], -basis[at][at])
        length, weight = reflection(head, dot(tail, tail))
        mirrors.append(([head + length, *rest], weight))
        reflect(columns[at + 1 :], *mirrors[-1])
    for at, mirror in reversed(list(enumerate(mirrors))):
        reflect(basis[at:], *mirror)
    return basis


class Lu(NamedTuple):
    upper: Matrix
    """The eliminated rows. What lies below the diagonal means nothing."""
    odd: k.Value
    """Whether rows were exchanged an odd number of times."""
    singular: k.Value
    """Whether a pivot is exactly zero."""


def lu(matrix: Rows) -> Lu:
    """Gaussian elimination with partial pivoting of n rows. Columns past the nth are carried along."""
    rows = [list(row) for row in matrix]
    odd = singular = k.constant(False, k.bool_)
    for at, top in enumerate(rows):
        for below in range(at + 1, len(rows)):
            larger = abs(rows[below][at]) > abs(top[at])
            _exchange(rows, at, below, larger, at)
            odd = odd ^ larger
        zero = top[at] == 0.0
        singular, pivot = singular | zero, k.where(zero, 1.0, top[at])
        for row in rows[at + 1 :]:
            ratio = quotient(row[at], pivot)
            row[at + 1 :] = [x - ratio * y for x, y in zip(row[at + 1 :], top[at + 1 :], strict=True)]
    return Lu(rows, odd, singular)


def quotient(entry: k.Value, pivot: k.Value) -> k.Value:
    """`entry / pivot`, and exactly 1 for equals, so that equal rows cancel. WebGPU's division is approximate."""
    return k.where(entry == pivot, 1.0, entry / pivot) if k.target().kind == "webgpu" else entry / pivot


class Solution(NamedTuple):
    x: Matrix
    singular: k.Value
    """Whether a pivot is exactly zero. `x` then means nothing."""


def solve(matrix: Rows, right: Rows, *, twins: bool = False) -> Solution:
    """The n x r solution of `matrix @ x = right`. `twins`, as in `svd`, share the columns."""
    if twins:
        halves, singular = solve(matrix, [_half(row) for row in right])
        return Solution([_whole(half, len(right[0])) for half in halves], singular)
    size = len(matrix)
    upper, _, singular = lu([[*row, *more] for row, more in zip(matrix, right, strict=True)])
    x = [row[size:] for row in upper]
    for at in reversed(range(size)):
        for known in range(at + 1, size):
            x[at] = [a - upper[at][known] * b for a, b in zip(x[at], x[known], strict=True)]
        reciprocal = 1.0 / upper[at][at]
        x[at] = [entry * reciprocal for entry in x[at]]
    return Solution(x, singular)


def det(matrix: Rows) -> k.Value:
    upper, odd, _ = lu(matrix)
    product = Product(upper[0][0].dtype)
    for at, row in enumerate(upper):
        product.include(k.where(odd, -row[at], row[at]) if at == 0 else row[at])
    return product.result()
