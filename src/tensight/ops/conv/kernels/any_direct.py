"""Direct convolution, for filters, depthwise layers and few channels, on every device."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import product
from typing import Any, Literal

from tensight import kernel as k
from tensight.algorithms.copy import copy, copy_into
from tensight.algorithms.image_batches import reach_of
from tensight.algorithms.rounding import ceil_div, round_up
from tensight.array import Array, empty, launch, limits
from tensight.ops.conv.kernels.any_direct_tiles import FEW_CHANNELS, Tile, choose_tile
from tensight.ops.conv.kernels.packing import to_panels
from tensight.ops.conv.problem import (
    ConvEpilogue,
    ConvProblem,
    Planes,
    Stencil,
    is_interleaved,
    planes,
    without_gaps,
)

_LONG_SUM = 512  # terms; past this, each section is summed alone before it joins the total

Sums = dict[tuple[int, int, int], k.Var]
Border = Literal["none", "masked", "blanked"]
"""How padding is met: not at all, by loads that skip it, or by loading whatever lies there and zeroing that."""


def _sections(size: int, most: int) -> Iterator[tuple[k.Operand, int]]:
    """The first tap and the length of each section. Equal ones come from a loop on the device."""
    whole, rest = divmod(size, most)
    for first in k.loop(0, whole * most, most) if whole > 1 else range(whole):
        yield first, most
    if rest:
        yield whole * most, rest


def _reader(
    x: Planes, start: k.Value, top: k.Value, left: k.Value, tile: Tile, border: Border
) -> Callable[[int, int, int], k.Value]:
    """A function from a row, a column and an output to its pixel, which loads nothing twice."""
    data: k.Ref = x.data
    step = tile.steps[0] or x.column_stride
    gpu = k.target().is_gpu
    run = tile.outputs if tile.depthwise else tile.load_run if gpu or border != "masked" else 1
    has_row, has_column = cache(lambda row: x.has_row(top + row)), cache(lambda at: x.has_column(left + at))

    @cache
    def row_start(row: int) -> Any:
        return (
            start
            + (x.nearest_row(top + row) if border == "blanked" else top + row) * x.row_stride
            + left * step
        )

    @cache
    def load(row: int, column: int) -> list[k.Value]:
        at = row_start(row) + column * step
        if border == "blanked":
            values = enumerate(data.load_wide(at, run))
            return [
                k.where(has_row(row) & has_column(column + n * (not tile.depthwise)), v, 0) for n, v in values
            ]
        inside = None if border == "none" else has_row(row) & has_column(column)
        return data.load_wide(at, run, aligned=gpu and tile.load_run > 1, mask=inside)

    def pixel(row: int, column: int, output: int) -> k.Value:
        if tile.depthwise:
            return load(row, column)[output]
        return load(row, (column + tile.skew) // run * run)[(column + tile.skew) % run]

    return pixel


def _add_section(
    sums: Sums,
    pixel: Callable[[int, int, int], k.Value],
    weight: Callable[[int, int], list[k.Value]],
    section: Stencil,
    apart: bool,
) -> None:
    (down, across), (below, beside) = section.stride, section.dilation
    terms = [
        (row * down + i * below, column * across + j * beside, i, j, (row, column, output))
        for row, column, output in sums
        for i, j in product(*map(range, section.size))
    ]
    # Each pixel is used up as soon as it is loaded. A CPU has registers for only one column of weights.
    terms.sort(key=(lambda term: term) if k.target().is_gpu else lambda term: (term[3], *term))
    totals = {} if apart else {place: total.get() for place, total in sums.items()}
    for row, column, i, j, place in terms:
        factor = weight(i, j)[place[2]]
        totals[place] = pixel(row, column, place[2]).to(factor.dtype) * factor + totals.get(place, 0)
    for place, total in sums.items():
        total.set(total + totals[place] if apart else totals[place])


def _store(
    out: Planes,
    bias: k.Ref | None,
    sums: Sums,
    place: tuple[k.Value, k.Value, k.Value, k.Value],
    tile: Tile,
    epilogue: ConvEpilogue,
) -> None:
    image, first, top, left = place
    side, step = epilogue.side, tile.steps[1] or out.column_stride
    biases = [None if bias is None else bias[first + output] for output in range(tile.outputs)]
    rows, columns, outputs = range(tile.rows // side), range(tile.columns // side), range(tile.outputs)

    def result(row: int, column: int, output: int) -> k.Value:
        corners = product(range(row * side, (row + 1) * side), range(column * side, (column + 1) * side))
        return epilogue.apply([sums[(*corner, output)] for corner in corners], biases[output])

    def store(row: int, column: int) -> None:
        at, run = out.start(image, first, top + row) + (left + column) * step, tile.store_run
        if tile.interleaved:
            values = [result(row, column, output) for output in outputs]
            for part in outputs[:: run if run > 1 else len(outputs)]:
                out.data.store_wide(at + part, values[part:][: run if run > 1 else None], aligned=run > 1)
            return
        for output in outputs:
            values = [result(row, column + part, output) for part in range(run)]
            out.data.store_wide(at + output * out.channel_stride, values, aligned=run > 1)

    for column in columns[:: 1 if tile.interleaved else tile.store_run]:

        def store_column(column: int = column) -> None:
            for row in rows:
                with k.if_(top + row < out.height):
                    store(row, column)

        with k.if_(k.every(left + column < out.width)):
            store_column()
        if not k.target().is_gpu and not tile.lanes_on_channels:
            with k.else_(), k.if_(left + column < out.width):
                store_column()


@k.kernel(padded=True)
def _direct(
    out: Planes,
    x: Planes,
    weights: k.Ref,
    bias: k.Ref | None,
    padding: tuple[k.Value, k.Value],
    group_outputs: k.Value,
    reach: tuple[k.Value, k.Value],
    *,
    stencil: Stencil,
    tile: Tile,
    epilogue: ConvEpilogue,
) -> None:
    """An item computes a few rows and columns of a few output channels.

    It is fast because the taps are unrolled over a tile of sums in registers, so each pixel is loaded once for
    all the sums that it reaches, and because neighbouring items read and write neighbouring memory.
    """
    out = epilogue.storing(out)
    across, down = k.position()
    gpu, side = k.target().is_gpu, epilogue.side
    count = tile.outputs if tile.alone else out.channels
    blocks, bands = count // tile.outputs, ceil_div(out.height * side, tile.rows)
    if tile.lanes_on_channels and gpu:
        block, across = across % blocks, across // blocks
    elif tile.lanes_on_channels:
        spans = ceil_div(out.width * side, tile.columns)
        block, across, down = across, down % spans, down // spans
        x, out = x._replace(channel_stride=1), out._replace(channel_stride=1)
    band, image = down % bands, down // bands
    if not tile.lanes_on_channels:
        block, image = image % blocks, image // blocks
    first = block * tile.outputs
    first_channel = first if tile.depthwise else first // group_outputs * tile.channels
    top = band * (tile.rows * stencil.stride[0]) - padding[0]
    left = across * (tile.columns * stencil.stride[1]) - (padding[1] + tile.skew)
    places = product(range(tile.rows), range(tile.columns), range(tile.outputs))
    sums = {place: k.var(0.0, weights.dtype) for place in places}
    run = 4 if gpu and tile.outputs % 4 == 0 and weights.dtype == k.f32 else 1

    is_long = tile.channels * stencil.taps > _LONG_SUM

    def add_section(channel: k.Operand, i: k.Operand, j: k.Operand, section: Stencil, border: Border) -> None:
        corner = top + i * stencil.dilation[0], left + j * stencil.dilation[1]
        pixel = _reader(x, x.start(image, first_channel + channel), *corner, tile, border)
        tap = (channel * stencil.size[0] + i) * stencil.size[1] + j

        @cache
        def weight(below: int, beside: int) -> list[k.Value]:
            at = first + tap * count + (below * stencil.size[1] + beside) * count
            parts = range(0, tile.outputs, run)
            return [value for part in parts for value in weights.load_wide(at + part, run, aligned=run > 1)]

        _add_section(sums, pixel, weight, section, is_long)

    def add_all(border: Border, section: tuple[int, int] = tile.section) -> None:
        for channel, _ in _sections(tile.channels, 1):
            for i, height in _sections(stencil.size[0], section[0]):
                for j, width in _sections(stencil.size[1], section[1]):
                    add_section(channel, i, j, stencil._replace(size=(height, width)), border)

    def add_at_border(stop: k.Value, bottom: k.Value) -> None:
        pace = tile.columns * stencil.stride[1] * tile.steps[0]
        if gpu or tile.lanes_on_channels or pace <= 1:
            add_all("masked")
            return
        # A CPU would gather for a masked load at such a pace. It need do so only at the ends of the array.
        ends = product(
            (first_channel, first_channel + tile.channels - 1), map(x.nearest_row, (top, bottom - 1))
        )
        starts = [x.start(image, *end) for end in ends]
        low, high = k.minimum(*starts) + left * tile.steps[0], k.maximum(*starts) + stop * tile.steps[0]
        with k.if_(k.every((low >= reach[0]) & (high + tile.outputs <= reach[1]))):
            add_all("blanked")
        with k.else_():
            add_all("masked", tile.section if is_long else (1, 1))

    if tile.peeled:
        # The items of a warp test the columns of them all, so that they take the same branch.
        start, stop = left, left + round_up(tile.skew + stencil.reach(1, tile.columns), tile.load_run)
        if gpu:
            pace = tile.columns * stencil.stride[1]
            start, stop = start - across % 32 * pace, stop + (31 - across % 32) * pace
        bottom = top + stencil.reach(0, tile.rows)
        with k.if_(k.every((top >= 0) & (bottom <= x.height) & (start >= 0) & (stop <= x.width))):
            add_all("none")
        with k.else_():
            add_at_border(stop, bottom)
    else:
        add_all("masked")
    corner = band * (tile.rows // side), across * (tile.columns // side)
    _store(out, bias, sums, (image, first, *corner), tile, epilogue)


def pack(weight: Array, dtype: k.DType, groups: int) -> tuple[Array, ...]:
    return (to_panels(weight, k.register_type(dtype), 1, max(1, len(weight))),)


def run(job: ConvProblem, weights: Array) -> None:
    device = job.x.device
    # Many interleaved channels would put the pixels of neighbouring items far apart.
    scattered = job.channels > FEW_CHANNELS or (not device.target.is_gpu and job.channels * job.outputs > 1)
    if scattered and is_interleaved(job.x) and job.x.shape[1] > FEW_CHANNELS:
        job = without_gaps(job)
        job = job._replace(x=copy(job.x))
    if scattered and not device.target.is_gpu and is_interleaved(job.out) and job.out.shape[1] > FEW_CHANNELS:
        run(planar := job.writing_to(empty(job.out.shape, job.out.dtype, device)), weights)
        copy_into(job.out, planar.out)
        return
    tile, stencil = choose_tile(job), job.stencil
    turns = [size // most + 2 for size, most in zip(stencil.size, tile.section, strict=True)]
    subject = f"conv2d: a {stencil.size} filter of {tile.channels} channels"
    limits.check_iterations(device, tile.channels * turns[0] * turns[1], subject)
    across, down = ceil_div(job.sums[1], tile.columns), ceil_div(job.sums[0], tile.rows) * len(job.x)
    blocks = job.out.shape[1] // tile.outputs
    gpu, grid = device.target.is_gpu, (across, down * blocks)
    if tile.lanes_on_channels:
        grid = (across * blocks, down) if gpu else (blocks, down * across)
    width = 8 if gpu and grid[0] < 96 and -grid[0] % 32 >= 8 else 32
    launch(
        _direct.with_workgroup(width, 128 // width, padded=gpu or not tile.lanes_on_channels), grid,
        job.target, planes(job.x), weights, job.bias, (job.top, job.left), job.outputs, reach_of(job.x),
        stencil=stencil, tile=tile, epilogue=job.epilogue, work=job.work,
    )  # fmt: skip
