"""Weights rearranged so that neighbouring output channels are neighbours in memory."""

from tensight import kernel as k
from tensight.algorithms.image_batches import Items, flat_index, item_position, numbered
from tensight.algorithms.rounding import ceil_div, round_up
from tensight.array import Array, empty, launch


@k.kernel()
def _to_panels(
    packed: k.Ref, weight: k.Ref, strides: tuple[k.Value, ...], outputs: k.Value, channels: k.Value,
    taps_across: k.Value, items: Items, *, pairs_adjoin: bool,
) -> None:  # fmt: skip
    group, panel, channel, down, member = item_position(items)
    width = items[-1].size
    output = panel * width + member
    at = (group * outputs + output) * strides[0] + down * strides[2]
    line = flat_index([item.size for item in items[:-1]], (panel, channel, down), group)

    def read(channel: k.Value, across: k.Value) -> k.Value:
        return weight.load(
            at + (channel * strides[1] + across * strides[3]), (output < outputs) & (channel < channels)
        )

    for across in k.loop(0, taps_across):
        first, second = (2 * channel, 2 * channel + 1) if pairs_adjoin else (channel, channel + items[1].size)
        value = read(first, across)
        value = k.bfloat_pair(value, read(second, across)) if packed.dtype == k.i32 else value
        packed[(line * taps_across + across) * width + member] = value


def to_panels(
    weight: Array, dtype: k.DType, groups: int, width: int, channel_run: int = 1, pairs_adjoin: bool = False
) -> Array:
    """`weight` as (groups, panels, channels, height, width, outputs), `width` outputs to a panel.

    Zeros fill each group's last panel, and bring its channels to a multiple of `channel_run`. In int32, the first
    half of the channels is paired with the second, unless `pairs_adjoin`.
    """
    outputs, channels, *size = len(weight) // groups, *weight.shape[1:]
    words = ceil_div(channels, 2) if dtype == k.i32 else round_up(channels, channel_run)
    shape = (groups, ceil_div(outputs, width), words, *size, width)
    if width == 1 and words == channels and weight.is_contiguous and weight.dtype == dtype:
        return weight.restrided(shape)
    packed = empty(shape, dtype, weight.device)
    if packed.size:
        grid, items = numbered(weight.device, (*shape[:4], width))
        launch(
            _to_panels,
            grid,
            packed,
            weight,
            weight.strides,
            outputs,
            channels,
            size[1],
            items,
            pairs_adjoin=pairs_adjoin and dtype == k.i32,
        )
    return packed
