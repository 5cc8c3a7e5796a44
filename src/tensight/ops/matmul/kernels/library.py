"""Products that a vendor's library already does at the hardware's limit: BLAS through NumPy, and cuBLAS."""

import math
from typing import Any

import numpy as np

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.copy import copy
from tensight.algorithms.views import reshaped, reshaped_view
from tensight.array import Array, call_library, empty
from tensight.backends.cuda.blas import Gemm, Matrices
from tensight.ops.matmul.problem import MatmulProblem

# With fewer rows or columns in each matrix of a batch, it is better to copy the batch into one long matrix.
_LEAST_BATCHED_SIDE = 64


def _layout(array: Array) -> Matrices | None:
    """A batch of matrices as BLAS describes it, or None if BLAS cannot read it in place."""
    (count, height, width), (step, down, across) = array.shape, array.strides
    for transposed, lines, pitch, length, stride in (
        (False, height, down, width, across),
        (True, width, across, height, down),
    ):
        if (
            (stride == 1 or length == 1)
            and (length <= pitch < 2**31 or lines == 1)
            and (step >= 0 or count == 1)
        ):
            return Matrices(transposed, pitch if lines > 1 else length, step if count > 1 else 0)
    return None


def _readable(array: Array) -> tuple[Array, Matrices]:
    """The array, or a copy if BLAS cannot read it in place, and its layout."""
    layout = _layout(array)
    return (array, layout) if layout else _readable(copy(array))


def _on_host(out: Any, a: Any, b: Any) -> None:
    with np.errstate(all="ignore"):
        np.matmul(a, b, out=out)


def _multiply(a: Array, b: Array, dtype: k.DType) -> Array:
    """(count, m, k) by (count, k, n)."""
    (a, a_layout), (b, b_layout) = _readable(a), _readable(b)
    out = empty((*a.shape[:2], b.shape[2]), dtype, a.device)
    if a.device.kind == "cpu":
        call_library(_on_host, out, a, b)
    else:
        gemm = symbolic.deferred(Gemm, a.dtype, dtype, (*out.shape, a.shape[2]), a_layout, b_layout)
        call_library(gemm, out, a, b, by_address=True)
    return out


def _as_batch(array: Array, outer: tuple[int, ...], depth: int, other: Array) -> tuple[Array, Array] | None:
    """Avoid copying an operand whose `outer` axes do not merge into one matrix, by viewing it as a batch.

    Returns that batch and the other operand repeated along it, or None if this is needless or impossible.
    """
    if reshaped_view(array, (math.prod(outer), depth)) is not None or outer[-1] < _LEAST_BATCHED_SIDE:
        return None
    batch = reshaped_view(array, (math.prod(outer[:-1]), outer[-1], depth))
    if batch is None:
        return None
    shared = reshaped(other, (other.size // depth, depth))
    return batch, shared.restrided((batch.shape[0], *shared.shape), (0, *shared.strides))


def multiply(problem: MatmulProblem, dtype: k.DType) -> Array:
    """The result may be a permuted view."""
    (count, _, _, depth), rows, columns = problem.sizes, problem.rows, problem.columns
    if count == 1 and (pair := _as_batch(problem.a, rows, depth, problem.b)):
        return _multiply(pair[0], pair[1].mT, dtype).restrided(problem.shape)
    if count == 1 and (pair := _as_batch(problem.b, columns, depth, problem.a)):
        out = _multiply(pair[1], pair[0].mT, dtype).restrided((*columns[:-1], *rows, columns[-1]))
        lead = len(columns) - 1
        return out.permuted([*range(lead, lead + len(rows)), *range(lead), -1])[(None,) * problem.batch_axes]
    a, b = problem.flat()
    return _multiply(a, b.mT, dtype).restrided(problem.shape)
