"""Products and attention in 16-bit integers, for x86, whose `pmaddwd` does twice the products of a float32 FMA.

Each vector is scaled to one length and rounded, so no dot product can overflow 32 bits. The error is about 1e-5 of the
product of the two lengths, which is no more than float16's. An int32 word holds a vector's elements n and n + half.
"""

import math
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.array import Array, empty, launch
from tensight.graph import primitive
from tensight.kernel.math.basic import polynomial

INPUT_MULTIPLE = 32
"""A vector's length must be a multiple of this, so that its words fill the widest registers."""
_LENGTH = 32700.0
_VECTORS = 2  # of lanes, in a panel
_ROWS = 4  # that meet a panel in registers
_ROW_BLOCK = 48  # rows that a subgroup takes through all the panels
_KEY_BLOCK = 64
# A softmax weight of 1. A block of those, times a vector of `_LENGTH`, is still below 2^31.
_WEIGHT_UNIT = 8192.0
_ROUNDER = 1.5 * 2**23  # adding it to a small float leaves the nearest integer in the low bits
_LOWEST = -1e30
# Fits 2^x within 4e-6 of it, for x from -1/2 to 1/2.
_EXP2 = (0.99999926, 0.69312182, 0.24024745, 0.05591786, 0.00957010)


class Packed(NamedTuple):
    """Vectors in panels. Within a panel, the vectors' first words come first, then their second words, and so on."""

    words: Any
    """(sets, panels, words of a vector, vectors in a panel)."""
    scales: Any
    """(sets, vectors): what each was divided by. Like `words`, it repeats the last vector to fill the last panel."""


def _word(low: k.Value, high: k.Value) -> k.Value:
    return (low + _ROUNDER).bits(k.i32) & 0xFFFF | (high + _ROUNDER).bits(k.i32) << 16


def _scale(squares: k.Value) -> k.Value:
    return k.sqrt(k.maximum(squares, 1e-24)) * (1 / _LENGTH)


@k.kernel(subgroup=True)
def _pack_int16(
    out: Packed,
    x: k.Ref,
    strides: tuple[k.Value, ...],
    count: k.Value,
    capacity: k.Value,
    *,
    words: int,
    panel: int,
) -> None:
    (lane, number), lanes, squares = k.position(), k.target().lanes, k.var(0.0)
    start = number // capacity * strides[0] + k.minimum(number % capacity, count - 1) * strides[1] + lane
    for first in k.loop(0, words, lanes):
        low, high = x[start + first], x[start + words + first]
        squares.set(squares + (low * low + high * high))
    scale = _scale(k.subgroup.sum(squares.get()))
    factor, target = 1.0 / scale, number // panel * (panel * words) + number % panel + lane * panel
    for first in k.loop(0, words, lanes):
        out.words[target + first * panel] = _word(
            x[start + first] * factor, x[start + words + first] * factor
        )
    with k.subgroup.once():
        out.scales[number] = scale


def _packed(x: Array, panel: int, multiple: int) -> Packed:
    """(sets, vectors, channels), with the vectors padded to a `multiple`. The channels are contiguous."""
    (sets, count, channels), capacity = x.shape, -(-x.shape[1] // multiple) * multiple
    words = int(channels) // 2
    out = Packed(
        empty((sets, capacity // panel, words, panel), k.i32, x.device),
        empty((sets, capacity), k.f32, x.device),
    )
    launch(_pack_int16, sets * capacity, out, x, x.strides[:2], count, capacity, words=words, panel=panel)
    return out


@primitive
def as_panels(matrix: Array) -> Packed:
    """An (outputs, inputs) matrix, for `dense`."""
    width = _VECTORS * matrix.device.target.lanes
    return _packed(matrix[None], width, width)


def _tile(panel: k.Ref, rows: k.Ref, words: int, pitch: int, step: int) -> list[list[k.Value]]:
    """The dot products of `_ROWS` rows with a panel. The rows are `pitch` apart, and a row's words `step` apart."""
    lane, lanes = k.position()[0], k.target().lanes
    totals = [[k.var(0, k.i32) for _ in range(_VECTORS)] for _ in range(_ROWS)]
    for first in k.loop(0, words, 4):
        for word in range(4):
            columns = [
                panel[first * (_VECTORS * lanes) + ((word * _VECTORS + n) * lanes) + lane]
                for n in range(_VECTORS)
            ]
            for row, sums in enumerate(totals):
                value = rows[first * step + (word * step + row * pitch)]
                for total, column in zip(sums, columns, strict=True):
                    total.set(total + k.pair_dot(value, column))
    return [[total.to(k.f32) for total in sums] for sums in totals]


@k.kernel(subgroup=True, is_long=True)
def _dense_int16(
    out: k.Ref, x: Packed, matrix: Packed, bias: k.Ref | None, residual: k.Ref | None, count: k.Value,
    outputs: k.Value, *, words: int,
) -> None:  # fmt: skip
    """A subgroup takes a block of rows through every panel, which stays in the L1 cache meanwhile."""
    (lane, block), lanes = k.position(), k.target().lanes

    def store(product: k.Value, row: k.Value, column: k.Value) -> None:
        value = product * (matrix.scales[column] * x.scales[row])
        value, at = value if bias is None else value + bias[column], row * outputs + column
        out[at] = value if residual is None else value + residual[at]

    for left in k.loop(0, outputs, _VECTORS * lanes):
        for top in k.loop(block * _ROW_BLOCK, k.minimum((block + 1) * _ROW_BLOCK, count), _ROWS):
            tile = _tile(matrix.words.shifted(left * words), x.words.shifted(top * words), words, words, 1)
            cells = [
                (tile[row][n], top + row, left + n * lanes + lane)
                for row in range(_ROWS)
                for n in range(_VECTORS)
            ]
            with k.if_((top + _ROWS <= count) & (left + _VECTORS * lanes <= outputs)):
                for cell in cells:
                    store(*cell)
            with k.else_():
                for product, row, column in cells:
                    with k.if_((row < count) & (column < outputs)):
                        store(product, row, column)


@primitive
def dense(x: Array, matrix: Packed, outputs: int, bias: Array | None, residual: Array | None) -> Array:
    """`x @ matrix.T + bias + residual`, for (rows, inputs) floats."""
    count, out = x.shape[0], empty((x.shape[0], outputs), k.f32, x.device)
    rows, words = _packed(x[None], 1, _ROWS), int(x.shape[1]) // 2
    launch(
        _dense_int16, -(-count // _ROW_BLOCK), out, rows, matrix, bias, residual, count, outputs, words=words
    )
    return out


@k.kernel()
def _pack_values_int16(out: Packed, x: k.Ref, pitch: k.Value, count: k.Value, channels: k.Value) -> None:
    """A thread packs one channel of a block of keys' values, as one vector."""
    (channel, block), half, squares = k.position(), _KEY_BLOCK // 2, k.var(0.0)

    def value(key: k.Value) -> k.Value:
        return x[k.minimum(block * _KEY_BLOCK + key, count - 1) * pitch + channel]

    for key in k.loop(0, _KEY_BLOCK):
        squares.set(squares + value(key) * value(key))
    out.scales[block * channels + channel] = scale = _scale(squares.get())
    factor = 1.0 / scale
    for key in k.loop(0, half):
        out.words[(block * half + key) * channels + channel] = _word(
            value(key) * factor, value(key + half) * factor
        )


def _exp2(x: k.Value, unit: float) -> k.Value:
    """`unit` times 2^x, for x up to 0."""
    x = k.maximum(x, -64.0)
    shifted = x + _ROUNDER
    fraction = polynomial(x - (k.optimization_barrier(shifted) - _ROUNDER), [unit * term for term in _EXP2])
    return (fraction.bits(k.i32) + (shifted.bits(k.i32) << 23)).bits(k.f32)


@k.kernel(subgroup=True, is_long=True)
def _attention_int16(
    out: k.Ref, queries: Packed, keys: Packed, values: Packed, num_queries: k.Value, num_keys: k.Value,
    *, heads: int, head: int,
) -> None:  # fmt: skip
    """A subgroup takes a panel of one head's queries through all the keys, with a query in each lane.

    A block's weights are relative to its own greatest score, so that they use the integers' whole range.
    """
    (lane, number), lanes, half = k.position(), k.target().lanes, _KEY_BLOCK // 2
    width, words, vectors = _VECTORS * lanes, head // 2, range(_VECTORS)
    panels, capacity = (
        (num_queries + width - 1) // width,
        (num_keys + _KEY_BLOCK - 1) // _KEY_BLOCK * _KEY_BLOCK,
    )
    own_head, first_query = number // panels, number % panels * width
    factors = [
        queries.scales[number * width + n * lanes + lane] * (math.log2(math.e) / math.sqrt(head))
        for n in vectors
    ]
    scores, weights = k.shared(_KEY_BLOCK * width, k.f32), k.shared(half * width, k.i32)
    sums = k.shared(head * width, k.f32)
    highest, totals = [k.var(_LOWEST) for _ in vectors], [k.var(0.0) for _ in vectors]
    for at in k.loop(0, head * width, lanes):
        sums[at + lane] = 0.0
    for start in k.loop(0, num_keys, _KEY_BLOCK):
        peaks, added = [k.var(_LOWEST) for _ in vectors], [k.var(0, k.i32) for _ in vectors]
        for key in k.loop(0, _KEY_BLOCK, _ROWS):
            at = own_head * capacity + start + key
            tile = _tile(
                queries.words.shifted(number * width * words), keys.words.shifted(at * words), words, words, 1
            )
            for row, products in enumerate(tile):
                for n, product in enumerate(products):
                    scores[(key + row) * width + n * lanes + lane] = score = product * keys.scales[at + row]
                    peaks[n].set(k.maximum(peaks[n], score))
        # The padding repeats a key, so it must get no weight.
        for at in k.loop((num_keys - start) * width, _KEY_BLOCK * width, lanes):
            scores[at + lane] = _LOWEST
        for key in k.loop(0, half):
            for n in vectors:
                at = key * width + n * lanes + lane
                pair = (
                    _exp2((scores[at + far] - peaks[n]) * factors[n], _WEIGHT_UNIT)
                    for far in (0, half * width)
                )
                weights[at] = word = _word(*pair)
                added[n].set(added[n] + k.pair_dot(word, k.constant(0x10001, k.i32)))
        old, new = [], []
        for top, total, peak, count, factor in zip(highest, totals, peaks, added, factors, strict=True):
            both = k.maximum(top, peak)
            old.append(k.fast_exp((top - both) * factor * math.log(2)))
            new.append(k.fast_exp((peak - both) * factor * math.log(2)))
            top.set(both)
            total.set(total * old[-1] + count.to(k.f32) * new[-1])
        for channel in k.loop(0, head, _ROWS):
            block, column = start // _KEY_BLOCK * (heads * head), own_head * head + channel
            tile = _tile(weights, values.words.shifted(block * half + column), half, 1, heads * head)
            for row, products in enumerate(tile):
                for n, product in enumerate(products):
                    at = (channel + row) * width + n * lanes + lane
                    sums[at] = sums[at] * old[n] + product * (values.scales[block + column + row] * new[n])
    for n in vectors:
        inverse = 1.0 / totals[n]
        for channel in k.loop(0, head, lanes):
            results = [sums[(channel + c) * width + n * lanes + lane] * inverse for c in range(lanes)]
            for row, result in enumerate(k.subgroup.transposed(results)):
                with k.if_((query := first_query + (n * lanes + row)) < num_queries):
                    out[(query * heads + own_head) * head + channel + lane] = result


@primitive
def attention(q: Array, keys: Array, values: Array, head: int) -> Array:
    """`multi_head_attention` of (tokens, channels) floats, with heads of `head` channels."""
    (count, channels), device, width = q.shape, q.device, _VECTORS * q.device.target.lanes
    heads, blocks = int(channels) // head, -(-keys.shape[0] // _KEY_BLOCK)
    by_head = [x.restrided((heads, x.shape[0], head), (head, x.strides[0], 1)) for x in (q, keys)]
    packed = Packed(
        empty((blocks, _KEY_BLOCK // 2, channels), k.i32, device), empty((blocks, channels), k.f32, device)
    )
    launch(_pack_values_int16, (channels, blocks), packed, values, values.strides[0], keys.shape[0], channels)
    out = empty(q.shape, k.f32, device)
    launch(
        _attention_int16, heads * -(-count // width), out, _packed(by_head[0], width, width),
        _packed(by_head[1], 1, _KEY_BLOCK), packed, count, keys.shape[0], heads=heads, head=head,
    )  # fmt: skip
    return out
