"""The CPU applies updates one after another, as NumPy does, so duplicates need no care and no atomics."""

from tensight import kernel as k
from tensight.algorithms.epilogue import accumulator_type
from tensight.algorithms.rounding import ceil_div
from tensight.array import Array, launch
from tensight.ops.elementwise.rules import RULES
from tensight.ops.indexing.kernels.problem import Matrix, Rows, as_matrix

_UNROLLED_WIDTH = 4  # a point or a colour
_BLOCK = 8  # updates of single elements whose indices are checked together


@k.kernel(subgroup=True, is_long=True)
def _scatter_in_order(
    target: Matrix,
    rows: Rows,
    values: Matrix,
    weights: k.Ref | None,
    count: k.Value,
    share: k.Value,
    spacing: k.Value,
    *,
    rule: str | None,
    width: int | None,
    is_dense: bool,
    uses: int,
) -> None:
    """All lanes take the same update. They share its columns if it is wide and dense; otherwise the code is scalar.

    `is_dense` says that the rows of both are contiguous or, for a width of 1, that the target is.
    Each subgroup applies its `share` of the updates to its own target. Those are `spacing` elements apart.
    """
    part = k.position()[1]
    target = target._replace(data=target.data.shifted(part * spacing))
    begin, end = part * share, k.minimum(count - part * share, share) + part * share
    if is_dense and width == 1:
        target = target._replace(row_stride=1)
    elif is_dense:
        target, values = target._replace(column_stride=1), values._replace(column_stride=1)

    def apply(row: k.Value, update: k.Value, column: k.Operand) -> None:
        at, value = target.at(row, column), values.read(update // uses, column)
        if weights is not None:
            value = value.to(weights.dtype) * weights[update]
        if rule is not None:
            dtype = accumulator_type(target.data.dtype)
            value = RULES[rule](target.data[at].to(dtype), value.to(dtype))
        target.data[at] = value

    def apply_each(start: k.Operand, stop: k.Value) -> None:
        lane, lanes = k.position()[0], k.target().lanes
        for update in k.loop(start, stop):
            with rows.named_by(update) as row:
                if width or not is_dense:
                    for column in range(width) if width else k.loop(0, rows.width):
                        apply(row, update, column)
                    continue
                whole = rows.width & -lanes
                for first in k.loop(0, whole, lanes):
                    apply(row, update, first + lane)
                with k.if_(whole < rows.width), k.if_(whole + lane < rows.width):
                    apply(row, update, whole + lane)

    if width != 1:
        return apply_each(begin, end)
    for start in k.loop(begin, end, _BLOCK):
        # One vector tests a block's indices. If none is negative or too large, an update is only a load and a store.
        is_plain = k.var(False)
        with k.if_(start + max(_BLOCK, k.target().lanes) <= end):
            is_plain.set(True)
            for first in range(0, _BLOCK, k.target().lanes):
                index = rows.indices[start + first + k.position()[0]]
                is_plain.set(is_plain & k.all_lanes((index >= 0) & (index < rows.height)))
        with k.if_(is_plain):
            for update in (start + n for n in range(_BLOCK)):
                apply(rows.indices[update], update, 0)
        with k.else_():
            apply_each(start, k.minimum(start + _BLOCK, end))
    return None


def apply_in_order(
    targets: Array, rows: Array, values: Array, rule: str | None, weights: Array | None = None
) -> None:
    """`targets` is a stack of matrices, each of which gets its own run of the updates.

    With contiguous `weights` of shape (..., n), each row of values serves n updates in turn, times their weights.
    """
    (parts, height, width), (spacing, *strides) = targets.shape, targets.strides
    is_dense = strides[0] == 1 if width == 1 else strides[1] == values.strides[1] == 1
    launch(
        _scatter_in_order, parts, Matrix(targets, *strides), Rows(rows, height, width), as_matrix(values), weights,
        rows.size, ceil_div(rows.size, parts), spacing, rule=rule, width=width if width <= _UNROLLED_WIDTH else None,
        is_dense=is_dense, uses=1 if weights is None else weights.shape[-1],
    )  # fmt: skip
