"""Products with few rows or columns, whose operands both run along the sum. The lanes share its terms."""

import math

from tensight import kernel as k
from tensight.algorithms.axes import offsets
from tensight.algorithms.epilogue import accumulator_type
from tensight.algorithms.rounding import ceil_div, power_of_two
from tensight.array import Array, empty, launch
from tensight.ops.matmul.problem import ADDED_IN_A_ROW, NEAR, Plane, Product

_SIDE = 4  # of a subgroup's outputs


@k.kernel(subgroup=True)
def _multiply(
    out: k.Ref, a: k.Ref, b: k.Ref, plane: Plane, *, height: int, width: int, steps: tuple[int, ...]
) -> None:
    """`steps` has each operand's stride along the sum."""
    (lane, subgroup), lanes, held = k.position(), k.target().lanes, accumulator_type(a.dtype)
    (m, row_strides), (n, column_strides), (depth, _) = plane[1:]
    across, down = ceil_div(n, width), ceil_div(m, height)
    top, left, bases = (
        subgroup // across % down * height,
        subgroup % across * width,
        offsets(plane.outer, subgroup // across // down),
    )
    rows = [a.shifted(bases[1] + k.minimum(top + row, m - 1) * row_strides[1]) for row in range(height)]
    columns = [b.shifted(bases[2] + k.minimum(left + at, n - 1) * column_strides[2]) for at in range(width)]
    sums = [k.var(0, held) for _ in range(height * width)]

    def add(term: k.Value, exists: k.Value | None) -> None:
        own, theirs = (
            [line.load(term * step, exists).to(held) for line in lines]
            for lines, step in zip((rows, columns), steps, strict=True)
        )
        for total, product in zip(sums, (x * y for x in own for y in theirs), strict=True):
            total.set(total + product)

    whole = k.constant(-lanes, lane.dtype) & depth
    for first in k.loop(0, whole, lanes):
        add(first + lane, None)
    with k.if_(whole < depth):
        add(whole + lane, lane < depth - whole)
    for row in range(height):
        if (first_lane := row * width % lanes) == 0:
            totals = k.subgroup.totals([total.get() for total in sums[row * width :][:lanes]])
        column: k.Value = lane - first_lane
        with k.if_((lane >= first_lane) & (column < k.minimum(width, n - left)) & (top + row < m)):
            out[bases[0] + (top + row) * row_strides[0] + left + column] = totals


def suits(product: Product) -> bool:
    (_, m, n, depth), target, inner = product.sizes, product.a.device.target, product.groups()[3]
    if len(inner) > 1 or not all(step in NEAR for step in inner[0].strides) or not product.is_bindable:
        return False
    # On the CPU, adding across the lanes must cost less than the lanes that a panel would leave idle.
    is_thin = max(m, n) <= 8 if target.is_gpu else n < target.lanes and min(m, 16) * n <= 2 * depth
    return is_thin and 16 <= depth <= ADDED_IN_A_ROW * target.lanes


def multiply(product: Product, dtype: k.DType) -> Array:
    plane, out = product.plane(), empty(product.shape, dtype, product.a.device)
    m, n = plane.rows.size, plane.columns.size
    height, width = (min(power_of_two(size), _SIDE) for size in (m, n))
    subgroups = math.prod(axis.size for axis in plane.outer) * ceil_div(m, height) * ceil_div(n, width)
    launch(
        _multiply,
        subgroups,
        out,
        *product[:2],
        plane,
        height=height,
        width=width,
        steps=plane.inner.strides[1:],
        work=math.prod(product.sizes),
    )
    return out
