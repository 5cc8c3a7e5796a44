"""The polar decomposition, from the SVD."""

import math
from typing import Generic, Literal, NamedTuple

from tensight.algorithms.epilogue import Epilogue
from tensight.array import Array
from tensight.array.typing import ArrayT, HostData
from tensight.graph import primitive
from tensight.ops.elementwise.api import where
from tensight.ops.linalg.api import flagged_svd
from tensight.ops.matmul.api import product
from tensight.routines.base import arrays, routine


class PolarResult(NamedTuple, Generic[ArrayT]):
    """The result of `polar`."""

    U: ArrayT
    """The nearest matrix whose columns, or if it is wide whose rows, are orthonormal."""
    P: ArrayT
    """Symmetric and positive semidefinite."""


@primitive
def orthogonal_factor(a: Array, u: Array, values: Array, vh: Array) -> Array:
    """`u @ vh` of the SVD of `a`. It is a primitive so that its gradient need not go through those of the factors."""
    return product(u, vh, Epilogue())


@routine
def polar(a: ArrayT | HostData, side: Literal["right", "left"] = "right") -> PolarResult[ArrayT]:
    """The polar decomposition of each matrix, as `scipy.linalg.polar`. That of one which is not finite is NaN.

    Unlike that of `u @ vh` from `svd`, its gradient is finite and accurate where singular values repeat.

    Args:
        a: Shape (..., m, n).
        side: "right" for `a == U @ P`, or "left" for `a == P @ U`.

    Returns:
        `(U, P)`. U has the shape of `a`, and is a reflection if the determinant is negative.

    >>> ts.linalg.polar([[0.0, -2.0], [3.0, 0.0]]).U.round(6) + 0
    array([[ 0., -1.],
           [ 1.,  0.]])
    """
    if side not in ("right", "left"):
        raise ValueError(f'polar: side must be "right" or "left", not {side!r}')
    (matrices,), restore = arrays("polar", a)
    *factors, failed = flagged_svd("polar", matrices, False, True, False)
    u = where(failed[..., None, None], math.nan, orthogonal_factor(matrices, *factors))
    matrices = matrices.astype(u.dtype, copy=False)
    stretch = u.mT @ matrices if side == "right" else matrices @ u.mT
    return PolarResult(restore(u), restore((stretch + stretch.mT) / 2))
