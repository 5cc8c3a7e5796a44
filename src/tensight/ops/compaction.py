"""Packing the outputs of some items together, in the items' order, with the count left on the device."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from tensight import kernel as k
from tensight.array import Array, empty, launch

Weight: TypeAlias = Callable[[Any, k.Value], k.Value]
"""(sources, item) -> how many outputs the item has, from 0 to 32. A bool counts as 0 or 1."""
Emit: TypeAlias = Callable[[Any, Any, k.Value, k.Value], None]
"""(sources, targets, item, slot) writes an item's outputs from `slot` on."""

_MOST_TEAMS = 2048  # each team adds up the counts of those before it
_LONGEST_RUN = 1024  # turns of a team's loop; it keeps an item within any device's loop limit


class _Items(NamedTuple):
    """Lists of items. Each list is dealt to `teams` teams in runs of `span`, and packed on its own."""

    size: Any
    live: Any
    span: Any
    teams: Any


def _weighed(weight: Weight, sources: Any, items: _Items) -> Iterator[tuple[k.Value, k.Value]]:
    """Loop over this team's items, a lane each, with their weights."""
    lane, team = k.position()
    size, live, span, teams = items
    number, run = team // teams, team % teams
    end = number * size + k.minimum((run + 1) * span, size if live is None else k.minimum(size, live[number]))
    for first in k.loop(number * size + run * span, end, k.target().lanes):
        count = k.var(0, k.i32)
        with k.if_(first + lane < end):
            count.set(weight(sources, first + lane))
        yield first + lane, count.get()


@k.kernel(team=True)
def _count(counts: k.Ref, sources: Any, items: _Items, *, weight: Weight) -> None:
    total = k.var(0, k.i32)
    for _, count in _weighed(weight, sources, items):
        total.set(total + count)
    found = k.team.total(total.get())
    with k.team.once():
        counts[k.position()[1]] = found


@k.kernel(team=True)
def _pack(
    counts: k.Ref, sources: Any, items: _Items, targets: Any, total: k.Ref, *, weight: Weight, emit: Emit
) -> None:
    lane, team = k.position()
    number = team // items.teams
    own, is_last = counts[team], team + 1 == (number + 1) * items.teams
    with k.if_((own > 0) | is_last):
        before = k.var(0, k.i32)
        for first in k.loop(number * items.teams, team, k.target().lanes):
            before.set(before + counts.load(first + lane, first + lane < team))
        slot = k.var(k.team.total(before.get()))
        with k.if_(is_last), k.team.once():
            total[number] = slot + own
        for item, count in _weighed(weight, sources, items):
            together = k.team.total(count)
            with k.if_(together > 0):
                own_slot = slot + k.team.running_total(count) - count
                with k.if_(count > 0):
                    emit(sources, targets, item, own_slot + (number * items.size).to(k.i32))
                slot.set(slot + together)


def compact(
    size: int, weight: Weight, sources: Any, emit: Emit, targets: Any, total: Array, live: Array | None = None
) -> None:
    """Emit the outputs of `size` items, or of the first `live[0]` if that is fewer. `total[0]` gets their count.

    `weight` and `emit` are traced into the kernels, and must be the same objects at every call. The count is
    the true one even if `emit` has no room for them all, which is how a caller sees overflow.

    With several totals there are as many lists, and the items and slots of list n start at `n * size`.
    """
    device, lists = total.device, len(total)
    lanes = device.target.lanes
    turns = -(-max(size, 1) // lanes)
    span = lanes * min(-(-turns * lists // min(8 * device.parallelism, _MOST_TEAMS)), _LONGEST_RUN)
    items = _Items(size, live, span, -(-max(size, 1) // span))
    counts = empty((lists * items.teams,), k.i32, device)
    launch(_count, len(counts), counts, sources, items, weight=weight)
    launch(_pack, len(counts), counts, sources, items, targets, total, weight=weight, emit=emit)


def is_set(flags: k.Ref, item: k.Value) -> k.Value:
    return flags[item]


def _emit_item(sources: Any, items: k.Ref, item: k.Value, slot: k.Value) -> None:
    items[slot] = item


def find_items(keep: Weight, sources: Any, items: Array, total: Array, live: Array | None = None) -> None:
    """List in `items` the numbers below its length that `keep` is true for."""
    compact(len(items) // len(total), keep, sources, _emit_item, items, total, live)
