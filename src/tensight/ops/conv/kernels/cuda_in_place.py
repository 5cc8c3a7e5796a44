"""Convolution of float32 on NVIDIA's tensor cores, by a kernel that reads its input in place.

float32 is multiplied as TF32, which has its range and so needs no scale, no staging and no fallback: in three products
if it is to be exact, and otherwise in one. Those run at half the rate of `cuda_tensor`'s, so this method is for layers
that wait on memory or on launches. All sizes are run-time arguments, so a network's layers share a few kernels.
Only a 1x1 layer may have its channels first.

The kernel splits the weights as it reads them. Splitting them beforehand would double a model's memory, and gain only
some 7% on large layers.
"""

from typing import Any, NamedTuple

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.copy import contiguous_as
from tensight.algorithms.rounding import ceil_div, power_of_two, round_up
from tensight.array import Array, empty, launch
from tensight.backends import Device, TritonKernel, hints
from tensight.ops.conv.problem import (
    ConvEpilogue,
    ConvProblem,
    StridedImages,
    is_interleaved,
    with_interleaved_input,
)

_ROUND, _CONVOLVE = (
    TritonKernel("tensight.ops.conv.kernels.cuda_in_place_triton", name)
    for name in ("round_weights", "conv_in_place")
)
_ROUND_BLOCK = 1024
_MOST_SHARES = 8


class InPlaceTile(NamedTuple):
    """A program's pixels and outputs, the channels that it takes at a time, and Triton's options."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int


def pack(weight: Array, dtype: k.DType, groups: int, is_fast: bool = False) -> tuple[Array, ...]:
    """The filters as (outputs, taps, channels), rounded to TF32 if it `is_fast`."""
    matrix = contiguous_as(weight.permuted((0, 2, 3, 1)), dtype)
    if not is_fast:
        return (matrix,)
    rounded = empty(matrix.shape, dtype, matrix.device)
    launch(_ROUND, ceil_div(matrix.size, _ROUND_BLOCK), rounded, matrix, matrix.size, block=_ROUND_BLOCK)
    return (rounded,)


def has_few_sums(device: Device, pixels: int, outputs: int) -> bool:
    """Whether a layer is too small to fill the device, so that its time goes on waiting for each step of the sum."""
    programs: int = ceil_div(pixels, 64) * ceil_div(outputs, 16)
    return programs <= 3 * device.parallelism // 32


def _most_shares(problem: ConvProblem, is_fast: bool) -> int:
    """How many programs may share one sum. A short one would not repay the launch that adds up their results."""
    terms, (least, each) = problem.channels * problem.stencil.taps, (640, 128) if is_fast else (384, 96)
    return min(terms // each, _MOST_SHARES) if terms >= least and is_interleaved(problem.out) else 1


def choose_tile(problem: ConvProblem, is_fast: bool) -> InPlaceTile:
    """The largest tile that leaves every multiprocessor several programs, and has few spare outputs."""
    outputs, channels, device = problem.outputs, problem.channels, problem.out.device
    squares = ceil_div(problem.out.size // outputs, 64) * ceil_div(outputs, 64)
    wanted = device.parallelism // 32 * (3 if is_fast else 6)
    is_planar = not is_interleaved(problem.out)
    if channels <= 16:
        tile = InPlaceTile(64, 32, 16, 4, 2)
    elif is_planar and outputs <= 96 and round_up(outputs, 32) % 64:
        tile = InPlaceTile(128, 32, 32, 4, 3)  # planes load best in long runs of pixels
    elif not is_planar and 10 * round_up(outputs, 32) <= 9 * round_up(outputs, 64):
        tile = InPlaceTile(64, 32, 32, 4, 4) if is_fast else InPlaceTile(64, 32, 64, 4, 3)
    elif 4 * squares * _most_shares(problem, is_fast) < wanted:
        tile = InPlaceTile(32 if is_fast else 64, 32, 64, 4, 3)
    elif squares < wanted:
        tile = InPlaceTile(64, 64, 32, 4, 4) if is_fast else InPlaceTile(64, 64, 64, 4, 3)
    elif round_up(outputs, 64) % 128:
        tile = InPlaceTile(128, 64, 32, 4, 3)
    elif is_fast or channels * problem.stencil.taps < 256 or is_planar:
        tile = InPlaceTile(64, 128, 32, 4, 3)
    else:
        tile = InPlaceTile(128, 128, 32, 8, 3)
    if device.tensor_cores != 90:  # other cards may have only 99 KiB of shared memory
        tile = tile._replace(num_stages=min(tile.num_stages, 3))
    return tile._replace(block_k=min(tile.block_k, power_of_two(channels)))


@k.kernel()
def _add_shares(
    out: StridedImages,
    sums: k.Ref,
    bias: k.Ref | None,
    size: k.Value,
    shares: k.Value,
    *,
    epilogue: ConvEpilogue,
) -> None:
    """A thread finishes one output. Its loads are masked, not in a loop, so that they are all in flight together."""
    at = k.position()[0]
    total = k.add_up(sums.load(at + share * size, share < shares) for share in range(_MOST_SHARES))
    epilogue.adding_residual(out).data[at] = epilogue.apply(
        [total], None if bias is None else bias[at % out.channels]
    )


def run(problem: ConvProblem, weights: Array, is_fast: bool = False, rounds_weights: bool = False) -> None:
    """The result is contiguous, in either layout. If its tiles cannot fill the device, several programs share each.

    If it `is_fast`, either `pack` has rounded the weights, or it `rounds_weights` itself.
    """
    out, tile = problem.out, choose_tile(problem, is_fast)
    options = {"is_fast": is_fast, "rounds_weights": rounds_weights}
    tiles = ceil_div(out.size // problem.outputs, tile.block_m) * ceil_div(problem.outputs, tile.block_n)
    room = out.device.parallelism // 32 * (3 if is_fast else 2)  # the programs that run at once
    if (most := _most_shares(problem, is_fast)) == 1 or 2 * tiles > room:
        _convolve(problem, weights, tile, 1, **options)
        return
    shares = symbolic.min(room // tiles, most)
    sums = empty((shares * out.size,), out.dtype, out.device)
    plain = problem._replace(out=sums.restrided(out.shape, out.strides), bias=None, residual=None)
    _convolve(plain._replace(epilogue=ConvEpilogue()), weights, tile, shares, **options)
    launch(
        _add_shares,
        out.size,
        problem.kernel_out,
        sums,
        problem.bias,
        out.size,
        shares,
        epilogue=problem.epilogue,
    )


def _convolve(problem: ConvProblem, weights: Array, tile: InPlaceTile, shares: int, **options: bool) -> None:
    out, (size, stride, dilation) = problem.out, problem.stencil
    pixels = out.size // problem.outputs
    is_unpadded = (problem.top, problem.left) == (0, 0) and problem.x.shape[2:] == out.shape[2:]
    is_product, is_planar = (size, stride) == ((1, 1), (1, 1)) and is_unpadded, not is_interleaved(out)
    x = contiguous_as(problem.x, out.dtype) if is_planar else with_interleaved_input(problem).x
    rest = list[Any]([None] * 15)
    if is_planar:
        pixels, rest[0] = hints(x.dtype, pixels, out.shape[2] * out.shape[3])
        (channels,), x_column = hints(x.dtype, problem.channels), 0
    elif is_product and x.permuted((0, 2, 3, 1)).is_contiguous:
        channels, x_column = hints(x.dtype, problem.channels, problem.channels)
    else:
        steps = (x.strides[axis] * (x.shape[axis] > 1) for axis in (3, 2, 0))
        channels, x_column, *outer_strides = hints(x.dtype, problem.channels, *steps)
        rest = [None, *outer_strides, *out.shape[2:], *x.shape[2:], problem.stencil.taps, size[1], *stride]
        rest += [*dilation, problem.top, problem.left]
    programs = ceil_div(pixels, tile.block_m) * ceil_div(problem.outputs, tile.block_n)
    constants: dict[str, Any] = tile._asdict() | options
    launch(
        _CONVOLVE, (programs, shares), out, x, weights, problem.bias, problem.residual, pixels, channels,
        hints(out.dtype, problem.outputs)[0], x_column, *rest,
        activation=problem.epilogue.activation, last_activation=problem.epilogue.last_activation, **constants,
    )  # fmt: skip
