"""QR of tall matrices on a GPU, a tile of rows to a workgroup.

The tiles' triangles, stacked, are a shorter matrix with the same singular values and V, so a few passes reduce
any height. An item keeps a run of one column in registers: a reflection is then a dot product and an update of
its own, against a vector that all read from one place.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.rounding import ceil_div, power_of_two, round_up
from tensight.array import Array, empty, launch
from tensight.ops.linalg.batches import load_run, store_run
from tensight.ops.linalg.kernels.gpu_workgroup import pick, subtract, total
from tensight.ops.linalg.kernels.orthogonal import reflection
from tensight.ops.linalg.kernels.scaling import scale_for, top_magnitude

_MOST_ROWS = _MOST_ITEMS = 256
_FEWEST_COLUMNS = _SHORTEST_RUN = 4
_RUN = 32
_MOST_BYTES = 64 << 10  # a quarter of a multiprocessor's registers, but a tile must halve its rows


class _Tile(NamedTuple):
    """All powers of two."""

    rows: int
    columns: int
    run: int
    """The rows that one item holds."""

    @property
    def items(self) -> int:
        return self.rows // self.run * self.columns


def _tile(height: int, width: int, dtype: k.DType) -> _Tile:
    columns = max(power_of_two(width), _FEWEST_COLUMNS)
    rows = max(power_of_two(height), k.WARP * _SHORTEST_RUN // columns)
    rows = min(rows, _MOST_ROWS, max(_MOST_BYTES // (columns * dtype.itemsize), 2 * columns))
    entries = rows * columns
    return _Tile(rows, columns, max(min(_RUN, rows, entries // k.WARP), entries // _MOST_ITEMS))


def mirror_entries(height: int, width: int, dtype: k.DType) -> int:
    """The size of one matrix's reflections."""
    rows: int = round_up(height, _tile(height, width, dtype).rows)
    return rows * width


class _Shape(NamedTuple):
    height: Any
    width: Any
    tiles: Any
    reduced: Any
    """The height of the stacked triangles."""


class _Mirrors(NamedTuple):
    """Each tile's reflections, in order."""

    normals: Any
    weights: Any


def _products(a: list[k.Value], b: list[k.Var]) -> k.Value:
    return total([x * y for x, y in zip(a, b, strict=True)])


def _column_sum(partial: k.Ref, start: k.Value, tile: _Tile) -> k.Value:
    return total([partial[start + at] for at in range(0, tile.items, tile.columns)])


@k.kernel(padded=True)
def _reduce(a: k.Ref, triangles: k.Ref, mirrors: _Mirrors | None, shape: _Shape, *, tile: _Tile) -> None:
    x, y = k.position()
    height, width, tiles, reduced = shape
    item, number, column, first = y // tiles, y % tiles, x % tile.columns, x // tile.columns * tile.run
    top, present = number * tile.rows + first, column < width
    start = (item * height + top) * width + column
    given = [a.load(start + at * width, present & (top + at < height)) for at in range(tile.run)]
    by_item = k.workgroup.from_first_threads(top_magnitude(given), tile.items)
    scale = scale_for(k.maximum(*by_item), a.dtype)
    held = [k.var(entry * scale.factor) for entry in given]
    raw, vector = k.shared(tile.rows, a.dtype), k.shared(tile.rows, a.dtype)
    partial, heads = k.shared(tile.items, a.dtype), k.shared(tile.columns, a.dtype)
    for step in k.loop(0, width):
        with k.if_(column == step):
            store_run(raw, first, held)
        k.barrier()
        for row in k.loop(x, tile.rows, tile.items):
            vector[row] = k.where(row < step, 0.0, raw[row])
        k.barrier()
        normal = load_run(vector, first, tile.run)
        partial[x] = _products(normal, held)
        with k.if_((step >= first) & (step < first + tile.run)):
            heads[column] = pick(held, step)
        k.barrier()
        head, own_head = heads[step], heads[column]
        length, weight = reflection(head, _column_sum(partial, step, tile))
        along = (_column_sum(partial, column, tile) + length * own_head) * weight
        # The step's own row is finished and goes straight to memory, so the update need not get it right.
        normal = normal if tile.run <= _RUN else load_run(vector, first, tile.run)  # to spare registers
        subtract(held, normal, k.where(column > step, along, 0.0))
        with k.if_((x < width) & (number * width + step < reduced)):
            entry = k.where(column == step, -length, own_head - (head + length) * along) * scale.inverse
            entry = k.where(scale.finite, k.where(column < step, 0.0, entry), float("nan"))
            triangles[(item * reduced + number * width + step) * width + column] = entry
        if mirrors is not None:
            for row in k.loop(x, tile.rows, tile.items):
                entry = k.where(row == step, head + length, vector[row])
                mirrors.normals[(y * width + step) * tile.rows + row] = entry
            with k.if_(x == 0):
                mirrors.weights[y * width + step] = weight


@k.kernel(padded=True)
def _expand(
    mirrors: _Mirrors,
    seed: k.Ref,
    out: k.Ref,
    shape: _Shape,
    seeded: k.Value,
    columns: k.Value,
    *,
    tile: _Tile,
    signs: bool,
) -> None:
    """The columns past the seed's start as the unit vectors of the rows that no triangle holds."""
    position, y = k.position()
    height, width, tiles, reduced = shape
    x, item, number = position % tile.items, y // tiles, y % tiles
    column, first = position // tile.items * tile.columns + x % tile.columns, x // tile.columns * tile.run
    spare, extra = k.maximum(tile.rows - width, 1), k.maximum(column - seeded, 0)
    unit = k.where((column >= seeded) & (extra // spare == number), width + extra % spare, -1)
    rows = k.where(column < seeded, k.minimum(width, reduced - number * width), 0)
    start = (item * reduced + number * width) * seeded + column
    if signs:
        one = k.where(seed.load(start + column * seeded, column < rows) < 0.0, -1.0, 1.0)
        held = [k.var(k.where(column == first + at, one, 0.0), out.dtype) for at in range(tile.run)]
    else:
        given = [seed.load(start + (first + at) * seeded, first + at < rows) for at in range(tile.run)]
        held = [k.var(k.where(unit == first + at, 1.0, entry)) for at, entry in enumerate(given)]
    # Each array's halves take turns, so one barrier a step will do.
    partial, normals = k.shared(2 * tile.items, out.dtype), k.shared(2 * tile.rows, out.dtype)
    shares = [(x + at) % tile.rows for at in range(0, tile.rows, tile.items)]

    def fetch(done: k.Operand) -> list[k.Value]:
        step = y * width + k.maximum(width - 1 - done, 0)
        return [mirrors.weights[step], *(mirrors.normals[step * tile.rows + row] for row in shares)]

    def publish(done: k.Operand, fetched: Sequence[k.Value]) -> None:
        weight.set(fetched[0])
        for row, entry in zip(shares, fetched[1:], strict=True):
            normals[done % 2 * tile.rows + row] = entry
        k.barrier()

    weight, coming = k.var(0.0, out.dtype), [k.var(entry) for entry in fetch(1)]
    publish(0, fetch(0))
    for done in k.loop(0, width):
        later = fetch(done + 2)  # well ahead, to hide the wait for memory
        normal, half = load_run(normals, done % 2 * tile.rows + first, tile.run), done % 2 * tile.items
        partial[half + x] = _products(normal, held) * weight
        publish(done + 1, coming)
        subtract(held, normal, _column_sum(partial, half + x % tile.columns, tile))
        for variable, entry in zip(coming, later, strict=True):
            variable.set(entry)
    top = number * tile.rows + first
    for at, entry in enumerate(held):
        with k.if_((column < columns) & (top + at < height)):
            out[(item * height + top + at) * columns + column] = entry


class Reduced:
    """A stack of matrices as Q times `triangles`, which are square once a matrix fits one tile."""

    def __init__(self, a: Array, keep_q: bool) -> None:
        count, height, width = a.shape
        self._tile = tile = _tile(height, width, a.dtype)
        whole, rest = divmod(height, tile.rows)
        tiles, reduced = whole + bool(rest), whole * width + min(rest, width)
        self._shape, self._groups = _Shape(height, width, tiles, reduced), count * tiles
        self.triangles = empty((count, reduced, width), a.dtype, a.device)
        shapes = (self._groups, width, tile.rows), (self._groups, width)
        self._mirrors = _Mirrors(*(empty(shape, a.dtype, a.device) for shape in shapes)) if keep_q else None
        grid = tile.items, self._groups
        launch(
            _reduce.with_workgroup(tile.items), grid, a, self.triangles, self._mirrors, self._shape, tile=tile
        )

    def multiply(self, seed: Array, out: Array, *, signs: bool = False) -> None:
        """`out = Q @ seed`. Further columns of `out` get the rest of the full Q."""
        tile, columns = self._tile, out.shape[2]
        grid = ceil_div(columns, tile.columns) * tile.items, self._groups
        args = self._mirrors, seed, out, self._shape, seed.shape[2], columns
        launch(_expand.with_workgroup(tile.items), grid, *args, tile=tile, signs=signs)


def orthonormalise(columns: Array, out: Array) -> None:
    """Unit vectors along square matrices' orthogonal columns, longest first, even where they are zero or noise."""
    reduced = Reduced(columns, keep_q=True)
    reduced.multiply(reduced.triangles, out, signs=True)
