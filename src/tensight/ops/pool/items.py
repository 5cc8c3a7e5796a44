"""Numbering the items of a kernel that works on a batch of images."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from tensight import kernel as k
from tensight.array import Array
from tensight.backends import Device


def bindable_batches(*arrays: Array | None) -> Iterator[list[Any]]:
    """Contiguous arrays, cut alike along their first axis into parts that their device can bind."""
    given = [array for array in arrays if array is not None]
    step = max(1, given[0].device.window_limit // max(array.nbytes // len(array) for array in given))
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


def item_position(sizes: Sequence[Any]) -> list[Any]:
    """This item's place in (batch, *`sizes`), in a kernel launched on an `item_grid`."""
    x, y = k.position()
    return digits(x, sizes) if k.target().is_gpu else [*digits(y, sizes[:-1]), x]


def item_grid(device: Device, shape: Sequence[int]) -> tuple[int, int]:
    """A CPU's lanes follow the last axis. A GPU's run on through, so that short rows leave none idle."""
    return (math.prod(shape), 1) if device.target.is_gpu else (shape[-1], math.prod(shape[:-1]))
