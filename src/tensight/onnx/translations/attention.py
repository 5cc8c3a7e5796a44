"""Attention and rotary embedding, which opset 23 made operators."""

import math
from functools import reduce
from typing import Any

import tensight as ts
from tensight import kernel as k
from tensight.onnx.table import Node, Tensor, operator
from tensight.onnx.translations.indexing import within_bounds


def _heads(x: Tensor, count: int) -> Tensor:
    """As (batch, heads, tokens, size)."""
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], count, x.shape[2] // count).swapaxes(1, 2)


def _allowed(queries: int, keys: int, first: Any, lengths: Tensor, left: int, right: int) -> list[Tensor]:
    """Masks for a window around each query's position, which starts at `first`, and for each sequence's length."""
    place = ts.arange(keys, dtype=k.i32)
    behind = ts.arange(queries, dtype=k.i32)[:, None] + first - place
    masks = [behind <= left] * (left >= 0) + [behind >= -right] * (right >= 0)
    return masks if lengths is None else [*masks, place < lengths]


@operator("Attention", half="narrows")
def attention(
    q: Tensor, keys: Tensor, v: Tensor, mask: Tensor = None, past_keys: Tensor = None, past_values: Tensor = None,
    lengths: Tensor = None, *, is_causal: int, softcap: float, qk_matmul_output_mode: int, scale: float | None = None,
    q_num_heads: int = 0, kv_num_heads: int = 0, softmax_precision: Any = None, left_window_size: int = -1,
    right_window_size: int = -1, node: Node,
) -> tuple[Tensor, ...]:  # fmt: skip
    is_flat, q, keys, v = (
        q.ndim == 3,
        _heads(q, q_num_heads),
        _heads(keys, kv_num_heads),
        _heads(v, kv_num_heads),
    )
    lengths = None if lengths is None else lengths[:, None, None, None]
    first = past_keys.shape[2] if past_keys is not None else 0 if lengths is None else lengths - q.shape[2]
    if past_keys is not None:
        keys, v = ts.concatenate([past_keys, keys], 2), ts.concatenate([past_values, v], 2)
    if mask is not None and (missing := keys.shape[2] - mask.shape[-1]) > 0:
        widths = [(0, 0)] * (mask.ndim - 1) + [(0, missing)]
        mask = ts.pad(mask, widths, constant_values=False if mask.dtype == k.bool_ else -math.inf)
    right = 0 if is_causal else right_window_size
    if allowed := _allowed(q.shape[2], keys.shape[2], first, lengths, left_window_size, right):
        both = reduce(ts.logical_and, allowed)
        mask = (
            both
            if mask is None
            else both & mask
            if mask.dtype == k.bool_
            else ts.where(both, mask, -math.inf)
        )
    shown = []
    if softcap <= 0 and not any(node.outputs[3:]) and max(q.shape[3], v.shape[3]) <= 256:
        result = ts.attention(q, keys, v.astype(q.dtype, copy=False), mask=mask, scale=scale)
    else:
        wide, copies = k.register_type(q.dtype), q.shape[1] // keys.shape[1]
        own_keys, own_values = (ts.repeat(x.astype(wide, copy=False), copies, 1) for x in (keys, v))
        stages = [q.astype(wide, copy=False) @ own_keys.mT * (q.shape[3] ** -0.5 if scale is None else scale)]
        stages.append(scores := ts.tanh(stages[0] / softcap) * softcap if softcap > 0 else stages[0])
        if mask is not None:
            scores = ts.where(mask, scores, -math.inf) if mask.dtype == k.bool_ else scores + mask
        stages += [scores, ts.where(ts.any(scores != -math.inf, -1, keepdims=True), ts.softmax(scores), 0)]
        result, shown = stages[3] @ own_values, [stages[qk_matmul_output_mode].astype(q.dtype, copy=False)]
    if is_flat:
        result = result.swapaxes(1, 2).reshape(q.shape[0], q.shape[2], q.shape[1] * v.shape[3])
    return result.astype(q.dtype, copy=False), keys, v, *shown


@operator("RotaryEmbedding")
def rotary_embedding(
    x: Tensor, cosines: Tensor, sines: Tensor, positions: Tensor = None, *, interleaved: int,
    rotary_embedding_dim: int, num_heads: int = 0,
) -> Tensor:  # fmt: skip
    heads = _heads(x, num_heads)
    size = rotary_embedding_dim or heads.shape[3]
    cos, sin = (
        (
            table
            if positions is None
            else ts.take(table, within_bounds(positions, table.shape[0]), 0, mode="clip")
        )[:, None]
        for table in (cosines, sines)
    )
    parts = (
        (slice(0, size, 2), slice(1, size, 2)) if interleaved else (slice(size // 2), slice(size // 2, size))
    )
    a, b = (heads[..., part] for part in parts)
    turned = ts.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2).reshape(
        *a.shape[:3], size
    )
    result = turned if size == heads.shape[3] else ts.concatenate([turned, heads[..., size:]], -1)
    return result if x.ndim == 4 else result.swapaxes(1, 2).reshape(x.shape)
