"""`bincount` and histograms. Edges are made on the host, by NumPy; values are binned and counted on the device."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from tensight import kernel as k
from tensight.algorithms.copy import copy
from tensight.algorithms.ordering import key_type
from tensight.algorithms.reduce import reduce_axes
from tensight.algorithms.views import reshaped
from tensight.array import Array, from_host, operands
from tensight.array.docstrings import as_in_numpy
from tensight.array.dtypes import fitted, result_type
from tensight.array.interop.kinds import asarray
from tensight.array.recording import recording
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.backends import Device
from tensight.graph import differentiable, fetched, operation, primitive
from tensight.ops.elementwise.api import apply
from tensight.ops.indexing.coordinates import binned
from tensight.ops.indexing.indices import as_index, is_host_data
from tensight.ops.indexing.scatter import segment_sum
from tensight.ops.reduction.api import reduced
from tensight.ops.reduction.reducers import BothExtremes
from tensight.ops.shape.joining import concatenate

Range = Sequence[float] | None
_MOST_BINS = 2**31 - 2
_MOST_KEPT_BINS = 1 << 16
_BYTES = 256


@primitive
def _extremes(values: Array) -> list[Array]:
    reducer = BothExtremes((key_type(values.dtype),) * 2, values.dtype)
    return [
        x.restrided((1,)) for x in reduce_axes(reducer, [values], range(values.ndim), (values.dtype,) * 2)
    ]


@operation
def _fetched_extremes(values: Array) -> Any:
    return fetched(concatenate(_extremes(values)))


def extremes(values: Array) -> NDArray[Any]:
    """The least and the greatest value, on the host; or nothing, if there are none."""
    return np.asarray(_fetched_extremes(values)) if values.size else np.empty(0, values.dtype)


def _with_weights(
    name: str, given: Sequence[Any], weights: Any
) -> tuple[list[Array], Array | None, Callable[[Array], Any]]:
    found, restore = operands(name, *given, *([] if weights is None else [weights]))
    return found[: len(given)], None if weights is None else found[-1], restore


def _check_weights(name: str, weights: Array | None, shape: tuple[int, ...]) -> None:
    if weights is not None and weights.shape != shape:
        raise ValueError(f"{name}: the weights must have shape {shape}, not {weights.shape}")


@as_in_numpy
@differentiable
def bincount(x: ArrayT | HostData, /, weights: ArrayLike | None = None, minlength: int = 0) -> ArrayT:
    """How often each non-negative integer occurs, or the sum of its weights. It waits for the greatest.

    For uint8 with a `minlength` of 256 or more it does not wait, and so works under `compile`.

    >>> ts.bincount([0, 2, 2], minlength=4)
    array([1, 0, 2, 0])
    """
    (labels,), amounts, restore = _with_weights("bincount", [x], weights)
    if labels.ndim != 1:
        raise ValueError(f"bincount: it takes one axis, not shape {labels.shape}")
    if k.is_float(labels.dtype) and (labels.size or not isinstance(x, list | tuple)):
        raise TypeError(f"bincount: it takes integers, not {labels.dtype}")
    if (length := operator.index(minlength)) < 0:
        raise ValueError(f"bincount: minlength cannot be negative, as {minlength} is")
    _check_weights("bincount", amounts, labels.shape)
    labels = copy(labels, k.i32) if labels.dtype.kind not in "iu" else as_index(labels, labels)
    dtype = fitted(k.i64 if amounts is None else k.f64, labels.device)
    if labels.dtype == np.uint8 and (length >= _BYTES or amounts is None):  # no pass need find the greatest
        counts = segment_sum(labels, amounts, max(length, _BYTES), dtype)
        if length < _BYTES:
            counts = counts[: max(length, int(np.flatnonzero(np.asarray(counts)).max(initial=-1)) + 1)]
        return cast(ArrayT, restore(counts))
    if labels.size:
        least, greatest = extremes(labels).tolist()
        if least < 0:
            raise ValueError(f"bincount: values cannot be negative, as {least} is")
        length = max(length, greatest + 1)
    return cast(ArrayT, restore(segment_sum(labels, amounts, length, dtype)))


def _on_host(x: Any) -> Any:
    """Edges, or the ends of a range, which may be on a GPU."""
    if isinstance(x, list | tuple):
        return [_on_host(item) for item in x]
    return x if x is None or isinstance(x, str) or is_host_data(x) else np.asarray(asarray(x))[()]


def _for_numpy(values: NDArray[Any], dtype: k.DType) -> NDArray[Any]:
    return values.astype(np.uint8 if dtype == k.bool_ else k.f32 if k.is_bfloat16(dtype) else dtype)


def _stand_in(values: Array, is_needed: bool) -> NDArray[Any]:
    """Values for which NumPy makes the same edges: only their dtype counts, and their extremes if it needs those."""
    return _for_numpy(extremes(values) if is_needed else np.empty(0), values.dtype)


def _comparable(edges: NDArray[Any], dtype: k.DType, device: Device) -> Array:
    """The edges in a dtype that the device has, in which they part values of `dtype` just as they do in NumPy."""
    common = np.result_type(edges, k.f32 if k.is_bfloat16(dtype) else dtype)
    if dtype.itemsize < 4 or dtype == k.f32:
        # float32 holds the values. Lower edges are rounded up to it, and the last, which is inclusive, down.
        with np.errstate(over="ignore"):
            near = edges.astype(k.f32)
            above, below = (np.nextafter(near, k.f32.type(end)) for end in (np.inf, -np.inf))
        edges = np.append(np.where(near < edges, above, near)[:-1], np.where(near > edges, below, near)[-1])
    elif device.supports(common):
        edges = edges.astype(common)
    else:
        limits = np.iinfo(dtype)
        edges = np.append(np.ceil(edges[:-1]), np.floor(edges[-1])).clip(limits.min, limits.max).astype(dtype)
    return from_host(edges, device)


class _Edges(NamedTuple):
    """The edges of a histogram's bins along one axis, on the device."""

    compared: Array
    """See `_comparable`."""
    returned: Array
    widths: Array | None
    """Only for a density. They are found on the host, since a device without float64 rounds the edges."""


def _on_device(name: str, edges: NDArray[Any], dtype: k.DType, device: Device, density: bool) -> _Edges:
    if not 1 < len(edges) <= _MOST_BINS + 1:
        raise ValueError(f"{name}: there must be from 1 to {_MOST_BINS:,} bins, not {len(edges) - 1}")
    return _Edges(
        _comparable(edges, dtype, device),
        from_host(edges.astype(fitted(edges.dtype, device)), device),
        from_host(np.diff(edges).astype(fitted(k.f64, device)), device) if density else None,
    )


@lru_cache(16, typed=True)
def _even_edges(
    bins: int, low: float, high: float, dtype: k.DType, device: Device, density: bool, _: int
) -> _Edges:
    """Cached, because making and uploading edges takes longer than counting an image.

    The last argument is `id(device)`: views of one GPU on two libraries' streams compare equal, but share no edges.
    """
    edges = np.histogram_bin_edges(_for_numpy(np.empty(0), dtype), bins, (low, high))
    return _on_device("histogram", edges, dtype, device, density)


@operation
def _counts(
    name: str, columns: list[Array], edges: list[_Edges], weights: Array | None, dtype: k.DType
) -> tuple[Array, list[Array]]:
    """Also returns copies of the edges."""
    shape, labels = tuple(along.compared.size - 1 for along in edges), None
    if math.prod(shape) > _MOST_BINS:
        raise ValueError(f"{name}: there must be from 1 to {_MOST_BINS:,} bins, not shape {shape}")
    for values, along in zip(columns, edges, strict=True):
        labels = binned(values, along.compared, labels)
    assert labels is not None
    counts = reshaped(segment_sum(labels, weights, math.prod(shape), dtype), shape)
    return counts, [copy(along.returned) for along in edges]


def _density(counts: Array, edges: list[_Edges]) -> Array:
    could_overflow = not (k.is_float(counts.dtype) or counts.device.supports(k.i64))
    total = reduced("sum", counts, None, False, k.f32 if could_overflow else None)
    for axis, along in enumerate(edges):
        assert along.widths is not None
        counts = apply("divide", counts, along.widths[(..., *[None] * (counts.ndim - axis - 1))])
    return apply("divide", counts, total)


@as_in_numpy
def histogram(
    a: ArrayT | HostData,
    bins: int | ArrayLike = 10,
    range: Range = None,
    density: bool | None = None,
    weights: ArrayLike | None = None,
) -> tuple[ArrayT, ArrayT]:
    """How many values lie in each bin, and the bins' edges. Without a range or edges, it waits for the extremes.

    >>> ts.histogram([1, 2, 2, 4], bins=3)
    (array([1, 2, 1]), array([1., 2., 3., 4.]))
    """
    (values,), amounts, restore = _with_weights("histogram", [a], weights)
    if isinstance(bins, str):
        raise TypeError(f"histogram: bins must be a count or edges; the estimator {bins!r} is not supported")
    _check_weights("histogram", amounts, values.shape)
    given, limits, device = _on_host(bins), _on_host(range), values.device
    is_even = (
        type(given) is int and type(limits) is list and len(limits) == 2 and all(map(np.isscalar, limits))
    )
    if is_even and given <= _MOST_KEPT_BINS and recording.get() is None:
        edges = _even_edges(given, *limits, values.dtype, device, bool(density), id(device))
    else:
        made = np.histogram_bin_edges(_stand_in(values, range is None and not np.ndim(given)), given, limits)
        edges = _on_device("histogram", made, values.dtype, device, bool(density))
    dtype = fitted(k.i64, values.device) if amounts is None or amounts.dtype == k.bool_ else amounts.dtype
    counts, returned = _counts("histogram", [values], [edges], amounts, dtype)
    return restore(_density(counts, [edges]) if density else counts), restore(returned[0])


def _edges_along(name: str, values: Array, bins: Any, limits: Any) -> NDArray[Any]:
    """Unlike `histogram`, these keep the dtype that `linspace` gives."""
    if np.ndim(bins):
        return np.histogram_bin_edges(np.empty(0), bins)
    if operator.index(bins) < 1:
        raise ValueError(f"{name}: a count of bins must be positive, not {bins}")
    return np.histogramdd(_stand_in(values, limits is None)[:, None], [bins], [limits])[1][0]


def _histogram_of_columns(
    name: str, columns: list[Array], bins: Any, ranges: Any, density: bool | None, weights: Array | None
) -> tuple[Array, list[Array]]:
    if any(column.shape != (columns[0].size,) for column in columns):
        shapes = " and ".join(str(column.shape) for column in columns)
        raise ValueError(f"{name}: the coordinates must be vectors of one length, not shapes {shapes}")
    _check_weights(name, weights, columns[0].shape)
    bins = bins if hasattr(bins, "__len__") else [bins] * len(columns)
    ranges = [None] * len(columns) if ranges is None else _on_host(ranges)
    if not len(bins) == len(ranges) == len(columns) > 0:
        raise ValueError(f"{name}: bins and range need an entry for each of the {len(columns)} coordinates")
    dtype = result_type([column.dtype for column in columns], columns[0].device)
    columns = [column if column.dtype == dtype else copy(column, dtype) for column in columns]
    device = columns[0].device
    made = (_edges_along(name, *parts) for parts in zip(columns, bins, ranges, strict=True))
    edges = [_on_device(name, along, dtype, device, bool(density)) for along in made]
    counts, returned = _counts(name, columns, edges, weights, fitted(k.f64, device))
    return _density(counts, edges) if density else counts, returned


@as_in_numpy
def histogramdd(
    sample: ArrayT | HostData,
    bins: int | ArrayLike = 10,
    range: Sequence[Range] | None = None,
    density: bool | None = None,
    weights: ArrayLike | None = None,
) -> tuple[ArrayT, list[ArrayT]]:
    """The histogram of points, given as the rows of an array or as a sequence of coordinates, and its edges.

    >>> ts.histogramdd(np.array([[0, 0], [1, 1], [1, 1]]), bins=2)[0]
    array([[1., 0.],
           [0., 2.]])
    """
    is_split = isinstance(sample, list | tuple) and any(np.ndim(x) for x in sample[:1])
    columns, amounts, restore = _with_weights(
        "histogramdd", cast(Any, sample) if is_split else [sample], weights
    )
    if not is_split and columns[0].ndim == 2:
        columns = list(columns[0].T)
    counts, edges = _histogram_of_columns("histogramdd", columns, _on_host(bins), range, density, amounts)
    return restore(counts), list(map(restore, edges))


@as_in_numpy
def histogram2d(
    x: ArrayT | HostData,
    y: ArrayLike,
    bins: int | ArrayLike = 10,
    range: Sequence[Range] | None = None,
    density: bool | None = None,
    weights: ArrayLike | None = None,
) -> tuple[ArrayT, ArrayT, ArrayT]:
    """The histogram of points in a plane, with x along the first axis, and the edges along x and along y.

    >>> ts.histogram2d([0, 1, 1], [0, 1, 1], bins=2)[0]
    array([[1., 0.],
           [0., 2.]])
    """
    columns, amounts, restore = _with_weights("histogram2d", [x, y], weights)
    given = _on_host(bins)
    if hasattr(given, "__len__") and len(given) > 2:  # edges for both axes
        given = [given, given]
    counts, edges = _histogram_of_columns("histogram2d", columns, given, range, density, amounts)
    return restore(counts), restore(edges[0]), restore(edges[1])
