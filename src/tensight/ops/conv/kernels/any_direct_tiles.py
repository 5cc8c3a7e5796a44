"""Chooses the tile of sums that one thread of a direct convolution computes."""

from typing import NamedTuple

from tensight.algorithms.rounding import ceil_div
from tensight.ops.conv.problem import ConvProblem, can_vectorize, is_interleaved

_WIDEST_SECTION = 16  # taps of a filter's row that are unrolled together
FEW_CHANNELS = 4  # up to this many, a vector still loads neighbouring pixels of interleaved channels at once


class DirectTile(NamedTuple):
    """The sums that one thread keeps in registers, and how it reaches memory. All of it is compiled in."""

    rows: int
    columns: int
    outputs: int
    section: tuple[int, int]
    """The rows and columns of taps that are unrolled together. A larger filter is a loop over such sections."""
    has_all_outputs: bool
    """Whether `outputs` are all the output channels, so that the weights lie at constant offsets."""
    depthwise: bool
    """Whether each of the outputs has its own input channel; otherwise they share theirs."""
    channels: int
    """The input channels that each sum runs over."""
    column_strides: tuple[int, int]
    """Those of x and of the output; or 0 for one that is known only at run time."""
    interleaved: bool
    """Whether the output's channels are neighbours."""
    lanes_on_channels: bool
    """Whether neighbouring threads take neighbouring channels, rather than columns."""
    load_width: int
    store_width: int
    """Like `load_width`, the elements of one vector access."""
    misalignment: int
    """Columns from an aligned address to the first that the thread reads."""
    peeled: bool
    """Whether tiles clear of the border have a copy of the code without bounds checks."""


def _largest_divisor(count: int, most: int) -> int:
    return max(number for number in range(1, most + 1) if count % number == 0)


def _gpu_shape(problem: ConvProblem, depthwise: bool) -> tuple[int, int, int, int, int]:
    """A tile's rows, columns and outputs, and the widths of its loads and of its stores."""
    x, out, interleaved = problem.x, problem.out, is_interleaved(problem.out)
    if depthwise:
        # A larger filter gains more from a tile's pixels, which share their loads, than from its channels.
        taps = problem.stencil.taps
        columns = 4 if taps > (25 if out.dtype.itemsize == 2 else 9) else 2
        outputs = _largest_divisor(out.shape[1], 2 if taps > 25 else 4)
        load = outputs if can_vectorize(x, 1, outputs) else 1
    else:
        outputs = _largest_divisor(problem.outputs, 8 if interleaved and out.dtype.itemsize == 2 else 4)
        load = 4 if can_vectorize(x, 3, 4) and problem.stencil.dilation[1] <= 2 else 1
        # Threads that each took four columns one by one would scatter a warp's accesses.
        columns = 4 if load > 1 or interleaved else problem.epilogue.pool_size
    rows = max(2, min(8, 32 // (columns * outputs)) // 2 * 2) if columns * outputs > 1 else 16
    axis, length = (1, outputs) if interleaved else (3, columns // problem.epilogue.pool_size)
    store = next((width for width in (8, 4, 2) if length % width == 0 and can_vectorize(out, axis, width)), 1)
    return rows, columns, outputs, load, store


def _cpu_shape(problem: ConvProblem, depthwise: bool) -> tuple[int, int, int, int, int]:
    """As `_gpu_shape`. `registers` are the vector registers that the sums may take."""
    registers, channels = 24 if problem.x.device.target.lanes == 16 else 10, problem.out.shape[1]
    if depthwise and channels > FEW_CHANNELS:
        return 4 if registers >= 16 else 2, 4, 1, 1, 1
    columns = problem.epilogue.pool_size
    outputs = _largest_divisor(channels if depthwise else problem.outputs, 4)
    if outputs == 1 and not depthwise:
        outputs = _largest_divisor(problem.outputs, min(7, registers // (2 * columns)))
    # Where lanes are two apart, a load of both their columns costs less than one that skips.
    load = (
        2 if problem.x.strides[3] == 1 and columns * problem.stencil.stride[1] == 2 and not depthwise else 1
    )
    return max(2, min(8, registers // (columns * outputs)) // 2 * 2), columns, outputs, load, 1


def choose_tile(problem: ConvProblem) -> DirectTile:
    x, out, stencil = problem.x, problem.out, problem.stencil
    gpu, interleaved = x.device.target.is_gpu, is_interleaved(out)
    depthwise = problem.channels == problem.outputs == 1 and is_interleaved(x) and interleaved
    lanes_on_channels = interleaved if gpu else depthwise and out.shape[1] > FEW_CHANNELS
    rows, columns, outputs, load, store = (_gpu_shape if gpu else _cpu_shape)(problem, depthwise)
    # The most multiply-adds in a section. More would crowd the registers and the instruction cache.
    products = 1440 if gpu else 400
    while rows > 2 and rows >= 2 * problem.unpooled_size[0]:
        rows = rows // 4 * 2
    width = min(stencil.size[1], _WIDEST_SECTION)
    height = max(1, min(stencil.size[0], products // (rows * columns * outputs * width)))
    section = ceil_div(stencil.size[0], ceil_div(stencil.size[0], height)), width
    x_step, out_step = (images.strides[3] if 0 < images.strides[3] <= 4 else 0 for images in (x, out))
    misalignment = 0 if depthwise or not gpu else -problem.left % load
    peeled = not gpu or (problem.unpooled_size[1] >= 6 * 32 * columns and not lanes_on_channels)
    return DirectTile(
        rows, columns, outputs, section, outputs == out.shape[1], depthwise, problem.channels,
        (x_step, out_step), interleaved, lanes_on_channels, load, store, misalignment, peeled,
    )  # fmt: skip
