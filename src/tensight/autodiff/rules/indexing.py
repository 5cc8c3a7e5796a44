"""Reading and writing by indices. Repeated indices are summed by `segment_sum`, whose bits repeat."""

import math
from collections.abc import Sequence
from typing import Any, cast

import tensight as ts
from tensight import kernel as k
from tensight.algorithms.views import broadcast, reshaped
from tensight.array import Array
from tensight.array.dtypes import fitted
from tensight.autodiff.backward import Backward, rule
from tensight.ops.indexing.assignment import broadcast_value
from tensight.ops.indexing.scatter import Updates, raveled, scatter, segment_sum


def _clipped(index: Array, size: int, mode: str) -> Array:
    """As a gather takes it. A negative one still counts from the end."""
    wide = index if index.dtype in (k.i32, k.i64) else index.astype(fitted(k.i64, index.device))
    return ts.clip(wide, 0 if mode == "clip" else -size, size - 1)


def _add_at(backward: Backward, x: Array, indices: Sequence[Array], g: Array, mode: str) -> None:
    """Add `g` to the gradient of `x[indices]`, for an index of each of its first axes."""
    if x.size and g.size:
        sizes = x.shape[: len(indices)]
        rows = raveled(tuple(_clipped(*pair, mode) for pair in zip(indices, sizes, strict=True)), sizes)
        backward.add(x, reshaped(segment_sum(rows, g, math.prod(sizes), g.dtype), x.shape))


def add_along(backward: Backward, x: Array, index: Array, g: Array, axis: int, mode: str = "clip") -> None:
    """Add `g` to the gradient of `take_along_axis(x, index, axis)`."""
    ramps = [
        ts.arange(size, dtype=k.i32, device=x.device)[(..., *[None] * (x.ndim - number - 1))]
        for number, size in enumerate(x.shape)
    ]
    ramps[axis] = broadcast("gradient", index, g.shape)
    _add_at(backward, x, ramps, g, mode)


@rule("gathered")
def _gathered(
    backward: Backward, g: Array, y: Array, x: Array, indices: tuple[Array, ...], unchecked: Any, axes: tuple[int, ...],
    place: int, mode: str,
) -> None:  # fmt: skip
    end = place + g.ndim - x.ndim + len(axes)
    moved = x.permuted([*axes, *(axis for axis in range(x.ndim) if axis not in axes)])
    _add_at(
        backward, moved, indices, g.permuted([*range(place, end), *range(place), *range(end, g.ndim)]), mode
    )


@rule("gathered_along")
def _gathered_along(
    backward: Backward, g: Array, y: Array, x: Array, index: Array, axis: int, mode: str = "clip"
) -> None:
    add_along(backward, x, index, g, axis, mode)


@rule("selected")
def _selected(backward: Backward, g: Array, y: Array, mask: Array, x: Array) -> None:
    if x.size:
        is_set = reshaped(mask, (mask.size,)).astype(k.bool_)
        places = ts.cumsum(is_set, dtype=k.i32) - 1
        backward.add(x, reshaped(ts.where(is_set, ts.take(g, places, mode="clip"), 0), x.shape))


def _rows(matrix: Array, rows: Array) -> Array:
    """Negative rows count from the end, and any out of bounds gives zeros, as `scatter` skips it."""
    rows, height = rows.astype(fitted(k.i64, rows.device)), matrix.shape[0]
    is_inside = ((rows >= -height) & (rows < height))[(..., *[None] * (matrix.ndim - 1))]
    return cast(Array, ts.where(is_inside, ts.take(matrix, rows, 0, mode="wrap"), 0))


@rule("segment_sum")
def _segment_sum(backward: Backward, g: Array, y: Array, labels: Array, values: Array, *args: Any) -> None:
    backward.add(values, _rows(g, labels))


@rule("store")
def _store(backward: Backward, g: Array, y: Array, target: Array, value: Any, overlapping: bool) -> None:
    if backward.wants(value):
        backward.add(broadcast_value("assignment", value, target.shape), g.copy())
    g[...] = 0


@rule("scatter")
def _scatter(
    backward: Backward, g: Array, y: Array, target: Array, updates: Updates, combine: str | None
) -> None:
    rows, values, axes, _, is_distinct, *_ = updates
    if combine not in (None, "add", "subtract"):
        raise NotImplementedError(f"{combine}.at has no gradient; only add.at and subtract.at have one")
    if not (g.size and rows.size):
        return
    if backward.wants(values):
        found = _rows(reshaped(g, (bins := math.prod(g.shape[:axes]), *g.shape[axes:])), rows)
        if combine is None and not is_distinct:  # only the last of duplicates was written
            order = reshaped(ts.arange(rows.size, dtype=k.i32, device=g.device), rows.shape)
            scatter(last := ts.zeros(bins, k.i32, device=g.device), Updates(rows, order), None)
            found = ts.where((_rows(last, rows) == order)[(..., *[None] * (g.ndim - axes))], found, 0)
        backward.add(values, -found if combine == "subtract" else found)
    if combine is None:
        scatter(g, Updates(rows, g.dtype.type(0), axes), None)
