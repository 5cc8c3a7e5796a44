"""`eigh`, `qr` and `cholesky`: their result types, and the choice of kernels for a shape and a device."""

from collections.abc import Callable
from functools import partial
from typing import Any, Generic, NamedTuple

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.copy import copy_into, fill
from tensight.array import Array, call_library, empty
from tensight.array.typing import ArrayT
from tensight.graph import primitive
from tensight.ops.linalg.batches import converted, launch_chunks, stacked, transposed
from tensight.ops.linalg.kernels import any_per_group, any_per_lane, library
from tensight.ops.linalg.kernels.matrix_group import capacity_for
from tensight.ops.shape.creation import eye

Launcher = Callable[..., None]

_EIGH_WORK_PER_CUBE = 64  # multiply-adds: about ten Jacobi sweeps of six


class EighResult(NamedTuple, Generic[ArrayT]):
    """The result of `eigh`. The eigenvalues ascend, and the eigenvectors are the columns."""

    eigenvalues: ArrayT
    eigenvectors: ArrayT


class FlaggedEigh(NamedTuple, Generic[ArrayT]):
    """The result of `eigh_ex`."""

    eigenvalues: ArrayT
    eigenvectors: ArrayT
    failed: ArrayT
    """For each matrix, whether it is not finite or did not converge, so that its results mean nothing."""


class QRResult(NamedTuple, Generic[ArrayT]):
    """The result of `qr`: `a == Q @ R`."""

    Q: ArrayT
    R: ArrayT


def _per_group(launcher: Launcher, capacity: int | None) -> Launcher | None:
    return None if capacity is None else partial(launcher, capacity=capacity)


def eigh_launcher(a: Array, dtype: k.DType, vectors: bool) -> Launcher | None:
    """What launches our kernel for these matrices, or None if they go to LAPACK or cuSOLVER."""
    if any_per_lane.fits_eigh(a.shape[-1], dtype):
        return any_per_lane.eigh
    return _per_group(any_per_group.eigh, capacity_for(a, dtype, a.shape[-1], 1 + vectors))


def qr_launcher(a: Array, dtype: k.DType, mode: str) -> Launcher | None:
    """As `eigh_launcher`."""
    if any_per_lane.fits_svd(a, mode == "complete"):
        return any_per_lane.qr
    width = symbolic.max(*a.shape[-2:]) if mode == "complete" else a.shape[-1]
    return _per_group(any_per_group.qr, capacity_for(a, dtype, width, 1 + (mode != "r")))


def cholesky_launcher(a: Array, dtype: k.DType) -> Launcher | None:
    """As `eigh_launcher`."""
    if any_per_lane.fits_system(a.shape[-1], dtype):
        return any_per_lane.cholesky
    return _per_group(any_per_group.cholesky, capacity_for(a, dtype, a.shape[-1], 1))


def _launch_in_chunks(
    launcher: Launcher, a: Array, outputs: Any, width: int, work: int, *options: Any
) -> None:
    """Call `launcher(a, *outputs, *options)` on stacks that fit a launch. No matrix is wider than `width`.

    `work` counts the multiply-adds for each entry of such a matrix.
    """
    stack, entries = stacked(a), a.shape[-2] * width
    stacks = [None if out is None else stacked(out, out.ndim - a.ndim + 2) for out in outputs]
    for chunk in launch_chunks(stack, entries * a.dtype.itemsize, entries * work):
        launcher(stack[chunk], *(None if out is None else out[chunk] for out in stacks), *options)


@primitive
def eigen_factors(a: Array, dtype: k.DType, upper: bool, vectors: bool) -> tuple[Array, Array | None, Array]:
    """The eigenvalues, the eigenvectors if wanted, and the failure mask."""
    a, size = converted(a, dtype), a.shape[-1]
    values, failed = empty(a.shape[:-1], dtype, a.device), empty(a.shape[:-2], k.bool_, a.device)
    out = values, empty(a.shape, dtype, a.device) if vectors else None, failed
    if not a.size:
        fill(failed, False)
    elif launcher := eigh_launcher(a, dtype, vectors):
        _launch_in_chunks(launcher, a, out, size, _EIGH_WORK_PER_CUBE * size, upper)
    else:
        results = [array for array in out[:2] if array is not None]
        call_library(library.eigh, transposed(a) if upper else a, failed, *results)
    return out


@primitive
def qr_factors(a: Array, dtype: k.DType, mode: str) -> tuple[Array | None, Array]:
    *batch, height, width = a.shape
    a, inner = converted(a, dtype), height if mode == "complete" else symbolic.min(height, width)
    q = None if mode == "r" else empty((*batch, height, inner), dtype, a.device)
    r = empty((*batch, inner, width), dtype, a.device)
    if not a.size:
        if q is not None:
            copy_into(q, eye(height, inner, dtype=dtype, device=a.device))
    elif launcher := qr_launcher(a, dtype, mode):
        _launch_in_chunks(launcher, a, (q, r), symbolic.max(width, inner), 4 * inner)
    else:
        call_library(library.qr, a, r, *([] if q is None else [q]))
    return q, r


@primitive
def cholesky_factors(a: Array, dtype: k.DType, upper: bool) -> tuple[Array, Array]:
    """The factors and the failure mask."""
    a, size = converted(a, dtype), a.shape[-1]
    factor, failed = empty(a.shape, dtype, a.device), empty(a.shape[:-2], k.bool_, a.device)
    if not a.size:
        fill(failed, False)
    elif launcher := cholesky_launcher(a, dtype):
        _launch_in_chunks(launcher, a, (factor, failed), size, size, upper)
    else:
        call_library(library.cholesky, *(transposed(x) if upper else x for x in (a, factor)), failed)
    return factor, failed
