"""Large matrices on CUDA: cuSOLVER's LU and Cholesky, and cuBLAS's triangular solves.

CuPy's own solver hides whether the matrix was singular. It also leaves the row swaps of the right-hand side to
cuSOLVER, which makes them one after another; here they become a permutation, and all rows move at once.

The libraries take column-major matrices, so the arrays here hold transposes.
"""

from importlib import import_module
from typing import Any

import numpy as np

from tensight import kernel as k
from tensight.algorithms.copy import copy, copy_into
from tensight.algorithms.map.schedule import IndexRamp, map_into
from tensight.array import Array, call_library, empty, launch
from tensight.ops.linalg.batches import stacked, transposed
from tensight.ops.reduction.api import reduced

_FEWEST_BATCHED = 3  # fewer matrices are factorised sooner one at a time


def _factorise(factors: Any, pivots: Any, failed: Any) -> None:
    """LU in place, by `getrf`."""
    import cupy

    library, handle = cupy.cuda.cusolver, cupy.cuda.Device().cusolver_handle
    name, size = "sgetrf" if factors.dtype == np.float32 else "dgetrf", len(factors)
    matrix = handle, size, size, factors.data.ptr, size
    workspace = cupy.empty(getattr(library, f"{name}_bufferSize")(*matrix), factors.dtype)
    status = cupy.empty((), np.int32)
    getattr(library, name)(*matrix, workspace.data.ptr, pivots.data.ptr, status.data.ptr)
    failed[...] = status > 0


def _substitute(factors: Any, rhs: Any) -> None:
    """Solve with L and then with U, in place."""
    solve_triangular = import_module("cupyx.scipy.linalg").solve_triangular
    for lower in True, False:
        solve_triangular(
            factors.T, rhs.T, lower=lower, unit_diagonal=lower, overwrite_b=True, check_finite=False
        )


@k.kernel(block=(32, 1))
def _pivots_to_permutation(pivots: k.Ref, permutation: k.Ref, size: k.Value) -> None:
    """Each thread undoes the swaps, last first, to find where its row came from. `pivots` count from 1.

    The swaps of steps after the row's own never move it.
    """
    row = k.position()[0]
    source = k.var(row)
    for done in k.loop(0, row + 1):
        step = row - done
        other = k.clamp(pivots[step] - 1, step, size - 1)  # after a NaN, a pivot may be anything
        source.set(k.where(source == step, other, k.where(source == other, step, source)))
    permutation[row] = source


@k.kernel()
def _permute_rows(
    b: k.Ref | None, permutation: k.Ref, rhs: k.Ref, size: k.Value, strides: tuple[k.Value, ...]
) -> None:
    """Write the permuted rows of `b`, or of the identity, in column-major order."""
    row, column = k.position()
    source = permutation[row]
    rhs[column * size + row] = source == column if b is None else b[source * strides[0] + column * strides[1]]


def _propagate_nan(value: k.Value, matrix_max: k.Value) -> list[k.Value]:
    """NaN if the matrix holds one. The libraries skip products with zero, and so can lose it."""
    return [k.where(k.is_nan(matrix_max), matrix_max, value)]


def solve(a: Array, b: Array | None, x: Array, failed: Array) -> None:
    size, columns = x.shape[-2:]
    pivots, permutation = (empty((size,), k.i32, a.device) for _ in range(2))
    rhs = empty((columns, size), a.dtype, a.device)
    for index in np.ndindex(failed.shape):
        factors, own_b = copy(transposed(a[index])), None if b is None else b[index]
        strides = () if own_b is None else own_b.strides
        call_library(_factorise, factors, pivots, failed[(*index, ...)])
        launch(_pivots_to_permutation, size, pivots, permutation, size)
        launch(_permute_rows, (size, columns), own_b, permutation, rhs, size, strides)
        call_library(_substitute, factors, rhs)
        map_into([x[index]], _propagate_nan, [transposed(rhs), reduced("max", a[index], None)])


def _cholesky_in_place(factors: Any, status: Any) -> None:
    """`potrf` of a stack, on the triangles that are lower to cuSOLVER. It is much slower on the upper ones."""
    import cupy

    library, handle = cupy.cuda.cusolver, cupy.cuda.Device().cusolver_handle
    name, (count, size, _) = "spotrf" if factors.dtype == np.float32 else "dpotrf", factors.shape
    common = handle, cupy.cuda.cublas.CUBLAS_FILL_MODE_LOWER, size
    if count >= _FEWEST_BATCHED:
        start, step = factors.data.ptr, size * size * factors.itemsize
        pointers = cupy.arange(start, start + count * step, step, np.int64)
        getattr(library, f"{name}Batched")(*common, pointers.data.ptr, size, status.data.ptr, count)
        return
    length = getattr(library, f"{name}_bufferSize")(*common, factors.data.ptr, size)
    workspace = cupy.empty(length, factors.dtype)
    for n in range(count):
        getattr(library, name)(
            *common, factors[n].data.ptr, size, workspace.data.ptr, length, status[n:].data.ptr
        )


def _upper_triangle(value: k.Value, past_diagonal: k.Value) -> list[k.Value]:
    return [k.where(past_diagonal >= 0, value, 0)]


def _has_failed(pivot: k.Value, status: k.Value) -> list[k.Value]:
    return [(status != 0) | ~k.is_finite(pivot)]


def cholesky(a: Array, upper: Array, failed: Array) -> None:
    """Reads the upper triangles, and gives upper factors."""
    size = a.shape[-1]
    factors, status = copy(a), empty((*failed.shape, 1), k.i32, a.device)
    call_library(_cholesky_in_place, stacked(factors), status.restrided((failed.size,)))
    map_into([upper], _upper_triangle, [factors, IndexRamp((*[0] * failed.ndim, -1, 1))])
    pivots = factors.restrided(a.shape[:-1], (*factors.strides[:-2], size + 1))
    map_into([is_bad := empty(pivots.shape, k.bool_, a.device)], _has_failed, [pivots, status])
    copy_into(failed, reduced("any", is_bad, -1))
