# mypy: allow-untyped-decorators, allow-untyped-calls, allow-untyped-defs, allow-incomplete-defs
"""The Triton kernels of `cuda_in_place`."""

import triton
import triton.language as tl

from tensight.algorithms.split_float_triton import (
    TF32_LOW_SCALE,
    activate,
    add_tf32_products,
    joined_tf32_sums,
    split_tf32,
)


@triton.jit
def round_weights(rounded, weight, count, block: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    tl.store(rounded + at, split_tf32(tl.load(weight + at, at < count))[0], at < count)


@triton.jit
def _kept_bits(x, mask: tl.constexpr):
    return (x.to(tl.int32, bitcast=True) & mask).to(tl.float32, bitcast=True)


@triton.jit
def _to_round(x):
    """Tensor cores drop a float32's last 13 bits. Adding half of the last that they keep makes that a rounding."""
    return tl.fma(_kept_bits(x, -0x800000), 2.0**-11, x)


@triton.jit
def conv_in_place(
    out, x, w, bias, residual, pixels, channels, outputs, x_column, plane, x_row, x_image, out_height,
    out_width, height, width, taps, filter_width, stride_y, stride_x, dilation_y, dilation_x, top, left,
    activation: tl.constexpr, last_activation: tl.constexpr, block_m: tl.constexpr, block_n: tl.constexpr,
    block_k: tl.constexpr, is_fast: tl.constexpr, rounds_weights: tl.constexpr,
):  # fmt: skip
    """A program multiplies the windows of `block_m` pixels by `block_n` filters, each of shape (taps, channels).

    If the layer is a plain matrix product, the arguments from `x_row` on are None. Only then may `plane` be
    other than None: `x` and `out` are then contiguous with their channels first, and an image has so many pixels.

    The grid's second axis shares out the steps of the sum, and `out` has a whole result for each share.
    """
    panels = tl.cdiv(outputs, block_n)
    pixel = tl.program_id(0) // panels * block_m + tl.arange(0, block_m)
    output = tl.program_id(0) % panels * block_n + tl.arange(0, block_n)
    # Spare rows and columns redo the last ones, so that their loads need no mask.
    own, along, chunks = (
        tl.minimum(pixel, pixels - 1)[:, None],
        tl.arange(0, block_k),
        tl.cdiv(channels, block_k),
    )
    if plane is not None:
        image, within = (pixel // plane)[:, None], (pixel % plane)[:, None]
        windows = x + (image * channels + along[None, :]) * plane + within
        steps, depth = chunks, channels
    elif taps is None:
        windows, steps, depth = x + own * x_column + along[None, :], chunks, channels
    else:
        down, across = own // out_width % out_height * stride_y - top, own % out_width * stride_x - left
        windows = (
            x + (own // out_width // out_height * x_image + down * x_row + across * x_column) + along[None, :]
        )
        steps, depth = taps * chunks, taps * channels
    filters = tl.minimum(output, outputs - 1)[None, :] * depth + along[:, None]
    total = tl.zeros((block_m, block_n), tl.float32)
    small = total
    share, shares = tl.program_id(1), tl.num_programs(1)
    for step in range(steps * share // shares, steps * (share + 1) // shares):
        if plane is not None:
            term, first = step * block_k, step * block_k
            inside = (along < channels - first)[None, :] & (pixel < pixels)[:, None]
            a = tl.load(windows + first * plane, inside, 0.0)
        elif taps is None:
            first = step * block_k
            term, inside = first, (along < channels - first)[None, :]
            a = tl.load(windows + first, inside, 0.0)
        else:
            tap, first = step // chunks, step % chunks * block_k
            i, j, term = (
                tap // filter_width * dilation_y,
                tap % filter_width * dilation_x,
                tap * channels + first,
            )
            inside = (down + i >= 0) & (down + i < height) & (across + j >= 0) & (across + j < width)
            inside &= (along < channels - first)[None, :]
            a = tl.load(windows + (i * x_row + j * x_column + first), inside, 0.0)
        b = tl.load(w + filters + term, (along < channels - first)[:, None], 0.0)
        if is_fast:
            total = tl.dot(_to_round(a), _to_round(b) if rounds_weights else b, total, input_precision="tf32")
        else:
            b, b_low = split_tf32(b)
            a_high = _kept_bits(a, -0x2000)
            total, small = add_tf32_products(total, small, a_high, (a - a_high) * TF32_LOW_SCALE, b, b_low)
    if not is_fast:
        total = joined_tf32_sums(total, small)
    if bias is not None:
        total += tl.load(bias + output, output < outputs, 0.0).to(tl.float32)[None, :]
    total = activate(total, activation)
    if plane is None:
        places = (share * pixels + pixel[:, None]) * outputs + output[None, :]
    else:
        places = (image * outputs + output[None, :]) * plane + within
    exists = (pixel < pixels)[:, None] & (output < outputs)[None, :]
    if residual is not None:
        total = activate(total + tl.load(residual + places, exists, 0.0).to(tl.float32), last_activation)
    tl.store(out + places, total, exists)
