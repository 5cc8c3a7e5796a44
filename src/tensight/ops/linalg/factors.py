"""`eigh`, `qr` and `cholesky`: their result types, and the choice of kernels for a shape and a device."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, NamedTuple

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.copy import contiguous, copy_into, fill, join
from tensight.array import Array, call_library, empty, limits
from tensight.array.typing import ArrayT
from tensight.graph import primitive
from tensight.ops.linalg.batches import converted, launch_chunks, stacked, transposed
from tensight.ops.linalg.kernels import any_per_group, any_per_lane, cuda_cusolver, library
from tensight.ops.linalg.kernels.gpu_householder import TiledQR, reflector_entries
from tensight.ops.linalg.kernels.matrix_group import capacity_for
from tensight.ops.shape.creation import eye

Launcher = Callable[..., None]

_EIGH_WORK_PER_CUBE = 64  # multiply-adds: about ten Jacobi sweeps of six
_TALLEST_PER_GROUP = 128
# Of a matrix, without and with eigenvectors. Past these LAPACK beats Jacobi, which does far more arithmetic.
_MOST_CPU_JACOBI_BYTES = 3 << 10, 10 << 10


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
    if (
        not a.device.target.is_gpu
        and a.shape[-2] * a.shape[-1] * dtype.itemsize > _MOST_CPU_JACOBI_BYTES[vectors]
    ):
        return None
    return _per_group(any_per_group.eigh, capacity_for(a, dtype, a.shape[-2], a.shape[-1], 1 + vectors))


def qr_launcher(a: Array, dtype: k.DType, mode: str) -> Launcher | None:
    """As `eigh_launcher`."""
    height, width = a.shape[-2:]
    if any_per_lane.fits_svd(a, mode == "complete"):
        return any_per_lane.qr
    widest = symbolic.max(height, width) if mode == "complete" else width
    capacity = capacity_for(a, dtype, height, widest, 1 + (mode != "r"))
    # A group has a thread for each column, which is too few for a tall matrix.
    if a.device.target.is_gpu and height > 2 * width and (height > _TALLEST_PER_GROUP or capacity is None):
        can_finish = capacity_for(a, dtype, 2 * width, 2 * width if mode == "complete" else width, 2)
        if can_finish and limits.fits_launch(a.device, nbytes=_qr_bytes(a, dtype, widest)):
            return partial(_launch_tall_qr, mode=mode)
    return _per_group(any_per_group.qr, capacity)


def _qr_bytes(a: Array, dtype: k.DType, widest: int) -> int:
    """The most bytes that one matrix takes in any input, output or scratch array."""
    height, width = a.shape[-2:]
    is_tiled = a.device.target.is_gpu and height > 2 * width
    scratch = reflector_entries(height, width, dtype) if is_tiled else 0
    size: int = symbolic.max(height * widest, scratch) * dtype.itemsize
    return size


def _launch_tall_qr(a: Array, q: Array | None, r: Array, mode: str) -> None:
    """Shorten the matrix by a level of TSQR, and factorise what is left.

    The top square is kept out of that level. R's signs depend only on that square and on the dot products of the
    columns below it, so they stay LAPACK's.
    """
    count, height, width = a.shape
    tiled = TiledQR(contiguous(a[:, width:]), keep_q=q is not None)
    shorter = join([a[:, :width], tiled.r], 1)
    rows = shorter.shape[1]
    inner = rows if mode == "complete" else width
    short_q = None if q is None else empty((count, rows, inner), a.dtype, a.device)
    short_r = empty((count, inner, width), a.dtype, a.device) if mode == "complete" else r
    launcher = qr_launcher(shorter, a.dtype, mode)
    assert launcher is not None
    launcher(shorter, short_q, short_r)
    if q is None or short_q is None:
        return
    below = empty((count, height - width, q.shape[2]), a.dtype, a.device)
    tiled.apply_q(contiguous(short_q[:, width:]), below)
    if mode == "complete":
        fill(q[:, :width], 0)
        fill(r, 0)
        copy_into(r[:, :inner], short_r)
    copy_into(q[:, :width, :inner], short_q[:, :width])
    copy_into(q[:, width:], below)


def cholesky_launcher(a: Array, dtype: k.DType) -> Launcher | None:
    """As `eigh_launcher`."""
    if any_per_lane.fits_system(a.shape[-1], dtype):
        return any_per_lane.cholesky
    return _per_group(any_per_group.cholesky, capacity_for(a, dtype, a.shape[-2], a.shape[-1], 1))


def _launch_in_chunks(
    launcher: Launcher,
    a: Array,
    outputs: Sequence[Array | None],
    matrix_bytes: int,
    work: int,
    *options: bool,
) -> None:
    """Call `launcher(a, *outputs, *options)` on stacks that fit a launch, given the cost of one matrix."""
    stack = stacked(a)
    stacks = [None if out is None else stacked(out, out.ndim - a.ndim + 2) for out in outputs]
    for chunk in launch_chunks(stack, matrix_bytes, work):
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
        _launch_in_chunks(
            launcher, a, out, size * size * dtype.itemsize, _EIGH_WORK_PER_CUBE * size**3, upper
        )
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
        widest = symbolic.max(width, inner)
        _launch_in_chunks(launcher, a, (q, r), _qr_bytes(a, dtype, widest), 4 * height * width * inner)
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
        _launch_in_chunks(launcher, a, (factor, failed), size * size * dtype.itemsize, size**3, upper)
    elif a.device.kind == "cuda":
        source, target = (x if upper else transposed(x) for x in (a, factor))
        cuda_cusolver.cholesky(source, target, failed)
    else:
        call_library(library.cholesky, *(transposed(x) if upper else x for x in (a, factor)), failed)
    return factor, failed
