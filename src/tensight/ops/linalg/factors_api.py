"""The public functions `eigh`, `eigvalsh`, `qr` and `cholesky`, and their checks."""

from typing import Any, Literal, overload

from tensight.array import operands
from tensight.array.docstrings import as_in_numpy
from tensight.array.typing import ArrayT, HostData
from tensight.graph import differentiable, operation
from tensight.ops.linalg import factors
from tensight.ops.linalg.arguments import check_matrices, needs_host, run, working_dtype
from tensight.ops.linalg.factors import EighResult, FlaggedEigh, QRResult
from tensight.ops.linalg.failures import raise_if_failed, restore_with_mask
from tensight.ops.linalg.systems import FlaggedSolution

_NOT_CONVERGED = "is not finite, or did not converge"


@as_in_numpy
@differentiable
def eigh(a: ArrayT | HostData, UPLO: str = "L") -> EighResult[ArrayT]:
    """The ascending eigenvalues and the eigenvectors of each symmetric matrix, of which one triangle is read.

    It raises `LinAlgError` if that holds NaN or infinity. Finding out waits for the device; `eigh_ex` does not.

    >>> ts.linalg.eigh([[2.0, 1.0], [1.0, 2.0]]).eigenvalues
    array([1., 3.])
    """
    values, vectors, *masks = _eigh("eigh", a, UPLO)
    raise_if_failed("eigh", _NOT_CONVERGED, *masks)
    return EighResult(values, vectors)


@differentiable
def eigh_ex(a: ArrayT | HostData, UPLO: str = "L") -> FlaggedEigh[ArrayT]:
    """`eigh` with a mask in place of the error. It does not wait for the device, so it works under `ts.compile`.

    Args:
        a, UPLO: As for `eigh`.

    Returns:
        `(eigenvalues, eigenvectors, failed)`, where `failed` has a boolean for each matrix.

    >>> ts.linalg.eigh_ex([[[1.0]], [[float("inf")]]]).failed
    array([False,  True])
    """
    return FlaggedEigh(*_eigh("eigh_ex", a, UPLO))


@as_in_numpy
@differentiable
def eigvalsh(a: ArrayT | HostData, UPLO: str = "L") -> ArrayT:
    """The eigenvalues alone of `eigh`. It raises as that does.

    >>> ts.linalg.eigvalsh([[2.0, 1.0], [1.0, 2.0]])
    array([1., 3.])
    """
    values: ArrayT
    values, *masks = _eigh("eigvalsh", a, UPLO)
    raise_if_failed("eigvalsh", _NOT_CONVERGED, *masks, flagged="eigh_ex")
    return values


@overload
def qr(a: ArrayT | HostData, mode: Literal["reduced", "complete"] = "reduced") -> QRResult[ArrayT]: ...
@overload
def qr(a: ArrayT | HostData, mode: Literal["r"]) -> ArrayT: ...


@as_in_numpy
@differentiable
def qr(a: ArrayT | HostData, mode: str = "reduced") -> QRResult[ArrayT] | ArrayT:
    """Each matrix as an orthonormal Q times an upper triangular R, with LAPACK's signs.

    `mode` is "reduced", "complete" or "r". The factors of a matrix that holds NaN or infinity are NaN.

    >>> ts.linalg.qr([[3.0, 0.0], [4.0, 5.0]]).R
    array([[-5., -4.],
           [ 0.,  3.]])
    """
    results = _qr(a, mode)
    return results[0] if mode == "r" else QRResult(*results)


@as_in_numpy
@differentiable
def cholesky(a: ArrayT | HostData, /, *, upper: bool = False) -> ArrayT:
    """The lower triangular L with `L @ L.mT == a`, or with `upper` its transpose. Only that triangle is read.

    It raises `LinAlgError` unless every matrix is positive definite and finite. Finding out waits for the device;
    `cholesky_ex` does not.

    >>> ts.linalg.cholesky([[4.0, 2.0], [2.0, 10.0]])
    array([[2., 0.],
           [1., 3.]])
    """
    result: ArrayT
    result, *masks = _cholesky("cholesky", a, bool(upper))
    raise_if_failed("cholesky", "is not positive definite", *masks)
    return result


@differentiable
def cholesky_ex(a: ArrayT | HostData, /, *, upper: bool = False) -> FlaggedSolution[ArrayT]:
    """`cholesky` with a mask in place of the error, so that it works under `ts.compile`.

    Args:
        a, upper: As for `cholesky`.

    Returns:
        `(result, failed)`: the factors, and for each matrix whether it is not positive definite.

    >>> ts.linalg.cholesky_ex([[[4.0]], [[-1.0]]]).failed
    array([False,  True])
    """
    return FlaggedSolution(*_cholesky("cholesky_ex", a, bool(upper)))


@operation
def _eigh(name: str, given: Any, triangle: str) -> tuple[Any, ...]:
    """The values, the vectors unless for `eigvalsh`, and the failure mask. See `restore_with_mask`."""
    (a,), restore = operands(name, given)
    if triangle not in ("L", "U", "l", "u"):
        raise ValueError(f"{name}: UPLO must be 'L' or 'U', not {triangle!r}")
    check_matrices(name, a, square=True)
    dtype, vectors = working_dtype(name, a=a), name != "eigvalsh"
    on_host = needs_host(a, factors.eigh_launcher, dtype, vectors)
    results = run(factors.eigen_factors, on_host, a, dtype, triangle in "Uu", vectors)
    return restore_with_mask(results, restore, raises=name != "eigh_ex")


@operation
def _qr(given: Any, mode: str) -> tuple[Any, ...]:
    (a,), restore = operands("qr", given)
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"qr: mode must be 'reduced', 'complete' or 'r', not {mode!r}")
    check_matrices("qr", a, square=False)
    dtype = working_dtype("qr", a=a)
    on_host = needs_host(a, factors.qr_launcher, dtype, mode)
    return tuple(map(restore, run(factors.qr_factors, on_host, a, dtype, mode)))


@operation
def _cholesky(name: str, given: Any, upper: bool) -> tuple[Any, ...]:
    (a,), restore = operands(name, given)
    check_matrices(name, a, square=True)
    dtype = working_dtype(name, a=a)
    results = run(factors.cholesky_factors, needs_host(a, factors.cholesky_launcher, dtype), a, dtype, upper)
    return restore_with_mask(results, restore, raises=name == "cholesky")
