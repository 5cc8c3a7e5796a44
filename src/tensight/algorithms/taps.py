"""Reducing the elements that an output reads along one axis: their weighted sum, or without weights their maximum.

Resampling is all of this kind, and so is pooling where it is done by tables.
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
    position: Any
    weight: k.Value | None = None


class Many(NamedTuple):
    """Taps whose number is known only at run time."""

    number: k.Value
    tap: Callable[[k.Operand], Tap]


Taps: TypeAlias = Sequence[Tap] | Many


class Table(NamedTuple):
    """The taps of each output along an axis. On the host it holds NumPy's arrays, of shape (taps, outputs)."""

    positions: Any
    weights: Any = None
    divisors: Any = None
    """One for each output's sum, if any."""

    def like(self, x: Array) -> "Uploaded":
        """On the device of `x`, and in the precision that `x` is summed in."""

        def upload(host: NDArray[Any] | None, dtype: k.DType) -> Array | None:
            return None if host is None else from_host(host.astype(dtype, order="C"), x.device, copy=True)

        taps, outputs = self.positions.shape
        arrays = map(upload, self, (k.i32, sum_type(x.dtype), sum_type(x.dtype)))
        most = _MOST_UNROLLED_ON_GPU if x.device.target.is_gpu else _MOST_UNROLLED
        return Uploaded(Table(*arrays), outputs, (None,) * taps if taps <= most else taps)


class Uploaded(NamedTuple):
    """A table as a kernel's argument."""

    table: Table
    outputs: Any
    number: Any
    """Of taps. A few are given as a tuple of that length, which compiles them in."""

    def taps(self, output: k.Value) -> Taps:
        positions, weights, _ = self.table

        def tap(number: k.Operand) -> Tap:
            at = output + self.outputs * number
            return Tap(positions[at], None if weights is None else weights[at])

        return (
            list(map(tap, range(len(self.number)))) if type(self.number) is tuple else Many(self.number, tap)
        )


def sum_type(dtype: k.DType) -> k.DType:
    return k.f64 if dtype == k.f64 else k.f32


def reduced(taps: Taps, read: Callable[[Any], list[k.Value]]) -> list[k.Value]:
    """`read` gives some elements at a position, which are reduced side by side."""

    def added(totals: Sequence[k.Value] | None, tap: Tap) -> list[k.Value]:
        values, weight = read(tap.position), tap.weight
        if weight is None:
            return values if totals is None else list(map(k.maximum_or_nan, totals, values))
        # An element without weight must not pass on its NaN.
        values = [k.where(weight != 0, v, 0) if v.dtype.kind == "f" else v.to(k.f32) for v in values]
        if totals is None:
            return [value * weight for value in values]
        # Left to choose which product to fuse, a compiler rounds a view's results differently from a copy's.
        return [k.fma(value, weight, total) for value, total in zip(values, totals, strict=True)]

    if not isinstance(taps, Many):
        return reduce(added, taps[1:], added(None, taps[0]))
    totals = [k.var(term) for term in added(None, taps.tap(0))]
    for number in k.loop(1, taps.number):
        for total, value in zip(totals, added(totals, taps.tap(number)), strict=True):
            total.set(value)
    return [total.get() for total in totals]


def fitted(value: k.Value, dtype: k.DType) -> k.Value:
    """A sum, rounded and clipped if it is to be stored as an integer."""
    if k.is_float(dtype) or value.dtype.kind != "f":
        return value
    return k.clamp(k.rint(value), int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
