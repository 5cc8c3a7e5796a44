"""Large systems on CUDA, one at a time: cuSOLVER's LU, and cuBLAS's triangular solves.

CuPy's own solver hides whether the matrix was singular. It also leaves the row exchanges to cuSOLVER, which makes
them one after another; here each row finds its place at once.
"""

from importlib import import_module
from typing import Any

import numpy as np

from tensight import kernel as k
from tensight.algorithms.copy import copy
from tensight.algorithms.map.schedule import map_into
from tensight.array import Array, call_library, empty, launch
from tensight.ops.linalg.batches import swapped
from tensight.ops.reduction.api import reduced


def _factorise(columns: Any, pivots: Any, failed: Any) -> None:
    import cupy

    library, handle = cupy.cuda.cusolver, cupy.cuda.Device().cusolver_handle
    name, size = "sgetrf" if columns.dtype == np.float32 else "dgetrf", len(columns)
    matrix = handle, size, size, columns.data.ptr, size
    work = cupy.empty(getattr(library, f"{name}_bufferSize")(*matrix), columns.dtype)
    status = cupy.empty((), np.int32)
    getattr(library, name)(*matrix, work.data.ptr, pivots.data.ptr, status.data.ptr)
    failed[...] = status > 0


def _substitute(factors: Any, columns: Any) -> None:
    solve_triangular = import_module("cupyx.scipy.linalg").solve_triangular
    for lower in True, False:
        solve_triangular(
            factors.T, columns.T, lower=lower, unit_diagonal=lower, overwrite_b=True, check_finite=False
        )


@k.kernel(block=(32, 1))
def _trace_rows(pivots: k.Ref, sources: k.Ref, size: k.Value) -> None:
    """Undo the exchanges, which count from 1, to find where each row came from. Later ones never move it."""
    row = k.position()[0]
    place = k.var(row)
    for done in k.loop(0, row + 1):
        step = row - done
        other = k.clamp(pivots[step] - 1, step, size - 1)  # after a NaN, a pivot may be anything
        place.set(k.where(place == step, other, k.where(place == other, step, place)))
    sources[row] = place


@k.kernel()
def _permute(
    b: k.Ref | None, sources: k.Ref, columns: k.Ref, size: k.Value, steps: tuple[k.Value, ...]
) -> None:
    row, column = k.position()
    source = sources[row]
    columns[column * size + row] = source == column if b is None else b[source * steps[0] + column * steps[1]]


def _unless_nan(value: k.Value, greatest: k.Value) -> list[k.Value]:
    """The libraries skip products with zero, and so can lose a NaN of the matrix."""
    return [k.where(k.is_nan(greatest), greatest, value)]


def solve(a: Array, b: Array | None, x: Array, failed: Array) -> None:
    """No `b` stands for the identity. The libraries take matrices column by column."""
    size, width = x.shape[-2:]
    pivots, sources = (empty((size,), k.i32, a.device) for _ in range(2))
    columns = empty((width, size), a.dtype, a.device)
    for index in np.ndindex(failed.shape):
        factors, right = copy(swapped(a[index])), None if b is None else b[index]
        call_library(_factorise, factors, pivots, failed[index])
        launch(_trace_rows, size, pivots, sources, size)
        launch(_permute, (size, width), right, sources, columns, size, () if right is None else right.strides)
        call_library(_substitute, factors, columns)
        map_into([x[index]], _unless_nan, [swapped(columns), reduced("max", a[index], None)])
