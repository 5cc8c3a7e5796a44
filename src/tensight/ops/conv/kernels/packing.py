"""Weights rearranged so that neighbouring output channels are neighbours in memory."""

from tensight import kernel as k
from tensight.algorithms.copy import copy_into
from tensight.algorithms.image_batches import GridDivisors, flat_index, thread_grid, thread_position
from tensight.algorithms.rounding import ceil_div, round_up
from tensight.array import Array, empty, launch


@k.kernel()
def _pack_weight_panels(
    packed: k.Ref, weight: k.Ref, strides: tuple[k.Value, ...], outputs: k.Value, channels: k.Value,
    filter_width: k.Value, divisors: GridDivisors, *, adjacent_pairs: bool,
) -> None:  # fmt: skip
    """A thread copies one row of one filter's taps, for one channel or, in int32, for a pair of channels."""
    group, panel, channel, row, in_panel = thread_position(divisors)
    width = divisors[-1].size
    output = panel * width + in_panel
    at = (group * outputs + output) * strides[0] + row * strides[2]
    filter_row = flat_index([divisor.size for divisor in divisors[:-1]], (panel, channel, row), group)

    def read(channel: k.Value, column: k.Value) -> k.Value:
        return weight.load(
            at + (channel * strides[1] + column * strides[3]), (output < outputs) & (channel < channels)
        )

    for column in k.loop(0, filter_width):
        first, second = (
            (2 * channel, 2 * channel + 1) if adjacent_pairs else (channel, channel + divisors[1].size)
        )
        value = read(first, column)
        value = k.bfloat_pair(value, read(second, column)) if packed.dtype == k.i32 else value
        packed[(filter_row * filter_width + column) * width + in_panel] = value


def to_panels(
    weight: Array,
    dtype: k.DType,
    groups: int,
    width: int,
    channel_multiple: int = 1,
    adjacent_pairs: bool = False,
) -> Array:
    """`weight` as (groups, panels, channels, filter rows, filter columns, outputs), with `width` outputs to a panel.

    Zeros fill each group's last panel, and bring its channels to a multiple of `channel_multiple`. If `dtype` is
    int32, each element holds the bfloat16 of two channels: neighbours if `adjacent_pairs`, and otherwise one from
    each half.
    """
    outputs, channels, *size = weight.shape[0] // groups, *weight.shape[1:]
    packed_channels = ceil_div(channels, 2) if dtype == k.i32 else round_up(channels, channel_multiple)
    shape = (groups, ceil_div(outputs, width), packed_channels, *size, width)
    if width == 1 and packed_channels == channels and weight.is_contiguous and weight.dtype == dtype:
        return weight.restrided(shape)
    packed = empty(shape, dtype, weight.device)
    if not weight.device.target.is_gpu and dtype != k.i32 and packed.size == weight.size:
        # Without zeros to add it is a transposing copy, which is three times as fast as the kernel's gathers.
        step, *strides = weight.strides
        copy_into(packed, weight.restrided(shape, (step * outputs, step * width, *strides, step)))
    elif packed.size:
        grid, divisors = thread_grid(weight.device, (*shape[:4], width))
        launch(
            _pack_weight_panels, grid, packed, weight, weight.strides, outputs, channels, size[1], divisors,
            adjacent_pairs=adjacent_pairs and dtype == k.i32,
        )  # fmt: skip
    return packed
