"""Separable windows on a CPU, by transposing rows so that each lane computes one row of the result.

Where neighbouring outputs lie far apart or unevenly in the source, or rows are short, lanes that followed a row
would gather or idle. Transposed rows need neither. Pooling and `resize` both use this.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensight import kernel as k
from tensight.algorithms.image_batches import unravel_index
from tensight.algorithms.rounding import ceil_div
from tensight.algorithms.taps import DeviceTapTable, Taps, TapTable, reduce_taps, saturate, sum_type
from tensight.algorithms.windows import ImageShape
from tensight.array import Array, from_host, launch

_ROW_CAPACITY = 512  # elements of a row that are transposed at once; they stay in the first-level cache
_VECTORS_AT_ONCE = 4  # vectors that share the look-up of a tap
_FEWEST_ROWS = 6  # of the result; each takes a lane
_LARGEST_TABLE = 1 << 20  # taps times outputs


class _RowChunks(NamedTuple):
    """How the result is divided among subgroups: each takes one chunk of a vector of rows."""

    planes: Any
    """The planes in an image: 1 if its channels are interleaved."""
    strides: tuple[Any, ...]
    """The source's strides along images, planes, and each spatial axis but the last."""
    rows: Any
    """The rows in the whole result."""
    chunk: Any
    """The outputs of a row that one subgroup computes."""
    spans: Any
    """Where each chunk's taps start and stop in a row of the source."""


def _divided(values: list[k.Value], axis: DeviceTapTable, output: k.Value) -> list[k.Value]:
    return values if axis.table.divisors is None else [v / axis.table.divisors[output] for v in values]


@k.kernel(subgroup=True)
def _separable_transposed(
    target: k.Ref,
    source: k.Ref,
    axes: tuple[DeviceTapTable, ...],
    columns: DeviceTapTable,
    chunks: _RowChunks,
) -> None:
    """A subgroup reduces vertically for a vector of rows, transposes them, reduces along them, and transposes back.

    `columns` is the table of the last axis, and `axes` are those of the others. It is fast because every load is of
    a whole vector, and transposing costs a quarter of a shuffle an element.
    """
    (lane, subgroup), lanes = k.position(), k.target().lanes
    dtype = k.register_type(source.dtype) if columns.table.weights is None else sum_type(source.dtype)
    buffer, results = k.local(_ROW_CAPACITY, dtype), k.local(lanes, dtype)
    top, chunk = unravel_index(subgroup, [ceil_div(columns.outputs, chunks.chunk)])
    top, start = top * lanes, chunks.spans[2 * chunk]
    height, width = k.minimum(chunks.rows - top, lanes), chunks.spans[2 * chunk + 1] - start

    def reduce_vertically(row: k.Value) -> None:
        image, plane, *outputs = unravel_index(top + row, [chunks.planes, *(axis.outputs for axis in axes)])
        taps: list[Taps] = [axis.taps(output) for axis, output in zip(axes, outputs, strict=True)]

        def vectors(at: k.Value, count: int, mask: k.Value | None, level: int = 0) -> list[k.Value]:
            if level == len(axes):
                return [source.load(at + part * lanes + lane, mask) for part in range(count)]
            step = chunks.strides[2 + level]
            totals = reduce_taps(
                taps[level], lambda position: vectors(at + position * step, count, mask, level + 1)
            )
            return _divided(totals, axes[level], outputs[level])

        first, whole = (
            image * chunks.strides[0] + plane * chunks.strides[1] + start,
            width & -_VECTORS_AT_ONCE * lanes,
        )
        for column in k.loop(0, whole, _VECTORS_AT_ONCE * lanes):
            for part, vector in enumerate(vectors(first + column, _VECTORS_AT_ONCE, None)):
                buffer[column + row + part * lanes] = vector
        for column in k.loop(whole, width, lanes):
            (buffer[column + row],) = vectors(first + column, 1, lane < width - column)

    for row in k.loop(0, height):
        reduce_vertically(row)
    for column in k.loop(0, width, lanes):
        buffer.store_wide(column, k.subgroup.transposed(buffer.load_wide(column, lanes)))
    stop = k.minimum((chunk + 1) * chunks.chunk, columns.outputs)
    for left in k.loop(chunk * chunks.chunk, stop, lanes):
        for output in k.loop(left, k.minimum(left + lanes, stop)):
            totals = reduce_taps(columns.taps(output), lambda position: [buffer[position - start]])
            (results[output - left],) = _divided(totals, columns, output)
        results.store_wide(0, k.subgroup.transposed(results.load_wide(0, lanes)))
        for row in k.loop(0, height):
            at, value = (top + row) * columns.outputs + left + lane, saturate(results[row], target.dtype)
            with k.if_(left + lanes <= stop):
                target[at] = value
            with k.else_(), k.if_(lane < stop - left):
                target[at] = value


def _interleaved_table(columns: TapTable, step: int, channels: int, channel_step: int) -> TapTable:
    """Expand a table over a row's pixels into one over its elements, for interleaved channels."""
    positions, *others = (None if part is None else part.repeat(channels, -1) for part in columns)
    assert positions is not None
    offsets = np.arange(positions.shape[1]) % channels * channel_step
    return TapTable(positions.astype(np.int64) * step + offsets, *others)


def _chunk_spans(positions: Any, chunk: int) -> Any:
    """For each `chunk` of outputs, the lowest position that it reads and one past the highest."""
    firsts = np.arange(0, positions.shape[1], chunk)
    ends = np.minimum.reduceat(positions.min(0), firsts), np.maximum.reduceat(positions.max(0), firsts) + 1
    return np.stack(ends, 1)


def can_reduce_transposed(
    images: ImageShape, x: Array, outputs: Sequence[int], taps: Sequence[int], extent: int
) -> bool:
    """Whether `reduce_transposed` can read `x` and would keep its lanes busy. A window spans up to `extent` columns."""
    _, channel_step, *_, step = images.view(x).strides
    channels = images.channels if images.channels_last else 1
    rows = images.batch * images.channels // channels * math.prod(outputs[:-1])
    return (
        not x.device.target.is_gpu
        and rows >= _FEWEST_ROWS
        and 0 < step <= 4 * channels
        and (channels == 1 or 0 < channel_step * channels <= step)
        and extent * step <= _ROW_CAPACITY // 2
        and images.lengths[-1] * step < 2**31
        and max(count * each for count, each in zip(outputs, taps, strict=True)) * channels <= _LARGEST_TABLE
    )


def reduce_transposed(target: Array, images: ImageShape, x: Array, tables: Sequence[TapTable]) -> None:
    """Fill a contiguous `target` from `x`, which has the shape of `images`, given a table for each spatial axis."""
    *strides, step = images.view(x).strides
    channels, lanes = images.channels if images.channels_last else 1, x.device.target.lanes
    columns = _interleaved_table(tables[-1], step, channels, strides[1])
    outputs = chunk = columns.positions.shape[1]
    while (widest := int(np.diff(spans := _chunk_spans(columns.positions, chunk)).max())) > _ROW_CAPACITY:
        chunk = max(1, chunk * _ROW_CAPACITY // widest)
        chunk -= chunk % lanes if chunk > lanes else 0
    rows, spans = target.size // outputs, from_host(spans.astype(np.int32), x.device, copy=True)
    chunks = _RowChunks(images.channels // channels, tuple(strides), rows, chunk, spans)
    axes = tuple(table.upload_for(x) for table in tables[:-1])
    launch(
        _separable_transposed,
        ceil_div(rows, lanes) * len(spans),
        target,
        x,
        axes,
        columns.upload_for(x),
        chunks,
    )
