"""Reducing arrays along axes: the kernel that shrinks one axis, its schedule, and the passes that it takes."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from tensight import kernel as k
from tensight.algorithms import axis_slices
from tensight.algorithms.axes import Axis, merged
from tensight.algorithms.axis_slices import MOST_ADDITIONS, SHORT, Crew, Member, Turn
from tensight.algorithms.axis_slices import State as State
from tensight.algorithms.copy import contiguous, join
from tensight.algorithms.rounding import ceil_div, power_of_two
from tensight.array import Array, empty, limits

_LONG_ROW = 256
_FEW_TURNS = 8  # these take less time than another launch
_LARGEST_CREW = 256


class Reducer(Protocol):
    """A reduction as start, merge and finish. It is a key of compiled kernels."""

    @property
    def state(self) -> tuple[k.DType, ...]: ...

    def __hash__(self) -> int: ...

    def nothing(self) -> State: ...

    def start(self, values: Sequence[k.Value], index: k.Value) -> State:
        """From an element of each array."""

    def merge(self, a: State, b: State) -> State: ...

    def finish(self, state: State, count: k.Value) -> State: ...


@runtime_checkable
class HasBackup(Protocol):
    """A reducer whose state is a float and a backup, which matters only where that float is not finite.

    A GPU has arithmetic to spare, and always computes both. A CPU first goes without the backup, and goes over its
    elements again if it needs it. So a stored backup is undefined beside a finite float.
    """

    def without_backup(self) -> Reducer: ...

    def resumed(self, state: State) -> State:
        """A stored state, with its backup defined."""


class ReduceEpilogue(NamedTuple):
    dtypes: tuple[k.DType, ...]
    elements: int
    """How many lie behind each result."""


class _Job(NamedTuple):
    reducer: Reducer
    starts: bool
    """Whether the sources hold elements, and not states."""
    finishes: bool
    sideways: tuple[int, ...]
    """For each source, the stride between the lines that an item takes together: 1 or 0."""
    abreast: int
    """How many lines those are."""
    in_flight: int
    """The turns that are loaded before any is merged."""
    is_ragged: bool
    """Whether a line ends in less than the crew's width."""


def _merged(member: Member, first_index: k.Value, job: _Job) -> list[State]:
    """The state of the member's span, in each line abreast.

    It is fast because many loads are in flight before they are merged, by a tree that also keeps sums accurate.
    """
    reducer, (size, width, _) = job.reducer, member.crew
    resumed = reducer.resumed if isinstance(reducer, HasBackup) else list
    totals = [[k.var(value) for value in reducer.nothing()] for _ in range(job.abreast)]

    def read(turn: Turn, count: int) -> list[State]:
        """The states of `count` neighbours in the line, or of one element of each line abreast."""
        loads = []
        for n, sideways in enumerate(job.sideways if job.starts else job.sideways[: len(reducer.state)]):
            source, at = member.arrays[n], member.place(n, turn.at)
            if job.abreast > 1:
                found = source.load_wide(at, job.abreast if sideways else 1, aligned=True, mask=turn.readable)
                loads.append(found * (job.abreast // len(found)))
            else:
                loads.append(member.load(n, turn) if count == width else [source[at]])
        return [
            reducer.start(row, first_index + turn.at + n * (job.abreast == 1))
            if job.starts
            else resumed(list(row))
            for n, row in enumerate(zip(*loads, strict=True))
        ]

    def absorb(turns: list[Turn], count: int = width) -> None:
        rows = [read(turn, count) for turn in turns]
        rows = rows if job.abreast > 1 else [[k.tree_reduce(reducer.merge, row)] for row in rows]
        for total, states in zip(totals, zip(*rows, strict=True), strict=True):
            counted = [
                list(map(turn.where, state, reducer.nothing()))
                for turn, state in zip(turns, states, strict=True)
            ]
            together = reducer.merge(
                [variable.get() for variable in total], k.tree_reduce(reducer.merge, counted)
            )
            for variable, value in zip(total, together, strict=True):
                variable.set(value)

    end = member.stop
    if job.is_ragged:
        member.stop = end - end % width
        for at in k.loop(k.maximum(member.stop, member.start) + member.rank, end, size):
            absorb([Turn(None, at, None)], 1)
    for turns in member.groups(member.start, member.stop, job.in_flight):
        absorb(turns)
    member.stop = end
    return [member.reduce(reducer.merge, [variable.get() for variable in total]) for total in totals]


def _fold(member: Member, first_index: k.Value, elements: k.Value, *, job: _Job) -> None:
    """The arrays are the sources and then the targets, which get a result for each span."""

    def run(reducer: Reducer) -> list[State]:
        states = _merged(member, first_index, job._replace(reducer=reducer))
        with k.if_((member.start < member.stop) & (member.rank == 0)):
            results = [reducer.finish(state, elements) if job.finishes else state for state in states]
            for n, values in enumerate(zip(*results, strict=True), len(job.sideways)):
                member.arrays[n].store_wide(member.place(n, member.part), values)
        return states

    if k.target().is_gpu or not isinstance(job.reducer, HasBackup):
        run(job.reducer)
        return
    ((quick,),) = run(job.reducer.without_backup())
    is_finite = abs(quick) < math.inf  # on a CPU, quicker than a test of the bits
    with k.if_(~(is_finite if member.crew.size > 1 else k.every(is_finite))):
        run(job.reducer)


class _Plan(NamedTuple):
    crew: Crew
    in_flight: int
    span: int
    abreast: int = 1


def _plan_for_cpu(sources: Sequence[Array], axis: int, side: int) -> _Plan:
    shape, device = sources[0].shape, sources[0].device
    length = shape[axis]
    is_narrow = shape[side] <= 4 and length > 2 * SHORT and 0 < sources[0].strides[axis] <= SHORT
    if side != axis and not is_narrow:
        return _Plan(Crew(), 8, length if length <= 64 else 16)
    reach = 8 * device.target.lanes
    turns = min(max(ceil_div(sources[0].size, 8 * device.parallelism * reach), 8), MOST_ADDITIONS)
    return _Plan(Crew(device.target.lanes), 8, turns * reach)


def _plan_for_gpu(sources: Sequence[Array], axis: int, side: int) -> _Plan:
    shape, device = sources[0].shape, sources[0].device
    length, runs = shape[axis], [x for x in sources if x.strides[side]]
    wide = math.gcd(*(axis_slices.widest(x, side) for x in runs)) or 1
    if side == axis:
        width, abreast, spacing = min(wide, power_of_two(length) // 4), 1, 1
    else:
        width, abreast = 1, math.gcd(wide, shape[side], 4)
        spacing = min(power_of_two(shape[side] // abreast), k.WARP)
    count, pieces = sources[0].size // (length * abreast), ceil_div(length, width)
    in_flight, busy = 8 if width * abreast <= 4 else 4, device.parallelism * k.WARP
    # Large enough to keep the device busy, and for a warp to read a run of memory.
    size = max(
        axis_slices.threads_to_fill(device, count), power_of_two(pieces // (4 * in_flight)) * (side == axis)
    )
    size = min(max(size, 8 // spacing), power_of_two(pieces) // 2 or 1, _LARGEST_CREW // spacing)
    turns = ceil_div(pieces, size * in_flight)
    parts = ceil_div(2 * busy, count * size) if turns > _FEW_TURNS and count * size < busy // 2 else 1
    span = min(ceil_div(turns, parts), MOST_ADDITIONS) * in_flight * size * width
    return _Plan(
        Crew(size, width, spacing), min(in_flight, power_of_two(ceil_div(pieces, size))), span, abreast
    )


def _shrink(
    reducer: Reducer,
    sources: Sequence[Array],
    axis: int,
    first_index: int | None,
    ending: ReduceEpilogue | None,
) -> list[Array]:
    """One pass over an axis, which may leave several parts. Without `first_index`, the sources hold states."""
    shape, device = sources[0].shape, sources[0].device
    length, side = shape[axis], max(n for n, size in enumerate(shape) if size > 1 or n == axis)
    # A GPU reads elements that lie far apart, such as a diagonal's, faster with a crew.
    is_spread = device.target.is_gpu and length >= 8 and abs(sources[0].strides[axis]) > 8
    if length <= SHORT and side == axis and not is_spread:
        plan = _Plan(Crew(width=length), 1, length)
    else:
        plan = (_plan_for_gpu if device.target.is_gpu else _plan_for_cpu)(sources, axis, side)
    parts = ceil_div(length, plan.span)
    ending = ending if parts == 1 else None
    targets = [
        empty((*shape[:axis], parts, *shape[axis + 1 :]), dtype, device)
        for dtype in (ending.dtypes if ending else reducer.state)
    ]
    sideways = tuple(int(x.strides[side] != 0) for x in sources)
    job = _Job(
        reducer, first_index is not None, ending is not None, sideways, plan.abreast, plan.in_flight,
        length % plan.crew.width != 0,
    )  # fmt: skip
    axis_slices.walk(
        _fold, plan.crew, [*sources, *targets], axis, first_index or 0, ending.elements if ending else 1,
        span=plan.span, abreast=plan.abreast, job=job,
    )  # fmt: skip
    return targets


def _passes(
    reducer: Reducer,
    arrays: Sequence[Array],
    reducing: list[bool],
    first_index: int,
    ending: ReduceEpilogue | None,
) -> list[Array]:
    """The results or, without an ending, the states that give them."""
    states, widest = list(arrays), max(arrays, key=lambda array: array.span_bytes)
    index: int | None = first_index
    kept = [1 if flag else size for size, flag in zip(widest.shape, reducing, strict=True)]
    # Halving a reduced axis leaves two states for each result, and those must fit a window too.
    state_bytes = 2 * math.prod(kept) * max(dtype.itemsize for dtype in reducer.state)
    is_crowded = not limits.fits_launch(widest.device, nbytes=state_bytes)
    if is_crowded or not limits.can_bind(widest):
        reaches = [
            (size - 1) * abs(stride) for size, stride in zip(widest.shape, widest.strides, strict=True)
        ]
        axis = kept.index(max(kept)) if is_crowded else reaches.index(max(reaches))
        middle, before, across = widest.shape[axis] // 2, [slice(None)] * axis, reducing[axis]
        halves = [
            _passes(
                reducer,
                [x[(*before, half)] for x in arrays],
                reducing,
                first_index + skip * across,
                None if across else ending,
            )
            for half, skip in ((slice(middle), 0), (slice(middle, None), middle))
        ]
        states, index = [join(parts, axis) for parts in zip(*halves, strict=True)], None
        if not across:
            return states
    while True:
        axes = sorted((n for n, flag in enumerate(reducing) if flag), key=lambda n: -states[0].shape[n])
        inner = len(reducing) - 1
        if inner in axes and not widest.device.target.is_gpu and states[0].shape[inner] >= _LONG_ROW:
            axes.sort(key=lambda n: n != inner)  # along its rows, a CPU reads memory in order
        is_last = len(axes) == 1 or states[0].shape[axes[1]] == 1
        states, index = _shrink(reducer, states, axes[0], index, ending if is_last else None), None
        if is_last and states[0].shape[axes[0]] == 1:
            return states


def reduce_axes(
    reducer: Reducer, arrays: Sequence[Array], axes: Sequence[int], dtypes: tuple[k.DType, ...]
) -> list[Array]:
    """Reduce non-empty arrays of one shape along some axes, to contiguous results over the others."""
    shape, lead = arrays[0].shape, max(arrays, key=lambda array: array.span_bytes)
    order = sorted(range(len(shape)), key=lambda n: (shape[n] != 1, -abs(lead.strides[n])))
    # The axes in memory order, with neighbours merged if both are reduced or both kept. There is always one to reduce.
    walked, reducing = [Axis(1, (0,) * len(arrays))], [True]
    for n in order:
        axis = Axis(shape[n], tuple(array.strides[n] for array in arrays))
        if (n in axes) == reducing[-1] and len(both := merged([walked[-1], axis])) < 2:
            walked[-1] = both[0] if both else axis
        else:
            walked, reducing = [*walked, axis], [*reducing, n in axes]
    views = [
        x.restrided([axis.size for axis in walked], [axis.strides[n] for axis in walked])
        for n, x in enumerate(arrays)
    ]
    results = _passes(reducer, views, reducing, 0, ReduceEpilogue(dtypes, math.prod(shape[n] for n in axes)))
    kept = [n for n in order if n not in axes]
    return [
        contiguous(x.restrided([shape[n] for n in kept]).permuted(np.argsort(kept).tolist())) for x in results
    ]
