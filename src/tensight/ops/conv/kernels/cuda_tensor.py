"""Implicit matrix multiplication on NVIDIA tensor cores.

float32 is scaled, each image and each filter by its own power of two, and split into two float16. An image
whose results are not finite, or anywhere so small that underflow in the split might show, as happens away from
an outlier that set the scale, is done again in float32.

Layers in a row hand their results on as the next one reads them, so only the first copies its input.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.copy import contiguous, zero_counters
from tensight.algorithms.rounding import ceil_div, power_of_two, round_up
from tensight.array import Array, empty, launch
from tensight.backends import Device, TritonKernel, hint
from tensight.ops.conv.kernels import gpu_tiled
from tensight.ops.conv.problem import ConvProblem, as_one_row, is_interleaved, without_gaps

_PACK_WEIGHTS, _FIND_PEAKS, _STAGE, _MULTIPLY = (
    TritonKernel("tensight.ops.conv.kernels.cuda_tensor_triton", name)
    for name in ("pack_weights", "find_peaks", "stage", "multiply")
)
_PEAK_BLOCK, _STAGE_BLOCK = 16384, 4096
# A result that is passed on is scaled by a bound, which is the looser the longer its sums are; and the longer the
# next layer's, the less looseness they bear. Past this product of the two, trained networks come near to failing.
_MOST_PASSED_TERMS = 1200**2
# So that three float32 programs share an H100's multiprocessor. The seldom-run check for outliers would take more.
_MOST_REGISTERS = 168
_FIELDS = 4  # of an image's record, which opens with its verdict

Weighted = tuple[ConvProblem, Sequence[Array]]
Halves = tuple[Array, Array | None]


class Tile(NamedTuple):
    block: int
    """Pixels; when pooling, pairs of them, one above the other."""
    panel: int
    chunk: int
    num_warps: int = 4
    num_stages: int = 3


def takes(device: Device, dtype: k.DType) -> bool:
    """Of the cards that Triton serves, only the A100 and the H100 have tensor cores for float64."""
    return device.tensor_cores in (80, 90) if dtype == k.f64 else bool(device.tensor_cores)


def _narrow_panel(outputs: int, dtype: k.DType) -> int:
    if dtype == k.f64 and outputs > 64 and round_up(outputs, 32) % 64:
        return 32  # its products are too slow to waste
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
    rows, padded = round_up(outputs, _narrow_panel(outputs, dtype)), _padded(channels)
    depth = round_up(taps * padded, 16 if taps * padded <= 48 else 32)
    high, low = _halves((groups * rows, depth), dtype, weight)
    units = None if low is None else empty((3, groups * rows), k.f32, weight.device)
    launch(
        _PACK_WEIGHTS, groups * rows, high, low, units, contiguous(weight), outputs, rows, channels, padded, taps,
        depth, block=1024, num_warps=4, num_stages=1,
    )  # fmt: skip
    return (
        (high,)
        if low is None or units is None
        else (high, low, units, *gpu_tiled.pack(weight, dtype, groups))
    )


def _boxes(
    x: Array, groups: int, padded: int, chunk: int, size: int
) -> tuple[int, list[int], dict[str, int]]:
    """How many boxes of `size` elements cover x; its height, width and strides; and a box's sides."""
    (images, _, height, width), strides = x.shape, x.strides
    if height == 1 or strides[2] == width * strides[3]:
        height, width, strides = 1, height * width, (*strides[:2], 0, strides[3])
    across = size // chunk
    while height > 1 and across > 16 and round_up(width, across) > 1.25 * width:
        across //= 2
    down = size // (chunk * across)
    count = images * ceil_div(height, down) * ceil_div(width, across) * groups * ceil_div(padded, chunk)
    sides = {"down": down, "across": across, "chunk": chunk}
    return count, [height, *map(hint, (width, strides[0] * (images > 1), *strides[1:]))], sides


def _find_peaks(x: Array, records: Array) -> None:
    if (x.permuted((0, 2, 3, 1)) if is_interleaved(x) else x).is_contiguous:
        x = x.restrided((len(x), 1, 1, x.size // len(x)))
    chunk = min(64, power_of_two(x.shape[1])) if is_interleaved(x) else 1
    count, (height, width, *strides), sides = _boxes(x, 1, x.shape[1], chunk, _PEAK_BLOCK)
    launch(_FIND_PEAKS, count, records, x, height, width, hint(x.shape[1]), *strides, **sides, num_warps=8)


def _stage(job: ConvProblem, records: Array | None) -> Halves:
    """x as dense images, with their channels last and each group's padded."""
    x, padded = job.x, _padded(job.channels)
    if records is not None:
        _find_peaks(x, records)
    halves = _halves((len(x), *x.shape[2:], job.groups, padded), job.out.dtype, x)
    count, (height, width, *strides), sides = _boxes(
        x, job.groups, padded, min(64, padded & -padded), _STAGE_BLOCK
    )
    launch(
        _STAGE, count, *halves, records, x, height, width, *map(hint, (job.groups, job.channels, padded)),
        *strides, **sides, num_warps=4,
    )  # fmt: skip
    return halves


def _reads_in_place(job: ConvProblem) -> bool:
    """Whether staging would gain less than it costs: x can be read as fast as it is, or is read only once."""
    x = job.x
    if x.dtype != job.out.dtype or x.dtype == k.f32:
        return False
    if not is_interleaved(x):
        return job.stencil.stride[1] == 1 and (job.stencil.taps == 1 or x.dtype == k.f64)
    run = min(16 // x.dtype.itemsize, _padded(job.channels))
    is_aligned = x.alignment == 16 and not any(n % run for n in (job.channels, x.strides[0], *x.strides[2:]))
    return is_aligned or job.stencil.taps == 1 or x.dtype == k.f64


def _tile(job: ConvProblem, depth: int) -> Tile:
    """As many sums as the registers hold, and float32 needs two for each; but fewer if the card would idle."""
    halved, side, panel = job.out.dtype == k.f32, job.epilogue.side, _narrow_panel(job.outputs, job.out.dtype)
    chunk = math.gcd(32 if halved else 64, depth, _padded(job.channels) if job.channels > 16 else 0)
    if job.out.dtype == k.f64:
        return Tile((64 if panel > 32 else 128) // side, panel, 16)
    waves = job.out.size * side**2 / (128 * 64 * job.out.device.parallelism // 16)
    if waves < 1:
        return Tile(64, panel, chunk)
    if round_up(job.outputs, panel) % 128 or (halved and side == 2):
        is_heavy = job.outputs > 128 and job.stencil.taps > 1 and waves >= 4
        if is_heavy and not halved and (side, chunk) == (1, 32):
            return Tile(256, panel, chunk, 8, 4)  # more pixels share each load of the weights
        return Tile(128 // side, panel, chunk)
    return Tile(64 if halved else 128 // side, 128, chunk)


def _box(job: ConvProblem, tile: Tile) -> tuple[int, int, int]:
    """How many boxes cover the batch, and a box's rows and columns. What is left of a block spans images."""
    sizes = len(job.x), job.out.shape[2], job.sums[1]
    powers = [tile.block >> level for level in range(tile.block.bit_length())]
    boxes = [
        (math.prod(map(ceil_div, sizes, (tile.block // (down * across), down, across))), down, across)
        for across in powers
        for down in powers
        if down * across <= tile.block and job.epilogue.side <= across <= (32 if sizes[1] > 1 else tile.block)
    ]
    # Wide boxes come first, and a little waste is allowed, so that most images share one compiled kernel.
    return next(box for box in boxes if box[0] <= 1.07 * min(boxes)[0])


def _multiply(
    job: ConvProblem,
    x: Halves | None,
    weights: Sequence[Array],
    records: Sequence[Array | None],
    passed_on: bool,
) -> Halves:
    """The result: `job.out`, or if it is `passed_on`, what `_stage` would make of that.

    Without a staged `x`, it reads `job.x`.
    """
    out, stencil, (high, low, units, *_) = job.out, job.stencil, (*weights, None, None)
    assert high is not None
    target: Halves = out, None
    stored, strides = job.outputs, out.strides
    if passed_on:
        stored = _padded(job.outputs)
        target = _halves((len(out), *out.shape[2:], stored), out.dtype, out)
        strides = target[0].permuted((0, 3, 1, 2)).strides
    in_place = [None] * 5 if x else map(hint, (job.channels, *job.x.strides))
    tile = _tile(job, high.shape[1])
    blocks, down, across = _box(job, tile)
    is_limited = units is not None and out.device.tensor_cores == 90
    limit: dict[str, int] = {"maxnreg": _MOST_REGISTERS} if is_limited else {}
    launch(
        _MULTIPLY, blocks * len(high) // tile.panel, *target, *(x or (job.x, None)), high, low, units, job.bias,
        job.residual, *records, len(out), *job.x.shape[2:], out.shape[2],
        *map(hint, (out.shape[3], job.groups, job.outputs)), hint(stored), job.top, job.left,
        *map(hint, strides), *in_place,
        channels=_padded(job.channels), depth=high.shape[1], tall=stencil.size[0], wide=stencil.size[1],
        stride_y=stencil.stride[0], stride_x=stencil.stride[1], dilation_y=stencil.dilation[0],
        dilation_x=stencil.dilation[1], activation=job.epilogue.activation, side=job.epilogue.side, box_down=down,
        box_across=across, last_activation=job.epilogue.last_activation, **tile._asdict(), **limit,
    )  # fmt: skip
    return target


def _run_row(jobs: Sequence[Weighted]) -> None:
    first, count = without_gaps(jobs[0][0]), len(jobs) + 1
    jobs = [(as_one_row(first) if len(jobs) == 1 else first, jobs[0][1]), *jobs[1:]]
    records: list[Any] = [None] * count
    if first.out.dtype == k.f32:
        counters = zero_counters(count * len(first.x) * _FIELDS, first.x)
        records = [counters.restrided((count, len(first.x), _FIELDS))[number] for number in range(count)]
    x = None if _reads_in_place(first) else _stage(first, records[0])
    for number, (job, weights) in enumerate(jobs):
        x = _multiply(job, x, weights, records[number : number + 2], number + 1 < len(jobs))
    if first.out.dtype == k.f32:
        for job, (*_, plain) in jobs:
            gpu_tiled.run(job, plain, records[-1][:, 0])


def _passes_on(job: ConvProblem, following: ConvProblem) -> bool:
    terms = math.prod(each.channels * each.stencil.taps for each in (job, following))
    is_plain = job.groups == following.groups == 1 and job.residual is None
    return is_plain and (job.out.dtype != k.f32 or terms <= _MOST_PASSED_TERMS)


def run_all(jobs: Sequence[Weighted]) -> None:
    """Jobs that each read the result of the one before. Only the last result is sure to be written."""
    first = 0
    for stop in range(1, len(jobs) + 1):
        if stop == len(jobs) or not _passes_on(jobs[stop - 1][0], jobs[stop][0]):
            _run_row(jobs[first:stop])
            first = stop
