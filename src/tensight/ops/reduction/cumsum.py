"""Running sums and products. A long axis is cut into segments, each of which starts from those before it."""

import itertools
from collections.abc import Iterable
from typing import Any, cast

from numpy.typing import DTypeLike

from tensight import kernel as k
from tensight.algorithms import axis_slices
from tensight.algorithms.axis_slices import SliceGroup, SliceIteration, SliceThread
from tensight.algorithms.dry_runs import wants_only_shapes
from tensight.algorithms.epilogue import accumulator_type
from tensight.algorithms.rounding import ceil_div, power_of_two
from tensight.algorithms.views import with_axis
from tensight.array import Array, empty, operands
from tensight.array.typing import ArrayT, HostData
from tensight.graph import operation, primitive
from tensight.ops.reduction.api import reduced, reducer_for, sum_type


def _scan_slices(thread: SliceThread, *, kind: str, dtype: k.DType, unroll: int) -> None:
    """The kernel. It adds, or if `kind` is "prod" multiplies, in `dtype`, and loads `unroll` iterations together.

    Its arrays are the source, the target and, with several segments, the sum up to the end of each but the last.
    """
    reducer = reducer_for(kind, dtype, (dtype,))
    before = nothing = reducer.identity()[0]
    total, step = k.var(nothing), thread.group.step

    def merge(a: k.Value, b: k.Value) -> k.Value:
        return reducer.merge([a], [b])[0]

    if len(thread.arrays) > 2:
        follows_another = (thread.segment > 0) & (thread.start < thread.stop)
        before = thread.arrays[2].load(thread.offset(2, thread.segment - 1), follows_another)
        before = k.where(follows_another, before, nothing)
    if k.target().is_gpu:  # all threads of a workgroup loop equally often, since the scan may need barriers
        starts = (thread.start + skip for skip in k.loop(0, thread.segment_length, unroll * step))
        loop: Iterable[list[SliceIteration]] = (
            [thread.iteration(first + n * step) for n in range(unroll)] for first in starts
        )
    else:
        loop = thread.unrolled_loop(thread.start, thread.stop, unroll)
    for iterations in loop:
        subtotal = nothing
        for iteration, values in [(iteration, thread.load(0, iteration)) for iteration in iterations]:
            sums = list(
                itertools.accumulate((iteration.where_valid(x.to(dtype), nothing) for x in values), merge)
            )
            below, group_sum = thread.scan(sums[-1], merge=merge, identity=nothing)
            earlier = merge(merge(total.get(), subtotal), below)
            thread.store(1, iteration, [merge(before, merge(earlier, own)) for own in sums])
            subtotal = merge(subtotal, group_sum)
        total.set(merge(total.get(), subtotal))


def _scanned(kind: str, source: Array, axis: int, dtype: k.DType, result_type: k.DType) -> Array:
    """The running sums, added in `dtype`. It sums the segments, scans those sums, and then scans each segment."""
    result, length = empty(source.shape, result_type, source.device), source.shape[axis]
    if wants_only_shapes():
        return result
    target, is_innermost = source.device.target, axis_slices.innermost_axis(source) == axis
    if axis_slices.suits_one_thread(source, axis) and axis_slices.suits_one_thread(result, axis):
        group, unroll = SliceGroup(width=length), 1
    elif not target.is_gpu:
        group, unroll = SliceGroup(target.lanes if is_innermost else 1), 1
    elif is_innermost:
        width = min(axis_slices.aligned_width(array, axis, length) for array in (source, result))
        unroll = 2 if width > 1 else 4
        group = SliceGroup(min(power_of_two(length // width) // unroll or 1, k.WARP), width)
    else:  # if there are too few adjacent slices to fill a warp, it gives several threads to each
        spacing, unroll = min(power_of_two(axis_slices.adjacent_slices(source, axis)), k.WARP), 8
        group = SliceGroup(min(k.WARP // spacing, power_of_two(length) // unroll or 1), 1, spacing)
    # Segments cost another pass over the source, so they are shortened only to keep a GPU with few slices busy.
    segment_length, arrays = axis_slices.MAX_SERIAL_ADDITIONS * unroll * group.step, [source, result]
    is_idle = source.size // min(segment_length, length) * group.threads < 8 * source.device.parallelism
    if target.is_gpu and is_idle and 4 * length > segment_length:
        segment_length //= 8
    if (earlier_segments := ceil_div(length, segment_length) - 1) > 0:
        shape, strides = list(source.shape), list(source.strides)
        shape[axis : axis + 1] = earlier_segments, segment_length
        strides.insert(axis, segment_length * strides[axis])
        sums = reduced(kind, source.restrided(shape, strides), axis + 1, False, dtype)
        arrays.append(_scanned(kind, sums, axis, dtype, dtype))
    axis_slices.launch_per_slice(
        _scan_slices,
        group,
        arrays,
        axis,
        segment_length=segment_length,
        kind=kind,
        dtype=dtype,
        unroll=unroll,
    )
    return result


@primitive
def running(kind: str, array: Array, axis: int | None, dtype: Any) -> Array:
    """`cumsum` if `kind` is "sum", and `cumprod` if it is "prod"."""
    array, axis = with_axis(f"cum{kind}", array, axis)
    result_type = sum_type(f"cum{kind}", array, array.shape[axis] if kind == "sum" else 0, dtype)
    if not array.size:
        return empty(array.shape, result_type, array.device)
    accumulator = accumulator_type(result_type)
    source, axis, back = axis_slices.in_memory_order(array, axis)
    return _scanned(kind, source, axis, accumulator, result_type).permuted(back)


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
