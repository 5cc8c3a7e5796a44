"""Large float32 products on NVIDIA's tensor cores, with the operands split beforehand into two float16s.

Each row of one operand and column of the other is scaled by its own power of two. An element far below its
row's largest then loses a little to underflow. The kernel bounds what that can do to each output, and leaves
those that it cannot vouch for to `mend`.
"""

from typing import Any

from tensight import kernel as k
from tensight.algorithms.epilogue import Epilogue
from tensight.algorithms.rounding import ceil_div
from tensight.algorithms.split_float import Planes, split
from tensight.array import Array, empty, launch
from tensight.backends import TritonKernel, hint
from tensight.ops.matmul.kernels import cuda_fallback
from tensight.ops.matmul.kernels.cuda_tensor import FAST_HALVES, Tile, is_large
from tensight.ops.matmul.problem import LONGEST_SUM, Product

_KERNEL = TritonKernel("tensight.ops.matmul.kernels.cuda_tensor_triton", "multiply_planes")
_WIDEST_CHUNK = 64


def choose_tile(product: Product) -> Tile:
    (count, m, n, depth), device = product.sizes, product.a.device
    is_hopper = device.tensor_cores == 90
    if min(m, n) <= 64 or count * ceil_div(m, 128) * ceil_div(n, 128) < device.parallelism // 48:
        return Tile(64, 64, 64, 4, 3) if is_hopper and depth >= 256 else Tile(64, 64, 32, 4, 4)
    return Tile(128, 128, 64 if is_hopper else 32, 8, 3)


def wins(product: Product, fewest_terms: int = 1 << 29) -> bool:
    a = product.a
    return a.dtype == k.f32 and a.device.tensor_cores in FAST_HALVES and is_large(product, fewest_terms)


def kept_wins(product: Product) -> bool:
    """As `wins`, where the second operand's planes come from `to_keep`."""
    return product.sizes[3] <= LONGEST_SUM and wins(product, 1 << 27)


def to_keep(matrix: Array) -> Planes:
    """A second operand of shape (columns, depth), for any number of products."""
    return split(matrix, 1, 1, _WIDEST_CHUNK)


def multiply(product: Product, epilogue: Epilogue, kept: Planes | None = None) -> Array:
    (count, m, n, _), device, tile = product.sizes, product.a.device, choose_tile(product)
    if kept is None:
        a, b = (split(operand, product.inner_axes, count, tile.chunk) for operand in product[:2])
    else:
        a, b = to_keep(product.a), kept
    tiles = count * ceil_div(m, tile.height) * ceil_div(n, tile.width)
    out, doubts = empty(product.shape, k.f32, device), empty((tiles,), k.i32, device)
    constants: dict[str, Any] = tile._asdict()
    launch(
        _KERNEL, tiles, out, doubts, *a, *b, epilogue.bias, epilogue.residual, m, hint(n), hint(a.high.shape[2]),
        activation=epilogue.activation, **constants,
    )  # fmt: skip
    cuda_fallback.mend(out, product, epilogue, cuda_fallback.Doubts(doubts, tile.height))
    return out
