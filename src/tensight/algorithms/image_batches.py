"""Launching kernels on batches of images: views that they can read, parts that they can bind, and their grids."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from tensight import kernel as k
from tensight.algorithms.copy import contiguous
from tensight.algorithms.rounding import runs
from tensight.algorithms.views import reshaped_view
from tensight.array import Array, limits
from tensight.backends import Device


def with_dense_rows(x: Array, shape: Sequence[int], *, any_stride: bool = False) -> Array:
    """`x` reshaped so that its last axis is dense: a view where a kernel can bind one, and otherwise a copy.

    With `any_stride`, a view will do whatever its strides. Axes of size 1 do not count.
    """
    view = reshaped_view(x, tuple(shape))
    if view is not None and limits.can_bind(x):
        steps = [stride for size, stride in zip(view.shape, view.strides, strict=True) if size > 1]
        if any_stride or not steps or (steps[-1] == 1 and all(step > 0 for step in steps)):
            return view
    return contiguous(x).restrided(shape)


def index_range(x: Array) -> tuple[int, int]:
    """The lowest index that `x` reaches, and one past the highest, both counted from its first element."""
    byte_range, size = x.byte_range, x.dtype.itemsize
    return (byte_range.low - byte_range.first) // size, (byte_range.high - byte_range.first) // size


def bindable_batches(*arrays: Array | None) -> Iterator[list[Any]]:
    """Split arrays alike along their first axis, into parts that one launch can bind.

    Each must be contiguous, or come from `with_dense_rows`.
    """
    given = [array for array in arrays if array is not None]
    device, count = given[0].device, given[0].shape[0]
    if all(limits.fits_launch(device, nbytes=array.nbytes) for array in given):
        yield list(arrays)
        return
    step = limits.most_per_launch(device, nbytes=max(array.nbytes // count for array in given))
    for first, size in runs(count, step):
        yield [None if array is None else array[first : first + size] for array in arrays]


def flat_index(sizes: Sequence[Any], positions: Sequence[Any], leading: Any = None) -> Any:
    """In a kernel, the row-major number of (`leading`, *`positions`)."""
    for size, position in zip(sizes, positions, strict=True):
        leading = position if leading is None else leading * size + position
    return leading


def unravel_index(number: Any, sizes: Sequence[Any]) -> list[Any]:
    """The inverse of `flat_index`: the leading part, and then a position for each size."""
    found = []
    for size in reversed(sizes):
        number, whole = number // size, number
        found.append(whole - number * size)
    return [number, *reversed(found)]


GridDivisors: TypeAlias = tuple[k.Divisor, ...]
"""The sizes of a grid's axes after the first, prepared for fast division."""


def thread_grid(device: Device, shape: Sequence[int]) -> tuple[tuple[int, int], GridDivisors]:
    """A launch grid with a thread for each index of `shape`, and the kernel's argument for `thread_position`.

    A CPU's lanes follow the last axis. A GPU's threads run on into the next row, so that short rows leave none idle.
    """
    grid = (math.prod(shape), 1) if device.target.is_gpu else (shape[-1], math.prod(shape[:-1]))
    return grid, tuple(map(k.divisor, shape[1:]))


def thread_position(divisors: GridDivisors) -> list[Any]:
    """This thread's index, along each axis of the shape that `thread_grid` was given."""
    x, y = k.position()
    number, found = (x, []) if k.target().is_gpu else (y, [x])
    for size in reversed(divisors[: len(divisors) - len(found)]):
        number, rest = size.divide(number)
        found.append(rest)
    return [number, *reversed(found)]
