"""Products with few rows or columns, whose operands are both contiguous, or nearly, along the sum."""

import math

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.axes import offsets
from tensight.algorithms.epilogue import accumulator_type
from tensight.algorithms.rounding import ceil_div, power_of_two
from tensight.array import Array, empty, launch
from tensight.ops.matmul.problem import SMALL_STRIDES, SUM_BLOCK, GemmAxes, MatmulProblem

_TILE_SIDE = 4  # the most rows, and columns, that a subgroup computes


@k.kernel(subgroup=True)
def _matmul_dots(
    out: k.Ref, a: k.Ref, b: k.Ref, axes: GemmAxes, *, height: int, width: int, steps: tuple[int, ...]
) -> None:
    """A subgroup computes `height` by `width` dot products. `steps` has each operand's stride along the sum.

    The lanes divide the terms among them, so loads are contiguous and no lane idles however few the outputs are.
    """
    (lane, subgroup), lanes, sum_dtype = k.position(), k.target().lanes, accumulator_type(a.dtype)
    (m, row_strides), (n, column_strides), (depth, _) = axes[1:]
    across, down = ceil_div(n, width), ceil_div(m, height)
    top, left = subgroup // across % down * height, subgroup % across * width
    bases = offsets(axes.outer, subgroup // across // down)
    rows = [a.shifted(bases[1] + k.minimum(top + row, m - 1) * row_strides[1]) for row in range(height)]
    columns = [b.shifted(bases[2] + k.minimum(left + at, n - 1) * column_strides[2]) for at in range(width)]
    sums = [k.var(0, sum_dtype) for _ in range(height * width)]

    def add(term: k.Value, exists: k.Value | None) -> None:
        a_values, b_values = (
            [vector.load(term * step, exists).to(sum_dtype) for vector in vectors]
            for vectors, step in zip((rows, columns), steps, strict=True)
        )
        for total, product in zip(sums, (x * y for x in a_values for y in b_values), strict=True):
            total.set(total + product)

    full_length = k.constant(-lanes, lane.dtype) & depth
    for first in k.loop(0, full_length, lanes):
        add(first + lane, None)
    with k.if_(full_length < depth):
        add(full_length + lane, lane < depth - full_length)
    for row in range(height):
        if (first_lane := row * width % lanes) == 0:
            totals = k.subgroup.sums([total.get() for total in sums[row * width :][:lanes]])
        column: k.Value = lane - first_lane
        with k.if_((lane >= first_lane) & (column < k.minimum(width, n - left)) & (top + row < m)):
            out[bases[0] + (top + row) * row_strides[0] + left + column] = totals


def suits(problem: MatmulProblem) -> bool:
    (_, m, n, depth), target, inner = problem.sizes, problem.a.device.target, problem.axis_groups()[3]
    if (
        len(inner) > 1
        or not all(step in SMALL_STRIDES for step in inner[0].strides)
        or not problem.is_bindable
    ):
        return False
    # On the CPU, reducing across the lanes must cost less than the lanes that `cpu_panels` would leave idle.
    is_thin = (
        symbolic.max(m, n) <= 8
        if target.is_gpu
        else n < target.lanes and symbolic.min(m, 16) * n <= 2 * depth
    )
    return is_thin and 16 <= depth <= SUM_BLOCK * target.lanes


def multiply(problem: MatmulProblem, dtype: k.DType) -> Array:
    axes, out = problem.gemm_axes(), empty(problem.shape, dtype, problem.a.device)
    m, n = axes.rows.size, axes.columns.size
    height, width = (power_of_two(min(_TILE_SIDE, size)) for size in (m, n))
    subgroups = math.prod(axis.size for axis in axes.outer) * ceil_div(m, height) * ceil_div(n, width)
    launch(
        _matmul_dots,
        subgroups,
        out,
        *problem[:2],
        axes,
        height=height,
        width=width,
        steps=axes.inner.strides[1:],
        work=math.prod(problem.sizes),
    )
    return out
