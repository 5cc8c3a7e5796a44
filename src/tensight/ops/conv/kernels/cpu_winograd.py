"""Winograd's F(4x4, 3x3) on a CPU: a tile of 16 outputs costs 36 multiplications a channel, not 144.

The three stages are: transform each tile's 6x6 pixels to 36 points; at each point, multiply by the transformed
weights, as a matrix product over the channels; and transform the sums back. See `cpu_winograd_bound` for accuracy.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, partial
from itertools import chain, product

import numpy as np
from numpy.typing import NDArray

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.rounding import ceil_div, power_of_two, round_up
from tensight.array import Array, empty, launch
from tensight.ops.conv.kernels import cpu_staging
from tensight.ops.conv.kernels.cpu_blocks import PixelUses, block_height, multiply_block, panel_width
from tensight.ops.conv.kernels.cpu_staging import ConvTask, ImageRegion, SubgroupScratch, TaskGrid
from tensight.ops.conv.kernels.cpu_winograd_bound import TileBounds, channel_shares, scratch_size
from tensight.ops.conv.kernels.packing import to_panels
from tensight.ops.conv.problem import ConvEpilogue, ConvProblem, StridedImages, is_interleaved, strided_images

# The interpolation points are 0, infinity and plus and minus these.
# The textbook's 1 and 2 are several times less accurate.
_A, _B = 5 / 8, 3 / 2
_POINTS = 36
_DEPTH = 64  # channels summed before they join the total
_MOST_TILES = 48  # in one task

Line = Sequence[k.Value]


def _input_transform(d: Line) -> Line:
    """B^T d: six pixels of a row or a column to six points."""
    ends = [d[at + 4] + d[at] * (_A * _B) ** 2 + d[at + 2] * -(_A**2 + _B**2) for at in (0, 1)]
    middle = []
    for point, other in ((_A, _B), (_B, _A)):
        even, odd = d[4] + d[2] * -(other**2), d[3] + d[1] * -(other**2)
        middle += [even + odd * point, even + odd * -point]
    return [ends[0], *middle, ends[1]]


def _filter_transform(taps: Line) -> Line:
    """G g: three taps to six points, in float64."""
    g = [tap.to(k.f64) for tap in taps]
    middle = [
        (g[0] + g[1] * point + g[2] * point**2) * (0.5 / (point**2 * (point**2 - other**2)))
        for point, other in ((_A, _B), (-_A, _B), (_B, _A), (-_B, _A))
    ]
    return [g[0] * (_A * _B) ** -2, *middle, g[2]]


def _output_transform(m: Line) -> Line:
    """A^T m: the sums at six points to four outputs."""
    even, odd = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    return [
        m[0] + even[0] + even[1],
        odd[0] * _A + odd[1] * _B,
        even[0] * _A**2 + even[1] * _B**2,
        m[5] + odd[0] * _A**3 + odd[1] * _B**3,
    ]


def _transform_2d(
    transform: Callable[[Line], Line], size: int, data: k.Ref, start: k.Value, down: k.Operand, across: int
) -> list[Line]:
    """Transform the rows of a square of vectors, and then its columns. Returns the columns."""
    lane = k.position()[0]
    rows = [transform([data[start + i * down + j * across + lane] for j in range(size)]) for i in range(size)]
    return [transform(column) for column in zip(*rows, strict=True)]


@k.kernel(subgroup=True)
def _transform_winograd_weights(
    target: k.Ref, magnitudes: k.Ref, panels: k.Ref, channels: k.Value, *, width: int
) -> None:
    """A subgroup transforms one channel of one panel. `magnitudes` gets the sum and the least of its taps'."""
    lane, line = k.position()
    start = (line // channels * _POINTS * (channels + 1) + line % channels) * width
    for part in k.loop(0, width, k.target().lanes):
        lines = _transform_2d(_filter_transform, 3, panels, line * 9 * width + part, 3 * width, width)
        for point, value in enumerate(chain(*lines)):
            target[start + point * (channels + 1) * width + part + lane] = value
        taps = [abs(panels[(line * 9 + tap) * width + part + lane]) for tap in range(9)]
        for number, magnitude in enumerate((k.add_up(taps), k.minimum(*taps))):
            magnitudes[(line * 2 + number) * width + part + lane] = magnitude


def _direct_tile(
    results: k.Ref, target: k.Value, pitch: k.Value, x: StridedImages, region: ImageRegion, panels: k.Ref,
    first: k.Value, width: int,
) -> None:  # fmt: skip
    """The fallback: compute one tile by direct convolution, so that each output depends on its own window alone."""
    lane, lanes = k.position()[0], k.target().lanes
    columns = [region.left + across for across in range(6)]
    offsets = [k.clamp(column, 0, x.width - 1) * x.column_stride for column in columns]
    places = list(product(range(2), range(4)))
    for row in k.loop(0, 4, 2):
        for step in k.loop(0, region.channels, _DEPTH):
            totals = [k.var(0.0, results.dtype) for _ in places]
            for down in k.loop(0, 3):
                rows = [region.top + row + down + i for i in range(2)]
                for channel in k.loop(step, k.minimum(step + _DEPTH, region.channels)):
                    at = first + (channel * 3 + down) * (3 * width) + lane
                    row_weights = [panels[at + across * width] for across in range(3)]
                    for i, j in product(range(2), range(6)):
                        start = x.start(region.image, region.channel + channel, x.nearest_row(rows[i]))
                        inside = x.has_row(rows[i]) & x.has_column(columns[j])
                        pixel = k.where(inside, x.data[start + offsets[j]].to(results.dtype), 0)
                        for across in range(max(0, j - 3), min(3, j + 1)):
                            total = totals[4 * i + j - across]
                            total.set(pixel * row_weights[across] + total)
            for (i, j), total in zip(places, totals, strict=True):
                at = target + ((row + i) * pitch + j) * lanes + lane
                results[at] = total + k.where(step == 0, 0, results[at])


def _point_stride(length: int, lanes: int) -> int:
    """The stride from one point's tiles to the next's. The extra vector keeps the points in different cache sets."""
    return _MOST_TILES * length + lanes


@k.kernel(subgroup=True)
def _winograd(
    out: StridedImages, x: StridedImages, weights: k.Ref, panels: k.Ref, shares: k.Ref, bias: k.Ref | None,
    tasks: TaskGrid, patch: SubgroupScratch, transformed: SubgroupScratch, sums: SubgroupScratch,
    pitch: k.Value, padding: tuple[k.Value, k.Value], *, width: int, depth: int, is_deep: bool,
    interleaved: tuple[bool, bool], epilogue: ConvEpilogue,
) -> None:  # fmt: skip
    """A subgroup takes a few tiles at a time through all three stages.

    It is fast because only the image and the result leave the cache, and both are prefetched during the products.
    `weights` are transformed, and `panels` are the untransformed ones, for the fallback.
    """
    out = epilogue.adding_residual(out)
    lane, lanes = k.position()[0], k.target().lanes
    height, channels = block_height(width, weights.dtype, lanes), tasks.channels
    transformed_stride, sum_stride = _point_stride(depth, lanes), _point_stride(width, lanes)
    panel_count, flags = ceil_div(tasks.outputs, width), k.shared(_MOST_TILES, k.i32)

    def input_region(task: ConvTask) -> ImageRegion:
        rows, columns = (round_up(size, 4) + 2 for size in (task.rows, task.columns))
        corner = task.top - padding[0], task.left - padding[1]
        return ImageRegion(task.image, task.group * channels, channels, *corner, rows, columns)

    def tiles(task: ConvTask) -> Iterator[tuple[k.Value, k.Value, k.Value, k.Value]]:
        """Each tile's number, its first row and column, and its place in the patch."""
        across = ceil_div(task.columns, 4)
        for row in k.loop(0, task.rows, 4):
            for column in k.loop(0, task.columns, 4):
                yield (row * across + column) >> 2, row, column, patch.start + (row * pitch + column) * lanes

    def transform_pixels(task: ConvTask, channel: k.Value, bounds: TileBounds) -> None:
        vector = input_region(task).skip_channels(channel)
        vector = vector._replace(channels=k.minimum(vector.channels, lanes))
        cpu_staging.copy_in(patch.data, patch.start, pitch, 0, x, vector, interleaved[0])
        bounds.add_channels(patch.data.shifted(patch.start), channel)
        block = transformed.start + channel // depth * (_POINTS * transformed_stride) + channel % depth
        for tile, _, _, start in tiles(task):
            lines = _transform_2d(_input_transform, 6, patch.data, start, pitch * lanes, lanes)
            for point, value in enumerate(chain(*lines)):
                transformed.data[block + tile * depth + point * transformed_stride + lane] = value

    def transformed_at(
        start: k.Value, ahead: tuple[k.Value, k.Value], channel: k.Value
    ) -> Iterator[tuple[k.Value, PixelUses]]:
        if is_deep:
            # Neither operand then stays in the second-level cache, so each step fetches some of the next.
            for at in range(0, width, 16):
                weights.prefetch(ahead[0] + channel * width + at)
            transformed.data.prefetch(ahead[1] + channel * height)
        return ((transformed.data[start + channel + row * depth], [(row, 0)]) for row in range(height))

    def multiply(task: ConvTask, panel: k.Value, upcoming: tuple[ImageRegion, ImageRegion]) -> None:
        blocks = ceil_div(ceil_div(task.rows, 4) * ceil_div(task.columns, 4), height)
        prefetch_some = cpu_staging.task_prefetcher(
            tasks, panel, (x, out), upcoming, interleaved, _POINTS * blocks
        )
        for point in k.loop(0, _POINTS):
            first = ((task.group * panel_count + panel) * _POINTS + point) * (channels + 1) * width
            for step in k.loop(0, channels, depth):
                stop = k.minimum(step + depth, channels)
                for block in k.loop(0, blocks):
                    with k.if_(step == 0):
                        prefetch_some()
                    plane = transformed.start + (step // depth * _POINTS + point) * transformed_stride
                    start = plane + block * (height * depth) - step
                    following = (
                        k.where(stop < channels, _POINTS, 1 - step // depth * _POINTS) * transformed_stride
                    )
                    ahead = first + depth * width, start + step - step * height + following
                    multiply_block(
                        sums.data, sums.start + point * sum_stride + block * (height * width),
                        partial(transformed_at, start, ahead),
                        height, weights, first, width, (step, stop),
                    )  # fmt: skip

    def finish(task: ConvTask, panel: k.Value, target: ImageRegion, part: k.Value) -> None:
        """Transform a vector of outputs back into the patch, redo flagged or non-finite tiles, and store them."""
        for tile, row, column, start in tiles(task):
            lines = _transform_2d(
                _output_transform, 6, sums.data, sums.start + tile * width + part, 6 * sum_stride, sum_stride
            )
            for i, j in product(range(4), repeat=2):
                patch.data[start + i * pitch * lanes + j * lanes + lane] = lines[i][j]
            is_finite = k.all_lanes(k.is_finite(k.add_up(k.add_up(line) for line in lines)))
            with k.if_(~is_finite | (flags[tile] != 0)):
                whole = input_region(task)
                source = whole._replace(top=whole.top + row, left=whole.left + column)
                first = (task.group * panel_count + panel) * channels * 9 * width + part
                _direct_tile(patch.data, start, pitch, x, source, panels, first, width)
        cpu_staging.copy_out(
            out,
            target.skip_channels(part),
            interleaved[1],
            patch.data,
            patch.start,
            pitch,
            lanes,
            bias,
            epilogue,
        )

    for number in k.loop(*cpu_staging.own_range(tasks)):
        task, following = (cpu_staging.task_at(tasks, number + later, out, epilogue) for later in (0, 1))
        # The sums' memory is free until the products start, and is already in the cache.
        bounds = TileBounds(sums.data.shifted(sums.start), shares, task.group, input_region(task), pitch)
        for channel in k.loop(0, channels, lanes):
            transform_pixels(task, channel, bounds)
        bounds.sum_lanes(x, task.rows + 2, task.columns + 2)
        for tile, row, column, _ in tiles(task):
            flags[tile] = bounds.is_flagged(row, column, k.minimum(channels, depth)).to(k.i32)
        for panel in cpu_staging.own_panels(tasks, task, width):
            target = cpu_staging.output_region(tasks, task, panel, width, out, epilogue)
            multiply(task, panel, (input_region(following), target))
            for part in k.loop(0, target.channels, lanes):
                finish(task, panel, target, part)


def pack(weight: Array, dtype: k.DType, groups: int) -> tuple[Array, ...]:
    panels = to_panels(weight, k.f32, groups, panel_width(weight.shape[0] // groups, k.f32, weight.device))
    _, count, channels, _, _, width = panels.shape
    # The spare channel keeps the points in different sets of the cache while they are written.
    weights = empty((groups, count, _POINTS, channels + 1, width), panels.dtype, weight.device)
    magnitudes = empty((groups, count, channels, 2, width), panels.dtype, weight.device)
    launch(
        _transform_winograd_weights,
        groups * count * channels,
        weights,
        magnitudes,
        panels,
        channels,
        width=width,
    )
    return weights, panels, channel_shares(magnitudes)


@lru_cache(64)
def _task_costs(height: int, channels: int, run: int) -> NDArray[np.int64]:
    """The cost of one task, by its tiles down and across: its blocks, reading the weights, and copying pixels.

    Pixels are copied in multiples of `run`. Where that is a vector, each row of them costs extra.
    """
    down, across = np.indices((_MOST_TILES + 1, _MOST_TILES + 1))
    extra = 32 if run > 1 else 0
    copied = sum((4 * down + halo) * (round_up(4 * across + halo, run) + extra) for halo in (2, 0))
    return np.where(down * across > 0, 2 * channels * (round_up(down * across, height) + 2) + copied, 0)


@cache
def _task_shapes(most: int) -> tuple[NDArray[np.int64], ...]:
    """The tiles down, and those across, of every task that has up to `most`."""
    down, across = np.indices((most, most)) + 1
    return down[down * across <= most], across[down * across <= most]


@lru_cache(4096)
def _cheapest_task(tall: int, wide: int, most: int, height: int, channels: int, run: int) -> int:
    """The best shape of task for `tall` by `wide` tiles, as a row-major index into a square of `_MOST_TILES`."""
    costs, (down, across) = _task_costs(height, channels, run), _task_shapes(most)
    (rows, last_down), (columns, last_across) = np.divmod(tall, down), np.divmod(wide, across)
    whole_row, last_row = (columns * costs[n, across] + costs[n, last_across] for n in (down, last_down))
    best = (rows * whole_row + last_row).argmin()
    return (int(down[best]) - 1) * _MOST_TILES + int(across[best]) - 1


def _task_tiles(problem: ConvProblem, height: int) -> tuple[int, int]:
    """The tiles down and across a task that waste the least on partial blocks, borders and reading weights."""
    device, (tall, wide) = problem.x.device, (ceil_div(size, 4) for size in problem.unpooled_size)
    run = 1 if is_interleaved(problem.x) else device.target.lanes
    most = symbolic.min(_MOST_TILES, symbolic.max(12, problem.x.shape[0] * tall * wide // device.parallelism))
    shape = symbolic.computed(_cheapest_task, tall, wide, most, height, problem.channels, run, least=0)
    return shape // _MOST_TILES + 1, shape % _MOST_TILES + 1


def run(problem: ConvProblem, weights: Array, panels: Array, shares: Array) -> None:
    device, dtype, width = problem.x.device, weights.dtype, weights.shape[-1]
    lanes = device.target.lanes
    height = block_height(width, dtype, lanes)
    down, across = _task_tiles(problem, height)
    tasks = cpu_staging.plan_tasks(problem, 4 * down, 4 * across, weights, problem.channels, problem.outputs)
    # Few channels are packed closely, or their tiles would fall in few sets of the cache.
    depth = min(_DEPTH, power_of_two(round_up(problem.channels, lanes)))
    pitch = round_up(4 * across + 2, lanes) + 1
    sizes = (
        (4 * down + 2) * pitch * lanes,
        _POINTS * _point_stride(depth, lanes) * ceil_div(problem.channels, depth),
        symbolic.max(_POINTS * _point_stride(width, lanes), scratch_size(4 * down + 2, pitch, lanes)),
    )
    launch(
        _winograd, tasks.subgroups, problem.kernel_out, strided_images(problem.x), weights, panels, shares,
        problem.bias, tasks, *(cpu_staging.scratch(tasks, size, dtype, device) for size in sizes), pitch,
        (problem.top, problem.left), width=width, depth=depth, is_deep=bool(problem.channels > _DEPTH),
        interleaved=(is_interleaved(problem.x), is_interleaved(problem.out)), epilogue=problem.epilogue,
    )  # fmt: skip
