"""Splits a float32 operand into a high and a low float16, for tensor cores.

Each row is first scaled by its own power of two, to fit float16's range, and its low halves by `LOW_SCALE` more.
Elements far below the row's largest still lose bits to underflow, so each row also gets the numbers from which a kernel
can bound that error.
"""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import chain
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.axis_slices import (
    SliceGroup,
    SliceThread,
    State,
    aligned_width,
    innermost_axis,
    launch_per_slice,
)
from tensight.algorithms.rounding import round_up
from tensight.algorithms.views import reshaped
from tensight.array import Array, empty
from tensight.kernel.math.narrow import rounded

FAST_FLOAT16_CARDS = (80, 90, 100, 103)
"""Compute capabilities on which a float32 is worth splitting. On others, three narrow products cost more than one in
float32.
"""
LOW_SCALE = 2.0**12
"""The most that keeps every low half finite. It puts off their underflow until the high halves have run out too."""
_LEAST_NORMAL = 2.0**-14  # of float16. A scaled element below it underflows
# The most that underflow then takes from a term, for each unit of its other factor. It covers the low half's own loss,
# the product of the two low halves, which is dropped, and the tensor cores' truncation of the small sums.
_UNDERFLOW_ERROR = 2.0**-35
# The fraction of an output that underflow may take. With the split's own rounding, errors stay under 1e-5.
_TOLERATED_ERROR = 3e-6
# A scale's exponent must lie here, or undoing one operand's scale before the other's could leave float32's range.
_EXPONENT_RANGE = (-80, 112)


class _RowStatistics(NamedTuple):
    """A reducer that gives the last three fields of `SplitOperand` for a row.

    Its state is the row's greatest magnitude and its least nonzero one, both as bits, and the sum of its magnitudes.
    """

    state: tuple[k.DType, ...] = (k.i32, k.i32, k.f32)

    def identity(self) -> State:
        return [k.constant(0, k.i32), k.constant(2**31 - 1, k.i32), k.constant(0, k.f32)]

    def start(self, values: Sequence[k.Value], index: k.Value) -> State:
        # NaN reaches the right outputs through the halves, so it has no say in the scale.
        magnitude = k.where(k.is_nan(values[0]), 0.0, abs(values[0]))
        bits = magnitude.bits(k.i32)
        # Subtracting 1 wraps zero round to the greatest int32, so that the minimum passes over it.
        return [bits, bits - 1 & 2**31 - 1, magnitude]

    def merge(self, a: State, b: State) -> State:
        return [k.maximum(a[0], b[0]), k.minimum(a[1], b[1]), a[2] + b[2]]

    def finish(self, state: State, count: k.Value) -> State:
        largest, least, total = state
        # This brings the largest to between 2^14 and 2^15: 141 is 14 plus float32's exponent bias.
        exponent = k.minimum(141 - (largest >> 23 & 255), 126)
        scale = (exponent + 127 << 23).bits(k.f32)
        underflow_bound = k.where(
            least.bits(k.f32) * scale < _LEAST_NORMAL,
            _UNDERFLOW_ERROR / _TOLERATED_ERROR,
            0.0,
        )
        low, high = _EXPONENT_RANGE
        is_in_range = k.is_finite(total) & (exponent >= low) & ((exponent <= high) | (largest == 0))
        return [_inverse(scale), underflow_bound, k.where(is_in_range, total * scale, math.nan)]


def _inverse(power_of_two: k.Value) -> k.Value:
    """The exact reciprocal, by negating the exponent."""
    return ((254 << 23) - power_of_two.bits(k.i32)).bits(k.f32)


def _split(value: k.Value, inverse_scale: k.Value) -> list[k.Value]:
    scaled = value * _inverse(inverse_scale)
    high = rounded(scaled, k.f16)
    return [high, (scaled - high) * LOW_SCALE]


class SplitOperand(NamedTuple):
    """A float32 operand as two float16 arrays of shape (count, rows, padded depth), and three numbers for each row."""

    high: Any
    low: Any
    """None under `precision("fast")`."""
    inverse_scales: Any
    """The factor that turns `high + low / LOW_SCALE` back into the operand."""
    underflow_bounds: Any
    """`_UNDERFLOW_ERROR` divided by `_TOLERATED_ERROR`, or 0 if no element underflows."""
    l1_norms: Any
    """The sum of the scaled magnitudes. NaN if the row has an infinity or is out of range, which flags its outputs."""


def _split_float32_rows(thread: SliceThread, pitch: k.Value, *, load_width: int, in_flight: int) -> None:
    """A thread group finds one row's scale, and then splits the row, from its registers or the cache.

    The arrays are the source, the last three fields of `SplitOperand`, and the halves. The source allows aligned
    loads of `load_width` elements. A thread loads `in_flight` runs of the group's width before it uses any.
    """
    statistics, (source, *_), group = _RowStatistics(), thread.arrays, thread.group
    step = in_flight * group.step

    def starts(first: k.Value) -> list[k.Value]:
        return [first + number * group.step + thread.rank * group.width for number in range(in_flight)]

    held = [k.var(0, k.f32) for _ in range(in_flight * group.width)]

    def read(first: k.Value) -> None:
        """Into `held`, with zeros past the row's end."""
        positions = (start + n for start in starts(first) for n in range(0, group.width, load_width))
        loads = (
            source.load_wide(thread.offset(0, at), load_width, aligned=True, mask=at < thread.length)
            for at in positions
        )
        for variable, value in zip(held, chain(*loads), strict=True):
            variable.set(value)

    # The group's spare rows, which only fill the last workgroup, read and write nothing.
    stop = k.where(thread.stop > 0, pitch, 0)
    state = [k.var(value) for value in statistics.identity()]
    for first in k.loop(0, stop, step):
        read(first)
        seen = [statistics.start([value.get()], first) for value in held]
        for variable, value in zip(
            state, reduce(statistics.merge, seen, [x.get() for x in state]), strict=True
        ):
            variable.set(value)
    results = statistics.finish(thread.reduce(statistics.merge, [x.get() for x in state]), thread.length)
    with k.if_((stop > 0) & (thread.rank == 0)):
        for number, result in enumerate(results, 1):
            thread.arrays[number][thread.offset(number, 0)] = result
    # Go backwards, because the end of the row is still held, and what came just before is the likeliest to be cached.
    for distance in k.loop(0, stop, step):
        first = (pitch - 1) // step * step - distance
        for run, start in enumerate(starts(first)):
            values = held[run * group.width :][: group.width]
            halves = zip(*(_split(value.get(), results[0]) for value in values), strict=True)
            with k.if_(start < pitch):
                for number, half in zip(range(4, len(thread.arrays)), halves, strict=False):
                    thread.arrays[number].store_wide(thread.offset(number, start), half, aligned=True)
        with k.if_(first > 0):
            read(first - step)


def _choose_group(matrix: Array) -> tuple[SliceGroup, int]:
    """The threads that share a row, and the runs that each has in flight. They hold a row of up to 4,096 at once."""
    depth, target = matrix.shape[-1], matrix.device.target
    if not target.is_gpu:
        return SliceGroup(target.lanes, 4), 2
    if innermost_axis(matrix) == matrix.ndim - 1:
        return (SliceGroup(32, 4), 4) if depth <= 1024 else (SliceGroup(128, 4), 8)
    # The operand is transposed, so the threads of neighbouring rows are interleaved.
    return (SliceGroup(16, 8, 16), 2) if depth <= 512 else (SliceGroup(64, 8, 8), 4 if depth <= 2048 else 8)


def split(operand: Array, inner_axes: int, count: int, chunk: int, is_fast: bool) -> SplitOperand:
    """Split `count` matrices whose rows run along the last `inner_axes` axes, padding rows to a multiple of `chunk`.

    The operand is read through its strides, and is copied only if those axes do not merge.
    """
    outer, depth, device = operand.shape[:-inner_axes], math.prod(operand.shape[-inner_axes:]), operand.device
    matrix, axis, pitch = reshaped(operand, (*outer, depth)), len(outer), round_up(depth, chunk)
    statistics = [empty(outer, k.f32, device) for _ in range(3)]
    halves = [empty((*outer, pitch), k.f16, device) for _ in range(2 - is_fast)]
    group, in_flight = _choose_group(matrix)
    order = [*sorted(range(axis), key=lambda n: -abs(matrix.strides[n])), axis]
    launch_per_slice(
        _split_float32_rows, group, [x.permuted(order) for x in (matrix, *(x[..., None] for x in statistics), *halves)],
        axis, pitch, load_width=4 if aligned_width(matrix, axis, depth) == 4 else 1, in_flight=in_flight,
    )  # fmt: skip
    high, low, *_ = *(x.restrided((count, math.prod(outer) // count, pitch)) for x in halves), None
    return SplitOperand(high, low, *statistics)
