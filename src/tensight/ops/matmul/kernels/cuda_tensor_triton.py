# mypy: allow-untyped-decorators, allow-untyped-calls, allow-untyped-defs, allow-incomplete-defs
"""The Triton kernels of `cuda_split` and `cuda_tensor`.

Each program computes one tile of a contiguous (count, m, n) result.
"""

import triton
import triton.language as tl

from tensight.algorithms.split_float_triton import TF32_LOW_SCALE, activate, split_tf32

# Consecutive programs cover this many rows of tiles, column by column, so that the operands stay in the L2 cache.
_BAND = tl.constexpr(8)
# Rounding to 11 bits errs far more than the exact product's tolerance, so a fast one tolerates 2e-4.
_FAST_LENIENCE = tl.constexpr(1 / 64)
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _locate_tile(m, n, height: tl.constexpr, width: tl.constexpr):
    """This program's matrix, and the row and column of its tile."""
    down, across = tl.cdiv(m, height), tl.cdiv(n, width)
    matrix, number = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    band_top, within = number // (_BAND * across) * _BAND, number % (_BAND * across)
    band = tl.minimum(down - band_top, _BAND)
    return matrix, band_top + within % band, within // band


@triton.jit
def _store_with_epilogue(out, total, bias, residual, matrix, rows, columns, m, n, activation: tl.constexpr):
    exists = (rows < m)[:, None] & (columns < n)[None, :]
    offsets = (matrix * m + rows)[:, None] * n + columns[None, :]
    if bias is not None:
        total += tl.load(bias + columns, columns < n).to(total.dtype)[None, :]
    total = activate(total, activation)
    if residual is not None:
        total += tl.load(residual + offsets, exists).to(total.dtype)
    tl.store(out + offsets, total, exists)


@triton.jit
def _descriptor(halves, rows, depth, side: tl.constexpr, chunk: tl.constexpr):
    """A tensor descriptor, by which Hopper's TMA copies tiles without the threads. Rows past the end read as zeros."""
    return tl.make_tensor_descriptor(
        halves, [rows.to(tl.int32), depth.to(tl.int32)], [depth, 1], [side, chunk]
    )


@triton.jit
def matmul_split_float32(
    out, flag_counts,
    a, a_low, a_inverse_scales, a_underflow, a_norms,
    b, b_low, b_inverse_scales, b_underflow, b_norms,
    bias, residual, m, n, depth,
    activation: tl.constexpr, is_fast: tl.constexpr, height: tl.constexpr, width: tl.constexpr, chunk: tl.constexpr,
):  # fmt: skip
    """The product of two `SplitOperand`s, each given field by field. `a` is (count, m, depth), `b` (count, n, depth).

    An output that fails the error bound is stored as NaN, and counted in its tile's element of `flag_counts`. If
    it `is_fast`, only the high halves are multiplied.
    """
    matrix, tile_row, tile_column = _locate_tile(m, n, height, width)
    rows, columns = tile_row * height + tl.arange(0, height), tile_column * width + tl.arange(0, width)
    i, j = (matrix * m + rows % m)[:, None], (matrix * n + columns % n)[None, :]
    top, left = (matrix * m + tile_row * height).to(tl.int32), (matrix * n + tile_column * width).to(tl.int32)
    a_descriptors = [_descriptor(halves, matrix * m + m, depth, height, chunk) for halves in (a, a_low)]
    b_descriptors = [_descriptor(halves, matrix * n + n, depth, width, chunk) for halves in (b, b_low)]
    total, small = tl.zeros((height, width), tl.float32), tl.zeros((height, width), tl.float32)
    for first in range(0, depth.to(tl.int32), chunk):
        if is_fast:
            total = tl.dot(a_descriptors[0].load([top, first]), b_descriptors[0].load([left, first]).T, total)
        else:
            a_halves = [x.load([top, first]) for x in a_descriptors]
            b_halves = [x.load([left, first]).T for x in b_descriptors]
            # Tensor cores truncate when they add, so only the small terms accumulate in them. Those products run while
            # the large term is added outside, by an fma because Triton would fuse a plain sum back into the dot.
            large = tl.dot(a_halves[0], b_halves[0])
            small = tl.dot(a_halves[0], b_halves[1], tl.dot(a_halves[1], b_halves[0], small))
            total = tl.fma(large, 1.0, total)
    if not is_fast:
        total += small
    # Underflow in one operand changes an output by at most an element's error times the other operand's L1 norm. The
    # errors come divided by the tolerance. A row that is not finite has a NaN norm, which fails the test.
    bound = tl.load(a_underflow + i) * tl.load(b_norms + j) + tl.load(a_norms + i) * tl.load(b_underflow + j)
    is_accurate = (bound * _FAST_LENIENCE if is_fast else bound) <= tl.abs(total)
    # NaN serves as the flag because every epilogue passes it on.
    total = (
        tl.where(is_accurate, total, float("nan"))
        * tl.load(a_inverse_scales + i)
        * tl.load(b_inverse_scales + j)
    )
    number = (matrix * tl.cdiv(m, height) + tile_row) * tl.cdiv(n, width) + tile_column
    tl.store(
        flag_counts + number,
        tl.sum((~is_accurate & (rows < m)[:, None] & (columns < n)[None, :]).to(tl.int32)),
    )
    _store_with_epilogue(out, total, bias, residual, matrix, rows, columns, m, n, activation)


@triton.jit
def _offset(index, inner_size, outer_stride, inner_stride):
    """The offset of a flat index along one axis, or along two if `inner_size` is given."""
    if inner_size is None:  # decided while compiling
        offset = index * inner_stride
    else:
        offset = index // inner_size * outer_stride + index % inner_size * inner_stride
    return offset


@triton.jit
def _load(starts, exists, stride, terms, wanted, k_major: tl.constexpr):
    """A tile of shape (starts, terms). Neighbouring threads go along the terms if `k_major`, so that loads coalesce."""
    if k_major:
        tile = tl.load(starts[:, None] + terms[None, :] * stride, exists[:, None] & wanted[None, :], 0.0)
    else:
        tile = tl.trans(
            tl.load(starts[None, :] + terms[:, None] * stride, exists[None, :] & wanted[:, None], 0.0)
        )
    return tile


@triton.jit
def _float32_product(a, b):
    a_high, a_low = split_tf32(a)
    b_high, b_low = split_tf32(b)
    small = tl.dot(a_high, b_low, tl.dot(a_low, b_high, input_precision="tf32"), input_precision="tf32")
    # An infinity's low part is NaN, and the high parts' product is then the whole answer.
    small = tl.where(tl.abs(small) < _INFINITY, small * (1 / TF32_LOW_SCALE), 0.0)
    return tl.dot(a_high, b_high, small, input_precision="tf32")


@triton.jit
def matmul_tensor_cores(
    out, a, b, bias, residual, count, m, n, depth, part_length, batch_size, row_size, column_size,
    a_outer_step, a_step, a_outer_pitch, a_pitch, a_stride,
    b_outer_step, b_step, b_outer_pitch, b_pitch, b_stride,
    a_k_major: tl.constexpr, b_k_major: tl.constexpr, activation: tl.constexpr,
    height: tl.constexpr, width: tl.constexpr, chunk: tl.constexpr,
):  # fmt: skip
    """The product of operands that are read in place, through the strides that `_operand_arguments` gives.

    Where the batch, the rows or the columns span two axes, their `_size` is that of the inner one, and otherwise None.
    Each `part_length` terms of the sum give `count` matrices of their own, which the caller adds up.
    """
    matrix, tile_row, tile_column = _locate_tile(m, n, height, width)
    rows, columns = tile_row * height + tl.arange(0, height), tile_column * width + tl.arange(0, width)
    a_rows = (
        a
        + _offset(matrix % count, batch_size, a_outer_step, a_step)
        + _offset(rows, row_size, a_outer_pitch, a_pitch)
    )
    b_columns = (
        b
        + _offset(matrix % count, batch_size, b_outer_step, b_step)
        + _offset(columns, column_size, b_outer_pitch, b_pitch)
    )
    dtype: tl.constexpr = a.dtype.element_ty
    total = tl.zeros((height, width), dtype if dtype == tl.float64 else tl.float32)
    start = matrix // count * part_length
    for iteration in range(tl.cdiv(tl.minimum(part_length, depth - start), chunk)):
        terms = start + iteration * chunk + tl.arange(0, chunk)
        left = _load(a_rows, rows < m, a_stride, terms, terms < depth, a_k_major)
        right = tl.trans(_load(b_columns, columns < n, b_stride, terms, terms < depth, b_k_major))
        if dtype == tl.float32:
            total += _float32_product(left, right)
        else:
            total = tl.dot(left, right, total, out_dtype=total.dtype)
    _store_with_epilogue(out, total, bias, residual, matrix, rows, columns, m, n, activation)
