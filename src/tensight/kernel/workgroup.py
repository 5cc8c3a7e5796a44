"""Operations across a workgroup, or across equal thread groups within one. On the CPU a workgroup is a vector.

Every thread of the workgroup must reach these calls together, as for `barrier`. Its block must be one row, or the
kernel a subgroup kernel.

Where a function takes `threads` and `spacing`, the workgroup is divided into thread groups of `threads` each, which get
separate results. The threads of `spacing` neighbouring groups are interleaved. Both are powers of two, except that
`reduce` also takes a whole workgroup of any number of subgroups.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tensight.kernel import subgroup
from tensight.kernel.control import if_, position, target
from tensight.kernel.math.basic import add_up, constant, tree_reduce, where
from tensight.kernel.memory import Ref, barrier, shared
from tensight.kernel.values import Value, tracing

State: TypeAlias = list[Value]

_FAN_IN = 16  # the most values that one thread reads from shared memory between two barriers
_ROWS_AT_ONCE = 12  # of `sums`: so many rows of 256 float32 fit the 16 KiB that WebGPU guarantees


def size() -> int:
    """The number of threads in the workgroup."""
    return tracing.get().workgroup_size


def index() -> Value:
    """This thread's number within the workgroup."""
    x, threads = position()[0], size()
    return x % threads if threads & threads - 1 else x & threads - 1


def _rank(threads: int, spacing: int) -> Value:
    """This thread's number within its thread group."""
    return index() if threads == size() else position()[0] >> spacing.bit_length() - 1 & threads - 1


def _published(value: Value, is_fenced: bool = False) -> Ref:
    """Shared memory that holds every thread's value, by its `index`."""
    buffer = shared(size(), value.dtype, reused_as=None if is_fenced else "workgroup")
    if not is_fenced:
        barrier()  # the last exchange may still be being read
    buffer[index()] = value
    barrier()
    return buffer


def shuffle_xor(value: Value, mask: int) -> Value:
    """The value of the thread whose index is this one's xor `mask`."""
    if not target().can_shuffle(value.dtype) or (target().is_gpu and mask >= target().lanes):
        return _published(value)[index() ^ mask]
    return subgroup.shuffle_xor(value, mask)


def reduce(
    merge: Callable[[State, State], State],
    state: State,
    threads: int | None = None,
    spacing: int = 1,
    *,
    is_fenced: bool = False,
) -> State:
    """Merge the states of each thread group by a fixed tree, and give all its threads the result.

    `is_fenced` saves a barrier: it promises that, in a loop, another barrier comes before this call runs again.
    """
    threads, kind = threads or size(), target().kind
    # Without shuffles, every level goes through shared memory.
    can_shuffle = all(target().can_shuffle(value.dtype) for value in state)
    in_subgroup = done = min(threads, max(target().lanes // spacing, 1)) if can_shuffle else 1

    def shuffled(state: State, count: int) -> State:
        for level in reversed(range(count.bit_length() - 1)):
            state = merge(state, [subgroup.shuffle_xor(value, spacing << level) for value in state])
        return state

    state = shuffled(state, in_subgroup)
    while done < threads:
        # Each run of `done` threads now agrees. Several lanes share the reading of `count` runs' results.
        readers = math.gcd(in_subgroup, max(threads // done // 4, 1))
        count, gap = min(threads // done, _FAN_IN * readers), done * spacing
        others = -gap if count * gap == size() else (count - 1) * gap
        first = (index() & ~others) + (_rank(threads, spacing) & readers - 1) * gap
        columns = []
        for value in state:
            buffer = _published(value, is_fenced)
            columns.append([buffer[first + n * gap] for n in range(0, count, readers)])
        state = shuffled(tree_reduce(merge, [list(row) for row in zip(*columns, strict=True)]), readers)
        done *= count
    if kind == "cpu" and threads > 1:  # take the first lane's, so that the printer knows that all lanes agree
        return [subgroup.reduce(lambda own, _: own, value) for value in state]
    return state


def scan_states(
    merge: Callable[[State, State], State],
    state: State,
    identity: State,
    threads: int | None = None,
    spacing: int = 1,
) -> tuple[State, State]:
    """The merged states of the threads before this one in its thread group, and of all. `merge` must commute."""
    threads, before = threads or size(), identity
    for level in range(threads.bit_length() - 1):
        other = [shuffle_xor(value, spacing << level) for value in state]
        is_later = _rank(threads, spacing) & 1 << level != 0
        before = [where(is_later, new, old) for new, old in zip(merge(before, other), before, strict=True)]
        state = merge(state, other)
    return before, state


def scan(value: Value, threads: int | None = None, spacing: int = 1) -> tuple[Value, Value]:
    """The sum over the threads before this one in its thread group, and the sum over the whole group."""
    zero = constant(0, value.dtype)
    (before,), (total,) = scan_states(lambda a, b: [a[0] + b[0]], [value], [zero], threads, spacing)
    return before, total


def sums(values: Sequence[Value]) -> list[Value]:
    """The sum of each value over the workgroup, in a fixed order.

    For many values it is much faster than `reduce`, since they share their barriers and different threads add up
    different values. A GPU's workgroup must be a multiple of 16 threads, and have one for each value.
    """
    if not target().is_gpu:
        return [subgroup.sum(value) for value in values]
    thread, dtype, runs = index(), values[0].dtype, size() // _FAN_IN
    # Each run of memory that one thread adds up is followed by a gap, so that neighbouring threads use different banks.
    pitch = runs * (_FAN_IN + 1)
    terms = shared(min(len(values), _ROWS_AT_ONCE) * pitch, dtype, reused_as="terms")
    run_sums = shared(len(values) * (runs + 1), dtype, reused_as="sums")
    for first in range(0, len(values), _ROWS_AT_ONCE):
        some = values[first : first + _ROWS_AT_ONCE]
        barrier()
        for row, value in enumerate(some):
            terms[thread + thread // _FAN_IN + row * pitch] = value
        barrier()
        with if_(thread < len(some) * runs):
            run = terms.load_wide(thread * (_FAN_IN + 1), _FAN_IN)
            run_sums[thread + thread // runs + first * (runs + 1)] = add_up(run)
    barrier()
    with if_(thread < len(values)):
        run_sums[thread * (runs + 1)] = add_up(run_sums.load_wide(thread * (runs + 1), runs))
    barrier()
    return [run_sums[row * (runs + 1)] for row in range(len(values))]


def from_first_threads(value: Value, count: int) -> list[Value]:
    """On a GPU, the values of the first `count` threads, for every thread. In a loop, another barrier must follow."""
    buffer, width = shared(count, value.dtype), math.gcd(count, 16 // value.dtype.itemsize)
    with if_(index() < count):
        buffer[index()] = value
    barrier()
    return [part for at in range(0, count, width) for part in buffer.load_wide(at, width, aligned=True)]
