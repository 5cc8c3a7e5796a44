"""Quantisation, as the rounding that it is. The arithmetic between is in floating point."""

from typing import Any

import numpy as np

import tensight as ts
from tensight import kernel as k
from tensight.onnx.table import Tensor, operator
from tensight.onnx.translations.shapes import along
from tensight.onnx.values import on_device


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or a zero point, to broadcast over `x`: it is one number, one for each slice, or one for each block."""
    parameter = on_device(parameter)
    if block_size and parameter.ndim:
        return along(ts.repeat(parameter, block_size, axis), axis, slice(x.shape[axis]))
    if parameter.size == 1:
        return parameter.reshape(())
    return parameter[(..., *[None] * (x.ndim - 1 - range(x.ndim)[axis]))]


@operator("QuantizeLinear", host="raw")
def quantize(
    x: Tensor, scale: Tensor, zero: Tensor = None, *, axis: int = 1, block_size: int = 0, output_dtype: Any = None,
    precision: Any = None, saturate: int = 1,
) -> Tensor:  # fmt: skip
    dtype = np.dtype(zero.dtype if zero is not None else np.uint8 if output_dtype is None else output_dtype)
    x, divided_in = on_device(x), scale.dtype if precision is None else precision
    quotient = x.astype(divided_in, copy=False) / _spread(scale, x, axis, block_size).astype(
        divided_in, copy=False
    )
    steps = ts.rint(quotient.astype(k.f32, copy=False))
    steps = steps if zero is None else steps + _spread(zero, x, axis, block_size).astype(k.f32)
    return ts.clip(steps, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


@operator("DequantizeLinear", host="raw")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Any = None,
) -> Tensor:
    steps = on_device(x).astype(k.i32, copy=False)
    steps = steps if zero is None else steps - _spread(zero, x, axis, block_size).astype(k.i32)
    result = steps.astype(k.f32) * _spread(scale, x, axis, block_size).astype(k.f32, copy=False)
    return result.astype(scale.dtype if output_dtype is None else output_dtype, copy=False)


@operator("DynamicQuantizeLinear", half="widens")
def quantize_by_range(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = ts.minimum(ts.min(x), 0), ts.maximum(ts.max(x), 0)
    scale = ts.where(high == low, 1, (high - low) / 255)
    zero = ts.clip(ts.rint(-low / scale), 0, 255).astype(np.uint8)
    return quantize(x, scale, zero), scale, zero
