"""Direct convolution on every device, for image filters, depthwise layers and few channels."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import product
from typing import Any, Literal

from tensight import kernel as k
from tensight.algorithms.copy import copy, copy_into
from tensight.algorithms.image_batches import index_range
from tensight.algorithms.rounding import ceil_div, round_up
from tensight.array import Array, empty, launch, limits
from tensight.ops.conv.kernels.any_direct_tiles import FEW_CHANNELS, DirectTile, choose_tile
from tensight.ops.conv.kernels.packing import to_panels
from tensight.ops.conv.problem import (
    ConvEpilogue,
    ConvProblem,
    Stencil,
    StridedImages,
    is_interleaved,
    strided_images,
    without_gaps,
)

_LONG_SUM = 512  # terms; past this, each section is summed alone before it joins the total

TileSums = dict[tuple[int, int, int], k.Var]
"""A tile's sums, by row, column and output."""
Border = Literal["none", "masked", "zeroed"]
"""How a tile handles padding: it meets none, it masks its loads, or it loads whatever lies there and zeroes that."""


def _sections(size: int, most: int) -> Iterator[tuple[k.Operand, int]]:
    """Cut `size` into sections of at most `most`, and yield each one's start and length. Whole ones share a loop."""
    whole, rest = divmod(size, most)
    for first in k.loop(0, whole * most, most) if whole > 1 else range(whole):
        yield first, most
    if rest:
        yield whole * most, rest


def _pixel_reader(
    x: StridedImages, start: k.Value, top: k.Value, left: k.Value, tile: DirectTile, border: Border
) -> Callable[[int, int, int], k.Value]:
    """A function from a row, a column and an output to its pixel, counted from (`top`, `left`). It caches its loads."""
    data: k.Ref = x.data
    step = tile.column_strides[0] or x.column_stride
    gpu = k.target().is_gpu
    width = tile.outputs if tile.depthwise else tile.load_width if gpu or border != "masked" else 1
    has_row, has_column = cache(lambda row: x.has_row(top + row)), cache(lambda at: x.has_column(left + at))

    @cache
    def row_start(row: int) -> Any:
        y = x.nearest_row(top + row) if border == "zeroed" else top + row
        return start + y * x.row_stride + left * step

    @cache
    def load(row: int, column: int) -> list[k.Value]:
        at = row_start(row) + column * step
        if border == "zeroed":
            values = enumerate(data.load_wide(at, width))
            return [
                k.where(has_row(row) & has_column(column + n * (not tile.depthwise)), v, 0) for n, v in values
            ]
        inside = None if border == "none" else has_row(row) & has_column(column)
        return data.load_wide(at, width, aligned=gpu and tile.load_width > 1, mask=inside)

    def pixel(row: int, column: int, output: int) -> k.Value:
        if tile.depthwise:
            return load(row, column)[output]
        return load(row, (column + tile.misalignment) // width * width)[(column + tile.misalignment) % width]

    return pixel


def _add_section(
    sums: TileSums,
    pixel: Callable[[int, int, int], k.Value],
    weight: Callable[[int, int], list[k.Value]],
    section: Stencil,
    is_long: bool,
) -> None:
    """Add one section's products to the tile's sums. If `is_long`, they are summed first, which is more accurate."""
    (stride_y, stride_x), (dilation_y, dilation_x) = section.stride, section.dilation
    terms = [
        (row * stride_y + i * dilation_y, column * stride_x + j * dilation_x, i, j, (row, column, output))
        for row, column, output in sums
        for i, j in product(*map(range, section.size))
    ]
    # Each pixel is used up as soon as it is loaded. A CPU has registers for only one column of weights.
    terms.sort(key=(lambda term: term) if k.target().is_gpu else lambda term: (term[3], *term))
    totals = {} if is_long else {place: total.get() for place, total in sums.items()}
    for row, column, i, j, place in terms:
        tap_weight = weight(i, j)[place[2]]
        totals[place] = pixel(row, column, place[2]).to(tap_weight.dtype) * tap_weight + totals.get(place, 0)
    for place, total in sums.items():
        total.set(total + totals[place] if is_long else totals[place])


def _store(
    out: StridedImages,
    bias: k.Ref | None,
    sums: TileSums,
    place: tuple[k.Value, k.Value, k.Value, k.Value],
    tile: DirectTile,
    epilogue: ConvEpilogue,
) -> None:
    """Apply the epilogue and store the tile. `place` is its image, first output, top row and left column."""
    image, first, top, left = place
    pool_size, step = epilogue.pool_size, tile.column_strides[1] or out.column_stride
    biases = [None if bias is None else bias[first + output] for output in range(tile.outputs)]
    rows = range(tile.rows // pool_size)
    columns = range(tile.columns // pool_size)
    outputs = range(tile.outputs)

    def result(row: int, column: int, output: int) -> k.Value:
        corners = product(
            range(row * pool_size, (row + 1) * pool_size), range(column * pool_size, (column + 1) * pool_size)
        )
        return epilogue.apply([sums[(*corner, output)] for corner in corners], biases[output])

    def store(row: int, column: int) -> None:
        at, width = out.start(image, first, top + row) + (left + column) * step, tile.store_width
        if tile.interleaved:
            values = [result(row, column, output) for output in outputs]
            for part in outputs[:: width if width > 1 else len(outputs)]:
                out.data.store_wide(
                    at + part, values[part:][: width if width > 1 else None], aligned=width > 1
                )
            return
        for output in outputs:
            values = [result(row, column + part, output) for part in range(width)]
            out.data.store_wide(at + output * out.channel_stride, values, aligned=width > 1)

    for column in columns[:: 1 if tile.interleaved else tile.store_width]:

        def store_column(column: int = column) -> None:
            for row in rows:
                with k.if_(top + row < out.height):
                    store(row, column)

        with k.if_(k.all_lanes(left + column < out.width)):
            store_column()
        if not k.target().is_gpu and not tile.lanes_on_channels:
            with k.else_(), k.if_(left + column < out.width):
                store_column()


@k.kernel(padded=True)
def _direct(
    out: StridedImages,
    x: StridedImages,
    weights: k.Ref,
    bias: k.Ref | None,
    padding: tuple[k.Value, k.Value],
    group_outputs: k.Value,
    x_range: tuple[k.Value, k.Value],
    *,
    stencil: Stencil,
    tile: DirectTile,
    epilogue: ConvEpilogue,
) -> None:
    """A thread computes a few rows and columns of a few output channels.

    It is fast because the taps are unrolled over a tile of sums in registers, so each pixel is loaded once for
    all the sums that it reaches, and because neighbouring threads read and write neighbouring memory.
    `x_range` is the `index_range` of x.
    """
    out = epilogue.adding_residual(out)
    across, down = k.position()
    gpu, pool_size = k.target().is_gpu, epilogue.pool_size
    all_outputs = tile.outputs if tile.has_all_outputs else out.channels
    blocks, bands = all_outputs // tile.outputs, ceil_div(out.height * pool_size, tile.rows)
    if tile.lanes_on_channels and gpu:
        block, across = across % blocks, across // blocks
    elif tile.lanes_on_channels:
        spans = ceil_div(out.width * pool_size, tile.columns)
        block, across, down = across, down % spans, down // spans
        x, out = x._replace(channel_stride=1), out._replace(channel_stride=1)
    band, image = down % bands, down // bands
    if not tile.lanes_on_channels:
        block, image = image % blocks, image // blocks
    first_output = block * tile.outputs
    first_channel = first_output if tile.depthwise else first_output // group_outputs * tile.channels
    top = band * (tile.rows * stencil.stride[0]) - padding[0]
    left = across * (tile.columns * stencil.stride[1]) - (padding[1] + tile.misalignment)
    places = product(range(tile.rows), range(tile.columns), range(tile.outputs))
    sums = {place: k.var(0.0, weights.dtype) for place in places}
    weights_at_once = 4 if gpu and tile.outputs % 4 == 0 and weights.dtype == k.f32 else 1

    is_long = tile.channels * stencil.taps > _LONG_SUM

    def add_section(channel: k.Operand, i: k.Operand, j: k.Operand, section: Stencil, border: Border) -> None:
        corner = top + i * stencil.dilation[0], left + j * stencil.dilation[1]
        pixel = _pixel_reader(x, x.start(image, first_channel + channel), *corner, tile, border)
        tap = (channel * stencil.size[0] + i) * stencil.size[1] + j

        @cache
        def weight(tap_row: int, tap_column: int) -> list[k.Value]:
            at = first_output + tap * all_outputs + (tap_row * stencil.size[1] + tap_column) * all_outputs
            parts = range(0, tile.outputs, weights_at_once)
            return [
                value
                for part in parts
                for value in weights.load_wide(at + part, weights_at_once, aligned=weights_at_once > 1)
            ]

        _add_section(sums, pixel, weight, section, is_long)

    def add_all(border: Border, section: tuple[int, int] = tile.section) -> None:
        for channel, _ in _sections(tile.channels, 1):
            for i, height in _sections(stencil.size[0], section[0]):
                for j, width in _sections(stencil.size[1], section[1]):
                    add_section(channel, i, j, stencil._replace(size=(height, width)), border)

    def add_at_border(stop: k.Value, bottom: k.Value) -> None:
        thread_stride = tile.columns * stencil.stride[1] * tile.column_strides[0]
        if gpu or tile.lanes_on_channels or thread_stride <= 1:
            add_all("masked")
            return
        # A CPU would gather for a masked load with lanes so far apart. It needs one only at the ends of the array.
        ends = product(
            (first_channel, first_channel + tile.channels - 1), map(x.nearest_row, (top, bottom - 1))
        )
        starts = [x.start(image, *end) for end in ends]
        low = k.minimum(*starts) + left * tile.column_strides[0]
        high = k.maximum(*starts) + stop * tile.column_strides[0]
        with k.if_(k.all_lanes((low >= x_range[0]) & (high + tile.outputs <= x_range[1]))):
            add_all("zeroed")
        with k.else_():
            add_all("masked", tile.section if is_long else (1, 1))

    if tile.peeled:
        # Each thread tests the columns of its whole warp, so that the warp does not diverge.
        start = left
        stop = left + round_up(tile.misalignment + stencil.extent(1, tile.columns), tile.load_width)
        if gpu:
            thread_stride = tile.columns * stencil.stride[1]
            start, stop = start - across % 32 * thread_stride, stop + (31 - across % 32) * thread_stride
        bottom = top + stencil.extent(0, tile.rows)
        with k.if_(k.all_lanes((top >= 0) & (bottom <= x.height) & (start >= 0) & (stop <= x.width))):
            add_all("none")
        with k.else_():
            add_at_border(stop, bottom)
    else:
        add_all("masked")
    corner = band * (tile.rows // pool_size), across * (tile.columns // pool_size)
    _store(out, bias, sums, (image, first_output, *corner), tile, epilogue)


def pack(weight: Array, dtype: k.DType, groups: int) -> tuple[Array, ...]:
    return (to_panels(weight, k.register_type(dtype), 1, max(1, weight.shape[0])),)


def run(problem: ConvProblem, weights: Array) -> None:
    device = problem.x.device
    # Many interleaved channels would put the pixels of neighbouring threads far apart, so they go through planes.
    scattered = problem.channels > FEW_CHANNELS or (
        not device.target.is_gpu and problem.channels * problem.outputs > 1
    )
    if scattered and is_interleaved(problem.x) and problem.x.shape[1] > FEW_CHANNELS:
        problem = without_gaps(problem)
        problem = problem._replace(x=copy(problem.x))
    if (
        scattered
        and not device.target.is_gpu
        and is_interleaved(problem.out)
        and problem.out.shape[1] > FEW_CHANNELS
        and problem.out.shape[2] * problem.out.shape[3] > 1  # a single pixel is interleaved in any layout
    ):
        run(planar := problem.writing_to(empty(problem.out.shape, problem.out.dtype, device)), weights)
        copy_into(problem.out, planar.out)
        return
    tile, stencil = choose_tile(problem), problem.stencil
    iterations = [size // most + 2 for size, most in zip(stencil.size, tile.section, strict=True)]
    subject = lambda: f"conv2d: a {stencil.size} filter of {tile.channels} channels"  # noqa: E731
    limits.check_iterations(device, tile.channels * iterations[0] * iterations[1], subject)
    across = ceil_div(problem.unpooled_size[1], tile.columns)
    down = ceil_div(problem.unpooled_size[0], tile.rows) * problem.x.shape[0]
    blocks = problem.out.shape[1] // tile.outputs
    gpu, grid = device.target.is_gpu, (across, down * blocks)
    if tile.lanes_on_channels:
        grid = (across * blocks, down) if gpu else (blocks, down * across)
    # Workgroups are narrower where a short row would leave a quarter of a warp idle, or more.
    width = 8 if gpu and grid[0] < 96 and -grid[0] % 32 >= 8 else 32
    launch(
        _direct.with_workgroup(width, 128 // width, padded=gpu or not tile.lanes_on_channels), grid,
        problem.kernel_out, strided_images(problem.x), weights, problem.bias, (problem.top, problem.left),
        problem.outputs, index_range(problem.x), stencil=stencil, tile=tile, epilogue=problem.epilogue,
        work=problem.work,
    )  # fmt: skip
