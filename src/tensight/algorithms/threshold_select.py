"""The top k of a slice, unsorted, which for a large k is far less work than a sorting network.

A thread group holds a segment's keys, and finds the k-th greatest by bisection, counting the keys that reach each
guess. The elements that pass this threshold are written in their original order.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tensight import kernel as k
from tensight.algorithms import axis_slices, ordering
from tensight.algorithms.axis_slices import SliceGroup, SliceIteration, SliceThread
from tensight.algorithms.bitonic_select import SortOrder, store_selected
from tensight.algorithms.rounding import ceil_div, power_of_two, round_up, round_up_coarsely
from tensight.array import Array, empty

_SEGMENT_BYTES = {"cpu": 128 << 10, "cuda": 128 << 10, "webgpu": 64 << 10}  # of the keys that one group holds
_THREAD_BYTES = 256  # of the keys that one GPU thread holds
_ITERATIONS_MULTIPLE = 4  # a GPU's iterations are compiled in, and rounded up to a multiple of this
_UNROLLED = 8


class _SegmentKeys:
    """A segment's keys, in its group's local memory. Past the segment's end, they are the least integer.

    Each subgroup holds a contiguous part of the segment, `lanes` neighbours in each iteration, so that a ballot can
    rank them in order. On WebGPU, `lanes` is 1 and each thread holds such a part.
    """

    def __init__(self, thread: SliceThread, order: SortOrder, iterations: int | None) -> None:
        self._thread, self._lanes = thread, 1 if k.target().kind == "webgpu" else k.target().lanes
        self._lane, self._iterations = thread.rank & self._lanes - 1, iterations
        skip = (thread.rank - self._lane) * iterations + self._lane if iterations else thread.rank
        self._first = thread.start + skip
        dtype = ordering.key_type(order.dtype)
        self._keys = k.local(iterations or _SEGMENT_BYTES["cpu"] // (dtype.itemsize * self._lanes), dtype)
        top = ordering.greatest(dtype)
        low, high = k.var(top, dtype), k.var(~top, dtype)
        for n, at in self._in_turns():
            iteration = SliceIteration(None, at, at < thread.stop, at < thread.stop)
            key = order.short_key(thread.load(0, iteration)[0])
            self._keys[n] = iteration.where_valid(key, ~top)
            low.set(k.minimum(low, iteration.where_valid(key, top)))
            high.set(k.maximum(high, self._keys[n]))
        self._bounds = thread.reduce(lambda a, b: [k.minimum(a[0], b[0]), k.maximum(a[1], b[1])], [low, high])

    def _indices(self) -> Iterable[tuple[Any, k.Value]]:
        """A loop over this thread's keys: the number of each, and its index in the slice."""
        count = ceil_div(self._thread.stop - self._thread.start, self._lanes)
        numbers = range(self._iterations) if self._iterations else k.loop(0, count)
        return ((n, self._first + n * self._lanes) for n in numbers)

    def _in_turns(self) -> Iterator[tuple[Any, k.Value]]:
        """`_indices` for a long body, which would take seconds to compile if it were all unrolled.

        A GPU's registers cannot be indexed at run time, so the keys rotate after every few, until they are back.
        """
        if not (count := self._iterations):
            yield from self._indices()
            return
        step = math.gcd(count, _UNROLLED)
        for done in k.loop(0, count, step):
            yield from ((n, self._first + (done + n) * self._lanes) for n in range(step))
            for n, key in enumerate([self._keys[(n + step) % count] for n in range(count)]):
                self._keys[n] = key

    def each(self, is_long: bool = False) -> Iterable[tuple[k.Value, k.Value]]:
        """A loop over this thread's keys, with their indices in the slice."""
        return ((self._keys[n], at) for n, at in (self._in_turns() if is_long else self._indices()))

    def count(self, test: Callable[[k.Value], k.Value]) -> k.Value:
        """How many of this thread's keys pass a test."""
        own = k.var(0, k.i32)
        for key, _ in self.each():
            own.set(own + test(key).to(k.i32))
        return own.get()

    def threshold(self, wanted: k.Value) -> k.Value:
        """A key that at least `wanted` of the segment's keys reach, and no more than `wanted` exceed."""
        (low, high), reached = map(k.var, self._bounds), k.var(-1, k.i32)
        with k.while_(lambda: (low < high) & (reached != wanted)):
            middle = (low | high) - ((low ^ high) >> 1)  # rounded up, and without overflow
            own = self.count(lambda key: key >= middle)
            reached.set(self._thread.reduce(lambda a, b: [a[0] + b[0]], [own])[0])
            low.set(k.where(reached >= wanted, middle, low))
            high.set(k.where(reached >= wanted, high, middle - 1))
        return low.get()

    def count_before(self, test: Callable[[k.Value], k.Value]) -> tuple[k.Var, k.Value]:
        """How many keys pass a test before this subgroup's part of the segment, and in the whole segment."""
        below, total = self._thread.scan(self.count(test))
        return k.var(k.subgroup.shuffle(below, k.constant(0, k.i32)) if self._lanes > 1 else below), total

    def rank(self, passes: k.Value, before: k.Var) -> k.Value:
        """How many keys pass before the current one. It advances `before`, from `count_before`, by one iteration."""
        flags = k.subgroup.ballot(passes) if self._lanes > 1 else passes.to(k.i32)
        rank = before + k.popcount(flags & (k.constant(1, k.i32) << self._lane.to(k.i32)) - 1)
        before.set(before + k.popcount(flags))
        return rank


def _threshold_select(
    thread: SliceThread, most: k.Value, *, order: SortOrder, iterations: int | None
) -> None:
    """The kernel. Its arrays are those of `store_selected`. A GPU's `iterations` are unrolled; the CPU has None."""
    keys = _SegmentKeys(thread, order, iterations)
    wanted = k.minimum(most, thread.stop - thread.start).to(k.i32)
    threshold = keys.threshold(wanted)
    above, all_above = keys.count_before(lambda key: key > threshold)
    ties, _ = keys.count_before(lambda key: key == threshold)
    ties_kept = wanted - all_above
    for key, index in keys.each(is_long=True):
        above_before, ties_before = keys.rank(key > threshold, above), keys.rank(key == threshold, ties)
        with k.if_((key > threshold) | (key == threshold) & (ties_before < ties_kept)):
            at = thread.segment * most + above_before + k.minimum(ties_before, ties_kept)
            store_selected(thread, at, order.value(key), index)


def max_segment_length(source: Array) -> int:
    return _SEGMENT_BYTES[source.device.kind] // ordering.key_type(source.dtype).itemsize


def _group_shape(source: Array, segment_length: int) -> tuple[int, int | None]:
    """The threads that hold a segment's keys, and on a GPU how many each holds."""
    if not source.device.target.is_gpu:
        return source.device.target.lanes, None
    key_bytes = segment_length * ordering.key_type(source.dtype).itemsize
    threads = power_of_two(ceil_div(key_bytes, _THREAD_BYTES))
    # Groups end their bisection at different times, so one that needs barriers must have a workgroup to itself.
    is_one_warp = threads <= k.WARP and source.device.kind == "cuda"
    threads = k.WARP if is_one_warp else max(threads, axis_slices.MIN_WORKGROUP)
    return threads, round_up_coarsely(round_up(ceil_div(segment_length, threads), _ITERATIONS_MULTIPLE))


def threshold_select(
    source: Array, origins: list[Array], wanted: int, order: SortOrder
) -> tuple[Array, Array]:
    """The values and indices of the top `wanted` of each segment of the last axis, one segment's after another's.

    `origins` is empty, or holds the indices that an earlier call returned with `source`.
    """
    (*batch, length), device = source.shape, source.device
    segment_length = ceil_div(length, ceil_div(length, max_segment_length(source)))
    threads, iterations = _group_shape(source, segment_length)
    kept = length // segment_length * wanted + min(length % segment_length, wanted)
    values, indices = (empty((*batch, kept), dtype, device) for dtype in (source.dtype, k.i32))
    axis_slices.launch_per_slice(
        _threshold_select, SliceGroup(threads), [source, values, indices, *origins], len(batch), wanted,
        segment_length=segment_length, order=order, iterations=iterations,
    )  # fmt: skip
    return values, indices


def _select_rank(thread: SliceThread, *, order: SortOrder, iterations: int | None) -> None:
    """The kernel. Its arrays are the source, the rank, and the values at that rank and at the next."""
    keys, top = _SegmentKeys(thread, order, iterations), ordering.greatest(ordering.key_type(order.dtype))
    length = (thread.stop - thread.start).to(k.i32)
    wanted = k.minimum(thread.arrays[1][thread.offset(1, thread.start)] + 1, length)
    threshold = keys.threshold(wanted)
    own = [k.var(top, threshold.dtype), k.var(~top, threshold.dtype), k.var(0, k.i32)]
    for key, _ in keys.each():
        own[0].set(k.where(key >= threshold, k.minimum(own[0], key), own[0]))
        own[1].set(k.where(key < threshold, k.maximum(own[1], key), own[1]))
        own[2].set(own[2] + (key >= threshold).to(k.i32))
    last_in, first_out, reached = thread.reduce(
        lambda a, b: [k.minimum(a[0], b[0]), k.maximum(a[1], b[1]), a[2] + b[2]], [each.get() for each in own]
    )
    following = k.where((reached > wanted) | (wanted == length), last_in, first_out)
    with k.if_((thread.rank == 0) & (length > 0)):
        for number, key in ((2, last_in), (3, following)):
            thread.store(number, SliceIteration(None, thread.start, None), [order.value(key)])


def select_ranks(rows: Array, ranks: Array) -> tuple[Array, Array]:
    """The values at each row's ranks in ascending order, and at the next ranks. A row must be one segment."""
    lower, upper = (empty(ranks.shape, rows.dtype, rows.device) for _ in range(2))
    source = rows.restrided((*ranks.shape, rows.shape[1]), (rows.strides[0], 0, rows.strides[1]))
    threads, iterations = _group_shape(rows, rows.shape[1])
    axis_slices.launch_per_slice(
        _select_rank, SliceGroup(threads), [source, *(x[..., None] for x in (ranks, lower, upper))], 2,
        segment_length=rows.shape[1], order=SortOrder(rows.dtype, False), iterations=iterations,
    )  # fmt: skip
    return lower, upper
