"""Attention on NVIDIA's tensor cores: its tiles, and the launches."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.rounding import ceil_div, power_of_two, round_up
from tensight.algorithms.views import broadcast
from tensight.array import Array, empty, launch
from tensight.backends import Device, TritonKernel, hint
from tensight.ops.attention.problem import LEVELS, Problem, distinct, launches

_MODULE = "tensight.ops.attention.kernels.cuda_tensor_triton"
_ATTEND, _SPLIT = TritonKernel(_MODULE, "attend"), TritonKernel(_MODULE, "split_tiles")


class Tile(NamedTuple):
    down: int
    """Queries."""
    across: int
    """Keys."""
    num_warps: int
    num_stages: int


def _whole(size: int) -> int:
    return max(16, power_of_two(size))


def _width(head: int, queries: int, keys: int) -> int:
    """The least multiple of 16 that holds a head, and is the sum of at most two powers of two.

    Short sequences keep to one power. For a single float32 tile in two pieces, the assembler that comes with Triton 3.6
    (ptxas 12.8) loses the shared-memory address of the second piece's values on sm_90.
    """
    pieces = 2 if min(queries, keys) > 64 else 1
    return next(width for width in range(16, 257, 16) if width >= head and width.bit_count() <= pieces)


def choose_tile(device: Device, heads: int, queries: int, keys: int, head: int, split: bool) -> Tile:
    row_bytes = _width(head, queries, keys) * (4 if split else 2)
    # Hopper has 227 KiB of shared memory, and other cards 99 or more.
    row_bytes *= 1 if device.tensor_cores == 90 else 2
    if row_bytes > 512:
        tile = Tile(
            64 if row_bytes <= 1024 else 32, 32 if row_bytes <= 1024 else 16, 4, 2 if row_bytes <= 1024 else 1
        )
    elif row_bytes > 256:
        tile = Tile(64, 32 if split and keys > 64 and row_bytes > 320 else 64, 4, 2)
    elif 64 < keys < 512 and heads * queries >= 4 * device.parallelism:  # narrow tiles waste less on the last
        tile = Tile(128 if round_up(queries, 128) == round_up(queries, 64) else 64, 32, 4, 3)
    else:
        tile = Tile(64, 64, 4, 3)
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


def _described(views: list[Any], axes: tuple[int, ...]) -> Iterator[Any]:
    """Each array, and its strides along the batch and so many more axes.

    Those of axes of size 1 are left 0, which divides by anything.
    """
    for view, more in zip(views, axes, strict=True):
        yield view
        for axis in range(LEVELS + more):
            yield None if view is None else hint(view.strides[axis] if view.shape[axis] > 1 else 0)


def _split(keys: Array, values: Array, across: int, sizes: dict[str, int]) -> list[Array]:
    """For each tile of `across` tokens: the high and low halves of its keys and then of its values, and the
    largest magnitude of each.
    """
    batch, length = keys.shape[:-2], keys.shape[-2]
    keys, values = distinct(keys, values)
    tiles, halves = ceil_div(length, across), 2 * across * (sizes["width"] + sizes["value_width"])
    results = [
        empty((*keys.shape[:-2], tiles, n), dtype, keys.device) for n, dtype in ((halves, k.f16), (2, k.f32))
    ]
    for views in launches([keys, values, *results]):
        heads, *levels = _batch(views)
        launch(
            _SPLIT,
            heads * tiles,
            *_described(views, (1, 1, 0, 0)),
            *levels,
            length,
            across=across,
            num_warps=8 if halves > 1 << 14 else 4,
            **sizes,
        )
    return [broadcast("attention", x, (*batch, *x.shape[-2:])) for x in results]


def _is_worth_describing(array: Array, width: int) -> bool:
    """Whether Hopper should copy the tiles of some keys or values itself, which takes a while to set up."""
    length, itemsize = array.shape[-2], array.dtype.itemsize
    steps = (
        stride * itemsize for size, stride in zip(array.shape[:-1], array.strides, strict=False) if size > 1
    )
    is_aligned = math.gcd(16, array.alignment, *steps) == 16 and array.strides[-2] > 0
    return (
        array.device.tensor_cores == 90
        and itemsize == 2
        and width == 128
        and 512 <= length < 2**31
        and is_aligned
    )


def attend(problem: Problem, scale: float, causal: bool) -> None:
    """The queries, keys and values have contiguous channels."""
    (count, head), (length, value_head) = problem.queries.shape[-2:], problem.values.shape[-2:]
    is_split = problem.out.dtype == k.f32
    tile = choose_tile(
        problem.out.device, math.prod(problem.out.shape[:-2]), count, length, max(head, value_head), is_split
    )
    width, value_width = (_width(size, count, length) for size in (head, value_head))
    sizes = {"head": head, "width": width, "value_head": value_head, "value_width": value_width}
    blocks = ceil_div(count, tile.down)
    ahead = is_split and blocks > 1  # each tile is used several times, so it is split once, beforehand
    halves = _split(problem.keys, problem.values, tile.across, sizes) if ahead else [None, None]
    constants: dict[str, Any] = tile._asdict() | sizes
    constants["described"] = all(
        map(_is_worth_describing, (problem.keys, problem.values), (width, value_width))
    )
    for views in launches([*problem, *halves]):
        heads, *levels = _batch(views)
        launch(
            _ATTEND, heads * blocks, *_described(views, (1, 1, 1, 1, 2, 0, 0, 0)), *levels, count, length, abs(scale),
            causal=causal, additive=problem.mask is not None and problem.mask.dtype != k.bool_, is_split=is_split,
            sign=(scale > 0) - (scale < 0), single=length <= tile.across and not ahead, **constants,
        )  # fmt: skip
