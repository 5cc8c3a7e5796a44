# mypy: allow-untyped-decorators, allow-untyped-calls
"""Convolution's kernels for NVIDIA tensor cores. An array that is None stands for work that float16 skips."""

import triton
import triton.language as tl

from tensight.algorithms.split_float_triton import (
    FLOOR,
    activate,
    inverse_scale,
    scale_for,
    split,
    triple_product,
)

# An image's largest sum must be 2^22 times what underflow in the split can do to it.
_LEAST = tl.constexpr(FLOOR.value * 2.0**22)
# The split is off by at most FLOOR, which is 2^-15 of this. A smaller element, unless it is zero, underflows.
_UNDERFLOW = tl.constexpr(FLOOR.value * 2.0**15)
# Ordinary data has isolated values near zero. More than one in this many, such as one row or one column of a
# program's results, is a part of the image that is small.
_RARE = tl.constexpr(256)
# A float32 image's record has four int32. Magnitudes are held as bits, which rank NaN above infinity.
_FIELDS = tl.constexpr(4)
_VERDICT = tl.constexpr(
    0
)  # 1 if accurate; 0 if underflow might show everywhere; 2 if in places, or if not finite
_PEAK = tl.constexpr(1)  # no element is larger
_RANGE = tl.constexpr(2)  # the magnitude that it was scaled for
_UNDERFLOWS = tl.constexpr(3)  # 1 if in some box the elements that underflow are not rare


@triton.jit
def _underflow_votes(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """These add up to more than zero if, of the values that are not zero, those that underflow are not rare."""
    return tl.where(values == 0, 0, tl.where(tl.abs(values * scale) < _UNDERFLOW, _RARE - 1, -1))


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
    padded_outputs: tl.int32, channels: tl.int32, padded: tl.int32, taps: tl.int32, depth: tl.int32,
    block: tl.constexpr,
) -> None:  # fmt: skip
    """A program writes one filter as (taps, padded channels), and zeros up to `depth`.

    In `units` it notes the power of two that the filter is in units of, the sum of its magnitudes, and the unit
    again if the weights that underflow are not rare, or else zero.
    """
    row, along = tl.program_id(0), tl.arange(0, block)
    present = tl.where(row % padded_outputs < outputs, channels, 0)  # a padding filter reads nothing
    source = weight + (row // padded_outputs * outputs + row % padded_outputs).to(tl.int64) * channels * taps
    scale, votes = 1.0, tl.zeros((block,), tl.int32)
    if low is not None:
        largest = tl.zeros((block,), tl.float32)
        total = largest
        for first in range(0, channels * taps, block):
            sizes = tl.abs(tl.load(source + first + along, first + along < present * taps, 0).to(tl.float32))
            largest, total = tl.maximum(largest, sizes), total + sizes
        scale = scale_for(tl.max(largest))
        tl.store(units + row, inverse_scale(scale))
        tl.store(units + tl.num_programs(0) + row, tl.sum(total))
    for first in range(0, depth, block):
        tap, channel = (first + along) // padded, (first + along) % padded
        values = tl.load(source + channel * taps + tap, (channel < present) & (tap < taps), 0)
        at = row.to(tl.int64) * depth + first + along
        if low is not None:
            votes += _underflow_votes(values.to(tl.float32), scale)
        _store_halves(
            high, low, at, values if low is None else values.to(tl.float32) * scale, first + along < depth
        )
    if low is not None:
        tl.store(units + 2 * tl.num_programs(0) + row, tl.where(tl.sum(votes) > 0, inverse_scale(scale), 0.0))


@triton.jit
def _magnitude_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _read(
    x: tl.tensor, number: tl.tensor, height: tl.tensor, width: tl.tensor, groups: tl.tensor, channels: tl.tensor,
    padded: tl.tensor, strides: tl.tuple, down: tl.constexpr, across: tl.constexpr, chunk: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """A box of some channels: its values, its image, where it goes when it is staged, and which pixels exist."""
    chunks, spans, bands = tl.cdiv(padded, chunk), tl.cdiv(width, across), tl.cdiv(height, down)
    channel, group = (number % chunks * chunk + tl.arange(0, chunk))[None, None, :], number // chunks % groups
    number = number // chunks // groups
    column = (number % spans * across + tl.arange(0, across))[None, :, None]
    row = (number // spans % bands * down + tl.arange(0, down))[:, None, None]
    image, inside = number // spans // bands, (row < height) & (column < width)
    at = (
        image * strides[0]
        + (group * channels + channel) * strides[1]
        + row * strides[2]
        + column * strides[3]
    )
    staged = (((image * height + row) * width + column) * groups + group) * padded + channel
    return tl.load(x + at, inside & (channel < channels), 0), image, staged, inside


@triton.jit
def find_peaks(
    records: tl.tensor, x: tl.tensor, height: tl.int32, width: tl.int32, channels: tl.int32,
    image_stride: tl.int32, channel_stride: tl.int32, row_stride: tl.int32, column_stride: tl.int32,
    down: tl.constexpr, across: tl.constexpr, chunk: tl.constexpr,
) -> None:  # fmt: skip
    strides = image_stride, channel_stride, row_stride, column_stride
    values, image, _, _ = _read(
        x, tl.program_id(0), height, width, 1, channels, channels, strides, down, across, chunk
    )
    peak = tl.max(_magnitude_bits(values.to(tl.float32)))
    tl.atomic_max(records + image * _FIELDS + _PEAK, peak, sem="relaxed")


@triton.jit
def stage(
    high: tl.tensor, low: tl.tensor, records: tl.tensor, x: tl.tensor, height: tl.int32, width: tl.int32,
    groups: tl.int32, channels: tl.int32, padded: tl.int32, image_stride: tl.int32, channel_stride: tl.int32,
    row_stride: tl.int32, column_stride: tl.int32, down: tl.constexpr, across: tl.constexpr, chunk: tl.constexpr,
) -> None:  # fmt: skip
    """Copy images to (images, pixels, groups, padded channels), and float32 to its halves."""
    # The last images come first: finding the peaks left them in the cache.
    number = tl.num_programs(0) - 1 - tl.program_id(0)
    strides = image_stride, channel_stride, row_stride, column_stride
    values, image, at, inside = _read(
        x, number, height, width, groups, channels, padded, strides, down, across, chunk
    )
    if low is not None:
        record = records + image * _FIELDS
        peak = tl.load(record + _PEAK)
        values, scale = values.to(tl.float32), scale_for(peak.to(tl.float32, bitcast=True))
        tl.store(record + _UNDERFLOWS, 1, tl.sum(_underflow_votes(values, scale)) > 0)
        values *= scale
        is_first = number % (padded // chunk * groups * tl.cdiv(width, across) * tl.cdiv(height, down)) == 0
        tl.store(record + _RANGE, peak, is_first)
        tl.store(record + _VERDICT, 1, is_first)
    _store_halves(high, low, at, values, inside)


@triton.jit
def _add_product(
    total: tl.tensor, high: tl.tensor, low: tl.tensor, at: tl.tensor, inside: tl.tensor, w_high: tl.tensor,
    w_low: tl.tensor,
) -> tl.tensor:  # fmt: skip
    pixels = tl.load(high + at, inside, 0)
    if low is None:
        total = tl.dot(pixels, w_high, total, out_dtype=total.dtype)
    else:
        total += triple_product(pixels, tl.load(low + at, inside, 0), w_high, w_low)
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
def _extremes(
    units: tl.tensor, rows: tl.tensor, bias: tl.tensor, outputs: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The greatest of the filters' units, sums of magnitudes, biases' magnitudes, and units where weights underflow."""
    coarsest = tl.zeros((32,), tl.float32)  # no wider than a warp, so that none waits for another
    heaviest, offset, lossiest = coarsest, coarsest, coarsest
    for first in range(0, rows, 32):
        row = first + tl.arange(0, 32)
        coarsest = tl.maximum(coarsest, tl.load(units + row, row < rows, 0))
        heaviest = tl.maximum(heaviest, tl.load(units + rows + row, row < rows, 0))
        lossiest = tl.maximum(lossiest, tl.load(units + 2 * rows + row, row < rows, 0))
        if bias is not None:
            offset = _larger(offset, tl.abs(tl.load(bias + row, row < outputs, 0)))
    return tl.max(coarsest), tl.max(heaviest), tl.reduce(offset, 0, _larger), tl.max(lossiest)


@triton.jit
def _raise(at: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Returns what it saw there. Atomics on one address take turns, and a look first spares nearly all."""
    seen = tl.load(at, cache_modifier=".cg")
    tl.atomic_max(at, value, value > seen, sem="relaxed")
    return seen


@triton.jit
def _judge(
    before: tl.tensor, after: tl.tensor, size: tl.tensor, extremes: tl.tuple, terms: tl.constexpr,
    activation: tl.constexpr, passed_on: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Add a program's largest sum to the result's record. Returns the input's unit and the result's scale.

    The result's peak is known only when all programs have ended, so its scale comes from a bound.
    """
    coarsest, heaviest, offset, _ = extremes
    peak = tl.load(before + _PEAK).to(tl.float32, bitcast=True)
    scale = scale_for(tl.load(before + _RANGE).to(tl.float32, bitcast=True))
    unit, least = inverse_scale(scale), (heaviest + coarsest * (peak * scale * terms)) * _LEAST
    is_sound = (size * unit < float("inf")) & (tl.load(before + _VERDICT) == 1)
    seen = _raise(after + _VERDICT, tl.where(is_sound, (size >= least) | (peak == 0), 2))
    if passed_on:
        found, bound = size * unit + offset, peak * heaviest + offset
        if activation == "sigmoid":
            found = tl.full(size.shape, 1, tl.float32)
            bound = found
        elif activation == "tanh":  # like the rest, it never adds to a magnitude
            found, bound = tl.minimum(found, 1.0), tl.minimum(bound, 1.0)
        _raise(after + _PEAK, _magnitude_bits(found))
        tl.store(after + _RANGE, _magnitude_bits(bound), seen == 0)
        scale = scale_for(bound)
    return unit, scale


@triton.jit
def _least_accurate(
    before: tl.tensor, units: tl.tensor, rows: tl.tensor, offsets: tl.tensor, terms: tl.constexpr,
    spanned: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The least magnitude at which a sum is sure to be accurate, for each filter, and each pixel of several images.

    With its bias it is then 2^15 times what underflow can do, and the sum of its terms' magnitudes is no less.
    """
    peak = tl.load(before + _PEAK).to(tl.float32, bitcast=True)
    unit = inverse_scale(scale_for(tl.load(before + _RANGE).to(tl.float32, bitcast=True)))
    unit = tl.where(tl.load(before + _UNDERFLOWS) == 0, 0.0, unit)
    if spanned > 1:
        peak, unit = peak[:, None], unit[:, None]
    errors = unit * tl.load(units + rows)[None, :] + peak * (tl.load(units + 2 * rows) * terms)[None, :]
    return errors * _UNDERFLOW - tl.abs(offsets)[None, :]


@triton.jit
def multiply(
    out: tl.tensor, out_low: tl.tensor, x_high: tl.tensor, x_low: tl.tensor, w_high: tl.tensor, w_low: tl.tensor,
    units: tl.tensor, bias: tl.tensor, residual: tl.tensor, before: tl.tensor, after: tl.tensor, images: tl.int32,
    height: tl.int32, width: tl.int32, out_height: tl.int32, out_width: tl.int32, groups: tl.int32, outputs: tl.int32,
    stored: tl.int32, top: tl.int32, left: tl.int32, image_stride: tl.int32, channel_stride: tl.int32,
    row_stride: tl.int32, column_stride: tl.int32, present: tl.int32, x_image: tl.int32, x_channel: tl.int32,
    x_row: tl.int32, x_column: tl.int32, channels: tl.constexpr, depth: tl.constexpr,
    tall: tl.constexpr, wide: tl.constexpr, stride_y: tl.constexpr, stride_x: tl.constexpr,
    dilation_y: tl.constexpr, dilation_x: tl.constexpr, activation: tl.constexpr, side: tl.constexpr,
    block: tl.constexpr, box_down: tl.constexpr, box_across: tl.constexpr, panel: tl.constexpr,
    chunk: tl.constexpr, last_activation: tl.constexpr,
) -> None:  # fmt: skip
    """A program multiplies the windows of a box of pixels by a panel of filters.

    It is fast because the windows go from the image straight to the tensor cores. To pool, it keeps a second set
    of sums for the rows below, so that a square's maximum hardly moves data. For a following layer, it writes
    what `stage` would: `stored` channels, with zeros past the outputs. An input that
    is not staged comes with its strides, and the number of a group's channels that are `present`.
    """
    panels, span = tl.cdiv(outputs, panel), out_width * side
    if present is None:
        x_channel, x_column = 1, groups * channels
        x_row = width * x_column
        x_image = height * x_row
    own, box = tl.program_id(0) % (groups * panels), tl.program_id(0) // (groups * panels)
    image, row, column = _places(box, out_height, span, block, box_down, box_across)
    exists, along = (image < images) & (row < out_height) & (column < span), tl.arange(0, chunk)
    y, x = row * (side * stride_y) - top, column * stride_x - left
    first_channel = own // panels * (channels if present is None else present)
    corners = image * x_image + y * x_row + x * x_column + first_channel * x_channel
    within_chunk, x = (
        (along % channels if channels < chunk else along)[None, :],
        tl.where(exists, x, -wide * dilation_x),
    )
    windows = corners[:, None] + within_chunk * x_channel
    member = own * panel + tl.arange(0, panel)
    filters, y, x = member[None, :] * depth + along[:, None], y[:, None], x[:, None]

    upper = tl.zeros((block, panel), tl.float64 if w_high.dtype.element_ty == tl.float64 else tl.float32)
    lower = upper
    for step in range(depth // chunk):
        if channels < chunk:  # a step then takes several taps
            tap, channel = ((step * chunk + along) // channels)[None, :], 0
        else:
            tap, channel = step // (channels // chunk), step % (channels // chunk) * chunk
        down, across = tap // wide * dilation_y, tap % wide * dilation_x
        at = windows + (down * x_row + across * x_column + channel * x_channel)
        has_column = _within(x + across, width)
        if present is not None:
            has_column &= within_chunk < present - channel
        if channels < chunk:
            has_column &= tap < tall * wide
        high = tl.load(w_high + filters + step * chunk)
        low = high if w_low is None else tl.load(w_low + filters + step * chunk)
        upper = _add_product(upper, x_high, x_low, at, has_column & _within(y + down, height), high, low)
        if side == 2:
            inside = has_column & _within(y + (down + stride_y), height)
            lower = _add_product(lower, x_high, x_low, at + stride_y * x_row, inside, high, low)

    image, row, column = _places(box, out_height, out_width, block // side, box_down, box_across // side)
    output = own % panels * panel + tl.arange(0, panel)
    plane = own // panels * outputs + output
    if units is not None:
        rows, unit = groups * panels * panel, tl.load(units + member)[None, :]
        upper, lower = upper * unit, lower * unit
        sizes = _larger(tl.abs(upper), tl.abs(lower)) if side == 2 else tl.abs(upper)
        if block == box_down * box_across:
            owner = box // tl.cdiv(span, box_across) // tl.cdiv(out_height, box_down)
            size = tl.reduce(sizes, None, _larger)
        else:
            owner = _places(box, out_height, span, block, box_down, box_across)[0]
            owner, size = tl.minimum(owner, images - 1), tl.reduce(sizes, 1, _larger)
        terms: tl.constexpr = tall * wide * channels
        extremes = _extremes(units, rows, None if out_low is None else bias, outputs)
        image_unit, scale = _judge(
            before + owner * _FIELDS, after + owner * _FIELDS, size, extremes, terms, activation,
            out_low is not None,
        )  # fmt: skip
        if block != box_down * box_across:
            image_unit, scale = image_unit[:, None], scale[:, None]
        upper, lower = upper * image_unit, lower * image_unit
        spanned: tl.constexpr = block // (box_down * box_across)
        owners = box // tl.cdiv(span, box_across) // tl.cdiv(out_height, box_down) * spanned
        owners = tl.minimum(owners + tl.arange(0, spanned), images - 1) * _FIELDS
        if (tl.max(tl.load(before + owners + _UNDERFLOWS)) != 0) | (extremes[3] > 0):
            # An outlier sets its image's scale, so the sums that miss it may be no larger than their errors.
            offsets = (
                tl.zeros((panel,), tl.float32) if bias is None else tl.load(bias + plane, output < outputs, 0)
            )
            least = _least_accurate(before + owner * _FIELDS, units + member, rows, offsets, terms, spanned)
            smaller = tl.minimum(tl.abs(upper), tl.abs(lower)) if side == 2 else tl.abs(upper)
            counts = tl.where(exists, tl.sum((smaller < least).to(tl.float32), 1), 0.0)
            counts = tl.sum(tl.reshape(counts, (spanned, block // spanned)), 1)
            fails = counts > box_down * box_across * panel / _RARE
            tl.atomic_max(after + owners + _VERDICT, 2, fails, sem="relaxed")

    if bias is not None:
        offset = tl.load(bias + plane, output < outputs, 0).to(upper.dtype)[None, :]
        upper, lower = upper + offset, lower + offset
    results = activate(upper, activation)
    if side == 2:
        results = _larger(results, activate(lower, activation))
    if out_low is not None:
        results *= scale
    if side == 2:
        results = tl.reduce(tl.reshape(results, (block // 2, 2, panel)), 1, _larger)
    if out_low is not None:
        # Counted for the whole box, which is cheaper: an image that is marked needlessly is only checked.
        count = tl.sum(tl.sum(((tl.abs(results) < _UNDERFLOW) & (results != 0)).to(tl.float32), 1))
        rare = tl.full((spanned,), box_down * box_across // side * panel / _RARE, tl.float32)
        tl.store(after + owners + _UNDERFLOWS, 1, count > rare)
    start = image * image_stride + row * row_stride + column * column_stride
    kept = (image < images) & (row < out_height) & (column < out_width)
    places, is_stored = (
        start[:, None] + plane[None, :] * channel_stride,
        kept[:, None] & (output < stored)[None, :],
    )
    if residual is not None:
        results = activate(
            results + tl.load(residual + places, is_stored, 0).to(results.dtype), last_activation
        )
    _store_halves(out, out_low, places, tl.where((output < outputs)[None, :], results, 0), is_stored)
