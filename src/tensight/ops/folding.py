"""The kernel that reduces one axis, or part of it, and its schedule."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from tensight import kernel as k
from tensight.array import Array, empty, launch
from tensight.ops import ordering
from tensight.ops.elementwise.rules import truth
from tensight.ops.elementwise.schedule import Axis, merged

State: TypeAlias = list[k.Value]


class Reducer(NamedTuple):
    """A reduction as start, merge and finish. Its state is a sum, or a key with perhaps an index."""

    kind: str
    source: k.DType
    state: tuple[k.DType, ...]

    @property
    def adds(self) -> bool:
        return self.kind in ("sum", "mean")

    @property
    def reverse(self) -> bool:
        return self.kind in ("min", "argmin", "all")

    def nothing(self) -> State:
        first = 0 if self.adds else ~ordering.greatest(self.state[0])
        return [
            k.constant(first, self.state[0]),
            *(k.constant(ordering.greatest(t), t) for t in self.state[1:]),
        ]

    def start(self, value: k.Value, index: k.Value) -> State:
        if self.adds:
            return [value.to(self.state[0])]
        key = ordering.to_key(truth(value) if self.kind in ("any", "all") else value, reverse=self.reverse)
        return [key, *(index.to(dtype) for dtype in self.state[1:])]

    def merge(self, a: State, b: State) -> State:
        if len(a) == 1:
            return [a[0] + b[0] if self.adds else k.maximum(a[0], b[0])]
        first = (a[0] > b[0]) | (a[0] == b[0]) & (a[1] < b[1])
        return [k.where(first, x, y) for x, y in zip(a, b, strict=True)]

    def across_team(self, state: State) -> State:
        best = k.team.total(state[0]) if self.adds else k.team.greatest(state[0])
        return [
            best,
            *(k.team.least(k.where(state[0] == best, index, self.nothing()[1])) for index in state[1:]),
        ]

    def finish(self, state: State, count: k.Value) -> k.Value:
        if self.adds:
            return state[0] / count if self.kind == "mean" else state[0]
        if len(state) == 2:
            return state[1]
        return ordering.from_key(
            state[0], k.bool_ if self.kind in ("any", "all") else self.source, reverse=self.reverse
        )


class _Line(NamedTuple):
    """The axis being reduced. Part p takes `span` elements, `step` apart, from `p * part_step`."""

    length: Any
    stride: Any
    parts: Any
    span: Any
    part_step: Any
    step: Any
    part_stride: Any
    """Between the parts' results."""
    first_index: Any
    count: Any
    """What a mean divides by."""


class _Shape(NamedTuple):
    by_teams: bool
    """Whether a team's lanes share a line. Otherwise each item has `width` lines of its own."""
    width: int
    """Neighbouring elements loaded at once."""
    stride: int | None
    """Between neighbouring lanes' elements, if compiled in."""
    starts: bool
    finishes: bool


def _tree(merge: Callable[[State, State], State], states: list[State]) -> State:
    return states[0] if len(states) == 1 else merge(_tree(merge, states[::2]), _tree(merge, states[1::2]))


def _fold(
    targets: tuple[k.Ref, ...],
    sources: tuple[k.Ref, ...],
    line: _Line,
    kept: tuple[tuple[k.Value, k.Value, k.Value], ...],
    *,
    reducer: Reducer,
    shape: _Shape,
) -> None:
    """`kept` holds the other axes' sizes and strides in and out, innermost first.

    It is fast because many loads are in flight before they are merged, by a tree that also keeps sums accurate.
    """
    x, y = k.position()
    on_gpu, width = k.target().is_gpu, shape.width
    number, at, to = x if on_gpu and not shape.by_teams else y, list[k.Value](), list[k.Value]()
    if not shape.by_teams:
        (size, stride, _), kept = kept[0], kept[1:]
        column, number = (
            (number % (size // width) * width, number // (size // width)) if on_gpu else (x, number)
        )
        at, to = [column * (stride if shape.stride is None else shape.stride)], [column * line.part_stride[1]]
    part, number = number % line.parts, number // line.parts
    for size, stride, out_stride in kept:
        at, to, number = [*at, number % size * stride], [*to, number % size * out_stride], number // size
    first = part * line.part_step
    base = k.add_up([k.constant(0, x.dtype), *at])
    totals = [[k.var(value) for value in reducer.nothing()] for _ in range(1 if shape.by_teams else width)]

    def read(index: k.Value, count: int) -> list[State]:
        stride = shape.stride if shape.by_teams and shape.stride is not None else line.stride
        loads = [source.load_wide(base + index * stride, count, aligned=on_gpu) for source in sources]
        if not shape.by_teams:
            sources[0].prefetch(base + index * stride + 3 * k.target().lanes)
        if not shape.starts:
            return [list(state) for state in zip(*loads, strict=True)]
        return [
            reducer.start(value, line.first_index + index + n * shape.by_teams)
            for n, value in enumerate(loads[0])
        ]

    def absorb(rows: list[list[State]]) -> None:
        columns = [[state for row in rows for state in row]] if shape.by_teams else zip(*rows, strict=True)
        for total, states in zip(totals, columns, strict=True):
            merged_state = reducer.merge(list(total), _tree(reducer.merge, list(states)))
            for variable, value in zip(total, merged_state, strict=True):
                variable.set(value)

    lanes = k.target().lanes if shape.by_teams else 1
    step = lanes * width if shape.by_teams else line.step
    stop, cursor = k.minimum(first + line.span * line.step, line.length), k.var(first)
    for together in (rows_in_flight(width), 1):
        reach = together * step if shape.by_teams else (together - 1) * step + 1
        with k.while_(lambda: cursor + reach <= stop):  # noqa: B023 (traced at once)
            own = cursor + x * width if shape.by_teams else cursor.get()
            absorb([read(own + row * step, width) for row in range(together)])
            cursor.set(cursor + together * step)
    results = [[variable.get() for variable in total] for total in totals]
    if shape.by_teams:
        for start in k.loop(cursor.get(), stop, lanes):
            with k.if_(start + x < stop):
                absorb([read(start + x, 1)])
        results = [reducer.across_team([variable.get() for variable in totals[0]])]
    with k.team.once() if shape.by_teams else k.if_(k.constant(True, k.bool_)):
        for column_number, state in enumerate(results):
            values = [reducer.finish(state, line.count)] if shape.finishes else state
            for target, value in zip(targets, values, strict=True):
                target[k.add_up([part * line.part_stride[0], *to]) + column_number] = value


_by_items, _by_teams = k.kernel()(_fold), k.kernel(team=True)(_fold)


def rows_in_flight(width: int) -> int:
    return 8 if width <= 4 else 32 // width


def fold(
    reducer: Reducer,
    sources: Sequence[Array],
    axis: int,
    *,
    first_index: int | None,
    last: tuple[k.DType, int] | None,
) -> list[Array]:
    """Shrink one axis of arrays whose axes are in memory order. It may take several calls to reach size 1.

    Args:
        first_index: The index of the first element, or None if `sources` already hold states.
        last: If this is the last axis to reduce, the result's dtype and the number of elements behind each.
    """
    source, device = sources[0], sources[0].device
    target, length, stride = device.target, source.shape[axis], source.strides[axis]
    others = [n for n in range(source.ndim) if n != axis and source.shape[n] != 1]
    lines, inner = source.size // length, math.prod(source.shape[axis + 1 :])
    is_innermost = not others or others[-1] < axis
    by_teams = length > 2 * target.lanes and (
        is_innermost or (not target.is_gpu and source.shape[others[-1]] <= 4)
    )
    lane_stride = stride if by_teams else source.strides[others[-1]] if others else 0
    width = 1
    if target.is_gpu and lane_stride == 1 and (by_teams or not is_innermost):
        steps = [source.strides[n] for n in others] if by_teams else [stride, source.shape[others[-1]]]
        steps += [] if by_teams else [source.strides[n] for n in others[:-1]]
        width = math.gcd(*(16 // x.dtype.itemsize for x in sources), *(x.offset for x in sources), *steps)
    # A turn of the loop covers this much of a line. Few turns keep sums accurate, and the device full.
    turn = rows_in_flight(width) * (target.lanes * width if by_teams else 1)
    wanted = device.parallelism * (2 if target.is_gpu else 8) * (1 if by_teams else target.lanes * width)
    most_turns = 64 if by_teams or target.is_gpu else 8
    turns = min(max(-(-length * lines // (wanted * turn)), 4), most_turns)
    span = length if length <= turn * max(turns, 8) else turn * turns
    parts = -(-length // span)
    finishes = last is not None and parts == 1
    shape = (*source.shape[:axis], parts, *source.shape[axis + 1 :])
    targets = [empty(shape, dtype, device) for dtype in (last[:1] if last and finishes else reducer.state)]
    kept = merged(Axis(source.shape[n], (source.strides[n], targets[0].strides[n])) for n in others) or [
        Axis(1, (0, 1))
    ]
    # A GPU's items take every `parts`-th element, so that neighbours read neighbouring memory.
    part_step, step = (1, parts) if target.is_gpu and not by_teams else (span, 1)
    line = _Line(
        length,
        stride,
        parts,
        span,
        part_step,
        step,
        (inner, kept[-1].strides[1]),
        first_index or 0,
        last[1] if last else 1,
    )
    known = lane_stride if lane_stride in ((1,) if target.is_gpu else range(5)) else None
    items, columns = lines * parts, kept[-1].size
    launch(
        _by_teams if by_teams else _by_items,
        items if by_teams else items // width if target.is_gpu else (columns, items // columns),
        tuple(targets), tuple(sources), line, tuple((size, *strides) for size, strides in reversed(kept)),
        reducer=reducer, shape=_Shape(by_teams, width, known, first_index is not None, finishes),
    )  # fmt: skip
    return targets
