"""`eigh`, `qr` and `cholesky` of one thread's own matrix, held in registers as in `small_matrices`."""

import math
from itertools import chain
from typing import NamedTuple

from tensight import kernel as k
from tensight.ops.linalg.kernels.orthogonal import (
    MOST_SWEEPS,
    RoundRobin,
    dot,
    lapack_householder,
    needs_another_sweep,
    symmetric_rotation,
)
from tensight.ops.linalg.kernels.scaling import max_magnitude_bits, scale_for
from tensight.ops.linalg.kernels.small_matrices import (
    MOST_UNROLLED_COLUMNS,
    Matrix,
    MatrixLike,
    identity,
    reflect,
    sort_descending,
    transposed,
)


class SmallEigh(NamedTuple):
    values: list[k.Value]
    """Ascending."""
    vectors: Matrix
    """The eigenvectors as columns. Empty unless asked for."""
    failed: k.Value
    """Whether the matrix is not finite or the sweeps did not converge. The rest then means nothing."""


def _lower_triangle(matrix: MatrixLike) -> list[k.Value]:
    return [entry for at, row in enumerate(matrix) for entry in row[: at + 1]]


def eigh(matrix: MatrixLike, *, vectors: bool = True) -> SmallEigh:
    """The eigenvalues and eigenvectors of a symmetric matrix, from its lower triangle, by two-sided Jacobi."""
    size, dtype = len(matrix), matrix[0][0].dtype
    order, scale = RoundRobin(size), scale_for(max_magnitude_bits(_lower_triangle(matrix)), dtype)
    lower = [[k.var(entry * scale.factor) for entry in row[: at + 1]] for at, row in enumerate(matrix)]
    basis = [[k.var(entry) for entry in row if vectors] for row in identity(size, dtype)]
    active, sweeps = k.var(scale.finite), k.var(0)
    with k.while_(lambda: ~k.all_lanes(~active) & (sweeps < MOST_SWEEPS)):
        sweep_flags = k.var(0)
        for _ in range(order.rounds) if size <= MOST_UNROLLED_COLUMNS else k.loop(0, order.rounds):
            # A row of the whole symmetric matrix, and then the eigenvector that gets the same rotations.
            rows = [
                [*(lower[max(i, j)][min(i, j)].get() for j in range(size)), *(x.get() for x in basis[i])]
                for i in range(size)
            ]
            for p, q in order.pairs:
                block = rows[p][p], rows[q][q], rows[p][q]
                rotation, flags, diagonal = symmetric_rotation(*block, scale.rounding_error, active)
                sweep_flags.set(sweep_flags | flags)
                rows[p], rows[q] = transposed(list(map(rotation.apply, rows[p], rows[q])))
                (rows[p][p], rows[q][q]), zero = diagonal, k.constant(0, dtype)
                rows[p][q] = rows[q][p] = zero
                for at, row in enumerate(rows):
                    row[p], row[q] = rows[p][at], rows[q][at]
            rows = [order.shifted(row[:size]) + row[size:] for row in order.shifted(rows)]
            entries = chain(_lower_triangle(rows), *(row[size:] for row in rows))
            for variable, entry in zip(chain(*lower, *basis), entries, strict=True):
                variable.set(entry)
        active.set(needs_another_sweep(sweep_flags))
        sweeps.set(sweeps + 1)
    pairs = [[*(x.get() for x in vector), -row[-1]] for vector, row in zip(basis, lower, strict=True)]
    sort_descending(pairs)
    *eigenvectors, negated = transposed(pairs)
    return SmallEigh([-value * scale.inverse for value in negated], eigenvectors, active | ~scale.finite)


def qr(matrix: MatrixLike, inner: int) -> tuple[Matrix, Matrix]:
    """Householder QR: Q with `inner` columns and R with as many rows. Both are NaN unless the matrix is finite.

    Each column has its own scale, which changes nothing in Q.
    """
    height, dtype = len(matrix), matrix[0][0].dtype
    scales = [scale_for(max_magnitude_bits(column), dtype) for column in transposed(matrix)]
    columns = transposed([[x * scale.factor for x, scale in zip(row, scales, strict=True)] for row in matrix])
    reflectors, basis = [], identity(height, dtype)[:inner]
    for at, column in enumerate(columns[: height - 1]):
        head, *tail = below = column[at:]
        (norm, tau), diagonal = lapack_householder(head, dot(below, below), max_magnitude_bits(tail) != 0)
        column[at:] = [diagonal, *(k.constant(0, dtype) for _ in tail)]
        reflectors.append(([head + norm, *tail], tau))
        reflect(columns[at + 1 :], *reflectors[-1])
    for at, reflector in reversed(list(enumerate(reflectors))):
        reflect(basis[at:], *reflector)
    r = [[x * scale.inverse for x in column[:inner]] for column, scale in zip(columns, scales, strict=True)]
    finite = k.tree_reduce(k.Value.__and__, [scale.finite for scale in scales])
    q, r = ([[k.where(finite, x, math.nan) for x in row] for row in transposed(part)] for part in (basis, r))
    return q, r


def is_valid_pivot(pivot: k.Value) -> k.Value:
    """Whether Cholesky can take the root of this."""
    return k.is_finite(pivot) & (pivot > 0.0)


def cholesky(matrix: MatrixLike) -> tuple[Matrix, k.Value]:
    """The lower factor, from the lower triangle, and whether the matrix is not positive definite.

    It needs no scaling, since no product is larger than the matrix's diagonal.
    """
    rows, failed = [list(row) for row in matrix], k.constant(False, k.bool_)
    for at, pivot_row in enumerate(rows):
        for row in rows[at:] if at else []:
            row[at] = row[at] - dot(row[:at], pivot_row[:at])
        failed, root = failed | ~is_valid_pivot(pivot_row[at]), k.sqrt(pivot_row[at])
        pivot_row[at:] = [root, *(k.constant(0, root.dtype) for _ in rows[at + 1 :])]
        reciprocal = 1.0 / root
        for row in rows[at + 1 :]:
            row[at] = row[at] * reciprocal
    return rows, failed
