"""The SVD of large NumPy or CuPy matrices from symmetric eigenvectors, which their libraries find much sooner."""

import sys
from typing import Any

import numpy as np

_SAFE_LENGTH = 1e100  # of a column, whose square then neither overflows nor vanishes
_WELL_CONDITIONED = 1e-4  # above this, the squares keep enough digits for U to be orthonormal without a QR


def module_of(array: Any) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules["cupy"]


def _swapped(stack: Any) -> Any:
    return stack.swapaxes(-1, -2)


def _by_gram(tall: Any, vectors: bool) -> tuple[Any, Any]:
    """The values and V, from the Gram matrix. Squaring halves the digits of the small values, and half of
    float64's are more than float32 has.
    """
    xp, gram = module_of(tall), _swapped(tall) @ tall
    squares, v = xp.linalg.eigh(gram) if vectors else (xp.linalg.eigvalsh(gram), None)
    return xp.sqrt(xp.maximum(squares[..., ::-1], 0)), None if v is None else v[..., ::-1]


def _by_doubling(tall: Any, vectors: bool) -> tuple[Any, Any]:
    """The values and V of one matrix, to all digits. The eigenvalues of [[0, A'], [A, 0]] are A's singular values
    and their negatives, and the eigenvectors hold V above U.
    """
    xp, size = module_of(tall), tall.shape[1]
    doubled = xp.zeros((2 * size, 2 * size))
    doubled[size:, :size] = xp.linalg.qr(tall, "r") if len(tall) > size else tall
    values, both = xp.linalg.eigh(doubled) if vectors else (xp.linalg.eigvalsh(doubled), None)
    # Near zero, the vectors of a value and of its negative mix, and their halves are no longer orthogonal.
    v = None if both is None else xp.linalg.qr(both[:size, : size - 1 : -1])[0]
    return xp.maximum(values[: size - 1 : -1], 0), v


def svd_by_eigenvectors(a: Any, full: bool, vectors: bool) -> tuple[Any, ...]:
    """The values, and U and V transposed if wanted, of float32 matrices or of one float64 matrix.

    cuSOLVER finds eigenvectors several times as fast as an SVD, and NumPy would work in float64 anyway.
    """
    xp, wide = module_of(a), a.shape[-2] < a.shape[-1]
    tall = (_swapped(a) if wide else a).astype(np.float64)
    if a.dtype == np.float32:
        values, v = _by_gram(tall, vectors)
    else:
        exponent = xp.frexp(abs(tall).max(axis=-1).max())[1]  # so that no square overflows or vanishes
        values, v = _by_doubling(tall := xp.ldexp(tall, -exponent), vectors)
        values = xp.ldexp(values, exponent)
    if v is None:
        return (values,)
    may_skip_qr = xp is np and a.dtype == np.float32 and not full  # a GPU would have to be waited for
    if may_skip_qr and (values[..., -1] > _WELL_CONDITIONED * values[..., 0]).all():
        u = tall @ (v / values[..., None, :])
    else:
        u, r = xp.linalg.qr(tall @ v, "complete" if full else "reduced")
        u[..., : v.shape[-1]] *= xp.copysign(1, r.diagonal(0, -2, -1))[..., None, :]
    return (values, v, _swapped(u)) if wide else (values, u, _swapped(v))


def svd_by_refinement(tall: Any) -> tuple[Any, Any, Any] | None:
    """The values, U and V of one float64 matrix, from its Gram matrix and a sweep of rotations that restores the lost
    digits. None unless they are so small that all can be made at once, which takes distinct values, not near zero.
    """
    gram, eps = tall.T @ tall, np.finfo(float).eps
    try:  # a cheap look at the scale and the condition first
        pivots = np.linalg.cholesky(gram).diagonal()
    except np.linalg.LinAlgError:
        return None
    if not 1 / _SAFE_LENGTH < _WELL_CONDITIONED * np.sqrt(gram.max()) < pivots.min() < _SAFE_LENGTH:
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
