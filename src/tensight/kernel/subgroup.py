"""Operations across a subgroup: the `target().lanes` items of a subgroup kernel that share a y.

A subgroup is a vector on the CPU, a warp on CUDA and a workgroup on WebGPU, so one schedule serves all three.
Every lane of the subgroup must reach these calls together.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from tensight.kernel.control import if_, position, target
from tensight.kernel.ir import i32
from tensight.kernel.math.basic import constant, maximum, minimum, popcount, tree_reduce, where
from tensight.kernel.memory import Ref, barrier, shared
from tensight.kernel.values import Value, emit


def _publish(*values: Value) -> Ref:
    """Show each lane's values to the others, side by side. WebGPU's subgroups vary in size, so this goes through
    workgroup memory.
    """
    board = shared(target().lanes * len(values), values[0].dtype, reused_as=f"subgroup{len(values)}")
    barrier()
    board.store_wide(position()[0] * len(values), values)
    barrier()
    return board


def from_lane(value: Value, lane: Value) -> Value:
    """The value of the lane that each names. On a CPU they must all name the same, as an int32."""
    if not target().is_gpu:
        return emit("first_lane", value.dtype, value.op, lane.op)
    if target().kind == "webgpu":
        return _publish(value)[lane]
    return emit("shuffle", value.dtype, value.op, lane.op)


def from_first_lanes(value: Value, count: int) -> list[Value]:
    """The values of the first `count` lanes, for every lane."""
    if target().kind == "webgpu":
        return _publish(value).load_wide(0, count)
    return [from_lane(value, constant(lane, i32)) for lane in range(count)]


def shuffle_xor(value: Value, distance: int) -> Value:
    """The value of the lane whose number is this one's xor `distance`."""
    if target().kind == "webgpu":
        return from_lane(value, position()[0] ^ distance)
    return emit("shuffle_xor", value.dtype, value.op, attr=distance)


def _distances() -> list[int]:
    return [1 << level for level in range(target().lanes.bit_length() - 1)]


def reduce(merge: Callable[[Value, Value], Value], value: Value) -> Value:
    """Merge the lanes' values by a fixed tree, and give every lane the result."""
    if target().kind == "webgpu":
        board = _publish(value)
        return tree_reduce(merge, [board[lane] for lane in range(target().lanes)])
    for distance in reversed(_distances()):
        value = merge(value, shuffle_xor(value, distance))
    return value if target().is_gpu else emit("first_lane", value.dtype, value.op)


def total(value: Value) -> Value:
    return reduce(Value.__add__, value)


def totals(values: Sequence[Value]) -> Value:
    """Several totals for little more than the price of one: lane n gets that of `values[n % len(values)]`.

    Their number is a power of two, and no more than the lanes'.
    """
    lane, count = position()[0], len(values)
    if target().kind == "webgpu":
        board, own = _publish(*values), lane & count - 1
        return tree_reduce(Value.__add__, [board[own + other * count] for other in range(target().lanes)])
    for distance in _distances():
        odd = lane & distance != 0
        values = [
            where(odd, second, first) + shuffle_xor(where(odd, first, second), distance)
            for first, second in zip(values[::2], values[1::2] or values, strict=True)
        ]
    return values[0]


def least(value: Value) -> Value:
    return reduce(minimum, value)


def greatest(value: Value) -> Value:
    return reduce(maximum, value)


def from_below(value: Value, distance: int = 1) -> Value:
    """The value of the lane `distance` below. The lowest lanes keep their own."""
    if target().kind == "webgpu":
        lane = position()[0]
        return _publish(value)[where(lane >= distance, lane - distance, lane)]
    return emit("shuffle_up", value.dtype, value.op, attr=distance)


def running_total(value: Value) -> Value:
    """The sum over this lane and those below it."""
    lane = position()[0]
    for distance in _distances():
        value = value + where(lane >= distance, from_below(value, distance), 0)
    return value


def transposed(values: Sequence[Value]) -> list[Value]:
    """A square of as many values as lanes, turned over: lane n gets value n of each lane."""
    lane, turned = position()[0], list(values)
    for distance in _distances():
        upper = lane & distance != 0
        for low in (low for low in range(len(turned)) if not low & distance):
            first, second = turned[low], turned[low + distance]
            turned[low] = where(upper, shuffle_xor(second, distance), first)
            turned[low + distance] = where(upper, second, shuffle_xor(first, distance))
    return turned


def ballot(flag: Value) -> Value:
    """An int32 whose bit n is lane n's flag."""
    if target().kind == "webgpu":
        return reduce(Value.__or__, flag.to(i32) << position()[0])
    return emit("ballot", i32, flag.op)


def pack(out: Ref, start: Value, value: Value, flag: Value) -> Value:
    """Store the integers of the flagged lanes side by side from `start`, which all share. Returns their count."""
    flags = ballot(flag)
    if target().is_gpu:
        with if_(flag):
            out[start + popcount(flags & ~(constant(-1, i32) << position()[0]))] = value
    else:
        out.store_packed(start, value, flag)
    return popcount(flags)


def once() -> AbstractContextManager[None]:
    """A block that one lane of the subgroup runs."""
    return if_(position()[0] == 0)
