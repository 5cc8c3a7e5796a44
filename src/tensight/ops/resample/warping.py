"""`grid_sample`. The kernel works out each output's taps from its point of the grid."""

import functools
import math
from typing import Any, Literal, TypeAlias

import numpy as np

from tensight import kernel as k
from tensight.algorithms.copy import contiguous
from tensight.algorithms.image_batches import bindable_batches, with_dense_rows
from tensight.algorithms.taps import LoopedTaps, Tap, Taps
from tensight.algorithms.windows import Layout, as_images
from tensight.array import Array, empty, operands
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.graph import operation, primitive
from tensight.ops.resample import filters
from tensight.ops.resample.filters import TAPS, Interpolation
from tensight.ops.resample.sampling import FEW_CHANNELS, Footprint, check_mode, resample

PaddingMode: TypeAlias = Literal["zeros", "border", "reflection"]
Orders: TypeAlias = tuple[int, int]
"""How many times the interpolation is differentiated by the grid's x, and by its y."""

_LARGEST_COORDINATE = 2.0**30  # past this a coordinate would not fit an index
_MANY_OUTPUTS = 64  # for each subgroup that a GPU runs at once


def precision_of(x: Array, grid: Array) -> k.DType:
    return k.f64 if k.f64 in (x.dtype, grid.dtype) else k.f32


def _derivatives(mode: Interpolation, fraction: k.Value, order: int) -> list[Any]:
    """Those of `filters.weights`, which are polynomials."""
    polynomials = filters.weights(mode, np.polynomial.Polynomial([0, 1]))
    return [
        functools.reduce(lambda total, term: total * fraction + term, each.deriv(order).coef[::-1].tolist())
        for each in polynomials
    ]


def _move_inside(
    at: Any, length: Any, padding_mode: PaddingMode, align_corners: bool
) -> tuple[k.Value, k.Value]:
    """A coordinate, in pixels, moved into the image: by reflection if that is the mode, and otherwise by clamping.

    Also returns the slope of that move. It is 0 on the border itself, as in PyTorch.
    """
    slope = k.constant(1, at.dtype)
    if padding_mode == "reflection":
        edge, span = (0.0, k.maximum(length - 1, 1)) if align_corners else (-0.5, length)
        distance = abs(at - edge)
        folded = distance - 2 * span * k.rint(distance * (0.5 / span))
        at, slope = abs(folded) + edge, k.where((at < edge) == (folded < 0), slope, -slope)
    return k.clamp(at, 0, length - 1), k.where((at > 0) & (at < length - 1), slope, 0)


def locate_point(
    args: tuple[k.Ref, k.Value | None], lengths: Any, pixel: k.Value, row: Any, column: Any,
    mode: Interpolation, padding_mode: PaddingMode, align_corners: bool, precision: k.DType, orders: Orders,
) -> Footprint:  # fmt: skip
    """The taps around one point of the grid.

    `args` holds the grid, and the number of vertical taps if they are to be read in a loop, or else None.
    """
    grid, looped_rows = args
    x, y = (value.to(precision) for value in grid.load_wide(pixel * 2, 2))
    is_undefined = (
        ~(k.is_finite(x) & k.is_finite(y)) if padding_mode == "reflection" else k.is_nan(x) | k.is_nan(y)
    )
    is_inside = []  # for "nearest" with zeros outside: whether the tap is in the image, along each axis

    def axis_taps(given: k.Value, pixels: k.Value, order: int, count: k.Value | None = None) -> Taps:
        length = pixels.to(precision)
        coordinate = k.clamp(k.where(is_undefined, 0, given), -_LARGEST_COORDINATE, _LARGEST_COORDINATE)
        # The grid runs from -1 to 1. In pixels, the first one's centre is 0.
        at = (
            (coordinate + 1) * (0.5 * (length - 1))
            if align_corners
            else ((coordinate + 1) * length - 1) * 0.5
        )
        slope = k.where(is_undefined | (coordinate != given), 0, 0.5 * (length - int(align_corners)))
        # As in PyTorch, "bicubic" moves each tap into the image, and the other modes move the point.
        if padding_mode != "zeros" and mode != "bicubic":
            at, sign = _move_inside(at, length, padding_mode, align_corners)
            slope = slope * sign
        whole = k.rint(at) if mode == "nearest" else k.floor(at)
        weights: list[Any] = [None] if mode == "nearest" else filters.weights(mode, at - whole)
        if order:
            weights = [math.prod([slope] * order) * each for each in _derivatives(mode, at - whole, order)]

        def tap(step: Any) -> Tap:
            weight = weights[step if type(step) is int else 0]
            if type(step) is not int:  # a loop's counter, which selects the weight at run time
                for number, other in enumerate(weights):
                    weight = k.where(step == number, other, weight)
                step = step.to(precision)
            position = whole + (step - (TAPS[mode] - 1) // 2)
            inside, _ = _move_inside(
                position, length, padding_mode if mode == "bicubic" else "border", align_corners
            )
            if padding_mode == "zeros" and weight is None:
                is_inside.append(inside == position)
            elif padding_mode == "zeros" and weight is not None:
                weight = k.where(inside == position, weight, 0)
            return Tap(k.minimum(inside.to(pixels.dtype), pixels - 1), weight)

        return list(map(tap, range(TAPS[mode]))) if count is None else LoopedTaps(count, tap)

    rows, columns = axis_taps(y, lengths[0], orders[1], looped_rows), axis_taps(x, lengths[1], orders[0])
    return Footprint(
        rows,
        columns,
        ~(is_inside[0] & is_inside[1]) if is_inside else None,
        None if any(orders) else is_undefined,
    )


@primitive
def grid_sampled(
    x: Array, grid: Array, mode: Interpolation, padding_mode: PaddingMode, align_corners: bool, layout: str,
    orders: Orders = (0, 0),
) -> Array:  # fmt: skip
    """The primitive behind `grid_sample`, or with `orders` a derivative of it."""
    images = as_images("grid_sample", x.shape, 2, layout)
    check_mode("grid_sample", mode, x.dtype)
    if padding_mode not in ("zeros", "border", "reflection"):
        raise ValueError(
            f'grid_sample: padding_mode must be "zeros", "border" or "reflection", not {padding_mode!r}'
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
        options = (mode, padding_mode, align_corners, precision_of(x, grid), orders)
        # The grid is flattened to one row, so that a narrow grid fills a CPU's vectors.
        row = images._replace(lengths=(1, math.prod(grid.shape[-3:-1])), batched=True)
        is_planar = not images.channels_last or images.channels == 1
        source = with_dense_rows(x, images._replace(batched=True).shape, any_stride=is_planar)
        given = contiguous(grid).restrided((images.batch, *row.lengths, 2))
        # On a full GPU, bicubic reads its four rows in a loop. With all of them in flight at once, a scattered
        # point's pixels would leave the cache before they were used.
        fills_gpu = x.device.target.is_gpu and target.size >= _MANY_OUTPUTS * x.device.parallelism
        is_narrow = is_planar or images.channels <= FEW_CHANNELS
        looped_rows = TAPS[mode] if mode == "bicubic" and fills_gpu and is_narrow else None
        for target_part, source_part, points in bindable_batches(target.restrided(row.shape), source, given):
            resample(
                target_part, source_part, images.channels_last, locate_point, (points, looped_rows), *options
            )
    return target


@operation(image_axes=2)
def grid_sample(
    x: ArrayT | HostData,
    grid: ArrayLike,
    *,
    mode: Interpolation = "bilinear",
    padding_mode: PaddingMode = "zeros",
    align_corners: bool = False,
    layout: Layout = "channels_first",
) -> ArrayT:
    """Read images at the points of a grid, as PyTorch's `grid_sample` does. A NaN point gives NaN.

    Args:
        x: Shape (channels, height, width), with or without a batch axis before. It takes `resize`'s dtypes.
        grid: Floats of shape (height, width, 2), after a batch axis if `x` has one. Each point is (x, y),
            from (-1, -1) at the top left to (1, 1) at the bottom right.
        mode: "nearest", "bilinear" or "bicubic".
        padding_mode: What lies outside the image: "zeros", its "border", or its "reflection".
        align_corners: -1 and 1 are the centres of the corner pixels, not the image's outer edges.
        layout: "channels_last" for an `x` that ends in (height, width, channels). The result follows it.

    Returns:
        Images of the grid's height and width, with the channels, the dtype and the layout of `x`.

    >>> ts.grid_sample(np.array([[[2.0, 4.0]]]), np.array([[[0.0, 0.0], [9.0, 0.0]]])).tolist()
    [[[3.0, 0.0]]]
    """
    arrays, restore = operands("grid_sample", x, grid)
    sampled = grid_sampled(arrays[0], arrays[1], mode, padding_mode, bool(align_corners), layout)
    result: ArrayT = restore(sampled)
    return result
