"""A step of Gaussian elimination on a GPU, with a few neighbouring rows in each item's registers.

Rows are never exchanged, only marked with the step that used them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensight import kernel as k
from tensight.algorithms.rounding import power_of_two
from tensight.ops.linalg.batches import load_run, store_run
from tensight.ops.linalg.kernels.scaling import magnitude

FREE = 1 << 20
"""The step of a row that none has used."""


class Source(NamedTuple):
    """A stack of matrices in any layout."""

    stack: Any
    strides: Any


def padded_entry(
    source: Source | None, item: k.Value, row: k.Value, column: k.Value, shape: tuple[k.Value, k.Value]
) -> k.Value:
    """Past the matrix's shape, or without a source, the identity's."""
    if source is None:
        return row == column
    given, (apart, down, across) = (row < shape[0]) & (column < shape[1]), source.strides
    found = source.stack.load(item * apart + row * down + column * across, given)
    return k.where(given, found, (row == column).to(found.dtype))


def _reciprocal(pivot: k.Value) -> tuple[k.Value, k.Value]:
    """As two factors, because that of a subnormal number overflows."""
    lift = k.where(abs(pivot) < float(np.finfo(pivot.dtype).tiny), k.constant(2.0**60, pivot.dtype), 1.0)
    return lift, k.where(pivot == 0.0, 0.0, 1.0 / (pivot * lift))


class HeldRows:
    """The rows from `top`, of which those before `order` exist."""

    def __init__(self, top: k.Value, order: k.Operand, rows: int, columns: int, dtype: k.DType) -> None:
        self.top, self.exist = top, [top + n < order for n in range(rows)]
        self.held = [[k.var(0.0, dtype) for _ in range(columns)] for _ in range(rows)]
        self.marks = [k.var(2 * FREE, k.i32) for _ in range(rows)]
        """Twice a row's step, plus 1 if an odd number of later rows were used before it."""

    def _choose(self, items: int, greatest: Callable[[k.Value], k.Value]) -> k.Value:
        # The row's number replaces the last bits of its entry, so that one maximum finds both.
        last, top = power_of_two(items * len(self.held)) - 1, self.top.to(k.i32)
        keys = [
            k.where(exists & (mark >= 2 * FREE), magnitude(entries[0]) & ~last | last - top - n, -1)
            for n, (entries, mark, exists) in enumerate(zip(self.held, self.marks, self.exist, strict=True))
        ]
        return last - (greatest(k.tree_reduce(k.maximum, keys)) & last)

    def eliminate(
        self, step: k.Value, board: k.Ref, items: int, greatest: Callable[[k.Value], k.Value]
    ) -> list[k.Value]:
        """Finish the first column and return it. The others move up, so that every step is the same code.

        The pivot's row passes through `board`, and `greatest` gives each of the items the greatest of their keys.
        """
        chosen = self._choose(items, greatest)
        for n, mark in enumerate(self.marks):
            with k.if_(self.top + n == chosen):
                store_run(board, 0, self.held[n])
                mark.set(2 * step + (mark & 1))
        k.barrier()
        pivot, *above = load_run(board, 0, len(self.held[0]))
        (lift, scale), finished = _reciprocal(pivot), []
        for n, (entries, mark) in enumerate(zip(self.held, self.marks, strict=True)):
            is_free, own = mark >= 2 * FREE, entries[0].get()
            # Exactly 1 for equals, so that equal rows cancel.
            ratio = k.where(is_free, k.where(own == pivot, 1.0, own * lift * scale), 0.0)
            finished.append(k.where(is_free, ratio, own))
            for entry, later, part in zip(entries, entries[1:], above, strict=False):
                entry.set(k.fma(-ratio, part, later))
            mark.set(mark ^ (is_free & (self.top + n < chosen)).to(k.i32))
        return finished


def substituted(
    column: list[k.Value], factors: Callable[[int], list[k.Value]], scales: k.Ref | None
) -> list[k.Value]:
    """A column after forward substitution or, given the pivots' reciprocals, backward. `factors` loads a step's row.

    It goes term by term, in the order of `eliminate`, so that equal rows cancel exactly.
    """
    found: dict[int, k.Value] = {}
    for step in range(len(column))[:: -1 if scales else 1]:
        value, amounts = column[step], factors(step)
        for before, part in found.items():
            value = k.fma(-amounts[before], part, value)
        found[step] = value * scales[step] if scales else value
    return [found[step] for step in range(len(column))]
