"""Products with short sums on a GPU, where memory is the limit and a library's large tiles would be mostly padding."""

import math

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.axes import offsets
from tensight.algorithms.epilogue import accumulator_type
from tensight.algorithms.rounding import ceil_div
from tensight.array import Array, empty, launch
from tensight.ops.matmul.problem import GemmAxes, MatmulProblem

_HEIGHT = 4  # the rows that a thread computes
_IN_FLIGHT = 4  # terms whose loads are issued together


@k.kernel()
def _matmul_direct(
    out: k.Ref,
    a: k.Ref,
    b: k.Ref,
    axes: GemmAxes,
    across: k.Divisor,
    down: k.Divisor,
    *,
    width: int,
    vector: int,
) -> None:
    """A thread computes `_HEIGHT` neighbouring rows of `width` columns, straight from global memory.

    Its columns are aligned vectors of `vector` elements. Neighbouring threads take neighbouring vectors, so that their
    stores coalesce.
    """
    (thread, _), sum_dtype = k.position(), accumulator_type(a.dtype)
    (m, row_strides), (n, column_strides), (depth, inner_strides) = axes[1:]
    strip, left = across.divide(thread)
    matrix, top = down.divide(strip)
    rows, bases = [top * _HEIGHT + row for row in range(_HEIGHT)], offsets(axes.outer, matrix)
    columns = [(left + at // vector * across.size) * vector + at % vector for at in range(width)]
    a_rows = [a.shifted(bases[1] + k.minimum(row, m - 1) * row_strides[1]) for row in rows]
    b_columns = [b.shifted(bases[2] + k.minimum(column, n - 1) * column_strides[2]) for column in columns]
    sums, cursor = [[k.var(0, sum_dtype) for _ in columns] for _ in rows], k.var(0, thread.dtype)
    for count in (_IN_FLIGHT, 1):
        with k.while_(lambda: cursor + count <= depth):  # noqa: B023 (traced at once)
            for term in (cursor + number for number in range(count)):
                values = [b_column[term * inner_strides[2]].to(sum_dtype) for b_column in b_columns]
                for row_sums, a_row in zip(sums, a_rows, strict=True):
                    a_value = a_row[term * inner_strides[1]].to(sum_dtype)
                    for total, value in zip(row_sums, values, strict=True):
                        total.set(total + a_value * value)
            cursor.set(cursor + count)
    for row, row_sums in zip(rows, sums, strict=True):
        for at in range(0, width, vector):
            with k.if_((row < m) & (columns[at] < n)):
                out.store_wide(
                    bases[0] + row * row_strides[0] + columns[at], row_sums[at : at + vector], aligned=True
                )


def suits(problem: MatmulProblem) -> bool:
    (_, m, n, depth), device = problem.sizes, problem.a.device
    if not device.target.is_gpu or not problem.is_bindable:
        return False
    if depth <= 8:
        return symbolic.min(m, n) <= 64
    return m <= 8 and depth <= 64 and (n <= 8 or problem.b.strides[-1 - problem.inner_axes] == 1)


def multiply(problem: MatmulProblem, dtype: k.DType) -> Array:
    problem = problem.with_one_inner_axis()
    axes, out = problem.gemm_axes(), empty(problem.shape, dtype, problem.a.device)
    vector = symbolic.gcd(axes.columns.size, 4 if dtype.itemsize <= 4 else 2)
    width = max(vector, 2)
    across, down = ceil_div(axes.columns.size, width), ceil_div(axes.rows.size, _HEIGHT)
    threads = math.prod(axis.size for axis in axes.outer) * down * across
    launch(
        _matmul_direct,
        threads,
        out,
        *problem[:2],
        axes,
        k.divisor(across),
        k.divisor(down),
        width=width,
        vector=vector,
        work=math.prod(problem.sizes),
    )
    return out
