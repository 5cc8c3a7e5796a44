"""Separable windows on a CPU, with a row of the result in each lane.

Where neighbouring outputs lie far apart or unevenly in the source, or rows are short, lanes that followed a row
would gather or idle. Turned on their side, the rows need neither.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensight import kernel as k
from tensight.algorithms.image_batches import digits
from tensight.algorithms.rounding import ceil_div
from tensight.algorithms.taps import Table, Taps, Uploaded, fitted, reduced, sum_type
from tensight.algorithms.windows import Images
from tensight.array import Array, from_host, launch

_ROOM = 512  # elements of a row that are turned at once; they stay in the first-level cache
_TOGETHER = 4  # vectors that share the look-up of a tap
_FEWEST_ROWS = 6
_LARGEST_TABLE = 1 << 20


class _Walk(NamedTuple):
    planes: Any
    """In an image."""
    strides: tuple[Any, ...]
    """The source's: of images, planes, and the axes that have rows."""
    rows: Any
    chunk: Any
    """The outputs of a row that one subgroup makes."""
    spans: Any
    """Where each chunk's taps start and stop in a row of the source."""


def _divided(values: list[k.Value], axis: Uploaded, output: k.Value) -> list[k.Value]:
    return values if axis.table.divisors is None else [v / axis.table.divisors[output] for v in values]


@k.kernel(subgroup=True)
def _turned(target: k.Ref, source: k.Ref, axes: tuple[Uploaded, ...], columns: Uploaded, walk: _Walk) -> None:
    """A subgroup reduces down a vector of rows, one by one, turns them over, reduces across, and turns them back.

    It is fast because every load is of a whole vector, and turning costs a quarter of a shuffle an element.
    """
    (lane, subgroup), lanes = k.position(), k.target().lanes
    dtype = k.register_type(source.dtype) if columns.table.weights is None else sum_type(source.dtype)
    held, results = k.local(_ROOM, dtype), k.local(lanes, dtype)
    top, chunk = digits(subgroup, [ceil_div(columns.outputs, walk.chunk)])
    top, start = top * lanes, walk.spans[2 * chunk]
    height, width = k.minimum(walk.rows - top, lanes), walk.spans[2 * chunk + 1] - start

    def reduce_down(row: k.Value) -> None:
        image, plane, *outputs = digits(top + row, [walk.planes, *(axis.outputs for axis in axes)])
        taps: list[Taps] = [axis.taps(output) for axis, output in zip(axes, outputs, strict=True)]

        def vectors(at: k.Value, count: int, mask: k.Value | None, level: int = 0) -> list[k.Value]:
            if level == len(axes):
                return [source.load(at + part * lanes + lane, mask) for part in range(count)]
            step = walk.strides[2 + level]
            totals = reduced(
                taps[level], lambda position: vectors(at + position * step, count, mask, level + 1)
            )
            return _divided(totals, axes[level], outputs[level])

        first, whole = image * walk.strides[0] + plane * walk.strides[1] + start, width & -_TOGETHER * lanes
        for column in k.loop(0, whole, _TOGETHER * lanes):
            for part, vector in enumerate(vectors(first + column, _TOGETHER, None)):
                held[column + row + part * lanes] = vector
        for column in k.loop(whole, width, lanes):
            (held[column + row],) = vectors(first + column, 1, lane < width - column)

    for row in k.loop(0, height):
        reduce_down(row)
    for column in k.loop(0, width, lanes):
        held.store_wide(column, k.subgroup.transposed(held.load_wide(column, lanes)))
    stop = k.minimum((chunk + 1) * walk.chunk, columns.outputs)
    for left in k.loop(chunk * walk.chunk, stop, lanes):
        for output in k.loop(left, k.minimum(left + lanes, stop)):
            totals = reduced(columns.taps(output), lambda position: [held[position - start]])
            (results[output - left],) = _divided(totals, columns, output)
        results.store_wide(0, k.subgroup.transposed(results.load_wide(0, lanes)))
        for row in k.loop(0, height):
            at, value = (top + row) * columns.outputs + left + lane, fitted(results[row], target.dtype)
            with k.if_(left + lanes <= stop):
                target[at] = value
            with k.else_(), k.if_(lane < stop - left):
                target[at] = value


def _in_elements(columns: Table, step: int, channels: int, channel_step: int) -> Table:
    """A table of pixels as one of their interleaved channels."""
    positions, *others = (None if part is None else part.repeat(channels, -1) for part in columns)
    assert positions is not None
    offsets = np.arange(positions.shape[1]) % channels * channel_step
    return Table(positions.astype(np.int64) * step + offsets, *others)


def _spans(positions: Any, chunk: int) -> Any:
    firsts = np.arange(0, positions.shape[1], chunk)
    ends = np.minimum.reduceat(positions.min(0), firsts), np.maximum.reduceat(positions.max(0), firsts) + 1
    return np.stack(ends, 1)


def can_turn(images: Images, x: Array, outputs: Sequence[int], taps: Sequence[int], reach: int) -> bool:
    """Whether `turn` takes `x`, for windows that cover up to `reach` columns, and would keep its lanes busy."""
    _, channel_step, *_, step = images.view(x).strides
    channels = images.channels if images.channels_last else 1
    rows = images.batch * images.channels // channels * math.prod(outputs[:-1])
    return (
        not x.device.target.is_gpu
        and rows >= _FEWEST_ROWS
        and 0 < step <= 4 * channels
        and (channels == 1 or 0 < channel_step * channels <= step)
        and reach * step <= _ROOM // 2
        and images.lengths[-1] * step < 2**31
        and max(map(int.__mul__, outputs, taps)) * channels <= _LARGEST_TABLE
    )


def turn(target: Array, images: Images, x: Array, tables: Sequence[Table]) -> None:
    """Fill a contiguous `target` from `x`, which has the shape of `images`, with a table for each axis."""
    *strides, step = images.view(x).strides
    channels, lanes = images.channels if images.channels_last else 1, x.device.target.lanes
    columns = _in_elements(tables[-1], step, channels, strides[1])
    outputs = chunk = columns.positions.shape[1]
    while (widest := int(np.diff(spans := _spans(columns.positions, chunk)).max())) > _ROOM:
        chunk = max(1, chunk * _ROOM // widest)
        chunk -= chunk % lanes if chunk > lanes else 0
    rows, spans = target.size // outputs, from_host(spans.astype(np.int32), x.device, copy=True)
    walk = _Walk(images.channels // channels, tuple(strides), rows, chunk, spans)
    axes = tuple(table.like(x) for table in tables[:-1])
    launch(_turned, ceil_div(rows, lanes) * len(spans), target, x, axes, columns.like(x), walk)
