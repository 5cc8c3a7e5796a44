"""Large matrices, by LAPACK or cuSOLVER. These functions take NumPy or CuPy arrays and fill the results."""

from contextlib import suppress
from typing import Any

import numpy as np

from tensight.ops.linalg.kernels.library_eigenvectors import (
    array_module,
    svd_by_eigenvectors,
    svd_by_refinement,
)

_LARGEST_BATCHED_GRAM = 200  # past this size, cuSOLVER finds eigenvectors sooner one matrix at a time
_FEWEST_BATCHED = 8  # and so it does for fewer matrices than this
_FEWEST_GRAM_ENTRIES = 900  # below this, the Gram matrix's extra calls take longer than they save
_FEWEST_REFINED_VALUES = 48  # with fewer singular values, a float64 matrix goes straight to LAPACK


def _is_finite(stack: Any) -> Any:
    if isinstance(stack, np.ndarray):
        return np.isfinite(stack).all((-2, -1))
    # In two steps, because CuPy gives each result of a reduction only one thread block.
    return array_module(stack).isfinite(stack).all(axis=-1).all(axis=-1)


def _is_batched(values: Any, failed: Any) -> bool:
    """Whether cuSOLVER should get all the matrices of these outputs in one call."""
    return bool(values.shape[-1] <= _LARGEST_BATCHED_GRAM and failed.size >= _FEWEST_BATCHED)


def _may_refine(a: Any, full: bool) -> bool:
    return a.dtype == np.float64 and not full and min(a.shape[-2:]) >= _FEWEST_REFINED_VALUES


def _svd_by_lapack(a: Any, full: bool, compute_uv: bool) -> tuple[Any, ...]:
    """S, and U and Vh if wanted, by `svd_by_refinement` where it succeeds and otherwise by LAPACK's SVD."""
    if not compute_uv:
        return (np.linalg.svd(a, compute_uv=False),)
    wide = a.shape[-2] < a.shape[-1]
    if _may_refine(a, full) and (refined := svd_by_refinement(a.T if wide else a)):
        values, u, v = refined
        return (values, v, u.T) if wide else (values, u, v.T)
    u, values, vt = np.linalg.svd(a, full_matrices=full)
    return values, u, vt


def _fill_outputs(
    function: Any, failed: Any, inputs: list[Any], outputs: list[Any], one_by_one: bool = False
) -> None:
    """Fill the outputs from a NumPy function of stacks, and set `failed` for the matrices for which it raises.

    One bad matrix makes it raise for the whole stack, which is then redone a matrix at a time.
    """

    def fill(index: Any) -> None:
        for output, result in zip(outputs, function(*(stack[index] for stack in inputs)), strict=True):
            output[index] = result

    if not one_by_one:
        with suppress(np.linalg.LinAlgError):
            fill(...)
            return
    for index in np.ndindex(failed.shape):
        try:
            fill(index)
        except np.linalg.LinAlgError:
            failed[index] = True


def svd(a: Any, failed: Any, values: Any, *vectors: Any) -> None:
    """`vectors` are the outputs U and Vh, or nothing."""
    xp = array_module(a)
    full = any(factor.shape[-1] == factor.shape[-2] > values.shape[-1] for factor in vectors)
    if xp is not np:
        method, one_by_one = svd_by_eigenvectors, a.dtype == np.float64 or not _is_batched(values, failed)
    elif a.dtype == np.float32 and a.size >= _FEWEST_GRAM_ENTRIES:
        method, one_by_one = svd_by_eigenvectors, False
    else:
        method, one_by_one = _svd_by_lapack, _may_refine(a, full)
    failed[...] = ~_is_finite(a)
    if xp is not np or np.count_nonzero(failed):  # LAPACK may never return from a matrix that is not finite
        a = xp.where(failed[..., None, None], 0, a)
    with np.errstate(all="ignore"):
        _fill_outputs(
            lambda stack: method(stack, full, bool(vectors)), failed, [a], [values, *vectors], one_by_one
        )


def solve(a: Any, x: Any, failed: Any, b: Any = None) -> None:
    """Solve by LAPACK, or invert `a` if `b` is None."""
    failed[...] = False
    function, inputs = (np.linalg.inv, [a]) if b is None else (np.linalg.solve, [a, b])
    with np.errstate(over="ignore"):
        _fill_outputs(lambda *stacks: (function(*stacks),), failed, inputs, [x])


def det(a: Any, out: Any, logs: Any = None) -> None:
    with np.errstate(all="ignore"):
        if logs is None:
            out[...] = array_module(a).linalg.det(a)
        else:
            out[...], logs[...] = array_module(a).linalg.slogdet(a)


def _scaled(a: Any, largest: Any) -> tuple[Any, Any]:
    """`a` over the powers of two of `largest`, and their exponents. cuSOLVER does not scale as LAPACK does."""
    exponents = array_module(a).frexp(largest)[1]
    return array_module(a).ldexp(a, -exponents), exponents


def eigh(a: Any, failed: Any, values: Any, *vectors: Any) -> None:
    """Reads the lower triangles. `vectors` is the output for the eigenvectors, or nothing."""
    xp = array_module(a)

    def decompose(stack: Any) -> Any:
        if xp is np:
            return np.linalg.eigh(stack) if vectors else (np.linalg.eigvalsh(stack),)
        largest = abs(stack).max(axis=-1, keepdims=True).max(axis=-2, keepdims=True)
        stack, exponents = _scaled(stack.astype(np.float64), largest)
        found, *rest = xp.linalg.eigh(stack) if vectors else (xp.linalg.eigvalsh(stack),)
        return xp.ldexp(found, exponents[..., 0]), *rest

    failed[...] = ~_is_finite(a := xp.tril(a))
    a = xp.where(failed[..., None, None], 0, a)
    with np.errstate(all="ignore"):
        _fill_outputs(
            decompose, failed, [a], [values, *vectors], xp is not np and not _is_batched(values, failed)
        )


def qr(a: Any, r: Any, q: Any = None) -> None:
    xp, exponents = array_module(a), None
    mode = "r" if q is None else "complete" if q.shape[-1] > a.shape[-1] else "reduced"
    finite = _is_finite(a)[..., None, None]
    if xp is not np:
        a, exponents = _scaled(a, abs(a).max(axis=-2, keepdims=True))
    with np.errstate(all="ignore"):
        found = xp.linalg.qr(a, mode)
    upper = found if q is None else found[1]
    r[...] = xp.where(finite, upper if exponents is None else xp.ldexp(upper, exponents), np.nan)
    if q is not None:
        q[...] = xp.where(finite, found[0], np.nan)


def cholesky(a: Any, lower: Any, failed: Any) -> None:
    """By LAPACK. Reads the lower triangles."""
    failed[...] = False
    _fill_outputs(lambda stack: (np.linalg.cholesky(stack),), failed, [a], [lower])
    failed[...] = failed | ~np.isfinite(lower.diagonal(0, -2, -1)).all(axis=-1)
