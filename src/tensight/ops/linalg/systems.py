"""Inverses, linear systems and determinants, all by LU with partial pivoting."""

import math
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from tensight import kernel as k
from tensight.algorithms.copy import fill
from tensight.algorithms.views import broadcast
from tensight.array import Array, call_library, empty, limits, operands
from tensight.graph import operation, primitive
from tensight.ops.linalg.batches import by_rows_or_columns, pieces, stacked, strided
from tensight.ops.linalg.checks import (
    check_matrices,
    converted,
    handed_over,
    raise_if_failed,
    run,
    working_dtype,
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


class FlaggedSolution(NamedTuple):
    result: Any
    failed: Any
    """For each matrix, whether it is singular, so that its result means nothing."""


def inv(a: Any) -> Any:
    """The inverse of each matrix in `a`, of shape (..., n, n).

    Raises:
        LinAlgError: A matrix is singular. Finding out waits for the device; `inv_ex` does not.

    >>> import tensight as ts
    >>> ts.linalg.inv([[2.0, 0.0], [0.0, 4.0]])
    array([[0.5 , 0.  ],
           [0.  , 0.25]])
    """
    result, *masks = _solved("inv", a)
    raise_if_failed("inv", "is singular", *masks)
    return result


def inv_ex(a: Any) -> FlaggedSolution:
    """`inv` with a mask in place of the error, so it need not wait.

    >>> import tensight as ts
    >>> ts.linalg.inv_ex([[[2.0]], [[0.0]]]).failed
    array([False,  True])
    """
    return FlaggedSolution(*_solved("inv_ex", a))


def solve(a: Any, b: Any) -> Any:
    """The solution x of `a @ x == b`, as `numpy.linalg.solve` gives it.

    Args:
        a: Shape (..., n, n).
        b: Shape (n,), or (..., n, r) with leading axes that broadcast against those of `a`.

    Raises:
        LinAlgError: A matrix is singular. Finding out waits for the device; `solve_ex` does not.

    >>> import tensight as ts
    >>> ts.linalg.solve([[2.0, 1.0], [0.0, 4.0]], [4.0, 8.0])
    array([1., 2.])
    """
    result, *masks = _solved("solve", a, b)
    raise_if_failed("solve", "is singular", *masks)
    return result


def solve_ex(a: Any, b: Any) -> FlaggedSolution:
    """`solve` with a mask, over the broadcast leading axes, in place of the error, so it need not wait.

    >>> import tensight as ts
    >>> ts.linalg.solve_ex([[[2.0]], [[0.0]]], [1.0]).failed
    array([False,  True])
    """
    return FlaggedSolution(*_solved("solve_ex", a, b))


def det(a: Any) -> Any:
    """The determinant of each matrix in `a`, of shape (..., n, n).

    >>> import tensight as ts
    >>> ts.linalg.det([[[1.0, 2.0], [4.0, 4.0]]])
    array([-4.])
    """
    return _determinants(a)


@operation
def _determinants(a: Any) -> Any:
    (array,), restore = operands("det", a)
    check_matrices("det", array, square=True)
    dtype = working_dtype("det", a=array)
    detour = array.device.kind == "webgpu" and array.size > 0 and not _kernels(array, dtype, 0)
    return restore(run(determinants, detour, array, dtype)[0])


@operation
def _solved(operation: str, *given: Any) -> tuple[Any, ...]:
    """The result, the mask and, for an operation that raises, its summary."""
    arrays, restore = operands(operation, *given)
    a, b = arrays[0], arrays[1] if arrays[1:] else None
    check_matrices(operation, a, square=True)
    if b is None:
        dtype = working_dtype(operation, a=a)
    else:
        dtype = working_dtype(operation, a=a, b=b)
        _check_right(operation, a, b)
    columns = 0 if b is None or b.ndim == 1 else b.shape[-1]
    detour = a.device.kind == "webgpu" and a.size > 0 and not _kernels(a, dtype, columns)
    found = run(solutions, detour, a, b, dtype)
    return handed_over(found, restore, raises=not operation.endswith("_ex"))


def _check_right(operation: str, a: Array, b: Array) -> None:
    size = a.shape[-1]
    if b.shape[-2:][:1] != (size,):
        raise ValueError(
            f"{operation}: b must have shape ({size},) or (..., {size}, r) for a of shape {a.shape}, "
            f"but has shape {b.shape}"
        )
    if any(m != n and 1 not in (m, n) for m, n in zip(a.shape[-3::-1], b.shape[-3::-1], strict=False)):
        raise ValueError(f"{operation}: the leading axes of a {a.shape} and b {b.shape} do not broadcast")


def _item_bytes(a: Array, dtype: k.DType, columns: int) -> int:
    """The most that one matrix takes of any array."""
    size = a.shape[-1]
    order = (
        gpu_blocked_lu.padded(size, dtype, a.device)
        if a.device.target.is_gpu and size > gpu_register_lu.LARGEST
        else size
    )
    return max(order * order, size * columns) * dtype.itemsize


def _kernels(a: Array, dtype: k.DType, columns: int) -> ModuleType | None:
    """The module whose `solve` and `det` suit these matrices, or None if they are for a library."""
    item_bytes = _item_bytes(a, dtype, columns)
    if not limits.fits_launch(a.device, nbytes=item_bytes):
        return None
    if any_per_lane.fits_system(a.shape[-1], dtype):
        return any_per_lane
    if a.device.target.is_gpu:
        if a.shape[-1] <= gpu_register_lu.LARGEST:
            return gpu_register_lu
        return gpu_blocked_lu if gpu_blocked_lu.fits(a.shape[-1], dtype, a.device) else None
    if cpu_per_lane_loops.fits_system(math.prod(a.shape[:-2]), item_bytes):
        return cpu_per_lane_loops
    return cpu_blocked_lu if a.shape[-1] <= cpu_blocked_lu.LARGEST else None


def _stack_for(kernels: ModuleType, a: Array, *, may_turn: bool = True) -> Array:
    if kernels in (gpu_register_lu, gpu_blocked_lu):
        return strided(a)
    return by_rows_or_columns(a) if kernels is any_per_lane and may_turn else stacked(a)


@primitive
def solutions(a: Array, b: Array | None, dtype: k.DType) -> FlaggedSolution:
    """No `b` stands for the identity."""
    a, batch, size = converted(a, dtype), a.shape[:-2], a.shape[-1]
    is_vector = b is not None and b.ndim == 1
    if b is not None:
        b = converted(b.restrided((size, 1), (*b.strides, 1)) if is_vector else b, dtype)
        batch = np.broadcast_shapes(batch, b.shape[:-2])
        a, b = (broadcast("solve", side, (*batch, *side.shape[-2:])) for side in (a, b))
    columns = size if b is None else b.shape[-1]
    x, failed = empty((*batch, size, columns), dtype, a.device), empty(batch, k.bool_, a.device)
    if not x.size:
        fill(failed, False)
    elif (kernels := _kernels(a, dtype, columns)) is None:
        if a.device.kind == "cuda":
            cuda_cusolver.solve(a, b, x, failed)
        else:
            call_library(library.solve, a, x, failed, *([] if b is None else [b]))
    else:
        stack, right = _stack_for(kernels, a), None if b is None else _stack_for(kernels, b, may_turn=False)
        for piece in pieces(stack, _item_bytes(a, dtype, columns), 4 * size * size * (size + columns)):
            kernels.solve(
                stack[piece],
                None if right is None else right[piece],
                stacked(x)[piece],
                stacked(failed, 0)[piece],
            )
    return FlaggedSolution(x.restrided((*batch, size)) if is_vector else x, failed)


@primitive
def determinants(a: Array, dtype: k.DType) -> tuple[Array]:
    a, out = converted(a, dtype), empty(a.shape[:-2], dtype, a.device)
    if not a.size:
        fill(out, 1)
    elif (kernels := _kernels(a, dtype, 0)) is None:
        call_library(library.det, a, out)
    else:
        stack = _stack_for(kernels, a)
        for piece in pieces(stack, _item_bytes(a, dtype, 0), 4 * a.shape[-1] ** 3):
            kernels.det(stack[piece], stacked(out, 0)[piece])
    return (out,)
