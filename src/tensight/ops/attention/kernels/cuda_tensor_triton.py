# mypy: allow-untyped-decorators, allow-untyped-calls, allow-untyped-defs, allow-incomplete-defs
"""The tensor-core attention kernel. Each array comes with its strides: three of the batch, then its tokens'.

Triton's blocks are powers of two, so a tile is a tuple of one or two pieces: a head of 80 channels is 64 and 16.
"""

import triton
import triton.language as tl

from tensight.algorithms.split_float_triton import inverse_scale, scale_for, split, triple_product

_LOG2_E = tl.constexpr(1.4426950408889634)
_NOTHING = tl.constexpr(float("-inf"))
_WEIGHT_SCALE = tl.constexpr(2.0**14)
# A split loses 2^-39 of the largest that shares its scale. These are the ratios at which that starts to show.
_SCORE_RANGE = tl.constexpr(2.0**13)
_VALUE_RANGE = tl.constexpr(2.0**18)
_LARGEST_TERM = tl.constexpr(2.0**90)  # of a score that overflows neither alone nor with a mask
_COARSE = tl.constexpr(2.0**24)  # from here on, neighbouring scores differ by more than 1


@triton.jit
def _levels(number, middle, inner):
    return number // (middle * inner), number // inner % middle, number % inner


@triton.jit
def _channels(width: tl.constexpr):
    """Those of each piece, as a row."""
    last: tl.constexpr = width & -width
    pieces = [tl.arange(width - last, width)[None, :]]
    if last < width:
        pieces = [tl.arange(0, width - last)[None, :], pieces[0]]
    return pieces


@triton.jit
def _rows(array, pitch, rows, count, head: tl.constexpr, width: tl.constexpr, whole: tl.constexpr):
    starts = array + rows[:, None] * pitch
    if whole and head == width:
        tile = [tl.load(starts + at) for at in _channels(width)]
    else:
        tile = [tl.load(starts + at, (rows[:, None] < count) & (at < head), 0.0) for at in _channels(width)]
    return tile


@triton.jit
def _largest(tile, axis: tl.constexpr):
    largest = tl.max(tl.abs(tile[0]), axis)
    if len(tile) > 1:
        largest = tl.maximum(largest, tl.max(tl.abs(tile[1]), axis))
    return largest


@triton.jit
def _split_tile(tile):
    """Each piece's high and low halves, and the largest magnitude."""
    largest = _largest(tile, None)
    return [split(piece * scale_for(largest)) for piece in tile], largest


@triton.jit
def _store_split(planes, top, tile, width: tl.constexpr, across: tl.constexpr):
    halves, largest = _split_tile(tile)
    for piece in tl.static_range(len(tile)):
        places = planes + tl.arange(0, across)[:, None] * width + _channels(width)[piece]
        tl.store(places, halves[piece][0])
        tl.store(places + across * width, halves[piece][1])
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
    starts = array + tl.arange(0, across)[:, None] * width
    return [(tl.load(starts + at), tl.load(starts + across * width + at)) for at in _channels(width)]


@triton.jit
def _scores(own, keys, is_split: tl.constexpr):
    scores = None
    for piece in tl.static_range(len(own)):
        if is_split:
            part = triple_product(*own[piece], tl.trans(keys[piece][0]), tl.trans(keys[piece][1]))
            scores = part if piece == 0 else scores + part
        else:
            scores = tl.dot(own[piece], tl.trans(keys[piece]), scores)
    return scores


@triton.jit
def _gathered(sums, fade, weights, values, size, is_split: tl.constexpr):
    """The sums, with a tile of values added. If that is split, `size` is its largest magnitude."""
    new = []
    if is_split:
        high, low = split(weights * _WEIGHT_SCALE)
    for piece in tl.static_range(len(sums)):
        if is_split:
            part = triple_product(high, low, *values[piece])
            new += [sums[piece] * fade[:, None] + part * inverse_scale(scale_for(size))]
        else:
            new += [tl.dot(weights.to(values[piece].dtype), values[piece], sums[piece] * fade[:, None])]
    return new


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
    down: tl.constexpr, across: tl.constexpr, single: tl.constexpr, described: tl.constexpr,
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
        own = [(piece * sign).to(piece.dtype) for piece in own]
    keys += i * k0 + j * k1 + n * k2
    values += i * v0 + j * v1 + n * v2
    if single:  # all three loads are then in flight together
        key_tile = _rows(keys, key_pitch, tl.arange(0, across), length, head, width, False)
        value_tile = _rows(values, value_pitch, tl.arange(0, across), length, value_head, value_width, False)
    if described:
        key_matrix = tl.make_tensor_descriptor(
            keys, [length.to(tl.int32), head], [key_pitch, 1], [across, width]
        )
        value_matrix = tl.make_tensor_descriptor(
            values, [length.to(tl.int32), value_head], [value_pitch, 1], [across, value_width]
        )
    if planes is not None:
        planes += i * p0 + j * p1 + n * p2
        tops += i * t0 + j * t1 + n * t2
        next_key_size, next_value_size = tl.load(tops), tl.load(tops + 1)
    # Scores are kept in powers of two, unless a mask is added to them.
    factor = (scale if sign != 0 else 1.0) * (1.0 if additive else _LOG2_E)
    exact_factor = ((tl.cast(factor, tl.float32).to(tl.int32, bitcast=True) >> 23) + 1 << 23).to(
        tl.float32, bitcast=True
    )
    coarse_from = _COARSE / factor
    if is_split:
        own_largest = _largest(own, 1)
        own = [split(piece * scale_for(own_largest)[:, None]) for piece in own]
        own_factor = inverse_scale(scale_for(own_largest)) * factor
    top, total = tl.full((down,), _NOTHING, tl.float32), tl.zeros((down,), tl.float32)
    sums = [tl.zeros((down, at.shape[1]), tl.float32) for at in _channels(value_width)]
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
                key_halves = _planes(halves, width, across)
                value_halves = _planes(halves + 2 * across * width, value_width, across)
                # Loaded a turn ahead, to hide the wait.
                key_size, value_size = next_key_size, next_value_size
                sizes = tops + tl.minimum(start + across, length - 1) // across * 2
                next_key_size, next_value_size = tl.load(sizes), tl.load(sizes + 1)
            elif described:
                corner = [tl.cast(start, tl.int32), 0]
                key_tile, value_tile = [key_matrix.load(corner)], [value_matrix.load(corner)]
            elif not single:
                key_tile = _rows(keys, key_pitch, columns, length, head, width, edge == 0)
                value_tile = _rows(values, value_pitch, columns, length, value_head, value_width, edge == 0)
            if is_split and planes is None:
                key_halves, key_size = _split_tile(key_tile)
            scores = _scores(own, key_halves if is_split else key_tile, is_split)
            if is_split:
                largest_key = tl.maximum(largest_key, key_size)
                # Never zero, which would make NaN of a score that is masked out.
                late = tl.maximum(own_factor * inverse_scale(scale_for(key_size)), 2.0**-126)
            else:
                late = tl.full((down,), factor, tl.float32)
            if mask is not None and queries.dtype.element_ty == tl.bfloat16:
                # A score that could overflow becomes NaN, or it might pass for masked out.
                scores += scores * (late[:, None] * (2.0**128 / _LARGEST_TERM)) * 0.0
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
            peak = tl.max(scores, 1)
            if not is_split and not additive:
                # The multiply-add below leaves the greatest score with the rounding error of `peak * late`, which
                # for a huge one overflows a weight. A power of two has no such error, and picks the same key.
                late = tl.where(tl.abs(peak) > coarse_from, exact_factor, late)
            new_top = tl.maximum(top, peak * late)
            level = tl.where(new_top == _NOTHING, 0.0, new_top)
            weights = tl.exp2((scores * late[:, None] - level[:, None]) * (_LOG2_E if additive else 1.0))
            fade = tl.exp2((top - level) * (_LOG2_E if additive else 1.0))
            top, total = new_top, total * fade + tl.sum(weights, 1)
            if is_split:
                if planes is None:
                    value_halves, value_size = _split_tile(value_tile)
                largest_value = tl.maximum(largest_value, value_size)
                sums = _gathered(sums, fade, weights, value_halves, value_size, True)
            else:
                sums = _gathered(sums, fade, weights, value_tile, None, False)
    share = tl.where(total == 0, 0.0, (1 / _WEIGHT_SCALE if is_split else 1.0) / total)
    out += i * o0 + j * o1 + n * o2 + rows[:, None] * out_pitch
    bits = tl.zeros((down,), tl.int32)  # of each row's greatest magnitude, by which NaN is the greatest
    for piece in tl.static_range(len(sums)):
        result, channels = sums[piece] * share[:, None], _channels(value_width)[piece]
        tl.store(out + channels, result, (rows[:, None] < count) & (channels < value_head))
        bits = tl.maximum(bits, tl.max(result.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1))
    if doubts is not None:
        size = bits.to(tl.float32, bitcast=True)
        sure = size < -_NOTHING
        if mask is None:  # every query has a key, so all its scores overflowed
            sure &= total != 0
        if is_split:
            sure &= own_largest * largest_key * factor < _LARGEST_TERM
            sure &= own_largest * largest_key * factor <= _SCORE_RANGE * tl.maximum(tl.abs(top), 1.0)
            sure &= own_largest + largest_key < -_NOTHING
            sure &= (top == _NOTHING) | (largest_value * (stop / total + 1) <= _VALUE_RANGE * size)
        tl.store(doubts + i * d0 + j * d1 + n * d2 + rows, (~sure).to(tl.int32), rows < count)
