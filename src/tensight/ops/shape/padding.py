"""`pad`: as one map where that suits the array, and otherwise by copies between views."""

import operator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from tensight import kernel as k
from tensight.algorithms.copy import as_bits, copy_into, fill
from tensight.algorithms.map.schedule import Ramp, Source, Table, map_into
from tensight.array import Array, empty, limits, operands
from tensight.array.operators import registered
from tensight.graph import operation, primitive

_Widths = tuple[tuple[int, int], ...]

_DIRECTIONS = {"constant": 0, "edge": 0, "reflect": -1, "symmetric": -1, "wrap": 1}
"""For each mode, the way that the source is walked in a border."""


class _Axis(NamedTuple):
    """What an element of the result knows of a padded axis."""

    at: Any
    step: Any
    """`at` times the source's stride."""
    start: Any
    stop: Any
    """Of the interior."""
    before: Any
    inside: Any
    after: Any
    """For each of the three parts, where in the source an `at` of 0 would be."""

    @property
    def is_inside(self) -> Any:
        return (self.at >= self.start) & (self.at < self.stop)


class _Padding(NamedTuple):
    """The function that reads one element of the result. The first of its axes varies slowest."""

    mode: str

    def _places(self, axis: _Axis) -> tuple[k.Value, k.Value, k.Value]:
        border = {-1: -axis.step, 0: 0, 1: axis.step}[_DIRECTIONS[self.mode]]
        return axis.before + border, axis.inside + axis.step, axis.after + border

    def __call__(self, table: k.Ref, value: k.Value, at: k.Value, *numbers: k.Value) -> list[k.Value]:
        count = len(_Axis._fields)
        axes = [_Axis(*numbers[first : first + count]) for first in range(0, len(numbers), count)]
        if self.mode == "constant":
            within = reduce(operator.and_, (axis.is_inside for axis in axes))
            at = at + k.add_up(self._places(axis)[1] for axis in axes)
            return [k.where(within, table.load(at, within), value)]
        for axis in axes if k.target().is_gpu else axes[:-1]:
            before, inside, after = self._places(axis)
            at = at + k.where(axis.at < axis.start, before, k.where(axis.at < axis.stop, inside, after))
        if k.target().is_gpu:
            return [table[at]]
        # Each part of a row is a run of memory. Choosing among their places first would make it a gather.
        (before, inside, after), last = self._places(axes[-1]), axes[-1]
        found = k.var(0, value.dtype)
        with k.if_(k.every(last.is_inside)):
            found.set(table[at + inside])
        with k.else_():
            found.set(table.load(at + inside, last.is_inside))
            for is_there, place in ((last.at < last.start, before), (last.at >= last.stop, after)):
                with k.if_(is_there):
                    found.set(table[at + place])
        return [found.get()]


def _suits_one_pass(array: Array, widths: _Widths, mode: str) -> bool:
    """Whether rows are runs of memory, no border goes through the array twice, and int32 reaches all of it."""
    goes_twice = _DIRECTIONS[mode] and any(
        max(ends) > size - (mode == "reflect") for size, ends in zip(array.shape, widths, strict=True)
    )
    reach = sum(
        (size + sum(ends)) * max(abs(stride), 1)
        for size, stride, ends in zip(array.shape, array.strides, widths, strict=True)
    )
    fits = array.size > 0 and limits.can_bind(array) and reach < 2**30
    return (
        fits
        and not goes_twice
        and any(map(any, widths))
        and abs(array.strides[-1]) <= 1 + array.device.target.is_gpu
    )


def _pad_in_one_pass(padded: Array, array: Array, widths: _Widths, mode: str, value: Any) -> None:
    """It writes each cache line once, where a launch for the side borders would fetch them all again."""
    plain = tuple(0 if any(ends) else stride for stride, ends in zip(array.strides, widths, strict=True))
    bits = as_bits(padded)
    sources: list[Source] = [Table(as_bits(array)), value.view(bits.dtype), Ramp(plain)]
    for axis, (size, stride, (start, extra)) in enumerate(
        zip(array.shape, array.strides, widths, strict=True)
    ):
        if not start + extra:
            continue
        before, after = {
            "reflect": (start, start + 2 * size - 2),
            "symmetric": (start - 1, start + 2 * size - 1),
            "wrap": (size - start, -size - start),
        }.get(mode, (0, size - 1))
        sources += [
            Ramp(tuple(step * (other == axis) for other in range(array.ndim))) for step in (1, stride)
        ]
        sources += map(np.int32, (start, start + size, before * stride, -start * stride, after * stride))
    map_into([bits], _Padding(mode), sources)


def _extend(line: Array, start: int, size: int, mode: str) -> None:
    """Fill the end of `line`'s first axis from the `size` entries at `start`, by views alone."""
    stop = start + size
    while stop < len(line):
        # What is filled repeats with a period, so each copy can be as long as all before it.
        if mode == "edge" or size == 1:
            source = line[stop - 1 : stop]
        elif mode == "wrap":
            source = line[start:stop]
        else:
            source = line[start : stop - (mode == "reflect")][::-1]
        count = (
            len(line) - stop
            if len(source) == size == 1 or mode == "edge"
            else min(len(source), len(line) - stop)
        )
        copy_into(line[stop : stop + count], source[:count])
        stop += count


def _pad_by_copies(padded: Array, array: Array, widths: _Widths, mode: str, value: Any) -> None:
    inner = [slice(before, before + size) for size, (before, _) in zip(array.shape, widths, strict=True)]
    copy_into(padded[tuple(inner)], array)
    for axis, (size, ends) in enumerate(zip(array.shape, widths, strict=True)):
        inner[axis] = slice(None)
        line = padded[tuple(inner)].permuted([axis, *range(axis), *range(axis + 1, array.ndim)])
        for side, start in zip((line, line[::-1]), ends, strict=True):
            if mode == "constant":
                fill(side[start + size :], value)
            else:
                _extend(side, start, size, mode)


@primitive
def _padded(array: Array, widths: _Widths, mode: str, value: Any) -> Array:
    shape = [before + size + after for size, (before, after) in zip(array.shape, widths, strict=True)]
    padded = empty(shape, array.dtype, array.device)
    method = _pad_in_one_pass if _suits_one_pass(array, widths, mode) else _pad_by_copies
    method(padded, array, widths, mode, value)
    return padded


@registered
@operation
def pad(x: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    """As `numpy.pad`, in the modes "constant" (of one number), "edge", "reflect", "symmetric" and "wrap"."""
    (array,), restore = operands("pad", x)
    if mode not in _DIRECTIONS or np.ndim(constant_values):
        raise ValueError(f"pad: mode must be one of {', '.join(_DIRECTIONS)}, and constant_values one number")
    try:
        widths = np.broadcast_to(np.asarray(pad_width).astype(int, casting="safe"), (array.ndim, 2))
    except (ValueError, TypeError):
        raise ValueError(
            f"pad: {pad_width} is not a (before, after) of integers for shape {array.shape}"
        ) from None
    if widths.min(initial=0) < 0 or (mode != "constant" and widths[np.equal(array.shape, 0)].any()):
        raise ValueError(f"pad: cannot pad shape {array.shape} by {pad_width} in mode {mode!r}")
    value = np.array(constant_values, array.dtype)[()]
    return restore(_padded(array, tuple(map(tuple, widths.tolist())), mode, value))
