"""Reducing arrays along axes: the kernel that shrinks one axis, its schedule, and the passes that it takes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from tensight import kernel as k
from tensight.array import Array, empty, launch
from tensight.ops.copy import contiguous, join
from tensight.ops.elementwise.schedule import Axis, merged

State: TypeAlias = list[k.Value]


class Reducer(Protocol):
    """A reduction as start, merge and finish. It is a key of compiled kernels."""

    @property
    def state(self) -> tuple[k.DType, ...]: ...

    def __hash__(self) -> int: ...

    def nothing(self) -> State: ...

    def start(self, values: Sequence[k.Value], index: k.Value) -> State:
        """From an element of each array."""

    def merge(self, a: State, b: State) -> State: ...

    def across_team(self, state: State) -> State: ...

    def finish(self, state: State, count: k.Value) -> State: ...


class Ending(NamedTuple):
    dtypes: tuple[k.DType, ...]
    elements: int
    """How many lie behind each result."""


class _Line(NamedTuple):
    """The axis being reduced. Part p takes `span` elements, `step` apart, from `p * part_step`."""

    length: Any
    strides: Any
    parts: Any
    span: Any
    part_step: Any
    step: Any
    part_stride: Any
    """Between the parts' results."""
    first_index: Any
    elements: Any


class _Shape(NamedTuple):
    by_teams: bool
    """Whether a team's lanes share a line. Otherwise each item has `width` lines of its own."""
    width: int
    """Neighbouring elements taken at once."""
    strides: tuple[int | None, ...]
    """For each source, between those neighbours, if compiled in."""
    starts: bool
    finishes: bool


def _tree(merge: Callable[[State, State], State], states: list[State]) -> State:
    return states[0] if len(states) == 1 else merge(_tree(merge, states[::2]), _tree(merge, states[1::2]))


def _rows_in_flight(width: int) -> int:
    return 8 if width <= 4 else 32 // width


def _fold(
    targets: tuple[k.Ref, ...],
    sources: tuple[k.Ref, ...],
    line: _Line,
    kept: tuple[Axis, ...],
    *,
    reducer: Reducer,
    shape: _Shape,
) -> None:
    """`kept` holds the other axes, innermost first, with the targets' stride before the sources'.

    It is fast because many loads are in flight before they are merged, by a tree that also keeps sums accurate.
    """
    x, y = k.position()
    on_gpu, (by_teams, width, known, starts, finishes) = k.target().is_gpu, shape
    given = line.strides if by_teams else kept[0].strides[1:]
    sideways = [stride if fixed is None else fixed for stride, fixed in zip(given, known, strict=True)]
    number, offsets = x if on_gpu and not by_teams else y, [k.constant(0, x.dtype)] * (1 + len(sources))
    if not by_teams:
        columns = kept[0].size // width
        column, number = (number % columns * width, number // columns) if on_gpu else (x, number)
        offsets, kept = [column * stride for stride in (kept[0].strides[0], *sideways)], kept[1:]
    part, number = number % line.parts, number // line.parts
    for size, strides in kept:
        offsets, number = (
            [at + number % size * stride for at, stride in zip(offsets, strides, strict=True)],
            number // size,
        )
    totals = [[k.var(value) for value in reducer.nothing()] for _ in range(1 if by_teams else width)]

    def read(index: k.Value, count: int) -> list[State]:
        loads = []
        for n, source in enumerate(sources):
            at = offsets[1 + n] + index * (sideways[n] if by_teams else line.strides[n])
            if not by_teams:
                source.prefetch(at + 3 * k.target().lanes)
            if known[n] == 1:
                loads.append(source.load_wide(at, count, aligned=on_gpu))
            else:
                loads.append([source[at + sideways[n] * next_] for next_ in range(count)])
        rows = enumerate(zip(*loads, strict=True))
        return [
            reducer.start(row, line.first_index + index + n * by_teams) if starts else list(row)
            for n, row in rows
        ]

    def absorb(rows: list[list[State]]) -> None:
        columns = [[state for row in rows for state in row]] if by_teams else zip(*rows, strict=True)
        for total, states in zip(totals, columns, strict=True):
            together = reducer.merge(
                [variable.get() for variable in total], _tree(reducer.merge, list(states))
            )
            for variable, value in zip(total, together, strict=True):
                variable.set(value)

    lanes, cursor = k.target().lanes, k.var(part * line.part_step)
    step, stop = (
        lanes * width if by_teams else line.step,
        k.minimum(cursor + line.span * line.step, line.length),
    )
    for count in (_rows_in_flight(width), 1):
        reach = count * step if by_teams else (count - 1) * step + 1
        with k.while_(lambda: cursor + reach <= stop):  # noqa: B023 (traced at once)
            own = cursor + x * width if by_teams else cursor.get()
            absorb([read(own + row * step, width) for row in range(count)])
            cursor.set(cursor + count * step)
    if by_teams:
        for start in k.loop(cursor.get(), stop, lanes):
            with k.if_(start + x < stop):
                absorb([read(start + x, 1)])
    results = [[variable.get() for variable in total] for total in totals]
    results = [reducer.across_team(results[0])] if by_teams else results
    with k.team.once() if by_teams else k.if_(k.constant(True, k.bool_)):
        for n, state in enumerate(results):
            for target, value in zip(
                targets, reducer.finish(state, line.elements) if finishes else state, strict=True
            ):
                target[offsets[0] + part * line.part_stride + n] = value


_by_items, _by_teams = k.kernel()(_fold), k.kernel(team=True)(_fold)


def _shrink(
    reducer: Reducer, sources: Sequence[Array], axis: int, first_index: int | None, ending: Ending | None
) -> list[Array]:
    """One pass over an axis, which may leave several parts. Without `first_index`, the sources hold states."""
    shape, device = sources[0].shape, sources[0].device
    target, length = device.target, shape[axis]
    others = [n for n, size in enumerate(shape) if n != axis and size != 1]
    lines, is_innermost = math.prod(shape) // length, not others or others[-1] < axis
    by_teams = length > 2 * target.lanes and (is_innermost or (not target.is_gpu and shape[others[-1]] <= 4))
    side = axis if by_teams or not others else others[-1]
    width = 1
    if (
        target.is_gpu
        and (by_teams or not is_innermost)
        and (wide := [x for x in sources if x.strides[side] == 1])
    ):
        steps = [x.strides[n] for x in wide for n in (axis, *others) if n != side]
        width = math.gcd(
            *(16 // x.dtype.itemsize for x in wide),
            *(x.offset for x in wide),
            *steps,
            0 if by_teams else shape[side],
        )
    # A turn of the loop covers this much of a line. Few turns keep sums accurate, and the device full.
    turn = _rows_in_flight(width) * (target.lanes * width if by_teams else 1)
    wanted = device.parallelism * (1 if target.is_gpu else 8) * (1 if by_teams else target.lanes * width)
    turns = min(max(-(-length * lines // (wanted * turn)), 4), 64 if by_teams or target.is_gpu else 4)
    span = length if length <= turn * max(turns, 8) else turn * turns
    parts = -(-length // span)
    ending = ending if parts == 1 else None
    targets = [
        empty((*shape[:axis], parts, *shape[axis + 1 :]), dtype, device)
        for dtype in (ending.dtypes if ending else reducer.state)
    ]
    everything = (targets[0], *sources)
    kept = merged(Axis(shape[n], tuple(x.strides[n] for x in everything)) for n in others) or [
        Axis(1, (0,) * len(everything))
    ]
    # A GPU's items take every `parts`-th element, so that neighbours read neighbouring memory.
    part_step, step = (1, parts) if target.is_gpu and not by_teams else (span, 1)
    line = _Line(
        length, tuple(x.strides[axis] for x in sources), parts, span, part_step, step, targets[0].strides[axis],
        first_index or 0, ending.elements if ending else 1,
    )  # fmt: skip
    known = tuple(
        x.strides[side] if x.strides[side] in range(2 if target.is_gpu else 5) else None for x in sources
    )
    items, columns = lines * parts, kept[-1].size
    launch(
        _by_teams if by_teams else _by_items,
        items if by_teams else items // width if target.is_gpu else (columns, items // columns),
        tuple(targets), tuple(sources), line, tuple(reversed(kept)),
        reducer=reducer, shape=_Shape(by_teams, width, known, first_index is not None, ending is not None),
    )  # fmt: skip
    return targets


def _passes(
    reducer: Reducer, arrays: Sequence[Array], reducing: list[bool], first_index: int, ending: Ending | None
) -> list[Array]:
    """The results or, without an ending, the states that give them."""
    states, widest = list(arrays), max(arrays, key=lambda array: array.window.high - array.window.low)
    index: int | None = first_index
    kept = [1 if flag else size for size, flag in zip(widest.shape, reducing, strict=True)]
    # Halving a reduced axis leaves two states for each result, and those must fit a window too.
    is_crowded = (
        2 * math.prod(kept) * max(dtype.itemsize for dtype in reducer.state) > widest.device.window_limit
    )
    if is_crowded or widest.window.high - widest.window.low > widest.device.window_limit:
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
        is_last = len(axes) == 1 or states[0].shape[axes[1]] == 1
        states, index = _shrink(reducer, states, axes[0], index, ending if is_last else None), None
        if is_last and states[0].shape[axes[0]] == 1:
            return states


def fold(
    reducer: Reducer, arrays: Sequence[Array], axes: Sequence[int], dtypes: tuple[k.DType, ...]
) -> list[Array]:
    """Reduce non-empty arrays of one shape along some axes, to contiguous results over the others."""
    shape, lead = arrays[0].shape, max(arrays, key=lambda array: array.window.high - array.window.low)
    order = sorted(range(len(shape)), key=lambda n: (shape[n] != 1, -abs(lead.strides[n])))
    # The axes in memory order, with neighbouring reduced ones merged. There is always one to reduce.
    walked, reducing = [Axis(1, (0,) * len(arrays))], [True]
    for n in order:
        axis = Axis(shape[n], tuple(array.strides[n] for array in arrays))
        if n in axes and reducing[-1] and len(both := merged([walked[-1], axis])) < 2:
            walked[-1] = both[0] if both else axis
        else:
            walked, reducing = [*walked, axis], [*reducing, n in axes]
    views = [
        x.restrided([axis.size for axis in walked], [axis.strides[n] for axis in walked])
        for n, x in enumerate(arrays)
    ]
    results = _passes(reducer, views, reducing, 0, Ending(dtypes, math.prod(shape[n] for n in axes)))
    kept = [n for n in order if n not in axes]
    return [
        contiguous(x.restrided([shape[n] for n in kept]).permuted(np.argsort(kept).tolist())) for x in results
    ]
