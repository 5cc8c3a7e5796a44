"""The arithmetic of one-sided Jacobi, which its schedules share."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tensight import kernel as k

MOST_SWEEPS = 40
# Entries are scaled to about 2**_HEADROOM, the most at which fourth powers of column norms stay finite.
_HEADROOM = {k.f32: 22, k.f64: 230}


def dot(a: Sequence[k.Value], b: Sequence[k.Value]) -> k.Value:
    return k.add_up(x * y for x, y in zip(a, b, strict=True))


def epsilon(dtype: k.DType) -> float:
    return float(np.finfo(dtype).eps)


def negligible(dtype: k.DType) -> float:
    """A square under this may have lost digits to underflow."""
    return float(np.finfo(dtype).tiny) * 2**10


def top_exponent(entries: Iterable[k.Value]) -> k.Value:
    """The largest exponent field, as int32. Bits are compared because WebGPU's maximum drops NaN."""
    fields = [
        ((entry.bits(k.i64) & 2**63 - 1) // 2**32).to(k.i32)
        if entry.dtype == k.f64
        else entry.bits(k.i32) & 2**31 - 1
        for entry in entries
    ]
    return k.maximum(0, *fields)


class Scale(NamedTuple):
    """The power of two that brings a matrix to where its squares neither overflow nor vanish."""

    factor: k.Value
    inverse: k.Value
    finite: k.Value
    """Whether every entry is finite."""


def scale_for(top: k.Value, dtype: k.DType) -> Scale:
    """`top` is the matrix's `top_exponent`."""
    info = np.finfo(dtype)
    bias, field = info.maxexp - 1, top >> info.nmant % 32
    shift = k.minimum(bias + _HEADROOM[dtype] - field, bias - 1)
    whole = k.i64 if dtype == k.f64 else k.i32
    factor, inverse = (((bias + power).to(whole) * 2**info.nmant).bits(dtype) for power in (shift, -shift))
    return Scale(factor, inverse, field <= 2 * bias)


def noise_level(square_norm: k.Value) -> k.Value:
    """The squared length under which a column is rounding noise, given the matrix's squared norm."""
    return square_norm * epsilon(square_norm.dtype) ** 2


class Rotation(NamedTuple):
    cos: k.Value
    sin: k.Value
    large: k.Value
    """Whether it may have disturbed other pairs by more than rounding, so that another sweep is needed."""

    def apply(self, a: Sequence[k.Value], b: Sequence[k.Value]) -> tuple[list[k.Value], list[k.Value]]:
        pairs = list(zip(a, b, strict=True))
        return [self.cos * x - self.sin * y for x, y in pairs], [
            self.cos * y + self.sin * x for x, y in pairs
        ]


def rotation(aa: k.Value, bb: k.Value, ab: k.Value, noise: k.Value, wanted: k.Value) -> Rotation:
    """The rotation that makes columns a and b orthogonal, given their dot products; none unless `wanted`.

    Convergence is quadratic, so a sweep of small angles between nearly orthogonal columns is the last, and
    no sweep is spent on finding that nothing is left to do.
    """
    eps = epsilon(ab.dtype)
    lengths, overlap = (aa + noise) * (bb + noise), ab * ab
    turn = wanted & (overlap > lengths * eps**2 + negligible(ab.dtype))
    gap = (bb - aa) * 0.5
    run = abs(gap) + k.sqrt(gap * gap + overlap)
    shrink = 1.0 / k.sqrt(run * run + overlap)
    cos, sin = k.where(turn, run * shrink, 1.0), k.where(turn, k.where(gap < 0.0, -ab, ab) * shrink, 0.0)
    # Between equal columns, rounding alone gives any angle: that must not keep the sweeps going.
    wide = (abs(sin) > math.sqrt(eps) / 2) & (overlap > lengths * (4 * eps) ** 2)
    return Rotation(cos, sin, turn & (wide | (overlap > lengths * (eps / 4))))
