# mypy: allow-untyped-decorators, allow-untyped-calls, allow-untyped-defs, allow-incomplete-defs
"""The tensor-core matrix products. A program makes one tile of a contiguous (count, m, n) result."""

import triton
import triton.language as tl

from tensight.algorithms.split_float_triton import activate

_BAND = tl.constexpr(8)  # rows of tiles that are walked together, so that the operands stay in the L2 cache
_LOW_SCALE = tl.constexpr(2.0**9)  # the low parts' products then overflow no sooner than the whole
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _tile(m, n, height: tl.constexpr, width: tl.constexpr):
    """This program's matrix, and the row and column of its tile."""
    down, across = tl.cdiv(m, height), tl.cdiv(n, width)
    item, number = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    band_top, within = number // (_BAND * across) * _BAND, number % (_BAND * across)
    band = tl.minimum(down - band_top, _BAND)
    return item, band_top + within % band, within // band


@triton.jit
def _finish(out, total, bias, residual, item, rows, columns, m, n, activation: tl.constexpr):
    exists = (rows < m)[:, None] & (columns < n)[None, :]
    places = (item * m + rows)[:, None] * n + columns[None, :]
    if bias is not None:
        total += tl.load(bias + columns, columns < n).to(total.dtype)[None, :]
    total = activate(total, activation)
    if residual is not None:
        total += tl.load(residual + places, exists).to(total.dtype)
    tl.store(out + places, total, exists)


@triton.jit
def _matrix(plane, rows, depth, side: tl.constexpr, chunk: tl.constexpr):
    """Hopper copies its tiles without the threads' help. Zeros follow its rows."""
    return tl.make_tensor_descriptor(
        plane, [rows.to(tl.int32), depth.to(tl.int32)], [depth, 1], [side, chunk]
    )


@triton.jit
def multiply_planes(
    out, doubts, a, a_low, a_units, a_losses, a_sums, b, b_low, b_units, b_losses, b_sums, bias, residual,
    m, n, depth, activation: tl.constexpr, height: tl.constexpr, width: tl.constexpr, chunk: tl.constexpr,
):  # fmt: skip
    """Of float32 operands that are already split. `a` is (count, m, depth) and `b` (count, n, depth)."""
    item, tile_row, tile_column = _tile(m, n, height, width)
    rows, columns = tile_row * height + tl.arange(0, height), tile_column * width + tl.arange(0, width)
    i, j = (item * m + rows % m)[:, None], (item * n + columns % n)[None, :]
    top, left = (item * m + tile_row * height).to(tl.int32), (item * n + tile_column * width).to(tl.int32)
    own = [_matrix(plane, item * m + m, depth, height, chunk) for plane in (a, a_low)]
    theirs = [_matrix(plane, item * n + n, depth, width, chunk) for plane in (b, b_low)]
    total, small = tl.zeros((height, width), tl.float32), tl.zeros((height, width), tl.float32)
    for first in range(0, depth.to(tl.int32), chunk):
        a_halves, b_halves = [x.load([top, first]) for x in own], [x.load([left, first]).T for x in theirs]
        # Tensor cores truncate when they add, which only the small terms can afford for long. Their products
        # run while the large ones are added outside. Triton would move a plain sum back in.
        large = tl.dot(a_halves[0], b_halves[0])
        small = tl.dot(a_halves[0], b_halves[1], tl.dot(a_halves[1], b_halves[0], small))
        total = tl.fma(large, 1.0, total)
    total += small
    # An output is no larger than the sum of its terms' sizes. A row that is not finite makes this NaN.
    bound = tl.load(a_losses + i) * tl.load(b_sums + j) + tl.load(a_sums + i) * tl.load(b_losses + j)
    sure = bound <= tl.abs(total)
    # The mark of NaN outlives the epilogue.
    total = tl.where(sure, total, float("nan")) * tl.load(a_units + i) * tl.load(b_units + j)
    number = (item * tl.cdiv(m, height) + tile_row) * tl.cdiv(n, width) + tile_column
    tl.store(doubts + number, tl.sum((~sure & (rows < m)[:, None] & (columns < n)[None, :]).to(tl.int32)))
    _finish(out, total, bias, residual, item, rows, columns, m, n, activation)


@triton.jit
def _offset(index, size, far, near):
    """Along one axis, or along two whose second has a `size`."""
    if size is None:  # noqa: SIM108 (the test is made while compiling)
        offset = index * near
    else:
        offset = index // size * far + index % size * near
    return offset


@triton.jit
def _load(lines, exists, stride, terms, wanted, inward: tl.constexpr):
    """(lines, terms). Neighbouring threads go along the terms if `inward`."""
    if inward:
        tile = tl.load(lines[:, None] + terms[None, :] * stride, exists[:, None] & wanted[None, :], 0.0)
    else:
        tile = tl.trans(
            tl.load(lines[None, :] + terms[:, None] * stride, exists[None, :] & wanted[:, None], 0.0)
        )
    return tile


@triton.jit
def _split_wide(x):
    """Two numbers of 11 bits and float32's range. The second is scaled up, so that it does not underflow."""
    # Nothing may round up to infinity, and the sum moves a NaN's mark into the bits that are kept.
    bits = tl.where(
        tl.abs(x) < 3.4e38, x.to(tl.int32, bitcast=True) + 0x1000, (x + 0.0).to(tl.int32, bitcast=True)
    )
    high = (bits & -0x2000).to(tl.float32, bitcast=True)
    return high, (x - high) * _LOW_SCALE


@triton.jit
def _float32_product(a, b):
    a_high, a_low = _split_wide(a)
    b_high, b_low = _split_wide(b)
    small = tl.dot(a_high, b_low, tl.dot(a_low, b_high, input_precision="tf32"), input_precision="tf32")
    # An infinity's low part is NaN, and the high parts' product is then the whole answer.
    small = tl.where(tl.abs(small) < _INFINITY, small * (1 / _LOW_SCALE), 0.0)
    return tl.dot(a_high, b_high, small, input_precision="tf32")


@triton.jit
def multiply(
    out, a, b, bias, residual, count, m, n, depth, span,
    batch_size, a_far_step, a_step, b_far_step, b_step,
    row_size, a_far, a_pitch, column_size, b_far, b_pitch, a_stride, b_stride,
    a_inward: tl.constexpr, b_inward: tl.constexpr, activation: tl.constexpr,
    height: tl.constexpr, width: tl.constexpr, chunk: tl.constexpr,
):  # fmt: skip
    """Of operands as they lie. Each `span` of the terms gives `count` matrices of its own."""
    item, tile_row, tile_column = _tile(m, n, height, width)
    rows, columns = tile_row * height + tl.arange(0, height), tile_column * width + tl.arange(0, width)
    own = a + _offset(item % count, batch_size, a_far_step, a_step) + _offset(rows, row_size, a_far, a_pitch)
    theirs = (
        b
        + _offset(item % count, batch_size, b_far_step, b_step)
        + _offset(columns, column_size, b_far, b_pitch)
    )
    dtype: tl.constexpr = a.dtype.element_ty
    total = tl.zeros((height, width), dtype if dtype == tl.float64 else tl.float32)
    start = item // count * span
    for turn in range(tl.cdiv(tl.minimum(span, depth - start), chunk)):
        terms = start + turn * chunk + tl.arange(0, chunk)
        left = _load(own, rows < m, a_stride, terms, terms < depth, a_inward)
        right = tl.trans(_load(theirs, columns < n, b_stride, terms, terms < depth, b_inward))
        if dtype == tl.float32:
            total += _float32_product(left, right)
        else:
            total = tl.dot(left, right, total, out_dtype=total.dtype)
    _finish(out, total, bias, residual, item, rows, columns, m, n, activation)
