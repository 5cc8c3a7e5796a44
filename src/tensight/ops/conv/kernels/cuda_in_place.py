"""Convolution of interleaved channels on NVIDIA's tensor cores, in one launch that reads its input in place.

float32 is multiplied as TF32, which has its range and so needs no scale, no staging and no fallback: in three products
if it is to be exact, and otherwise in one. Those run at half the rate of `cuda_tensor`'s, so this method is for layers
that wait on memory or on launches. All sizes are run-time arguments, so a network's layers share a few kernels.
"""

from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.copy import copy
from tensight.algorithms.rounding import ceil_div
from tensight.array import Array, empty, launch
from tensight.backends import TritonKernel, hints
from tensight.ops.conv.problem import ConvProblem, with_interleaved_input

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
    """The filters as (outputs, taps, channels). For float32 that is their high parts, and then any low parts."""
    matrix = copy(weight.permuted((0, 2, 3, 1)), dtype)
    if dtype != k.f32:
        return (matrix,)
    parts = [empty(matrix.shape, dtype, matrix.device) for _ in range(1 if is_fast else 2)]
    low = None if is_fast else parts[1]
    launch(
        _SPLIT, ceil_div(matrix.size, _SPLIT_BLOCK), parts[0], low, matrix, matrix.size, block=_SPLIT_BLOCK
    )
    return tuple(parts)


def choose_tile(problem: ConvProblem, is_split: bool) -> InPlaceTile:
    pixels, outputs, device = problem.out.size // problem.outputs, problem.outputs, problem.out.device
    wanted, chunk = device.parallelism // 48, 128 // problem.out.dtype.itemsize
    if not is_split and outputs > 64 and ceil_div(pixels, 128) * ceil_div(outputs, 128) >= wanted:
        return InPlaceTile(128, 128, chunk, 8, 3)
    if outputs > 32 and ceil_div(pixels, 64) * ceil_div(outputs, 64) >= wanted // 2:
        return InPlaceTile(64, 64, chunk, 4, 3)
    if ceil_div(pixels, 64) * ceil_div(outputs, 32) >= wanted // 2:
        return InPlaceTile(64, 32, chunk, 4, 3)
    return InPlaceTile(32, 32, 2 * chunk, 4, 3)


def run(problem: ConvProblem, weights: Array, low: Array | None = None) -> None:
    """The result is contiguous, with its channels last."""
    x, out, (size, stride, dilation) = with_interleaved_input(problem).x, problem.out, problem.stencil
    pixels, tile = out.size // problem.outputs, choose_tile(problem, low is not None)
    is_product = (size, stride, problem.top, problem.left) == ((1, 1), (1, 1), 0, 0) and x.shape[
        2:
    ] == out.shape[2:]
    rest: list[Any]
    if is_product and x.permuted((0, 2, 3, 1)).is_contiguous:
        (channels, x_column), rest = hints(x.dtype, problem.channels, problem.channels), [None] * 14
    else:
        steps = (x.strides[axis] * (x.shape[axis] > 1) for axis in (3, 2, 0))
        channels, x_column, *rest = hints(x.dtype, problem.channels, *steps)
        rest += [*out.shape[2:], *x.shape[2:], problem.stencil.taps, size[1], *stride, *dilation]
        rest += [problem.top, problem.left]
    constants: dict[str, Any] = tile._asdict()
    launch(
        _CONVOLVE, ceil_div(pixels, tile.block_m) * ceil_div(problem.outputs, tile.block_n), out, x, weights, low,
        problem.bias, problem.residual, pixels, channels, hints(out.dtype, problem.outputs)[0], x_column, *rest,
        activation=problem.epilogue.activation, last_activation=problem.epilogue.last_activation, **constants,
    )  # fmt: skip
