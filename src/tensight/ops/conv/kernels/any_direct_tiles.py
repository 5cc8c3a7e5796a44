"""Chooses the tile of sums that one item of a direct convolution computes."""

from typing import NamedTuple

from tensight.algorithms.rounding import ceil_div
from tensight.ops.conv.problem import ConvProblem, in_runs, is_interleaved

_WIDEST_SECTION = 16
FEW_CHANNELS = 4  # up to this many, a vector still loads neighbouring pixels of interleaved channels at once


class Tile(NamedTuple):
    """The sums that one item keeps in registers, and how it reaches memory."""

    rows: int
    columns: int
    outputs: int
    section: tuple[int, int]
    """The taps that are unrolled together."""
    alone: bool
    """Whether those are all the output channels, so that the weights lie at constant offsets."""
    depthwise: bool
    """Whether each of the outputs has its own input channel; otherwise they share theirs."""
    channels: int
    steps: tuple[int, int]
    """From one column to the next in x and in the output, or 0 where that is left to run time."""
    interleaved: bool
    """Whether the output's channels are neighbours."""
    lanes_on_channels: bool
    """Whether neighbouring items take neighbouring channels, rather than columns."""
    load_run: int
    store_run: int
    skew: int
    """Columns from an aligned address to the first that the item reads."""
    peeled: bool
    """Whether tiles clear of the border have a copy of the code that checks nothing."""


def _largest_divisor(count: int, most: int) -> int:
    return max(number for number in range(1, most + 1) if count % number == 0)


def _gpu_shape(job: ConvProblem, depthwise: bool) -> tuple[int, int, int, int, int]:
    """A tile's rows, columns and outputs, and the runs that it loads and stores."""
    x, out, interleaved = job.x, job.out, is_interleaved(job.out)
    if depthwise:
        columns, outputs = 2, _largest_divisor(out.shape[1], 4)
        load = outputs if in_runs(x, 1, outputs) else 1
    else:
        outputs = _largest_divisor(job.outputs, 8 if interleaved and out.dtype.itemsize == 2 else 4)
        load = 4 if in_runs(x, 3, 4) and job.stencil.dilation[1] <= 2 else 1
        # Items that each took four columns one by one would scatter a warp's accesses.
        columns = 4 if load > 1 or interleaved else job.epilogue.side
    rows = max(2, min(8, 32 // (columns * outputs)) // 2 * 2) if columns * outputs > 1 else 16
    axis, length = (1, outputs) if interleaved else (3, columns // job.epilogue.side)
    store = next((run for run in (8, 4, 2) if length % run == 0 and in_runs(out, axis, run)), 1)
    return rows, columns, outputs, load, store


def _cpu_shape(job: ConvProblem, depthwise: bool) -> tuple[int, int, int, int, int]:
    registers, channels = 24 if job.x.device.target.lanes == 16 else 10, job.out.shape[1]
    if depthwise and channels > FEW_CHANNELS:
        return 4 if registers >= 16 else 2, 4, 1, 1, 1
    columns, outputs = job.epilogue.side, _largest_divisor(channels if depthwise else job.outputs, 4)
    if outputs == 1 and not depthwise:
        outputs = _largest_divisor(job.outputs, min(7, registers // (2 * columns)))
    # Where lanes are two apart, a load of both their columns costs less than one that skips.
    load = 2 if job.x.strides[3] == 1 and columns * job.stencil.stride[1] == 2 and not depthwise else 1
    return max(2, min(8, registers // (columns * outputs)) // 2 * 2), columns, outputs, load, 1


def choose_tile(job: ConvProblem) -> Tile:
    x, out, stencil = job.x, job.out, job.stencil
    gpu, interleaved = x.device.target.is_gpu, is_interleaved(out)
    depthwise = job.channels == job.outputs == 1 and is_interleaved(x) and interleaved
    lanes_on_channels = interleaved if gpu else depthwise and out.shape[1] > FEW_CHANNELS
    rows, columns, outputs, load, store = (_gpu_shape if gpu else _cpu_shape)(job, depthwise)
    products = 1440 if gpu else 400  # in a section; more would crowd the registers and the instruction cache
    while rows > 2 and rows >= 2 * job.sums[0]:
        rows = rows // 4 * 2
    width = min(stencil.size[1], _WIDEST_SECTION)
    height = max(1, min(stencil.size[0], products // (rows * columns * outputs * width)))
    section = ceil_div(stencil.size[0], ceil_div(stencil.size[0], height)), width
    x_step, out_step = (images.strides[3] if 0 < images.strides[3] <= 4 else 0 for images in (x, out))
    skew = 0 if depthwise or not gpu else -job.left % load
    peeled = not gpu or (job.sums[1] >= 6 * 32 * columns and not lanes_on_channels)
    return Tile(
        rows, columns, outputs, section, outputs == out.shape[1], depthwise, job.channels, (x_step, out_step),
        interleaved, lanes_on_channels, load, store, skew, peeled,
    )  # fmt: skip
