"""Convolution and pooling.

ONNX has channels first. These work on views with the channels last, and return such views, so the channels are
neighbours in memory from a model's first convolution on. Elementwise work keeps that order, and the transposes around
a network's norms and dense layers then move nothing.
"""

import math
from collections.abc import Sequence
from typing import Any

import tensight as ts
from tensight import kernel as k
from tensight import symbolic
from tensight.onnx.table import Node, Tensor, operator
from tensight.routines.convolutions import transposed_along

Ints = Sequence[int] | None


def channels_last(x: Tensor) -> Tensor:
    return x.permuted((0, *range(2, x.ndim), 1))


def channels_first(x: Tensor) -> Tensor:
    return x.permuted((0, -1, *range(1, x.ndim - 1)))


def _window(
    x: Tensor, size: Sequence[int], auto_pad: str, pads: Ints, strides: Ints, dilations: Ints
) -> dict[str, Any]:
    """Our `stride`, `padding` and `dilation`."""
    count = len(size)
    if not 1 <= count <= 3:
        raise ValueError(f"a window must have 1 to 3 axes, not {count}")
    if x.ndim != count + 2:
        raise ValueError(f"a {count}D window needs an input with {count + 2} axes, not {x.ndim}")
    strides, dilations = strides or [1] * count, dilations or [1] * count
    pads = pads if pads and auto_pad != "VALID" else [0] * 2 * count
    padding: Any = "same" if auto_pad == "SAME_UPPER" else list(zip(pads[:count], pads[count:], strict=True))
    if auto_pad == "SAME_LOWER":
        totals = [
            symbolic.max(0, (length - 1) // stride * stride + (taps - 1) * dilation + 1 - length)
            for length, taps, stride, dilation in zip(x.shape[2:], size, strides, dilations, strict=True)
        ]
        padding = [(total - total // 2, total // 2) for total in totals]
    return {"stride": strides, "padding": padding, "dilation": dilations}


@operator("Conv", half="narrows")
def convolution(
    x: Tensor, weight: Tensor, bias: Tensor = None, *, auto_pad: str, group: int, kernel_shape: Ints = None,
    pads: Ints = None, strides: Ints = None, dilations: Ints = None,
) -> Tensor:  # fmt: skip
    window = _window(x, weight.shape[2:], auto_pad, pads, strides, dilations)
    function: Any = (ts.conv1d, ts.conv2d, ts.conv3d)[x.ndim - 3]
    return channels_first(
        function(channels_last(x), weight, bias, groups=group, layout="channels_last", **window)
    )


@operator("ConvTranspose", half="narrows")
def transposed(
    x: Tensor, weight: Tensor, bias: Tensor = None, *, auto_pad: str, group: int, kernel_shape: Ints = None,
    pads: Ints = None, strides: Ints = None, dilations: Ints = None, output_padding: Ints = None,
    output_shape: Ints = None,
) -> Tensor:  # fmt: skip
    window, axes = _window(x, weight.shape[2:], "NOTSET", pads, strides, dilations), []
    if (
        weight.shape[0] != x.shape[1]
        or min(group, *window["stride"], *window["dilation"]) < 1
        or x.shape[1] % group
    ):
        raise ValueError(
            f"the weights do not fit the input in {group} groups, or a stride or dilation is under 1"
        )
    if bias is not None and bias.shape != (weight.shape[1] * group,):
        raise ValueError("the bias must have one number for each output channel")
    for number, (count, size) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
        stride, (before, after), dilation = (
            window[name][number] for name in ("stride", "padding", "dilation")
        )
        whole = (
            (count - 1) * stride
            + (size - 1) * dilation
            + 1
            + (output_padding[number] if output_padding else 0)
        )
        if output_shape or auto_pad.startswith("SAME"):
            total = whole - (output_shape[number - x.ndim + 2] if output_shape else count * stride)
            before = symbolic.max(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, 0)
            after = total - before
        if whole - before - after < 1:
            raise ValueError("the padding leaves no output")
        axes.append((stride, dilation, before, whole - before - after))
    return channels_first(transposed_along(channels_last(x), weight, bias, axes, group))


@operator("DeformConv")
def deformable(
    x: Tensor, weight: Tensor, offset: Tensor, bias: Tensor = None, mask: Tensor = None, *, group: int,
    offset_group: int, kernel_shape: Ints = None, pads: Ints = None, strides: Ints = None, dilations: Ints = None,
) -> Tensor:  # fmt: skip
    """The shapes give the numbers of groups."""
    window = _window(x, weight.shape[2:], "NOTSET", pads, strides, dilations)
    padding = window.pop("padding")
    if any(before != after for before, after in padding):
        x, padding = ts.pad(x, [(0, 0), (0, 0), *padding]), [(0, 0)] * 2
    return ts.deform_conv2d(x, offset, weight, bias, padding=[n for n, _ in padding], mask=mask, **window)


def _pooled(
    kind: str, x: Tensor, size: Sequence[int], window: dict[str, Any], **options: Any
) -> list[Tensor]:
    if x.ndim == 3:
        padding = window["padding"] if window["padding"] == "same" else [0, *window["padding"]]
        window = {"stride": [1, *window["stride"]], "padding": padding, "dilation": [1, *window["dilation"]]}
        return [each[:, :, 0] for each in _pooled(kind, x[:, :, None], [1, *size], window, **options)]
    is_last = x.strides[1] == 1
    found = getattr(ts, f"{kind}_pool{len(size)}d")(
        channels_last(x) if is_last else x, size, layout="channels_last" if is_last else "channels_first", **window,
        **options,
    )  # fmt: skip
    return [
        channels_first(each) if is_last else each for each in (found if type(found) is tuple else [found])
    ]


@operator("MaxPool")
def max_pool(
    x: Tensor, *, kernel_shape: Sequence[int], auto_pad: str, storage_order: int, ceil_mode: int = 0, pads: Ints = None,
    strides: Ints = None, dilations: Ints = None, node: Node,
) -> Any:  # fmt: skip
    window = _window(x, kernel_shape, auto_pad, pads, strides, dilations)
    values, *places = _pooled(
        "max", x, kernel_shape, window, ceil_mode=ceil_mode, return_indices=any(node.outputs[1:])
    )
    if not places:
        return values
    (at,), lengths = places, x.shape[2:]
    if storage_order:  # column-major
        at = sum(
            at // math.prod(lengths[axis + 1 :]) % length * math.prod(lengths[:axis])
            for axis, length in enumerate(lengths)
        )
    planes = ts.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(lengths))
    return values, planes * math.prod(lengths) + at


@operator("AveragePool")
def average_pool(
    x: Tensor, *, kernel_shape: Sequence[int], auto_pad: str, count_include_pad: int, ceil_mode: int = 0,
    pads: Ints = None, strides: Ints = None, dilations: Ints = None,
) -> Tensor:  # fmt: skip
    window = _window(x, kernel_shape, auto_pad, pads, strides, dilations)
    return _pooled("avg", x, kernel_shape, window, ceil_mode=ceil_mode, count_include_pad=count_include_pad)[
        0
    ]


@operator("GlobalAveragePool", "GlobalMaxPool")
def global_pool(x: Tensor, *, node: Node) -> Tensor:
    if not k.is_float(x.dtype):
        raise TypeError("it needs floats")
    reduce: Any = ts.max if node.operator == "GlobalMaxPool" else ts.mean
    return reduce(x, tuple(range(2, x.ndim)), keepdims=True)
