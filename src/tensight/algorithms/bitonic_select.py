"""The top k of a slice, sorted, by a bitonic network. It is fast because no branch depends on the data.

An entry is an element's key with its index. A sorted list of the best entries so far is spread over some threads of a
group, each of which holds `per_thread` neighbouring entries. The group reads its segment a block at a time, sorts the
block, and merges it with the list so that the better half stays. A group with more threads than one list needs keeps
several lists, and merges them at the end.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from tensight import kernel as k
from tensight.algorithms import ordering
from tensight.algorithms.axis_slices import SliceIteration, SliceThread

Entry: TypeAlias = list[k.Value]

INDEX_BITS = 13
"""The bits of an index within a segment, which limit its length. They fit an int32 beside a half-precision key."""
_MAX_INDEX = (1 << INDEX_BITS) - 1
_MAX_UNROLLED_ON_CPU = 8  # entries of one thread


class SortOrder(NamedTuple):
    """Encodes an element and its index as an entry, such that greater entries come first in the result.

    An entry is one integer if both fit in it, or else two. The index is stored reversed, so ties go to the lowest.
    """

    dtype: k.DType
    largest: bool

    def key(self, value: k.Value) -> k.Value:
        key = ordering.to_key(value)
        return key if self.largest else ~key

    @property
    def entry_types(self) -> list[k.DType]:
        if self.dtype.itemsize <= 2:
            return [k.i32]
        fits = self.dtype.itemsize == 4 and k.target().kind != "webgpu"
        return [k.i64] if fits else [ordering.key_type(self.dtype), k.i32]

    @property
    def _unused_bits(self) -> int:
        """The low bits of a key that say nothing: a half-precision key is that of the same value in float32."""
        return INDEX_BITS if self.dtype.itemsize == 2 and k.is_float(self.dtype) else 0

    def short_key(self, value: k.Value) -> k.Value:
        """The key without its unused bits."""
        return self.key(value) >> self._unused_bits

    def value(self, short_key: k.Value) -> k.Value:
        """The inverse of `short_key`, except that a zero loses its sign."""
        key = (short_key if self.largest else ~short_key) << self._unused_bits
        return ordering.from_key(key, self.dtype)

    def padding(self) -> Entry:
        """The least possible entry."""
        return [k.constant(~ordering.greatest(dtype), dtype) for dtype in self.entry_types]

    def encode(self, value: k.Value, index: k.Value) -> Entry:
        key, tie_break, types = self.short_key(value), _MAX_INDEX - index.to(k.i32), self.entry_types
        return [key, tie_break] if len(types) == 2 else [key.to(types[0]) << INDEX_BITS | tie_break]

    def decode(self, entry: Entry) -> tuple[k.Value, k.Value]:
        """The value and the index."""
        key = entry[0] if len(entry) == 2 else (entry[0] >> INDEX_BITS).to(k.i32)
        return self.value(key), _MAX_INDEX - (entry[-1].to(k.i32) & _MAX_INDEX)


def _where(condition: k.Value, a: Entry, b: Entry) -> Entry:
    return [k.where(condition, x, y) for x, y in zip(a, b, strict=True)]


def _is_greater(a: Entry, b: Entry) -> k.Value:
    return a[0] > b[0] if len(a) == 1 else (a[0] > b[0]) | (a[0] == b[0]) & (a[1] > b[1])


def _greater_first(a: Entry, b: Entry) -> tuple[Entry, Entry]:
    is_greater = _is_greater(a, b)
    return _where(is_greater, a, b), _where(is_greater, b, a)


def _range(count: int, per_thread: int) -> Iterable[Any]:
    """A loop that is unrolled, which keeps the entries in registers, unless a CPU has too few for that."""
    return range(count) if k.target().is_gpu or per_thread <= _MAX_UNROLLED_ON_CPU else k.loop(0, count)


class _BitonicList:
    """A list of entries spread over threads: entry p is entry `p % per_thread` of thread `p // per_thread`.

    Indexing it reads and writes this thread's own entries.
    """

    def __init__(self, thread: SliceThread, types: Sequence[k.DType], length: int, per_thread: int) -> None:
        self._thread, self._length, self._per_thread = thread, length, per_thread
        self._parts = [k.local(per_thread, dtype) for dtype in types]

    def __getitem__(self, at: Any) -> Entry:
        return [part[at] for part in self._parts]

    def __setitem__(self, at: Any, entry: Entry) -> None:
        for part, value in zip(self._parts, entry, strict=True):
            part[at] = value

    def _pairs(self, mask: int) -> Iterable[tuple[Any, ...]]:
        """This thread's entry numbers, in pairs that differ by the low bits of `mask`, or singly if those are 0."""
        flips = mask % self._per_thread
        if not flips:
            return ((at,) for at in _range(self._per_thread, self._per_thread))
        high = -(1 << flips.bit_length() - 1)
        firsts = (n + (n & high) for n in _range(self._per_thread // 2, self._per_thread))
        return ((at, at ^ flips) for at in firsts)

    def _from_partner(self, at: Any, mask: int) -> Entry:
        """Entry `at` of the thread that the high bits of `mask` pair this one with."""
        thread_mask = mask // self._per_thread
        return (
            [self._thread.shuffle_xor(value, thread_mask) for value in self[at]] if thread_mask else self[at]
        )

    def _compare_exchange(self, mask: int) -> None:
        """Of each entry p and entry p xor `mask`, put the greater first."""
        thread_mask = mask // self._per_thread
        for pair in self._pairs(mask):
            if not thread_mask:
                self[pair[0]], self[pair[1]] = _greater_first(self[pair[0]], self[pair[1]])
                continue
            is_later = self._thread.rank & 1 << thread_mask.bit_length() - 1 != 0
            for at, other in zip(pair, [self._from_partner(at, mask) for at in pair[::-1]], strict=True):
                self[at] = _where(_is_greater(self[at], other) ^ is_later, self[at], other)

    def _bitonic_merge(self, run: int) -> None:
        """Sort each run of so many entries, given that it rises and then falls, or the reverse."""
        while run := run // 2:
            self._compare_exchange(run)

    def sort(self) -> None:
        for level in range(1, self._length.bit_length()):
            self._compare_exchange((1 << level) - 1)
            self._bitonic_merge(1 << level - 1)

    def merge_best(self, other: "_BitonicList", distance: int = 0) -> None:
        """Keep the better half of two sorted lists. The other's threads have these ones' ranks xor `distance`."""
        mask = self._length - 1 | distance * self._per_thread
        for pair in self._pairs(mask):
            for at, theirs in zip(pair, [other._from_partner(at, mask) for at in pair[::-1]], strict=True):
                self[at] = _greater_first(self[at], theirs)[0]
        self._bitonic_merge(self._length)


def bitonic_select(
    thread: SliceThread,
    wanted: k.Value,
    *,
    order: SortOrder,
    length: int,
    per_thread: int,
    is_one_block: bool,
) -> None:
    """The kernel that writes the top `wanted` of each segment, sorted, one segment's after another's.

    Its arrays are those of `store_selected`. `length` is the list's, and `is_one_block` promises that the group can
    hold a whole segment at once.
    """
    threads, list_threads, on_gpu = thread.group.threads, length // per_thread, k.target().is_gpu
    best, block = (_BitonicList(thread, order.entry_types, length, per_thread) for _ in range(2))

    def load(into: _BitonicList, first: k.Value, is_full: bool) -> None:
        for at in _range(per_thread, per_thread):
            iteration = thread.iteration(first + at * threads, is_full=is_full)
            entry = order.encode(thread.load(0, iteration)[0], iteration.at - thread.start)
            into[at] = (
                entry if iteration.is_valid is None else _where(iteration.is_valid, entry, order.padding())
            )

    def load_sorted(into: _BitonicList, first: k.Value) -> None:
        if on_gpu:
            load(into, first, False)
        else:
            with k.if_(first + per_thread * threads <= thread.stop):
                load(into, first, True)
            with k.else_():
                load(into, first, False)
        into.sort()

    if is_one_block:
        load_sorted(best, thread.start)
    else:
        for at in _range(per_thread, per_thread):
            best[at] = order.padding()
        # All groups of a GPU workgroup loop equally often, since their shuffles may need barriers.
        extent = thread.segment_length if on_gpu else thread.stop - thread.start
        for skip in k.loop(0, extent, per_thread * threads):
            load_sorted(block, thread.start + skip)
            best.merge_best(block)
    lists = threads // list_threads
    for level in range(lists.bit_length() - 1):
        best.merge_best(best, list_threads << level)
    # The group's lists are now equal, so several share the writing: list n writes every `writers`-th entry from n.
    list_number, writers = thread.rank >> list_threads.bit_length() - 1, min(lists, per_thread)
    for step in _range(per_thread // writers, per_thread):
        entry = best[step * writers]
        for n in range(1, writers):
            entry = _where(list_number == n, best[step * writers + n], entry)
        if per_thread == writers == threads:
            rank = thread.rank
        else:
            rank = (thread.rank & list_threads - 1) * per_thread + list_number
        rank = rank + step * writers
        with k.if_((list_number < writers) & (rank < k.minimum(wanted, thread.stop - thread.start))):
            value, index = order.decode(entry)
            store_selected(thread, thread.segment * wanted + rank, value, thread.start + index)


def store_selected(thread: SliceThread, at: k.Value, decoded: k.Value, index: k.Value) -> None:
    """Write result `at`, which is element `index` of the source.

    The arrays are the source, the output values and the output indices. If the source holds candidates that an earlier
    launch chose from a longer slice, a fourth array has their original indices.
    """
    value, iteration = k.var(decoded), SliceIteration(None, at, None)
    if decoded.dtype.kind == "f":
        with k.if_(decoded == 0.0):  # its key lost its sign
            value.set(thread.arrays[0][thread.offset(0, index)])
    thread.store(1, iteration, [value])
    thread.store(2, iteration, [thread.arrays[3][thread.offset(3, index)] if thread.arrays[3:] else index])
