"""The kernels of a pooling pass: a thread computes a tile of outputs, or for very long windows one output."""

import itertools
import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.image_batches import flat_index, thread_position, unravel_index
from tensight.algorithms.rounding import round_up
from tensight.algorithms.windows import WindowAxis
from tensight.ops.pool.kernels.reduction import (
    Partial,
    PassArrays,
    PassSizes,
    PoolKind,
    PoolReduction,
    all_of,
    is_inside,
    nearest_inside,
    window_start,
)
from tensight.ops.pool.kernels.tiles import WIDEST_VECTOR_STRIDE, PoolTile, TileAxis

Partials = list[Partial]

_PREFETCH_BYTES = 2048
_CACHE_LINE = 64


class _TilePosition(NamedTuple):
    """A thread's batch, its tile's number along each axis, and its first channel."""

    batch: k.Value
    tiles: list[k.Value]
    channel: Any


def _tile_position(sizes: PassSizes, width: int) -> _TilePosition:
    """The position of this thread, which takes `width` channels."""
    batch, *tiles = thread_position(sizes.divisors)
    if sizes.inner is None:
        return _TilePosition(batch, tiles, 0)
    return _TilePosition(batch, tiles[:-1], tiles[-1] * width)


def _reduce_windows(
    dim: TileAxis, element: Callable[[int], Partials], merge: Callable[[Partial, Partial], Partial]
) -> Partials:
    """Reduce each of a tile's windows along one axis. `element(offset)` gives the taps at an offset.

    The axis is cut into blocks of a window's length, so each window is a suffix of one block and a prefix of
    the next, and overlapping windows share those: three merges an output at most (van Herk's method).
    """
    step, element = dim.dilation, cache(element)

    @cache
    def suffix(first: int, last: int) -> Partials:
        if first == last:
            return element(first)
        return list(map(merge, element(first), suffix(first + step, last)))

    @cache
    def prefix(first: int, last: int) -> Partials:
        if first == last:
            return element(first)
        return list(map(merge, prefix(first, last - step), element(last)))

    partials: Partials = []
    for first in range(0, dim.outputs * dim.stride, dim.stride):
        last = first + (dim.size - 1) * step
        cut = last - last // step % dim.size * step
        if cut == first:
            partials += suffix(first, last)
        else:
            partials += map(merge, suffix(first, cut - step), prefix(cut, last))
    return partials


class _TileTap(NamedTuple):
    """Where a tile reads along one axis."""

    position: k.Value
    """Moved inside the array if it is in the padding."""
    memory_offset: k.Value
    """The position times the axis's stride."""
    in_array: k.Value | None
    """Whether the tap is in the array and not padding; or None if it always is."""


class _TileEmitter:
    """Emits the unrolled code of one tile, which reduces the last axis first. A `level` is an axis's number."""

    def __init__(self, reduction: PoolReduction, tile: PoolTile, place: _TilePosition) -> None:
        self.reduction, self.tile, self.place = reduction, tile, place
        self.has_channels = reduction.sizes.inner is not None
        self.firsts = [number * dim.outputs for number, dim in zip(place.tiles, tile.axes, strict=True)]
        self.starts = list(map(window_start, reduction.axes, self.firsts))
        self.lengths: list[Any] = [axis.length for axis in reduction.axes]
        self.strides = reduction.strides
        self.origin: k.Value = place.batch * reduction.sizes.strides[0] + place.channel
        self.tap, self.chunk = cache(self._tap), cache(self._chunk)

    def _tap(self, level: int, offset: int) -> _TileTap:
        axis, dim = self.reduction.axes[level], self.tile.axes[level]
        position = self.starts[level] + offset
        low, high = offset < dim.before, offset >= dim.inside
        if not (low or high):
            return _TileTap(position, position * self.strides[level], None)
        in_array = (
            is_inside(axis, position) if low and high else position >= 0 if low else position < axis.length
        )
        position = nearest_inside(axis, position, low=low, high=high)
        return _TileTap(position, position * self.strides[level], in_array)

    def _chunk(self, first: int) -> _TileTap:
        """Where to load the columns from offset `first` on. On a GPU, either all of them are padding or none."""
        dim, width, position = self.tile.axes[-1], self.tile.load_width, self.starts[-1] + first
        if not k.target().is_gpu or max(first, dim.before) < min(first + width, dim.inside):
            return _TileTap(position, position, None)
        inside = k.clamp(position, 0, self.lengths[-1] - width)
        return _TileTap(inside, inside, inside == position)

    def _prefetch(self, at: k.Value, stride: int) -> None:
        """Prefetch a later tile's part of this row: a CPU cannot predict the order in which tiles visit rows."""
        source, target = self.reduction.source, k.target()
        if not target.is_gpu and stride <= WIDEST_VECTOR_STRIDE:
            # The fewer the rows, the further ahead it can go without overflowing the first-level cache.
            rows = math.prod(dim.span for dim in self.tile.axes[:-1])
            ahead = _PREFETCH_BYTES // (8 if stride == 1 and rows > 16 else 1)
            for byte in range(0, target.lanes * stride * source.dtype.itemsize, _CACHE_LINE):
                source.prefetch(at + (ahead + byte) // source.dtype.itemsize)

    def _row(self, at: k.Value, path: list[k.Value]) -> Callable[[int], Partials]:
        """A function from an offset to its tap, for a row whose columns are neighbours in memory."""
        reduction, width, gpu, level = self.reduction, self.tile.load_width, k.target().is_gpu, len(path)
        shift = self.tile.axes[-1].before if gpu else 0
        self._prefetch(at + self.starts[-1], self.tile.axes[-1].stride)

        @cache
        def load(first: int) -> list[k.Value]:
            return reduction.source.load_wide(
                at + self.chunk(first).memory_offset, width, aligned=gpu and width > 1
            )

        def element(offset: int) -> Partials:
            part, tap = (offset - shift) % width, self.tap(level, offset)
            partial = reduction.start(
                load(offset - part)[part], at, lambda: flat_index(self.lengths, [*path, tap.position])
            )
            in_array = self.chunk(offset - part).in_array if gpu else tap.in_array
            return [partial if in_array is None else reduction.masked(partial, in_array)]

        return element

    def _reduce(self, at: k.Value, path: list[k.Value]) -> Partials:
        """The tile's outputs along the axes after `path`, which holds the positions along those before."""
        reduction, level, width = self.reduction, len(path), self.tile.load_width
        if level == len(reduction.axes):
            values = reduction.source.load_wide(at, width, aligned=width > 1)
            self._prefetch(at, 1)
            pixel = cache(lambda: flat_index(self.lengths, path))
            return [reduction.start(value, at + part, pixel) for part, value in enumerate(values)]

        def element(offset: int) -> Partials:
            position, memory_offset, in_array = self.tap(level, offset)
            partials = self._reduce(at + memory_offset, [*path, position])
            if in_array is None or reduction.kind == "max":
                return partials  # a maximum reads a real tap again in place of the padding
            return [reduction.masked(partial, in_array) for partial in partials]

        is_row = level == len(reduction.axes) - 1 and not self.has_channels
        return _reduce_windows(
            self.tile.axes[level], self._row(at, path) if is_row else element, reduction.merge
        )

    def compute(self, on_grid: k.Value | None = None) -> None:
        """Compute and store the tile. `on_grid` is false in a CPU's lanes past the row's end, which only load."""
        reduction, dims, width = self.reduction, self.tile.axes, self.tile.store_width
        partials = self._reduce(self.origin, [])
        outputs = [
            [first + step for step in range(dim.outputs)]
            for first, dim in zip(self.firsts, dims, strict=True)
        ]
        tap_count = cache(
            lambda level, step: reduction.tap_count(reduction.axes[level], outputs[level][step])
        )
        steps = list(itertools.product(*(range(dim.outputs) for dim in dims)))
        if self.has_channels:
            steps = [step for step in steps for _ in range(width)]
        partials = [
            reduction.finish(partial, itertools.starmap(tap_count, enumerate(step)))
            for partial, step in zip(partials, steps, strict=True)
        ]

        def store(*conditions: k.Value) -> None:
            for first in range(0, len(partials), width):
                where = [along[step] for along, step in zip(outputs, steps[first], strict=True)]
                wanted = [
                    output < axis.outputs
                    for output, axis, dim, step in zip(where, reduction.axes, dims, steps[first], strict=True)
                    if dim.ragged and step
                ]
                with k.if_(all_of([*wanted, *conditions, k.constant(True, k.bool_)])):
                    reduction.store(
                        self.place.batch, where, self.place.channel, partials[first : first + width]
                    )

        if on_grid is None:
            store()
            return
        # With a single branch, LLVM would sink the arithmetic into it and spill every load.
        with k.if_(k.all_lanes(on_grid)):
            store()
        with k.else_():
            store(on_grid)

    def stays_in_array(self) -> k.Value:
        """Whether all that a CPU's lane loads is in the source. For padding it loads from neighbouring rows."""
        low: k.Value = self.origin
        high: k.Value = low
        for level, (start, dim) in enumerate(zip(self.starts, self.tile.axes, strict=True)):
            if level == len(self.starts) - 1 and not self.has_channels:
                low, high = low + start, high + start + (dim.span + self.tile.load_width)
            else:
                margin, pitch = dim.dilation - 1, self.strides[level]
                low = low + k.maximum(start - margin, 0) * pitch
                high = high + k.minimum(start + (dim.span - 1 + margin), self.lengths[level] - 1) * pitch
        total: k.Value = self.reduction.sizes.source_end
        return (low >= 0) & (high < total)


def _compute_vector(emitter: _TileEmitter) -> None:
    """Compute a CPU's vector of tiles. Where their loads would leave the array, compute each output in a loop."""
    reduction, dims, place = emitter.reduction, emitter.tile.axes, emitter.place
    on_grid = k.position()[0] < (reduction.inner if emitter.has_channels else reduction.axes[-1].outputs)
    with k.if_(k.all_lanes(emitter.stays_in_array())):
        emitter.compute(on_grid)
    with k.else_():
        # Only the first and last few vectors of the array come here.
        for number in k.loop(0, math.prod(dim.outputs for dim in dims)):
            steps = unravel_index(number, [dim.outputs for dim in dims[1:]])
            outputs = list(map(k.Value.__add__, emitter.firsts, steps))
            wanted = [output < axis.outputs for output, axis in zip(outputs, reduction.axes, strict=True)]
            with k.if_(all_of([*wanted, on_grid])):
                reduction.one_output(place.batch, outputs, place.channel)


@k.kernel(padded=True)
def pool_tiles(
    arrays: PassArrays, axes: tuple[WindowAxis, ...], sizes: PassSizes, *, kind: PoolKind, tile: PoolTile
) -> None:
    """A thread computes a tile of outputs in registers, one axis after the other.

    It is fast because each element is loaded once for all the tile's windows, which share their partial
    results, and because only the taps that can be padding are ever tested.
    """
    axes = tuple(
        axis._replace(size=dim.size, stride=dim.stride, dilation=dim.dilation, before=dim.before)
        for axis, dim in zip(axes, tile.axes, strict=True)
    )
    reduction, place = PoolReduction(kind, arrays, axes, sizes), _tile_position(sizes, tile.load_width)
    emitter = _TileEmitter(reduction, tile, place)
    if k.target().is_gpu:
        with k.if_(place.batch < sizes.batches):
            emitter.compute()
        return
    row, start = tile.axes[-1], emitter.starts[-1]
    if sizes.inner is not None or row.stride > 1 or row.size <= 3:
        _compute_vector(emitter)
        return
    # Masking the padding is a third of a wide window's work, so vectors that meet none skip it.
    unpadded = tile._replace(axes=(*tile.axes[:-1], row._replace(before=0, inside=row.span)))
    loaded = round_up(row.span, tile.load_width)
    with k.if_(k.all_lanes((start >= 0) & (start + loaded <= axes[-1].length))):
        _TileEmitter(reduction, unpadded, place).compute(k.position()[0] < axes[-1].outputs)
    with k.else_():
        _compute_vector(emitter)


@k.kernel()
def pool_long_windows(
    arrays: PassArrays, axis: WindowAxis, sizes: PassSizes, *, kind: PoolKind, stride: int, dilation: int
) -> None:
    """Pools along one axis, with a window too long to unroll."""
    axis = axis._replace(stride=stride, dilation=dilation)
    PoolReduction(kind, arrays, [axis], sizes).one_output(*_tile_position(sizes, 1))
