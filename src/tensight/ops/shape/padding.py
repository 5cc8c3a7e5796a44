"""`pad`: in one launch where that suits the array, and otherwise by a copy for the interior and for each border."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from tensight import kernel as k
from tensight.algorithms.copy import as_bits, copy_into, fill
from tensight.algorithms.map.schedule import IndexRamp, LookupTable, MapSource, map_into
from tensight.array import Array, empty, limits, operands
from tensight.array.scalars import integer_operand
from tensight.array.typing import AnyArray, ArrayT, HostData
from tensight.graph import operation, primitive

_Widths = tuple[tuple[int, int], ...]

_SMALL = 1 << 15  # elements
_DIRECTIONS = {"constant": 0, "edge": 0, "reflect": -1, "symmetric": -1, "wrap": 1}
"""For each mode, how the index into the source changes from one element of a border to the next."""


class _PaddedAxis(NamedTuple):
    """In the kernel, one element's position along a padded axis, and that axis's constants."""

    at: Any
    """The element's index in the result."""
    step: Any
    """`at` times the source's stride."""
    start: Any
    stop: Any
    """The bounds of the interior, as indices in the result."""
    before: Any
    inside: Any
    after: Any
    """For the two borders and the interior, the offset in the source that an `at` of 0 would read."""

    @property
    def is_inside(self) -> Any:
        return (self.at >= self.start) & (self.at < self.stop)


class _PadFunction(NamedTuple):
    """The map function that gives one element of the result.

    It takes the source, the constant, the offset along the axes that are not padded, and then the fields of a
    `_PaddedAxis` for each padded axis, outermost first.
    """

    mode: str

    def _offsets(self, axis: _PaddedAxis) -> tuple[k.Value, k.Value, k.Value]:
        """The offset to read if the element is before, inside or after the interior."""
        border = {-1: -axis.step, 0: 0, 1: axis.step}[_DIRECTIONS[self.mode]]
        return axis.before + border, axis.inside + axis.step, axis.after + border

    def __call__(self, table: k.Ref, value: k.Value, at: k.Value, *numbers: k.Value) -> list[k.Value]:
        count = len(_PaddedAxis._fields)
        axes = [_PaddedAxis(*numbers[first : first + count]) for first in range(0, len(numbers), count)]
        if self.mode == "constant":
            within = reduce(operator.and_, (axis.is_inside for axis in axes))
            at = at + k.add_up(self._offsets(axis)[1] for axis in axes)
            return [k.where(within, table.load(at, within), value)]
        for axis in axes if k.target().is_gpu else axes[:-1]:
            before, inside, after = self._offsets(axis)
            at = at + k.where(axis.at < axis.start, before, k.where(axis.at < axis.stop, inside, after))
        if k.target().is_gpu:
            return [table[at]]
        # On the CPU, each part of a row is a vector load. Choosing among their offsets first would make it a gather.
        (before, inside, after), last = self._offsets(axes[-1]), axes[-1]
        found = k.var(0, value.dtype)
        with k.if_(k.all_lanes(last.is_inside)):
            found.set(table[at + inside])
        with k.else_():
            found.set(table.load(at + inside, last.is_inside))
            for is_there, offset in ((last.at < last.start, before), (last.at >= last.stop, after)):
                with k.if_(is_there):
                    found.set(table[at + offset])
        return [found.get()]


def _suits_one_pass(array: Array, widths: _Widths, mode: str) -> bool:
    """Whether rows are about contiguous, no border is so wide that it repeats the array, and offsets fit int32."""
    repeats = _DIRECTIONS[mode] and any(
        max(ends) > size - (mode == "reflect") for size, ends in zip(array.shape, widths, strict=True)
    )
    extent = sum(
        (size + sum(ends)) * max(abs(stride), 1)
        for size, stride, ends in zip(array.shape, array.strides, widths, strict=True)
    )
    # A CPU without AVX-512 is slow at masked loads, which then pay only by saving a small array's launches.
    has_masks = array.device.target.is_gpu or array.device.target.is_avx512 or array.size < _SMALL
    fits = has_masks and array.size > 0 and limits.can_bind(array) and extent < 2**30
    return (
        fits
        and not repeats
        and any(map(any, widths))
        and abs(array.strides[-1]) <= 1 + array.device.target.is_gpu
    )


def _pad_in_one_pass(padded: Array, array: Array, widths: _Widths, mode: str, value: Any) -> None:
    """It is fast because it writes each cache line once. A launch for the side borders would fetch lines again."""
    unpadded_strides = tuple(
        0 if any(ends) else stride for stride, ends in zip(array.strides, widths, strict=True)
    )
    bits = as_bits(padded)
    sources: list[MapSource] = [
        LookupTable(as_bits(array)),
        value.view(bits.dtype),
        IndexRamp(unpadded_strides),
    ]
    for axis, (start, extra) in enumerate(widths):
        if not start + extra:
            continue
        size, stride = array.shape[axis], array.strides[axis]
        before, after = {
            "reflect": (start, start + 2 * size - 2),
            "symmetric": (start - 1, start + 2 * size - 1),
            "wrap": (size - start, -size - start),
        }.get(mode, (0, size - 1))
        sources += [
            IndexRamp(tuple(step * (other == axis) for other in range(array.ndim))) for step in (1, stride)
        ]
        numbers = start, start + size, before * stride, -start * stride, after * stride
        sources += (integer_operand(number, k.i32) for number in numbers)
    map_into([bits], _PadFunction(mode), sources)


def _extend(view: Array, start: int, size: int, mode: str) -> None:
    """Fill the end of the first axis of `view` from its `size` entries at `start`, by copies within it."""
    stop = start + size
    while stop < view.shape[0]:
        # What is filled repeats with a period, so each copy can be as long as all before it.
        if mode == "edge" or size == 1:
            source = view[stop - 1 : stop]
        elif mode == "wrap":
            source = view[start:stop]
        else:
            source = view[start : stop - (mode == "reflect")][::-1]
        left = view.shape[0] - stop
        count = left if size == 1 or mode == "edge" else min(source.shape[0], left)
        copy_into(view[stop : stop + count], source[:count])
        stop += count


def _pad_by_copies(padded: Array, array: Array, widths: _Widths, mode: str, value: Any) -> None:
    inner = [slice(before, before + size) for size, (before, _) in zip(array.shape, widths, strict=True)]
    copy_into(padded[tuple(inner)], array)
    for axis, (size, ends) in enumerate(zip(array.shape, widths, strict=True)):
        inner[axis] = slice(None)
        view = padded[tuple(inner)].permuted([axis, *range(axis), *range(axis + 1, array.ndim)])
        for side, start in zip((view, view[::-1]), ends, strict=True):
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


@operation
def pad(
    x: ArrayT | HostData,
    pad_width: int | Sequence[int] | Sequence[Sequence[int]] | AnyArray,
    mode: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant",
    *,
    constant_values: float | np.generic = 0,
) -> ArrayT:
    """Add a border to an array, as `numpy.pad`.

    Args:
        x: An array.
        pad_width: How many elements to add: one number for all sides, one (before, after) for all axes, or such a pair
            for each axis.
        mode: What the border holds. "constant" is one number, and "edge" repeats the nearest element. "reflect" mirrors
            the array about that element, and "symmetric" mirrors it with that element repeated. "wrap" continues from
            the opposite side.
        constant_values: The one number for "constant".

    Returns:
        A row-major array of the dtype of `x`.

    >>> ts.pad([1, 2, 3], 1)
    array([0, 1, 2, 3, 0])
    >>> ts.pad([1, 2, 3], (2, 1), "reflect")
    array([3, 2, 1, 2, 3, 2])
    """
    (array,), restore = operands("pad", x)
    if mode not in _DIRECTIONS or np.ndim(constant_values):
        raise ValueError(f"pad: mode must be one of {', '.join(_DIRECTIONS)}, and constant_values one number")
    try:
        widths = np.broadcast_to(np.asarray(pad_width).astype(int, casting="safe"), (array.ndim, 2))
    except (ValueError, TypeError):
        raise ValueError(
            f"pad: {pad_width} is not a (before, after) of integers for shape {array.shape}"
        ) from None
    if widths.min(initial=0) < 0 or (mode != "constant" and widths[[not size for size in array.shape]].any()):
        raise ValueError(f"pad: cannot pad shape {array.shape} by {pad_width} in mode {mode!r}")
    value = np.array(constant_values, array.dtype)[()]
    return cast(ArrayT, restore(_padded(array, tuple(map(tuple, widths.tolist())), mode, value)))
