# mypy: allow-untyped-decorators, allow-untyped-calls, allow-untyped-defs, allow-incomplete-defs
"""The tensor-core attention kernel, in the manner of FlashAttention.

Each array argument is followed by its strides: those of the three batch axes, and then that of its tokens. `middle` and
`inner` are the sizes of the last two batch axes.

Triton's blocks are powers of two, so a tile is a tuple of one or two pieces: a head of 80 channels is 64 and 16.
"""

import triton
import triton.language as tl

from tensight.algorithms.split_float_triton import inverse_scale, scale_for, split, triple_product

LOG2_E = tl.constexpr(1.4426950408889634)
_MINUS_INFINITY = tl.constexpr(float("-inf"))
_WEIGHT_SCALE = tl.constexpr(2.0**14)  # brings weights, which are at most 1, to the top of float16's range
# A split loses 2^-39 of the largest element that shares its scale. That starts to show where the largest possible term
# is this many times the greatest score, or the largest value this many times the result.
_SCORE_RANGE = tl.constexpr(2.0**13)
_VALUE_RANGE = tl.constexpr(2.0**18)
# A score whose terms are below this overflows neither alone nor with a mask added.
_LARGEST_TERM = tl.constexpr(2.0**90)
_HUGE_SCORE = tl.constexpr(2.0**24)  # from here on, consecutive float32s differ by more than 1


@triton.jit
def batch_index(number, middle, inner):
    return number // (middle * inner), number // inner % middle, number % inner


@triton.jit
def _channels(width: tl.constexpr):
    """The channel numbers of each piece, as a row."""
    last: tl.constexpr = width & -width
    pieces = [tl.arange(width - last, width)[None, :]]
    if last < width:
        pieces = [tl.arange(0, width - last)[None, :], pieces[0]]
    return pieces


@triton.jit
def _load_rows(array, pitch, rows, count, head: tl.constexpr, width: tl.constexpr, in_bounds: tl.constexpr):
    """Load a tile, padded with zeros. `in_bounds` promises that all its rows exist."""
    starts = array + rows[:, None] * pitch
    if in_bounds and head == width:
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
def _store_split(
    presplit, maximum, tile, width: tl.constexpr, key_block: tl.constexpr, is_fast: tl.constexpr
):
    halves, largest = _split_tile(tile)
    for piece in tl.static_range(len(tile)):
        addresses = presplit + tl.arange(0, key_block)[:, None] * width + _channels(width)[piece]
        tl.store(addresses, halves[piece][0])
        if not is_fast:
            tl.store(addresses + key_block * width, halves[piece][1])
    tl.store(maximum, largest)


@triton.jit
def split_keys_and_values(
    keys, k0, k1, k2, key_pitch, values, v0, v1, v2, value_pitch,
    presplit, p0, p1, p2, maxima, t0, t1, t2, middle, inner, num_keys,
    head: tl.constexpr, width: tl.constexpr, value_head: tl.constexpr, value_width: tl.constexpr,
    key_block: tl.constexpr, is_fast: tl.constexpr,
):  # fmt: skip
    """A program splits one tile of keys, and the same tile of values, into `presplit` and `maxima`."""
    tiles = tl.cdiv(num_keys, key_block)
    i, j, n = batch_index(tl.program_id(0) // tiles, middle, inner)
    number = tl.program_id(0) % tiles
    rows = number * key_block + tl.arange(0, key_block)
    key_tile = _load_rows(keys + i * k0 + j * k1 + n * k2, key_pitch, rows, num_keys, head, width, False)
    value_tile = _load_rows(
        values + i * v0 + j * v1 + n * v2, value_pitch, rows, num_keys, value_head, value_width, False
    )
    presplit += i * p0 + j * p1 + n * p2 + number * (2 * key_block * (width + value_width))
    maxima += i * t0 + j * t1 + n * t2 + 2 * number
    _store_split(presplit, maxima, key_tile, width, key_block, is_fast)
    _store_split(presplit + 2 * key_block * width, maxima + 1, value_tile, value_width, key_block, is_fast)


@triton.jit
def _load_split(array, width: tl.constexpr, key_block: tl.constexpr):
    """Load the high and low halves of a tile that `split_keys_and_values` stored. An unused load is dropped."""
    starts = array + tl.arange(0, key_block)[:, None] * width
    return [(tl.load(starts + at), tl.load(starts + key_block * width + at)) for at in _channels(width)]


@triton.constexpr_function
def _ptx_load(dtype):
    """The instruction, the kinds of register for its result and its address, and the result's dtype."""
    bits = dtype.primitive_bitwidth
    registers = {16: "=h,l", 64: "=l,l"}.get(bits, "=r,l")
    return f"ld.global.nc.u{bits} $0, [$1];", registers, dtype if bits > 8 else tl.int32


@triton.jit
def _load_directly(addresses):
    """Each thread loads the elements that it uses.

    `tl.load` would pass them through shared memory, which without vectors takes longer than both products.
    """
    load: tl.constexpr = _ptx_load(addresses.dtype.element_ty)
    return tl.inline_asm_elementwise(load[0], load[1], [addresses], load[2], is_pure=True, pack=1)


@triton.jit
def _load_mask(mask, pitch, stride, rows, columns, num_queries, num_keys, in_vectors: tl.constexpr):
    """A tile of the mask, or without a `pitch` its one row. Past its edges the values are arbitrary."""
    if pitch is None:
        tile = tl.load(mask + columns * stride, columns < num_keys, 0)[None, :]
    else:
        starts = mask + tl.minimum(rows, num_queries - 1)[:, None] * pitch
        if in_vectors:
            tile = tl.load(starts + columns[None, :], columns[None, :] < num_keys, 0)
        else:
            tile = _load_directly(starts + tl.minimum(columns, num_keys - 1)[None, :] * stride)
    return tile


@triton.jit
def _scores(query_tile, keys, is_split: tl.constexpr, is_fast: tl.constexpr):
    scores = None
    for piece in tl.static_range(len(query_tile)):
        if is_fast:
            scores = tl.dot(query_tile[piece][0], tl.trans(keys[piece][0]), scores)
        elif is_split:
            part = triple_product(*query_tile[piece], tl.trans(keys[piece][0]), tl.trans(keys[piece][1]))
            scores = part if piece == 0 else scores + part
        else:
            scores = tl.dot(query_tile[piece], tl.trans(keys[piece]), scores)
    return scores


@triton.jit
def _add_values(sums, correction, weights, values, value_max, is_split: tl.constexpr, is_fast: tl.constexpr):
    """The rescaled sums plus a tile's weighted values. If the tile is split, `value_max` is its largest magnitude."""
    new = []
    if is_split:
        high, low = split(weights * _WEIGHT_SCALE)
    for piece in tl.static_range(len(sums)):
        if is_split:
            part = tl.dot(high, values[piece][0]) if is_fast else triple_product(high, low, *values[piece])
            new += [sums[piece] * correction[:, None] + part * inverse_scale(scale_for(value_max))]
        else:
            new += [tl.dot(weights.to(values[piece].dtype), values[piece], sums[piece] * correction[:, None])]
    return new


@triton.jit
def attention_tensor_cores(
    out, o0, o1, o2, out_pitch,
    queries, q0, q1, q2, query_pitch,
    keys, k0, k1, k2, key_pitch,
    values, v0, v1, v2, value_pitch,
    mask, m0, m1, m2, mask_pitch, mask_stride,
    flags, f0, f1, f2,
    presplit, p0, p1, p2,
    maxima, t0, t1, t2,
    middle, inner, num_queries, num_keys, scale,
    head: tl.constexpr, width: tl.constexpr, value_head: tl.constexpr, value_width: tl.constexpr,
    causal: tl.constexpr, additive: tl.constexpr, is_split: tl.constexpr, sign: tl.constexpr,
    query_block: tl.constexpr, key_block: tl.constexpr, single_tile: tl.constexpr, use_tma: tl.constexpr,
    is_fast: tl.constexpr, mask_in_vectors: tl.constexpr,
):  # fmt: skip
    """A program takes a block of one head's queries through all its keys.

    `scale` is the scale's magnitude, and `sign` its sign. `is_split` means float32, as pairs of float16. Each query and
    each tile of keys or values then has a scale of its own, which costs nothing because every tile's product is added
    outside the tensor cores anyway. `flags` gets 1 for each query that the fallback must recompute. If it `is_fast`,
    only the high halves are multiplied.
    """
    blocks = tl.cdiv(num_queries, query_block)
    i, j, n = batch_index(tl.program_id(0) // blocks, middle, inner)
    # The last blocks go first, because under a causal mask they take longest.
    first = (blocks - 1 - tl.program_id(0) % blocks) * query_block
    rows = first + tl.arange(0, query_block)
    query_tile = _load_rows(
        queries + i * q0 + j * q1 + n * q2, query_pitch, rows, num_queries, head, width, False
    )
    if sign != 1:
        query_tile = [(piece * sign).to(piece.dtype) for piece in query_tile]
    keys += i * k0 + j * k1 + n * k2
    values += i * v0 + j * v1 + n * v2
    if single_tile:  # all three loads are then in flight together
        key_tile = _load_rows(keys, key_pitch, tl.arange(0, key_block), num_keys, head, width, False)
        value_tile = _load_rows(
            values, value_pitch, tl.arange(0, key_block), num_keys, value_head, value_width, False
        )
    if use_tma:
        key_descriptor = tl.make_tensor_descriptor(
            keys, [num_keys.to(tl.int32), head], [key_pitch, 1], [key_block, width]
        )
        value_descriptor = tl.make_tensor_descriptor(
            values, [num_keys.to(tl.int32), value_head], [value_pitch, 1], [key_block, value_width]
        )
    if presplit is not None:
        presplit += i * p0 + j * p1 + n * p2
        maxima += i * t0 + j * t1 + n * t2
        next_key_max, next_value_max = tl.load(maxima), tl.load(maxima + 1)
    # Scores are multiplied by log2(e), for exp2: here, or after the mask if one is added to them.
    factor = (scale if sign != 0 else 1.0) * (1.0 if additive else LOG2_E)
    # The next power of two above the factor.
    exact_factor = ((tl.cast(factor, tl.float32).to(tl.int32, bitcast=True) >> 23) + 1 << 23).to(
        tl.float32, bitcast=True
    )
    huge_from = _HUGE_SCORE / factor
    if is_split:
        query_largest = _largest(query_tile, 1)
        query_tile = [split(piece * scale_for(query_largest)[:, None]) for piece in query_tile]
        query_factor = inverse_scale(scale_for(query_largest)) * factor
    running_max = tl.full((query_block,), _MINUS_INFINITY, tl.float32)
    total = tl.zeros((query_block,), tl.float32)
    sums = [tl.zeros((query_block, at.shape[1]), tl.float32) for at in _channels(value_width)]
    largest_key, largest_value = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    stop = tl.minimum(num_keys, first + query_block) if causal else num_keys
    interior_stop = (tl.minimum(num_keys, first) if causal else num_keys) // key_block * key_block
    # First the interior tiles, in which every key exists and is visible; then those on the edge, which need a test.
    for edge in tl.static_range(1 if single_tile else 0, 2):
        for start in range(
            0 if single_tile or not edge else interior_stop,
            1 if single_tile else stop if edge else interior_stop,
            key_block,
        ):
            columns = start + tl.arange(0, key_block)
            if presplit is not None:
                halves = presplit + start * (2 * (width + value_width))
                key_halves = _load_split(halves, width, key_block)
                value_halves = _load_split(halves + 2 * key_block * width, value_width, key_block)
                # The maxima are loaded one iteration ahead, to hide their latency.
                key_max, value_max = next_key_max, next_value_max
                next_maxima = maxima + tl.minimum(start + key_block, num_keys - 1) // key_block * 2
                next_key_max, next_value_max = tl.load(next_maxima), tl.load(next_maxima + 1)
            elif use_tma:
                corner = [tl.cast(start, tl.int32), 0]
                key_tile, value_tile = [key_descriptor.load(corner)], [value_descriptor.load(corner)]
            elif not single_tile:
                key_tile = _load_rows(keys, key_pitch, columns, num_keys, head, width, edge == 0)
                value_tile = _load_rows(
                    values, value_pitch, columns, num_keys, value_head, value_width, edge == 0
                )
            if is_split and presplit is None:
                key_halves, key_max = _split_tile(key_tile)
            scores = _scores(query_tile, key_halves if is_split else key_tile, is_split, is_fast)
            if is_split:
                largest_key = tl.maximum(largest_key, key_max)
                # Keep the factor above zero: a masked score of minus infinity, times zero, would be NaN.
                row_factor = tl.maximum(query_factor * inverse_scale(scale_for(key_max)), 2.0**-126)
            else:
                row_factor = tl.full((query_block,), factor, tl.float32)
            if mask is not None and queries.dtype.element_ty == tl.bfloat16:
                # A score that could overflow becomes NaN, or it might pass for masked out.
                scores += scores * (row_factor[:, None] * (2.0**128 / _LARGEST_TERM)) * 0.0
            # Without a mask to add, the scores are scaled later, in the multiply-add that subtracts their maximum.
            if additive:
                scores, row_factor = scores * row_factor[:, None], tl.full((query_block,), 1.0, tl.float32)
            if mask is not None:
                given = _load_mask(
                    mask + i * m0 + j * m1 + n * m2, mask_pitch, mask_stride, rows, columns, num_queries, num_keys,
                    mask_in_vectors,
                )  # fmt: skip
                if additive:
                    scores = tl.where(
                        given == _MINUS_INFINITY, _MINUS_INFINITY, scores + given.to(tl.float32)
                    )
                else:
                    scores = tl.where(given != 0, scores, _MINUS_INFINITY)
            if edge:
                limit = tl.minimum(rows + 1, num_keys)[:, None] if causal else num_keys
                scores = tl.where(columns[None, :] < limit, scores, _MINUS_INFINITY)
            tile_max = tl.max(scores, 1)
            if not is_split and not additive:
                # The multiply-add below leaves the greatest score with the rounding error of `tile_max * row_factor`,
                # which for a huge score overflows its weight. A power of two has no such error, and picks the same key.
                row_factor = tl.where(tl.abs(tile_max) > huge_from, exact_factor, row_factor)
            new_max = tl.maximum(running_max, tile_max * row_factor)
            offset = tl.where(new_max == _MINUS_INFINITY, 0.0, new_max)
            weights = tl.exp2(
                (scores * row_factor[:, None] - offset[:, None]) * (LOG2_E if additive else 1.0)
            )
            correction = tl.exp2((running_max - offset) * (LOG2_E if additive else 1.0))
            running_max, total = new_max, total * correction + tl.sum(weights, 1)
            if is_split:
                if presplit is None:
                    value_halves, value_max = _split_tile(value_tile)
                largest_value = tl.maximum(largest_value, value_max)
                sums = _add_values(sums, correction, weights, value_halves, value_max, True, is_fast)
            else:
                sums = _add_values(sums, correction, weights, value_tile, None, False, False)
    normaliser = tl.where(total == 0, 0.0, (1 / _WEIGHT_SCALE if is_split else 1.0) / total)
    out += i * o0 + j * o1 + n * o2 + rows[:, None] * out_pitch
    # Each row's greatest magnitude, compared as bits so that NaN counts as the greatest.
    bits = tl.zeros((query_block,), tl.int32)
    for piece in tl.static_range(len(sums)):
        result, channels = sums[piece] * normaliser[:, None], _channels(value_width)[piece]
        tl.store(out + channels, result, (rows[:, None] < num_queries) & (channels < value_head))
        bits = tl.maximum(bits, tl.max(result.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1))
    if flags is not None:
        result_max = bits.to(tl.float32, bitcast=True)
        is_accurate = result_max < -_MINUS_INFINITY
        # Without a mask every query has a key, so a total of zero means that all its scores overflowed.
        if mask is None:
            is_accurate &= total != 0
        if is_split:
            is_accurate &= query_largest * largest_key * factor < _LARGEST_TERM
            is_accurate &= query_largest * largest_key * factor <= _SCORE_RANGE * tl.maximum(
                tl.abs(running_max), 1.0
            )
            is_accurate &= query_largest + largest_key < -_MINUS_INFINITY
            is_accurate &= (running_max == _MINUS_INFINITY) | (
                largest_value * (stop / total + 1) <= _VALUE_RANGE * result_max
            )
        tl.store(flags + i * f0 + j * f1 + n * f2 + rows, (~is_accurate).to(tl.int32), rows < num_queries)
