"""Medians, quantiles and percentiles. Their ranks are worked out on the device, so none waits for it."""

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias, get_args

import numpy as np

from tensight import kernel as k
from tensight.algorithms.views import reshaped
from tensight.array import Array, from_host
from tensight.array.docstrings import as_in_numpy
from tensight.array.dtypes import fitted, result_type
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.graph import differentiable
from tensight.ops.elementwise.api import apply, astype
from tensight.ops.reduction.api import reduced
from tensight.ops.shape.creation import full
from tensight.ops.shape.views import reduced_axes
from tensight.ops.sorting.ranks import order_statistics, quantile_ranks
from tensight.routines.base import arrays, routine

Axes: TypeAlias = int | Sequence[int] | None
Method: TypeAlias = Literal["linear", "lower", "higher", "nearest", "midpoint"]

_EXACT_METHODS = ("lower", "higher", "nearest")  # which give one of the values, in its own dtype


def _greatest_q(name: str) -> int:
    return 100 if "percentile" in name else 1


def _interpolated(lower: Array, upper: Array, weight: Array) -> Array:
    """NumPy's formula, which is exact at both ends. Where the gap is not finite, a weighted sum stands in."""
    gap = upper - lower
    between = apply("where", weight < 0.5, lower + gap * weight, upper - gap * (1 - weight))
    between = apply("where", apply("isfinite", gap), between, lower * (1 - weight) + upper * weight)
    return apply("where", weight == 0, lower, between)


def _of_rows(name: str, rows: Array, q: Array | None, method: str, dtype: k.DType) -> Array:
    """The quantiles of each row, in a row. NaN sorts last, so skipping it only changes the ranks."""
    is_float, skips_nan = k.is_float(rows.dtype), name.startswith("nan")
    counts = reduced("sum", ~apply("isnan", rows), 1, True, k.i32) if skips_nan and is_float else None
    ranks, weights = quantile_ranks(rows, counts, q, _greatest_q(name), method)
    result, upper = order_statistics(rows, ranks)
    if method not in _EXACT_METHODS:
        result = _interpolated(*(astype(x, k.register_type(dtype)) for x in (result, upper, weights)))
    if is_float and not skips_nan:
        result = apply("where", apply("isnan", reduced("max", rows, 1, True)), math.nan, result)
    return astype(result, dtype)


@routine
def _quantiles(
    name: str, array: Array, q: Array | None, axis: Axes, method: str, keepdims: bool, is_q_number: bool
) -> Array:
    """`q` is None for the median, which saves copying it to the device."""
    device, every = array.device, range(array.ndim)
    axes = tuple(every) if axis is None else reduced_axes(name, array, axis)
    kept = [number for number in every if number not in axes]
    shape = [1 if n in axes else array.shape[n] for n in (every if keepdims else kept)]
    count, length = math.prod(shape), math.prod(array.shape[number] for number in axes)
    dtype, shape = array.dtype, shape if q is None else [*q.shape, *shape]
    if method not in _EXACT_METHODS or not length:
        q_type = float if q is None or is_q_number else q.dtype
        dtype = result_type([dtype, q_type], device) if k.is_float(dtype) else fitted(k.f64, device)
    if not length or not count:
        return full(shape, 0 if length else math.nan, dtype, device=device)
    rows = reshaped(array.permuted([*kept, *sorted(axes)]), (count, length))
    return reshaped(_of_rows(name, rows, q, method, dtype).T, tuple(shape))


def _median(name: str, a: ArrayT | HostData, axis: Axes, keepdims: bool) -> ArrayT:
    (array,), restore = arrays(name, a)
    return restore(_quantiles(name, array, None, axis, "linear", bool(keepdims), True))


def _call(name: str, a: ArrayT | HostData, q: ArrayLike, axis: Axes, method: str, keepdims: bool) -> ArrayT:
    if method not in get_args(Method):
        raise ValueError(
            f"{name}: method must be one of {', '.join(map(repr, get_args(Method)))}, not {method!r}"
        )
    if isinstance(q, int | float | Sequence | np.generic | np.ndarray):
        (array,), restore = arrays(name, a)
        host, most = np.asarray(q), _greatest_q(name)
        if not ((host >= 0) & (host <= most)).all():
            raise ValueError(f"{name}: q must be from 0 to {most}, not {q}")
        wanted = from_host(host.astype(fitted(np.result_type(host, 1.0), array.device)), array.device)
    else:
        (array, wanted), restore = arrays(name, a, q)
    return restore(_quantiles(name, array, wanted, axis, method, bool(keepdims), q.__class__ in (int, float)))


@as_in_numpy
@differentiable
def median(
    a: ArrayT | HostData, axis: Axes = None, *, overwrite_input: bool = False, keepdims: bool = False
) -> ArrayT:
    """The middle value, or the mean of the two in the middle. It is NaN if any value is, or if there are none.

    >>> ts.median([[1, 9, 2], [4, 4, 7]], axis=1)
    array([2., 4.])
    """
    return _median("median", a, axis, keepdims)


@as_in_numpy
@differentiable
def nanmedian(
    a: ArrayT | HostData, axis: Axes = None, *, overwrite_input: bool = False, keepdims: bool = False
) -> ArrayT:
    """As `median`, of the values that are not NaN.

    >>> float(ts.nanmedian([1, float("nan"), 2]))
    1.5
    """
    return _median("nanmedian", a, axis, keepdims)


@as_in_numpy
@differentiable
def quantile(
    a: ArrayT | HostData,
    q: ArrayLike,
    axis: Axes = None,
    *,
    overwrite_input: bool = False,
    method: Method = "linear",
    keepdims: bool = False,
) -> ArrayT:
    """The values below which the fractions `q` of the data lie. The axes of `q` come first in the result.

    A `q` that is a number, a list or a NumPy array is checked. Any other is clipped to its range, on the device.

    >>> ts.quantile([1, 2, 3, 5], [0.5, 1])
    array([2.5, 5. ])
    """
    return _call("quantile", a, q, axis, method, keepdims)


@as_in_numpy
@differentiable
def nanquantile(
    a: ArrayT | HostData,
    q: ArrayLike,
    axis: Axes = None,
    *,
    overwrite_input: bool = False,
    method: Method = "linear",
    keepdims: bool = False,
) -> ArrayT:
    """As `quantile`, of the values that are not NaN.

    >>> ts.nanquantile([1, float("nan"), 3], [0.25])
    array([1.5])
    """
    return _call("nanquantile", a, q, axis, method, keepdims)


@as_in_numpy
@differentiable
def percentile(
    a: ArrayT | HostData,
    q: ArrayLike,
    axis: Axes = None,
    *,
    overwrite_input: bool = False,
    method: Method = "linear",
    keepdims: bool = False,
) -> ArrayT:
    """As `quantile`, with `q` from 0 to 100.

    >>> ts.percentile([1, 2, 3, 5], [50, 90], method="lower")
    array([2, 3])
    """
    return _call("percentile", a, q, axis, method, keepdims)


@as_in_numpy
@differentiable
def nanpercentile(
    a: ArrayT | HostData,
    q: ArrayLike,
    axis: Axes = None,
    *,
    overwrite_input: bool = False,
    method: Method = "linear",
    keepdims: bool = False,
) -> ArrayT:
    """As `percentile`, of the values that are not NaN.

    >>> ts.nanpercentile([1, float("nan"), 3], [25])
    array([1.5])
    """
    return _call("nanpercentile", a, q, axis, method, keepdims)
