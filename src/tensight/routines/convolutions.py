"""Convolution along one axis and along three, by way of `conv2d`."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import tensight as ts
from tensight import symbolic
from tensight.algorithms.windows import (
    Layout,
    Padding,
    PerAxis,
    WindowAxis,
    as_images,
    check_window,
    per_axis,
)
from tensight.array import Array
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.routines.base import arrays, routine
from tensight.routines.transposed_convolution import transposed_convolution


def _checked(
    name: str, dimensions: int, x: Array, weight: Array, groups: int, layout: Layout, *window: Any
) -> tuple[Any, Any]:
    """The images' shape, and the windows along each axis. `window` is the stride, the padding and the dilation."""
    images, (groups,) = as_images(name, x.shape, dimensions, layout), per_axis(name, "groups", groups, 1)
    if (
        weight.ndim != dimensions + 2
        or weight.shape[1] * groups != images.channels
        or weight.shape[0] % groups
    ):
        raise ValueError(
            f"{name}: weight must have shape (outputs, channels / groups) and {dimensions} more, where "
            f"groups={groups} divides the outputs; but x has shape {x.shape} in layout {layout!r}, and weight "
            f"{weight.shape}"
        )
    return images, check_window(name, dimensions, weight.shape[2:], *window).over(name, images.lengths)


@partial(routine, image_axes=1)
def conv1d(
    x: ArrayT | HostData,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    layout: Layout = "channels_first",
) -> ArrayT:
    """Slide filters along signals: `conv2d` with one spatial axis.

    Args:
        x: Shape (batch, channels, length), or (batch, length, channels) with `layout="channels_last"`. The batch
            axis may be left out.
        weight: Filters of shape (outputs, channels / groups, length), whatever the layout.
        bias, stride, padding, dilation, groups, layout: As for `conv2d`.

    Returns:
        The filtered signals, in the floating-point dtype that the arguments promote to.

    >>> ts.conv1d(np.float32([[1, 2, 4, 8]]), np.float32([[[-1, 1]]]))
    array([[1., 2., 4.]], dtype=float32)
    """
    (array, filters, *shifts), restore = arrays("conv1d", x, weight, *([] if bias is None else [bias]))
    images, (axis,) = _checked("conv1d", 1, array, filters, groups, layout, stride, padding, dilation)
    row = -3 if images.channels_last else -2
    result = ts.conv2d(
        ts.expand_dims(array, row), filters[:, :, None], *shifts, stride=(1, axis.stride),
        padding=(0, (axis.before, axis.after)), dilation=(1, axis.dilation), groups=groups, layout=layout,
    )  # fmt: skip
    return restore(ts.squeeze(result, row))


@partial(routine, image_axes=3)
def conv3d(
    x: ArrayT | HostData,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    layout: Layout = "channels_first",
) -> ArrayT:
    """Slide filters through volumes: `conv2d` with three spatial axes.

    The slices that a filter's depth spans become channels, so it holds a copy of `x` for each tap of that depth.

    Args:
        x: Shape (batch, channels, depth, height, width), or with the channels last for `layout="channels_last"`.
            The batch axis may be left out.
        weight: Filters of shape (outputs, channels / groups, depth, height, width), whatever the layout.
        bias, stride, padding, dilation, groups, layout: As for `conv2d`.

    Returns:
        The filtered volumes, in the floating-point dtype that the arguments promote to.

    >>> ts.conv3d(np.ones((1, 2, 4, 4, 4)), np.ones((5, 2, 3, 3, 3)), stride=(1, 2, 2), padding=1).shape
    (1, 5, 4, 2, 2)
    """
    (array, filters, *shifts), restore = arrays("conv3d", x, weight, *([] if bias is None else [bias]))
    images, (deep, *flat) = _checked("conv3d", 3, array, filters, groups, layout, stride, padding, dilation)
    volumes, (outputs, channels, *size) = ts.moveaxis(images.view(array), 1, -1), filters.shape
    if deep.before or deep.overhang:
        volumes = ts.pad(volumes, ((0, 0), (deep.before, deep.overhang), (0, 0), (0, 0), (0, 0)))
    windows = ts.sliding_window_view(volumes, deep.extent, 1)[:, :: deep.stride, ..., :: deep.dilation]
    windows = windows.reshape(*windows.shape[:4], groups, channels, deep.size).swapaxes(-1, -2)
    result = ts.conv2d(
        windows.reshape(images.batch * deep.outputs, *images.lengths[1:], math.prod(windows.shape[4:])),
        filters.swapaxes(1, 2).reshape(outputs, deep.size * channels, *size[1:]), *shifts,
        stride=[axis.stride for axis in flat], padding=[(axis.before, axis.after) for axis in flat],
        dilation=[axis.dilation for axis in flat], groups=groups, layout="channels_last",
    )  # fmt: skip
    result = result.reshape(images.batch, deep.outputs, *result.shape[1:])
    result = result if images.channels_last else ts.ascontiguousarray(ts.moveaxis(result, -1, 1))
    return restore(result if images.batched else result[0])


def _transposed_volumes(
    x: Array, weight: Array, bias: Array | None, axes: Sequence[WindowAxis], groups: int
) -> Array:
    """As an ordinary convolution of `x` with zeros between its elements. Its channels are last."""
    lengths = [symbolic.max(axis.before + axis.length, (axis.outputs - 1) * axis.stride + 1) for axis in axes]
    spread = ts.zeros((x.shape[0], *lengths, x.shape[-1]), x.dtype)
    spread[(slice(None), *(slice(0, (axis.outputs - 1) * axis.stride + 1, axis.stride) for axis in axes))] = x
    inputs, outputs, *size = weight.shape
    filters = ts.flip(weight, (2, 3, 4)).reshape(groups, inputs // groups, outputs, *size).swapaxes(1, 2)
    whole = conv3d(
        spread, filters.reshape(groups * outputs, inputs // groups, *size), bias, groups=groups,
        layout="channels_last", padding=[(axis.extent - 1 + symbolic.max(-axis.before, 0), 0) for axis in axes],
        dilation=[axis.dilation for axis in axes],
    )  # fmt: skip
    starts = [symbolic.max(axis.before, 0) for axis in axes]
    return whole[(slice(None), *(slice(n, n + axis.length) for n, axis in zip(starts, axes, strict=True)))]


def transposed_along(
    x: Array, weight: Array, bias: Array | None, windows: Sequence[tuple[int, ...]], groups: int
) -> Array:
    """Transposed convolution of a batch with its channels last, along one to three axes.

    `windows` has for each axis the stride, the dilation, the outputs to drop at the start, and the outputs to keep.
    """
    axes = [
        WindowAxis(length, size, stride, dilation, before, 0, count)
        for (stride, dilation, before, length), size, count in zip(
            windows, weight.shape[2:], x.shape[1:-1], strict=True
        )
    ]
    if len(axes) == 1:
        row = WindowAxis(1, 1, 1, 1, 0, 0, 1)
        return transposed_convolution(
            x[:, None], weight[:, :, None], [row, *axes], groups, "channels_last", bias
        )[:, 0]
    if len(axes) == 2:
        return transposed_convolution(x, weight, axes, groups, "channels_last", bias)
    return _transposed_volumes(x, weight, bias, axes, groups)
