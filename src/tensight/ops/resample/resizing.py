"""`resize`. The host works out each axis's taps once, in float64, so that large images lose no accuracy."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensight import kernel as k
from tensight.algorithms.copy import copy
from tensight.algorithms.cpu_separable import can_reduce_transposed, reduce_transposed
from tensight.algorithms.image_batches import bindable_batches, with_dense_rows
from tensight.algorithms.taps import DeviceTapTable, Tap, TapTable, sum_type
from tensight.algorithms.windows import Layout, PerAxis, as_images, per_axis
from tensight.array import Array, empty, limits, operands
from tensight.array.typing import ArrayT, HostData
from tensight.graph import operation, primitive
from tensight.ops.resample import filters
from tensight.ops.resample.filters import TAPS, Interpolation
from tensight.ops.resample.sampling import FEW_CHANNELS, Footprint, check_mode, resample

# Up to so many taps, a GPU antialiases both axes in one pass. A vector of channels shares the look-up of each tap.
_MOST_JOINT_TAPS, _MOST_JOINT_TAPS_IN_VECTORS = 16, 64
# The limits of the CPU's transposed kernel: interleaved channels, and input columns for each tap that is read.
# With more columns, it is faster to gather those that are needed.
_MOST_TRANSPOSED_CHANNELS = 11
_MOST_COLUMNS_PER_TAP = 8


def _locate(tables: Any, lengths: Any, pixel: k.Value, row: k.Value, column: k.Value) -> Footprint:
    """An output's taps, from the tables. An axis without a table is not resized."""
    rows, columns = (
        [Tap(output)] if table is None else table.taps(output)
        for table, output in zip(tables, (row, column), strict=True)
    )
    return Footprint(rows, columns)


def _axis_taps(
    length: int, outputs: int, mode: Interpolation, align_corners: bool, antialias: bool
) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """The positions and weights along one axis, each of shape (taps, outputs). Positions may be outside the image."""
    steps = np.arange(outputs)
    # `spacing` and `exact_centres` are integers, in 1 / `unit` of an input pixel, so that they are exact.
    spacing, unit = (length - 1, max(outputs - 1, 1)) if align_corners else (2 * length, 2 * outputs)
    exact_centres = steps * spacing + (0 if align_corners else length - outputs)
    centres = exact_centres / unit
    if mode == "nearest":
        return np.floor(centres + 0.5)[None], None
    if not antialias:
        whole = np.floor(centres)
        positions = whole + np.arange(TAPS[mode])[:, None] - (TAPS[mode] // 2 - 1)
        return positions, np.stack(filters.weights(mode, centres - whole))
    stretch = max(spacing, unit)
    radius = TAPS[mode] / 2 * stretch / unit
    first = np.maximum(np.floor(centres - radius) + 1, 0)
    positions = first + np.arange(min(length, math.ceil(2 * radius)))[:, None]
    # Where the filter is zero, the weight must be exactly so: 1e-16 of a pixel of 1e20 would ruin the output.
    distances = np.minimum(np.abs(positions * unit - exact_centres) / stretch, TAPS[mode] / 2)
    near, far = (cubic(distances, filters.SMOOTH_CUBIC) for cubic in (filters.cubic_near, filters.cubic_far))
    weights = 1 - distances if mode == "bilinear" else np.where(distances < 1, near, far)
    weights = weights * (positions < length)
    return positions, weights / weights.sum(axis=0)


def _table(
    x: Array, length: int, outputs: int, mode: Interpolation, align_corners: bool, antialias: bool
) -> TapTable:
    positions, weights = _axis_taps(length, outputs, mode, align_corners, antialias)
    subject = lambda: f"resize: antialiasing {length} pixels down to {outputs}"  # noqa: E731
    limits.check_iterations(x.device, 8 * len(positions), subject, "; resize in two steps")
    return TapTable(np.clip(positions, 0, length - 1), weights)


def _resize_pass(
    source: Array, tables: tuple[DeviceTapTable | None, DeviceTapTable | None], dtype: k.DType
) -> Array:
    """Resize (images, height, width, channels) along the axes that have a table."""
    images, *lengths, channels = source.shape
    height, width = (
        table.outputs if table else length for table, length in zip(tables, lengths, strict=True)
    )
    target = empty((images, height, width, channels), dtype, source.device)
    shapes: list[tuple[int, ...]]
    if tables[1] is None:  # only vertically: treat a whole row as one pixel's channels
        shapes = [(images, length, 1, width * channels) for length in (height, lengths[0])]
    elif channels > 1:
        shapes = [target.shape, source.shape]
    elif tables[0] is None:  # only horizontally: treat each row as a plane
        shapes = [(images * height, 1, length) for length in (width, lengths[1])]
    else:
        shapes = [target.shape[:3], source.shape[:3]]
    channels_last = len(shapes[0]) == 4
    arrays = target.restrided(shapes[0]), with_dense_rows(source, shapes[1], any_stride=not channels_last)
    for parts in bindable_batches(*arrays):
        target_part, source_part = (part if channels_last else part[None] for part in parts)
        resample(target_part, source_part, channels_last, _locate, tables)
    return target


@primitive
def resized(
    x: Array, size: tuple[int, ...], mode: Interpolation, align_corners: bool, antialias: bool, layout: str
) -> Array:
    """The primitive behind `resize`."""
    images = as_images("resize", x.shape, 2, layout)
    check_mode("resize", mode, x.dtype)
    if antialias and mode == "nearest":
        raise ValueError('resize: antialias needs mode "bilinear" or "bicubic"')
    if 0 in images.lengths:
        raise ValueError(f"resize: x of shape {x.shape} has no pixels to resize to {size}")
    shape = images._replace(lengths=size).shape
    if x.size == 0:
        return empty(shape, x.dtype, x.device)
    tables = [
        _table(x, length, outputs, mode, align_corners, antialias)
        for length, outputs in zip(images.lengths, size, strict=True)
    ]
    channels, taps = images.channels if images.channels_last else 1, [len(t.positions) for t in tables]
    is_dense = (
        channels <= _MOST_TRANSPOSED_CHANNELS
        and images.lengths[1] <= size[1] * taps[1] * _MOST_COLUMNS_PER_TAP
    )
    if is_dense and can_reduce_transposed(images, x, size, taps, taps[1]):
        if antialias and images.view(x).strides[3] >= 2 * channels:
            x = copy(x)  # the gaps between the pixels would be filtered too
        reduce_transposed(target := empty(shape, x.dtype, x.device), images, x, tables)
        return target
    planes = images.batch * images.channels // channels
    source = with_dense_rows(x, (planes, *images.lengths, channels), any_stride=channels == 1)
    rows, columns = (table.upload_for(x) for table in tables)
    most = _MOST_JOINT_TAPS if channels <= FEW_CHANNELS else _MOST_JOINT_TAPS_IN_VECTORS
    if not antialias or (x.device.target.is_gpu and taps[0] * taps[1] <= most):
        return _resize_pass(source, (rows, columns), x.dtype).restrided(shape)
    # A pass for each axis, the vertical one first if it leaves fewer rows.
    first, second = ((rows, None), (None, columns))[:: 1 if size[0] < images.lengths[0] else -1]
    return _resize_pass(_resize_pass(source, first, sum_type(x.dtype)), second, x.dtype).restrided(shape)


@operation
def resize(
    x: ArrayT | HostData,
    size: PerAxis,
    *,
    mode: Interpolation = "bilinear",
    align_corners: bool = False,
    antialias: bool = False,
    layout: Layout = "channels_first",
) -> ArrayT:
    """Resize images, as PyTorch's `interpolate` does. The mode "nearest" is its "nearest-exact".

    Args:
        x: Shape (channels, height, width), with or without a batch axis before. Floats; 8- and 16-bit
            integers, which are rounded and clipped; or any dtype for "nearest".
        size: The new (height, width), or one integer for both.
        mode: "nearest", "bilinear" or "bicubic".
        align_corners: Keep the centres of the corner pixels in place, not the images' outer edges.
        antialias: Widen the filter to cover every pixel when shrinking, as Pillow does.
        layout: "channels_last" for a shape that ends in (height, width, channels). The result follows it.

    Returns:
        The resized images, with the dtype and the layout of `x`.

    >>> ts.resize(np.array([[[0.0, 4.0]]]), (1, 4)).tolist()
    [[[0.0, 1.0, 3.0, 4.0]]]
    """
    (array,), restore = operands("resize", x)
    size = per_axis("resize", "size", size, 2)
    result: ArrayT = restore(resized(array, size, mode, bool(align_corners), bool(antialias), layout))
    return result
