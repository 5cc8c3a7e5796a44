"""Reducing arrays along axes: the kernel that reduces one axis, its schedule, and the sequence of passes.

A pass reduces each segment of each slice to a state. Passes are repeated on those states until one is left for each
result, so no atomics are needed and the order of the additions is fixed.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms import axis_slices
from tensight.algorithms.axes import Axis, merged
from tensight.algorithms.axis_slices import (
    MAX_SERIAL_ADDITIONS,
    SHORT_SLICE,
    SliceGroup,
    SliceIteration,
    SliceThread,
)
from tensight.algorithms.axis_slices import State as State
from tensight.algorithms.copy import contiguous, join, zero_counters
from tensight.algorithms.dry_runs import wants_only_shapes
from tensight.algorithms.rounding import ceil_div, power_of_two
from tensight.array import Array, empty, limits

_LONG_ROW = 256  # elements; the CPU reduces an innermost axis this long before the other axes
_FEW_ITERATIONS = 8  # of a GPU's unrolled loop; so many take less time than another launch
_MAX_GROUP_THREADS = 256
# Stopping early costs a launch, and saves nothing while all segments run at once.
_LEAST_TO_STOP = {"cpu": 1 << 17, "cuda": 1 << 26, "webgpu": 1 << 26}
_SMALL_ON_CPU, _SMALL_ON_GPU = 1 << 8, 1 << 17  # elements


class Reducer(Protocol):
    """A reduction as start, merge and finish. It is hashable, since it is part of the compiled kernel's key."""

    @property
    def state(self) -> tuple[k.DType, ...]:
        """The dtypes of the accumulators."""

    def __hash__(self) -> int: ...

    def identity(self) -> State:
        """The identity of `merge`: the state of no elements."""

    def start(self, values: Sequence[k.Value], index: k.Value) -> State:
        """The state of one element, given its value in each array and its index along the reduced axis."""

    def merge(self, a: State, b: State) -> State: ...

    def finish(self, state: State, count: k.Value) -> State:
        """The results, from the state of all `count` elements."""


@runtime_checkable
class HasBackup(Protocol):
    """A reducer with two accumulators: a float, and a backup that is used only where that float is not finite.

    A GPU has arithmetic to spare, and always computes both. A CPU first goes without the backup, and reads its
    elements again if it needs it. So in stored states, the backup is undefined wherever the float is finite.
    """

    def without_backup(self) -> Reducer: ...

    def restore_backup(self, state: State) -> State:
        """A stored state, with its backup defined."""


@runtime_checkable
class CanStopEarly(Protocol):
    """A reducer whose result one element can settle. Segments that start after another has done so read nothing."""

    def is_final(self, state: State) -> k.Value: ...


class ReduceEpilogue(NamedTuple):
    """What the last pass needs to turn states into results."""

    dtypes: tuple[k.DType, ...]
    elements: int
    """How many elements are reduced to each result."""


class ReducePrologue(NamedTuple):
    """What the first pass needs to turn the arrays' values into the elements that it reduces."""

    first_index: int = 0
    """That of the first element along the reduced axis."""
    function: Callable[..., Sequence[k.Value]] | None = None
    """It takes a value of each array and then `words`. Without it, the reducer gets the values as they are."""
    words: tuple[Any, ...] = ()
    """Run-time arguments of the function."""


class _ReducePass(NamedTuple):
    """What is compiled into the kernel of one pass."""

    reducer: Reducer
    reads_elements: bool
    """Whether the sources hold elements, and not the states from an earlier pass."""
    function: Callable[..., Sequence[k.Value]] | None
    """As in `ReducePrologue`."""
    writes_results: bool
    """Whether the targets get results, and not states."""
    row_strides: tuple[int, ...]
    """For each source, the stride between the adjacent slices that a thread takes: 1, or 0 if it is broadcast."""
    rows_per_thread: int
    """How many slices those are. A GPU thread takes several so that it can use wide loads across them."""
    unroll: int
    """The iterations that are loaded before any is merged."""
    has_remainder: bool
    """Whether the group's `width` may not divide the slice's length."""


def _reduce_segment(
    thread: SliceThread, first_index: k.Value, words: Any, config: _ReducePass
) -> list[State]:
    """The state of the group's segment, in each of the `rows_per_thread` slices.

    It is fast because many loads are in flight before they are merged, by a tree that also keeps sums accurate.
    """
    reducer, rows, (threads, width, _) = config.reducer, config.rows_per_thread, thread.group
    restore = reducer.restore_backup if isinstance(reducer, HasBackup) else list
    row_strides = config.row_strides if config.reads_elements else config.row_strides[: len(reducer.state)]
    totals = [[k.var(value) for value in reducer.identity()] for _ in range(rows)]

    def read(iteration: SliceIteration, count: int) -> list[State]:
        """The states of `count` neighbours in the slice or, with several slices, of one element of each."""
        loads = []
        for n, row_stride in enumerate(row_strides):
            source, at = thread.arrays[n], thread.offset(n, iteration.at)
            if rows > 1:
                found = source.load_wide(
                    at, rows if row_stride else 1, aligned=True, mask=iteration.load_mask
                )
                loads.append(found * (rows // len(found)))
            else:
                loads.append(thread.load(n, iteration) if count == width else [source[at]])
        elements: Iterable[Sequence[k.Value]] = zip(*loads, strict=True)
        if config.function:
            elements = [config.function(*values, *words) for values in elements]
        return [
            reducer.start(values, first_index + iteration.at + n * (rows == 1))
            if config.reads_elements
            else restore(list(values))
            for n, values in enumerate(elements)
        ]

    def accumulate(iterations: list[SliceIteration], count: int = width) -> None:
        loaded = [read(iteration, count) for iteration in iterations]
        loaded = loaded if rows > 1 else [[k.tree_reduce(reducer.merge, states)] for states in loaded]
        for total, states in zip(totals, zip(*loaded, strict=True), strict=True):
            valid = [
                list(map(iteration.where_valid, state, reducer.identity()))
                for iteration, state in zip(iterations, states, strict=True)
            ]
            updated = reducer.merge(
                [variable.get() for variable in total], k.tree_reduce(reducer.merge, valid)
            )
            for variable, value in zip(total, updated, strict=True):
                variable.set(value)

    end = thread.stop
    if config.has_remainder:
        # The elements after the last wide load are read singly, and hidden from the main loop.
        thread.stop = end - end % width
        for at in k.loop(k.maximum(thread.stop, thread.start) + thread.rank, end, threads):
            accumulate([SliceIteration(None, at, None)], 1)
    for iterations in thread.unrolled_loop(thread.start, thread.stop, config.unroll):
        accumulate(iterations)
    thread.stop = end
    return [thread.reduce(reducer.merge, [variable.get() for variable in total]) for total in totals]


def _reduce_slices(
    thread: SliceThread,
    first_index: k.Value,
    words: Any,
    count: k.Value,
    settled: k.Ref | None,
    *,
    config: _ReducePass,
) -> None:
    """The kernel. Its arrays are the sources and then the targets, which get one element for each segment.

    `settled` is the flag of a `CanStopEarly`. A thread that misses another's write to it only does needless work.
    """
    stop = thread.stop
    if settled is not None:
        thread.stop = k.where(settled[0] != 0, thread.start, stop)

    def run(reducer: Reducer) -> list[State]:
        states = _reduce_segment(thread, first_index, words, config._replace(reducer=reducer))
        with k.if_((thread.start < stop) & (thread.rank == 0)):
            if settled is not None and isinstance(reducer, CanStopEarly):
                with k.if_(reducer.is_final(states[0])):
                    settled[0] = 1
            results = [reducer.finish(state, count) if config.writes_results else state for state in states]
            for n, values in enumerate(zip(*results, strict=True), len(config.row_strides)):
                thread.arrays[n].store_wide(thread.offset(n, thread.segment), values)
        return states

    if k.target().is_gpu or not isinstance(config.reducer, HasBackup):
        run(config.reducer)
        return
    ((total,),) = run(config.reducer.without_backup())
    is_finite = abs(total) < math.inf  # on a CPU, quicker than a test of the bits
    with k.if_(~(is_finite if thread.group.threads > 1 else k.all_lanes(is_finite))):
        run(config.reducer)


class _ReduceSchedule(NamedTuple):
    group: SliceGroup
    unroll: int
    segment_length: int
    rows_per_thread: int = 1


def _schedule_for_cpu(sources: Sequence[Array], axis: int, inner: int) -> _ReduceSchedule:
    """A vector's lanes lie along the innermost axis, `inner`, unless that is too short to fill them."""
    shape, device = sources[0].shape, sources[0].device
    length, unroll = shape[axis], 8
    is_narrow = shape[inner] <= 4 and length > 2 * SHORT_SLICE and 0 < sources[0].strides[axis] <= SHORT_SLICE
    if inner != axis and not is_narrow:
        return _ReduceSchedule(SliceGroup(), unroll, length if length <= 64 else 16)
    step = unroll * device.target.lanes
    # About eight segments for each core.
    iterations = symbolic.max(ceil_div(sources[0].size, 8 * device.parallelism * step), 8)
    iterations = symbolic.min(iterations, MAX_SERIAL_ADDITIONS)
    return _ReduceSchedule(SliceGroup(device.target.lanes), unroll, iterations * step)


def _schedule_for_gpu(sources: Sequence[Array], axis: int, inner: int) -> _ReduceSchedule:
    """Wide loads and neighbouring threads lie along the innermost axis, `inner`, whether or not it is reduced."""
    shape, device = sources[0].shape, sources[0].device
    length, varying = shape[axis], [x for x in sources if x.strides[inner]]
    widest = symbolic.gcd(*(axis_slices.aligned_width(x, inner) for x in varying)) or 1
    if inner == axis:
        width, rows, spacing = min(widest, power_of_two(min(length, 64)) // 4), 1, 1
    else:
        width, rows = 1, symbolic.gcd(widest, shape[inner], 4)
        spacing = power_of_two(min(shape[inner] // rows, k.WARP))
    groups, loads = sources[0].size // (length * rows), ceil_div(length, width)
    unroll, device_threads = 8 if width * rows <= 4 else 4, device.parallelism * k.WARP
    # Enough threads to keep the device busy, and for a warp's loads to coalesce.
    wanted = symbolic.max(
        ceil_div(device_threads, groups), loads // (4 * unroll) * (inner == axis), 8 // spacing
    )
    threads = power_of_two(symbolic.min(wanted, ceil_div(loads, 2), _MAX_GROUP_THREADS // spacing))
    iterations = ceil_div(loads, threads * unroll)
    # If whole slices leave over half of the device idle, they are cut into enough segments to fill it twice.
    should_split = iterations > _FEW_ITERATIONS and groups * threads < device_threads // 2
    segments = ceil_div(2 * device_threads, groups * threads) if should_split else 1
    segment_length = (
        symbolic.min(ceil_div(iterations, segments), MAX_SERIAL_ADDITIONS) * unroll * threads * width
    )
    unroll = power_of_two(symbolic.min(unroll, ceil_div(loads, threads)))
    return _ReduceSchedule(SliceGroup(threads, width, spacing), unroll, segment_length, rows)


def _schedule_if_small(source: Array, axis: int) -> _ReduceSchedule | None:
    """A small pass along the innermost axis takes no time, so all its lengths share a kernel or two."""
    length, device = source.shape[axis], source.device
    if not device.target.is_gpu:
        is_small = length <= SHORT_SLICE and source.size <= _SMALL_ON_CPU
        return _ReduceSchedule(SliceGroup(), 1, length) if is_small else None
    if source.size > _SMALL_ON_GPU:
        return None
    threads = k.WARP if length <= 8 * k.WARP else _MAX_GROUP_THREADS
    is_small = length <= 8 * threads and source.size // length * threads <= device.parallelism * k.WARP
    return _ReduceSchedule(SliceGroup(threads), 8, length) if is_small else None


def _reduce_once(
    reducer: Reducer,
    sources: Sequence[Array],
    axis: int,
    prologue: ReducePrologue | None,
    epilogue: ReduceEpilogue | None,
) -> list[Array]:
    """One pass over an axis, which leaves a state for each segment. If there is only one, it applies the epilogue.

    `prologue` is None if the sources hold states.
    """
    shape, device = sources[0].shape, sources[0].device
    length, inner = shape[axis], max(n for n, size in enumerate(shape) if size > 1 or n == axis)
    # A GPU reads elements that lie far apart, such as a diagonal's, faster with several threads.
    is_spread = device.target.is_gpu and length >= 8 and abs(sources[0].strides[axis]) > 8
    if inner == axis and (shared := _schedule_if_small(sources[0], axis)):
        schedule = shared
    elif length <= SHORT_SLICE and inner == axis and not is_spread:
        schedule = _ReduceSchedule(SliceGroup(width=length), 1, length)
    else:
        schedule = (_schedule_for_gpu if device.target.is_gpu else _schedule_for_cpu)(sources, axis, inner)
    segments = ceil_div(length, schedule.segment_length)
    epilogue = epilogue if segments == 1 else None
    targets = [
        empty((*shape[:axis], segments, *shape[axis + 1 :]), dtype, device)
        for dtype in (epilogue.dtypes if epilogue else reducer.state)
    ]
    first_index, function, words = prologue or ReducePrologue()
    config = _ReducePass(
        reducer,
        reads_elements=prologue is not None,
        function=function,
        writes_results=epilogue is not None,
        row_strides=tuple(int(x.strides[inner] != 0) for x in sources),
        rows_per_thread=schedule.rows_per_thread,
        unroll=schedule.unroll,
        has_remainder=schedule.group.width > 1 and (length > _LONG_ROW or length % schedule.group.width != 0),
    )
    stops_early = (
        isinstance(reducer, CanStopEarly) and sources[0].size == length >= _LEAST_TO_STOP[device.kind]
    )
    axis_slices.launch_per_slice(
        _reduce_slices, schedule.group, [*sources, *targets], axis,
        first_index, words, epilogue.elements if epilogue else 1,
        zero_counters(1, sources[0]) if stops_early else None,
        segment_length=schedule.segment_length, rows_per_thread=schedule.rows_per_thread, config=config,
    )  # fmt: skip
    return targets


def _reduce_in_passes(
    reducer: Reducer,
    arrays: Sequence[Array],
    is_reduced: list[bool],
    prologue: ReducePrologue,
    epilogue: ReduceEpilogue | None,
) -> list[Array]:
    """Returns the reduced values, or the partial accumulators if `epilogue` is None.

    Arrays that are too large for a kernel to bind are halved, and the halves' outputs joined.
    """
    states, largest = list(arrays), max(arrays, key=lambda array: array.span_bytes)
    pending: ReducePrologue | None = prologue
    result_shape = [1 if flag else size for size, flag in zip(largest.shape, is_reduced, strict=True)]
    # Halving a reduced axis leaves two states for each result, and a kernel must be able to bind those too.
    state_bytes = 2 * math.prod(result_shape) * max(dtype.itemsize for dtype in reducer.state)
    too_many_states = not limits.fits_launch(largest.device, nbytes=state_bytes)
    if too_many_states or not limits.can_bind(largest):
        extents = [
            (size - 1) * abs(stride) for size, stride in zip(largest.shape, largest.strides, strict=True)
        ]
        axis = result_shape.index(max(result_shape)) if too_many_states else extents.index(max(extents))
        middle, before = largest.shape[axis] // 2, [slice(None)] * axis
        halves = [
            _reduce_in_passes(
                reducer,
                [x[(*before, half)] for x in arrays],
                is_reduced,
                prologue._replace(first_index=prologue.first_index + skip * is_reduced[axis]),
                None if is_reduced[axis] else epilogue,
            )
            for half, skip in ((slice(middle), 0), (slice(middle, None), middle))
        ]
        states, pending = [join(parts, axis) for parts in zip(*halves, strict=True)], None
        if not is_reduced[axis]:
            return states
    while True:
        # The longest axis goes first, except that along long rows a CPU reads memory in order.
        axes = sorted((n for n, flag in enumerate(is_reduced) if flag), key=lambda n: -states[0].shape[n])
        inner = len(is_reduced) - 1
        if inner in axes and not largest.device.target.is_gpu and states[0].shape[inner] >= _LONG_ROW:
            axes.sort(key=lambda n: n != inner)
        is_last = len(axes) == 1 or states[0].shape[axes[1]] == 1
        states, pending = _reduce_once(reducer, states, axes[0], pending, epilogue if is_last else None), None
        if is_last and states[0].shape[axes[0]] == 1:
            return states


def reduce_axes(
    reducer: Reducer,
    arrays: Sequence[Array],
    axes: Sequence[int],
    dtypes: tuple[k.DType, ...],
    prologue: ReducePrologue | None = None,
) -> list[Array]:
    """Reduce non-empty arrays of one shape along some axes, to a contiguous result for each of `dtypes`."""
    if wants_only_shapes():
        kept_shape = [size for n, size in enumerate(arrays[0].shape) if n not in axes]
        return [empty(kept_shape, dtype, arrays[0].device) for dtype in dtypes]
    shape, largest = arrays[0].shape, max(arrays, key=lambda array: array.span_bytes)
    order = sorted(range(len(shape)), key=lambda n: (shape[n] != 1, -abs(largest.strides[n])))
    # The axes in memory order, with neighbours merged if both are reduced or both kept. There is always one to reduce.
    view_axes, is_reduced = [Axis(1, (0,) * len(arrays))], [True]
    for n in order:
        axis = Axis(shape[n], tuple(array.strides[n] for array in arrays))
        if (n in axes) == is_reduced[-1] and len(both := merged([view_axes[-1], axis])) < 2:
            view_axes[-1] = both[0] if both else axis
        else:
            view_axes, is_reduced = [*view_axes, axis], [*is_reduced, n in axes]
    views = [
        x.restrided([axis.size for axis in view_axes], [axis.strides[n] for axis in view_axes])
        for n, x in enumerate(arrays)
    ]
    epilogue = ReduceEpilogue(dtypes, math.prod(shape[n] for n in axes))
    results = _reduce_in_passes(reducer, views, is_reduced, prologue or ReducePrologue(), epilogue)
    kept = [n for n in order if n not in axes]
    return [
        contiguous(x.restrided([shape[n] for n in kept]).permuted(np.argsort(kept).tolist())) for x in results
    ]
