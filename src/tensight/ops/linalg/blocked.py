"""Blocked LU on a GPU, for any number of matrices with up to as many rows as a workgroup has items.

A workgroup factorises a panel of columns with a row in each item's registers, and a second launch carries that
through the later columns and the right-hand side. Rows are never exchanged, only marked as used.
"""

from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.array import Array, empty, launch
from tensight.ops.linalg.batches import load_run, store_run
from tensight.ops.linalg.scaling import Product
from tensight.ops.linalg.small import quotient
from tensight.ops.linalg.workgroup import pivot_row, sized
from tensight.ops.rounding import round_up

LARGEST = 1024
_PANEL = 16  # columns of a panel, and rows that an item updates
_ITEMS_STEP = 128
_USED = -1


class _Work(NamedTuple):
    given: Any
    """(matrices, order, pitch): the matrix and then the right-hand side. The multipliers replace the matrix."""
    upper: Any
    """The same, made triangular, with its rows in the order of their use."""
    marks: Any
    """For each row `_USED`, or else whether an odd number of later rows are."""
    rows: Any
    """For each step, the row that it used."""
    pivots: Any
    """For each step, with the sign of the exchanges that would bring its row there."""
    order: Any
    """The size, rounded up to whole panels. The matrix is padded with the identity."""
    pitch: Any


@k.kernel(block=(32, 4))
def _fill(work: _Work, a: k.Ref, b: k.Ref | None, size: k.Value, columns: k.Value) -> None:
    column, line = k.position()
    row, right = line % work.order, column - work.order
    source, value = line // work.order * size + row, k.var((column == row) | (right == row), a.dtype)
    with k.if_((row < size) & (column < size)):
        value.set(a[source * size + column])
    if b is not None:
        with k.if_((row < size) & (right >= 0) & (right < columns)):
            value.set(b[source * columns + right])
    work.given[line * work.pitch + column] = value
    with k.if_(column == 0):
        work.marks[line] = 0


@k.kernel(padded=True)
def _factorise(work: _Work, first: k.Value, *, items: int) -> None:
    x, item = k.position()
    start = item * work.order
    line = start + k.minimum(x, work.order - 1)
    mark = k.var(k.where(x < work.order, work.marks[line], _USED))
    was_free, held = (
        mark != _USED,
        [k.var(v) for v in load_run(work.given, line * work.pitch + first, _PANEL)],
    )
    board = k.shared(_PANEL, work.given.dtype)
    for step, entry in enumerate(held):
        row = pivot_row(entry, mark == _USED, x, items)
        with k.if_(x == row):
            store_run(board, 0, held)
            store_run(work.upper, (start + first + step) * work.pitch + first, held)
            work.rows[start + first + step] = row
            work.pivots[start + first + step] = k.where(mark == 0, entry, -entry)
            mark.set(_USED)
        k.barrier()
        with k.if_(mark != _USED):
            above = load_run(board, 0, _PANEL)
            entry.set(k.where(above[step] == 0.0, 0.0, quotient(entry, above[step])))
            for later, part in zip(held[step + 1 :], above[step + 1 :], strict=True):
                later.set(k.fma(-entry, part, later))
            mark.set(mark ^ (x < row).to(k.i32))
    with k.if_(was_free):
        store_run(work.given, line * work.pitch + first, held)
        work.marks[line] = mark


def _less(value: k.Value, factors: list[k.Value], known: list[k.Value]) -> k.Value:
    """Term by term, as in a panel, so that a row which repeats another cancels exactly."""
    for factor, part in zip(factors, known, strict=True):
        value = k.fma(-factor, part, value)
    return value


@k.kernel(block=(32, 4))
def _eliminate(work: _Work, first: k.Value) -> None:
    """An item finishes its column of the panel's rows, and takes that from a block of the free ones."""
    x, y = k.position()
    column, top = first + _PANEL + x, y * _PANEL
    start, known = top - top % work.order, list[k.Value]()
    for step in range(_PANEL):
        at = (start + work.rows[start + first + step]) * work.pitch
        known.append(_less(work.given[at + column], load_run(work.given, at + first, _PANEL)[:step], known))
    with k.if_(top == start):
        for step, value in enumerate(known):
            work.upper[(start + first + step) * work.pitch + column] = value
    marks = load_run(work.marks, top, _PANEL)
    with k.if_(k.maximum(*marks) != _USED):
        found = _updated(work.given, top, work.pitch, first, column, known)
        for mark, (place, value) in zip(marks, found, strict=True):
            with k.if_(mark != _USED):
                work.given[place] = value


def _updated(
    matrix: k.Ref, top: k.Value, pitch: k.Value, first: k.Value, column: k.Value, known: list[k.Value]
) -> list[tuple[k.Value, k.Value]]:
    """The places and new values of a block of rows. All are loaded first, as no load could overtake a store."""
    starts = [(top + n) * pitch for n in range(_PANEL)]
    return [
        (at + column, _less(matrix[at + column], load_run(matrix, at + first, _PANEL), known))
        for at in starts
    ]


@k.kernel(block=(32, 4))
def _substitute(work: _Work, x: k.Ref, first: k.Value, size: k.Value, columns: k.Value) -> None:
    """An item finds a panel's unknowns, and either writes them or takes them from a block of the rows above."""
    number, y = k.position()
    blocks = first // _PANEL + 1
    item, row, column, known = y // blocks, y % blocks * _PANEL, work.order + number, list[k.Value]()
    for step in reversed(range(_PANEL)):
        at = (item * work.order + first + step) * work.pitch
        factors = load_run(work.upper, at + first, _PANEL)
        known.insert(0, _less(work.upper[at + column], factors[step + 1 :], known) / factors[step])
    with k.if_(row < first):
        for place, value in _updated(work.upper, item * work.order + row, work.pitch, first, column, known):
            work.upper[place] = value
    with k.else_():
        for step, value in enumerate(known):
            with k.if_(first + step < size):
                x[(item * size + first + step) * columns + number] = value


@k.kernel(block=(32, 1))
def _conclude(pivots: k.Ref, out: k.Ref, order: k.Value) -> None:
    """The determinant or, as a bool, whether the matrix is singular."""
    item, product, singular = k.position()[0], Product(pivots.dtype), k.var(False)
    for first in k.loop(0, order, _PANEL):
        for pivot in load_run(pivots, item * order + first, _PANEL):
            product.include(pivot)
            singular.set(singular | (pivot == 0.0))
        product.settle()
    out[item] = singular if out.dtype == k.bool_ else product.result()


def _factorised(a: Array, b: Array | None, columns: int) -> _Work:
    (count, size, _), device = a.shape, a.device
    order = round_up(size, _PANEL)
    pitch, items = round_up(order + columns, 8), round_up(order, _ITEMS_STEP)
    matrices = [empty((count, order, pitch), a.dtype, device) for _ in range(2)]
    lists = [empty((count, order), dtype, device) for dtype in (k.i32, k.i32, a.dtype)]
    work = _Work(*matrices, *lists, order, pitch)  # type: ignore[call-arg]
    launch(_fill, (pitch, count * order), work, a, b, size, columns)
    for first in range(0, order, _PANEL):
        launch(sized(_factorise, items), (items, count), work, first, items=items)
        launch(_eliminate, (order + columns - first - _PANEL, count * order // _PANEL), work, first)
    return work


def solve(a: Array, b: Array | None, x: Array, failed: Array) -> None:
    """No `b` stands for the identity."""
    count, size, columns = x.shape
    work = _factorised(a, b, columns)
    for first in reversed(range(0, work.order, _PANEL)):
        launch(_substitute, (columns, count * (first // _PANEL + 1)), work, x, first, size, columns)
    launch(_conclude, count, work.pivots, failed, work.order)


def det(a: Array, out: Array) -> None:
    work = _factorised(a, None, 0)
    launch(_conclude, len(a), work.pivots, out, work.order)
