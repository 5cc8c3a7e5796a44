"""Finding the first few of a line without ordering them, which for many is far less work.

A crew holds a span's keys, and finds the cut by bisection and counting. What passes keeps its order.
"""

from collections.abc import Callable, Iterable
from typing import Any

from tensight import kernel as k
from tensight.algorithms import axis_slices, ordering
from tensight.algorithms.axis_slices import Crew, Member, Turn
from tensight.algorithms.bitonic_select import Order, write
from tensight.algorithms.rounding import ceil_div, power_of_two, round_up
from tensight.array import Array, empty

_SPAN_BYTES = {"cpu": 128 << 10, "cuda": 128 << 10, "webgpu": 64 << 10}  # of keys
_HELD_BYTES = 256  # by one item of a GPU
_TURNS_STEP = 4


class _Keys:
    """A run of neighbours is a subgroup's, or on WebGPU an item's. Past the span's end, keys are the least."""

    def __init__(self, member: Member, order: Order, turns: int | None) -> None:
        self.member, self.run = member, 1 if k.target().kind == "webgpu" else k.target().lanes
        self.lane, self._turns = member.rank & self.run - 1, turns
        self._first = member.start + ((member.rank - self.lane) * turns + self.lane if turns else member.rank)
        dtype = ordering.key_type(order.dtype)
        self._held = k.local(turns or _SPAN_BYTES["cpu"] // (dtype.itemsize * self.run), dtype)
        top = ordering.greatest(dtype)
        low, high = k.var(top, dtype), k.var(~top, dtype)
        for n, at in self._places():
            turn = Turn(None, at, at < member.stop, at < member.stop)
            key = order.short_key(member.load(0, turn)[0])
            self._held[n] = turn.where(key, ~top)
            low.set(k.minimum(low, turn.where(key, top)))
            high.set(k.maximum(high, self._held[n]))
        self._bounds = member.reduce(lambda a, b: [k.minimum(a[0], b[0]), k.maximum(a[1], b[1])], [low, high])

    def _places(self) -> Iterable[tuple[Any, k.Value]]:
        count = ceil_div(self.member.stop - self.member.start, self.run)
        return (
            (n, self._first + n * self.run) for n in (range(self._turns) if self._turns else k.loop(0, count))
        )

    def each(self) -> Iterable[tuple[k.Value, k.Value]]:
        """This member's keys, and where they lie in the line."""
        return ((self._held[n], at) for n, at in self._places())

    def count(self, test: Callable[[k.Value], k.Value]) -> k.Value:
        """Of this member's."""
        own = k.var(0, k.i32)
        for key, _ in self.each():
            own.set(own + test(key).to(k.i32))
        return own.get()

    def cut(self, wanted: k.Value) -> k.Value:
        """A key that at least `wanted` reach, and no more than `wanted` exceed."""
        (low, high), reached = map(k.var, self._bounds), k.var(-1, k.i32)
        with k.while_(lambda: (low < high) & (reached != wanted)):
            middle = (low | high) - ((low ^ high) >> 1)  # rounded up, and without overflow
            own = self.count(lambda key: key >= middle)
            reached.set(self.member.reduce(lambda a, b: [a[0] + b[0]], [own])[0])
            low.set(k.where(reached >= wanted, middle, low))
            high.set(k.where(reached >= wanted, high, middle - 1))
        return low.get()

    def before_run(self, test: Callable[[k.Value], k.Value]) -> tuple[k.Var, k.Value]:
        """How many pass before this member's run, and in all."""
        below, total = self.member.scan(self.count(test))
        return k.var(k.subgroup.from_lane(below, k.constant(0, k.i32)) if self.run > 1 else below), total

    def rank(self, flag: k.Value, before: k.Var) -> k.Value:
        """How many flags come before this one. `before` moves on to the next turn."""
        flags = k.subgroup.ballot(flag) if self.run > 1 else flag.to(k.i32)
        rank = before + k.popcount(flags & (k.constant(1, k.i32) << self.lane.to(k.i32)) - 1)
        before.set(before + k.popcount(flags))
        return rank


def _sift(member: Member, most: k.Value, *, order: Order, turns: int | None) -> None:
    """The arrays are as for `select`. On a GPU, the `turns` are unrolled."""
    keys, wanted = _Keys(member, order, turns), k.minimum(most, member.stop - member.start).to(k.i32)
    cut = keys.cut(wanted)
    (above, all_above), (ties, _) = (
        keys.before_run(lambda key: key > cut),
        keys.before_run(lambda key: key == cut),
    )
    room = wanted - all_above
    for key, at in keys.each():
        own_above, own_ties = keys.rank(key > cut, above), keys.rank(key == cut, ties)
        with k.if_((key > cut) | (key == cut) & (own_ties < room)):
            write(member, member.part * most + own_above + k.minimum(own_ties, room), order.value(key), at)


def longest_span(source: Array) -> int:
    return _SPAN_BYTES[source.device.kind] // ordering.key_type(source.dtype).itemsize


def sift(source: Array, origins: list[Array], wanted: int, order: Order) -> tuple[Array, Array]:
    """The values and indices of the first `wanted` of each span of the last axis."""
    (*batch, whole), device = source.shape, source.device
    span = ceil_div(whole, ceil_div(whole, longest_span(source)))
    size, turns = device.target.lanes, None
    if device.target.is_gpu:
        size = power_of_two(ceil_div(span * ordering.key_type(source.dtype).itemsize, _HELD_BYTES))
        # Crews stop at different times, so those that meet at barriers need a workgroup each.
        size = (
            k.WARP if size <= k.WARP and device.kind == "cuda" else max(size, axis_slices.SMALLEST_WORKGROUP)
        )
        turns = round_up(ceil_div(span, size), _TURNS_STEP)
    kept = whole // span * wanted + min(whole % span, wanted)
    values, indices = (empty((*batch, kept), dtype, device) for dtype in (source.dtype, k.i32))
    arrays = [source, values, indices, *origins]
    axis_slices.walk(_sift, Crew(size), arrays, len(batch), wanted, span=span, order=order, turns=turns)
    return values, indices
