"""What pooling computes, apart from how the work is shared out: reading, merging and writing."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from tensight import kernel as k
from tensight.algorithms.image_batches import Items, digits, flat_index
from tensight.algorithms.rounding import ceil_div, round_up
from tensight.algorithms.windows import Axis

Kind: TypeAlias = Literal["max", "mean", "padded_mean"]

_NANS = 2**23 - 1  # the negative NaNs, which subtracting this wraps round from the bottom to the top


class Arrays(NamedTuple):
    """The arrays of one pass, each of shape (batch, *pooled axes, inner). Only the first source can have gaps."""

    source: Any
    target: Any
    indices: Any
    """Where each maximum was found, if that is wanted."""
    carried: Any
    """The indices from the pass before, over later axes."""


class Sizes(NamedTuple):
    """What a pass's kernel is told beside its arrays and axes."""

    items: Items
    inner: Any
    """None if a row's columns are neighbours."""
    pitches: tuple[Any, ...]
    """The source's strides, along the batch and the pooled axes."""
    reach: Any
    """The elements from the source's first to just past its last."""
    batches: Any
    carried_span: Any
    """The number of values that a carried index can have."""


class Cell(NamedTuple):
    """The reduction of some taps."""

    value: k.Value
    index: Any = None


def window_start(axis: Axis, output: Any) -> Any:
    return output * axis.stride - axis.before


def is_real(axis: Axis, position: k.Value) -> k.Value:
    return (position >= 0) & (position < axis.length)


def nearest_real(axis: Axis, position: k.Value, *, low: bool = True, high: bool = True) -> k.Value:
    """The closest tap of the same window that is not padding. Reading that again changes no maximum."""
    last, step = axis.length - 1, axis.dilation
    if step == 1:
        position = k.maximum(position, 0) if low else position
        return k.minimum(position, last) if high else position
    position = position + round_up(k.maximum(-position, 0), step)
    return k.clamp(position - round_up(k.maximum(position - last, 0), step), 0, last)


def divisor(kind: Kind, axis: Axis, output: k.Value) -> k.Value:
    """How many of a window's taps an average counts."""
    start, step = window_start(axis, output), axis.dilation
    if kind == "padded_mean":
        return k.minimum(ceil_div(axis.length + axis.after - start, step), axis.size)
    reached = k.minimum(ceil_div(axis.length - start, step), axis.size)
    skipped: k.Value = ceil_div(k.maximum(-start, 0), step)
    return reached - skipped


class Reduction:
    """One pass, inside a kernel."""

    def __init__(self, kind: Kind, arrays: Arrays, axes: Sequence[Axis], sizes: Sizes):
        self.kind, self.arrays, self.axes, self.sizes = kind, arrays, axes, sizes
        self.inner: Any = 1 if sizes.inner is None else sizes.inner
        self.pitches = [*sizes.pitches[1:-1], 1 if sizes.inner is None else sizes.pitches[-1]]
        self.source: k.Ref = arrays.source
        self.dtype = k.register_type(arrays.source.dtype)
        # WebGPU needs six instructions for a maximum that keeps NaN, and one for that of two ranks.
        plain_maximum = kind == "max" and arrays.indices is None
        self.ranked = plain_maximum and self.dtype == k.f32 and k.target().kind == "webgpu"
        self.dtype = k.i32 if self.ranked else self.dtype
        lowest = -math.inf if self.dtype.kind == "f" else int(np.iinfo(self.dtype).min)
        self.padding = lowest if kind == "max" else 0
        # Terms and their count are scaled by one power of two, so that a sum overflows only if its mean does.
        taps: Any = math.prod(axis.size for axis in axes)
        can_overflow = kind != "max" and arrays.source.dtype != k.f16
        self._shrink = 0.5 ** (taps.bit_length() if isinstance(taps, int) else 20) if can_overflow else 1

    def cell(self, value: k.Value, at: k.Value, pixel: Callable[[], k.Value]) -> Cell:
        """The source's element `at`, which is number `pixel()` along the pooled axes."""
        if self._shrink != 1:
            return Cell(k.pinned(value * self._shrink))
        if self.arrays.indices is None:
            return Cell(_flipped(value.bits(k.i32)) - _NANS if self.ranked else value)
        if self.arrays.carried is None:
            return Cell(value, pixel())
        return Cell(value, pixel() * self.sizes.carried_span + self.arrays.carried[at])

    def padded(self, cell: Cell, real: k.Value) -> Cell:
        return cell._replace(value=k.where(real, cell.value, self.padding))

    def merge(self, earlier: Cell, later: Cell) -> Cell:
        first, second = earlier.value, later.value
        if self.kind != "max":
            return Cell(first + second)
        if earlier.index is None:
            return Cell(k.maximum_or_nan(first, second))
        stays = first >= second
        if self.dtype.kind == "f":
            stays = k.is_nan(first) | (stays & ~k.is_nan(second))
        return Cell(k.where(stays, first, second), k.where(stays, earlier.index, later.index))

    def finish(self, cell: Cell, counts: Iterable[k.Value]) -> Cell:
        if self.kind == "max":
            return Cell(_flipped(cell.value + _NANS).bits(k.f32)) if self.ranked else cell
        total, factors = cell.value, list(counts)
        factors[0] = factors[0] * self._shrink
        count = math.prod(factors)
        if k.target().kind != "cuda":
            return Cell(total / count)
        # CUDA's division is a call with a branch. A tile shares these reciprocals, and Newton's step rounds well.
        reciprocal = math.prod(1 / factor for factor in factors)
        guess = total * reciprocal
        better = k.fma(k.fma(-guess, count, total), reciprocal, guess)
        return Cell(k.where(k.is_nan(better), guess, better))

    def divisor(self, axis: Axis, output: k.Value) -> k.Value:
        return divisor(self.kind, axis, output).to(self.dtype)

    def store(self, batch: k.Value, outputs: Sequence[k.Value], channel: Any, cells: Sequence[Cell]) -> None:
        """Write cells that are neighbours in memory, and aligned."""
        at = flat_index([axis.outputs for axis in self.axes], outputs, batch) * self.inner + channel
        self.arrays.target.store_wide(at, [cell.value for cell in cells], aligned=len(cells) > 1)
        if self.arrays.indices is not None:
            self.arrays.indices.store_wide(at, [cell.index for cell in cells], aligned=len(cells) > 1)

    def one_output(self, batch: k.Value, outputs: Sequence[k.Value], channel: Any) -> None:
        """Compute and write one output, in a loop over its taps."""
        axes, source = self.axes, self.source
        lengths = [axis.length for axis in axes]
        starts = list(map(window_start, axes, outputs))

        def read(positions: Sequence[k.Value]) -> Cell:
            at = (
                batch * self.sizes.pitches[0]
                + channel
                + k.add_up(map(k.Value.__mul__, positions, self.pitches))
            )
            return self.cell(source[at], at, lambda: flat_index(lengths, positions))

        value = k.var(self.padding, self.dtype)
        index = (
            None if self.arrays.indices is None else k.var(read(list(map(nearest_real, axes, starts))).index)
        )
        for number in k.loop(0, math.prod(axis.size for axis in axes)):
            taps = digits(number, [axis.size for axis in axes[1:]])
            positions = [
                start + tap * axis.dilation for axis, start, tap in zip(axes, starts, taps, strict=True)
            ]
            with k.if_(all_of(list(map(is_real, axes, positions)))):
                merged = self.merge(Cell(value, index), read(positions))
                value.set(merged.value)
                if index is not None:
                    index.set(merged.index)
        total = self.finish(Cell(value, index), map(self.divisor, axes, outputs))
        self.store(batch, outputs, channel, [total])


def _flipped(bits: k.Value) -> k.Value:
    """A float32's bits in the order of the numbers, and back."""
    return bits ^ (bits >> 31 & 2**31 - 1)


def all_of(conditions: Sequence[k.Value]) -> k.Value:
    first, *others = conditions
    return first & all_of(others) if others else first
