"""Attention. Its weights are computed again for a block of queries at a time, so memory is linear in the tokens."""

import math
from collections.abc import Callable
from typing import Any, cast

import tensight as ts
from tensight import kernel as k
from tensight.algorithms.rounding import runs
from tensight.algorithms.views import broadcast
from tensight.array import Array
from tensight.autodiff.backward import Backward, rule
from tensight.autodiff.rules.reduction import widened
from tensight.ops.attention.api import as_heads, group_count, grouped
from tensight.ops.attention.kernels import cuda_backward

_BLOCK = 512  # queries


def _weights(scores: Array, mask: Array | None, first_causal: int | None) -> Array:
    """`first_causal` is the number of the first query, if each attends only to the keys up to its own number."""
    if mask is None and first_causal is None:
        return ts.softmax(scores)
    if mask is not None:
        is_bool = mask.dtype == k.bool_
        scores = ts.where(
            mask if is_bool else mask != -math.inf, scores if is_bool else scores + mask, -math.inf
        )
    if first_causal is not None:
        queries, keys = (ts.arange(size, dtype=k.i32, device=scores.device) for size in scores.shape[-2:])
        scores = ts.where(keys <= queries[:, None] + first_causal, scores, -math.inf)
    attends = ts.any(scores != -math.inf, -1, keepdims=True)
    return cast(Array, ts.where(attends, ts.softmax(ts.where(attends, scores, 0)), 0))


def _gradients(
    g: Array, y: Array, q: Array, keys: Array, v: Array, scale: float, mask: Any = None, causal: bool = False,
    add_to_mask: Callable[[Any, Array], None] = lambda part, gradient: None,
) -> list[Array]:  # fmt: skip
    """Those of `q`, `keys` and `v`."""
    g = widened(g)
    q, keys, v = (x.astype(g.dtype, copy=False) for x in (q, keys, v))
    is_masked = causal or mask is not None
    # What is masked out may be NaN, and must not reach a sum through its weight of 0.
    finite_q, finite_keys = (ts.where(ts.isfinite(x), x, 0) if is_masked else x for x in (q, keys))
    means, to_q, totals = ts.sum(g * y, -1, keepdims=True), list[Array](), list[Array]()
    for first, count in runs(q.shape[-2], _BLOCK):
        block = (..., slice(first, first + count), slice(None))
        own_mask = None if mask is None else mask[block]
        weights = _weights((q[block] * scale) @ keys.mT, own_mask, first if causal else None)
        weights = weights.astype(g.dtype, copy=False)
        to_scores = weights * (g[block] @ v.mT - means[block])
        to_scores = ts.where(weights == 0, 0, to_scores) if is_masked else to_scores
        add_to_mask(own_mask, to_scores)
        to_q.append(to_scores @ finite_keys)
        terms = [to_scores.mT @ finite_q[block], weights.mT @ g[block]]  # for the keys, and for the values
        totals = [a + b for a, b in zip(totals, terms, strict=True)] if totals else terms
    return [(ts.concatenate(to_q, -2) if to_q[1:] else to_q[0]) * scale, totals[0] * scale, totals[1]]


@rule("attend")
def _attend(
    backward: Backward, g: Array, y: Array, operation: str, heads: int | None, causal: bool, scale: float | None,
    q: Array, keys: Array, v: Array, mask: Any = None, is_fast: bool | None = None,
) -> None:  # fmt: skip
    if not (g.size and keys.size):
        return
    if heads is not None:
        g, y, q, keys, v = (as_heads(x, heads) for x in (g, y, q, keys, v))
    if mask is not None:
        mask = broadcast(operation, mask, (*g.shape[:-1], keys.shape[-2]))
    if 1 < (groups := group_count(q, keys)) < g.shape[-3]:
        size = g.shape[-3] // groups
        g, y, q, keys, v = (grouped(x, groups, size) for x in (g, y, q, keys, v))
        mask = None if mask is None else grouped(mask, groups, size)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    found = (
        cuda_backward.attention_gradients(g, y, q, keys, v, scale)
        if mask is None and not causal and cuda_backward.suits(q, keys, v, scale)
        else _gradients(g, y, q, keys, v, scale, mask, causal, backward.add)
    )
    for x, gradient in zip((q, keys, v), found, strict=True):
        backward.add(x, gradient)


@rule("attention_gradients", several=True)
def _attention_gradients(
    backward: Backward, gradients: list[Any], results: list[Array], *operands: Any
) -> None:
    backward.through(_gradients, gradients, *operands)
