"""Storing rows in parallel, so that of the updates that name one row, the last wins."""

from tensight import kernel as k
from tensight.algorithms.copy import fill
from tensight.array import Array, empty, launch
from tensight.ops.indexing.kernels.problem import Matrix, Rows, as_matrix, rows_of


@k.kernel(block=(256, 1))
def _scatter_claim(last: k.Ref, rows: Rows, *, is_first: bool) -> None:
    """The first launch leaves any one of a row's updates. So `last` needs no clearing, and few need an atomic."""
    update = k.position()[0]
    with rows.named_by(update) as row:
        if is_first:
            last[row] = update
        else:
            with k.if_(last[row] < update):
                last.atomic("max", row, update)


def last_updates(rows: Array, count: int) -> Array:
    """For each of `count` rows, the position of the last update that names it. Undefined for a row that none does."""
    last = empty((count,), k.i32, rows.device)
    for is_first in (True, False):
        launch(_scatter_claim, rows.size, last, Rows(rows, count), is_first=is_first)
    return last


@k.kernel(block=(256, 1))
def _scatter_positions(positions: k.Ref, rows: Rows, last: k.Ref) -> None:
    update = k.position()[0]
    with rows.named_by(update) as row:
        positions[update] = last[row]


def positions_of_last(rows: Array, last: Array) -> Array:
    """`last[rows]`. A row that is out of bounds gives a position that is too."""
    fill(positions := empty(rows.shape, k.i32, rows.device), 2**31 - 1)
    launch(_scatter_positions, rows.size, positions, Rows(rows, last.size), last)
    return positions


@k.kernel(block=(256, 1))
def _scatter_store(target: Matrix, rows: Rows, values: Matrix, last: k.Ref | None) -> None:
    update, column = rows.split(k.position()[0])
    with (
        rows.named_by(update) as row,
        k.if_(k.constant(True, k.bool_) if last is None else last[row] == update),
    ):
        target.data[target.at(row, column)] = values.read(update, column)


def store_rows(target: Array, rows: Array, values: Array, last: Array | None) -> None:
    """Store the updates that `last_updates` chose, or with None all."""
    launch(_scatter_store, values.size, as_matrix(target), rows_of(target, rows), as_matrix(values), last)
