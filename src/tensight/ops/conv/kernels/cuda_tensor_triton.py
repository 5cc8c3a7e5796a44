# mypy: allow-untyped-decorators, allow-untyped-calls
"""Convolution's kernels for NVIDIA tensor cores.

Only float32 is split into high and low halves and checked. For other dtypes, the arrays of low halves and of
statistics are None, which compiles that work out. A unit is the inverse of a scale: what 1 in the halves stands for.
"""

import triton
import triton.language as tl

from tensight.algorithms.split_float_triton import (
    UNDERFLOW_ERROR,
    activate,
    inverse_scale,
    scale_for,
    split,
    triple_product,
)

# An image's largest sum must be 2^22 times what underflow in the split can do to it.
_LEAST_PEAK_SUM = tl.constexpr(UNDERFLOW_ERROR.value * 2.0**22)
# The split is off by at most UNDERFLOW_ERROR, which is 2^-15 of this. A smaller element, unless it is zero, underflows.
_UNDERFLOW = tl.constexpr(UNDERFLOW_ERROR.value * 2.0**15)
# Ordinary data has isolated values near zero. More than one in this many, such as one row or one column of a
# program's results, means that a whole region of the image is small.
_RARE = tl.constexpr(256)

# A float32 image's statistics are these four int32. Magnitudes are held as bits, which order NaN above infinity.
_FIELDS = tl.constexpr(4)
# 1 if the image is accurate; 0 if underflow might show everywhere; 2 if it might in places, or a number is infinite.
# Programs merge their findings by an atomic maximum.
_STATUS = tl.constexpr(0)
_PEAK = tl.constexpr(1)  # no element's magnitude is larger
_SCALED_FOR = tl.constexpr(2)  # the magnitude that the image's scale was chosen for
_UNDERFLOWS = tl.constexpr(3)  # 1 if in some box the elements that underflow are not rare


@triton.jit
def _underflow_votes(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """A score for each value. Their sum is positive if over one in `_RARE` of the nonzero values underflow."""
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
    high: tl.tensor, low: tl.tensor, filter_stats: tl.tensor, weight: tl.tensor, outputs: tl.int32,
    padded_outputs: tl.int32, channels: tl.int32, padded: tl.int32, taps: tl.int32, depth: tl.int32,
    block: tl.constexpr,
) -> None:  # fmt: skip
    """A program writes one filter as (taps, padded channels), and zeros up to `depth`.

    `filter_stats` gets three rows, with a column for each filter: its unit; the sum of its weights' magnitudes; and
    its unit again if the weights that underflow are not rare, or else zero.
    """
    row, along = tl.program_id(0), tl.arange(0, block)
    real_channels = tl.where(row % padded_outputs < outputs, channels, 0)  # a padding filter reads nothing
    source = weight + (row // padded_outputs * outputs + row % padded_outputs).to(tl.int64) * channels * taps
    scale, votes = 1.0, tl.zeros((block,), tl.int32)
    if low is not None:
        largest = tl.zeros((block,), tl.float32)
        total = largest
        for first in range(0, channels * taps, block):
            sizes = tl.abs(
                tl.load(source + first + along, first + along < real_channels * taps, 0).to(tl.float32)
            )
            largest, total = tl.maximum(largest, sizes), total + sizes
        scale = scale_for(tl.max(largest))
        tl.store(filter_stats + row, inverse_scale(scale))
        tl.store(filter_stats + tl.num_programs(0) + row, tl.sum(total))
    for first in range(0, depth, block):
        tap, channel = (first + along) // padded, (first + along) % padded
        values = tl.load(source + channel * taps + tap, (channel < real_channels) & (tap < taps), 0)
        at = row.to(tl.int64) * depth + first + along
        if low is not None:
            votes += _underflow_votes(values.to(tl.float32), scale)
        _store_halves(
            high, low, at, values if low is None else values.to(tl.float32) * scale, first + along < depth
        )
    if low is not None:
        tl.store(
            filter_stats + 2 * tl.num_programs(0) + row,
            tl.where(tl.sum(votes) > 0, inverse_scale(scale), 0.0),
        )


@triton.jit
def _magnitude_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _sizes(x: tl.tensor) -> tl.tensor:
    """Magnitudes, with 0 for NaN: it reaches the right outputs through the halves, so no scale or check need see it."""
    return tl.maximum(tl.abs(x), 0.0, tl.PropagateNan.NONE)


@triton.jit
def _load_box(
    x: tl.tensor, number: tl.tensor, height: tl.tensor, width: tl.tensor, groups: tl.tensor,
    channels: tl.tensor, padded: tl.tensor, strides: tl.tuple, down: tl.constexpr, across: tl.constexpr,
    chunk: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Load box `number` of x. Returns its values, its image, its offsets once staged, and which pixels exist."""
    chunks, spans, bands = tl.cdiv(padded, chunk), tl.cdiv(width, across), tl.cdiv(height, down)
    channel, group = (number % chunks * chunk + tl.arange(0, chunk))[None, None, :], number // chunks % groups
    number = number // chunks // groups
    column = (number % spans * across + tl.arange(0, across))[None, :, None]
    row = (number // spans % bands * down + tl.arange(0, down))[:, None, None]
    image, inside = number // spans // bands, (row < height) & (column < width)
    at = image * strides[0] + (group * channels + channel) * strides[1]
    at = at + row * strides[2] + column * strides[3]
    staged = (((image * height + row) * width + column) * groups + group) * padded + channel
    return tl.load(x + at, inside & (channel < channels), 0), image, staged, inside


@triton.jit
def find_peaks(
    image_stats: tl.tensor, x: tl.tensor, height: tl.int32, width: tl.int32, channels: tl.int32,
    image_stride: tl.int32, channel_stride: tl.int32, row_stride: tl.int32, column_stride: tl.int32,
    down: tl.constexpr, across: tl.constexpr, chunk: tl.constexpr,
) -> None:  # fmt: skip
    """A program raises its image's `_PEAK` to the largest magnitude in one box."""
    strides = image_stride, channel_stride, row_stride, column_stride
    values, image, _, _ = _load_box(
        x, tl.program_id(0), height, width, 1, channels, channels, strides, down, across, chunk
    )
    peak = _magnitude_bits(tl.max(_sizes(values.to(tl.float32))))
    tl.atomic_max(image_stats + image * _FIELDS + _PEAK, peak, sem="relaxed")


@triton.jit
def stage_input(
    high: tl.tensor, low: tl.tensor, image_stats: tl.tensor, x: tl.tensor, height: tl.int32, width: tl.int32,
    groups: tl.int32, channels: tl.int32, padded: tl.int32, image_stride: tl.int32, channel_stride: tl.int32,
    row_stride: tl.int32, column_stride: tl.int32, down: tl.constexpr, across: tl.constexpr,
    chunk: tl.constexpr, is_fast: tl.constexpr,
) -> None:  # fmt: skip
    """Copy images to (images, pixels, groups, padded channels). float32 is scaled and split on the way."""
    # The last images come first: finding the peaks left them in the cache.
    number = tl.num_programs(0) - 1 - tl.program_id(0)
    strides = image_stride, channel_stride, row_stride, column_stride
    values, image, at, inside = _load_box(
        x, number, height, width, groups, channels, padded, strides, down, across, chunk
    )
    if low is not None:
        stats = image_stats + image * _FIELDS
        peak = tl.load(stats + _PEAK)
        values, scale = values.to(tl.float32), scale_for(peak.to(tl.float32, bitcast=True))
        tl.store(stats + _UNDERFLOWS, 1, tl.sum(_underflow_votes(values, scale)) > 0)
        values *= scale
        is_first = number % (padded // chunk * groups * tl.cdiv(width, across) * tl.cdiv(height, down)) == 0
        tl.store(stats + _SCALED_FOR, peak, is_first)
        tl.store(stats + _STATUS, 1, is_first)
    _store_halves(high, None if is_fast else low, at, values, inside)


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
def _max_or_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """A maximum that keeps NaN."""
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def _within(at: tl.tensor, size: tl.tensor) -> tl.tensor:
    """`0 <= at < size`, in one comparison."""
    return at.to(tl.uint32 if at.dtype == tl.int32 else tl.uint64) < size


@triton.jit
def _box_pixels(
    box: tl.tensor, height: tl.tensor, width: tl.tensor, block: tl.constexpr, down: tl.constexpr,
    across: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The image, row and column of each pixel of a box. Its sides are powers of two, so no pixel needs a division."""
    pixel, line = tl.arange(0, block), box // tl.cdiv(width, across)
    image = line // tl.cdiv(height, down) * (block // (down * across)) + pixel // (down * across)
    row = line % tl.cdiv(height, down) * down + pixel // across % down
    return image, row, box % tl.cdiv(width, across) * across + pixel % across


@triton.jit
def _filter_maxima(
    max_stats: tl.tensor, bias: tl.tensor, outputs: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Over all filters, the maximum unit, sum of magnitudes, bias magnitude, and unit of those that underflow."""
    max_bias = tl.zeros((32,), tl.float32)  # no wider than a warp, so that none waits for another
    max_unit, max_norm, max_underflow_unit = (
        tl.load(max_stats),
        tl.load(max_stats + 1),
        tl.load(max_stats + 2),
    )
    if bias is not None:
        for first in range(0, outputs, 32):
            row = first + tl.arange(0, 32)
            max_bias = _max_or_nan(max_bias, tl.abs(tl.load(bias + row, row < outputs, 0)))
    return max_unit, max_norm, tl.reduce(max_bias, 0, _max_or_nan), max_underflow_unit


@triton.jit
def _atomic_max(at: tl.tensor, value: tl.tensor) -> tl.tensor:
    """An atomic maximum that returns what it saw. Atomics on one address are serialised; a load first avoids most."""
    seen = tl.load(at, cache_modifier=".cg")
    tl.atomic_max(at, value, value > seen, sem="relaxed")
    return seen


@triton.jit
def _update_stats(
    x_stats: tl.tensor, out_stats: tl.tensor, size: tl.tensor, maxima: tl.tuple, terms: tl.constexpr,
    activation: tl.constexpr, is_chained: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Merge a program's largest sum, `size`, into the result's statistics.

    Returns the input's unit and, if another layer `is_chained` to this one, the result's scale. The
    result's peak is known only when all programs have ended, so that scale comes from a bound.
    """
    max_unit, max_norm, max_bias, _ = maxima
    peak = tl.load(x_stats + _PEAK).to(tl.float32, bitcast=True)
    scale = scale_for(tl.load(x_stats + _SCALED_FOR).to(tl.float32, bitcast=True))
    unit, least = inverse_scale(scale), (max_norm + max_unit * (peak * scale * terms)) * _LEAST_PEAK_SUM
    # An infinity's low half is NaN, which `size` leaves out. So the input and the weights are checked themselves.
    is_finite = size * unit + (peak - peak) + (max_norm - max_norm) < float("inf")
    is_valid = is_finite & (tl.load(x_stats + _STATUS) == 1)
    seen = _atomic_max(out_stats + _STATUS, tl.where(is_valid, (size >= least) | (peak == 0), 2))
    if is_chained:
        found, bound = size * unit + max_bias, peak * max_norm + max_bias
        if activation == "sigmoid" or activation == "hardsigmoid":
            found = tl.full(size.shape, 1, tl.float32)
            bound = found
        elif activation == "tanh":  # like the rest, it never adds to a magnitude
            found, bound = tl.minimum(found, 1.0), tl.minimum(bound, 1.0)
        _atomic_max(out_stats + _PEAK, _magnitude_bits(found))
        tl.store(out_stats + _SCALED_FOR, _magnitude_bits(bound), seen == 0)
        scale = scale_for(bound)
    return unit, scale


@triton.jit
def _least_accurate_sum(
    x_stats: tl.tensor, filter_stats: tl.tensor, rows: tl.tensor, biases: tl.tensor, terms: tl.constexpr,
    tile_images: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The least magnitude at which a sum is sure to be accurate: by filter, and with several images by pixel too.

    With its bias, such a sum is 2^15 times the most that underflow can change it by, and the sum of its terms'
    magnitudes is no less.
    """
    peak = tl.load(x_stats + _PEAK).to(tl.float32, bitcast=True)
    unit = inverse_scale(scale_for(tl.load(x_stats + _SCALED_FOR).to(tl.float32, bitcast=True)))
    unit = tl.where(tl.load(x_stats + _UNDERFLOWS) == 0, 0.0, unit)
    if tile_images > 1:
        peak, unit = peak[:, None], unit[:, None]
    errors = (
        unit * tl.load(filter_stats + rows)[None, :]
        + peak * (tl.load(filter_stats + 2 * rows) * terms)[None, :]
    )
    return errors * _UNDERFLOW - tl.abs(biases)[None, :]


@triton.jit
def tensor_conv(
    out: tl.tensor, out_low: tl.tensor, x_high: tl.tensor, x_low: tl.tensor, w_high: tl.tensor,
    w_low: tl.tensor, filter_stats: tl.tensor, max_stats: tl.tensor, bias: tl.tensor, residual: tl.tensor,
    x_stats: tl.tensor, out_stats: tl.tensor, images: tl.int32, height: tl.int32, width: tl.int32,
    out_height: tl.int32, out_width: tl.int32, groups: tl.int32, outputs: tl.int32, stored_outputs: tl.int32,
    top: tl.int32, left: tl.int32, image_stride: tl.int32, channel_stride: tl.int32, row_stride: tl.int32,
    column_stride: tl.int32, real_channels: tl.int32, x_image: tl.int32, x_channel: tl.int32, x_row: tl.int32,
    x_column: tl.int32, channels: tl.constexpr, depth: tl.constexpr, filter_height: tl.constexpr,
    filter_width: tl.constexpr, stride_y: tl.constexpr, stride_x: tl.constexpr, dilation_y: tl.constexpr,
    dilation_x: tl.constexpr, activation: tl.constexpr, pool_size: tl.constexpr, block_m: tl.constexpr,
    box_down: tl.constexpr, box_across: tl.constexpr, block_n: tl.constexpr, block_k: tl.constexpr,
    last_activation: tl.constexpr, is_fast: tl.constexpr,
) -> None:  # fmt: skip
    """A program multiplies the windows of a box of pixels by a panel of filters.

    It is fast because the windows go from the image straight to the tensor cores. To pool, it keeps a second set
    of sums, `lower`, for the rows below, so that a square's maximum hardly moves data.

    For a chained layer it writes what `stage_input` would: `stored_outputs` channels, with zeros past the outputs. An
    input that is read in place comes with its strides, `x_image` to `x_column`, and with `real_channels`, a group's
    channels without padding. For a staged input these are None.
    """
    panels, unpooled_width = tl.cdiv(outputs, block_n), out_width * pool_size
    if real_channels is None:
        x_channel, x_column = 1, groups * channels
        x_row = width * x_column
        x_image = height * x_row
    panel, box = tl.program_id(0) % (groups * panels), tl.program_id(0) // (groups * panels)
    image, row, column = _box_pixels(box, out_height, unpooled_width, block_m, box_down, box_across)
    exists, along = (image < images) & (row < out_height) & (column < unpooled_width), tl.arange(0, block_k)
    y, x = row * (pool_size * stride_y) - top, column * stride_x - left
    first_channel = panel // panels * (channels if real_channels is None else real_channels)
    corners = image * x_image + y * x_row + x * x_column + first_channel * x_channel
    step_channel = (along % channels if channels < block_k else along)[None, :]
    # A pixel that does not exist is moved so far left that all its taps are padding.
    x = tl.where(exists, x, -filter_width * dilation_x)
    windows = corners[:, None] + step_channel * x_channel
    filter_row = panel * block_n + tl.arange(0, block_n)
    filters, y, x = filter_row[None, :] * depth + along[:, None], y[:, None], x[:, None]

    upper = tl.zeros((block_m, block_n), tl.float64 if w_high.dtype.element_ty == tl.float64 else tl.float32)
    lower = upper
    for step in range(depth // block_k):
        if channels < block_k:  # a step then takes several taps
            tap, channel = ((step * block_k + along) // channels)[None, :], 0
        else:
            tap, channel = step // (channels // block_k), step % (channels // block_k) * block_k
        down, across = tap // filter_width * dilation_y, tap % filter_width * dilation_x
        at = windows + (down * x_row + across * x_column + channel * x_channel)
        has_column = _within(x + across, width)
        if real_channels is not None:
            has_column &= step_channel < real_channels - channel
        if channels < block_k:
            has_column &= tap < filter_height * filter_width
        high = tl.load(w_high + filters + step * block_k)
        low = high if w_low is None or is_fast else tl.load(w_low + filters + step * block_k)
        inside = has_column & _within(y + down, height)
        upper = _add_product(upper, x_high, None if is_fast else x_low, at, inside, high, low)
        if pool_size == 2:
            inside = has_column & _within(y + (down + stride_y), height)
            lower = _add_product(
                lower, x_high, None if is_fast else x_low, at + stride_y * x_row, inside, high, low
            )

    image, row, column = _box_pixels(
        box, out_height, out_width, block_m // pool_size, box_down, box_across // pool_size
    )
    output = panel % panels * block_n + tl.arange(0, block_n)
    out_channel = panel // panels * outputs + output
    # Loads come first: none can move up past the atomics below, and each would then be waited for alone.
    biases = tl.zeros((block_n,), upper.dtype)
    if bias is not None:
        biases = tl.load(bias + out_channel, output < outputs, 0).to(upper.dtype)
    if filter_stats is not None:
        # Undo the scales of the filters and of the image, and check that the split was accurate.
        rows, unit = groups * panels * block_n, tl.load(filter_stats + filter_row)[None, :]
        upper, lower = upper * unit, lower * unit
        tile_images: tl.constexpr = block_m // (box_down * box_across)
        stats_at = box // tl.cdiv(unpooled_width, box_across) // tl.cdiv(out_height, box_down) * tile_images
        stats_at = tl.minimum(stats_at + tl.arange(0, tile_images), images - 1) * _FIELDS
        underflows = tl.max(tl.load(x_stats + stats_at + _UNDERFLOWS))
        maxima = _filter_maxima(max_stats, None if out_low is None else bias, outputs)
        sizes = tl.maximum(_sizes(upper), _sizes(lower)) if pool_size == 2 else _sizes(upper)
        if block_m == box_down * box_across:
            own_image = box // tl.cdiv(unpooled_width, box_across) // tl.cdiv(out_height, box_down)
            size = tl.max(sizes)
        else:
            own_image = _box_pixels(box, out_height, unpooled_width, block_m, box_down, box_across)[0]
            own_image, size = tl.minimum(own_image, images - 1), tl.max(sizes, 1)
        terms: tl.constexpr = filter_height * filter_width * channels
        image_unit, scale = _update_stats(
            x_stats + own_image * _FIELDS, out_stats + own_image * _FIELDS, size, maxima, terms, activation,
            out_low is not None,
        )  # fmt: skip
        if block_m != box_down * box_across:
            image_unit, scale = image_unit[:, None], scale[:, None]
        upper, lower = upper * image_unit, lower * image_unit
        if (underflows != 0) | (maxima[3] > 0):
            # An outlier sets its image's scale, so the sums that do not reach it may be no larger than their errors.
            own_stats = x_stats + own_image * _FIELDS
            least = _least_accurate_sum(
                own_stats, filter_stats + filter_row, rows, biases, terms, tile_images
            )
            smaller = tl.minimum(tl.abs(upper), tl.abs(lower)) if pool_size == 2 else tl.abs(upper)
            counts = tl.where(exists, tl.sum((smaller < least).to(tl.float32), 1), 0.0)
            counts = tl.sum(tl.reshape(counts, (tile_images, block_m // tile_images)), 1)
            fails = counts > box_down * box_across * block_n / _RARE
            tl.atomic_max(out_stats + stats_at + _STATUS, 2, fails, sem="relaxed")

    if bias is not None:
        upper, lower = upper + biases[None, :], lower + biases[None, :]
    results = activate(upper, activation)
    if pool_size == 2:
        results = _max_or_nan(results, activate(lower, activation))
    if out_low is not None:
        results *= scale
    if pool_size == 2:
        results = tl.reduce(tl.reshape(results, (block_m // 2, 2, block_n)), 1, _max_or_nan)
    if out_low is not None:
        # Counted for the whole tile, which is cheaper. A needless flag only makes the next layer check its sums.
        count = tl.sum(tl.sum(((tl.abs(results) < _UNDERFLOW) & (results != 0)).to(tl.float32), 1))
        rare = tl.full((tile_images,), box_down * box_across // pool_size * block_n / _RARE, tl.float32)
        tl.store(out_stats + stats_at + _UNDERFLOWS, 1, count > rare)
    start = image * image_stride + row * row_stride + column * column_stride
    kept = (image < images) & (row < out_height) & (column < out_width)
    if residual is None:
        places = start[:, None] + out_channel[None, :] * channel_stride
        is_stored = kept[:, None] & (output < stored_outputs)[None, :]
        results = tl.where((output < outputs)[None, :], results, 0)
    else:
        # Transposed, the results are added in the layout of the store. Otherwise Triton would take the residual to
        # the tensor cores' layout and back, through shared memory, and spill registers.
        places = start[None, :] + out_channel[:, None] * channel_stride
        is_stored = kept[None, :] & (output < stored_outputs)[:, None]
        results = tl.load(residual + places, is_stored, 0).to(results.dtype) + tl.trans(results)
        results = activate(results, last_activation)
    _store_halves(out, None if is_fast else out_low, places, results, is_stored)
