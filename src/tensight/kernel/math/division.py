"""Dividing by a size that is known only at launch, with a multiplication and a shift."""

import operator
from typing import Any, NamedTuple

from tensight import symbolic
from tensight.kernel.control import target
from tensight.kernel.ir import Word, i64, u32
from tensight.kernel.values import Value


class Divisor(NamedTuple):
    """A kernel argument that holds a size and the magic numbers that divide by it. Make it with `divisor`."""

    size: Any
    factor: Any
    shift: Any

    def divide(self, number: Value) -> tuple[Value, Value]:
        """The quotient and remainder of an index that is not negative."""
        if number.dtype == i64 or target().kind == "webgpu":  # neither has a double-width multiplication
            quotient = number // self.size
        else:
            product = number.bits(u32).to(i64) * self.factor.bits(u32).to(i64)
            quotient = (product >> self.shift).to(number.dtype)
        return quotient, number - quotient * self.size


def divisor(size: int) -> Divisor:
    """Granlund and Montgomery's method: the factor is 2**shift / size rounded up, which is exact below 2**31."""
    shift = 31 + symbolic.computed(int.bit_length, size - 1)
    factor = -(-symbolic.computed(operator.lshift, 1, shift) // size)
    # The factor's top bit is always set, so as an int32 it is negative.
    return Divisor(size, symbolic.typed(Word, factor - (1 << 32)), symbolic.typed(Word, shift))
