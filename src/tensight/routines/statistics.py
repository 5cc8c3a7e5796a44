"""Statistics that are composed of reductions. `ops.reduction` has the sums, extremes and variances."""

import math
from typing import Any, Literal, overload

from numpy.typing import DTypeLike

from tensight import kernel as k
from tensight.array import Array, asarray
from tensight.array.docstrings import as_in_numpy
from tensight.array.dtypes import fitted, result_type
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.graph import differentiable
from tensight.ops.elementwise.api import clip, isclose, isnan, sqrt, where
from tensight.ops.reduction import api as reduction
from tensight.ops.reduction.api import Axes
from tensight.ops.shape.joining import concatenate
from tensight.ops.shape.views import broadcast_to, expand_dims, squeeze
from tensight.routines.base import arrays, routine
from tensight.routines.shapes import atleast_2d, diagonal


def _without_nan(array: Array, value: float) -> Array:
    return where(isnan(array), value, array) if k.is_float(array.dtype) else array


@as_in_numpy
@routine
def count_nonzero(x: ArrayT | HostData, axis: Axes = None, *, keepdims: bool = False) -> ArrayT:
    """How many elements along some axes are nonzero.

    >>> int(ts.count_nonzero([0, 3, 4]))
    2
    """
    (array,), restore = arrays("count_nonzero", x)
    return restore(reduction.sum(asarray(array, k.bool_), axis, keepdims=keepdims))


@as_in_numpy
@routine
def ptp(x: ArrayT | HostData, axis: Axes = None, *, keepdims: bool = False) -> ArrayT:
    """The greatest value less the least.

    >>> int(ts.ptp([3, 9, 4]))
    6
    """
    (array,), restore = arrays("ptp", x)
    return restore(array.max(axis, keepdims=keepdims) - array.min(axis, keepdims=keepdims))


@as_in_numpy
@routine
def nansum(
    x: ArrayT | HostData, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> ArrayT:
    """`sum`, with NaN taken as 0.

    >>> float(ts.nansum([1, np.nan, 2]))
    3.0
    """
    (array,), restore = arrays("nansum", x)
    return restore(reduction.sum(_without_nan(array, 0), axis, dtype, keepdims=keepdims))


@as_in_numpy
@routine
def nanprod(
    x: ArrayT | HostData, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> ArrayT:
    """`prod`, with NaN taken as 1.

    >>> float(ts.nanprod([3, np.nan, 2]))
    6.0
    """
    (array,), restore = arrays("nanprod", x)
    return restore(reduction.prod(_without_nan(array, 1), axis, dtype, keepdims=keepdims))


@as_in_numpy
@routine
def nanmean(
    x: ArrayT | HostData, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> ArrayT:
    """`mean` of the elements that are not NaN.

    >>> float(ts.nanmean([1, np.nan, 2]))
    1.5
    """
    (array,), restore = arrays("nanmean", x)
    if not k.is_float(array.dtype):
        return restore(reduction.mean(array, axis, dtype, keepdims=keepdims))
    return restore(reduction.mean(array, axis, dtype, keepdims=keepdims, where=~isnan(array)))


def _nan_extreme(kind: str, x: ArrayT | HostData, axis: Axes, keepdims: bool) -> ArrayT:
    (array,), restore = arrays(f"nan{kind}", x)
    found = getattr(reduction, kind)(
        _without_nan(array, -math.inf if kind == "max" else math.inf), axis, keepdims=keepdims
    )
    if k.is_float(array.dtype):
        found = where(reduction.all(isnan(array), axis, keepdims=keepdims), math.nan, found)
    return restore(found)


@as_in_numpy
@routine
def nanmax(x: ArrayT | HostData, axis: Axes = None, *, keepdims: bool = False) -> ArrayT:
    """`max` of the elements that are not NaN.

    >>> float(ts.nanmax([1, np.nan, 2]))
    2.0
    """
    return _nan_extreme("max", x, axis, keepdims)


@as_in_numpy
@routine
def nanmin(x: ArrayT | HostData, axis: Axes = None, *, keepdims: bool = False) -> ArrayT:
    """`min` of the elements that are not NaN.

    >>> float(ts.nanmin([1, np.nan, 2]))
    1.0
    """
    return _nan_extreme("min", x, axis, keepdims)


def _nan_index(kind: str, x: ArrayT | HostData, axis: int | None, keepdims: bool) -> ArrayT:
    (array,), restore = arrays(f"nanarg{kind}", x)
    best = (nanmax if kind == "max" else nanmin)(array, axis, keepdims=True)
    if isnan(best).any():
        raise ValueError(f"nanarg{kind}: a slice along axis {axis} of shape {array.shape} is all NaN")
    return restore(reduction.argmax(array == best, axis, keepdims=keepdims))


@as_in_numpy
@differentiable
def nanargmax(x: ArrayT | HostData, axis: int | None = None, *, keepdims: bool = False) -> ArrayT:
    """`argmax` of the elements that are not NaN. It waits for the device, to raise if there are none.

    >>> int(ts.nanargmax([1, np.nan, 2]))
    2
    """
    return _nan_index("max", x, axis, keepdims)


@as_in_numpy
@differentiable
def nanargmin(x: ArrayT | HostData, axis: int | None = None, *, keepdims: bool = False) -> ArrayT:
    """`argmin` of the elements that are not NaN. It waits for the device, to raise if there are none.

    >>> int(ts.nanargmin([np.nan, 1, 2]))
    1
    """
    return _nan_index("min", x, axis, keepdims)


def _floats(*given: Array) -> list[Array]:
    """In their common dtype, or the device's widest float if some are integers."""
    device, dtypes = given[0].device, [x.dtype for x in given]
    dtype = result_type(dtypes if k.is_float(dtypes[0]) else [*dtypes, fitted(k.f64, device)], device)
    return [asarray(x, dtype) for x in given]


@overload
def average(
    x: ArrayT | HostData, axis: Axes = None, weights: ArrayLike | None = None, returned: Literal[False] = False, *,
    keepdims: bool = False,
) -> ArrayT: ...  # fmt: skip
@overload
def average(
    x: ArrayT | HostData, axis: Axes = None, weights: ArrayLike | None = None, *, returned: Literal[True],
    keepdims: bool = False,
) -> tuple[ArrayT, ArrayT]: ...  # fmt: skip


@as_in_numpy
@routine
def average(
    x: ArrayT | HostData, axis: Axes = None, weights: ArrayLike | None = None, returned: bool = False, *,
    keepdims: bool = False,
) -> ArrayT | tuple[ArrayT, ArrayT]:  # fmt: skip
    """The weighted mean. Weights that add up to 0 give NaN or infinity.

    >>> float(ts.average([1, 5], weights=[3, 1]))
    2.0
    """
    found, restore = arrays("average", x, 1 if weights is None else weights)
    array, given = _floats(found[0], found[1].astype(found[0].dtype) if weights is None else found[1])
    if weights is not None and given.shape != array.shape:
        if not isinstance(axis, int) or given.shape != (array.shape[axis],):
            raise ValueError(
                f"average: weights of shape {given.shape} do not fit axis {axis} of shape {array.shape}"
            )
        given = expand_dims(given, [n for n in range(array.ndim) if n != axis % array.ndim])
    wide = k.register_type(array.dtype)  # a sum of half precision would overflow
    total = reduction.sum(broadcast_to(given, array.shape), axis, wide, keepdims=keepdims)
    mean = asarray(reduction.sum(asarray(array, wide) * given, axis, keepdims=keepdims) / total, array.dtype)
    return (restore(mean), restore(asarray(total, array.dtype))) if returned else restore(mean)


def _covariance(
    found: list[Array], rowvar: bool, ddof: int, dtype: Any, weights: Array | None = None
) -> Array:
    if any(x.ndim > 2 for x in found):
        raise ValueError(f"cov: needs vectors or matrices, not shapes {[x.shape for x in found]}")
    rows = [x.T if x.ndim == 2 and not rowvar else atleast_2d(x) for x in found]
    data = asarray(concatenate(rows) if rows[1:] else rows[0], dtype or fitted(k.f64, rows[0].device))
    if weights is None:
        centred = data - data.mean(1, keepdims=True)
        return asarray(centred @ centred.T / max(data.shape[1] - ddof, 0))
    weights = asarray(weights, data.dtype)
    centred, total = data - average(data, 1, weights, keepdims=True), weights.sum()
    return asarray(centred * weights @ centred.T / (total - ddof * (weights * weights).sum() / total))


@as_in_numpy
@routine
def cov(
    m: ArrayT | HostData, y: ArrayLike | None = None, rowvar: bool = True, bias: bool = False,
    ddof: int | None = None, *, aweights: ArrayLike | None = None, dtype: DTypeLike | None = None,
) -> ArrayT:  # fmt: skip
    """The covariance matrix of some variables, each a row of observations. It is float64 where the device has that.

    >>> ts.cov([[0, 1, 2], [2, 1, 0]]).tolist()
    [[1.0, -1.0], [-1.0, 1.0]]
    """
    found, restore = arrays("cov", m, *(x for x in (y, aweights) if x is not None))
    weights = None if aweights is None else found.pop()
    return restore(
        squeeze(_covariance(found, rowvar, int(not bias) if ddof is None else ddof, dtype, weights))
    )


@as_in_numpy
@routine
def corrcoef(
    x: ArrayT | HostData, y: ArrayLike | None = None, rowvar: bool = True, *, dtype: DTypeLike | None = None
) -> ArrayT:
    """The correlation coefficients of some variables, each a row of observations.

    >>> ts.corrcoef([0, 1, 2], [4, 2, 0]).tolist()
    [[1.0, -1.0], [-1.0, 1.0]]
    """
    found, restore = arrays("corrcoef", x, *([] if y is None else [y]))
    covariance = _covariance(found, rowvar, 1, dtype)
    deviations = sqrt(diagonal(covariance))
    return restore(squeeze(clip(covariance / deviations[:, None] / deviations, -1, 1)))


@as_in_numpy
@differentiable
def allclose(
    a: ArrayLike, b: ArrayLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether `isclose` holds everywhere, as a Python bool.

    >>> ts.allclose([1.0, 2.0], [1.0, 2.000001])
    True
    """
    return bool(reduction.all(isclose(a, b, rtol=rtol, atol=atol, equal_nan=equal_nan)))


@as_in_numpy
@differentiable
def array_equal(a: ArrayLike, b: ArrayLike, equal_nan: bool = False) -> bool:
    """Whether two arrays have the same shape and elements, as a Python bool.

    >>> ts.array_equal([1, 2], [1.0, 2.0])
    True
    """
    (x, y), _ = arrays("array_equal", a, b)
    return x.shape == y.shape and bool(((x == y) | isnan(x) & isnan(y) if equal_nan else x == y).all())
