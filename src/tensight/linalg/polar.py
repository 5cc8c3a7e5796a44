"""The polar decomposition, from the SVD."""

import math
from typing import Generic, Literal, NamedTuple

from tensight.array.typing import ArrayT, HostData
from tensight.ops.elementwise.api import where
from tensight.ops.identity import with_rule
from tensight.ops.linalg.api import flagged_svd
from tensight.routines.base import arrays, routine


class PolarResult(NamedTuple, Generic[ArrayT]):
    """The result of `polar`."""

    U: ArrayT
    """The nearest matrix whose columns, or if it is wide whose rows, are orthonormal."""
    P: ArrayT
    """Symmetric and positive semidefinite."""


@routine
def polar(a: ArrayT | HostData, side: Literal["right", "left"] = "right") -> PolarResult[ArrayT]:
    """The polar decomposition of each matrix, as `scipy.linalg.polar`. That of one which is not finite is NaN.

    Unlike that of `u @ vh` from `svd`, its derivatives are finite and accurate where singular values repeat.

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
    left, _, right, failed = flagged_svd("polar", matrices, False, True, False)
    u = where(failed[..., None, None], math.nan, with_rule("polar", left @ right, matrices))
    matrices = matrices.astype(u.dtype, copy=False)
    stretch = u.mT @ matrices if side == "right" else matrices @ u.mT
    return PolarResult(restore(u), restore((stretch + stretch.mT) / 2))
