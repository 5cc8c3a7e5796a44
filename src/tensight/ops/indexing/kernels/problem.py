"""What a scatter kernel is given, how a thread finds its update, and what the atomic kernels share."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.copy import fill
from tensight.array import Array, empty
from tensight.ops.elementwise.rules import RULES


class Matrix(NamedTuple):
    data: Any
    row_stride: Any
    column_stride: Any

    def at(self, row: k.Value, column: k.Operand) -> k.Value:
        return row * self.row_stride + self.column_stride * column  # type: ignore[no-any-return]

    def read(self, row: k.Value, column: k.Operand) -> k.Value:
        return self.data[self.at(row, column)]  # type: ignore[no-any-return]


def as_matrix(array: Array) -> Matrix:
    return Matrix(array, *array.strides)


class Rows(NamedTuple):
    """The row of the target that each update names."""

    indices: Any
    height: Any
    """How many rows the target has."""
    width: Any = None
    """Of a row. None for 1, which spares a division."""
    missed: Any = None
    """If given, it is set to 1 by an index that is out of bounds."""

    def named_by(self, update: k.Value) -> AbstractContextManager[k.Value]:
        return self.at(self.indices[update])

    @contextmanager
    def at(self, index: k.Value) -> Iterator[k.Value]:
        """A block that is given an index's row, and is skipped if that is out of bounds."""
        row = k.where(index < 0, index + self.height, index)
        with k.if_((row >= 0) & (row < self.height)):
            yield row.to(self.height.dtype)
        if self.missed is not None:
            with k.else_():
                self.missed[0] = 1

    def split(self, flat: k.Value) -> tuple[k.Value, k.Operand]:
        """The row and the column of an element."""
        return (flat, 0) if self.width is None else (flat // self.width, flat % self.width)

    def cell(self, row: k.Value, column: k.Operand) -> k.Value:
        """The inverse of `split`."""
        return row if self.width is None else row * self.width + column


def rows_of(target: Array, indices: Array, missed: Array | None = None) -> Rows:
    return Rows(indices, target.shape[0], None if target.shape[1] == 1 else target.shape[1], missed)


def filled(shape: tuple[int, ...], value: int, like: Array, dtype: k.DType = k.i32) -> Array:
    fill(array := empty(shape, dtype, like.device), value)
    return array


def raise_to(peaks: k.Ref, cell: k.Value, value: k.Value) -> None:
    """Few updates raise a maximum, and a load is cheaper than an atomic."""
    with k.if_(peaks[cell] < value):
        peaks.atomic("max", cell, value)


def combine(target: Matrix, rows: Rows, cell: k.Value, value: k.Value, rule: str) -> None:
    at = target.at(*rows.split(cell))
    target.data[at] = RULES[rule](target.data[at].to(value.dtype), value)
