"""Implicit matrix multiplication on NVIDIA tensor cores.

float32 is scaled, each image and each filter by its own power of two, and split into two float16. An image
whose results are not finite, or so small that underflow in the split might show, is done again in float32.
"""

import math
from typing import NamedTuple

from tensight import kernel as k
from tensight.array import Array, empty, launch
from tensight.backends import TritonKernel, hint
from tensight.ops.conv import tiled
from tensight.ops.conv.job import Job, is_interleaved
from tensight.ops.copy import contiguous, zero_counters
from tensight.ops.rounding import ceil_div, round_up

_PACK_WEIGHTS, _FIND_PEAKS, _STAGE, _MULTIPLY = (
    TritonKernel("tensight.ops.conv.tensor_triton", name)
    for name in ("pack_weights", "find_peaks", "stage", "multiply")
)
_PEAK_BLOCK, _STAGE_BLOCK = 16384, 4096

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


def _halves(shape: tuple[int, ...], dtype: k.DType, like: Array) -> Halves:
    if dtype != k.f32:
        return empty(shape, dtype, like.device), None
    return empty(shape, k.f16, like.device), empty(shape, k.f16, like.device)


def pack(weight: Array, dtype: k.DType, groups: int) -> tuple[Array, ...]:
    """The filters as (outputs, taps, channels); for float32 also their low halves, units and plain form."""
    outputs, channels, taps = len(weight) // groups, weight.shape[1], weight.shape[2] * weight.shape[3]
    rows, padded = round_up(outputs, _narrow_panel(outputs)), round_up(channels, 16 if channels <= 16 else 32)
    high, low = _halves((groups * rows, taps, padded), dtype, weight)
    units = None if low is None else empty((groups * rows,), k.f32, weight.device)
    launch(
        _PACK_WEIGHTS, groups * rows, high, low, units, contiguous(weight), outputs, rows, channels, padded, taps,
        block=1024, num_warps=4, num_stages=1,
    )  # fmt: skip
    return (high,) if low is None or units is None else (high, low, units, *tiled.pack(weight, dtype, groups))


def _stage(job: Job, padded: int, peaks: Array | None) -> Halves:
    """x as dense half-precision images with their channels last, and a whole number of chunks to a group."""
    x, dtype = job.x, job.out.dtype
    images, channels, *_ = x.shape
    area = x.shape[2] * x.shape[3]
    last = x.restrided((images, *x.shape[2:], channels), (x.strides[0], *x.strides[2:], x.strides[1]))
    dense = contiguous(last if is_interleaved(x) else x)
    if is_interleaved(x) and x.dtype == dtype != k.f32 and padded == job.channels and dense.alignment == 16:
        return dense, None
    if peaks is not None:
        programs = images * ceil_div(area * channels, _PEAK_BLOCK)
        launch(_FIND_PEAKS, programs, peaks, dense, hint(area * channels), block=_PEAK_BLOCK, num_warps=8)
    halves, chunk = _halves((images, area, job.groups, padded), dtype, x), min(64, padded & -padded)
    block, strides = _STAGE_BLOCK // chunk, (channels, 1) if is_interleaved(x) else (1, area)
    launch(
        _STAGE, images * ceil_div(area, block) * job.groups * (padded // chunk), *halves, peaks, dense,
        *map(hint, (area, job.groups, job.channels, padded, *strides)), block=block, chunk=chunk, num_warps=4,
    )  # fmt: skip
    return halves


def _tile(job: Job, channels: int) -> Tile:
    """As many sums as the registers hold, and float32 needs two for each; but fewer if the card would idle."""
    halved, side, panel = job.out.dtype == k.f32, job.ending.side, _narrow_panel(job.outputs)
    chunk = min(32 if halved else 64, channels & -channels)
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


def run(
    job: Job, high: Array, low: Array | None = None, units: Array | None = None, plain: Array | None = None
) -> None:
    x, out, stencil, side = job.x, job.out, job.stencil, job.ending.side
    channels = high.shape[2]
    peaks = verdicts = None
    if low is not None:
        records = zero_counters(2 * round_up(len(x), 4), x)
        peaks, verdicts = records[: len(x)], records[len(records) // 2 :]
    tile = _tile(job, channels)
    blocks, down, across = _box(job, tile)
    launch(
        _MULTIPLY, blocks * len(high) // tile.panel, out, *_stage(job, channels, peaks), high, low, units, job.bias,
        peaks, verdicts, len(x), *x.shape[2:], out.shape[2], *map(hint, (out.shape[3], job.groups, job.outputs)),
        job.top, job.left, *map(hint, out.strides),
        channels=channels, tall=stencil.size[0], wide=stencil.size[1], stride_y=stencil.stride[0],
        stride_x=stencil.stride[1], dilation_y=stencil.dilation[0], dilation_x=stencil.dilation[1],
        activation=job.ending.activation, side=side, box_down=down, box_across=across, **tile._asdict(),
    )  # fmt: skip
    if plain is not None:
        tiled.run(job, plain, verdicts)
