"""Gaussian elimination on a GPU, with a few consecutive rows in each thread's registers.

Pivoting is implicit: rows are never swapped, only tagged with the step at which they were the pivot row. A tag is
`2 * step + parity`. The parity is 1 if an odd number of rows below this one were pivot rows before it, so the parities
of all rows add up to that of the permutation, which is the determinant's sign.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensight import kernel as k
from tensight.algorithms.rounding import power_of_two
from tensight.ops.linalg.kernels.scaling import magnitude_bits
from tensight.ops.linalg.kernels.vector_access import load_consecutive, store_consecutive

NOT_PIVOTED = 1 << 20
"""The step in the tag of a row that has not been a pivot row yet. It is later than any real step."""


def pivot_step(tag: k.Value) -> k.Value:
    return tag >> 1


def with_parity_sign(pivot: k.Value, tag: k.Value) -> k.Value:
    """A row's factor of the determinant."""
    return k.where(tag & 1 == 0, pivot, -pivot)


class StridedStack(NamedTuple):
    """A stack of matrices in any layout, as a kernel's argument."""

    data: Any
    strides: Any


def padded_entry(
    stack: StridedStack | None, batch: k.Value, row: k.Value, column: k.Value, shape: tuple[k.Value, k.Value]
) -> k.Value:
    """An entry of a matrix. Outside its `shape`, or if `stack` is None, the identity's entry."""
    if stack is None:
        return row == column
    inside, (batch_stride, row_stride, column_stride) = (row < shape[0]) & (column < shape[1]), stack.strides
    value = stack.data.load(batch * batch_stride + row * row_stride + column * column_stride, inside)
    return k.where(inside, value, (row == column).to(value.dtype))


def _split_reciprocal(pivot: k.Value) -> tuple[k.Value, k.Value]:
    """1 / pivot as two factors, because the reciprocal of a subnormal number overflows. Their product is 0 for 0."""
    prescale = k.where(abs(pivot) < float(np.finfo(pivot.dtype).tiny), k.constant(2.0**60, pivot.dtype), 1.0)
    return prescale, k.where(pivot == 0.0, 0.0, 1.0 / (pivot * prescale))


class RegisterRows:
    """One thread's consecutive rows of a matrix, from `first_row`, and their tags."""

    def __init__(
        self, first_row: k.Value, height: k.Operand, rows: int, columns: int, dtype: k.DType
    ) -> None:
        self.first_row, self.in_range = first_row, [first_row + n < height for n in range(rows)]
        self.rows = [[k.var(0.0, dtype) for _ in range(columns)] for _ in range(rows)]
        self.tags = [k.var(2 * NOT_PIVOTED, k.i32) for _ in range(rows)]

    def _choose_pivot_row(self, threads: int, group_max: Callable[[k.Value], k.Value]) -> k.Value:
        # A row's key is its first entry's magnitude, with the low bits replaced by the row's number, counted down so
        # that the upper row wins a tie. One maximum then finds both the largest entry and its row.
        mask, first_row = power_of_two(threads * len(self.rows)) - 1, self.first_row.to(k.i32)
        keys = [
            k.where(
                in_range & (tag >= 2 * NOT_PIVOTED), magnitude_bits(row[0]) & ~mask | mask - first_row - n, -1
            )
            for n, (row, tag, in_range) in enumerate(zip(self.rows, self.tags, self.in_range, strict=True))
        ]
        return mask - (group_max(k.tree_reduce(k.maximum, keys)) & mask)

    def eliminate(
        self, step: k.Value, pivot_buffer: k.Ref, threads: int, group_max: Callable[[k.Value], k.Value]
    ) -> list[k.Value]:
        """Eliminate the first column, and return its finished entries: L's multipliers, and U's in pivot rows.

        The other columns shift left by one, so that every step is the same code on the same registers.

        Args:
            step: The number of the column in the whole matrix.
            pivot_buffer: Shared memory through which the pivot row is broadcast.
            threads: How many threads hold the matrix's rows.
            group_max: Gives each of those threads the maximum of their values.
        """
        chosen = self._choose_pivot_row(threads, group_max)
        for n, tag in enumerate(self.tags):
            with k.if_(self.first_row + n == chosen):
                store_consecutive(pivot_buffer, 0, self.rows[n])
                tag.set(2 * step + (tag & 1))
        k.barrier()
        pivot, *pivot_row = load_consecutive(pivot_buffer, 0, len(self.rows[0]))
        (prescale, reciprocal), finished = _split_reciprocal(pivot), []
        for n, (row, tag) in enumerate(zip(self.rows, self.tags, strict=True)):
            is_active, own = tag >= 2 * NOT_PIVOTED, row[0].get()
            # Exactly 1 for equals, so that equal rows cancel.
            ratio = k.where(is_active, k.where(own == pivot, 1.0, own * prescale * reciprocal), 0.0)
            finished.append(k.where(is_active, ratio, own))
            for entry, next_entry, part in zip(row, row[1:], pivot_row, strict=False):
                entry.set(k.fma(-ratio, part, next_entry))
            tag.set(tag ^ (is_active & (self.first_row + n < chosen)).to(k.i32))
        return finished


def substitute(
    column: list[k.Value], factor_row: Callable[[int], list[k.Value]], reciprocals: k.Ref | None
) -> list[k.Value]:
    """Forward substitution of a column with L or, given the pivots' `reciprocals`, back substitution with U.

    `factor_row` loads the row of L and U that belongs to a step. Terms are subtracted one by one, in the order of
    `eliminate`, so that equal rows cancel exactly.
    """
    solved: dict[int, k.Value] = {}
    for step in range(len(column))[:: -1 if reciprocals else 1]:
        value, factors = column[step], factor_row(step)
        for earlier, part in solved.items():
            value = k.fma(-factors[earlier], part, value)
        solved[step] = value * reciprocals[step] if reciprocals else value
    return [solved[step] for step in range(len(column))]
