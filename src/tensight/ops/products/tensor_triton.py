# mypy: allow-untyped-decorators, allow-untyped-calls
"""The tensor-core matrix product."""

import triton
import triton.language as tl

from tensight.ops.tensor_triton import activate, triple_product

_BAND = tl.constexpr(8)  # rows of tiles that are walked together, so that the operands stay in the L2 cache


@triton.jit
def multiply(
    out: tl.tensor, doubts: tl.tensor,
    a: tl.tensor, a_low: tl.tensor, a_units: tl.tensor, a_losses: tl.tensor, a_sums: tl.tensor,
    b: tl.tensor, b_low: tl.tensor, b_units: tl.tensor, b_losses: tl.tensor, b_sums: tl.tensor,
    bias: tl.tensor, residual: tl.tensor,
    m: tl.int32, n: tl.int32, depth: tl.int32,
    a_step: tl.int32, a_pitch: tl.int32, a_stride: tl.int32,
    b_step: tl.int32, b_pitch: tl.int32, b_stride: tl.int32,
    whole: tl.constexpr, activation: tl.constexpr, side: tl.constexpr, chunk: tl.constexpr,
) -> None:  # fmt: skip
    """A program makes one square tile. `a` is (count, m, depth) and `b` (count, n, depth)."""
    down, across = tl.cdiv(m, side), tl.cdiv(n, side)
    item, number = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    band_top, within = number // (_BAND * across) * _BAND, number % (_BAND * across)
    height = tl.minimum(down - band_top, _BAND)
    tile_row, tile_column = band_top + within % height, within // height
    rows, columns = tile_row * side + tl.arange(0, side), tile_column * side + tl.arange(0, side)
    along = tl.arange(0, chunk)
    own = item * a_step + (rows % m)[:, None] * a_pitch + along[None, :] * a_stride
    theirs = item * b_step + (columns % n)[None, :] * b_pitch + along[:, None] * b_stride
    total = tl.zeros((side, side), tl.float32)
    for first in range(0, depth, chunk):
        at, to = own + first * a_stride, theirs + first * b_stride
        if a_low is not None:
            total += triple_product(
                tl.load(a + at), tl.load(a_low + at), tl.load(b + to), tl.load(b_low + to)
            )
        elif whole:
            total = tl.dot(tl.load(a + at), tl.load(b + to), total)
        else:
            left = depth - first
            total = tl.dot(
                tl.load(a + at, along[None, :] < left, 0.0),
                tl.load(b + to, along[:, None] < left, 0.0),
                total,
            )
    exists = (rows < m)[:, None] & (columns < n)[None, :]
    if a_low is not None:
        i, j = (item * m + rows % m)[:, None], (item * n + columns % n)[None, :]
        # An output is no larger than the sum of its terms' sizes. A row that is not finite makes this NaN.
        bound = tl.load(a_losses + i) * tl.load(b_sums + j) + tl.load(a_sums + i) * tl.load(b_losses + j)
        sure = bound <= tl.abs(total)
        # The mark of NaN outlives the epilogue.
        total = tl.where(sure, total, float("nan")) * tl.load(a_units + i) * tl.load(b_units + j)
        tl.store(doubts + (item * down + tile_row) * across + tile_column, tl.sum((~sure).to(tl.int32)))
    places = (item * m + rows)[:, None] * n + columns[None, :]
    if bias is not None:
        total += tl.load(bias + columns, columns < n).to(tl.float32)[None, :]
    total = activate(total, activation)
    if residual is not None:
        total += tl.load(residual + places, exists).to(tl.float32)
    tl.store(out + places, total, exists)
