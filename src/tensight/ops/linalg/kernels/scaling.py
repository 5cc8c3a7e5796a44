"""Exact scaling by powers of two, which keeps squares and products in range whatever a matrix's size."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tensight import kernel as k

# Entries are scaled to about 2**_HEADROOM, the most at which fourth powers of column lengths stay finite.
_HEADROOM = {k.f32: 22, k.f64: 230}


def epsilon(dtype: k.DType) -> float:
    return float(np.finfo(dtype).eps)


def negligible(dtype: k.DType) -> float:
    """A square under this may have lost digits to underflow."""
    return float(np.finfo(dtype).tiny) * 2**10


def magnitude(entry: k.Value) -> k.Value:
    """An int32 that grows with the entry's size, and is greatest for NaN, which WebGPU's maximum would drop."""
    word = (entry.bits(k.i64) >> 32).to(k.i32) if entry.dtype == k.f64 else entry.bits(k.i32)
    return word & 2**31 - 1


def top_magnitude(entries: Iterable[k.Value]) -> k.Value:
    return k.maximum(0, *map(magnitude, entries))


def _bias(dtype: k.DType) -> int:
    return int(np.finfo(dtype).maxexp) - 1


def _exponent(top: k.Value, dtype: k.DType) -> k.Value:
    return (top >> np.finfo(dtype).nmant % 32) - _bias(dtype)


def _bounded(exponent: k.Value, dtype: k.DType) -> k.Value:
    return k.clamp(exponent, 1 - _bias(dtype), _bias(dtype) - 1)


def _power_of_two(exponent: k.Value, dtype: k.DType) -> k.Value:
    field = (exponent + _bias(dtype)).to(k.i64 if dtype == k.f64 else k.i32)
    return (field << np.finfo(dtype).nmant).bits(dtype)


class Scale(NamedTuple):
    """The power of two that brings a matrix to where its squares neither overflow nor vanish."""

    factor: k.Value
    inverse: k.Value
    finite: k.Value
    """Whether every entry is finite."""


def scale_for(top: k.Value, dtype: k.DType) -> Scale:
    """`top` is the matrix's `top_magnitude`."""
    exponent = _exponent(top, dtype)
    shift = _bounded(_HEADROOM[dtype] - exponent, dtype)
    return Scale(_power_of_two(shift, dtype), _power_of_two(-shift, dtype), exponent <= _bias(dtype))


class Product:
    """A product with its exponent kept apart so that it overflows only if the result does."""

    def __init__(self, dtype: k.DType) -> None:
        self._fraction, self._exponent = k.var(1.0, dtype), k.var(0, k.i32)

    def include(self, factor: k.Value) -> None:
        self._fraction.set(self._fraction * self._stripped(factor))

    def settle(self) -> None:
        """Make room for another 64 factors."""
        self._fraction.set(self._stripped(self._fraction.get()))

    def join(self, lanes: int) -> None:
        """Include the factors of the other lanes, in a group of so many of a subgroup's."""
        self.settle()
        for level in range(lanes.bit_length() - 1):
            self._fraction.set(self._fraction * k.subgroup.shuffle_xor(self._fraction.get(), 1 << level))
            self._exponent.set(self._exponent + k.subgroup.shuffle_xor(self._exponent.get(), 1 << level))

    def _stripped(self, factor: k.Value) -> k.Value:
        exponent = _bounded(_exponent(magnitude(factor), factor.dtype), factor.dtype)
        self._exponent.set(self._exponent + exponent)
        return factor * _power_of_two(-exponent, factor.dtype)

    def result(self) -> k.Value:
        dtype = self._fraction.dtype
        first = _bounded(self._exponent >> 1, dtype)
        second = _bounded(self._exponent - first, dtype)
        partial = self._fraction * _power_of_two(first, dtype)
        return k.fma(partial, _power_of_two(second, dtype), 0.0)
