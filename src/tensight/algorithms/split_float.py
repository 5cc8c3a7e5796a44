"""Splits a float32 operand into a high and a low float16, for tensor cores.

Each row is first scaled by its own power of two, to fit float16's range, and its low halves by `LOW_SCALE` more.
Elements far below the row's largest still lose bits to underflow, so each row also gets the numbers from which a kernel
can bound that error.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.axes import Axis, merged, offsets
from tensight.algorithms.copy import fill
from tensight.algorithms.map.schedule import map_into
from tensight.algorithms.reduce import State, reduce_axes
from tensight.algorithms.rounding import round_up
from tensight.algorithms.views import reshaped_view
from tensight.array import Array, empty, launch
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
_VECTOR = 4  # neighbouring elements that a lane loads together
_LONG_ROW = 4096  # elements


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


def _high_half(value: k.Value, inverse_scale: k.Value) -> list[k.Value]:
    return _split(value, inverse_scale)[:1]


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


@k.kernel(subgroup=True)
def _split_float32_rows(
    out: SplitOperand,
    source: k.Ref,
    rows: tuple[Axis, ...],
    depth: k.Value,
    pitch: k.Value,
    *,
    stride: int,
    width: int,
    in_flight: int,
) -> None:
    """A subgroup finds one row's scale, and then splits the row while it is still in the cache.

    The source can be read in aligned loads of `width` elements. A lane loads `in_flight` vectors before it uses any.
    """
    (lane, row), statistics, lanes = k.position(), _RowStatistics(), k.target().lanes
    source, step = source.shifted(offsets(rows, row)[0]), in_flight * lanes * _VECTOR

    def starts(first: k.Value) -> list[k.Value]:
        return [first + (number * lanes + lane) * _VECTOR for number in range(in_flight)]

    def read(start: k.Value) -> list[k.Value]:
        """`_VECTOR` elements, with zeros past the row's end."""
        positions = (start + n for n in range(0, _VECTOR, width))
        return [
            x for at in positions for x in source.load_wide(at * stride, width, aligned=True, mask=at < depth)
        ]

    state = [k.var(value) for value in statistics.identity()]
    for first in k.loop(0, depth, step):
        seen = [statistics.start([value], start) for start in starts(first) for value in read(start)]
        for variable, value in zip(
            state, reduce(statistics.merge, seen, [x.get() for x in state]), strict=True
        ):
            variable.set(value)
    largest, least, total = (variable.get() for variable in state)
    results = statistics.finish(
        [k.subgroup.max(largest), k.subgroup.min(least), k.subgroup.sum(total)], depth
    )
    with k.subgroup.once():
        out.inverse_scales[row], out.underflow_bounds[row], out.l1_norms[row] = results
    # Go backwards, because the end of a long row is the likeliest part to be cached.
    for distance in k.loop(0, pitch, step):
        positions = starts((pitch - 1) // step * step - distance)
        for start, vector in zip(positions, [read(start) for start in positions], strict=True):
            with k.if_(start < pitch):
                high, low = zip(*(_split(value, results[0]) for value in vector), strict=True)
                out.high.store_wide(row * pitch + start, high, aligned=True)
                if out.low is not None:
                    out.low.store_wide(row * pitch + start, low, aligned=True)


def split(operand: Array, inner_axes: int, count: int, chunk: int, is_fast: bool) -> SplitOperand:
    """Split `count` matrices whose rows run along the last `inner_axes` axes, padding rows to a multiple of `chunk`.

    The operand is read through its strides, so a permuted one costs no copy.
    """
    outer, inner, device = operand.shape[:-inner_axes], operand.shape[-inner_axes:], operand.device
    depth, dtypes = math.prod(inner), (k.f32,) * 3
    both = empty((2 - is_fast, *outer, pitch := round_up(depth, chunk)), k.f16, device)
    high, low, *_ = *both.restrided((2 - is_fast, count, math.prod(outer) // count, pitch)), None
    matrix = reshaped_view(operand, (*outer, depth))
    if matrix is not None and (stride := matrix.strides[-1]) in (1, 2):
        rows = merged(Axis(size, (step,)) for size, step in zip(outer, matrix.strides, strict=False))
        steps = (axis.strides[0] for axis in rows)
        width = symbolic.gcd(_VECTOR if stride == 1 else 1, depth, matrix.alignment // 4, *steps)
        out = SplitOperand(high, low, *(empty(outer, dtype, device) for dtype in dtypes))
        arguments = (out, matrix, tuple(rows or [Axis(1, (0,))]), depth, pitch)
        in_flight = 16 if width == _VECTOR and depth >= _LONG_ROW else 4
        launch(
            _split_float32_rows, math.prod(outer), *arguments, stride=stride, width=width, in_flight=in_flight
        )
        return out
    statistics = reduce_axes(_RowStatistics(), [operand], range(len(outer), operand.ndim), dtypes)
    strides = (*both.strides[1:-1], *(math.prod(inner[axis + 1 :]) for axis in range(inner_axes)))
    halves = [half.restrided(operand.shape, strides) for half in both]
    map_into(halves, _high_half if is_fast else _split, [operand, statistics[0][(..., *[None] * inner_axes)]])
    fill(both[..., depth:], 0)
    return SplitOperand(high, low, *statistics)
