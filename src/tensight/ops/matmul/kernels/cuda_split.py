"""Large float32 products on NVIDIA's tensor cores, with each operand split beforehand into two float16s.

Each row of `a` and column of `b` is scaled by its own power of two. An element far below its row's largest then loses a
little to underflow. The kernel bounds that error for each output, and flags the tiles in which a bound is too
large. `cuda_tensor`, whose split has float32's range, then recomputes those.
"""

from typing import Any

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.axis_slices import aligned_width, innermost_axis
from tensight.algorithms.epilogue import Epilogue
from tensight.algorithms.rounding import ceil_div
from tensight.algorithms.split_float import FAST_FLOAT16_CARDS, SplitOperand, split
from tensight.array import Array, empty, launch
from tensight.backends import TritonKernel, hint, hints
from tensight.ops.matmul.kernels import cuda_tensor
from tensight.ops.matmul.kernels.cuda_tensor import MatmulTile, is_large
from tensight.ops.matmul.problem import LONGEST_SUM, MatmulProblem

_KERNEL = TritonKernel("tensight.ops.matmul.kernels.cuda_tensor_triton", "matmul_split_float32")
LEAST_FOR_PARTS = 4096
"""A sum of fewer terms ends sooner whole than in parts, even if its few tiles leave most of the device idle."""
_WIDEST_CHUNK = 64  # a multiple of every tile's `chunk`, so that a presplit operand suits them all
# A few flagged tiles would end sooner in smaller pieces, and many in larger ones.
_FALLBACK_TILE = MatmulTile(64, 64, 32, 4, 3)


def choose_tile(problem: MatmulProblem, is_fast: bool) -> MatmulTile:
    (count, m, n, depth), device = problem.sizes, problem.a.device
    is_hopper = device.tensor_cores == 90
    if symbolic.min(m, n) <= 64 or count * ceil_div(m, 128) * ceil_div(n, 128) < device.parallelism // 48:
        return MatmulTile(64, 64, 64, 4, 3) if is_hopper and depth >= 256 else MatmulTile(64, 64, 32, 4, 4)
    if (
        is_fast
        and is_hopper
        and depth >= 1024
        and count * (m // 256) * ceil_div(n, 128) >= device.parallelism // 11
    ):
        return MatmulTile(256, 128, 64, 8, 4)
    return MatmulTile(128, 128, 64 if is_hopper or is_fast else 32, 4 if is_fast else 8, 3)


def _is_worth_splitting(problem: MatmulProblem) -> bool:
    return problem.a.dtype == k.f32 and problem.a.device.tensor_cores in FAST_FLOAT16_CARDS


def _is_large(problem: MatmulProblem) -> bool:
    """Splitting pays sooner where the sum is long, unless it is so long that it has to be cut into parts."""
    return is_large(problem, 1 << 28 if 512 <= problem.sizes[3] < LEAST_FOR_PARTS else 1 << 29)


def wins(problem: MatmulProblem) -> bool:
    """Whether this is the fastest kernel for the problem."""
    return _is_worth_splitting(problem) and _is_large(problem)


def wins_with_presplit(problem: MatmulProblem) -> bool:
    """As `wins`, where `b` comes from `presplit`, so that smaller products pay."""
    return problem.sizes[3] <= LONGEST_SUM and _is_worth_splitting(problem) and is_large(problem, 1 << 27)


def wins_if_fast(problem: MatmulProblem, epilogue: Epilogue) -> bool:
    """As `wins`, under `precision("fast")`. A single product pays on every card with tensor cores."""
    return bool(epilogue.is_fast) and problem.sizes[3] <= LONGEST_SUM and _is_large(problem)


def presplit(matrix: Array, is_fast: bool) -> SplitOperand:
    """Split a matrix of shape (rows or columns, depth) once, for any number of products."""
    return split(matrix, 1, 1, _WIDEST_CHUNK, is_fast)


def _recompute_flagged(
    out: Array, problem: MatmulProblem, epilogue: Epilogue, flags: Array, tile: MatmulTile
) -> None:
    (count, m, n, depth), own = problem.sizes, _FALLBACK_TILE
    if any(aligned_width(x, axis := innermost_axis(x), x.shape[axis]) < 4 for x in problem[:2]):
        own = own._replace(num_stages=1)  # pipelining loads of single elements makes them four times as slow
    tiles = count * ceil_div(m, own.height) * ceil_div(n, own.width)
    programs = symbolic.min(tiles, out.device.parallelism // (2 * own.num_warps))
    cuda_tensor.launch_tiles(out, problem, epilogue, own, programs, depth, (flags, tile))


def multiply(problem: MatmulProblem, epilogue: Epilogue, split_b: SplitOperand | None = None) -> Array:
    is_fast, epilogue = bool(epilogue.is_fast), epilogue._replace(is_fast=None)
    out, problem = empty(problem.shape, k.f32, problem.a.device), cuda_tensor.in_few_axes(problem)
    (count, m, n, _), tile = problem.sizes, choose_tile(problem, is_fast)
    if split_b is None:
        a, b = (split(operand, problem.inner_axes, count, tile.chunk, is_fast) for operand in problem[:2])
    else:
        a, b = split(problem.a, problem.inner_axes, 1, _WIDEST_CHUNK, is_fast), split_b
    flags = empty((count * ceil_div(m, tile.height) * ceil_div(n, tile.width),), k.i32, out.device)
    constants: dict[str, Any] = tile._asdict()
    launch(
        _KERNEL, flags.size, out, flags, *a, *b, epilogue.bias, epilogue.residual,
        m, *hints(k.f32, n), hint(a.high.shape[2]), activation=epilogue.activation, **constants,
    )  # fmt: skip
    _recompute_flagged(out, problem, epilogue, flags, tile)
    return out
