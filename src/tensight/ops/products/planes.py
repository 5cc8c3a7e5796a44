"""A float32 operand as two float16s. Each row is scaled by its own power of two, and notes what it may have lost."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.array import Array, empty, launch
from tensight.kernel.narrow import rounded
from tensight.ops.copy import fill
from tensight.ops.elementwise.schedule import Axis, map_into, merged
from tensight.ops.folding import State, fold
from tensight.ops.products.form import offsets

_FLOOR = 2.0**-25  # the most that a scaled element loses to underflow
_HARMLESS = 2.0**-20  # of itself
_RUN = 4
_IN_FLIGHT = 4  # runs


class _Survey(NamedTuple):
    """Of each row's magnitudes: the greatest, the least that is not zero, and the sum. The first two as bits.

    It finishes as the row's exponent, its loss for each element, and its scaled sum.
    """

    state: tuple[k.DType, ...] = (k.i32, k.i32, k.f32)

    def nothing(self) -> State:
        return [k.constant(0, k.i32), k.constant(2**31 - 1, k.i32), k.constant(0, k.f32)]

    def start(self, values: Sequence[k.Value], index: k.Value) -> State:
        bits = abs(values[0]).bits(k.i32)
        return [bits, bits - 1 & 2**31 - 1, abs(values[0])]

    def merge(self, a: State, b: State) -> State:
        return [k.maximum(a[0], b[0]), k.minimum(a[1], b[1]), a[2] + b[2]]

    def across_team(self, state: State) -> State:
        return [k.team.greatest(state[0]), k.team.least(state[1]), k.team.total(state[2])]

    def finish(self, state: State, count: k.Value) -> State:
        largest, least, total = state
        exponent = k.minimum(141 - (largest >> 23 & 255), 126)  # brings the largest to between 2^14 and 2^15
        scale = _power_of_two(exponent)
        loss = k.where(least.bits(k.f32) * scale < _FLOOR / _HARMLESS, _FLOOR, 0.0)
        return [exponent, loss, k.where(k.is_finite(total), total * scale, math.nan)]


def _power_of_two(exponent: k.Value) -> k.Value:
    return (exponent + 127 << 23).bits(k.f32)


def _split(value: k.Value, exponent: k.Value) -> list[k.Value]:
    scaled = value * _power_of_two(exponent)
    high = rounded(scaled, k.f16)
    return [high, scaled - high]


class Planes(NamedTuple):
    """An operand as (count, rows, padded depth) halves, and its rows' survey."""

    high: Any
    low: Any = None
    exponents: Any = None
    losses: Any = None
    sums: Any = None


@k.kernel(team=True)
def _split_rows(
    planes: Planes, source: k.Ref, rows: tuple[Axis, ...], depth: k.Value, padded: k.Value, *, width: int
) -> None:
    """A team surveys a contiguous row, and splits it while it is still in the cache.

    `width` neighbours are aligned in the source.
    """
    (lane, row), survey, step = k.position(), _Survey(), k.target().lanes * _RUN
    start = offsets(rows, row)[0]

    def read(first: k.Value) -> list[tuple[k.Value, list[k.Value]]]:
        """Runs, and their places. Zeros follow the row's end."""
        return [
            (
                at,
                [
                    x
                    for n in range(0, _RUN, width)
                    for x in source.load_wide(start + at + n, width, aligned=True, mask=at + n < depth)
                ],
            )
            for at in (first + number * step + lane * _RUN for number in range(_IN_FLIGHT))
        ]

    state = [k.var(value) for value in survey.nothing()]
    for first in k.loop(0, depth, _IN_FLIGHT * step):
        seen = (survey.start([value], at) for at, run in read(first) for value in run)
        for variable, value in zip(state, reduce(survey.merge, seen, [x.get() for x in state]), strict=True):
            variable.set(value)
    facts = survey.finish(survey.across_team([x.get() for x in state]), depth)
    with k.team.once():
        for target, fact in zip(planes[2:], facts, strict=True):
            target[row] = fact
    for first in k.loop(0, padded, _IN_FLIGHT * step):
        for at, run in read(first):
            with k.if_(at < padded):
                for target, halves in zip(
                    planes, zip(*(_split(x, facts[0]) for x in run), strict=True), strict=False
                ):
                    target.store_wide(row * padded + at, halves, aligned=True)


def split(operand: Array, inner_axes: int, count: int, chunk: int) -> Planes:
    """It reads the operand through its strides, so a permuted one costs no copy."""
    outer, inner, device = operand.shape[:-inner_axes], operand.shape[-inner_axes:], operand.device
    depth, dtypes = math.prod(inner), (k.i32, k.f32, k.f32)
    both = empty((2, *outer, padded := -(-depth // chunk) * chunk), k.f16, device)
    high, low = both.restrided((2, count, math.prod(outer) // count, padded))
    if operand[(0,) * len(outer)].is_contiguous:
        rows = merged(Axis(size, (stride,)) for size, stride in zip(outer, operand.strides, strict=False))
        width = math.gcd(_RUN, depth, operand.alignment // 4, *(axis.strides[0] for axis in rows))
        planes = Planes(high, low, *(empty(outer, dtype, device) for dtype in dtypes))
        launch(
            _split_rows,
            math.prod(outer),
            planes,
            operand,
            tuple(rows or [Axis(1, (0,))]),
            depth,
            padded,
            width=width,
        )
        return planes
    survey = fold(_Survey(), [operand], range(len(outer), operand.ndim), dtypes)
    strides = (*both.strides[1:-1], *(math.prod(inner[axis + 1 :]) for axis in range(inner_axes)))
    halves = [half.restrided(operand.shape, strides) for half in both]
    map_into(halves, _split, [operand, survey[0][(..., *[None] * inner_axes)]])
    fill(both[..., depth:], 0)
    return Planes(high, low, *survey)
