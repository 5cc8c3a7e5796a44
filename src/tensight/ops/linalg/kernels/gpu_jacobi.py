"""One-sided Jacobi on a square matrix of medium size, by a GPU workgroup."""

from collections.abc import Sequence
from functools import reduce
from operator import or_

from tensight import kernel as k
from tensight.algorithms.rounding import round_up
from tensight.array import Array, launch
from tensight.ops.linalg.batches import Factors, load_run
from tensight.ops.linalg.kernels.gpu_workgroup import (
    ORDER_STEP,
    SHARED_BYTES,
    odd_pitch,
    total,
)
from tensight.ops.linalg.kernels.orthogonal import (
    MOST_SWEEPS,
    Rotation,
    Tournament,
    dot,
    needs_another,
    noise_level,
    rotation,
)
from tensight.ops.linalg.kernels.scaling import scale_for, top_magnitude

_LARGEST_ON_CUDA = {
    k.f32: 128,
    k.f64: 96,
}  # a longer row spills so much from the registers that cuSOLVER wins
_LARGEST_ON_WEBGPU = 64  # more would not fit its shared memory
_COARSE_FROM, _COARSE_STEP = 64, 8  # the larger orders take seconds to compile


def largest_order(dtype: k.DType, kind: str) -> int:
    return _LARGEST_ON_CUDA[dtype] if kind == "cuda" else _LARGEST_ON_WEBGPU


class _PairSums:
    """Sums over the matrix's rows, one for each pair of columns. The nth goes to item n."""

    def __init__(self, order: int, dtype: k.DType) -> None:
        self._order, self._pitch = order, odd_pitch(order, dtype)
        self._lines = min(
            order // 2, SHARED_BYTES[k.target().kind] * 3 // 4 // (self._pitch * dtype.itemsize)
        )
        self._board = k.shared(self._lines * self._pitch, dtype)

    def __call__(self, left: Sequence[k.Value], right: Sequence[k.Value]) -> k.Value:
        """Another barrier must come before the next call."""
        x, result = k.position()[0], k.var(0.0, self._board.dtype)
        for start in range(0, len(left), self._lines):
            stop = min(start + self._lines, len(left))
            if start:
                k.barrier()
            with k.if_(x < self._order):
                for pair in range(start, stop):
                    self._board[x + (pair - start) * self._pitch] = left[pair] * right[pair]
            k.barrier()
            with k.if_((x >= start) & (x < stop)):
                result.set(total(load_run(self._board, (x - start) * self._pitch, self._order)))
        return result.get()


def _orthogonalise(rows: list[list[k.Var]], noise: k.Value) -> tuple[k.Ref, k.Value]:
    """Sweep until the columns are orthogonal. Returns their squared lengths, and whether that failed."""
    x, order, dtype = k.position()[0], len(rows[0]), noise.dtype
    games, sums = Tournament(order), _PairSums(order, dtype)
    sides = [[rows[0][pair[side]] for pair in games.pairs] for side in (0, 1)]
    squares, turns = k.shared(order, dtype), k.shared(order, dtype)
    # Item n works out the rotation of the nth pair. These are the pair's seats, and where its columns go next.
    is_referee, last = x < order // 2, x == order // 2 - 1
    seats = x, k.where(last, games.rounds, games.rounds - 1 - x)
    onward = k.where(x == 0, games.rounds, x) - 1, k.where(last, games.rounds, seats[1] - 1)

    def measure() -> None:
        for side, seat in zip(sides, seats, strict=True):
            square = sums(side, side)
            with k.if_(is_referee):
                squares[seat] = square
            k.barrier()

    measure()
    going, sweeps = k.var(True), k.var(0)
    with k.while_(lambda: going & (sweeps < MOST_SWEEPS)):
        marks = k.var(0)
        for _ in k.loop(0, games.rounds):
            aa, bb = (squares.load(seat, is_referee) for seat in seats)
            ab = sums(*sides)
            with k.if_(is_referee):
                turn, mark = rotation(aa, bb, ab, noise, going)
                marks.set(marks | mark)
                turns.store_wide(2 * x, turn)
                # Lengths follow from the rotation. Measuring them after each sweep undoes any cancellation.
                moved = turn.sin * (turn.sin * (aa - bb) + 2.0 * turn.cos * ab)
                squares[onward[0]], squares[onward[1]] = (
                    k.maximum(aa - moved, 0.0),
                    k.maximum(bb + moved, 0.0),
                )
            k.barrier()
            parts = load_run(turns, 0, order)
            for row in rows:
                now = [entry.get() for entry in row]
                for (first, second), cos, sin in zip(games.pairs, parts[::2], parts[1::2], strict=True):
                    now[first], now[second] = Rotation(cos, sin).apply(now[first], now[second])
                for variable, entry in zip(row, games.moved(now), strict=True):
                    variable.set(entry)
        going.set(needs_another(reduce(or_, k.workgroup.from_first_threads(marks, order // 2))))
        sweeps.set(sweeps + 1)
        measure()
    return squares, going.get()


def _first_of_v(order: int) -> int:
    """The item that holds V's first row. The matrix's own items do, where that saves a warp and fits."""
    return 0 if k.WARP // 2 < order <= k.WARP else order


@k.kernel(padded=True)
def _jacobi(
    a: k.Ref,
    scaled: k.Ref | None,
    values: k.Ref,
    vt: k.Ref | None,
    failed: k.Ref,
    size: k.Value,
    *,
    order: int,
) -> None:
    """Each item keeps a row of the matrix, of V or of both in registers, so rotating columns moves no data. Only a
    round's dot products and angles pass through shared memory.
    """
    x, item = k.position()
    start, in_matrix = item * size * size, x < size
    given = [a.load(start + x * size + at, in_matrix & (size > at)) for at in range(order)]
    scale = scale_for(k.maximum(*k.workgroup.from_first_threads(top_magnitude(given), order)), a.dtype)
    given = [k.where(scale.finite, entry * scale.factor, 0.0) for entry in given]
    noise = noise_level(total(k.workgroup.from_first_threads(dot(given, given), order)))
    in_v = x - _first_of_v(order)
    rows = [[k.var(entry) for entry in given]]
    if vt is not None:
        rows += [] if _first_of_v(order) else [[k.var(0.0, a.dtype) for _ in given]]
        for at, variable in enumerate(rows[-1]):
            variable.set(k.where(in_v == at, 1.0, variable))
    squares, unfinished = _orthogonalise(rows, noise)

    # Ties keep their order, which leaves the zero columns that pad the matrix at the end.
    own = squares.load(x, in_matrix)
    ahead = (
        k.where(x > at, rival >= own, rival > own) for at, rival in enumerate(load_run(squares, 0, order))
    )
    rank = k.add_up(flag.to(k.i32) for flag in ahead)
    with k.if_(in_matrix):
        values[item * size + rank] = k.sqrt(own) * scale.inverse
    with k.if_(x == 0):
        failed[item] = unfinished | ~scale.finite
    if scaled is not None and vt is not None:
        for at, place in enumerate(k.workgroup.from_first_threads(rank, order)):
            with k.if_(in_matrix & (size > at)):
                scaled[start + x * size + place] = rows[0][at]
            with k.if_((in_v >= 0) & (in_v < size) & (size > at)):
                vt[start + place * size + in_v] = rows[-1][at]


def jacobi(a: Array, out: Factors) -> None:
    """The SVD, except that `u` gets a multiple of `a @ v`: U's columns, of any length."""
    count, size, _ = a.shape
    order = round_up(size, _COARSE_STEP if size > _COARSE_FROM else ORDER_STEP)
    items = round_up(order if out.u is None else _first_of_v(order) + order, k.WARP)
    launch(_jacobi.with_workgroup(items), (items, count), a, *out, size, order=order)
