"""Chooses the tile of outputs that one thread of a pooling pass computes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensight import symbolic
from tensight.algorithms.rounding import power_of_two
from tensight.algorithms.windows import WindowAxis
from tensight.ops.pool.kernels.reduction import PassArrays

WIDEST_VECTOR_STRIDE = 4
"""Past this, a CPU spends more on picking a row's elements out than on transposing rows."""

_FEWEST_OUTPUTS = 4  # enough to pay for working out a thread's position
_ENOUGH_BYTES = 32  # on a GPU, reading so many pays for it too
# The fewest tiles (on a CPU, vectors of them) for each subgroup that the device runs at once.
_THREADS_PER_SUBGROUP = 16
# Up to so many input elements for each subgroup that a GPU runs at once, a launch is too short for a few more bounds
# tests to show.
_FEW_ELEMENTS = 2048
_MOST_STORES = 4  # in a tile's row on a GPU; each more scatters a warp's stores further


class TileAxis(NamedTuple):
    """What is compiled in about a tile along one axis. Offsets count from the start of its first window."""

    outputs: int
    size: int
    stride: int
    dilation: int
    before: int
    inside: int
    """Offsets from `before` up to this one are never padding, in any tile."""
    ragged: bool
    """Whether the last tile may reach past the last output."""

    @property
    def span(self) -> int:
        """The input elements from the tile's first tap to its last."""
        return (self.outputs - 1) * self.stride + (self.size - 1) * self.dilation + 1


class PoolTile(NamedTuple):
    """The outputs that one thread computes, and how it reaches memory."""

    axes: tuple[TileAxis, ...]
    load_width: int
    store_width: int
    """Like `load_width`, the elements of one vector access: channels if there are any, else columns."""


class _TileBudget(NamedTuple):
    """The limits on a tile's size."""

    overlap: int
    """How many times longer than the overlap with its neighbour a tile should be."""
    outputs: int
    """The most outputs, which is what fits the registers."""
    elements: int
    """The most inputs that a tile of several axes may read, which bounds the time to compile."""
    fewest: int = _FEWEST_OUTPUTS


def _budget(is_gpu: bool, axes: int, has_channels: bool, with_indices: bool) -> _TileBudget:
    if with_indices:
        return _TileBudget(2, 8, 128)
    if is_gpu:
        return _TileBudget(2, 32 if axes == 3 else 64, 512)
    return _TileBudget(4, 16 if has_channels else 32, 384)


def _tile_axes(axes: Sequence[WindowAxis], counts: Sequence[int], is_small: bool) -> tuple[TileAxis, ...]:
    """A tile with so many outputs along each axis.

    It is always correct to test more taps and outputs than need it, and lets more sizes share a kernel. So only a
    large array that the tiles fit exactly has the tests for its far padding left out.
    """
    ragged = [
        count > 1 and (is_small or axis.outputs % count != 0)
        for axis, count in zip(axes, counts, strict=True)
    ]
    fits = not (is_small or any(ragged)) and not sum(axis.overhang for axis in axes if axis.after)

    def tile_axis(axis: WindowAxis, count: int, is_ragged: bool) -> TileAxis:
        overhang = 0 if fits else axis.after
        if axis.overhang > overhang:  # with ceil_mode
            overhang = min(axis.after + axis.stride, axis.extent) - 1
        least_span = axis.extent + (0 if is_ragged else (count - 1) * axis.stride)
        return TileAxis(
            count, axis.size, axis.stride, axis.dilation, axis.before, least_span - overhang, is_ragged
        )

    return tuple(map(tile_axis, axes, counts, ragged))


def _elements_read(axes: Sequence[WindowAxis], counts: Sequence[int]) -> int:
    """The distinct input elements that a tile reads, with so many outputs along each axis."""
    offsets = (
        {window * axis.stride + tap * axis.dilation for window in range(count) for tap in range(axis.size)}
        for axis, count in zip(axes, counts, strict=True)
    )
    return math.prod(map(len, offsets))


def _ideal_outputs(axis: WindowAxis, budget: _TileBudget) -> int:
    """A tile's best outputs along an axis. It is a power of two, so that arrays of many sizes share a kernel."""
    if axis.size <= axis.stride:
        return 1
    wanted = max(2, math.ceil(budget.overlap * (axis.size - axis.stride) / axis.stride))
    return power_of_two(min(wanted, axis.outputs))


def _tile_outputs(
    axes: Sequence[WindowAxis], fixed: dict[int, int], width: int, budget: _TileBudget, capacity: int
) -> list[int]:
    """A tile's outputs along each axis, some `fixed`. More than `capacity` in all would leave the device idle."""
    counts = [fixed.get(number) or _ideal_outputs(axis, budget) for number, axis in enumerate(axes)]
    free = [number for number in reversed(range(len(axes))) if number not in fixed]
    while free and math.prod(counts) * width < budget.fewest and counts[free[0]] < axes[free[0]].outputs:
        counts[free[0]] *= 2
    while free and max(counts[number] for number in free) > 1:
        fits = math.prod(counts) * width <= min(budget.outputs, capacity)
        if fits and (len(axes) == 1 or _elements_read(axes, counts) * width <= budget.elements):
            break
        counts[max(free, key=counts.__getitem__)] //= 2
    return counts


def choose_tile(arrays: PassArrays, axes: Sequence[WindowAxis], has_channels: bool) -> PoolTile:
    """`has_channels` says that the arrays have an inner axis, which neighbouring threads then follow."""
    source, target, row, last = arrays.source, arrays.target, axes[-1], len(axes) - 1
    device = source.device
    is_gpu = device.target.is_gpu
    budget = _budget(is_gpu, len(axes), has_channels, arrays.indices is not None)
    capacity = target.size // (
        _THREADS_PER_SUBGROUP * device.parallelism * (1 if is_gpu else device.target.lanes)
    )
    # A GPU moves 16 bytes at a time where they are aligned.
    widest = min(array.alignment // array.dtype.itemsize for array in (source, target)) if is_gpu else 1
    while widest > 1 and widest > capacity:
        widest //= 2
    is_small = is_gpu and source.size <= _FEW_ELEMENTS * device.parallelism
    is_disjoint = is_gpu and row.size > 2 and all(axis.size <= axis.stride for axis in axes)
    if is_disjoint:
        window_bytes = math.prod(axis.size for axis in axes) * source.dtype.itemsize
        budget = budget._replace(fewest=1 if window_bytes >= _ENOUGH_BYTES else 2)
    if arrays.indices is not None:
        widest = symbolic.gcd(widest, arrays.indices.alignment // arrays.indices.dtype.itemsize)

    def tile(fixed: dict[int, int], width: int) -> tuple[TileAxis, ...]:
        return _tile_axes(axes, _tile_outputs(axes, fixed, width, budget, capacity), is_small)

    if has_channels:
        width = symbolic.gcd(widest, source.shape[-1], *source.strides[:-1])
        if len(axes) == 3 and not is_gpu:  # more rows than this would evict each other from the cache
            budget = budget._replace(outputs=2)  # the loads of longer tiles overflow the registers
            return PoolTile(tile({0: 1, 1: 1}, 1), 1, 1)
        if len(axes) == 3 and row.stride > 1 and width * source.dtype.itemsize == 16:
            width = max(1, width // 2)  # so many loads in flight leave no registers for whole vectors
        return PoolTile(tile({}, width), width, width)
    if not is_gpu:
        width = row.stride if row.stride <= WIDEST_VECTOR_STRIDE else 1
        return PoolTile(tile({last: 1}, 1), min(row.extent, 64) if row.stride == 1 else width, 1)
    if is_disjoint or capacity <= 1:
        # With wide loads, neighbouring threads would read farther apart, and wait longer.
        return PoolTile(tile({last: 1}, 1), 1, 1)
    if is_small and row.length % widest:
        widest = 1  # narrower vectors would gain too little for the kernels that they add
    # A thread's columns are what its loads step over, divided by the stride.
    most = _MOST_STORES * symbolic.gcd(widest, row.outputs) * symbolic.gcd(widest, row.stride)
    width = symbolic.gcd(widest, most, row.length, *source.strides[:-2])
    columns = min(row.outputs, max(2, width // symbolic.gcd(width, row.stride)))
    return PoolTile(tile({last: columns}, 1), width, symbolic.gcd(widest, row.outputs, columns))
