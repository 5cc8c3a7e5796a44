"""Products with short sums on a GPU, where memory is the limit and a library's large tiles would be mostly padding."""

import math

from tensight import kernel as k
from tensight.array import Array, empty, launch
from tensight.ops.products.form import Plane, Product, held_type, offsets
from tensight.ops.rounding import ceil_div

_HEIGHT, _WIDTH = 4, 2  # of an item's outputs
_IN_FLIGHT = 4  # terms


@k.kernel()
def _multiply(out: k.Ref, a: k.Ref, b: k.Ref, plane: Plane) -> None:
    """An item makes some neighbouring rows of some columns. Neighbouring items take neighbouring columns."""
    (item, _), held = k.position(), held_type(a.dtype)
    (m, row_strides), (n, column_strides), (depth, inner_strides) = plane[1:]
    across, down = ceil_div(n, _WIDTH), ceil_div(m, _HEIGHT)
    rows = [item // across % down * _HEIGHT + row for row in range(_HEIGHT)]
    columns = [item % across + column * across for column in range(_WIDTH)]
    bases = offsets(plane.outer, item // across // down)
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
        for column, total in zip(columns, row_sums, strict=True):
            with k.if_((row < m) & (column < n)):
                out[bases[0] + row * row_strides[0] + column] = total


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
    items = (
        math.prod(axis.size for axis in plane.outer)
        * ceil_div(plane.rows.size, _HEIGHT)
        * ceil_div(plane.columns.size, _WIDTH)
    )
    launch(_multiply, items, out, product.a, product.b, plane)
    return out
