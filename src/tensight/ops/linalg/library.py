"""Large matrices, by LAPACK or cuSOLVER. These functions take NumPy or CuPy arrays and fill the results."""

import sys
from contextlib import suppress
from typing import Any

import numpy as np

_LARGEST_BATCHED_GRAM = 200  # past this order, cuSOLVER finds eigenvectors sooner one matrix at a time
_FEWEST_BATCHED = 8
_FEWEST_GRAM_ENTRIES = 900  # below this, the extra calls take longer than they save
_FEWEST_REFINED = 48  # values
_SAFE_LENGTH = 1e100  # of a column, whose square then neither overflows nor vanishes
_WELL_CONDITIONED = 1e-4  # above this, the squares keep enough digits for U to be orthonormal without a QR


def _module(array: Any) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules["cupy"]


def _finite(stack: Any) -> Any:
    if isinstance(stack, np.ndarray):
        return np.isfinite(stack).all((-2, -1))
    # In two steps, because CuPy gives each result of a reduction only one block.
    return _module(stack).isfinite(stack).all(axis=-1).all(axis=-1)


def _swapped(stack: Any) -> Any:
    return stack.swapaxes(-1, -2)


def _by_gram(tall: Any, vectors: bool) -> tuple[Any, Any]:
    """The values and V, from the Gram matrix. Squaring halves the digits of the small values, and half of
    float64's are more than float32 has.
    """
    xp, gram = _module(tall), _swapped(tall) @ tall
    squares, v = xp.linalg.eigh(gram) if vectors else (xp.linalg.eigvalsh(gram), None)
    return xp.sqrt(xp.maximum(squares[..., ::-1], 0)), None if v is None else v[..., ::-1]


def _by_doubling(tall: Any, vectors: bool) -> tuple[Any, Any]:
    """The values and V of one matrix, to all digits. The eigenvalues of [[0, A'], [A, 0]] are A's singular values
    and their negatives, and the eigenvectors hold V above U.
    """
    xp, size = _module(tall), tall.shape[1]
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
    xp, wide = _module(a), a.shape[-2] < a.shape[-1]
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


def _by_refinement(tall: Any) -> tuple[Any, Any, Any] | None:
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


def _may_refine(a: Any, full: bool) -> bool:
    return a.dtype == np.float64 and not full and min(a.shape[-2:]) >= _FEWEST_REFINED


def _by_lapack(a: Any, full: bool, vectors: bool) -> tuple[Any, ...]:
    if not vectors:
        return (np.linalg.svd(a, compute_uv=False),)
    wide = a.shape[-2] < a.shape[-1]
    if _may_refine(a, full) and (found := _by_refinement(a.T if wide else a)):
        values, u, v = found
        return (values, v, u.T) if wide else (values, u, v.T)
    u, values, vt = np.linalg.svd(a, full_matrices=full)
    return values, u, vt


def _each(function: Any, failed: Any, inputs: list[Any], outputs: list[Any], apart: bool = False) -> None:
    """Fill the outputs from a NumPy function that raises for a whole stack, and mark the items at fault."""

    def fill(index: Any) -> None:
        for output, result in zip(outputs, function(*(stack[index] for stack in inputs)), strict=True):
            output[index] = result

    if not apart:
        with suppress(np.linalg.LinAlgError):
            fill(...)
            return
    for index in np.ndindex(failed.shape):
        try:
            fill(index)
        except np.linalg.LinAlgError:
            failed[index] = True


def svd(a: Any, failed: Any, values: Any, *vectors: Any) -> None:
    """`vectors` are U and V transposed, or nothing."""
    xp = _module(a)
    full = any(factor.shape[-1] == factor.shape[-2] > values.shape[-1] for factor in vectors)

    if xp is not np:
        route, apart = (
            svd_by_eigenvectors,
            a.dtype == np.float64
            or values.shape[-1] > _LARGEST_BATCHED_GRAM
            or failed.size < _FEWEST_BATCHED,
        )
    elif a.dtype == np.float32 and a.size >= _FEWEST_GRAM_ENTRIES:
        route, apart = svd_by_eigenvectors, False
    else:
        route, apart = _by_lapack, _may_refine(a, full)
    failed[...] = ~_finite(a)
    if xp is not np or np.count_nonzero(failed):  # LAPACK may never return from a matrix that is not finite
        a = xp.where(failed[..., None, None], 0, a)
    with np.errstate(all="ignore"):
        _each(lambda stack: route(stack, full, bool(vectors)), failed, [a], [values, *vectors], apart)


def solve(a: Any, x: Any, failed: Any, b: Any = None) -> None:
    """By LAPACK. No `b` stands for the identity."""
    failed[...] = False
    function, inputs = (np.linalg.inv, [a]) if b is None else (np.linalg.solve, [a, b])
    with np.errstate(over="ignore"):
        _each(lambda *stacks: (function(*stacks),), failed, inputs, [x])


def det(a: Any, out: Any) -> None:
    with np.errstate(all="ignore"):
        out[...] = _module(a).linalg.det(a)
