"""`cumsum`. A long axis is cut into spans, each of which starts from the sum of those before it."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from tensight import kernel as k
from tensight.algorithms import axis_slices
from tensight.algorithms.axis_slices import Crew, Member, Turn
from tensight.algorithms.rounding import ceil_div, power_of_two
from tensight.algorithms.views import reshaped
from tensight.array import Array, empty, operands
from tensight.array.operators import registered
from tensight.graph import operation, primitive
from tensight.ops.reduction.api import reduced, sum_type


def _scan(member: Member, *, dtype: k.DType, turns: int) -> None:
    """The arrays are the source, the target, and with several spans the running sums of all but the last.

    `turns` are loaded together.
    """
    before, total, step = k.constant(0, dtype), k.var(0, dtype), member.crew.step
    if len(member.arrays) > 2:
        follows = (member.part > 0) & (member.start < member.stop)
        before = member.arrays[2].load(member.place(2, member.part - 1), follows)
    if k.target().is_gpu:  # every item of a workgroup makes as many turns, as they wait for each other
        starts = (member.start + skip for skip in k.loop(0, member.span, turns * step))
        groups: Iterable[list[Turn]] = (
            [member.turn(first + n * step) for n in range(turns)] for first in starts
        )
    else:
        groups = member.groups(member.start, member.stop, turns)
    for group in groups:
        within = k.constant(0, dtype)
        for turn, values in [(turn, member.load(0, turn)) for turn in group]:
            sums = list(itertools.accumulate(turn.where(value.to(dtype), 0) for value in values))
            below, everyone = member.scan(sums[-1])
            member.store(1, turn, [before + (total + within + below + own) for own in sums])
            within = within + everyone
        total.set(total + within)


def _scanned(source: Array, axis: int, dtype: k.DType, result_type: k.DType) -> Array:
    result, length = empty(source.shape, result_type, source.device), source.shape[axis]
    target, is_along = source.device.target, axis_slices.fastest(source) == axis
    if axis_slices.is_short(source, axis) and axis_slices.is_short(result, axis):
        crew, turns = Crew(width=length), 1
    elif not target.is_gpu:
        crew, turns = Crew(target.lanes if is_along else 1), 1
    elif is_along:
        width = math.gcd(axis_slices.widest(source, axis), axis_slices.widest(result, axis), length)
        turns = 2 if width > 1 else 4
        crew = Crew(min(power_of_two(length // width) // turns or 1, k.WARP), width)
    else:  # a warp that has few lines side by side takes several elements of each
        spacing, turns = min(power_of_two(axis_slices.beside(source, axis)), k.WARP), 8
        crew = Crew(min(k.WARP // spacing, power_of_two(length) // turns or 1), 1, spacing)
    # Shorter spans take another pass over the source, and are for keeping a device with few lines busy.
    span, arrays = axis_slices.MOST_ADDITIONS * turns * crew.step, [source, result]
    is_idle = source.size // min(span, length) * crew.size < 8 * source.device.parallelism
    if target.is_gpu and is_idle and 4 * length > span:
        span //= 8
    if (whole := ceil_div(length, span) - 1) > 0:
        shape, strides = list(source.shape), list(source.strides)
        shape[axis : axis + 1], strides[axis : axis + 1] = (
            (whole, span),
            (span * strides[axis], strides[axis]),
        )
        sums = reduced("sum", source.restrided(shape, strides), axis + 1, False, dtype)
        arrays.append(_scanned(sums, axis, dtype, dtype))
    axis_slices.walk(_scan, crew, arrays, axis, span=span, dtype=dtype, turns=turns)
    return result


@primitive
def _cumsum(array: Array, axis: int | None, dtype: Any) -> Array:
    array = reshaped(array, (array.size,)) if axis is None or not array.ndim else array
    axis = normalize_axis_index(axis or 0, array.ndim, "cumsum")
    result_type = sum_type("cumsum", array, array.shape[axis], dtype)
    if not array.size:
        return empty(array.shape, result_type, array.device)
    held = k.i32 if result_type == k.bool_ else k.register_type(result_type)
    source, axis, back = axis_slices.walkable(array, axis)
    return _scanned(source, axis, held, result_type).permuted(back)


@registered
@operation
def cumsum(x: Any, axis: int | None = None, dtype: Any = None) -> Any:
    """Running sums along an axis, or through the flattened array. The dtype is that of `sum`."""
    (array,), restore = operands("cumsum", x)
    return restore(_cumsum(array, axis, dtype))
