"""Householder QR of tall matrices on a GPU, as a tree (TSQR) with a tile of rows for each workgroup.

The tiles' R factors, stacked, are a shorter matrix with the same singular values and V, so a few passes reduce any
height. A thread keeps consecutive rows of one column in registers. A reflection is then a dot product and an update
of those registers, against a vector that is broadcast from shared memory.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.rounding import ceil_div, power_of_two, round_up
from tensight.array import Array, empty, launch
from tensight.ops.linalg.kernels.gpu_workgroup import interleaved_sum, select_by_index
from tensight.ops.linalg.kernels.orthogonal import householder
from tensight.ops.linalg.kernels.scaling import max_magnitude_bits, scale_for
from tensight.ops.linalg.kernels.vector_access import load_consecutive, store_consecutive

_MOST_ROWS = _MOST_THREADS = 256
_FEWEST_COLUMNS = _FEWEST_THREAD_ROWS = 4
_USUAL_THREAD_ROWS = 32
# A quarter of a multiprocessor's registers. A tile exceeds it where it must, to be twice as tall as it is wide.
_TILE_BYTES = 64 << 10


class _QRTile(NamedTuple):
    """The part of a matrix that a workgroup holds. All three sizes are powers of two."""

    rows: int
    columns: int
    thread_rows: int

    @property
    def threads(self) -> int:
        return self.rows // self.thread_rows * self.columns


def _choose_tile(height: int, width: int, dtype: k.DType) -> _QRTile:
    columns = max(power_of_two(width), _FEWEST_COLUMNS)
    rows = max(power_of_two(height), k.WARP * _FEWEST_THREAD_ROWS // columns)
    rows = min(rows, _MOST_ROWS, max(_TILE_BYTES // (columns * dtype.itemsize), 2 * columns))
    entries = rows * columns
    return _QRTile(
        rows, columns, max(min(_USUAL_THREAD_ROWS, rows, entries // k.WARP), entries // _MOST_THREADS)
    )


def reflector_entries(height: int, width: int, dtype: k.DType) -> int:
    """The number of entries in one matrix's Householder vectors."""
    rows: int = round_up(height, _choose_tile(height, width, dtype).rows)
    return rows * width


class _QRShape(NamedTuple):
    height: Any
    width: Any
    tiles: Any
    """In each matrix."""
    r_height: Any
    """The height of the tiles' R factors, stacked."""


class _Reflectors(NamedTuple):
    """Each tile's Q, as its reflections I - tau * v v' in order."""

    vectors: Any
    """(matrices * tiles, width, tile.rows)"""
    taus: Any
    """(matrices * tiles, width)"""


def _dot(a: list[k.Value], b: list[k.Var]) -> k.Value:
    return interleaved_sum([x * y for x, y in zip(a, b, strict=True)])


def _subtract_multiple(own: Sequence[k.Var], direction: Sequence[k.Value], amount: k.Value) -> None:
    for entry, part in zip(own, direction, strict=True):
        entry.set(entry - part * amount)


def _column_sum(partial_dots: k.Ref, start: k.Value, tile: _QRTile) -> k.Value:
    """The sum over the threads that hold one column, the first of which wrote at `start`."""
    return interleaved_sum([partial_dots[start + at] for at in range(0, tile.threads, tile.columns)])


@k.kernel(padded=True)
def _qr_factorise_tiles(
    a: k.Ref, r: k.Ref, reflectors: _Reflectors | None, shape: _QRShape, *, tile: _QRTile
) -> None:
    """Write each tile's R and, if wanted, its reflectors. The R of a tile that is not finite is NaN."""
    thread, group = k.position()
    height, width, tiles, r_height = shape
    batch, tile_index = group // tiles, group % tiles
    column, first = thread % tile.columns, thread // tile.columns * tile.thread_rows
    top, has_column = tile_index * tile.rows + first, column < width
    start = (batch * height + top) * width + column
    given = [a.load(start + at * width, has_column & (top + at < height)) for at in range(tile.thread_rows)]
    thread_maxima = k.workgroup.from_first_threads(max_magnitude_bits(given), tile.threads)
    scale = scale_for(k.maximum(*thread_maxima), a.dtype)
    own = [k.var(entry * scale.factor) for entry in given]
    # The step's column, whole and with its finished rows zeroed; each thread's dot product with it; the step's row.
    step_column, vector = k.shared(tile.rows, a.dtype), k.shared(tile.rows, a.dtype)
    partial_dots, step_row = k.shared(tile.threads, a.dtype), k.shared(tile.columns, a.dtype)
    for step in k.loop(0, width):
        with k.if_(column == step):
            store_consecutive(step_column, first, own)
        k.barrier()
        for row in k.loop(thread, tile.rows, tile.threads):
            vector[row] = k.where(row < step, 0.0, step_column[row])
        k.barrier()
        v = load_consecutive(vector, first, tile.thread_rows)
        partial_dots[thread] = _dot(v, own)
        with k.if_((step >= first) & (step < first + tile.thread_rows)):
            step_row[column] = select_by_index(own, step)
        k.barrier()
        head, own_head = step_row[step], step_row[column]
        norm, tau = householder(head, _column_sum(partial_dots, step, tile))
        along = (_column_sum(partial_dots, column, tile) + norm * own_head) * tau
        if tile.thread_rows > _USUAL_THREAD_ROWS:  # loading it again spares registers
            v = load_consecutive(vector, first, tile.thread_rows)
        # `v` lacks the norm in the step's row, which does no harm: that row is computed apart, and goes to memory.
        _subtract_multiple(own, v, k.where(column > step, along, 0.0))
        with k.if_((thread < width) & (tile_index * width + step < r_height)):
            entry = k.where(column == step, -norm, own_head - (head + norm) * along) * scale.inverse
            entry = k.where(scale.finite, k.where(column < step, 0.0, entry), float("nan"))
            r[(batch * r_height + tile_index * width + step) * width + column] = entry
        if reflectors is not None:
            for row in k.loop(thread, tile.rows, tile.threads):
                entry = k.where(row == step, head + norm, vector[row])
                reflectors.vectors[(group * width + step) * tile.rows + row] = entry
            with k.if_(thread == 0):
                reflectors.taus[group * width + step] = tau


@k.kernel(padded=True)
def _qr_apply_q(
    reflectors: _Reflectors,
    b: k.Ref,
    out: k.Ref,
    shape: _QRShape,
    b_width: k.Value,
    out_width: k.Value,
    *,
    tile: _QRTile,
    diagonal_signs: bool,
) -> None:
    """`out = Q @ b`: each workgroup applies a tile's reflections, last first, to `tile.columns` columns.

    Columns of `out` past those of `b` complete the full Q. They start as the unit vectors of the rows that no R holds.
    """
    x, group = k.position()
    height, width, tiles, r_height = shape
    thread, batch, tile_index = x % tile.threads, group // tiles, group % tiles
    column = x // tile.threads * tile.columns + thread % tile.columns
    first = thread // tile.columns * tile.thread_rows
    rows_below_r, extra_column = k.maximum(tile.rows - width, 1), k.maximum(column - b_width, 0)
    has_unit = (column >= b_width) & (extra_column // rows_below_r == tile_index)
    unit_row = k.where(has_unit, width + extra_column % rows_below_r, -1)
    b_rows = k.where(column < b_width, k.minimum(width, r_height - tile_index * width), 0)
    start = (batch * r_height + tile_index * width) * b_width + column
    if diagonal_signs:
        sign = k.where(b.load(start + column * b_width, column < b_rows) < 0.0, -1.0, 1.0)
        own = [k.var(k.where(column == first + at, sign, 0.0), out.dtype) for at in range(tile.thread_rows)]
    else:
        given = [
            b.load(start + (first + at) * b_width, first + at < b_rows) for at in range(tile.thread_rows)
        ]
        own = [k.var(k.where(unit_row == first + at, 1.0, entry)) for at, entry in enumerate(given)]
    # Both are double-buffered, so one barrier a step will do.
    partial_dots, vectors = k.shared(2 * tile.threads, out.dtype), k.shared(2 * tile.rows, out.dtype)
    copied_rows = [(thread + at) % tile.rows for at in range(0, tile.rows, tile.threads)]

    def fetch(done: k.Operand) -> list[k.Value]:
        """The tau, and this thread's share of the vector, of the reflection that comes after `done` others."""
        step = group * width + k.maximum(width - 1 - done, 0)
        return [reflectors.taus[step], *(reflectors.vectors[step * tile.rows + row] for row in copied_rows)]

    def share(done: k.Operand, fetched: Sequence[k.Value]) -> None:
        tau.set(fetched[0])
        for row, entry in zip(copied_rows, fetched[1:], strict=True):
            vectors[done % 2 * tile.rows + row] = entry
        k.barrier()

    tau, upcoming = k.var(0.0, out.dtype), [k.var(entry) for entry in fetch(1)]
    share(0, fetch(0))
    for done in k.loop(0, width):
        prefetched = fetch(done + 2)  # two steps ahead, to hide the latency of memory
        v = load_consecutive(vectors, done % 2 * tile.rows + first, tile.thread_rows)
        half = done % 2 * tile.threads
        partial_dots[half + thread] = _dot(v, own) * tau
        share(done + 1, upcoming)
        _subtract_multiple(own, v, _column_sum(partial_dots, half + thread % tile.columns, tile))
        for variable, entry in zip(upcoming, prefetched, strict=True):
            variable.set(entry)
    top = tile_index * tile.rows + first
    for at, entry in enumerate(own):
        with k.if_((column < out_width) & (top + at < height)):
            out[(batch * height + top + at) * out_width + column] = entry


class TiledQR:
    """One level of the tree, which the constructor launches: each matrix of a stack as Q times `r`.

    `r` holds the tiles' R factors, one above another, so it is square only if a matrix fits one tile.
    """

    def __init__(self, a: Array, keep_q: bool) -> None:
        count, height, width = a.shape
        self._tile = tile = _choose_tile(height, width, a.dtype)
        whole, rest = divmod(height, tile.rows)
        tiles, r_height = whole + bool(rest), whole * width + min(rest, width)
        self._shape, self._groups = _QRShape(height, width, tiles, r_height), count * tiles
        self.r = empty((count, r_height, width), a.dtype, a.device)
        shapes = (self._groups, width, tile.rows), (self._groups, width)
        self._q = _Reflectors(*(empty(shape, a.dtype, a.device) for shape in shapes)) if keep_q else None
        kernel = _qr_factorise_tiles.with_workgroup(tile.threads)
        launch(kernel, (tile.threads, self._groups), a, self.r, self._q, self._shape, tile=tile)

    def apply_q(self, b: Array, out: Array, *, diagonal_signs: bool = False) -> None:
        """`out = Q @ b`. Further columns of `out` get the rest of the full Q.

        With `diagonal_signs`, `b` stands for the diagonal matrix of the signs of its diagonal.
        """
        tile, out_width = self._tile, out.shape[2]
        grid = ceil_div(out_width, tile.columns) * tile.threads, self._groups
        args = self._q, b, out, self._shape, b.shape[2], out_width
        launch(
            _qr_apply_q.with_workgroup(tile.threads), grid, *args, tile=tile, diagonal_signs=diagonal_signs
        )


def orthonormalise(columns: Array, out: Array) -> None:
    """Write unit vectors along the columns of square matrices. The columns are orthogonal, longest first.

    The result is the Q of their QR, so it is orthonormal even where a column is zero or noise.
    """
    qr = TiledQR(columns, keep_q=True)
    qr.apply_q(qr.r, out, diagonal_signs=True)
