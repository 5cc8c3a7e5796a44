"""The kernel that `resize` and `grid_sample` share: each output is a weighted sum over some rows and columns."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.array import Array, launch
from tensight.ops.pool.items import flat_index, item_grid, item_position
from tensight.ops.pool.taps import Taps, fitted, reduced
from tensight.ops.resample.filters import TAPS

_FEWEST_LANE_CHANNELS = 5
_CHANNELS_AN_ITEM = 8


class Footprint(NamedTuple):
    """What one output pixel reads."""

    rows: Taps
    columns: Taps
    finish: Callable[[k.Value, bool], k.Value] = lambda value, is_float: value


class _Sizes(NamedTuple):
    channels: Any
    source: tuple[Any, ...]
    target: tuple[Any, ...]
    """Heights and widths."""


def check_mode(operation: str, mode: str, dtype: k.DType) -> None:
    if mode not in TAPS:
        raise ValueError(f'{operation}: mode must be "nearest", "bilinear" or "bicubic", not {mode!r}')
    if mode != "nearest" and not k.is_float(dtype) and (dtype.itemsize > 2 or dtype == k.bool_):
        raise TypeError(f'{operation}: x of {dtype} needs mode="nearest"; convert it to floats for {mode!r}')


@k.kernel()
def _sample(
    target: k.Ref, source: k.Ref, sizes: _Sizes, guide: Any, *, locate: Callable[..., Footprint],
    options: tuple[Hashable, ...], interleaved: int | None, width: int,
) -> None:  # fmt: skip
    """`locate(guide, source sizes, pixel, row, column, *options)` gives an output pixel's footprint.

    With many channels last, an item takes `width` of them. Otherwise it finds the footprint once for a few
    channels, which are planes or `interleaved` in each pixel.
    """
    if interleaved is None:
        batch, row, column, group = item_position([*sizes.target, sizes.channels // width])
    else:
        groups = (sizes.channels + (_CHANNELS_AN_ITEM - 1)) // _CHANNELS_AN_ITEM
        batch, group, row, column = item_position([groups, *sizes.target])
    footprint = locate(
        guide, sizes.source, flat_index(sizes.target, [row, column], batch), row, column, *options
    )

    def address(lengths: Sequence[k.Value], channel: k.Value, *position: Any) -> Any:
        if interleaved == 1:
            return flat_index(lengths, position, batch * sizes.channels + channel)
        return flat_index(lengths, position, batch) * (interleaved or sizes.channels) + channel

    def compute(channel: k.Value) -> None:
        def across(y: k.Value) -> list[k.Value]:
            def read(x: k.Value) -> list[k.Value]:
                return source.load_wide(address(sizes.source, channel, y, x), width, aligned=width > 1)

            return reduced(footprint.columns, read)

        totals = reduced(footprint.rows, across)
        values = [
            fitted(footprint.finish(total, k.is_float(target.dtype)), target.dtype) for total in totals
        ]
        target.store_wide(address(sizes.target, channel, row, column), values, aligned=width > 1)

    if interleaved is None:
        compute(group * width)
    else:
        first = group * _CHANNELS_AN_ITEM
        for channel in k.loop(first, k.minimum(first + _CHANNELS_AN_ITEM, sizes.channels)):
            compute(channel)


def sample(
    target: Array,
    source: Array,
    channels_last: bool,
    locate: Callable[..., Footprint],
    guide: Any,
    *options: Hashable,
) -> None:
    """Fill a contiguous batch of images from another."""
    device, batch = source.device, len(source)
    if channels_last:
        sizes = _Sizes(source.shape[3], source.shape[1:3], target.shape[1:3])
    else:
        sizes = _Sizes(source.shape[1], source.shape[2:], target.shape[2:])
    interleaved, width = None, 1
    if channels_last and sizes.channels >= _FEWEST_LANE_CHANNELS:
        if device.target.is_gpu:
            width = math.gcd(4, sizes.channels, *(a.alignment // a.dtype.itemsize for a in (source, target)))
        items = (batch, *sizes.target, sizes.channels // width)
    else:
        interleaved = sizes.channels if channels_last else 1
        items = (batch, -(-sizes.channels // _CHANNELS_AN_ITEM), *sizes.target)
    launch(
        _sample, item_grid(device, items), target, source, sizes, guide,
        locate=locate, options=options, interleaved=interleaved, width=width,
    )  # fmt: skip
