"""Reducing an output's taps along one axis: their weighted sum, or without weights their maximum.

A tap is one input element that an output reads. All resampling is built on this, and so is the CPU's transposed
pooling.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensight import kernel as k
from tensight.array import Array, from_host

_MOST_UNROLLED = 4
_MOST_UNROLLED_ON_GPU = 12  # in a loop, each tap would wait for its position and then for its pixel


class Tap(NamedTuple):
    """An input element's position along an axis, and its weight if the taps are summed."""

    position: Any
    weight: k.Value | None = None


class LoopedTaps(NamedTuple):
    """Taps that are read in a loop, since their number is known only at run time."""

    tap_count: k.Value
    tap: Callable[[k.Operand], Tap]


Taps: TypeAlias = Sequence[Tap] | LoopedTaps


class TapTable(NamedTuple):
    """The taps of each output along an axis. On the host it holds NumPy's arrays, of shape (taps, outputs)."""

    positions: Any
    weights: Any = None
    divisors: Any = None
    """What each output's sum is divided by, or None."""

    def upload_for(self, x: Array) -> "DeviceTapTable":
        """The table on the device of `x`, with its weights in the precision that `x` is summed in."""

        def upload(host: NDArray[Any] | None, dtype: k.DType) -> Array | None:
            return None if host is None else from_host(host.astype(dtype, order="C"), x.device, copy=True)

        taps, outputs = self.positions.shape
        arrays = map(upload, self, (k.i32, sum_type(x.dtype), sum_type(x.dtype)))
        most = _MOST_UNROLLED_ON_GPU if x.device.target.is_gpu else _MOST_UNROLLED
        return DeviceTapTable(TapTable(*arrays), outputs, (None,) * taps if taps <= most else taps)


class DeviceTapTable(NamedTuple):
    """A `TapTable` as a kernel's argument."""

    table: TapTable
    outputs: Any
    tap_count: Any
    """An integer; or for a few taps a tuple of so many Nones, whose length is compiled in, so that they unroll."""

    def taps(self, output: k.Value) -> Taps:
        positions, weights, _ = self.table

        def tap(number: k.Operand) -> Tap:
            at = output + self.outputs * number
            return Tap(positions[at], None if weights is None else weights[at])

        count = self.tap_count
        return list(map(tap, range(len(count)))) if type(count) is tuple else LoopedTaps(count, tap)


def sum_type(dtype: k.DType) -> k.DType:
    return k.f64 if dtype == k.f64 else k.f32


def reduce_taps(taps: Taps, read: Callable[[Any], list[k.Value]]) -> list[k.Value]:
    """Reduce over the taps. `read(position)` gives a list of elements, and each entry is reduced separately."""

    def load(tap: Tap) -> tuple[list[k.Value], Any]:
        return read(tap.position), tap.weight

    def accumulate(totals: Sequence[k.Value] | None, loaded: tuple[list[k.Value], Any]) -> list[k.Value]:
        values, weight = loaded
        if weight is None:
            return values if totals is None else list(map(k.maximum_or_nan, totals, values))
        # A NaN or an infinity under a weight of zero must not reach the sum.
        values = [k.where(weight != 0, v, 0) if v.dtype.kind == "f" else v.to(k.f32) for v in values]
        if totals is None:
            return [value * weight for value in values]
        # Left to choose which product to fuse, a compiler rounds a view's results differently from a copy's.
        return [k.fma(value, weight, total) for value, total in zip(values, totals, strict=True)]

    if not isinstance(taps, LoopedTaps):
        first, *others = map(load, taps)  # all before any arithmetic, so that they are in flight together
        return reduce(accumulate, others, accumulate(None, first))
    totals = [k.var(term) for term in accumulate(None, load(taps.tap(0)))]
    for number in k.loop(1, taps.tap_count):
        for total, value in zip(totals, accumulate(totals, load(taps.tap(number))), strict=True):
            total.set(value)
    return [total.get() for total in totals]


def saturate(value: k.Value, dtype: k.DType) -> k.Value:
    """A sum, rounded and clipped if it is to be stored as an integer."""
    if k.is_float(dtype) or value.dtype.kind != "f":
        return value
    return k.clamp(k.rint(value), int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
