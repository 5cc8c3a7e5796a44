"""Convolution of float32 on NVIDIA's tensor cores, in one launch that reads its input in place.

float32 is multiplied as TF32, which has its range and so needs no scale, no staging and no fallback: in three products
if it is to be exact, and otherwise in one. Those run at half the rate of `cuda_tensor`'s, so this method is for layers
that wait on memory or on launches. All sizes are run-time arguments, so a network's layers share a few kernels.
Only a 1x1 layer may have its channels first.
"""

from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.copy import contiguous_as
from tensight.algorithms.rounding import ceil_div, power_of_two, round_up
from tensight.array import Array, empty, launch
from tensight.backends import Device, TritonKernel, hint, hints
from tensight.ops.conv.problem import ConvProblem, is_interleaved, with_interleaved_input

_SPLIT, _CONVOLVE = (
    TritonKernel("tensight.ops.conv.kernels.cuda_in_place_triton", name)
    for name in ("split_weights", "conv_in_place")
)
_SPLIT_BLOCK = 1024


class InPlaceTile(NamedTuple):
    """A program's pixels and outputs, the channels that it takes at a time, and Triton's options."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int


def pack(weight: Array, dtype: k.DType, groups: int, is_fast: bool = False) -> tuple[Array, ...]:
    """The filters' high parts as (outputs, taps, channels), and then their low parts unless it `is_fast`."""
    matrix = contiguous_as(weight.permuted((0, 2, 3, 1)), dtype)
    parts = [empty(matrix.shape, dtype, matrix.device) for _ in range(1 if is_fast else 2)]
    low = None if is_fast else parts[1]
    launch(
        _SPLIT, ceil_div(matrix.size, _SPLIT_BLOCK), parts[0], low, matrix, matrix.size, block=_SPLIT_BLOCK
    )
    return tuple(parts)


def has_few_sums(device: Device, pixels: int, outputs: int) -> bool:
    """Whether a layer is too small to fill the device, so that its time goes on waiting for each step of the sum."""
    programs: int = ceil_div(pixels, 64) * ceil_div(outputs, 16)
    return programs <= 3 * device.parallelism // 32


def choose_tile(problem: ConvProblem, is_split: bool) -> InPlaceTile:
    """Small layers get small tiles with long steps, and large ones as many sums as the registers hold."""
    outputs, channels, device = problem.outputs, problem.channels, problem.out.device
    pixels, multiprocessors = problem.out.size // outputs, device.parallelism // 32
    if ceil_div(pixels, 16) * ceil_div(outputs, 32) <= multiprocessors:
        tile = InPlaceTile(16, 32, 128, 4, 3)
    elif has_few_sums(device, pixels, outputs):
        tile = InPlaceTile(64, 16, 64, 4, 4) if is_split else InPlaceTile(32, 32, 128, 4, 4)
    elif channels <= 16 or (outputs <= 32 and channels < 128):
        tile = InPlaceTile(64, 32, 16, 4, 2)
    elif outputs <= 32 or (ceil_div(pixels, 128) * ceil_div(outputs, 64) < multiprocessors and channels > 64):
        tile = InPlaceTile(64, 32, 64, 4, 4)
    elif round_up(outputs, 64) % 128 == 0 and is_split and not is_interleaved(problem.out):
        # Planes are slower to read into registers, so that is done less often.
        tile = InPlaceTile(128, 128, 32, 8, 3)
    elif round_up(outputs, 64) % 128 == 0 and (not is_split or channels <= 128):
        tile = InPlaceTile(64, 128, 32, 4, 3)
    else:
        tile = InPlaceTile(128, 64, 32, 8 if is_split else 4, 3)
    if device.tensor_cores != 90:  # other cards may have only 99 KiB of shared memory
        tile = tile._replace(num_stages=min(tile.num_stages, 2 if tile.block_k > 64 else 3))
    return tile._replace(block_k=min(tile.block_k, power_of_two(channels)))


def run(problem: ConvProblem, weights: Array, low: Array | None = None) -> None:
    """The result is contiguous, in either layout."""
    out, (size, stride, dilation) = problem.out, problem.stencil
    pixels, tile = out.size // problem.outputs, choose_tile(problem, low is not None)
    is_unpadded = (problem.top, problem.left) == (0, 0) and problem.x.shape[2:] == out.shape[2:]
    is_product, is_planar = (size, stride) == ((1, 1), (1, 1)) and is_unpadded, not is_interleaved(out)
    x = contiguous_as(problem.x, out.dtype) if is_planar else with_interleaved_input(problem).x
    images, rest = 1, list[Any]([None] * 15)
    if is_planar:
        images, (pixels,), rest[0] = out.shape[0], hints(x.dtype, out.shape[2] * out.shape[3]), hint(1)
        (channels,), x_column = hints(x.dtype, problem.channels), 0
    elif is_product and x.permuted((0, 2, 3, 1)).is_contiguous:
        channels, x_column = hints(x.dtype, problem.channels, problem.channels)
    else:
        steps = (x.strides[axis] * (x.shape[axis] > 1) for axis in (3, 2, 0))
        channels, x_column, *outer_strides = hints(x.dtype, problem.channels, *steps)
        rest = [None, *outer_strides, *out.shape[2:], *x.shape[2:], problem.stencil.taps, size[1], *stride]
        rest += [*dilation, problem.top, problem.left]
    programs = images * ceil_div(pixels, tile.block_m) * ceil_div(problem.outputs, tile.block_n)
    constants: dict[str, Any] = tile._asdict()
    launch(
        _CONVOLVE, programs, out, x, weights, low, problem.bias, problem.residual, pixels, channels,
        hints(out.dtype, problem.outputs)[0], x_column, *rest,
        activation=problem.epilogue.activation, last_activation=problem.epilogue.last_activation, **constants,
    )  # fmt: skip
