"""Operations across a subgroup: the `target().lanes` threads of a subgroup kernel that share a y.

A subgroup is a vector on the CPU, and a warp on a GPU. Where WebGPU has no warps, it is a workgroup.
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
    """A shared buffer that holds every lane's values, those of lane n from index `n * len(values)`.

    It replaces shuffles on WebGPU adapters whose subgroups vary in size, and for types that WGSL cannot shuffle.
    """
    buffer = shared(target().lanes * len(values), values[0].dtype, reused_as=f"subgroup{len(values)}")
    barrier()
    buffer.store_wide(position()[0] * len(values), values)
    barrier()
    return buffer


def shuffle(value: Value, lane: Value) -> Value:
    """The value in lane `lane`, as CUDA's `__shfl_sync`. On the CPU, `lane` must be the same int32 in all lanes."""
    if not target().is_gpu:
        return emit("first_lane", value.dtype, value.op, lane.op)
    if not target().can_shuffle(value.dtype):
        return _publish(value)[lane]
    return emit("shuffle", value.dtype, value.op, lane.op)


def from_first_lanes(value: Value, count: int) -> list[Value]:
    """The values of the first `count` lanes, for every lane."""
    if not target().can_shuffle(value.dtype):
        return _publish(value).load_wide(0, count)
    return [shuffle(value, constant(lane, i32)) for lane in range(count)]


def shuffle_xor(value: Value, distance: int) -> Value:
    """The value of the lane whose number is this one's xor `distance`."""
    if not target().can_shuffle(value.dtype):
        return shuffle(value, position()[0] ^ distance)
    return emit("shuffle_xor", value.dtype, value.op, attr=distance)


def _distances() -> list[int]:
    """The shuffle distances of a butterfly across the subgroup: 1, 2, 4 and so on."""
    return [1 << level for level in range(target().lanes.bit_length() - 1)]


def reduce(merge: Callable[[Value, Value], Value], value: Value) -> Value:
    """Merge the lanes' values by a fixed tree, and give every lane the result."""
    if not target().can_shuffle(value.dtype):
        buffer = _publish(value)
        return tree_reduce(merge, [buffer[lane] for lane in range(target().lanes)])
    for distance in reversed(_distances()):
        value = merge(value, shuffle_xor(value, distance))
    return value if target().is_gpu else emit("first_lane", value.dtype, value.op)


def sum(value: Value) -> Value:
    """The sum over the subgroup, in every lane."""
    return reduce(Value.__add__, value)


def sums(values: Sequence[Value]) -> Value:
    """Several sums over the subgroup at once: lane n gets that of `values[n % len(values)]`.

    It costs little more than one sum, because each level of the butterfly halves the number of values that a lane
    holds. `len(values)` must be a power of two, and at most the number of lanes.
    """
    lane, count = position()[0], len(values)
    if not target().can_shuffle(values[0].dtype):
        buffer, own = _publish(*values), lane & count - 1
        return tree_reduce(Value.__add__, [buffer[own + other * count] for other in range(target().lanes)])
    for distance in _distances():
        odd = lane & distance != 0
        values = [
            where(odd, second, first) + shuffle_xor(where(odd, first, second), distance)
            for first, second in zip(values[::2], values[1::2] or values, strict=True)
        ]
    return values[0]


def min(value: Value) -> Value:
    """The minimum over the subgroup, in every lane."""
    return reduce(minimum, value)


def max(value: Value) -> Value:
    """The maximum over the subgroup, in every lane."""
    return reduce(maximum, value)


def shuffle_up(value: Value, distance: int = 1) -> Value:
    """The value of the lane `distance` below, as CUDA's `__shfl_up_sync`. The lowest lanes keep their own."""
    if not target().can_shuffle(value.dtype):
        lane = position()[0]
        return _publish(value)[where(lane >= distance, lane - distance, lane)]
    return emit("shuffle_up", value.dtype, value.op, attr=distance)


def inclusive_scan(value: Value) -> Value:
    """An inclusive scan: the sum over this lane and those below it."""
    lane = position()[0]
    for distance in _distances():
        value = value + where(lane >= distance, shuffle_up(value, distance), 0)
    return value


def transposed(values: Sequence[Value]) -> list[Value]:
    """Transpose a square tile in registers, of as many values as lanes: lane n gets value n of each lane."""
    lane, result = position()[0], list(values)
    for distance in _distances():
        upper = lane & distance != 0
        for low in (low for low in range(len(result)) if not low & distance):
            first, second = result[low], result[low + distance]
            result[low] = where(upper, shuffle_xor(second, distance), first)
            result[low + distance] = where(upper, second, shuffle_xor(first, distance))
    return result


def ballot(flag: Value) -> Value:
    """An int32 whose bit n is lane n's flag."""
    if not target().can_shuffle(i32):
        return reduce(Value.__or__, flag.to(i32) << position()[0])
    return emit("ballot", i32, flag.op)


def pack(out: Ref, start: Value, value: Value, flag: Value) -> Value:
    """Stream compaction: store the flagged lanes' integers consecutively from `out[start]`, and return their count.

    `start` must be the same in all lanes.
    """
    flags = ballot(flag)
    if target().is_gpu:
        with if_(flag):
            out[start + popcount(flags & ~(constant(-1, i32) << position()[0]))] = value
    else:
        out.compress_store(start, value, flag)
    return popcount(flags)


def once() -> AbstractContextManager[None]:
    """A block that one lane of the subgroup runs."""
    return if_(position()[0] == 0)
