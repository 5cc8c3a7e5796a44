"""Gathering, scattering, and selecting by value."""

from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

import tensight as ts
from tensight import kernel as k
from tensight import symbolic
from tensight.array import Array
from tensight.onnx.table import Tensor, operator
from tensight.onnx.translations.shapes import along, only
from tensight.onnx.values import MOST_ON_HOST, device_dtype, moved, on_device, pinned

out_of_bounds: ContextVar[list[Array]] = ContextVar("out_of_bounds")
"""The flags of the node that is being traced. They are read once the plan has run, so that it need not wait."""

_REDUCTIONS = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


def within_bounds(index: Tensor, size: int) -> Any:
    """An index on the device, counted from the start, and safe to use even if it is flagged as out of bounds."""
    if index.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, not {index.dtype}")
    if index.size and not size:
        raise IndexError("an empty axis cannot be indexed")
    if type(index) is np.ndarray:
        if index.size and not (-size <= int(index.min()) and int(index.max()) < size):
            raise IndexError(f"an index is out of bounds for an axis of length {size}")
        if not index.size or index.min() >= 0:
            return on_device(index)
        index = on_device(index)
    else:
        index = on_device(index)
        out_of_bounds.get().append(ts.any((index < -size) | (index >= size)))
    return ts.clip(ts.where(index < 0, index + size, index), 0, size - 1)


@operator("Gather", host="raw")
def gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis = normalize_axis_index(axis, x.ndim)
    if type(indices) is not Array and type(x) is not Array and max(x.size, indices.size) <= MOST_ON_HOST:
        return moved(lambda numbers, at: np.take(numbers, at, axis), [x, indices], [0])
    if type(indices) is not Array and not indices.ndim:
        return on_device(x)[(*[slice(None)] * axis, pinned(indices).item(), ...)]
    return ts.take(on_device(x), within_bounds(indices, x.shape[axis]), axis, mode="clip")


@operator("GatherElements", host="raw")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis, x = normalize_axis_index(axis, x.ndim), on_device(x)
    for other, size in enumerate(indices.shape):
        x = x if other == axis else along(x, other, slice(size))
    return ts.take_along_axis(x, within_bounds(indices, x.shape[axis]), axis, mode="clip")


def _counting(shape: tuple[int, ...], axis: int) -> Tensor:
    """The positions along one axis of a shape, to broadcast over the others."""
    return ts.arange(shape[axis], dtype=k.i32)[(..., *[None] * (len(shape) - 1 - axis))]


def _coordinates(indices: Tensor, sizes: tuple[int, ...]) -> list[Tensor]:
    """An index for each of the first axes, from tuples along the last axis of `indices`."""
    indices = indices if type(indices) is np.ndarray else on_device(indices)
    return [within_bounds(indices[..., n], sizes[n]) for n in range(indices.shape[-1])]


@operator("GatherND", host="raw")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batches = [_counting(indices.shape[:-1], axis) for axis in range(batch_dims)]
    if x.shape[:batch_dims] != indices.shape[:batch_dims]:
        raise ValueError(f"the first {batch_dims} axes of the data and of the indices differ")
    return on_device(x)[(*batches, *_coordinates(indices, x.shape[batch_dims:]))]


def _scattered(x: Tensor, index: tuple[Tensor, ...], updates: Tensor, reduction: str) -> Tensor:
    result = on_device(x).copy()
    if reduction == "none":
        result[index] = on_device(updates)
    elif reduction == "mean":  # of the element and its updates
        counts = ts.ones(x.shape, k.i32)
        ts.add.at(counts, index, 1)
        dtype = k.register_type(result.dtype)
        total = _scattered(result.astype(dtype), index, on_device(updates).astype(dtype), "add")
        result = (
            total / counts.astype(dtype) if k.is_float(dtype) else total // counts.astype(dtype)
        ).astype(result.dtype)
    else:
        getattr(ts, _REDUCTIONS[reduction]).at(result, index, on_device(updates))
    return result


@operator("ScatterElements", "Scatter", host="raw")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str = "none"
) -> Tensor:
    axis = normalize_axis_index(axis, x.ndim)
    if indices.ndim != x.ndim or any(n != axis and size > x.shape[n] for n, size in enumerate(indices.shape)):
        raise ValueError("the indices do not fit the data")
    index = [
        within_bounds(indices, x.shape[n]) if n == axis else _counting(indices.shape, n)
        for n in range(x.ndim)
    ]
    return _scattered(x, tuple(index), updates, reduction)


@operator("ScatterND", host="raw")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    return _scattered(x, tuple(_coordinates(indices, x.shape)), updates, reduction)


@operator("OneHot", static="depth")
def one_hot(indices: Tensor, depth: Any, values: Tensor, *, axis: int) -> Tensor:
    count, whole = int(only(depth)), indices.astype(device_dtype(k.i64), copy=False)[..., None]
    is_hot = ts.where(whole < 0, whole + count, whole) == ts.arange(count, dtype=whole.dtype)
    return ts.moveaxis(ts.where(is_hot, values[1], values[0]), -1, axis)


@operator("TopK", static="k")
def top_k(x: Tensor, k: Any, *, axis: int, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    values, indices = ts.top_k(x, symbolic.index(only(k)), axis, largest=bool(largest))
    return values, indices


@operator("NonZero", waits=True)
def nonzero(x: Tensor) -> Tensor:
    return ts.stack(ts.nonzero(x)) if x.ndim else ts.zeros((0, int(bool(x))), device_dtype(k.i64))


@operator("Compress", waits=True)
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    return ts.compress(condition, x, axis)
