"""`cumsum`. A long axis is cut into spans, each of which starts from the sum of those before it."""

import math
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from tensight import kernel as k
from tensight.array import Array, empty, launch, operands, replayed, shortcut
from tensight.array.operators import registered
from tensight.ops.copy import contiguous, copy
from tensight.ops.reductions import reduced, sum_type

_TURNS = 32  # of the loop over a span


def _scan(
    target: k.Ref,
    source: k.Ref,
    before: k.Ref | None,
    length: k.Value,
    inner: k.Value,
    spans: k.Value,
    *,
    dtype: k.DType,
    by_teams: bool,
) -> None:
    """The arrays are (outer, length, inner). With an `inner` of 1, a team's lanes share a span."""
    x, y = k.position()
    outer, span = y // spans, y % spans
    lanes, column = (k.target().lanes, 0) if by_teams else (1, x)
    total = k.var(0, dtype)
    if before is not None:
        total.set(before.load((outer * (spans - 1) + span - 1) * inner + column, span > 0))
    for first in k.loop(span * _TURNS * lanes, k.minimum((span + 1) * _TURNS * lanes, length), lanes):
        if by_teams:
            at, exists = outer * length + first + x, first + x < length
            value = source.load(at, exists).to(dtype)
            running = total + k.team.running_total(value)
            with k.if_(exists):
                target[at] = running
            total.set(total + k.team.total(value))
        else:
            at = (outer * length + first) * inner + x
            total.set(total + source[at].to(dtype))
            target[at] = total


_by_items, _by_teams = k.kernel(block=(32, 4))(_scan), k.kernel(team=True)(_scan)


def _scanned(array: Array, dtype: k.DType, result_type: k.DType) -> Array:
    outer, length, inner = array.shape
    device, by_teams = array.device, inner == 1
    span = _TURNS * (device.target.lanes if by_teams else 1)
    spans, before = -(-length // span), None
    if spans > 1:
        whole = array.restrided((outer, spans - 1, span, inner), (length * inner, span * inner, inner, 1))
        before = _scanned(reduced("sum", whole, 2, False, dtype), dtype, dtype)
    result = empty(array.shape, result_type, device)
    kernel, grid = (_by_teams, outer * spans) if by_teams else (_by_items, (inner, outer * spans))
    launch(kernel, grid, result, array, before, length, inner, spans, dtype=dtype, by_teams=by_teams)
    return result


@replayed
def _cumsum(array: Array, axis: int | None, dtype: Any) -> Array:
    array = contiguous(array).restrided((array.size,)) if axis is None else contiguous(array)
    axis = normalize_axis_index(axis or 0, array.ndim, "cumsum")
    result_type = sum_type("cumsum", array, array.shape[axis], dtype)
    lines = array.restrided(
        (math.prod(array.shape[:axis]), array.shape[axis], math.prod(array.shape[axis + 1 :]))
    )
    held = k.i32 if result_type == k.bool_ else k.register_type(result_type)
    return (_scanned(lines, held, result_type) if array.size else copy(lines, result_type)).restrided(
        array.shape
    )


@registered
@shortcut
def cumsum(x: Any, axis: int | None = None, dtype: Any = None) -> Any:
    """Running sums along an axis, or through the flattened array. The dtype is that of `sum`."""
    (array,), restore = operands("cumsum", x)
    return restore(_cumsum(array, axis, dtype))
