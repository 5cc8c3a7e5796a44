"""Packing the outputs of some items together, in the items' order, with the count left on the device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

from tensight import kernel as k
from tensight.algorithms.copy import as_bits
from tensight.array import Array, empty, launch
from tensight.backends import Device

Weight: TypeAlias = Callable[[Any, k.Value], k.Value]
"""(sources, item) -> how many outputs the item has, from 0 to 32. A bool counts as 0 or 1."""
Emit: TypeAlias = Callable[[Any, Any, k.Value, k.Value], None]
"""(sources, targets, item, slot) writes an item's outputs from `slot` on."""

_MOST_SUBGROUPS = 2048  # each subgroup adds up the counts of those before it
_LONGEST_RUN = 1024  # turns of a subgroup's loop; it keeps an item within any device's loop limit
_BATCH = {"cpu": 1, "cuda": 16, "webgpu": 1}  # items that a lane loads at once, where each is little work


class _Items(NamedTuple):
    """Lists of items. Each list is dealt to `subgroups` subgroups in runs of `span`, and packed on its own."""

    size: Any
    live: Any
    span: Any
    subgroups: Any


def _turns(items: _Items, batch: int) -> Iterator[tuple[list[k.Value], k.Value]]:
    """Loop over this subgroup's items, `batch` a lane, with where they end."""
    (lane, subgroup), lanes = k.position(), k.target().lanes
    size, live, span, subgroups = items
    number, run = subgroup // subgroups, subgroup % subgroups
    end = number * size + k.minimum((run + 1) * span, size if live is None else k.minimum(size, live[number]))
    for first in k.loop(number * size + run * span, end, batch * lanes):
        yield [first + lane + part * lanes for part in range(batch)], end


def _weighed(weight: Weight, sources: Any, item: k.Value, end: k.Value) -> k.Value:
    count = k.var(0, k.i32)
    with k.if_(item < end):
        count.set(weight(sources, item))
    return count.get()


@k.kernel(subgroup=True)
def _count(counts: k.Ref, sources: Any, items: _Items, *, weight: Weight, batch: int) -> None:
    total = k.var(0, k.i32)
    for numbers, end in _turns(items, batch):
        for item in numbers:
            if batch == 1:
                total.set(total + _weighed(weight, sources, item, end))
            else:  # without a branch, so that the loads overlap
                total.set(total + k.where(item < end, weight(sources, k.minimum(item, end - 1)).to(k.i32), 0))
    found = k.subgroup.total(total.get())
    with k.subgroup.once():
        counts[k.position()[1]] = found


@contextmanager
def _packing(counts: k.Ref, items: _Items, total: k.Ref) -> Iterator[k.Var]:
    """A block that has the slot of this subgroup's first output. A subgroup with none may skip it."""
    lane, subgroup = k.position()
    number = subgroup // items.subgroups
    own, is_last = counts[subgroup], subgroup + 1 == (number + 1) * items.subgroups
    with k.if_((own > 0) | is_last):
        before = k.var(0, k.i32)
        for first in k.loop(number * items.subgroups, subgroup, k.target().lanes):
            before.set(before + counts.load(first + lane, first + lane < subgroup))
        slot = k.subgroup.total(before.get())
        with k.if_(is_last), k.subgroup.once():
            total[number] = slot + own
        yield k.var(slot + (number * items.size).to(k.i32))


@k.kernel(subgroup=True)
def _pack(
    counts: k.Ref, sources: Any, items: _Items, targets: Any, total: k.Ref, *, weight: Weight, emit: Emit
) -> None:
    with _packing(counts, items, total) as slot:
        for (item,), end in _turns(items, 1):
            count = _weighed(weight, sources, item, end)
            together = k.subgroup.total(count)
            with k.if_(together > 0):
                own_slot = slot + k.subgroup.running_total(count) - count
                with k.if_(count > 0):
                    emit(sources, targets, item, own_slot)
                slot.set(slot + together)


@k.kernel(subgroup=True)
def _select(
    counts: k.Ref, flags: k.Ref, items: _Items, values: k.Ref | None, out: k.Ref, total: k.Ref, *, batch: int
) -> None:
    with _packing(counts, items, total) as slot:
        for numbers, end in _turns(items, batch):
            loaded = [
                (
                    item.to(k.i32) if values is None else values.load(item, item < end),
                    flags.load(item, item < end),
                )
                for item in numbers
            ]
            for value, flag in loaded:
                slot.set(slot + k.subgroup.pack(out, slot.get(), value, flag))


def _counted(
    size: int,
    weight: Weight,
    sources: Any,
    device: Device,
    lists: int = 1,
    live: Array | None = None,
    batch: int = 1,
) -> tuple[Array, _Items]:
    width = batch * device.target.lanes
    turns = -(-max(size, 1) // width)
    span = width * min(-(-turns * lists // min(8 * device.parallelism, _MOST_SUBGROUPS)), _LONGEST_RUN)
    items = _Items(size, live, span, -(-max(size, 1) // span))
    counts = empty((lists * items.subgroups,), k.i32, device)
    launch(_count, len(counts), counts, sources, items, weight=weight, batch=batch)
    return counts, items


def tally(size: int, weight: Weight, sources: Any, device: Device) -> Array:
    """A few numbers that add up to the items' weights, in one launch."""
    return _counted(size, weight, sources, device, batch=_BATCH[device.kind])[0]


def select(flags: Array, values: Array | None) -> tuple[Array, Array]:
    """Of contiguous arrays, the flagged values or else their places, padded to the flags' size; and their count."""
    device, batch = flags.device, _BATCH[flags.device.kind]
    out = empty((flags.size,), k.i32 if values is None else values.dtype, device)
    bits, total = None if values is None else as_bits(values), empty((1,), k.i32, device)
    counts, items = _counted(flags.size, is_set, flags, device, batch=batch)
    launch(_select, len(counts), counts, flags, items, bits, as_bits(out), total, batch=batch)
    return out, total


def compact(
    size: int, weight: Weight, sources: Any, emit: Emit, targets: Any, total: Array, live: Array | None = None
) -> None:
    """Emit the outputs of `size` items, or of the first `live[0]` if that is fewer. `total[0]` gets their count.

    `weight` and `emit` are traced into the kernels, and must be the same objects at every call. The count is
    the true one even if `emit` has no room for them all, which is how a caller sees overflow.

    With several totals there are as many lists, and the items and slots of list n start at `n * size`.
    """
    counts, items = _counted(size, weight, sources, total.device, len(total), live)
    launch(_pack, len(counts), counts, sources, items, targets, total, weight=weight, emit=emit)


def is_set(flags: k.Ref, item: k.Value) -> k.Value:
    return flags[item]


def _emit_item(sources: Any, items: k.Ref, item: k.Value, slot: k.Value) -> None:
    items[slot] = item


def find_items(keep: Weight, sources: Any, items: Array, total: Array, live: Array | None = None) -> None:
    """List in `items` the numbers below its length that `keep` is true for."""
    compact(len(items) // len(total), keep, sources, _emit_item, items, total, live)
