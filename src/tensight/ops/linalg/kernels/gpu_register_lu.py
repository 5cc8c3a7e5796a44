"""Systems of medium size on a GPU, each by a crew of a subgroup's lanes, from start to end in one launch.

To factorise, a lane holds some rows. To substitute, it holds a column of the right-hand side, and the crew reads the
factors from shared memory.
"""

from typing import NamedTuple

from tensight import kernel as k
from tensight.algorithms import axis_slices
from tensight.algorithms.rounding import ceil_div, power_of_two, round_up
from tensight.array import Array, launch
from tensight.ops.linalg.batches import load_run
from tensight.ops.linalg.kernels.gpu_pivoting import HeldRows, Source, padded_entry, substituted
from tensight.ops.linalg.kernels.gpu_workgroup import ORDER_STEP, SHARED_BYTES, odd_pitch
from tensight.ops.linalg.kernels.scaling import Product

LARGEST = 32
_HELD_BYTES = 512  # by one lane
_USUAL_SHARED_BYTES = 16 << 10  # more would leave too few subgroups on a multiprocessor
_SMALLEST_CREW = 4


class _Plan(NamedTuple):
    order: int
    """The size, rounded up. The matrix is padded with the identity."""
    crew: int


def _plan(a: Array) -> _Plan:
    """Small crews do less work in all, and large ones finish sooner."""
    (count, size, _), itemsize = a.shape, a.dtype.itemsize
    order = round_up(size, ORDER_STEP)
    matrices = min(SHARED_BYTES[a.device.kind] // 2, _USUAL_SHARED_BYTES) // (
        order * odd_pitch(order, a.dtype) * itemsize
    )
    needs = ceil_div(order, max(_HELD_BYTES // (order * itemsize), 1)), ceil_div(k.WARP, max(matrices, 1))
    busy = min(axis_slices.threads_to_fill(a.device, 4 * count), order)
    return _Plan(order, min(power_of_two(max(*needs, busy, _SMALLEST_CREW)), k.WARP))


class _Factorised:
    """Crews past the last matrix repeat it."""

    def __init__(self, a: Source, count: k.Value, size: k.Value, plan: _Plan) -> None:
        (lane, subgroup), (order, crew), dtype = k.position(), plan, a.stack.dtype
        crews, rows, self.pitch = k.WARP // crew, ceil_div(order, crew), odd_pitch(order, dtype)
        self.rank, self.item = lane % crew, k.minimum(subgroup * crews + lane // crew, count - 1)
        self.is_first = (self.rank == 0) & (subgroup * crews + lane // crew < count)

        def room(size: int, dtype: k.DType) -> k.Ref:
            return k.shared(crews * size, dtype).shifted(lane // crew * size)

        def greatest(key: k.Value) -> k.Value:
            for level in range(crew.bit_length() - 1):
                key = k.maximum(key, k.subgroup.shuffle_xor(key, 1 << level))
            return key

        self.factors, self.scales = room((order + 1) * self.pitch, dtype), room(order, dtype)
        self.rows, boards = room(order, k.i32), room(2 * self.pitch, dtype)
        for column in (self.rank + first for first in range(0, order, crew)):
            entries = [
                padded_entry(a, self.item, k.constant(row, k.i32), column, (size, size))
                for row in range(order)
            ]
            with k.if_(column < order):
                for row, entry in enumerate(entries):
                    self.factors[row * self.pitch + column] = entry
        k.barrier()
        self.own = own = HeldRows(self.rank * rows, order, rows, order, dtype)
        starts = [k.minimum(own.top + n, order - 1) * self.pitch for n in range(rows)]
        for variables, start in zip(own.held, starts, strict=True):
            for variable, entry in zip(variables, load_run(self.factors, start, order), strict=True):
                variable.set(entry)
        for step in k.loop(0, order):  # the boards take turns, which saves a barrier
            finished = own.eliminate(step, boards.shifted(step % 2 * self.pitch), crew, greatest)
            for exists, start, entry in zip(own.exist, starts, finished, strict=True):
                with k.if_(exists):
                    self.factors[start + step] = entry
        self.pivots = [
            self.factors.load(start + (mark >> 1), exists)
            for start, mark, exists in zip(starts, own.marks, own.exist, strict=True)
        ]
        zeros = [
            (exists & (pivot == 0.0)).to(k.i32) for exists, pivot in zip(own.exist, self.pivots, strict=True)
        ]
        self.is_singular = greatest(k.add_up(zeros)) > 0

    def publish(self) -> None:
        """Each step's row, and the reciprocal of its pivot."""
        for n, (exists, mark, pivot) in enumerate(
            zip(self.own.exist, self.own.marks, self.pivots, strict=True)
        ):
            with k.if_(exists):
                self.rows[mark >> 1], self.scales[mark >> 1] = self.own.top + n, 1.0 / pivot
        k.barrier()

    def row(self, step: int, order: int) -> list[k.Value]:
        return load_run(self.factors, self.rows[step] * self.pitch, order)


@k.kernel(subgroup=True)
def _solve(
    a: Source,
    b: Source | None,
    x: k.Ref,
    failed: k.Ref,
    count: k.Value,
    size: k.Value,
    columns: k.Value,
    *,
    plan: _Plan,
) -> None:
    found = _Factorised(a, count, size, plan)
    found.publish()
    for first in k.loop(0, columns, plan.crew):
        column, rows = first + found.rank, load_run(found.rows, 0, plan.order)
        entries = [padded_entry(b, found.item, row, column, (size, columns)).to(x.dtype) for row in rows]
        for scales in None, found.scales:
            k.barrier()  # keeps the compiler from holding all the factors in registers
            entries = substituted(entries, lambda step: found.row(step, plan.order), scales)
        for row, entry in enumerate(entries):
            with k.if_((column < columns) & (size > row)):
                x[(found.item * size + row) * columns + column] = entry
    with k.if_(found.is_first):
        failed[found.item] = found.is_singular


def solve(a: Array, b: Array | None, x: Array, failed: Array) -> None:
    """No `b` stands for the identity."""
    plan, right = _plan(a), None if b is None else Source(b, b.strides)
    launch(
        _solve,
        ceil_div(len(a) * plan.crew, k.WARP),
        Source(a, a.strides),
        right,
        x,
        failed,
        *x.shape,
        plan=plan,
    )


@k.kernel(subgroup=True)
def _det(a: Source, out: k.Ref, count: k.Value, size: k.Value, *, plan: _Plan) -> None:
    found, product = _Factorised(a, count, size, plan), Product(out.dtype)
    for exists, mark, pivot in zip(found.own.exist, found.own.marks, found.pivots, strict=True):
        product.include(k.where(exists, k.where(mark & 1 == 0, pivot, -pivot), 1.0))
    product.join(plan.crew)
    with k.if_(found.is_first):
        out[found.item] = product.result()


def det(a: Array, out: Array) -> None:
    (count, size, _), plan = a.shape, _plan(a)
    launch(_det, ceil_div(count * plan.crew, k.WARP), Source(a, a.strides), out, count, size, plan=plan)
