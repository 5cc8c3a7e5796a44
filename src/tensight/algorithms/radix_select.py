"""Choosing the largest values without sorting: a radix search finds the cut, a byte at a time."""

from typing import NamedTuple

from tensight import kernel as k
from tensight.algorithms.compact import compact, find_items
from tensight.algorithms.copy import zero_counters
from tensight.algorithms.ordering import to_key
from tensight.array import Array, empty, launch

_BINS = 256
# The search's state: the key's bytes found so far, how many values are known to be above them, the last tie
# to keep, the number of ties; and then a histogram for each byte.
_PREFIX, _ABOVE, _LAST_TIE, _TIES, _HISTOGRAMS = range(5)


class _Search(NamedTuple):
    values: k.Ref
    state: k.Ref
    wanted: k.Value


def _key(value: k.Value) -> k.Value:
    """An unsigned integer that orders as the float32 does."""
    return (to_key(value) ^ -(2**31)).bits(k.u32)


@k.kernel()
def _tally(values: k.Ref, live: k.Ref, state: k.Ref, byte: k.Value) -> None:
    item, _ = k.position()
    with k.if_(item < live[0]):
        digits = _key(values[item]) >> 8 * byte
        with k.if_(digits >> 8 == state[_PREFIX].bits(k.u32)):
            state.atomic("add", _HISTOGRAMS + _BINS * byte + (digits & 255).to(k.i32), 1)


@k.kernel(subgroup=True)
def _narrow(state: k.Ref, wanted: k.Value, byte: k.Value) -> None:
    """Find the digit that the cut falls in: the highest with `wanted` values at or above it, or else 0."""
    lane, _ = k.position()
    seen, above, digit = k.var(state[_ABOVE]), k.var(state[_ABOVE]), k.var(0, k.i32)
    for first in k.loop(0, _BINS, k.target().lanes):
        mine = _BINS - 1 - first - lane
        count = state[_HISTOGRAMS + _BINS * byte + mine]
        reached = seen + k.subgroup.running_total(count) >= wanted
        digit.set(k.maximum(digit, k.subgroup.greatest(k.where(reached, mine, 0))))
        above.set(above + k.subgroup.total(k.where(reached | (mine == 0), 0, count)))
        seen.set(seen + k.subgroup.total(count))
    with k.subgroup.once():
        state[_PREFIX] = state[_PREFIX] << 8 | digit
        state[_ABOVE] = above


def _ties(search: _Search, item: k.Value) -> k.Value:
    return _key(search.values[item]) == search.state[_PREFIX].bits(k.u32)


def _mark_tie(search: _Search, last: k.Ref, item: k.Value, rank: k.Value) -> None:
    with k.if_(search.state[_ABOVE] + rank < search.wanted):
        last.atomic("max", 0, item)


def _is_kept(search: _Search, item: k.Value) -> k.Value:
    above = _key(search.values[item]) > search.state[_PREFIX].bits(k.u32)
    return above | _ties(search, item) & (item <= search.state[_LAST_TIE])


def largest(values: Array, live: Array, wanted: int, total: Array) -> Array:
    """The positions, in ascending order, of the `wanted` largest among the first `live[0]` float32 values.

    Ties go to the lowest position. `total[0]` gets their count, and the rest of the result is padding.
    """
    size = len(values)
    state = zero_counters(_HISTOGRAMS + 4 * _BINS, values)
    for byte in reversed(range(4)):
        launch(_tally, size, values, live, state, byte)
        launch(_narrow, 1, state, wanted, byte)
    search = _Search(values, state, wanted)  # type: ignore[arg-type]
    compact(size, _ties, search, _mark_tie, state[_LAST_TIE:], state[_TIES : _TIES + 1], live)
    positions = empty((size,), k.i32, values.device)
    find_items(_is_kept, search, positions, total, live)
    return positions
