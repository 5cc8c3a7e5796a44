"""Large matrices, by LAPACK or cuSOLVER. These functions take NumPy or CuPy arrays and fill the results."""

import sys
from contextlib import suppress
from typing import Any

import numpy as np

_LARGEST_BATCHED_GRAM = 200  # past this order, cuSOLVER finds eigenvectors sooner one matrix at a time
_WELL_CONDITIONED = 1e-4  # above this, the squares keep enough digits for U to be orthonormal without a QR


def _module(array: Any) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules["cupy"]


def _finite(stack: Any) -> Any:
    # In two steps, because CuPy gives each result of a reduction only one block.
    return _module(stack).isfinite(stack).all(axis=-1).all(axis=-1)


def _swapped(stack: Any) -> Any:
    return stack.swapaxes(-1, -2)


def svd_by_gram(a: Any, full: bool, vectors: bool) -> tuple[Any, ...]:
    """The values, and U and V transposed if wanted, of float32 matrices, through eigenvectors in float64.

    Squaring a matrix halves the digits of its small singular values, and half of float64's are more than
    float32 has. The libraries find eigenvectors sooner than an SVD, and NumPy would work in float64 anyway.
    """
    xp, wide = _module(a), a.shape[-2] < a.shape[-1]
    tall = (_swapped(a) if wide else a).astype(np.float64)
    gram = _swapped(tall) @ tall
    squares, v = xp.linalg.eigh(gram) if vectors else (xp.linalg.eigvalsh(gram), None)
    values = xp.sqrt(xp.maximum(squares[..., ::-1], 0))
    if v is None:
        return (values,)
    v = v[..., ::-1]
    if xp is np and not full and (values[..., -1] > _WELL_CONDITIONED * values[..., 0]).all():
        u = tall @ (v / values[..., None, :])
    else:
        u, r = xp.linalg.qr(tall @ v, "complete" if full else "reduced")
        u[..., : v.shape[-1]] *= xp.copysign(1, r.diagonal(0, -2, -1))[..., None, :]
    return (values, v, _swapped(u)) if wide else (values, u, _swapped(v))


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

    def factorise(stack: Any) -> tuple[Any, ...]:
        if a.dtype == np.float32:
            return svd_by_gram(stack, full, bool(vectors))
        if not vectors:
            return (xp.linalg.svd(stack, compute_uv=False),)
        u, found, vt = xp.linalg.svd(stack, full_matrices=full)
        return found, u, vt

    failed[...] = ~_finite(a)
    apart = xp is not np and values.shape[-1] > _LARGEST_BATCHED_GRAM
    with np.errstate(over="ignore"):  # LAPACK may never return from a matrix that is not finite
        _each(factorise, failed, [xp.where(failed[..., None, None], 0, a)], [values, *vectors], apart)


def solve(a: Any, x: Any, failed: Any, b: Any = None) -> None:
    """No `b` stands for the identity."""
    xp = _module(a)
    if xp is np:
        failed[...] = False
        function, inputs = (np.linalg.inv, [a]) if b is None else (np.linalg.solve, [a, b])
        with np.errstate(over="ignore"):
            _each(lambda *stacks: (function(*stacks),), failed, inputs, [x])
        return
    if b is None:
        # CuPy's own inverse solves the transposed system, which leaves `a @ x` further from the identity.
        x[...] = xp.linalg.solve(a, xp.broadcast_to(xp.eye(a.shape[-1], dtype=a.dtype), a.shape))
    else:
        x[...] = xp.linalg.solve(a, b)
    # CuPy keeps the status to itself, but a zero pivot shows in the result.
    failed[...] = ~_finite(x) & _finite(a) & (b is None or _finite(b))


def det(a: Any, out: Any) -> None:
    with np.errstate(all="ignore"):
        out[...] = _module(a).linalg.det(a)
