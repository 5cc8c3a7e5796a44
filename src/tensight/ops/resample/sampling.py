"""The kernel that `resize` and `grid_sample` share: each output is a weighted sum over some rows and columns."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.image_batches import GridDivisors, flat_index, thread_grid, thread_position
from tensight.algorithms.rounding import ceil_div, round_up
from tensight.algorithms.taps import LoopedTaps, Tap, Taps, reduce_taps, saturate
from tensight.array import Array, launch
from tensight.ops.resample.filters import TAPS

FEW_CHANNELS = 4
"""On a GPU, one thread computes all of a pixel's interleaved channels if there are no more than this."""
FEW_CHANNELS_ON_CPU = 8

_MOST_PLANES = 8  # that one thread computes


class Footprint(NamedTuple):
    """The taps that one output pixel reads, along each axis."""

    rows: Taps
    columns: Taps
    is_outside: k.Value | None = None
    """Whether the point is outside the image, so that the result is zero."""
    is_undefined: k.Value | None = None
    """Whether the point has no position, so that the result is NaN, or in integers zero."""

    def finish(self, value: k.Value, dtype: k.DType) -> k.Value:
        zero = k.constant(0, value.dtype)
        for condition, result in (
            (self.is_outside, zero),
            (self.is_undefined, math.nan if k.is_float(dtype) else zero),
        ):
            value = value if condition is None else k.where(condition, result, value)
        return saturate(value, dtype)


class _ResampleSizes(NamedTuple):
    """The kernel's run-time sizes."""

    channels: Any
    planes: Any
    """The planes that one thread computes."""
    source: tuple[Any, ...]
    target: tuple[Any, ...]
    """Like `source`, a height and a width."""
    strides: tuple[Any, ...]
    """The source's strides along images, channels, rows and columns."""
    pitch: Any
    """The target's stride between pixels, if they have many channels."""
    divisors: GridDivisors


class _ChannelSchedule(NamedTuple):
    """How channels are divided among threads."""

    kind: Literal["planes", "pixel", "vector", "lanes"]
    """A thread takes a few "planes", all the few channels of a "pixel", or on a GPU one aligned "vector" of many.

    With "lanes", a CPU's subgroup goes through its pixels one by one, with a channel in each lane.
    """
    width: int = 1
    """The channels of a "pixel" or a "vector"."""
    in_pairs: bool = False
    """Whether neighbouring elements are loaded two at a time, which halves the cost of a CPU's gather."""


def check_mode(operation: str, mode: str, dtype: k.DType) -> None:
    if mode not in TAPS:
        raise ValueError(f'{operation}: mode must be "nearest", "bilinear" or "bicubic", not {mode!r}')
    if mode != "nearest" and not k.is_float(dtype) and (dtype.itemsize > 2 or dtype == k.bool_):
        raise TypeError(f'{operation}: x of {dtype} needs mode="nearest"; convert it to floats for {mode!r}')


def load_in_pairs(columns: Sequence[Tap], source: k.Ref, start: k.Value, width: k.Value) -> list[k.Value]:
    """A row's elements, with one load for each two taps, which must lie on the same pixel or on neighbours."""
    values = []
    for pair in zip(columns[::2], columns[1::2], strict=True):
        first = k.minimum(pair[0].position, pair[1].position, width - 2)
        left, right = source.load_wide(start + first, 2)
        values += [k.where(tap.position == first, left, right) for tap in pair]
    return values


def weighted_sum(taps: Sequence[Tap], values: Sequence[k.Value]) -> k.Value:
    """`reduce_taps` for elements that have been loaded."""
    return reduce_taps([Tap(x, tap.weight) for tap, x in zip(taps, values, strict=True)], lambda x: [x])[0]


def suits_pairs(images: Array) -> bool:
    """Whether to load these (batch, channels, height, width) as planes `in_pairs`."""
    is_gathered = not images.device.target.is_gpu and images.dtype.itemsize == 4
    return is_gathered and images.shape[3] > 1 and images.strides[3] == 1


def _broadcast_lane(part: Any, lane: k.Value) -> Any:
    """Broadcast one lane's footprint, or part of it, to all the lanes."""
    if isinstance(part, k.Value):
        return k.subgroup.shuffle(part, lane)
    if part is None or isinstance(part, list):
        return part and [_broadcast_lane(inner, lane) for inner in part]
    return type(part)(*(_broadcast_lane(inner, lane) for inner in part))


def _channels_in_lanes(
    compute: Callable[..., None],
    footprint_at: Callable[[k.Value], Footprint],
    column: k.Value,
    sizes: _ResampleSizes,
) -> None:
    """Find a vector of pixels' footprints at once. Then compute each pixel with a channel in each lane."""
    lanes, left = k.target().lanes, k.subgroup.shuffle(column, k.constant(0, k.i32))
    lane, whole = column - left, sizes.channels & -lanes
    footprints = footprint_at(k.minimum(column, sizes.target[1] - 1))
    is_looped = isinstance(footprints.rows, LoopedTaps) or isinstance(footprints.columns, LoopedTaps)
    for pixel_column in k.loop(left, k.minimum(left + lanes, sizes.target[1])):
        footprint = (
            footprint_at(pixel_column)
            if is_looped
            else _broadcast_lane(footprints, (pixel_column - left).to(k.i32))
        )
        for first in k.loop(0, whole, lanes):
            compute(footprint, pixel_column, first + lane)
        with k.if_(whole + lane < sizes.channels):
            compute(footprint, pixel_column, whole + lane)


@k.kernel()
def _resample(
    target: k.Ref, source: k.Ref, sizes: _ResampleSizes, locate_args: Any, *,
    locate: Callable[..., Footprint], options: tuple[Hashable, ...], schedule: _ChannelSchedule,
) -> None:  # fmt: skip
    """A thread finds an output pixel's footprint once, and sums over it for each of its channels.

    `locate(locate_args, source sizes, pixel, row, column, *options)` gives the footprint. `locate_args` holds its
    run-time arguments, and `options` those that are compiled in.
    """
    if schedule.kind == "vector":
        batch, row, column, group = thread_position(sizes.divisors)
    else:
        batch, group, row, column = thread_position(sizes.divisors)
    width = schedule.width
    planar = schedule.kind == "planes"
    aligned = schedule.kind == "vector" and schedule.width > 1

    def footprint_at(column: k.Value) -> Footprint:
        pixel = flat_index(sizes.target, [row, column], batch)
        return locate(locate_args, sizes.source, pixel, row, column, *options)

    def load(at: k.Value) -> list[k.Value]:
        run = 2 if schedule.in_pairs and not planar else width
        parts = (source.load_wide(at + n, min(run, width - n), aligned=aligned) for n in range(0, width, run))
        return [value for part in parts for value in part]

    def compute(footprint: Footprint, column: k.Value, channel: Any) -> None:
        first = batch * sizes.strides[0] + (channel * sizes.strides[1] if planar else channel)

        def reduce_row(y: k.Value) -> list[k.Value]:
            start, columns = first + y * sizes.strides[2], footprint.columns
            if planar and schedule.in_pairs and not isinstance(columns, LoopedTaps) and len(columns) % 2 == 0:
                return [weighted_sum(columns, load_in_pairs(columns, source, start, sizes.source[1]))]
            return reduce_taps(columns, lambda x: load(start + x * sizes.strides[3]))

        values = [footprint.finish(total, target.dtype) for total in reduce_taps(footprint.rows, reduce_row)]
        if planar:
            at = flat_index(sizes.target, [row, column], batch * sizes.channels + channel)
        else:
            pixel = flat_index(sizes.target, [row, column], batch)
            at = pixel * (width if schedule.kind == "pixel" else sizes.pitch) + channel
        target.store_wide(at, values, aligned=aligned)

    if schedule.kind == "lanes":
        _channels_in_lanes(compute, footprint_at, column, sizes)
    elif planar:
        first, footprint = group * sizes.planes, footprint_at(column)
        for channel in k.loop(first, k.minimum(first + sizes.planes, sizes.channels)):
            compute(footprint, column, channel)
    else:
        compute(footprint_at(column), column, 0 if schedule.kind == "pixel" else group * width)


def _pitch(target: Array) -> int:
    """The stride between the pixels of (batch, channels, height, width)."""
    return next((target.strides[axis] for axis in (3, 2, 0) if target.shape[axis] > 1), target.shape[1])


def _choose_schedule(target: Array, source: Array, channels_last: bool) -> _ChannelSchedule:
    """Choose the schedule for arrays of shape (batch, channels, height, width), in any layout."""
    is_gpu, channels = source.device.target.is_gpu, source.shape[1]
    if not channels_last or channels == 1:
        return _ChannelSchedule("planes", 1, suits_pairs(source))
    if channels <= (FEW_CHANNELS if is_gpu else FEW_CHANNELS_ON_CPU):
        return _ChannelSchedule("pixel", channels, not is_gpu and source.dtype.itemsize == 4)
    if not is_gpu:
        return _ChannelSchedule("lanes")
    runs = (16 // source.dtype.itemsize, *(a.alignment // a.dtype.itemsize for a in (source, target)))
    steps = source.strides[0], *source.strides[2:], _pitch(target)
    return _ChannelSchedule("vector", symbolic.gcd(channels, *steps, *runs))


def resample(
    target: Array,
    source: Array,
    channels_last: bool,
    locate: Callable[..., Footprint],
    locate_args: Any,
    *options: Hashable,
) -> None:
    """Fill a batch of images from a source `with_dense_rows`. `_resample` explains `locate`.

    The target is contiguous, or else some of the many channels of contiguous images that have their channels last.
    """
    if channels_last:
        target, source = (images.permuted((0, 3, 1, 2)) for images in (target, source))
    device, (batch, channels, *lengths) = source.device, target.shape
    schedule, planes = _choose_schedule(target, source, channels_last), _MOST_PLANES
    if device.target.is_gpu and schedule.kind == "planes":
        # A thread does its planes one after the other, so it takes several only if the GPU is full.
        planes = symbolic.min(planes, ceil_div(target.size, 64 * device.parallelism))
    if schedule.kind == "vector":
        shape = (batch, *lengths, channels // schedule.width)
    elif schedule.kind == "lanes":
        shape = (batch, 1, lengths[0], round_up(lengths[1], device.target.lanes))
    else:
        shape = (batch, ceil_div(channels, planes), *lengths)
    grid, divisors = thread_grid(device, shape)
    sizes = _ResampleSizes(
        channels, planes, source.shape[2:], tuple(lengths), source.strides, _pitch(target), divisors
    )
    launch(
        _resample, grid, target, source, sizes, locate_args, locate=locate, options=options, schedule=schedule
    )
