"""LightGlue's network, as two compiled functions: one layer, and the assignment.

The weights are arguments, so that one plan serves every layer. Both functions first gather their tokens, which is how
points are pruned and pairs leave.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensight.array import Array, asarray
from tensight.models.lightglue import int16
from tensight.models.lightglue.checkpoint import HEAD, Block, Layer, Linear
from tensight.models.lightglue.rows import Batch, list_rows, mutual_matches, prune
from tensight.models.lightglue.tokens import best_columns, hidden_layer, row_terms
from tensight.ops.attention import multi_head_attention
from tensight.ops.elementwise.api import cos, sin, where
from tensight.ops.indexing import take
from tensight.ops.matmul.api import matmul
from tensight.ops.shape.creation import zeros
from tensight.ops.shape.joining import concatenate
from tensight.ops.shape.views import ascontiguousarray, broadcast_to
from tensight.transforms.compile import compile

_MARKER_WIDTH = 16  # the least by which tensor cores can widen a head
_PADDING_MARKER = -30_000.0


class Tokens(NamedTuple):
    """A row for each keypoint. Before the first layer the values are descriptors, and the rest is None."""

    values: Array
    positions: Array
    """(n, 2), from -1 to 1 along the photo's longer side."""
    origins: Any = None
    """Each one's row among the descriptors."""
    logits: Any = None
    """(n, 2): of being settled, and of having a match."""
    order: Any = None
    """The rows that `prune` kept."""


def _dense(x: Array, layer: Linear, residual: Array | None = None) -> Any:
    if isinstance(layer.weight, int16.Packed):
        return int16.dense(x, layer.weight, layer.bias.shape[0], layer.bias, residual)
    return matmul(x, layer.weight.T, bias=layer.bias, residual=residual)


def _rotated(x: Array, angles: Array) -> Any:
    """The rotary encoding of (tokens, heads x HEAD), by (tokens, HEAD / 2) angles."""
    halves, angles = x.reshape(x.shape[0], -1, 2, HEAD // 2), angles[:, None, None]
    signs = asarray(np.array([[-1], [1]], np.float32))
    return (
        (halves * cos(angles) + halves[:, :, ::-1] * (sin(angles) * signs)).astype(x.dtype).reshape(x.shape)
    )


def _marked(x: Array, rows: Array) -> Any:
    """Queries or keys, with a channel added to each head which keeps padding out of attention.

    It adds the same to all the scores between real tokens, and makes those of padding so low that their weights are
    exactly 0. On tensor cores that is three times as fast as a mask.
    """
    heads, first = x.reshape(x.shape[0], -1, HEAD), asarray(np.eye(1, _MARKER_WIDTH, dtype=np.float32))
    markers = (where(rows.reshape(-1, 1, 1) < 0, _PADDING_MARKER, 1.0) * first).astype(x.dtype)
    return concatenate([heads, broadcast_to(markers, (*heads.shape[:2], _MARKER_WIDTH))], 2).reshape(
        x.shape[0], -1
    )


def _attend(qk: Array, v: Array, batch: Batch, rows: Array, is_across: bool, in_int16: bool) -> Any:
    """Each photo's attention to itself, or to the other of its pair. `qk` has the queries, and any keys after them."""
    heads, order, split = v.shape[1] // HEAD, slice(None, None, -1 if is_across else 1), batch.sizes[0]
    qk = _marked(qk, rows) if batch.is_padded else qk
    q, k = (qk, qk) if is_across else (qk[:, : qk.shape[1] // 2], qk[:, qk.shape[1] // 2 :])
    if batch.is_padded:
        q, k, values = (x.reshape(rows.shape[0], 2, split, x.shape[1]) for x in (q, k, v))
        return multi_head_attention(q, k[:, order], values[:, order], heads, scale=HEAD**-0.5).reshape(
            v.shape
        )
    attend: Callable[..., Array] = int16.attention if in_int16 else multi_head_attention
    q_sides, k_sides, v_sides = ([x[:split], x[split:]] for x in (q, k, v))
    sides = zip(q_sides, k_sides[order], v_sides[order], strict=True)
    return concatenate([attend(*side, HEAD if in_int16 else heads) for side in sides])


def _block(x: Array, block: Block, angles: Array | None, batch: Batch, rows: Array) -> Any:
    """Self-attention with `angles`, and cross-attention without."""
    width, projected = x.shape[1], _dense(x, block.from_token)
    own, v, qk = projected[:, : 2 * width], projected[:, 2 * width : 3 * width], projected[:, 3 * width :]
    in_int16 = isinstance(block.from_token.weight, int16.Packed)
    message = _attend(
        qk if angles is None else _rotated(qk, angles), v, batch, rows, angles is None, in_int16
    )
    return _dense(hidden_layer(own, _dense(message, block.from_message), block.norm), block.to_token, x)


def _gathered(x: Array, rows: Array) -> Any:
    """Padding repeats the first row."""
    return take(x, rows.reshape(-1), axis=0, mode="clip")


@compile(dynamic=True)
def run_layer(
    tokens: Tokens, batch: Batch, layer: Layer, frequencies: Array, embedding: Linear | None
) -> tuple[Tokens, Array]:
    """The new tokens, and the counts from `prune`. Only the first layer may have an `embedding`."""
    split, length = batch.sizes[0], sum(batch.sizes)
    rows = list_rows(batch.spans, tokens.order, split, length)
    x, positions = _gathered(tokens.values, rows), _gathered(tokens.positions, rows)
    origins = rows.reshape(-1) if tokens.origins is None else _gathered(tokens.origins, rows)
    x = x if x.dtype == layer.to_state.bias.dtype else x.astype(layer.to_state.bias.dtype)
    x = x if embedding is None else _dense(x, embedding)
    angles = positions[:, :1] * frequencies[0] + positions[:, 1:] * frequencies[1]
    x = _block(_block(x, layer.within, angles, batch, rows), layer.across, None, batch, rows)
    logits = _dense(x, layer.to_state)
    order, counts = prune(logits, layer.least_settled, batch.spans, split, length)
    return Tokens(x, positions, origins, logits, order), counts


def _similarities(a: Array, b: Array, in_int16: bool) -> Any:
    if in_int16 and a.shape[0] == 1:
        return int16.dense(a[0], int16.as_panels(b[0]), b.shape[1], None, None)[None]
    # A bias keeps the product in our own kernel, whose order of summing is the same for any batch. cuBLAS's is not.
    return matmul(
        a, b.mT, bias=zeros(b.shape[1], b.dtype, device=b.device) if b.dtype.itemsize == 2 else None
    )


@compile(dynamic=True)
def assign(tokens: Tokens, batch: Batch, to_descriptor: Linear) -> Array:
    """The `mutual_matches` of a layer's tokens, before any were pruned."""
    split, in_int16 = batch.sizes[0], isinstance(to_descriptor.weight, int16.Packed)
    rows = list_rows(batch.spans, None, split, sum(batch.sizes))
    descriptors = _dense(_gathered(tokens.values, rows), to_descriptor).reshape(*rows.shape, -1)
    matchable = _gathered(tokens.logits[:, 1], rows).reshape(rows.shape)
    sides, tables, terms = (slice(None, split), slice(split, None)), [], []
    # The transpose is computed too, so that both directions read along rows.
    for own, other in (0, 1), (1, 0):
        similarities = _similarities(descriptors[:, sides[own]], descriptors[:, sides[other]], in_int16)
        tables.append((similarities, batch.spans[:, other, 1]))
        terms.append(row_terms(*tables[own], ascontiguousarray(matchable[:, sides[own]])))
    forward, scores = best_columns(*tables[0], terms[0], terms[1])
    backward, _ = best_columns(*tables[1], terms[1], terms[0])
    return mutual_matches(forward, scores, backward, rows, tokens.origins)
