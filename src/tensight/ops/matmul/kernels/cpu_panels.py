"""The CPU's general product kernel, in the manner of BLAS. It reads operands of any dtype through their strides."""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.axes import offsets
from tensight.algorithms.copy import contiguous
from tensight.algorithms.epilogue import accumulator_type
from tensight.algorithms.rounding import ceil_div, round_up
from tensight.array import Array, empty, launch
from tensight.ops.matmul.problem import SMALL_STRIDES, SUM_BLOCK, GemmAxes, MatmulProblem

# The most rows that share a panel, so that their totals stay in the L2 cache. With several panels it is half as many.
_MOST_ROWS = 720
# The panels that a subgroup takes where each is only 16 floats wide, so that the rows of `a` serve them all.
_NARROW_PANELS = 8
FEWEST_ROWS = 48
"""The fewest rows that pay for packing a panel of their own."""
_FEW_COLUMNS = 4  # a last axis of up to this many columns leaves most lanes idle
# With this many columns, it pays to copy a bfloat16 `a` so that one load gives two terms.
_LEAST_COLUMNS_TO_PAIR = 64
_LEAST_SUBGROUP_WORK = 1 << 19  # multiply-adds


class _MicroTile(NamedTuple):
    """What is compiled into the kernel. Its sums in registers are `rows` rows by `vectors` vectors of columns."""

    rows: int
    vectors: int
    terms: int
    """The number of terms that one instruction multiplies: 2 for pairs of bfloat16, and otherwise 1."""
    a_is_k_major: bool
    """Whether `a` is contiguous along the sum."""
    b_contiguous_axis: str | None
    """The axis along which `b` has one of the `SMALL_STRIDES`: "columns", "inner" or None."""
    b_step: int
    """The stride of `b` along that axis, or 0 if there is none."""
    panels: int = 1
    """How many of this width a subgroup takes."""

    @property
    def most_rows(self) -> int:
        return _MOST_ROWS // min(self.panels, 2)


def _word(terms: list[k.Value], dtype: k.DType) -> k.Value:
    """One term, or two packed together, as the multiplying instruction takes them."""
    return terms[0].to(dtype) if len(terms) == 1 else k.bfloat_pair(*terms)


def _pack(panel: k.Ref, b: k.Ref, axes: GemmAxes, tile: _MicroTile, width: k.Value, depth: k.Value) -> None:
    """Copy a block of `b` into the panel, term by term. If `depth` is odd, a zero completes the last bfloat16 pair."""
    (lane, _), lanes = k.position(), k.target().lanes
    across, along = axes.columns.strides[2], axes.inner.strides[2]
    for vector in k.loop(0, tile.vectors):
        left = vector * lanes
        for first in k.loop(0, depth, lanes if tile.b_contiguous_axis == "inner" else tile.terms):
            if tile.b_contiguous_axis == "inner":
                starts = [k.minimum(left + column, width - 1) * across for column in range(lanes)]
                term_offset = (first + lane) * tile.b_step
                terms = k.subgroup.transposed(
                    [b.load(start + term_offset, lane < depth - first) for start in starts]
                )
            else:
                column_offset = (left + lane) * (tile.b_step or across)
                wanted = [lane < width - left, (lane < width - left) & (first + 1 < depth)]
                terms = [b.load((first + n) * along + column_offset, wanted[n]) for n in range(tile.terms)]
            for n in range(0, len(terms), tile.terms):
                word = _word(terms[n : n + tile.terms], panel.dtype)
                panel[(first + n) // tile.terms * tile.vectors + vector] = word


def _prefetch(b: k.Ref, axes: GemmAxes, tile: _MicroTile, iteration: k.Value) -> None:
    """Prefetch a little of the next block of `b`, whose rows are too far apart for the hardware prefetcher."""
    with k.if_(iteration < SUM_BLOCK // 2):
        for term in range(2 * tile.terms):
            start = (iteration * (2 * tile.terms) + term) * axes.inner.strides[2]
            for column in range(0, tile.vectors * k.target().lanes * tile.b_step, 64 // b.dtype.itemsize):
                b.prefetch(start + column)


def _micro_kernel(
    panel: k.Ref, rows: list[k.Ref], axes: GemmAxes, tile: _MicroTile, depth: k.Value
) -> list[k.Var]:
    """The products of some rows of `a` with the panel, row by row."""
    sums = [k.var(0, accumulator_type(rows[0].dtype)) for _ in range(tile.rows * tile.vectors)]
    along = 1 if tile.a_is_k_major else axes.inner.strides[1]

    def add(step: k.Value, count: int) -> None:
        b_words = [panel[step * tile.vectors + vector] for vector in range(tile.vectors)]
        for number, row in enumerate(rows):
            terms = [row[(step * tile.terms + n) * along] for n in range(count)]
            a_word = _word(terms + [k.constant(0, k.f32)] * (tile.terms - count), panel.dtype)
            for total, value in zip(sums[number * tile.vectors :], b_words, strict=False):
                total.set(total + a_word * value if tile.terms == 1 else k.bfloat_dot(total, value, a_word))

    for step in k.loop(0, depth // tile.terms):
        add(step, tile.terms)
    if tile.terms == 2:
        with k.if_(depth & 1 == 1):
            add(depth // 2, 1)
    return sums


@k.kernel(subgroup=True)
def _matmul_panels(
    out: k.Ref, a: k.Ref, b: k.Ref, axes: GemmAxes, rows_each: k.Value, *, tile: _MicroTile
) -> None:
    """A subgroup computes `rows_each` rows of a few vectors of columns.

    It is fast because it packs each block of `b` as a panel, which stays in the L1 cache while the rows of `a` pass by,
    and because a tile of sums stays in registers. Each element of `a` is broadcast to the lanes.
    """
    (lane, subgroup), lanes, sum_dtype = k.position(), k.target().lanes, accumulator_type(a.dtype)
    (m, row_strides), (n, column_strides), (length, inner_strides) = axes[1:]
    width = tile.vectors * lanes
    across, down = ceil_div(n, tile.panels * width), ceil_div(m, rows_each)
    left, top = subgroup % across * (tile.panels * width), subgroup // across % down * rows_each
    out, a, b = (
        x.shifted(base + top * row_strides[which] + left * column_strides[which])
        for which, (x, base) in enumerate(
            zip((out, a, b), offsets(axes.outer, subgroup // across // down), strict=True)
        )
    )
    height, block = k.minimum(m - top, rows_each), SUM_BLOCK * tile.terms
    panel_size, totals_size = SUM_BLOCK * tile.vectors, tile.most_rows * tile.vectors
    panels = k.local(tile.panels * panel_size, sum_dtype if tile.terms == 1 else k.i32)
    totals = k.local(tile.panels * totals_size, sum_dtype)
    rows = [k.minimum(row, m - 1) for row in range(tile.rows)]

    def own_panels() -> Iterable[Any]:
        return [0] if tile.panels == 1 else k.loop(0, k.minimum(ceil_div(n - left, width), tile.panels))

    def add_tile(start: k.Value, depth: k.Value, first: k.Value, panel: Any) -> None:
        # The last tile moves up to be whole, and so writes some rows again.
        tile_top, column = k.maximum(k.minimum(first, m - top - tile.rows), -top), panel * width
        a_rows = [
            a.shifted(tile_top * row_strides[1] + start * inner_strides[1] + row * row_strides[1])
            for row in rows
        ]
        sums = _micro_kernel(panels.shifted(panel * panel_size), a_rows, axes, tile, depth)
        own_totals = totals.shifted((first * tile.panels + panel * tile.rows) * tile.vectors)
        with k.if_(start > 0):
            for slot, total in enumerate(sums):
                total.set(total + own_totals[slot])
        with k.if_(start + block < length):
            for slot, total in enumerate(sums):
                own_totals[slot] = total
            if tile.b_contiguous_axis == "columns":
                ahead = (start + block) * inner_strides[2] + column * column_strides[2]
                _prefetch(b.shifted(ahead), axes, tile, first // tile.rows)
        with k.else_():
            for vector in range(tile.vectors):
                at = column + vector * lanes + lane
                with k.if_(at < n - left):
                    for row, total in zip(rows, sums[vector :: tile.vectors], strict=True):
                        out[tile_top * row_strides[0] + row * row_strides[0] + at] = total

    for start in k.loop(0, length, block):
        depth = k.minimum(length - start, block)
        for panel in own_panels():
            source = b.shifted(start * inner_strides[2] + panel * width * column_strides[2])
            _pack(panels.shifted(panel * panel_size), source, axes, tile, n - left - panel * width, depth)
        for first in k.loop(0, height, tile.rows):
            for panel in own_panels():
                add_tile(start, depth, first, panel)


def _is_in_pairs(a: Array) -> bool:
    return k.is_bfloat16(a.dtype) and a.device.target.bfloat_dot


@lru_cache(1024)
def _panel_vectors(most: int, row_vectors: int) -> int:
    """The widest panel of those that waste little on the last one."""
    return min(range(most, 0, -1), key=lambda vectors: ceil_div(row_vectors, vectors) * (vectors + 0.5))


def _choose_tile(a: Array, axes: GemmAxes) -> _MicroTile:
    _, rows, columns, inner = axes
    target, size = a.device.target, accumulator_type(a.dtype).itemsize
    registers = (12 if target.lanes == 8 else 24) * 4 // size  # for sums; x86 has 16 without AVX-512
    vectors = int(symbolic.computed(_panel_vectors, registers // 6, ceil_div(columns.size, target.lanes)))
    steps = {"columns": columns.strides[2], "inner": inner.strides[2]}
    b_contiguous_axis = next((axis for step in SMALL_STRIDES for axis in steps if steps[axis] == step), None)
    height = 4 if rows.size <= 4 else 6 if rows.size <= 6 else min(8, registers // vectors)
    is_large = target.lanes == 8 and rows.size >= FEWEST_ROWS and columns.size >= 64
    panels = _NARROW_PANELS if is_large else 1
    terms, b_step = 2 if _is_in_pairs(a) else 1, steps[b_contiguous_axis] if b_contiguous_axis else 0
    return _MicroTile(height, vectors, terms, inner.strides[1] == 1, b_contiguous_axis, b_step, panels)


def _with_long_columns(problem: MatmulProblem) -> MatmulProblem:
    """Copy `b` so that its column axes merge, if the last of them alone would leave most lanes idle."""
    columns, b, batch = problem.axis_groups()[2], problem.b, range(problem.batch_axes)
    if len(columns) == 1 or columns[-1].size > _FEW_COLUMNS:
        return problem
    packed = contiguous(b.permuted([*batch, -1, *range(len(batch), b.ndim - 1)]))
    return problem._replace(b=packed.permuted([*batch, *range(len(batch) + 1, b.ndim), len(batch)]))


def subgroups_wanted(problem: MatmulProblem) -> int:
    return symbolic.min(4 * problem.a.device.parallelism, math.prod(problem.sizes) // _LEAST_SUBGROUP_WORK)


def multiply(problem: MatmulProblem, dtype: k.DType) -> Array:
    problem, device = _with_long_columns(problem.with_one_inner_axis()), problem.a.device
    if _is_in_pairs(problem.a) and problem.a.strides[-1] != 1 and problem.sizes[2] >= _LEAST_COLUMNS_TO_PAIR:
        problem = problem._replace(a=contiguous(problem.a))
    axes, out = problem.gemm_axes(), empty(problem.shape, dtype, device)
    tile, m = _choose_tile(problem.a, axes), axes.rows.size
    across = ceil_div(axes.columns.size, tile.panels * tile.vectors * device.target.lanes)
    panels = math.prod(axis.size for axis in axes.outer) * across
    down = symbolic.max(
        ceil_div(m, tile.most_rows), symbolic.min(subgroups_wanted(problem) // panels, m // FEWEST_ROWS)
    )
    rows_each = round_up(ceil_div(m, down), tile.rows)
    launch(
        _matmul_panels, panels * ceil_div(m, rows_each), out, problem.a, problem.b, axes, rows_each, tile=tile
    )
    return out
