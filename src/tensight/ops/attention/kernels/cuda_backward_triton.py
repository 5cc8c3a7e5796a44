# mypy: allow-untyped-decorators, allow-untyped-calls, allow-untyped-defs, allow-incomplete-defs
"""The kernel of `cuda_backward`. Arrays are followed by their strides, as in `cuda_tensor_triton`."""

import triton
import triton.language as tl

from tensight.algorithms.split_bfloat_triton import add_product, as_terms, load_terms, transposed
from tensight.ops.attention.kernels.cuda_tensor_triton import LOG2_E, batch_index


@triton.jit
def _tile(array, pitch, rows, count, head: tl.constexpr, width: tl.constexpr):
    """The addresses of some tokens' channels, and which of them exist."""
    channels = tl.arange(0, width)[None, :]
    return array + rows[:, None] * pitch + channels, (rows[:, None] < count) & (channels < head)


@triton.jit
def _load(array, pitch, rows, count, head: tl.constexpr, width: tl.constexpr, terms: tl.constexpr):
    return load_terms(*_tile(array, pitch, rows, count, head, width), width, terms)


@triton.jit
def _store(array, pitch, rows, count, head: tl.constexpr, tile):
    addresses, exists = _tile(array, pitch, rows, count, head, tile.shape[1])
    tl.store(addresses, tile, exists)


@triton.jit
def attention_backward(
    to_a, x0, x1, x2, to_a_pitch,
    to_b, y0, y1, y2, to_b_pitch,
    own_a, a0, a1, a2, a_pitch,
    own_b, b0, b1, b2, b_pitch,
    other_a, c0, c1, c2, c_pitch,
    other_b, d0, d1, d2, d_pitch,
    statistics, s0, s1, s2, s_pitch,
    middle, inner, num_own, num_other, scale,
    head: tl.constexpr, width: tl.constexpr, value_head: tl.constexpr, value_width: tl.constexpr,
    terms: tl.constexpr, own_block: tl.constexpr, other_block: tl.constexpr,
):  # fmt: skip
    """A program takes a block of one side's tokens through all of the other's.

    One side has the queries as `a` and the result's gradient as `b`; the other has the keys and the values. If `to_b`
    is None, the own side is that of the queries. It then runs an online softmax, and stores in the last two rows of
    `statistics` what the other side needs for the weights. The first row has each result's dot with its gradient.
    """
    blocks = tl.cdiv(num_own, own_block)
    i, j, n = batch_index(tl.program_id(0) // blocks, middle, inner)
    rows = tl.program_id(0) % blocks * own_block + tl.arange(0, own_block)
    a = _load(own_a + i * a0 + j * a1 + n * a2, a_pitch, rows, num_own, head, width, terms)
    b = _load(own_b + i * b0 + j * b1 + n * b2, b_pitch, rows, num_own, value_head, value_width, terms)
    other_a += i * c0 + j * c1 + n * c2
    other_b += i * d0 + j * d1 + n * d2
    statistics += i * s0 + j * s1 + n * s2
    factor, a_sums = scale * LOG2_E, tl.zeros((own_block, width), tl.float32)
    if to_b is None:
        means = tl.load(statistics + rows, rows < num_own, 0.0)[:, None]
        peak, total = tl.full((own_block,), -3.4e38, tl.float32), tl.zeros((own_block,), tl.float32)
    else:
        b_sums = tl.zeros((own_block, value_width), tl.float32)
    for start in range(0, num_other, other_block):
        columns = start + tl.arange(0, other_block)
        c = _load(other_a, c_pitch, columns, num_other, head, width, terms)
        d = _load(other_b, d_pitch, columns, num_other, value_head, value_width, terms)
        scores, exists = add_product(None, a, transposed(c), to_b is not None), columns < num_other
        to_weights = add_product(None, b, transposed(d))
        # The peak is subtracted before the scaling, so that the greatest score's weight is exact however large it is.
        if to_b is None:
            scores = tl.where(exists[None, :], scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, correction = (
                tl.exp2((scores - new_peak[:, None]) * factor),
                tl.exp2((peak - new_peak) * factor),
            )
            peak, total = new_peak, total * correction + tl.sum(weights, 1)
            a_sums *= correction[:, None]
        else:
            means = tl.load(statistics + columns, exists, 0.0)[None, :]
            peaks = tl.load(statistics + s_pitch + columns, exists, 0.0)[None, :]
            log_totals = tl.load(statistics + 2 * s_pitch + columns, exists, 0.0)[None, :]
            weights = tl.exp2((scores - peaks) * factor - log_totals)
            b_sums = add_product(b_sums, as_terms(weights, d), d)
        a_sums = add_product(a_sums, as_terms(weights * (to_weights - means), c), c)
    if to_b is None:
        tl.store(statistics + s_pitch + rows, peak, rows < num_own)
        tl.store(statistics + 2 * s_pitch + rows, tl.log2(total), rows < num_own)
        a_sums /= total[:, None]
    else:
        _store(to_b + i * y0 + j * y1 + n * y2, to_b_pitch, rows, num_own, value_head, b_sums)
    _store(to_a + i * x0 + j * x1 + n * x2, to_a_pitch, rows, num_own, head, a_sums * scale)
