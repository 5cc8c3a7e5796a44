"""Gives a product of two operands to the kernel that suits its sizes, dtype and device."""

import math
from collections.abc import Callable

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.copy import copy, join
from tensight.algorithms.epilogue import Epilogue, accumulator_type, apply_epilogue
from tensight.algorithms.reduce import reduce_axes
from tensight.algorithms.rounding import ceil_div, round_up
from tensight.algorithms.views import broadcast
from tensight.array import Array, limits
from tensight.ops.elementwise.api import apply
from tensight.ops.matmul.kernels import (
    any_dots,
    any_tiny,
    cpu_panels,
    cuda_split,
    cuda_tensor,
    gpu_direct,
    gpu_tiled,
    library,
)
from tensight.ops.matmul.problem import LONGEST_SUM, MatmulProblem
from tensight.ops.reduction.api import reduced
from tensight.ops.reduction.reducers import Total

_SHORTEST_PART = 256  # the fewest terms in each part of a sum that is split to fill the device
_LEAST_FOR_BLAS = 256  # the least m, n and depth that go to a CPU's BLAS
_LONG_FOR_BLAS = 1 << 32  # multiply-adds


def _broadcastable(problem: MatmulProblem) -> tuple[Array, Array]:
    """Both operands over (*batch, *rows, *columns, *inner), with axes of size 1 where one has none."""
    batch, rows = [slice(None)] * problem.batch_axes, len(problem.rows)
    a = problem.a[(*batch, *[slice(None)] * rows, *[None] * len(problem.columns))]
    return a, problem.b[(*batch, *[None] * rows)]


def _as_reduction(problem: MatmulProblem, dtype: k.DType) -> Array:
    """The product as a reduction, for when each element feeds few outputs and so memory is the limit."""
    shape = (*problem.shape, *problem.inner)
    operands = [broadcast("product", x, shape) for x in _broadcastable(problem)]
    return reduce_axes(
        Total((accumulator_type(problem.a.dtype),)), operands, range(len(problem.shape), len(shape)), (dtype,)
    )[0]


def _split_k(problem: MatmulProblem, length: int, is_fast: bool | None) -> Array:
    """Cut the sum into parts of `length` terms, multiply those as a batch, and add up the results."""
    (count, m, n, depth), sum_dtype = problem.sizes, accumulator_type(problem.a.dtype)
    full_parts, flat = depth // length, problem.flat()

    def multiply_part(part: MatmulProblem) -> Array:
        """The whole product decides, since the remainder alone may be too small to be given to tensor cores."""
        if cuda_split.wins(problem):
            return cuda_split.multiply(part, Epilogue(is_fast=is_fast))
        return _with_our_kernel(part, Epilogue(), sum_dtype)

    a, b = (
        x.restrided((full_parts, *x.shape[:2], length), (length * x.strides[2], *x.strides)) for x in flat
    )
    parts = multiply_part(MatmulProblem(a, b, 2, 1))
    if depth % length:
        a, b = (x[..., full_parts * length :] for x in flat)
        parts = join([parts, multiply_part(MatmulProblem(a, b, 1, 1))[None]])
    total = reduced("sum", parts.restrided((parts.shape[0], count * m * n)), 0, False, sum_dtype)
    return total.restrided(problem.shape)


def _thin_kernel(problem: MatmulProblem) -> Callable[[MatmulProblem, k.DType], Array] | None:
    """The kernel for few rows and columns or for a short sum, if one suits the problem."""
    if not limits.fits_launch(problem.a.device, work=math.prod(problem.sizes)):
        return None  # only the tiled kernel splits its launches
    if any_dots.suits(problem):
        return any_dots.multiply
    return gpu_direct.multiply if gpu_direct.suits(problem) else None


def _with_our_kernel(problem: MatmulProblem, epilogue: Epilogue, dtype: k.DType) -> Array:
    if thin := _thin_kernel(problem):
        return apply_epilogue(thin(problem, epilogue.before(dtype)), epilogue, dtype)
    if cuda_split.wins(problem):
        return cuda_split.multiply(problem, epilogue)
    if problem.a.device.target.is_gpu:
        return gpu_tiled.multiply(problem, epilogue, dtype)
    return apply_epilogue(cpu_panels.multiply(problem, epilogue.before(dtype)), epilogue, dtype)


def _library_wins(problem: MatmulProblem) -> bool:
    device, dtype = problem.a.device, problem.a.dtype
    if not k.is_float(dtype) or symbolic.max(*problem.sizes) >= 2**31:  # BLAS takes its sizes in 32 bits
        return False
    if device.kind == "cpu":
        # With AVX-512 our kernel is as fast as the best BLAS, and with AVX2 within a twentieth. Only a long product
        # repays that, since BLAS's threads go on spinning, which halves the speed of our next kernels. Elsewhere BLAS
        # may use hardware that we do not, such as Apple's matrix unit.
        if device.target.lanes == 16 or (
            device.target.lanes == 8 and math.prod(problem.sizes) < _LONG_FOR_BLAS
        ):
            return False
        return dtype.itemsize >= 4 and symbolic.min(*problem.sizes[1:]) >= _LEAST_FOR_BLAS
    return device.kind == "cuda"


def _split_k_parts(problem: MatmulProblem) -> int:
    """How many parts to cut the sum into: enough to keep it accurate, and to fill the device if outputs are few."""
    (count, m, n, depth), device, is_split = problem.sizes, problem.a.device, cuda_split.wins(problem)
    if is_split and depth < cuda_split.LEAST_FOR_PARTS:
        return 1
    if device.target.is_gpu:
        outputs_wanted = device.parallelism * device.target.lanes * (8 if is_split else 4)
        to_fill_device = outputs_wanted // (count * m * n)
    else:
        subgroups = count * ceil_div(m, cpu_panels.FEWEST_ROWS) * ceil_div(n, 64)
        to_fill_device = cpu_panels.subgroups_wanted(problem) // subgroups
    return symbolic.max(ceil_div(depth, LONGEST_SUM), symbolic.min(to_fill_device, depth // _SHORTEST_PART))


def multiply(problem: MatmulProblem, epilogue: Epilogue, dtype: k.DType) -> Array:
    """Compute a product of non-empty operands of one dtype. The result has `dtype`, and may be a permuted view."""
    (_, m, n, depth), device, sum_dtype = problem.sizes, problem.a.device, epilogue.before(dtype)
    if not problem.inner_axes and (1 in (m, n) or (device.target.is_gpu and not any_tiny.suits(problem))):
        factors = (x if x.dtype == sum_dtype else copy(x, sum_dtype) for x in _broadcastable(problem))
        return apply_epilogue(apply("multiply", *factors), epilogue, dtype)
    if any_tiny.suits(problem):
        return apply_epilogue(any_tiny.multiply(problem, sum_dtype), epilogue, dtype)
    if 1 in (m, n) or (device.target.is_gpu and m * n <= 16 and depth > 256):
        return apply_epilogue(_as_reduction(problem, sum_dtype), epilogue, dtype)
    if cuda_split.wins_if_fast(problem, epilogue):
        return cuda_split.multiply(problem, epilogue)
    is_fast, epilogue = epilogue.is_fast, epilogue._replace(is_fast=None)
    if not (_thin_kernel(problem) or cuda_split.wins(problem)):
        if cuda_tensor.wins(problem, epilogue):
            return cuda_tensor.multiply(problem, epilogue, dtype)
        if _library_wins(problem):
            return apply_epilogue(library.multiply(problem, sum_dtype), epilogue, dtype)
    parts = _split_k_parts(problem)
    if parts > 1:
        return apply_epilogue(
            _split_k(problem, round_up(ceil_div(depth, parts), 64), is_fast), epilogue, dtype
        )
    return _with_our_kernel(problem, epilogue, dtype)
