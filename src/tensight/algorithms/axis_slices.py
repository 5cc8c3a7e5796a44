"""Walking the lines along one axis of some arrays, each line by a crew of items.

A crew is one item, the lanes of a CPU vector, or any power of two of a GPU workgroup's items. So a colour of
three numbers and a row of thousands both keep a device busy, and a kernel is written once for them all.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from tensight import kernel as k
from tensight.algorithms.axes import Axis, memory_order, merged
from tensight.algorithms.copy import contiguous
from tensight.algorithms.rounding import ceil_div, power_of_two, round_up
from tensight.array import Array, launch
from tensight.backends import Device

State: TypeAlias = list[k.Value]

SHORT = 16
"""A line of up to this many elements may have its length compiled in, and be one item's."""
MOST_ADDITIONS = 64
"""In a row, which keeps sums accurate."""
_NEAR = 16  # the CPU compiles in strides of up to this, and then shuffles instead of gathering
SMALLEST_WORKGROUP = 128
_READ_AHEAD = 16 << 10  # bytes, on the CPU


class Crew(NamedTuple):
    """In a turn, each of `size` members takes `width` neighbouring elements."""

    size: int = 1
    width: int = 1
    spacing: int = 1
    """On a GPU, how many neighbouring lines have their members interleaved."""

    @property
    def step(self) -> int:
        return self.size * self.width


class Form(NamedTuple):
    """What is compiled in of an array."""

    along: int | None
    across: int | None
    """The stride between the lines of a CPU vector's lanes."""
    chunk: int
    """The elements of one access."""


class _Given(NamedTuple):
    arrays: Any
    along: Any
    others: Any
    """The other axes' sizes, as divisors, and strides. The innermost comes first."""
    length: Any
    span: Any
    """A crew takes this much of a line. None stands for all of it."""
    parts: Any


class Turn(NamedTuple):
    first: Any
    """Where the crew's elements start in the line."""
    at: k.Value
    """Where this member's do."""
    exists: k.Value | None
    """Whether they are there to be counted and written. None if they are known to be."""
    readable: k.Value | None = None
    """The mask of their load, if it needs one."""

    def where(self, value: k.Value, otherwise: k.Operand) -> k.Value:
        return value if self.exists is None else k.where(self.exists, value, otherwise)


class Member:
    """An item's view of its crew's line, from `start` to `stop`. Arrays go by their numbers."""

    def __init__(self, given: _Given, crew: Crew, forms: tuple[Form, ...]) -> None:
        self.crew, self.arrays, self.length, self._forms = crew, given.arrays, given.length, forms
        self._along = [
            stride if form.along is None else form.along
            for form, stride in zip(forms, given.along, strict=True)
        ]
        (x, number), axes, zero = k.position(), given.others, k.constant(0, given.length.dtype)
        self.rank, starts = x if crew.size > 1 else zero, [zero] * len(forms)
        if on_gpu := k.target().is_gpu:
            self.rank = x >> crew.spacing.bit_length() - 1 & crew.size - 1
            number = x // (crew.size * crew.spacing) * crew.spacing + (x & crew.spacing - 1)
        elif crew.size == 1:
            sideways = zip(forms, axes[0][1], strict=True)
            starts = [x * (stride if form.across is None else form.across) for form, stride in sideways]
            axes = axes[1:]
        for n, (divisor, strides) in enumerate(axes, 1):
            is_last = n == len(axes) and given.span is None
            number, index = (number, number) if is_last else divisor.divide(number)
            starts = [start + index * stride for start, stride in zip(starts, strides, strict=True)]
        self._starts = starts
        # The items that only fill a GPU's last workgroup get nothing of a line.
        if given.span is None:
            self.part, self.start, self.span = zero, zero, given.length
            self.stop = k.where(number < axes[-1][0].size, given.length, 0) if on_gpu else given.length
        else:
            self.part, self.span = k.minimum(number, given.parts), given.span
            self.start = self.part * given.span
            self.stop = k.minimum(self.start + given.span, given.length)

    def turn(self, first: k.Operand, *, whole: bool = False) -> Turn:
        at = first + self.rank * self.crew.width
        exists = None if whole else at < self.stop
        return Turn(first, at, exists, exists)

    def last_turn(self, first: k.Operand, stop: k.Value) -> Turn:
        """On the CPU, a turn that is partly empty steps back, so that its load needs no mask."""
        at = stop - self.crew.step + self.rank
        return Turn(first, at, at >= first)

    def groups(self, start: k.Value, stop: k.Value, count: int) -> Iterator[list[Turn]]:
        """A loop over the turns, up to `count` at a time. Not all of a GPU workgroup need make as many."""
        step, first, on_gpu = self.crew.step, k.var(start), k.target().is_gpu
        for together in [count] if on_gpu or count == 1 else [count, 1]:
            with k.while_(lambda: first + together * step <= stop):  # noqa: B023 (traced at once)
                yield [self.turn(first + n * step, whole=True) for n in range(together)]
                first.set(first + together * step)
        if on_gpu or self.crew.size > 1:
            with k.if_(first < stop):
                rest = first.get()
                yield (
                    [self.turn(rest + n * step) for n in range(count)]
                    if on_gpu
                    else [self.last_turn(rest, stop)]
                )

    def place(self, array: int, at: k.Operand) -> k.Value:
        place: k.Value = self._starts[array] + at * self._along[array]
        return place

    def load(self, array: int, turn: Turn) -> list[k.Value]:
        memory, (along, _, chunk), width = self.arrays[array], self._forms[array], self.crew.width
        if width == 1:
            ahead = _READ_AHEAD // memory.dtype.itemsize if self.crew.size > 1 else 3 * k.target().lanes
            memory.prefetch(wanted := self.place(array, turn.at) + ahead)
            if k.target().is_avx512 and memory.dtype.itemsize == 8:  # such a vector covers two cache lines
                memory.prefetch(wanted + 8)
        if along and not k.target().is_gpu:
            span = memory.load_wide(self.place(array, turn.at), (width - 1) * along + 1, mask=turn.readable)
            return list(span[::along])
        return [
            value
            for skip in range(0, width, chunk)
            for value in memory.load_wide(
                self.place(array, turn.at + skip), chunk, aligned=True, mask=turn.readable
            )
        ]

    def store(self, array: int, turn: Turn, values: Sequence[k.Value]) -> None:
        chunk = self._forms[array].chunk
        with k.if_(turn.where(k.constant(True, k.bool_), False)):
            for skip in range(0, len(values), chunk):
                self.arrays[array].store_wide(
                    self.place(array, turn.at + skip), values[skip : skip + chunk], aligned=True
                )

    def shuffle_xor(self, value: k.Value, mask: int) -> k.Value:
        """The value of the member whose rank is this one's xor `mask`."""
        return k.workgroup.shuffle_xor(value, mask * self.crew.spacing)

    def reduce(self, merge: Callable[[State, State], State], state: State) -> State:
        return k.workgroup.reduce(merge, state, self.crew.size, self.crew.spacing)

    def scan(self, value: k.Value) -> tuple[k.Value, k.Value]:
        return k.workgroup.scan(value, self.crew.size, self.crew.spacing)


def fastest(array: Array) -> int:
    """The axis that runs through memory in the shortest steps."""
    moving = [n for n in reversed(range(array.ndim)) if array.shape[n] > 1 and array.strides[n]]
    return min(moving, key=lambda n: abs(array.strides[n]), default=array.ndim - 1)


def beside(array: Array, axis: int) -> int:
    """How many lines lie evenly spaced, side by side."""
    sizes = zip(array.shape, array.strides, strict=True)
    others = merged(Axis(size, (stride,)) for n, (size, stride) in enumerate(sizes) if n != axis)
    return others[-1].size if others else 1


def threads_to_fill(device: Device, count: int) -> int:
    """Threads per group such that `count` groups fill the GPU."""
    return power_of_two(ceil_div(device.parallelism * k.WARP, count))


def walkable(array: Array, axis: int) -> tuple[Array, int, list[int]]:
    """`array` with its axes in the order of memory, so that a contiguous result can be walked beside it. Also where
    `axis` went, and the order that moves the axes back.
    """
    order, target = memory_order(array.shape, [array]), array.device.target
    moved, axis = array.permuted(order), order.index(axis)
    last = fastest(moved.restrided(moved.shape))
    is_ragged = not target.is_gpu and axis != last and beside(moved, axis) < target.lanes
    back = [order.index(number) for number in range(array.ndim)]
    return contiguous(moved) if is_ragged or fastest(moved) != last else moved, axis, back


def widest(array: Array, axis: int) -> int:
    """The most neighbours along an axis that a GPU can always move in one access."""
    if array.strides[axis] != 1:
        return 1
    steps = (stride for n, stride in enumerate(array.strides) if n != axis and array.shape[n] > 1)
    return math.gcd(16 // array.dtype.itemsize, array.offset, *steps)


def is_short(array: Array, axis: int) -> bool:
    """Whether one item should read and write a whole line. On a GPU, many scattered stores waste bandwidth."""
    length = array.shape[axis]
    if array.device.target.is_gpu and fastest(array) == axis:
        return length <= 4 or length <= min(2 * math.gcd(widest(array, axis), length), SHORT)
    return length <= SHORT


@cache
def _kernel(body: Callable[..., None], subgroup: bool) -> k.Kernel:
    def function(given: _Given, *args: Any, crew: Crew, forms: tuple[Form, ...], **constants: Any) -> None:
        body(Member(given, crew, forms), *args, **constants)

    function.__name__ = body.__name__
    return k.kernel(subgroup=subgroup)(function)


def walk(
    body: Callable[..., None],
    crew: Crew,
    arrays: Sequence[Array],
    axis: int,
    *args: Any,
    span: int | None = None,
    abreast: int = 1,
    **constants: Any,
) -> None:
    """Launch `body(member, *args, **constants)` for each line of the first array, or for each `span` of one.

    The other arrays have the same shape, except along the axis. With `abreast`, a crew gets the first of each so
    many neighbouring lines, and sees to the rest itself.
    """
    shape, target = arrays[0].shape, arrays[0].device.target
    others = merged(
        Axis(size, tuple(x.strides[n] for x in arrays)) for n, size in enumerate(shape) if n != axis
    )
    others = others[::-1] or [Axis(1, (0,) * len(arrays))]
    others[0] = Axis(others[0].size // abreast, tuple(stride * abreast for stride in others[0].strides))
    span = span if span and span < shape[axis] else None
    parts = ceil_div(shape[axis], span or shape[axis])
    count = math.prod(other.size for other in others) * parts

    def form(array: Array, across: int) -> Form:
        along = array.strides[axis]
        if target.is_gpu:
            return Form(1 if along == 1 else None, None, math.gcd(widest(array, axis), crew.width))
        if crew.size > 1:
            return Form(along if 0 <= along <= _NEAR else None, None, 1)
        is_run = crew.width > 1 and 0 < along <= 2
        known = across if 0 <= across <= _NEAR else None
        return Form(along if is_run else None, known, crew.width if along == 1 else 1)

    grid: int | tuple[int, int]
    if target.is_gpu:
        kernel = _kernel(body, False).with_workgroup(max(SMALLEST_WORKGROUP, crew.size * crew.spacing))
        grid = round_up(count, crew.spacing) * crew.size
    else:
        kernel = _kernel(body, crew.size > 1)
        grid = count if crew.size > 1 else (others[0].size, count // others[0].size)
    along = tuple(x.strides[axis] for x in arrays)
    axes = tuple((k.divisor(size), strides) for size, strides in others)
    given = _Given(tuple(arrays), along, axes, shape[axis], span, parts)
    forms = tuple(map(form, arrays, others[0].strides))
    launch(kernel, grid, given, *args, crew=crew, forms=forms, **constants)
