"""Large batches of tiny matrices. The sizes are compiled in and the products unrolled, so memory is the limit."""

import math
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.copy import contiguous
from tensight.algorithms.epilogue import accumulator_type
from tensight.algorithms.rounding import ceil_div
from tensight.array import Array, empty, launch
from tensight.ops.matmul.problem import MatmulProblem

_LARGEST = {"cuda": 16, "webgpu": 8}  # the greatest n and depth on a GPU
_WORKGROUP = 128
# A thread stores its own row if that takes at most this many stores. More would each fill little of a cache line.
_MOST_DIRECT_STORES = 4
_FEWEST_THREADS = 256  # fewer do not pay for compiling a kernel for their sizes
# On a CPU: the most elements in a lane's three matrices, and the most multiply-adds.
_MOST_ELEMENTS, _MOST_PRODUCTS = 192, 512


def _multiply(a: list[k.Value], b: list[k.Value], n: int, dtype: k.DType) -> list[k.Value]:
    """The product of two row-major matrices, each a flat list. `b` has `n` columns."""
    depth = len(b) // n
    a, b = ([value.to(accumulator_type(dtype)) for value in values] for values in (a, b))
    return [
        k.add_up(map(k.Value.__mul__, a[row : row + depth], b[column::n]))
        for row in range(0, len(a), depth)
        for column in range(n)
    ]


class _StridedMatrices(NamedTuple):
    """A batch of matrices, and its strides in elements."""

    values: Any
    matrix_stride: Any
    row_stride: Any
    column_stride: Any


def _store_coalesced(out: k.Ref, rows: k.Value, result: list[k.Value]) -> None:
    """Store each thread's row by way of shared memory, so that neighbouring threads write neighbouring elements."""
    (row, _), n, vector = k.position(), len(result), 16 // max(out.dtype.itemsize, 4)
    buffer, thread = k.shared(k.workgroup.size() * n, result[0].dtype), k.workgroup.index()
    buffer.store_wide(thread * n, result)
    k.barrier()
    out, size = out.shifted((row - thread) * n), k.minimum(rows - row + thread, k.workgroup.size()) * n
    for at in k.loop(thread * vector, size - (vector - 1), k.workgroup.size() * vector):
        out.store_wide(at, buffer.load_wide(at, vector, aligned=True), aligned=True)
    with k.if_(thread < size % vector):
        out[size - 1 - thread] = buffer[size - 1 - thread]


@k.kernel(block=(_WORKGROUP, 1), padded=True)
def _matmul_tiny_by_rows(
    out: k.Ref,
    a: _StridedMatrices,
    b: _StridedMatrices,
    rows: k.Value,
    m: k.Divisor,
    *,
    n: int,
    depth: int,
    vectors: tuple[int, int, int],
) -> None:
    """For a GPU: a thread computes one row. Its neighbours read the same matrix of `b`, so that is fetched once.

    `vectors` has the elements in each aligned access to `out`, `a` and `b`, or 0 for an operand that is not contiguous.
    """
    thread, _ = k.position()
    matrix, row = m.divide(k.minimum(thread, rows - 1))

    def read(source: _StridedMatrices, start: k.Value, height: int, width: int, vector: int) -> list[k.Value]:
        if vector:
            offsets = range(0, height * width, vector)
            return [x for at in offsets for x in source.values.load_wide(start + at, vector, aligned=True)]
        return [
            source.values[start + i * source.row_stride + j * source.column_stride]
            for i in range(height)
            for j in range(width)
        ]

    a_row = read(a, matrix * a.matrix_stride + row * a.row_stride, 1, depth, vectors[1])
    result = _multiply(a_row, read(b, matrix * b.matrix_stride, depth, n, vectors[2]), n, out.dtype)
    if n > _MOST_DIRECT_STORES * vectors[0]:
        _store_coalesced(out, rows, result)
        return
    with k.if_(thread < rows):
        for at in range(0, n, vectors[0]):
            out.store_wide(thread * n + at, result[at : at + vectors[0]], aligned=True)


def _load_width(array: Array, axes: int) -> int:
    """The elements in each aligned load, if the last `axes` axes are contiguous; otherwise 0."""
    if not array[(0,) * (array.ndim - axes)].is_contiguous:
        return 0
    steps = (stride for size, stride in zip(array.shape[:-axes], array.strides, strict=False) if size > 1)
    return symbolic.gcd(math.prod(array.shape[-axes:]), array.alignment // array.dtype.itemsize, *steps)


@k.kernel(subgroup=True)
def _matmul_tiny_by_lanes(
    out: k.Ref,
    a: _StridedMatrices,
    b: _StridedMatrices,
    count: k.Value,
    *,
    m: int,
    n: int,
    offsets: tuple[tuple[int, ...], ...],
) -> None:
    """For a CPU: a lane computes one matrix. Matrices are loaded whole and transposed in registers, not gathered.

    `offsets` has, for each operand, the offset of each element from the start of its matrix.
    """
    (lane, subgroup), lanes = k.position(), k.target().lanes
    # The last subgroup redoes some of the one before, so that no matrix's address needs a limit of its own.
    first, matrices = k.minimum(subgroup * lanes, count - lanes), range(lanes)
    out = out.shifted(first * (m * n))

    def read(source: _StridedMatrices, wanted: tuple[int, ...]) -> list[k.Value]:
        values, span, own = [], max(wanted) + 1, source.values.shifted(first * source.matrix_stride)
        for matrix in matrices:  # the hardware prefetcher cannot follow the order of the loads
            for at in range(0, span, 64 // source.values.dtype.itemsize):
                own.prefetch((matrix + 2 * lanes) * source.matrix_stride + at)
        for at in range(0, span, lanes):
            mask = lane < span - at if span - at < lanes else None
            values += k.subgroup.transposed(
                [own.load(matrix * source.matrix_stride + at + lane, mask) for matrix in matrices]
            )
        return [values[offset] for offset in wanted]

    result = _multiply(read(a, offsets[0]), read(b, offsets[1]), n, out.dtype)
    for at in range(0, m * n, lanes):
        transposed = k.subgroup.transposed((result[at:] + result[:1] * lanes)[:lanes])
        with k.if_(lane < m * n - at):
            for matrix, value in zip(matrices, transposed, strict=True):
                out[matrix * (m * n) + at + lane] = value


def _compacted(array: Array) -> tuple[Array, tuple[int, ...]]:
    """The batch, copied if its matrices are mostly gaps, and the offset of each element within a matrix."""
    (_, height, width), (_, row_stride, column_stride) = array.shape, array.strides
    offsets = tuple(i * row_stride + j * column_stride for i in range(height) for j in range(width))
    if min(offsets) >= 0 and max(offsets) < max(2 * len(offsets), array.device.target.lanes):
        return array, offsets
    return contiguous(array), tuple(range(len(offsets)))


def suits(problem: MatmulProblem) -> bool:
    (count, m, n, depth), device = problem.sizes, problem.a.device
    if m * n == 1 or not problem.is_bindable:
        return False
    if device.target.is_gpu:
        return symbolic.max(n, depth) <= _LARGEST[device.kind] and count * m >= _FEWEST_THREADS
    return (
        m * n * depth <= _MOST_PRODUCTS
        and m * n + (m + n) * depth <= _MOST_ELEMENTS
        and count >= _FEWEST_THREADS
    )


def multiply(problem: MatmulProblem, dtype: k.DType) -> Array:
    (count, m, n, depth), (a, b) = problem.sizes, problem.flat()
    b, out, target = b.mT, empty(problem.shape, dtype, a.device), a.device.target
    if target.is_gpu:
        vectors = (symbolic.gcd(n, out.alignment // out.dtype.itemsize), _load_width(a, 1), _load_width(b, 2))
        operands = (_StridedMatrices(x, *x.strides) for x in (a, b))
        launch(
            _matmul_tiny_by_rows,
            count * m,
            out,
            *operands,
            count * m,
            k.divisor(m),
            n=n,
            depth=depth,
            vectors=vectors,
        )
        return out
    (a, a_offsets), (b, b_offsets) = _compacted(a), _compacted(b)
    operands = (_StridedMatrices(x, *x.strides) for x in (a, b))
    launch(
        _matmul_tiny_by_lanes,
        ceil_div(count, target.lanes),
        out,
        *operands,
        count,
        m=m,
        n=n,
        offsets=(a_offsets, b_offsets),
    )
    return out
