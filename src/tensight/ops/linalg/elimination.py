"""Gaussian elimination with partial pivoting on a matrix of medium size, by a GPU workgroup."""

from tensight import kernel as k
from tensight.array import Array, launch
from tensight.ops.linalg.batches import load_run, store_run
from tensight.ops.linalg.scaling import Product
from tensight.ops.linalg.small import quotient
from tensight.ops.linalg.workgroup import LARGEST, ORDER_STEP, WARP, pick, pivot_row, sized, subtract
from tensight.ops.rounding import round_up


def _eliminate(held: list[k.Var], x: k.Value, size: k.Value) -> tuple[k.Ref, k.Ref]:
    """Make the first `size` items' columns triangular, up to the order of the rows, and carry the others along.

    Rows are never exchanged, only marked as used. Returns each step's row and pivot.
    """
    order, dtype = len(held), held[0].dtype
    column, ratios = k.shared(order, dtype), k.shared(order, dtype)
    rows, pivots = k.shared(order, k.i32), k.shared(order, dtype)
    used = k.var(x >= size)
    for step in k.loop(0, size):
        with k.if_(x == step):
            store_run(column, 0, held)
        k.barrier()
        entry = column.load(x, x < order)
        row = pivot_row(entry, used, x, order)
        with k.if_(x < order):
            pivot = column[row]
            used.set(used | (x == row))
            ratios[x] = k.where(used | (pivot == 0.0), 0.0, quotient(entry, pivot))
            with k.if_(x == 0):
                rows[step], pivots[step] = row, pivot
        k.barrier()
        with k.if_(x > step):
            subtract(held, load_run(ratios, 0, order), pick(held, rows[step]))
    return rows, pivots


def _column(stack: k.Ref, start: k.Value, pitch: k.Value, rows: k.Value, order: int) -> list[k.Value]:
    return [stack.load(start + row * pitch, rows > row) for row in range(order)]


@k.kernel(padded=True)
def _solve(
    a: k.Ref,
    b: k.Ref | None,
    out: k.Ref,
    failed: k.Ref,
    size: k.Value,
    columns: k.Value,
    *,
    order: int,
    items: int,
) -> None:
    """Each item keeps one column of the matrix or of the right-hand side in registers, and only the pivot's
    column passes through shared memory. A wide right-hand side takes several workgroups.
    """
    position, item = k.position()
    x = position % items
    column = position // items * (items - order) + x - order
    on_right, start = (x >= order) & (column < columns), item * size * columns + column
    left = _column(a, item * size * size + x, size, k.where(x < size, size, 0), order)
    if b is None:
        right = [(column == row).to(a.dtype) for row in range(order)]
    else:
        right = _column(b, start, columns, k.where(on_right, size, 0), order)
    held = [k.var(k.where(on_right, second, first)) for first, second in zip(left, right, strict=True)]
    rows, pivots = _eliminate(held, x, size)
    upper, singular = k.shared(2 * order, a.dtype), k.var(False)
    for done in k.loop(0, size):
        step, half = size - 1 - done, done % 2 * order  # the halves take turns, which saves a barrier
        with k.if_(x == step):
            store_run(upper, half, held)
        k.barrier()
        with k.if_(on_right):
            unknown = pick(held, rows[step]) / pivots[step]
            out[start + step * columns] = unknown
            subtract(held, load_run(upper, half, order), unknown)
            singular.set(singular | (pivots[step] == 0.0))
    with k.if_(position == order):
        failed[item] = singular


def solve(a: Array, b: Array | None, x: Array, failed: Array) -> None:
    """No `b` stands for the identity."""
    count, size, columns = x.shape
    order = round_up(size, ORDER_STEP)
    items = round_up(order + min(columns, LARGEST), WARP)
    grid = -(-columns // (items - order)) * items, count
    launch(sized(_solve, items), grid, a, b, x, failed, size, columns, order=order, items=items)


@k.kernel(padded=True)
def _det(a: k.Ref, out: k.Ref, size: k.Value, *, order: int) -> None:
    x, item = k.position()
    held = [
        k.var(entry) for entry in _column(a, item * size * size + x, size, k.where(x < size, size, 0), order)
    ]
    rows, pivots = _eliminate(held, x, size)
    # Each pivot takes the sign of the exchanges that would bring its row past the later ones.
    with k.if_(x < size):
        for later in k.loop(x + 1, size):
            pivots[x] = k.where(rows[later] < rows[x], -pivots[x], pivots[x])
    k.barrier()
    with k.if_(x == 0):
        product = Product(a.dtype)
        for step in k.loop(0, size):
            product.include(pivots[step])
        out[item] = product.result()


def det(a: Array, out: Array) -> None:
    count, size, _ = a.shape
    order = round_up(size, ORDER_STEP)
    items = round_up(order, WARP)
    launch(sized(_det, items), (items, count), a, out, size, order=order)
