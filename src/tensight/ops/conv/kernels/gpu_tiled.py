"""Implicit matrix multiplication through shared memory, for GPUs without tensor cores.

It is also the float32 fallback for images on which the tensor cores' result is not accurate.
"""

from itertools import product
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.rounding import ceil_div
from tensight.array import Array, launch
from tensight.ops.conv.kernels.packing import to_panels
from tensight.ops.conv.problem import (
    ConvEpilogue,
    ConvProblem,
    Stencil,
    StridedImages,
    can_vectorize,
    is_interleaved,
    strided_images,
)

# A workgroup's 128 pixels are 32 slots of four. A quad is four channels at one tap, and each step of the sum takes
# four quads. So each thread loads one quad of one slot a step.
_THREADS, _SLOTS, _QUADS = 128, 32, 4
_PIXELS = 4 * _SLOTS
_QUAD_PITCH = 4 * _PIXELS + 8  # the 8 puts different quads in different banks
_LONG_SUM = 2400  # terms; a longer sum is taken in blocks, which keeps its rounding error down
_STEPS_IN_BLOCK = 32
_FEW_IMAGES = 64  # up to this many, reading all their statuses is quicker than going through the tiles
_FALLBACK_WORKGROUPS = 512  # these share the fallback's tiles, since most likely none needs computing


class _TiledConfig(NamedTuple):
    """What is compiled into the kernel, beside the stencil and the epilogue."""

    width: int
    """The output channels of a panel."""
    interleaved: tuple[bool, bool]
    """Whether the channels of x, and those of the output, are interleaved."""
    wide: tuple[bool, bool]
    """Whether their channels can be accessed as aligned vectors of four."""
    blocked: bool
    """Whether the sum is taken in blocks of `_STEPS_IN_BLOCK`."""


class _ConvSizes(NamedTuple):
    """The padding, one group's channels and outputs, the groups, and the whole batch's output pixels."""

    top: Any
    left: Any
    channels: Any
    outputs: Any
    groups: Any
    pixels: Any


class _ImageStatuses(NamedTuple):
    """For the fallback: each image's status, which is 1 if it needs no redoing, and how the tiles are shared out."""

    data: Any
    stride: Any
    tiles: Any
    workgroups: Any
    window_stride: Any
    """The stencil's stride, which is not compiled in, so that more of a network's layers share a fallback."""

    def fails(self, image: k.Value) -> Any:
        return self.data[image * self.stride] != 1


def _locate(out: StridedImages, pixel: k.Value) -> tuple[k.Value, k.Value, k.Value]:
    """The image, row and column of an output pixel."""
    line = pixel // out.width
    return line // out.height, line % out.height, pixel % out.width


def _multiply_tile(
    out: StridedImages, x: StridedImages, weights: k.Ref, bias: k.Ref | None, sizes: _ConvSizes,
    first: k.Value, panel: k.Value, stencil: Stencil, config: _TiledConfig, epilogue: ConvEpilogue,
    statuses: _ImageStatuses | None,
) -> None:  # fmt: skip
    """The workgroup computes and stores one panel of the output pixels from `first` on."""
    thread, dtype, pool_size = k.position()[0], weights.dtype, epilogue.pool_size
    panels, quads = ceil_div(sizes.outputs, config.width), ceil_div(sizes.channels, 4) * stencil.taps
    group, vectors = panel // panels, config.width // 32
    pixel_tile = k.shared(_QUADS * _QUAD_PITCH, dtype)
    weight_tile = k.shared(4 * _QUADS * config.width, dtype)

    # A slot is a 2x2 square to pool, or else four pixels 32 apart, so that neighbouring threads load neighbours.
    slot, own_quad = (
        (thread // _QUADS, thread % _QUADS) if config.interleaved[0] else (thread % _SLOTS, thread // _SLOTS)
    )
    corners = []
    for n in range(4):
        pixel = first + slot + (0 if epilogue.pool else n * _SLOTS)
        image, row, column = _locate(out, k.minimum(pixel, sizes.pixels - 1))
        top = (row * pool_size + n // 2 % pool_size) * stencil.stride[0] - sizes.top
        left = (column * pool_size + n % pool_size) * stencil.stride[1] - sizes.left
        corners.append((top, left, x.start(image, group * sizes.channels, top) + left * x.column_stride))

    def fetch(step: k.Operand) -> list[k.Value]:
        """This thread's share of a step: four channels of its slot's pixels, and then some weights."""
        quad = own_quad + step * _QUADS
        if config.interleaved[0]:  # a step's quads are then neighbours in memory
            channel, tap = quad % ceil_div(sizes.channels, 4) * 4, quad // ceil_div(sizes.channels, 4)
        else:
            channel, tap = quad // stencil.taps * 4, quad % stencil.taps
        down = tap // stencil.size[1] * stencil.dilation[0]
        across = tap % stencil.size[1] * stencil.dilation[1]
        offset, values = x.start(0, channel, down) + across * x.column_stride, []
        for top, left, start in corners:
            inside, at = x.has_row(top + down) & x.has_column(left + across), start + offset
            if config.wide[0]:
                values += x.data.load_wide(at, 4, aligned=True, mask=inside & (quad < quads))
            else:
                exists = [inside & (quad < quads) & (channel + part < sizes.channels) for part in range(4)]
                values += [x.data.load(at + part * x.channel_stride, exists[part]) for part in range(4)]
        for part in range(vectors):
            line, within = (slot + part * _SLOTS) // (8 * vectors), slot % (8 * vectors) * 4
            at = (panel * quads * 4 + (channel + line) * stencil.taps + tap) * config.width + within
            values += weights.load_wide(at, 4, aligned=True, mask=quad < quads)
        return [value.to(dtype) for value in values]

    def store_shared(values: list[k.Var]) -> None:
        for part in range(4):
            pixel_tile.store_wide(
                own_quad * _QUAD_PITCH + slot * 4 + part * _PIXELS, values[part:16:4], aligned=True
            )
        for part in range(vectors):
            at = own_quad * (4 * config.width) + slot * 4 + part * _PIXELS
            weight_tile.store_wide(at, values[16 + 4 * part :][:4], aligned=True)

    # A thread sums two slots of pixels, for four outputs in each 32 of the panel.
    pixel_slot, output_slot = (
        (thread // 8, thread % 8) if config.interleaved[1] else (thread % 16, thread // 16)
    )
    places = list(product(range(8), range(4 * vectors)))
    sums = {place: k.var(0.0, dtype) for place in places}
    totals = {place: k.var(0.0, dtype) for place in places if config.blocked}
    prefetched = [k.var(value) for value in fetch(0)]
    for step in k.loop(0, ceil_div(quads, _QUADS)):
        k.barrier()
        store_shared(prefetched)
        k.barrier()
        for variable, value in zip(prefetched, fetch(step + 1), strict=True):
            variable.set(value)
        for quad in k.loop(0, _QUADS):
            for part in range(4):
                at = quad * _QUAD_PITCH + pixel_slot * 4 + part * _PIXELS
                pixels = [
                    value for skip in (0, 64) for value in pixel_tile.load_wide(at + skip, 4, aligned=True)
                ]
                at = (quad * 4 + part) * config.width + output_slot * 4
                step_weights = [
                    w for n in range(vectors) for w in weight_tile.load_wide(at + n * 32, 4, aligned=True)
                ]
                for (n, output), total in sums.items():
                    total.set(pixels[n] * step_weights[output] + total)
        if config.blocked:
            with k.if_(step % _STEPS_IN_BLOCK == _STEPS_IN_BLOCK - 1):
                for place in places:
                    totals[place].set(totals[place] + sums[place])
                    sums[place].set(0.0)
    results = {place: total + totals.get(place, 0) for place, total in sums.items()}

    # Pixels past the end repeat the last one, so their stores need no branch of their own.
    starts, wanted = {}, {}
    for n in range(0, 8, pool_size * pool_size):
        pixel = first + pixel_slot + (n // 4 * 16 + n % 4 * _SLOTS)
        image, row, column = _locate(out, k.minimum(pixel, sizes.pixels - 1))
        starts[n] = out.start(image, group * sizes.outputs, row) + column * out.column_stride
        wanted[n] = k.constant(True, k.bool_) if statuses is None else statuses.fails(image)
    width = 4 if config.wide[1] else 1
    for first_sum in range(0, 4 * vectors, width):
        output = panel % panels * config.width + output_slot * 4 + (first_sum // 4 * 32 + first_sum % 4)
        with k.if_(output < sizes.outputs):
            biases = [None] * width if bias is None else bias.load_wide(group * sizes.outputs + output, width)
            for n, start in starts.items():
                squares = [
                    [results[n + i, first_sum + j] for i in range(pool_size * pool_size)]
                    for j in range(width)
                ]
                values = list(map(epilogue.apply, squares, biases))
                with k.if_(wanted[n]):
                    out.data.store_wide(start + output * out.channel_stride, values, aligned=width > 1)


@k.kernel(block=(_THREADS, 1), padded=True)
def _tiled_conv(
    out: StridedImages, x: StridedImages, weights: k.Ref, bias: k.Ref | None, statuses: _ImageStatuses | None,
    sizes: _ConvSizes, *, stencil: Stencil, config: _TiledConfig, epilogue: ConvEpilogue,
) -> None:  # fmt: skip
    """A workgroup multiplies 128 pixels' windows by a panel of weights.

    It is fast because each thread keeps 8 x 8 sums in registers and feeds them by wide loads from shared
    memory, while the next step's loads from global memory are in flight.
    """
    out = epilogue.adding_residual(out)
    panels, count = sizes.groups * ceil_div(sizes.outputs, config.width), _PIXELS // epilogue.pool_size**2

    def multiply(tile: k.Value) -> None:
        first = tile // panels * count
        _multiply_tile(
            out, x, weights, bias, sizes, first, tile % panels, stencil, config, epilogue, statuses
        )

    if statuses is None:
        multiply(k.position()[1])
        return
    area, stencil = out.height * out.width, stencil._replace(stride=statuses.window_stride)

    def any_fails(first: k.Operand, stop: k.Value) -> k.Var:
        found = k.var(False, k.bool_)
        for image in k.loop(first, stop):
            found.set(found | statuses.fails(image))
        return found

    images = sizes.pixels // area
    with k.if_((images > _FEW_IMAGES) | any_fails(0, k.minimum(images, _FEW_IMAGES))):
        for tile in k.loop(k.position()[1], statuses.tiles, statuses.workgroups):
            first = tile // panels * count
            with k.if_(any_fails(first // area, ceil_div(k.minimum(first + count, sizes.pixels), area))):
                multiply(tile)


def pack(weight: Array, dtype: k.DType, groups: int) -> tuple[Array, ...]:
    width = 32 if weight.shape[0] // groups <= 32 or dtype == k.f64 else 64
    return (to_panels(weight, k.register_type(dtype), groups, width, channel_multiple=4),)


def run(problem: ConvProblem, weights: Array, statuses: Array | None = None) -> None:
    """Given `statuses`, one for each image, skip the images whose status is 1."""
    x, out = problem.x, problem.out
    wide = (
        problem.channels % 4 == 0 and can_vectorize(x, 1, 4),
        problem.outputs % 4 == 0 and can_vectorize(out, 1, 4),
    )
    blocked = problem.channels * problem.stencil.taps > _LONG_SUM
    config = _TiledConfig(weights.shape[-1], (is_interleaved(x), is_interleaved(out)), wide, blocked)
    pixels = out.size // out.shape[1]
    tiles = ceil_div(pixels * problem.epilogue.pool_size**2, _PIXELS) * problem.groups * weights.shape[1]
    workgroups, stencil, fallback = tiles, problem.stencil, None
    if statuses is not None:
        fallback = _ImageStatuses(statuses, statuses.strides[0], tiles, _FALLBACK_WORKGROUPS, stencil.stride)
        workgroups, stencil = symbolic.min(tiles, _FALLBACK_WORKGROUPS), stencil._replace(stride=())
    launch(
        _tiled_conv, (_THREADS, workgroups), problem.kernel_out, strided_images(x), weights, problem.bias, fallback,
        _ConvSizes(problem.top, problem.left, problem.channels, problem.outputs, problem.groups, pixels),
        stencil=stencil, config=config, epilogue=problem.epilogue, work=problem.work,
    )  # fmt: skip
