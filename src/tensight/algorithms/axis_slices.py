"""Kernels that work along one axis. Each 1-D slice along that axis, such as `x[i, :, j]`, goes to a thread group.

A group is one thread, the lanes of a CPU vector, or any power of two of a GPU workgroup's threads. So a colour of
three numbers and a row of thousands both keep a device busy, and a kernel is written once for them all. A long slice
may be cut into segments, each of which gets its own group.

The host chooses a `SliceGroup` and calls `launch_per_slice`. The kernel's body is given a `SliceThread`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.axes import Axis, memory_order, merged
from tensight.algorithms.copy import contiguous
from tensight.algorithms.rounding import ceil_div, power_of_two, round_up
from tensight.array import Array, launch
from tensight.backends import Device

State: TypeAlias = list[k.Value]
"""The accumulators of a reduction."""

SHORT_SLICE = 16
"""A slice of up to this many elements may go to a single thread, with its length compiled in."""
MAX_SERIAL_ADDITIONS = 64
"""The most terms that a thread adds to an accumulator one after another. The limit keeps sums accurate."""
MIN_WORKGROUP = 128
_LONG_SLICE = 512
_MAX_STATIC_STRIDE = 16  # the CPU compiles in strides of up to this, and then shuffles instead of gathering
# How far ahead a CPU vector prefetches along its slice.
_PREFETCH_BYTES, _PREFETCH_BYTES_AVX512 = 1 << 10, 4 << 10


class SliceGroup(NamedTuple):
    """The thread group that shares one slice."""

    threads: int = 1
    width: int = 1
    """How many neighbouring elements each thread takes in an iteration."""
    spacing: int = 1
    """On a GPU, how many neighbouring slices have their threads interleaved, so that their accesses coalesce."""

    @property
    def step(self) -> int:
        """The elements that the group covers in one iteration."""
        return self.threads * self.width


class _SliceLayout(NamedTuple):
    """What is compiled in about one array. A stride of None is read at run time."""

    axis_stride: int | None
    lane_stride: int | None
    """Where each lane of a CPU vector has its own slice, the stride from one of those to the next."""
    access_width: int
    """The elements that one load or store moves."""


class _SliceArguments(NamedTuple):
    """What a kernel needs at run time to find its slice."""

    arrays: Any
    axis_strides: Any
    other_axes: Any
    """For each other axis, innermost first, its size as a divisor and each array's stride."""
    length: Any
    segment_length: Any
    """None if a group takes a whole slice."""
    segments: Any
    """How many there are in a slice."""


class SliceIteration(NamedTuple):
    """The elements that a thread takes in one iteration of its loop over a slice."""

    group_start: Any
    """The index in the slice of the group's first element."""
    at: k.Value
    """The index of this thread's first element."""
    is_valid: k.Value | None
    """Whether this thread's elements are to be counted and written. None if that is known when tracing."""
    load_mask: k.Value | None = None

    def where_valid(self, value: k.Value, otherwise: k.Operand) -> k.Value:
        return value if self.is_valid is None else k.where(self.is_valid, value, otherwise)


class SliceThread:
    """One thread's view of its group's segment. Methods name an array by its position in `arrays`.

    Attributes:
        rank: The thread's number within its group.
        length: The length of the whole slice.
        segment: The segment's number within the slice; 0 if slices are not cut.
        start, stop: The segment's bounds, as indices in the slice. A spare group's segment is empty.
        segment_length: The length of a full segment, which is the same for all groups.
    """

    def __init__(self, given: _SliceArguments, group: SliceGroup, layouts: tuple[_SliceLayout, ...]) -> None:
        self.group, self.arrays, self.length, self._layouts = group, given.arrays, given.length, layouts
        self._strides = [
            stride if layout.axis_stride is None else layout.axis_stride
            for layout, stride in zip(layouts, given.axis_strides, strict=True)
        ]
        (x, number), axes, zero = k.position(), given.other_axes, k.constant(0, given.length.dtype)
        self.rank, bases = x if group.threads > 1 else zero, [zero] * len(layouts)
        if on_gpu := k.target().is_gpu:
            self.rank = x >> group.spacing.bit_length() - 1 & group.threads - 1
            number = x // (group.threads * group.spacing) * group.spacing + (x & group.spacing - 1)
        elif group.threads == 1:  # the CPU's lanes lie along the innermost other axis
            bases = [
                x * (stride if layout.lane_stride is None else layout.lane_stride)
                for layout, stride in zip(layouts, axes[0][1], strict=True)
            ]
            axes = axes[1:]
        # The group's number is split into an index on each other axis. What is left is its segment.
        for n, (divisor, strides) in enumerate(axes, 1):
            is_last = n == len(axes) and given.segment_length is None
            number, index = (number, number) if is_last else divisor.divide(number)
            bases = [base + index * stride for base, stride in zip(bases, strides, strict=True)]
        self._bases = bases
        # Spare groups, which only fill a GPU's last workgroup, get an empty segment.
        if given.segment_length is None:
            self.segment, self.start, self.segment_length = zero, zero, given.length
            self.stop = k.where(number < axes[-1][0].size, given.length, 0) if on_gpu else given.length
        else:
            self.segment, self.segment_length = k.minimum(number, given.segments), given.segment_length
            self.start = self.segment * given.segment_length
            self.stop = k.minimum(self.start + given.segment_length, given.length)

    def iteration(self, group_start: k.Operand, *, is_full: bool = False) -> SliceIteration:
        """The iteration that starts at an index. `is_full` promises that all of it lies before `stop`."""
        at = group_start + self.rank * self.group.width
        is_valid = None if is_full else at < self.stop
        return SliceIteration(group_start, at, is_valid, is_valid)

    def last_iteration(self, group_start: k.Operand, stop: k.Value) -> SliceIteration:
        """On the CPU, a partial iteration is moved back to end at `stop`, so that its load needs no mask.

        The elements that it reads a second time are not valid.
        """
        at = stop - self.group.step + self.rank
        return SliceIteration(group_start, at, at >= group_start)

    def unrolled_loop(self, start: k.Value, stop: k.Value, unroll: int) -> Iterator[list[SliceIteration]]:
        """Trace a loop over a range of the slice, and yield up to `unroll` iterations for each body.

        The groups of a GPU workgroup may loop different numbers of times, so the body must have no barrier.
        """
        step, first, on_gpu = self.group.step, k.var(start), k.target().is_gpu
        for count in [unroll] if on_gpu or unroll == 1 else [unroll, 1]:
            with k.while_(lambda: first + count * step <= stop):  # noqa: B023 (traced at once)
                yield [self.iteration(first + n * step, is_full=True) for n in range(count)]
                first.set(first + count * step)
        if on_gpu or self.group.threads > 1:
            with k.if_(first < stop):
                rest = first.get()
                yield (
                    [self.iteration(rest + n * step) for n in range(unroll)]
                    if on_gpu
                    else [self.last_iteration(rest, stop)]
                )

    def offset(self, array: int, at: k.Operand) -> k.Value:
        """Where element `at` of this slice is in an array's memory."""
        offset: k.Value = self._bases[array] + at * self._strides[array]
        return offset

    def load(self, array: int, iteration: SliceIteration) -> list[k.Value]:
        """This thread's `width` elements."""
        memory, (stride, _, access_width), width = self.arrays[array], self._layouts[array], self.group.width
        at, mask = iteration.at, iteration.load_mask
        if width == 1:
            distance = _PREFETCH_BYTES_AVX512 if k.target().is_avx512 else _PREFETCH_BYTES
            ahead = distance // memory.dtype.itemsize if self.group.threads > 1 else 3 * k.target().lanes
            memory.prefetch(wanted := self.offset(array, at) + ahead)
            if k.target().is_avx512 and memory.dtype.itemsize == 8:  # such a vector covers two cache lines
                memory.prefetch(wanted + 8)
        if stride and not k.target().is_gpu:
            covered = memory.load_wide(self.offset(array, at), (width - 1) * stride + 1, mask=mask)
            return list(covered[::stride])
        return [
            value
            for skip in range(0, width, access_width)
            for value in memory.load_wide(
                self.offset(array, at + skip), access_width, aligned=True, mask=mask
            )
        ]

    def store(self, array: int, iteration: SliceIteration, values: Sequence[k.Value]) -> None:
        """Write this thread's elements, if they are valid."""
        memory, access_width = self.arrays[array], self._layouts[array].access_width
        with k.if_(iteration.where_valid(k.constant(True, k.bool_), False)):
            for skip in range(0, len(values), access_width):
                offset = self.offset(array, iteration.at + skip)
                memory.store_wide(offset, values[skip : skip + access_width], aligned=True)

    def shuffle_xor(self, value: k.Value, mask: int) -> k.Value:
        """The value of the group's thread whose rank is this one's xor `mask`."""
        return k.workgroup.shuffle_xor(value, mask * self.group.spacing)

    def reduce(self, merge: Callable[[State, State], State], state: State) -> State:
        """Merge the states of the group's threads, and give each the result."""
        return k.workgroup.reduce(merge, state, self.group.threads, self.group.spacing)

    def scan(self, value: k.Value) -> tuple[k.Value, k.Value]:
        """`workgroup.scan` over the group's threads."""
        return k.workgroup.scan(value, self.group.threads, self.group.spacing)


def innermost_axis(array: Array) -> int:
    """The axis with the smallest stride, leaving out those that are broadcast or of size 1."""
    moving = [n for n in reversed(range(array.ndim)) if array.shape[n] > 1 and array.strides[n]]
    return min(moving, key=lambda n: abs(array.strides[n]), default=array.ndim - 1)


def adjacent_slices(array: Array, axis: int) -> int:
    """How many slices lie side by side at an even stride: the size of the last other axis, after merging."""
    sizes = zip(array.shape, array.strides, strict=True)
    others = merged(Axis(size, (stride,)) for n, (size, stride) in enumerate(sizes) if n != axis)
    return others[-1].size if others else 1


def threads_to_fill(device: Device, count: int) -> int:
    """Threads per group such that `count` groups fill the GPU."""
    return power_of_two(ceil_div(device.parallelism * k.WARP, count))


def in_memory_order(array: Array, axis: int) -> tuple[Array, int, list[int]]:
    """`array` with its axes sorted by stride, so that one thread group suits both it and a contiguous result.

    It is copied if its innermost axis is still not the result's, or if it has too few adjacent slices to fill a CPU
    vector. Also returns the new number of `axis`, and the permutation that restores the order of the axes.
    """
    order, target = memory_order(array.shape, [array]), array.device.target
    moved, axis = array.permuted(order), order.index(axis)
    last = innermost_axis(moved.restrided(moved.shape))
    wastes_lanes = not target.is_gpu and axis != last and adjacent_slices(moved, axis) < target.lanes
    back = [order.index(number) for number in range(array.ndim)]
    return contiguous(moved) if wastes_lanes or innermost_axis(moved) != last else moved, axis, back


def aligned_width(array: Array, axis: int, dividing: int = 0) -> int:
    """The neighbours along an axis that a GPU moves in one aligned access, in every slice. It divides `dividing`."""
    if array.strides[axis] != 1:
        return 1
    size, steps = (
        array.dtype.itemsize,
        (x for n, x in enumerate(array.strides) if n != axis and array.shape[n] > 1),
    )
    width = symbolic.gcd(16 // size, array.offset, dividing, *steps)
    # Along a long axis, 8 bytes at a time gain too little over 4 to be worth another variant.
    return width // 2 if width > 1 and width * size == 8 and array.shape[axis] >= _LONG_SLICE else width


def suits_one_thread(array: Array, axis: int) -> bool:
    """Whether one thread should read and write a whole slice. On a GPU, many scattered stores waste bandwidth."""
    length = array.shape[axis]
    if array.device.target.is_gpu and innermost_axis(array) == axis:
        return length <= SHORT_SLICE and length <= max(4, 2 * aligned_width(array, axis, length))
    return length <= SHORT_SLICE


@cache
def _kernel(body: Callable[..., None], subgroup: bool) -> k.Kernel:
    def function(
        given: _SliceArguments,
        *args: Any,
        group: SliceGroup,
        layouts: tuple[_SliceLayout, ...],
        **constants: Any,
    ) -> None:
        body(SliceThread(given, group, layouts), *args, **constants)

    function.__name__ = body.__name__
    return k.kernel(subgroup=subgroup)(function)


def launch_per_slice(
    body: Callable[..., None],
    group: SliceGroup,
    arrays: Sequence[Array],
    axis: int,
    *args: Any,
    segment_length: int | None = None,
    rows_per_thread: int = 1,
    **constants: Any,
) -> None:
    """Launch `body(thread, *args, **constants)` with a group for each slice of the first array, or each segment of one.

    The other arrays have the same shape, except along the axis. With `rows_per_thread`, a group is launched only for
    the first of each so many adjacent slices, and `body` must handle them all.
    """
    shape, target = arrays[0].shape, arrays[0].device.target
    others = merged(
        Axis(size, tuple(x.strides[n] for x in arrays)) for n, size in enumerate(shape) if n != axis
    )
    others = others[::-1] or [Axis(1, (0,) * len(arrays))]
    size, strides = others[0]
    others[0] = Axis(size // rows_per_thread, tuple(stride * rows_per_thread for stride in strides))
    segment_length = segment_length if segment_length and segment_length < shape[axis] else None
    segments = ceil_div(shape[axis], segment_length or shape[axis])
    groups = math.prod(other.size for other in others) * segments

    def layout(array: Array, lane_stride: int) -> _SliceLayout:
        stride = array.strides[axis]
        if target.is_gpu:
            access_width = symbolic.gcd(aligned_width(array, axis), group.width) if group.width > 1 else 1
            return _SliceLayout(1 if stride == 1 else None, None, access_width)
        if group.threads > 1:
            return _SliceLayout(stride if 0 <= stride <= _MAX_STATIC_STRIDE else None, None, 1)
        return _SliceLayout(
            axis_stride=stride if group.width > 1 and 0 < stride <= 2 else None,
            lane_stride=lane_stride if 0 <= lane_stride <= _MAX_STATIC_STRIDE else None,
            access_width=group.width if stride == 1 else 1,
        )

    grid: int | tuple[int, int]
    if target.is_gpu:
        kernel = _kernel(body, False).with_workgroup(max(MIN_WORKGROUP, group.threads * group.spacing))
        grid = round_up(groups, group.spacing) * group.threads
    else:
        kernel = _kernel(body, group.threads > 1)
        grid = groups if group.threads > 1 else (others[0].size, groups // others[0].size)
    axis_strides = tuple(x.strides[axis] for x in arrays)
    other_axes = tuple((k.divisor(size), strides) for size, strides in others)
    given = _SliceArguments(tuple(arrays), axis_strides, other_axes, shape[axis], segment_length, segments)
    layouts = tuple(map(layout, arrays, others[0].strides))
    launch(kernel, grid, given, *args, group=group, layouts=layouts, **constants)
