"""The SVD of large NumPy or CuPy matrices from a symmetric eigenproblem, which their libraries solve much sooner."""

import sys
from typing import Any

import numpy as np

_SAFE_NORM = 1e100  # between this and its reciprocal, a column norm's square neither overflows nor underflows
# If the smallest singular value over the largest is above this, their squares keep enough digits for U to be
# orthonormal without a QR.
_WELL_CONDITIONED = 1e-4


def array_module(array: Any) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules["cupy"]


def _transposed(stack: Any) -> Any:
    return stack.swapaxes(-1, -2)


def _by_gram_matrix(tall: Any, compute_uv: bool) -> tuple[Any, Any]:
    """The values and V, from the Gram matrix A'A. Squaring halves the digits of the small values, and half of
    float64's are more than float32 has.
    """
    xp, gram = array_module(tall), _transposed(tall) @ tall
    squares, v = xp.linalg.eigh(gram) if compute_uv else (xp.linalg.eigvalsh(gram), None)
    return xp.sqrt(xp.maximum(squares[..., ::-1], 0)), None if v is None else v[..., ::-1]


def _by_augmented_matrix(tall: Any, compute_uv: bool) -> tuple[Any, Any]:
    """The values and V of one matrix, to all digits. The eigenvalues of [[0, A'], [A, 0]] are A's singular values
    and their negatives, and the eigenvectors hold V above U.
    """
    xp, size = array_module(tall), tall.shape[1]
    augmented = xp.zeros((2 * size, 2 * size))
    augmented[size:, :size] = xp.linalg.qr(tall, "r") if len(tall) > size else tall
    values, v_and_u = xp.linalg.eigh(augmented) if compute_uv else (xp.linalg.eigvalsh(augmented), None)
    # Near zero, the vectors of a value and of its negative mix, and their halves are no longer orthogonal.
    v = None if v_and_u is None else xp.linalg.qr(v_and_u[:size, : size - 1 : -1])[0]
    return xp.maximum(values[: size - 1 : -1], 0), v


def svd_by_eigenvectors(a: Any, full: bool, compute_uv: bool) -> tuple[Any, ...]:
    """S, and U and Vh if wanted, of float32 matrices or of one float64 matrix.

    cuSOLVER finds eigenvectors several times as fast as an SVD, and NumPy would work in float64 anyway.
    """
    xp, wide = array_module(a), a.shape[-2] < a.shape[-1]
    tall = (_transposed(a) if wide else a).astype(np.float64)
    if a.dtype == np.float32:
        values, v = _by_gram_matrix(tall, compute_uv)
    else:
        exponent = xp.frexp(abs(tall).max(axis=-1).max())[1]  # so that no square overflows or underflows
        values, v = _by_augmented_matrix(tall := xp.ldexp(tall, -exponent), compute_uv)
        values = xp.ldexp(values, exponent)
    if v is None:
        return (values,)
    may_skip_qr = xp is np and a.dtype == np.float32 and not full  # on a GPU, the test would synchronise
    if may_skip_qr and (values[..., -1] > _WELL_CONDITIONED * values[..., 0]).all():
        u = tall @ (v / values[..., None, :])
    else:
        u, r = xp.linalg.qr(tall @ v, "complete" if full else "reduced")
        u[..., : v.shape[-1]] *= xp.copysign(1, r.diagonal(0, -2, -1))[..., None, :]
    return (values, v, _transposed(u)) if wide else (values, u, _transposed(v))


def svd_by_refinement(tall: Any) -> tuple[Any, Any, Any] | None:
    """S, U and V of one float64 matrix, from its Gram matrix and one Jacobi sweep that restores the lost digits.

    The sweep's rotations are applied all at once, to first order, as one matrix product. Returns None unless their
    angles are small enough for that, which takes singular values that are distinct and not near zero.
    """
    gram, eps = tall.T @ tall, np.finfo(float).eps
    try:  # a cheap look at the scale and the condition first
        pivots = np.linalg.cholesky(gram).diagonal()
    except np.linalg.LinAlgError:
        return None
    if not 1 / _SAFE_NORM < _WELL_CONDITIONED * np.sqrt(gram.max()) < pivots.min() < _SAFE_NORM:
        return None
    v = np.linalg.eigh(gram)[1][:, ::-1].copy()
    u = tall @ v
    angles = np.matmul(u.T, u, out=gram)
    squares = angles.diagonal().copy()
    angles /= squares - squares[:, None]
    np.fill_diagonal(angles, 0)
    if not (squares @ angles**2 @ (1 / squares) <= eps and (np.diff(squares) < 0).all()):
        return None
    values = np.sqrt(squares)
    np.fill_diagonal(angles, 1)
    return values, u @ (angles / values), v @ angles
