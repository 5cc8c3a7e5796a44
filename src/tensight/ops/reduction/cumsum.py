"""Running sums and products. A long axis is cut into segments, each of which starts from those before it."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

from numpy.typing import DTypeLike

from tensight import kernel as k
from tensight.algorithms import axis_slices
from tensight.algorithms.axis_slices import SliceGroup, SliceIteration, SliceThread
from tensight.algorithms.dry_runs import wants_only_shapes
from tensight.algorithms.epilogue import accumulator_type
from tensight.algorithms.reduce import Reducer, State, reduce_axes
from tensight.algorithms.rounding import ceil_div, power_of_two
from tensight.algorithms.views import with_axis
from tensight.array import Array, empty, operands
from tensight.array.typing import ArrayT, HostData
from tensight.graph import operation, primitive
from tensight.ops.reduction.api import reducer_for, sum_type
from tensight.ops.reduction.reducers import FloatProduct


class _OnStates(NamedTuple):
    """A reducer whose results are its states, for the segments of a long axis. It may read states too."""

    reducer: Reducer
    reads_states: bool

    @property
    def state(self) -> tuple[k.DType, ...]:
        return self.reducer.state

    def identity(self) -> State:
        return self.reducer.identity()

    def start(self, values: Sequence[k.Value], index: k.Value) -> State:
        return list(values) if self.reads_states else self.reducer.start(values, index)

    def merge(self, a: State, b: State) -> State:
        return self.reducer.merge(a, b)

    def finish(self, state: State, count: k.Value) -> State:
        return state


def _scan_slices(thread: SliceThread, *, reducer: Reducer, sources: int, unroll: int) -> None:
    """The kernel. It loads `unroll` iterations together.

    Its arrays are the `sources`, as many targets and, with several segments, the state at the end of each but the last.
    """
    (threads, _, spacing), step = thread.group, thread.group.step
    before = nothing = reducer.identity()
    total, follows_another = list(map(k.var, nothing)), (thread.segment > 0) & (thread.start < thread.stop)
    if ends := range(2 * sources, len(thread.arrays)):
        found = (thread.arrays[n].load(thread.offset(n, thread.segment - 1), follows_another) for n in ends)
        before = [k.where(follows_another, *pair) for pair in zip(found, nothing, strict=True)]

    # Normalising after each product would be most of the work, so it is done only before and after an iteration.
    lazy = reducer if isinstance(reducer, FloatProduct) and unroll * step <= 32 else None
    combine = reducer.merge if lazy is None else lazy.merge_few

    def normalised(state: State) -> State:
        return state if lazy is None else lazy.normalised(state)

    def merge(a: State, b: State) -> State:
        return b if a is nothing else a if b is nothing else combine(a, b)

    def read(iteration: SliceIteration) -> list[State]:
        elements = zip(*(thread.load(n, iteration) for n in range(sources)), strict=True)
        return [
            list(map(iteration.where_valid, normalised(reducer.start(x, iteration.at)), nothing))
            for x in elements
        ]

    if k.target().is_gpu:  # all threads of a workgroup loop equally often, since the scan may need barriers
        starts = (thread.start + skip for skip in k.loop(0, thread.segment_length, unroll * step))
        loop: Iterable[list[SliceIteration]] = (
            [thread.iteration(first + n * step) for n in range(unroll)] for first in starts
        )
    else:
        loop = thread.unrolled_loop(thread.start, thread.stop, unroll)
    for iterations in loop:
        so_far, subtotal = [x.get() for x in total], nothing
        for iteration, states in [(iteration, read(iteration)) for iteration in iterations]:
            own = list(itertools.accumulate(states, merge))
            below, whole = k.workgroup.scan_states(merge, own[-1], nothing, threads, spacing)
            earlier = merge(merge(so_far, subtotal), below)
            results = [reducer.finish(merge(before, merge(earlier, x)), thread.length) for x in own]
            for n, values in enumerate(zip(*results, strict=True), sources):
                thread.store(n, iteration, values)
            subtotal = merge(subtotal, whole)
        for variable, value in zip(total, normalised(merge(so_far, subtotal)), strict=True):
            variable.set(value)


def _scanned(reducer: Reducer, sources: list[Array], axis: int, dtypes: Sequence[k.DType]) -> list[Array]:
    """The running results. It reduces the segments, scans their states, and then scans each segment."""
    source = sources[0]
    results, length = [empty(source.shape, dtype, source.device) for dtype in dtypes], source.shape[axis]
    if wants_only_shapes():
        return results
    result = results[0]
    target, is_innermost = source.device.target, axis_slices.innermost_axis(source) == axis
    if axis_slices.suits_one_thread(source, axis) and axis_slices.suits_one_thread(result, axis):
        group, unroll = SliceGroup(width=length), 1
    elif not target.is_gpu:
        group, unroll = SliceGroup(target.lanes if is_innermost else 1), 1
    elif is_innermost:
        width = min(axis_slices.aligned_width(array, axis, length) for array in (*sources, *results))
        unroll = 2 if width > 1 else 4
        group = SliceGroup(min(power_of_two(length // width) // unroll or 1, k.WARP), width)
    else:  # if there are too few adjacent slices to fill a warp, it gives several threads to each
        spacing, unroll = min(power_of_two(axis_slices.adjacent_slices(source, axis)), k.WARP), 8
        group = SliceGroup(min(k.WARP // spacing, power_of_two(length) // unroll or 1), 1, spacing)
    # Segments cost another pass over the source, so they are shortened only to keep a GPU with few slices busy.
    segment_length, arrays = axis_slices.MAX_SERIAL_ADDITIONS * unroll * group.step, [*sources, *results]
    is_idle = source.size // min(segment_length, length) * group.threads < 8 * source.device.parallelism
    if target.is_gpu and is_idle and 4 * length > segment_length:
        segment_length //= 8
    if (earlier_segments := ceil_div(length, segment_length) - 1) > 0:
        shape, strides = list(source.shape), list(source.strides)
        shape[axis : axis + 1] = earlier_segments, segment_length
        strides.insert(axis, segment_length * strides[axis])
        segments, inner = [x.restrided(shape, strides) for x in sources], getattr(reducer, "reducer", reducer)
        states = reduce_axes(_OnStates(inner, inner is not reducer), segments, (axis + 1,), reducer.state)
        arrays += _scanned(_OnStates(inner, True), states, axis, reducer.state)
    axis_slices.launch_per_slice(
        _scan_slices, group, arrays, axis, segment_length=segment_length, reducer=reducer, sources=len(sources),
        unroll=unroll,
    )  # fmt: skip
    return results


@primitive
def running(kind: str, array: Array, axis: int | None, dtype: Any) -> Array:
    """`cumsum` if `kind` is "sum", and `cumprod` if it is "prod"."""
    array, axis = with_axis(f"cum{kind}", array, axis)
    result_type = sum_type(f"cum{kind}", array, array.shape[axis] if kind == "sum" else 0, dtype)
    if not array.size:
        return empty(array.shape, result_type, array.device)
    reducer = reducer_for(kind, array.dtype, (accumulator_type(result_type),))
    source, axis, back = axis_slices.in_memory_order(array, axis)
    return _scanned(reducer, [source], axis, [result_type])[0].permuted(back)


@operation
def cumsum(x: ArrayT | HostData, axis: int | None = None, dtype: DTypeLike | None = None) -> ArrayT:
    """Running sums along an axis.

    Args:
        x: An array.
        axis: The axis to add along, or None for the flattened array.
        dtype: That of the result; by default the one that `sum` gives.

    Returns:
        An array of the shape of `x`, or a 1-D one if `axis` is None. Each element includes its own term.

    >>> ts.cumsum([[1, 2, 3], [4, 5, 6]], axis=1)
    array([[ 1,  3,  6],
           [ 4,  9, 15]])
    """
    (array,), restore = operands("cumsum", x)
    return cast(ArrayT, restore(running("sum", array, axis, dtype)))
