"""Blocked LU on the CPU, for matrices too large or too few to take a lane each.

The matrix and its right-hand side are kept as strips of columns, a few vectors wide. A strip takes in the row
exchanges and the multipliers of each one before it, and is then factorised. A subgroup does all of a matrix; or, if
the matrices are few and large, each launch has a subgroup for each strip.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from tensight import kernel as k
from tensight.algorithms.rounding import ceil_div, round_up
from tensight.array import Array, empty, launch
from tensight.ops.linalg.kernels.scaling import Product

Row: TypeAlias = Sequence[k.Value]

LARGEST = 4096
"""Past this order a strip no longer stays in the cache."""
_WIDTH = 32  # of a strip
_SHARED_FROM = 96  # the order at which it pays to share one matrix among threads


class _Work(NamedTuple):
    entries: Any
    """(matrices, strips, order, width)"""
    pivots: Any
    """(matrices, order): the row that each was exchanged with."""
    size: Any
    order: Any
    """The size, rounded up to whole blocks of rows. The matrix is padded with the identity."""
    panels: Any
    """The strips of the matrix. Those of the right-hand side follow."""
    strips: Any


def _block_rows(target: k.Target, dtype: k.DType) -> int:
    """As many as stay in registers."""
    return 2 * target.lanes // dtype.itemsize


class _Matrix:
    def __init__(self, work: _Work, item: k.Value) -> None:
        self.work = work
        self.entries = work.entries.shifted(item * work.strips * work.order * _WIDTH)
        self.pivots = work.pivots.shifted(item * work.order)
        self.columns = [k.position()[0] + first for first in range(0, _WIDTH, k.target().lanes)]
        self.block = _block_rows(k.target(), work.entries.dtype)

    def entry(self, strip: k.Value, row: k.Value, column: k.Operand) -> k.Value:
        found: k.Value = self.entries[(strip * self.work.order + row) * _WIDTH + column]
        return found

    def get(self, strip: k.Value, row: k.Value) -> Row:
        return [self.entry(strip, row, column) for column in self.columns]

    def put(self, strip: k.Value, row: k.Value, values: Row) -> None:
        for column, value in zip(self.columns, values, strict=True):
            self.entries[(strip * self.work.order + row) * _WIDTH + column] = value

    def diagonal(self, row: k.Value) -> k.Value:
        return self.entry(row // _WIDTH, row, row % _WIDTH)

    def steps(self, panel: k.Value) -> k.Value:
        return k.minimum(_WIDTH, self.work.order - panel * _WIDTH)

    def fill(self, strip: k.Value, first: k.Value, source: k.Ref | None, pitch: k.Value) -> None:
        """From the columns of `source` that start at `first`. None stands for the identity."""
        for row in k.loop(0, self.work.order):
            values = []
            for column in (first + column for column in self.columns):
                value, given = (
                    (column == row).to(self.entries.dtype),
                    (row < self.work.size) & (column < pitch),
                )
                if source is not None:
                    value = k.where(given, source.load(row * pitch + column, given), value)
                values.append(value)
            self.put(strip, row, values)

    def exchange(self, strip: k.Value, row: k.Value, other: k.Value) -> None:
        own, theirs = self.get(strip, row), self.get(strip, other)
        self.put(strip, other, own)
        self.put(strip, row, theirs)

    def factorise(self, strip: k.Value) -> None:
        """Each pass over the rows also finds the next pivot."""
        first, largest, chosen = strip * _WIDTH, k.var(-1.0, self.entries.dtype), k.var(strip * _WIDTH)

        def offer(row: k.Value, entry: k.Value) -> None:
            is_larger = abs(entry) > largest
            chosen.set(k.where(is_larger, row, chosen))
            largest.set(k.where(is_larger, abs(entry), largest))

        for row in k.loop(first, self.work.order):
            offer(row, self.entry(strip, row, 0))
        for step in k.loop(0, self.steps(strip)):
            top, following = first + step, k.minimum(step + 1, _WIDTH - 1)
            self.pivots[top] = chosen
            self.exchange(strip, top, chosen.get())
            pivot, beside, upper = (
                self.entry(strip, top, step),
                self.entry(strip, top, following),
                self.get(strip, top),
            )
            pivot = k.where(pivot == 0.0, 1.0, pivot)
            largest.set(-1.0)
            chosen.set(top + 1)
            for row in k.loop(top + 1, self.work.order):
                ratio = self.entry(strip, row, step) / pivot
                offer(row, k.fma(-ratio, beside, self.entry(strip, row, following)))
                values = [
                    k.where(column > step, k.fma(-ratio, above, own), k.where(column == step, ratio, own))
                    for column, above, own in zip(self.columns, upper, self.get(strip, row), strict=True)
                ]
                self.put(strip, row, values)

    def held(self, strip: k.Value, top: k.Value) -> list[list[k.Var]]:
        return [[k.var(value) for value in self.get(strip, top + n)] for n in range(self.block)]

    def subtract(
        self, held: list[list[k.Var]], top: k.Value, strip: k.Value, panel: k.Value, steps: tuple[Any, Any]
    ) -> None:
        """From a block of rows, the product of some of a panel's columns with the strip's rows of those numbers."""
        for step in k.loop(*steps):
            known = self.get(strip, panel * _WIDTH + step)
            for n, row in enumerate(held):
                _take(row, self.entry(panel, top + n, step), known)

    def eliminate(self, strip: k.Value, panel: k.Value) -> None:
        first = panel * _WIDTH
        for step in k.loop(0, self.steps(panel)):
            self.exchange(strip, first + step, self.pivots[first + step])
        for top in k.loop(first, self.work.order, self.block):
            held = self.held(strip, top)
            self.subtract(held, top, strip, panel, (0, k.minimum(top - first, _WIDTH)))
            with k.if_(top - first < _WIDTH):
                for n, row in enumerate(held):
                    for m in range(n):
                        _take(row, self.entry(panel, top + n, top - first + m), held[m])
            for n, row in enumerate(held):
                self.put(strip, top + n, row)

    def substitute(self, strip: k.Value) -> None:
        for done in k.loop(0, self.work.order, self.block):
            top = self.work.order - self.block - done
            held, own, inset = self.held(strip, top), top // _WIDTH, top % _WIDTH
            for panel in k.loop(own, self.work.panels):
                start = k.where(panel == own, inset + self.block, 0)
                self.subtract(held, top, strip, panel, (start, self.steps(panel)))
            for n, row in reversed(list(enumerate(held))):
                for m in range(n + 1, self.block):
                    _take(row, self.entry(own, top + n, inset + m), held[m])
                for value in row:
                    value.set(value / self.entry(own, top + n, inset + n))
                self.put(strip, top + n, row)


def _take(row: Sequence[k.Var], amount: k.Value, other: Row) -> None:
    for value, part in zip(row, other, strict=True):
        value.set(k.fma(-amount, part, value))


@k.kernel(subgroup=True)
def _advance(work: _Work, a: k.Ref, first: k.Value, stop: k.Value, subgroups: k.Value) -> None:
    """Factorise strips `first` to `stop`. They and the later ones have taken in all before `first - 1`."""
    item, subgroup = k.position()[1] // subgroups, k.position()[1] % subgroups
    matrix = _Matrix(work, item)
    for strip in k.loop(first + subgroup, work.panels, subgroups):
        with k.if_(first == 0):
            matrix.fill(strip, strip * _WIDTH, a.shifted(item * work.size * work.size), work.size)
        for panel in k.loop(k.maximum(first - 1, 0), k.minimum(strip, stop - 1)):
            matrix.eliminate(strip, panel)
        with k.if_(strip < stop):
            matrix.factorise(strip)


def _factorised(a: Array, columns: int) -> _Work:
    """With room for the columns of a right-hand side."""
    (count, size, _), device = a.shape, a.device
    order, panels = round_up(size, _block_rows(device.target, a.dtype)), ceil_div(size, _WIDTH)
    strips = panels + ceil_div(columns, _WIDTH)
    entries = empty((count, strips, order, _WIDTH), a.dtype, device)
    work = _Work(entries, empty((count, order), k.i32, device), size, order, panels, strips)
    if count >= 2 * device.parallelism or size < _SHARED_FROM:
        launch(_advance, count, work, a, 0, panels, 1)
    else:
        for panel in range(panels):
            launch(_advance, count * (panels - panel), work, a, panel, panel + 1, panels - panel)
    return work


@k.kernel(subgroup=True)
def _solve(work: _Work, b: k.Ref | None, x: k.Ref, failed: k.Ref, columns: k.Value) -> None:
    subgroups = work.strips - work.panels
    item, number = k.position()[1] // subgroups, k.position()[1] % subgroups
    matrix, strip, singular = _Matrix(work, item), work.panels + number, k.var(False)
    matrix.fill(strip, number * _WIDTH, None if b is None else b.shifted(item * work.size * columns), columns)
    for panel in k.loop(0, work.panels):
        matrix.eliminate(strip, panel)
    matrix.substitute(strip)
    for row in k.loop(0, work.size):
        for inset, value in zip(matrix.columns, matrix.get(strip, row), strict=True):
            with k.if_((column := number * _WIDTH + inset) < columns):
                x[(item * work.size + row) * columns + column] = value
    with k.if_(number == 0):
        for row in k.loop(0, work.size):
            singular.set(singular | (matrix.diagonal(row) == 0.0))
        failed[item] = singular


def solve(a: Array, b: Array | None, x: Array, failed: Array) -> None:
    """No `b` stands for the identity."""
    work = _factorised(a, x.shape[-1])
    launch(_solve, len(a) * (work.strips - work.panels), work, b, x, failed, x.shape[-1])


@k.kernel(subgroup=True)
def _det(work: _Work, out: k.Ref) -> None:
    matrix, product = _Matrix(work, k.position()[1]), Product(out.dtype)
    for row in k.loop(0, work.size):
        pivot = matrix.diagonal(row)
        product.include(k.where(matrix.pivots[row] == row, pivot, -pivot))
        product.settle()
    out[k.position()[1]] = product.result()


def det(a: Array, out: Array) -> None:
    launch(_det, len(a), _factorised(a, 0), out)
