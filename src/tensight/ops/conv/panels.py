"""Weights rearranged so that neighbouring output channels are neighbours in memory."""

from tensight import kernel as k
from tensight.array import Array, empty
from tensight.ops.copy import copy_into, fill
from tensight.ops.rounding import ceil_div, round_up


def to_panels(weight: Array, dtype: k.DType, groups: int, width: int, channel_run: int = 1) -> Array:
    """`weight` as (groups, panels, channels, height, width, outputs), `width` outputs to a panel.

    Zeros fill each group's last panel, and bring its channels to a multiple of `channel_run`.
    """
    outputs, channels, *size = len(weight) // groups, *weight.shape[1:]
    shape = (groups, ceil_div(outputs, width), round_up(channels, channel_run), *size, width)
    whole, rest = divmod(outputs, width)
    step, *inner = weight.strides

    def source(first: int, panels: int, count: int) -> Array:
        strides = (outputs * step, width * step, *inner, step)
        return weight.restrided((groups, panels, channels, *size, count), strides, first * step)

    body = source(0, whole, width)
    if body.shape == shape and body.is_contiguous and body.alignment == 16 and weight.dtype == dtype:
        return body
    packed = empty(shape, dtype, weight.device)
    if body.shape != shape:
        fill(packed, 0)
    if whole:
        copy_into(packed[:, :whole, :channels], body)
    if rest:
        copy_into(packed[:, whole:, :channels, :, :, :rest], source(whole * width, 1, rest))
    return packed
