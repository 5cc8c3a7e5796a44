"""What follows from the SVD and a cutoff for its values: the pseudo-inverse, the rank and least squares."""

import math
from types import EllipsisType
from typing import Generic, NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

from tensight.array import Array, asarray
from tensight.array.docstrings import as_in_numpy
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.graph import differentiable
from tensight.ops.elementwise.api import where
from tensight.ops.identity import with_rule
from tensight.ops.linalg.api import checked_svd, flagged_svd
from tensight.ops.linalg.arguments import check_matrices, working_dtype
from tensight.ops.linalg.batches import converted
from tensight.ops.reduction.api import reduced
from tensight.ops.shape.creation import zeros
from tensight.routines.base import arrays, routine

_PINV_CUTOFF = 1e-15


class LstsqResult(NamedTuple, Generic[ArrayT]):
    """The result of `lstsq`."""

    x: ArrayT
    residuals: ArrayT
    """The sum of squares for each column of `b`. Empty unless `a` is tall and of full rank."""
    rank: ArrayT
    s: ArrayT
    """The singular values of `a`."""


def _rounding_cutoff(a: Array, values: Array) -> float:
    """The singular value, relative to the largest, under which one may be rounding alone."""
    return max(a.shape[-2:]) * float(np.finfo(values.dtype).eps)


def _is_kept(values: Array, cutoff: ArrayLike, relative: bool = True) -> Array:
    """Whether each singular value is above a cutoff: a number, or one for each matrix."""
    if not isinstance(cutoff, int | float):
        cutoff = asarray(cutoff, values.dtype, device=values.device)[..., None]
    kept: Array = values > (values[..., :1] * cutoff if relative else cutoff)
    return kept


@as_in_numpy
@routine
def pinv(
    a: ArrayT | HostData,
    rcond: ArrayLike | None = None,
    hermitian: bool = False,
    *,
    rtol: ArrayLike | EllipsisType | None = ...,
) -> ArrayT:
    """The pseudo-inverse of each matrix. That of a matrix which holds NaN or infinity is NaN.

    Singular values up to `rcond` (or `rtol`) times the largest count as zero. The default is NumPy's 1e-15, which is
    too small for float32; `rtol=None` means the longer side times the dtype's epsilon. `hermitian` changes nothing.

    >>> ts.linalg.pinv([[2.0, 0.0, 0.0], [0.0, 4.0, 0.0]]).diagonal()
    array([0.5 , 0.25])
    """
    (matrices,), restore = arrays("pinv", a)
    if rcond is not None and rtol is not ...:
        raise ValueError("pinv: give rcond or rtol, not both")
    u, values, vh, failed = flagged_svd("pinv", matrices, False, True, False)
    is_exact = rcond is None and (rtol is ... or rtol is None)  # then only rounding is cut off
    if rcond is None:
        rcond = _PINV_CUTOFF if rtol is ... else _rounding_cutoff(matrices, values) if rtol is None else rtol
    inverses = where(failed[..., None], math.nan, where(_is_kept(values, rcond), 1 / values, 0))
    result = (vh.mT * inverses[..., None, :]) @ u.mT
    return restore(with_rule("pinv", result, matrices) if is_exact else result)


@as_in_numpy
@differentiable
def matrix_rank(
    A: ArrayT | HostData,
    tol: ArrayLike | None = None,
    hermitian: bool = False,
    *,
    rtol: ArrayLike | None = None,
) -> ArrayT:
    """How many singular values of each matrix are above `tol`, or above `rtol` times the largest.

    It raises as `svd` does. `hermitian` changes nothing.

    >>> ts.linalg.matrix_rank([[[1.0, 2.0], [2.0, 4.0]], [[1.0, 0.0], [0.0, 1.0]]])
    array([1, 2])
    """
    (a,), restore = arrays("matrix_rank", A)
    if tol is not None and rtol is not None:
        raise ValueError("matrix_rank: give tol or rtol, not both")
    if a.ndim < 2:
        return restore(reduced("sum", reduced("any", a, None), None))
    (values,) = checked_svd("matrix_rank", a, False, False)
    cutoff = tol if tol is not None else rtol if rtol is not None else _rounding_cutoff(a, values)
    return restore(reduced("sum", _is_kept(values, cutoff, relative=tol is None), -1))


@routine
def _solve_by_svd(
    a: Array, b: Array, u: Array, values: Array, vh: Array, cutoff: float | None
) -> tuple[Array, ...]:
    """The solution, the residuals' sums of squares, and the rank."""
    if is_exact := cutoff is None:  # found here, so that a new number of rows needs no new plan
        cutoff = _rounding_cutoff(a, values)
        cutoff = cutoff if cutoff < 1 else float(np.finfo(values.dtype).eps)
    kept = _is_kept(values, cutoff)
    x = vh.mT @ where(kept[:, None], (u.mT @ b) / values[:, None], 0)
    x = with_rule("lstsq", x, a, b) if is_exact else x
    errors = b - a @ x
    return x, reduced("sum", errors * errors, 0), reduced("sum", kept, None, False, np.dtype(np.int32))


@as_in_numpy
@differentiable
def lstsq(a: ArrayT | HostData, b: ArrayLike, rcond: float | None = None) -> LstsqResult[ArrayT]:
    """The shortest `x` that minimises the norm of `a @ x - b`, for one matrix `a`.

    The shape of `residuals` depends on the rank, so this waits for the device. `pinv(a) @ b` does not, and takes a
    batch.

    >>> ts.linalg.lstsq([[1.0, 0.0], [1.0, 1.0], [1.0, 2.0]], [1.0, 3.0, 5.0]).x
    array([1., 2.])
    """
    (matrix, rhs), restore = arrays("lstsq", a, b)
    check_matrices("lstsq", matrix, square=False)
    if matrix.ndim != 2 or rhs.ndim not in (1, 2) or rhs.shape[0] != matrix.shape[0]:
        raise LinAlgError(
            f"lstsq: a must have shape (m, n) and b (m,) or (m, r), but they have {matrix.shape} and {rhs.shape}"
        )
    dtype, (height, width) = working_dtype("lstsq", a=matrix, b=rhs), matrix.shape
    matrix, columns = converted(matrix, dtype), converted(rhs if rhs.ndim == 2 else rhs[:, None], dtype)
    u, values, vh = checked_svd("lstsq", matrix, False, True)
    cutoff = (
        rcond if rcond is None else float(rcond if 0 <= rcond < 1 else np.finfo(dtype).eps)
    )  # as in LAPACK
    x, residuals, rank = _solve_by_svd(matrix, columns, u, values, vh, cutoff)
    if height <= width or int(rank) < width:
        residuals = zeros(0, dtype, device=matrix.device)
    return LstsqResult(*map(restore, (x if rhs.ndim == 2 else x[:, 0], residuals, rank, values)))
