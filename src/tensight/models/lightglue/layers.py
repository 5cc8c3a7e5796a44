"""LightGlue's network, as compiled functions: the embedding, one layer, and the assignment.

The weights are arguments, so that one plan serves every layer. Each function first gathers its tokens by `rows`, of
shape (pairs, tokens of both photos), which is how points are pruned and pairs leave. A batch is laid out in one of two
ways. Alone, a pair has exactly its own tokens, and `split` of them are the first photo's. Padded, every photo has the
same number of rows, those of padding are -1, and `split` is None.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensight.array import Array, asarray
from tensight.models.lightglue import int16
from tensight.models.lightglue.checkpoint import HEAD, Block, Layer, Linear
from tensight.models.lightglue.tokens import best_columns, hidden_layer, row_terms
from tensight.ops.attention import multi_head_attention
from tensight.ops.elementwise.api import cos, sin, where
from tensight.ops.indexing import take
from tensight.ops.matmul.api import matmul
from tensight.ops.shape.creation import zeros
from tensight.ops.shape.joining import concatenate
from tensight.ops.shape.views import ascontiguousarray
from tensight.transforms.compile import compile

PRUNED, SETTLED, UNSETTLED = range(3)
"""A token's state after a layer. It is pruned once it is settled and all but sure to have no match."""
_LEAST_MATCHABLE = math.log(0.01 / 0.99)


class Tokens(NamedTuple):
    """A row for each keypoint."""

    values: Array
    positions: Array
    """(n, 2), from -1 to 1 along the photo's longer side."""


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


def _attend(qkv: list[Array], rows: Array, split: int | None, is_across: bool, in_int16: bool) -> Any:
    """Each photo's attention to itself, or to the other of its pair."""
    heads, order = qkv[0].shape[1] // HEAD, slice(None, None, -1 if is_across else 1)
    if split is None:
        q, k, v = (x.reshape(rows.shape[0], 2, -1, x.shape[1]) for x in qkv)
        mask = (rows >= 0).reshape(rows.shape[0], 2, 1, 1, -1)[:, order]
        return multi_head_attention(q, k[:, order], v[:, order], heads, mask=mask).reshape(qkv[0].shape)
    attend: Callable[..., Array] = int16.attention if in_int16 else multi_head_attention
    q_sides, k_sides, v_sides = ([x[:split], x[split:]] for x in qkv)
    sides = zip(q_sides, k_sides[order], v_sides[order], strict=True)
    return concatenate([attend(*side, HEAD if in_int16 else heads) for side in sides])


def _block(x: Array, block: Block, angles: Array | None, rows: Array, split: int | None) -> Any:
    """Self-attention with `angles`, and cross-attention without."""
    width, projected = x.shape[1], _dense(x, block.from_token)
    own, v, qk = projected[:, : 2 * width], projected[:, 2 * width : 3 * width], projected[:, 3 * width :]
    qk = qk if angles is None else _rotated(qk, angles)
    in_int16 = isinstance(block.from_token.weight, int16.Packed)
    message = _attend([qk[:, :width], qk[:, qk.shape[1] - width :], v], rows, split, angles is None, in_int16)
    return _dense(hidden_layer(own, _dense(message, block.from_message), block.norm), block.to_token, x)


def _gathered(x: Array, rows: Array) -> Any:
    """Padding repeats the first row."""
    return take(x, rows.reshape(-1), axis=0, mode="clip")


@compile(dynamic=True)
def embed(keypoints: Tokens, rows: Array, embedding: Linear | None, dtype: str) -> Tokens:
    """The first tokens, from descriptors."""
    descriptors, positions = (_gathered(part, rows) for part in keypoints)
    x = descriptors.astype(dtype)
    return Tokens(x if embedding is None else _dense(x, embedding), positions)


@compile(dynamic=True)
def run_layer(
    tokens: Tokens, rows: Array, split: int | None, layer: Layer, frequencies: Array, least_settled: float
) -> tuple[Tokens, Array, Array]:
    """The new tokens, their logits of having a match, and their states. `least_settled` is a logit too."""
    x, positions = (_gathered(part, rows) for part in tokens)
    angles = positions[:, :1] * frequencies[0] + positions[:, 1:] * frequencies[1]
    x = _block(_block(x, layer.within, angles, rows, split), layer.across, None, rows, split)
    settled, matchable = _dense(x, layer.to_state).astype("float32").T
    states = where(settled < least_settled, UNSETTLED, where(matchable > _LEAST_MATCHABLE, SETTLED, PRUNED))
    return Tokens(x, positions), ascontiguousarray(matchable), states.astype("uint8")


def _similarities(a: Array, b: Array, in_int16: bool) -> Any:
    if in_int16 and a.shape[0] == 1:
        return int16.dense(a[0], int16.as_panels(b[0]), b.shape[1], None, None)[None]
    # A bias keeps the product in our own kernel, whose order of summing is the same for any batch. cuBLAS's is not.
    return matmul(
        a, b.mT, bias=zeros(b.shape[1], b.dtype, device=b.device) if b.dtype.itemsize == 2 else None
    )


@compile(dynamic=True)
def assign(
    x: Array, logits: Array, rows: Array, split: int | None, to_descriptor: Linear
) -> tuple[Array, Array, Array]:
    """Each first photo's tokens' best partners and their scores, and each second photo's tokens' best partners."""
    descriptors = _dense(_gathered(x, rows), to_descriptor).reshape(*rows.shape, -1)
    middle = rows.shape[1] // 2 if split is None else split
    sides, in_int16 = (
        (slice(None, middle), slice(middle, None)),
        isinstance(to_descriptor.weight, int16.Packed),
    )
    matchable = _gathered(logits, rows).reshape(rows.shape)
    # The transpose is computed too, so that both directions read along rows.
    tables = [
        (
            _similarities(descriptors[:, own], descriptors[:, other], in_int16),
            (rows[:, other] >= 0).sum(1, dtype="int32"),
        )
        for own, other in (sides, sides[::-1])
    ]
    terms = [
        row_terms(*table, ascontiguousarray(matchable[:, own]))
        for table, own in zip(tables, sides, strict=True)
    ]
    return *best_columns(*tables[0], *terms), best_columns(*tables[1], *terms[::-1])[0]
