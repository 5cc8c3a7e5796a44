"""Matrices of medium size on the CPU: still one to a lane, but in a local array, and by loops.

On such a matrix LAPACK spends its time in short loops and scalar steps. Here every step works on a whole vector
of matrices.
"""

from typing import NamedTuple

from tensight import kernel as k
from tensight.array import Array
from tensight.ops.linalg.batches import Factors
from tensight.ops.linalg.kernels.matrix_io import Items, launch_items
from tensight.ops.linalg.kernels.orthogonal import (
    MOST_SWEEPS,
    needs_another,
    noise_level,
    reflection,
    rotation,
)
from tensight.ops.linalg.kernels.scaling import Product, magnitude, scale_for

_MOST_BYTES = 16 << 10  # of one matrix; a thread's stack holds three for each lane
_MOST_VALUES = 64  # the order of the largest float32 matrix of that size
_FEWEST_MATRICES = 8  # with fewer, too many lanes idle
_BYTES_PER_MATRIX = 900  # an SVD of n times this takes as long as LAPACK does for n of them


def fits_system(count: int, item_bytes: int) -> bool:
    return count >= _FEWEST_MATRICES and item_bytes <= _MOST_BYTES


def fits_svd(count: int, item_bytes: int) -> bool:
    """The smaller they are, the fewer it takes to beat LAPACK."""
    return count >= min(_FEWEST_MATRICES, item_bytes / _BYTES_PER_MATRIX) and item_bytes <= _MOST_BYTES


def _room(dtype: k.DType, matrices: int = 1) -> k.Ref:
    return k.local(matrices * _MOST_BYTES // dtype.itemsize + k.target().lanes, dtype)


class _Line(NamedTuple):
    """A row or a column of a local array."""

    memory: k.Ref
    start: k.Operand
    step: k.Operand = 1

    def get(self, at: k.Value) -> k.Value:
        return self.memory[at * self.step + self.start]

    def put(self, at: k.Value, value: k.Operand) -> None:
        self.memory[at * self.step + self.start] = value

    def dot(self, other: "_Line", start: k.Operand, stop: k.Value) -> k.Value:
        total = k.var(0.0, self.memory.dtype)
        for at in k.loop(start, stop):
            total.set(total + self.get(at) * other.get(at))
        return total.get()

    def subtract(self, other: "_Line", amount: k.Value, start: k.Operand, stop: k.Value) -> None:
        for at in k.loop(start, stop):
            self.put(at, self.get(at) - other.get(at) * amount)

    def exchange(self, other: "_Line", condition: k.Value, start: k.Operand, stop: k.Operand) -> None:
        with k.if_(~k.every(~condition)):
            for at in k.loop(start, stop):
                own, theirs = self.get(at), other.get(at)
                self.put(at, k.where(condition, theirs, own))
                other.put(at, k.where(condition, own, theirs))


class _Lines(NamedTuple):
    memory: k.Ref
    pitch: k.Operand
    step: k.Operand = 1

    def __call__(self, number: k.Value) -> _Line:
        return _Line(self.memory, number * self.pitch, self.step)


def _largest(line: _Line, start: k.Value, stop: k.Value) -> k.Value:
    """Where each lane's entry of greatest size lies."""
    place, size = k.var(start), k.var(abs(line.get(start)))
    for at in k.loop(start + 1, stop):
        larger = abs(line.get(at)) > size
        place.set(k.where(larger, at, place))
        size.set(k.where(larger, abs(line.get(at)), size))
    return place.get()


def _eliminate(rows: _Lines, size: k.Value, right: _Lines | None, columns: k.Value) -> k.Value:
    """Make the rows triangular, with partial pivoting. Returns whether the exchanges were odd in number."""
    odd = k.var(False)
    for step in k.loop(0, size):
        chosen = _largest(_Line(rows.memory, step, size), step, size)
        odd.set(odd ^ (chosen != step))
        for row in k.loop(step + 1, size):
            rows(step).exchange(rows(row), chosen == row, step, size)
            if right is not None:
                right(step).exchange(right(row), chosen == row, 0, columns)
        pivot = rows(step).get(step)
        for row in k.loop(step + 1, size):
            ratio = k.where(pivot == 0.0, 0.0, rows(row).get(step) / pivot)
            rows(row).subtract(rows(step), ratio, step + 1, size)
            if right is not None:
                right(row).subtract(right(step), ratio, 0, columns)
    return odd.get()


def _set_identity(lines: _Lines, count: k.Value, length: k.Value) -> None:
    for number in k.loop(0, count):
        for at in k.loop(0, length):
            lines(number).put(at, at == number)


@k.kernel(subgroup=True)
def _solve(
    count: k.Value, a: k.Ref, b: k.Ref | None, x: k.Ref, failed: k.Ref, size: k.Value, columns: k.Value
) -> None:
    items, rows, right = Items(count), _Lines(_room(a.dtype), size), _Lines(_room(a.dtype), columns)
    items.stage(a, size * size, rows.memory)
    if b is None:
        _set_identity(right, size, size)
    else:
        items.stage(b, size * columns, right.memory)
    _eliminate(rows, size, right, columns)
    singular = k.var(False)
    for done in k.loop(0, size):
        row = size - 1 - done
        for known in k.loop(row + 1, size):
            right(row).subtract(right(known), rows(row).get(known), 0, columns)
        pivot = rows(row).get(row)
        singular.set(singular | (pivot == 0.0))
        for at in k.loop(0, columns):
            right(row).put(at, right(row).get(at) / pivot)
    items.unstage(x, size * columns, right.memory)
    items.put(failed, singular)


def solve(a: Array, b: Array | None, x: Array, failed: Array) -> None:
    """No `b` stands for the identity."""
    launch_items(_solve, a, b, x, failed, *x.shape[1:])


@k.kernel(subgroup=True)
def _det(count: k.Value, a: k.Ref, out: k.Ref, size: k.Value) -> None:
    items, rows, product = Items(count), _Lines(_room(a.dtype), size), Product(a.dtype)
    items.stage(a, size * size, rows.memory)
    odd = _eliminate(rows, size, None, size)
    for step in k.loop(0, size):
        product.include(rows(step).get(step))
    items.put(out, k.where(odd, -product.result(), product.result()))


def det(a: Array, out: Array) -> None:
    launch_items(_det, a, out, a.shape[1])


def _orthogonalise(
    columns: _Lines, height: k.Value, width: k.Value, noise: k.Value, wanted: k.Value
) -> k.Value:
    """Rotate pairs of columns until their first `height` entries are orthogonal. Returns whether that failed."""
    going, sweeps = k.var(wanted), k.var(0)
    with k.while_(lambda: ~k.every(~going) & (sweeps < MOST_SWEEPS)):
        marks = k.var(0)
        for first in k.loop(0, width):
            for second in k.loop(first + 1, width):
                a, b = columns(first), columns(second)
                aa, bb, ab = (k.var(0.0, noise.dtype) for _ in range(3))
                for at in k.loop(0, height):
                    for total, left, right in (aa, a, a), (bb, b, b), (ab, a, b):
                        total.set(total + left.get(at) * right.get(at))
                turn, mark = rotation(aa, bb, ab, noise, going)
                marks.set(marks | mark)
                for at in k.loop(0, k.where(k.every(turn.sin == 0.0), 0, columns.pitch)):
                    for line, entry in zip((a, b), turn.apply(a.get(at), b.get(at)), strict=True):
                        line.put(at, entry)
        going.set(needs_another(marks))
        sweeps.set(sweeps + 1)
    return going.get()


def _basis(
    columns: _Lines, height: k.Value, width: k.Value, basis: _Lines, count: k.Value, weights: _Line
) -> None:
    """`count` orthonormal vectors, the first ones along the orthogonal columns, by Householder reflections."""

    def reflect(lines: _Lines, start: k.Value, stop: k.Value, step: k.Value) -> None:
        for number in k.loop(start, stop):
            along = lines(number).dot(columns(step), step, height) * weights.get(step)
            lines(number).subtract(columns(step), along, step, height)

    _set_identity(basis, count, height)
    for step in k.loop(0, width):
        head = columns(step).get(step)
        length, weight = reflection(head, columns(step).dot(columns(step), step, height))
        columns(step).put(step, head + length)
        weights.put(step, weight)
        basis(step).put(step, k.where(head < 0.0, 1.0, -1.0))
        reflect(columns, step + 1, width, step)
    for done in k.loop(0, width):
        reflect(basis, width - 1 - done, count, width - 1 - done)


@k.kernel(subgroup=True)
def _svd(
    count: k.Value,
    a: k.Ref,
    u: k.Ref | None,
    values: k.Ref,
    vt: k.Ref | None,
    failed: k.Ref,
    height: k.Value,
    width: k.Value,
    basis_size: k.Value,
    *,
    wide: bool,
) -> None:
    """`height` and `width` are those of the matrix or, if it is `wide`, of its transpose."""
    items, staged, top = Items(count), _room(a.dtype), k.var(0, k.i32)

    def columns_of_staged(rows: k.Value, columns: k.Value, transposed: bool) -> _Lines:
        return _Lines(staged, rows) if transposed else _Lines(staged, 1, columns)

    items.stage(a, height * width, staged)
    for at in k.loop(0, height * width):
        top.set(k.maximum(top, magnitude(staged[at])))
    scale, given, square_norm = (
        scale_for(top, a.dtype),
        columns_of_staged(height, width, wide),
        k.var(0.0, a.dtype),
    )
    # V's columns turn with the matrix's, so they hang below them.
    length = height if u is None else height + width
    columns = _Lines(_room(a.dtype, 2), length)
    for column in k.loop(0, width):
        for at in k.loop(0, height):
            columns(column).put(at, given(column).get(at) * scale.factor)
        for at in k.loop(height, length):
            columns(column).put(at, at == height + column)
        square_norm.set(square_norm + columns(column).dot(columns(column), 0, height))
    unfinished = _orthogonalise(columns, height, width, noise_level(square_norm), scale.finite)
    items.put(failed, unfinished | ~scale.finite)

    found = _Line(k.local(_MOST_VALUES + k.target().lanes, a.dtype), 0)
    for column in k.loop(0, width):
        found.put(column, k.sqrt(columns(column).dot(columns(column), 0, height)))
    for column in k.loop(0, width):
        chosen = _largest(found, column, width)
        for other in k.loop(column + 1, width):
            columns(column).exchange(columns(other), chosen == other, 0, length)
            _Line(found.memory, column).exchange(_Line(found.memory, other), chosen == other, 0, 1)
        found.put(column, found.get(column) * scale.inverse)
    items.unstage(values, width, found.memory)
    if u is None or vt is None:
        return
    right = columns_of_staged(width, width, not wide)
    for column in k.loop(0, width):
        for at in k.loop(0, width):
            right(column).put(at, columns(column).get(height + at))
    items.unstage(u if wide else vt, width * width, staged)
    _basis(columns, height, width, columns_of_staged(height, basis_size, wide), basis_size, found)
    items.unstage(vt if wide else u, height * basis_size, staged)


def svd(a: Array, out: Factors, full: bool) -> None:
    width, height = sorted(a.shape[1:])
    launch_items(_svd, a, *out, height, width, height if full else width, wide=a.shape[1] < a.shape[2])
