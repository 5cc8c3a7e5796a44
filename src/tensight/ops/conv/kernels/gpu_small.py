"""Small convolutions on a GPU, where launches and waits for memory take longer than the arithmetic."""

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.copy import contiguous
from tensight.algorithms.rounding import ceil_div, power_of_two
from tensight.array import Array, launch
from tensight.ops.conv.problem import (
    ConvEpilogue,
    ConvProblem,
    Stencil,
    StridedImages,
    is_interleaved,
    strided_images,
)

MOST_COLUMNS = 16
"""The widest filter that this method takes, since a row's taps are unrolled."""
MOST_TERMS = 1 << 14
"""The longest sum that it takes: channels times taps."""

_WORKGROUP = 256
_LARGEST_THREAD_GROUP = 32
_TAPS_IN_FLIGHT = 16
_THREADS_PER_SUBGROUP = 32


class _SmallSchedule(NamedTuple):
    """How the work is divided. A thread group computes `columns` by `outputs` results, and splits their terms."""

    columns: int
    outputs: int
    threads: int
    """The threads of a thread group."""
    tap_rows: int
    """The rows of taps in one sum, over all its channels."""
    interleaved: bool
    """Whether x's channels are interleaved. A group's threads are then neighbours; otherwise the groups alternate."""


def _own_tap_rows(rank: Any, schedule: _SmallSchedule, unrolled: int) -> Iterator[tuple[Any, Any]]:
    """The rows of taps for one thread of a group, `unrolled` at a time. Each comes with a mask, or None."""
    whole, rest = divmod(schedule.tap_rows, unrolled * schedule.threads)
    step = unrolled * schedule.threads
    for first in k.loop(0, whole * step, step) if whole > 1 else range(whole):
        yield from ((rank + (first + offset), None) for offset in range(0, step, schedule.threads))
    for offset in range(0, rest, schedule.threads):
        remaining = rest - offset
        yield rank + (whole * step + offset), rank < remaining if remaining < schedule.threads else None


@k.kernel(block=(_WORKGROUP, 1), padded=True)
def _small_conv(
    out: StridedImages, x: StridedImages, weights: k.Ref, bias: k.Ref | None,
    padding: tuple[k.Value, k.Value], sizes: tuple[k.Divisor, ...], images: k.Value, outputs: k.Value, *,
    stencil: Stencil, schedule: _SmallSchedule, epilogue: ConvEpilogue,
) -> None:  # fmt: skip
    """A thread group computes a few columns of a few output channels, and adds up its sums in shared memory.

    It is fast because it is the only launch, as it reads the weights unpacked, and because each thread has so few
    terms that nearly all its loads are in flight at once. `sizes` unravel a thread group's number, innermost first.
    """
    out = epilogue.adding_residual(out)
    (thread, workgroup), pool_size, dtype = k.position(), epilogue.pool_size, k.register_type(out.data.dtype)
    thread_groups = _WORKGROUP // schedule.threads
    if schedule.interleaved:
        thread_group, rank = thread // schedule.threads, thread % schedule.threads
    else:
        thread_group, rank = thread % thread_groups, thread // thread_groups
    image, place = workgroup * thread_groups + thread_group, []
    for size in sizes:
        image, position = size.divide(image)
        place.append(position)
    block, group, left, row = place if schedule.interleaved else place[2:] + place[:2]
    first, left, group_start = block * schedule.outputs, left * schedule.columns, group * outputs
    start = x.start(k.minimum(image, images - 1), group * (schedule.tap_rows // stencil.size[0]))
    filter_starts = [
        (group_start + k.minimum(first + output, outputs - 1)) * (schedule.tap_rows * stencil.size[1])
        for output in range(schedule.outputs)
    ]
    top = row * (pool_size * stencil.stride[0]) - padding[0]
    corner = left * (pool_size * stencil.stride[1]) - padding[1]
    places = list(
        product(range(schedule.columns), range(schedule.outputs), range(pool_size), range(pool_size))
    )
    sums = [k.var(0.0, dtype) for _ in places]

    def add(tap_row: Any, exists: k.Value | None) -> None:
        @cache
        def pixel(down: int, across: int) -> Any:
            y = top + (tap_row % stencil.size[0] * stencil.dilation[0] + down)
            inside = x.has_row(y) & x.has_column(corner + across)
            at = start + x.start(0, tap_row // stencil.size[0], y) + (corner + across) * x.column_stride
            return x.data.load(at, inside if exists is None else inside & exists).to(dtype)

        for tap in range(stencil.size[1]):
            tap_weights = [
                weights.load(at + tap_row * stencil.size[1] + tap, exists).to(dtype) for at in filter_starts
            ]
            for total, (column, output, i, j) in zip(sums, places, strict=True):
                across = (column * pool_size + j) * stencil.stride[1] + tap * stencil.dilation[1]
                total.set(pixel(i * stencil.stride[0], across) * tap_weights[output] + total)

    unrolled = _TAPS_IN_FLIGHT // stencil.size[1]
    for tap_row, exists in _own_tap_rows(rank if schedule.threads > 1 else 0, schedule, unrolled):
        add(tap_row, exists)

    def store(number: Any, square: list[Any]) -> None:
        column, output = left + number // schedule.outputs, first + number % schedule.outputs
        with k.if_((image < images) & (column < out.width) & (output < outputs)):
            result = epilogue.apply(square, None if bias is None else bias[group_start + output])
            out.data[out.start(image, group_start + output, row) + column * out.column_stride] = result

    area, results = pool_size * pool_size, schedule.columns * schedule.outputs
    if schedule.threads == 1:
        for number in range(results):
            store(number, sums[number * area :][:area])
        return
    # A pad of one puts a thread's sums in different banks, but 16 sums already fill the 16 KiB that WebGPU guarantees.
    pitch = _WORKGROUP + (k.target().kind == "cuda")
    partial_sums = k.shared(len(sums) * pitch, dtype)
    rank_stride = 1 if schedule.interleaved else thread_groups
    for number, total in enumerate(sums):
        partial_sums[thread + number * pitch] = total
    k.barrier()
    for done in range(0, results, schedule.threads):
        with k.if_(rank < results - done):
            at = (rank + done) * (area * pitch) + thread - rank * rank_stride
            offsets = range(0, schedule.threads * rank_stride, rank_stride)
            square = [
                k.add_up(partial_sums[at + (n * pitch + offset)] for offset in offsets) for n in range(area)
            ]
            store(rank + done, square)


def _choose_schedule(problem: ConvProblem) -> _SmallSchedule:
    """Use as many threads as the GPU holds at once. Past that, give each more sums, which share their loads."""
    tap_rows = problem.channels * problem.stencil.size[0]
    resident = _THREADS_PER_SUBGROUP * problem.x.device.parallelism
    threads, columns, outputs = min(_LARGEST_THREAD_GROUP, power_of_two(tap_rows)), 1, 1
    while problem.out.size * threads > resident * columns * outputs:
        if outputs < min(4, problem.outputs) and outputs <= columns:
            outputs *= 2
        elif columns * problem.epilogue.pool_size**2 < 4:
            columns *= 2
        elif threads > 1 and tap_rows * problem.stencil.size[1] <= 32 * threads:
            threads //= 2
        else:
            break
    return _SmallSchedule(columns, outputs, threads, tap_rows, is_interleaved(problem.x))


def pack(weight: Array, dtype: k.DType, groups: int) -> tuple[Array, ...]:
    return (contiguous(weight),)


def run(problem: ConvProblem, weights: Array) -> None:
    schedule, (images, _, height, width) = _choose_schedule(problem), problem.out.shape
    channels = ceil_div(problem.outputs, schedule.outputs), problem.groups
    pixels = ceil_div(width, schedule.columns), height
    sizes = channels + pixels if schedule.interleaved else pixels + channels
    thread_groups = images * sizes[0] * sizes[1] * sizes[2] * sizes[3]
    launch(
        _small_conv, (_WORKGROUP, ceil_div(thread_groups * schedule.threads, _WORKGROUP)), problem.kernel_out,
        strided_images(problem.x), weights, problem.bias, (problem.top, problem.left),
        tuple(map(k.divisor, sizes)), images, problem.outputs, stencil=problem.stencil, schedule=schedule,
        epilogue=problem.epilogue, work=problem.work,
    )  # fmt: skip
