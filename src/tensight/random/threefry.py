"""Random numbers as a function of a key, a draw's number and an element's index, so that threads share no state.

The function is Threefry-2x32 with 20 rounds (Salmon and others, "Parallel random numbers: as easy as 1, 2, 3"). It
needs only 32-bit integers, so every device gives the same bits.
"""

import math
from typing import Literal, NamedTuple

from tensight import kernel as k
from tensight.algorithms.map.schedule import IndexRamp, map_into
from tensight.array import Array, empty
from tensight.array.core import Shape
from tensight.array.scalars import integer_operand
from tensight.graph import primitive
from tensight.kernel.math import elementary, trigonometry

Distribution = Literal["uniform", "normal", "integers"]
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def threefry(key: tuple[k.Value, k.Value], a: k.Value, b: k.Value) -> tuple[k.Value, k.Value]:
    """Two random words from a key and a counter, all uint32."""
    keys = (*key, key[0] ^ key[1] ^ _PARITY)
    a, b = a + keys[0], b + keys[1]
    for block in range(1, 6):
        for rotation in _ROTATIONS[(block - 1) % 2]:
            a = a + b
            b = (b << rotation | b >> 32 - rotation) ^ a
        a, b = a + keys[block % 3], b + keys[(block + 1) % 3] + block
    return a, b


def _high_product(a: k.Value, b: k.Value) -> k.Value:
    """The upper word of the product of two uint32, from their halves."""
    (a0, a1), (b0, b1) = ((x & 0xFFFF, x >> 16) for x in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 16)
    return a1 * b1 + (middle >> 16) + (a0 * b1 + (middle & 0xFFFF) >> 16)


def _fraction(words: tuple[k.Value, k.Value], dtype: k.DType) -> k.Value:
    """A uniform number from 0 up to but not including 1, with all the bits that the dtype holds."""
    high = (words[0] >> 8).bits(k.i32).to(dtype) * 2.0**-24
    return high if dtype == k.f32 else high + (words[1] >> 3).bits(k.i32).to(dtype) * 2.0**-53


class _Draw(NamedTuple):
    """The map function. A draw has two counters, of which only a normal number uses the second."""

    distribution: Distribution
    dtype: k.DType

    def __call__(self, index: k.Value, *numbers: k.Value) -> list[k.Value]:
        first, second, draw, span = (number.bits(k.u32) for number in numbers)
        words = threefry((first, second), index.to(k.u32), 2 * draw)
        if self.distribution == "uniform":
            return [_fraction(words, self.dtype)]
        if self.distribution == "integers":  # the whole part of `span` times a fraction of 64 bits
            low = words[0] * span
            return [_high_product(words[0], span) + (low + _high_product(words[1], span) < low).to(k.u32)]
        # Box and Muller's method.
        others = (
            words[::-1] if self.dtype == k.f32 else threefry((first, second), index.to(k.u32), 2 * draw + 1)
        )
        radius = k.sqrt(k.maximum(-2 * elementary.log(1 - _fraction(words, self.dtype)), 0))
        return [radius * trigonometry.cos(2 * math.pi * _fraction(others, self.dtype))]


@primitive
def drawn(
    key: Array, draw: int, shape: Shape, distribution: Distribution, dtype: k.DType, span: int
) -> Array:
    """`key` is two int32, and `draw` numbers the call. Integers are below `span`, whose bits are given as an int32."""
    result = empty(shape, dtype, key.device)
    numbers = (integer_operand(number, k.i32) for number in (draw, span))
    map_into(
        [result], _Draw(distribution, dtype), [IndexRamp(result.strides), key[0, ...], key[1, ...], *numbers]
    )
    return result
