"""Small matrices, one to a lane.

Each is read once, factorised in registers with no branch and no exchange between lanes, and written once.
"""

from itertools import chain

from tensight import kernel as k
from tensight.algorithms.copy import contiguous
from tensight.array import Array, launch
from tensight.ops.linalg.batches import Factors, is_aligned
from tensight.ops.linalg.kernels import small_matrices
from tensight.ops.linalg.kernels.matrix_io import Items, launch_items

# Past these a matrix no longer fits a GPU's registers, and on the CPU loops do nearly as well and compile sooner.
_MOST_SVD_ENTRIES = 81
_MOST_SYSTEM_BYTES = 512
_FEW_COLUMNS = 4
_REGISTER_BYTES = 800  # what a CUDA lane can hold and still compute


def fits_svd(a: Array, full: bool) -> bool:
    *_, height, width = a.shape
    entries = max(height, width) ** 2 if full else height * width
    return entries <= _MOST_SVD_ENTRIES


def fits_system(size: int, dtype: k.DType) -> bool:
    return size * size * dtype.itemsize <= _MOST_SYSTEM_BYTES


def _needs_twins(a: Array, entries: int) -> bool:
    return a.device.kind == "cuda" and entries * a.dtype.itemsize > _REGISTER_BYTES


def _load(items: Items, stack: k.Ref, height: int, width: int, turned: bool = False) -> small_matrices.Matrix:
    """A `turned` matrix is stored column by column."""
    entries = items.load(stack, height * width)
    if turned:
        return [entries[row::height] for row in range(height)]
    return [entries[row * width : (row + 1) * width] for row in range(height)]


@k.kernel(subgroup=True)
def _svd(
    count: k.Value,
    a: k.Ref,
    u: k.Ref | None,
    values: k.Ref,
    vt: k.Ref | None,
    failed: k.Ref,
    *,
    height: int,
    width: int,
    full: bool,
    aligned: bool,
    turned: bool,
    twins: bool,
) -> None:
    wide, vectors = height < width, u is not None
    items = Items(count, max(height, width) ** 2 if full else height * width, aligned, twins)
    matrix = _load(items, a, height, width, turned)
    found = small_matrices.svd(
        small_matrices.transposed(matrix) if wide else matrix, u=vectors, v=vectors, full=full, twins=twins
    )
    if u is not None and vt is not None:
        items.store(u, list(chain(*(small_matrices.transposed(found.vt) if wide else found.u))))
        items.store(vt, list(chain(*(small_matrices.transposed(found.u) if wide else found.vt))))
    items.store(values, found.values)
    items.put(failed, found.failed)


def svd(a: Array, out: Factors, full: bool) -> None:
    aligned = is_aligned(a, out.u, out.values, out.vt)
    _, height, width = a.shape
    twins = _needs_twins(a, height * width + (0 if out.u is None else min(height, width) ** 2))
    launch_items(
        _svd,
        a,
        *out,
        height=height,
        width=width,
        full=full,
        aligned=aligned,
        turned=not a.is_contiguous,
        twins=twins,
    )


@k.kernel(subgroup=True)
def _solve(
    count: k.Value,
    a: k.Ref,
    b: k.Ref | None,
    x: k.Ref,
    failed: k.Ref,
    *,
    size: int,
    columns: int,
    aligned: bool,
    turned: bool,
    twins: bool,
) -> None:
    items = Items(count, size * max(size, columns), aligned, twins)
    right = small_matrices.identity(size, a.dtype) if b is None else _load(items, b, size, columns)
    found = small_matrices.solve(_load(items, a, size, size, turned), right, twins=twins)
    items.store(x, list(chain(*found.x)))
    items.put(failed, found.singular)


@k.kernel(block=(32, 4))
def _solve_columns(a: k.Ref, b: k.Ref, x: k.Ref, failed: k.Ref, columns: k.Value, *, size: int) -> None:
    """A lane for each column of a wide right-hand side."""
    column, item = k.position()
    rows = [item * size + row for row in range(size)]
    found = small_matrices.solve(
        [a.load_wide(row * size, size) for row in rows], [[b[row * columns + column]] for row in rows]
    )
    for row, (entry,) in zip(rows, found.x, strict=True):
        x[row * columns + column] = entry
    with k.if_(column == 0):
        failed[item] = found.singular


def solve(a: Array, b: Array | None, x: Array, failed: Array) -> None:
    """No `b` stands for the identity."""
    count, size, columns = x.shape
    if columns > max(size, _FEW_COLUMNS):
        launch(_solve_columns, (columns, count), contiguous(a), b, x, failed, columns, size=size)
    else:
        twins = _needs_twins(a, size * (size + columns))
        launch_items(
            _solve,
            a,
            b,
            x,
            failed,
            size=size,
            columns=columns,
            aligned=is_aligned(a, b, x),
            turned=not a.is_contiguous,
            twins=twins,
        )


@k.kernel(subgroup=True)
def _det(count: k.Value, a: k.Ref, out: k.Ref, *, size: int, aligned: bool, turned: bool) -> None:
    items = Items(count, size * size, aligned)
    items.put(out, small_matrices.det(_load(items, a, size, size, turned)))


def det(a: Array, out: Array) -> None:
    launch_items(_det, a, out, size=a.shape[1], aligned=is_aligned(a), turned=not a.is_contiguous)
