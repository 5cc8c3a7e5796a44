"""Inverses, linear systems and determinants: the choice among several LUs, all with partial pivoting."""

import math
from types import ModuleType
from typing import Generic, NamedTuple

from tensight import kernel as k
from tensight import old_pickles, symbolic
from tensight.algorithms.copy import fill
from tensight.algorithms.views import broadcast
from tensight.array import Array, call_library, empty, limits
from tensight.array.typing import ArrayT
from tensight.graph import primitive
from tensight.ops.linalg.batches import (
    converted,
    launch_chunks,
    stacked,
    stacked_in_either_order,
    stacked_view,
)
from tensight.ops.linalg.kernels import (
    any_per_lane,
    cpu_blocked_lu,
    cpu_per_lane_loops,
    cuda_cusolver,
    gpu_blocked_lu,
    gpu_register_lu,
    library,
)


class FlaggedSolution(NamedTuple, Generic[ArrayT]):
    """The result of `inv_ex`, `solve_ex` or `cholesky_ex`."""

    result: ArrayT
    failed: ArrayT
    """For each matrix, whether it is singular (or not positive definite), so that its result means nothing."""


class SlogdetResult(NamedTuple, Generic[ArrayT]):
    """The result of `slogdet`: the determinant is `sign * exp(logabsdet)`."""

    sign: ArrayT
    logabsdet: ArrayT


def _matrix_bytes(a: Array, dtype: k.DType, columns: int) -> int:
    """The most bytes that one matrix takes in any input, output or scratch array."""
    size = a.shape[-1]
    is_padded = a.device.target.is_gpu and size > gpu_register_lu.LARGEST
    padded_size = gpu_blocked_lu.pad_size(size, dtype, a.device) if is_padded else size
    return max(padded_size * padded_size, size * columns) * dtype.itemsize


def choose_kernels(a: Array, dtype: k.DType, columns: int) -> ModuleType | None:
    """The module whose `solve` and `det` suit these matrices, or None if they go to LAPACK or cuSOLVER.

    `columns` is the width of the right-hand side.
    """
    matrix_bytes = _matrix_bytes(a, dtype, columns)
    if not limits.fits_launch(a.device, nbytes=matrix_bytes):
        return None
    if any_per_lane.fits_system(a.shape[-1], dtype):
        return any_per_lane
    if a.device.target.is_gpu:
        if a.shape[-1] <= gpu_register_lu.LARGEST:
            return gpu_register_lu
        return gpu_blocked_lu if gpu_blocked_lu.fits(a.shape[-1], dtype, a.device) else None
    if cpu_per_lane_loops.fits_system(math.prod(a.shape[:-2]), matrix_bytes):
        return cpu_per_lane_loops
    return cpu_blocked_lu if cpu_blocked_lu.suits(a, dtype) else None


def _stack_for(kernels: ModuleType, a: Array, *, allow_column_major: bool = True) -> Array:
    """`a` as a stack in a layout that these kernels read, copied only if it has none."""
    if kernels in (gpu_register_lu, gpu_blocked_lu):
        return stacked_view(a)
    return stacked_in_either_order(a) if kernels is any_per_lane and allow_column_major else stacked(a)


@primitive
def solutions(a: Array, b: Array | None, dtype: k.DType) -> FlaggedSolution[Array]:
    """Solve `a @ x == b`, or invert `a` if `b` is None."""
    a, batch, size = converted(a, dtype), a.shape[:-2], a.shape[-1]
    is_vector = b is not None and b.ndim == 1
    if b is not None:
        b = converted(b.restrided((size, 1), (*b.strides, 1)) if is_vector else b, dtype)
        batch = symbolic.broadcast_shapes(batch, b.shape[:-2])
        a, b = (broadcast("solve", side, (*batch, *side.shape[-2:])) for side in (a, b))
    columns = size if b is None else b.shape[-1]
    x, failed = empty((*batch, size, columns), dtype, a.device), empty(batch, k.bool_, a.device)
    if not x.size:
        fill(failed, False)
    elif (kernels := choose_kernels(a, dtype, columns)) is None:
        if a.device.kind == "cuda":
            cuda_cusolver.solve(a, b, x, failed)
        else:
            call_library(library.solve, a, x, failed, *([] if b is None else [b]))
    else:
        a_stack = _stack_for(kernels, a)
        b_stack = None if b is None else _stack_for(kernels, b, allow_column_major=False)
        work = 4 * size * size * (size + columns)
        for chunk in launch_chunks(a_stack, _matrix_bytes(a, dtype, columns), work):
            b_chunk = None if b_stack is None else b_stack[chunk]
            kernels.solve(a_stack[chunk], b_chunk, stacked(x)[chunk], stacked(failed, 0)[chunk])
    return FlaggedSolution(x.restrided((*batch, size)) if is_vector else x, failed)


@primitive
def determinants(a: Array, dtype: k.DType, logarithms: bool) -> tuple[Array, ...]:
    """The determinants; or with `logarithms`, their signs and the logarithms of their magnitudes."""
    a, out = converted(a, dtype), tuple(empty(a.shape[:-2], dtype, a.device) for _ in range(1 + logarithms))
    if not a.size:
        for array, value in zip(out, (1, 0), strict=False):
            fill(array, value)
    elif (kernels := choose_kernels(a, dtype, 0)) is None:
        call_library(library.det, a, *out)
    else:
        stack = _stack_for(kernels, a)
        for chunk in launch_chunks(stack, _matrix_bytes(a, dtype, 0), 4 * a.shape[-1] ** 3):
            kernels.det(stack[chunk], *(stacked(array, 0)[chunk] for array in out))
    return out


__getattr__ = old_pickles.forwarding(__name__, "tensight.linalg", "det", "inv", "inv_ex", "solve", "solve_ex")
