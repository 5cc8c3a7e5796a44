"""The product kernel for any GPU and dtype. It also mends what tensor cores could not vouch for."""

import math
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.array import Array, empty, launch
from tensight.ops.copy import copy_into
from tensight.ops.elementwise.schedule import Axis
from tensight.ops.products.form import ADDED_IN_A_ROW, Epilogue, Product, finished, held_type, offsets, padded

_ROWS = 8
_FEW_DOUBTS = 128  # for each 16,384 outputs; past this, computing them all is faster than one by one


class _Walk(NamedTuple):
    """The result is (count, m, n), contiguous; each group of axes has a's and b's strides."""

    m: Any
    n: Any
    depth: Any
    pitch: Any
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    inner: tuple[Axis, ...]


class Doubts(NamedTuple):
    """How many outputs of each square tile, at most, were left as NaN to be computed again."""

    counts: Any
    side: Any


class _Tile:
    """A team's outputs: `_ROWS` rows, and `runs` runs of `run` neighbouring columns for each lane."""

    def __init__(self, walk: _Walk, run: int, runs: int) -> None:
        (lane, team), lanes = k.position(), k.target().lanes
        # Teams that run together take the same columns, and then the next rows, so both operands stay cached.
        down, across = (
            (walk.m + _ROWS - 1) // _ROWS,
            (walk.n + lanes * run * runs - 1) // (lanes * run * runs),
        )
        self.item, self.top = team // (down * across), team % down * _ROWS
        self.left = team // down % across * (lanes * run * runs)
        self.starts = [self.left + (number * lanes + lane) * run for number in range(runs)]
        self.walk, self.run, self.bases = walk, run, offsets(walk.batch, self.item)

    def row_offset(self, row: k.Value) -> k.Value:
        return self.bases[0] + offsets(self.walk.rows, k.minimum(row, self.walk.m - 1))[0]

    def column_offset(self, column: k.Value) -> k.Value:
        return self.bases[1] + offsets(self.walk.columns, k.minimum(column, self.walk.n - 1))[1]

    def place(self, row: k.Value, column: k.Value) -> k.Value:
        at: k.Value = (self.item * self.walk.m + row) * self.walk.pitch + column
        return at


def _store(
    out: k.Ref, at: k.Value, column: k.Value, value: k.Value, epilogue: Epilogue, activation: str | None
) -> None:
    bias, residual = (
        None if x is None else x[index] for x, index in zip(epilogue[:2], (column, at), strict=True)
    )
    out[at] = finished(value, bias, residual, activation)


def _all_of(tile: _Tile, a: k.Ref, b: k.Ref, dtype: k.DType, packed: bool) -> k.Ref:
    """If `packed`, a runs along the inner axis and b along the columns, both in whole aligned runs."""
    walk, run = tile.walk, tile.run
    rows = [tile.row_offset(tile.top + row) for row in range(_ROWS)]
    columns = [tile.bases[1] + start if packed else tile.column_offset(start) for start in tile.starts]
    # Unpacked columns are clamped, and WebGPU may read past an array's end.
    exists = [start < walk.n if packed and k.target().kind != "webgpu" else None for start in tile.starts]
    # In memory, not registers: they are touched once a block, and the epilogue can then be a loop.
    totals = k.local(_ROWS * run * len(columns), dtype)
    for slot in k.loop(0, totals_size := _ROWS * run * len(columns)):
        totals[slot] = 0
    for block in k.loop(0, walk.depth, ADDED_IN_A_ROW):
        sums = [[k.var(0, dtype) for _ in range(totals_size // _ROWS)] for _ in rows]
        for term in k.loop(block, k.minimum(block + ADDED_IN_A_ROW, walk.depth), run):
            along_a, along_b = offsets(walk.inner, term)
            own = [a.load_wide(row + along_a, run, aligned=True) for row in rows]
            for step in range(run):
                at = along_b + step * walk.inner[-1].strides[1]
                theirs = [
                    value.to(dtype)
                    for column, mask in zip(columns, exists, strict=True)
                    for value in b.load_wide(column + at, run, aligned=True, mask=mask)
                ]
                for row_sums, mine in zip(sums, own, strict=True):
                    for total, value in zip(row_sums, theirs, strict=True):
                        total.set(total + mine[step].to(dtype) * value)
        for number, part in enumerate(part for row in sums for part in row):
            totals[number] = totals[number] + part
    return totals


def _write(out: k.Ref, tile: _Tile, totals: k.Ref, epilogue: Epilogue, activation: str | None) -> None:
    width = tile.run * len(tile.starts)
    lanes, lane = k.target().lanes, k.position()[0]
    for number in k.loop(0, k.minimum(tile.walk.m - tile.top, _ROWS) * width):
        across = number % width
        column = tile.left + (across // tile.run * lanes + lane) * tile.run + across % tile.run
        with k.if_(column < tile.walk.n):
            _store(
                out,
                tile.place(tile.top + number // width, column),
                column,
                totals[number],
                epilogue,
                activation,
            )


@k.kernel(team=True)
def _multiply(
    out: k.Ref,
    a: k.Ref,
    b: k.Ref,
    walk: _Walk,
    epilogue: Epilogue,
    *,
    activation: str | None,
    run: int,
    runs: int,
) -> None:
    """It is fast because a lane holds up to 64 sums in registers, so that each load feeds eight products."""
    tile = _Tile(walk, run, runs)
    _write(out, tile, _all_of(tile, a, b, held_type(a.dtype), packed=True), epilogue, activation)


def _one_of(tile: _Tile, a: k.Ref, b: k.Ref, row: k.Value, column: k.Value) -> k.Value:
    """One output, by the whole team."""
    (lane, _), lanes, walk = k.position(), k.target().lanes, tile.walk
    own, theirs, total = tile.row_offset(row), tile.column_offset(column), k.var(0.0)
    for first in k.loop(0, walk.depth, 16 * lanes):
        products = []
        for term in (first + number * lanes + lane for number in range(16)):
            along_a, along_b = offsets(walk.inner, term)
            products.append(
                a.load(own + along_a, term < walk.depth) * b.load(theirs + along_b, term < walk.depth)
            )
        total.set(total + k.add_up(products))
    return k.team.total(total.get())


@k.kernel(team=True)
def _mend(
    out: k.Ref,
    a: k.Ref,
    b: k.Ref,
    walk: _Walk,
    epilogue: Epilogue,
    doubts: Doubts,
    *,
    activation: str | None,
    runs: int,
) -> None:
    tile, side = _Tile(walk, 1, runs), doubts.side
    down, across = (walk.m + side - 1) // side, (walk.n + side - 1) // side
    count = doubts.counts[(tile.item * down + tile.top // side) * across + tile.left // side]
    with k.if_(count * 128 * 128 >= _FEW_DOUBTS * side * side):
        _write(out, tile, _all_of(tile, a, b, k.f32, packed=False), epilogue, activation)
    with k.else_(), k.if_(count > 0):
        waiting, lanes, lane = k.var(0, k.i32), k.target().lanes, k.position()[0]
        for row in range(_ROWS):
            for number, start in enumerate(tile.starts):
                marked = out.load(
                    tile.place(tile.top + row, start), (tile.top + row < walk.m) & (start < walk.n)
                )
                waiting.set(waiting | k.is_nan(marked).to(k.i32) << row * runs + number)
        chosen = k.var(0, k.i32)

        def more() -> k.Value:
            lowest = k.popcount((waiting & -waiting) - 1)
            chosen.set(k.team.least(k.where(waiting != 0, lowest * lanes + lane, 32 * lanes).to(k.i32)))
            return chosen < 32 * lanes

        with k.while_(more):
            row_, column = tile.top + chosen // (lanes * runs), tile.left + chosen % (lanes * runs)
            value = _one_of(tile, a, b, row_, column)
            with k.if_(lane == chosen % lanes):
                _store(out, tile.place(row_, column), column, value, epilogue, activation)
                waiting.set(waiting & waiting - 1)


def _walk(product: Product, pitch: int) -> _Walk:
    _, m, n, depth = product.sizes
    batch, rows, columns, inner = map(tuple, product.groups())
    return _Walk(m, n, depth, pitch, batch, rows, columns, inner)


def mend(out: Array, product: Product, epilogue: Epilogue, doubts: Doubts) -> None:
    """Compute again, in plain float32, the outputs that were left in doubt."""
    (count, m, n, _), lanes = product.sizes, out.device.target.lanes
    runs = min(doubts.side // lanes, 4)
    teams = count * -(-m // _ROWS) * -(-n // (runs * lanes))
    plain = epilogue._replace(activation=None)
    launch(
        _mend,
        teams,
        out,
        product.a,
        product.b,
        _walk(product, n),
        plain,
        doubts,
        activation=epilogue.activation,
        runs=runs,
    )


def _in_runs(array: Array, run: int, rows: int) -> Array:
    """(count, rows, length) with its last axis in whole aligned runs, copied and padded with zeros if need be."""
    _, height, length = array.shape
    steps = [stride for size, stride in zip(array.shape[:2], array.strides, strict=False) if size > 1]
    if array.strides[2] == 1 and height == rows and math.gcd(run, length, array.offset, *steps) == run:
        return array
    return padded(array, rows, length + -length % run)


def _launch(out: Array, a: Array, b: Array, epilogue: Epilogue, run: int, runs: int) -> None:
    """`b` is (count, k, n). What is too large for the device to take at once is halved."""
    (count, m, n), device = out.shape, out.device
    spans = [x.window.high - x.window.low for x in (out, a, b)]
    if max(spans) > device.window_limit or (
        out.size * a.shape[2] > device.launch_limit and out.size > 1 << 16
    ):
        axis = 0 if count > 1 else 2 if spans[2] > device.window_limit else 1
        middle = out.shape[axis] // 2 // 16 * 16 or out.shape[axis] // 2
        for half in (slice(middle), slice(middle, None)):
            cut = tuple(half if number == axis else slice(None) for number in range(3))
            bias, residual = (
                None if x is None else x[at] for x, at in zip(epilogue[:2], (cut[2], cut), strict=True)
            )
            part = b[cut[0], :, cut[2]]
            if axis == 2:  # columns lie across the whole buffer, so they must move to be bound alone
                copy_into(part := empty(part.shape, part.dtype, device), b[cut[0], :, cut[2]])
            _launch(out[cut], a[cut[:2]], part, epilogue._replace(bias=bias, residual=residual), run, runs)
        return
    walk = _walk(Product(a, b.mT, 1, 1), out.strides[1])._replace(
        n=n, inner=(Axis(a.shape[2], (1, b.strides[1])),)
    )
    teams = count * -(-m // _ROWS) * -(-n // (device.target.lanes * run * runs))
    plain = epilogue._replace(activation=None)
    launch(_multiply, teams, out, a, b, walk, plain, activation=epilogue.activation, run=run, runs=runs)


def multiply(product: Product, epilogue: Epilogue, dtype: k.DType) -> Array:
    (count, m, n, _), (a, b) = product.sizes, product.flat()
    device, lanes = a.device, a.device.target.lanes
    run = 4 if a.dtype.itemsize <= 4 and n > 2 * lanes else 1
    # Wider tiles need fewer loads, but only pay while there are enough of them to fill the device.
    is_large = n > lanes * run and count * m * n >= device.parallelism * _ROWS * lanes * run
    a = _in_runs(a, run, m)
    out = empty((count, m, n), dtype, device)
    residual = None if epilogue.residual is None else epilogue.residual.restrided(out.shape)
    _launch(
        out,
        a,
        _in_runs(b.mT, run, a.shape[2]),
        epilogue._replace(residual=residual),
        run,
        2 if is_large else 1,
    )
    return out.restrided(product.shape)
