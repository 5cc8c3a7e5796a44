"""The float32 fallback of `cuda_split`: recomputes, without tensor cores, the outputs that failed its error bound."""

from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.axes import Axis, offsets
from tensight.algorithms.epilogue import Epilogue, store_with_epilogue
from tensight.algorithms.rounding import ceil_div
from tensight.array import Array, launch
from tensight.ops.matmul.problem import SUM_BLOCK, MatmulProblem

_ROWS = 8  # in a subgroup's strip of outputs
# From this many flagged outputs in 128 x 128, recomputing the whole tile is faster than doing them one by one.
_MANY_FLAGGED = 128


class _FallbackAxes(NamedTuple):
    """The problem's sizes and its `axis_groups`. The result is (count, m, n), and contiguous."""

    m: Any
    n: Any
    depth: Any
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    inner: tuple[Axis, ...]


class FlaggedOutputs(NamedTuple):
    """The outputs to recompute. Each was stored as NaN."""

    counts: Any
    """For each tile, the number of flagged outputs, or more."""
    side: Any
    """The height and width of a tile."""


class _OutputStrip:
    """A subgroup's outputs: `_ROWS` rows, and `lane_columns` columns for each lane."""

    def __init__(self, a: k.Ref, b: k.Ref, axes: _FallbackAxes, lane_columns: int) -> None:
        (lane, subgroup), lanes = k.position(), k.target().lanes
        # Subgroups that run together take the same columns, and then the next rows, so both operands stay cached.
        down, across = ceil_div(axes.m, _ROWS), ceil_div(axes.n, lanes * lane_columns)
        self.matrix, self.top = subgroup // (down * across), subgroup % down * _ROWS
        self.left = subgroup // down % across * (lanes * lane_columns)
        self.columns = [self.left + number * lanes + lane for number in range(lane_columns)]
        self._a, self._b, self._axes = a, b, axes

    def _row(self, row: k.Value) -> k.Ref:
        axes = self._axes
        return self._a.shifted(offsets(axes.batch, self.matrix)[0] + offsets(axes.rows, row)[0])

    def _column(self, column: k.Value) -> k.Ref:
        axes = self._axes
        return self._b.shifted(offsets(axes.batch, self.matrix)[1] + offsets(axes.columns, column)[1])

    def offset(self, row: k.Value, column: k.Value) -> k.Value:
        at: k.Value = (self.matrix * self._axes.m + row) * self._axes.n + column
        return at

    def all_outputs(self) -> k.Ref:
        """Compute all this lane's outputs, row by row. They are in local memory, so that the epilogue can be a loop."""
        axes, size = self._axes, _ROWS * len(self.columns)
        rows = [self._row(k.minimum(self.top + row, axes.m - 1)) for row in range(_ROWS)]
        columns = [self._column(k.minimum(column, axes.n - 1)) for column in self.columns]
        totals = k.local(size, k.f32)
        for slot in k.loop(0, size):
            totals[slot] = 0
        for block in k.loop(0, axes.depth, SUM_BLOCK):
            sums = [k.var(0.0) for _ in range(size)]
            for term in k.loop(block, k.minimum(block + SUM_BLOCK, axes.depth)):
                along_a, along_b = offsets(axes.inner, term)
                a_values, b_values = [row[along_a] for row in rows], [column[along_b] for column in columns]
                for total, product in zip(sums, (a * b for a in a_values for b in b_values), strict=True):
                    total.set(total + product)
            for number, part in enumerate(sums):
                totals[number] = totals[number] + part
        return totals

    def one_output(self, row: k.Value, column: k.Value) -> k.Value:
        """Compute one output, with the lanes dividing its terms among them."""
        (lane, _), lanes, axes = k.position(), k.target().lanes, self._axes
        a_row, b_column, total = self._row(row), self._column(column), k.var(0.0)
        for first in k.loop(0, axes.depth, 16 * lanes):
            products = []
            for term in (first + number * lanes + lane for number in range(16)):
                along_a, along_b = offsets(axes.inner, term)
                products.append(
                    a_row.load(along_a, term < axes.depth) * b_column.load(along_b, term < axes.depth)
                )
            total.set(total + k.add_up(products))
        return k.subgroup.sum(total.get())


@k.kernel(subgroup=True)
def _matmul_float32_fallback(
    out: k.Ref,
    a: k.Ref,
    b: k.Ref,
    axes: _FallbackAxes,
    epilogue: Epilogue,
    flagged: FlaggedOutputs,
    *,
    activation: str | None,
    lane_columns: int,
) -> None:
    """A subgroup recomputes its whole strip if the tile has many flagged outputs, and otherwise only the NaNs."""
    strip = _OutputStrip(a, b, axes, lane_columns)
    side, lanes, lane = flagged.side, k.target().lanes, k.position()[0]
    down, across = ceil_div(axes.m, side), ceil_div(axes.n, side)
    count = flagged.counts[(strip.matrix * down + strip.top // side) * across + strip.left // side]
    epilogue = epilogue._replace(activation=activation)
    with k.if_(count * 128 * 128 >= _MANY_FLAGGED * side * side):
        totals = strip.all_outputs()
        for number in k.loop(0, k.minimum(axes.m - strip.top, _ROWS) * lane_columns):
            row, column = strip.top + number // lane_columns, strip.columns[0] + number % lane_columns * lanes
            with k.if_(column < axes.n):
                store_with_epilogue(out, strip.offset(row, column), column, totals[number], epilogue)
    with k.else_(), k.if_(count > 0):
        # `pending` has a bit for each of this lane's outputs that is NaN. The subgroup takes them one at a time.
        pending, chosen = k.var(0, k.i32), k.var(0, k.i32)
        for bit in range(_ROWS * lane_columns):
            row, column = strip.top + bit // lane_columns, strip.columns[bit % lane_columns]
            marked = out.load(strip.offset(row, column), (row < axes.m) & (column < axes.n))
            pending.set(pending | k.is_nan(marked).to(k.i32) << bit)

        def more() -> k.Value:
            lowest = k.popcount((pending & -pending) - 1)
            chosen.set(k.subgroup.min(k.where(pending != 0, lowest * lanes + lane, 32 * lanes).to(k.i32)))
            return chosen < 32 * lanes

        with k.while_(more):
            row = strip.top + chosen // (lanes * lane_columns)
            column = strip.left + chosen % (lanes * lane_columns)
            value = strip.one_output(row, column)
            with k.if_(lane == chosen % lanes):
                store_with_epilogue(out, strip.offset(row, column), column, value, epilogue)
                pending.set(pending & pending - 1)


def recompute_flagged(
    out: Array, problem: MatmulProblem, epilogue: Epilogue, flagged: FlaggedOutputs
) -> None:
    (count, m, n, depth), lanes = problem.sizes, out.device.target.lanes
    lane_columns = min(flagged.side // lanes, 4)
    axes = _FallbackAxes(m, n, depth, *map(tuple, problem.axis_groups()))
    launch(
        _matmul_float32_fallback, count * ceil_div(m, _ROWS) * ceil_div(n, lane_columns * lanes),
        out, problem.a, problem.b, axes, epilogue._replace(activation=None), flagged,
        activation=epilogue.activation, lane_columns=lane_columns,
    )  # fmt: skip
