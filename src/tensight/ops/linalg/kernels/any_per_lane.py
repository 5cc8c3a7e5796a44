"""Small matrices, one to a lane: a GPU thread, or an element of a CPU vector.

This is fast because each matrix is read once, factorised in registers with no divergent branch, and written once.
Lanes exchange nothing while they factorise, unless a matrix is so large that CUDA splits it between two.
"""

import math
from itertools import chain

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.copy import contiguous
from tensight.array import Array, launch
from tensight.ops.linalg.batches import SVDOutputs, is_aligned
from tensight.ops.linalg.kernels import small_factors, small_matrices
from tensight.ops.linalg.kernels.matrix_io import MatrixIO, launch_per_lane

# Past these a matrix no longer fits a GPU's registers, and on the CPU loops do nearly as well and compile sooner.
_MOST_SVD_ENTRIES = 81
_MOST_SYSTEM_BYTES = 512
_MOST_EIGH_BYTES = 288
_LONGEST_SINGLE_SVD, _FEW_MATRICES = 9, 8
# A right-hand side that is wider than this, and than the matrix, gets a lane for each column.
_FEW_COLUMNS = 4
_REGISTER_BYTES = 800  # what a CUDA thread can hold and still have registers to compute with


def fits_svd(a: Array, full: bool) -> bool:
    """Each shape has its own kernel. That does not pay for a few long matrices, whose length is a count of points."""
    *batch, height, width = a.shape
    long = symbolic.max(height, width)
    if long > _LONGEST_SINGLE_SVD and math.prod(batch) < _FEW_MATRICES:
        return False
    return (long * long if full else height * width) <= _MOST_SVD_ENTRIES


def fits_system(size: int, dtype: k.DType) -> bool:
    return size * size * dtype.itemsize <= _MOST_SYSTEM_BYTES


def fits_eigh(size: int, dtype: k.DType) -> bool:
    return size * size * dtype.itemsize <= _MOST_EIGH_BYTES


def _needs_two_lanes(a: Array, entries: int) -> bool:
    return a.device.kind == "cuda" and entries * a.dtype.itemsize > _REGISTER_BYTES


def _load(
    io: MatrixIO, stack: k.Ref, height: int, width: int, column_major: bool = False
) -> small_matrices.Matrix:
    entries = io.load(stack, height * width)
    if column_major:
        return [entries[row::height] for row in range(height)]
    return [entries[row * width : (row + 1) * width] for row in range(height)]


@k.kernel(subgroup=True)
def _svd_per_lane(
    count: k.Value,
    a: k.Ref,
    u: k.Ref | None,
    values: k.Ref,
    vt: k.Ref | None,
    failed: k.Ref,
    *,
    height: int,
    width: int,
    full: bool,
    aligned: bool,
    column_major: bool,
    two_lanes: bool,
) -> None:
    """A wide matrix is factorised as its transpose, which has fewer columns to rotate."""
    wide, compute_uv = height < width, u is not None
    io = MatrixIO(count, max(height, width) ** 2 if full else height * width, aligned, two_lanes)
    matrix = _load(io, a, height, width, column_major)
    tall = small_matrices.transposed(matrix) if wide else matrix
    result = small_matrices.svd(tall, u=compute_uv, v=compute_uv, full=full, two_lanes=two_lanes)
    if u is not None and vt is not None:
        io.store(u, list(chain(*(small_matrices.transposed(result.vt) if wide else result.u))))
        io.store(vt, list(chain(*(small_matrices.transposed(result.u) if wide else result.vt))))
    io.store(values, result.values)
    io.store_scalar(failed, result.failed)


def svd(a: Array, out: SVDOutputs, full: bool) -> None:
    _, height, width = a.shape
    entries = height * width + (0 if out.u is None else min(height, width) ** 2)
    launch_per_lane(
        _svd_per_lane,
        a,
        *out,
        height=height,
        width=width,
        full=full,
        aligned=is_aligned(a, out.u, out.values, out.vt),
        column_major=not a.is_contiguous,
        two_lanes=_needs_two_lanes(a, entries),
    )


@k.kernel(subgroup=True)
def _solve_per_lane(
    count: k.Value,
    a: k.Ref,
    b: k.Ref | None,
    x: k.Ref,
    failed: k.Ref,
    *,
    size: int,
    columns: int,
    aligned: bool,
    column_major: bool,
    two_lanes: bool,
) -> None:
    io = MatrixIO(count, size * max(size, columns), aligned, two_lanes)
    rhs = small_matrices.identity(size, a.dtype) if b is None else _load(io, b, size, columns)
    result = small_matrices.solve(_load(io, a, size, size, column_major), rhs, two_lanes=two_lanes)
    io.store(x, list(chain(*result.x)))
    io.store_scalar(failed, result.singular)


@k.kernel(block=(32, 4))
def _solve_per_column(a: k.Ref, b: k.Ref, x: k.Ref, failed: k.Ref, columns: k.Value, *, size: int) -> None:
    """A lane for each column of a wide right-hand side. Every lane factorises the matrix for itself."""
    column, batch = k.position()
    rows = [batch * size + row for row in range(size)]
    result = small_matrices.solve(
        [a.load_wide(row * size, size) for row in rows], [[b[row * columns + column]] for row in rows]
    )
    for row, (entry,) in zip(rows, result.x, strict=True):
        x[row * columns + column] = entry
    with k.if_(column == 0):
        failed[batch] = result.singular


def solve(a: Array, b: Array | None, x: Array, failed: Array) -> None:
    count, size, columns = x.shape
    if columns > max(size, _FEW_COLUMNS):
        launch(_solve_per_column, (columns, count), contiguous(a), b, x, failed, columns, size=size)
    else:
        launch_per_lane(
            _solve_per_lane,
            a,
            b,
            x,
            failed,
            size=size,
            columns=columns,
            aligned=is_aligned(a, b, x),
            column_major=not a.is_contiguous,
            two_lanes=_needs_two_lanes(a, size * (size + columns)),
        )


@k.kernel(subgroup=True)
def _det_per_lane(
    count: k.Value, a: k.Ref, out: k.Ref, logs: k.Ref | None, *, size: int, aligned: bool, column_major: bool
) -> None:
    io = MatrixIO(count, size * size, aligned)
    for target, value in small_matrices.det(_load(io, a, size, size, column_major)).outputs(out, logs):
        io.store_scalar(target, value)


def det(a: Array, out: Array, logs: Array | None = None) -> None:
    size, column_major = a.shape[1], not a.is_contiguous
    launch_per_lane(_det_per_lane, a, out, logs, size=size, aligned=is_aligned(a), column_major=column_major)


@k.kernel(subgroup=True)
def _eigh_per_lane(
    count: k.Value,
    a: k.Ref,
    values: k.Ref,
    vectors: k.Ref | None,
    failed: k.Ref,
    *,
    size: int,
    aligned: bool,
    upper: bool,
) -> None:
    io = MatrixIO(count, size * size, aligned)
    result = small_factors.eigh(_load(io, a, size, size, upper), vectors=vectors is not None)
    if vectors is not None:
        io.store(vectors, list(chain(*result.vectors)))
    io.store(values, result.values)
    io.store_scalar(failed, result.failed)


def eigh(a: Array, values: Array, vectors: Array | None, failed: Array, upper: bool) -> None:
    aligned = is_aligned(a, values, vectors)
    launch_per_lane(_eigh_per_lane, a, values, vectors, failed, size=a.shape[1], aligned=aligned, upper=upper)


@k.kernel(subgroup=True)
def _qr_per_lane(
    count: k.Value, a: k.Ref, q: k.Ref | None, r: k.Ref, *, height: int, width: int, inner: int, aligned: bool
) -> None:
    io = MatrixIO(count, height * max(width, inner), aligned)
    for out, factor in zip((q, r), small_factors.qr(_load(io, a, height, width), inner), strict=True):
        if out is not None:
            io.store(out, list(chain(*factor)))


def qr(a: Array, q: Array | None, r: Array) -> None:
    _, height, width = a.shape
    aligned = is_aligned(a, q, r)
    launch_per_lane(_qr_per_lane, a, q, r, height=height, width=width, inner=r.shape[1], aligned=aligned)


@k.kernel(subgroup=True)
def _cholesky_per_lane(
    count: k.Value, a: k.Ref, out: k.Ref, failed: k.Ref, *, size: int, aligned: bool, upper: bool
) -> None:
    io = MatrixIO(count, size * size, aligned)
    lower, has_failed = small_factors.cholesky(_load(io, a, size, size, upper))
    io.store(out, list(chain(*(small_matrices.transposed(lower) if upper else lower))))
    io.store_scalar(failed, has_failed)


def cholesky(a: Array, out: Array, failed: Array, upper: bool) -> None:
    aligned = is_aligned(a, out)
    launch_per_lane(_cholesky_per_lane, a, out, failed, size=a.shape[1], aligned=aligned, upper=upper)
