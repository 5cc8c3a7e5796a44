"""Moving each lane's own matrix between memory and registers.

Neighbouring lanes' entries lie a whole matrix apart, which is a slow gather on the CPU and wastes most of each
transaction on a GPU. So memory is read and written in order: the CPU transposes whole vectors, and a GPU workgroup
passes its matrices through shared memory.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tensight import kernel as k
from tensight.algorithms.rounding import ceil_div
from tensight.array import Array, launch
from tensight.ops.linalg.batches import load_run, run_width, store_run
from tensight.ops.linalg.kernels.gpu_workgroup import SHARED_BYTES

_WORKGROUP = 64


def launch_items(kernel: k.Kernel, a: Array, *args: Any, **constants: Any) -> None:
    """Run a subgroup kernel with a lane for each matrix of `a`. It gets their count, `a`, and the rest.

    With the constant `twins`, a GPU gives each matrix two lanes.
    """
    target, count = a.device.target, len(a)
    grid = count * (2 if constants.get("twins") else 1) if target.is_gpu else ceil_div(count, target.lanes)
    launch(kernel.with_workgroup(_WORKGROUP) if target.is_gpu else kernel, grid, count, a, *args, **constants)


class Items:
    """The kernel's side of `launch_items`. Lanes past the end repeat the last matrix, so none needs a mask."""

    def __init__(self, count: k.Value, largest: int = 0, aligned: bool = False, twins: bool = False) -> None:
        """`largest` is the most entries that `load` or `store` will be given."""
        x, subgroup = k.position()
        self._count, self._largest, self._aligned = count, largest, aligned
        self._board: k.Ref | None = None
        if k.target().is_gpu:
            self._together, self._seat = k.workgroup.size() // (1 + twins), k.workgroup.index()
            self._first, self._lane = x // k.workgroup.size() * self._together, self._seat // (1 + twins)
        else:
            self._first, self._lane = subgroup * k.target().lanes, x

    def _start(self, lane: k.Operand, size: k.Operand) -> k.Value:
        return k.minimum(self._first + lane, self._count - 1) * size

    def load(self, stack: k.Ref, size: int) -> list[k.Value]:
        target = k.target()
        if target.is_gpu:
            return self._load_together(stack, size)
        if size <= target.lanes:
            return self._load_square(stack, size, 0)[:size]
        staged = k.local(size + target.lanes, stack.dtype)
        self.stage(stack, size, staged)
        return [staged[at] for at in range(size)]

    def store(self, stack: k.Ref, entries: Sequence[k.Value]) -> None:
        target, size = k.target(), len(entries)
        if target.is_gpu:
            self._store_together(stack, entries)
        elif size <= target.lanes:
            self._store_square(stack, size, 0, [*entries, *[entries[0]] * (target.lanes - size)])
        else:
            staged = k.local(size + target.lanes, stack.dtype)
            for at, entry in enumerate(entries):
                staged[at] = entry
            self.unstage(stack, size, staged)

    def _free_board(self, dtype: k.DType, size: int) -> k.Ref | None:
        """Shared memory for the workgroup's matrices, unless they are too small to need it or too large."""
        room = self._together * (self._largest + 4)
        if size * dtype.itemsize <= 16 or room * dtype.itemsize > SHARED_BYTES[k.target().kind]:
            return None
        if k.target().kind == "webgpu" and size * dtype.itemsize % 16 == 0:
            return None  # WebGPU clears shared memory first, which costs more than whole vectors would gain
        if self._board is None:
            self._board = k.shared(room, dtype)
        else:
            k.barrier()
        return self._board

    def _shares(self, size: int, width: int) -> Iterator[tuple[k.Value, k.Value]]:
        """Where this item's share of the workgroup's matrices lies, in memory and on the board."""
        units = size // width
        last = k.minimum(self._count - self._first, self._together) * units - 1
        for start in range(0, self._together * units, k.workgroup.size()):
            unit = k.minimum(self._seat + start, last)
            yield self._first * size + unit * width, (unit if units % 2 else unit + unit // units) * width

    def _place(self, size: int, width: int) -> k.Value:
        """Where this lane's matrix starts on the board. An odd pitch spreads the banks."""
        return k.minimum(self._lane, self._count - 1 - self._first) * ((size // width | 1) * width)

    def _load_together(self, stack: k.Ref, size: int) -> list[k.Value]:
        board, width = self._free_board(stack.dtype, size), run_width(stack, size, self._aligned)
        if board is None:
            return load_run(stack, self._start(self._lane, size), size, self._aligned)
        for source, place in self._shares(size, width):
            store_run(board, place, load_run(stack, source, width))
        k.barrier()
        return load_run(board, self._place(size, width), size, self._aligned)

    def _store_together(self, stack: k.Ref, entries: Sequence[k.Value]) -> None:
        size = len(entries)
        board, width = self._free_board(stack.dtype, size), run_width(stack, size, self._aligned)
        if board is None:
            store_run(stack, self._start(self._lane, size), entries, self._aligned)
            return
        store_run(board, self._place(size, width), entries, self._aligned)
        k.barrier()
        for target, place in self._shares(size, width):
            store_run(stack, target, load_run(board, place, width))

    def put(self, out: k.Ref, value: k.Value) -> None:
        """Store one number for each matrix."""
        with k.if_(self._first + self._lane < self._count):
            out[self._first + self._lane] = value

    def stage(self, stack: k.Ref, size: k.Operand, staged: k.Ref) -> None:
        """On the CPU, copy the matrix into a local array that has a vector's length to spare."""
        for start in k.loop(0, size, k.target().lanes):
            for at, entry in enumerate(self._load_square(stack, size, start)):
                staged[start + at] = entry

    def unstage(self, stack: k.Ref, size: k.Operand, staged: k.Ref) -> None:
        lanes = k.target().lanes
        for start in k.loop(0, size, lanes):
            self._store_square(stack, size, start, [staged[start + at] for at in range(lanes)])

    def _places(self, size: k.Operand, start: k.Operand) -> Iterable[k.Value]:
        return (self._start(lane, size) + start + self._lane for lane in range(k.target().lanes))

    def _load_square(self, stack: k.Ref, size: k.Operand, start: k.Operand) -> list[k.Value]:
        inside = self._lane + start < size
        return k.subgroup.transposed([stack.load(place, inside) for place in self._places(size, start)])

    def _store_square(self, stack: k.Ref, size: k.Operand, start: k.Operand, entries: list[k.Value]) -> None:
        vectors = k.subgroup.transposed(entries)
        with k.if_(self._lane + start < size):
            for place, vector in zip(self._places(size, start), vectors, strict=True):
                stack[place] = vector
