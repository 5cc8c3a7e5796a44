"""Checks pooling against its input, and splits it into passes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tensight import kernel as k
from tensight.algorithms.copy import copy
from tensight.algorithms.cpu_separable import can_turn, turn
from tensight.algorithms.image_batches import bindable_batches, in_rows, numbered, reach_of
from tensight.algorithms.rounding import ceil_div
from tensight.algorithms.taps import Table
from tensight.algorithms.windows import Axis, Images, Window, as_images
from tensight.array import Array, empty, launch, limits
from tensight.backends import Device
from tensight.graph import primitive
from tensight.ops.pool.kernels.any_forward import pool_line, pool_tiles
from tensight.ops.pool.kernels.reduction import Arrays, Kind, Sizes, window_start
from tensight.ops.pool.kernels.tiles import WIDEST_VECTOR_STRIDE, choose_tile
from tensight.ops.reduction.api import reduced

_FEW_CHANNELS = 4
_LONGEST_UNROLLED = 128
_FAR_APART = 7
# The largest windows, in taps, that beat a pass for each axis. A tile that spans channels has fewer pixels.
_LARGEST_FUSED = 225
_LARGEST_FUSED_WITH_CHANNELS = 36
_FEW_TAPS = 1024  # for each subgroup of a GPU; up to this many in all take less time than another launch


def _with_channels(axis: Axis, channels: int) -> Axis:
    """An axis of stride 1 and the channels after it, as one axis."""
    return Axis(*(number * channels for number in axis))._replace(size=axis.size, stride=1)


def _run_pass(kind: Kind, arrays: Arrays, axes: Sequence[Axis], carried_span: int) -> None:
    device, inner = arrays.source.device, arrays.source.shape[-1]
    has_channels = inner > 1 or arrays.carried is not None
    if inner <= _FEW_CHANNELS and axes[-1].stride == 1 and arrays.indices is None:
        axes, has_channels = [*axes[:-1], _with_channels(axes[-1], inner)], False
        if arrays.source.strides[-2] != inner:
            arrays = arrays._replace(source=copy(arrays.source))
    pitches = arrays.source.strides[:-1]
    for part in (Arrays(*batch) for batch in bindable_batches(*arrays)):
        tile = None if axes[0].size > _LONGEST_UNROLLED else choose_tile(part, axes, has_channels)
        sides = [side.outputs for side in tile.sides] if tile else [1]
        counts = map(ceil_div, (axis.outputs for axis in axes), sides)
        groups = [inner // (tile.load_width if tile else 1)] * has_channels
        grid, items = numbered(device, [len(part.source), *counts, *groups])
        reach = reach_of(part.source)[1]
        sizes = Sizes(items, inner if has_channels else None, pitches, reach, len(part.source), carried_span)
        if tile:
            launch(pool_tiles, grid, part, tuple(axes), sizes, kind=kind, tile=tile)
        else:
            (axis,) = axes
            launch(pool_line, grid, part, axis, sizes, kind=kind, stride=axis.stride, dilation=axis.dilation)


def _passes(axes: Sequence[Axis], is_narrow: bool, with_indices: bool) -> list[slice]:
    """The runs of axes that are pooled together. The last axes go first, so ties go to the lowest index."""
    largest = _LARGEST_FUSED if is_narrow else _LARGEST_FUSED_WITH_CHANNELS
    passes: list[slice] = []
    for number, axis in reversed(list(enumerate(axes))):
        if axis.size == axis.stride == 1 and not with_indices and (passes or number):
            continue
        sizes = [other.size for other in axes[number : passes[-1].stop]] if passes else []
        if sizes and math.prod(sizes) <= largest and max(sizes) <= _LONGEST_UNROLLED:
            passes[-1] = slice(number, passes[-1].stop)
        else:
            passes.append(slice(number, number + 1))
    return passes


def _schedule(x: Array, images: Images, axes: Sequence[Axis], with_indices: bool) -> list[slice]:
    channels, is_gpu = images.channels if images.channels_last else 1, x.device.target.is_gpu
    taps = images.batch * images.channels * math.prod(axis.outputs * axis.size for axis in axes)
    is_small = is_gpu and taps <= _FEW_TAPS * x.device.parallelism
    passes = _passes(axes, channels <= _FEW_CHANNELS or is_small, with_indices)
    is_far = channels <= _FEW_CHANNELS and min(axis.stride for axis in axes[-2:]) >= _FAR_APART
    if with_indices or not is_far or (is_gpu and len(passes) == 1 and (channels == 1 or is_small)):
        return passes
    # Neighbouring windows would be read far apart. Reducing whole rows first leaves little to read so.
    downward = _passes(axes[:-1], images.lengths[-1] * channels <= _FEW_CHANNELS, False)
    return [*downward, slice(len(axes) - 1, len(axes))]


def _is_better_turned(axes: Sequence[Axis], channels: int, lanes: int) -> bool:
    """Whether a CPU's tiles would fill too little of a vector, or use too little of one that they load."""
    row = axes[-1]
    if channels > 1 and (row.stride > 1 or channels > _FEW_CHANNELS):
        return 2 * channels <= lanes
    overlaps = any(axis.size > axis.stride for axis in axes)
    return row.stride > WIDEST_VECTOR_STRIDE or (3 * row.outputs <= lanes and not overlaps)


def _table(kind: Kind, axis: Axis) -> Table:
    positions = window_start(axis, np.arange(axis.outputs)) + axis.dilation * np.arange(axis.size)[:, None]
    real = (positions >= 0) & (positions < axis.length)
    # In place of padding, a window reads its first real tap again.
    inside = np.where(real, positions, positions[real.argmax(0), np.arange(axis.outputs)])
    if kind == "max":
        return Table(inside)
    return Table(inside, real, (real if kind == "mean" else positions < axis.length + axis.after).sum(0))


def _checked_axes(operation: str, window: Window, images: Images, device: Device) -> tuple[Axis, ...]:
    axes = window.over(operation, images.lengths)
    for axis in axes:
        # Unless taps can step over the whole input, only the windows at the ends can miss it.
        outputs = range(axis.outputs) if axis.dilation > axis.length else (0, axis.outputs - 1)
        for start in (output * axis.stride - axis.before for output in outputs):
            if max(start, start % axis.dilation) >= min(axis.length, start + axis.extent):
                raise ValueError(
                    f"{operation}: padding {window.padding!r} leaves a window of size {window.size} and "
                    f"dilation {window.dilation} with no element of an input of shape {images.shape}"
                )
        limits.check_iterations(device, axis.size, f"{operation}: kernel_size {window.size}")
    return axes


def _moved(x: Array, source: int, target: int) -> Array:
    order = list(range(x.ndim))
    order.insert(target, order.pop(source))
    return x.permuted(order)


def _pool(
    operation: str, x: Array, window: Window, kind: Kind, layout: str, with_indices: bool = False
) -> tuple[Array, Array | None]:
    """The pooled array, and if asked where in its plane or volume each maximum is."""
    images, device = as_images(operation, x.shape, len(window.size), layout), x.device
    register = k.register_type(x.dtype)
    if register.kind not in ("fi" if kind == "max" else "f"):
        wanted = "floats or integers" if kind == "max" else "floats"
        raise TypeError(f"{operation}: x must hold {wanted}, not {x.dtype}")
    axes = _checked_axes(operation, window, images, device)
    shape = images._replace(lengths=tuple(axis.outputs for axis in axes)).shape
    index_type = k.i32 if math.prod(images.lengths) <= 2**31 else k.i64
    if x.size == 0:
        return empty(shape, x.dtype, device), empty(shape, index_type, device) if with_indices else None
    if not (x.is_contiguous or images.channels_last):
        # PyTorch's channels-last tensors have the other layout's shape. They need no copy, and keep their format.
        moved = _moved(x, x.ndim - len(axes) - 1, x.ndim - 1)
        if moved.is_contiguous:
            values, indices = _pool(operation, moved, window, kind, "channels_last", with_indices)
            back = partial(_moved, source=x.ndim - 1, target=x.ndim - len(axes) - 1)
            return back(values), None if indices is None else back(indices)
    channels = images.channels if images.channels_last else 1
    if not with_indices and _is_better_turned(axes, channels, device.target.lanes):
        outputs, taps = zip(*((axis.outputs, axis.size) for axis in axes), strict=True)
        if can_turn(images, x, outputs, taps, axes[-1].extent):
            turn(target := empty(shape, x.dtype, device), images, x, [_table(kind, axis) for axis in axes])
            return target, None
    planes = images.batch * images.channels // channels
    lengths, values, indices = list(images.lengths), x, None
    passes = _schedule(x, images, axes, with_indices)
    for run in passes:
        batch, inner = planes * math.prod(lengths[: run.start]), math.prod(lengths[run.stop :]) * channels
        before = (batch, *lengths[run], inner)
        lengths[run] = [axis.outputs for axis in axes[run]]
        after = (batch, *lengths[run], inner)
        dtype = x.dtype if kind == "max" or run is passes[-1] else register
        arrays = Arrays(
            source=in_rows(values, before),
            target=empty(after, dtype, device),
            indices=empty(after, index_type, device) if with_indices else None,
            carried=None if indices is None else indices.restrided(before),
        )
        _run_pass(kind, arrays, axes[run], math.prod(images.lengths[run.stop :]))
        values, indices = arrays.target, arrays.indices
    return values.restrided(shape), None if indices is None else indices.restrided(shape)


@primitive
def pooled(x: Array, *, window: Window, kind: Kind, layout: str, operation: str) -> Array:
    """The core of the pooling functions. `operation` is the name that errors open with."""
    return _pool(operation, x, window, kind, layout)[0]


@primitive
def pooled_with_indices(x: Array, *, window: Window, layout: str, operation: str) -> tuple[Array, Any]:
    return _pool(operation, x, window, "max", layout, True)


@primitive
def global_mean(x: Array, dimensions: int, keepdims: bool, layout: str) -> Array:
    images = as_images("global_avg_pool", x.shape, dimensions, layout)
    if not k.is_float(x.dtype):
        raise TypeError(f"global_avg_pool: x must hold floats, not {x.dtype}")
    if 0 in images.lengths:
        raise ValueError(f"global_avg_pool: x of shape {x.shape} has no pixels")
    first = x.ndim - dimensions - images.channels_last
    return reduced("mean", x, tuple(range(first, first + dimensions)), keepdims)
