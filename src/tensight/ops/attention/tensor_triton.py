# mypy: allow-untyped-decorators, allow-untyped-calls, allow-untyped-defs, allow-incomplete-defs
"""The tensor-core attention kernel. Each array comes with its strides: three of the batch, then its tokens'."""

import triton
import triton.language as tl

from tensight.ops.tensor_triton import inverse_scale, scale_for, split, triple_product

_LOG2_E = tl.constexpr(1.4426950408889634)
_NOTHING = tl.constexpr(float("-inf"))
_WEIGHT_SCALE = tl.constexpr(2.0**14)
# A split loses 2^-39 of the largest that shares its scale. These are the ratios at which that starts to show.
_SCORE_RANGE = tl.constexpr(2.0**13)
_VALUE_RANGE = tl.constexpr(2.0**18)


@triton.jit
def _levels(number, middle, inner):
    return number // (middle * inner), number // inner % middle, number % inner


@triton.jit
def _rows(array, pitch, rows, count, head: tl.constexpr, width: tl.constexpr, whole: tl.constexpr):
    channels = tl.arange(0, width)[None, :]
    places = array + rows[:, None] * pitch + channels
    if whole and head == width:
        tile = tl.load(places)
    else:
        tile = tl.load(places, (rows[:, None] < count) & (channels < head), 0.0)
    return tile


@triton.jit
def _split_tile(tile):
    largest = tl.max(tl.abs(tile))
    high, low = split(tile * scale_for(largest))
    return high, low, largest


@triton.jit
def _store_split(planes, top, tile, width: tl.constexpr, across: tl.constexpr):
    high, low, largest = _split_tile(tile)
    places = planes + tl.arange(0, across)[:, None] * width + tl.arange(0, width)
    tl.store(places, high)
    tl.store(places + across * width, low)
    tl.store(top, largest)


@triton.jit
def split_tiles(
    keys, k0, k1, k2, key_pitch, values, v0, v1, v2, value_pitch,
    planes, p0, p1, p2, tops, t0, t1, t2, middle, inner, length,
    head: tl.constexpr, width: tl.constexpr, value_head: tl.constexpr, value_width: tl.constexpr,
    across: tl.constexpr,
):  # fmt: skip
    """A program takes a tile of keys and the same of values."""
    tiles = tl.cdiv(length, across)
    i, j, n = _levels(tl.program_id(0) // tiles, middle, inner)
    number = tl.program_id(0) % tiles
    rows = number * across + tl.arange(0, across)
    key_tile = _rows(keys + i * k0 + j * k1 + n * k2, key_pitch, rows, length, head, width, False)
    value_tile = _rows(
        values + i * v0 + j * v1 + n * v2, value_pitch, rows, length, value_head, value_width, False
    )
    planes += i * p0 + j * p1 + n * p2 + number * (2 * across * (width + value_width))
    tops += i * t0 + j * t1 + n * t2 + 2 * number
    _store_split(planes, tops, key_tile, width, across)
    _store_split(planes + 2 * across * width, tops + 1, value_tile, value_width, across)


@triton.jit
def _planes(array, width: tl.constexpr, across: tl.constexpr):
    """A tile that `split_tiles` made."""
    places = array + tl.arange(0, across)[:, None] * width + tl.arange(0, width)
    return tl.load(places), tl.load(places + across * width)


@triton.jit
def attend(
    out, o0, o1, o2, out_pitch,
    queries, q0, q1, q2, query_pitch,
    keys, k0, k1, k2, key_pitch,
    values, v0, v1, v2, value_pitch,
    mask, m0, m1, m2, mask_pitch, mask_stride,
    doubts, d0, d1, d2,
    planes, p0, p1, p2,
    tops, t0, t1, t2,
    middle, inner, count, length, scale,
    head: tl.constexpr, width: tl.constexpr, value_head: tl.constexpr, value_width: tl.constexpr,
    causal: tl.constexpr, additive: tl.constexpr, is_split: tl.constexpr, sign: tl.constexpr,
    down: tl.constexpr, across: tl.constexpr, single: tl.constexpr,
):  # fmt: skip
    """A program takes a block of one head's queries through all its keys. `scale` is not negative.

    In float32, each query and each tile of keys or values has a scale of its own, which costs nothing because
    every tile's product is added outside the tensor cores anyway.
    """
    blocks = tl.cdiv(count, down)
    i, j, n = _levels(tl.program_id(0) // blocks, middle, inner)
    first = (blocks - 1 - tl.program_id(0) % blocks) * down  # under a causal mask the last take longest
    rows = first + tl.arange(0, down)
    own = _rows(queries + i * q0 + j * q1 + n * q2, query_pitch, rows, count, head, width, False)
    if sign != 1:
        own = (own * sign).to(own.dtype)
    keys += i * k0 + j * k1 + n * k2
    values += i * v0 + j * v1 + n * v2
    if single:  # all three loads are then in flight together
        key_tile = _rows(keys, key_pitch, tl.arange(0, across), length, head, width, False)
        value_tile = _rows(values, value_pitch, tl.arange(0, across), length, value_head, value_width, False)
    if planes is not None:
        planes += i * p0 + j * p1 + n * p2
        tops += i * t0 + j * t1 + n * t2
        next_key_size, next_value_size = tl.load(tops), tl.load(tops + 1)
    # Scores are kept in powers of two, unless a mask is added to them.
    factor = (scale if sign != 0 else 1.0) * (1.0 if additive else _LOG2_E)
    if is_split:
        own_largest = tl.max(tl.abs(own), 1)
        own_high, own_low = split(own * scale_for(own_largest)[:, None])
        own_factor = inverse_scale(scale_for(own_largest)) * factor
    top, total = tl.full((down,), _NOTHING, tl.float32), tl.zeros((down,), tl.float32)
    sums = tl.zeros((down, value_width), tl.float32)
    largest_key, largest_value = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    stop = tl.minimum(length, first + down) if causal else length
    clear = (tl.minimum(length, first) if causal else length) // across * across
    for edge in tl.static_range(1 if single else 0, 2):  # first the tiles that need no test of position
        for start in range(
            0 if single or not edge else clear, 1 if single else stop if edge else clear, across
        ):
            columns = start + tl.arange(0, across)
            if planes is not None:
                halves = planes + start * (2 * (width + value_width))
                key_high, key_low = _planes(halves, width, across)
                value_high, value_low = _planes(halves + 2 * across * width, value_width, across)
                # Loaded a turn ahead, to hide the wait.
                key_size, value_size = next_key_size, next_value_size
                sizes = tops + tl.minimum(start + across, length - 1) // across * 2
                next_key_size, next_value_size = tl.load(sizes), tl.load(sizes + 1)
            elif not single:
                key_tile = _rows(keys, key_pitch, columns, length, head, width, edge == 0)
                value_tile = _rows(values, value_pitch, columns, length, value_head, value_width, edge == 0)
            if is_split:
                if planes is None:
                    key_high, key_low, key_size = _split_tile(key_tile)
                largest_key = tl.maximum(largest_key, key_size)
                scores = triple_product(own_high, own_low, tl.trans(key_high), tl.trans(key_low))
                # Never zero, which would make NaN of a score that is masked out.
                late = tl.maximum(own_factor * inverse_scale(scale_for(key_size)), 2.0**-126)
            else:
                scores, late = tl.dot(own, tl.trans(key_tile)), tl.full((down,), factor, tl.float32)
            if additive:  # otherwise, scores are scaled as their level is subtracted
                scores, late = scores * late[:, None], tl.full((down,), 1.0, tl.float32)
            if mask is not None:
                places = (
                    mask
                    + i * m0
                    + j * m1
                    + n * m2
                    + rows[:, None] * mask_pitch
                    + columns[None, :] * mask_stride
                )
                given = tl.load(places, (rows < count)[:, None] & (columns < length)[None, :], 0)
                if additive:
                    scores = tl.where(given == _NOTHING, _NOTHING, scores + given.to(tl.float32))
                else:
                    scores = tl.where(given != 0, scores, _NOTHING)
            if edge:
                limit = tl.minimum(rows + 1, length)[:, None] if causal else length
                scores = tl.where(columns[None, :] < limit, scores, _NOTHING)
            new_top = tl.maximum(top, tl.max(scores, 1) * late)
            level = tl.where(new_top == _NOTHING, 0.0, new_top)
            weights = tl.exp2((scores * late[:, None] - level[:, None]) * (_LOG2_E if additive else 1.0))
            fade = tl.exp2((top - level) * (_LOG2_E if additive else 1.0))
            top, total = new_top, total * fade + tl.sum(weights, 1)
            if is_split:
                if planes is None:
                    value_high, value_low, value_size = _split_tile(value_tile)
                largest_value = tl.maximum(largest_value, value_size)
                weights_high, weights_low = split(weights * _WEIGHT_SCALE)
                part = triple_product(weights_high, weights_low, value_high, value_low)
                sums = sums * fade[:, None] + part * inverse_scale(scale_for(value_size))
            else:
                sums = tl.dot(weights.to(value_tile.dtype), value_tile, sums * fade[:, None])
    result = sums * tl.where(total == 0, 0.0, (1 / _WEIGHT_SCALE if is_split else 1.0) / total)[:, None]
    channels = tl.arange(0, value_width)[None, :]
    out += i * o0 + j * o1 + n * o2 + rows[:, None] * out_pitch + channels
    tl.store(out, result, (rows[:, None] < count) & (channels < value_head))
    if doubts is not None:
        # As bits, by which NaN is the greatest.
        size = tl.max(result.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1).to(tl.float32, bitcast=True)
        sure = size < -_NOTHING
        if is_split:
            sure &= own_largest * largest_key * factor <= _SCORE_RANGE * tl.maximum(tl.abs(top), 1.0)
            sure &= own_largest + largest_key < -_NOTHING
            sure &= (top == _NOTHING) | (largest_value * (stop / total + 1) <= _VALUE_RANGE * size)
        tl.store(doubts + i * d0 + j * d1 + n * d2 + rows, (~sure).to(tl.int32), rows < count)
