"""The kernels of a pooling pass: an item computes a tile of outputs, or for very long windows one output."""

import itertools
import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.image_batches import digits, flat_index, item_position
from tensight.algorithms.rounding import round_up
from tensight.algorithms.windows import Axis
from tensight.ops.pool.kernels.reduction import (
    Arrays,
    Cell,
    Kind,
    Reduction,
    Sizes,
    all_of,
    is_real,
    nearest_real,
    window_start,
)
from tensight.ops.pool.kernels.tiles import WIDEST_VECTOR_STRIDE, Side, Tile

Cells = list[Cell]

_PREFETCH_BYTES = 2048
_CACHE_LINE = 64


class _Place(NamedTuple):
    batch: k.Value
    tiles: list[k.Value]
    channel: Any


def _place(sizes: Sizes, width: int) -> _Place:
    """This item's share, given how many channels it takes."""
    batch, *tiles = item_position(sizes.items)
    return _Place(batch, tiles, 0) if sizes.inner is None else _Place(batch, tiles[:-1], tiles[-1] * width)


def _slide(side: Side, element: Callable[[int], Cells], merge: Callable[[Cell, Cell], Cell]) -> Cells:
    """The reductions of a side's windows, one after the other.

    The line is cut into blocks of a window's length, so each window is the tail of one block and the head of
    the next, and overlapping windows share those: three merges an output at most (van Herk's method).
    """
    step, element = side.dilation, cache(element)

    @cache
    def tail(first: int, last: int) -> Cells:
        return element(first) if first == last else list(map(merge, element(first), tail(first + step, last)))

    @cache
    def head(first: int, last: int) -> Cells:
        return element(first) if first == last else list(map(merge, head(first, last - step), element(last)))

    cells: Cells = []
    for first in range(0, side.outputs * side.stride, side.stride):
        last = first + (side.size - 1) * step
        cut = last - last // step % side.size * step
        if cut == first:
            cells += tail(first, last)
        else:
            cells += map(merge, tail(first, cut - step), head(cut, last))
    return cells


class _Tap(NamedTuple):
    position: k.Value
    """Inside the array."""
    skip: k.Value
    """The same in elements."""
    real: k.Value | None
    """None if it always is."""


class _Unrolled:
    """Traces one tile, reducing the last axis first."""

    def __init__(self, job: Reduction, tile: Tile, place: _Place) -> None:
        self.job, self.tile, self.place = job, tile, place
        self.has_channels = job.sizes.inner is not None
        self.firsts = [number * side.outputs for number, side in zip(place.tiles, tile.sides, strict=True)]
        self.starts = list(map(window_start, job.axes, self.firsts))
        self.lengths: list[Any] = [axis.length for axis in job.axes]
        self.pitches = job.pitches
        self.origin: k.Value = place.batch * job.sizes.pitches[0] + place.channel
        self.tap, self.chunk = cache(self._tap), cache(self._chunk)

    def _tap(self, level: int, offset: int) -> _Tap:
        axis, side = self.job.axes[level], self.tile.sides[level]
        position, low, high = self.starts[level] + offset, offset < side.before, offset >= side.inside
        if not (low or high):
            return _Tap(position, position * self.pitches[level], None)
        real = is_real(axis, position) if low and high else position >= 0 if low else position < axis.length
        position = nearest_real(axis, position, low=low, high=high)
        return _Tap(position, position * self.pitches[level], real)

    def _chunk(self, first: int) -> _Tap:
        """Where to load the columns from offset `first` on. On a GPU, all of them are real or none."""
        side, width, position = self.tile.sides[-1], self.tile.load_width, self.starts[-1] + first
        if not k.target().is_gpu or max(first, side.before) < min(first + width, side.inside):
            return _Tap(position, position, None)
        inside = k.clamp(position, 0, self.lengths[-1] - width)
        return _Tap(inside, inside, inside == position)

    def _prefetch(self, at: k.Value, stride: int) -> None:
        """A tile visits its rows in an order that a CPU cannot guess. Ask for a later tile's, a line at a time."""
        source, target = self.job.source, k.target()
        if not target.is_gpu and stride <= WIDEST_VECTOR_STRIDE:
            # The fewer the rows, the further ahead the first cache has room for.
            rows = math.prod(side.span for side in self.tile.sides[:-1])
            ahead = _PREFETCH_BYTES // (8 if stride == 1 and rows > 16 else 1)
            for byte in range(0, target.lanes * stride * source.dtype.itemsize, _CACHE_LINE):
                source.prefetch(at + (ahead + byte) // source.dtype.itemsize)

    def _row(self, at: k.Value, path: list[k.Value]) -> Callable[[int], Cells]:
        """Reads a row whose columns are neighbours in memory."""
        job, width, gpu, level = self.job, self.tile.load_width, k.target().is_gpu, len(path)
        shift = self.tile.sides[-1].before if gpu else 0
        self._prefetch(at + self.starts[-1], self.tile.sides[-1].stride)

        @cache
        def load(first: int) -> list[k.Value]:
            return job.source.load_wide(at + self.chunk(first).skip, width, aligned=gpu and width > 1)

        def element(offset: int) -> Cells:
            part, tap = (offset - shift) % width, self.tap(level, offset)
            cell = job.cell(
                load(offset - part)[part], at, lambda: flat_index(self.lengths, [*path, tap.position])
            )
            real = self.chunk(offset - part).real if gpu else tap.real
            return [cell if real is None else job.padded(cell, real)]

        return element

    def _reduce(self, at: k.Value, path: list[k.Value]) -> Cells:
        """The tile's outputs along the axes after `path`, which holds the positions along those before."""
        job, level, width = self.job, len(path), self.tile.load_width
        if level == len(job.axes):
            values = job.source.load_wide(at, width, aligned=width > 1)
            self._prefetch(at, 1)
            pixel = cache(lambda: flat_index(self.lengths, path))
            return [job.cell(value, at + part, pixel) for part, value in enumerate(values)]

        def element(offset: int) -> Cells:
            position, skip, real = self.tap(level, offset)
            cells = self._reduce(at + skip, [*path, position])
            return cells if real is None or job.kind == "max" else [job.padded(cell, real) for cell in cells]

        is_row = level == len(job.axes) - 1 and not self.has_channels
        return _slide(self.tile.sides[level], self._row(at, path) if is_row else element, job.merge)

    def compute(self, on_grid: k.Value | None = None) -> None:
        """`on_grid` is false in a CPU's lanes past the end of the row, which load but do not store."""
        job, sides, width = self.job, self.tile.sides, self.tile.store_width
        cells = self._reduce(self.origin, [])
        outputs = [
            [first + step for step in range(side.outputs)]
            for first, side in zip(self.firsts, sides, strict=True)
        ]
        divisor = cache(lambda level, step: job.divisor(job.axes[level], outputs[level][step]))
        steps = list(itertools.product(*(range(side.outputs) for side in sides)))
        if self.has_channels:
            steps = [step for step in steps for _ in range(width)]
        cells = [
            job.finish(cell, itertools.starmap(divisor, enumerate(step)))
            for cell, step in zip(cells, steps, strict=True)
        ]

        def store(*conditions: k.Value) -> None:
            for first in range(0, len(cells), width):
                where = [along[step] for along, step in zip(outputs, steps[first], strict=True)]
                wanted = [
                    output < axis.outputs
                    for output, axis, side, step in zip(where, job.axes, sides, steps[first], strict=True)
                    if side.ragged and step
                ]
                with k.if_(all_of([*wanted, *conditions, k.constant(True, k.bool_)])):
                    job.store(self.place.batch, where, self.place.channel, cells[first : first + width])

        if on_grid is None:
            store()
            return
        # With a single branch, LLVM would sink the arithmetic into it and spill every load.
        with k.if_(k.every(on_grid)):
            store()
        with k.else_():
            store(on_grid)

    def stays_in_array(self) -> k.Value:
        """Whether all that a CPU's lane loads is in the source. It loads padding from the rows around."""
        low: k.Value = self.origin
        high: k.Value = low
        for level, (start, side) in enumerate(zip(self.starts, self.tile.sides, strict=True)):
            if level == len(self.starts) - 1 and not self.has_channels:
                low, high = low + start, high + start + (side.span + self.tile.load_width)
            else:
                margin, pitch = side.dilation - 1, self.pitches[level]
                low = low + k.maximum(start - margin, 0) * pitch
                high = high + k.minimum(start + (side.span - 1 + margin), self.lengths[level] - 1) * pitch
        total: k.Value = self.job.sizes.reach
        return (low >= 0) & (high < total)


def _any_vector(unrolled: _Unrolled) -> None:
    """A CPU's vector of tiles, wherever it is in the array."""
    job, sides, place = unrolled.job, unrolled.tile.sides, unrolled.place
    on_grid = k.position()[0] < (job.inner if unrolled.has_channels else job.axes[-1].outputs)
    with k.if_(k.every(unrolled.stays_in_array())):
        unrolled.compute(on_grid)
    with k.else_():
        # Only the first and last few vectors of the array come here.
        for number in k.loop(0, math.prod(side.outputs for side in sides)):
            steps = digits(number, [side.outputs for side in sides[1:]])
            outputs = list(map(k.Value.__add__, unrolled.firsts, steps))
            wanted = [output < axis.outputs for output, axis in zip(outputs, job.axes, strict=True)]
            with k.if_(all_of([*wanted, on_grid])):
                job.one_output(place.batch, outputs, place.channel)


@k.kernel(padded=True)
def pool_tiles(arrays: Arrays, axes: tuple[Axis, ...], sizes: Sizes, *, kind: Kind, tile: Tile) -> None:
    """An item computes a tile of outputs in registers, one axis after the other.

    It is fast because each element is loaded once for all the tile's windows, which share their partial
    results, and because only the taps that can be padding are ever tested.
    """
    axes = tuple(
        axis._replace(size=side.size, stride=side.stride, dilation=side.dilation, before=side.before)
        for axis, side in zip(axes, tile.sides, strict=True)
    )
    job, place = Reduction(kind, arrays, axes, sizes), _place(sizes, tile.load_width)
    unrolled = _Unrolled(job, tile, place)
    if k.target().is_gpu:
        with k.if_(place.batch < sizes.batches):
            unrolled.compute()
        return
    row, start = tile.sides[-1], unrolled.starts[-1]
    if sizes.inner is not None or row.stride > 1 or row.size <= 3:
        _any_vector(unrolled)
        return
    # Masking the padding is a third of a wide window's work, so vectors that meet none skip it.
    unpadded = tile._replace(sides=(*tile.sides[:-1], row._replace(before=0, inside=row.span)))
    loaded = round_up(row.span, tile.load_width)
    with k.if_(k.every((start >= 0) & (start + loaded <= axes[-1].length))):
        _Unrolled(job, unpadded, place).compute(k.position()[0] < axes[-1].outputs)
    with k.else_():
        _any_vector(unrolled)


@k.kernel()
def pool_line(arrays: Arrays, axis: Axis, sizes: Sizes, *, kind: Kind, stride: int, dilation: int) -> None:
    """Pools along one axis, with a window too long to unroll."""
    axis = axis._replace(stride=stride, dilation=dilation)
    Reduction(kind, arrays, [axis], sizes).one_output(*_place(sizes, 1))
