"""Work along an axis: running products, differences, interpolation and 1-D filters."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from tensight import kernel as k
from tensight.algorithms.views import broadcast
from tensight.array import Array, asarray
from tensight.array.docstrings import as_in_numpy
from tensight.array.dtypes import as_dtype, fitted, result_type
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.graph import operation
from tensight.ops.conv import conv2d
from tensight.ops.elementwise.api import apply, isnan, where
from tensight.ops.indexing import take
from tensight.ops.reduction.api import Axes, sum
from tensight.ops.reduction.cumsum import cumsum, running
from tensight.ops.shape.creation import full
from tensight.ops.shape.joining import concatenate
from tensight.ops.shape.views import copy
from tensight.routines.base import arrays, routine
from tensight.routines.shapes import along, atleast_1d, moveaxis
from tensight.routines.sorting import searchsorted

Mode = Literal["full", "same", "valid"]


def accumulated(function: Callable[[Array, Array], Array], array: Array, axis: int) -> Array:
    """The running results of an associative function. Each step doubles how far back they reach."""
    reach, array = 1, copy(array)
    while reach < array.shape[axis]:
        later = along(array, axis, slice(reach, None))
        later[...] = function(along(array, axis, slice(-reach)), later)
        reach *= 2
    return array


@as_in_numpy
@operation
def cumprod(x: ArrayT | HostData, axis: int | None = None, dtype: DTypeLike | None = None) -> ArrayT:
    """Running products along an axis, or along the flattened array.

    >>> ts.cumprod([2, 3, 4])
    array([ 2,  6, 24])
    """
    (array,), restore = arrays("cumprod", x)
    is_truth = dtype is not None and as_dtype(dtype, array.device) == k.bool_
    return restore(running("prod", asarray(array, k.bool_) if is_truth else array, axis, dtype))


def _cumulative(
    name: str, x: ArrayT | HostData, axis: int | None, dtype: Any, include_initial: bool
) -> ArrayT:
    (array,), restore = arrays(name, x)
    if axis is None and array.ndim > 1:
        raise ValueError(f"{name}: shape {array.shape} needs an axis")
    is_product = name == "cumulative_prod"
    result = (cumprod if is_product else cumsum)(array, axis, dtype)
    if include_initial:
        axis = normalize_axis_index(axis or 0, result.ndim, name)
        shape = [1 if n == axis else size for n, size in enumerate(result.shape)]
        result = concatenate([full(shape, int(is_product), result.dtype, device=result.device), result], axis)
    return restore(result)


@as_in_numpy
@operation
def cumulative_sum(
    x: ArrayT | HostData,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> ArrayT:
    """`cumsum`, which may start with the sum of no elements.

    >>> ts.cumulative_sum([2, 3], include_initial=True)
    array([0, 2, 5])
    """
    return _cumulative("cumulative_sum", x, axis, dtype, include_initial)


@as_in_numpy
@operation
def cumulative_prod(
    x: ArrayT | HostData,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> ArrayT:
    """`cumprod`, which may start with the product of no elements.

    >>> ts.cumulative_prod([2, 3], include_initial=True)
    array([1, 2, 6])
    """
    return _cumulative("cumulative_prod", x, axis, dtype, include_initial)


@as_in_numpy
@routine
def nancumsum(x: ArrayT | HostData, axis: int | None = None, dtype: DTypeLike | None = None) -> ArrayT:
    """`cumsum`, with NaN taken as 0.

    >>> ts.nancumsum([1, np.nan, 2])
    array([1., 1., 3.])
    """
    (array,), restore = arrays("nancumsum", x)
    return restore(cumsum(where(isnan(array), 0, array) if k.is_float(array.dtype) else array, axis, dtype))


@operation
def ufunc_accumulate(x: ArrayT | HostData, axis: int, *, name: str) -> ArrayT:
    """`numpy.maximum.accumulate` and the like, for an associative rule that keeps the dtype."""
    (array,), restore = arrays(f"{name}.accumulate", x)
    return restore(accumulated(partial(apply, name), array, normalize_axis_index(axis, array.ndim, name)))


@as_in_numpy
@routine
def diff(
    x: ArrayT | HostData,
    n: int = 1,
    axis: int = -1,
    prepend: ArrayLike | None = None,
    append: ArrayLike | None = None,
) -> ArrayT:
    """The differences between neighbours along an axis, taken `n` times.

    >>> ts.diff([1, 4, 9])
    array([3, 5])
    """
    given = [part for part in (prepend, x, append) if part is not None]
    parts, restore = arrays("diff", *given)
    array = parts[prepend is not None]
    if n < 0 or not array.ndim:
        raise ValueError(f"diff: cannot take {n} differences of shape {array.shape}")
    axis = normalize_axis_index(axis, array.ndim, "diff")
    if parts[1:] and n:
        edge = tuple(1 if number == axis else size for number, size in enumerate(array.shape))
        array = concatenate([part if part.ndim else broadcast("diff", part, edge) for part in parts], axis)
    for _ in range(n):
        later, earlier = along(array, axis, slice(1, None)), along(array, axis, slice(-1))
        array = later != earlier if array.dtype == k.bool_ else later - earlier
    return restore(array if n else copy(array))  # type: ignore[return-value]


@as_in_numpy
@routine
def unwrap(
    p: ArrayT | HostData, discont: float | None = None, axis: int = -1, *, period: float = math.tau
) -> ArrayT:
    """Angles or phases with each jump of more than `discont`, or half a period, shortened by whole periods.

    >>> ts.unwrap([350.0, 10.0, 30.0], period=360)
    array([350., 370., 390.])
    """
    (array,), restore = arrays("unwrap", p)
    steps, axis = diff(array, axis=axis), normalize_axis_index(axis, array.ndim, "unwrap")
    is_whole = not k.is_float(array.dtype) and isinstance(period, int)
    half = period // 2 if is_whole else period / 2
    wrapped = (steps + half) % period - half
    if not (is_whole and period % 2):  # a step of exactly half a period keeps its sign
        wrapped = where((wrapped == -half) & (steps > 0), half, wrapped)
    turns = where(abs(steps) < (period / 2 if discont is None else discont), 0, wrapped - steps)
    later = along(array, axis, slice(1, None)) + cumsum(turns, axis, turns.dtype)
    return restore(concatenate([along(array, axis, slice(1)).astype(later.dtype), later], axis))


def _derivative(array: Array, axis: int, spacing: Any, edge_order: int) -> Array:
    f = moveaxis(array, axis, -1)
    if f.shape[-1] <= edge_order or getattr(spacing, "shape", ()) not in ((), f.shape[-1:]):
        raise ValueError(
            f"gradient: axis {axis} of shape {array.shape} is too short, or its coordinates do not fit it"
        )
    is_even = not getattr(spacing, "ndim", 0)
    steps = spacing if is_even else spacing[1:] - spacing[:-1]

    def step(part: slice) -> Any:
        return steps if is_even else steps[part]

    def slope(part: slice) -> Any:
        return (f[..., 1:][..., part] - f[..., :-1][..., part]) / step(part)

    def edge(own: slice, inner: slice) -> Any:
        """The slope at an end: that of the last interval, or of the parabola through the last two."""
        return (
            slope(own)
            if edge_order == 1
            else slope(own) + (slope(own) - slope(inner)) * (step(own) / (step(own) + step(inner)))
        )

    before, after = slice(-1), slice(1, None)
    if is_even:
        inside = (f[..., 2:] - f[..., :-2]) / (2 * steps)
    else:
        inside = (slope(before) * step(after) + slope(after) * step(before)) / (step(before) + step(after))
    parts = edge(slice(1), slice(1, 2)), inside, edge(slice(-1, None), slice(-2, -1))
    return asarray(concatenate([moveaxis(part, -1, axis) for part in parts], axis), array.dtype)


@as_in_numpy
@routine
def gradient(
    f: ArrayT | HostData, *spacing: ArrayLike, axis: Axes = None, edge_order: Literal[1, 2] = 1
) -> ArrayT | tuple[ArrayT, ...]:
    """The derivative along each axis, by central differences inside and one-sided ones at the ends.

    >>> ts.gradient([1, 4, 9])
    array([3., 4., 5.])
    """
    (array, *found), restore = arrays("gradient", f, *spacing)
    array = array if k.is_float(array.dtype) else asarray(array, fitted(k.f64, array.device))
    axes = range(array.ndim) if axis is None else normalize_axis_tuple(axis, array.ndim, "gradient")
    steps = [x if isinstance(x, int | float) else own for x, own in zip(spacing, found, strict=True)] or [1]
    steps = [
        x if type(x) is not Array or k.is_float(x.dtype) else asarray(x, fitted(k.f64, x.device))
        for x in steps
    ]
    if len(steps) not in (1, len(axes)) or edge_order not in (1, 2):
        raise ValueError(f"gradient: takes edge_order 1 or 2, and one spacing or {len(axes)}")
    results = [
        restore(_derivative(array, *pair, edge_order)) for pair in zip(axes, steps * len(axes), strict=False)
    ]
    return results[0] if len(results) == 1 else tuple(results)


@as_in_numpy
@routine
def trapezoid(y: ArrayT | HostData, x: ArrayLike | None = None, dx: float = 1.0, axis: int = -1) -> ArrayT:
    """The integral along an axis, by the trapezoidal rule.

    >>> float(ts.trapezoid([0, 2, 2]))
    3.0
    """
    (values, *places), restore = arrays("trapezoid", y, *([] if x is None else [x]))
    values = moveaxis(values, axis, -1)
    widths = diff(moveaxis(places[0], axis if places[0].ndim > 1 else 0, -1)) if places else dx
    return restore(sum(widths * (values[..., 1:] + values[..., :-1]) / 2.0, -1))


@as_in_numpy
@routine
def interp(
    x: ArrayT | HostData, xp: ArrayLike, fp: ArrayLike, left: float | None = None, right: float | None = None
) -> ArrayT:
    """Linear interpolation between the points (`xp`, `fp`), whose `xp` increase.

    >>> ts.interp([0.5, 9], [0, 1], [10, 20])
    array([15., 20.])
    """
    found, restore = arrays("interp", x, xp, fp)
    at, places, values = (asarray(array, fitted(k.f64, array.device)) for array in found)
    if places.ndim != 1 or places.shape != values.shape or not places.size:
        raise ValueError(
            f"interp: xp and fp must be vectors of one length, not shapes {places.shape} and {values.shape}"
        )
    after = searchsorted(places, at, side="right")
    (x0, x1), (y0, y1) = (
        [take(table, index, mode="clip") for index in (after - 1, after)] for table in (places, values)
    )
    slope = (y1 - y0) / (x1 - x0)
    result = slope * (at - x0) + y0
    result = where(isnan(result), slope * (at - x1) + y1, result)  # from the other end, if one is infinite
    result = where((at == x0) | (x0 == x1) | (y0 == y1), y0, result)
    result = result if left is None else where(at < places[0], left, result)
    result = result if right is None else where(at > places[-1], right, result)
    return restore(where(isnan(at), at, result))


def _correlated(name: str, a: Array, v: Array, mode: str, is_reversed: bool) -> Array:
    """With the shorter vector as the filter. `is_reversed` says that it was the caller's first."""
    if a.ndim != 1 or v.ndim != 1 or not v.size or mode not in ("full", "same", "valid"):
        raise ValueError(
            f"{name}: needs two vectors and a mode of full, same or valid, not {a.shape}, {v.shape}, {mode!r}"
        )
    dtype, taps = result_type([a.dtype, v.dtype], a.device), v.size
    if not k.is_float(dtype):
        raise TypeError(f'{name}: takes floats, not {dtype}; convert with astype("float32")')
    ends = {"full": (taps - 1, taps - 1), "same": (taps // 2, (taps - 1) // 2), "valid": (0, 0)}[mode]
    result = conv2d(asarray(a, dtype)[None], asarray(v, dtype)[None], padding=((0, 0), ends))[0]
    return copy(result[::-1]) if is_reversed else result


@as_in_numpy
@operation
def correlate(a: ArrayT | HostData, v: ArrayLike, mode: Mode = "valid") -> ArrayT:
    """The cross-correlation of two vectors, of which at least one holds floats.

    >>> ts.correlate([1.0, 2.0, 4.0], [-1, 1])
    array([1., 2.])
    """
    (x, y), restore = arrays("correlate", a, v)
    is_swapped = y.size > x.size
    return restore(_correlated("correlate", *((y, x) if is_swapped else (x, y)), mode, is_swapped))


@as_in_numpy
@operation
def convolve(a: ArrayT | HostData, v: ArrayLike, mode: Mode = "full") -> ArrayT:
    """The convolution of two vectors, of which at least one holds floats.

    >>> ts.convolve([1.0, 2.0], [1, 1])
    array([1., 3., 2.])
    """
    found, restore = arrays("convolve", a, v)
    longer, shorter = sorted(map(atleast_1d, found), key=lambda array: -array.size)
    return restore(_correlated("convolve", longer, shorter[::-1], mode, is_reversed=False))
