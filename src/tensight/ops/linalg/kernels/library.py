"""Large matrices, by LAPACK or cuSOLVER. These functions take NumPy or CuPy arrays and fill the results."""

from contextlib import suppress
from typing import Any

import numpy as np

from tensight.ops.linalg.kernels.library_eigenvectors import module_of, svd_by_eigenvectors, svd_by_refinement

_LARGEST_BATCHED_GRAM = 200  # past this order, cuSOLVER finds eigenvectors sooner one matrix at a time
_FEWEST_BATCHED = 8  # and so it does for fewer matrices than this
_FEWEST_GRAM_ENTRIES = 900  # below this, the extra calls take longer than they save
_FEWEST_REFINED = 48  # values


def _finite(stack: Any) -> Any:
    if isinstance(stack, np.ndarray):
        return np.isfinite(stack).all((-2, -1))
    # In two steps, because CuPy gives each result of a reduction only one block.
    return module_of(stack).isfinite(stack).all(axis=-1).all(axis=-1)


def _may_refine(a: Any, full: bool) -> bool:
    return a.dtype == np.float64 and not full and min(a.shape[-2:]) >= _FEWEST_REFINED


def _by_lapack(a: Any, full: bool, vectors: bool) -> tuple[Any, ...]:
    if not vectors:
        return (np.linalg.svd(a, compute_uv=False),)
    wide = a.shape[-2] < a.shape[-1]
    if _may_refine(a, full) and (found := svd_by_refinement(a.T if wide else a)):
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
    xp = module_of(a)
    full = any(factor.shape[-1] == factor.shape[-2] > values.shape[-1] for factor in vectors)
    if xp is not np:
        is_batched = values.shape[-1] <= _LARGEST_BATCHED_GRAM and failed.size >= _FEWEST_BATCHED
        route, apart = svd_by_eigenvectors, a.dtype == np.float64 or not is_batched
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
        out[...] = module_of(a).linalg.det(a)
