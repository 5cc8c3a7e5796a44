"""Factorisations of one thread's own matrix, for use inside a kernel.

A matrix is a list of rows of float32 or float64 values. It stays in registers, and no branch diverges, so a CPU
vector or a GPU warp factorises as many matrices as it has lanes. Make the kernel `padded`: the CPU's masked copy of it
would take many seconds to compile.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import chain, zip_longest
from typing import NamedTuple, TypeAlias

from tensight import kernel as k
from tensight.ops.linalg.kernels.orthogonal import (
    MOST_SWEEPS,
    RoundRobin,
    dot,
    householder,
    jacobi_rotation,
    needs_another_sweep,
    noise_level,
)
from tensight.ops.linalg.kernels.scaling import ScaledProduct, epsilon, max_magnitude_bits, scale_for

Matrix: TypeAlias = list[list[k.Value]]
MatrixLike: TypeAlias = Sequence[Sequence[k.Value]]

MOST_UNROLLED_COLUMNS = 4  # with more, a sweep's rounds are a loop


def transposed(matrix: MatrixLike) -> Matrix:
    return [list(column) for column in zip(*matrix, strict=True)]


def identity(size: int, dtype: k.DType) -> Matrix:
    return [[k.constant(row == column, dtype) for column in range(size)] for row in range(size)]


def _swap_if(condition: k.Value, rows: Matrix, first: int, second: int, start: int = 0) -> None:
    """Swap two rows from column `start` on, by selects."""
    a, b = rows[first], rows[second]
    for at in range(start, len(a)):
        a[at], b[at] = k.where(condition, b[at], a[at]), k.where(condition, a[at], b[at])


def sort_descending(rows: Matrix) -> None:
    """Sort rows in place by their last entries, with an odd-even transposition network."""
    for step in range(len(rows)):
        for left in range(step % 2, len(rows) - 1, 2):
            _swap_if(rows[left][-1] < rows[left + 1][-1], rows, left, left + 1)


class SmallSVD(NamedTuple):
    u: Matrix
    """Empty unless asked for."""
    values: list[k.Value]
    """One for each column of the matrix, descending."""
    vt: Matrix
    """The right singular vectors as rows, so the last is the null vector. Empty unless asked for."""
    failed: k.Value
    """Whether the matrix is not finite or the sweeps did not converge. The rest then means nothing."""


def svd(
    matrix: MatrixLike, *, u: bool = True, v: bool = True, full: bool = False, two_lanes: bool = False
) -> SmallSVD:
    """The SVD of an m x n matrix of any shape, scale and rank, by one-sided Jacobi.

    `vt` is n x n. `u` is m x min(m, n), or m x m if `full`. Both are orthonormal whatever the rank.
    With `two_lanes`, each even lane of a CUDA warp and the next must be given the same matrix. They split its rows
    between them during the sweeps, and both get the whole result.
    """
    height, width, dtype = len(matrix), len(matrix[0]), matrix[0][0].dtype
    scale = scale_for(max_magnitude_bits(chain(*matrix)), dtype)
    columns = [[entry * scale.factor for entry in column] for column in transposed(matrix)]
    squares = [dot(column, column) for column in columns]
    if v:  # V's columns get the same rotations as the matrix's, so they are appended below them
        columns = [top + bottom for top, bottom in zip(columns, identity(width, dtype), strict=True)]
    orthogonalise = _orthogonalise_in_two_lanes if two_lanes else _orthogonalise
    columns, unconverged = orthogonalise(columns, height, noise_level(k.add_up(squares)), scale.finite)
    columns = [[*column, dot(column[:height], column[:height])] for column in columns]
    sort_descending(columns)
    scaled_u = [column[:height] for column in columns[:height]]
    # A column that cancelled to far below the rounding error of even the shortest one has a singular value of 0.
    zero_below = reduce(k.minimum, squares) * epsilon(dtype) ** 3
    return SmallSVD(
        transposed(_orthonormal_basis(scaled_u, height if full else len(scaled_u))) if u else [],
        [k.where(column[-1] < zero_below, 0.0, k.sqrt(column[-1]) * scale.inverse) for column in columns],
        [column[height:-1] for column in columns] if v else [],
        unconverged | ~scale.finite,
    )


def _orthogonalise(
    columns: Matrix, height: int, noise: k.Value, finite: k.Value, two_lanes: bool = False
) -> tuple[Matrix, k.Value]:
    """Rotate pairs of columns until their first `height` entries are orthogonal.

    Returns the columns, and whether they failed to converge. A matrix that is not `finite` is left alone.
    """
    order = RoundRobin(len(columns))
    variables = [[k.var(entry) for entry in column] for column in columns]
    active, sweeps = k.var(finite), k.var(0)

    def any_active() -> k.Value:
        # Shuffles need the whole warp to stay in the loop.
        return k.subgroup.max(active.to(k.i32)) != 0 if two_lanes else ~k.all_lanes(~active)

    with k.while_(lambda: any_active() & (sweeps < MOST_SWEEPS)):
        sweep_flags = k.var(0)
        for _ in range(order.rounds) if len(columns) <= MOST_UNROLLED_COLUMNS else k.loop(0, order.rounds):
            slots = [[entry.get() for entry in column] for column in variables]
            for first, second in order.pairs:
                a, b = slots[first][:height], slots[second][:height]
                dots = dot(a, a), dot(b, b), dot(a, b)
                aa, bb, ab = (part + k.subgroup.shuffle_xor(part, 1) if two_lanes else part for part in dots)
                rotation, flags = jacobi_rotation(aa, bb, ab, noise, active)
                slots[first], slots[second] = transposed(
                    list(map(rotation.apply, slots[first], slots[second]))
                )
                sweep_flags.set(sweep_flags | flags)
            for variable, entry in zip(chain(*variables), chain(*order.shifted(slots)), strict=True):
                variable.set(entry)
        active.set(needs_another_sweep(sweep_flags))
        sweeps.set(sweeps + 1)
    return [[entry.get() for entry in column] for column in variables], active.get()


def _orthogonalise_in_two_lanes(
    columns: Matrix, height: int, noise: k.Value, finite: k.Value
) -> tuple[Matrix, k.Value]:
    """`_orthogonalise` by two lanes that take alternate rows, for a matrix too large for one lane's registers."""
    halves = [_own_half(column[:height]) + _own_half(column[height:]) for column in columns]
    split, v_height = (height + 1) // 2, len(columns[0]) - height
    halves, unconverged = _orthogonalise(halves, split, noise, finite, two_lanes=True)
    joined = [_join_halves(half[:split], height) + _join_halves(half[split:], v_height) for half in halves]
    return joined, unconverged


def _own_half(entries: Sequence[k.Value]) -> list[k.Value]:
    """The even entries in an even lane, and the odd ones in an odd lane."""
    odd = k.position()[0] & 1 != 0
    return [
        k.where(odd, second, first)
        for first, second in zip_longest(entries[::2], entries[1::2], fillvalue=0.0)
    ]


def _join_halves(half: Sequence[k.Value], count: int) -> list[k.Value]:
    """Undo `_own_half`: all `count` entries, in both lanes."""
    odd, both = k.position()[0] & 1 != 0, [(own, k.subgroup.shuffle_xor(own, 1)) for own in half]
    return [k.where(odd, *order) for own, other in both for order in ((other, own), (own, other))][:count]


def reflect(vectors: Matrix, v: list[k.Value], tau: k.Value) -> None:
    """Apply the reflection I - tau * v v' to the last entries of each vector, in place."""
    for vector in vectors:
        tail = vector[-len(v) :]
        along = dot(v, tail) * tau
        vector[-len(v) :] = [entry - along * part for entry, part in zip(tail, v, strict=True)]


def _orthonormal_basis(columns: Matrix, count: int) -> Matrix:
    """`count` orthonormal vectors, the first of which point along `columns`. Those are orthogonal, longest first.

    This is the Q of a Householder QR, which is orthonormal even where a column is zero or noise. Dividing each
    column by its norm would not be.
    """
    height, dtype = len(columns[0]), columns[0][0].dtype
    columns, basis = [list(column) for column in columns], identity(height, dtype)[:count]
    reflectors = []

    # The basis starts as the signs of R's diagonal, so that its vectors point along the columns, not against them.
    for at, column in enumerate(columns):
        head, *rest = tail = column[at:]
        negative = head < 0.0
        if not rest:
            basis[at][at] = k.where(negative, -basis[at][at], basis[at][at])
            break
        basis[at][at] = k.where(negative, basis[at][at], -basis[at][at])
        norm, tau = householder(head, dot(tail, tail))
        reflectors.append(([head + norm, *rest], tau))
        reflect(columns[at + 1 :], *reflectors[-1])
    for at, reflector in reversed(list(enumerate(reflectors))):
        reflect(basis[at:], *reflector)
    return basis


class SmallLU(NamedTuple):
    upper: Matrix
    """The eliminated rows. What lies below the diagonal means nothing."""
    odd: k.Value
    """Whether rows were swapped an odd number of times."""
    singular: k.Value
    """Whether a pivot is exactly zero."""


def lu(matrix: MatrixLike) -> SmallLU:
    """Gaussian elimination with partial pivoting of n rows. Columns past the nth are carried along."""
    rows = [list(row) for row in matrix]
    odd = singular = k.constant(False, k.bool_)
    for at, pivot_row in enumerate(rows):
        for below in range(at + 1, len(rows)):
            larger = abs(rows[below][at]) > abs(pivot_row[at])
            _swap_if(larger, rows, at, below, at)
            odd = odd ^ larger
        zero = pivot_row[at] == 0.0
        singular, pivot = singular | zero, k.where(zero, 1.0, pivot_row[at])
        for row in rows[at + 1 :]:
            ratio = _quotient(row[at], pivot)
            row[at + 1 :] = [x - ratio * y for x, y in zip(row[at + 1 :], pivot_row[at + 1 :], strict=True)]
    return SmallLU(rows, odd, singular)


def _quotient(entry: k.Value, pivot: k.Value) -> k.Value:
    """`entry / pivot`, and exactly 1 for equals, so that equal rows cancel. WebGPU's division is approximate."""
    return k.where(entry == pivot, 1.0, entry / pivot) if k.target().kind == "webgpu" else entry / pivot


class SmallSolution(NamedTuple):
    x: Matrix
    singular: k.Value
    """Whether a pivot is exactly zero. `x` then means nothing."""


def solve(matrix: MatrixLike, rhs: MatrixLike, *, two_lanes: bool = False) -> SmallSolution:
    """The n x r solution of `matrix @ x = rhs`. `two_lanes` is as in `svd`, but they split the columns of `rhs`."""
    if two_lanes:
        halves, singular = solve(matrix, [_own_half(row) for row in rhs])
        return SmallSolution([_join_halves(half, len(rhs[0])) for half in halves], singular)
    size = len(matrix)
    upper, _, singular = lu([[*row, *more] for row, more in zip(matrix, rhs, strict=True)])
    x = [row[size:] for row in upper]
    for at in reversed(range(size)):
        for known in range(at + 1, size):
            x[at] = [a - upper[at][known] * b for a, b in zip(x[at], x[known], strict=True)]
        reciprocal = 1.0 / upper[at][at]
        x[at] = [entry * reciprocal for entry in x[at]]
    return SmallSolution(x, singular)


def det(matrix: MatrixLike) -> ScaledProduct:
    upper, odd, _ = lu(matrix)
    product = ScaledProduct(upper[0][0].dtype)
    for at, row in enumerate(upper):
        product.multiply(k.where(odd, -row[at], row[at]) if at == 0 else row[at])
    return product
