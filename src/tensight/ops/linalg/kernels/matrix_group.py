"""The threads that work on one matrix of medium size, so that a kernel is written once for every device.

On a GPU they are a workgroup, and the matrix is in shared memory. On the CPU they are one lane, and the matrix is in
a local array, so every step works on a whole vector of matrices.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.array import Array, launch
from tensight.ops.linalg.kernels import cpu_per_lane_loops
from tensight.ops.linalg.kernels.gpu_workgroup import SHARED_BYTES
from tensight.ops.linalg.kernels.matrix_io import MatrixIO, launch_per_lane

LONGEST_VECTOR = 128
"""The most columns of a matrix, and the capacity of `MatrixGroup.vector`."""
MOST_THREADS = 128
_VECTORS = 4  # that a kernel may have beside its matrices, counting what a reduction takes
_USUAL_SIDES = 16, 32  # a smaller capacity lets more workgroups share a multiprocessor


def capacity_for(a: Array, dtype: k.DType, height: int, width: int, matrices: int) -> int | None:
    """The entries to set aside for each of a group's matrices, for a batch like `a`; None if they do not fit."""
    if width > LONGEST_VECTOR:
        return None
    if not a.device.target.is_gpu:
        fits = cpu_per_lane_loops.fits_svd(math.prod(a.shape[:-2]), height * width * dtype.itemsize)
        return cpu_per_lane_loops.MOST_BYTES // dtype.itemsize if fits else None
    most = (SHARED_BYTES[a.device.kind] // dtype.itemsize - _VECTORS * LONGEST_VECTOR) // matrices
    entries = height * (width // 2 * 2 + 1)
    capacities = (min(capacity, most) for capacity in (*(side * (side + 1) for side in _USUAL_SIDES), most))
    return next((capacity for capacity in capacities if entries <= capacity), None)


def launch_per_group(kernel: k.Kernel, threads: int, a: Array, *args: Any, capacity: int) -> None:
    """Launch `kernel(count, a, *args)`, a subgroup kernel. On a GPU, each matrix gets so many threads."""
    if a.device.target.is_gpu:
        launch(kernel.with_workgroup(threads), (threads, a.shape[0]), 0, a, *args, capacity=capacity)
    else:
        launch_per_lane(kernel, a, *args, capacity=capacity)


class GroupMatrix(NamedTuple):
    """A matrix in a group's memory, indexed by row and column."""

    memory: k.Ref
    height: k.Value
    width: k.Value
    strides: tuple[k.Operand, k.Operand]
    is_packed: bool = False
    """Whether it is symmetric, and only the rows of its lower triangle are stored, end to end."""

    def _index(self, row: k.Value, column: k.Value) -> k.Value:
        if self.is_packed:
            longer = k.maximum(row, column)
            return (longer * (longer + 1) >> 1) + k.minimum(row, column)
        return row * self.strides[0] + column * self.strides[1]

    def get(self, row: k.Value, column: k.Value) -> k.Value:
        return self.memory[self._index(row, column)]

    def put(self, row: k.Value, column: k.Value, value: k.Operand) -> None:
        self.memory[self._index(row, column)] = value

    def transposed_if(self, condition: k.Value) -> "GroupMatrix":
        """A view of a square matrix."""
        down, across = self.strides
        return self._replace(strides=(k.where(condition, across, down), k.where(condition, down, across)))


class MatrixGroup:
    """A thread's part in a kernel of `launch_per_group`. All threads must reach each call together."""

    def __init__(self, count: k.Value, dtype: k.DType, capacity: int) -> None:
        self._dtype, self._capacity = dtype, capacity
        self._io = None if k.target().is_gpu else MatrixIO(count)
        self.thread = k.constant(0, k.i32) if self._io else k.workgroup.index()
        self.threads = 1 if self._io else k.workgroup.size()

    def _memory(self, entries: int) -> k.Ref:
        return (
            k.local(entries + k.target().lanes, self._dtype) if self._io else k.shared(entries, self._dtype)
        )

    def vector(self) -> k.Ref:
        return self._memory(LONGEST_VECTOR)

    def matrix(self, height: k.Value, width: k.Value) -> GroupMatrix:
        """In shared memory the pitch is odd, so that neither rows nor columns have bank conflicts."""
        return GroupMatrix(self._memory(self._capacity), height, width, (width if self._io else width | 1, 1))

    def barrier(self) -> None:
        if not self._io:
            k.barrier()

    def each(self, start: k.Operand, stop: k.Value) -> Iterator[k.Value]:
        """A loop whose iterations are shared among the threads, and then a barrier."""
        yield from k.loop(start + self.thread, stop, self.threads)
        self.barrier()

    def entries(self, matrix: GroupMatrix) -> Iterator[tuple[k.Value, k.Value]]:
        """`each` over the rows and columns of a matrix."""
        if self._io:
            for row in k.loop(0, matrix.height):
                yield from ((row, column) for column in k.loop(0, matrix.width))
            return
        # Stepping the row and the column saves a division for each entry.
        row, column = k.var(self.thread // matrix.width), k.var(self.thread % matrix.width)
        threads = k.constant(self.threads, matrix.width.dtype)
        down, across = threads // matrix.width, threads % matrix.width
        with k.while_(lambda: row < matrix.height):
            yield row.get(), column.get()
            wraps = column + across >= matrix.width
            row.set(row + down + wraps.to(row.dtype))
            column.set(column + across - k.where(wraps, matrix.width, 0))
        k.barrier()

    def reduce(self, merge: Callable[[k.Value, k.Value], k.Value], value: k.Value) -> k.Value:
        """Merge the threads' values, and give all of them the result."""
        return value if self._io else k.workgroup.reduce(lambda a, b: [merge(a[0], b[0])], [value])[0]

    def _offset(self, matrix: GroupMatrix, row: k.Value, column: k.Value) -> k.Value:
        return (k.position()[1] * matrix.height + row) * matrix.width + column

    def load(self, stack: k.Ref, height: k.Value, width: k.Value) -> GroupMatrix:
        matrix = self.matrix(height, width)
        if self._io:
            self._io.load_into(stack, height * width, matrix.memory)
        else:
            for at in self.entries(matrix):
                matrix.put(*at, stack[self._offset(matrix, *at)])
        return matrix

    def store(self, stack: k.Ref, matrix: GroupMatrix) -> None:
        """Store a matrix that is not a transposed view."""
        if self._io:
            self._io.store_from(stack, matrix.height * matrix.width, matrix.memory)
        else:
            for at in self.entries(matrix):
                stack[self._offset(matrix, *at)] = matrix.get(*at)

    def store_scalar(self, out: k.Ref, value: k.Value) -> None:
        """Store one number for each matrix."""
        if self._io:
            self._io.store_scalar(out, value)
        else:
            with k.if_(k.workgroup.index() == 0):
                out[k.position()[1]] = value
