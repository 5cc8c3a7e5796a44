"""A float32 operand as two float16s. Each row is scaled by its own power of two, and notes what it may have lost."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.axes import Axis, merged, offsets
from tensight.algorithms.copy import fill
from tensight.algorithms.map.schedule import map_into
from tensight.algorithms.reduce import State, reduce_axes
from tensight.algorithms.rounding import round_up
from tensight.algorithms.views import reshaped_view
from tensight.array import Array, empty, launch
from tensight.kernel.math.narrow import rounded

_FLOOR = 2.0**-25  # the most that a scaled element loses to underflow
_HARMLESS = 2.0**-20  # of itself
# The share of an output that underflow may take. With the split's own rounding, errors stay under 1e-5.
_TOLERATED = 3e-6
_WIDEST_EXPONENTS = (
    -80,
    112,
)  # past these, undoing one operand's scale before the other's could leave float32's range
_RUN = 4
_IN_FLIGHT = 4  # runs


class _Survey(NamedTuple):
    """Of each row's magnitudes: the greatest, the least that is not zero, and the sum. The first two as bits.

    It finishes as the last three fields of `Planes`.
    """

    state: tuple[k.DType, ...] = (k.i32, k.i32, k.f32)

    def nothing(self) -> State:
        return [k.constant(0, k.i32), k.constant(2**31 - 1, k.i32), k.constant(0, k.f32)]

    def start(self, values: Sequence[k.Value], index: k.Value) -> State:
        bits = abs(values[0]).bits(k.i32)
        return [bits, bits - 1 & 2**31 - 1, abs(values[0])]

    def merge(self, a: State, b: State) -> State:
        return [k.maximum(a[0], b[0]), k.minimum(a[1], b[1]), a[2] + b[2]]

    def finish(self, state: State, count: k.Value) -> State:
        largest, least, total = state
        exponent = k.minimum(141 - (largest >> 23 & 255), 126)  # brings the largest to between 2^14 and 2^15
        scale = (exponent + 127 << 23).bits(k.f32)
        loss = k.where(least.bits(k.f32) * scale < _FLOOR / _HARMLESS, _FLOOR / _TOLERATED, 0.0)
        low, high = _WIDEST_EXPONENTS
        is_sound = k.is_finite(total) & (exponent >= low) & ((exponent <= high) | (largest == 0))
        return [_inverse(scale), loss, k.where(is_sound, total * scale, math.nan)]


def _inverse(power_of_two: k.Value) -> k.Value:
    return ((254 << 23) - power_of_two.bits(k.i32)).bits(k.f32)


def _split(value: k.Value, unit: k.Value) -> list[k.Value]:
    scaled = value * _inverse(unit)
    high = rounded(scaled, k.f16)
    return [high, scaled - high]


class Planes(NamedTuple):
    """An operand as (count, rows, padded depth) halves, and its rows' survey."""

    high: Any
    low: Any
    units: Any
    """What 1 in the halves stands for."""
    losses: Any
    """The most that underflow takes from an element, over the share of an output that it may take."""
    sums: Any
    """Of the halves' magnitudes. NaN if no output of the row can be vouched for."""


@k.kernel(subgroup=True)
def _split_rows(
    planes: Planes,
    source: k.Ref,
    rows: tuple[Axis, ...],
    depth: k.Value,
    pitch: k.Value,
    *,
    stride: int,
    width: int,
) -> None:
    """A subgroup surveys a row, and splits it while it is still in the cache. `width` neighbours are aligned."""
    (lane, row), survey, lanes = k.position(), _Survey(), k.target().lanes
    source, reach = source.shifted(offsets(rows, row)[0]), _IN_FLIGHT * lanes * _RUN

    def starts(first: k.Value) -> list[k.Value]:
        return [first + (number * lanes + lane) * _RUN for number in range(_IN_FLIGHT)]

    def read(start: k.Value) -> list[k.Value]:
        """A run. Zeros follow the row's end."""
        places = (start + n for n in range(0, _RUN, width))
        return [
            x for at in places for x in source.load_wide(at * stride, width, aligned=True, mask=at < depth)
        ]

    state = [k.var(value) for value in survey.nothing()]
    for first in k.loop(0, depth, reach):
        seen = [survey.start([value], start) for start in starts(first) for value in read(start)]
        for variable, value in zip(state, reduce(survey.merge, seen, [x.get() for x in state]), strict=True):
            variable.set(value)
    largest, least, total = (variable.get() for variable in state)
    facts = survey.finish(
        [k.subgroup.greatest(largest), k.subgroup.least(least), k.subgroup.total(total)], depth
    )
    with k.subgroup.once():
        planes.units[row], planes.losses[row], planes.sums[row] = facts
    for back in k.loop(0, pitch, reach):  # the end of a long row is the likeliest to be cached
        places = starts((pitch - 1) // reach * reach - back)
        for start, run in zip(places, [read(start) for start in places], strict=True):
            with k.if_(start < pitch):
                high, low = zip(*(_split(value, facts[0]) for value in run), strict=True)
                planes.high.store_wide(row * pitch + start, high, aligned=True)
                planes.low.store_wide(row * pitch + start, low, aligned=True)


def split(operand: Array, inner_axes: int, count: int, chunk: int) -> Planes:
    """It reads the operand through its strides, so a permuted one costs no copy."""
    outer, inner, device = operand.shape[:-inner_axes], operand.shape[-inner_axes:], operand.device
    depth, dtypes = math.prod(inner), (k.f32,) * 3
    both = empty((2, *outer, pitch := round_up(depth, chunk)), k.f16, device)
    high, low = both.restrided((2, count, math.prod(outer) // count, pitch))
    lines = reshaped_view(operand, (*outer, depth))
    if lines is not None and (stride := lines.strides[-1]) in (1, 2):
        rows = merged(Axis(size, (step,)) for size, step in zip(outer, lines.strides, strict=False))
        steps = (axis.strides[0] for axis in rows)
        width = math.gcd(_RUN if stride == 1 else 1, depth, lines.alignment // 4, *steps)
        planes = Planes(high, low, *(empty(outer, dtype, device) for dtype in dtypes))
        arguments = (planes, lines, tuple(rows or [Axis(1, (0,))]), depth, pitch)
        launch(_split_rows, math.prod(outer), *arguments, stride=stride, width=width)
        return planes
    survey = reduce_axes(_Survey(), [operand], range(len(outer), operand.ndim), dtypes)
    strides = (*both.strides[1:-1], *(math.prod(inner[axis + 1 :]) for axis in range(inner_axes)))
    halves = [half.restrided(operand.shape, strides) for half in both]
    map_into(halves, _split, [operand, survey[0][(..., *[None] * inner_axes)]])
    fill(both[..., depth:], 0)
    return Planes(high, low, *survey)
