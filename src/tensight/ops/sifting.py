"""Finding the first few of a line on a GPU without ordering them, which for many is far less work.

A crew holds a span's keys in registers and finds the cut a bit at a time, by counting. What passes keeps its order.
"""

from tensight import kernel as k
from tensight.array import Array, empty
from tensight.ops import lines, ordering
from tensight.ops.lines import WARP, Crew, Member, Turn, tree
from tensight.ops.rounding import ceil_div, power_of_two, round_up
from tensight.ops.selection import Order, write

_HELD_BYTES = 256  # by one item
_LARGEST_CREW = {"cuda": 512, "webgpu": 256}
_TURNS_STEP = 4


def _count(member: Member, flags: list[k.Value]) -> k.Value:
    own = k.add_up(flag.to(k.i32) for flag in flags)
    total: k.Value = member.reduce(lambda a, b: [a[0] + b[0]], [own])[0]
    return total


def _cut(member: Member, keys: list[k.Value], wanted: k.Value, bits: int) -> k.Value:
    """A key that at least `wanted` reach, and no more than `wanted` exceed."""
    dtype = keys[0].dtype
    cut, bit, reached = k.var(-(1 << bits - 1), dtype), k.var(bits - 1, k.i32), k.var(-1, k.i32)
    with k.while_(lambda: (bit >= 0) & (reached != wanted)):
        trial = k.where(bit == bits - 1, 0, cut | k.constant(1, dtype) << bit.to(dtype))
        reached.set(_count(member, [key >= trial for key in keys]))
        cut.set(k.where(reached >= wanted, trial, cut))
        bit.set(bit - 1)
    return cut.get()


def _sift(member: Member, most: k.Value, *, order: Order, turns: int) -> None:
    """The arrays are as for `select`. A run of neighbours is a warp's, or on WebGPU an item's."""
    run = WARP if k.target().kind == "cuda" else 1
    lane, wanted = (member.rank & run - 1).to(k.i32), k.minimum(most, member.stop - member.start).to(k.i32)
    places = [member.start + (member.rank - lane) * turns + lane + n * run for n in range(turns)]
    keys = []
    for at in places:
        turn = Turn(None, at, at < member.stop, at < member.stop)
        key = order.short_key(member.load(0, turn)[0])
        keys.append(turn.where(key, ~ordering.greatest(key.dtype)))
    cut = _cut(member, keys, wanted, order.key_bits)

    def before_run(flags: list[k.Value]) -> tuple[k.Value, k.Value]:
        below, total = member.scan(tree(k.Value.__add__, [flag.to(k.i32) for flag in flags]))
        return k.team.from_lane(below, k.constant(0, k.i32)) if run > 1 else below, total

    def counted(flag: k.Value, before: k.Value) -> tuple[k.Value, k.Value]:
        """The flags before this one, and before the next turn."""
        if run == 1:
            return before, before + flag.to(k.i32)
        flags = k.team.ballot(flag)
        return before + k.popcount(flags & (k.constant(1, k.i32) << lane) - 1), before + k.popcount(flags)

    above, all_above = before_run([key > cut for key in keys])
    ties, room = before_run([key == cut for key in keys])[0], wanted - all_above
    for at, key in zip(places, keys, strict=True):
        (own_above, above), (own_ties, ties) = counted(key > cut, above), counted(key == cut, ties)
        with k.if_((key > cut) | (key == cut) & (own_ties < room)):
            rank = own_above + k.minimum(own_ties, room)
            write(member, member.part * most + rank, order.value(key), at)


def longest_span(source: Array) -> int:
    return _LARGEST_CREW[source.device.kind] * _HELD_BYTES // ordering.key_type(source.dtype).itemsize


def sift(source: Array, origins: list[Array], wanted: int, order: Order) -> tuple[Array, Array]:
    """The values and indices of the first `wanted` of each span of the last axis."""
    (*batch, whole), device, longest = source.shape, source.device, longest_span(source)
    span = ceil_div(whole, ceil_div(whole, longest))
    size = power_of_two(ceil_div(span * _LARGEST_CREW[device.kind], longest))
    # Crews stop at different times, so those that meet at barriers need a workgroup each.
    size = WARP if size <= WARP and device.kind == "cuda" else max(size, lines.SMALLEST_WORKGROUP)
    kept = whole // span * wanted + min(whole % span, wanted)
    values, indices = (empty((*batch, kept), dtype, device) for dtype in (source.dtype, k.i32))
    turns, arrays = round_up(ceil_div(span, size), _TURNS_STEP), [source, values, indices, *origins]
    lines.walk(_sift, Crew(size), arrays, len(batch), wanted, span=span, order=order, turns=turns)
    return values, indices
