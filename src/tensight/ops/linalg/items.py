"""Moving each lane's own matrix between memory and registers.

A GPU's lane reads its matrix by the widest loads. On the CPU that would be one slow gather for each entry, so
there a kernel is a team that reads whole vectors of each matrix and transposes them.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from tensight import kernel as k
from tensight.array import Array, launch
from tensight.ops.linalg.batches import load_run, store_run


@cache
def _as_team(kernel: k.Kernel) -> k.Kernel:
    return replace(kernel, team=True)


def launch_items(kernel: k.Kernel, a: Array, *args: Any, **constants: Hashable) -> None:
    """Run a padded kernel with a lane for each matrix of `a`. It gets their count, `a`, and the rest.

    With the constant `twins`, a GPU gives each matrix two lanes.
    """
    target, count = a.device.target, len(a)
    if target.is_gpu:
        launch(kernel, 2 * count if constants.get("twins") else count, count, a, *args, **constants)
    else:
        launch(_as_team(kernel), -(-count // target.lanes), count, a, *args, **constants)


class Items:
    """The kernel's side of `launch_items`. Lanes past the end repeat the last matrix, so none needs a mask."""

    def __init__(self, count: k.Value, aligned: bool = False, twins: bool = False) -> None:
        self._count, self._aligned = count, aligned
        x, team = k.position()
        self._lane = x // 2 if twins else x
        self._first = team * k.target().lanes

    def _start(self, lane: k.Operand, size: k.Operand) -> k.Value:
        return k.minimum(self._first + lane, self._count - 1) * size

    def load(self, stack: k.Ref, size: int) -> list[k.Value]:
        target = k.target()
        if target.is_gpu:
            return load_run(stack, self._start(self._lane, size), size, self._aligned)
        if size <= target.lanes:
            return self._load_square(stack, size, 0)[:size]
        staged = k.local(size + target.lanes, stack.dtype)
        self.stage(stack, size, staged)
        return [staged[at] for at in range(size)]

    def store(self, stack: k.Ref, entries: Sequence[k.Value]) -> None:
        target, size = k.target(), len(entries)
        if target.is_gpu:
            store_run(stack, self._start(self._lane, size), entries, self._aligned)
        elif size <= target.lanes:
            self._store_square(stack, size, 0, [*entries, *[entries[0]] * (target.lanes - size)])
        else:
            staged = k.local(size + target.lanes, stack.dtype)
            for at, entry in enumerate(entries):
                staged[at] = entry
            self.unstage(stack, size, staged)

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
        return k.team.transposed([stack.load(place, inside) for place in self._places(size, start)])

    def _store_square(self, stack: k.Ref, size: k.Operand, start: k.Operand, entries: list[k.Value]) -> None:
        vectors = k.team.transposed(entries)
        with k.if_(self._lane + start < size):
            for place, vector in zip(self._places(size, start), vectors, strict=True):
                stack[place] = vector
