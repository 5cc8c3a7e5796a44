"""Separable windows on a CPU, by transposing rows so that each lane computes one row of the result.

Where neighbouring outputs lie far apart or unevenly in the source, or rows are short, lanes that followed a row
would gather or idle. Transposed rows need neither. Pooling and `resize` both use this.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.image_batches import unravel_index
from tensight.algorithms.rounding import ceil_div
from tensight.algorithms.taps import (
    AxisTaps,
    DeviceTapTable,
    TapRule,
    Taps,
    reduce_taps,
    saturate,
    sum_type,
    tap_tables,
)
from tensight.algorithms.windows import ImageShape
from tensight.array import Array, launch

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
    length: Any
    """The pixels in a row of the source."""
    extent: Any
    """The pixels that a window spans in a row."""
    step: Any
    pixel_span: Any
    """The elements from a pixel's first channel to one past its last. The next pixel is `step` on."""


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
    top, stop = top * lanes, k.minimum((chunk + 1) * chunks.chunk, columns.outputs)
    ends = columns.table.starts[chunk * chunks.chunk], columns.table.starts[stop - 1] + chunks.extent - 1
    start, last = (k.clamp(end, 0, chunks.length - 1) * chunks.step for end in ends)
    height, width = k.minimum(chunks.rows - top, lanes), last + chunks.pixel_span - start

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


def _chunk_outputs(outputs: int, most: int, lanes: int, row_span: int) -> int:
    """The outputs of a chunk: the whole row if it fits, and otherwise whole vectors of the `most` that do."""
    return outputs if row_span <= _ROW_CAPACITY or outputs <= most else most - most % lanes or most


def can_reduce_transposed(images: ImageShape, x: Array, axes: Sequence[AxisTaps]) -> bool:
    """Whether `reduce_transposed` can read `x` and would keep its lanes busy."""
    _, channel_step, *_, step = images.view(x).strides
    channels = images.channels if images.channels_last else 1
    rows = images.batch * images.channels // channels * math.prod(axis.outputs for axis in axes[:-1])
    return (
        not x.device.target.is_gpu
        and rows >= _FEWEST_ROWS
        and 0 < step <= 4 * channels
        and (channels == 1 or 0 < channel_step * channels <= step)
        and axes[-1].extent * step <= _ROW_CAPACITY // 2
        and images.lengths[-1] * step < 2**31
        and all(axis.outputs * axis.taps * channels <= _LARGEST_TABLE for axis in axes)
    )


def reduce_transposed(
    target: Array,
    images: ImageShape,
    x: Array,
    rule: TapRule,
    axes: Sequence[AxisTaps],
    row_advance: tuple[int, int],
) -> None:
    """Fill a contiguous `target` from `x`, which has the shape of `images`, given the taps along each spatial axis.

    `row_advance` is a numerator and a denominator: the pixels by which a row's windows advance, before rounding.
    """
    *strides, step = images.view(x).strides
    channels, lanes = images.channels if images.channels_last else 1, x.device.target.lanes
    row, channel_step = axes[-1], strides[1] if channels > 1 else 0
    *tables, columns = tap_tables(
        x, rule, [*axes[:-1], row._replace(channels=channels, steps=(step, channel_step))]
    )
    # The windows after a chunk's first may advance by the pixels that it leaves free.
    later_windows = (_ROW_CAPACITY // step - row.extent) * row_advance[1] // symbolic.max(row_advance[0], 1)
    chunk = symbolic.computed(
        _chunk_outputs,
        columns.outputs,
        later_windows * channels + 1,
        lanes,
        images.lengths[-1] * step,
        least=1,
    )
    rows = images.batch * images.channels // channels * math.prod(axis.outputs for axis in axes[:-1])
    chunks = _RowChunks(
        images.channels // channels, tuple(strides), rows, chunk, images.lengths[-1], row.extent, step,
        (channels - 1) * channel_step + 1,
    )  # fmt: skip
    subgroups = ceil_div(rows, lanes) * ceil_div(columns.outputs, chunk)
    launch(_separable_transposed, subgroups, target, x, tuple(tables), columns, chunks)
