"""Systems of medium size on a GPU, each by a group of threads within one subgroup.

This is fast because one launch does everything, and the factors never leave the chip. To factorise, a thread holds
some rows in registers. To substitute, it holds a column of the right-hand side, and reads the factors from shared
memory. Rows are tagged, not swapped: see `gpu_pivoting`.
"""

from typing import NamedTuple

from tensight import kernel as k
from tensight.algorithms import axis_slices
from tensight.algorithms.rounding import ceil_div, power_of_two, round_up
from tensight.array import Array, launch
from tensight.ops.linalg.kernels.gpu_pivoting import (
    RegisterRows,
    StridedStack,
    padded_entry,
    pivot_step,
    substitute,
    with_parity_sign,
)
from tensight.ops.linalg.kernels.gpu_workgroup import SHARED_BYTES, SIZE_STEP, odd_pitch
from tensight.ops.linalg.kernels.scaling import ScaledProduct
from tensight.ops.linalg.kernels.vector_access import load_consecutive

LARGEST = 32
"""The most rows of a matrix."""
_REGISTER_BYTES = 512  # of a matrix, in one thread
_SUBGROUP_SHARED_BYTES = 16 << 10  # more would leave too few subgroups on a multiprocessor
_FEWEST_THREADS = 4


class _GroupLayout(NamedTuple):
    padded_size: int
    """The matrix is padded to this with the identity."""
    threads: int
    """For each matrix: a power of two, and at most a subgroup."""


def _group_layout(a: Array) -> _GroupLayout:
    """Small groups do less work in all, and large ones finish sooner.

    So a group is the smallest whose matrix fits its registers, whose subgroup's matrices fit shared memory, and that
    fills the GPU.
    """
    (count, size, _), itemsize = a.shape, a.dtype.itemsize
    padded_size = round_up(size, SIZE_STEP)
    shared_bytes = min(SHARED_BYTES[a.device.kind] // 2, _SUBGROUP_SHARED_BYTES)
    matrices = shared_bytes // (padded_size * odd_pitch(padded_size, a.dtype) * itemsize)
    for_registers = ceil_div(padded_size, max(_REGISTER_BYTES // (padded_size * itemsize), 1))
    for_shared = ceil_div(k.WARP, max(matrices, 1))
    to_fill_device = min(axis_slices.threads_to_fill(a.device, 4 * count), padded_size)
    threads = power_of_two(max(for_registers, for_shared, to_fill_device, _FEWEST_THREADS))
    return _GroupLayout(padded_size, min(threads, k.WARP))


class _GroupLU:
    """The LU of a thread group's matrix, which the constructor computes into shared memory.

    Spare thread groups redo the last matrix, so that the whole subgroup stays in step.
    """

    def __init__(self, a: StridedStack, count: k.Value, size: k.Value, layout: _GroupLayout) -> None:
        (lane, subgroup), (height, threads), dtype = k.position(), layout, a.data.dtype
        groups, rows = k.WARP // threads, ceil_div(height, threads)
        self.height, self.pitch = height, odd_pitch(height, dtype)
        self.thread, self.batch = lane % threads, k.minimum(subgroup * groups + lane // threads, count - 1)
        self.is_leader = (self.thread == 0) & (subgroup * groups + lane // threads < count)

        def group_shared(length: int, dtype: k.DType) -> k.Ref:
            return k.shared(groups * length, dtype).shifted(lane // threads * length)

        def group_max(key: k.Value) -> k.Value:
            for level in range(threads.bit_length() - 1):
                key = k.maximum(key, k.subgroup.shuffle_xor(key, 1 << level))
            return key

        self.factors = group_shared((height + 1) * self.pitch, dtype)
        self.reciprocals = group_shared(height, dtype)
        self.pivot_rows, pivot_buffers = group_shared(height, k.i32), group_shared(2 * self.pitch, dtype)
        # Neighbouring threads load neighbouring columns, and then each takes its rows from shared memory.
        for column in (self.thread + first for first in range(0, height, threads)):
            entries = [
                padded_entry(a, self.batch, k.constant(row, k.i32), column, (size, size))
                for row in range(height)
            ]
            with k.if_(column < height):
                for row, entry in enumerate(entries):
                    self.factors[row * self.pitch + column] = entry
        k.barrier()
        self.own = own = RegisterRows(self.thread * rows, height, rows, height, dtype)
        starts = [k.minimum(own.first_row + n, height - 1) * self.pitch for n in range(rows)]
        for variables, start in zip(own.rows, starts, strict=True):
            for variable, entry in zip(variables, load_consecutive(self.factors, start, height), strict=True):
                variable.set(entry)
        for step in k.loop(0, height):
            pivot_buffer = pivot_buffers.shifted(step % 2 * self.pitch)  # double buffering saves a barrier
            finished = own.eliminate(step, pivot_buffer, threads, group_max)
            for in_range, start, entry in zip(own.in_range, starts, finished, strict=True):
                with k.if_(in_range):
                    self.factors[start + step] = entry
        self.pivots = [
            self.factors.load(start + pivot_step(tag), in_range)
            for start, tag, in_range in zip(starts, own.tags, own.in_range, strict=True)
        ]
        zeros = [
            (in_range & (pivot == 0.0)).to(k.i32)
            for in_range, pivot in zip(own.in_range, self.pivots, strict=True)
        ]
        self.is_singular = group_max(k.add_up(zeros)) > 0

    def share_pivots(self) -> None:
        """Write each step's row number to `pivot_rows`, and the reciprocal of its pivot to `reciprocals`."""
        own = self.own
        for n, (in_range, tag, pivot) in enumerate(zip(own.in_range, own.tags, self.pivots, strict=True)):
            with k.if_(in_range):
                row, reciprocal = own.first_row + n, 1.0 / pivot
                self.pivot_rows[pivot_step(tag)] = row
                self.reciprocals[pivot_step(tag)] = reciprocal
        k.barrier()

    def factor_row(self, step: int) -> list[k.Value]:
        """A step's row of L and U, after `share_pivots`."""
        return load_consecutive(self.factors, self.pivot_rows[step] * self.pitch, self.height)


@k.kernel(subgroup=True)
def _register_lu_solve(
    a: StridedStack,
    b: StridedStack | None,
    x: k.Ref,
    failed: k.Ref,
    count: k.Value,
    size: k.Value,
    columns: k.Value,
    *,
    layout: _GroupLayout,
) -> None:
    lu = _GroupLU(a, count, size, layout)
    lu.share_pivots()
    for first in k.loop(0, columns, layout.threads):
        column, rows = first + lu.thread, load_consecutive(lu.pivot_rows, 0, layout.padded_size)
        entries = [padded_entry(b, lu.batch, row, column, (size, columns)).to(x.dtype) for row in rows]
        for reciprocals in None, lu.reciprocals:  # forward, then back
            k.barrier()  # keeps the compiler from holding all the factors in registers
            entries = substitute(entries, lu.factor_row, reciprocals)
        for row, entry in enumerate(entries):
            with k.if_((column < columns) & (size > row)):
                x[(lu.batch * size + row) * columns + column] = entry
    with k.if_(lu.is_leader):
        failed[lu.batch] = lu.is_singular


def solve(a: Array, b: Array | None, x: Array, failed: Array) -> None:
    layout, rhs = _group_layout(a), None if b is None else StridedStack(b, b.strides)
    subgroups = ceil_div(a.shape[0] * layout.threads, k.WARP)
    launch(_register_lu_solve, subgroups, StridedStack(a, a.strides), rhs, x, failed, *x.shape, layout=layout)


@k.kernel(subgroup=True)
def _register_lu_det(
    a: StridedStack, out: k.Ref, logs: k.Ref | None, count: k.Value, size: k.Value, *, layout: _GroupLayout
) -> None:
    lu, product = _GroupLU(a, count, size, layout), ScaledProduct(out.dtype)
    for in_range, tag, pivot in zip(lu.own.in_range, lu.own.tags, lu.pivots, strict=True):
        product.multiply(k.where(in_range, with_parity_sign(pivot, tag), 1.0))
    product.reduce_over_lanes(layout.threads)
    with k.if_(lu.is_leader):
        for target, value in product.outputs(out, logs):
            target[lu.batch] = value


def det(a: Array, out: Array, logs: Array | None = None) -> None:
    (count, size, _), layout = a.shape, _group_layout(a)
    subgroups = ceil_div(count * layout.threads, k.WARP)
    launch(_register_lu_det, subgroups, StridedStack(a, a.strides), out, logs, count, size, layout=layout)
