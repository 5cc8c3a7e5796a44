"""A GPU workgroup's tile of a matrix product, without tensor cores. Matmul, attention and the search share it.

Both operands pass through workgroup memory, a chunk of terms at a time. An item keeps its part of the tile in
registers, so that each element that it reads feeds several products.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple, Protocol, TypeAlias

from tensight import kernel as k
from tensight.algorithms.rounding import ceil_div
from tensight.array import launch

RUN = 4
"""Neighbouring rows or columns that move together."""

Sums: TypeAlias = list[list[k.Var]]


class Tiling(NamedTuple):
    """`down` by `across` items, both powers of two, each with `rows` by `columns` sums in whole runs."""

    down: int
    across: int
    rows: int
    columns: int
    chunk: int = 16
    unroll: int = 4

    @property
    def height(self) -> int:
        return self.down * self.rows

    @property
    def width(self) -> int:
        return self.across * self.columns

    def turns(self, terms: int) -> int:
        """How often an item's loops go round for a product."""
        return int(ceil_div(terms, self.chunk) * (self.chunk // self.unroll + 2) + 1)


class Source(Protocol):
    """An operand, which reaches its board in two steps so that the wait for memory overlaps the products."""

    side: int
    """Elements for each term."""

    def fetch(self, first: k.Operand) -> list[k.Value]:
        """This item's share of the chunk that starts at a term."""

    def put(self, board: k.Ref, first: k.Value, fetched: Sequence[k.Value]) -> None: ...


def read(array: k.Ref, starts: Sequence[k.Value]) -> list[k.Value]:
    """A run from each start."""
    aligned = array.dtype.itemsize <= 4
    return [value for start in starts for value in array.load_wide(start, RUN, aligned=aligned)]


def write(board: k.Ref, starts: Sequence[k.Value], values: Sequence[k.Value]) -> None:
    for number, start in enumerate(starts):
        board.store_wide(start, values[number * RUN : (number + 1) * RUN], aligned=board.dtype.itemsize <= 4)


class Panel:
    """`side` columns of a matrix that has a row of aligned runs for each term. Zeros follow its `terms` rows,
    and anything may follow its `columns`.
    """

    def __init__(
        self, tiling: Tiling, side: int, values: k.Ref, pitch: k.Operand, terms: k.Operand, columns: k.Operand
    ) -> None:
        items, self.side, self._size = tiling.down * tiling.across, side, tiling.chunk * side
        item = k.position()[0] & items - 1
        self._places = [first + item * RUN for first in range(0, self._size, items * RUN)]
        self._is_ragged = self._size % (items * RUN) != 0
        self._values, self._pitch, self._terms, self._columns = values, pitch, terms, columns

    def fetch(self, first: k.Operand) -> list[k.Value]:
        """Places are clamped, not masked: WebGPU applies a mask by waiting for the load."""
        last = (self._columns - 1) // RUN * RUN
        rows = (k.minimum(first + place // self.side, self._terms - 1) for place in self._places)
        columns = (k.minimum(place % self.side, last) for place in self._places)
        return read(self._values, [row * self._pitch + at for row, at in zip(rows, columns, strict=True)])

    def put(self, board: k.Ref, first: k.Value, fetched: Sequence[k.Value]) -> None:
        for number, place in enumerate(self._places):
            exists = place // self.side < self._terms - first
            run = [k.where(exists, value, 0) for value in fetched[number * RUN :][:RUN]]
            with k.if_(place < self._size) if self._is_ragged else nullcontext():
                write(board, [place], run)


def add_product(total: k.Value, a: k.Value, b: k.Value) -> k.Value:
    return k.fma(a, b, total) if k.is_float(total.dtype) else total + a * b


class Item:
    """An item's place in its workgroup's tile. The second operand may be up to `widest` wide."""

    def __init__(self, tiling: Tiling, dtype: k.DType, widest: int = 0) -> None:
        # Neighbours pair up both ways, which lets NVIDIA's cards serve a warp's reads in half the time.
        item = k.position()[0] & tiling.down * tiling.across - 1
        self.tiling, self.dtype, self.place = tiling, dtype, item >> 1 & tiling.across - 1
        top = (item >> tiling.across.bit_length() << 1 | item & 1) * RUN
        self.row_starts = [top + first for first in range(0, tiling.height, tiling.down * RUN)]
        self._boards = [k.shared(tiling.chunk * n, dtype) for n in (tiling.height, max(tiling.width, widest))]

    def row(self, number: k.Operand) -> k.Value:
        """Of the tile, for one of the item's."""
        return self.row_starts[0] + (number // RUN * (self.tiling.down * RUN) + number % RUN)

    def column(self, number: k.Operand) -> k.Value:
        return self.place * RUN + (number // RUN * (self.tiling.across * RUN) + number % RUN)

    def zeros(self, columns: int) -> Sums:
        return [[k.var(0, self.dtype) for _ in range(columns)] for _ in range(self.tiling.rows)]

    def multiply(
        self,
        sums: Sums,
        sources: tuple[Source, Source],
        start: k.Operand,
        stop: k.Operand,
        add: Callable[[k.Value, k.Value, k.Value], k.Value] = add_product,
    ) -> None:
        """Add the terms from `start` to `stop`, and the zeros that round them up. The whole workgroup takes part."""
        chunk, unroll = self.tiling.chunk, self.tiling.unroll
        starts = (self.row_starts, [self.column(number) for number in range(0, len(sums[0]), RUN)])
        held = [[k.var(value) for value in source.fetch(start)] for source in sources]
        for first in k.loop(start, stop, chunk):
            k.barrier()
            for source, board, variables in zip(sources, self._boards, held, strict=True):
                source.put(board, first, [variable.get() for variable in variables])
            k.barrier()
            with k.if_(first + chunk < stop):
                for source, variables in zip(sources, held, strict=True):
                    for variable, value in zip(variables, source.fetch(first + chunk), strict=True):
                        variable.set(value)
            for turn in k.loop(0, k.minimum(stop - first, chunk), unroll) if unroll < chunk else [0]:
                # The mask shows a compiler that WebGPU's checks of bounds are needless.
                for term in ((turn & chunk - unroll) + number for number in range(unroll)):
                    own, theirs = (
                        read(board, [term * source.side + at for at in runs])
                        for source, board, runs in zip(sources, self._boards, starts, strict=True)
                    )
                    for row_sums, a in zip(sums, own, strict=True):
                        for total, b in zip(row_sums, theirs, strict=True):
                            total.set(add(total.get(), a, b))

    def across(self, merge: Callable[[k.Value, k.Value], k.Value], values: list[k.Value]) -> list[k.Value]:
        """Merge a value for each row with those of the other items that have the row."""
        board, height = self._boards[0], self.tiling.height
        k.barrier()
        write(board, [self.place * height + start for start in self.row_starts], values)
        k.barrier()
        merged = read(board, self.row_starts)
        for place in range(1, self.tiling.across):
            merged = list(map(merge, merged, read(board, [place * height + at for at in self.row_starts])))
        return merged


@cache
def _kernel(function: Callable[..., None], items: int) -> k.Kernel:
    return k.kernel(block=(items, 1), padded=True)(function)


def launch_tiles(
    function: Callable[..., None],
    tiles: int,
    *args: Any,
    tiling: Tiling,
    work: int = 0,
    **constants: Hashable,
) -> None:
    """Run a function as a kernel, with a workgroup for each tile. y is the tile's number."""
    items = tiling.down * tiling.across
    launch(_kernel(function, items), (items, tiles), *args, work=work, tiling=tiling, **constants)
