"""Large systems on CUDA, one at a time: cuSOLVER's LU, and cuBLAS's triangular solves.

CuPy's own solver hides whether the matrix was singular. It also leaves the row swaps of the right-hand side to
cuSOLVER, which makes them one after another; here they become a permutation, and all rows move at once.

The libraries take column-major matrices, so the arrays here hold transposes.
"""

from importlib import import_module
from typing import Any

import numpy as np

from tensight import kernel as k
from tensight.algorithms.copy import copy
from tensight.algorithms.map.schedule import map_into
from tensight.array import Array, call_library, empty, launch
from tensight.ops.linalg.batches import transposed
from tensight.ops.reduction.api import reduced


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
