"""The public functions of the SVD and of linear systems, and their checks."""

from typing import Any, Literal, overload

from tensight.array import Array, operands
from tensight.array.docstrings import as_in_numpy
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.graph import differentiable, operation
from tensight.ops.linalg import singular, systems
from tensight.ops.linalg.arguments import check_matrices, needs_host, run, working_dtype
from tensight.ops.linalg.failures import raise_if_failed, restore_with_mask
from tensight.ops.linalg.singular import FlaggedSVD, SVDResult
from tensight.ops.linalg.systems import FlaggedSolution, SlogdetResult


@overload
def svd(
    a: ArrayT | HostData,
    full_matrices: bool = True,
    compute_uv: Literal[True] = True,
    hermitian: bool = False,
) -> SVDResult[ArrayT]: ...
@overload
def svd(
    a: ArrayT | HostData, full_matrices: bool = True, *, compute_uv: Literal[False], hermitian: bool = False
) -> ArrayT: ...
@overload
def svd(
    a: ArrayT | HostData, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> SVDResult[ArrayT] | ArrayT: ...


@differentiable
def svd(
    a: ArrayT | HostData, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> SVDResult[ArrayT] | ArrayT:
    """The singular value decomposition of each matrix in `a`, as `numpy.linalg.svd` gives it.

    Args:
        a: Shape (..., m, n). float32 stays float32, and integers become float64.
        full_matrices: Make U m x m and Vh n x n, instead of m x k and k x n for k = min(m, n).
        compute_uv: If false, return only the singular values.
        hermitian: A promise that the matrices are symmetric. It changes nothing.

    Returns:
        `(U, S, Vh)`, or S alone without `compute_uv`. S has shape (..., k) and descends. U and Vh are orthonormal
        whatever the rank.

    Raises:
        LinAlgError: A matrix holds NaN or infinity. Finding out waits for the device; `svd_ex` does not.

    >>> ts.linalg.svd([[0.0, 2.0], [3.0, 0.0]]).S
    array([3., 2.])
    """
    results = checked_svd("svd", a, bool(full_matrices), bool(compute_uv))
    return SVDResult._make(results) if compute_uv else results[0]


def checked_svd(name: str, a: Any, full_matrices: bool, compute_uv: bool) -> tuple[Any, ...]:
    """U, S and Vh, or S alone, for an operation that raises in its own name if a matrix fails."""
    results, count = flagged_svd(name, a, full_matrices, compute_uv, True), 3 if compute_uv else 1
    raise_if_failed(name, "is not finite, or did not converge", *results[count:], flagged="svd_ex")
    return results[:count]


@differentiable
def svd_ex(
    a: ArrayT | HostData, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> FlaggedSVD[ArrayT]:
    """`svd` with a mask in place of the error. It does not wait for the device, so it works under `ts.compile`.

    Args:
        a, full_matrices, compute_uv, hermitian: As for `svd`.

    Returns:
        `(U, S, Vh, failed)`, where `failed` has a boolean for each matrix. Without `compute_uv`, U and Vh are None.

    >>> ts.linalg.svd_ex([[[1.0]], [[float("inf")]]]).failed
    array([False,  True])
    """
    results = flagged_svd("svd_ex", a, bool(full_matrices), bool(compute_uv), False)
    return FlaggedSVD(*results) if compute_uv else FlaggedSVD(None, results[0], None, results[1])


@differentiable
def inv(a: ArrayT | HostData) -> ArrayT:
    """The inverse of each matrix in `a`, by LU with partial pivoting.

    Args:
        a: Shape (..., n, n). float32 stays float32, and integers become float64.

    Returns:
        The inverses, in the shape of `a`.

    Raises:
        LinAlgError: A matrix is singular. Finding out waits for the device; `inv_ex` does not.

    >>> ts.linalg.inv([[2.0, 0.0], [0.0, 4.0]])
    array([[0.5 , 0.  ],
           [0.  , 0.25]])
    """
    result: ArrayT
    result, *masks = _solve("inv", a)
    raise_if_failed("inv", "is singular", *masks)
    return result


@differentiable
def inv_ex(a: ArrayT | HostData) -> FlaggedSolution[ArrayT]:
    """`inv` with a mask in place of the error. It does not wait for the device, so it works under `ts.compile`.

    Args:
        a: Shape (..., n, n).

    Returns:
        `(result, failed)`: the inverses, and for each matrix whether it is singular.

    >>> ts.linalg.inv_ex([[[2.0]], [[0.0]]]).failed
    array([False,  True])
    """
    return FlaggedSolution(*_solve("inv_ex", a))


@differentiable
def solve(a: ArrayT | HostData, b: ArrayLike) -> ArrayT:
    """Solve `a @ x == b` by LU with partial pivoting, as `numpy.linalg.solve` does.

    Args:
        a: Shape (..., n, n).
        b: Shape (n,), or (..., n, r) with leading axes that broadcast against those of `a`.

    Returns:
        x, of shape (..., n) or (..., n, r). It is float32 if both `a` and `b` are, and otherwise float64.

    Raises:
        LinAlgError: A matrix is singular. Finding out waits for the device; `solve_ex` does not.

    >>> ts.linalg.solve([[2.0, 1.0], [0.0, 4.0]], [4.0, 8.0])
    array([1., 2.])
    """
    result: ArrayT
    result, *masks = _solve("solve", a, b)
    raise_if_failed("solve", "is singular", *masks)
    return result


@differentiable
def solve_ex(a: ArrayT | HostData, b: ArrayLike) -> FlaggedSolution[ArrayT]:
    """`solve` with a mask in place of the error. It does not wait for the device, so it works under `ts.compile`.

    Args:
        a, b: As for `solve`.

    Returns:
        `(result, failed)`: the solutions, and whether each matrix is singular, over the broadcast leading axes.

    >>> ts.linalg.solve_ex([[[2.0]], [[0.0]]], [1.0]).failed
    array([False,  True])
    """
    return FlaggedSolution(*_solve("solve_ex", a, b))


@differentiable
def det(a: ArrayT | HostData) -> ArrayT:
    """The determinant of each matrix in `a`, by LU with partial pivoting.

    Args:
        a: Shape (..., n, n). float32 stays float32, and integers become float64.

    Returns:
        The determinants, of shape (...).

    >>> ts.linalg.det([[[1.0, 2.0], [4.0, 4.0]]])
    array([-4.])
    """
    result: ArrayT = _det("det", a)[0]
    return result


@as_in_numpy
@differentiable
def slogdet(a: ArrayT | HostData) -> SlogdetResult[ArrayT]:
    """The sign of each determinant and the logarithm of its magnitude, which is right even where `det` overflows.

    >>> ts.linalg.slogdet([[[0.0, 1e200], [1e200, 0.0]]])
    SlogdetResult(sign=array([-1.]), logabsdet=array([921.0340372]))
    """
    return SlogdetResult(*_det("slogdet", a))


@as_in_numpy
@differentiable
def svdvals(x: ArrayT | HostData, /) -> ArrayT:
    """The singular values of each matrix, descending. It raises as `svd` does.

    >>> ts.linalg.svdvals([[0.0, 2.0], [3.0, 0.0]])
    array([3., 2.])
    """
    values: ArrayT = checked_svd("svdvals", x, False, False)[0]
    return values


@operation
def flagged_svd(
    name: str, given: Any, full_matrices: bool, compute_uv: bool, raises: bool
) -> tuple[Any, ...]:
    """U, S, Vh and the failure mask; without `compute_uv`, S and the mask. For `raises`, see `restore_with_mask`."""
    (a,), restore = operands(name, given)
    check_matrices(name, a, square=False)
    dtype, full = working_dtype(name, a=a), compute_uv and full_matrices
    on_host = needs_host(a, singular.has_kernels, dtype, full)
    results = run(singular.singular_factors, on_host, a, dtype, full, compute_uv)
    return restore_with_mask(results, restore, raises)


@operation
def _solve(name: str, *given: Any) -> tuple[Any, ...]:
    """The result and the failure mask, given `a` alone or `a` and `b`. See `restore_with_mask`."""
    arrays, restore = operands(name, *given)
    a, b = arrays[0], arrays[1] if arrays[1:] else None
    check_matrices(name, a, square=True)
    if b is None:
        dtype = working_dtype(name, a=a)
    else:
        dtype = working_dtype(name, a=a, b=b)
        _check_right_hand_side(name, a, b)
    columns = 0 if b is None or b.ndim == 1 else b.shape[-1]
    on_host = needs_host(a, systems.choose_kernels, dtype, columns)
    results = run(systems.solutions, on_host, a, b, dtype)
    return restore_with_mask(results, restore, raises=not name.endswith("_ex"))


@operation
def _det(name: str, given: Any) -> tuple[Any, ...]:
    (a,), restore = operands(name, given)
    check_matrices(name, a, square=True)
    dtype = working_dtype(name, a=a)
    on_host = needs_host(a, systems.choose_kernels, dtype, 0)
    return tuple(map(restore, run(systems.determinants, on_host, a, dtype, name == "slogdet")))


def _check_right_hand_side(name: str, a: Array, b: Array) -> None:
    size = a.shape[-1]
    if b.shape[-2:][:1] != (size,):
        raise ValueError(
            f"{name}: b must have shape ({size},) or (..., {size}, r) for a of shape {a.shape}, "
            f"but has shape {b.shape}"
        )
    if any(m != n and 1 not in (m, n) for m, n in zip(a.shape[-3::-1], b.shape[-3::-1], strict=False)):
        raise ValueError(f"{name}: the leading axes of a {a.shape} and b {b.shape} do not broadcast")
