"""Normalising in one launch: a thread group keeps its slice in registers, or on the CPU's stack, between stages."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple, TypeAlias

from tensight import kernel as k
from tensight.algorithms import axis_slices
from tensight.algorithms.axis_slices import SliceGroup, SliceIteration, SliceThread, State
from tensight.algorithms.rounding import ceil_div, power_of_two, round_up_coarsely
from tensight.array import Array
from tensight.ops.reduction.normalization.stages import Normalization, NormStage, affine

_UNROLL = 4  # iterations of the CPU's loop whose terms are added by a tree
_SUBTOTAL_ITERATIONS = 128  # iterations whose terms are added up before they join the total, for accuracy
# The iterations that a CPU keeps in registers, so that it can overlap one slice with the next.
_MAX_UNROLLED_ON_CPU = 8
_STACK_BYTES = 128 << 10  # the most that the lanes of a CPU vector hold between them
_REGISTER_BYTES = 128  # the most that a GPU thread holds; with half of it, more threads can be resident
_MAX_WORKGROUP = {"cuda": 1024, "webgpu": 256}
_PREFERRED_GROUP, _PREFERRED_WORKGROUP = 256, 512  # threads; more spend long at barriers
_SECTOR_BYTES = 32  # the least that a GPU reads of memory

_PendingUpdate: TypeAlias = tuple[NormStage, State] | None
"""The last stage and its coefficients, which the held elements have yet to be updated by. None before the first."""


def _normalize_slices(
    thread: SliceThread, *, norm: Normalization, has_weight: bool, iterations: int | None
) -> None:
    """The kernel. It is fast because it reads and writes each element of memory once.

    Its arrays are the source, the target, and any weight and bias. A known number of `iterations` is unrolled.
    """
    (threads, width, _), dtype = thread.group, k.register_type(thread.arrays[0].dtype)
    held = k.local(iterations * width if iterations else _max_cpu_iterations(dtype, k.target()), dtype)

    def loop(start: k.Value, stop: k.Value) -> Iterable[list[SliceIteration]]:
        if iterations is None:
            return thread.unrolled_loop(start, stop, _UNROLL)
        on_cpu = not k.target().is_gpu
        unrolled = [thread.iteration(n * threads * width, is_full=on_cpu) for n in range(iterations)]
        if on_cpu and threads > 1:
            unrolled[-1] = thread.last_iteration(unrolled[-1].group_start, thread.stop)
        return [unrolled]

    def slot(iteration: SliceIteration) -> k.Operand:
        """Where this thread keeps an iteration's elements in `held`."""
        at: k.Operand = iteration.group_start >> threads.bit_length() - 1
        return at

    def elements(iteration: SliceIteration, pending: _PendingUpdate) -> list[k.Value]:
        """An iteration's elements after all the stages so far."""
        if pending is None:
            return thread.load(0, iteration)
        stage, coefficients = pending
        return [stage.update(element, *coefficients) for element in held.load_wide(slot(iteration), width)]

    def hold_and_reduce(stage: NormStage, iteration: SliceIteration, pending: _PendingUpdate) -> State:
        held.store_wide(slot(iteration), found := elements(iteration, pending))
        terms: list[Sequence[k.Value]] = list(map(stage.terms, found))
        return list(map(iteration.where_valid, k.tree_reduce(stage.merge, terms), stage.identity))

    def accumulate(stage: NormStage, variables: list[k.Var], state: Sequence[k.Value]) -> None:
        # Fully unrolled, there is only one state, and nothing to merge it with.
        for variable, value in zip(
            variables, state if iterations else stage.merge(variables, state), strict=True
        ):
            variable.set(value)

    pending: _PendingUpdate = None
    block = _SUBTOTAL_ITERATIONS * threads
    for stage in norm.stages():
        totals = [k.var(identity, dtype) for identity in stage.identity]
        for start in [thread.start] if iterations else k.loop(thread.start, thread.stop, block):
            subtotals = [k.var(identity, dtype) for identity in stage.identity]
            for unrolled in loop(start, k.minimum(start + block, thread.stop)):
                states = [hold_and_reduce(stage, iteration, pending) for iteration in unrolled]
                accumulate(stage, subtotals, k.tree_reduce(stage.merge, states))
            accumulate(stage, totals, subtotals)
        statistics = thread.reduce(stage.merge, [total.get() for total in totals])
        previous = pending[1] if pending and stage.uses_previous else []
        pending = stage, stage.coefficients(thread.length, *statistics, *previous)
    for iteration in chain.from_iterable(loop(thread.start, thread.stop)):
        parameters = [thread.load(array, iteration) for array in range(2, len(thread.arrays))]
        found = zip(elements(iteration, pending), *parameters, strict=True)
        thread.store(1, iteration, [affine(x, own, has_weight) for x, *own in found])


def _max_cpu_iterations(dtype: k.DType, target: k.Target) -> int:
    return _STACK_BYTES // (dtype.itemsize * target.lanes)


class OnePassSchedule(NamedTuple):
    group: SliceGroup
    iterations: int | None
    """How many cover a slice, if that is compiled in."""


def schedule(source: Array, axis: int) -> OnePassSchedule | None:
    """The thread group that can hold a slice, or None if it is too long for any."""
    length, target, dtype = source.shape[axis], source.device.target, k.register_type(source.dtype)
    is_innermost = axis_slices.innermost_axis(source) == axis
    if axis_slices.suits_one_thread(source, axis):
        return OnePassSchedule(SliceGroup(width=length), 1)
    if not target.is_gpu:
        group = SliceGroup(target.lanes if is_innermost else 1)
        if is_innermost and length <= _MAX_UNROLLED_ON_CPU * group.threads:
            return OnePassSchedule(group, ceil_div(length, group.threads))
        fits = length <= group.threads * _max_cpu_iterations(dtype, target)
        return OnePassSchedule(group, None) if fits else None
    width = axis_slices.aligned_width(source, axis, length)
    # The loads that cover a slice, and the most of them that one thread can hold.
    loads, most = power_of_two(length // width), _REGISTER_BYTES // dtype.itemsize // width
    if is_innermost:
        # Each thread has several loads in flight, and there are enough threads for their loads to coalesce.
        threads, spacing = max(loads // min(most // 2, 8), min(loads // (2 if width > 1 else 4), 8), 1), 1
        threads = min(threads, max(loads // (most // 2), k.WARP))  # one warp needs no barrier
        threads = max(min(threads, _PREFERRED_GROUP), loads // most)
    else:
        # As few threads as keep the device busy. The larger the groups, the fewer of them share a workgroup.
        to_fill = axis_slices.threads_to_fill(source.device, source.size // length)
        threads = max(min(to_fill, loads // 4), loads // most, 1)
        spacing = max(_PREFERRED_WORKGROUP // threads, _SECTOR_BYTES // source.dtype.itemsize)
        spacing = min(spacing, power_of_two(axis_slices.adjacent_slices(source, axis)), k.WARP)
    group = SliceGroup(min(threads, _MAX_WORKGROUP[target.kind] // spacing), width, spacing)
    return (
        OnePassSchedule(group, round_up_coarsely(ceil_div(length, group.step)))
        if loads <= group.threads * most
        else None
    )


def run(
    norm: Normalization,
    chosen: OnePassSchedule,
    source: Array,
    out: Array,
    axis: int,
    parameters: list[Array],
    has_weight: bool,
) -> None:
    """Fill `out`. `parameters` are as for `affine`, broadcast to the source's shape."""
    axis_slices.launch_per_slice(
        _normalize_slices, chosen.group, [source, out, *parameters], axis,
        norm=norm, has_weight=has_weight, iterations=chosen.iterations,
    )  # fmt: skip
