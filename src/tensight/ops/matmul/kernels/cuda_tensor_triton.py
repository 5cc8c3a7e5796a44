# mypy: allow-untyped-decorators, allow-untyped-calls, allow-untyped-defs, allow-incomplete-defs
"""The Triton kernels of `cuda_split` and `cuda_tensor`.

Each program computes one tile of a contiguous (count, m, n) result.
"""

import triton
import triton.language as tl

from tensight.algorithms.split_float import LOW_SCALE
from tensight.algorithms.split_float_triton import activate, add_tf32_products, joined_tf32_sums, split_tf32

# Consecutive programs cover this many rows of tiles, column by column, so that the operands stay in the L2 cache.
_BAND = tl.constexpr(8)
# Without low halves underflow takes 2^10 times as much. But rounding to 11 bits errs far more than the exact product's
# tolerance, so a fast one tolerates 2^6 times as much, or 2e-4.
_FAST_BOUND = tl.constexpr(2.0**4)
_LOW_UNIT = tl.constexpr(1 / LOW_SCALE)
_FLAGS_AT_ONCE = tl.constexpr(32)


@triton.jit
def _locate_tile(tile, m, n, height: tl.constexpr, width: tl.constexpr):
    """A tile's matrix, row and column."""
    down, across = tl.cdiv(m, height), tl.cdiv(n, width)
    matrix, number = tile // (down * across), tile % (down * across)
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
def _risks(underflow_bounds, norms):
    """1 for each of the few rows that underflow, or that have an infinity and so a NaN norm. Only they need a bound."""
    norm = tl.load(norms)
    return ((tl.load(underflow_bounds) > 0) | (norm != norm)).to(tl.int32)


@triton.jit
def matmul_split_float32(
    out, flags,
    a, a_low, a_inverse_scales, a_underflow, a_norms,
    b, b_low, b_inverse_scales, b_underflow, b_norms,
    bias, residual, m, n, depth,
    activation: tl.constexpr, height: tl.constexpr, width: tl.constexpr, chunk: tl.constexpr,
):  # fmt: skip
    """The product of two `SplitOperand`s, each given field by field. `a` is (count, m, depth), `b` (count, n, depth).

    A tile's element of `flags` says whether any of its outputs fails the error bound. Without low halves, only the high
    ones are multiplied.
    """
    is_fast: tl.constexpr = a_low is None
    matrix, tile_row, tile_column = _locate_tile(tl.program_id(0), m, n, height, width)
    rows, columns = tile_row * height + tl.arange(0, height), tile_column * width + tl.arange(0, width)
    i, j = matrix * m + tl.minimum(rows, m - 1), matrix * n + tl.minimum(columns, n - 1)
    a_risks, b_risks = _risks(a_underflow + i, a_norms + i), _risks(b_underflow + j, b_norms + j)
    top, left = (matrix * m + tile_row * height).to(tl.int32), (matrix * n + tile_column * width).to(tl.int32)
    a_descriptors = [_descriptor(a, matrix * m + m, depth, height, chunk)]
    b_descriptors = [_descriptor(b, matrix * n + n, depth, width, chunk)]
    if not is_fast:
        a_descriptors += [_descriptor(a_low, matrix * m + m, depth, height, chunk)]
        b_descriptors += [_descriptor(b_low, matrix * n + n, depth, width, chunk)]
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
        total += small * _LOW_UNIT
    flag = tl.max(a_risks) | tl.max(b_risks)
    if flag != 0:
        # Underflow in one operand changes an output by at most an element's error times the other operand's L1 norm.
        # The errors come divided by the tolerance.
        bound = tl.load(a_underflow + i)[:, None] * tl.load(b_norms + j)[None, :]
        bound += tl.load(a_norms + i)[:, None] * tl.load(b_underflow + j)[None, :]
        fails = ((bound * _FAST_BOUND if is_fast else bound) > tl.abs(total)) | (bound != bound)
        flag = tl.max((fails & (rows < m)[:, None] & (columns < n)[None, :]).to(tl.int32))
    tl.store(flags + (matrix * tl.cdiv(m, height) + tile_row) * tl.cdiv(n, width) + tile_column, flag)
    total = total * tl.load(a_inverse_scales + i)[:, None] * tl.load(b_inverse_scales + j)[None, :]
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
def _load(starts, exists, steps, wanted, k_major: tl.constexpr):
    """A tile of shape (starts, steps). Neighbouring threads go along the steps if `k_major`, so that loads coalesce."""
    if k_major:
        tile = tl.load(starts[:, None] + steps[None, :], exists[:, None] & wanted[None, :], 0.0)
    else:
        tile = tl.trans(tl.load(starts[None, :] + steps[:, None], exists[None, :] & wanted[:, None], 0.0))
    return tile


@triton.jit
def _is_flagged(flags, tile, m, n, height: tl.constexpr, width: tl.constexpr, sides: tl.constexpr, exists):
    """Whether a tile lies in one of `matmul_split_float32`'s, of these `sides`, that failed."""
    matrix, row, column = _locate_tile(tile, m, n, height, width)
    row = matrix * tl.cdiv(m, sides[0]) + row // (sides[0] // height)
    return tl.load(flags + row * tl.cdiv(n, sides[1]) + column // (sides[1] // width), exists, 0) != 0


@triton.jit
def matmul_tensor_cores(
    out, a, b, bias, residual, flags, count, m, n, depth, part_length, batch_size, row_size, column_size, inner_size,
    a_outer_step, a_step, a_outer_pitch, a_pitch, a_outer_stride, a_stride,
    b_outer_step, b_step, b_outer_pitch, b_pitch, b_outer_stride, b_stride,
    a_k_major: tl.constexpr, b_k_major: tl.constexpr, activation: tl.constexpr,
    height: tl.constexpr, width: tl.constexpr, chunk: tl.constexpr, flagged_height: tl.constexpr,
    flagged_width: tl.constexpr,
):  # fmt: skip
    """The product of operands that are read in place, through the strides that `_operand_arguments` gives.

    Where the batch, the rows, the columns or the sum span two axes, their `_size` is that of the inner one, and
    otherwise None. Each `part_length` terms of the sum give `count` matrices of their own, which the caller adds up.

    With `flags` it is the fallback of `matmul_split_float32`, and computes only the tiles that failed there. Mostly
    none has, so a few programs share all the tiles, and each first looks at its flags together.
    """
    # Hopper takes a TF32 product's second operand from shared memory, K-major. If only `a` is that, transposing the
    # whole product saves transposing `b` at each step. Only the fallback's tiles are large enough to gain.
    is_swapped: tl.constexpr = flags is not None and a_k_major and not b_k_major
    first, stop, step = tl.program_id(0), tl.program_id(0) + 1, 1
    if flags is not None:
        sides: tl.constexpr = (flagged_height, flagged_width)
        tiles, step = count * tl.cdiv(m, height) * tl.cdiv(n, width), tl.num_programs(0)
        stop = tl.zeros_like(tiles)
        for start in range(first, tiles, step * _FLAGS_AT_ONCE):
            own = start + step * tl.arange(0, _FLAGS_AT_ONCE)
            failed = _is_flagged(flags, own, m, n, height, width, sides, own < tiles)
            stop = tl.maximum(stop, tl.max(tl.where(failed, own + 1, 0)))
    for tile in range(first, stop, step):
        if flags is None or _is_flagged(flags, tile, m, n, height, width, sides, True):
            matrix, tile_row, tile_column = _locate_tile(tile, m, n, height, width)
            rows, columns = (
                tile_row * height + tl.arange(0, height),
                tile_column * width + tl.arange(0, width),
            )
            a_rows = a + _offset(matrix % count, batch_size, a_outer_step, a_step)
            a_rows += _offset(rows, row_size, a_outer_pitch, a_pitch)
            b_columns = b + _offset(matrix % count, batch_size, b_outer_step, b_step)
            b_columns += _offset(columns, column_size, b_outer_pitch, b_pitch)
            dtype: tl.constexpr = a.dtype.element_ty
            total = tl.zeros(
                (width, height) if is_swapped else (height, width),
                dtype if dtype == tl.float64 else tl.float32,
            )
            small, begin = total, matrix // count * part_length
            for iteration in range(tl.cdiv(tl.minimum(part_length, depth - begin), chunk)):
                terms = begin + iteration * chunk + tl.arange(0, chunk)
                a_steps = _offset(terms, inner_size, a_outer_stride, a_stride)
                b_steps = _offset(terms, inner_size, b_outer_stride, b_stride)
                left = _load(a_rows, rows < m, a_steps, terms < depth, a_k_major)
                right = tl.trans(_load(b_columns, columns < n, b_steps, terms < depth, b_k_major))
                if is_swapped:
                    left, right = tl.trans(right), tl.trans(left)
                if dtype == tl.float32:
                    total, small = add_tf32_products(total, small, *split_tf32(left), *split_tf32(right))
                else:
                    total = tl.dot(left, right, total, out_dtype=total.dtype)
            if dtype == tl.float32:
                total = joined_tf32_sums(total, small)
            if is_swapped:
                total = tl.trans(total)
            _store_with_epilogue(out, total, bias, residual, matrix, rows, columns, m, n, activation)
