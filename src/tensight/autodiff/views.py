"""The gradient of a buffer, from those of its views.

A slice, a transpose or a broadcast is no node of the graph. So a gradient arrives together with the view that it is
of, and is brought into the buffer's own layout only when the buffer's producer needs it.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import tensight as ts
from tensight import kernel as k
from tensight.algorithms.copy import copy_into, fill
from tensight.algorithms.map.schedule import map_into
from tensight.algorithms.views import reshaped
from tensight.array import Array, empty
from tensight.array.core import Shape
from tensight.array.dtypes import fitted
from tensight.graph import primitive
from tensight.graph.nodes import layout_of
from tensight.ops.indexing.scatter import segment_sum


class Contribution(NamedTuple):
    view: Array
    gradient: Array
    """It has the shape and the dtype of `view`."""


class Place(NamedTuple):
    """A view of a flat array."""

    shape: Shape
    strides: Shape
    offset: int


def _by_stride(x: Array) -> list[int]:
    return sorted(range(x.ndim), key=lambda axis: -x.strides[axis])


def _simplified(view: Array, gradient: Array) -> Contribution:
    """The same with positive strides that descend, and without the axes that are broadcast or of size 1."""
    axes = list(zip(view.shape, view.strides, strict=True))
    if repeated := tuple(axis for axis, (size, stride) in enumerate(axes) if size > 1 and not stride):
        gradient = ts.sum(gradient, repeated, keepdims=True)
    index = [
        slice(None, None, -1 if stride < 0 else 1) if size > 1 and stride else 0 for size, stride in axes
    ]
    view, gradient = view[(*index, ...)], gradient[(*index, ...)]
    return Contribution(view.permuted(order := _by_stride(view)), gradient.permuted(order))


def _overlaps(view: Array) -> bool:
    """Whether a simplified view may show an element twice, as sliding windows do."""
    extent = 1
    for size, stride in zip(view.shape[::-1], view.strides[::-1], strict=True):
        if stride < extent:
            return True
        extent += (size - 1) * stride
    return False


def _add(a: k.Value, b: k.Value) -> list[k.Value]:
    return [a + b]


@primitive
def embedded(size: int, places: tuple[Place, ...], parts: tuple[Array, ...]) -> Array:
    """Flat zeros, to which each part is added at its place. No place shows an element twice."""
    fill(result := empty((size,), parts[0].dtype, parts[0].device), 0)
    copy_into(result.restrided(*places[0]), parts[0])
    for place, part in zip(places[1:], parts[1:], strict=True):
        # Into a new array first, since WebGPU cannot bind one buffer both to be read and to be written.
        map_into(
            [total := empty(part.shape, part.dtype, part.device)], _add, [result.restrided(*place), part]
        )
        copy_into(result.restrided(*place), total)
    return result


def _scattered(view: Array, gradient: Array, size: int) -> Array:
    dtype = k.i32 if size < 2**31 else fitted(k.i64, view.device)
    ramps = (
        (ts.arange(length, dtype=dtype, device=view.device) * stride)[(..., *[None] * (view.ndim - axis - 1))]
        for axis, (length, stride) in enumerate(zip(view.shape, view.strides, strict=True))
    )
    return segment_sum(sum(ramps, view.offset), gradient, size, gradient.dtype)  # type: ignore[arg-type]


def _laid_out_as(like: Array, gradient: Array) -> Array:
    """The gradient of a simplified view of all of a buffer, as that of `like`, which fills the buffer too."""
    order = _by_stride(like)
    ordered = reshaped(gradient, like.permuted(order).shape)
    return ordered.permuted([order.index(axis) for axis in range(like.ndim)])


def total(like: Array, contributions: Sequence[Contribution]) -> Array:
    """The gradient of `like`, given those of views of its buffer."""
    size, terms, parts = like.buffer.nbytes // like.dtype.itemsize, list[Array](), list[Contribution]()
    for view, gradient in contributions:
        if view.dtype != like.dtype:
            raise TypeError(f"there is no gradient through a view of {like.dtype} as {view.dtype}")
        if layout_of(view) == layout_of(like):
            terms.append(gradient)
            continue
        view, gradient = simple = _simplified(view, gradient)
        if view.fills_buffer and like.fills_buffer:
            terms.append(_laid_out_as(like, gradient))
        elif _overlaps(view):
            terms.append(_scattered(view, gradient, size).restrided(like.shape, like.strides, like.offset))
        else:
            parts.append(simple)
    if parts:
        places = tuple(Place(view.shape, view.strides, view.offset) for view, _ in parts)
        flat = embedded(size, places, tuple(gradient for _, gradient in parts))
        terms.append(flat.restrided(like.shape, like.strides, like.offset))
    result: Array = functools.reduce(operator.add, terms)
    return result
