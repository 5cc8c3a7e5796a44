"""Polynomials, as their coefficients from the highest power down."""

import numpy as np

from tensight import kernel as k
from tensight.array import asarray
from tensight.array.docstrings import as_in_numpy
from tensight.array.dtypes import fitted, result_type
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.graph import differentiable
from tensight.linalg import lstsq
from tensight.ops.elementwise.api import sqrt, where
from tensight.ops.shape.creation import zeros_like
from tensight.ops.shape.joining import stack
from tensight.routines.base import arrays, routine


@as_in_numpy
@routine
def polyval(p: ArrayT | HostData, x: ArrayLike) -> ArrayT:
    """A polynomial's values.

    >>> ts.polyval([2, 0, 1], [3])
    array([19])
    """
    (coefficients, at), restore = arrays("polyval", p, x)
    result = zeros_like(at)
    for coefficient in coefficients:
        result = result * at + coefficient
    return restore(result)


@as_in_numpy
@differentiable
def polyfit(
    x: ArrayT | HostData, y: ArrayLike, deg: int, rcond: float | None = None, *, w: ArrayLike | None = None
) -> ArrayT:
    """The polynomial of a degree that fits points best, by `linalg.lstsq`. `w` multiplies the residuals.

    >>> ts.polyfit([0, 1, 2], [1, 3, 5], 1)
    array([2., 1.])
    """
    found, restore = arrays("polyfit", x, y, *([] if w is None else [w]))
    widest = fitted(k.f64, found[0].device)
    places, values, *weights = (asarray(array, widest) for array in found)
    if deg < 0 or places.ndim != 1 or not places.size or any(a.shape[:1] != places.shape for a in found):
        shapes = " and ".join(str(array.shape) for array in found)
        raise ValueError(f"polyfit: cannot fit a polynomial of degree {deg} to shapes {shapes}")
    powers = [weights[0] if weights else places**0]
    for _ in range(deg):
        powers.append(powers[-1] * places)
    matrix = stack(powers[::-1], 1)
    # Columns of equal length make the system far better conditioned.
    lengths = sqrt((matrix * matrix).sum(0))
    lengths = where(lengths > 0, lengths, 1)
    if rcond is None:
        rcond = places.size * float(np.finfo(result_type([found[0].dtype, k.f32], places.device)).eps)
    solution = lstsq(matrix / lengths, (values.T * powers[0]).T, rcond).x
    return restore((solution.T / lengths).T)
