"""The backward pass of unmasked attention on NVIDIA's tensor cores, which stores no weights.

One launch sums over the keys for each query, and another over the queries for each key. Both compute the weights, but
no sum is shared between programs, so the bits repeat.
"""

from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.copy import contiguous, copy_into
from tensight.algorithms.reduce import reduce_axes
from tensight.algorithms.rounding import ceil_div, round_up
from tensight.algorithms.split_bfloat import split_into, suits_tensor_cores, term_layout
from tensight.algorithms.views import broadcast
from tensight.array import Array, empty, launch
from tensight.backends import Device, TritonKernel
from tensight.graph import primitive
from tensight.ops.attention.kernels.cuda_tensor import batch_sizes, block_size, for_vectors
from tensight.ops.attention.problem import launch_views
from tensight.ops.reduction.reducers import Total

_KERNEL = TritonKernel("tensight.ops.attention.kernels.cuda_backward_triton", "attention_backward")
_MAX_HEAD = 128
_MIN_TOKENS = 16


class _Tile(NamedTuple):
    own_block: int
    other_block: int
    num_warps: int
    num_stages: int


def suits(q: Array, keys: Array, v: Array, scale: float) -> bool:
    return (
        q.dtype == keys.dtype == v.dtype
        and suits_tensor_cores(q)
        and max(q.shape[-1], v.shape[-1]) <= _MAX_HEAD
        and q.shape[-2] >= _MIN_TOKENS
        and keys.shape[-2] >= _MIN_TOKENS
        and 2.0**-20 < scale < 2.0**20
    )


def _choose_tile(device: Device, width: int, terms: int, for_keys: bool) -> _Tile:
    if device.tensor_cores == 90 and width <= 64:
        return (
            _Tile(128, 64, 8, 2) if terms > 1 else _Tile(64, 128, 4, 2) if for_keys else _Tile(64, 64, 4, 3)
        )
    if terms == 1:
        return _Tile(64, 64 if width <= 64 else 32, 4, 2)
    return _Tile(64, 32, 4, 2) if width <= 64 else _Tile(64, 16, 4, 1)


def _operand(x: Array, width: int) -> Array:
    """Rows of contiguous channels. Each of a float32's terms takes `width` of them."""
    terms, dtype = term_layout(x.dtype)
    if terms == 1:
        return x if x.strides[-1] == 1 else contiguous(x)
    rows = empty((*x.shape[:-1], terms * width), dtype, x.device)
    split_into(rows.restrided((terms, *x.shape), (width, *rows.strides)), x)
    return rows


@primitive
def attention_gradients(
    g: Array, y: Array, q: Array, keys: Array, v: Array, scale: float
) -> tuple[Array, ...]:
    """The gradients of `q`, `keys` and `v`, with the batch axes of the result `y`, whose own is `g`."""
    (*batch, num_queries, value_head), head, device = g.shape, q.shape[-1], g.device
    sizes = {
        "head": head,
        "width": block_size(head),
        "value_head": value_head,
        "value_width": block_size(value_head),
    }
    found = tuple(empty((*batch, *x.shape[-2:]), g.dtype, device) for x in (q, keys, v))
    statistics = empty((*batch, 3, round_up(num_queries, 4)), k.f32, device)
    copy_into(
        statistics[..., 0, :num_queries], reduce_axes(Total((k.f32,)), [g, y], (g.ndim - 1,), (k.f32,))[0]
    )
    terms = term_layout(g.dtype)[0]
    query_side, key_side = (
        [_operand(x, block_size(x.shape[-1])) for x in side] for side in ((q, g), (keys, v))
    )
    for targets, own, other in ([found[0], None], query_side, key_side), (found[1:], key_side, query_side):
        tile = _choose_tile(device, max(sizes["width"], sizes["value_width"]), terms, own is key_side)
        operands = [broadcast("attention", x, (*batch, *x.shape[-2:])) for x in (*own, *other)]
        constants: dict[str, Any] = tile._asdict() | sizes
        for views in launch_views([*targets, *operands, statistics]):
            heads, *inner_sizes = batch_sizes(views)
            launch(
                _KERNEL, heads * ceil_div(own[0].shape[-2], tile.own_block),
                *(x for view in views for x in for_vectors(view, 1)),
                *inner_sizes, own[0].shape[-2], other[0].shape[-2], scale, terms=terms, **constants,
            )  # fmt: skip
    return found
