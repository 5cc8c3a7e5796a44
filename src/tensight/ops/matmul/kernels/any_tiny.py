"""Large batches of tiny matrices, which run at the speed of memory."""

import math
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.copy import contiguous
from tensight.algorithms.epilogue import accumulator_type
from tensight.algorithms.rounding import ceil_div
from tensight.array import Array, empty, launch
from tensight.ops.matmul.problem import Product

_LARGEST = {"cuda": 16, "webgpu": 8}
_WORKGROUP = 128
_FEW_STORES = 4  # for a row; more would each fill only a little of a line of memory
_FEWEST = 256  # items; their sizes are compiled in, which is not worth it for fewer
_MOST_ELEMENTS, _MOST_PRODUCTS = 192, 512  # for a CPU's lane


def _multiply(a: list[k.Value], b: list[k.Value], n: int, dtype: k.DType) -> list[k.Value]:
    """Row-major matrices as flat lists."""
    depth = len(b) // n
    a, b = ([value.to(accumulator_type(dtype)) for value in values] for values in (a, b))
    return [
        k.add_up(map(k.Value.__mul__, a[row : row + depth], b[column::n]))
        for row in range(0, len(a), depth)
        for column in range(n)
    ]


class _Batch(NamedTuple):
    """Matrices, and their strides."""

    values: Any
    step: Any
    down: Any
    across: Any


def _write_together(out: k.Ref, rows: k.Value, result: list[k.Value]) -> None:
    """The workgroup's rows pass through its memory, so that neighbours write neighbouring elements."""
    (row, _), n, run = k.position(), len(result), 16 // max(out.dtype.itemsize, 4)
    board, seat = k.shared(k.workgroup.size() * n, result[0].dtype), k.workgroup.index()
    board.store_wide(seat * n, result)
    k.barrier()
    out, size = out.shifted((row - seat) * n), k.minimum(rows - row + seat, k.workgroup.size()) * n
    for at in k.loop(seat * run, size - (run - 1), k.workgroup.size() * run):
        out.store_wide(at, board.load_wide(at, run, aligned=True), aligned=True)
    with k.if_(seat < size % run):
        out[size - 1 - seat] = board[size - 1 - seat]


@k.kernel(block=(_WORKGROUP, 1), padded=True)
def _by_rows(
    out: k.Ref,
    a: _Batch,
    b: _Batch,
    rows: k.Value,
    m: k.Divisor,
    *,
    n: int,
    depth: int,
    chunks: tuple[int, int, int],
) -> None:
    """An item makes a row. Its neighbours read the same matrix of `b`, so memory sees that once.

    `chunks` has the aligned neighbours that each array moves at once, or 0 where there are gaps.
    """
    item, _ = k.position()
    matrix, row = m.divide(k.minimum(item, rows - 1))

    def read(source: _Batch, start: k.Value, height: int, width: int, chunk: int) -> list[k.Value]:
        if chunk:
            places = range(0, height * width, chunk)
            return [x for at in places for x in source.values.load_wide(start + at, chunk, aligned=True)]
        return [
            source.values[start + i * source.down + j * source.across]
            for i in range(height)
            for j in range(width)
        ]

    own = read(a, matrix * a.step + row * a.down, 1, depth, chunks[1])
    result = _multiply(own, read(b, matrix * b.step, depth, n, chunks[2]), n, out.dtype)
    if n > _FEW_STORES * chunks[0]:
        _write_together(out, rows, result)
        return
    with k.if_(item < rows):
        for at in range(0, n, chunks[0]):
            out.store_wide(item * n + at, result[at : at + chunks[0]], aligned=True)


def _chunk(array: Array, axes: int) -> int:
    """For reading the last `axes` axes as one run."""
    if not array[(0,) * (array.ndim - axes)].is_contiguous:
        return 0
    steps = (stride for size, stride in zip(array.shape[:-axes], array.strides, strict=False) if size > 1)
    return math.gcd(math.prod(array.shape[-axes:]), array.alignment // array.dtype.itemsize, *steps)


@k.kernel(subgroup=True)
def _by_lanes(
    out: k.Ref, a: _Batch, b: _Batch, count: k.Value, *, m: int, n: int, places: tuple[tuple[int, ...], ...]
) -> None:
    """A lane makes a matrix. Matrices are loaded whole and turned over in registers, which beats gathering.

    `places` has those of a matrix's elements, for each operand.
    """
    (lane, subgroup), lanes = k.position(), k.target().lanes
    items = [k.minimum(subgroup * lanes + item, count - 1) for item in range(lanes)]

    def read(source: _Batch, wanted: tuple[int, ...]) -> list[k.Value]:
        values, span = [], max(wanted) + 1
        for item in items:  # the processor cannot guess the order of the loads
            for at in range(0, span, 64 // source.values.dtype.itemsize):
                source.values.prefetch((item + 2 * lanes) * source.step + at)
        for at in range(0, span, lanes):
            mask = lane < span - at if span - at < lanes else None
            values += k.subgroup.transposed(
                [source.values.load(item * source.step + at + lane, mask) for item in items]
            )
        return [values[place] for place in wanted]

    result = _multiply(read(a, places[0]), read(b, places[1]), n, out.dtype)
    for at in range(0, m * n, lanes):
        turned = k.subgroup.transposed((result[at:] + result[:1] * lanes)[:lanes])
        with k.if_(lane < m * n - at):
            for item, value in zip(items, turned, strict=True):
                out[item * (m * n) + at + lane] = value


def _close_together(array: Array) -> tuple[Array, tuple[int, ...]]:
    """The batch, copied if its matrices are mostly gaps, and the places of a matrix's elements."""
    (_, height, width), (_, down, across) = array.shape, array.strides
    places = tuple(i * down + j * across for i in range(height) for j in range(width))
    if min(places) >= 0 and max(places) < max(2 * len(places), array.device.target.lanes):
        return array, places
    return contiguous(array), tuple(range(len(places)))


def suits(product: Product) -> bool:
    (count, m, n, depth), device = product.sizes, product.a.device
    if m * n == 1 or not product.is_bindable:
        return False
    if device.target.is_gpu:
        return count * m >= _FEWEST and max(n, depth) <= _LARGEST[device.kind]
    return count >= _FEWEST and m * n + (m + n) * depth <= _MOST_ELEMENTS and m * n * depth <= _MOST_PRODUCTS


def multiply(product: Product) -> Array:
    (count, m, n, depth), (a, b) = product.sizes, product.flat()
    b, out, target = b.mT, empty(product.shape, a.dtype, a.device), a.device.target
    if target.is_gpu:
        chunks = (math.gcd(n, out.alignment // out.dtype.itemsize), _chunk(a, 1), _chunk(b, 2))
        operands = (_Batch(x, *x.strides) for x in (a, b))
        launch(_by_rows, count * m, out, *operands, count * m, k.divisor(m), n=n, depth=depth, chunks=chunks)
        return out
    (a, own), (b, theirs) = _close_together(a), _close_together(b)
    operands = (_Batch(x, *x.strides) for x in (a, b))
    launch(_by_lanes, ceil_div(count, target.lanes), out, *operands, count, m=m, n=n, places=(own, theirs))
    return out
