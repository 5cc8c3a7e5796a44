"""The arithmetic of `softmax`, `log_softmax`, `layer_norm` and `normalize`, as stages that either schedule can run."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensight import kernel as k
from tensight.algorithms.reduce import State
from tensight.kernel.math.elementary import format_of, log1p


class Statistic(NamedTuple):
    """The sum over a slice of a term of each element, or else the greatest such term."""

    is_sum: bool
    term: Callable[[k.Value], k.Value]


class NormStage(NamedTuple):
    """Reduce a slice to some statistics, derive coefficients from those, and update each element by the coefficients.

    The next stage sees the updated elements.
    """

    statistics: list[Statistic]
    coefficients: Callable[..., State]
    """(length, *statistics) -> as many coefficients as there are statistics"""
    update: Callable[..., k.Value]
    """(element, *coefficients) -> element"""
    uses_previous: bool = False
    """Whether `coefficients` also takes those of the stage before, after its other arguments."""

    @property
    def identity(self) -> list[float]:
        return [0.0 if is_sum else -math.inf for is_sum, _ in self.statistics]

    def terms(self, element: k.Value) -> State:
        return [term(element) for _, term in self.statistics]

    def merge(self, a: Sequence[k.Value], b: Sequence[k.Value]) -> State:
        triples = zip(self.statistics, a, b, strict=True)
        return [x + y if is_sum else k.maximum(x, y) for (is_sum, _), x, y in triples]


def _greatest(term: Callable[[k.Value], k.Value]) -> Statistic:
    """The greatest term, ignoring NaN. A NaN still reaches every result, through the next stage's sum."""
    return Statistic(False, lambda x: k.where(k.is_nan(x), -math.inf, term(x)))


_SUM, _SUM_OF_SQUARES = Statistic(True, lambda x: x), Statistic(True, lambda x: x * x)


def unit_for(largest: k.Value) -> k.Value:
    """The power of two that scales a magnitude to near 1, where its square neither overflows nor underflows."""
    integer, mantissa, bias = format_of(largest)
    exponent = largest.bits(integer) & (2 * bias + 1) << mantissa
    negated = (2 * bias << mantissa) - k.clamp(exponent, 1 << mantissa, (2 * bias - 1) << mantissa)
    return negated.bits(largest.dtype)


def _inverse_norm(_: k.Value, square: k.Value) -> State:
    """1 / sqrt(square), or 1 for a slice of zeros."""
    return [1.0 / k.sqrt(k.where((square == 0.0) & ~k.is_nan(square), 1.0, square))]


def _log_softmax_stages(exp: Callable[[k.Value], k.Value]) -> list[NormStage]:
    """The greatest term of the sum is 1. Counting it apart keeps the digits of a result that is near zero."""

    def is_top(x: k.Value) -> k.Value:
        return (x == 0.0) & ~k.is_nan(x)

    sums = [
        Statistic(True, lambda x: k.where(is_top(x), 0.0, exp(x))),
        Statistic(True, lambda x: is_top(x).to(x.dtype)),
    ]
    return [
        NormStage(
            [_greatest(lambda x: x)], lambda _, top: [top], lambda x, top: k.optimization_barrier(x - top)
        ),
        NormStage(
            sums,
            lambda _, others, tops: [log1p(others + k.optimization_barrier(tops - 1.0)), tops],
            lambda x, log, _: x - log,
        ),
    ]


def _layer_norm_stages(dtype: k.DType, eps: float, length_bits: int) -> list[NormStage]:
    """The corrected two-pass algorithm: subtract a rough mean, then take the mean and variance of what is left.

    The first stage also finds the slice's magnitude, and divides it out of the elements and of `eps`. It sums the
    elements divided by `headroom`, which is more than their number, so that the sum cannot overflow.
    """
    limits, headroom = np.finfo(k.register_type(dtype)), 2.0**length_bits
    root_eps = min(math.sqrt(eps), float(limits.max))

    def rough_mean_and_unit(length: k.Value, total: k.Value, largest: k.Value) -> State:
        unit = unit_for(k.maximum(largest, root_eps))
        return [
            k.optimization_barrier(total * unit) * k.optimization_barrier(headroom / length.to(total.dtype)),
            unit,
        ]

    def mean_and_scale(
        length: k.Value, total: k.Value, squares: k.Value, _: k.Value, unit: k.Operand = 1
    ) -> State:
        inverse_length = k.optimization_barrier(1.0 / length.to(total.dtype))
        mean = k.optimization_barrier(total * inverse_length)
        # The remainder of that division makes a constant slice 0, and keeps a nearly constant one accurate.
        rest = k.optimization_barrier(k.fma(-mean, length, total))
        deviations = k.optimization_barrier(k.fma(-mean, total, squares)) - mean * rest
        variance = k.maximum(deviations, squares * float(limits.eps)) * inverse_length
        if eps:
            scaled = k.optimization_barrier(k.constant(root_eps, total.dtype) * unit)
            variance += k.maximum(scaled * scaled, float(limits.tiny))
        return [k.fma(rest, inverse_length, mean), 1.0 / k.sqrt(variance)]

    if dtype == k.f16:  # float32 holds all its sums and squares, so it needs no scaling
        first = NormStage(
            [_SUM], lambda length, total: [total / length], lambda x, mean: k.optimization_barrier(x - mean)
        )
    else:  # a NaN may spoil the greatest magnitude, since it spoils the mean anyway
        statistics = [
            Statistic(True, lambda x: k.optimization_barrier(x * (1 / headroom))),
            Statistic(False, abs),
        ]
        first = NormStage(
            statistics,
            rough_mean_and_unit,
            lambda x, mean, unit: k.optimization_barrier(k.fma(x, unit, -mean)),
        )
    second = NormStage(
        [_SUM, _SUM_OF_SQUARES],
        mean_and_scale,
        lambda x, mean, scale: k.optimization_barrier(x - mean) * scale,
        uses_previous=True,
    )
    return [first, second]


class Normalization(NamedTuple):
    """Which operation a kernel computes. It is compiled in."""

    name: str
    dtype: k.DType
    eps: float
    length_bits: int
    """For `layer_norm`, a slice has fewer than 2**length_bits elements."""

    def stages(self) -> list[NormStage]:
        times = k.Value.__mul__
        exp = k.fast_exp if self.dtype.itemsize == 2 else k.exp
        if self.name == "log_softmax":
            return _log_softmax_stages(exp)
        if self.name == "softmax":
            return [
                NormStage([_greatest(lambda x: x)], lambda _, top: [top], lambda x, top: exp(x - top)),
                NormStage([_SUM], lambda _, total: [1.0 / total], times),
            ]
        if self.name == "normalize":
            return [
                NormStage(
                    [_greatest(abs)],
                    lambda _, top: [unit_for(top)],
                    lambda x, unit: k.optimization_barrier(x * unit),
                ),
                NormStage([_SUM_OF_SQUARES], _inverse_norm, times),
            ]
        return _layer_norm_stages(self.dtype, self.eps, self.length_bits)


def affine(value: k.Value, parameters: Sequence[k.Value], has_weight: bool) -> k.Value:
    """`value * weight + bias`. `parameters` holds the weight, the bias, both or neither."""
    return k.add_up([value * parameters[0], *parameters[1:]] if has_weight else [value, *parameters])
