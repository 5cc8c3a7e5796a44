"""Normalisations."""

from functools import reduce
from typing import Any

import tensight as ts
from tensight.onnx.table import Node, Tensor, operator
from tensight.onnx.translations.shapes import as_rows
from tensight.onnx.values import on_device, widened


@operator("BatchNormalization", host="raw")
def batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float, momentum: float,
    training_mode: int = 0,
) -> Any:  # fmt: skip
    """It takes its inputs raw so that the statistics stay in float32 when a model is converted."""
    x, spread, updated = on_device(x), (slice(None), *[None] * (x.ndim - 2)), list[Tensor]()
    scale, bias, mean, variance = (widened(on_device(each)) for each in (scale, bias, mean, variance))
    if training_mode:
        axes = (0, *range(2, x.ndim))
        running, (mean, variance) = (mean, variance), (ts.mean(widened(x), axes), ts.var(widened(x), axes))
        updated = [
            old * momentum + new * (1 - momentum) for old, new in zip(running, (mean, variance), strict=True)
        ]
    factor = scale / ts.sqrt(variance + epsilon)
    if x.dtype.itemsize == 2:  # in the dtype of x, so that the convolution before can take them in
        result = x * factor.astype(x.dtype)[spread] + (bias - mean * factor).astype(x.dtype)[spread]
    else:
        result = (x - mean[spread]) * factor[spread] + bias[spread]
    return result.astype(x.dtype, copy=False), *updated


@operator("LayerNormalization")
def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor = None, *, axis: int, epsilon: float, stash_type: int, node: Node
) -> Any:
    rows = as_rows(x, axis)
    if all(each is None or each.shape == x.shape[axis:] for each in (scale, bias)):
        parameters = (None if each is None else each.reshape(-1) for each in (scale, bias))
        result = ts.layer_norm(rows, *parameters, eps=epsilon).reshape(x.shape)
    else:
        result = ts.layer_norm(rows, eps=epsilon).reshape(x.shape) * scale
        result = result if bias is None else result + bias
    if not any(node.outputs[1:]):
        return result
    axes = tuple(range(x.ndim)[axis:])
    inverse = 1 / ts.sqrt(ts.var(widened(x), axes, keepdims=True) + epsilon)
    return result, ts.mean(widened(x), axes, keepdims=True), inverse


@operator("RMSNormalization")
def rms_norm(x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: int) -> Tensor:
    return ts.rms_norm(as_rows(x, axis), eps=epsilon).reshape(x.shape) * scale


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    return ts.instance_norm(x, scale, bias, eps=epsilon)


@operator("GroupNormalization")
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float, stash_type: int = 1
) -> Tensor:
    if scale.size != x.shape[1]:  # until opset 21, there was one for each group
        scale, bias = (ts.repeat(each, x.shape[1] // num_groups) for each in (scale, bias))
    return ts.group_norm(x, num_groups, scale, bias, eps=epsilon)


@operator("LpNormalization")
def normalize(x: Tensor, *, axis: int, p: int) -> Tensor:
    if p == 2:
        return ts.normalize(x, axis)
    total = ts.sum(abs(widened(x)), axis, keepdims=True)
    return (x / ts.where(total == 0, 1, total)).astype(x.dtype, copy=False)


@operator("LRN")
def local_response_norm(x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    squares = ts.pad(ts.square(widened(x)), [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)])
    total = reduce(ts.add, (squares[:, first : first + x.shape[1]] for first in range(size)))
    return (x / (bias + alpha / size * total) ** beta).astype(x.dtype, copy=False)
