# mypy: allow-untyped-decorators, allow-untyped-calls
"""Convolution's kernels for NVIDIA tensor cores. An array that is None stands for work that float16 skips."""

import triton
import triton.language as tl

from tensight.ops.tensor_triton import FLOOR, activate, inverse_scale, scale_for, split, triple_product

# A term is off by at most FLOOR times 2^15 for each operand. An image's largest sum must be 2^22 times that.
_LEAST_PER_TERM = tl.constexpr(2 * FLOOR.value * 2.0**15 * 2.0**22)


@triton.jit
def _store_halves(high: tl.tensor, low: tl.tensor, at: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if low is None:
        tl.store(high + at, values, mask)
    else:
        upper, lower = split(values)
        tl.store(high + at, upper, mask)
        tl.store(low + at, lower, mask)


@triton.jit
def pack_weights(
    high: tl.tensor, low: tl.tensor, units: tl.tensor, weight: tl.tensor, outputs: tl.int32,
    padded_outputs: tl.int32, channels: tl.int32, padded: tl.int32, taps: tl.int32, block: tl.constexpr,
) -> None:  # fmt: skip
    """A program writes one filter as (taps, padded channels), and the power of two that it is in units of."""
    row, along = tl.program_id(0), tl.arange(0, block)
    exists = row % padded_outputs < outputs
    source = weight + (row // padded_outputs * outputs + row % padded_outputs).to(tl.int64) * channels * taps
    scale = 1.0
    if low is not None:
        largest = tl.zeros((block,), tl.float32)
        for first in range(0, channels * taps, block):
            values = tl.load(source + first + along, exists & (first + along < channels * taps), 0)
            largest = tl.maximum(largest, tl.abs(values.to(tl.float32)))
        scale = scale_for(tl.max(largest))
        tl.store(units + row, inverse_scale(scale))
    for first in range(0, padded * taps, block):
        tap, channel = (first + along) // padded, (first + along) % padded
        values = tl.load(source + channel * taps + tap, exists & (channel < channels) & (tap < taps), 0)
        at = row.to(tl.int64) * padded * taps + first + along
        _store_halves(high, low, at, values.to(tl.float32) * scale, tap < taps)


@triton.jit
def find_peaks(peaks: tl.tensor, x: tl.tensor, size: tl.int32, block: tl.constexpr) -> None:
    """The bits of each image's largest magnitude. As integers, they rank NaN above infinity."""
    blocks = tl.cdiv(size, block)
    image, along = tl.program_id(0) // blocks, tl.program_id(0) % blocks * block + tl.arange(0, block)
    values = tl.load(x + image * size + along, along < size, 0).to(tl.float32)
    tl.atomic_max(peaks + image, tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF), sem="relaxed")


@triton.jit
def stage(
    high: tl.tensor, low: tl.tensor, peaks: tl.tensor, x: tl.tensor, area: tl.int32, groups: tl.int32,
    channels: tl.int32, padded: tl.int32, pixel_stride: tl.int32, channel_stride: tl.int32,
    block: tl.constexpr, chunk: tl.constexpr,
) -> None:  # fmt: skip
    """Copy dense images to (images, pixels, groups, padded channels), in half precision."""
    # The last images come first: finding the peaks left them in the cache.
    number, chunks, blocks = tl.num_programs(0) - 1 - tl.program_id(0), padded // chunk, tl.cdiv(area, block)
    channel, group = number % chunks * chunk + tl.arange(0, chunk), number // chunks % groups
    number = number // chunks // groups
    image, pixel = number // blocks, number % blocks * block + tl.arange(0, block)
    source = x + image * area * groups * channels + pixel[:, None] * pixel_stride
    inside = (pixel < area)[:, None]
    values = tl.load(
        source + (group * channels + channel)[None, :] * channel_stride,
        inside & (channel < channels)[None, :],
        0,
    ).to(tl.float32)
    if low is not None:
        values *= scale_for(tl.load(peaks + image).to(tl.float32, bitcast=True))
    at = ((image * area + pixel[:, None]) * groups + group) * padded + channel[None, :]
    _store_halves(high, low, at, values, inside)


@triton.jit
def _load_halves(
    high: tl.tensor, low: tl.tensor, at: tl.tensor, mask: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    upper = tl.load(high + at) if mask is None else tl.load(high + at, mask, 0)
    lower = upper
    if low is not None:
        lower = tl.load(low + at) if mask is None else tl.load(low + at, mask, 0)
    return upper, lower


@triton.jit
def _add_product(
    total: tl.tensor, pixels: tl.tuple, weights: tl.tuple,
    halved: tl.constexpr, flipped: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if flipped:
        a, b = weights, pixels
    else:
        a, b = pixels, weights
    if halved:
        total += triple_product(a[0], a[1], tl.trans(b[0]), tl.trans(b[1]))
    else:
        total = tl.dot(a[0], tl.trans(b[0]), total)
    return total


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def _within(at: tl.tensor, size: tl.tensor) -> tl.tensor:
    return at.to(tl.uint32 if at.dtype == tl.int32 else tl.uint64) < size


@triton.jit
def _places(
    tile: tl.tensor, bands: tl.tensor, span: tl.tensor, block: tl.constexpr, down: tl.constexpr,
    across: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The image, band and column of each pixel of a box. Its sides are powers of two, so no pixel divides."""
    pixel, line = tl.arange(0, block), tile // tl.cdiv(span, across)
    image = line // tl.cdiv(bands, down) * (block // (down * across)) + pixel // (down * across)
    band = line % tl.cdiv(bands, down) * down + pixel // across % down
    return image, band, tile % tl.cdiv(span, across) * across + pixel % across


@triton.jit
def multiply(
    out: tl.tensor, x_high: tl.tensor, x_low: tl.tensor, w_high: tl.tensor, w_low: tl.tensor, units: tl.tensor,
    bias: tl.tensor, peaks: tl.tensor, verdicts: tl.tensor, images: tl.int32, height: tl.int32, width: tl.int32,
    out_height: tl.int32, out_width: tl.int32, groups: tl.int32, outputs: tl.int32, top: tl.int32, left: tl.int32,
    image_stride: tl.int32, channel_stride: tl.int32, row_stride: tl.int32, column_stride: tl.int32,
    channels: tl.constexpr, tall: tl.constexpr, wide: tl.constexpr, stride_y: tl.constexpr,
    stride_x: tl.constexpr, dilation_y: tl.constexpr, dilation_x: tl.constexpr, activation: tl.constexpr,
    side: tl.constexpr, block: tl.constexpr, box_down: tl.constexpr, box_across: tl.constexpr,
    panel: tl.constexpr, chunk: tl.constexpr, rows: tl.constexpr, shared: tl.constexpr, flipped: tl.constexpr,
) -> None:  # fmt: skip
    """A program multiplies the windows of a box of pixels by a panel of filters. A band has `rows` rows.

    It is fast because the windows go from the image straight to the tensor cores, and because two rows of
    outputs share the rows of pixels and weights that they load.

    For float32 it raises an image's verdict to 1 for a sum that dwarfs what underflow may have lost, and to 2 for
    one that is not finite.
    """
    halved: tl.constexpr = x_low is not None
    panels, bands, span = tl.cdiv(outputs, panel), tl.cdiv(out_height * side, rows), out_width * side
    own, tile = tl.program_id(0) % (groups * panels), tl.program_id(0) // (groups * panels)
    image, band, column = _places(tile, bands, span, block, box_down, box_across)
    exists, along, pitch = (image < images) & (column < span), tl.arange(0, chunk), groups * channels
    y, x = band * (rows * stride_y) - top, tl.where(exists, column * stride_x - left, width)
    windows = (((image * height + y) * width + x) * pitch + own // panels * channels)[:, None] + along[
        None, :
    ]
    filters = (own * panel + tl.arange(0, panel))[:, None] * (tall * wide * channels) + along[None, :]

    upper = tl.zeros((panel, block) if flipped else (block, panel), tl.float32)
    lower = upper
    for step in range((1 if shared else tall) * wide * (channels // chunk)):
        tap, channel = step // (channels // chunk), step % (channels // chunk) * chunk
        down, across = 0 if shared else tap // wide * dilation_y, tap % wide * dilation_x
        has_column, at = _within(x + across, width), (down * width + across) * pitch + channel
        weights = _load_halves(w_high, w_low, filters + step * chunk, None)
        for line in tl.static_range(tall + 1 if shared else rows):
            inside = has_column & _within(y + (down + line * stride_y), height)
            pixels = _load_halves(
                x_high, x_low, windows + (at + line * stride_y * width * pitch), inside[:, None]
            )
            if line > 0:
                lower = _add_product(lower, pixels, weights, halved, flipped)
            if shared and line > 0 and line < tall:
                weights = _load_halves(w_high, w_low, filters + (step * chunk + line * wide * channels), None)
            if line < (tall if shared else 1):
                upper = _add_product(upper, pixels, weights, halved, flipped)

    if flipped:
        upper, lower = tl.trans(upper), tl.trans(lower)
    if halved:
        unit = tl.load(units + own * panel + tl.arange(0, panel))
        coarsest = unit
        for other in range(groups * panels):
            coarsest = tl.maximum(coarsest, tl.load(units + other * panel + tl.arange(0, panel)))
        upper, lower = upper * unit[None, :], lower * unit[None, :]
        sizes = tl.abs(upper)
        if rows == 2:
            sizes = tl.where(
                (band * 2 + 1 < out_height * side)[:, None], _larger(sizes, tl.abs(lower)), sizes
            )
        sizes = tl.where((exists & (band < bands))[:, None], sizes, 0)
        if block == box_down * box_across:
            owner, size = (
                tile // tl.cdiv(span, box_across) // tl.cdiv(bands, box_down),
                tl.reduce(sizes, None, _larger),
            )
        else:
            owner, size = tl.minimum(image, images - 1), tl.reduce(sizes, 1, _larger)
        peak = tl.load(peaks + owner).to(tl.float32, bitcast=True)
        clear = (size >= tl.max(coarsest) * (_LEAST_PER_TERM * tall * wide * channels)) | (peak == 0)
        image_unit = inverse_scale(scale_for(peak))
        tl.atomic_max(verdicts + owner, tl.where(size * image_unit < float("inf"), clear, 2), sem="relaxed")
        if block != box_down * box_across:
            image_unit = image_unit[:, None]
        upper, lower = upper * image_unit, lower * image_unit

    output = own % panels * panel + tl.arange(0, panel)
    if bias is not None:
        offset = tl.load(bias + own // panels * outputs + output, output < outputs, 0).to(tl.float32)[None, :]
        upper, lower = upper + offset, lower + offset
    upper, lower = activate(upper, activation), activate(lower, activation)
    if side == 2:
        upper = tl.reduce(tl.reshape(_larger(upper, lower), (block // 2, 2, panel)), 1, _larger)
    image, band, column = _places(tile, bands, out_width, block // side, box_down, box_across // side)
    target = out + (own // panels * outputs + output)[None, :] * channel_stride
    for row in tl.static_range(rows // side):
        line = band * (rows // side) + row
        start = image * image_stride + line * row_stride + column * column_stride
        kept = ((image < images) & (line < out_height) & (column < out_width))[:, None]
        tl.store(target + start[:, None], lower if row else upper, kept & (output < outputs)[None, :])
