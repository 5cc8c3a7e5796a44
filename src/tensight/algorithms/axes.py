"""Axes and strides: merging axes, broadcasting, and the order of a result in memory."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.array import Array


class Axis(NamedTuple):
    """An axis that several operands share."""

    size: int
    strides: tuple[int, ...]
    """One for each operand, in elements."""


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """Axes, outermost first, with those of size 1 dropped and neighbours joined where every operand allows."""
    kept: list[Axis] = []
    for axis in axes:
        if kept and kept[-1].strides == tuple(stride * axis.size for stride in axis.strides):
            kept[-1] = Axis(kept[-1].size * axis.size, axis.strides)
        elif axis.size != 1:
            kept.append(axis)
    return kept


def broadcast_strides(array: Array, ndim: int) -> tuple[int, ...]:
    """The strides of `array` when it is broadcast to `ndim` axes: 0 along new axes and those of size 1."""
    own = (0 if size == 1 else stride for size, stride in zip(array.shape, array.strides, strict=True))
    return (*[0] * (ndim - array.ndim), *own)


def memory_order(shape: tuple[int, ...], arrays: list[Array]) -> list[int]:
    """A result's axes, outermost first: as in the arrays that are not broadcast if they agree, or else row-major."""
    long = [axis for axis, size in enumerate(shape) if size > 1]
    orders = {
        tuple(sorted(long, key=lambda axis: -abs(strides[axis])))
        for strides in (broadcast_strides(array, len(shape)) for array in arrays)
        if all(strides[axis] for axis in long)
    }
    moved = iter(orders.pop() if len(orders) == 1 and 0 not in shape else long)
    return [next(moved) if size > 1 else axis for axis, size in enumerate(shape)]


def offsets(axes: Sequence[Any], index: k.Value) -> list[k.Value]:
    """In a kernel, each operand's offset of the element that has a row-major `index` over these `Axis` records."""
    totals = [k.constant(0, index.dtype)] * len(axes[0].strides)
    for number in reversed(range(len(axes))):
        size, strides = axes[number]
        digit, index = (index % size, index // size) if number else (index, index)
        totals = [total + digit * stride for total, stride in zip(totals, strides, strict=True)]
    return totals


def is_in_order(array: Array, like: Array) -> bool:
    """Whether the axes that an array moves along lie in memory as those of `like` do, to which it broadcasts."""
    if array.strides == like.strides or array.ndim < 2:
        return True
    strides = broadcast_strides(array, like.ndim)
    axes = [n for n in range(like.ndim) if like.shape[n] > 1 and strides[n]]
    return sorted(axes, key=lambda n: abs(strides[n])) == sorted(axes, key=lambda n: abs(like.strides[n]))


def may_overlap_itself(array: Array) -> bool:
    """Whether two of its elements may be the same memory, as in sliding windows."""
    if array.is_contiguous:
        return False
    reach = 0  # how far the axes with smaller strides go
    for step, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and step <= reach:
            return True
        reach += step * (size - 1)
    return False
