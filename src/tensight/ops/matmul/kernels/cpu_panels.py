"""The CPU's product kernel. It reads operands of any dtype through their strides."""

import math
from typing import NamedTuple

from tensight import kernel as k
from tensight.algorithms.axes import offsets
from tensight.algorithms.copy import contiguous
from tensight.algorithms.epilogue import accumulator_type
from tensight.algorithms.rounding import ceil_div, round_up
from tensight.array import Array, empty, launch
from tensight.ops.matmul.problem import ADDED_IN_A_ROW, NEAR, Plane, Product

_TALLEST = 720  # rows that share a panel; their totals stay in the second-level cache
SHORTEST = 48
"""The fewest rows that pay for packing a panel of their own."""
_TOO_NARROW = 4  # columns
_WORTH_PAIRING = 64  # columns, for a copy of `a` in which one load gives two terms
_WORTH_A_SUBGROUP = 1 << 19  # multiply-adds


class _Tile(NamedTuple):
    """The sums that a lane holds in registers are `rows` by `runs`."""

    rows: int
    runs: int
    terms: int
    """That one instruction multiplies: 2 for pairs of bfloat16."""
    a_runs_inward: bool
    b_runs: str | None
    """The axis along which b's elements are neighbours, or nearly: "columns" or "inner"."""
    b_step: int
    """Its stride along that, or 0."""


def _word(terms: list[k.Value], dtype: k.DType) -> k.Value:
    """Terms as the multiplying instruction takes them."""
    return terms[0].to(dtype) if len(terms) == 1 else k.bfloat_pair(*terms)


def _pack(panel: k.Ref, b: k.Ref, plane: Plane, tile: _Tile, width: k.Value, depth: k.Value) -> None:
    """Give each lane its columns of a block of `b`. Terms past `depth` are zero, as far as a word goes."""
    (lane, _), lanes = k.position(), k.target().lanes
    across, along = plane.columns.strides[2], plane.inner.strides[2]
    for run in k.loop(0, tile.runs):
        left = run * lanes
        for first in k.loop(0, depth, lanes if tile.b_runs == "inner" else tile.terms):
            if tile.b_runs == "inner":
                starts = [k.minimum(left + column, width - 1) * across for column in range(lanes)]
                place = (first + lane) * tile.b_step
                terms = k.subgroup.transposed(
                    [b.load(start + place, lane < depth - first) for start in starts]
                )
            else:
                own = (left + lane) * (tile.b_step or across)
                wanted = [lane < width - left, (lane < width - left) & (first + 1 < depth)]
                terms = [b.load((first + n) * along + own, wanted[n]) for n in range(tile.terms)]
            for n in range(0, len(terms), tile.terms):
                word = _word(terms[n : n + tile.terms], panel.dtype)
                panel[(first + n) // tile.terms * tile.runs + run] = word


def _prefetch(b: k.Ref, plane: Plane, tile: _Tile, turn: k.Value) -> None:
    """A little of the next block on each turn. Its rows are too far apart for the processor to guess."""
    with k.if_(turn < ADDED_IN_A_ROW // 2):
        for term in range(2 * tile.terms):
            start = (turn * (2 * tile.terms) + term) * plane.inner.strides[2]
            for column in range(0, tile.runs * k.target().lanes * tile.b_step, 64 // b.dtype.itemsize):
                b.prefetch(start + column)


def _sums(panel: k.Ref, rows: list[k.Ref], plane: Plane, tile: _Tile, depth: k.Value) -> list[k.Var]:
    """Of some rows of `a` with the panel, row by row."""
    sums = [k.var(0, accumulator_type(rows[0].dtype)) for _ in range(tile.rows * tile.runs)]
    along = 1 if tile.a_runs_inward else plane.inner.strides[1]

    def add(step: k.Value, count: int) -> None:
        theirs = [panel[step * tile.runs + run] for run in range(tile.runs)]
        for number, row in enumerate(rows):
            terms = [row[(step * tile.terms + n) * along] for n in range(count)]
            own = _word(terms + [k.constant(0, k.f32)] * (tile.terms - count), panel.dtype)
            for total, value in zip(sums[number * tile.runs :], theirs, strict=False):
                total.set(total + own * value if tile.terms == 1 else k.bfloat_dot(total, value, own))

    for step in k.loop(0, depth // tile.terms):
        add(step, tile.terms)
    if tile.terms == 2:
        with k.if_(depth & 1 == 1):
            add(depth // 2, 1)
    return sums


@k.kernel(subgroup=True)
def _multiply(out: k.Ref, a: k.Ref, b: k.Ref, plane: Plane, share: k.Value, *, tile: _Tile) -> None:
    """A subgroup packs a block of some columns of `b` as a panel, which stays in the first-level cache while its
    `share` of the rows of `a` go by. Each element of those is broadcast to the lanes.
    """
    (lane, subgroup), lanes, held = k.position(), k.target().lanes, accumulator_type(a.dtype)
    (m, row_strides), (n, column_strides), (length, inner_strides) = plane[1:]
    across, down = ceil_div(n, tile.runs * lanes), ceil_div(m, share)
    left, top = subgroup % across * (tile.runs * lanes), subgroup // across % down * share
    out, a, b = (
        x.shifted(base + top * row_strides[which] + left * column_strides[which])
        for which, (x, base) in enumerate(
            zip((out, a, b), offsets(plane.outer, subgroup // across // down), strict=True)
        )
    )
    height, block = k.minimum(m - top, share), ADDED_IN_A_ROW * tile.terms
    panel = k.local(ADDED_IN_A_ROW * tile.runs, held if tile.terms == 1 else k.i32)
    totals = k.local(_TALLEST * tile.runs, held)
    rows = [k.minimum(row, m - 1) for row in range(tile.rows)]
    for start in k.loop(0, length, block):
        depth = k.minimum(length - start, block)
        _pack(panel, b.shifted(start * inner_strides[2]), plane, tile, n - left, depth)
        for first in k.loop(0, height, tile.rows):
            # The last tile moves up to be whole, and so writes some rows again.
            highest = k.maximum(k.minimum(first, m - top - tile.rows), -top)
            own = [
                a.shifted(highest * row_strides[1] + start * inner_strides[1] + row * row_strides[1])
                for row in rows
            ]
            sums = _sums(panel, own, plane, tile, depth)
            with k.if_(start > 0):
                for slot, total in enumerate(sums):
                    total.set(total + totals[first * tile.runs + slot])
            with k.if_(start + block < length):
                for slot, total in enumerate(sums):
                    totals[first * tile.runs + slot] = total
                if tile.b_runs == "columns":
                    _prefetch(b.shifted((start + block) * inner_strides[2]), plane, tile, first // tile.rows)
            with k.else_():
                for run in range(tile.runs):
                    with k.if_(lane < n - left - run * lanes):
                        for row, total in zip(rows, sums[run :: tile.runs], strict=True):
                            out[highest * row_strides[0] + row * row_strides[0] + run * lanes + lane] = total


def _is_in_pairs(a: Array) -> bool:
    return k.is_bfloat16(a.dtype) and a.device.target.bfloat_dot


def _choose_tile(a: Array, plane: Plane) -> _Tile:
    _, rows, columns, inner = plane
    target, size = a.device.target, accumulator_type(a.dtype).itemsize
    registers = (12 if target.lanes == 8 else 24) * 4 // size  # for sums; x86 has 16 without AVX-512
    vectors = ceil_div(columns.size, target.lanes)
    # The widest of those that waste little on the last panel.
    runs = min(range(registers // 6, 0, -1), key=lambda runs: ceil_div(vectors, runs) * (runs + 0.5))
    steps = {"columns": columns.strides[2], "inner": inner.strides[2]}
    b_runs = next((axis for step in NEAR for axis in steps if steps[axis] == step), None)
    height = 4 if rows.size <= 4 else 6 if rows.size <= 6 else min(8, registers // runs)
    return _Tile(
        height,
        runs,
        2 if _is_in_pairs(a) else 1,
        inner.strides[1] == 1,
        b_runs,
        steps[b_runs] if b_runs else 0,
    )


def _with_long_columns(product: Product) -> Product:
    """Axes of columns that do not merge are worth a copy if the last would leave most lanes idle."""
    columns, b, batch = product.groups()[2], product.b, range(product.batch_axes)
    if len(columns) == 1 or columns[-1].size > _TOO_NARROW:
        return product
    merging = contiguous(b.permuted([*batch, -1, *range(len(batch), b.ndim - 1)]))
    return product._replace(b=merging.permuted([*batch, *range(len(batch) + 1, b.ndim), len(batch)]))


def subgroups_wanted(product: Product) -> int:
    return min(4 * product.a.device.parallelism, math.prod(product.sizes) // _WORTH_A_SUBGROUP)


def multiply(product: Product, dtype: k.DType) -> Array:
    product, device = _with_long_columns(product.with_one_inner_axis()), product.a.device
    if _is_in_pairs(product.a) and product.a.strides[-1] != 1 and product.sizes[2] >= _WORTH_PAIRING:
        product = product._replace(a=contiguous(product.a))
    plane, out = product.plane(), empty(product.shape, dtype, device)
    tile, m = _choose_tile(product.a, plane), plane.rows.size
    across = ceil_div(plane.columns.size, tile.runs * device.target.lanes)
    panels = math.prod(axis.size for axis in plane.outer) * across
    down = max(ceil_div(m, _TALLEST), min(subgroups_wanted(product) // panels, m // SHORTEST))
    share = round_up(ceil_div(m, down), tile.rows)
    launch(_multiply, panels * ceil_div(m, share), out, product.a, product.b, plane, share, tile=tile)
    return out
