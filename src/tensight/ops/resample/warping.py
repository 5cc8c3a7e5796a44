"""`grid_sample`."""

import math
from typing import Any, Literal, TypeAlias

from tensight import kernel as k
from tensight.algorithms.copy import contiguous
from tensight.algorithms.image_batches import bindable_batches, in_rows
from tensight.algorithms.taps import Many, Tap, Taps
from tensight.algorithms.windows import Layout, as_images
from tensight.array import Array, empty, operands
from tensight.graph import operation, primitive
from tensight.ops.resample import filters
from tensight.ops.resample.filters import TAPS, Mode
from tensight.ops.resample.sampling import FEW_CHANNELS, Footprint, check_mode, sample

Outside: TypeAlias = Literal["zeros", "border", "reflection"]

_FAR = 2.0**30  # past this a coordinate would not fit an index
_MANY_OUTPUTS = 64  # for each subgroup that a GPU runs at once


def _brought_inside(at: k.Value, length: k.Value, outside: Outside, align_corners: bool) -> k.Value:
    if outside == "reflection":
        edge, span = (0.0, k.maximum(length - 1, 1)) if align_corners else (-0.5, length)
        distance = abs(at - edge)
        at = abs(distance - 2 * span * k.rint(distance * (0.5 / span))) + edge
    return k.clamp(at, 0, length - 1)


def _locate(
    guide: tuple[k.Ref, k.Value | None], lengths: Any, pixel: k.Value, row: k.Value, column: k.Value,
    mode: Mode, outside: Outside, align_corners: bool, precision: k.DType,
) -> Footprint:  # fmt: skip
    """`guide` has the grid, and the number of a point's rows if they are to be read in a loop."""
    grid, looped = guide
    x, y = (value.to(precision) for value in grid.load_wide(pixel * 2, 2))
    lost = ~(k.is_finite(x) & k.is_finite(y)) if outside == "reflection" else k.is_nan(x) | k.is_nan(y)
    found = []

    def along(coordinate: k.Value, pixels: k.Value, count: k.Value | None = None) -> Taps:
        length, coordinate = pixels.to(precision), k.clamp(k.where(lost, 0, coordinate), -_FAR, _FAR)
        at = (
            (coordinate + 1) * (0.5 * (length - 1))
            if align_corners
            else ((coordinate + 1) * length - 1) * 0.5
        )
        if outside != "zeros" and mode != "bicubic":
            at = _brought_inside(at, length, outside, align_corners)
        whole = k.rint(at) if mode == "nearest" else k.floor(at)
        weights: list[Any] = [None] if mode == "nearest" else filters.weights(mode, at - whole)

        def tap(step: Any) -> Tap:
            weight = weights[step if type(step) is int else 0]
            if type(step) is not int:
                for number, other in enumerate(weights):
                    weight = k.where(step == number, other, weight)
                step = step.to(precision)
            position = whole + (step - (TAPS[mode] - 1) // 2)
            inside = _brought_inside(
                position, length, outside if mode == "bicubic" else "border", align_corners
            )
            if outside == "zeros" and weight is None:
                found.append(inside == position)
            elif outside == "zeros" and weight is not None:
                weight = k.where(inside == position, weight, 0)
            return Tap(k.minimum(inside.to(pixels.dtype), pixels - 1), weight)

        return list(map(tap, range(TAPS[mode]))) if count is None else Many(count, tap)

    rows, columns = along(y, lengths[0], looped), along(x, lengths[1])
    return Footprint(rows, columns, ~(found[0] & found[1]) if found else None, lost)


@primitive
def grid_sampled(
    x: Array, grid: Array, mode: Mode, outside: Outside, align_corners: bool, layout: str
) -> Array:
    images = as_images("grid_sample", x.shape, 2, layout)
    check_mode("grid_sample", mode, x.dtype)
    if outside not in ("zeros", "border", "reflection"):
        raise ValueError(
            f'grid_sample: padding_mode must be "zeros", "border" or "reflection", not {outside!r}'
        )
    if grid.ndim != x.ndim or grid.shape[-1] != 2 or grid.shape[:-3] != x.shape[:-3]:
        wanted = f"({images.batch}, height, width, 2)" if images.batched else "(height, width, 2)"
        raise ValueError(
            f"grid_sample: x of shape {x.shape} needs a grid of shape {wanted}, not {grid.shape}"
        )
    if not k.is_float(grid.dtype):
        raise TypeError(f"grid_sample: grid must hold floats, not {grid.dtype}")
    if 0 in images.lengths:
        raise ValueError(f"grid_sample: x of shape {x.shape} has no pixels to sample")
    target = empty(images._replace(lengths=grid.shape[-3:-1]).shape, x.dtype, x.device)
    if target.size:
        options = (mode, outside, align_corners, k.f64 if k.f64 in (x.dtype, grid.dtype) else k.f32)
        # The points go as one row, so that a narrow grid fills a CPU's vectors.
        row = images._replace(lengths=(1, math.prod(grid.shape[-3:-1])), batched=True)
        is_planar = not images.channels_last or images.channels == 1
        source = in_rows(x, images._replace(batched=True).shape, any_step=is_planar)
        given = contiguous(grid).restrided((images.batch, *row.lengths, 2))
        # With all its rows under way at once, a scattered point loses them from the cache before it has used them.
        crowded = x.device.target.is_gpu and target.size >= _MANY_OUTPUTS * x.device.parallelism
        is_narrow = is_planar or images.channels <= FEW_CHANNELS
        looped = TAPS[mode] if mode == "bicubic" and crowded and is_narrow else None
        for to, of, points in bindable_batches(target.restrided(row.shape), source, given):
            sample(to, of, images.channels_last, _locate, (points, looped), *options)
    return target


@operation
def grid_sample(
    x: Any,
    grid: Any,
    *,
    mode: Mode = "bilinear",
    padding_mode: Outside = "zeros",
    align_corners: bool = False,
    layout: Layout = "channels_first",
) -> Any:
    """Images read at the points of a grid, as by PyTorch's `grid_sample`. A NaN point gives NaN.

    Args:
        x: As for `resize`.
        grid: Floats of shape (height, width, 2), after a batch axis if `x` has one. Each point is (x, y),
            from (-1, -1) at the top left to (1, 1) at the bottom right.
        mode: "nearest", "bilinear" or "bicubic".
        padding_mode: What lies outside the image: "zeros", its "border", or its "reflection".
        align_corners: -1 and 1 are the centres of the corner pixels, not the image's outer edges.
        layout: "channels_last" for an `x` that ends in (height, width, channels). The result follows it.

    >>> import numpy as np
    >>> grid_sample(np.array([[[2.0, 4.0]]]), np.array([[[0.0, 0.0], [9.0, 0.0]]])).tolist()
    [[[3.0, 0.0]]]
    """
    arrays, restore = operands("grid_sample", x, grid)
    return restore(grid_sampled(arrays[0], arrays[1], mode, padding_mode, bool(align_corners), layout))
