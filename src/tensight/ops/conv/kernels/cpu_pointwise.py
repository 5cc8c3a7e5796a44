"""1x1 convolution of interleaved channels on a CPU, where copying a pixel would cost as much as using it."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

from tensight import kernel as k
from tensight.algorithms.copy import copy_into
from tensight.algorithms.rounding import ceil_div
from tensight.array import Array, empty, launch
from tensight.ops.conv.kernels.cpu_blocks import (
    Uses,
    add_products,
    block_height,
    block_sums,
    factor_type,
    panel_width,
    run_length,
)
from tensight.ops.conv.kernels.packing import to_panels
from tensight.ops.conv.problem import (
    ConvEpilogue,
    ConvProblem,
    Planes,
    as_one_row,
    is_interleaved,
    planes,
    without_gaps,
)

NARROWEST = 4
"""The pixels in a row of the result."""
DEEPEST = 256
"""The channels, which are summed in one run."""

_CACHE_LINE = 64
_BLOCKS_AHEAD = 4
_LINES_AT_ONCE = 2  # of each pixel; a longer burst of prefetches would stall the products


def _lines(pixels: int, step: int, channels: int, line: int) -> list[int]:
    """An offset in each cache line that some pixels may touch."""
    if 0 < step < channels + line:
        pixels, channels = 1, (pixels - 1) * step + channels
    return [n * step + at for n in range(pixels) for at in (*range(0, channels - 1, line), channels - 1)]


@k.kernel(subgroup=True)
def _pointwise(
    out: Planes, x: Planes, weights: k.Ref, bias: k.Ref | None, runs: k.Value, across: k.Divisor,
    down: k.Divisor, *, width: int, channels: int, outputs: int, step: int, epilogue: ConvEpilogue,
) -> None:  # fmt: skip
    """A subgroup multiplies a block of pixels, where they lie, by every panel.

    It is fast because the sums go from the registers to the result, while later pixels are fetched.
    """
    out = epilogue.storing(out)
    (lane, block), lanes, in_pairs = k.position(), k.target().lanes, weights.dtype == k.i32
    height, line = block_height(width, weights.dtype, lanes), _CACHE_LINE // x.data.dtype.itemsize
    run, word = run_length(height), 2 if in_pairs else 1

    def starts(images: Planes, block: k.Value, step: int) -> list[Any]:
        """Of a block's runs. The last of a row steps back, and those past the last row repeat one."""
        found = []
        for number in range(height // run):
            rest, column = across.divide(k.minimum(block * (height // run) + number, runs - 1))
            (image, row), column = down.divide(rest), k.minimum(column * run, out.width - run)
            found.append(images.start(image, 0, row) + column * step)
        return found

    sources, targets = starts(x, block, step), starts(out, block, outputs)
    members = list(product(range(height // run), range(run)))
    coming, stage = starts(x, block + _BLOCKS_AHEAD, step), min(channels, _LINES_AT_ONCE * line)
    for ahead in range(0, height * outputs, line):
        out.data.prefetch(targets[0] + (_BLOCKS_AHEAD * height * outputs + ahead))

    def pixels(cursors: list[k.Var], is_whole: bool) -> Iterator[tuple[k.Value, Uses]]:
        for row, (number, n) in enumerate(members):
            value = x.data[at := cursors[number] + n * step]
            if in_pairs:
                value = k.bfloat_pair(value, x.data[at + 1] if is_whole else k.constant(0, k.f32))
            yield value, [(row, 0)]

    for panel in k.loop(0, ceil_div(outputs, width)):
        totals = block_sums(height, width, k.register_type(out.data.dtype))
        first, whole = panel * (ceil_div(channels, word) * width), channels // word * word
        add = partial(add_products, totals, weights=weights, width=width)
        cursors = list(map(k.var, sources))  # a pixel's address is then a register and a constant
        for start in k.loop(0, whole, stage):
            with k.if_(panel == 0):
                for at, ahead in product(coming, _lines(run, step, stage, line)):
                    x.data.prefetch(at + start + ahead)
            for turn in k.loop(start >> word - 1, k.minimum(start + stage, whole) >> word - 1):
                add(pixels(cursors, True), at=first + turn * width)
                for cursor in cursors:
                    cursor.set(cursor + word)
        if whole < channels:
            add(pixels(cursors, False), at=first + whole // word * width)
        for part in range(0, width, lanes):
            output = panel * width + part + lane
            with k.if_(output < outputs):
                offset = None if bias is None else bias[output]
                for row, (number, n) in enumerate(members):
                    out.data[targets[number] + output + n * outputs] = epilogue.apply(
                        [totals[row, part]], offset
                    )


def pack(weight: Array, dtype: k.DType, groups: int) -> tuple[Array, ...]:
    held, device = k.register_type(dtype), weight.device
    width = panel_width(len(weight), held, device)
    return (to_panels(weight, factor_type(dtype, device), 1, width, pairs_adjoin=True),)


def run(job: ConvProblem, weights: Array) -> None:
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
        _pointwise, ceil_div(runs * length, height), job.target, planes(job.x), weights, job.bias, runs,
        k.divisor(ceil_div(columns, length)), k.divisor(rows),
        width=width, channels=job.channels, outputs=job.outputs, step=job.x.strides[3], epilogue=job.epilogue,
    )  # fmt: skip
