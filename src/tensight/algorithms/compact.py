"""Stream compaction: packing the outputs of some elements together, in order, with their count left on the device.

It takes two launches. In the first, each subgroup counts the outputs of one segment of the elements. In the second,
it adds up the counts of the segments before its own, and writes its outputs from there.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.copy import as_bits
from tensight.algorithms.predicates import truth
from tensight.algorithms.rounding import ceil_div
from tensight.array import Array, empty, launch
from tensight.backends import Device

CountOutputs: TypeAlias = Callable[[Any, k.Value], k.Value]
"""(sources, index) -> how many outputs that element has, from 0 to 32. A bool counts as 0 or 1."""
Emit: TypeAlias = Callable[[Any, Any, k.Value, k.Value], None]
"""(sources, targets, index, slot) writes that element's outputs from `slot` on."""

_MAX_SUBGROUPS = 2048  # few, since each subgroup adds up the counts of those before it
_LONG = 1 << 25  # elements, from which more loads in flight outweigh that sum
_MAX_ITERATIONS = 1024  # of a subgroup's loop, which keeps it within any device's loop limit
_UNROLL = {"cpu": 1, "cuda": 16, "webgpu": 1}  # elements that a lane loads at once, where each is little work


class _SegmentedLists(NamedTuple):
    """Lists of `size` elements, which are compacted separately. A subgroup takes one segment of one list."""

    size: Any
    lengths: Any
    """An array of how many elements of each list are in use, or None if all are."""
    segment_length: Any
    segments: Any
    """How many there are in a list."""


def _segment_loop(lists: _SegmentedLists, unroll: int) -> Iterator[tuple[list[k.Value], k.Value]]:
    """Trace a loop over this subgroup's segment. It yields this lane's `unroll` indices, and the segment's end."""
    (lane, subgroup), lanes = k.position(), k.target().lanes
    size, lengths, segment_length, segments = lists
    number, segment = subgroup // segments, subgroup % segments
    end = number * size + k.minimum(
        (segment + 1) * segment_length, size if lengths is None else k.minimum(size, lengths[number])
    )
    for first in k.loop(number * size + segment * segment_length, end, unroll * lanes):
        yield [first + lane + n * lanes for n in range(unroll)], end


def _count_or_zero(count_outputs: CountOutputs, sources: Any, index: k.Value, end: k.Value) -> k.Value:
    count = k.var(0, k.i32)
    with k.if_(index < end):
        count.set(count_outputs(sources, index))
    return count.get()


@k.kernel(subgroup=True)
def _compact_count(
    counts: k.Ref,
    sources: Any,
    lists: _SegmentedLists,
    *,
    count_outputs: CountOutputs,
    unroll: int,
    peeled: bool,
) -> None:
    total = k.var(0, k.i32)
    for indices, end in _segment_loop(lists, unroll):
        for index in indices:
            if peeled:  # masked loads are slow on a CPU without AVX-512
                count: k.Value = (own := k.var(0, k.i32))
                with k.if_(k.all_lanes(index < end)):
                    own.set(count_outputs(sources, index))
                with k.else_():
                    own.set(_count_or_zero(count_outputs, sources, index, end))
            elif unroll == 1:
                count = _count_or_zero(count_outputs, sources, index, end)
            else:  # without a branch, so that the loads overlap
                count = k.where(index < end, count_outputs(sources, k.minimum(index, end - 1)).to(k.i32), 0)
            total.set(total + count)
    found = k.subgroup.sum(total.get())
    with k.subgroup.once():
        counts[k.position()[1]] = found


@contextmanager
def _first_slot(counts: k.Ref, lists: _SegmentedLists, total: k.Ref) -> Iterator[k.Var]:
    """A block that is given the slot of this subgroup's first output. A subgroup with no outputs may skip it.

    The last subgroup of each list also writes that list's total.
    """
    lane, subgroup = k.position()
    number = subgroup // lists.segments
    own, is_last = counts[subgroup], subgroup + 1 == (number + 1) * lists.segments
    with k.if_((own > 0) | is_last):
        before = k.var(0, k.i32)
        for first in k.loop(number * lists.segments, subgroup, k.target().lanes):
            before.set(before + counts.load(first + lane, first + lane < subgroup))
        slot = k.subgroup.sum(before.get())
        with k.if_(is_last), k.subgroup.once():
            total[number] = slot + own
        yield k.var(slot + (number * lists.size).to(k.i32))


@k.kernel(subgroup=True)
def _compact_emit(
    counts: k.Ref,
    sources: Any,
    lists: _SegmentedLists,
    targets: Any,
    total: k.Ref,
    *,
    count_outputs: CountOutputs,
    emit: Emit,
) -> None:
    with _first_slot(counts, lists, total) as slot:
        for (index,), end in _segment_loop(lists, 1):
            count = _count_or_zero(count_outputs, sources, index, end)
            subgroup_count = k.subgroup.sum(count)
            with k.if_(subgroup_count > 0):
                own_slot = slot + k.subgroup.inclusive_scan(count) - count
                with k.if_(count > 0):
                    emit(sources, targets, index, own_slot)
                slot.set(slot + subgroup_count)


@k.kernel(subgroup=True)
def _compact_flagged(
    counts: k.Ref,
    flags: k.Ref,
    lists: _SegmentedLists,
    values: k.Ref | None,
    out: k.Ref,
    total: k.Ref,
    *,
    unroll: int,
) -> None:
    def pack(indices: list[k.Value], end: k.Value | None) -> None:
        def load(array: k.Ref, index: k.Value) -> k.Value:
            return array.load(index, None if end is None else index < end)

        loaded = [
            (index.to(k.i32) if values is None else load(values, index), truth(load(flags, index)))
            for index in indices
        ]
        for value, flag in loaded:
            slot.set(slot + k.subgroup.pack(out, slot.get(), value, flag))

    with _first_slot(counts, lists, total) as slot:
        for indices, end in _segment_loop(lists, unroll):
            if k.target().is_gpu:
                pack(indices, end)
                continue
            with k.if_(k.all_lanes(indices[-1] < end)):  # masked loads are slow without AVX-512
                pack(indices, None)
            with k.else_():
                pack(indices, end)


def _count_segments(
    size: int,
    count_outputs: CountOutputs,
    sources: Any,
    device: Device,
    list_count: int = 1,
    lengths: Array | None = None,
    is_light: bool = False,
) -> tuple[Array, _SegmentedLists]:
    """The first launch: cut the lists into segments, and count the outputs of each.

    `is_light` says that counting is little more than a load, so the kernel may hold several copies of it.
    """
    unroll, peeled = _UNROLL[device.kind] if is_light else 1, is_light and not device.target.is_gpu
    most = _MAX_SUBGROUPS * (2 if device.kind == "cuda" and size >= _LONG else 1)
    step, subgroups = unroll * device.target.lanes, min(8 * device.parallelism, most)
    iterations = ceil_div(symbolic.max(size, 1), step) * list_count
    segment_length = step * symbolic.min(ceil_div(iterations, subgroups), _MAX_ITERATIONS)
    lists = _SegmentedLists(size, lengths, segment_length, ceil_div(symbolic.max(size, 1), segment_length))
    counts = empty((list_count * lists.segments,), k.i32, device)
    launch(
        _compact_count,
        counts.size,
        counts,
        sources,
        lists,
        count_outputs=count_outputs,
        unroll=unroll,
        peeled=peeled,
    )
    return counts, lists


def partial_counts(size: int, count_outputs: CountOutputs, sources: Any, device: Device) -> Array:
    """A few numbers that add up to the count of all the elements' outputs, in one launch."""
    return _count_segments(size, count_outputs, sources, device, is_light=True)[0]


def _is_nonzero(flags: k.Ref, index: k.Value) -> k.Value:
    return truth(flags[index])


def select_flagged(flags: Array, values: Array | None) -> tuple[Array, Array]:
    """The flagged values, or with None their flat indices, padded to the flags' size; and their count.

    Both arrays must be contiguous. A flag of any dtype is set if it is nonzero.
    """
    device, unroll = flags.device, _UNROLL[flags.device.kind]
    out = empty((flags.size,), k.i32 if values is None else values.dtype, device)
    bits, total = None if values is None else as_bits(values), empty((1,), k.i32, device)
    counts, lists = _count_segments(flags.size, _is_nonzero, flags, device, is_light=True)
    launch(_compact_flagged, counts.size, counts, flags, lists, bits, as_bits(out), total, unroll=unroll)
    return out, total


def compact(
    size: int,
    count_outputs: CountOutputs,
    sources: Any,
    emit: Emit,
    targets: Any,
    total: Array,
    lengths: Array | None = None,
) -> None:
    """Emit the outputs of `size` elements, or of the first `lengths[0]` if that is fewer. `total[0]` gets their count.

    `count_outputs` and `emit` are traced into the kernels, and must be the same objects at every call. The count is
    the true one even if `emit` drops the outputs past its capacity, which is how a caller sees overflow.

    With several totals there are as many lists, and the indices and slots of list n start at `n * size`.
    """
    counts, lists = _count_segments(size, count_outputs, sources, total.device, total.size, lengths)
    launch(
        _compact_emit,
        counts.size,
        counts,
        sources,
        lists,
        targets,
        total,
        count_outputs=count_outputs,
        emit=emit,
    )


def is_set(flags: k.Ref, index: k.Value) -> k.Value:
    """The `CountOutputs` of an array of flags."""
    return flags[index]


def _emit_index(sources: Any, indices: k.Ref, index: k.Value, slot: k.Value) -> None:
    indices[slot] = index


def find_indices(
    keep: CountOutputs, sources: Any, indices: Array, total: Array, lengths: Array | None = None
) -> None:
    """Write into `indices` those below its length that `keep` is true for. The other arguments are `compact`'s."""
    compact(indices.size // total.size, keep, sources, _emit_index, indices, total, lengths)
