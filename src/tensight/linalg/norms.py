"""Norms of vectors and matrices, and condition numbers."""

import math
from collections.abc import Sequence

from numpy.lib.array_utils import normalize_axis_tuple
from numpy.linalg import LinAlgError

from tensight import kernel as k
from tensight.array import Array
from tensight.array.docstrings import as_in_numpy
from tensight.array.dtypes import fitted
from tensight.array.typing import ArrayT, HostData
from tensight.ops.elementwise.api import absolute, astype, isnan, where
from tensight.ops.linalg.api import flagged_svd, inv_ex
from tensight.ops.linalg.arguments import check_matrices, working_dtype
from tensight.ops.linalg.euclidean import euclidean_norms
from tensight.ops.reduction.api import reduced
from tensight.routines.base import arrays, routine

Order = float | str | None

_MATRIX_ORDERS = None, "fro", "f", "nuc", 1, -1, 2, -2, math.inf, -math.inf


def _float_type(x: Array) -> k.DType:
    return x.dtype if k.is_float(x.dtype) else fitted(k.f64, x.device)


def _extreme(x: Array, sign: float, axes: tuple[int, ...], keepdims: bool) -> Array:
    """The largest of numbers that are not negative, which of none is 0; or for a negative `sign` the smallest."""
    return reduced("min" if sign < 0 else "max" if x.size else "sum", x, axes, keepdims)


def _vector_norm(name: str, x: Array, order: Order, axes: tuple[int, ...], keepdims: bool) -> Array:
    dtype = _float_type(x)
    if isinstance(order, str):
        raise ValueError(f"{name}: ord={order!r} is not a norm of vectors")
    if order is None or order == 2:
        return euclidean_norms(x, axes, keepdims, dtype)
    sizes = absolute(x if x.dtype == dtype else astype(x, dtype))
    if abs(order) == math.inf:
        return _extreme(sizes, order, axes, keepdims)
    if order in (0, 1):
        return reduced("sum", sizes if order else sizes != 0, axes, keepdims, dtype)
    total = reduced("sum", astype(sizes, k.register_type(dtype)) ** float(order), axes, keepdims)
    root: Array = total ** (1 / float(order))
    return astype(root, dtype)


def _singular_values(name: str, a: Array) -> Array:
    """They are NaN for a matrix that is not finite, so nothing waits for the device."""
    values, failed = flagged_svd(name, a, False, False, False)
    result: Array = where(failed[..., None], math.nan, values)
    return result


def _matrix_norm(name: str, x: Array, order: Order, axes: tuple[int, ...], keepdims: bool) -> Array:
    if order not in _MATRIX_ORDERS:
        raise ValueError(f"{name}: ord={order!r} is not a norm of matrices")
    if order in (None, "fro", "f"):
        return _vector_norm(name, x, 2, axes, keepdims)
    stack = x.permuted([*(n for n in range(x.ndim) if n not in axes), *axes])
    if order in (2, -2, "nuc"):
        parts = _singular_values(name, stack)
    else:
        parts = _vector_norm(name, stack, 1, (x.ndim - 2 if order in (1, -1) else x.ndim - 1,), False)
    last = (parts.ndim - 1,)
    result = (
        _extreme(parts, order, last, False) if isinstance(order, int | float) else reduced("sum", parts, last)
    )
    return (
        result.reshape([1 if n in axes else size for n, size in enumerate(x.shape)]) if keepdims else result
    )


def _axes(name: str, x: Array, axis: int | Sequence[int] | None) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim, name)


@as_in_numpy
@routine
def norm(
    x: ArrayT | HostData, ord: Order = None, axis: int | Sequence[int] | None = None, keepdims: bool = False
) -> ArrayT:
    """A norm of vectors along one axis, or of matrices along two.

    The Euclidean and Frobenius norms take one pass, and overflow or underflow only if the result does.

    >>> ts.linalg.norm([[3.0, 4.0], [3e200, 4e200]], axis=1)
    array([5.e+000, 5.e+200])
    """
    (array,), restore = arrays("norm", x)
    axes = _axes("norm", array, axis)
    if len(axes) == 1 or (axis is None and ord is None):
        return restore(_vector_norm("norm", array, ord, axes, keepdims))
    if len(axes) != 2:
        raise ValueError(
            f"norm: needs one axis or two, but axis={axis} of shape {array.shape} has {len(axes)}"
        )
    return restore(_matrix_norm("norm", array, ord, axes, keepdims))


@as_in_numpy
@routine
def vector_norm(
    x: ArrayT | HostData,
    /,
    *,
    axis: int | Sequence[int] | None = None,
    keepdims: bool = False,
    ord: float = 2,
) -> ArrayT:
    """A norm of the vectors that lie along some axes, by default all.

    >>> ts.linalg.vector_norm([[3.0, -4.0], [1.0, 0.0]], axis=1, ord=1)
    array([7., 1.])
    """
    (array,), restore = arrays("vector_norm", x)
    return restore(_vector_norm("vector_norm", array, ord, _axes("vector_norm", array, axis), keepdims))


@as_in_numpy
@routine
def matrix_norm(x: ArrayT | HostData, /, *, keepdims: bool = False, ord: Order = "fro") -> ArrayT:
    """A norm of each matrix in the last two axes.

    >>> ts.linalg.matrix_norm([[[3.0, 0.0], [0.0, 4.0]]], ord="nuc")
    array([7.])
    """
    (array,), restore = arrays("matrix_norm", x)
    return restore(_matrix_norm("matrix_norm", array, ord, _axes("matrix_norm", array, (-2, -1)), keepdims))


@as_in_numpy
@routine
def cond(x: ArrayT | HostData, p: Order = None) -> ArrayT:
    """The condition number of each matrix in the norm `p`: infinite if it is singular, and NaN if it holds NaN.

    >>> ts.linalg.cond([[[2.0, 0.0], [0.0, 8.0]], [[1.0, 0.0], [0.0, 0.0]]])
    array([ 4., inf])
    """
    (a,), restore = arrays("cond", x)
    by_svd, axes = p in (None, 2, -2), (a.ndim - 2, a.ndim - 1)
    check_matrices("cond", a, square=not by_svd)
    working_dtype("cond", x=a)
    if not a.shape[-1] * a.shape[-2]:
        raise LinAlgError(f"cond: the matrices are empty, of shape {a.shape}")
    if by_svd:
        values = _singular_values("cond", a)
        ratio = values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    else:
        inverse, singular = inv_ex(a)
        product = _matrix_norm("cond", a, p, axes, False) * _matrix_norm("cond", inverse, p, axes, False)
        ratio = where(singular, math.nan, product)
    return restore(where(isnan(ratio) & ~reduced("any", isnan(a), axes), math.inf, ratio))
