"""Moving each lane's own matrix between memory and registers.

Neighbouring lanes' entries lie a whole matrix apart, which is a slow gather on the CPU and an uncoalesced access on a
GPU. So memory is read and written in order: the CPU transposes whole vectors, and a GPU workgroup passes its matrices
through shared memory.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tensight import kernel as k
from tensight.algorithms.rounding import ceil_div
from tensight.array import Array, launch
from tensight.ops.linalg.batches import VECTOR_BYTES
from tensight.ops.linalg.kernels.gpu_workgroup import SHARED_BYTES
from tensight.ops.linalg.kernels.vector_access import load_consecutive, store_consecutive, vector_width

_WORKGROUP_SIZE = 64


def launch_per_lane(kernel: k.Kernel, a: Array, *args: Any, **constants: Any) -> None:
    """Launch `kernel(count, a, *args)`, a subgroup kernel, with a lane for each of the `count` matrices of `a`.

    With the constant `two_lanes`, a GPU gives each matrix two lanes.
    """
    target, count = a.device.target, a.shape[0]
    if target.is_gpu:
        kernel = kernel.with_workgroup(_WORKGROUP_SIZE)
        grid = count * (2 if constants.get("two_lanes") else 1)
    else:
        grid = ceil_div(count, target.lanes)
    launch(kernel, grid, count, a, *args, **constants)


class MatrixIO:
    """Loads and stores this lane's matrix in a kernel of `launch_per_lane`. `size` always counts a matrix's entries.

    Lanes past the end of the batch repeat the last matrix, so that none needs a mask.
    """

    def __init__(
        self, count: k.Value, largest_size: int = 0, aligned: bool = False, two_lanes: bool = False
    ) -> None:
        """`largest_size` is the most entries that `load` or `store` will be given."""
        x, subgroup = k.position()
        self._count, self._largest_size, self._aligned = count, largest_size, aligned
        self._shared: k.Ref | None = None
        # `_first` is the first matrix of the workgroup or vector, and this lane's is `_own` after it.
        if k.target().is_gpu:
            self._per_workgroup, self._thread = k.workgroup.size() // (1 + two_lanes), k.workgroup.index()
            self._first = x // k.workgroup.size() * self._per_workgroup
            self._own = self._thread // (1 + two_lanes)
        else:
            self._first, self._own = subgroup * k.target().lanes, x

    def load(self, stack: k.Ref, size: int) -> list[k.Value]:
        target = k.target()
        if target.is_gpu:
            return self._load_coalesced(stack, size)
        if size <= target.lanes:
            return self._load_transposed(stack, size, 0)[:size]
        local = k.local(size + target.lanes, stack.dtype)
        self.load_into(stack, size, local)
        return [local[at] for at in range(size)]

    def store(self, stack: k.Ref, entries: Sequence[k.Value]) -> None:
        target, size = k.target(), len(entries)
        if target.is_gpu:
            self._store_coalesced(stack, entries)
        elif size <= target.lanes:
            self._store_transposed(stack, size, 0, [*entries, *[entries[0]] * (target.lanes - size)])
        else:
            local = k.local(size + target.lanes, stack.dtype)
            for at, entry in enumerate(entries):
                local[at] = entry
            self.store_from(stack, size, local)

    def store_scalar(self, out: k.Ref, value: k.Value) -> None:
        """Store one number for each matrix."""
        with k.if_(self._first + self._own < self._count):
            out[self._first + self._own] = value

    def load_into(self, stack: k.Ref, size: k.Operand, local: k.Ref) -> None:
        """On the CPU, copy the matrix into a local array, which needs a vector's length to spare."""
        for start in k.loop(0, size, k.target().lanes):
            for at, entry in enumerate(self._load_transposed(stack, size, start)):
                local[start + at] = entry

    def store_from(self, stack: k.Ref, size: k.Operand, local: k.Ref) -> None:
        """The counterpart of `load_into`."""
        lanes = k.target().lanes
        for start in k.loop(0, size, lanes):
            self._store_transposed(stack, size, start, [local[start + at] for at in range(lanes)])

    def _matrix_start(self, number: k.Operand, size: k.Operand) -> k.Value:
        return k.minimum(self._first + number, self._count - 1) * size

    def _acquire_shared(self, dtype: k.DType, size: int) -> k.Ref | None:
        """Shared memory for the workgroup's matrices, safe to overwrite. None if they are too small or too large."""
        capacity = self._per_workgroup * (self._largest_size + 4)  # the odd pitch adds at most a vector of 4
        if size * dtype.itemsize <= VECTOR_BYTES or capacity * dtype.itemsize > SHARED_BYTES[k.target().kind]:
            return None
        if k.target().kind == "webgpu" and size * dtype.itemsize % VECTOR_BYTES == 0:
            # WebGPU clears shared memory first, which costs more than it gains over whole vectors.
            return None
        if self._shared is None:
            self._shared = k.shared(capacity, dtype)
        else:
            k.barrier()
        return self._shared

    def _coalesced_offsets(self, size: int, width: int) -> Iterator[tuple[k.Value, k.Value]]:
        """The global and the shared offset of each vector of `width` entries that this thread copies."""
        vectors = size // width
        last = k.minimum(self._count - self._first, self._per_workgroup) * vectors - 1
        for start in range(0, self._per_workgroup * vectors, k.workgroup.size()):
            vector = k.minimum(self._thread + start, last)
            global_offset = self._first * size + vector * width
            yield global_offset, (vector if vectors % 2 else vector + vector // vectors) * width

    def _shared_start(self, size: int, width: int) -> k.Value:
        """Where this lane's matrix starts in shared memory. An odd pitch, in vectors, avoids bank conflicts."""
        return k.minimum(self._own, self._count - 1 - self._first) * ((size // width | 1) * width)

    def _load_coalesced(self, stack: k.Ref, size: int) -> list[k.Value]:
        shared, width = self._acquire_shared(stack.dtype, size), vector_width(stack, size, self._aligned)
        if shared is None:
            return load_consecutive(stack, self._matrix_start(self._own, size), size, self._aligned)
        for global_offset, shared_offset in self._coalesced_offsets(size, width):
            store_consecutive(shared, shared_offset, load_consecutive(stack, global_offset, width))
        k.barrier()
        return load_consecutive(shared, self._shared_start(size, width), size, self._aligned)

    def _store_coalesced(self, stack: k.Ref, entries: Sequence[k.Value]) -> None:
        size = len(entries)
        shared, width = self._acquire_shared(stack.dtype, size), vector_width(stack, size, self._aligned)
        if shared is None:
            store_consecutive(stack, self._matrix_start(self._own, size), entries, self._aligned)
            return
        store_consecutive(shared, self._shared_start(size, width), entries, self._aligned)
        k.barrier()
        for global_offset, shared_offset in self._coalesced_offsets(size, width):
            store_consecutive(stack, global_offset, load_consecutive(shared, shared_offset, width))

    def _vector_offsets(self, size: k.Operand, start: k.Operand) -> Iterable[k.Value]:
        """For each lane's matrix in turn, the offsets of a vector of its entries from `start`."""
        return (self._matrix_start(lane, size) + start + self._own for lane in range(k.target().lanes))

    def _load_transposed(self, stack: k.Ref, size: k.Operand, start: k.Operand) -> list[k.Value]:
        """Load a vector from each matrix, and transpose them so that each lane has its own matrix's entries."""
        inside = self._own + start < size
        return k.subgroup.transposed([stack.load(at, inside) for at in self._vector_offsets(size, start)])

    def _store_transposed(
        self, stack: k.Ref, size: k.Operand, start: k.Operand, entries: list[k.Value]
    ) -> None:
        vectors = k.subgroup.transposed(entries)
        with k.if_(self._own + start < size):
            for at, vector in zip(self._vector_offsets(size, start), vectors, strict=True):
                stack[at] = vector
