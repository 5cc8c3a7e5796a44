"""Views that change an array's shape, and the copies that make one contiguous."""

import math
from collections.abc import Sequence
from typing import cast

from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from tensight import symbolic
from tensight.algorithms import copy as copying
from tensight.algorithms.views import as_shape, broadcast, reshaped, reshaped_view
from tensight.array import Array, operands
from tensight.array.dtypes import named
from tensight.array.typing import ArrayT, HostData
from tensight.graph import differentiable, operation


def reduced_axes(operation: str, array: Array, axis: int | Sequence[int]) -> tuple[int, ...]:
    """The axes that a reduction or `squeeze` removes. As in NumPy, a lone 0 or -1 names none of a 0-d array's."""
    if not array.ndim and not isinstance(axis, Sequence) and symbolic.index(axis) in (0, -1):
        return ()
    return normalize_axis_tuple(axis, array.ndim, operation)


@operation
def transpose(x: ArrayT | HostData, axes: Sequence[int] | None = None) -> ArrayT:
    """Permute the axes.

    Args:
        x: An array.
        axes: For each axis of the result, the axis of `x` that it is. By default they are reversed.

    Returns:
        A view of `x`.

    >>> ts.transpose(np.zeros((48, 64, 3)), (2, 0, 1)).shape
    (3, 48, 64)
    """
    (array,), restore = operands("transpose", x)
    order = range(array.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, array.ndim, "transpose")
    if len(order) != array.ndim:
        raise ValueError(f"transpose: axes {axes} do not match shape {array.shape}")
    return cast(ArrayT, restore(array.permuted(order)))


@operation
def reshape(
    x: ArrayT | HostData, shape: int | Sequence[int], order: str = "C", *, copy: bool | None = None
) -> ArrayT:
    """The same elements, in row-major order, in another shape.

    Args:
        x: An array.
        shape: The new shape. One size may be -1, and is then worked out.
        order: "C" to read and place the elements row by row, or "F" column by column.
        copy: True always copies, and False raises `ValueError` rather than copy.

    Returns:
        A view of `x` where its strides allow one, and otherwise a copy.

    >>> ts.reshape(np.arange(6), (2, -1))
    array([[0, 1, 2],
           [3, 4, 5]])
    """
    (array,), restore = operands("reshape", x)
    wanted = sizes = as_shape(shape)
    if wanted.count(-1) == 1 and (known := -math.prod(wanted)) > 0:
        sizes = tuple(array.size // known if size == -1 else size for size in wanted)
    if min(sizes, default=0) < 0 or math.prod(sizes) != array.size:
        raise ValueError(f"reshape: an array of shape {array.shape} does not fit shape {wanted}")
    if order not in ("C", "F"):
        raise ValueError(f'reshape: order must be "C" or "F", not {order!r}')
    array, sizes = (array, sizes) if order == "C" else (array.T, sizes[::-1])
    if copy is False and reshaped_view(array, sizes) is None:
        raise ValueError(f"reshape: this array cannot have shape {wanted} without a copy")
    result = copying.copy(array, None, sizes) if copy else reshaped(array, sizes)
    return cast(ArrayT, restore(result if order == "C" else result.T))


@operation
def squeeze(x: ArrayT | HostData, axis: int | Sequence[int] | None = None) -> ArrayT:
    """Remove axes of size 1.

    Args:
        x: An array.
        axis: The axes to remove, each of which must have size 1. By default all that do.

    Returns:
        A view of `x`.

    >>> ts.squeeze(np.zeros((1, 3, 1)), 0).shape
    (3, 1)
    """
    (array,), restore = operands("squeeze", x)
    ones = [number for number, size in enumerate(array.shape) if size == 1]
    dropped = ones if axis is None else reduced_axes("squeeze", array, axis)
    if not set(dropped) <= set(ones):
        raise ValueError(f"squeeze: axis {axis} of shape {array.shape} is not of size 1")
    return cast(
        ArrayT, restore(array.permuted([number for number in range(array.ndim) if number not in dropped]))
    )


@operation
def expand_dims(x: ArrayT | HostData, axis: int | Sequence[int] = 0) -> ArrayT:
    """Insert axes of size 1.

    Args:
        x: An array.
        axis: Where the new axes are in the result.

    Returns:
        A view of `x`.

    >>> ts.expand_dims(np.zeros((4, 5)), (0, -1)).shape
    (1, 4, 5, 1)
    """
    (array,), restore = operands("expand_dims", x)
    ndim = array.ndim + len(as_shape(axis))
    added = normalize_axis_tuple(axis, ndim, "expand_dims")
    return cast(
        ArrayT, restore(array[tuple(None if number in added else slice(None) for number in range(ndim))])
    )


@differentiable
def broadcast_to(x: ArrayT | HostData, shape: int | Sequence[int]) -> ArrayT:
    """Repeat an array to a shape, without copying it.

    Args:
        x: An array.
        shape: A shape that that of `x` broadcasts to.

    Returns:
        A read-only view of `x`.

    >>> ts.broadcast_to(np.array([1, 2]), (2, 2))
    array([[1, 2],
           [1, 2]])
    """
    (array,), restore = operands("broadcast_to", x)
    view = broadcast("broadcast_to", array, as_shape(shape))
    view.read_only = True
    return cast(ArrayT, restore(view))


@operation
def ascontiguousarray(x: ArrayT | HostData, dtype: DTypeLike | None = None) -> ArrayT:
    """The same values, laid out in row-major order.

    Args:
        x: An array.
        dtype: That of the result; by default that of `x`.

    Returns:
        An array that shares the memory of `x` if that is row-major already, and otherwise a copy.

    >>> ts.ascontiguousarray(np.zeros((2, 3)).T).flags.c_contiguous
    True
    """
    (array,), restore = operands("ascontiguousarray", x)
    is_kept = dtype is None or named(dtype) == array.dtype
    return cast(ArrayT, restore(copying.contiguous(array if is_kept else array.astype(dtype))))


@operation
def copy(x: ArrayT | HostData) -> ArrayT:
    """Copy an array, on its device.

    Args:
        x: An array.

    Returns:
        A row-major array with memory of its own.

    >>> x = np.array([1, 2])
    >>> y = ts.copy(x)
    >>> x[0] = 9
    >>> y
    array([1, 2])
    """
    (array,), restore = operands("copy", x)
    return cast(ArrayT, restore(copying.copy(array)))
