"""Products on NVIDIA's tensor cores: half precision as it is, and float32 split into two float16s.

Each row of one operand and column of the other is scaled by its own power of two. An element far below its
row's largest then loses a little to underflow. The kernel bounds what that can do to each output, and leaves
those that it cannot vouch for to `portable.mend`.
"""

import math
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.array import Array, empty, launch
from tensight.backends import Device, TritonKernel, hint
from tensight.ops.products import portable
from tensight.ops.products.form import LONGEST_SUM, Epilogue, Product, padded
from tensight.ops.products.planes import Planes, split

_KERNEL = TritonKernel("tensight.ops.products.tensor_triton", "multiply")
# On other cards, three half-precision products cost more than one in float32.
_FAST_HALVES = (80, 90, 100, 103)
_WIDEST_CHUNK = 64


class Tile(NamedTuple):
    side: int
    chunk: int
    num_warps: int
    num_stages: int


def choose_tile(device: Device, product: Product, split: bool) -> Tile:
    count, m, n, depth = product.sizes
    if min(m, n) <= 64 or count * -(-m // 128) * -(-n // 128) < device.parallelism // 48:
        if split and device.tensor_cores == 90 and depth >= 256:
            return Tile(64, 64, 4, 3)
        return Tile(64, 32 if split else 64, 4, 4)
    return Tile(128, 32 if split and device.tensor_cores != 90 else 64, 8, 3)


def is_large(product: Product, fewest_terms: int = 1 << 29) -> bool:
    """Preparing moves each operand several times, so it pays only where each element has much to do."""
    count, m, n, depth = product.sizes
    return count * m * n * depth >= fewest_terms and depth >= 64 and m * n >= 96 * (m + n)


def split_wins(product: Product, fewest_terms: int = 1 << 29) -> bool:
    return product.a.device.tensor_cores in _FAST_HALVES and is_large(product, fewest_terms)


def kept_split_wins(product: Product) -> bool:
    """As `split_wins`, where the second operand's planes come from `split_to_keep`."""
    return product.sizes[3] <= LONGEST_SUM and split_wins(product, 1 << 27)


def padding_wins(product: Product) -> bool:
    """For half precision, over cuBLAS, whose fast kernels need every row to start on a multiple of 16 bytes."""
    n, (a, b) = product.sizes[2], product[:2]
    steps = (
        step for x in (a, b) for size, step in zip(x.shape, x.strides, strict=True) if size > 1 and step > 2
    )
    return is_large(product) and math.gcd(8, n, a.alignment // 2, b.alignment // 2, *steps) < 8


def split_to_keep(matrix: Array) -> Planes:
    """A float32 second operand of shape (columns, depth), for any number of products."""
    return split(matrix, 1, 1, _WIDEST_CHUNK)


def _aligned(array: Array) -> bool:
    """Whether rows of half precision can be loaded 16 bytes at a time."""
    (count, _, depth), (step, pitch, stride) = array.shape, array.strides
    return stride == 1 and math.gcd(8, array.alignment // 2, depth, pitch, step * (count > 1)) == 8


def _halves(product: Product) -> list[Planes]:
    """Where it pays, operands are copied so that the kernel can load them whole."""
    a, b = product.flat()
    if not is_large(product) or all(_aligned(x) or _aligned(x.mT) for x in (a, b)):
        return [Planes(a), Planes(b)]
    depth = a.shape[2] + -a.shape[2] % 8
    return [
        Planes(x if x.shape[2] == depth and (_aligned(x) or _aligned(x.mT)) else padded(x, x.shape[1], depth))
        for x in (a, b)
    ]


def multiply(product: Product, epilogue: Epilogue, dtype: k.DType, kept: Planes | None = None) -> Array:
    (count, m, n, _), device = product.sizes, product.a.device
    is_split = product.a.dtype == k.f32
    tile = choose_tile(device, product, is_split)
    if kept is not None:
        a, b = split(product.a, 1, 1, _WIDEST_CHUNK), kept
    elif is_split:
        a, b = (split(operand, product.inner_axes, count, tile.chunk) for operand in product[:2])
    else:
        a, b = _halves(product)
    out, depth = empty(product.shape, dtype, device), a.high.shape[2]
    tiles = count * -(-m // tile.side) * -(-n // tile.side)
    doubts = empty((tiles,), k.i32, device) if is_split else None
    constants: dict[str, Any] = tile._asdict()
    launch(
        _KERNEL, tiles, out, doubts, *a, *b, epilogue.bias, epilogue.residual,
        m if is_split else hint(m), hint(n), hint(depth), *map(hint, a.high.strides), *map(hint, b.high.strides),
        whole=depth % tile.chunk == 0, activation=epilogue.activation, **constants,
    )  # fmt: skip
    if is_split:
        portable.mend(out, product, epilogue, portable.Doubts(doubts, tile.side))
    return out
