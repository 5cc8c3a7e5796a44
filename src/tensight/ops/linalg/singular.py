"""The singular value decomposition."""

import math
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.copy import contiguous, copy_into, fill
from tensight.array import Array, call_library, empty, limits, operands
from tensight.graph import operation, primitive
from tensight.ops.linalg.batches import Factors, by_rows_or_columns, pieces, stacked, swapped
from tensight.ops.linalg.checks import (
    check_matrices,
    converted,
    handed_over,
    raise_if_failed,
    run,
    working_dtype,
)
from tensight.ops.linalg.kernels import any_per_lane, cpu_per_lane_loops, library
from tensight.ops.linalg.kernels.gpu_householder import Reduced, mirror_entries, orthonormalise
from tensight.ops.linalg.kernels.gpu_jacobi import jacobi, largest_order
from tensight.ops.shape.creation import eye

_WORK_PER_CUBE = 64  # about ten sweeps of six multiply-adds


class SVDResult(NamedTuple):
    """`a == U[..., :, :k] * S[..., None, :] @ Vh[..., :k, :]`, where k is the length of S."""

    U: Any
    S: Any
    Vh: Any


class FlaggedSVD(NamedTuple):
    U: Any
    S: Any
    Vh: Any
    failed: Any
    """For each matrix, whether its factors mean nothing."""


def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    """The singular value decomposition of each matrix in `a`, as `numpy.linalg.svd` gives it.

    The values descend, and U and Vh are orthonormal whatever the rank.

    Args:
        a: Shape (..., m, n). float32 stays float32, and integers become float64.
        full_matrices: Make U m x m and Vh n x n, instead of m x k and k x n for k = min(m, n).
        compute_uv: If false, return only the values.
        hermitian: A promise that the matrices are symmetric. It changes nothing.

    Raises:
        LinAlgError: A matrix holds NaN or infinity. Finding out waits for the device; `svd_ex` does not.

    >>> import tensight as ts
    >>> ts.linalg.svd([[0.0, 2.0], [3.0, 0.0]]).S
    array([3., 2.])
    """
    found, count = _factorised("svd", a, bool(full_matrices), bool(compute_uv)), 3 if compute_uv else 1
    raise_if_failed("svd", "is not finite, or did not converge", *found[count:])
    return SVDResult._make(found[:count]) if compute_uv else found[0]


def svd_ex(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> FlaggedSVD:
    """`svd` with a mask in place of the error, so it need not wait. Without `compute_uv`, U and Vh are None.

    >>> import tensight as ts
    >>> ts.linalg.svd_ex([[[1.0]], [[float("inf")]]]).failed
    array([False,  True])
    """
    found = _factorised("svd_ex", a, bool(full_matrices), bool(compute_uv))
    return FlaggedSVD(*found) if compute_uv else FlaggedSVD(None, found[0], None, found[1])


@operation
def _factorised(operation: str, given: Any, full_matrices: bool, vectors: bool) -> tuple[Any, ...]:
    """U, S, Vh and the mask; without `vectors`, S and the mask. For `svd`, the mask's summary follows."""
    (a,), restore = operands(operation, given)
    check_matrices(operation, a, square=False)
    dtype, full = working_dtype(operation, a=a), vectors and full_matrices
    detour = a.device.kind == "webgpu" and a.size > 0 and not _has_kernels(a, dtype, full)
    found = run(factorise, detour, a, dtype, full, vectors)
    return handed_over(found, restore, raises=operation == "svd")


def _item_bytes(a: Array, dtype: k.DType, full: bool) -> int:
    """The most that one matrix takes of any array."""
    short, long = sorted(a.shape[-2:])
    reflected = a.device.target.is_gpu and not any_per_lane.fits_svd(a, full)
    scratch = mirror_entries(long, short, dtype) if reflected else 0
    return max(long * (long if full else short), scratch) * dtype.itemsize


def _has_kernels(a: Array, dtype: k.DType, full: bool) -> bool:
    if any_per_lane.fits_svd(a, full):
        return True
    if not a.device.target.is_gpu:
        return cpu_per_lane_loops.fits_svd(math.prod(a.shape[:-2]), _item_bytes(a, dtype, full))
    is_medium = min(a.shape[-2:]) <= largest_order(dtype, a.device.kind)
    return is_medium and limits.fits_launch(a.device, nbytes=_item_bytes(a, dtype, full))


@primitive
def factorise(a: Array, dtype: k.DType, full: bool, vectors: bool) -> Factors:
    *batch, height, width = a.shape
    a, short, device = converted(a, dtype), min(height, width), a.device
    u = empty((*batch, height, height if full else short), dtype, device) if vectors else None
    vt = empty((*batch, width if full else short, width), dtype, device) if vectors else None
    values, failed = empty((*batch, short), dtype, device), empty(batch, k.bool_, device)
    out, factors = Factors(u, values, vt, failed), [factor for factor in (u, vt) if factor is not None]
    if not a.size:
        fill(failed, False)
        for factor in factors:
            copy_into(factor, eye(factor.shape[-2], factor.shape[-1], dtype=dtype, device=device))
    elif not _has_kernels(a, dtype, full):
        call_library(library.svd, a, failed, values, *factors)
    else:
        stack = by_rows_or_columns(a) if any_per_lane.fits_svd(a, full) else stacked(a)
        work = _WORK_PER_CUBE * height * width * short
        for piece in pieces(stack, _item_bytes(a, dtype, full), work):
            _by_kernels(stack[piece], out.piece(piece), full)
    return out


def _by_kernels(a: Array, out: Factors, full: bool) -> None:
    count, height, width = a.shape

    def scratch(rows: int, columns: int) -> Array | None:
        return None if out.u is None else empty((count, rows, columns), a.dtype, a.device)

    if any_per_lane.fits_svd(a, full):
        any_per_lane.svd(a, out, full)
    elif not a.device.target.is_gpu:
        cpu_per_lane_loops.svd(a, out, full)
    elif height < width:
        inner = out._replace(u=scratch(width, width if full else height), vt=scratch(height, height))
        _by_kernels(contiguous(swapped(a)), inner, full)
        for target, source in (out.u, inner.vt), (out.vt, inner.u):
            if target is not None and source is not None:
                copy_into(target, swapped(source))
    elif height > width:
        reduced = Reduced(a, keep_q=out.u is not None)
        rows = reduced.triangles.shape[1]
        inner = out._replace(u=scratch(rows, rows if full else width))
        _by_kernels(reduced.triangles, inner, full)
        if out.u is not None and inner.u is not None:
            reduced.multiply(inner.u, out.u)
    else:
        inner = out._replace(u=scratch(height, width))
        jacobi(a, inner)
        if out.u is not None and inner.u is not None:
            orthonormalise(inner.u, out.u)
