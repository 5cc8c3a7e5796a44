"""What pooling computes, however the work is divided among threads: reading taps, merging them and storing."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from tensight import kernel as k
from tensight.algorithms.image_batches import GridDivisors, flat_index, unravel_index
from tensight.algorithms.rounding import ceil_div, round_up
from tensight.algorithms.windows import WindowAxis

PoolKind: TypeAlias = Literal["max", "mean", "padded_mean"]
"""The last is a mean that counts padding as zeros."""

# The number of negative NaNs in float32. `_ordered_bits` puts them lowest, and subtracting this wraps them to the top.
_NEGATIVE_NANS = 2**23 - 1


class PassArrays(NamedTuple):
    """The arrays of one pass, each of shape (batch, *pooled axes, inner). Only the first source can be strided."""

    source: Any
    target: Any
    indices: Any
    """Where each maximum was found, if that is wanted."""
    carried: Any
    """The indices that the pass before found, along later axes."""


class PassSizes(NamedTuple):
    """The run-time sizes of one pass, beside those of its axes."""

    divisors: GridDivisors
    inner: Any
    """The size of the arrays' last axis, or None if a row's columns are neighbours in memory."""
    strides: tuple[Any, ...]
    """The source's strides, along the batch and the pooled axes."""
    source_end: Any
    """The elements from the source's first to just past its last."""
    batches: Any
    carried_span: Any
    """The number of values that a carried index can have."""


class Partial(NamedTuple):
    """The reduction of some of a window's taps, with the position of their maximum if that is wanted."""

    value: k.Value
    index: Any = None


def window_start(axis: WindowAxis, output: Any) -> Any:
    return output * axis.stride - axis.before


def is_inside(axis: WindowAxis, position: k.Value) -> k.Value:
    return (position >= 0) & (position < axis.length)


def nearest_inside(axis: WindowAxis, position: k.Value, *, low: bool = True, high: bool = True) -> k.Value:
    """The closest tap of the same window that is not padding. Reading that again changes no maximum."""
    last, step = axis.length - 1, axis.dilation
    if type(step) is int and step == 1:
        position = k.maximum(position, 0) if low else position
        return k.minimum(position, last) if high else position
    position = position + round_up(k.maximum(-position, 0), step)
    return k.clamp(position - round_up(k.maximum(position - last, 0), step), 0, last)


def tap_count(kind: PoolKind, axis: WindowAxis, output: k.Value) -> k.Value:
    """How many of a window's taps an average counts."""
    start, step = window_start(axis, output), axis.dilation
    if kind == "padded_mean":
        return k.minimum(ceil_div(axis.length + axis.after - start, step), axis.size)
    reached = k.minimum(ceil_div(axis.length - start, step), axis.size)
    skipped: k.Value = ceil_div(k.maximum(-start, 0), step)
    return reached - skipped


class PoolReduction:
    """The arithmetic of one pass, inside a kernel."""

    def __init__(self, kind: PoolKind, arrays: PassArrays, axes: Sequence[WindowAxis], sizes: PassSizes):
        self.kind, self.arrays, self.axes, self.sizes = kind, arrays, axes, sizes
        self.inner: Any = 1 if sizes.inner is None else sizes.inner
        self.strides = [*sizes.strides[1:-1], 1 if sizes.inner is None else sizes.strides[-1]]
        self.source: k.Ref = arrays.source
        self.dtype = k.register_type(arrays.source.dtype)
        # WebGPU needs six instructions for a maximum that keeps NaN, and one for that of integers in the floats' order.
        plain_maximum = kind == "max" and arrays.indices is None
        self.uses_ordered_bits = plain_maximum and self.dtype == k.f32 and k.target().kind == "webgpu"
        self.dtype = k.i32 if self.uses_ordered_bits else self.dtype
        lowest = -math.inf if self.dtype.kind == "f" else int(np.iinfo(self.dtype).min)
        self.identity = lowest if kind == "max" else 0
        # Terms and their count are scaled by one power of two, so that a sum overflows only if its mean does.
        taps: Any = math.prod(axis.size for axis in axes)
        can_overflow = kind != "max" and arrays.source.dtype != k.f16
        # A window whose size is known only at run time is scaled as if it had 2^20 taps.
        self._scale = 0.5 ** (taps.bit_length() if isinstance(taps, int) else 20) if can_overflow else 1

    def start(self, value: k.Value, at: k.Value, pixel: Callable[[], k.Value]) -> Partial:
        """One element's `Partial`: `at` is its offset in the source, and `pixel()` its index in the pooled axes."""
        if self._scale != 1:
            return Partial(k.optimization_barrier(value * self._scale))
        if self.uses_ordered_bits:
            return Partial(_ordered_bits(value.bits(k.i32)) - _NEGATIVE_NANS)
        if self.arrays.indices is None:
            return Partial(value)
        if self.arrays.carried is None:
            return Partial(value, pixel())
        return Partial(value, pixel() * self.sizes.carried_span + self.arrays.carried[at])

    def masked(self, partial: Partial, inside: k.Value) -> Partial:
        """`partial` where `inside` holds, and the reduction's identity in the padding."""
        return partial._replace(value=k.where(inside, partial.value, self.identity))

    def merge(self, earlier: Partial, later: Partial) -> Partial:
        """Of equal maxima, and of two NaNs, the `earlier` one's index is kept."""
        first, second = earlier.value, later.value
        if self.kind != "max":
            return Partial(first + second)
        if earlier.index is None:
            return Partial(k.maximum_or_nan(first, second))
        keeps_first = first >= second
        if self.dtype.kind == "f":
            keeps_first = k.is_nan(first) | (keeps_first & ~k.is_nan(second))
        return Partial(k.where(keeps_first, first, second), k.where(keeps_first, earlier.index, later.index))

    def finish(self, partial: Partial, counts: Iterable[k.Value]) -> Partial:
        """A whole window's result. `counts` are the taps that a mean counts along each axis."""
        if self.uses_ordered_bits:
            return Partial(_ordered_bits(partial.value + _NEGATIVE_NANS).bits(k.f32))
        if self.kind == "max":
            return partial
        total, factors = partial.value, list(counts)
        factors[0] = factors[0] * self._scale
        count = math.prod(factors)
        if k.target().kind != "cuda":
            return Partial(total / count)
        # CUDA's division is a call with a branch. A tile shares these reciprocals, and Newton's step rounds well.
        reciprocal = math.prod(1 / factor for factor in factors)
        guess = total * reciprocal
        better = k.fma(k.fma(-guess, count, total), reciprocal, guess)
        return Partial(k.where(k.is_nan(better), guess, better))

    def tap_count(self, axis: WindowAxis, output: k.Value) -> k.Value:
        return tap_count(self.kind, axis, output).to(self.dtype)

    def store(
        self, batch: k.Value, outputs: Sequence[k.Value], channel: Any, partials: Sequence[Partial]
    ) -> None:
        """Store results that are neighbours in memory, at an aligned address."""
        at = flat_index([axis.outputs for axis in self.axes], outputs, batch) * self.inner + channel
        self.arrays.target.store_wide(at, [partial.value for partial in partials], aligned=len(partials) > 1)
        if self.arrays.indices is not None:
            self.arrays.indices.store_wide(
                at, [partial.index for partial in partials], aligned=len(partials) > 1
            )

    def one_output(self, batch: k.Value, outputs: Sequence[k.Value], channel: Any) -> None:
        """Compute and write one output, in a loop over its taps."""
        axes, source = self.axes, self.source
        lengths = [axis.length for axis in axes]
        starts = list(map(window_start, axes, outputs))

        def read(positions: Sequence[k.Value]) -> Partial:
            start = batch * self.sizes.strides[0] + channel
            at = start + k.add_up(map(k.Value.__mul__, positions, self.strides))
            return self.start(source[at], at, lambda: flat_index(lengths, positions))

        value = k.var(self.identity, self.dtype)
        index = None
        if self.arrays.indices is not None:
            index = k.var(read(list(map(nearest_inside, axes, starts))).index)
        for number in k.loop(0, math.prod(axis.size for axis in axes)):
            taps = unravel_index(number, [axis.size for axis in axes[1:]])
            positions = [
                start + tap * axis.dilation for axis, start, tap in zip(axes, starts, taps, strict=True)
            ]
            with k.if_(all_of(list(map(is_inside, axes, positions)))):
                merged = self.merge(Partial(value, index), read(positions))
                value.set(merged.value)
                if index is not None:
                    index.set(merged.index)
        total = self.finish(Partial(value, index), map(self.tap_count, axes, outputs))
        self.store(batch, outputs, channel, [total])


def _ordered_bits(bits: k.Value) -> k.Value:
    """Map a float32's bits to an int32 that is ordered as the floats are. It is its own inverse."""
    return bits ^ (bits >> 31 & 2**31 - 1)


def all_of(conditions: Sequence[k.Value]) -> k.Value:
    first, *others = conditions
    return first & all_of(others) if others else first
