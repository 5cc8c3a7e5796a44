"""Implicit matrix multiplication on a CPU, for many channels and any stencil. `cpu_staging` copies the patches."""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np
from numpy.typing import NDArray

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.rounding import ceil_div, round_up
from tensight.array import Array, from_host, launch
from tensight.ops.conv.kernels import cpu_staging
from tensight.ops.conv.kernels.cpu_blocks import (
    PixelUses,
    block_height,
    column_uses,
    multiply_block,
    operand_type,
    panel_width,
    run_length,
)
from tensight.ops.conv.kernels.cpu_staging import ConvTask, ImageRegion, SubgroupScratch, TaskGrid
from tensight.ops.conv.kernels.packing import to_panels
from tensight.ops.conv.problem import (
    ConvEpilogue,
    ConvProblem,
    Stencil,
    StridedImages,
    as_one_row,
    is_interleaved,
    strided_images,
    without_gaps,
)

_DEPTH = 128  # rows of a panel that are used together: they stay in the first-level cache
_PATCH_BYTES = 256 << 10  # what a patch should fit in, to stay cached
_MOST_PIXELS = 192  # of a task's result
_MOST_TAPS_AT_ONCE = 7  # taps of a filter's row
_COLOURS = 4  # with more planar channels, copying their rows unchanged gains nothing


@k.kernel(subgroup=True)
def _patches(
    out: StridedImages, x: StridedImages, weights: k.Ref, bias: k.Ref | None, tasks: TaskGrid,
    patch: SubgroupScratch, sums: SubgroupScratch, run_starts: SubgroupScratch, term_offsets: SubgroupScratch,
    places: k.Ref, depth: k.Value, plane: tuple[k.Value, k.Value],
    axes: tuple[tuple[k.Value, k.Value, k.Value], ...], *,
    width: int, stride: int, raw_rows: tuple[int, int] | None, last_width: int, taps: tuple[int, ...],
    depthwise: bool, interleaved: tuple[bool, bool], epilogue: ConvEpilogue,
) -> None:  # fmt: skip
    """A subgroup copies each task's input into its patch, and multiplies it by panels, a block of pixels at a time.

    It is fast because the patch and the panel's rows stay cached while the next task is prefetched. The stencil is
    data, so one compiled kernel serves many: `run_starts` says where each run of pixels begins in the patch, and
    `term_offsets` where each of the sum's `depth` terms lies from there.

    Args:
        places: From `_term_places`.
        plane: The rows of one plane of the patch, and the vectors in each row.
        axes: For each axis: the stride, the window's extent, and the padding before.
        raw_rows: If rows are copied unchanged, the stride of their pixels and a group's channels in them.
        last_width: How much of the last panel's width is in use.
        taps: The columns of the taps that are multiplied together.
        interleaved: Whether the channels of x, and those of the output, are interleaved.
    """
    out = epilogue.adding_residual(out)
    lane, lanes = k.position()[0], k.target().lanes
    height, plane_size = block_height(width, weights.dtype, lanes), plane[0] * plane[1] * lanes
    part_depth = _DEPTH // len(taps) * len(taps)
    panels, parts_of_depth = ceil_div(tasks.outputs, width), ceil_div(depth, part_depth)
    run, spacing = run_length(height), raw_rows[0] if raw_rows else lanes
    # Only unchanged rows of interleaved channels hold more than the task's own group.
    group_step = raw_rows[1] if raw_rows and interleaved[0] else 0
    uses = column_uses(run, stride, taps)
    # With pairs of bfloat16, the first half of the channels is paired with the second.
    packed_channels = ceil_div(tasks.channels, 2) if weights.dtype == k.i32 else None
    offsets = term_offsets.data.shifted(term_offsets.start)
    for term in k.loop(0, depth, lanes):
        vector, down, in_row = (places[3 * term + part * lanes + lane] for part in range(3))
        offsets[term + lane] = vector * plane_size + down * (plane[1] * lanes) + in_row

    def input_region(task: ConvTask) -> ImageRegion:
        (top, rows), (left, columns) = (
            (first * step - before, (count - 1) * step + extent)
            for first, count, (step, extent, before) in zip(task[2:4], task[4:6], axes, strict=True)
        )
        first = task.group * tasks.channels
        return ImageRegion(
            task.image, first, k.minimum(tasks.channels, x.channels - first), top, left, rows, columns
        )

    def find_run_starts(task: ConvTask, pitch: k.Value) -> None:
        """Fill in `run_starts`. The spare runs of the last block read the start of the patch."""
        for row in k.loop(0, task.rows):
            for number in k.loop(0, pitch // run):
                at = row * axes[0][0] * plane[1] * lanes + number * (run * stride * spacing)
                run_starts.data[run_starts.start + row * (pitch // run) + number] = at
        for spare in range(height // run):
            run_starts.data[run_starts.start + task.rows * (pitch // run) + spare] = 0

    def multiply(task: ConvTask, panel: k.Value, step: k.Value, block: k.Value, used_width: int) -> None:
        windows = [
            patch.start + run_starts.data[run_starts.start + block * (height // run) + n]
            for n in range(height // run)
        ]

        def pixels(tap: k.Value) -> Iterator[tuple[k.Value, PixelUses]]:
            offset = offsets[tap] + (lane if depthwise else task.group * group_step)
            for column, (number, at) in product(sorted(uses), enumerate(windows)):
                pixel = patch.data[at + offset + column * spacing]
                yield pixel, [(number * run + n, t) for n, t in uses[column]]

        first, stop = (task.group * panels + panel) * depth * width, k.minimum(step + part_depth, depth)
        target = sums.start + block * (height * width)
        multiply_block(
            sums.data, target, pixels, height, weights, first, width, (step, stop), len(taps), used_width
        )

    first_task, stop_task = cpu_staging.own_range(tasks)
    for number in k.loop(first_task, stop_task):
        task, following = (cpu_staging.task_at(tasks, number + later, out, epilogue) for later in (0, 1))
        source, pitch = input_region(task), round_up(task.columns, run)
        blocks = ceil_div(task.rows * pitch, height)
        find_run_starts(task, pitch)
        if raw_rows and not interleaved[0]:
            for channel in k.loop(0, source.channels):
                data = x.data.shifted((source.channel + channel) * x.channel_stride)
                cpu_staging.copy_rows_in(
                    patch.data, patch.start + channel * plane_size, plane[1], x._replace(data=data, channels=1),
                    source, *raw_rows,
                )  # fmt: skip
        elif raw_rows:
            # The rows hold every group's channels, so all the tasks of one rectangle share a copy.
            with k.if_((number == first_task) | (number % (tasks.panel_splits * tasks.groups) == 0)):
                cpu_staging.copy_rows_in(patch.data, patch.start, plane[1], x, source, *raw_rows)
        else:
            region = source if packed_channels is None else source._replace(channels=packed_channels)
            paired = None if packed_channels is None else source.skip_channels(packed_channels)
            cpu_staging.copy_in(
                patch.data, patch.start, plane[1], plane_size, x, region, interleaved[0], paired
            )
        for panel in cpu_staging.own_panels(tasks, task, width):
            target = cpu_staging.output_region(tasks, task, panel, width, out, epilogue)
            upcoming = input_region(following), target
            prefetch_some = cpu_staging.task_prefetcher(
                tasks, panel, (x, out), upcoming, interleaved, parts_of_depth * blocks
            )
            for depth_part in k.loop(0, parts_of_depth):
                for block in k.loop(0, blocks):
                    if not depthwise:
                        prefetch_some()
                    with k.if_((panel < panels - 1) | (last_width == width)):
                        multiply(task, panel, depth_part * part_depth, block, width)
                    if last_width < width:
                        with k.else_():
                            multiply(task, panel, depth_part * part_depth, block, last_width)
            for part in k.loop(0, target.channels, lanes):
                cpu_staging.copy_out(
                    out, target.skip_channels(part), interleaved[1], sums.data, sums.start + part, pitch,
                    width, bias, epilogue,
                )  # fmt: skip


def pack(weight: Array, dtype: k.DType, groups: int) -> tuple[Array, ...]:
    held, device = k.register_type(dtype), weight.device
    if weight.shape[:2] == (groups, 1):  # depthwise: a vector of channels stands for a group
        packed = to_panels(weight, held, 1, device.target.lanes)
        return (packed.restrided((packed.shape[1], 1, *packed.shape[2:])),)
    width = panel_width(weight.shape[0] // groups, held, device)
    return (to_panels(weight, operand_type(dtype, device), groups, width),)


def _task_columns(height: int, width: int, cached: int, multiple: int) -> int:
    """A task's columns, if the cache holds so many of the image's whole height."""
    columns = ceil_div(width, ceil_div(width, max(48, min(_MOST_PIXELS // height, cached))))
    rounded: int = round_up(columns, multiple if columns < width else 1)
    return rounded


def _task_rows(height: int, columns: int, most_pixels: int, cached_rows: int) -> int:
    """A task's rows. It keeps 96 pixels or two rows, even if they overflow the cache."""
    rows = min(height, max(1, most_pixels // columns), max(cached_rows, 2, 96 // columns))
    evened: int = ceil_div(height, ceil_div(height, rows))
    return evened


def _task_size(problem: ConvProblem, pixel_bytes: int, run: int) -> tuple[int, int]:
    """The rows and columns of a task: as many as the cache holds, and then evened out over the image."""
    (height, width), stencil, pool_size = problem.unpooled_size, problem.stencil, problem.epilogue.pool_size
    multiple = math.lcm(pool_size, run) if is_interleaved(problem.out) else problem.x.device.target.lanes
    cached = _PATCH_BYTES // (pixel_bytes * stencil.extent(0, height) * stencil.stride[1])
    columns = symbolic.computed(_task_columns, height, width, cached, multiple, least=1)
    # A depthwise layer does so little with a pixel that copying the border counts, so its tasks are larger.
    most = _MOST_PIXELS * (3 if problem.channels == problem.outputs == 1 else 1)
    patch_rows = _PATCH_BYTES // (pixel_bytes * stencil.extent(1, columns))
    cached_rows = (patch_rows - stencil.extent(0, 1)) // stencil.stride[0] + 1
    rows = symbolic.computed(_task_rows, height, columns, most, cached_rows, least=1)
    return round_up(rows, pool_size), columns


def _term_places(
    stencil: Stencil, channels: int, spacing: int, per_plane: int, lanes: int
) -> NDArray[np.int32]:
    """Where each term of the sum lies in the patch: its plane, row and offset in the row, by vectors of terms."""
    channel, down, across = np.indices((channels, *stencil.size)).reshape(3, -1)
    places = np.zeros((3, round_up(len(channel), lanes)), np.int32)
    in_row = across * stencil.dilation[1] * spacing + channel % per_plane
    places[:, : len(channel)] = channel // per_plane, down * stencil.dilation[0], in_row
    return np.ascontiguousarray(places.reshape(3, -1, lanes).swapaxes(0, 1))


def _raw_rows(problem: ConvProblem, dtype: k.DType) -> tuple[int, int] | None:
    """Whether to copy rows unchanged, since they take less memory so than with a vector for each group's channels.

    If so, returns the stride of their pixels, and how many of a group's channels a row holds.
    """
    x, lanes = problem.x, problem.x.device.target.lanes
    if not is_interleaved(x):  # a pair of bfloat16 would need the rows of two channels
        return (1, 1) if problem.channels <= (1 if dtype == k.i32 else _COLOURS) else None
    is_smaller = problem.channels < lanes and x.shape[1] <= x.strides[3] < lanes * min(problem.groups, 8)
    return (x.strides[3], problem.channels) if is_smaller else None


def run(problem: ConvProblem, weights: Array) -> None:
    problem = as_one_row(without_gaps(problem))
    device = problem.x.device
    stencil = symbolic.concrete(problem.stencil)
    dtype = weights.dtype
    packed_channels, *_, width = weights.shape[2:]
    lanes, depthwise = device.target.lanes, problem.channels == problem.outputs == 1
    channels, outputs = (lanes, lanes) if depthwise else (problem.channels, problem.outputs)
    height = block_height(width, dtype, lanes)
    length = run_length(height)
    raw_rows = None if depthwise else _raw_rows(problem, dtype)
    spacing, per_plane = raw_rows or (lanes, lanes)
    rows, columns = _task_size(
        problem, max(spacing, round_up(packed_channels, lanes)) * dtype.itemsize, length
    )
    tasks = cpu_staging.plan_tasks(problem, rows, columns, weights, channels, outputs)
    pitch = round_up(columns, length)
    # An odd number of vectors keeps the rows of a window from all falling in one set of the cache.
    plane = (
        stencil.extent(0, rows),
        round_up(ceil_div(stencil.extent(1, pitch), lanes) * spacing, 2) + 1,
    )
    pixels = round_up(rows * pitch, height)
    depth = packed_channels * stencil.taps
    # With one vector of outputs, loads would bound the speed. A row of taps then goes together, and shares them.
    taps_at_once = stencil.size[1] if width == lanes and stencil.size[1] <= _MOST_TAPS_AT_ONCE else 1
    taps = tuple(tap * stencil.dilation[1] for tap in range(taps_at_once))
    padding = problem.top, problem.left
    launch(
        _patches, tasks.subgroups, problem.kernel_out, strided_images(problem.x), weights, problem.bias,
        tasks,
        cpu_staging.scratch(tasks, plane[0] * plane[1] * lanes * ceil_div(packed_channels, per_plane), dtype, device),
        cpu_staging.scratch(tasks, (pixels + 2 * lanes) * width, k.register_type(problem.out.dtype), device),
        cpu_staging.scratch(tasks, round_up(pixels + height, lanes), k.i32, device),
        cpu_staging.scratch(tasks, round_up(depth, lanes), k.i32, device),
        from_host(_term_places(stencil, packed_channels, spacing, per_plane, lanes), device), depth, plane,
        tuple((stencil.stride[axis], stencil.extent(axis, 1), padding[axis]) for axis in (0, 1)), width=width,
        stride=stencil.stride[1], raw_rows=raw_rows, taps=taps, depthwise=depthwise,
        last_width=round_up((outputs - 1) % width + 1, lanes),
        interleaved=(is_interleaved(problem.x), is_interleaved(problem.out)), epilogue=problem.epilogue,
    )  # fmt: skip
