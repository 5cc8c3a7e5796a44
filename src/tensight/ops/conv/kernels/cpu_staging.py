"""How a CPU convolves many channels: a rectangle of the image at a time, in scratch memory that stays cached.

A rectangle is copied into a patch, with its padding and with a vector of channels to each pixel; or, if channels
are few, with its rows unchanged. It is multiplied there, and its sums are copied out. Both layouts run the same
arithmetic, and only the copies know the caller's dtype.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.rounding import ceil_div
from tensight.array import Array, empty
from tensight.backends import Device
from tensight.ops.conv.problem import ConvEpilogue, ConvProblem, StridedImages

_SUBGROUPS_PER_THREAD = 4  # more would balance better, but each has scratch memory to warm


class TaskGrid(NamedTuple):
    """How the work is divided. A task is a rectangle of one image, one group, and some of that group's panels."""

    rows: Any
    columns: Any
    """Like `rows`, a whole rectangle's size in the result, before pooling."""
    down: Any
    across: Any
    """Like `down`, the rectangles along one side of an image."""
    groups: Any
    channels: Any
    outputs: Any
    panel_splits: Any
    """The tasks that a rectangle's panels are divided among: more than one only if threads would otherwise idle."""
    panels_per_task: Any
    count: Any
    subgroups: Any
    """Each does a range of the `count` tasks."""


class ConvTask(NamedTuple):
    """One task, inside a kernel. Its rectangle is in the result, before pooling."""

    image: k.Value
    group: k.Value
    top: k.Value
    left: k.Value
    rows: k.Value
    columns: k.Value
    first_panel: k.Value


class ImageRegion(NamedTuple):
    """A rectangle of some of an image's channels."""

    image: k.Value
    channel: k.Value
    channels: k.Value
    top: k.Value
    left: k.Value
    rows: k.Value
    columns: k.Value

    def skip_channels(self, channels: k.Value) -> "ImageRegion":
        """The region without so many of its first channels."""
        return self._replace(channel=self.channel + channels, channels=self.channels - channels)


class SubgroupScratch(NamedTuple):
    """Scratch memory with `size` elements for each subgroup."""

    data: Any
    size: Any

    @property
    def start(self) -> Any:
        """Where this subgroup's part starts."""
        return k.position()[1] * self.size


def scratch(tasks: TaskGrid, size: int, dtype: k.DType, device: Device) -> SubgroupScratch:
    return SubgroupScratch(empty((tasks.subgroups, size), dtype, device), size)


def plan_tasks(
    problem: ConvProblem, rows: int, columns: int, weights: Array, channels: int, outputs: int
) -> TaskGrid:
    """Divide the work into rectangles of this size. The first two axes of `weights` are groups and panels."""
    groups, panels = weights.shape[:2]
    down, across = ceil_div(problem.unpooled_size[0], rows), ceil_div(problem.unpooled_size[1], columns)
    threads, count = problem.x.device.parallelism, problem.x.shape[0] * groups * down * across
    panels_per_task = ceil_div(panels, ceil_div(2 * threads, count))
    panel_splits = ceil_div(panels, panels_per_task)
    subgroups = symbolic.min(count * panel_splits, _SUBGROUPS_PER_THREAD * threads)
    return TaskGrid(
        rows,
        columns,
        down,
        across,
        groups,
        channels,
        outputs,
        panel_splits,
        panels_per_task,
        count * panel_splits,
        subgroups,
    )


def task_at(tasks: TaskGrid, number: k.Value, out: StridedImages, epilogue: ConvEpilogue) -> ConvTask:
    indices = []
    for base in (tasks.panel_splits, tasks.groups, tasks.across, tasks.down):
        indices.append(number % base)
        number = number // base
    split, group, left, top = indices[0], indices[1], indices[2] * tasks.columns, indices[3] * tasks.rows
    rows = k.minimum(tasks.rows, out.height * epilogue.pool_size - top)
    columns = k.minimum(tasks.columns, out.width * epilogue.pool_size - left)
    return ConvTask(number, group, top, left, rows, columns, split * tasks.panels_per_task)


def own_range(tasks: TaskGrid) -> list[k.Value]:
    """This subgroup's first task, and the next subgroup's."""
    subgroup, each, left_over = k.position()[1], tasks.count // tasks.subgroups, tasks.count % tasks.subgroups
    return [number * each + k.minimum(number, left_over) for number in (subgroup, subgroup + 1)]


def own_panels(tasks: TaskGrid, task: ConvTask, width: int) -> Iterator[k.Value]:
    stop = k.minimum(task.first_panel + tasks.panels_per_task, ceil_div(tasks.outputs, width))
    return k.loop(task.first_panel, stop)


def output_region(
    tasks: TaskGrid, task: ConvTask, panel: k.Value, width: int, out: StridedImages, epilogue: ConvEpilogue
) -> ImageRegion:
    """The part of the output that one panel of a task fills."""
    first = task.group * tasks.outputs + panel * width
    count = k.minimum(width, tasks.outputs - panel * width, out.channels - first)
    rectangle = task.top, task.left, task.rows, task.columns
    return ImageRegion(task.image, first, count, *(number // epilogue.pool_size for number in rectangle))


def copy_in(
    patch: k.Ref, start: k.Value, pitch: k.Value, plane: k.Operand, x: StridedImages, region: ImageRegion,
    interleaved: bool, paired: ImageRegion | None = None,
) -> None:  # fmt: skip
    """Copy a region of x into the patch at `start`, with zeros outside the image.

    The patch has a plane of `plane` elements for each vector of channels. Its rows are `pitch` pixels apart, and must
    hold a whole number of vectors of pixels. With `paired`, an element is a pair of bfloat16, one from each region.
    """
    lane, lanes = k.position()[0], k.target().lanes
    whole = (paired or region).channels // lanes

    def read(at: k.Value, exists: Callable[[ImageRegion], k.Value | None]) -> k.Value:
        value: k.Value = x.data.load(at, exists(region))
        if paired is None:
            return value.to(patch.dtype)
        return k.bfloat_pair(value, x.data.load(at + region.channels * x.channel_stride, exists(paired)))

    def copy_row(target: k.Value, source: k.Value, has_row: k.Value) -> None:
        """For interleaved channels: zero the padding, copy whole vectors, and then any partial one."""
        first = k.where(has_row, k.clamp(-region.left, 0, region.columns), region.columns)
        stop = k.clamp(x.width - region.left, first, region.columns)
        for column in k.loop(0, first + region.columns - stop):
            for vector in k.loop(0, ceil_div(region.channels, lanes)):
                at = target + k.where(column < first, column, column + stop - first) * lanes
                patch[at + vector * plane] = 0
        with k.if_(whole > 0):
            for column in k.loop(first, stop):
                for vector in k.loop(0, whole):
                    at = source + column * x.column_stride + vector * lanes
                    patch[target + column * lanes + vector * plane] = read(at, lambda _: None)
        done = whole * lanes
        with k.if_(done < region.channels):
            for column in k.loop(first, stop):
                value = read(source + column * x.column_stride + done, lambda b: lane < b.channels - done)
                patch[target + column * lanes + whole * plane] = value

    def copy_transposed(target: k.Value, source: k.Value, first: Any, inside: k.Value) -> None:
        """For planes: load a vector of pixels from each of a vector of channels, and transpose them."""

        def line(channel: k.Value) -> k.Value:
            at = source + k.minimum(channel, region.channels - 1) * x.channel_stride
            return read(at, lambda b: inside if b is region else inside & (channel < b.channels))

        for part, pixel in enumerate(k.subgroup.transposed([line(first + part) for part in range(lanes)])):
            patch[target + part * lanes] = pixel

    for vector in [0] if interleaved else k.loop(0, ceil_div(region.channels, lanes)):
        for row in k.loop(0, region.rows):
            source = x.start(region.image, region.channel, region.top + row) + lane
            target, has_row = start + vector * plane + row * pitch * lanes + lane, x.has_row(region.top + row)
            if interleaved:
                copy_row(target, source + region.left * x.column_stride, has_row)
                continue
            for column in k.loop(0, region.columns, lanes):
                at = region.left + column
                inside = has_row & x.has_column(at + lane) & (column + lane < region.columns)
                copy_transposed(target + column * lanes, source + at, vector * lanes, inside)


def copy_rows_in(
    patch: k.Ref,
    start: k.Value,
    pitch: k.Value,
    x: StridedImages,
    region: ImageRegion,
    step: int,
    group_channels: int,
) -> None:
    """`copy_in` for groups of fewer channels than a vector holds: it copies whole rows, with pixels `step` apart.

    Rows are `pitch` vectors apart, with one to spare. In int32, the first half of a group's channels is paired with
    the second.
    """
    pairs = ceil_div(group_channels, 2) if patch.dtype == k.i32 else 0
    lane, lanes = k.position()[0], k.target().lanes

    def read(source: k.Value, at: k.Value, end: k.Value | None) -> k.Value:
        value: k.Value = x.data.load(source + at, None if end is None else at < end)
        if not pairs:
            return value.to(patch.dtype)
        partner = x.data.load(source + at + pairs, None if end is None else at + pairs < end)
        return k.bfloat_pair(value, k.where(at % step % group_channels + pairs < group_channels, partner, 0))

    for row in k.loop(0, region.rows):
        source = x.start(region.image, 0, region.top + row) + region.left * step
        target = start + row * pitch * lanes + lane
        first = k.where(x.has_row(region.top + row), k.clamp(-region.left, 0, region.columns), region.columns)
        stop = k.clamp(x.width - region.left, first, region.columns)
        end, at = (stop - 1) * step + x.channels, k.var(first * step)
        for blank in k.loop(0, at, lanes):
            patch[target + blank] = 0
        for limit, known in ((end - lanes - pairs, None), (end, end)):
            with k.while_(lambda: at < limit):  # noqa: B023 (traced at once)
                patch[target + at] = read(source, at + lane, known)
                at.set(at + lanes)
        for blank in k.loop(stop * step, region.columns * step, lanes):
            patch[target + blank] = 0


def copy_out(
    out: StridedImages, region: ImageRegion, interleaved: bool, sums: k.Ref, start: k.Value, pitch: k.Value,
    step: int, bias: k.Ref | None, epilogue: ConvEpilogue,
) -> None:  # fmt: skip
    """Apply the epilogue to a vector of channels of `sums`, and store them in a region of the result.

    Pixels lie `step` elements apart in `sums`, and rows `pitch` pixels. Up to a vector of pixels past a row's end is
    read.
    """
    lane, lanes, pool_size = k.position()[0], k.target().lanes, epilogue.pool_size
    exists = lane < region.channels
    biases = None if bias is None else bias.load(region.channel + lane, exists)

    def result(at: k.Value) -> k.Value:
        corners = [(down * pitch + across) * step for down in range(pool_size) for across in range(pool_size)]
        return epilogue.apply([sums[at + corner + lane] for corner in corners], biases)

    def copy_row(target: k.Value, source: k.Value) -> None:
        for column in k.loop(0, region.columns):
            out.data[target + (region.left + column) * out.column_stride + lane] = result(
                source + column * (pool_size * step)
            )

    for row in k.loop(0, region.rows):
        source = start + row * pitch * (pool_size * step)
        target = out.start(region.image, region.channel, region.top + row)
        if interleaved:
            with k.if_(region.channels >= lanes):
                copy_row(target, source)
            with k.else_(), k.if_(exists):
                copy_row(target, source)
            continue
        for column in k.loop(0, region.columns, lanes):
            at, first = region.left + column, source + column * (pool_size * step)
            lines = k.subgroup.transposed([result(first + part * pool_size * step) for part in range(lanes)])
            with k.if_((column + lanes <= region.columns) & (region.channels >= lanes)):
                for part, line in enumerate(lines):
                    out.data[target + at + part * out.channel_stride + lane] = line
            with k.else_():
                for part, line in enumerate(lines):
                    with k.if_((column + lane < region.columns) & (part < region.channels)):
                        out.data[target + at + part * out.channel_stride + lane] = line


def _prefetcher(
    images: StridedImages, region: ImageRegion, interleaved: bool, done: k.Operand, parts: k.Value
) -> Callable[[], None]:
    """A function that at each call prefetches the next of a region's `parts`, starting after the first `done`.

    The region is walked as runs of neighbouring memory. Calls are many, so they step counters and never divide.
    """
    runs, length, step = region.channels, region.columns, images.channel_stride
    line = 64 // images.data.dtype.itemsize
    if interleaved:
        # Pixels of up to eight cache lines are fetched whole, by the first group or panel alone. Pixels that adjoin
        # in memory are fetched as one stream, eight lines at a time.
        step, is_short = images.column_stride, images.channels <= 8 * line
        length = k.where(is_short, images.channels, region.channels)
        joined = (step > 0) & (step < length + line)
        runs = k.where(joined, ceil_div(region.columns * step, 8 * line), region.columns)
        runs = k.where(is_short & (region.channel > 0), 0, runs)
        length, step = k.where(joined, 8 * line, length), k.where(joined, 8 * line, step)
    first = images.start(region.image, region.channel, region.top) + region.left * images.column_stride
    runs_per_call = ceil_div(runs * region.rows, parts)
    inner, steps = (
        (runs, (step, images.row_stride)) if interleaved else (region.rows, (images.row_stride, step))
    )
    skipped, count = runs_per_call * done, k.maximum(inner, 1)
    remaining, place = k.var(runs * region.rows - skipped), k.var(skipped % count)
    outer = k.var(first + skipped // count * steps[1])

    def prefetch() -> None:
        for _ in k.loop(0, k.minimum(runs_per_call, remaining)):
            start = outer + place * steps[0]
            for at in k.loop(start, start + length, line):
                images.data.prefetch(at)
            if not interleaved:
                images.data.prefetch(start + length - 1)
            wraps = place + 1 == inner
            outer.set(k.where(wraps, outer + steps[1], outer))
            place.set(k.where(wraps, 0, place + 1))
        remaining.set(remaining - runs_per_call)

    return prefetch


def task_prefetcher(
    tasks: TaskGrid, panel: k.Value, images: Sequence[StridedImages], regions: Sequence[ImageRegion],
    interleaved: Sequence[bool], calls: k.Value,
) -> Callable[[], None]:  # fmt: skip
    """A function that, over so many `calls`, prefetches this panel's output and its part of the next task's input.

    It is called between the panel's products, so that they hide the memory's latency. `images`, `regions` and
    `interleaved` are each (input, output).
    """
    done = panel % tasks.panels_per_task * calls
    source = _prefetcher(images[0], regions[0], interleaved[0], done, tasks.panels_per_task * calls)
    target = _prefetcher(images[1], regions[1], interleaved[1], 0, calls)

    def fetch() -> None:
        source()
        target()

    return fetch
