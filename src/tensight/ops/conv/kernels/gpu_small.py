"""Small convolutions on a GPU, where launches and waits for memory take longer than the arithmetic."""

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.copy import contiguous
from tensight.algorithms.rounding import ceil_div, power_of_two
from tensight.array import Array, launch
from tensight.ops.conv.problem import ConvEpilogue, ConvProblem, Planes, Stencil, is_interleaved, planes

WIDEST = 16
"""The taps of a filter's row, which are unrolled."""
LONGEST = 1 << 14
"""The terms of a sum."""

_WORKGROUP = 256
_LARGEST_CREW = 32
_TAPS_IN_FLIGHT = 16
_ITEMS_A_SUBGROUP = 32


class Form(NamedTuple):
    columns: int
    outputs: int
    """An item's results."""
    crew: int
    """The items that share their sums."""
    lines: int
    """A sum's rows of taps, over all its channels."""
    interleaved: bool


def _turns(rank: Any, form: Form, together: int) -> Iterator[tuple[Any, Any]]:
    """The lines of one member of a crew, each with whether it exists; or None if it surely does."""
    whole, rest = divmod(form.lines, together * form.crew)
    step = together * form.crew
    for first in k.loop(0, whole * step, step) if whole > 1 else range(whole):
        yield from ((rank + (first + turn), None) for turn in range(0, step, form.crew))
    for turn in range(0, rest, form.crew):
        yield rank + (whole * step + turn), rank < rest - turn if rest - turn < form.crew else None


@k.kernel(block=(_WORKGROUP, 1), padded=True)
def _small(
    out: Planes, x: Planes, weights: k.Ref, bias: k.Ref | None, padding: tuple[k.Value, k.Value],
    sizes: tuple[k.Divisor, ...], images: k.Value, outputs: k.Value, *, stencil: Stencil, form: Form,
    epilogue: ConvEpilogue,
) -> None:  # fmt: skip
    """A crew computes a few columns of a few output channels.

    It is fast because it is the only launch, as it reads the weights where they lie, and because each member
    has so few terms that it asks for them nearly all at once.
    """
    out = epilogue.storing(out)
    (item, workgroup), side, dtype = k.position(), epilogue.side, k.register_type(out.data.dtype)
    slots = _WORKGROUP // form.crew
    slot, rank = (item // form.crew, item % form.crew) if form.interleaved else (item % slots, item // slots)
    image, place = workgroup * slots + slot, []
    for size in sizes:
        image, position = size.divide(image)
        place.append(position)
    block, group, left, row = place if form.interleaved else place[2:] + place[:2]
    first, left, filters = block * form.outputs, left * form.columns, group * outputs
    start = x.start(k.minimum(image, images - 1), group * (form.lines // stencil.size[0]))
    own = [
        (filters + k.minimum(first + output, outputs - 1)) * (form.lines * stencil.size[1])
        for output in range(form.outputs)
    ]
    top = row * (side * stencil.stride[0]) - padding[0]
    corner = left * (side * stencil.stride[1]) - padding[1]
    places = list(product(range(form.columns), range(form.outputs), range(side), range(side)))
    sums = [k.var(0.0, dtype) for _ in places]

    def add(line: Any, exists: k.Value | None) -> None:
        @cache
        def pixel(down: int, across: int) -> Any:
            y = top + (line % stencil.size[0] * stencil.dilation[0] + down)
            inside = x.has_row(y) & x.has_column(corner + across)
            at = start + x.start(0, line // stencil.size[0], y) + (corner + across) * x.column_stride
            return x.data.load(at, inside if exists is None else inside & exists).to(dtype)

        for tap in range(stencil.size[1]):
            factors = [weights.load(at + line * stencil.size[1] + tap, exists).to(dtype) for at in own]
            for total, (column, output, i, j) in zip(sums, places, strict=True):
                across = (column * side + j) * stencil.stride[1] + tap * stencil.dilation[1]
                total.set(pixel(i * stencil.stride[0], across) * factors[output] + total)

    for line, exists in _turns(rank if form.crew > 1 else 0, form, _TAPS_IN_FLIGHT // stencil.size[1]):
        add(line, exists)

    def store(number: Any, square: list[Any]) -> None:
        column, output = left + number // form.outputs, first + number % form.outputs
        with k.if_((image < images) & (column < out.width) & (output < outputs)):
            result = epilogue.apply(square, None if bias is None else bias[filters + output])
            out.data[out.start(image, filters + output, row) + column * out.column_stride] = result

    area, results = side * side, form.columns * form.outputs
    if form.crew == 1:
        for number in range(results):
            store(number, sums[number * area :][:area])
        return
    # One more puts an item's sums in different banks, but 16 sums already fill what WebGPU guarantees.
    pitch = _WORKGROUP + (k.target().kind == "cuda")
    board, apart = k.shared(len(sums) * pitch, dtype), 1 if form.interleaved else slots
    for number, total in enumerate(sums):
        board[item + number * pitch] = total
    k.barrier()
    for done in range(0, results, form.crew):
        with k.if_(rank < results - done):
            at = (rank + done) * (area * pitch) + item - rank * apart
            members = range(0, form.crew * apart, apart)
            square = [k.add_up(board[at + (n * pitch + member)] for member in members) for n in range(area)]
            store(rank + done, square)


def _form(job: ConvProblem) -> Form:
    """As many items as the card holds at once; and past that, more sums for each, which share their loads."""
    lines, resident = job.channels * job.stencil.size[0], _ITEMS_A_SUBGROUP * job.x.device.parallelism
    crew, columns, outputs = min(_LARGEST_CREW, power_of_two(lines)), 1, 1
    while job.out.size * crew > resident * columns * outputs:
        if outputs < min(4, job.outputs) and outputs <= columns:
            outputs *= 2
        elif columns * job.epilogue.side**2 < 4:
            columns *= 2
        elif crew > 1 and lines * job.stencil.size[1] <= 32 * crew:
            crew //= 2
        else:
            break
    return Form(columns, outputs, crew, lines, is_interleaved(job.x))


def pack(weight: Array, dtype: k.DType, groups: int) -> tuple[Array, ...]:
    return (contiguous(weight),)


def run(job: ConvProblem, weights: Array) -> None:
    form, (images, _, height, width) = _form(job), job.out.shape
    channels = ceil_div(job.outputs, form.outputs), job.groups
    pixels = ceil_div(width, form.columns), height
    sizes = channels + pixels if form.interleaved else pixels + channels
    crews = images * sizes[0] * sizes[1] * sizes[2] * sizes[3]
    launch(
        _small, (_WORKGROUP, ceil_div(crews * form.crew, _WORKGROUP)), job.target, planes(job.x), weights,
        job.bias, (job.top, job.left), tuple(map(k.divisor, sizes)), images, job.outputs,
        stencil=job.stencil, form=form, epilogue=job.epilogue, work=job.work,
    )  # fmt: skip
