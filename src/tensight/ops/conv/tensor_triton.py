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
    present = tl.where(row % padded_outputs < outputs, channels, 0)  # a padding filter reads nothing
    source = weight + (row // padded_outputs * outputs + row % padded_outputs).to(tl.int64) * channels * taps
    scale = 1.0
    if low is not None:
        largest = tl.zeros((block,), tl.float32)
        for first in range(0, channels * taps, block):
            values = tl.load(source + first + along, first + along < present * taps, 0)
            largest = tl.maximum(largest, tl.abs(values.to(tl.float32)))
        scale = scale_for(tl.max(largest))
        tl.store(units + row, inverse_scale(scale))
    for first in range(0, padded * taps, block):
        tap, channel = (first + along) // padded, (first + along) % padded
        values = tl.load(source + channel * taps + tap, (channel < present) & (tap < taps), 0)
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
def _add_product(
    total: tl.tensor, high: tl.tensor, low: tl.tensor, at: tl.tensor, inside: tl.tensor, w_high: tl.tensor,
    w_low: tl.tensor,
) -> tl.tensor:  # fmt: skip
    pixels = tl.load(high + at, inside[:, None], 0)
    if low is None:
        total = tl.dot(pixels, w_high, total)
    else:
        total += triple_product(pixels, tl.load(low + at, inside[:, None], 0), w_high, w_low)
    return total


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def _within(at: tl.tensor, size: tl.tensor) -> tl.tensor:
    return at.to(tl.uint32 if at.dtype == tl.int32 else tl.uint64) < size


@triton.jit
def _places(
    box: tl.tensor, height: tl.tensor, width: tl.tensor, block: tl.constexpr, down: tl.constexpr,
    across: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The image, row and column of each pixel of a box. Its sides are powers of two, so no pixel divides."""
    pixel, line = tl.arange(0, block), box // tl.cdiv(width, across)
    image = line // tl.cdiv(height, down) * (block // (down * across)) + pixel // (down * across)
    row = line % tl.cdiv(height, down) * down + pixel // across % down
    return image, row, box % tl.cdiv(width, across) * across + pixel % across


@triton.jit
def _judge(
    verdicts: tl.tensor, peaks: tl.tensor, image: tl.tensor, size: tl.tensor, least: tl.tensor
) -> tl.tensor:
    """Raise an image's verdict to 1 if the size of its sums dwarfs what underflow may have lost, or to 2 if it is
    not finite. Returns the power of two that the image is in units of.
    """
    peak = tl.load(peaks + image).to(tl.float32, bitcast=True)
    unit = inverse_scale(scale_for(peak))
    verdict = tl.where(size * unit < float("inf"), (size >= least) | (peak == 0), 2)
    tl.atomic_max(verdicts + image, verdict, sem="relaxed")
    return unit


@triton.jit
def multiply(
    out: tl.tensor, x_high: tl.tensor, x_low: tl.tensor, w_high: tl.tensor, w_low: tl.tensor, units: tl.tensor,
    bias: tl.tensor, peaks: tl.tensor, verdicts: tl.tensor, images: tl.int32, height: tl.int32, width: tl.int32,
    out_height: tl.int32, out_width: tl.int32, groups: tl.int32, outputs: tl.int32, top: tl.int32, left: tl.int32,
    image_stride: tl.int32, channel_stride: tl.int32, row_stride: tl.int32, column_stride: tl.int32,
    channels: tl.constexpr, tall: tl.constexpr, wide: tl.constexpr, stride_y: tl.constexpr,
    stride_x: tl.constexpr, dilation_y: tl.constexpr, dilation_x: tl.constexpr, activation: tl.constexpr,
    side: tl.constexpr, block: tl.constexpr, box_down: tl.constexpr, box_across: tl.constexpr,
    panel: tl.constexpr, chunk: tl.constexpr,
) -> None:  # fmt: skip
    """A program multiplies the windows of a box of pixels by a panel of filters.

    It is fast because the windows go from the image straight to the tensor cores. To pool, it keeps a second set
    of sums for the rows below, so that a square's maximum hardly moves data.
    """
    panels, span, pitch = tl.cdiv(outputs, panel), out_width * side, groups * channels
    own, box = tl.program_id(0) % (groups * panels), tl.program_id(0) // (groups * panels)
    image, row, column = _places(box, out_height, span, block, box_down, box_across)
    exists, along = (image < images) & (row < out_height) & (column < span), tl.arange(0, chunk)
    y, x = row * (side * stride_y) - top, tl.where(exists, column * stride_x - left, -wide * dilation_x)
    corners = ((image * height + y) * width + x) * pitch + own // panels * channels
    windows, member = corners[:, None] + along[None, :], own * panel + tl.arange(0, panel)
    filters = member[None, :] * (tall * wide * channels) + along[:, None]

    upper = tl.zeros((block, panel), tl.float32)
    lower = upper
    for step in range(tall * wide * (channels // chunk)):
        tap, channel = step // (channels // chunk), step % (channels // chunk) * chunk
        down, across = tap // wide * dilation_y, tap % wide * dilation_x
        has_column, at = _within(x + across, width), windows + ((down * width + across) * pitch + channel)
        high = tl.load(w_high + filters + step * chunk)
        low = high if w_low is None else tl.load(w_low + filters + step * chunk)
        upper = _add_product(upper, x_high, x_low, at, has_column & _within(y + down, height), high, low)
        if side == 2:
            inside = has_column & _within(y + (down + stride_y), height)
            lower = _add_product(lower, x_high, x_low, at + stride_y * width * pitch, inside, high, low)

    if units is not None:
        unit = tl.load(units + member)
        coarsest = unit
        for other in range(groups * panels):
            coarsest = tl.maximum(coarsest, tl.load(units + other * panel + tl.arange(0, panel)))
        least = tl.max(coarsest) * (_LEAST_PER_TERM * tall * wide * channels)
        upper, lower = upper * unit[None, :], lower * unit[None, :]
        sizes = _larger(tl.abs(upper), tl.abs(lower)) if side == 2 else tl.abs(upper)
        if block == box_down * box_across:
            owner = box // tl.cdiv(span, box_across) // tl.cdiv(out_height, box_down)
            image_unit = _judge(verdicts, peaks, owner, tl.reduce(sizes, None, _larger), least)
        else:
            owners = tl.minimum(image, images - 1)
            image_unit = _judge(verdicts, peaks, owners, tl.reduce(sizes, 1, _larger), least)[:, None]
        upper, lower = upper * image_unit, lower * image_unit

    output = own % panels * panel + tl.arange(0, panel)
    plane = own // panels * outputs + output
    if bias is not None:
        offset = tl.load(bias + plane, output < outputs, 0).to(tl.float32)[None, :]
        upper, lower = upper + offset, lower + offset
    results = activate(upper, activation)
    if side == 2:
        pairs = tl.reshape(_larger(results, activate(lower, activation)), (block // 2, 2, panel))
        results = tl.reduce(pairs, 1, _larger)
    image, row, column = _places(box, out_height, out_width, block // side, box_down, box_across // side)
    start = image * image_stride + row * row_stride + column * column_stride
    kept = ((image < images) & (row < out_height) & (column < out_width))[:, None] & (output < outputs)[
        None, :
    ]
    tl.store(out + start[:, None] + plane[None, :] * channel_stride, results, kept)
