"""Fitting a kernel to a batch of images: views that it can read, parts that it can bind, and its items."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from tensight import kernel as k
from tensight.algorithms.copy import contiguous
from tensight.algorithms.views import reshaped_view
from tensight.array import Array, limits
from tensight.backends import Device


def in_rows(x: Array, shape: Sequence[int], *, any_step: bool = False) -> Array:
    """`x` in another shape: a view if it can be bound and, unless `any_step` will do, its rows are dense."""
    view = reshaped_view(x, tuple(shape))
    if view is not None and limits.can_bind(x):
        steps = [stride for size, stride in zip(view.shape, view.strides, strict=True) if size > 1]
        if any_step or not steps or steps[-1] == min(steps) == 1:
            return view
    return contiguous(x).restrided(shape)


def reach_of(x: Array) -> tuple[int, int]:
    """The indices, from its first element, of the lowest that `x` reaches and of just past the highest."""
    window, size = x.byte_range, x.dtype.itemsize
    return (window.low - window.first) // size, (window.high - window.first) // size


def bindable_batches(*arrays: Array | None) -> Iterator[list[Any]]:
    """Arrays that are contiguous or `in_rows`, cut alike along their first axis into parts that can be bound."""
    given = [array for array in arrays if array is not None]
    step = limits.most_per_launch(given[0].device, nbytes=max(array.nbytes // len(array) for array in given))
    for first in range(0, len(given[0]), step):
        yield [None if array is None else array[first : first + step] for array in arrays]


def flat_index(sizes: Sequence[Any], positions: Sequence[Any], leading: Any = None) -> Any:
    """In a kernel, the row-major number of (`leading`, *`positions`)."""
    for size, position in zip(sizes, positions, strict=True):
        leading = position if leading is None else leading * size + position
    return leading


def digits(number: Any, sizes: Sequence[Any]) -> list[Any]:
    """The inverse of `flat_index`: the leading part, and then a position for each size."""
    found = []
    for size in reversed(sizes):
        number, whole = number // size, number
        found.append(whole - number * size)
    return [number, *reversed(found)]


Items: TypeAlias = tuple[k.Divisor, ...]


def numbered(device: Device, shape: Sequence[int]) -> tuple[tuple[int, int], Items]:
    """A grid with an item for each place in `shape`, and the argument from which its kernel finds that place.

    A CPU's lanes follow the last axis. A GPU's run on through, so that short rows leave none idle.
    """
    grid = (math.prod(shape), 1) if device.target.is_gpu else (shape[-1], math.prod(shape[:-1]))
    return grid, tuple(map(k.divisor, shape[1:]))


def item_position(items: Items) -> list[Any]:
    """This item's place in the shape that was `numbered`."""
    x, y = k.position()
    number, found = (x, []) if k.target().is_gpu else (y, [x])
    for size in reversed(items[: len(items) - len(found)]):
        number, rest = size.divide(number)
        found.append(rest)
    return [number, *reversed(found)]
