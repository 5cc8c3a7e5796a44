"""Sorting and selecting pass each gradient to the element that was chosen; of equal ones, as a stable sort would."""

from typing import Any, cast

import tensight as ts
from tensight import kernel as k
from tensight.algorithms.views import broadcast
from tensight.array import Array
from tensight.autodiff.backward import Backward, rule
from tensight.autodiff.rules.indexing import add_along
from tensight.ops.indexing.reading import gathered_along
from tensight.ops.sorting.lower import sort_along


@rule("sort_along")
def _sort_along(
    backward: Backward, g: Array, y: Array, x: Array, axis: int, descending: bool = False, *args: Any
) -> None:
    add_along(backward, x, sort_along(x, axis, descending, True), g, axis)


@rule("partition_along")
def _partition_along(backward: Backward, g: Array, y: Array, x: Array, axis: int, *args: Any) -> None:
    """The elements of the same rank in the two arrays are the same one."""
    _sort_along(backward, gathered_along(g, sort_along(y, axis, False, True), axis), y, x, axis)


@rule("top_k", several=True)
def _top_k(
    backward: Backward, g: list[Any], y: list[Array], x: Array, count: int, axis: int, largest: bool
) -> None:
    add_along(backward, x, y[1], g[0], axis % x.ndim)


@rule("order_statistics", several=True)
def _order_statistics(backward: Backward, g: list[Any], y: list[Array], rows: Array, ranks: Array) -> None:
    order, ranks = sort_along(rows, 1, False, True), broadcast("gradient", ranks, y[0].shape)
    for step, gradient in enumerate(g):
        if gradient is not None:
            add_along(backward, rows, gathered_along(order, ranks + step, 1), gradient, 1)


@rule("quantile_ranks", several=True)
def _quantile_ranks(
    backward: Backward, g: list[Any], y: Any, rows: Array, counts: Any, q: Any, greatest_q: int, method: str
) -> None:
    if backward.wants(q) and method == "linear":
        last = rows.shape[1] - 1 if counts is None else ts.maximum(counts - 1, 0).astype(g[1].dtype)
        backward.add(q, ts.sum(g[1] * last / greatest_q, 0).reshape(q.shape))


@rule("nearest")
def _nearest(backward: Backward, g: Array, y: Array, a: Array, b: Array, count: int, metric: Any) -> None:
    indices = ts.nearest(a, b, count, metric=metric).indices

    def distances(a: Array, b: Array) -> Array:
        is_found = (indices >= 0)[..., None]
        pairs = a.astype(k.f32)[:, None], ts.take(b.astype(k.f32), indices, 0, mode="clip")
        first, second = (ts.where(is_found, x, 0) for x in pairs)
        if metric == "l2":
            return cast(Array, ts.linalg.vector_norm(first - second, axis=-1))
        return 1 - ts.sum(ts.normalize(first) * ts.normalize(second), -1)  # type: ignore[no-any-return]

    if b.shape[0]:
        backward.through(distances, g, a, b)
