"""Large float32 products on NVIDIA's tensor cores, with each operand split beforehand into two float16s.

Each row of `a` and column of `b` is scaled by its own power of two. An element far below its row's largest then loses a
little to underflow. The kernel bounds that error for each output, and flags those whose bound is too large, which
`cuda_fallback` then recomputes.
"""

from typing import Any

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.epilogue import Epilogue
from tensight.algorithms.rounding import ceil_div
from tensight.algorithms.split_float import SplitOperand, split
from tensight.array import Array, empty, launch
from tensight.backends import TritonKernel, hint, hints
from tensight.ops.matmul.kernels import cuda_fallback
from tensight.ops.matmul.kernels.cuda_tensor import FAST_FLOAT16_CARDS, MatmulTile, is_large
from tensight.ops.matmul.problem import LONGEST_SUM, MatmulProblem

_KERNEL = TritonKernel("tensight.ops.matmul.kernels.cuda_tensor_triton", "matmul_split_float32")
_WIDEST_CHUNK = 64  # a multiple of every tile's `chunk`, so that a presplit operand suits them all


def choose_tile(problem: MatmulProblem, is_fast: bool) -> MatmulTile:
    (count, m, n, depth), device = problem.sizes, problem.a.device
    is_hopper = device.tensor_cores == 90
    if symbolic.min(m, n) <= 64 or count * ceil_div(m, 128) * ceil_div(n, 128) < device.parallelism // 48:
        return MatmulTile(64, 64, 64, 4, 3) if is_hopper and depth >= 256 else MatmulTile(64, 64, 32, 4, 4)
    return MatmulTile(128, 128, 64 if is_hopper or is_fast else 32, 4 if is_fast else 8, 3)


def wins(problem: MatmulProblem, least_work: int = 1 << 29) -> bool:
    """Whether this is the fastest kernel for the problem. `least_work` is in multiply-adds."""
    a = problem.a
    return a.dtype == k.f32 and a.device.tensor_cores in FAST_FLOAT16_CARDS and is_large(problem, least_work)


def wins_with_presplit(problem: MatmulProblem) -> bool:
    """As `wins`, where `b` comes from `presplit`, so that smaller products pay."""
    return problem.sizes[3] <= LONGEST_SUM and wins(problem, 1 << 27)


def wins_if_fast(problem: MatmulProblem, epilogue: Epilogue) -> bool:
    """As `wins`, under `precision("fast")`. A single product pays on every card with tensor cores."""
    return bool(epilogue.is_fast) and problem.sizes[3] <= LONGEST_SUM and is_large(problem)


def presplit(matrix: Array) -> SplitOperand:
    """Split a matrix of shape (rows or columns, depth) once, for any number of products."""
    return split(matrix, 1, 1, _WIDEST_CHUNK)


def multiply(problem: MatmulProblem, epilogue: Epilogue, split_b: SplitOperand | None = None) -> Array:
    is_fast, epilogue = bool(epilogue.is_fast), epilogue._replace(is_fast=None)
    (count, m, n, _), device, tile = problem.sizes, problem.a.device, choose_tile(problem, is_fast)
    if split_b is None:
        a, b = (split(operand, problem.inner_axes, count, tile.chunk) for operand in problem[:2])
    else:
        a, b = presplit(problem.a), split_b
    tiles = count * ceil_div(m, tile.height) * ceil_div(n, tile.width)
    out, flag_counts = empty(problem.shape, k.f32, device), empty((tiles,), k.i32, device)
    constants: dict[str, Any] = tile._asdict()
    launch(
        _KERNEL, tiles, out, flag_counts, *a, *b, epilogue.bias, epilogue.residual,
        m, *hints(k.f32, n), hint(a.high.shape[2]), activation=epilogue.activation, is_fast=is_fast, **constants,
    )  # fmt: skip
    cuda_fallback.recompute_flagged(
        out, problem, epilogue, cuda_fallback.FlaggedOutputs(flag_counts, tile.height)
    )
    return out
