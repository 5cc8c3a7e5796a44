"""Attention on NVIDIA's tensor cores: its tiles, and the launches."""

import math
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.array import Array, empty, launch
from tensight.backends import Device, TritonKernel, hint
from tensight.ops.attention.problem import LEVELS, Problem, distinct, launches
from tensight.ops.shapes import broadcast

_MODULE = "tensight.ops.attention.tensor_triton"
_ATTEND, _SPLIT = TritonKernel(_MODULE, "attend"), TritonKernel(_MODULE, "split_tiles")

REUSE = 1
"""A tile that more blocks of queries than this use is split once, beforehand."""


class Tile(NamedTuple):
    down: int
    """Queries."""
    across: int
    """Keys."""
    num_warps: int
    num_stages: int


def _whole(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


def choose_tile(device: Device, queries: int, keys: int, head: int, split: bool) -> Tile:
    row_bytes = _whole(head) * (4 if split else 2)
    # Hopper has 227 KiB of shared memory, and other cards 99 or more.
    row_bytes *= 1 if device.tensor_cores == 90 else 2
    if row_bytes > 512:
        tile = Tile(
            64 if row_bytes <= 1024 else 32, 32 if row_bytes <= 1024 else 16, 4, 2 if row_bytes <= 1024 else 1
        )
    elif row_bytes > 256 or queries < (128 if split else 512):
        tile = Tile(64, 64, 4, 2)
    else:
        tile = Tile(128, 128, 8, 2) if split else Tile(128, 64, 8, 3)
    down, across = min(tile.down, _whole(queries)), min(tile.across, _whole(keys))
    return Tile(
        down,
        across,
        min(tile.num_warps, max(1, down * max(_whole(head), 64) // 1024)),
        tile.num_stages if keys > across else 1,
    )


def _batch(views: list[Any]) -> tuple[int, ...]:
    """The number of heads, and the sizes of the inner levels."""
    return math.prod(views[0].shape[:LEVELS]), *views[0].shape[1:LEVELS]


def _described(view: Array | None, axes: int) -> list[Any]:
    """An array and its first strides. Those of axes of size 1 are left 0, which divides by anything."""
    if view is None:
        return [None] * (1 + axes)
    return [
        view,
        *(
            hint(stride if size > 1 else 0)
            for size, stride in zip(view.shape[:axes], view.strides, strict=False)
        ),
    ]


def _split(array: Array, across: int) -> tuple[Array, Array]:
    """Tiles of `across` tokens, each as high and then low halves, and each tile's largest magnitude."""
    own, (tokens, head) = distinct(array), array.shape[-2:]
    tiles = -(-tokens // across)
    planes = empty((*own.shape[:-2], tiles, 2 * across * _whole(head)), k.f16, array.device)
    largest = empty((*own.shape[:-2], tiles, 1), k.f32, array.device)
    for source, target, tops in launches([own, planes, largest]):
        heads, *levels = _batch([source])
        arrays = (*_described(source, LEVELS + 1), *_described(target, LEVELS), *_described(tops, LEVELS))
        launch(
            _SPLIT, heads * tiles, *arrays,
            *levels, tokens, head=head, width=_whole(head), across=across, num_warps=4,
        )  # fmt: skip
    return tuple(broadcast("attention", x, (*array.shape[:-2], *x.shape[-2:])) for x in (planes, largest))  # type: ignore[return-value]


def attend(problem: Problem, scale: float, causal: bool) -> None:
    """The queries, keys and values have contiguous channels."""
    (count, head), (length, value_head) = problem.queries.shape[-2:], problem.values.shape[-2:]
    is_split = problem.out.dtype == k.f32
    tile = choose_tile(problem.out.device, count, length, max(head, value_head), is_split)
    blocks, tops = -(-count // tile.down), list[Array | None]([None, None])
    if is_split and blocks > REUSE:
        (keys, tops[0]), (values, tops[1]) = (
            _split(problem.keys, tile.across),
            _split(problem.values, tile.across),
        )
        problem = problem._replace(keys=keys, values=values)
    constants: dict[str, Any] = tile._asdict()
    for views in launches([*problem, *tops]):
        heads, *levels = _batch(views)
        axes = (LEVELS + 1,) * 4 + (LEVELS + 2,) + (LEVELS,) * 3
        launch(
            _ATTEND, heads * blocks, *(x for pair in zip(views, axes, strict=True) for x in _described(*pair)),
            *levels, count, length, abs(scale),
            head=head, width=_whole(head), value_head=value_head, value_width=_whole(value_head), causal=causal,
            additive=problem.mask is not None and problem.mask.dtype != k.bool_, is_split=is_split,
            sign=(scale > 0) - (scale < 0), single=length <= tile.across and tops[0] is None, **constants,
        )  # fmt: skip
