"""One-sided Jacobi on a square matrix of medium size, by a GPU workgroup."""

from collections.abc import Sequence
from functools import reduce
from operator import or_

from tensight import kernel as k
from tensight.algorithms.rounding import round_up
from tensight.array import Array, launch
from tensight.ops.linalg.batches import SVDOutputs
from tensight.ops.linalg.kernels.gpu_workgroup import SHARED_BYTES, SIZE_STEP, interleaved_sum, odd_pitch
from tensight.ops.linalg.kernels.orthogonal import (
    MOST_SWEEPS,
    JacobiRotation,
    RoundRobin,
    dot,
    jacobi_rotation,
    needs_another_sweep,
    noise_level,
)
from tensight.ops.linalg.kernels.scaling import max_magnitude_bits, scale_for
from tensight.ops.linalg.kernels.vector_access import load_consecutive

# A longer row spills so much from the registers that cuSOLVER wins.
_LARGEST_ON_CUDA = {k.f32: 128, k.f64: 96}
_LARGEST_ON_WEBGPU = 64  # more would not fit its shared memory
# Large sizes take seconds to compile, so they are rounded up further, and more of them share a kernel.
_COARSE_FROM, _COARSE_SIZE_STEP = 64, 8


def largest_size(dtype: k.DType, kind: str) -> int:
    return _LARGEST_ON_CUDA[dtype] if kind == "cuda" else _LARGEST_ON_WEBGPU


class _ColumnDots:
    """Dot products of pairs of columns, where each thread holds one row. Thread n gets that of the nth pair.

    The products are transposed through shared memory, as many pairs at a time as fit in three quarters of it.
    """

    def __init__(self, size: int, dtype: k.DType) -> None:
        self._size, self._pitch = size, odd_pitch(size, dtype)
        capacity = SHARED_BYTES[k.target().kind] * 3 // 4 // (self._pitch * dtype.itemsize)
        self._pairs_at_once = min(size // 2, capacity)
        self._products = k.shared(self._pairs_at_once * self._pitch, dtype)

    def __call__(self, left: Sequence[k.Value], right: Sequence[k.Value]) -> k.Value:
        """`left` and `right` are this thread's entries of each pair. A barrier must come before the next call."""
        thread, result = k.position()[0], k.var(0.0, self._products.dtype)
        for start in range(0, len(left), self._pairs_at_once):
            stop = min(start + self._pairs_at_once, len(left))
            if start:
                k.barrier()
            with k.if_(thread < self._size):
                for pair in range(start, stop):
                    self._products[thread + (pair - start) * self._pitch] = left[pair] * right[pair]
            k.barrier()
            with k.if_((thread >= start) & (thread < stop)):
                products = load_consecutive(self._products, (thread - start) * self._pitch, self._size)
                result.set(interleaved_sum(products))
        return result.get()


def _orthogonalise(rows: list[list[k.Var]], noise: k.Value) -> tuple[k.Ref, k.Value]:
    """Sweep until the columns are orthogonal. Returns their squared norms, and whether they failed to converge.

    The dot products are those of each thread's first row. A second row, of V, only gets the same rotations.
    """
    thread, size, dtype = k.position()[0], len(rows[0]), noise.dtype
    order, column_dots = RoundRobin(size), _ColumnDots(size, dtype)
    sides = [[rows[0][pair[side]] for pair in order.pairs] for side in (0, 1)]
    squares, rotations = k.shared(size, dtype), k.shared(size, dtype)
    # Thread n works out the rotation of the nth pair. These are the pair's slots, and where its columns go next.
    has_pair, is_last = thread < size // 2, thread == size // 2 - 1
    slots = thread, k.where(is_last, order.rounds, order.rounds - 1 - thread)
    next_slots = k.where(thread == 0, order.rounds, thread) - 1, k.where(is_last, order.rounds, slots[1] - 1)

    def compute_squares() -> None:
        for side, slot in zip(sides, slots, strict=True):
            square = column_dots(side, side)
            with k.if_(has_pair):
                squares[slot] = square
            k.barrier()

    compute_squares()
    active, sweeps = k.var(True), k.var(0)
    with k.while_(lambda: active & (sweeps < MOST_SWEEPS)):
        sweep_flags = k.var(0)
        for _ in k.loop(0, order.rounds):
            aa, bb = (squares.load(slot, has_pair) for slot in slots)
            ab = column_dots(*sides)
            with k.if_(has_pair):
                rotation, flags = jacobi_rotation(aa, bb, ab, noise, active)
                sweep_flags.set(sweep_flags | flags)
                rotations.store_wide(2 * thread, rotation)
                # The new norms follow from the rotation. That can cancel, so each sweep ends by computing them afresh.
                change = rotation.sin * (rotation.sin * (aa - bb) + 2.0 * rotation.cos * ab)
                aa, bb = k.maximum(aa - change, 0.0), k.maximum(bb + change, 0.0)
                squares[next_slots[0]], squares[next_slots[1]] = aa, bb
            k.barrier()
            cos_sin = load_consecutive(rotations, 0, size)
            for row in rows:
                new = [entry.get() for entry in row]
                for (first, second), cos, sin in zip(order.pairs, cos_sin[::2], cos_sin[1::2], strict=True):
                    new[first], new[second] = JacobiRotation(cos, sin).apply(new[first], new[second])
                for variable, entry in zip(row, order.shifted(new), strict=True):
                    variable.set(entry)
        active.set(needs_another_sweep(reduce(or_, k.workgroup.from_first_threads(sweep_flags, size // 2))))
        sweeps.set(sweeps + 1)
        compute_squares()
    return squares, active.get()


def _first_v_thread(padded_size: int) -> int:
    """The thread that holds V's first row. The matrix's own threads also hold V where that saves a warp and fits."""
    return 0 if k.WARP // 2 < padded_size <= k.WARP else padded_size


@k.kernel(padded=True)
def _jacobi_svd(
    a: k.Ref,
    scaled_u: k.Ref | None,
    values: k.Ref,
    vt: k.Ref | None,
    failed: k.Ref,
    size: k.Value,
    *,
    padded_size: int,
) -> None:
    """Each thread keeps a row of the matrix, of V or of both in registers, so rotating columns moves no data. Only a
    round's dot products and angles pass through shared memory.
    """
    thread, batch = k.position()
    start, in_matrix = batch * size * size, thread < size
    given = [a.load(start + thread * size + at, in_matrix & (size > at)) for at in range(padded_size)]
    row_maxima = k.workgroup.from_first_threads(max_magnitude_bits(given), padded_size)
    scale = scale_for(k.maximum(*row_maxima), a.dtype)
    given = [k.where(scale.finite, entry * scale.factor, 0.0) for entry in given]
    noise = noise_level(interleaved_sum(k.workgroup.from_first_threads(dot(given, given), padded_size)))
    v_row = thread - _first_v_thread(padded_size)
    rows = [[k.var(entry) for entry in given]]
    if vt is not None:
        rows += [] if _first_v_thread(padded_size) else [[k.var(0.0, a.dtype) for _ in given]]
        for at, variable in enumerate(rows[-1]):
            variable.set(k.where(v_row == at, 1.0, variable))
    squares, unconverged = _orthogonalise(rows, noise)

    # Thread n ranks column n by its norm. Ties keep their order, which leaves the padding's zero columns at the end.
    own = squares.load(thread, in_matrix)
    others = load_consecutive(squares, 0, padded_size)
    comes_before = (k.where(thread > at, other >= own, other > own) for at, other in enumerate(others))
    rank = k.add_up(flag.to(k.i32) for flag in comes_before)
    with k.if_(in_matrix):
        values[batch * size + rank] = k.sqrt(own) * scale.inverse
    with k.if_(thread == 0):
        failed[batch] = unconverged | ~scale.finite
    if scaled_u is not None and vt is not None:
        for at, column in enumerate(k.workgroup.from_first_threads(rank, padded_size)):
            with k.if_(in_matrix & (size > at)):
                scaled_u[start + thread * size + column] = rows[0][at]
            with k.if_((v_row >= 0) & (v_row < size) & (size > at)):
                vt[start + column * size + v_row] = rows[-1][at]


def jacobi(a: Array, out: SVDOutputs) -> None:
    """The SVD, except that U's columns are not normalised: `out.u` gets a multiple of `a @ v`."""
    count, size, _ = a.shape
    padded_size = round_up(size, _COARSE_SIZE_STEP if size > _COARSE_FROM else SIZE_STEP)
    threads = round_up(padded_size if out.u is None else _first_v_thread(padded_size) + padded_size, k.WARP)
    launch(_jacobi_svd.with_workgroup(threads), (threads, count), a, *out, size, padded_size=padded_size)
