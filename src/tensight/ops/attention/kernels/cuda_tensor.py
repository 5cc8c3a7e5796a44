"""Attention on NVIDIA's tensor cores: its tiles, and the launches."""

import math
from typing import Any, NamedTuple, TypeGuard

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.rounding import ceil_div, power_of_two, round_up
from tensight.algorithms.views import broadcast
from tensight.array import Array, empty, launch
from tensight.backends import Device, TritonKernel, hint, hints
from tensight.ops.attention.problem import BATCH_AXES, AttentionProblem, launch_views, without_repeats

_MODULE = "tensight.ops.attention.kernels.cuda_tensor_triton"
_ATTEND = TritonKernel(_MODULE, "attention_tensor_cores")
_SPLIT = TritonKernel(_MODULE, "split_keys_and_values")

_MOST_QUERIES = 128  # in a tile. With more, float32 keys and values are sure to be split beforehand


class AttentionTile(NamedTuple):
    """The queries that one Triton program takes, the keys that it takes at a time, and Triton's options."""

    query_block: int
    key_block: int
    num_warps: int
    num_stages: int


def block_size(size: int) -> int:
    """The least side of a Triton dot that holds `size`."""
    return max(16, power_of_two(size))


def _padded_width(head: int) -> int:
    """The least multiple of 16 that holds a head, and is the sum of at most two powers of two."""
    return next(width for width in range(16, 257, 16) if width >= head and width.bit_count() <= 2)


def choose_tile(
    device: Device, heads: int, queries: int, keys: int, head: int, split: bool, has_full_mask: bool = False
) -> AttentionTile:
    row_bytes = _padded_width(head) * (4 if split else 2)
    # Hopper has 227 KiB of shared memory, and other cards 99 or more.
    row_bytes *= 1 if device.tensor_cores == 90 else 2
    if row_bytes > 512:
        tile = AttentionTile(
            64 if row_bytes <= 1024 else 32, 32 if row_bytes <= 1024 else 16, 4, 2 if row_bytes <= 1024 else 1
        )
    elif row_bytes > 256:
        tile = AttentionTile(64, 32 if split and keys > 64 and row_bytes > 320 else 64, 4, 2)
    elif has_full_mask:  # whose tile takes registers too
        tile = AttentionTile(64, 64, 4, 3)
    # Long heads fill Hopper's shared memory with large tiles, which pay once there are a few waves of them.
    elif row_bytes == 256 and head == 128 and keys >= 1024 and heads * queries >= 16 * device.parallelism:
        tile = AttentionTile(128, 128, 8, 3)
    # With many short sequences, narrow tiles of keys waste less on the last one.
    elif 64 < keys < 512 and heads * queries >= 4 * device.parallelism:
        tile = AttentionTile(128 if round_up(queries, 128) == round_up(queries, 64) else 64, 32, 4, 3)
    else:
        tile = AttentionTile(64, 64, 4, 3)
    query_block = block_size(min(tile.query_block, queries))
    key_block = block_size(min(tile.key_block, keys))
    return AttentionTile(
        query_block,
        key_block,
        min(tile.num_warps, max(1, query_block * max(block_size(head), 64) // 1024)),
        tile.num_stages if keys > key_block else 1,
    )


def batch_sizes(views: list[Any]) -> tuple[int, ...]:
    """The number of heads in all, and the sizes of the two inner batch axes."""
    return math.prod(views[0].shape[:BATCH_AXES]), *views[0].shape[1:BATCH_AXES]


def _with_strides(view: Array | None, more: int) -> list[Any]:
    """The array, followed by its strides along the batch axes and along `more` others.

    An axis of size 1 gets a stride of 0, which suits every alignment hint.
    """
    axes = range(BATCH_AXES + more)
    if view is None:
        return [None, *(None for _ in axes)]
    return [view, *(view.strides[axis] if view.shape[axis] > 1 else 0 for axis in axes)]


def for_vectors(view: Array | None, more: int) -> list[Any]:
    """`_with_strides`, with alignment hints. They would only multiply the variants if it is read element by element."""
    _, *strides = arguments = _with_strides(view, more)
    return arguments if view is None else [view, *hints(view.dtype, *strides)]


def _has_aligned_rows(array: Array) -> bool:
    """Whether every row starts on a multiple of 16 bytes."""
    pairs = zip(array.shape[:-1], array.strides, strict=False)
    steps = (stride * array.dtype.itemsize for size, stride in pairs if size > 1)
    return bool(symbolic.gcd(16, array.alignment, *steps) == 16)


def _is_full(mask: Array | None) -> TypeGuard[Array]:
    """Whether a mask differs from query to query. One of padded keys does not."""
    return mask is not None and mask.shape[-2] > 1 and mask.strides[-2] != 0


def _suits_vectors(mask: Array, dtype: k.DType) -> bool:
    """Whether a full mask should go through shared memory in vectors. Only Hopper has room, for narrow dtypes."""
    is_narrow = mask.device.tensor_cores == 90 and max(mask.dtype.itemsize, dtype.itemsize) == 2
    is_dense = is_narrow and mask.strides[-1] == 1
    return is_dense and mask.shape[-1] * mask.dtype.itemsize % 16 == 0 and _has_aligned_rows(mask)


def _mask_arguments(mask: Array | None) -> list[Any]:
    """For a mask that is read element by element. Only a stride of 1 is compiled in."""
    *arguments, pitch, stride = _with_strides(mask, 2)
    # A mask that all queries share has no pitch, and one row of it is read.
    return [
        *arguments,
        *(hint(1) if step == 1 else step for step in (pitch if _is_full(mask) else None, stride)),
    ]


def _split(keys: Array, values: Array, key_block: int, sizes: dict[str, int]) -> list[Array]:
    """Split float32 keys and values into float16 halves, once for all the blocks of queries.

    Returns two arrays with a row for each tile of `key_block` tokens. The first has the high and low halves of the
    tile's keys and then of its values. The second has the largest magnitude among its keys, and among its values.
    """
    batch, num_keys = keys.shape[:-2], keys.shape[-2]
    keys, values = without_repeats(keys, values)
    tiles, halves = ceil_div(num_keys, key_block), 2 * key_block * (sizes["width"] + sizes["value_width"])
    results = [
        empty((*keys.shape[:-2], tiles, n), dtype, keys.device) for n, dtype in ((halves, k.f16), (2, k.f32))
    ]
    for views in launch_views([keys, values, *results]):
        heads, *inner_sizes = batch_sizes(views)
        launch(
            _SPLIT,
            heads * tiles,
            *for_vectors(views[0], 1),
            *for_vectors(views[1], 1),
            *for_vectors(views[2], 0),
            *_with_strides(views[3], 0),
            *inner_sizes,
            num_keys,
            key_block=key_block,
            num_warps=8 if halves > 1 << 14 else 4,
            **sizes,
        )
    return [broadcast("attention", x, (*batch, *x.shape[-2:])) for x in results]


def _suits_tma(array: Array, width: int) -> bool:
    """Whether Hopper's TMA should copy these keys or values. Its tensor descriptors take a while to set up."""
    return (
        array.device.tensor_cores == 90
        and array.dtype.itemsize == 2
        and width == 128
        and 512 <= array.shape[-2] < 2**31
        and _has_aligned_rows(array)
        and array.strides[-2] > 0
    )


def attend(problem: AttentionProblem, scale: float, causal: bool, is_fast: bool = False) -> None:
    """The queries, keys and values have contiguous channels. If it `is_fast`, a float32 has no low half."""
    (num_queries, head), (num_keys, value_head) = problem.queries.shape[-2:], problem.values.shape[-2:]
    is_split = problem.out.dtype == k.f32
    in_vectors = _is_full(problem.mask) and _suits_vectors(problem.mask, problem.out.dtype)
    tile = choose_tile(
        problem.out.device,
        math.prod(problem.out.shape[:-2]),
        num_queries,
        num_keys,
        max(head, value_head),
        is_split and (not is_fast or num_queries <= _MOST_QUERIES),
        _is_full(problem.mask),
    )
    width, value_width = _padded_width(head), _padded_width(value_head)
    sizes = {"head": head, "width": width, "value_head": value_head, "value_width": value_width}
    sizes["is_fast"] = is_fast
    blocks = ceil_div(num_queries, tile.query_block)
    # Where several blocks of queries read each tile, it is split once, beforehand.
    is_presplit = is_split and blocks > 1
    halves = _split(problem.keys, problem.values, tile.key_block, sizes) if is_presplit else [None, None]
    constants: dict[str, Any] = tile._asdict() | sizes
    constants["use_tma"] = all(map(_suits_tma, (problem.keys, problem.values), (width, value_width)))
    for views in launch_views([*problem, *halves]):
        heads, *inner_sizes = batch_sizes(views)
        *tensors, mask, flags, presplit, maxima = views
        launch(
            _ATTEND, heads * blocks, *(x for view in tensors for x in for_vectors(view, 1)),
            *(for_vectors(mask, 2) if in_vectors else _mask_arguments(mask)), *_with_strides(flags, 0),
            *for_vectors(presplit, 0), *_with_strides(maxima, 0), *inner_sizes, num_queries,
            hint(num_keys) if in_vectors else num_keys, abs(scale), mask_in_vectors=in_vectors,
            causal=causal, additive=problem.mask is not None and problem.mask.dtype != k.bool_,
            is_split=is_split, sign=(scale > 0) - (scale < 0),
            single_tile=num_keys <= tile.key_block and not is_presplit, **constants,
        )  # fmt: skip
