"""The kernel that `resize` and `grid_sample` share: each output is a weighted sum over some rows and columns."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple

from tensight import kernel as k
from tensight.algorithms.image_batches import Items, flat_index, item_position, numbered
from tensight.algorithms.rounding import ceil_div, round_up
from tensight.algorithms.taps import Many, Tap, Taps, fitted, reduced
from tensight.array import Array, launch
from tensight.ops.resample.filters import TAPS

FEW_CHANNELS = 4
"""Up to this many interleaved ones are one item's on a GPU."""

_MOST_PLANES = 8  # for one item


class Footprint(NamedTuple):
    """What one output pixel reads."""

    rows: Taps
    columns: Taps
    outside: k.Value | None = None
    """Whether the result is zero."""
    lost: k.Value | None = None
    """Whether it is NaN, or in integers zero."""

    def finish(self, value: k.Value, dtype: k.DType) -> k.Value:
        zero = k.constant(0, value.dtype)
        for condition, result in ((self.outside, zero), (self.lost, math.nan if k.is_float(dtype) else zero)):
            value = value if condition is None else k.where(condition, result, value)
        return fitted(value, dtype)


class _Sizes(NamedTuple):
    channels: Any
    planes: Any
    """An item's."""
    source: tuple[Any, ...]
    target: tuple[Any, ...]
    """Heights and widths."""
    strides: tuple[Any, ...]
    """The source's, of images, channels, rows and columns."""
    items: Items


class _Form(NamedTuple):
    """Which channels an item takes."""

    kind: Literal["planes", "pixel", "run", "in turn"]
    """A few planes, all of a pixel's few channels, or on a GPU a run of its many. A CPU's vector takes those of
    its pixels in turn, a lane to a channel.
    """
    width: int = 1
    """The channels of a pixel, or of a run."""
    in_pairs: bool = False
    """Whether neighbours are loaded two at a time, which halves the cost of a CPU's gather."""


def check_mode(operation: str, mode: str, dtype: k.DType) -> None:
    if mode not in TAPS:
        raise ValueError(f'{operation}: mode must be "nearest", "bilinear" or "bicubic", not {mode!r}')
    if mode != "nearest" and not k.is_float(dtype) and (dtype.itemsize > 2 or dtype == k.bool_):
        raise TypeError(f'{operation}: x of {dtype} needs mode="nearest"; convert it to floats for {mode!r}')


def _reduce_planes_in_pairs(
    columns: Sequence[Tap], source: k.Ref, start: k.Value, width: k.Value
) -> list[k.Value]:
    """Each pair of taps lies on the same pixel or on neighbours."""
    taps = []
    for pair in zip(columns[::2], columns[1::2], strict=True):
        first = k.minimum(pair[0].position, pair[1].position, width - 2)
        left, right = source.load_wide(start + first, 2)
        taps += [Tap(k.where(tap.position == first, left, right), tap.weight) for tap in pair]
    return reduced(taps, lambda value: [value])


def _of_lane(part: Any, lane: k.Value) -> Any:
    """One lane's footprint, or part of it, for all the lanes."""
    if isinstance(part, k.Value):
        return k.subgroup.from_lane(part, lane)
    if part is None or isinstance(part, list):
        return part and [_of_lane(inner, lane) for inner in part]
    return type(part)(*(_of_lane(inner, lane) for inner in part))


def _in_turn(
    compute: Callable[..., None], footprint_at: Callable[[k.Value], Footprint], column: k.Value, sizes: _Sizes
) -> None:
    """Find a vector of footprints at once, and then go through their pixels."""
    lanes, left = k.target().lanes, k.subgroup.from_lane(column, k.constant(0, k.i32))
    lane, whole = column - left, sizes.channels & -lanes
    together = footprint_at(k.minimum(column, sizes.target[1] - 1))
    is_looped = isinstance(together.rows, Many) or isinstance(together.columns, Many)
    for own in k.loop(left, k.minimum(left + lanes, sizes.target[1])):
        footprint = footprint_at(own) if is_looped else _of_lane(together, (own - left).to(k.i32))
        for first in k.loop(0, whole, lanes):
            compute(footprint, own, first + lane)
        with k.if_(whole + lane < sizes.channels):
            compute(footprint, own, whole + lane)


@k.kernel()
def _sample(
    target: k.Ref, source: k.Ref, sizes: _Sizes, guide: Any, *, locate: Callable[..., Footprint],
    options: tuple[Hashable, ...], form: _Form,
) -> None:  # fmt: skip
    """`locate(guide, source sizes, pixel, row, column, *options)` gives an output pixel's footprint.

    An item finds that once for all its channels.
    """
    if form.kind == "run":
        batch, row, column, group = item_position(sizes.items)
    else:
        batch, group, row, column = item_position(sizes.items)
    width, planar, aligned = form.width, form.kind == "planes", form.kind == "run" and form.width > 1

    def footprint_at(column: k.Value) -> Footprint:
        return locate(
            guide, sizes.source, flat_index(sizes.target, [row, column], batch), row, column, *options
        )

    def load(at: k.Value) -> list[k.Value]:
        run = 2 if form.in_pairs and not planar else width
        parts = (source.load_wide(at + n, min(run, width - n), aligned=aligned) for n in range(0, width, run))
        return [value for part in parts for value in part]

    def compute(footprint: Footprint, column: k.Value, channel: Any) -> None:
        first = batch * sizes.strides[0] + (channel * sizes.strides[1] if planar else channel)

        def across(y: k.Value) -> list[k.Value]:
            start, columns = first + y * sizes.strides[2], footprint.columns
            if planar and form.in_pairs and not isinstance(columns, Many) and len(columns) % 2 == 0:
                return _reduce_planes_in_pairs(columns, source, start, sizes.source[1])
            return reduced(columns, lambda x: load(start + x * sizes.strides[3]))

        values = [footprint.finish(total, target.dtype) for total in reduced(footprint.rows, across)]
        if planar:
            at = flat_index(sizes.target, [row, column], batch * sizes.channels + channel)
        else:
            pixel = flat_index(sizes.target, [row, column], batch)
            at = pixel * (width if form.kind == "pixel" else sizes.channels) + channel
        target.store_wide(at, values, aligned=aligned)

    if form.kind == "in turn":
        _in_turn(compute, footprint_at, column, sizes)
    elif planar:
        first, footprint = group * sizes.planes, footprint_at(column)
        for channel in k.loop(first, k.minimum(first + sizes.planes, sizes.channels)):
            compute(footprint, column, channel)
    else:
        compute(footprint_at(column), column, 0 if form.kind == "pixel" else group * width)


def _form(target: Array, source: Array, channels_last: bool) -> _Form:
    """The arrays are (batch, channels, height, width)."""
    is_gpu, channels = source.device.target.is_gpu, source.shape[1]
    gathers = not is_gpu and source.dtype.itemsize == 4
    if not channels_last or channels == 1:
        return _Form("planes", 1, gathers and source.shape[3] > 1 and source.strides[3] == 1)
    if channels <= (FEW_CHANNELS if is_gpu else 8):
        return _Form("pixel", channels, gathers)
    if not is_gpu:
        return _Form("in turn")
    runs = (16 // source.dtype.itemsize, *(a.alignment // a.dtype.itemsize for a in (source, target)))
    return _Form("run", math.gcd(channels, source.strides[0], *source.strides[2:], *runs))


def sample(
    target: Array,
    source: Array,
    channels_last: bool,
    locate: Callable[..., Footprint],
    guide: Any,
    *options: Hashable,
) -> None:
    """Fill a contiguous batch of images from another that is `in_rows`."""
    if channels_last:
        target, source = (images.permuted((0, 3, 1, 2)) for images in (target, source))
    device, (batch, channels, *lengths) = source.device, target.shape
    form, planes = _form(target, source, channels_last), _MOST_PLANES
    if device.target.is_gpu and form.kind == "planes":  # an item's planes wait for each other
        planes = min(planes, ceil_div(target.size, 64 * device.parallelism))
    if form.kind == "run":
        shape = (batch, *lengths, channels // form.width)
    elif form.kind == "in turn":
        shape = (batch, 1, lengths[0], round_up(lengths[1], device.target.lanes))
    else:
        shape = (batch, ceil_div(channels, planes), *lengths)
    grid, items = numbered(device, shape)
    sizes = _Sizes(channels, planes, source.shape[2:], tuple(lengths), source.strides, items)
    launch(_sample, grid, target, source, sizes, guide, locate=locate, options=options, form=form)
