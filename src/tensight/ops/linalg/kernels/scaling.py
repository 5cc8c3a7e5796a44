"""Exact scaling by powers of two, which keeps squares and products in range however large or small the entries."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tensight import kernel as k
from tensight.algorithms.exponents import joined, separated
from tensight.kernel.math.elementary import log

# The largest entry is scaled to about 2 to this power, the most at which fourth powers of column norms stay finite.
_TARGET_EXPONENT = {k.f32: 22, k.f64: 230}


def epsilon(dtype: k.DType) -> float:
    return float(np.finfo(dtype).eps)


def underflow_limit(dtype: k.DType) -> float:
    """A square under this may have lost digits to underflow."""
    return float(np.finfo(dtype).tiny) * 2**10


def magnitude_bits(entry: k.Value) -> k.Value:
    """The high 32 bits of `abs(entry)`, as an int32.

    They order as the magnitudes do, and are greatest for NaN, which WebGPU's float maximum would drop.
    """
    word = (entry.bits(k.i64) >> 32).to(k.i32) if entry.dtype == k.f64 else entry.bits(k.i32)
    return word & 2**31 - 1


def max_magnitude_bits(entries: Iterable[k.Value]) -> k.Value:
    return k.maximum(0, *map(magnitude_bits, entries))


def _bias(dtype: k.DType) -> int:
    return int(np.finfo(dtype).maxexp) - 1


def _exponent(bits: k.Value, dtype: k.DType) -> k.Value:
    """The unbiased exponent, from `magnitude_bits`."""
    return (bits >> np.finfo(dtype).nmant % 32) - _bias(dtype)


def _clamp_exponent(exponent: k.Value, dtype: k.DType) -> k.Value:
    """Clamp so that both the power of two and its reciprocal are normal numbers."""
    return k.clamp(exponent, 1 - _bias(dtype), _bias(dtype) - 1)


def _power_of_two(exponent: k.Value, dtype: k.DType) -> k.Value:
    field = (exponent + _bias(dtype)).to(k.i64 if dtype == k.f64 else k.i32)
    return (field << np.finfo(dtype).nmant).bits(dtype)


class MatrixScale(NamedTuple):
    """The power of two that brings a matrix to where its squares neither overflow nor underflow."""

    factor: k.Value
    inverse: k.Value
    finite: k.Value
    """Whether every entry is finite."""
    rounding_error: k.Value
    """About that of the largest entry, once it is scaled."""


def scale_for(max_bits: k.Value, dtype: k.DType) -> MatrixScale:
    """The scale of a matrix, given its `max_magnitude_bits`."""
    exponent = _exponent(max_bits, dtype)
    shift = _clamp_exponent(_TARGET_EXPONENT[dtype] - exponent, dtype)
    factor, inverse, largest = (_power_of_two(power, dtype) for power in (shift, -shift, exponent + shift))
    return MatrixScale(factor, inverse, exponent <= _bias(dtype), largest * epsilon(dtype))


class ScaledProduct:
    """A running product, such as a determinant, kept as a mantissa and an integer exponent.

    It overflows only if the final result does.
    """

    def __init__(self, dtype: k.DType) -> None:
        self._mantissa, self._exponent = k.var(1.0, dtype), k.var(0, k.i32)

    def multiply(self, factor: k.Value) -> None:
        self._mantissa.set(self._mantissa * self._absorb_exponent(factor))

    def renormalise(self) -> None:
        """Each factor can double the mantissa. Call this at least every 64 factors, so that it stays in range."""
        self._mantissa.set(self._absorb_exponent(self._mantissa.get()))

    def reduce_over_lanes(self, lanes: int) -> None:
        """Multiply together the products of each group of `lanes` neighbouring lanes of a subgroup."""
        self.renormalise()
        for level in range(lanes.bit_length() - 1):
            self._mantissa.set(self._mantissa * k.subgroup.shuffle_xor(self._mantissa.get(), 1 << level))
            self._exponent.set(self._exponent + k.subgroup.shuffle_xor(self._exponent.get(), 1 << level))

    def _absorb_exponent(self, factor: k.Value) -> k.Value:
        """Add the factor's exponent to the product's, and return its mantissa."""
        mantissa, exponent = separated(factor)
        self._exponent.set(self._exponent + exponent)
        return mantissa

    def outputs(self, out: k.Ref, logs: k.Ref | None) -> list[tuple[k.Ref, k.Value]]:
        """What to store in each array: the product; or with `logs`, its sign and the logarithm of its magnitude."""
        if logs is None:
            return [(out, joined(self._mantissa.get(), self._exponent.get(), 0.0))]
        self.renormalise()
        mantissa = self._mantissa.get()
        sign = k.where(k.is_nan(mantissa) | (mantissa == 0.0), abs(mantissa), 1.0)
        logarithm = k.fma(self._exponent.to(out.dtype), math.log(2), log(abs(mantissa)))
        return [(out, k.where(mantissa < 0.0, -sign, sign)), (logs, logarithm)]
