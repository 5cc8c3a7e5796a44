"""1x1 convolution of interleaved channels on a CPU, where copying a pixel would cost as much as using it."""

from collections.abc import Iterator
from contextlib import nullcontext
from itertools import product
from typing import Any

from tensight import kernel as k
from tensight.algorithms.rounding import ceil_div, round_up
from tensight.array import Array, launch
from tensight.ops.conv.kernels.cpu_blocks import (
    BlockSums,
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
    strided_images,
    with_interleaved_input,
    without_gaps,
)

FEWEST_COLUMNS = 4
"""The narrowest result that this method takes: a row must hold a whole run of pixels."""

_SUM_BLOCK = 256  # channels that are summed before they join the total, which keeps a long sum accurate
_CACHED_BYTES = 256 << 10  # of weights, which stay in the second-level cache
_LONGEST_BAND = 64  # blocks that go through some panels before the next panels are loaded
_SHARES = 8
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
    runs_per_row: k.Divisor, rows_per_image: k.Divisor, band: k.Divisor, *, own_panels: int, width: int,
    channels: int, outputs: int, step: int, epilogue: ConvEpilogue,
) -> None:  # fmt: skip
    """A subgroup multiplies a block of pixels, read in place, by `own_panels` panels.

    It is fast because the sums go from the registers to the result, while later pixels are prefetched. The batch has
    `runs` runs of pixels, and x's pixels are `step` apart. If the weights are too many for the cache, consecutive
    subgroups take a `band` of blocks through the same panels, and then through the next ones.
    """
    out, panels = epilogue.adding_residual(out), ceil_div(outputs, width)
    (lane, block), lanes, in_pairs = k.position(), k.target().lanes, weights.dtype == k.i32
    height, line = block_height(width, weights.dtype, lanes), _CACHE_LINE // x.data.dtype.itemsize
    run, per_step, dtype = run_length(height), 2 if in_pairs else 1, k.register_type(out.data.dtype)
    panel_size, first_panel = ceil_div(channels, per_step) * width, k.constant(0, block.dtype)
    if own_panels < panels:
        (rest, within), parts = band.divide(block), ceil_div(panels, own_panels)
        block, first_panel = rest // parts * band.size + within, rest % parts * own_panels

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
    for ahead in _prefetch_offsets(height, outputs, min(own_panels * width, outputs), line):
        out.data.prefetch(targets[0] + first_panel * width + (_BLOCKS_AHEAD * height * outputs + ahead))

    def pixels(cursors: list[k.Var], is_whole: bool) -> Iterator[tuple[k.Value, PixelUses]]:
        for row, (number, n) in enumerate(block_pixels):
            value = x.data[at := cursors[number] + n * step]
            if in_pairs:
                value = k.bfloat_pair(value, x.data[at + 1] if is_whole else k.constant(0, k.f32))
            yield value, [(row, 0)]

    def add_terms(
        totals: BlockSums, panel: k.Value, cursors: list[k.Var], first: k.Operand, stop: k.Operand
    ) -> None:
        for start in k.loop(first, stop, burst):
            with k.if_(panel == first_panel):
                for at, ahead in product(upcoming, _prefetch_offsets(run, step, burst, line)):
                    x.data.prefetch(at + start + ahead)
            if own_panels < panels:
                # The next panels may be in main memory. Each of a band's blocks fetches a share of them.
                share = ceil_div(burst // per_step * width, _SHARES)
                at = (
                    (panel + own_panels) * panel_size
                    + (start >> per_step - 1) * width
                    + (within & _SHARES - 1) * share
                )
                for ahead in range(0, share, _CACHE_LINE // weights.dtype.itemsize):
                    weights.prefetch(at + ahead)
            for panel_row in k.loop(start >> per_step - 1, k.minimum(start + burst, stop) >> per_step - 1):
                add_products(
                    totals, pixels(cursors, True), weights, panel * panel_size + panel_row * width, width
                )
                for cursor in cursors:
                    cursor.set(cursor + per_step)

    def multiply(panel: k.Value, used_width: int) -> None:
        totals, whole = block_sums(height, used_width, dtype), channels // per_step * per_step
        cursors = list(map(k.var, sources))  # a pixel's address is then a register and a constant
        if channels <= _SUM_BLOCK:
            add_terms(totals, panel, cursors, 0, whole)
        else:
            earlier = k.shared(len(totals) * lanes, dtype)
            for number in range(len(totals)):
                earlier[number * lanes + lane] = 0.0
            for first in k.loop(0, whole, _SUM_BLOCK):
                part_sums = block_sums(height, used_width, dtype)
                add_terms(part_sums, panel, cursors, first, k.minimum(first + _SUM_BLOCK, whole))
                for number, total in enumerate(part_sums.values()):
                    earlier[number * lanes + lane] = earlier[number * lanes + lane] + total
            for number, total in enumerate(totals.values()):
                total.set(earlier[number * lanes + lane])
        if whole < channels:
            at = panel * panel_size + whole // per_step * width
            add_products(totals, pixels(cursors, False), weights, at, width)
        for part in range(0, used_width, lanes):
            output = panel * width + part + lane
            is_whole = outputs % lanes == 0 or part + lanes < used_width
            with nullcontext() if is_whole else k.if_(output < outputs):
                biases = None if bias is None else bias[output]
                for row, (number, n) in enumerate(block_pixels):
                    result = epilogue.apply([totals[row, part]], biases)
                    out.data[targets[number] + output + n * outputs] = result

    stop_panel, last_width = (
        k.minimum(first_panel + own_panels, panels),
        round_up((outputs - 1) % width + 1, lanes),
    )
    with k.if_(block * (height // run) < runs):  # the last band may have spare blocks
        for panel in k.loop(first_panel, k.minimum(stop_panel, panels - (last_width < width))):
            multiply(panel, width)
        if last_width < width:
            with k.if_(stop_panel == panels):
                multiply(k.constant(panels - 1, stop_panel.dtype), last_width)


def pack(weight: Array, dtype: k.DType, groups: int) -> tuple[Array, ...]:
    accumulator, device = k.register_type(dtype), weight.device
    width = panel_width(weight.shape[0], accumulator, device)
    return (to_panels(weight, operand_type(dtype, device), 1, width, adjacent_pairs=True),)


def run(problem: ConvProblem, weights: Array) -> None:
    problem, width = as_one_row(without_gaps(with_interleaved_input(problem))), weights.shape[-1]
    height = block_height(width, weights.dtype, problem.x.device.target.lanes)
    length, (images, _, rows, columns) = run_length(height), problem.out.shape
    runs = images * rows * ceil_div(columns, length)
    blocks, panels = ceil_div(runs * length, height), weights.shape[1]
    parts = ceil_div(panels, max(_CACHED_BYTES // (weights.nbytes // panels), 1))
    bands = ceil_div(blocks, _LONGEST_BAND) if parts > 1 else blocks
    band, own_panels = ceil_div(blocks, bands) if parts > 1 else 1, ceil_div(panels, parts)
    launch(
        _pointwise, bands * band * ceil_div(panels, own_panels), problem.kernel_out, strided_images(problem.x),
        weights, problem.bias, runs, *map(k.divisor, (ceil_div(columns, length), rows, band)), own_panels=own_panels,
        width=width, channels=problem.channels, outputs=problem.outputs, step=problem.x.strides[3],
        epilogue=problem.epilogue, work=problem.work,
    )  # fmt: skip
