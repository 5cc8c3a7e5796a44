"""Implicit matrix multiplication on NVIDIA tensor cores.

An input that cannot be read in place is first staged: copied, with its channels last and padded. Consecutive
layers are chained: each writes its result already staged for the next, so only the first copies its input.

float32 is scaled, each image and each filter by its own power of two, and split into a high and a low float16.
`gpu_tiled` then redoes in float32 any image that meets an infinity, or whose results are anywhere so small that
underflow in the split might show, as happens away from an outlier that set the scale. Under `precision("fast")` the
low halves are neither written nor read.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.copy import contiguous, zero_counters
from tensight.algorithms.rounding import ceil_div, power_of_two, round_up
from tensight.array import Array, empty, launch
from tensight.backends import Device, TritonKernel, hint, hints
from tensight.ops.conv.kernels import gpu_tiled
from tensight.ops.conv.problem import ConvProblem, as_one_row, is_interleaved, without_gaps
from tensight.ops.reduction.api import reduced

_PACK_WEIGHTS, _FIND_PEAKS, _STAGE, _CONVOLVE = (
    TritonKernel("tensight.ops.conv.kernels.cuda_tensor_triton", name)
    for name in ("pack_weights", "find_peaks", "stage_input", "tensor_conv")
)
_PEAK_BLOCK, _STAGE_BLOCK = 16384, 4096  # elements for each program
# A chained float32 result is scaled by a bound on its size. Longer sums loosen that bound, and longer sums in the next
# layer tolerate less looseness. Past this product of the two lengths, trained networks come close to the fallback.
_MOST_CHAINED_TERMS = 1200**2
_LARGE_SIDE = 96  # from here on, a box of 8 x 16 pixels wastes under a tenth of an average image
_LONG_SUM = 512  # channels
_FIELDS = 4  # int32 in an image's statistics, which cuda_tensor_triton.py describes; the first is its status

PackedProblem = tuple[ConvProblem, Sequence[Array]]
"""A layer and its packed weights."""
Halves = tuple[Array, Array | None]
"""The high and low float16 of a float32 array; or an array of another dtype, and None."""


class _ConvTile(NamedTuple):
    """A program's part of the matrix product. The fields are passed to the kernel by name."""

    block_m: int
    """Pixels; when pooling, pairs of them, one above the other."""
    block_n: int
    """Output channels: the width of a panel."""
    block_k: int
    """The terms that one step of the sum takes."""
    num_warps: int = 4
    num_stages: int = 3


def supports(device: Device, dtype: k.DType) -> bool:
    """Whether the device has tensor cores for a dtype. For float64, only the A100 and H100 class do."""
    return device.tensor_cores in (80, 90) if dtype == k.f64 else bool(device.tensor_cores)


def _narrow_panel(outputs: int, dtype: k.DType) -> int:
    """The narrowest panel that a tile may have, to which each group's filters are padded."""
    if dtype == k.f64 and outputs > 64 and round_up(outputs, 32) % 64:
        return 32  # float64 products are too slow to waste on padding
    return 16 if outputs <= 16 else 32 if outputs <= 32 else 64


def _padded_channels(channels: int) -> int:
    """A group's channels once staged: a multiple of 32, or a power of two, so that a step can take several taps."""
    return round_up(channels, 32) if channels > 16 else power_of_two(channels)


def _empty_halves(shape: tuple[int, ...], dtype: k.DType, like: Array) -> Halves:
    if dtype != k.f32:
        return empty(shape, dtype, like.device), None
    size = math.prod(shape)
    # One allocation, so that a float32 image of the same size can reuse its memory.
    both = empty((2, round_up(size, 8)), k.f16, like.device)
    return both[0].restrided(shape), both[1].restrided(shape)


def pack(weight: Array, dtype: k.DType, groups: int) -> tuple[Array, ...]:
    """The filters as a matrix of (outputs, taps * padded channels).

    For float32 that is their high halves. Their low halves follow, then their statistics, the maximum of each
    statistic, and last the fallback's weights.
    """
    outputs, channels, taps = weight.shape[0] // groups, weight.shape[1], weight.shape[2] * weight.shape[3]
    rows, padded = round_up(outputs, _narrow_panel(outputs, dtype)), _padded_channels(channels)
    depth = round_up(taps * padded, 16 if taps * padded <= 48 else 32)
    high, low = _empty_halves((groups * rows, depth), dtype, weight)
    filter_stats = None if low is None else empty((3, groups * rows), k.f32, weight.device)
    launch(
        _PACK_WEIGHTS, groups * rows, high, low, filter_stats, contiguous(weight), outputs, rows, channels,
        padded, taps, depth, block=1024, num_warps=4, num_stages=1,
    )  # fmt: skip
    if low is None or filter_stats is None:
        return (high,)
    max_stats = reduced("max", filter_stats, 1)
    return high, low, filter_stats, max_stats, *gpu_tiled.pack(weight, dtype, groups)


def _stride_hints(images: Array, strides: Sequence[int], width: int) -> list[int]:
    """Hint the `width` and `strides` of images only so far as it widens accesses, which takes all of them at once."""
    if strides[3] == 1 and not is_interleaved(images):
        return hints(images.dtype, width, *strides)
    return [width, *hints(images.dtype, *strides)]


def _unit_hints(strides: Sequence[int]) -> list[int]:
    """Hint only which stride is 1, which is enough for neighbouring threads to access neighbouring elements."""
    return [hint(1) if stride == 1 else stride for stride in strides]


def _input_boxes(
    x: Array, groups: int, padded: int, chunk: int, size: int
) -> tuple[int, list[int], dict[str, int]]:
    """Cover x with boxes of `size` elements, `chunk` channels deep: one for each program that reads it.

    Returns the number of boxes; x's height, width and strides; and a box's sides.
    """
    (images, _, height, width), strides = x.shape, x.strides
    if height == 1 or strides[2] == width * strides[3]:
        height, width, strides = 1, height * width, (*strides[:2], 0, strides[3])
    across = size // chunk
    while height > 1 and across > 16 and 4 * round_up(width, across) > 5 * width:
        across //= 2
    down = size // (chunk * across)
    count = images * ceil_div(height, down) * ceil_div(width, across) * groups * ceil_div(padded, chunk)
    sides = {"down": down, "across": across, "chunk": chunk}
    return count, [height, *_stride_hints(x, (strides[0] * (images > 1), *strides[1:]), width)], sides


def _find_peaks(x: Array, image_stats: Array) -> None:
    """Put each image's largest magnitude into its statistics."""
    if (x.permuted((0, 2, 3, 1)) if is_interleaved(x) else x).is_contiguous:
        x = x.restrided((x.shape[0], 1, 1, x.size // x.shape[0]))
    # A box takes several channels if they are interleaved, or if one would not fill it.
    chunk = power_of_two(x.shape[1])
    if is_interleaved(x):
        chunk = min(chunk, 64)
    elif chunk > 1:
        plane = power_of_two(x.shape[2]) * max(power_of_two(x.shape[3]), 16)
        chunk = min(chunk, max(_PEAK_BLOCK // plane, 1))
    count, (height, width, *strides), sides = _input_boxes(x, 1, x.shape[1], chunk, _PEAK_BLOCK)
    launch(
        _FIND_PEAKS, count, image_stats, x, height, width, hint(x.shape[1]), *strides, **sides, num_warps=8
    )


def _stage(problem: ConvProblem, image_stats: Array | None, is_fast: bool) -> Halves:
    """Copy x to dense images, with their channels last and each group's padded."""
    x, padded = problem.x, _padded_channels(problem.channels)
    if image_stats is not None:
        _find_peaks(x, image_stats)
    halves = _empty_halves((x.shape[0], *x.shape[2:], problem.groups, padded), problem.out.dtype, x)
    count, (height, width, *strides), sides = _input_boxes(
        x, problem.groups, padded, min(64, padded & -padded), _STAGE_BLOCK
    )
    launch(
        _STAGE, count, *halves, image_stats, x, height, width,
        *map(hint, (problem.groups, problem.channels, padded)), *strides, **sides, is_fast=is_fast, num_warps=4,
    )  # fmt: skip
    return halves


def _reads_in_place(problem: ConvProblem) -> bool:
    """Whether staging would gain less than it costs: x can be read as fast as it is, or is read only once."""
    x = problem.x
    if x.dtype != problem.out.dtype or x.dtype == k.f32:
        return False
    if not is_interleaved(x):
        # Loads from planes are not pipelined, so a small layer would wait for each step of a long sum.
        is_pointwise = problem.stencil.taps == 1 and (
            problem.channels < _LONG_SUM or _fills_waves(problem, 1)
        )
        return problem.stencil.stride[1] == 1 and (is_pointwise or x.dtype == k.f64)
    run = min(16 // x.dtype.itemsize, _padded_channels(problem.channels))
    is_aligned = x.alignment == 16 and not any(
        n % run for n in (problem.channels, x.strides[0], *x.strides[2:])
    )
    return is_aligned or problem.stencil.taps == 1 or x.dtype == k.f64


def _fills_waves(problem: ConvProblem, waves: int) -> bool:
    """Whether a layer has so many waves of tiles of 128 x 64 sums. A wave is two for each multiprocessor."""
    sums = problem.out.size * problem.epilogue.pool_size**2
    return sums >= waves * (128 * 64 * problem.out.device.parallelism // 16)


def _for_few_tiles(problem: ConvProblem, tile: _ConvTile) -> _ConvTile:
    """With a multiprocessor for each tile, the time goes on waiting for each step of the sum.

    So tiles get narrower, until all multiprocessors have one. Their steps get as long as Hopper's shared memory allows.
    """
    sums, room = problem.out.size, problem.out.device.parallelism // 32 * 64
    if sums > room * 64 or problem.outputs % tile.block_n or problem.epilogue.pool:
        return tile
    block_n = min(tile.block_n, 16 if sums <= room * 16 else 32 if sums <= room * 32 else 64)
    is_deep = _padded_channels(problem.channels) % 128 == 0
    return _ConvTile(64, block_n, 128 if is_deep else tile.block_k, 4, 4)


def _choose_tile(problem: ConvProblem, depth: int, is_fast: bool) -> _ConvTile:
    """As many sums as the registers hold, where float32 needs two for each; but fewer if the GPU would idle."""
    is_split = problem.out.dtype == k.f32 and not is_fast
    pool_size = problem.epilogue.pool_size
    block_n = _narrow_panel(problem.outputs, problem.out.dtype)
    block_k = symbolic.gcd(
        32 if is_split else 64, depth, _padded_channels(problem.channels) if problem.channels > 16 else 0
    )
    if problem.out.dtype == k.f64:
        return _ConvTile((64 if block_n > 32 else 128) // pool_size, block_n, 16)
    if not _fills_waves(problem, 1):
        tile = _ConvTile(64, block_n, block_k)
        return tile if is_split or problem.out.device.tensor_cores != 90 else _for_few_tiles(problem, tile)
    if round_up(problem.outputs, block_n) % 128 or (is_split and pool_size == 2):
        is_heavy = problem.outputs > 128 and problem.stencil.taps > 1 and _fills_waves(problem, 4)
        if is_heavy and not is_split and (pool_size, block_k) == (1, 32):
            return _ConvTile(256, block_n, block_k, 8, 4)  # more pixels share each load of the weights
        return _ConvTile(128 // pool_size, block_n, block_k)
    return _ConvTile(64 if is_split else 128 // pool_size, 128, block_k)


def _box_count(sizes: Sequence[int], pixels: int, down: int, across: int) -> int:
    count: int = math.prod(map(ceil_div, sizes, (pixels // (down * across), down, across)))
    return count


@cache
def _boxes(pixels: int, narrowest: int, is_row: bool) -> list[tuple[int, int]]:
    """The rows and columns that a tile's box may have, the widest first. They are few, since each is compiled."""
    if is_row:
        return [(1, pixels >> level) for level in range(pixels.bit_length()) if pixels >> level >= narrowest]
    sides = [(pixels // 16, 16), (8, 8), (1, 8), (4, 4), (2, 2), (1, 1)]
    return [(down, across) for down, across in sides if across >= narrowest and down * across <= pixels]


@lru_cache(4096)
def _first_good_box(sizes: tuple[int, ...], pixels: int, narrowest: int, is_row: bool) -> int:
    """An index into `_boxes`. A little waste is allowed, so that most images share one compiled kernel."""
    counts = [_box_count(sizes, pixels, *box) for box in _boxes(pixels, narrowest, is_row)]
    most = 1.07 * min(counts)
    return next(number for number, count in enumerate(counts) if count <= most)


def _choose_box(problem: ConvProblem, tile: _ConvTile) -> tuple[int, int, int]:
    """Arrange a tile's pixels as a box. Returns how many boxes cover the batch, and a box's rows and columns.

    If the tile has more pixels than the box, it takes the same box of several images. Only small images get a
    search: the others waste little on their edges whatever the box.
    """
    _, height, width = sizes = problem.x.shape[0], problem.out.shape[2], problem.unpooled_size[1]
    pixels = tile.block_m
    if height == 1 and width >= 15 * pixels:
        down, across = 1, pixels
    elif width >= _LARGE_SIDE and height * problem.epilogue.pool_size >= _LARGE_SIDE:
        across = 32 if width >= 4 * _LARGE_SIDE else 16
        down = pixels // across
    else:
        limits = pixels, problem.epilogue.pool_size, height == 1
        down, across = _boxes(*limits)[symbolic.computed(_first_good_box, sizes, *limits)]
    return _box_count(sizes, pixels, down, across), down, across


def _convolve(
    problem: ConvProblem,
    x: Halves | None,
    weights: Sequence[Array],
    image_stats: Sequence[Array | None],
    is_chained: bool,
    is_fast: bool,
) -> Halves:
    """Run one layer on a staged `x`, or without one on `problem.x` in place.

    Returns `problem.out`; or if `is_chained`, leaves that unwritten and returns the result as `_stage` would
    make it. `image_stats` are the statistics of the input and of the result.
    """
    out, stencil = problem.out, problem.stencil
    high, low, filter_stats, max_stats, *_ = *weights, None, None, None
    assert high is not None
    target: Halves = out, None
    stored_outputs, written = problem.outputs, out
    if is_chained:
        stored_outputs = _padded_channels(problem.outputs)
        target = _empty_halves((out.shape[0], *out.shape[2:], stored_outputs), out.dtype, out)
        written = target[0].permuted((0, 3, 1, 2))
    # A small layer with a long sum spends its time waiting on the sum's steps, and gains nothing from wide stores.
    if is_interleaved(written) or stencil.taps == 1 or _fills_waves(problem, 1):
        width, *strides = _stride_hints(written, written.strides, out.shape[3])
    else:
        width, strides = out.shape[3], _unit_hints(written.strides)
    in_place: Sequence[int | None] = [None] * 5
    if x is None and is_interleaved(problem.x):
        in_place = hints(problem.x.dtype, problem.channels, *problem.x.strides)
    elif x is None:  # the padding is known only at run time, so no load along a row is known to be aligned
        in_place = hint(problem.channels), *_unit_hints(problem.x.strides)
    tile = _choose_tile(problem, high.shape[1], is_fast)
    blocks, down, across = _choose_box(problem, tile)
    launch(
        _CONVOLVE, blocks * high.shape[0] // tile.block_n, *target, *(x or (problem.x, None)), high, low,
        filter_stats, max_stats, problem.bias, problem.residual, *image_stats, out.shape[0], *problem.x.shape[2:],
        out.shape[2], width, *map(hint, (problem.groups, problem.outputs, stored_outputs)),
        problem.top, problem.left, *strides, *in_place,
        channels=_padded_channels(problem.channels), depth=high.shape[1], filter_height=stencil.size[0],
        filter_width=stencil.size[1], stride_y=stencil.stride[0], stride_x=stencil.stride[1],
        dilation_y=stencil.dilation[0], dilation_x=stencil.dilation[1],
        activation=problem.epilogue.activation, pool_size=problem.epilogue.pool_size, box_down=down,
        box_across=across, last_activation=problem.epilogue.last_activation, is_fast=is_fast, **tile._asdict(),
    )  # fmt: skip
    return target


def _run_chain(layers: Sequence[PackedProblem], is_fast: bool) -> None:
    """Run chained layers. For float32, the fallback then redoes every layer for any image that failed in one."""
    layers = [(without_gaps(layers[0][0]), layers[0][1]), *layers[1:]]
    layers = [(as_one_row(problem), weights) for problem, weights in layers]
    first, count = layers[0][0], len(layers) + 1
    image_stats: list[Any] = [None] * count
    if first.out.dtype == k.f32:
        counters = zero_counters(count * first.x.shape[0] * _FIELDS, first.x)
        image_stats = [
            counters.restrided((count, first.x.shape[0], _FIELDS))[number] for number in range(count)
        ]
    x = None if _reads_in_place(first) else _stage(first, image_stats[0], is_fast)
    for number, (problem, weights) in enumerate(layers):
        x = _convolve(
            problem, x, weights, image_stats[number : number + 2], number + 1 < len(layers), is_fast
        )
    if first.out.dtype == k.f32:
        for problem, (*_, fallback_weights) in layers:
            gpu_tiled.run(problem, fallback_weights, image_stats[-1][:, 0])


def _can_chain(problem: ConvProblem, following: ConvProblem) -> bool:
    """Whether a layer can write its result staged for the `following` one."""
    terms = math.prod(each.channels * each.stencil.taps for each in (problem, following))
    is_plain = problem.groups == following.groups == 1 and problem.residual is None
    dtype = problem.out.dtype
    return is_plain and dtype == following.out.dtype and (dtype != k.f32 or terms <= _MOST_CHAINED_TERMS)


def run_layers(layers: Sequence[PackedProblem], is_fast: bool) -> None:
    """Run layers that each read the result of the one before. Only the last result is sure to be written."""
    first = 0
    for stop in range(1, len(layers) + 1):
        if stop == len(layers) or not _can_chain(layers[stop - 1][0], layers[stop][0]):
            _run_chain(layers[first:stop], is_fast)
            first = stop
