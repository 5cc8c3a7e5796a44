"""How a CPU convolves many channels: a rectangle of the image at a time, in scratch memory that stays cached.

A rectangle is copied in with its padding and with a vector of channels to each pixel, multiplied there, and
copied out. Only the copies know the caller's layout and dtype, so both layouts run the same arithmetic.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.rounding import ceil_div
from tensight.array import Array, empty
from tensight.backends import Device
from tensight.ops.conv.problem import ConvEpilogue, ConvProblem, Planes

_SUBGROUPS_PER_THREAD = 4  # more would balance better, but each has scratch memory to warm


class Tasks(NamedTuple):
    """How the work is cut up. A task is a rectangle of one image and one group, and a share of its panels."""

    rows: Any
    columns: Any
    down: Any
    across: Any
    groups: Any
    channels: Any
    outputs: Any
    shares: Any
    panels_in_share: Any
    count: Any
    subgroups: Any


class Task(NamedTuple):
    image: k.Value
    group: k.Value
    top: k.Value
    left: k.Value
    rows: k.Value
    columns: k.Value
    first_panel: k.Value


class Box(NamedTuple):
    """A rectangle of some of an image's channels."""

    image: k.Value
    channel: k.Value
    channels: k.Value
    top: k.Value
    left: k.Value
    rows: k.Value
    columns: k.Value

    def after(self, channels: k.Value) -> "Box":
        """Without so many of its first channels."""
        return self._replace(channel=self.channel + channels, channels=self.channels - channels)


class Scratch(NamedTuple):
    """Memory of which each subgroup has its own part."""

    data: Any
    size: Any

    @property
    def own(self) -> Any:
        return k.position()[1] * self.size


def scratch(tasks: Tasks, size: int, dtype: k.DType, device: Device) -> Scratch:
    return Scratch(empty((tasks.subgroups, size), dtype, device), size)


def share_out(
    job: ConvProblem, rows: int, columns: int, weights: Array, channels: int, outputs: int
) -> Tasks:
    """Tasks for rectangles of this size. `weights` opens with an axis of groups and one of panels."""
    groups, panels = weights.shape[:2]
    down, across = ceil_div(job.sums[0], rows), ceil_div(job.sums[1], columns)
    threads, count = job.x.device.parallelism, len(job.x) * groups * down * across
    in_share = ceil_div(panels, ceil_div(2 * threads, count))
    shares = ceil_div(panels, in_share)
    subgroups = min(count * shares, _SUBGROUPS_PER_THREAD * threads)
    return Tasks(
        rows, columns, down, across, groups, channels, outputs, shares, in_share, count * shares, subgroups
    )


def task_at(tasks: Tasks, number: k.Value, out: Planes, epilogue: ConvEpilogue) -> Task:
    digits = []
    for base in (tasks.shares, tasks.groups, tasks.across, tasks.down):
        digits.append(number % base)
        number = number // base
    share, group, left, top = digits[0], digits[1], digits[2] * tasks.columns, digits[3] * tasks.rows
    rows = k.minimum(tasks.rows, out.height * epilogue.side - top)
    columns = k.minimum(tasks.columns, out.width * epilogue.side - left)
    return Task(number, group, top, left, rows, columns, share * tasks.panels_in_share)


def own_range(tasks: Tasks) -> list[k.Value]:
    """This subgroup's first task, and the next subgroup's."""
    subgroup, each, left_over = k.position()[1], tasks.count // tasks.subgroups, tasks.count % tasks.subgroups
    return [number * each + k.minimum(number, left_over) for number in (subgroup, subgroup + 1)]


def own_panels(tasks: Tasks, task: Task, width: int) -> Iterator[k.Value]:
    stop = k.minimum(task.first_panel + tasks.panels_in_share, ceil_div(tasks.outputs, width))
    return k.loop(task.first_panel, stop)


def target_of(
    tasks: Tasks, task: Task, panel: k.Value, width: int, out: Planes, epilogue: ConvEpilogue
) -> Box:
    """The part of the output that one panel of a task fills."""
    first = task.group * tasks.outputs + panel * width
    count = k.minimum(width, tasks.outputs - panel * width, out.channels - first)
    rectangle = task.top, task.left, task.rows, task.columns
    return Box(task.image, first, count, *(number // epilogue.side for number in rectangle))


def copy_in(
    patch: k.Ref, start: k.Value, pitch: k.Value, plane: k.Operand, x: Planes, box: Box, interleaved: bool,
    partners: Box | None = None,
) -> None:  # fmt: skip
    """Copy a box, with zeros outside the image, to rows `pitch` pixels apart, a `plane` to a vector of channels.

    The rows must have room for whole vectors of pixels. Each channel is paired with one of any `partners`.
    """
    lane, lanes = k.position()[0], k.target().lanes
    whole = (partners or box).channels // lanes

    def read(at: k.Value, exists: Callable[[Box], k.Value | None]) -> k.Value:
        value: k.Value = x.data.load(at, exists(box))
        if partners is None:
            return value.to(patch.dtype)
        return k.bfloat_pair(value, x.data.load(at + box.channels * x.channel_stride, exists(partners)))

    def copy_row(target: k.Value, source: k.Value, has_row: k.Value) -> None:
        first = k.where(has_row, k.clamp(-box.left, 0, box.columns), box.columns)
        stop = k.clamp(x.width - box.left, first, box.columns)
        for column in k.loop(0, first + box.columns - stop):
            for vector in k.loop(0, ceil_div(box.channels, lanes)):
                patch[
                    target + k.where(column < first, column, column + stop - first) * lanes + vector * plane
                ] = 0
        with k.if_(whole > 0):
            for column in k.loop(first, stop):
                for vector in k.loop(0, whole):
                    at = source + column * x.column_stride + vector * lanes
                    patch[target + column * lanes + vector * plane] = read(at, lambda _: None)
        done = whole * lanes
        with k.if_(done < box.channels):
            for column in k.loop(first, stop):
                value = read(source + column * x.column_stride + done, lambda b: lane < b.channels - done)
                patch[target + column * lanes + whole * plane] = value

    def copy_square(target: k.Value, source: k.Value, first: Any, inside: k.Value) -> None:
        def line(channel: k.Value) -> k.Value:
            at = source + k.minimum(channel, box.channels - 1) * x.channel_stride
            return read(at, lambda b: inside if b is box else inside & (channel < b.channels))

        for part, pixel in enumerate(k.subgroup.transposed([line(first + part) for part in range(lanes)])):
            patch[target + part * lanes] = pixel

    for vector in [0] if interleaved else k.loop(0, ceil_div(box.channels, lanes)):
        for row in k.loop(0, box.rows):
            source = x.start(box.image, box.channel, box.top + row) + lane
            target, has_row = start + vector * plane + row * pitch * lanes + lane, x.has_row(box.top + row)
            if interleaved:
                copy_row(target, source + box.left * x.column_stride, has_row)
                continue
            for column in k.loop(0, box.columns, lanes):
                at = box.left + column
                inside = has_row & x.has_column(at + lane) & (column + lane < box.columns)
                copy_square(target + column * lanes, source + at, vector * lanes, inside)


def copy_rows_in(
    patch: k.Ref, start: k.Value, pitch: k.Value, x: Planes, box: Box, step: int, group: int
) -> None:
    """`copy_in` for groups of fewer channels than a vector holds. Whole pixels stay `step` apart, as they are in x.

    Rows are `pitch` vectors apart, with one to spare. In int32, a group's first half is paired with its second.
    """
    words = ceil_div(group, 2) if patch.dtype == k.i32 else 0
    lane, lanes = k.position()[0], k.target().lanes

    def read(source: k.Value, at: k.Value, end: k.Value | None) -> k.Value:
        value: k.Value = x.data.load(source + at, None if end is None else at < end)
        if not words:
            return value.to(patch.dtype)
        partner = x.data.load(source + at + words, None if end is None else at + words < end)
        return k.bfloat_pair(value, k.where(at % step % group + words < group, partner, 0))

    for row in k.loop(0, box.rows):
        source = x.start(box.image, 0, box.top + row) + box.left * step
        target = start + row * pitch * lanes + lane
        first = k.where(x.has_row(box.top + row), k.clamp(-box.left, 0, box.columns), box.columns)
        stop = k.clamp(x.width - box.left, first, box.columns)
        end, at = (stop - 1) * step + x.channels, k.var(first * step)
        for blank in k.loop(0, at, lanes):
            patch[target + blank] = 0
        for limit, known in ((end - lanes - words, None), (end, end)):
            with k.while_(lambda: at < limit):  # noqa: B023 (traced at once)
                patch[target + at] = read(source, at + lane, known)
                at.set(at + lanes)
        for blank in k.loop(stop * step, box.columns * step, lanes):
            patch[target + blank] = 0


def copy_out(
    out: Planes, box: Box, interleaved: bool, sums: k.Ref, start: k.Value, pitch: k.Value, step: int,
    bias: k.Ref | None, epilogue: ConvEpilogue,
) -> None:  # fmt: skip
    """Finish and store sums whose pixels lie `step` apart. Up to a vector of pixels past a row's end are read."""
    lane, lanes, side = k.position()[0], k.target().lanes, epilogue.side
    exists = lane < box.channels
    offset = None if bias is None else bias.load(box.channel + lane, exists)

    def result(at: k.Value) -> k.Value:
        corners = [(down * pitch + across) * step for down in range(side) for across in range(side)]
        return epilogue.apply([sums[at + corner + lane] for corner in corners], offset)

    def copy_row(target: k.Value, source: k.Value) -> None:
        for column in k.loop(0, box.columns):
            out.data[target + (box.left + column) * out.column_stride + lane] = result(
                source + column * (side * step)
            )

    for row in k.loop(0, box.rows):
        source = start + row * pitch * (side * step)
        target = out.start(box.image, box.channel, box.top + row)
        if interleaved:
            with k.if_(box.channels >= lanes):
                copy_row(target, source)
            with k.else_(), k.if_(exists):
                copy_row(target, source)
            continue
        for column in k.loop(0, box.columns, lanes):
            at, first = box.left + column, source + column * (side * step)
            lines = k.subgroup.transposed([result(first + part * side * step) for part in range(lanes)])
            with k.if_((column + lanes <= box.columns) & (box.channels >= lanes)):
                for part, line in enumerate(lines):
                    out.data[target + at + part * out.channel_stride + lane] = line
            with k.else_():
                for part, line in enumerate(lines):
                    with k.if_((column + lane < box.columns) & (part < box.channels)):
                        out.data[target + at + part * out.channel_stride + lane] = line


def _prefetcher(
    images: Planes, box: Box, interleaved: bool, done: k.Operand, parts: k.Value
) -> Callable[[], None]:
    """Each call asks for the next of a box's `parts`, after the first `done`. Calls are many, so none divides."""
    runs, length, step = box.channels, box.columns, images.channel_stride
    line = 64 // images.data.dtype.itemsize
    if interleaved:
        # The first group or panel fetches short pixels whole, and those that adjoin go eight lines at a time.
        step, is_short = images.column_stride, images.channels <= 8 * line
        length = k.where(is_short, images.channels, box.channels)
        joined = (step > 0) & (step < length + line)
        runs = k.where(joined, ceil_div(box.columns * step, 8 * line), box.columns)
        runs = k.where(is_short & (box.channel > 0), 0, runs)
        length, step = k.where(joined, 8 * line, length), k.where(joined, 8 * line, step)
    first = images.start(box.image, box.channel, box.top) + box.left * images.column_stride
    share = ceil_div(runs * box.rows, parts)
    inner, steps = (runs, (step, images.row_stride)) if interleaved else (box.rows, (images.row_stride, step))
    skipped, count = share * done, k.maximum(inner, 1)
    left, place = k.var(runs * box.rows - skipped), k.var(skipped % count)
    outer = k.var(first + skipped // count * steps[1])

    def prefetch() -> None:
        for _ in k.loop(0, k.minimum(share, left)):
            start = outer + place * steps[0]
            for at in k.loop(start, start + length, line):
                images.data.prefetch(at)
            if not interleaved:
                images.data.prefetch(start + length - 1)
            wraps = place + 1 == inner
            outer.set(k.where(wraps, outer + steps[1], outer))
            place.set(k.where(wraps, 0, place + 1))
        left.set(left - share)

    return prefetch


def fetcher(
    tasks: Tasks, panel: k.Value, images: Sequence[Planes], boxes: Sequence[Box], interleaved: Sequence[bool],
    calls: k.Value,
) -> Callable[[], None]:  # fmt: skip
    """A function that, in so many calls, asks for this panel's output and its part of the next task's input.

    Called among the panel's products, it hides the time that memory takes.
    """
    done = panel % tasks.panels_in_share * calls
    source = _prefetcher(images[0], boxes[0], interleaved[0], done, tasks.panels_in_share * calls)
    target = _prefetcher(images[1], boxes[1], interleaved[1], 0, calls)

    def fetch() -> None:
        source()
        target()

    return fetch
