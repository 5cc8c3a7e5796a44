"""The first few of a line in order, by a bitonic network: no branch depends on the data.

A list of entries is spread over some members of a crew, each of which holds `depth` neighbours. It takes in the
line a block at a time: the block is sorted, and merged with the list so that the better half stays. A crew with
several lists merges them at the end.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from tensight import kernel as k
from tensight.algorithms import ordering
from tensight.algorithms.axis_slices import Member, Turn

Entry: TypeAlias = list[k.Value]

INDEX_BITS = 13
"""A span is no longer than these can count. They fit beside a half-precision key."""
_INDICES = (1 << INDEX_BITS) - 1
_UNROLLED_ON_CPU = 8


class Order(NamedTuple):
    """An element and its index as an entry: one integer if they fit in it, or else two. Greater ones go first."""

    dtype: k.DType
    largest: bool

    def key(self, value: k.Value) -> k.Value:
        key = ordering.to_key(value)
        return key if self.largest else ~key

    @property
    def types(self) -> list[k.DType]:
        if self.dtype.itemsize <= 2:
            return [k.i32]
        fits = self.dtype.itemsize == 4 and k.target().kind != "webgpu"
        return [k.i64] if fits else [ordering.key_type(self.dtype), k.i32]

    @property
    def _unused_bits(self) -> int:
        """At the low end of a key."""
        return INDEX_BITS if self.dtype.itemsize == 2 and k.is_float(self.dtype) else 0

    def short_key(self, value: k.Value) -> k.Value:
        return self.key(value) >> self._unused_bits

    def value(self, short_key: k.Value) -> k.Value:
        """Except for the sign of a zero."""
        key = (short_key if self.largest else ~short_key) << self._unused_bits
        return ordering.from_key(key, self.dtype)

    def last(self) -> Entry:
        return [k.constant(~ordering.greatest(dtype), dtype) for dtype in self.types]

    def entry(self, value: k.Value, index: k.Value) -> Entry:
        key, rank = self.short_key(value), _INDICES - index.to(k.i32)
        return [key, rank] if len(self.types) == 2 else [key.to(self.types[0]) << INDEX_BITS | rank]

    def opened(self, entry: Entry) -> tuple[k.Value, k.Value]:
        """The value and the index."""
        key = entry[0] if len(entry) == 2 else (entry[0] >> INDEX_BITS).to(k.i32)
        return self.value(key), _INDICES - (entry[-1].to(k.i32) & _INDICES)


def _chosen(condition: k.Value, a: Entry, b: Entry) -> Entry:
    return [k.where(condition, x, y) for x, y in zip(a, b, strict=True)]


def _is_ahead(a: Entry, b: Entry) -> k.Value:
    return a[0] > b[0] if len(a) == 1 else (a[0] > b[0]) | (a[0] == b[0]) & (a[1] > b[1])


def _in_order(a: Entry, b: Entry) -> tuple[Entry, Entry]:
    ahead = _is_ahead(a, b)
    return _chosen(ahead, a, b), _chosen(ahead, b, a)


def _each(count: int, depth: int) -> Iterable[Any]:
    """Unrolled, which keeps the entries in registers, unless a CPU has too few for that."""
    return range(count) if k.target().is_gpu or depth <= _UNROLLED_ON_CPU else k.loop(0, count)


class _List:
    """Entry p of the list is entry `p % depth` of member `p // depth`."""

    def __init__(self, member: Member, types: Sequence[k.DType], length: int, depth: int) -> None:
        self._member, self._length, self._depth = member, length, depth
        self._parts = [k.local(depth, dtype) for dtype in types]

    def __getitem__(self, at: Any) -> Entry:
        return [part[at] for part in self._parts]

    def __setitem__(self, at: Any, entry: Entry) -> None:
        for part, value in zip(self._parts, entry, strict=True):
            part[at] = value

    def _pairs(self, mask: int) -> Iterable[tuple[Any, ...]]:
        """A member's entries in pairs whose numbers differ by the bits of `mask`, or alone if it has none."""
        flips = mask % self._depth
        if not flips:
            return ((at,) for at in _each(self._depth, self._depth))
        high = -(1 << flips.bit_length() - 1)
        firsts = (n + (n & high) for n in _each(self._depth // 2, self._depth))
        return ((at, at ^ flips) for at in firsts)

    def _fetched(self, at: Any, mask: int) -> Entry:
        members = mask // self._depth
        return [self._member.shuffle_xor(value, members) for value in self[at]] if members else self[at]

    def _exchange(self, mask: int) -> None:
        """Order each entry p and entry p xor `mask`."""
        members = mask // self._depth
        for pair in self._pairs(mask):
            if not members:
                self[pair[0]], self[pair[1]] = _in_order(self[pair[0]], self[pair[1]])
                continue
            is_later = self._member.rank & 1 << members.bit_length() - 1 != 0
            for at, other in zip(pair, [self._fetched(at, mask) for at in pair[::-1]], strict=True):
                self[at] = _chosen(_is_ahead(self[at], other) ^ is_later, self[at], other)

    def _finish(self, run: int) -> None:
        """Sort runs that rise and then fall, or the reverse."""
        while run := run // 2:
            self._exchange(run)

    def sort(self) -> None:
        for level in range(1, self._length.bit_length()):
            self._exchange((1 << level) - 1)
            self._finish(1 << level - 1)

    def absorb(self, other: "_List", distance: int = 0) -> None:
        """Keep the better half of two sorted lists. The other is held `distance` members away."""
        mask = self._length - 1 | distance * self._depth
        for pair in self._pairs(mask):
            for at, rival in zip(pair, [other._fetched(at, mask) for at in pair[::-1]], strict=True):
                self[at] = _in_order(self[at], rival)[0]
        self._finish(self._length)


def select(member: Member, wanted: k.Value, *, order: Order, length: int, depth: int, once: bool) -> None:
    """The arrays are the source; the values and indices, which get the first `wanted` of each span in turn; and
    the source's own indices, if it was sifted from a longer line.

    `length` is the list's, and `once` says that a span is a single block.
    """
    size, holders, on_gpu = member.crew.size, length // depth, k.target().is_gpu
    best, block = (_List(member, order.types, length, depth) for _ in range(2))

    def read(into: _List, first: k.Value, whole: bool) -> None:
        for at in _each(depth, depth):
            turn = member.turn(first + at * size, whole=whole)
            entry = order.entry(member.load(0, turn)[0], turn.at - member.start)
            into[at] = entry if turn.exists is None else _chosen(turn.exists, entry, order.last())

    def take(into: _List, first: k.Value) -> None:
        if on_gpu:
            read(into, first, False)
        else:
            with k.if_(first + depth * size <= member.stop):
                read(into, first, True)
            with k.else_():
                read(into, first, False)
        into.sort()

    if once:
        take(best, member.start)
    else:
        for at in _each(depth, depth):
            best[at] = order.last()
        for skip in k.loop(0, member.span if on_gpu else member.stop - member.start, depth * size):
            take(block, member.start + skip)
            best.absorb(block)
    lists = size // holders
    for level in range(lists.bit_length() - 1):
        best.absorb(best, holders << level)
    # The lists are now alike, so each writes its share.
    number, share = member.rank >> holders.bit_length() - 1, min(lists, depth)
    for turn in _each(depth // share, depth):
        entry = best[turn * share]
        for n in range(1, share):
            entry = _chosen(number == n, best[turn * share + n], entry)
        rank = member.rank if depth == share == size else (member.rank & holders - 1) * depth + number
        rank = rank + turn * share
        with k.if_((number < share) & (rank < k.minimum(wanted, member.stop - member.start))):
            value, offset = order.opened(entry)
            write(member, member.part * wanted + rank, value, member.start + offset)


def write(member: Member, place: k.Value, found: k.Value, index: k.Value) -> None:
    value, turn = k.var(found), Turn(None, place, None)
    if found.dtype.kind == "f":
        with k.if_(found == 0.0):
            value.set(member.arrays[0][member.place(0, index)])
    member.store(1, turn, [value])
    member.store(2, turn, [member.arrays[3][member.place(3, index)] if member.arrays[3:] else index])
