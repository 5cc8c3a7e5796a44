"""Reshaping and broadcasting as views, for use inside operations."""

from collections.abc import Sequence
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from tensight import symbolic
from tensight.algorithms import copy as copying
from tensight.algorithms.axes import Axis, broadcast_strides, merged
from tensight.array import Array
from tensight.array.core import Shape


def as_shape(shape: Any) -> Shape:
    """A caller's integer, or sequence of integers, as a tuple."""
    is_several = type(shape) is tuple or isinstance(shape, Sequence) or getattr(shape, "ndim", False)
    return tuple(map(symbolic.index, shape if is_several else [shape]))


def reshaped_view(array: Array, shape: Shape) -> Array | None:
    """A view of another shape with the same row-major order, or None if the strides do not allow one."""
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
    """A view if the strides allow one, and otherwise a copy."""
    view = reshaped_view(array, shape)
    return copying.copy(array, None, tuple(shape)) if view is None else view


def broadcast(operation: str, array: Array, shape: Shape) -> Array:
    """A view that repeats `array` to `shape`. `operation` names the caller in the error if it cannot."""
    pairs = zip(reversed(array.shape), reversed(shape), strict=False)
    if (
        array.ndim > len(shape)
        or min(shape, default=0) < 0
        or any(own not in (1, size) for own, size in pairs)
    ):
        raise ValueError(f"{operation}: shape {array.shape} does not broadcast to {shape}")
    return array.restrided(shape, broadcast_strides(array, len(shape)))


def axis_last(operation: str, array: Array, axis: int) -> tuple[Array, list[int]]:
    """A view with one axis moved to the end, and the permutation that moves it back."""
    axis = normalize_axis_index(axis, array.ndim, operation)
    order = [*range(axis), *range(axis + 1, array.ndim), axis]
    return array.permuted(order), [order.index(number) for number in range(array.ndim)]


def with_axis(name: str, array: Array, axis: int | None) -> tuple[Array, int]:
    """The array, flattened if `axis` is None or it is 0-d, and the axis as a number that is not negative."""
    array = reshaped(array, (array.size,)) if axis is None or not array.ndim else array
    return array, normalize_axis_index(axis or 0, array.ndim, name)
