"""Implicit matrix multiplication on a CPU, for many channels and any stencil."""

from collections.abc import Iterator

import numpy as np

from tensight import kernel as k
from tensight.array import Array, from_host, launch
from tensight.ops.conv import staging
from tensight.ops.conv.job import Ending, Job, Planes, is_interleaved, planes
from tensight.ops.conv.panels import to_panels
from tensight.ops.conv.staging import Box, Scratch, Task, Tasks
from tensight.ops.rounding import ceil_div, round_up

_DEPTH = 128  # rows of a panel that are used together: they stay in the first-level cache
_PATCH_BYTES = 256 << 10
_MOST_PIXELS = 192


@k.kernel(team=True)
def _patches(
    out: Planes, x: Planes, weights: k.Ref, bias: k.Ref | None, tasks: Tasks, patch: Scratch, sums: Scratch,
    starts: k.Ref, offsets: k.Ref, depth: k.Value, plane: tuple[k.Value, k.Value],
    axes: tuple[tuple[k.Value, k.Value, k.Value], ...], *,
    width: int, depthwise: bool, interleaved: tuple[bool, bool], ending: Ending,
) -> None:  # fmt: skip
    """`starts` says where each pixel's window starts in the patch, and `offsets` where each tap lies from there.

    With those tables the stencil is data, so one compiled kernel serves every size, stride and dilation.
    """
    lane, lanes = k.position()[0], k.target().lanes
    height, plane_size = staging.block_height(width, weights.dtype, lanes), plane[0] * plane[1] * lanes
    panels, parts_of_depth = ceil_div(tasks.outputs, width), ceil_div(depth, _DEPTH)

    def source_of(task: Task) -> Box:
        (top, rows), (left, columns) = (
            (first * stride - before, (count - 1) * stride + extent)
            for first, count, (stride, extent, before) in zip(task[2:4], task[4:6], axes, strict=True)
        )
        first = task.group * tasks.channels
        return Box(task.image, first, k.minimum(tasks.channels, x.channels - first), top, left, rows, columns)

    def multiply(task: Task, panel: k.Value, step: k.Value, block: k.Value) -> None:
        windows = [patch.own + starts[block * height + row] for row in range(height)]

        def pixels(tap: k.Value) -> Iterator[k.Value]:
            offset = offsets[tap] + (lane if depthwise else 0)
            return (patch.data[window + offset] for window in windows)

        first, stop = (task.group * panels + panel) * depth * width, k.minimum(step + _DEPTH, depth)
        target = sums.own + block * (height * width)
        staging.multiply_block(sums.data, target, pixels, height, weights, first, width, (step, stop))

    for number in staging.own_tasks(tasks):
        task, following = (staging.task_at(tasks, number + later, out, ending) for later in (0, 1))
        source, blocks = source_of(task), ceil_div(task.rows * tasks.columns, height)
        for channel in k.loop(0, source.channels, lanes):
            start = patch.own + channel // lanes * plane_size
            staging.copy_in(patch.data, start, plane[1], x, source.after(channel), interleaved[0])
        for panel in staging.own_panels(tasks, task, width):
            target = staging.target_of(tasks, task, panel, width, out, ending)
            meanwhile = staging.fetcher(tasks, panel, (x, out), (source_of(following), target), interleaved)
            for turn in k.loop(0, parts_of_depth):
                for block in k.loop(0, blocks):
                    if not depthwise:
                        meanwhile(turn * blocks + block, parts_of_depth * blocks)
                    multiply(task, panel, turn * _DEPTH, block)
            for part in k.loop(0, target.channels, lanes):
                staging.copy_out(
                    out, target.after(part), interleaved[1], sums.data, sums.own + part, tasks.columns, width, bias,
                    ending,
                )  # fmt: skip


def pack(weight: Array, dtype: k.DType, groups: int) -> tuple[Array, ...]:
    dtype, device = k.register_type(dtype), weight.device
    if weight.shape[:2] == (groups, 1):  # depthwise: a vector of channels stands for a group
        packed = to_panels(weight, dtype, 1, device.target.lanes)
        return (packed.restrided((packed.shape[1], 1, *packed.shape[2:])),)
    return (to_panels(weight, dtype, groups, staging.panel_width(len(weight) // groups, dtype, device)),)


def _rectangle(job: Job, pixel_bytes: int) -> tuple[int, int]:
    """The rows and columns of a task: as many as the cache holds, and then evened out over the image."""
    (height, width), side, lanes = job.sums, job.ending.side, job.x.device.target.lanes
    columns = ceil_div(width, ceil_div(width, 48))
    columns = round_up(columns, side if is_interleaved(job.out) or columns == width else lanes)
    rows = min(height, _MOST_PIXELS // columns)
    while (
        rows > 2 and job.stencil.reach(0, rows) * job.stencil.reach(1, columns) * pixel_bytes > _PATCH_BYTES
    ):
        if rows * columns <= 96:
            break
        rows -= 1
    return round_up(ceil_div(height, ceil_div(height, rows)), side), columns


def run(job: Job, weights: Array) -> None:
    device, stencil, dtype, width = job.x.device, job.stencil, weights.dtype, weights.shape[-1]
    lanes, depthwise = device.target.lanes, job.channels == job.outputs == 1
    channels, outputs = (lanes, lanes) if depthwise else (job.channels, job.outputs)
    rows, columns = _rectangle(job, round_up(channels, lanes) * dtype.itemsize)
    tasks = staging.share_out(job, rows, columns, weights, channels, outputs)
    # The odd pixel keeps the rows of a window from all falling in one set of the cache.
    plane = stencil.reach(0, rows), round_up(stencil.reach(1, columns), lanes) + 1
    pixels = round_up(rows * columns, staging.block_height(width, dtype, lanes))
    row, column = np.divmod(np.arange(pixels) % (rows * columns), columns)
    starts = (row * stencil.stride[0] * plane[1] + column * stencil.stride[1]) * lanes
    channel, down, across = np.indices((job.channels, *stencil.size)).reshape(3, -1)
    line = channel // lanes * plane[0] + down * stencil.dilation[0]
    offsets = (line * plane[1] + across * stencil.dilation[1]) * lanes + channel % lanes
    befores = job.top, job.left
    launch(
        _patches, tasks.teams, planes(job.out), planes(job.x), weights, job.bias, tasks,
        staging.scratch(tasks, plane[0] * plane[1] * round_up(channels, lanes), dtype, device),
        staging.scratch(tasks, (pixels + 2 * lanes) * width, dtype, device),
        *(from_host(table.astype(np.int32), device) for table in (starts, offsets)), len(offsets), plane,
        tuple((stencil.stride[axis], stencil.reach(axis, 1), befores[axis]) for axis in (0, 1)),
        width=width, depthwise=depthwise, interleaved=(is_interleaved(job.x), is_interleaved(job.out)),
        ending=job.ending,
    )  # fmt: skip
