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
    PixelUses,
    add_products,
    block_height,
    block_sums,
    operand_type,
    panel_width,
    run_length,
)
from tensight.ops.conv.kernels.packing import to_panels
from tensight.ops.conv.problem import (
    ConvEpilogue,
    ConvProblem,
    StridedImages,
    as_one_row,
    is_interleaved,
    strided_images,
    without_gaps,
)

FEWEST_COLUMNS = 4
"""The narrowest result that this method takes: a row must hold a whole run of pixels."""
MOST_CHANNELS = 256
"""The most channels that it takes, since they are all summed in one go."""

_CACHE_LINE = 64
_BLOCKS_AHEAD = 4  # how far ahead it prefetches
_LINES_AT_ONCE = 2  # of each pixel; a longer burst of prefetches would stall the products


def _prefetch_offsets(pixels: int, step: int, channels: int, line: int) -> list[int]:
    """An offset in each cache line that some pixels, `step` apart, may touch. `line` is in elements."""
    if 0 < step < channels + line:
        pixels, channels = 1, (pixels - 1) * step + channels
    return [n * step + at for n in range(pixels) for at in (*range(0, channels - 1, line), channels - 1)]


@k.kernel(subgroup=True)
def _pointwise(
    out: StridedImages, x: StridedImages, weights: k.Ref, bias: k.Ref | None, runs: k.Value,
    runs_per_row: k.Divisor, rows_per_image: k.Divisor, *, width: int, channels: int, outputs: int, step: int,
    epilogue: ConvEpilogue,
) -> None:  # fmt: skip
    """A subgroup multiplies a block of pixels, read in place, by every panel.

    It is fast because the sums go from the registers to the result, while later pixels are prefetched. The batch has
    `runs` runs of pixels, and x's pixels are `step` apart.
    """
    out = epilogue.adding_residual(out)
    (lane, block), lanes, in_pairs = k.position(), k.target().lanes, weights.dtype == k.i32
    height, line = block_height(width, weights.dtype, lanes), _CACHE_LINE // x.data.dtype.itemsize
    run, per_step = run_length(height), 2 if in_pairs else 1

    def run_starts(images: StridedImages, block: k.Value, step: int) -> list[Any]:
        """Where a block's runs start. A row's last run overlaps the one before, and spare runs redo the last."""
        found = []
        for number in range(height // run):
            rest, column = runs_per_row.divide(k.minimum(block * (height // run) + number, runs - 1))
            (image, row), column = rows_per_image.divide(rest), k.minimum(column * run, out.width - run)
            found.append(images.start(image, 0, row) + column * step)
        return found

    sources, targets = run_starts(x, block, step), run_starts(out, block, outputs)
    block_pixels = list(product(range(height // run), range(run)))
    upcoming, burst = run_starts(x, block + _BLOCKS_AHEAD, step), min(channels, _LINES_AT_ONCE * line)
    for ahead in range(0, height * outputs, line):
        out.data.prefetch(targets[0] + (_BLOCKS_AHEAD * height * outputs + ahead))

    def pixels(cursors: list[k.Var], is_whole: bool) -> Iterator[tuple[k.Value, PixelUses]]:
        for row, (number, n) in enumerate(block_pixels):
            value = x.data[at := cursors[number] + n * step]
            if in_pairs:
                value = k.bfloat_pair(value, x.data[at + 1] if is_whole else k.constant(0, k.f32))
            yield value, [(row, 0)]

    for panel in k.loop(0, ceil_div(outputs, width)):
        totals = block_sums(height, width, k.register_type(out.data.dtype))
        first, whole = panel * (ceil_div(channels, per_step) * width), channels // per_step * per_step
        add = partial(add_products, totals, weights=weights, width=width)
        cursors = list(map(k.var, sources))  # a pixel's address is then a register and a constant
        for start in k.loop(0, whole, burst):
            with k.if_(panel == 0):
                for at, ahead in product(upcoming, _prefetch_offsets(run, step, burst, line)):
                    x.data.prefetch(at + start + ahead)
            for panel_row in k.loop(start >> per_step - 1, k.minimum(start + burst, whole) >> per_step - 1):
                add(pixels(cursors, True), at=first + panel_row * width)
                for cursor in cursors:
                    cursor.set(cursor + per_step)
        if whole < channels:
            add(pixels(cursors, False), at=first + whole // per_step * width)
        for part in range(0, width, lanes):
            output = panel * width + part + lane
            with k.if_(output < outputs):
                biases = None if bias is None else bias[output]
                for row, (number, n) in enumerate(block_pixels):
                    result = epilogue.apply([totals[row, part]], biases)
                    out.data[targets[number] + output + n * outputs] = result


def pack(weight: Array, dtype: k.DType, groups: int) -> tuple[Array, ...]:
    accumulator, device = k.register_type(dtype), weight.device
    width = panel_width(weight.shape[0], accumulator, device)
    return (to_panels(weight, operand_type(dtype, device), 1, width, adjacent_pairs=True),)


def run(problem: ConvProblem, weights: Array) -> None:
    if not is_interleaved(x := problem.x) or x.dtype != problem.out.dtype:
        images, channels, *lengths = x.shape
        problem = problem._replace(
            x=empty((images, *lengths, channels), problem.out.dtype, x.device).permuted((0, 3, 1, 2))
        )
        copy_into(problem.x, x)
    problem, width = as_one_row(without_gaps(problem)), weights.shape[-1]
    height = block_height(width, weights.dtype, problem.x.device.target.lanes)
    length, (images, _, rows, columns) = run_length(height), problem.out.shape
    runs = images * rows * ceil_div(columns, length)
    launch(
        _pointwise, ceil_div(runs * length, height), problem.kernel_out, strided_images(problem.x), weights,
        problem.bias, runs, k.divisor(ceil_div(columns, length)), k.divisor(rows), width=width,
        channels=problem.channels, outputs=problem.outputs, step=problem.x.strides[3],
        epilogue=problem.epilogue,
    )  # fmt: skip
