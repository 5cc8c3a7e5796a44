"""Several Gaussian blurs of one image in one kernel. They are separable, so they cost far less than `conv2d` would."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensight import kernel as k
from tensight.algorithms.rounding import ceil_div, round_up
from tensight.array import Array, launch

_CUT_OFF = 3.3  # standard deviations


class BlurFilter(NamedTuple):
    """A filter's weights along one axis, from the centre outward, split into its even and odd parts."""

    even: tuple[float, ...]
    """For the sum of the two pixels at each distance."""
    odd: tuple[float, ...]
    """For their difference. Empty unless the filter enlarges: its two outputs are even + odd and even - odd."""

    @property
    def radius(self) -> int:
        return len(self.even) - 1


def gaussian(sigma: float, *, enlarge: bool = False) -> BlurFilter:
    """With `enlarge`, each pixel is first interpolated to two, a quarter of a pixel to each side of it."""
    radius = round(_CUT_OFF * sigma)
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / (sigma or 1)) ** 2)
    weights /= weights.sum()
    if not enlarge:
        return BlurFilter(tuple(weights[radius:].tolist()), ())
    # One half of an input pixel's impulse response. Its outputs come in pairs, a pair for each input pixel.
    response = np.convolve(weights, [0.25, 0.75, 0.75, 0.25])[radius + 1 :]
    first, second = np.pad(response, (0, len(response) % 2)).reshape(-1, 2).T
    return BlurFilter(tuple(((first + second) / 2).tolist()), tuple(((first - second) / 2).tolist()))


class _BlurSource(NamedTuple):
    pixels: Any
    row_stride: Any
    width: Any
    height: Any
    left: Any
    top: Any
    """With `left`, the source pixel that the output begins at. It may lie outside the source."""


class _BlurTile(NamedTuple):
    """What a workgroup, or a CPU's vector, blurs at once."""

    rows: int
    """Of the result."""
    span: int
    """Columns of the source, the halo included. A workgroup has a thread for each."""
    outputs_per_thread: int
    """Neighbouring results that a thread stores together. They share their loads, which otherwise limit a GPU."""


# For each kind of device: without enlarging, and with it. Six blurs of a tile must fit in shared memory.
_TILES = {
    "cpu": (_BlurTile(4, 512, 1), _BlurTile(2, 512, 2)),
    "cuda": (_BlurTile(4, 256, 4), _BlurTile(4, 128, 4)),
    "webgpu": (_BlurTile(4, 160, 4), _BlurTile(4, 128, 4)),
}


def _scale(filters: Sequence[BlurFilter]) -> int:
    return 2 if filters[0].odd else 1


def _halo_and_width(filters: Sequence[BlurFilter], tile: _BlurTile, target: k.Target) -> tuple[int, int]:
    """How a tile's span divides into a halo at each side, and the columns between. All are aligned."""
    halo = round_up(max(each.radius for each in filters), tile.outputs_per_thread // _scale(filters))
    unit = 4 if target.is_gpu else target.lanes
    return halo, (tile.span - 2 * halo) // unit * unit


def _mirror(at: k.Value, size: k.Value) -> k.Value:
    """Reflect an index into the image, repeating the edge pixel. Past one reflection it stays at the far edge."""
    return k.clamp(k.minimum(k.maximum(at, -1 - at), 2 * size - 1 - at), 0, size - 1)


def _filtered(pixels: Sequence[k.Value], at: int, filters: Sequence[BlurFilter]) -> list[list[k.Value]]:
    """Each filter's one or two outputs for `pixels[at]`."""
    taps = range(1, max(each.radius for each in filters) + 1)
    sums = [pixels[at], *(pixels[at - tap] + pixels[at + tap] for tap in taps)]
    if _scale(filters) == 1:
        return [[k.add_up(map(k.Value.__mul__, sums, each.even))] for each in filters]
    differences = [pixels[at - tap] - pixels[at + tap] for tap in taps]

    def enlarged(each: BlurFilter) -> list[k.Value]:
        # Each of the farthest two pixels may be in only one output's window. It must then stay out of the sum
        # and the difference, where an outlier would cancel but leave its rounding error in the other output.
        far = each.radius
        paired = far if each.even[far] == each.odd[far] else far + 1
        even = k.add_up(map(k.Value.__mul__, sums, each.even[:paired]))
        odds = list(map(k.Value.__mul__, differences, each.odd[1:paired]))
        outputs = [even + (odd := k.add_up(odds)), even - odd] if odds else [even, even]
        if paired > far:
            return outputs
        return [
            pixels[at + side] * (2 * each.even[far]) + v for side, v in zip((-far, far), outputs, strict=True)
        ]

    return list(map(enlarged, filters))


def _thread_columns(count: k.Value) -> Iterator[k.Value]:
    """The columns that this thread blurs: one on a GPU, where a loop would keep every row's address in registers."""
    thread = k.position()[0]
    if k.target().is_gpu:
        with k.if_(thread < count):
            yield thread
    else:
        for first in k.loop(0, count, k.target().lanes):
            yield first + thread


def _load_column(
    source: _BlurSource, x: k.Value, top: k.Value, count: int, column_stride: int
) -> list[k.Value]:
    """`count` pixels down from (`x`, `top`), reflected at the edges."""
    values = [k.var(0.0) for _ in range(count)]
    with k.if_(k.all_lanes((x >= 0) & (x < source.width)) & (top >= 0) & (top + count <= source.height)):
        at = top * source.row_stride + x * column_stride
        for value in values:
            value.set(source.pixels[at])
            at = at + source.row_stride
    with k.else_():
        pixels = source.pixels.shifted(_mirror(x, source.width) * column_stride)

        def mirrored(row: k.Operand) -> k.Value:
            value: k.Value = pixels[_mirror(top + row, source.height) * source.row_stride]
            return value

        read: Callable[[int], k.Value] = mirrored
        if not k.target().is_gpu:  # so many gathers, unrolled, would double the kernel's compile time
            column = k.local(count, k.f32)
            for each in k.loop(0, count):
                column[each] = mirrored(each)
            read = column.load
        for row, value in enumerate(values):
            value.set(read(row))
    return [value.get() for value in values]


@k.kernel(subgroup=True)
def _gaussian_blurs(
    layers: k.Ref,
    pitch: k.Value,
    rows: k.Value,
    source: _BlurSource,
    *,
    column_stride: int,
    filters: tuple[BlurFilter, ...],
    tile: _BlurTile,
) -> None:
    """Blur a tile down its columns into shared memory, and from there along its rows.

    It is fast because the source is read once for all the filters, and the results are only written.
    """
    (thread, number), target, scale = k.position(), k.target(), _scale(filters)
    halo, width = _halo_and_width(filters, tile, target)
    tiles_across = ceil_div(pitch, width * scale)
    left, top = number % tiles_across * width, number // tiles_across * (tile.rows // scale)
    valid_width = k.minimum(pitch // scale - left, width)
    vertical = k.shared(len(filters) * tile.rows * tile.span, k.f32)

    radius, source_rows = max(each.radius for each in filters), tile.rows // scale
    for x in _thread_columns(valid_width + 2 * halo):
        column, first_row = source.left + left - halo + x, source.top + top - radius
        pixels = _load_column(source, column, first_row, source_rows + 2 * radius, column_stride)
        for row in range(source_rows):
            for layer, outputs in enumerate(_filtered(pixels, radius + row, filters)):
                for phase, value in enumerate(outputs):
                    vertical[x + (layer * tile.rows + row * scale + phase) * tile.span] = value
    if target.is_gpu:
        k.barrier()

    lane, subgroup = (thread % target.lanes, thread // target.lanes) if target.is_gpu else (thread, 0)
    per_thread = tile.outputs_per_thread // scale
    subgroups = tile.span // target.lanes if target.is_gpu else 1
    for y in k.loop(subgroup, k.minimum(rows - top * scale, tile.rows), subgroups):
        for first in k.loop(0, valid_width, target.lanes * per_thread):
            x = first + lane * per_thread
            with k.if_(k.all_lanes(x < valid_width)):
                start, out = y * tile.span + x + halo, (top * scale + y) * pitch + (left + x) * scale
                for layer, each in enumerate(filters):
                    margin = round_up(each.radius, per_thread)
                    blurred = vertical.shifted(layer * tile.rows * tile.span)
                    pixels = [
                        value
                        for at in range(-margin, margin + 1, per_thread)
                        for value in blurred.load_wide(start + at, per_thread, aligned=target.kind == "cuda")
                    ]
                    results = [
                        value
                        for at in range(per_thread)
                        for value in _filtered(pixels, margin + at, [each])[0]
                    ]
                    layers.prefetch(out + 64)
                    layers.store_wide(out, results, aligned=True)
                    out = out + rows * pitch


def blur_into(layers: Array, source: Array, filters: tuple[BlurFilter, ...], left: int, top: int) -> None:
    """Fill each layer with a blur, down and across, of a 2D `source` from its pixel (`left`, `top`) on.

    Both are float32, and the source is mirrored past its edges. The layers, at most six, are contiguous, aligned
    and a multiple of 32 wide. The filters are compiled in, and either all enlarge or none does.
    """
    (_, rows, pitch), target, scale = layers.shape, layers.device.target, _scale(filters)
    tile = _TILES[target.kind][scale - 1]
    halo, width = _halo_and_width(filters, tile, target)
    skipped_rows, skipped_columns = max(top - halo, 0), max(left - halo, 0)
    needed = source[skipped_rows : top + rows // scale + halo, skipped_columns : left + pitch // scale + halo]
    blur_source = _BlurSource(
        needed,
        needed.strides[0],
        needed.shape[1],
        needed.shape[0],
        left - skipped_columns,
        top - skipped_rows,
    )
    tiles = ceil_div(pitch, width * scale) * ceil_div(rows, tile.rows)
    kernel, grid = (
        (_gaussian_blurs.with_workgroup(tile.span), (tile.span, tiles))
        if target.is_gpu
        else (_gaussian_blurs, tiles)
    )
    launch(
        kernel, grid, layers, pitch, rows, blur_source,
        column_stride=needed.strides[1], filters=filters, tile=tile,
    )  # fmt: skip
