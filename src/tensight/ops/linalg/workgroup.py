"""What the kernels that give a GPU workgroup to each matrix have in common."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from tensight import kernel as k
from tensight.ops.linalg.batches import load_run
from tensight.ops.linalg.scaling import magnitude
from tensight.ops.lines import WARP as WARP
from tensight.ops.rounding import ceil_div, power_of_two

LARGEST = 64
"""The most columns: a row or a column of float64 then still fits an item's registers."""
ORDER_STEP = 4
"""A matrix's order is compiled in, rounded up to a multiple of this."""
SHARED_BYTES = {"cuda": 48 << 10, "webgpu": 16 << 10}


@cache
def sized(kernel: k.Kernel, items: int) -> k.Kernel:
    return replace(kernel, block=(items, 1))


def poll(value: k.Value, seat: k.Value, count: int) -> list[k.Value]:
    """The values of the items in the first `count` seats. In a loop, another barrier must follow."""
    board = k.shared(count, value.dtype)
    with k.if_(seat < count):
        board[seat] = value
    k.barrier()
    return load_run(board, 0, count)


def pivot_row(entry: k.Value, used: k.Value, x: k.Value, count: int) -> k.Value:
    """Which of the first `count` items has the greatest entry that is not used. Those items learn it."""
    # The item's number replaces the last bits of its entry, so that one maximum finds both.
    last, warps = power_of_two(count) - 1, ceil_div(count, WARP)
    best = k.var(k.where(used, -1, magnitude(entry) & ~last | last - x.to(k.i32) & last))
    if k.target().kind != "cuda":
        best.set(k.maximum(*poll(best, x, count)))
    else:  # shuffles spare shared memory
        with k.if_(x < warps * WARP):
            best.set(k.team.greatest(best.get()))
        if warps > 1:
            best.set(k.maximum(*poll(best, k.where(x % WARP == 0, x // WARP, warps), warps)))
    return last - (best & last)


def pick(values: Sequence[k.Value], index: k.Value) -> k.Value:
    """`values[index]` by a tree of selects. Indexing would move the values from registers to memory."""
    level, bit = list(values), 1
    while len(level) > 1:
        odd = index & bit != 0
        pairs = [k.where(odd, second, first) for first, second in zip(level[::2], level[1::2], strict=False)]
        level, bit = pairs + level[2 * len(pairs) :], 2 * bit
    return level[0]


def total(values: Sequence[k.Value]) -> k.Value:
    """A sum in four strands, which wait less for each other and round less."""
    return k.add_up(k.add_up(values[strand::4]) for strand in range(min(4, len(values))))


def subtract(held: Sequence[k.Var], direction: Sequence[k.Value], amount: k.Value) -> None:
    for entry, part in zip(held, direction, strict=True):
        entry.set(entry - part * amount)
