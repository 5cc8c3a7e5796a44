"""Views that change an array's shape, and the copies that make one contiguous."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tensight.array import Array, operands, shortcut
from tensight.array.core import Shape
from tensight.array.operators import operations, registered
from tensight.ops import copy as copying
from tensight.ops.elementwise.schedule import Axis, broadcast_strides, merged


def as_shape(shape: Any) -> Shape:
    is_several = type(shape) is tuple or isinstance(shape, Sequence) or getattr(shape, "ndim", False)
    return tuple(map(operator.index, shape if is_several else [shape]))


def reduced_axes(operation: str, array: Array, axis: int | Sequence[int]) -> tuple[int, ...]:
    """The axes to remove. As in NumPy, a lone 0 or -1 names none of a 0-d array's."""
    if not array.ndim and not isinstance(axis, Sequence) and operator.index(axis) in (0, -1):
        return ()
    return normalize_axis_tuple(axis, array.ndim, operation)


@registered
@shortcut
def transpose(x: Any, axes: Sequence[int] | None = None) -> Any:
    """A view with the axes in the given order, or reversed."""
    (array,), restore = operands("transpose", x)
    order = range(array.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, array.ndim, "transpose")
    if len(order) != array.ndim:
        raise ValueError(f"transpose: axes {axes} do not match shape {array.shape}")
    return restore(array.permuted(order))


def reshaped_view(array: Array, shape: Shape) -> Array | None:
    """None if the elements would have to move."""
    if 0 in shape:
        return array.restrided(shape)
    runs = merged(Axis(size, (stride,)) for size, stride in zip(array.shape, array.strides, strict=True))
    strides, left, stride = [], 1, 1
    for size in reversed(shape):
        if left == 1 and size != 1:
            left, (stride,) = runs.pop()
        if left % size:
            return None
        strides.append(stride)
        left, stride = left // size, stride * size
    return array.restrided(shape, strides[::-1])


def reshaped(array: Array, shape: Shape) -> Array:
    view = reshaped_view(array, shape)
    return copying.copy(array, None, tuple(shape)) if view is None else view


@registered
@shortcut
def reshape(x: Any, shape: int | Sequence[int]) -> Any:
    """The same elements in row-major order: a view where the strides allow one. One size may be -1."""
    (array,), restore = operands("reshape", x)
    wanted = sizes = as_shape(shape)
    if wanted.count(-1) == 1 and (known := -math.prod(wanted)) > 0:
        sizes = tuple(array.size // known if size == -1 else size for size in wanted)
    if min(sizes, default=0) < 0 or math.prod(sizes) != array.size:
        raise ValueError(f"reshape: an array of shape {array.shape} does not fit shape {wanted}")
    return restore(reshaped(array, sizes))


@registered
@shortcut
def squeeze(x: Any, axis: int | Sequence[int] | None = None) -> Any:
    """A view without the given axes of size 1, or without all of them."""
    (array,), restore = operands("squeeze", x)
    ones = [number for number, size in enumerate(array.shape) if size == 1]
    dropped = ones if axis is None else reduced_axes("squeeze", array, axis)
    if not set(dropped) <= set(ones):
        raise ValueError(f"squeeze: axis {axis} of shape {array.shape} is not of size 1")
    return restore(array.permuted([number for number in range(array.ndim) if number not in dropped]))


@registered
@shortcut
def expand_dims(x: Any, axis: int | Sequence[int]) -> Any:
    """A view with axes of size 1 at the given places."""
    (array,), restore = operands("expand_dims", x)
    ndim = array.ndim + len(as_shape(axis))
    added = normalize_axis_tuple(axis, ndim, "expand_dims")
    return restore(array[tuple(None if number in added else slice(None) for number in range(ndim))])


def broadcast(operation: str, array: Array, shape: Shape) -> Array:
    pairs = zip(reversed(array.shape), reversed(shape), strict=False)
    if (
        array.ndim > len(shape)
        or min(shape, default=0) < 0
        or any(own not in (1, size) for own, size in pairs)
    ):
        raise ValueError(f"{operation}: shape {array.shape} does not broadcast to {shape}")
    return array.restrided(shape, broadcast_strides(array, len(shape)))


@registered
def broadcast_to(x: Any, shape: int | Sequence[int]) -> Any:
    """A read-only view that repeats `x` to the given shape."""
    (array,), restore = operands("broadcast_to", x)
    view = broadcast("broadcast_to", array, as_shape(shape))
    view.read_only = True
    return restore(view)


def axis_last(operation: str, array: Array, axis: int) -> tuple[Array, list[int]]:
    """A view with one axis moved to the end, and the order that moves it back."""
    axis = normalize_axis_index(axis, array.ndim, operation)
    order = [*range(axis), *range(axis + 1, array.ndim), axis]
    return array.permuted(order), [order.index(number) for number in range(array.ndim)]


@registered
@shortcut
def ascontiguousarray(x: Any) -> Any:
    """`x` in row-major order, copied only if it is not so already."""
    (array,), restore = operands("ascontiguousarray", x)
    return restore(copying.contiguous(array))


@registered
@shortcut
def copy(x: Any) -> Any:
    """A copy in row-major order."""
    (array,), restore = operands("copy", x)
    return restore(copying.copy(array))


operations.update({name: operator.attrgetter(name) for name in ("shape", "ndim", "size")})
