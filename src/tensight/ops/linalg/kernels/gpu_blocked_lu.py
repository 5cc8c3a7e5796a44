"""Blocked LU on a GPU, for any number of matrices.

A workgroup holds a panel of a few columns, with some of its rows in each thread's registers. It updates the panel with
the multipliers of each panel before it, and then factorises it. Rows are tagged, not swapped: see `gpu_pivoting`.

In each launch, one workgroup per matrix factorises the next few panels. Meanwhile the others update the later panels
with those of the launch before, so that the updates overlap the serial part. A panel of the right-hand side stays in
registers through both substitutions.
"""

import math
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.rounding import ceil_div, power_of_two, round_up
from tensight.array import Array, empty, launch
from tensight.backends import Device
from tensight.ops.linalg.kernels.gpu_pivoting import (
    NOT_PIVOTED,
    RegisterRows,
    StridedStack,
    padded_entry,
    pivot_step,
    substitute,
    with_parity_sign,
)
from tensight.ops.linalg.kernels.scaling import ScaledProduct
from tensight.ops.linalg.kernels.vector_access import load_consecutive, store_consecutive

LARGEST = {"cuda": 2048, "webgpu": 1024}
"""The most rows of a matrix."""
_MOST_THREADS = 256
_REGISTER_BYTES = 384  # a thread's share of a panel; it holds as much again of another panel's multipliers
_NARROW_PANEL, _WIDE_PANEL = 8, 16
# Panel rows per launch, for each unit of the device's parallelism. With more, a launch's updates wait for memory.
_ROWS_PER_LAUNCH = 128


class _PanelLayout(NamedTuple):
    """How a panel is spread over a workgroup."""

    threads: int
    thread_rows: int
    width: int


def _panel_layout(size: int, dtype: k.DType, device: Device) -> _PanelLayout:
    rows = round_up(ceil_div(size, _MOST_THREADS), 2)
    is_wide = device.kind == "cuda" and rows * _WIDE_PANEL * dtype.itemsize <= _REGISTER_BYTES
    return _PanelLayout(
        round_up(ceil_div(size, rows), k.WARP), rows, _WIDE_PANEL if is_wide else _NARROW_PANEL
    )


def fits(size: int, dtype: k.DType, device: Device) -> bool:
    _, rows, width = _panel_layout(size, dtype, device)
    return size <= LARGEST[device.kind] and rows * width * dtype.itemsize <= _REGISTER_BYTES


def pad_size(size: int, dtype: k.DType, device: Device) -> int:
    """The size, rounded up to whole panels and to whole threads' rows."""
    _, rows, width = _panel_layout(size, dtype, device)
    padded_size: int = round_up(size, math.lcm(rows, width))
    return padded_size


def _workgroup_max(value: k.Value) -> k.Value:
    """In a loop, another barrier must come before this runs again."""
    return k.workgroup.reduce(lambda a, b: [k.maximum(*a, *b)], [value], is_fenced=True)[0]


class _LUWorkspace(NamedTuple):
    entries: Any
    """(matrices, padded_size, padded_size), column-major."""
    tags: Any
    """(matrices, panels, padded_size): the rows' tags after each panel was factorised."""
    count: Any
    size: Any
    padded_size: Any
    """The matrix is padded to this with the identity."""


class _PanelRows(RegisterRows):
    """A thread's rows of a panel of so many `columns`. Threads past the matrix's end load its last rows."""

    def __init__(self, workspace: _LUWorkspace, batch: k.Value, layout: _PanelLayout, columns: int) -> None:
        self.workspace, self.batch, self.layout, self.thread = workspace, batch, layout, k.position()[0]
        self.height, rows = workspace.padded_size, layout.thread_rows
        super().__init__(self.thread * rows, self.height, rows, columns, workspace.entries.dtype)
        self.panels, self.has_rows = self.height // layout.width, self.in_range[0]
        self.clamped_row = k.minimum(self.first_row, self.height - rows)
        self.entries = workspace.entries.shifted(batch * self.height * self.height + self.clamped_row)

    def tags_after(self, panel: k.Value) -> k.Ref:
        """All the rows' tags, as the factorisation of a panel left them."""
        tags: k.Ref = self.workspace.tags.shifted((self.batch * self.panels + panel) * self.height)
        return tags

    def load_tags(self, panel: k.Value) -> None:
        saved = load_consecutive(self.tags_after(panel), self.clamped_row, self.layout.thread_rows)
        for tag, value in zip(self.tags, saved, strict=True):
            tag.set(value)

    def fill(self, source: StridedStack | None, first: k.Value, source_width: k.Value) -> None:
        """Load the columns of `source` that start at `first`, or those of the identity if it is None."""
        shape = self.workspace.size, source_width
        for n, row in enumerate(self.rows):
            for at, entry in enumerate(row):
                entry.set(padded_entry(source, self.batch, self.first_row + n, first + at, shape))

    def pivots(self) -> list[k.Value]:
        """Each of this thread's rows' pivot, once the factorisation is complete."""
        return [self.entries[pivot_step(tag) * self.height + n] for n, tag in enumerate(self.tags)]

    def load_panel(self, panel: k.Value, mask: k.Value) -> list[tuple[k.Value, ...]]:
        """This thread's rows of a panel in the workspace."""
        _, rows, width = self.layout
        columns = [
            load_consecutive(self.entries, (panel * width + at) * self.height, rows, mask=mask)
            for at in range(width)
        ]
        return list(zip(*columns, strict=True))

    def store_column(self, column: k.Value, values: list[k.Value]) -> None:
        with k.if_(self.has_rows):
            store_consecutive(self.entries, column * self.height, values)

    def update(self, factored: k.Value, reciprocals: list[k.Value] | None = None) -> None:
        """Apply the steps of a `factored` panel: forward with L or, given the pivots' `reciprocals`, back with U.

        Back substitution leaves each row still to be multiplied by its reciprocal.
        """
        width, columns, dtype = self.layout.width, len(self.rows[0]), self.entries.dtype
        triangle, pivot_rows, solved = (k.shared(width * size, dtype) for size in (width, columns, columns))
        diagonal = k.shared(width, dtype)
        steps = [pivot_step(tag) - factored * width for tag in self.tags]  # counted from the panel's first
        is_affected = self.has_rows & (k.minimum(*steps) < width if reciprocals else k.maximum(*steps) >= 0)
        factors = self.load_panel(factored, is_affected)
        # Gather the factored panel's pivot rows in shared memory, in the order of their steps.
        for n, step in enumerate(steps):
            with k.if_(self.has_rows & (step >= 0) & (step < width)):
                store_consecutive(triangle, step * width, factors[n])
                store_consecutive(pivot_rows, step * columns, self.rows[n])
                if reciprocals:
                    diagonal[step] = reciprocals[n]
        k.barrier()
        # A triangular solve on those rows, with a thread for each column.
        with k.if_(self.thread < columns):
            column = [pivot_rows[at * columns + self.thread] for at in range(width)]
            column = substitute(
                column,
                lambda at: load_consecutive(triangle, at * width, width),
                diagonal if reciprocals else None,
            )
            for at, value in enumerate(column):
                solved[at * columns + self.thread] = value
        k.barrier()
        # Subtract each solved row from the rows whose steps come after it, or going backward, before it.
        with k.if_(is_affected):
            for at in range(width)[:: -1 if reciprocals else 1]:
                solved_row = load_consecutive(solved, at * columns, columns)
                for row, row_factors, step in zip(self.rows, factors, steps, strict=True):
                    amount = k.where(step < at if reciprocals else step > at, -row_factors[at], 0.0)
                    for entry, part in zip(row, solved_row, strict=True):
                        entry.set(k.fma(amount, part, entry))

    def factorise(self, panel: k.Value) -> None:
        """Unblocked LU of the updated panel in the registers. Stores its factors, and the tags after it."""
        threads, _, width = self.layout
        # Double-buffered: in a workgroup of one warp, `_workgroup_max` adds no barrier between two steps.
        pivot_buffers = k.shared(2 * width, self.entries.dtype)
        for step in k.loop(panel * width, (panel + 1) * width):
            pivot_buffer = pivot_buffers.shifted(step % 2 * width)
            self.store_column(step, self.eliminate(step, pivot_buffer, threads, _workgroup_max))
        with k.if_(self.has_rows):
            store_consecutive(self.tags_after(panel), self.first_row, self.tags)


@k.kernel(padded=True)
def _blocked_lu_factorise(
    workspace: _LUWorkspace,
    a: StridedStack,
    applied: k.Value,
    first: k.Value,
    stop: k.Value,
    *,
    layout: _PanelLayout,
) -> None:
    """A matrix's workgroup 0 factorises the panels from `first` up to `stop`. Each other one updates a later panel.

    Earlier launches have updated all these panels with those before `applied`. If that is none, they are still in `a`.
    """
    group, batch = k.position()[1] // workspace.count, k.position()[1] % workspace.count
    own = _PanelRows(workspace, batch, layout, layout.width)
    with k.if_(first > 0):
        own.load_tags(first - 1)
    for panel in k.loop(k.where(group == 0, first, stop + group - 1), stop + group):
        with k.if_(applied == 0):
            own.fill(a, panel * layout.width, workspace.size)
        with k.else_():
            for row, values in zip(own.rows, own.load_panel(panel, own.has_rows), strict=True):
                for entry, value in zip(row, values, strict=True):
                    entry.set(value)
        for factored in k.loop(applied, k.where(group == 0, panel, first)):
            own.update(factored)
        with k.if_(group == 0):
            own.factorise(panel)
        with k.else_():
            for at, column in enumerate(zip(*own.rows, strict=True)):
                own.store_column(panel * layout.width + at, list(column))


def _panels_per_launch(count: int, panels: int, padded_size: int, device: Device) -> int:
    """How many panels a launch factorises. More move less memory, and fewer keep more workgroups busy."""
    if count * k.WARP >= 2 * device.parallelism:
        return panels
    return min(max(count * panels * padded_size // (_ROWS_PER_LAUNCH * device.parallelism), 1), panels)


def _factorise(a: Array) -> tuple[_LUWorkspace, _PanelLayout]:
    (count, size, _), device = a.shape, a.device
    layout, padded_size = _panel_layout(size, a.dtype, device), pad_size(size, a.dtype, device)
    panels, kernel = padded_size // layout.width, _blocked_lu_factorise.with_workgroup(layout.threads)
    entries = empty((count, padded_size, padded_size), a.dtype, device)
    tags = empty((count, panels, padded_size), k.i32, device)
    workspace, source = _LUWorkspace(entries, tags, count, size, padded_size), StridedStack(a, a.strides)
    per_launch = _panels_per_launch(count, panels, padded_size, device)
    for first in range(0, panels, per_launch):
        applied, stop = max(first - per_launch, 0), min(first + per_launch, panels)
        groups = 1 + (panels - stop if first else 0)
        launch(
            kernel, (layout.threads, count * groups), workspace, source, applied, first, stop, layout=layout
        )
    return workspace, layout


@k.kernel(padded=True)
def _blocked_lu_substitute(
    workspace: _LUWorkspace,
    b: StridedStack | None,
    x: k.Ref,
    failed: k.Ref,
    columns: k.Value,
    *,
    layout: _PanelLayout,
    rhs_width: int,
) -> None:
    """Forward and back substitution, with a workgroup for each `rhs_width` columns of the right-hand side."""
    y, groups = k.position()[1], ceil_div(columns, rhs_width)
    own, first = _PanelRows(workspace, y // groups, layout, rhs_width), y % groups * rhs_width
    last = own.panels - 1
    own.fill(b, first, columns)
    own.load_tags(last)
    pivots = own.pivots()
    start: k.Operand = 0
    if b is None:  # a column of the identity does not change until the row of its 1 is the pivot row
        tags = load_consecutive(own.tags_after(last), first, rhs_width)
        start = k.minimum(NOT_PIVOTED, *tags) // (2 * layout.width)
    for panel in k.loop(start, own.panels):
        own.update(panel)
    reciprocals = [1.0 / pivot for pivot in pivots]
    for done in k.loop(0, own.panels):
        own.update(last - done, reciprocals)
    for row, tag, reciprocal in zip(own.rows, own.tags, reciprocals, strict=True):
        for at, entry in enumerate(row):
            with k.if_(own.has_rows & (pivot_step(tag) < workspace.size) & (first + at < columns)):
                x[(own.batch * workspace.size + pivot_step(tag)) * columns + first + at] = entry * reciprocal
    zeros = _workgroup_max(k.add_up((pivot == 0.0).to(k.i32) for pivot in pivots))
    with k.if_((first == 0) & (own.thread == 0)):
        failed[own.batch] = zeros > 0


def _rhs_width(count: int, columns: int, layout: _PanelLayout, device: Device) -> int:
    """The right-hand side's columns per workgroup. Narrow panels finish sooner, and wide ones do less work in all."""
    to_fill_device = power_of_two(ceil_div(count * columns * k.WARP, device.parallelism))
    return min(layout.width, 1 if columns == 1 else max(min(to_fill_device, power_of_two(columns)), 4))


def solve(a: Array, b: Array | None, x: Array, failed: Array) -> None:
    (workspace, layout), (count, _, columns) = _factorise(a), x.shape
    rhs_width = _rhs_width(count, columns, layout, a.device)
    rhs = None if b is None else StridedStack(b, b.strides)
    kernel = _blocked_lu_substitute.with_workgroup(layout.threads)
    grid = layout.threads, count * ceil_div(columns, rhs_width)
    launch(kernel, grid, workspace, rhs, x, failed, columns, layout=layout, rhs_width=rhs_width)


@k.kernel(subgroup=True)
def _blocked_lu_det(workspace: _LUWorkspace, out: k.Ref, logs: k.Ref | None, panels: k.Value) -> None:
    """A subgroup multiplies a matrix's pivots."""
    (lane, batch), product, height = k.position(), ScaledProduct(out.dtype), workspace.padded_size
    for row in k.loop(lane, height, k.WARP):
        tag = workspace.tags[((batch + 1) * panels - 1) * height + row]
        pivot = workspace.entries[(batch * height + pivot_step(tag)) * height + row]
        product.multiply(with_parity_sign(pivot, tag))
    product.reduce_over_lanes(k.WARP)
    with k.subgroup.once():
        for target, value in product.outputs(out, logs):
            target[batch] = value


def det(a: Array, out: Array, logs: Array | None = None) -> None:
    workspace, layout = _factorise(a)
    launch(_blocked_lu_det, a.shape[0], workspace, out, logs, workspace.padded_size // layout.width)
