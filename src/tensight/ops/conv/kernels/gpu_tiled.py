"""Implicit matrix multiplication through workgroup memory, for GPUs without tensor cores."""

from itertools import product
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.rounding import ceil_div
from tensight.array import Array, launch
from tensight.ops.conv.kernels.packing import to_panels
from tensight.ops.conv.problem import (
    ConvEpilogue,
    ConvProblem,
    Planes,
    Stencil,
    in_runs,
    is_interleaved,
    planes,
)

# A workgroup's pixels are 32 slots of four, and a step takes four quads, each four channels at one tap.
_ITEMS, _SLOTS, _QUADS = 128, 32, 4
_PIXELS = 4 * _SLOTS
_QUAD_PITCH = 4 * _PIXELS + 8  # the 8 puts different quads in different banks
_LONG_SUM = 2400  # terms; a longer sum is taken in blocks
_STEPS_IN_BLOCK = 32
_FEW_IMAGES = 64  # up to this many, looking at all their verdicts is quicker than going through the tiles
_MENDERS = 512  # workgroups that share the tiles when most likely none needs doing


class Form(NamedTuple):
    width: int
    """The output channels of a panel."""
    interleaved: tuple[bool, bool]
    """Of x and of the output."""
    wide: tuple[bool, bool]
    """Whether their channels come in aligned fours."""
    blocked: bool


class _Sizes(NamedTuple):
    top: Any
    left: Any
    channels: Any
    outputs: Any
    groups: Any
    pixels: Any


class _Verdicts(NamedTuple):
    data: Any
    stride: Any
    tiles: Any
    workgroups: Any

    def fails(self, image: k.Value) -> Any:
        return self.data[image * self.stride] != 1


def _locate(out: Planes, pixel: k.Value) -> tuple[k.Value, k.Value, k.Value]:
    """The image, row and column of an output pixel."""
    line = pixel // out.width
    return line // out.height, line % out.height, pixel % out.width


def _multiply_tile(
    out: Planes, x: Planes, weights: k.Ref, bias: k.Ref | None, sizes: _Sizes, first: k.Value, panel: k.Value,
    stencil: Stencil, form: Form, epilogue: ConvEpilogue, verdicts: _Verdicts | None,
) -> None:  # fmt: skip
    item, dtype, side = k.position()[0], weights.dtype, epilogue.side
    panels, quads = ceil_div(sizes.outputs, form.width), ceil_div(sizes.channels, 4) * stencil.taps
    group, runs = panel // panels, form.width // 32
    pixel_tile, weight_tile = k.shared(_QUADS * _QUAD_PITCH, dtype), k.shared(4 * _QUADS * form.width, dtype)

    # A slot is a square to pool, or else four pixels 32 apart, so that neighbouring items load neighbours.
    slot, own = (item // _QUADS, item % _QUADS) if form.interleaved[0] else (item % _SLOTS, item // _SLOTS)
    corners = []
    for member in range(4):
        pixel = first + slot + (0 if epilogue.pool else member * _SLOTS)
        image, row, column = _locate(out, k.minimum(pixel, sizes.pixels - 1))
        top = (row * side + member // 2 % side) * stencil.stride[0] - sizes.top
        left = (column * side + member % side) * stencil.stride[1] - sizes.left
        corners.append((top, left, x.start(image, group * sizes.channels, top) + left * x.column_stride))

    def fetch(step: k.Operand) -> list[k.Value]:
        """This item's share of a step: four channels of its slot's pixels, and then some weights."""
        quad = own + step * _QUADS
        if form.interleaved[0]:  # a step's quads are then neighbours in memory
            channel, tap = quad % ceil_div(sizes.channels, 4) * 4, quad // ceil_div(sizes.channels, 4)
        else:
            channel, tap = quad // stencil.taps * 4, quad % stencil.taps
        down = tap // stencil.size[1] * stencil.dilation[0]
        across = tap % stencil.size[1] * stencil.dilation[1]
        offset, values = x.start(0, channel, down) + across * x.column_stride, []
        for top, left, start in corners:
            inside, at = x.has_row(top + down) & x.has_column(left + across), start + offset
            if form.wide[0]:
                values += x.data.load_wide(at, 4, aligned=True, mask=inside & (quad < quads))
            else:
                exists = [inside & (quad < quads) & (channel + part < sizes.channels) for part in range(4)]
                values += [x.data.load(at + part * x.channel_stride, exists[part]) for part in range(4)]
        for part in range(runs):
            line, within = (slot + part * _SLOTS) // (8 * runs), slot % (8 * runs) * 4
            at = (panel * quads * 4 + (channel + line) * stencil.taps + tap) * form.width + within
            values += weights.load_wide(at, 4, aligned=True, mask=quad < quads)
        return [value.to(dtype) for value in values]

    def publish(values: list[k.Var]) -> None:
        for part in range(4):
            pixel_tile.store_wide(
                own * _QUAD_PITCH + slot * 4 + part * _PIXELS, values[part:16:4], aligned=True
            )
        for part in range(runs):
            at = own * (4 * form.width) + slot * 4 + part * _PIXELS
            weight_tile.store_wide(at, values[16 + 4 * part :][:4], aligned=True)

    near, beside = (item // 8, item % 8) if form.interleaved[1] else (item % 16, item // 16)
    places = list(product(range(8), range(4 * runs)))
    sums = {place: k.var(0.0, dtype) for place in places}
    totals = {place: k.var(0.0, dtype) for place in places if form.blocked}
    ahead = [k.var(value) for value in fetch(0)]
    for step in k.loop(0, ceil_div(quads, _QUADS)):
        k.barrier()
        publish(ahead)
        k.barrier()
        for waiting, value in zip(ahead, fetch(step + 1), strict=True):
            waiting.set(value)
        for quad in k.loop(0, _QUADS):
            for part in range(4):
                at = quad * _QUAD_PITCH + near * 4 + part * _PIXELS
                pixels = [
                    value for skip in (0, 64) for value in pixel_tile.load_wide(at + skip, 4, aligned=True)
                ]
                at = (quad * 4 + part) * form.width + beside * 4
                factors = [
                    w for run in range(runs) for w in weight_tile.load_wide(at + run * 32, 4, aligned=True)
                ]
                for (member, output), total in sums.items():
                    total.set(pixels[member] * factors[output] + total)
        if form.blocked:
            with k.if_(step % _STEPS_IN_BLOCK == _STEPS_IN_BLOCK - 1):
                for place in places:
                    totals[place].set(totals[place] + sums[place])
                    sums[place].set(0.0)
    results = {place: total + totals.get(place, 0) for place, total in sums.items()}

    # Pixels past the end repeat the last one, so their stores need no branch of their own.
    starts, wanted = {}, {}
    for member in range(0, 8, side * side):
        pixel = first + near + (member // 4 * 16 + member % 4 * _SLOTS)
        image, row, column = _locate(out, k.minimum(pixel, sizes.pixels - 1))
        starts[member] = out.start(image, group * sizes.outputs, row) + column * out.column_stride
        wanted[member] = k.constant(True, k.bool_) if verdicts is None else verdicts.fails(image)
    run = 4 if form.wide[1] else 1
    for held in range(0, 4 * runs, run):
        output = panel % panels * form.width + beside * 4 + (held // 4 * 32 + held % 4)
        with k.if_(output < sizes.outputs):
            biases = [None] * run if bias is None else bias.load_wide(group * sizes.outputs + output, run)
            for member, start in starts.items():
                squares = [[results[member + i, held + j] for i in range(side * side)] for j in range(run)]
                values = list(map(epilogue.apply, squares, biases))
                with k.if_(wanted[member]):
                    out.data.store_wide(start + output * out.channel_stride, values, aligned=run > 1)


@k.kernel(block=(_ITEMS, 1), padded=True)
def _tiled(
    out: Planes, x: Planes, weights: k.Ref, bias: k.Ref | None, verdicts: _Verdicts | None, sizes: _Sizes, *,
    stencil: Stencil, form: Form, epilogue: ConvEpilogue,
) -> None:  # fmt: skip
    """A workgroup multiplies 128 pixels' windows by a panel of weights.

    It is fast because each item keeps 8 x 8 sums in registers and feeds them by wide loads from workgroup
    memory, while the next step's pixels are already on their way.
    """
    out = epilogue.storing(out)
    panels, count = sizes.groups * ceil_div(sizes.outputs, form.width), _PIXELS // epilogue.side**2

    def multiply(tile: k.Value) -> None:
        first = tile // panels * count
        _multiply_tile(out, x, weights, bias, sizes, first, tile % panels, stencil, form, epilogue, verdicts)

    if verdicts is None:
        multiply(k.position()[1])
        return
    area = out.height * out.width

    def any_fails(first: k.Operand, stop: k.Value) -> k.Var:
        found = k.var(False, k.bool_)
        for image in k.loop(first, stop):
            found.set(found | verdicts.fails(image))
        return found

    images = sizes.pixels // area
    with k.if_((images > _FEW_IMAGES) | any_fails(0, k.minimum(images, _FEW_IMAGES))):
        for tile in k.loop(k.position()[1], verdicts.tiles, verdicts.workgroups):
            first = tile // panels * count
            with k.if_(any_fails(first // area, ceil_div(k.minimum(first + count, sizes.pixels), area))):
                multiply(tile)


def pack(weight: Array, dtype: k.DType, groups: int) -> tuple[Array, ...]:
    width = 32 if len(weight) // groups <= 32 or dtype == k.f64 else 64
    return (to_panels(weight, k.register_type(dtype), groups, width, channel_run=4),)


def run(job: ConvProblem, weights: Array, verdicts: Array | None = None) -> None:
    """Given `verdicts`, one for each image, leave the images that have a 1 alone."""
    x, out = job.x, job.out
    wide = job.channels % 4 == 0 and in_runs(x, 1, 4), job.outputs % 4 == 0 and in_runs(out, 1, 4)
    blocked = job.channels * job.stencil.taps > _LONG_SUM
    form = Form(weights.shape[-1], (is_interleaved(x), is_interleaved(out)), wide, blocked)
    pixels = out.size // out.shape[1]
    tiles = ceil_div(pixels * job.epilogue.side**2, _PIXELS) * job.groups * weights.shape[1]
    launch(
        _tiled, (_ITEMS, tiles if verdicts is None else min(tiles, _MENDERS)), job.target, planes(x), weights,
        job.bias, None if verdicts is None else _Verdicts(verdicts, verdicts.strides[0], tiles, _MENDERS),
        _Sizes(job.top, job.left, job.channels, job.outputs, job.groups, pixels),
        stencil=job.stencil, form=form, epilogue=job.epilogue, work=job.work,
    )  # fmt: skip
