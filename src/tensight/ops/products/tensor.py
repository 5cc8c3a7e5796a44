"""Products on NVIDIA's tensor cores: half precision as it is, and float32 split into two float16s.

Each row of one operand and column of the other is scaled by its own power of two. An element far below its
row's largest then loses a little to underflow. The kernel bounds what that can do to each output, and leaves
those that it cannot vouch for to `portable.mend`.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.array import Array, empty, launch
from tensight.backends import Device, TritonKernel, hint
from tensight.kernel.narrow import rounded
from tensight.ops.copy import fill
from tensight.ops.elementwise.schedule import map_into
from tensight.ops.folding import State, fold
from tensight.ops.products import portable
from tensight.ops.products.form import LONGEST_SUM, Epilogue, Product

_KERNEL = TritonKernel("tensight.ops.products.tensor_triton", "multiply")
_FAST_HALVES = (
    80,
    90,
    100,
    103,
)  # on the others, three half-precision products cost more than one in float32
_FLOOR = 2.0**-25  # the most that a scaled element loses to underflow
_HARMLESS = 2.0**-20  # of itself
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


def split_wins(product: Product, fewest_terms: int = 1 << 29) -> bool:
    """Splitting moves each operand about four times, so it pays only where each element has much to do."""
    count, m, n, depth = product.sizes
    is_large = count * m * n * depth >= fewest_terms and depth >= 64 and m * n >= 96 * (m + n)
    return product.a.device.tensor_cores in _FAST_HALVES and is_large


def kept_split_wins(product: Product) -> bool:
    """As `split_wins`, where the second operand's planes come from `split_to_keep`."""
    return product.sizes[3] <= LONGEST_SUM and split_wins(product, 1 << 27)


class _Survey(NamedTuple):
    """Of each row's magnitudes: the greatest, the least that is not zero, and the sum. The first two as bits.

    It finishes as the row's exponent, its loss for each element, and its scaled sum.
    """

    state: tuple[k.DType, ...] = (k.i32, k.i32, k.f32)

    def nothing(self) -> State:
        return [k.constant(0, k.i32), k.constant(2**31 - 1, k.i32), k.constant(0, k.f32)]

    def start(self, values: Sequence[k.Value], index: k.Value) -> State:
        bits = abs(values[0]).bits(k.i32)
        return [bits, bits - 1 & 2**31 - 1, abs(values[0])]

    def merge(self, a: State, b: State) -> State:
        return [k.maximum(a[0], b[0]), k.minimum(a[1], b[1]), a[2] + b[2]]

    def across_team(self, state: State) -> State:
        return [k.team.greatest(state[0]), k.team.least(state[1]), k.team.total(state[2])]

    def finish(self, state: State, count: k.Value) -> State:
        largest, least, total = state
        exponent = k.minimum(141 - (largest >> 23 & 255), 126)  # brings the largest to between 2^14 and 2^15
        scale = _power_of_two(exponent)
        loss = k.where(least.bits(k.f32) * scale < _FLOOR / _HARMLESS, _FLOOR, 0.0)
        return [exponent, loss, k.where(k.is_finite(total), total * scale, math.nan)]


def _power_of_two(exponent: k.Value) -> k.Value:
    return (exponent + 127 << 23).bits(k.f32)


def _split(value: k.Value, exponent: k.Value) -> list[k.Value]:
    scaled = value * _power_of_two(exponent)
    high = rounded(scaled, k.f16)
    return [high, scaled - high]


class Planes(NamedTuple):
    """An operand as (count, rows, padded depth) halves, and its rows' survey."""

    high: Array
    low: Array | None = None
    exponents: Array | None = None
    losses: Array | None = None
    sums: Array | None = None


def split(operand: Array, inner_axes: int, count: int, chunk: int) -> Planes:
    """It reads the operand through its strides, so a permuted one costs no copy."""
    outer, inner = operand.shape[:-inner_axes], operand.shape[-inner_axes:]
    survey = fold(_Survey(), [operand], range(len(outer), operand.ndim), (k.i32, k.f32, k.f32))
    depth = math.prod(inner)
    both = empty((2, *outer, -(-depth // chunk) * chunk), k.f16, operand.device)
    strides = (*both.strides[1:-1], *(math.prod(inner[axis + 1 :]) for axis in range(inner_axes)))
    halves = [half.restrided(operand.shape, strides) for half in both]
    map_into(halves, _split, [operand, survey[0][(..., *[None] * inner_axes)]])
    fill(both[..., depth:], 0)
    high, low = both.restrided((2, count, math.prod(outer) // count, both.shape[-1]))
    return Planes(high, low, *survey)


def split_to_keep(matrix: Array) -> Planes:
    """A float32 second operand of shape (columns, depth), for any number of products."""
    return split(matrix, 1, 1, _WIDEST_CHUNK)


def multiply(product: Product, epilogue: Epilogue, dtype: k.DType, kept: Planes | None = None) -> Array:
    (count, m, n, _), device = product.sizes, product.a.device
    is_split = product.a.dtype == k.f32
    tile = choose_tile(device, product, is_split)
    if kept is not None:
        a, b = split(product.a, 1, 1, _WIDEST_CHUNK), kept
    elif is_split:
        a, b = (split(operand, product.inner_axes, count, tile.chunk) for operand in product[:2])
    else:
        a, b = map(Planes, product.flat())
    out, depth = empty(product.shape, dtype, device), a.high.shape[2]
    tiles = count * -(-m // tile.side) * -(-n // tile.side)
    doubts = empty((tiles,), k.i32, device) if is_split else None
    constants: dict[str, Any] = tile._asdict()
    launch(
        _KERNEL, tiles, out, doubts, *a, *b, epilogue.bias, epilogue.residual,
        m, hint(n), hint(depth), *map(hint, a.high.strides), *map(hint, b.high.strides),
        whole=depth % tile.chunk == 0, activation=epilogue.activation, **constants,
    )  # fmt: skip
    if is_split:
        portable.mend(out, product, epilogue, portable.Doubts(doubts, tile.side))
    return out
