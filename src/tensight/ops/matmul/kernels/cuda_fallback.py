"""Computes again, in plain float32, the outputs that tensor cores could not vouch for."""

from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.axes import Axis, offsets
from tensight.algorithms.epilogue import Epilogue, store_with_epilogue
from tensight.algorithms.rounding import ceil_div
from tensight.array import Array, launch
from tensight.ops.matmul.problem import ADDED_IN_A_ROW, Product

_ROWS = 8
_FEW_DOUBTS = 128  # for each 16,384 outputs; past this, computing them all is faster than one by one


class _Walk(NamedTuple):
    """The result is (count, m, n), contiguous; each group of axes has a's and b's strides."""

    m: Any
    n: Any
    depth: Any
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    inner: tuple[Axis, ...]


class Doubts(NamedTuple):
    """How many outputs of each square tile, at most, were left as NaN to be computed again."""

    counts: Any
    side: Any


class _Strip:
    """A subgroup's outputs: `_ROWS` rows, and `runs` columns for each lane."""

    def __init__(self, a: k.Ref, b: k.Ref, walk: _Walk, runs: int) -> None:
        (lane, subgroup), lanes = k.position(), k.target().lanes
        # Subgroups that run together take the same columns, and then the next rows, so both operands stay cached.
        down, across = ceil_div(walk.m, _ROWS), ceil_div(walk.n, lanes * runs)
        self.item, self.top = subgroup // (down * across), subgroup % down * _ROWS
        self.left = subgroup // down % across * (lanes * runs)
        self.columns = [self.left + number * lanes + lane for number in range(runs)]
        self._a, self._b, self._walk = a, b, walk

    def _row(self, row: k.Value) -> k.Ref:
        walk = self._walk
        return self._a.shifted(offsets(walk.batch, self.item)[0] + offsets(walk.rows, row)[0])

    def _column(self, column: k.Value) -> k.Ref:
        walk = self._walk
        return self._b.shifted(offsets(walk.batch, self.item)[1] + offsets(walk.columns, column)[1])

    def place(self, row: k.Value, column: k.Value) -> k.Value:
        at: k.Value = (self.item * self._walk.m + row) * self._walk.n + column
        return at

    def all_outputs(self) -> k.Ref:
        """The lane's, row by row. They are in memory, so that the epilogue can be a loop."""
        walk, size = self._walk, _ROWS * len(self.columns)
        rows = [self._row(k.minimum(self.top + row, walk.m - 1)) for row in range(_ROWS)]
        columns = [self._column(k.minimum(column, walk.n - 1)) for column in self.columns]
        totals = k.local(size, k.f32)
        for slot in k.loop(0, size):
            totals[slot] = 0
        for block in k.loop(0, walk.depth, ADDED_IN_A_ROW):
            sums = [k.var(0.0) for _ in range(size)]
            for term in k.loop(block, k.minimum(block + ADDED_IN_A_ROW, walk.depth)):
                along_a, along_b = offsets(walk.inner, term)
                own, theirs = [row[along_a] for row in rows], [column[along_b] for column in columns]
                for total, product in zip(sums, (a * b for a in own for b in theirs), strict=True):
                    total.set(total + product)
            for number, part in enumerate(sums):
                totals[number] = totals[number] + part
        return totals

    def one_output(self, row: k.Value, column: k.Value) -> k.Value:
        """By the whole subgroup."""
        (lane, _), lanes, walk = k.position(), k.target().lanes, self._walk
        own, theirs, total = self._row(row), self._column(column), k.var(0.0)
        for first in k.loop(0, walk.depth, 16 * lanes):
            products = []
            for term in (first + number * lanes + lane for number in range(16)):
                along_a, along_b = offsets(walk.inner, term)
                products.append(
                    own.load(along_a, term < walk.depth) * theirs.load(along_b, term < walk.depth)
                )
            total.set(total + k.add_up(products))
        return k.subgroup.total(total.get())


@k.kernel(subgroup=True)
def _mend(
    out: k.Ref,
    a: k.Ref,
    b: k.Ref,
    walk: _Walk,
    epilogue: Epilogue,
    doubts: Doubts,
    *,
    activation: str | None,
    runs: int,
) -> None:
    strip, side, lanes, lane = _Strip(a, b, walk, runs), doubts.side, k.target().lanes, k.position()[0]
    down, across = ceil_div(walk.m, side), ceil_div(walk.n, side)
    count = doubts.counts[(strip.item * down + strip.top // side) * across + strip.left // side]
    epilogue = epilogue._replace(activation=activation)
    with k.if_(count * 128 * 128 >= _FEW_DOUBTS * side * side):
        totals = strip.all_outputs()
        for number in k.loop(0, k.minimum(walk.m - strip.top, _ROWS) * runs):
            row, column = strip.top + number // runs, strip.columns[0] + number % runs * lanes
            with k.if_(column < walk.n):
                store_with_epilogue(out, strip.place(row, column), column, totals[number], epilogue)
    with k.else_(), k.if_(count > 0):
        waiting, chosen = k.var(0, k.i32), k.var(0, k.i32)
        for bit in range(_ROWS * runs):
            row, column = strip.top + bit // runs, strip.columns[bit % runs]
            marked = out.load(strip.place(row, column), (row < walk.m) & (column < walk.n))
            waiting.set(waiting | k.is_nan(marked).to(k.i32) << bit)

        def more() -> k.Value:
            lowest = k.popcount((waiting & -waiting) - 1)
            chosen.set(k.subgroup.least(k.where(waiting != 0, lowest * lanes + lane, 32 * lanes).to(k.i32)))
            return chosen < 32 * lanes

        with k.while_(more):
            row, column = strip.top + chosen // (lanes * runs), strip.left + chosen % (lanes * runs)
            value = strip.one_output(row, column)
            with k.if_(lane == chosen % lanes):
                store_with_epilogue(out, strip.place(row, column), column, value, epilogue)
                waiting.set(waiting & waiting - 1)


def mend(out: Array, product: Product, epilogue: Epilogue, doubts: Doubts) -> None:
    (count, m, n, depth), lanes = product.sizes, out.device.target.lanes
    runs, walk = min(doubts.side // lanes, 4), _Walk(m, n, depth, *map(tuple, product.groups()))
    launch(
        _mend, count * ceil_div(m, _ROWS) * ceil_div(n, runs * lanes), out, product.a, product.b, walk,
        epilogue._replace(activation=None), doubts, activation=epilogue.activation, runs=runs,
    )  # fmt: skip
