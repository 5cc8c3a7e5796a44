"""`eigh`, `qr` and `cholesky` of medium matrices, each by a `MatrixGroup`.

This is fast because one launch does everything, and a matrix is read and written once. Sizes are run-time arguments.
"""

import math
from collections.abc import Iterator
from operator import or_

from tensight import kernel as k
from tensight.algorithms.rounding import power_of_two
from tensight.array import Array
from tensight.ops.linalg.kernels.matrix_group import MOST_THREADS, GroupMatrix, MatrixGroup, launch_per_group
from tensight.ops.linalg.kernels.orthogonal import (
    MOST_SWEEPS,
    lapack_householder,
    needs_another_sweep,
    symmetric_rotation,
)
from tensight.ops.linalg.kernels.scaling import MatrixScale, magnitude_bits, scale_for
from tensight.ops.linalg.kernels.small_factors import is_valid_pivot


def _scale_and_mirror(group: MatrixGroup, matrix: GroupMatrix) -> MatrixScale:
    """Scale the lower triangle, and copy it to the upper one. A triangle that is not finite becomes zero."""
    max_bits = k.var(0, k.i32)
    for row, column in group.entries(matrix):
        bits = magnitude_bits(matrix.get(row, column))
        max_bits.set(k.maximum(max_bits, k.where(column <= row, bits, 0)))
    scale = scale_for(group.reduce(k.maximum, max_bits.get()), matrix.memory.dtype)
    for row, column in group.entries(matrix):
        with k.if_(column <= row):
            entry = k.where(scale.finite, matrix.get(row, column) * scale.factor, 0.0)
            matrix.put(row, column, entry)
            matrix.put(column, row, entry)
    return scale


def _packed(matrix: GroupMatrix) -> GroupMatrix:
    """On the CPU, pack a symmetric matrix in place. That halves the arithmetic, and keeps it in the cache."""
    packed = matrix._replace(is_packed=True)
    for row in k.loop(0, matrix.height):
        for column in k.loop(0, row + 1):
            packed.put(row, column, matrix.get(row, column))
    return packed


def _share_of_pair(group: MatrixGroup, size: k.Value) -> tuple[k.Value, k.Value]:
    """On a GPU, the range of entries that this thread rotates in its pair of rows. A spare thread's is empty.

    A pair's threads in one warp take ranges half a row apart, which avoids bank conflicts.
    """
    pairs = size // 2
    sharing, rank = k.constant(group.threads, size.dtype) // pairs, group.thread // pairs
    length = (size + sharing - 1) // sharing
    start = k.where(rank < sharing, (rank // 2 + rank % 2 * ((sharing + 1) // 2)) * length, size)
    return start, k.minimum(start + length, size)


def _diagonalise(
    group: MatrixGroup, matrix: GroupMatrix, basis: GroupMatrix | None, noise: k.Value
) -> k.Value:
    """Two-sided Jacobi, which also rotates the rows of `basis`. Returns whether it failed to converge.

    A round's pairs share no row or column. A GPU rotates them all at once, with a few threads for each.
    """
    size, is_gpu = matrix.height, k.target().is_gpu
    rounds, pairs = size - 1 + size % 2, size // 2
    start, stop = _share_of_pair(group, size) if is_gpu else (0, size)
    own_pair = group.thread % pairs if is_gpu else None

    def round_pairs(number: k.Value) -> Iterator[tuple[k.Value, k.Value]]:
        """The round robin's. Of an even number of rows, the last meets the one that would sit out."""
        for pair in k.loop(0, pairs) if own_pair is None else [own_pair]:
            distance = pair + size % 2
            p, q = number + distance, k.where(distance == 0, rounds, number - distance)
            yield k.where(p >= rounds, p - rounds, p), k.where(q < 0, q + rounds, q)

    both = [matrix] if basis is None else [matrix, basis]
    active, sweeps = k.var(True), k.var(0)
    with k.while_(lambda: ~k.all_lanes(~active) & (sweeps < MOST_SWEEPS)):
        sweep_flags = k.var(0)
        for number in k.loop(0, rounds):
            for p, q in round_pairs(number):
                block = matrix.get(p, p), matrix.get(q, q), matrix.get(p, q)
                rotation, flags, (new_p, new_q) = symmetric_rotation(*block, noise, active)
                sweep_flags.set(sweep_flags | flags)
                group.barrier()
                for at in k.loop(start, stop):
                    rotated = [rotation.apply(rows.get(p, at), rows.get(q, at)) for rows in both]
                    for rows, (x, y) in zip(both, rotated, strict=True):
                        rows.put(p, at, x)
                        rows.put(q, at, y)
                if matrix.is_packed:  # its columns are its rows
                    for entry in (p, p, new_p), (q, q, new_q), (p, q, 0.0):
                        matrix.put(*entry)
                    continue
                group.barrier()
                for at in k.loop(start, stop):
                    x, y = rotation.apply(matrix.get(at, p), matrix.get(at, q))
                    matrix.put(at, p, k.where(at == p, new_p, k.where(at == q, 0.0, x)))
                    matrix.put(at, q, k.where(at == q, new_q, k.where(at == p, 0.0, y)))
                group.barrier()
        active.set(active & needs_another_sweep(group.reduce(or_, sweep_flags.get())))
        sweeps.set(sweeps + 1)
    return active.get()


def _identity(group: MatrixGroup, height: k.Value, width: k.Value) -> GroupMatrix:
    matrix = group.matrix(height, width)
    for row, column in group.entries(matrix):
        matrix.put(row, column, row == column)
    return matrix


@k.kernel(subgroup=True)
def _eigh_per_group(
    count: k.Value,
    a: k.Ref,
    values: k.Ref,
    vectors: k.Ref | None,
    failed: k.Ref,
    size: k.Value,
    upper: k.Value,
    *,
    capacity: int,
) -> None:
    group = MatrixGroup(count, a.dtype, capacity)
    matrix, basis = group.load(a, size, size), None if vectors is None else _identity(group, size, size)
    scale = _scale_and_mirror(group, matrix.transposed_if(upper != 0))
    symmetric = matrix if k.target().is_gpu else _packed(matrix)
    group.store_scalar(failed, _diagonalise(group, symmetric, basis, scale.rounding_error) | ~scale.finite)
    diagonal, ascending = group.vector(), group.vector()
    for at in group.each(0, size):
        diagonal[at] = symmetric.get(at, at)
    for at in group.each(0, size):
        own, rank = diagonal[at], k.var(0, size.dtype)
        for other in k.loop(0, size):
            rank.set(rank + k.where(other < at, diagonal[other] <= own, diagonal[other] < own).to(size.dtype))
        ascending[rank] = own * scale.inverse
        if basis is not None:
            for row in k.loop(0, size):
                matrix.put(row, rank, basis.get(at, row))
    group.store(values, GroupMatrix(ascending, k.constant(1, size.dtype), size, (0, 1)))
    if vectors is not None:
        group.store(vectors, matrix)


def eigh(a: Array, values: Array, vectors: Array | None, failed: Array, upper: bool, capacity: int) -> None:
    threads = min(power_of_two(2 * math.isqrt(capacity)), MOST_THREADS)  # about four for each pair of rows
    launch_per_group(
        _eigh_per_group, threads, a, values, vectors, failed, a.shape[1], int(upper), capacity=capacity
    )


def _column_dot(
    a: GroupMatrix, a_column: k.Value, b: GroupMatrix, b_column: k.Value, start: k.Operand, stop: k.Value
) -> k.Value:
    total = k.var(0.0, a.memory.dtype)
    for row in k.loop(start, stop):
        total.set(total + a.get(row, a_column) * b.get(row, b_column))
    return total.get()


def _column_max_bits(matrix: GroupMatrix, column: k.Value, start: k.Operand) -> k.Value:
    max_bits = k.var(0, k.i32)
    for row in k.loop(start, matrix.height):
        max_bits.set(k.maximum(max_bits, magnitude_bits(matrix.get(row, column))))
    return max_bits.get()


@k.kernel(subgroup=True)
def _qr_per_group(
    count: k.Value,
    a: k.Ref,
    q: k.Ref | None,
    r: k.Ref,
    height: k.Value,
    width: k.Value,
    inner: k.Value,
    *,
    capacity: int,
) -> None:
    """Householder QR with a thread for each column. As in LAPACK, the reflectors are kept below the diagonal."""
    group, steps = MatrixGroup(count, a.dtype, capacity), k.minimum(height - 1, width)
    matrix, not_finite = group.load(a, height, width), k.var(0, k.i32)
    inverses, heads, taus = (group.vector() for _ in range(3))
    for column in group.each(0, width):
        scale = scale_for(_column_max_bits(matrix, column, 0), a.dtype)
        not_finite.set(not_finite | (~scale.finite).to(k.i32))
        inverses[column] = scale.inverse
        for row in k.loop(0, height):
            matrix.put(row, column, matrix.get(row, column) * scale.factor)
    finite = group.reduce(or_, not_finite.get()) == 0

    def reflect(target: GroupMatrix, start: k.Value, step: k.Value, head: k.Value, tau: k.Value) -> None:
        """Reflect the columns from `start` on. `head` is the reflector's entry on the diagonal."""
        for column in group.each(start, target.width):
            below = _column_dot(matrix, step, target, column, step + 1, height)
            along = (below + head * target.get(step, column)) * tau
            target.put(step, column, target.get(step, column) - head * along)
            for row in k.loop(step + 1, height):
                target.put(row, column, target.get(row, column) - matrix.get(row, step) * along)

    for step in k.loop(0, steps):
        head, square = matrix.get(step, step), _column_dot(matrix, step, matrix, step, step, height)
        (norm, tau), diagonal = lapack_householder(
            head, square, _column_max_bits(matrix, step, step + 1) != 0
        )
        reflect(matrix, step + 1, step, head + norm, tau)
        for _ in group.each(0, k.constant(1, step.dtype)):
            matrix.put(step, step, diagonal)
            taus[step] = tau
            heads[step] = head + norm
    if q is not None:
        basis = _identity(group, height, inner)
        for done in k.loop(0, steps):
            step = steps - 1 - done
            reflect(basis, step, step, heads[step], taus[step])
        for row, column in group.entries(basis):
            basis.put(row, column, k.where(finite, basis.get(row, column), math.nan))
        group.store(q, basis)
    upper = matrix._replace(height=inner)
    for row, column in group.entries(upper):
        entry = k.where(column < row, 0.0, upper.get(row, column) * inverses[column])
        upper.put(row, column, k.where(finite, entry, math.nan))
    group.store(r, upper)


def qr(a: Array, q: Array | None, r: Array, capacity: int) -> None:
    launch_per_group(_qr_per_group, k.WARP, a, q, r, *a.shape[1:], r.shape[1], capacity=capacity)


@k.kernel(subgroup=True)
def _cholesky_per_group(
    count: k.Value, a: k.Ref, out: k.Ref, failed: k.Ref, size: k.Value, upper: k.Value, *, capacity: int
) -> None:
    """Each step finishes a row of the upper factor, with a thread for each column."""
    group, has_failed = MatrixGroup(count, a.dtype, capacity), k.var(False)
    matrix = group.load(a, size, size)
    factor = matrix.transposed_if(upper == 0)
    for step in k.loop(0, size):
        for column in group.each(step, size):
            factor.put(
                step, column, factor.get(step, column) - _column_dot(factor, step, factor, column, 0, step)
            )
        pivot = factor.get(step, step)
        has_failed.set(has_failed | ~is_valid_pivot(pivot))
        root = k.sqrt(pivot)
        reciprocal = 1.0 / root
        group.barrier()
        for column in group.each(0, size):
            entry = k.where(column == step, root, factor.get(step, column) * reciprocal)
            factor.put(step, column, k.where(column < step, 0.0, entry))
    group.store(out, matrix)
    group.store_scalar(failed, has_failed)


def cholesky(a: Array, out: Array, failed: Array, upper: bool, capacity: int) -> None:
    launch_per_group(_cholesky_per_group, k.WARP, a, out, failed, a.shape[1], int(upper), capacity=capacity)
