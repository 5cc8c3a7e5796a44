"""Chooses the tile of outputs that one item of a pooling pass computes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensight.algorithms.rounding import power_of_two
from tensight.algorithms.windows import Axis
from tensight.ops.pool.kernels.reduction import Arrays

WIDEST_VECTOR_STRIDE = 4
"""Past this, a CPU spends more on picking a row's elements out than on turning rows over."""

_FEWEST_OUTPUTS = 4  # enough to pay for working out an item's position
_ENOUGH_BYTES = 32  # on a GPU, reading so many pays for it too
_ITEMS_A_SUBGROUP = 16
_MOST_STORES = 4  # in a tile's row on a GPU; each more scatters a warp's stores further


class Side(NamedTuple):
    """What is compiled in about a tile along one axis. Offsets count from the start of its first window."""

    outputs: int
    size: int
    stride: int
    dilation: int
    before: int
    inside: int
    """Offsets from `before` up to this one are never padding, in any tile."""
    ragged: bool
    """Whether the last tile reaches past the last output."""

    @property
    def span(self) -> int:
        return (self.outputs - 1) * self.stride + (self.size - 1) * self.dilation + 1


class Tile(NamedTuple):
    sides: tuple[Side, ...]
    load_width: int
    store_width: int
    """The neighbours in memory that are read or written at once: channels if there are any, else columns."""


class _Budget(NamedTuple):
    overlap: int
    """How many times longer than the overlap with its neighbour a tile should be."""
    outputs: int
    """What fits the registers."""
    elements: int
    """How many a tile of several axes may read, which bounds the time to compile."""
    fewest: int = _FEWEST_OUTPUTS


def _budget(is_gpu: bool, axes: int, has_channels: bool, with_indices: bool) -> _Budget:
    if with_indices:
        return _Budget(2, 8, 128)
    if is_gpu:
        return _Budget(2, 32 if axes == 3 else 64, 512)
    return _Budget(4, 16 if has_channels else 32, 384)


def _side(axis: Axis, outputs: int) -> Side:
    ragged = axis.outputs % outputs != 0
    reach = axis.extent + (0 if ragged else (outputs - 1) * axis.stride)
    return Side(outputs, axis.size, axis.stride, axis.dilation, axis.before, reach - axis.overhang, ragged)


def _elements(axes: Sequence[Axis], counts: Sequence[int]) -> int:
    return math.prod(
        len(
            {
                window * axis.stride + tap * axis.dilation
                for window in range(count)
                for tap in range(axis.size)
            }
        )
        for axis, count in zip(axes, counts, strict=True)
    )


def _ideal(axis: Axis, budget: _Budget) -> int:
    """A power of two, so that arrays of many sizes share a kernel."""
    if axis.size <= axis.stride:
        return 1
    wanted = max(2, math.ceil(budget.overlap * (axis.size - axis.stride) / axis.stride))
    return power_of_two(min(wanted, axis.outputs))


def _counts(axes: Sequence[Axis], fixed: dict[int, int], width: int, budget: _Budget, room: int) -> list[int]:
    """The outputs along each axis, some of them `fixed`. More than `room` in all would leave the device idle."""
    counts = [fixed.get(number) or _ideal(axis, budget) for number, axis in enumerate(axes)]
    free = [number for number in reversed(range(len(axes))) if number not in fixed]
    while free and math.prod(counts) * width < budget.fewest and counts[free[0]] < axes[free[0]].outputs:
        counts[free[0]] *= 2
    while free and max(counts[number] for number in free) > 1:
        fits = math.prod(counts) * width <= min(budget.outputs, room)
        if fits and (len(axes) == 1 or _elements(axes, counts) * width <= budget.elements):
            break
        counts[max(free, key=counts.__getitem__)] //= 2
    return counts


def choose_tile(arrays: Arrays, axes: Sequence[Axis], has_channels: bool) -> Tile:
    source, target, row, last = arrays.source, arrays.target, axes[-1], len(axes) - 1
    device = source.device
    is_gpu = device.target.is_gpu
    budget = _budget(is_gpu, len(axes), has_channels, arrays.indices is not None)
    room = target.size // (_ITEMS_A_SUBGROUP * device.parallelism * (1 if is_gpu else device.target.lanes))
    # A GPU moves 16 bytes at a time where they are aligned.
    widest = min(array.alignment // array.dtype.itemsize for array in (source, target)) if is_gpu else 1
    widest = min(widest, power_of_two(room + 1) // 2 or 1)
    is_apart = is_gpu and row.size > 2 and all(axis.size <= axis.stride for axis in axes)
    if is_apart:
        window_bytes = math.prod(axis.size for axis in axes) * source.dtype.itemsize
        budget = budget._replace(fewest=1 if window_bytes >= _ENOUGH_BYTES else 2)
    if arrays.indices is not None:
        widest = math.gcd(widest, arrays.indices.alignment // arrays.indices.dtype.itemsize)

    def tile(fixed: dict[int, int], width: int) -> tuple[Side, ...]:
        return tuple(map(_side, axes, _counts(axes, fixed, width, budget, room)))

    if has_channels:
        width = math.gcd(widest, source.shape[-1], *source.strides[:-1])
        if len(axes) == 3 and not is_gpu:  # more rows than this would evict each other from the cache
            return Tile(tile({0: 1, 1: 1}, 1), 1, 1)
        if len(axes) == 3 and row.stride > 1 and width * source.dtype.itemsize == 16:
            width = max(1, width // 2)  # so many loads in flight leave no registers for whole vectors
        return Tile(tile({}, width), width, width)
    if not is_gpu:
        width = row.stride if row.stride <= WIDEST_VECTOR_STRIDE else 1
        return Tile(tile({last: 1}, 1), min(row.extent, 64) if row.stride == 1 else width, 1)
    if is_apart or room <= 1:  # with wide loads, neighbouring items would read farther apart, and wait longer
        return Tile(tile({last: 1}, 1), 1, 1)
    # An item's columns are what its loads step over, divided by the stride.
    most = _MOST_STORES * math.gcd(widest, row.outputs) * math.gcd(widest, row.stride)
    width = math.gcd(widest, most, row.length, *source.strides[:-2])
    columns = min(row.outputs, max(2, width // math.gcd(width, row.stride)))
    return Tile(tile({last: columns}, 1), width, math.gcd(widest, row.outputs, columns))
