"""Several Gaussian blurs of one image at once, which cost a filter's side where `conv2d` costs its area."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensight import kernel as k
from tensight.algorithms.rounding import ceil_div, round_up
from tensight.array import Array, launch

_CUT_OFF = 3.3  # standard deviations


class Filter(NamedTuple):
    """Weights along one axis, from the centre outward."""

    even: tuple[float, ...]
    """For the sum of the two pixels at each distance."""
    odd: tuple[float, ...]
    """For their difference, which a filter that enlarges adds to its first output and takes from its second."""

    @property
    def radius(self) -> int:
        return len(self.even) - 1


def gaussian(sigma: float, *, enlarge: bool = False) -> Filter:
    """With `enlarge`, each pixel is first interpolated to two, a quarter of a pixel to each side of it."""
    radius = round(_CUT_OFF * sigma)
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / (sigma or 1)) ** 2)
    weights /= weights.sum()
    if not enlarge:
        return Filter(tuple(weights[radius:].tolist()), ())
    # What a pixel gives to the outputs after it, which belong in pairs to it and to each later pixel.
    given = np.convolve(weights, [0.25, 0.75, 0.75, 0.25])[radius + 1 :]
    first, second = np.pad(given, (0, len(given) % 2)).reshape(-1, 2).T
    return Filter(tuple(((first + second) / 2).tolist()), tuple(((first - second) / 2).tolist()))


class _Source(NamedTuple):
    pixels: Any
    row_stride: Any
    width: Any
    height: Any
    left: Any
    top: Any


class _Patch(NamedTuple):
    """What a workgroup, or a CPU's vector, blurs at once."""

    rows: int
    """Of the result."""
    span: int
    """Columns of the source, the filters' reach included. A workgroup has an item for each."""
    run: int
    """Neighbouring results that an item stores together. They share their loads, which otherwise limit a GPU."""


# Each device's, without enlarging and with it. Six blurs' rows must fit a workgroup's memory.
_PATCHES = {
    "cpu": (_Patch(4, 512, 1), _Patch(2, 512, 2)),
    "cuda": (_Patch(4, 256, 4), _Patch(4, 128, 4)),
    "webgpu": (_Patch(4, 160, 4), _Patch(4, 128, 4)),
}


def _scale(filters: Sequence[Filter]) -> int:
    return 2 if filters[0].odd else 1


def _reach_and_width(filters: Sequence[Filter], patch: _Patch, target: k.Target) -> tuple[int, int]:
    """How a patch's span divides into a margin at each side, and the columns between. All are aligned."""
    reach = round_up(max(each.radius for each in filters), patch.run // _scale(filters))
    unit = 4 if target.is_gpu else target.lanes
    return reach, (patch.span - 2 * reach) // unit * unit


def _mirror(at: k.Value, size: k.Value) -> k.Value:
    """Past one reflection it stays at the far edge."""
    return k.clamp(k.minimum(k.maximum(at, -1 - at), 2 * size - 1 - at), 0, size - 1)


def _filtered(line: Sequence[k.Value], at: int, filters: Sequence[Filter]) -> list[list[k.Value]]:
    """Each filter's one or two outputs for `line[at]`."""
    taps = range(1, max(each.radius for each in filters) + 1)
    sums = [line[at], *(line[at - tap] + line[at + tap] for tap in taps)]
    if _scale(filters) == 1:
        return [[k.add_up(map(k.Value.__mul__, sums, each.even))] for each in filters]
    differences = [line[at - tap] - line[at + tap] for tap in taps]

    def enlarged(each: Filter) -> list[k.Value]:
        # Each of the farthest two pixels may be in only one output's window. It must then stay out of the sum
        # and the difference, where an outlier would cancel but leave its rounding error in the other output.
        far = each.radius
        shared = far if each.even[far] == each.odd[far] else far + 1
        even = k.add_up(map(k.Value.__mul__, sums, each.even[:shared]))
        odds = list(map(k.Value.__mul__, differences, each.odd[1:shared]))
        outputs = [even + (odd := k.add_up(odds)), even - odd] if odds else [even, even]
        if shared > far:
            return outputs
        return [
            line[at + side] * (2 * each.even[far]) + v for side, v in zip((-far, far), outputs, strict=True)
        ]

    return list(map(enlarged, filters))


def _own_columns(count: k.Value) -> Iterator[k.Value]:
    """A workgroup's item has one. Around a loop, its compiler would hold every row's address in registers."""
    member = k.position()[0]
    if k.target().is_gpu:
        with k.if_(member < count):
            yield member
    else:
        for first in k.loop(0, count, k.target().lanes):
            yield first + member


def _column(source: _Source, x: k.Value, top: k.Value, count: int, step: int) -> list[k.Value]:
    values = [k.var(0.0) for _ in range(count)]
    with k.if_(k.every((x >= 0) & (x < source.width)) & (top >= 0) & (top + count <= source.height)):
        at = top * source.row_stride + x * step
        for value in values:
            value.set(source.pixels[at])
            at = at + source.row_stride
    with k.else_():
        pixels = source.pixels.shifted(_mirror(x, source.width) * step)
        for row, value in enumerate(values):
            value.set(pixels[_mirror(top + row, source.height) * source.row_stride])
    return [value.get() for value in values]


@k.kernel(subgroup=True)
def _blur(
    layers: k.Ref,
    pitch: k.Value,
    rows: k.Value,
    source: _Source,
    *,
    step: int,
    filters: tuple[Filter, ...],
    patch: _Patch,
) -> None:
    """Blur a patch down its columns into the workgroup's memory, and from there across.

    It is fast because the source is read once for all the filters, and the results are only written.
    """
    (member, number), target, scale = k.position(), k.target(), _scale(filters)
    reach, width = _reach_and_width(filters, patch, target)
    patches_across = ceil_div(pitch, width * scale)
    left, top = number % patches_across * width, number // patches_across * (patch.rows // scale)
    width_left = k.minimum(pitch // scale - left, width)
    board = k.shared(len(filters) * patch.rows * patch.span, k.f32)

    radius, own = max(each.radius for each in filters), patch.rows // scale
    for x in _own_columns(width_left + 2 * reach):
        line = _column(
            source, source.left + left - reach + x, source.top + top - radius, own + 2 * radius, step
        )
        for row in range(own):
            for layer, outputs in enumerate(_filtered(line, radius + row, filters)):
                for phase, value in enumerate(outputs):
                    board[x + (layer * patch.rows + row * scale + phase) * patch.span] = value
    if target.is_gpu:
        k.barrier()

    lane, subgroup = (member % target.lanes, member // target.lanes) if target.is_gpu else (member, 0)
    own, subgroups = patch.run // scale, patch.span // target.lanes if target.is_gpu else 1
    for y in k.loop(subgroup, k.minimum(rows - top * scale, patch.rows), subgroups):
        for first in k.loop(0, width_left, target.lanes * own):
            x = first + lane * own
            with k.if_(k.every(x < width_left)):
                start, out = y * patch.span + x + reach, (top * scale + y) * pitch + (left + x) * scale
                for layer, each in enumerate(filters):
                    near, blurred = round_up(each.radius, own), board.shifted(layer * patch.rows * patch.span)
                    line = [
                        value
                        for at in range(-near, near + 1, own)
                        for value in blurred.load_wide(start + at, own, aligned=target.kind == "cuda")
                    ]
                    done = [value for at in range(own) for value in _filtered(line, near + at, [each])[0]]
                    layers.prefetch(out + 64)
                    layers.store_wide(out, done, aligned=True)
                    out = out + rows * pitch


def blur_into(layers: Array, source: Array, filters: tuple[Filter, ...], left: int, top: int) -> None:
    """Fill each layer with a blur, down and across, of a 2D `source` from its pixel (`left`, `top`) on.

    Both are float32, and the source is mirrored past its edges. The layers, at most six, are contiguous, aligned
    and a multiple of 32 wide. The filters are compiled in, and either all enlarge or none does.
    """
    (_, rows, pitch), target, scale = layers.shape, layers.device.target, _scale(filters)
    patch = _PATCHES[target.kind][scale - 1]
    reach, width = _reach_and_width(filters, patch, target)
    skipped_rows, skipped_columns = max(top - reach, 0), max(left - reach, 0)
    read = source[skipped_rows : top + rows // scale + reach, skipped_columns : left + pitch // scale + reach]
    described = _Source(
        read, read.strides[0], read.shape[1], len(read), left - skipped_columns, top - skipped_rows
    )
    patches = ceil_div(pitch, width * scale) * ceil_div(rows, patch.rows)
    kernel, grid = (
        (_blur.with_workgroup(patch.span), (patch.span, patches)) if target.is_gpu else (_blur, patches)
    )
    launch(kernel, grid, layers, pitch, rows, described, step=read.strides[1], filters=filters, patch=patch)
