"""One GPU workgroup's tile of a matrix product, without tensor cores. Matmul, attention and `nearest` share it.

A "term" is one index along the summed axis. Both operands pass through shared memory, a chunk of terms at a time. Each
thread keeps its part of the tile in registers, so that every element that it reads feeds several products.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple, Protocol, TypeAlias

from tensight import kernel as k
from tensight.algorithms.rounding import ceil_div
from tensight.array import launch

VECTOR = 4
"""The number of neighbouring elements in one vector load or store."""

Accumulators: TypeAlias = list[list[k.Var]]
"""A thread's running sums, by row and then by column."""


class WorkgroupTiling(NamedTuple):
    """How a tile is divided among a workgroup's threads.

    The sides of the grid of threads are powers of two. A thread's `rows` and `columns` are multiples of `VECTOR`.
    """

    threads_down: int
    threads_across: int
    rows: int
    columns: int
    chunk: int = 16
    """The number of terms that shared memory holds at a time."""
    unroll: int = 4
    """The number of terms in one iteration of the inner loop."""

    @property
    def threads(self) -> int:
        return self.threads_down * self.threads_across

    @property
    def height(self) -> int:
        return self.threads_down * self.rows

    @property
    def width(self) -> int:
        return self.threads_across * self.columns

    def iterations(self, terms: int) -> int:
        """How many loop iterations a thread makes for a product of so many terms, for `limits` to check."""
        return int(ceil_div(terms, self.chunk) * (self.chunk // self.unroll + 2) + 1)


class OperandLoader(Protocol):
    """Brings an operand into shared memory, in two steps so that the next chunk loads while this one is multiplied."""

    side: int
    """The number of elements for each term: the tile's height for the first operand, its width for the second."""

    def fetch(self, first: k.Operand) -> list[k.Value]:
        """Load this thread's share of the chunk that starts at term `first` into registers."""

    def stage(self, buffer: k.Ref, first: k.Value, fetched: Sequence[k.Value]) -> None:
        """Store what `fetch` gave into the shared buffer, as a row of `side` elements for each term."""


def load_vectors(array: k.Ref, starts: Sequence[k.Value]) -> list[k.Value]:
    """`VECTOR` elements from each start, as one flat list."""
    aligned = array.dtype.itemsize <= 4
    return [value for start in starts for value in array.load_wide(start, VECTOR, aligned=aligned)]


def store_vectors(buffer: k.Ref, starts: Sequence[k.Value], values: Sequence[k.Value]) -> None:
    aligned = buffer.dtype.itemsize <= 4
    for number, start in enumerate(starts):
        buffer.store_wide(start, values[number * VECTOR : (number + 1) * VECTOR], aligned=aligned)


class MatrixLoader:
    """An `OperandLoader` for the first `side` columns of a matrix that has a row of aligned vectors for each term.

    The matrix has `terms` rows and `columns` columns. Rows past its end read as zeros, and columns as arbitrary values.
    """

    def __init__(
        self,
        tiling: WorkgroupTiling,
        side: int,
        values: k.Ref,
        pitch: k.Operand,
        terms: k.Operand,
        columns: k.Operand,
    ) -> None:
        threads, self.side, self._size = tiling.threads, side, tiling.chunk * side
        thread = k.position()[0] & threads - 1
        self._offsets = [first + thread * VECTOR for first in range(0, self._size, threads * VECTOR)]
        self._is_ragged = self._size % (threads * VECTOR) != 0
        self._values, self._pitch, self._terms, self._columns = values, pitch, terms, columns

    def fetch(self, first: k.Operand) -> list[k.Value]:
        """Indices are clamped, not masked, because WebGPU applies a mask by waiting for the load."""
        last = (self._columns - 1) // VECTOR * VECTOR
        rows = (k.minimum(first + offset // self.side, self._terms - 1) for offset in self._offsets)
        columns = (k.minimum(offset % self.side, last) for offset in self._offsets)
        return load_vectors(
            self._values, [row * self._pitch + at for row, at in zip(rows, columns, strict=True)]
        )

    def stage(self, buffer: k.Ref, first: k.Value, fetched: Sequence[k.Value]) -> None:
        for number, offset in enumerate(self._offsets):
            exists = offset // self.side < self._terms - first
            vector = [k.where(exists, value, 0) for value in fetched[number * VECTOR :][:VECTOR]]
            with k.if_(offset < self._size) if self._is_ragged else nullcontext():
                store_vectors(buffer, [offset], vector)


def add_product(total: k.Value, a: k.Value, b: k.Value) -> k.Value:
    return k.fma(a, b, total) if k.is_float(total.dtype) else total + a * b


class ThreadTile:
    """One thread's part of its workgroup's tile, and the workgroup's two shared buffers.

    `widest` makes the second buffer large enough for a product that has more columns than the tiling.
    """

    def __init__(self, tiling: WorkgroupTiling, dtype: k.DType, widest: int = 0) -> None:
        # Each four consecutive threads form a 2 x 2 square, so that they read both operands in pairs. NVIDIA's cards
        # then serve a warp's reads in half the time.
        thread = k.position()[0] & tiling.threads - 1
        self.tiling, self.dtype, self.thread_column = tiling, dtype, thread >> 1 & tiling.threads_across - 1
        top = (thread >> tiling.threads_across.bit_length() << 1 | thread & 1) * VECTOR
        self.row_starts = [top + first for first in range(0, tiling.height, tiling.threads_down * VECTOR)]
        self._buffers = [
            k.shared(tiling.chunk * n, dtype) for n in (tiling.height, max(tiling.width, widest))
        ]

    def row(self, number: k.Operand) -> k.Value:
        """The tile's row that holds this thread's row `number`."""
        return self.row_starts[0] + (number // VECTOR * (self.tiling.threads_down * VECTOR) + number % VECTOR)

    def column(self, number: k.Operand) -> k.Value:
        """The tile's column that holds this thread's column `number`."""
        return self.thread_column * VECTOR + (
            number // VECTOR * (self.tiling.threads_across * VECTOR) + number % VECTOR
        )

    def zeros(self, columns: int) -> Accumulators:
        return [[k.var(0, self.dtype) for _ in range(columns)] for _ in range(self.tiling.rows)]

    def multiply(
        self,
        sums: Accumulators,
        loaders: tuple[OperandLoader, OperandLoader],
        start: k.Operand,
        stop: k.Operand,
        add: Callable[[k.Value, k.Value, k.Value], k.Value] = add_product,
    ) -> None:
        """Add the products of terms `start` to `stop` to `sums`. Every thread of the workgroup must call this.

        The last iteration may run past `stop`, so the loaders must give zeros there.
        """
        chunk, unroll = self.tiling.chunk, self.tiling.unroll
        starts = (self.row_starts, [self.column(number) for number in range(0, len(sums[0]), VECTOR)])
        prefetched = [[k.var(value) for value in loader.fetch(start)] for loader in loaders]
        for first in k.loop(start, stop, chunk):
            k.barrier()
            for loader, buffer, variables in zip(loaders, self._buffers, prefetched, strict=True):
                loader.stage(buffer, first, [variable.get() for variable in variables])
            k.barrier()
            with k.if_(first + chunk < stop):
                for loader, variables in zip(loaders, prefetched, strict=True):
                    for variable, value in zip(variables, loader.fetch(first + chunk), strict=True):
                        variable.set(value)
            for base in k.loop(0, k.minimum(stop - first, chunk), unroll) if unroll < chunk else [0]:
                # The mask changes no value. It lets a WebGPU compiler prove that bounds checks are needless.
                for term in ((base & chunk - unroll) + number for number in range(unroll)):
                    a_values, b_values = (
                        load_vectors(buffer, [term * loader.side + at for at in vector_starts])
                        for loader, buffer, vector_starts in zip(loaders, self._buffers, starts, strict=True)
                    )
                    for row_sums, a in zip(sums, a_values, strict=True):
                        for total, b in zip(row_sums, b_values, strict=True):
                            total.set(add(total.get(), a, b))

    def reduce_rows(
        self, merge: Callable[[k.Value, k.Value], k.Value], values: list[k.Value]
    ) -> list[k.Value]:
        """Reduce `values`, one for each of this thread's rows, over all the threads that share those rows."""
        buffer, height = self._buffers[0], self.tiling.height
        k.barrier()
        store_vectors(buffer, [self.thread_column * height + start for start in self.row_starts], values)
        k.barrier()
        merged = load_vectors(buffer, self.row_starts)
        for column in range(1, self.tiling.threads_across):
            others = load_vectors(buffer, [column * height + at for at in self.row_starts])
            merged = list(map(merge, merged, others))
        return merged


@cache
def _kernel(function: Callable[..., None], threads: int) -> k.Kernel:
    return k.kernel(block=(threads, 1), padded=True)(function)


def launch_tiles(
    function: Callable[..., None],
    tiles: int,
    *args: Any,
    tiling: WorkgroupTiling,
    work: int = 0,
    **constants: Hashable,
) -> None:
    """Launch `function` as a kernel with one workgroup for each tile. Its y position is the tile's number."""
    grid = (tiling.threads, tiles)
    launch(_kernel(function, tiling.threads), grid, *args, work=work, tiling=tiling, **constants)
