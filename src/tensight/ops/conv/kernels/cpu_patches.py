"""Implicit matrix multiplication on a CPU, for many channels and any stencil."""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np

from tensight import kernel as k
from tensight.algorithms.rounding import ceil_div, round_up
from tensight.array import Array, from_host, launch
from tensight.ops.conv.kernels import cpu_staging
from tensight.ops.conv.kernels.cpu_blocks import (
    Uses,
    block_height,
    factor_type,
    multiply_block,
    panel_width,
    run_length,
)
from tensight.ops.conv.kernels.cpu_staging import Box, Scratch, Task, Tasks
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

_DEPTH = 128  # rows of a panel that are used together: they stay in the first-level cache
_PATCH_BYTES = 256 << 10
_MOST_PIXELS = 192
_MOST_TOGETHER = 7


@k.kernel(subgroup=True)
def _patches(
    out: Planes, x: Planes, weights: k.Ref, bias: k.Ref | None, tasks: Tasks, patch: Scratch, sums: Scratch,
    starts: Scratch, offsets: k.Ref, depth: k.Value, plane: tuple[k.Value, k.Value],
    axes: tuple[tuple[k.Value, k.Value, k.Value], ...], *,
    width: int, stride: int, short: tuple[int, int] | None, last: int, taps: tuple[int, ...],
    depthwise: bool, interleaved: tuple[bool, bool], epilogue: ConvEpilogue,
) -> None:  # fmt: skip
    """`starts` says where each run's first window starts in the patch, and `offsets` where each tap lies from there.

    With those tables the stencil is data, so one compiled kernel serves many. `taps` are the columns of the taps
    that are taken together. If rows are copied as they are, `short` has their pixels' spacing and a group's
    channels. `last` is how much of the last panel's width is in use.
    """
    out = epilogue.storing(out)
    lane, lanes = k.position()[0], k.target().lanes
    height, plane_size = block_height(width, weights.dtype, lanes), plane[0] * plane[1] * lanes
    part_depth = _DEPTH // len(taps) * len(taps)
    panels, parts_of_depth = ceil_div(tasks.outputs, width), ceil_div(depth, part_depth)
    run, spacing = run_length(height), short[0] if short else lanes
    uses: dict[int, list[tuple[int, int]]] = {}  # of each column that a run reads
    for member, tap in product(range(run), range(len(taps))):
        uses.setdefault(member * stride + taps[tap], []).append((member, tap))
    # In pairs, the first half of the channels goes with the second.
    words = ceil_div(tasks.channels, 2) if weights.dtype == k.i32 else None

    def source_of(task: Task) -> Box:
        (top, rows), (left, columns) = (
            (first * step - before, (count - 1) * step + extent)
            for first, count, (step, extent, before) in zip(task[2:4], task[4:6], axes, strict=True)
        )
        first = task.group * tasks.channels
        return Box(task.image, first, k.minimum(tasks.channels, x.channels - first), top, left, rows, columns)

    def list_runs(task: Task, pitch: k.Value) -> None:
        for row in k.loop(0, task.rows):
            for number in k.loop(0, pitch // run):
                at = row * axes[0][0] * plane[1] * lanes + number * (run * stride * spacing)
                starts.data[starts.own + row * (pitch // run) + number] = at
        for spare in range(height // run):
            starts.data[starts.own + task.rows * (pitch // run) + spare] = 0

    def multiply(task: Task, panel: k.Value, step: k.Value, block: k.Value, used: int) -> None:
        windows = [
            patch.own + starts.data[starts.own + block * (height // run) + n] for n in range(height // run)
        ]

        def pixels(tap: k.Value) -> Iterator[tuple[k.Value, Uses]]:
            offset = offsets[tap] + (lane if depthwise else task.group * short[1] if short else 0)
            for column, (number, at) in product(sorted(uses), enumerate(windows)):
                yield (
                    patch.data[at + offset + column * spacing],
                    [(number * run + n, t) for n, t in uses[column]],
                )

        first, stop = (task.group * panels + panel) * depth * width, k.minimum(step + part_depth, depth)
        target = sums.own + block * (height * width)
        multiply_block(
            sums.data, target, pixels, height, weights, first, width, (step, stop), len(taps), used
        )

    first_task, stop_task = cpu_staging.own_range(tasks)
    for number in k.loop(first_task, stop_task):
        task, following = (cpu_staging.task_at(tasks, number + later, out, epilogue) for later in (0, 1))
        source, pitch = source_of(task), round_up(task.columns, run)
        blocks = ceil_div(task.rows * pitch, height)
        list_runs(task, pitch)
        if short:
            with k.if_((number == first_task) | (number % (tasks.shares * tasks.groups) == 0)):
                cpu_staging.copy_rows_in(patch.data, patch.own, plane[1], x, source, *short)
        else:
            own = source if words is None else source._replace(channels=words)
            partners = None if words is None else source.after(words)
            cpu_staging.copy_in(patch.data, patch.own, plane[1], plane_size, x, own, interleaved[0], partners)
        for panel in cpu_staging.own_panels(tasks, task, width):
            target = cpu_staging.target_of(tasks, task, panel, width, out, epilogue)
            upcoming = source_of(following), target
            meanwhile = cpu_staging.fetcher(
                tasks, panel, (x, out), upcoming, interleaved, parts_of_depth * blocks
            )
            for turn in k.loop(0, parts_of_depth):
                for block in k.loop(0, blocks):
                    if not depthwise:
                        meanwhile()
                    with k.if_((panel < panels - 1) | (last == width)):
                        multiply(task, panel, turn * part_depth, block, width)
                    if last < width:
                        with k.else_():
                            multiply(task, panel, turn * part_depth, block, last)
            for part in k.loop(0, target.channels, lanes):
                cpu_staging.copy_out(
                    out, target.after(part), interleaved[1], sums.data, sums.own + part, pitch, width, bias,
                    epilogue,
                )  # fmt: skip


def pack(weight: Array, dtype: k.DType, groups: int) -> tuple[Array, ...]:
    held, device = k.register_type(dtype), weight.device
    if weight.shape[:2] == (groups, 1):  # depthwise: a vector of channels stands for a group
        packed = to_panels(weight, held, 1, device.target.lanes)
        return (packed.restrided((packed.shape[1], 1, *packed.shape[2:])),)
    width = panel_width(len(weight) // groups, held, device)
    return (to_panels(weight, factor_type(dtype, device), groups, width),)


def _rectangle(job: ConvProblem, pixel_bytes: int, run: int) -> tuple[int, int]:
    """The rows and columns of a task: as many as the cache holds, and then evened out over the image."""
    (height, width), side, lanes = job.sums, job.epilogue.side, job.x.device.target.lanes
    cached = _PATCH_BYTES // (pixel_bytes * job.stencil.reach(0, height) * job.stencil.stride[1])
    columns = ceil_div(width, ceil_div(width, max(48, min(_MOST_PIXELS // height, cached))))
    if columns < width:
        columns = round_up(columns, math.lcm(side, run) if is_interleaved(job.out) else lanes)
    # A depthwise layer uses a pixel so little that copying the border shows.
    most = _MOST_PIXELS * (3 if job.channels == job.outputs == 1 else 1)
    rows = min(height, max(1, most // columns))
    while (
        rows > 2 and job.stencil.reach(0, rows) * job.stencil.reach(1, columns) * pixel_bytes > _PATCH_BYTES
    ):
        if rows * columns <= 96:
            break
        rows -= 1
    return round_up(ceil_div(height, ceil_div(height, rows)), side), columns


def _short_pixels(job: ConvProblem) -> tuple[int, int] | None:
    """Their spacing and a group's channels, if rows take less room as they are than with a vector for each group."""
    x, lanes = job.x, job.x.device.target.lanes
    is_short = job.channels < lanes and x.shape[1] <= x.strides[3] < lanes * min(job.groups, 8)
    return (x.strides[3], job.channels) if is_short and is_interleaved(x) else None


def run(job: ConvProblem, weights: Array) -> None:
    job = as_one_row(without_gaps(job))
    device, stencil, dtype, (words, *_, width) = job.x.device, job.stencil, weights.dtype, weights.shape[2:]
    lanes, depthwise = device.target.lanes, job.channels == job.outputs == 1
    channels, outputs = (lanes, lanes) if depthwise else (job.channels, job.outputs)
    height = block_height(width, dtype, lanes)
    length = run_length(height)
    short = None if depthwise else _short_pixels(job)
    spacing = short[0] if short else lanes
    rows, columns = _rectangle(job, max(spacing, round_up(words, lanes)) * dtype.itemsize, length)
    tasks = cpu_staging.share_out(job, rows, columns, weights, channels, outputs)
    pitch = round_up(columns, length)
    # The odd vector keeps the rows of a window from all falling in one set of the cache.
    plane = (
        stencil.reach(0, rows),
        ceil_div(round_up(stencil.reach(1, pitch), lanes) * spacing, lanes) + 1 | 1,
    )
    pixels = round_up(rows * pitch, height)
    channel, down, across = np.indices((words, *stencil.size)).reshape(3, -1)
    line = channel // lanes * plane[0] + down * stencil.dilation[0]
    offsets = line * plane[1] * lanes + across * stencil.dilation[1] * spacing + channel % lanes
    # With one vector of outputs, loads would bound the speed. A row of taps then goes together, and shares them.
    together = stencil.size[1] if width == lanes and stencil.size[1] <= _MOST_TOGETHER else 1
    taps = tuple(tap * stencil.dilation[1] for tap in range(together))
    befores = job.top, job.left
    launch(
        _patches, tasks.subgroups, job.target, planes(job.x), weights, job.bias, tasks,
        cpu_staging.scratch(tasks, plane[0] * plane[1] * round_up(words, lanes), dtype, device),
        cpu_staging.scratch(tasks, (pixels + 2 * lanes) * width, k.register_type(job.out.dtype), device),
        cpu_staging.scratch(tasks, round_up(pixels + height, lanes), k.i32, device),
        from_host(offsets.astype(np.int32), device), len(offsets), plane,
        tuple((stencil.stride[axis], stencil.reach(axis, 1), befores[axis]) for axis in (0, 1)),
        width=width, stride=stencil.stride[1], short=short, taps=taps, depthwise=depthwise,
        last=round_up((outputs - 1) % width + 1, lanes),
        interleaved=(is_interleaved(job.x), is_interleaved(job.out)), epilogue=job.epilogue,
    )  # fmt: skip
