"""The singular value decomposition: its result types, and the choice of kernels for a shape and a device."""

import math
from typing import Any, Generic, NamedTuple

from tensight import kernel as k
from tensight import old_pickles
from tensight.algorithms.copy import contiguous, copy_into, fill
from tensight.array import Array, call_library, empty, limits
from tensight.array.typing import ArrayT
from tensight.graph import primitive
from tensight.ops.linalg.batches import (
    SVDOutputs,
    converted,
    launch_chunks,
    stacked,
    stacked_in_either_order,
    transposed,
)
from tensight.ops.linalg.kernels import any_per_lane, cpu_per_lane_loops, library
from tensight.ops.linalg.kernels.gpu_householder import TiledQR, orthonormalise, reflector_entries
from tensight.ops.linalg.kernels.gpu_jacobi import jacobi, largest_size
from tensight.ops.shape.creation import eye

_WORK_PER_CUBE = 64  # multiply-adds for each of m * n * min(m, n): about ten Jacobi sweeps of six


class SVDResult(NamedTuple, Generic[ArrayT]):
    """The result of `svd`: `a == U[..., :, :k] * S[..., None, :] @ Vh[..., :k, :]`, where k is the length of S."""

    U: ArrayT
    S: ArrayT
    Vh: ArrayT


class FlaggedSVD(NamedTuple, Generic[ArrayT]):
    """The result of `svd_ex`. Without `compute_uv`, U and Vh are None."""

    U: ArrayT | Any  # Any stands for None, which a caller who asked for U should not have to rule out
    S: ArrayT
    Vh: ArrayT | Any
    failed: ArrayT
    """For each matrix, whether it is not finite or did not converge, so that its factors mean nothing."""


def _matrix_bytes(a: Array, dtype: k.DType, full: bool) -> int:
    """The most bytes that one matrix takes in any input, output or scratch array."""
    short, long = sorted(a.shape[-2:])
    uses_qr = a.device.target.is_gpu and not any_per_lane.fits_svd(a, full)
    scratch = reflector_entries(long, short, dtype) if uses_qr else 0
    return max(long * (long if full else short), scratch) * dtype.itemsize


def has_kernels(a: Array, dtype: k.DType, full: bool) -> bool:
    """Whether our kernels take these matrices. Otherwise they go to LAPACK or cuSOLVER."""
    if any_per_lane.fits_svd(a, full):
        return True
    if not a.device.target.is_gpu:
        return cpu_per_lane_loops.fits_svd(math.prod(a.shape[:-2]), _matrix_bytes(a, dtype, full))
    is_medium = min(a.shape[-2:]) <= largest_size(dtype, a.device.kind)
    return is_medium and limits.fits_launch(a.device, nbytes=_matrix_bytes(a, dtype, full))


@primitive
def singular_factors(a: Array, dtype: k.DType, full: bool, compute_uv: bool) -> SVDOutputs:
    *batch, height, width = a.shape
    a, short, device = converted(a, dtype), min(height, width), a.device
    u = empty((*batch, height, height if full else short), dtype, device) if compute_uv else None
    vt = empty((*batch, width if full else short, width), dtype, device) if compute_uv else None
    values, failed = empty((*batch, short), dtype, device), empty(batch, k.bool_, device)
    out, factors = SVDOutputs(u, values, vt, failed), [factor for factor in (u, vt) if factor is not None]
    if not a.size:
        fill(failed, False)
        for factor in factors:
            copy_into(factor, eye(factor.shape[-2], factor.shape[-1], dtype=dtype, device=device))
    elif not has_kernels(a, dtype, full):
        call_library(library.svd, a, failed, values, *factors)
    else:
        is_per_lane = any_per_lane.fits_svd(a, full)
        stack, run = (
            (stacked_in_either_order(a), any_per_lane.svd) if is_per_lane else (stacked(a), _launch_svd)
        )
        work = _WORK_PER_CUBE * height * width * short
        for chunk in launch_chunks(stack, _matrix_bytes(a, dtype, full), work):
            run(stack[chunk], out.sliced(chunk), full)
    return out


def _launch_svd(a: Array, out: SVDOutputs, full: bool) -> None:
    """On a GPU, a medium matrix is transposed if wide, reduced by QR until square, and then given to Jacobi."""
    count, height, width = a.shape

    def scratch(rows: int, columns: int) -> Array | None:
        return None if out.u is None else empty((count, rows, columns), a.dtype, a.device)

    if any_per_lane.fits_svd(a, full):
        any_per_lane.svd(a, out, full)
    elif not a.device.target.is_gpu:
        cpu_per_lane_loops.svd(a, out, full)
    elif height < width:
        inner = out._replace(u=scratch(width, width if full else height), vt=scratch(height, height))
        _launch_svd(contiguous(transposed(a)), inner, full)
        for target, source in (out.u, inner.vt), (out.vt, inner.u):
            if target is not None and source is not None:
                copy_into(target, transposed(source))
    elif height > width:
        qr = TiledQR(a, keep_q=out.u is not None)
        rows = qr.r.shape[1]
        inner = out._replace(u=scratch(rows, rows if full else width))
        _launch_svd(qr.r, inner, full)
        if out.u is not None and inner.u is not None:
            qr.apply_q(inner.u, out.u)
    else:
        inner = out._replace(u=scratch(height, width))
        jacobi(a, inner)
        if out.u is not None and inner.u is not None:
            orthonormalise(inner.u, out.u)


__getattr__ = old_pickles.forwarding(__name__, "tensight.linalg", "svd", "svd_ex")
