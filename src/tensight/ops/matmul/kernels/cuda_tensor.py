"""Products on NVIDIA's tensor cores in one launch, which reads the operands through their strides.

Half precision and float64 go in as they are. A float32 is split on the way into two numbers of 11 bits that have
its own range, so that nothing needs a scale or a guard. Each term costs far more than in `split`.
"""

import math
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.axes import Axis
from tensight.algorithms.epilogue import Epilogue, accumulator_type, apply_epilogue
from tensight.algorithms.reduce import reduce_axes
from tensight.algorithms.rounding import ceil_div, power_of_two, round_up
from tensight.array import Array, empty, launch
from tensight.backends import TritonKernel, hint
from tensight.ops.matmul.problem import LONGEST_SUM, Product, padded
from tensight.ops.reduction.api import Total

_KERNEL = TritonKernel("tensight.ops.matmul.kernels.cuda_tensor_triton", "multiply")
FAST_HALVES = (80, 90, 100, 103)
"""On other cards, three narrow products cost more than one in float32."""
_MOST_WIDE_WORK = 450_000_000  # multiply-adds of float32 or float64, padding included
_LONGEST_SIDES = {2: 128, 4: 32, 8: 64}  # of a tile, by an element's bytes


class Tile(NamedTuple):
    height: int
    width: int
    chunk: int
    num_warps: int
    num_stages: int


def wins(product: Product, epilogue: Epilogue) -> bool:
    """Over cuBLAS, which is slow to call, needs aligned rows for half precision, and has no narrow tiles."""
    dtype, card, (count, m, n, depth) = product.a.dtype, product.a.device.tensor_cores, product.sizes
    if not k.is_float(dtype) or not card:
        return False
    if dtype.itemsize == 2:
        return not (epilogue.is_empty and is_large(product) and _is_aligned(product))
    if card not in FAST_HALVES or (dtype == k.f64 and epilogue.activation):  # ours have float32's accuracy
        return False
    tile = choose_tile(product)
    work = count * math.prod(map(round_up, (m, n, depth), tile[:3]))
    return work < _MOST_WIDE_WORK or max(m, n) <= 32 or (min(m, n) <= 32 and depth <= 64)


def choose_tile(product: Product) -> Tile:
    (count, m, n, depth), device, size = product.sizes, product.a.device, product.a.dtype.itemsize
    height, width = (min(max(16, power_of_two(side)), _LONGEST_SIDES[size]) for side in (m, n))
    wanted = ceil_div(device.parallelism // 48, count * ceil_div(depth, 2048))
    while (
        max(height, width) > (32 if size == 2 else 16) and ceil_div(m, height) * ceil_div(n, width) < wanted
    ):
        height, width = (height // 2, width) if height > width else (height, width // 2)
    chunk = min(max(16, power_of_two(depth)), 32 if size > 2 else 64 if max(height, width) > 32 else 128)
    # Each warp splits a float32 for itself, so more of them only repeat the work.
    work = height * width if size == 4 else max(height * width, (height + width) * chunk * size // 4)
    warps = 8 if work > 8192 else min(4, power_of_two(work // 512))
    # Triton stages wide tiles of float32 in an order that makes the banks of shared memory conflict.
    is_staged = depth > chunk and (size != 4 or max(height, width) == 16)
    return Tile(height, width, chunk, warps, 3 if is_staged else 1)


def is_large(product: Product, fewest_terms: int = 1 << 29) -> bool:
    """Preparing moves each operand several times, so it pays only where each element has much to do."""
    count, m, n, depth = product.sizes
    return count * m * n * depth >= fewest_terms and depth >= 64 and m * n >= 96 * (m + n)


def _is_aligned(product: Product) -> bool:
    """Whether every row of the operands and the result starts on a multiple of 16 bytes."""
    n, (a, b), itemsize = product.sizes[2], product[:2], product.a.dtype.itemsize
    steps = (
        step for x in (a, b) for size, step in zip(x.shape, x.strides, strict=True) if size > 1 and step > 2
    )
    return math.gcd(16, a.alignment, b.alignment, *(step * itemsize for step in (n, *steps))) == 16


def _in_whole_loads(array: Array) -> bool:
    """Whether rows of half precision can be loaded 16 bytes at a time."""
    (count, _, depth), (step, pitch, stride) = array.shape, array.strides
    return stride == 1 and math.gcd(8, array.alignment // 2, depth, pitch, step * (count > 1)) == 8


def _prepared(product: Product) -> Product:
    """Operands are copied if they have too many axes, or if it pays to let the kernel load them whole."""
    product = product.with_one_inner_axis()
    if product.a.dtype.itemsize > 2 or not is_large(product):
        return product if all(len(axes) <= 2 for axes in product.groups()) else Product(*product.flat(), 1, 1)
    a, b = product.flat()
    if not all(_in_whole_loads(x) or _in_whole_loads(x.mT) for x in (a, b)):
        depth = round_up(a.shape[2], 8)
        a, b = (
            x if x.shape[2] == depth and (_in_whole_loads(x) or _in_whole_loads(x.mT)) else padded(x, depth)
            for x in (a, b)
        )
    return Product(a, b, 1, 1)


def _levels(axes: list[Axis], *operands: int) -> list[int | None]:
    """The size of the second of two axes, and each operand's strides along both."""
    far, near = axes[0] if len(axes) == 2 else None, axes[-1]
    strides = (None if axis is None else hint(axis.strides[n]) for n in operands for axis in (far, near))
    return [None if far is None else hint(near.size), *strides]


def _span(product: Product, tile: Tile, tiles: int) -> int:
    """Few tiles cannot fill the device, unless the sum is shared out too."""
    depth, filling = product.sizes[3], product.a.device.parallelism // (2 * tile.num_warps * tiles)
    parts = min(filling, depth // (4 * tile.chunk)) if depth > 16 * tile.chunk and filling >= 4 else 1
    return int(round_up(ceil_div(depth, max(parts, ceil_div(depth, LONGEST_SUM))), tile.chunk))


def multiply(product: Product, epilogue: Epilogue, dtype: k.DType) -> Array:
    shape, product = product.shape, _prepared(product)
    (count, m, n, depth), tile = product.sizes, choose_tile(product)
    tiles = count * ceil_div(m, tile.height) * ceil_div(n, tile.width)
    parts = ceil_div(depth, span := _span(product, tile, tiles))
    out = empty((parts, count * m * n), dtype if parts == 1 else accumulator_type(dtype), product.a.device)
    (batch, rows, columns, (inner,)), fused = product.groups(), epilogue if parts == 1 else Epilogue()
    a_inward, b_inward = (
        0 < abs(inner.strides[n]) < abs(axes[-1].strides[n]) or axes[-1].strides[n] == 0
        for n, axes in enumerate((rows, columns))
    )
    constants: dict[str, Any] = tile._asdict()
    launch(
        _KERNEL, parts * tiles, out, product.a, product.b, fused.bias, fused.residual,
        count, m if a_inward else hint(m), hint(n), hint(depth), hint(span),
        *_levels(batch, 0, 1), *_levels(rows, 0), *_levels(columns, 1), *map(hint, inner.strides),
        a_inward=a_inward, b_inward=b_inward, activation=fused.activation, **constants,
    )  # fmt: skip
    if parts == 1:
        return out.restrided(shape)
    (total,) = reduce_axes(Total((out.dtype,)), [out], (0,), (epilogue.before(dtype),))
    return apply_epilogue(total.restrided(shape), epilogue, dtype)
