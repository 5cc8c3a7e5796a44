"""Implicit matrix multiplication on NVIDIA tensor cores.

float32 is scaled, each image and each filter by its own power of two, and split into two float16. An image
whose results are not finite, or so small that underflow in the split might show, is done again in float32.

Layers in a row hand their results on as the next one reads them, so only the first copies its input.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.array import Array, empty, launch
from tensight.backends import TritonKernel, hint
from tensight.ops.conv import tiled
from tensight.ops.conv.job import Job, is_interleaved
from tensight.ops.copy import contiguous, zero_counters
from tensight.ops.rounding import ceil_div, power_of_two, round_up

_PACK_WEIGHTS, _FIND_PEAKS, _STAGE, _MULTIPLY = (
    TritonKernel("tensight.ops.conv.tensor_triton", name)
    for name in ("pack_weights", "find_peaks", "stage", "multiply")
)
_PEAK_BLOCK, _STAGE_BLOCK = 16384, 4096
# A result that is passed on is scaled by a bound, which is the looser the longer its sums are; and the longer the
# next layer's, the less looseness they bear. Past this product of the two, trained networks come near to failing.
_MOST_PASSED_TERMS = 1200**2
_FIELDS = 4  # of an image's record, which opens with its verdict

Weighted = tuple[Job, Sequence[Array]]
Halves = tuple[Array, Array | None]


class Tile(NamedTuple):
    block: int
    """Pixels; when pooling, pairs of them, one above the other."""
    panel: int
    chunk: int
    num_warps: int = 4
    num_stages: int = 3


def _narrow_panel(outputs: int) -> int:
    return 16 if outputs <= 16 else 32 if outputs <= 32 else 64


def _padded(channels: int) -> int:
    """Whole chunks of channels, or a number of which a chunk holds several taps."""
    return round_up(channels, 32) if channels > 16 else power_of_two(channels)


def _halves(shape: tuple[int, ...], dtype: k.DType, like: Array) -> Halves:
    if dtype != k.f32:
        return empty(shape, dtype, like.device), None
    size = math.prod(shape)
    both = empty((2, round_up(size, 8)), k.f16, like.device)  # in one piece, a float32 image can reuse it
    return both[0].restrided(shape), both[1].restrided(shape)


def pack(weight: Array, dtype: k.DType, groups: int) -> tuple[Array, ...]:
    """The filters as (outputs, taps and channels); for float32 also their low halves, units and plain form."""
    outputs, channels, taps = len(weight) // groups, weight.shape[1], weight.shape[2] * weight.shape[3]
    rows, padded = round_up(outputs, _narrow_panel(outputs)), _padded(channels)
    depth = round_up(taps * padded, 16 if taps * padded <= 48 else 32)
    high, low = _halves((groups * rows, depth), dtype, weight)
    units = None if low is None else empty((2, groups * rows), k.f32, weight.device)
    launch(
        _PACK_WEIGHTS, groups * rows, high, low, units, contiguous(weight), outputs, rows, channels, padded, taps,
        depth, block=1024, num_warps=4, num_stages=1,
    )  # fmt: skip
    return (high,) if low is None or units is None else (high, low, units, *tiled.pack(weight, dtype, groups))


def _stage(job: Job, records: Array | None) -> Halves:
    """x as dense half-precision images, with their channels last and each group's padded."""
    x, dtype, padded = job.x, job.out.dtype, _padded(job.channels)
    images, channels, *_ = x.shape
    area, is_last = x.shape[2] * x.shape[3], is_interleaved(x) or channels == 1
    dense = contiguous(x.permuted((0, 2, 3, 1)) if is_last else x)
    if is_last and x.dtype == dtype != k.f32 and padded == job.channels and dense.alignment == 16:
        return dense, None
    if records is not None:
        programs = images * ceil_div(area * channels, _PEAK_BLOCK)
        launch(_FIND_PEAKS, programs, records, dense, hint(area * channels), block=_PEAK_BLOCK, num_warps=8)
    halves, chunk = _halves((images, area, job.groups, padded), dtype, x), min(64, padded & -padded)
    block, strides = _STAGE_BLOCK // chunk, (channels, 1) if is_last else (1, area)
    launch(
        _STAGE, images * ceil_div(area, block) * job.groups * (padded // chunk), *halves, records, dense,
        *map(hint, (area, job.groups, job.channels, padded, *strides)), block=block, chunk=chunk, num_warps=4,
    )  # fmt: skip
    return halves


def _tile(job: Job, depth: int) -> Tile:
    """As many sums as the registers hold, and float32 needs two for each; but fewer if the card would idle."""
    halved, side, panel = job.out.dtype == k.f32, job.ending.side, _narrow_panel(job.outputs)
    chunk = math.gcd(32 if halved else 64, depth, _padded(job.channels) if job.channels > 16 else 0)
    if job.out.size * side**2 < 128 * 64 * job.out.device.parallelism // 16:
        return Tile(64, panel, chunk)
    if round_up(job.outputs, panel) % 128 or (halved and side == 2):
        return Tile(128 // side, panel, chunk)
    return Tile(64 if halved else 128 // side, 128, chunk)


def _box(job: Job, tile: Tile) -> tuple[int, int, int]:
    """How many boxes cover the batch, and a box's rows and columns. What is left of a block spans images."""
    sizes = len(job.x), job.out.shape[2], job.sums[1]
    powers = [tile.block >> level for level in range(tile.block.bit_length())]
    boxes = [
        (math.prod(map(ceil_div, sizes, (tile.block // (down * across), down, across))), down, across)
        for across in powers
        for down in powers
        if down * across <= tile.block and job.ending.side <= across <= 32
    ]
    # Wide boxes come first, and a little waste is allowed, so that most images share one compiled kernel.
    return next(box for box in boxes if box[0] <= 1.07 * min(boxes)[0])


def _multiply(
    job: Job, x: Halves, weights: Sequence[Array], records: Sequence[Array | None], passed_on: bool
) -> Halves:
    """The result: `job.out`, or if it is `passed_on`, what `_stage` would make of that."""
    out, stencil, (high, low, units, *_) = job.out, job.stencil, (*weights, None, None)
    assert high is not None
    target: Halves = out, None
    stored, strides = job.outputs, out.strides
    if passed_on:
        stored = _padded(job.outputs)
        target = _halves((len(out), *out.shape[2:], stored), out.dtype, out)
        strides = target[0].permuted((0, 3, 1, 2)).strides
    tile = _tile(job, high.shape[1])
    blocks, down, across = _box(job, tile)
    launch(
        _MULTIPLY, blocks * len(high) // tile.panel, *target, *x, high, low, units, job.bias, *records, len(out),
        *job.x.shape[2:], out.shape[2], *map(hint, (out.shape[3], job.groups, job.outputs, stored)), job.top,
        job.left, *map(hint, strides),
        channels=_padded(job.channels), depth=high.shape[1], tall=stencil.size[0], wide=stencil.size[1],
        stride_y=stencil.stride[0], stride_x=stencil.stride[1], dilation_y=stencil.dilation[0],
        dilation_x=stencil.dilation[1], activation=job.ending.activation, side=job.ending.side, box_down=down,
        box_across=across, **tile._asdict(),
    )  # fmt: skip
    return target


def _run_row(jobs: Sequence[Weighted]) -> None:
    first, count = jobs[0][0], len(jobs) + 1
    records: list[Any] = [None] * count
    if first.out.dtype == k.f32:
        counters = zero_counters(count * len(first.x) * _FIELDS, first.x)
        records = [counters.restrided((count, len(first.x), _FIELDS))[number] for number in range(count)]
    x = _stage(first, records[0])
    for number, (job, weights) in enumerate(jobs):
        x = _multiply(job, x, weights, records[number : number + 2], number + 1 < len(jobs))
    if first.out.dtype == k.f32:
        for job, (*_, plain) in jobs:
            tiled.run(job, plain, records[-1][:, 0])


def _passes_on(job: Job, following: Job) -> bool:
    terms = math.prod(each.channels * each.stencil.taps for each in (job, following))
    return job.groups == following.groups == 1 and (job.out.dtype != k.f32 or terms <= _MOST_PASSED_TERMS)


def run_all(jobs: Sequence[Weighted]) -> None:
    """Jobs that each read the result of the one before. Only the last result is sure to be written."""
    first = 0
    for stop in range(1, len(jobs) + 1):
        if stop == len(jobs) or not _passes_on(jobs[stop - 1][0], jobs[stop][0]):
            _run_row(jobs[first:stop])
            first = stop
