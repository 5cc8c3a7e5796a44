"""Evenly spaced numbers, grids of coordinates, and triangular and diagonal matrices."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from numpy.typing import DTypeLike

from tensight import kernel
from tensight.algorithms.views import as_shape, broadcast
from tensight.array import Array, asarray
from tensight.array.docstrings import as_in_numpy
from tensight.array.dtypes import as_dtype, fitted
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.backends import Device
from tensight.graph import differentiable
from tensight.ops.elementwise.api import floor, power, where
from tensight.ops.shape.creation import arange, eye, zeros
from tensight.ops.shape.joining import stack
from tensight.ops.shape.views import copy, reshape
from tensight.routines.base import arrays, routine
from tensight.routines.shapes import diagonal

Place = str | Device | None


@routine
def _interpolated(steps: Array, start: Any, stop: Any, divisions: int, endpoint: bool) -> Array:
    steps = steps[(..., *[None] * max(getattr(x, "ndim", 0) for x in (start, stop)))]
    values: Array = steps * ((stop - start) / max(divisions, 1)) + start
    return where(steps == divisions, stop, values) if endpoint and divisions > 0 else values


@as_in_numpy
def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: DTypeLike | None = None,
    device: Place = None,
) -> Array:
    """`num` evenly spaced numbers, as an `Array`.

    >>> ts.linspace(0, 1, 3).tolist()
    [0.0, 0.5, 1.0]
    """
    if num < 0:
        raise ValueError(f"linspace: num cannot be {num}")
    device = device or next((x.device for x in (start, stop) if type(x) is Array), None)
    steps = arange(0.0, num, device=device)
    ends = [asarray(x, device=steps.device) for x in (start, stop)]
    first, last = (x.astype(steps.dtype) for x in ends)
    values = _interpolated(steps, first, last, num - endpoint, endpoint)
    given = [x.dtype for x, own in zip(ends, (start, stop), strict=True) if hasattr(own, "dtype")]
    if dtype is None and given and all(x == kernel.f32 for x in given):
        dtype = kernel.f32
    is_whole = dtype is not None and as_dtype(dtype, steps.device).kind in "iu"
    return asarray(floor(values) if is_whole else values, dtype)


@as_in_numpy
def logspace(
    start: float, stop: float, num: int = 50, endpoint: bool = True, base: float = 10.0, *,
    dtype: DTypeLike | None = None, device: Place = None,
) -> Array:  # fmt: skip
    """`base` to the powers that `linspace` gives.

    >>> ts.logspace(0, 2, 3, base=2).tolist()
    [1.0, 2.0, 4.0]
    """
    return asarray(power(base, linspace(start, stop, num, endpoint, device=device)), dtype)


@as_in_numpy
def identity(n: int, dtype: DTypeLike | None = None, *, device: Place = None) -> Array:
    """`eye` of a square.

    >>> ts.identity(2, "int32").tolist()
    [[1, 0], [0, 1]]
    """
    return eye(n, dtype=dtype, device=device)


def _crossed(vectors: Sequence[Array], axes: Sequence[int], sparse: bool) -> list[Array]:
    """Views of each vector along its axis of a grid."""
    views = [
        reshape(x, [x.size if n == axis else 1 for n in range(len(axes))])
        for x, axis in zip(vectors, axes, strict=True)
    ]
    shape = tuple(vectors[axis].size for axis in axes)
    return views if sparse else [broadcast("meshgrid", view, shape) for view in views]


@as_in_numpy
@differentiable
def meshgrid(
    *given: ArrayT | HostData, copy: bool = True, sparse: bool = False, indexing: Literal["xy", "ij"] = "xy"
) -> tuple[ArrayT, ...]:
    """The coordinates of a grid, from those along each of its axes.

    >>> [x.tolist() for x in ts.meshgrid([1, 2], [3])]
    [[[1, 2]], [[3, 3]]]
    """
    if indexing not in ("xy", "ij"):
        raise ValueError(f'meshgrid: indexing must be "xy" or "ij", not {indexing!r}')
    if not given:
        return ()
    vectors, restore = arrays("meshgrid", *given)
    axes = [1, 0, *range(2, len(given))] if indexing == "xy" and len(given) > 1 else range(len(given))
    return tuple(restore(view.copy() if copy else view) for view in _crossed(vectors, axes, sparse))


@as_in_numpy
def ix_(*given: ArrayT | HostData) -> tuple[ArrayT, ...]:
    """Indices that pick every combination of some lists of integers.

    >>> [x.shape for x in ts.ix_([0, 1], [2, 3, 4])]
    [(2, 1), (1, 3)]
    """
    if any(x.dtype.kind not in "iu" or x.ndim != 1 for x in arrays("ix_", *given)[0]):
        raise ValueError("ix_: takes 1-D arrays of integers; for a mask, pass flatnonzero(mask)")
    return meshgrid(*given, copy=False, sparse=True, indexing="ij")


@as_in_numpy
def indices(dimensions: Sequence[int], dtype: DTypeLike | None = None, *, device: Place = None) -> Array:
    """Each element's index along each axis of a shape, stacked.

    >>> ts.indices((1, 2)).tolist()
    [[[0, 0]], [[0, 1]]]
    """
    ramps = [arange(size, dtype=dtype, device=device) for size in as_shape(dimensions)]
    return stack(_crossed(ramps, range(len(ramps)), sparse=False))


class _Grid:
    """Makes grids from slices, as `numpy.mgrid` or `numpy.ogrid`, on the device of `ts.on`.

    >>> ts.mgrid[:1, 0:1:3j].tolist()
    [[[0.0, 0.0, 0.0]], [[0.0, 0.5, 1.0]]]
    """

    def __init__(self, sparse: bool) -> None:
        self._sparse = sparse

    def __getitem__(self, key: slice | tuple[slice, ...]) -> Any:
        ramps = [
            linspace(x.start or 0, x.stop, int(abs(x.step)))
            if isinstance(x.step, complex)
            else arange(x.start or 0, x.stop, x.step or 1)
            for x in (key if isinstance(key, tuple) else [key])
        ]
        if not isinstance(key, tuple):
            return ramps[0]
        dtype = min((x.dtype for x in ramps), key=lambda dtype: dtype.kind)  # floats, if there are any
        views = _crossed([asarray(x, dtype) for x in ramps], range(len(ramps)), self._sparse)
        return tuple(views) if self._sparse else stack(views)


mgrid, ogrid = _Grid(sparse=False), _Grid(sparse=True)


def _triangle(name: str, x: ArrayT | HostData, k: int) -> ArrayT:
    (array,), restore = arrays(name, x)
    if not array.ndim:
        raise ValueError(f"{name}: needs a matrix, not shape ()")
    rows, columns = (arange(size, dtype="int32", device=array.device) for size in (array.shape * 2)[-2:])
    above = columns - rows[:, None]
    return restore(where(above <= k if name == "tril" else above >= k, array, array.dtype.type(0)))


@as_in_numpy
@routine
def tril(x: ArrayT | HostData, k: int = 0) -> ArrayT:
    """A copy of each matrix with zeros above its `k`th diagonal.

    >>> ts.tril([[1, 2], [3, 4]]).tolist()
    [[1, 0], [3, 4]]
    """
    return _triangle("tril", x, k)


@as_in_numpy
@routine
def triu(x: ArrayT | HostData, k: int = 0) -> ArrayT:
    """A copy of each matrix with zeros below its `k`th diagonal.

    >>> ts.triu([[1, 2], [3, 4]]).tolist()
    [[1, 2], [0, 4]]
    """
    return _triangle("triu", x, k)


@as_in_numpy
@differentiable
def diag(x: ArrayT | HostData, k: int = 0) -> ArrayT:
    """The matrix that has a vector on its `k`th diagonal, or a copy of a matrix's diagonal.

    >>> ts.diag([1, 2]).tolist()
    [[1, 0], [0, 2]]
    """
    (array,), restore = arrays("diag", x)
    if array.ndim not in (1, 2):
        raise ValueError(f"diag: needs a vector or a matrix, not shape {array.shape}")
    if array.ndim == 2:
        return restore(copy(diagonal(array, k)))
    matrix = zeros((array.size + abs(k),) * 2, array.dtype, device=array.device)
    diagonal(matrix, k)[...] = array
    return restore(matrix)


@as_in_numpy
def unravel_index(indices: ArrayT | HostData, shape: int | Sequence[int]) -> tuple[ArrayT, ...]:
    """Each axis's index, from indices into the flattened array. It waits for the device, to check them.

    >>> ts.unravel_index([5], (2, 3))
    (array([1]), array([2]))
    """
    (flat,), restore = arrays("unravel_index", indices)
    sizes = as_shape(shape)
    if flat.dtype.kind not in "iu":
        raise TypeError(f"unravel_index: indices must be integers, not {flat.dtype}")
    if ((flat < 0) | (flat >= math.prod(sizes))).any():
        raise ValueError(f"unravel_index: an index is out of bounds for shape {sizes}")
    flat = asarray(flat, fitted(kernel.i64, flat.device))
    return tuple(restore(flat // math.prod(sizes[n + 1 :]) % size) for n, size in enumerate(sizes))


@as_in_numpy
def ravel_multi_index(multi_index: Sequence[ArrayT | HostData], dims: Sequence[int]) -> ArrayT:
    """Indices into the flattened array, from each axis's. It waits for the device, to check them.

    >>> ts.ravel_multi_index(([1], [2]), (2, 3))
    array([5])
    """
    (found, restore), sizes = arrays("ravel_multi_index", *multi_index), as_shape(dims)
    flat = zeros((), dtype := fitted(kernel.i64, found[0].device), device=found[0].device)
    if len(found) != len(sizes) or math.prod(sizes) > 1 << 8 * dtype.itemsize - 1:
        raise ValueError(
            f"ravel_multi_index: {len(found)} indices cannot give an {dtype} index of shape {sizes}"
        )
    for index, size in zip(found, sizes, strict=True):
        if index.dtype.kind not in "iu":
            raise TypeError(f"ravel_multi_index: indices must be integers, not {index.dtype}")
        if ((index < 0) | (index >= size)).any():
            raise ValueError(f"ravel_multi_index: an index is out of bounds for shape {sizes}")
        flat = flat * size + asarray(index, dtype)
    return restore(flat)
