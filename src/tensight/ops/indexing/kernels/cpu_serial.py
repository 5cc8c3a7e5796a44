"""The CPU applies updates one after another, as NumPy does, so duplicates need no care and no atomics."""

from tensight import kernel as k
from tensight.array import Array, launch
from tensight.ops.elementwise.rules import RULES
from tensight.ops.indexing.kernels.problem import Matrix, Rows, as_matrix

_UNROLLED_WIDTH = 4  # a point or a colour


@k.kernel(subgroup=True)
def _scatter_in_order(
    target: Matrix,
    rows: Rows,
    values: Matrix,
    count: k.Value,
    *,
    rule: str | None,
    width: int | None,
    is_dense: bool,
) -> None:
    """All lanes take the same update. They share its columns if it `is_dense`, and otherwise the code is scalar."""
    if is_dense:
        target, values = target._replace(column_stride=1), values._replace(column_stride=1)

    def apply(row: k.Value, update: k.Value, column: k.Operand) -> None:
        at, value = target.at(row, column), values.read(update, column)
        if rule is not None:
            dtype = k.i32 if target.data.dtype == k.bool_ else k.register_type(target.data.dtype)
            value = RULES[rule](target.data[at].to(dtype), value.to(dtype))
        target.data[at] = value

    lane, lanes = k.position()[0], k.target().lanes
    for update in k.loop(0, count):
        with rows.named_by(update) as row:
            if not is_dense:
                for column in range(width) if width else k.loop(0, rows.width):
                    apply(row, update, column)
                continue
            whole = rows.width & -lanes
            for first in k.loop(0, whole, lanes):
                apply(row, update, first + lane)
            with k.if_(whole < rows.width), k.if_(whole + lane < rows.width):
                apply(row, update, whole + lane)


def apply_in_order(target: Array, rows: Array, values: Array, rule: str | None) -> None:
    count, width = target.shape
    is_narrow = width <= _UNROLLED_WIDTH
    launch(
        _scatter_in_order, 1, as_matrix(target), Rows(rows, count, width), as_matrix(values), rows.size, rule=rule,
        width=width if is_narrow else None, is_dense=not is_narrow and target.strides[1] == values.strides[1] == 1,
    )  # fmt: skip
