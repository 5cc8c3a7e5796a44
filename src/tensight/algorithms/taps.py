"""Reducing an output's taps along one axis: their weighted sum, or without weights their maximum.

A tap is one input element that an output reads. All resampling is built on this, and so is the CPU's transposed
pooling.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensight import kernel as k
from tensight import symbolic
from tensight.array import Array, empty, launch
from tensight.array.recording import Recording, recording, recording_into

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


class OutputTaps(NamedTuple):
    """In a kernel, what a `TapRule` says of one output."""

    start: k.Value
    """Where its window starts, perhaps outside the axis. Each tap is in the window, or at the axis's nearest end."""
    tap: Callable[[k.Operand], Tap]
    divisor: k.Value | None = None
    """What its sum is divided by."""


class TapRule(NamedTuple):
    """How taps are worked out. It is compiled into the kernel that fills their tables."""

    function: Callable[..., OutputTaps]
    """Takes an axis's `rule_args`, an output's number, and then the `options`."""
    options: tuple[Hashable, ...]
    has_weights: bool
    has_divisors: bool = False


class AxisTaps(NamedTuple):
    """The sizes of one axis's table."""

    outputs: Any
    taps: Any
    extent: Any
    """The input elements that a window spans."""
    rule_args: Any
    channels: Any = 1
    """With more than one, the table is for a row of interleaved channels, and has an entry for each of each output."""
    steps: tuple[Any, Any] = (1, 0)
    """What a tap's pixel and its channel are multiplied by, to make the table's position."""


class TapTable(NamedTuple):
    """The taps of each output along an axis. Positions and weights have shape (taps, outputs)."""

    positions: Any
    weights: Any
    divisors: Any
    starts: Any
    """Like `divisors`, those of `OutputTaps`."""


class DeviceTapTable(NamedTuple):
    """A `TapTable` as a kernel's argument."""

    table: TapTable
    outputs: Any
    tap_count: Any
    """An integer; or for a few taps a tuple of so many Nones, whose length is compiled in, so that they unroll."""

    def taps(self, output: k.Value) -> Taps:
        positions, weights, *_ = self.table

        def tap(number: k.Operand) -> Tap:
            at = output + self.outputs * number
            return Tap(positions[at], None if weights is None else weights[at])

        count = self.tap_count
        return list(map(tap, range(len(count)))) if type(count) is tuple else LoopedTaps(count, tap)


def sum_type(dtype: k.DType) -> k.DType:
    return k.f64 if dtype == k.f64 else k.f32


@k.kernel()
def fill_tap_tables(tables: tuple[TapTable, ...], axes: tuple[AxisTaps, ...], *, rule: TapRule) -> None:
    """A thread works out one output's taps along each axis."""
    entry = k.position()[0]
    for table, axis in zip(tables, axes, strict=True):
        entries = axis.outputs * axis.channels
        with k.if_(entry < entries):
            output = entry // axis.channels
            found = rule.function(axis.rule_args, output, *rule.options)
            offset, table.starts[entry] = (entry - output * axis.channels) * axis.steps[1], found.start
            if found.divisor is not None:
                table.divisors[entry] = found.divisor
            for number in k.loop(0, axis.taps):
                position, weight = found.tap(number)
                table.positions[number * entries + entry] = position * axis.steps[0] + offset
                if rule.has_weights:
                    table.weights[number * entries + entry] = weight


def tap_tables(x: Array, rule: TapRule, axes: Sequence[AxisTaps]) -> list[DeviceTapTable]:
    """A table for each axis, on the device of `x`, with its weights in the precision that `x` is summed in.

    A plan for one size fills them once, as it is made. A symbolic plan fills them in each call, with the same kernel.
    """
    device, context, precision = x.device, recording.get(), sum_type(x.dtype)
    is_folded = type(context) is Recording and not context.is_dry and not symbolic.is_symbolic(tuple(axes))
    entries = [axis.outputs * axis.channels for axis in axes]
    with recording_into(None if is_folded else context):
        tables = tuple(
            TapTable(
                empty((axis.taps, count), k.i32, device),
                empty((axis.taps, count), precision, device) if rule.has_weights else None,
                empty((count,), precision, device) if rule.has_divisors else None,
                empty((count,), k.i32, device),
            )
            for axis, count in zip(axes, entries, strict=True)
        )
        launch(fill_tap_tables, symbolic.max(*entries), tables, tuple(axes), rule=rule)
    if is_folded and device.target.kind == "cuda":
        device.synchronize()  # the plan may run on another stream
    most = _MOST_UNROLLED_ON_GPU if device.target.is_gpu else _MOST_UNROLLED
    return [
        DeviceTapTable(table, count, (None,) * axis.taps if axis.taps <= most else axis.taps)
        for table, axis, count in zip(tables, axes, entries, strict=True)
    ]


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
