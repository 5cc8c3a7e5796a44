"""Products on NVIDIA's tensor cores in one launch, which reads the operands through their strides.

Half precision and float64 are multiplied as they are. A float32 is split, as it is loaded, into two TF32 numbers. These
have 11 bits each and float32's range, so they need no scale and no error bound, but each term costs far more than in
`cuda_split`.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.axes import Axis
from tensight.algorithms.epilogue import Epilogue, accumulator_type, apply_epilogue
from tensight.algorithms.reduce import reduce_axes
from tensight.algorithms.rounding import ceil_div, power_of_two, round_up
from tensight.algorithms.split_float import FAST_FLOAT16_CARDS
from tensight.array import Array, empty, launch
from tensight.backends import TritonKernel, hints
from tensight.ops.matmul.kernels.gpu_padding import padded
from tensight.ops.matmul.problem import LONGEST_SUM, MatmulProblem
from tensight.ops.reduction.reducers import Total

_KERNEL = TritonKernel("tensight.ops.matmul.kernels.cuda_tensor_triton", "matmul_tensor_cores")
# From this many multiply-adds of float32 or float64, padding included, only thin products beat cuBLAS.
_MOST_FULL_PRECISION_WORK = 450_000_000
_LONGEST_SIDES = {2: 128, 4: 32, 8: 64}  # a tile's greatest height and width, by the element's size in bytes


class MatmulTile(NamedTuple):
    """The outputs that one Triton program computes, the terms that it takes at a time, and Triton's options."""

    height: int
    width: int
    chunk: int
    num_warps: int
    num_stages: int


def wins(problem: MatmulProblem, epilogue: Epilogue) -> bool:
    """Whether this beats cuBLAS, which is slow to call, has no narrow tiles, and needs aligned half-precision rows."""
    dtype, card, (count, m, n, depth) = problem.a.dtype, problem.a.device.tensor_cores, problem.sizes
    if not k.is_float(dtype) or not card:
        return False
    if dtype.itemsize == 2:
        return not (epilogue.is_empty and is_large(problem) and _is_aligned(problem))
    # Our activations have only float32's accuracy, so they are not fused into a float64 product.
    if card not in FAST_FLOAT16_CARDS or (dtype == k.f64 and epilogue.activation):
        return False
    tile = choose_tile(problem)
    work = count * math.prod(map(round_up, (m, n, depth), tile[:3]))
    return (
        work < _MOST_FULL_PRECISION_WORK
        or symbolic.max(m, n) <= 32
        or (symbolic.min(m, n) <= 32 and depth <= 64)
    )


def _dot_side(size: int, most: int) -> int:
    """The least side of a Triton dot that holds `size`, or else `most`."""
    return most if size > most // 2 else 16 if size <= 16 else power_of_two(size)


def choose_tile(problem: MatmulProblem) -> MatmulTile:
    (count, m, n, depth), device, size = problem.sizes, problem.a.device, problem.a.dtype.itemsize
    height, width = (_dot_side(side, _LONGEST_SIDES[size]) for side in (m, n))
    # Shrink the tile until there are about two programs for every three multiprocessors.
    wanted = ceil_div(device.parallelism // 48, count * ceil_div(depth, 2048))
    while (
        max(height, width) > (32 if size == 2 else 16) and ceil_div(m, height) * ceil_div(n, width) < wanted
    ):
        height, width = (height // 2, width) if height > width else (height, width // 2)
    if size == 2 and device.tensor_cores == 90 and height == width:
        if height == 32 and m > 32 and depth >= 1024:  # few programs, which wait for each step of a long sum
            return MatmulTile(64, 16, 256, 4, 3)
        # Several smaller programs on a multiprocessor overlap one's stores with another's sum, unless all are long.
        has_waves = height == 128 and count * ceil_div(m, 128) * ceil_div(n, 128) > device.parallelism // 32
        if has_waves and depth >= 256 and symbolic.min(m, n, depth) < 2048:
            return MatmulTile(64, 128, 64, 4, 3)
    chunk = _dot_side(depth, 32 if size > 2 else 64 if max(height, width) > 32 else 128)
    # Each warp splits a float32 for itself, so more of them only repeat the work.
    work = height * width if size == 4 else max(height * width, (height + width) * chunk * size // 4)
    warps = 8 if work > 8192 else min(4, power_of_two(work // 512))
    # Triton pipelines wide tiles of float32 in an order that makes the banks of shared memory conflict.
    is_pipelined = (size != 4 or max(height, width) == 16) and depth > chunk
    return MatmulTile(height, width, chunk, warps, 3 if is_pipelined else 1)


def is_large(problem: MatmulProblem, least_work: int = 1 << 29) -> bool:
    """Whether the product pays for splitting or copying its operands, which moves each of them several times."""
    count, m, n, depth = problem.sizes
    return depth >= 64 and count * m * n * depth >= least_work and m * n >= 96 * (m + n)


def _is_aligned(problem: MatmulProblem) -> bool:
    """Whether every row of the operands and the result starts on a multiple of 16 bytes."""
    n, (a, b), itemsize = problem.sizes[2], problem[:2], problem.a.dtype.itemsize
    steps = (
        step for x in (a, b) for size, step in zip(x.shape, x.strides, strict=True) if size > 1 and step > 2
    )
    return a.alignment == b.alignment == 16 and not any(step * itemsize % 16 for step in (n, *steps))


def _allows_vector_loads(array: Array) -> bool:
    """Whether rows of half precision can be loaded 16 bytes at a time."""
    (count, _, depth), (step, pitch, stride) = array.shape, array.strides
    return stride == 1 and array.alignment == 16 and not (depth % 8 or pitch % 8 or (step % 8 and count > 1))


def in_few_axes(problem: MatmulProblem) -> MatmulProblem:
    """The problem, with its operands copied if the batch, the rows, the columns or the sum span over two axes."""
    has_few = all(len(axes) <= 2 for axes in problem.axis_groups())
    return problem if has_few else MatmulProblem(*problem.flat(), 1, 1)


def _prepared(problem: MatmulProblem) -> MatmulProblem:
    """The problem, with its operands copied if they have too many axes, or if vector loads would pay for the copy."""
    problem = problem.with_one_inner_axis()
    if problem.a.dtype.itemsize > 2 or not is_large(problem):
        return in_few_axes(problem)
    a, b = problem.flat()
    if not all(_allows_vector_loads(x) or _allows_vector_loads(x.mT) for x in (a, b)):
        depth = round_up(a.shape[2], 8)
        a, b = (
            x
            if x.shape[2] == depth and (_allows_vector_loads(x) or _allows_vector_loads(x.mT))
            else padded(x, 8)
            for x in (a, b)
        )
    return MatmulProblem(a, b, 1, 1)


def _operand_arguments(dtype: k.DType, number: int, groups: Sequence[list[Axis]]) -> list[int | None]:
    """An operand's outer and inner strides in the batch, in its rows or columns, and in the sum.

    A group that has one axis has None for its outer stride.
    """
    axes = [axis for group in groups for axis in (*[None][len(group) - 1 :], *group)]
    strides = iter(hints(dtype, *(axis.strides[number] for axis in axes if axis is not None)))
    return [None if axis is None else next(strides) for axis in axes]


def _split_k_length(problem: MatmulProblem, tile: MatmulTile, tiles: int) -> int:
    """The terms in each part of the sum, which is split if it is too long or if the tiles cannot fill the device."""
    depth, to_fill_device = problem.sizes[3], problem.a.device.parallelism // (2 * tile.num_warps * tiles)
    parts = (
        symbolic.min(to_fill_device, depth // (4 * tile.chunk))
        if depth > 16 * tile.chunk and to_fill_device >= 4
        else 1
    )
    length: int = round_up(ceil_div(depth, symbolic.max(parts, ceil_div(depth, LONGEST_SUM))), tile.chunk)
    return length


def launch_tiles(
    out: Array, problem: MatmulProblem, epilogue: Epilogue, tile: MatmulTile, programs: int, part_length: int,
    flagged: tuple[Array, MatmulTile] | None = None,
) -> None:  # fmt: skip
    """The problem must be `in_few_axes`. `flagged` has a flag for each of some larger tiles, and those tiles' size."""
    (count, m, n, depth), dtype = problem.sizes, problem.a.dtype
    batch, rows, columns, inner = groups = problem.axis_groups()
    # An operand is K-major if its elements lie closer together along the sum than across it.
    a_k_major, b_k_major = (
        0 < abs(inner[-1].strides[n]) < abs(axes[-1].strides[n]) or axes[-1].strides[n] == 0
        for n, axes in enumerate((rows, columns))
    )
    flags, sides = (None, (0, 0)) if flagged is None else (flagged[0], flagged[1][:2])
    constants: dict[str, Any] = tile._asdict()

    def marked(size: int) -> int:
        """A size needs a hint only if vectors run along its axis."""
        return hints(dtype, size)[0]

    launch(
        _KERNEL, programs, out, problem.a, problem.b, epilogue.bias, epilogue.residual, flags,
        count, m if a_k_major else marked(m), marked(n),
        *(map(marked, (depth, part_length)) if a_k_major or b_k_major else (depth, part_length)),
        *(marked(axes[1].size) if len(axes) == 2 else None for axes in groups),
        *_operand_arguments(dtype, 0, (batch, rows, inner)), *_operand_arguments(dtype, 1, (batch, columns, inner)),
        a_k_major=a_k_major, b_k_major=b_k_major, activation=epilogue.activation, flagged_height=sides[0],
        flagged_width=sides[1], **constants,
    )  # fmt: skip


def multiply(problem: MatmulProblem, epilogue: Epilogue, dtype: k.DType) -> Array:
    shape, problem = problem.shape, _prepared(problem)
    (count, m, n, depth), tile = problem.sizes, choose_tile(problem)
    tiles = count * ceil_div(m, tile.height) * ceil_div(n, tile.width)
    parts = ceil_div(depth, part_length := _split_k_length(problem, tile, tiles))
    out = empty((parts, count * m * n), dtype if parts == 1 else accumulator_type(dtype), problem.a.device)
    launch_tiles(out, problem, epilogue if parts == 1 else Epilogue(), tile, parts * tiles, part_length)
    if parts == 1:
        return out.restrided(shape)
    (total,) = reduce_axes(Total((out.dtype,)), [out], (0,), (epilogue.before(dtype),))
    return apply_epilogue(total.restrided(shape), epilogue, dtype)
