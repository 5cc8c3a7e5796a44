"""Views that change an array's shape, and the copies that make one contiguous."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

from tensight.algorithms import copy as copying
from tensight.algorithms.views import as_shape, broadcast, reshaped
from tensight.array import Array, operands
from tensight.array.operators import operations, registered
from tensight.graph import operation


def reduced_axes(operation: str, array: Array, axis: int | Sequence[int]) -> tuple[int, ...]:
    """The axes to remove. As in NumPy, a lone 0 or -1 names none of a 0-d array's."""
    if not array.ndim and not isinstance(axis, Sequence) and operator.index(axis) in (0, -1):
        return ()
    return normalize_axis_tuple(axis, array.ndim, operation)


@registered
@operation
def transpose(x: Any, axes: Sequence[int] | None = None) -> Any:
    """A view with the axes in the given order, or reversed."""
    (array,), restore = operands("transpose", x)
    order = range(array.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, array.ndim, "transpose")
    if len(order) != array.ndim:
        raise ValueError(f"transpose: axes {axes} do not match shape {array.shape}")
    return restore(array.permuted(order))


@registered
@operation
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
@operation
def squeeze(x: Any, axis: int | Sequence[int] | None = None) -> Any:
    """A view without the given axes of size 1, or without all of them."""
    (array,), restore = operands("squeeze", x)
    ones = [number for number, size in enumerate(array.shape) if size == 1]
    dropped = ones if axis is None else reduced_axes("squeeze", array, axis)
    if not set(dropped) <= set(ones):
        raise ValueError(f"squeeze: axis {axis} of shape {array.shape} is not of size 1")
    return restore(array.permuted([number for number in range(array.ndim) if number not in dropped]))


@registered
@operation
def expand_dims(x: Any, axis: int | Sequence[int]) -> Any:
    """A view with axes of size 1 at the given places."""
    (array,), restore = operands("expand_dims", x)
    ndim = array.ndim + len(as_shape(axis))
    added = normalize_axis_tuple(axis, ndim, "expand_dims")
    return restore(array[tuple(None if number in added else slice(None) for number in range(ndim))])


@registered
def broadcast_to(x: Any, shape: int | Sequence[int]) -> Any:
    """A read-only view that repeats `x` to the given shape."""
    (array,), restore = operands("broadcast_to", x)
    view = broadcast("broadcast_to", array, as_shape(shape))
    view.read_only = True
    return restore(view)


@registered
@operation
def ascontiguousarray(x: Any) -> Any:
    """`x` in row-major order, copied only if it is not so already."""
    (array,), restore = operands("ascontiguousarray", x)
    return restore(copying.contiguous(array))


@registered
@operation
def copy(x: Any) -> Any:
    """A copy in row-major order."""
    (array,), restore = operands("copy", x)
    return restore(copying.copy(array))


operations.update({name: operator.attrgetter(name) for name in ("shape", "ndim", "size")})
