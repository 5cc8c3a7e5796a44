"""The gradient of a convolution's filters on NVIDIA's tensor cores: a product with the windows, which are never stored.

Both operands are first copied with their channels last, so that each tap of each window is an aligned run of memory.
"""

import math
from collections.abc import Sequence
from typing import Any

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.copy import fill, flat_offsets
from tensight.algorithms.reduce import reduce_axes
from tensight.algorithms.rounding import ceil_div, round_up
from tensight.algorithms.split_bfloat import split_into, suits_tensor_cores, term_layout
from tensight.algorithms.windows import Window
from tensight.array import Array, empty, launch
from tensight.backends import Device, TritonKernel, hints
from tensight.graph import primitive
from tensight.ops.matmul.kernels.cuda_tensor import MatmulTile
from tensight.ops.reduction.reducers import Total

_KERNEL = TritonKernel(
    "tensight.ops.matmul.kernels.cuda_filter_gradient_triton", "filter_gradient_tensor_cores"
)
_VECTOR = 8  # elements in 16 bytes, to which a group's channels are padded
_LEAST_WORK = 1 << 26  # multiply-adds that pay for the copies
_LONGEST_PART = 1 << 13  # positions; a longer sum would lose accuracy


def suits(g: Array, weight: Array, groups: int) -> bool:
    return (
        suits_tensor_cores(g)
        and weight.shape[0] >= 2 * _VECTOR * groups
        and g.size * math.prod(weight.shape[1:]) >= _LEAST_WORK
    )


def _choose_tile(device: Device, outputs: int) -> tuple[MatmulTile, int]:
    """Also how many programs the device runs at once."""
    if device.tensor_cores == 90 and outputs > 64:
        return MatmulTile(128, 128, 64, 8, 2), device.parallelism // 32
    return MatmulTile(64, 64, 64, 4, 2), device.parallelism // 16


def _pixel_rows(x: Array, groups: int, padding: Sequence[tuple[int, int]]) -> Array:
    """Images of shape (batch, channels, height, width), as (terms, batch, height, width, groups, padded channels)."""
    (batch, channels, *lengths), (terms, dtype) = x.shape, term_layout(x.dtype)
    padded = (before + length + after for length, (before, after) in zip(lengths, padding, strict=True))
    rows = empty((terms, batch, *padded, groups, round_up(channels // groups, _VECTOR)), dtype, x.device)
    (top, _), (left, _) = padding
    inside = rows[:, :, top : top + lengths[0], left : left + lengths[1], :, : channels // groups]
    if inside.size < rows.size:
        fill(rows, 0)
    step, channel, down, across = x.strides
    split_into(
        inside, x.restrided(inside.shape[1:], (step, down, across, channel * (channels // groups), channel))
    )
    return rows


@primitive
def filter_gradient(g: Array, x: Array, window: Window, groups: int) -> Array:
    """`g` is the gradient of the convolution of `x`. Both are (batch, channels, height, width), of one dtype."""
    down, across = axes = window.over("conv2d", x.shape[2:])
    images = _pixel_rows(x, groups, [(axis.before, axis.overhang) for axis in axes])
    gradients, device = _pixel_rows(g, groups, [(0, 0)] * 2), g.device
    (terms, _, height, width, _, channels), outputs = images.shape, gradients.shape[-1]
    steps = height * width, down.stride * width, across.stride
    corners = flat_offsets(gradients.shape[1:4], steps, k.i32 if images.size < 2**31 else k.i64, device)
    (tile, programs), taps = _choose_tile(device, outputs), down.size * across.size
    tiles = groups * ceil_div(taps * channels, tile.height) * ceil_div(outputs, tile.width)
    wanted = symbolic.max(programs // tiles, ceil_div(corners.size, _LONGEST_PART))
    part_length = round_up(ceil_div(corners.size, wanted), tile.chunk)
    parts = ceil_div(corners.size, part_length)
    out = empty((parts, groups, outputs, down.size, across.size, channels), k.f32, device)
    constants: dict[str, Any] = tile._asdict()
    x_step, g_step, channels, outputs = hints(
        k.f16, images.strides[0], gradients.strides[0], channels, outputs
    )
    launch(
        _KERNEL, parts * tiles, out, images, x_step, gradients, g_step, corners,
        corners.size, part_length, groups, channels, outputs, taps, across.size, down.dilation * width, across.dilation,
        terms=terms, **constants,
    )  # fmt: skip
    used = out[:, :, : g.shape[1] // groups, :, :, : x.shape[1] // groups]
    (total,) = reduce_axes(Total((k.f32,)), [used], (0,), (g.dtype,))
    return total.restrided((g.shape[1], down.size, across.size, x.shape[1] // groups)).permuted((0, 3, 1, 2))
