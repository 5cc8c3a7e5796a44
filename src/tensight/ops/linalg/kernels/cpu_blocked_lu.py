"""Blocked, left-looking LU on the CPU, for matrices too large or too few to take a lane each.

The matrix and its right-hand side are stored as panels of columns, a few vectors wide. A panel is updated with the
row swaps and multipliers of each panel before it, and is then factorised. This is fast because the panel stays in the
cache, and an update keeps a block of its rows in registers.

One subgroup, which is a vector on one core, does a whole matrix. If the matrices are few and large, there is instead
a launch for each panel, in which each remaining panel gets a subgroup.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from tensight import kernel as k
from tensight.algorithms.rounding import ceil_div, round_up
from tensight.array import Array, empty, launch
from tensight.ops.linalg.kernels.scaling import ScaledProduct

PanelRow: TypeAlias = Sequence[k.Value]
"""A row of a panel, as whole vectors."""

_LARGEST = 4096  # past this many rows a panel no longer stays in the cache
_LARGEST_NARROW_FLOAT64 = 128
_WIDTH = 32  # of a panel
_MULTITHREADED_FROM = 96  # the size at which it pays to share one matrix among cores


class _LUWorkspace(NamedTuple):
    entries: Any
    """(matrices, panels, padded_size, _WIDTH): the matrix's panels, and then the right-hand side's."""
    pivots: Any
    """(matrices, padded_size): the row that each was swapped with."""
    size: Any
    padded_size: Any
    """The size, rounded up to whole blocks of rows. The matrix is padded with the identity."""
    matrix_panels: Any
    panels: Any
    """The matrix's and the right-hand side's together."""


def suits(a: Array, dtype: k.DType) -> bool:
    """Without AVX-512, a row of a float64 panel takes half of the registers, and LAPACK is faster on a few matrices."""
    is_few = math.prod(a.shape[:-2]) < max(a.device.parallelism, 2)
    is_narrow = dtype == k.f64 and not a.device.target.is_avx512 and is_few
    return a.shape[-1] <= (_LARGEST_NARROW_FLOAT64 if is_narrow else _LARGEST)


def _block_rows(target: k.Target, dtype: k.DType) -> int:
    """How many rows of a panel stay in registers."""
    return 2 * target.lanes // dtype.itemsize


class _PanelMatrix:
    """One matrix of the workspace, inside a kernel. A `column` counts from the start of its panel."""

    def __init__(self, workspace: _LUWorkspace, batch: k.Value) -> None:
        self.workspace, self.height = workspace, workspace.padded_size
        self.entries = workspace.entries.shifted(batch * workspace.panels * self.height * _WIDTH)
        self.pivots = workspace.pivots.shifted(batch * self.height)
        self.columns = [k.position()[0] + first for first in range(0, _WIDTH, k.target().lanes)]
        self.block_rows = _block_rows(k.target(), workspace.entries.dtype)

    def entry(self, panel: k.Value, row: k.Value, column: k.Operand) -> k.Value:
        value: k.Value = self.entries[(panel * self.height + row) * _WIDTH + column]
        return value

    def load_row(self, panel: k.Value, row: k.Value) -> PanelRow:
        return [self.entry(panel, row, column) for column in self.columns]

    def store_row(self, panel: k.Value, row: k.Value, values: PanelRow) -> None:
        for column, value in zip(self.columns, values, strict=True):
            self.entries[(panel * self.height + row) * _WIDTH + column] = value

    def diagonal(self, row: k.Value) -> k.Value:
        return self.entry(row // _WIDTH, row, row % _WIDTH)

    def steps(self, panel: k.Value) -> k.Value:
        """The number of elimination steps in one of the matrix's panels. The last may have fewer."""
        return k.minimum(_WIDTH, self.height - panel * _WIDTH)

    def fill(self, panel: k.Value, first: k.Value, source: k.Ref | None, source_width: k.Value) -> None:
        """Copy in the columns of `source` that start at `first`, or those of the identity if it is None."""
        for row in k.loop(0, self.height):
            values = []
            for column in (first + column for column in self.columns):
                value = (column == row).to(self.entries.dtype)
                inside = (row < self.workspace.size) & (column < source_width)
                if source is not None:
                    value = k.where(inside, source.load(row * source_width + column, inside), value)
                values.append(value)
            self.store_row(panel, row, values)

    def swap_rows(self, panel: k.Value, row: k.Value, other: k.Value) -> None:
        own, theirs = self.load_row(panel, row), self.load_row(panel, other)
        self.store_row(panel, other, own)
        self.store_row(panel, row, theirs)

    def factorise(self, panel: k.Value) -> None:
        """Unblocked LU of an updated panel. Each step's pass over the rows also finds the next step's pivot."""
        first, largest, chosen = panel * _WIDTH, k.var(-1.0, self.entries.dtype), k.var(panel * _WIDTH)

        def consider_pivot(row: k.Value, entry: k.Value) -> None:
            is_larger = abs(entry) > largest
            chosen.set(k.where(is_larger, row, chosen))
            largest.set(k.where(is_larger, abs(entry), largest))

        for row in k.loop(first, self.height):
            consider_pivot(row, self.entry(panel, row, 0))
        for step in k.loop(0, self.steps(panel)):
            top, next_column = first + step, k.minimum(step + 1, _WIDTH - 1)
            self.pivots[top] = chosen
            self.swap_rows(panel, top, chosen.get())
            pivot, beside_pivot = self.entry(panel, top, step), self.entry(panel, top, next_column)
            pivot_row = self.load_row(panel, top)
            pivot = k.where(pivot == 0.0, 1.0, pivot)
            largest.set(-1.0)
            chosen.set(top + 1)
            for row in k.loop(top + 1, self.height):
                ratio = self.entry(panel, row, step) / pivot
                consider_pivot(row, k.fma(-ratio, beside_pivot, self.entry(panel, row, next_column)))
                values = [
                    k.where(column > step, k.fma(-ratio, above, own), k.where(column == step, ratio, own))
                    for column, above, own in zip(
                        self.columns, pivot_row, self.load_row(panel, row), strict=True
                    )
                ]
                self.store_row(panel, row, values)

    def load_block(self, panel: k.Value, top: k.Value) -> list[list[k.Var]]:
        return [[k.var(value) for value in self.load_row(panel, top + n)] for n in range(self.block_rows)]

    def subtract_product(
        self,
        block: list[list[k.Var]],
        top: k.Value,
        panel: k.Value,
        factored: k.Value,
        steps: tuple[Any, Any],
    ) -> None:
        """A small matmul: subtract from a block of `panel` the `factored` panel's columns in the range `steps`,
        times the rows of `panel` that those steps finished.
        """
        for step in k.loop(*steps):
            finished = self.load_row(panel, factored * _WIDTH + step)
            for n, row in enumerate(block):
                _subtract_multiple(row, self.entry(factored, top + n, step), finished)

    def update(self, panel: k.Value, factored: k.Value) -> None:
        """Apply a `factored` panel's row swaps and elimination steps to a later `panel`."""
        first = factored * _WIDTH
        for step in k.loop(0, self.steps(factored)):
            self.swap_rows(panel, first + step, self.pivots[first + step])
        for top in k.loop(first, self.height, self.block_rows):
            block = self.load_block(panel, top)
            self.subtract_product(block, top, panel, factored, (0, k.minimum(top - first, _WIDTH)))
            with k.if_(top - first < _WIDTH):  # a block of pivot rows, which also depend on each other
                for n, row in enumerate(block):
                    for m in range(n):
                        _subtract_multiple(row, self.entry(factored, top + n, top - first + m), block[m])
            for n, row in enumerate(block):
                self.store_row(panel, top + n, row)

    def back_substitute(self, panel: k.Value) -> None:
        """Solve with U, in place, for a panel of the right-hand side."""
        for done in k.loop(0, self.height, self.block_rows):
            top = self.height - self.block_rows - done
            # The block's diagonal entries lie in `own_panel`, from column `offset`.
            block, own_panel, offset = self.load_block(panel, top), top // _WIDTH, top % _WIDTH
            for factored in k.loop(own_panel, self.workspace.matrix_panels):
                start = k.where(factored == own_panel, offset + self.block_rows, 0)
                self.subtract_product(block, top, panel, factored, (start, self.steps(factored)))
            for n, row in reversed(list(enumerate(block))):
                for m in range(n + 1, self.block_rows):
                    _subtract_multiple(row, self.entry(own_panel, top + n, offset + m), block[m])
                for value in row:
                    value.set(value / self.entry(own_panel, top + n, offset + n))
                self.store_row(panel, top + n, row)


def _subtract_multiple(row: Sequence[k.Var], amount: k.Value, other: PanelRow) -> None:
    for value, part in zip(row, other, strict=True):
        value.set(k.fma(-amount, part, value))


@k.kernel(subgroup=True)
def _blocked_lu_factorise(
    workspace: _LUWorkspace, a: k.Ref, first: k.Value, stop: k.Value, subgroups: k.Value
) -> None:
    """Factorise the panels from `first` up to `stop`, and update the later ones, with `subgroups` for each matrix.

    Earlier launches have updated all these panels with those before `first - 1`.
    """
    batch, subgroup = k.position()[1] // subgroups, k.position()[1] % subgroups
    matrix, size = _PanelMatrix(workspace, batch), workspace.size
    for panel in k.loop(first + subgroup, workspace.matrix_panels, subgroups):
        with k.if_(first == 0):
            matrix.fill(panel, panel * _WIDTH, a.shifted(batch * size * size), size)
        for factored in k.loop(k.maximum(first - 1, 0), k.minimum(panel, stop - 1)):
            matrix.update(panel, factored)
        with k.if_(panel < stop):
            matrix.factorise(panel)


def _factorise(a: Array, columns: int) -> _LUWorkspace:
    """The LU of each matrix, in a workspace with capacity for a right-hand side of so many `columns`."""
    (count, size, _), device = a.shape, a.device
    padded_size, matrix_panels = round_up(size, _block_rows(device.target, a.dtype)), ceil_div(size, _WIDTH)
    panels = matrix_panels + ceil_div(columns, _WIDTH)
    entries = empty((count, panels, padded_size, _WIDTH), a.dtype, device)
    pivots = empty((count, padded_size), k.i32, device)
    workspace = _LUWorkspace(entries, pivots, size, padded_size, matrix_panels, panels)
    if count >= 2 * device.parallelism or size < _MULTITHREADED_FROM:
        launch(_blocked_lu_factorise, count, workspace, a, 0, matrix_panels, 1)
    else:
        for panel in range(matrix_panels):
            remaining = matrix_panels - panel
            launch(_blocked_lu_factorise, count * remaining, workspace, a, panel, panel + 1, remaining)
    return workspace


@k.kernel(subgroup=True)
def _blocked_lu_substitute(
    workspace: _LUWorkspace, b: k.Ref | None, x: k.Ref, failed: k.Ref, columns: k.Value
) -> None:
    """Forward and back substitution, with a subgroup for each panel of the right-hand side."""
    size, rhs_panels = workspace.size, workspace.panels - workspace.matrix_panels
    batch, rhs_panel = k.position()[1] // rhs_panels, k.position()[1] % rhs_panels
    matrix = _PanelMatrix(workspace, batch)
    panel, singular = workspace.matrix_panels + rhs_panel, k.var(False)
    matrix.fill(panel, rhs_panel * _WIDTH, None if b is None else b.shifted(batch * size * columns), columns)
    for factored in k.loop(0, workspace.matrix_panels):
        matrix.update(panel, factored)
    matrix.back_substitute(panel)
    for row in k.loop(0, size):
        for offset, value in zip(matrix.columns, matrix.load_row(panel, row), strict=True):
            with k.if_((column := rhs_panel * _WIDTH + offset) < columns):
                x[(batch * size + row) * columns + column] = value
    with k.if_(rhs_panel == 0):
        for row in k.loop(0, size):
            singular.set(singular | (matrix.diagonal(row) == 0.0))
        failed[batch] = singular


def solve(a: Array, b: Array | None, x: Array, failed: Array) -> None:
    workspace = _factorise(a, x.shape[-1])
    rhs_panels = workspace.panels - workspace.matrix_panels
    launch(_blocked_lu_substitute, a.shape[0] * rhs_panels, workspace, b, x, failed, x.shape[-1])


@k.kernel(subgroup=True)
def _blocked_lu_det(workspace: _LUWorkspace, out: k.Ref, logs: k.Ref | None) -> None:
    matrix, product = _PanelMatrix(workspace, k.position()[1]), ScaledProduct(out.dtype)
    for row in k.loop(0, workspace.size):
        pivot = matrix.diagonal(row)
        product.multiply(k.where(matrix.pivots[row] == row, pivot, -pivot))
        product.renormalise()
    for target, value in product.outputs(out, logs):
        target[k.position()[1]] = value


def det(a: Array, out: Array, logs: Array | None = None) -> None:
    launch(_blocked_lu_det, a.shape[0], _factorise(a, 0), out, logs)
