"""1x1 convolution of interleaved channels on a CPU, where copying a pixel would cost as much as using it."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

from tensight import kernel as k
from tensight.array import Array, empty, launch
from tensight.ops.conv.blocks import (
    Uses,
    add_products,
    block_height,
    block_sums,
    factor_type,
    panel_width,
    run_length,
)
from tensight.ops.conv.job import Ending, Job, Planes, as_one_row, is_interleaved, planes, without_gaps
from tensight.ops.conv.panels import to_panels
from tensight.ops.copy import copy_into
from tensight.ops.rounding import ceil_div

NARROWEST = 4
"""The pixels in a row of the result."""
DEEPEST = 256
"""The channels, which are summed in one run."""

_CACHE_LINE = 64
_BLOCKS_AHEAD = 4


@k.kernel(team=True)
def _pointwise(
    out: Planes, x: Planes, weights: k.Ref, bias: k.Ref | None, runs: k.Value, across: k.Divisor,
    down: k.Divisor, *, width: int, channels: int, step: int, ending: Ending,
) -> None:  # fmt: skip
    """A team multiplies a block of pixels, where they lie, by every panel.

    It is fast because the sums go from the registers to the result, while later pixels are fetched.
    """
    (lane, block), lanes, in_pairs = k.position(), k.target().lanes, weights.dtype == k.i32
    height, line = block_height(width, weights.dtype, lanes), _CACHE_LINE // x.data.dtype.itemsize
    run, word = run_length(height), 2 if in_pairs else 1

    def starts(images: Planes, block: k.Value, step: Any) -> list[Any]:
        """Of a block's pixels. The last run of a row steps back, and those past the last row repeat one."""
        found = []
        for number in range(height // run):
            rest, column = across.divide(k.minimum(block * (height // run) + number, runs - 1))
            (image, row), column = down.divide(rest), k.minimum(column * run, out.width - run)
            found += [images.start(image, 0, row) + (column + n) * step for n in range(run)]
        return found

    sources, targets = starts(x, block, step), starts(out, block, out.column_stride)
    coming = starts(x, block + _BLOCKS_AHEAD, step)

    def pixels(channel: Any, is_whole: bool) -> Iterator[tuple[k.Value, Uses]]:
        for row, at in enumerate(sources):
            value = x.data[at + channel]
            if in_pairs:
                value = k.bfloat_pair(value, x.data[at + channel + 1] if is_whole else k.constant(0, k.f32))
            yield value, [(row, 0)]

    for at in coming:  # where a pixel ends in a line of its own
        x.data.prefetch(at + (channels - 1))
    for panel in k.loop(0, ceil_div(out.channels, width)):
        totals = block_sums(height, width, k.register_type(out.data.dtype))
        first, whole = panel * (ceil_div(channels, word) * width), channels // word * word
        add = partial(add_products, totals, weights=weights, width=width)
        for at, part in product(targets, range(0, width, line)):
            out.data.prefetch(at + panel * width + part + _BLOCKS_AHEAD * height * out.column_stride)
        for start in k.loop(0, whole, line):
            with k.if_(panel == 0):
                for at in coming:
                    x.data.prefetch(at + start)
            for number in k.loop(start >> word - 1, k.minimum(start + line, whole) >> word - 1):
                add(pixels(number * word, True), at=first + number * width)
        if whole < channels:
            add(pixels(whole, False), at=first + whole // word * width)
        for part in range(0, width, lanes):
            output = panel * width + part + lane
            with k.if_(output < out.channels):
                offset = None if bias is None else bias[output]
                for row, at in enumerate(targets):
                    out.data[at + output] = ending.apply([totals[row, part]], offset)


def pack(weight: Array, dtype: k.DType, groups: int) -> tuple[Array, ...]:
    held, device = k.register_type(dtype), weight.device
    width = panel_width(len(weight), held, device)
    return (to_panels(weight, factor_type(dtype, device), 1, width, pairs_adjoin=True),)


def run(job: Job, weights: Array) -> None:
    if not is_interleaved(x := job.x) or x.dtype != job.out.dtype:
        images, channels, *lengths = x.shape
        job = job._replace(
            x=empty((images, *lengths, channels), job.out.dtype, x.device).permuted((0, 3, 1, 2))
        )
        copy_into(job.x, x)
    job, width = as_one_row(without_gaps(job)), weights.shape[-1]
    height = block_height(width, weights.dtype, job.x.device.target.lanes)
    length, (images, _, rows, columns) = run_length(height), job.out.shape
    runs = images * rows * ceil_div(columns, length)
    launch(
        _pointwise, ceil_div(runs * length, height), planes(job.out), planes(job.x), weights, job.bias, runs,
        k.divisor(ceil_div(columns, length)), k.divisor(rows),
        width=width, channels=job.channels, step=job.x.strides[3], ending=job.ending,
    )  # fmt: skip
