"""Products with short sums on a GPU, where memory is the limit and a library's large tiles would be mostly padding."""

import math

from tensight import kernel as k
from tensight.algorithms.axes import offsets
from tensight.algorithms.epilogue import accumulator_type
from tensight.algorithms.rounding import ceil_div
from tensight.array import Array, empty, launch
from tensight.ops.matmul.problem import Plane, Product

_HEIGHT = 4  # of an item's outputs
_IN_FLIGHT = 4  # terms


@k.kernel()
def _multiply(
    out: k.Ref, a: k.Ref, b: k.Ref, plane: Plane, across: k.Divisor, down: k.Divisor, *, width: int, run: int
) -> None:
    """An item makes some neighbouring rows of `width` columns, which it takes in aligned runs. Neighbouring items
    take neighbouring runs.
    """
    (item, _), held = k.position(), accumulator_type(a.dtype)
    (m, row_strides), (n, column_strides), (depth, inner_strides) = plane[1:]
    strip, left = across.divide(item)
    matrix, top = down.divide(strip)
    rows, bases = [top * _HEIGHT + row for row in range(_HEIGHT)], offsets(plane.outer, matrix)
    columns = [(left + at // run * across.size) * run + at % run for at in range(width)]
    own = [a.shifted(bases[1] + k.minimum(row, m - 1) * row_strides[1]) for row in rows]
    theirs = [b.shifted(bases[2] + k.minimum(column, n - 1) * column_strides[2]) for column in columns]
    sums, cursor = [[k.var(0, held) for _ in columns] for _ in rows], k.var(0, item.dtype)
    for count in (_IN_FLIGHT, 1):
        with k.while_(lambda: cursor + count <= depth):  # noqa: B023 (traced at once)
            for term in (cursor + number for number in range(count)):
                values = [line[term * inner_strides[2]].to(held) for line in theirs]
                for row_sums, line in zip(sums, own, strict=True):
                    mine = line[term * inner_strides[1]].to(held)
                    for total, value in zip(row_sums, values, strict=True):
                        total.set(total + mine * value)
            cursor.set(cursor + count)
    for row, row_sums in zip(rows, sums, strict=True):
        for at in range(0, width, run):
            with k.if_((row < m) & (columns[at] < n)):
                out.store_wide(
                    bases[0] + row * row_strides[0] + columns[at], row_sums[at : at + run], aligned=True
                )


def suits(product: Product) -> bool:
    (_, m, n, depth), device = product.sizes, product.a.device
    if not device.target.is_gpu or not product.is_bindable:
        return False
    if depth <= 8:
        return min(m, n) <= 64
    return depth <= 64 and m <= 8 and (n <= 8 or product.b.strides[-1 - product.inner_axes] == 1)


def multiply(product: Product, dtype: k.DType) -> Array:
    product = product.with_one_inner_axis()
    plane, out = product.plane(), empty(product.shape, dtype, product.a.device)
    run = math.gcd(plane.columns.size, 4 if dtype.itemsize <= 4 else 2)
    width = max(run, 2)
    across, down = ceil_div(plane.columns.size, width), ceil_div(plane.rows.size, _HEIGHT)
    items = math.prod(axis.size for axis in plane.outer) * down * across
    launch(
        _multiply,
        items,
        out,
        *product[:2],
        plane,
        k.divisor(across),
        k.divisor(down),
        width=width,
        run=run,
        work=math.prod(product.sizes),
    )
    return out
