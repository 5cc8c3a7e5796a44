"""Blocked LU on a GPU, for any number of matrices.

A workgroup holds a strip of a few columns, with some rows in each item's registers. It takes in the multipliers of
each strip before its own, and then factorises that. In a launch, one workgroup does so for a matrix's next few
strips, while the others bring the later ones up to date. A strip of the right-hand side stays in registers throughout.
"""

import math
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.rounding import ceil_div, power_of_two, round_up
from tensight.array import Array, empty, launch
from tensight.backends import Device
from tensight.ops.linalg.batches import load_run, store_run
from tensight.ops.linalg.kernels.gpu_pivoting import FREE, HeldRows, Source, padded_entry, substituted
from tensight.ops.linalg.kernels.scaling import Product

LARGEST = {"cuda": 2048, "webgpu": 1024}
_MOST_ITEMS = 256
_HELD_BYTES = 384  # of a strip, by one item, which holds as much again of the multipliers
_NARROW, _WIDE = 8, 16
_ROWS_AT_ONCE = 128  # for each unit of a device's parallelism, past which a launch's updates wait for memory


class _Strip(NamedTuple):
    items: int
    rows: int
    """Of one item."""
    width: int


def _strip(size: int, dtype: k.DType, device: Device) -> _Strip:
    rows = round_up(ceil_div(size, _MOST_ITEMS), 2)
    is_wide = device.kind == "cuda" and rows * _WIDE * dtype.itemsize <= _HELD_BYTES
    return _Strip(round_up(ceil_div(size, rows), k.WARP), rows, _WIDE if is_wide else _NARROW)


def fits(size: int, dtype: k.DType, device: Device) -> bool:
    _, rows, width = _strip(size, dtype, device)
    return size <= LARGEST[device.kind] and rows * width * dtype.itemsize <= _HELD_BYTES


def padded(size: int, dtype: k.DType, device: Device) -> int:
    """The size, rounded up to whole strips and items."""
    _, rows, width = _strip(size, dtype, device)
    order: int = round_up(size, math.lcm(rows, width))
    return order


def _greatest(value: k.Value) -> k.Value:
    """Over the workgroup. In a loop, another barrier must follow."""
    return k.workgroup.reduce(lambda a, b: [k.maximum(*a, *b)], [value], is_fenced=True)[0]


class _Work(NamedTuple):
    entries: Any
    """(matrices, order, order), column by column."""
    marks: Any
    """(matrices, strips, order): as each strip left them."""
    count: Any
    size: Any
    order: Any
    """The `padded` size. The matrix is padded with the identity."""


class _Matrix(HeldRows):
    """An item's share of a strip of `columns`. Items past the last row load that one's."""

    def __init__(self, work: _Work, item: k.Value, strip: _Strip, columns: int) -> None:
        self.work, self.item, self.strip, self.x = work, item, strip, k.position()[0]
        super().__init__(self.x * strip.rows, work.order, strip.rows, columns, work.entries.dtype)
        self.strips, self.exists = work.order // strip.width, self.exist[0]
        self.place = k.minimum(self.top, work.order - strip.rows)
        self.entries = work.entries.shifted(item * work.order * work.order + self.place)

    def record(self, number: k.Value) -> k.Ref:
        """The marks that a strip left."""
        found: k.Ref = self.work.marks.shifted((self.item * self.strips + number) * self.work.order)
        return found

    def recall(self, number: k.Value) -> None:
        for mark, value in zip(
            self.marks, load_run(self.record(number), self.place, self.strip.rows), strict=True
        ):
            mark.set(value)

    def fill(self, source: Source | None, first: k.Value, columns: k.Value) -> None:
        """From the columns of `source` that start at `first`. None stands for the identity."""
        for n, entries in enumerate(self.held):
            for at, entry in enumerate(entries):
                entry.set(
                    padded_entry(source, self.item, self.top + n, first + at, (self.work.size, columns))
                )

    def pivots(self) -> list[k.Value]:
        """Once every row is used."""
        return [self.entries[(mark >> 1) * self.work.order + n] for n, mark in enumerate(self.marks)]

    def load(self, number: k.Value, wanted: k.Value) -> list[tuple[k.Value, ...]]:
        _, rows, width = self.strip
        columns = [
            load_run(self.entries, (number * width + at) * self.work.order, rows, mask=wanted)
            for at in range(width)
        ]
        return list(zip(*columns, strict=True))

    def store(self, column: k.Value, values: list[k.Value]) -> None:
        with k.if_(self.exists):
            store_run(self.entries, column * self.work.order, values)

    def take_in(self, number: k.Value, scales: list[k.Value] | None = None) -> None:
        """A strip's steps: forward, or given the pivots' reciprocals, backward, which leaves the rows unscaled."""
        width, columns, dtype = self.strip.width, len(self.held[0]), self.entries.dtype
        corner, given, known = (k.shared(width * size, dtype) for size in (width, columns, columns))
        diagonal = k.shared(width, dtype)
        steps = [(mark >> 1) - number * width for mark in self.marks]
        changes = self.exists & (k.minimum(*steps) < width if scales else k.maximum(*steps) >= 0)
        factors = self.load(number, changes)
        for n, step in enumerate(steps):
            with k.if_(self.exists & (step >= 0) & (step < width)):
                store_run(corner, step * width, factors[n])
                store_run(given, step * columns, self.held[n])
                if scales:
                    diagonal[step] = scales[n]
        k.barrier()
        with k.if_(self.x < columns):
            column = [given[at * columns + self.x] for at in range(width)]
            found = substituted(
                column, lambda at: load_run(corner, at * width, width), diagonal if scales else None
            )
            for at, value in enumerate(found):
                known[at * columns + self.x] = value
        k.barrier()
        with k.if_(changes):
            for at in range(width)[:: -1 if scales else 1]:
                parts = load_run(known, at * columns, columns)
                for entries, amounts, step in zip(self.held, factors, steps, strict=True):
                    amount = k.where(step < at if scales else step > at, -amounts[at], 0.0)
                    for entry, part in zip(entries, parts, strict=True):
                        entry.set(k.fma(amount, part, entry))

    def factorise(self, number: k.Value) -> None:
        items, _, width = self.strip
        boards = k.shared(
            2 * width, self.entries.dtype
        )  # they take turns, for a lone warp has no other barrier
        for step in k.loop(number * width, (number + 1) * width):
            board = boards.shifted(step % 2 * width)
            self.store(step, self.eliminate(step, board, items, _greatest))
        with k.if_(self.exists):
            store_run(self.record(number), self.top, self.marks)


@k.kernel(padded=True)
def _advance(work: _Work, a: Source, since: k.Value, first: k.Value, stop: k.Value, *, strip: _Strip) -> None:
    """Factorise strips `first` to `stop`. They and the later ones have taken in all before `since`."""
    group, item = k.position()[1] // work.count, k.position()[1] % work.count
    matrix = _Matrix(work, item, strip, strip.width)
    with k.if_(first > 0):
        matrix.recall(first - 1)
    for number in k.loop(k.where(group == 0, first, stop + group - 1), stop + group):
        with k.if_(since == 0):
            matrix.fill(a, number * strip.width, work.size)
        with k.else_():
            for entries, values in zip(matrix.held, matrix.load(number, matrix.exists), strict=True):
                for entry, value in zip(entries, values, strict=True):
                    entry.set(value)
        for earlier in k.loop(since, k.where(group == 0, number, first)):
            matrix.take_in(earlier)
        with k.if_(group == 0):
            matrix.factorise(number)
        with k.else_():
            for at, column in enumerate(zip(*matrix.held, strict=True)):
                matrix.store(number * strip.width + at, list(column))


def _strips_a_launch(count: int, strips: int, order: int, device: Device) -> int:
    """More of them move less memory, and fewer keep more workgroups busy."""
    if count * k.WARP >= 2 * device.parallelism:
        return strips
    return min(max(count * strips * order // (_ROWS_AT_ONCE * device.parallelism), 1), strips)


def _factorised(a: Array) -> tuple[_Work, _Strip]:
    (count, size, _), device = a.shape, a.device
    strip, order = _strip(size, a.dtype, device), padded(size, a.dtype, device)
    strips, kernel, source = order // strip.width, _advance.with_workgroup(strip.items), Source(a, a.strides)
    entries = empty((count, order, order), a.dtype, device)
    work = _Work(entries, empty((count, strips, order), k.i32, device), count, size, order)
    together = _strips_a_launch(count, strips, order, device)
    for first in range(0, strips, together):
        since, stop = max(first - together, 0), min(first + together, strips)
        groups = 1 + (strips - stop if first else 0)
        launch(kernel, (strip.items, count * groups), work, source, since, first, stop, strip=strip)
    return work, strip


@k.kernel(padded=True)
def _substitute(
    work: _Work, b: Source | None, x: k.Ref, failed: k.Ref, columns: k.Value, *, strip: _Strip, taken: int
) -> None:
    y, groups = k.position()[1], ceil_div(columns, taken)
    matrix, first = _Matrix(work, y // groups, strip, taken), y % groups * taken
    last = matrix.strips - 1
    matrix.fill(b, first, columns)
    matrix.recall(last)
    pivots = matrix.pivots()
    # The identity's columns do not change until a step uses the row of one of their ones.
    start = 0 if b else k.minimum(FREE, *load_run(matrix.record(last), first, taken)) // (2 * strip.width)
    for number in k.loop(start, matrix.strips):
        matrix.take_in(number)
    scales = [1.0 / pivot for pivot in pivots]
    for done in k.loop(0, matrix.strips):
        matrix.take_in(last - done, scales)
    for entries, mark, scale in zip(matrix.held, matrix.marks, scales, strict=True):
        for at, entry in enumerate(entries):
            with k.if_(matrix.exists & (mark >> 1 < work.size) & (first + at < columns)):
                x[(matrix.item * work.size + (mark >> 1)) * columns + first + at] = entry * scale
    zeros = _greatest(k.add_up((pivot == 0.0).to(k.i32) for pivot in pivots))
    with k.if_((first == 0) & (matrix.x == 0)):
        failed[matrix.item] = zeros > 0


def _taken(count: int, columns: int, strip: _Strip, device: Device) -> int:
    """Narrow strips finish sooner, and wide ones do less work."""
    spread = power_of_two(ceil_div(count * columns * k.WARP, device.parallelism))
    return min(strip.width, 1 if columns == 1 else max(min(spread, power_of_two(columns)), 4))


def solve(a: Array, b: Array | None, x: Array, failed: Array) -> None:
    """No `b` stands for the identity."""
    (work, strip), (count, _, columns) = _factorised(a), x.shape
    taken, right = _taken(count, columns, strip, a.device), None if b is None else Source(b, b.strides)
    grid = strip.items, count * ceil_div(columns, taken)
    launch(
        _substitute.with_workgroup(strip.items),
        grid,
        work,
        right,
        x,
        failed,
        columns,
        strip=strip,
        taken=taken,
    )


@k.kernel(subgroup=True)
def _multiply_pivots(work: _Work, out: k.Ref, strips: k.Value) -> None:
    (lane, item), product = k.position(), Product(out.dtype)
    for row in k.loop(lane, work.order, k.WARP):
        mark = work.marks[((item + 1) * strips - 1) * work.order + row]
        pivot = work.entries[(item * work.order + (mark >> 1)) * work.order + row]
        product.include(k.where(mark & 1 == 0, pivot, -pivot))
    product.join(k.WARP)
    with k.subgroup.once():
        out[item] = product.result()


def det(a: Array, out: Array) -> None:
    work, strip = _factorised(a)
    launch(_multiply_pivots, len(a), work, out, work.order // strip.width)
