"""Matrices of medium size on the CPU: one to a lane as in `any_per_lane`, but in local arrays, and by loops.

On such a matrix LAPACK spends its time in short loops and scalar steps. Here every step works on a whole vector
of matrices.
"""

from typing import NamedTuple

from tensight import kernel as k
from tensight.array import Array
from tensight.ops.linalg.batches import SVDOutputs
from tensight.ops.linalg.kernels.matrix_io import MatrixIO, launch_per_lane
from tensight.ops.linalg.kernels.orthogonal import (
    MOST_SWEEPS,
    householder,
    jacobi_rotation,
    needs_another_sweep,
    noise_level,
)
from tensight.ops.linalg.kernels.scaling import ScaledProduct, magnitude_bits, scale_for

MOST_BYTES = 16 << 10  # of one matrix; a thread's stack holds three for each lane
_MOST_VALUES = 64  # the singular values of the largest square float32 matrix of that size
_FEWEST_MATRICES = 8  # with fewer, too many lanes idle
# For matrices of n times this many bytes, one vector of SVDs takes as long as LAPACK does for n matrices.
_BREAK_EVEN_BYTES = 900


def fits_system(count: int, matrix_bytes: int) -> bool:
    return count >= _FEWEST_MATRICES and matrix_bytes <= MOST_BYTES


def fits_svd(count: int, matrix_bytes: int) -> bool:
    """The smaller the matrices, the fewer it takes to beat LAPACK."""
    return matrix_bytes <= MOST_BYTES and (
        count >= _FEWEST_MATRICES or count * _BREAK_EVEN_BYTES >= matrix_bytes
    )


def _local_array(dtype: k.DType, matrices: int = 1) -> k.Ref:
    """Capacity for so many of the largest matrices, and the spare vector that `MatrixIO.load_into` needs."""
    return k.local(matrices * MOST_BYTES // dtype.itemsize + k.target().lanes, dtype)


class _LocalVector(NamedTuple):
    """A row or a column of a local array. Its methods work on the entries from `start` up to `stop`."""

    memory: k.Ref
    offset: k.Operand
    stride: k.Operand = 1

    def get(self, at: k.Value) -> k.Value:
        return self.memory[at * self.stride + self.offset]

    def put(self, at: k.Value, value: k.Operand) -> None:
        self.memory[at * self.stride + self.offset] = value

    def dot(self, other: "_LocalVector", start: k.Operand, stop: k.Value) -> k.Value:
        total = k.var(0.0, self.memory.dtype)
        for at in k.loop(start, stop):
            total.set(total + self.get(at) * other.get(at))
        return total.get()

    def subtract(self, other: "_LocalVector", amount: k.Value, start: k.Operand, stop: k.Value) -> None:
        for at in k.loop(start, stop):
            self.put(at, self.get(at) - other.get(at) * amount)

    def swap(self, other: "_LocalVector", condition: k.Value, start: k.Operand, stop: k.Operand) -> None:
        """Swap in the lanes where `condition` holds. The loop is skipped if it holds in none."""
        with k.if_(~k.all_lanes(~condition)):
            for at in k.loop(start, stop):
                own, theirs = self.get(at), other.get(at)
                self.put(at, k.where(condition, theirs, own))
                other.put(at, k.where(condition, own, theirs))


class _LocalVectors(NamedTuple):
    """The rows, or the columns, of a local array. Calling it with a number gives one of them."""

    memory: k.Ref
    pitch: k.Operand
    """From one vector to the next."""
    stride: k.Operand = 1
    """From one entry of a vector to the next."""

    def __call__(self, number: k.Value) -> _LocalVector:
        return _LocalVector(self.memory, number * self.pitch, self.stride)


def _argmax_abs(vector: _LocalVector, start: k.Value, stop: k.Value) -> k.Value:
    index, largest = k.var(start), k.var(abs(vector.get(start)))
    for at in k.loop(start + 1, stop):
        larger = abs(vector.get(at)) > largest
        index.set(k.where(larger, at, index))
        largest.set(k.where(larger, abs(vector.get(at)), largest))
    return index.get()


def _eliminate(rows: _LocalVectors, size: k.Value, rhs: _LocalVectors | None, columns: k.Value) -> k.Value:
    """Make the rows upper triangular, with partial pivoting. Returns whether the swaps were odd in number."""
    odd = k.var(False)
    for step in k.loop(0, size):
        chosen = _argmax_abs(_LocalVector(rows.memory, step, size), step, size)
        odd.set(odd ^ (chosen != step))
        # Lanes choose different rows. Trying each row in turn keeps every access a whole vector, with no gather.
        for row in k.loop(step + 1, size):
            rows(step).swap(rows(row), chosen == row, step, size)
            if rhs is not None:
                rhs(step).swap(rhs(row), chosen == row, 0, columns)
        pivot = rows(step).get(step)
        for row in k.loop(step + 1, size):
            ratio = k.where(pivot == 0.0, 0.0, rows(row).get(step) / pivot)
            rows(row).subtract(rows(step), ratio, step + 1, size)
            if rhs is not None:
                rhs(row).subtract(rhs(step), ratio, 0, columns)
    return odd.get()


def _set_identity(vectors: _LocalVectors, count: k.Value, length: k.Value) -> None:
    for number in k.loop(0, count):
        for at in k.loop(0, length):
            vectors(number).put(at, at == number)


@k.kernel(subgroup=True)
def _solve_per_lane_loops(
    count: k.Value, a: k.Ref, b: k.Ref | None, x: k.Ref, failed: k.Ref, size: k.Value, columns: k.Value
) -> None:
    io = MatrixIO(count)
    rows, rhs = _LocalVectors(_local_array(a.dtype), size), _LocalVectors(_local_array(a.dtype), columns)
    io.load_into(a, size * size, rows.memory)
    if b is None:
        _set_identity(rhs, size, size)
    else:
        io.load_into(b, size * columns, rhs.memory)
    _eliminate(rows, size, rhs, columns)
    singular = k.var(False)
    for done in k.loop(0, size):
        row = size - 1 - done
        for known in k.loop(row + 1, size):
            rhs(row).subtract(rhs(known), rows(row).get(known), 0, columns)
        pivot = rows(row).get(row)
        singular.set(singular | (pivot == 0.0))
        for at in k.loop(0, columns):
            rhs(row).put(at, rhs(row).get(at) / pivot)
    io.store_from(x, size * columns, rhs.memory)
    io.store_scalar(failed, singular)


def solve(a: Array, b: Array | None, x: Array, failed: Array) -> None:
    launch_per_lane(_solve_per_lane_loops, a, b, x, failed, *x.shape[1:])


@k.kernel(subgroup=True)
def _det_per_lane_loops(count: k.Value, a: k.Ref, out: k.Ref, logs: k.Ref | None, size: k.Value) -> None:
    io, rows, product = MatrixIO(count), _LocalVectors(_local_array(a.dtype), size), ScaledProduct(a.dtype)
    io.load_into(a, size * size, rows.memory)
    odd = _eliminate(rows, size, None, size)
    for step in k.loop(0, size):
        product.multiply(rows(step).get(step))
    product.multiply(k.where(odd, -1.0, k.constant(1, a.dtype)))
    for target, value in product.outputs(out, logs):
        io.store_scalar(target, value)


def det(a: Array, out: Array, logs: Array | None = None) -> None:
    launch_per_lane(_det_per_lane_loops, a, out, logs, a.shape[1])


def _orthogonalise(
    columns: _LocalVectors, height: k.Value, width: k.Value, noise: k.Value, finite: k.Value
) -> k.Value:
    """Rotate pairs of columns until their first `height` entries are orthogonal. Returns whether that failed."""
    active, sweeps = k.var(finite), k.var(0)
    with k.while_(lambda: ~k.all_lanes(~active) & (sweeps < MOST_SWEEPS)):
        sweep_flags = k.var(0)
        for first in k.loop(0, width):
            for second in k.loop(first + 1, width):
                a, b = columns(first), columns(second)
                aa, bb, ab = (k.var(0.0, noise.dtype) for _ in range(3))
                for at in k.loop(0, height):
                    for total, left, right in (aa, a, a), (bb, b, b), (ab, a, b):
                        total.set(total + left.get(at) * right.get(at))
                rotation, flags = jacobi_rotation(aa, bb, ab, noise, active)
                sweep_flags.set(sweep_flags | flags)
                # The loop is empty if no lane rotates this pair.
                for at in k.loop(0, k.where(k.all_lanes(rotation.sin == 0.0), 0, columns.pitch)):
                    for column, entry in zip((a, b), rotation.apply(a.get(at), b.get(at)), strict=True):
                        column.put(at, entry)
        active.set(needs_another_sweep(sweep_flags))
        sweeps.set(sweeps + 1)
    return active.get()


def _orthonormal_basis(
    columns: _LocalVectors,
    height: k.Value,
    width: k.Value,
    basis: _LocalVectors,
    count: k.Value,
    taus: _LocalVector,
) -> None:
    """Fill `basis` with `count` orthonormal vectors, the first of which point along the orthogonal `columns`.

    This is the Q of a Householder QR. The reflectors overwrite `columns` and `taus`.
    """

    def reflect(vectors: _LocalVectors, start: k.Value, stop: k.Value, step: k.Value) -> None:
        for number in k.loop(start, stop):
            along = vectors(number).dot(columns(step), step, height) * taus.get(step)
            vectors(number).subtract(columns(step), along, step, height)

    _set_identity(basis, count, height)
    for step in k.loop(0, width):
        head = columns(step).get(step)
        norm, tau = householder(head, columns(step).dot(columns(step), step, height))
        columns(step).put(step, head + norm)
        taus.put(step, tau)
        basis(step).put(step, k.where(head < 0.0, 1.0, -1.0))  # the sign of R's diagonal
        reflect(columns, step + 1, width, step)
    for done in k.loop(0, width):
        reflect(basis, width - 1 - done, count, width - 1 - done)


@k.kernel(subgroup=True)
def _svd_per_lane_loops(
    count: k.Value,
    a: k.Ref,
    u: k.Ref | None,
    values: k.Ref,
    vt: k.Ref | None,
    failed: k.Ref,
    height: k.Value,
    width: k.Value,
    basis_size: k.Value,
    *,
    wide: bool,
) -> None:
    """One-sided Jacobi on the matrix or, if it is `wide`, on its transpose. `height` and `width` are that one's."""
    # `staging` holds the input, and later each factor, in the layout that it has in memory.
    io, staging, max_bits = MatrixIO(count), _local_array(a.dtype), k.var(0, k.i32)

    def staged_columns(rows: k.Value, columns: k.Value, column_major: bool) -> _LocalVectors:
        return _LocalVectors(staging, rows) if column_major else _LocalVectors(staging, 1, columns)

    io.load_into(a, height * width, staging)
    for at in k.loop(0, height * width):
        max_bits.set(k.maximum(max_bits, magnitude_bits(staging[at])))
    scale, given = scale_for(max_bits, a.dtype), staged_columns(height, width, wide)
    square_norm = k.var(0.0, a.dtype)
    # V's columns get the same rotations as the matrix's, so they are appended below them.
    length = height if u is None else height + width
    columns = _LocalVectors(_local_array(a.dtype, 2), length)
    for column in k.loop(0, width):
        for at in k.loop(0, height):
            columns(column).put(at, given(column).get(at) * scale.factor)
        for at in k.loop(height, length):
            columns(column).put(at, at == height + column)
        square_norm.set(square_norm + columns(column).dot(columns(column), 0, height))
    unconverged = _orthogonalise(columns, height, width, noise_level(square_norm), scale.finite)
    io.store_scalar(failed, unconverged | ~scale.finite)

    norms = _LocalVector(k.local(_MOST_VALUES + k.target().lanes, a.dtype), 0)
    for column in k.loop(0, width):
        norms.put(column, k.sqrt(columns(column).dot(columns(column), 0, height)))
    for column in k.loop(0, width):  # a selection sort, longest first
        chosen = _argmax_abs(norms, column, width)
        for other in k.loop(column + 1, width):
            columns(column).swap(columns(other), chosen == other, 0, length)
            _LocalVector(norms.memory, column).swap(_LocalVector(norms.memory, other), chosen == other, 0, 1)
        norms.put(column, norms.get(column) * scale.inverse)
    io.store_from(values, width, norms.memory)
    if u is None or vt is None:
        return
    v = staged_columns(width, width, not wide)
    for column in k.loop(0, width):
        for at in k.loop(0, width):
            v(column).put(at, columns(column).get(height + at))
    io.store_from(u if wide else vt, width * width, staging)
    basis = staged_columns(height, basis_size, wide)
    _orthonormal_basis(columns, height, width, basis, basis_size, taus=norms)
    io.store_from(vt if wide else u, height * basis_size, staging)


def svd(a: Array, out: SVDOutputs, full: bool) -> None:
    width, height = sorted(a.shape[1:])
    basis_size, wide = height if full else width, a.shape[1] < a.shape[2]
    launch_per_lane(_svd_per_lane_loops, a, *out, height, width, basis_size, wide=wide)
