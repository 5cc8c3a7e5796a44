"""The largest values of one long array, unsorted, by radix select.

It finds the threshold, the key of the last value to keep, a byte at a time from the top: each round makes a histogram
of that byte among the keys that match the bytes found so far. Compaction then lists the values that reach it.
"""

from typing import NamedTuple

from tensight import kernel as k
from tensight.algorithms.compact import compact, find_indices
from tensight.algorithms.copy import zero_counters
from tensight.algorithms.ordering import to_key
from tensight.array import Array, empty, launch

_BINS = 256
# Offsets in the search's state: the threshold's bytes found so far, how many values are known to be above it, the index
# of the last tie to keep, the number of ties, and then a histogram for each byte.
_PREFIX, _ABOVE, _LAST_TIE, _TIES, _HISTOGRAMS = range(5)


class _RadixSearch(NamedTuple):
    values: k.Ref
    state: k.Ref
    wanted: k.Value


def _key(value: k.Value) -> k.Value:
    """An unsigned integer that orders as the float32 does."""
    return (to_key(value) ^ -(2**31)).bits(k.u32)


@k.kernel()
def _radix_histogram(values: k.Ref, length: k.Ref, state: k.Ref, byte: k.Value) -> None:
    index, _ = k.position()
    with k.if_(index < length[0]):
        digits = _key(values[index]) >> 8 * byte
        with k.if_(digits >> 8 == state[_PREFIX].bits(k.u32)):
            state.atomic("add", _HISTOGRAMS + _BINS * byte + (digits & 255).to(k.i32), 1)


@k.kernel(subgroup=True)
def _radix_choose_digit(state: k.Ref, wanted: k.Value, byte: k.Value) -> None:
    """Find the threshold's next digit: the highest with `wanted` values at or above it, or else 0."""
    lane, _ = k.position()
    seen, above, digit = k.var(state[_ABOVE]), k.var(state[_ABOVE]), k.var(0, k.i32)
    for first in k.loop(0, _BINS, k.target().lanes):
        own_digit = _BINS - 1 - first - lane
        count = state[_HISTOGRAMS + _BINS * byte + own_digit]
        reached = seen + k.subgroup.inclusive_scan(count) >= wanted
        digit.set(k.maximum(digit, k.subgroup.max(k.where(reached, own_digit, 0))))
        above.set(above + k.subgroup.sum(k.where(reached | (own_digit == 0), 0, count)))
        seen.set(seen + k.subgroup.sum(count))
    with k.subgroup.once():
        state[_PREFIX] = state[_PREFIX] << 8 | digit
        state[_ABOVE] = above


def _is_tie(search: _RadixSearch, index: k.Value) -> k.Value:
    """Whether a value equals the threshold."""
    return _key(search.values[index]) == search.state[_PREFIX].bits(k.u32)


def _record_last_tie(search: _RadixSearch, last: k.Ref, index: k.Value, rank: k.Value) -> None:
    with k.if_(search.state[_ABOVE] + rank < search.wanted):
        last.atomic("max", 0, index)


def _is_kept(search: _RadixSearch, index: k.Value) -> k.Value:
    above = _key(search.values[index]) > search.state[_PREFIX].bits(k.u32)
    return above | _is_tie(search, index) & (index <= search.state[_LAST_TIE])


def radix_select(values: Array, length: Array, wanted: int, total: Array) -> Array:
    """The indices, in ascending order, of the `wanted` largest among the first `length[0]` float32 values.

    Ties go to the lowest index. `total[0]` gets their count, and the rest of the result is padding.
    """
    size = len(values)
    state = zero_counters(_HISTOGRAMS + 4 * _BINS, values)
    for byte in reversed(range(4)):
        launch(_radix_histogram, size, values, length, state, byte)
        launch(_radix_choose_digit, 1, state, wanted, byte)
    search = _RadixSearch(values, state, wanted)  # type: ignore[arg-type]
    compact(size, _is_tie, search, _record_last_tie, state[_LAST_TIE:], state[_TIES : _TIES + 1], length)
    indices = empty((size,), k.i32, values.device)
    find_indices(_is_kept, search, indices, total, length)
    return indices
