"""Splits a float32 operand into three bfloat16s, for the tensor cores of a backward pass.

A product then costs twice what those of `split_float` do. But a bfloat16 has float32's range, so there is no scale, no
error bound and no fallback, which gradients would often need: their magnitudes vary far more than those of activations.
"""

from tensight import kernel as k
from tensight.algorithms.copy import copy_into
from tensight.algorithms.map.schedule import map_into
from tensight.algorithms.split_float import FAST_FLOAT16_CARDS
from tensight.array import Array
from tensight.kernel.math.narrow import rounded


def suits_tensor_cores(operand: Array) -> bool:
    """Whether its device multiplies the terms of this dtype faster on tensor cores than without them."""
    card = operand.device.tensor_cores
    return (
        card in FAST_FLOAT16_CARDS if operand.dtype == k.f32 else bool(card) and operand.dtype.itemsize == 2
    )


def term_layout(dtype: k.DType) -> tuple[int, k.DType]:
    """How many terms an operand is split into, and their dtype. Half precision is its own single term."""
    return (3, k.bfloat16()) if dtype == k.f32 else (1, dtype)


def _terms(value: k.Value) -> list[k.Value]:
    high = (value.bits(k.i32) & -0x10000).bits(k.f32)  # truncated, since rounding could give infinity
    middle = rounded(value - high, k.bfloat16())
    return [high, middle, value - high - middle]


def split_into(terms: Array, operand: Array) -> None:
    """Fill `terms[0]`, `terms[1]` and so on, whose sum is then exactly the operand."""
    if operand.dtype == k.f32:
        map_into([terms[n] for n in range(3)], _terms, [operand])
    else:
        copy_into(terms[0], operand)
