"""Pooling's primitives: they check a window against its input, and split the work into passes.

Pooling is separable. Each pass is a launch that pools some neighbouring axes, and sees its input as
(batch, *pooled axes, inner), where `inner` merges the later axes and any interleaved channels.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.copy import copy
from tensight.algorithms.cpu_separable import can_reduce_transposed, reduce_transposed
from tensight.algorithms.dry_runs import wants_only_shapes
from tensight.algorithms.image_batches import bindable_batches, index_range, thread_grid, with_dense_rows
from tensight.algorithms.rounding import ceil_div
from tensight.algorithms.taps import AxisTaps, OutputTaps, Tap, TapRule
from tensight.algorithms.windows import ImageShape, Window, WindowAxis, as_images
from tensight.array import Array, empty, launch, limits
from tensight.backends import Device
from tensight.graph import primitive
from tensight.ops.pool.kernels.any_forward import pool_long_windows, pool_tiles
from tensight.ops.pool.kernels.reduction import (
    PassArrays,
    PassSizes,
    PoolKind,
    is_inside,
    nearest_inside,
    tap_count,
    window_start,
)
from tensight.ops.pool.kernels.tiles import WIDEST_VECTOR_STRIDE, choose_tile
from tensight.ops.reduction.api import reduced

_FEW_CHANNELS = 4  # up to this many interleaved channels are scheduled like a plane
_LONGEST_UNROLLED = 128  # taps along one axis; a longer window is a loop
_WIDE_STRIDE = 7  # from this stride on, rows are reduced vertically in a pass of their own
# The largest windows, in taps, that beat a pass for each axis. A tile that spans channels has fewer pixels.
_LARGEST_FUSED = 225
_LARGEST_FUSED_WITH_CHANNELS = 36
_FEW_TAPS = 1024  # for each subgroup of a GPU; up to this many in all take less time than another launch


def _merge_channels(axis: WindowAxis, channels: int) -> WindowAxis:
    """Merge an axis of stride 1 with the interleaved channels after it. The taps become dilated."""
    return WindowAxis(*(number * channels for number in axis))._replace(size=axis.size, stride=1)


def _run_pass(kind: PoolKind, arrays: PassArrays, axes: Sequence[WindowAxis], carried_span: int) -> None:
    """Launch one pass over `axes`. `carried_span` is as in `PassSizes`."""
    device, inner = arrays.source.device, arrays.source.shape[-1]
    has_channels = inner > 1 or arrays.carried is not None
    if inner <= _FEW_CHANNELS and axes[-1].stride == 1 and arrays.indices is None:
        axes, has_channels = [*axes[:-1], _merge_channels(axes[-1], inner)], False
        if arrays.source.strides[-2] != inner:
            arrays = arrays._replace(source=copy(arrays.source))
    strides = arrays.source.strides[:-1]
    for part in (PassArrays(*batch) for batch in bindable_batches(*arrays)):
        tile = None if axes[0].size > _LONGEST_UNROLLED else choose_tile(part, axes, has_channels)
        tile_outputs = [tile_axis.outputs for tile_axis in tile.axes] if tile else [1]
        counts = map(ceil_div, (axis.outputs for axis in axes), tile_outputs)
        groups = [inner // (tile.load_width if tile else 1)] * has_channels
        grid, divisors = thread_grid(device, [part.source.shape[0], *counts, *groups])
        source_end = index_range(part.source)[1]
        sizes = PassSizes(
            divisors, inner if has_channels else None, strides, source_end, part.source.shape[0], carried_span
        )
        if tile:
            launch(pool_tiles, grid, part, tuple(axes), sizes, kind=kind, tile=tile)
        else:
            (axis,) = axes
            launch(
                pool_long_windows,
                grid,
                part,
                axis,
                sizes,
                kind=kind,
                stride=axis.stride,
                dilation=axis.dilation,
            )


def _group_axes(axes: Sequence[WindowAxis], is_narrow: bool, with_indices: bool) -> list[slice]:
    """Group the axes into passes. The last axes are pooled first, so that ties go to the lowest index."""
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


def _schedule(x: Array, images: ImageShape, axes: Sequence[WindowAxis], with_indices: bool) -> list[slice]:
    """The axes of each pass, in the order of their launches."""
    channels, is_gpu = images.channels if images.channels_last else 1, x.device.target.is_gpu
    taps = images.batch * images.channels * math.prod(axis.outputs * axis.size for axis in axes)
    is_small = is_gpu and taps <= _FEW_TAPS * x.device.parallelism
    passes = _group_axes(axes, channels <= _FEW_CHANNELS or is_small, with_indices)
    is_far = channels <= _FEW_CHANNELS and min(axis.stride for axis in axes[-2:]) >= _WIDE_STRIDE
    if with_indices or not is_far or (is_gpu and len(passes) == 1 and (channels == 1 or is_small)):
        return passes
    # Neighbouring threads would read far apart. A vertical pass reads whole rows, and leaves little for strided reads.
    vertical = _group_axes(axes[:-1], images.lengths[-1] * channels <= _FEW_CHANNELS, False)
    return [*vertical, slice(len(axes) - 1, len(axes))]


def _prefers_transposed(axes: Sequence[WindowAxis], channels: int, lanes: int) -> bool:
    """Whether a CPU should transpose rows, as tiles would fill too little of a vector or use too little of a load."""
    row = axes[-1]
    if channels > 1 and (row.stride > 1 or channels > _FEW_CHANNELS):
        return 2 * channels <= lanes
    overlaps = any(axis.size > axis.stride for axis in axes)
    return row.stride > WIDEST_VECTOR_STRIDE or (3 * row.outputs <= lanes and not overlaps)


def _window_taps(axis: WindowAxis, output: k.Value, kind: PoolKind) -> OutputTaps:
    """In a kernel, one window's taps, for `reduce_transposed`. For a mean, padding gets a weight of zero."""
    start = window_start(axis, output)

    def tap(number: k.Operand) -> Tap:
        position = start + axis.dilation * number
        return Tap(nearest_inside(axis, position), is_inside(axis, position).to(k.f32))

    return OutputTaps(start, tap, None if kind == "max" else tap_count(kind, axis, output))


def _checked_axes(
    operation: str, window: Window, images: ImageShape, device: Device
) -> tuple[WindowAxis, ...]:
    """The windows along each axis. It refuses a window that holds only padding."""
    axes = window.over(operation, images.lengths)
    for axis in axes:
        # Unless taps can step over the whole input, only the windows at the ends can miss it.
        outputs = range(axis.outputs) if axis.dilation > axis.length else (0, axis.outputs - 1)
        for start in (output * axis.stride - axis.before for output in outputs):
            if symbolic.max(start, start % axis.dilation) >= symbolic.min(axis.length, start + axis.extent):
                raise ValueError(
                    f"{operation}: padding {window.padding!r} leaves a window of size {window.size} and "
                    f"dilation {window.dilation} with no element of an input of shape {images.shape}"
                )
        limits.check_iterations(device, axis.size, lambda: f"{operation}: kernel_size {window.size}")
    return axes


def _move_axis(x: Array, source: int, target: int) -> Array:
    order = list(range(x.ndim))
    order.insert(target, order.pop(source))
    return x.permuted(order)


def _pool(
    operation: str, x: Array, window: Window, kind: PoolKind, layout: str, with_indices: bool = False
) -> tuple[Array, Array | None]:
    """The pooled array; and `with_indices`, the position of each maximum in its plane or volume."""
    images, device = as_images(operation, x.shape, len(window.size), layout), x.device
    register = k.register_type(x.dtype)
    if register.kind not in ("fiu" if kind == "max" else "f"):
        wanted = "floats or integers" if kind == "max" else "floats"
        raise TypeError(f"{operation}: x must hold {wanted}, not {x.dtype}")
    axes = _checked_axes(operation, window, images, device)
    shape = images._replace(lengths=tuple(axis.outputs for axis in axes)).shape
    index_type = k.i32 if math.prod(images.lengths) <= 2**31 else k.i64

    def unwritten() -> tuple[Array, Array | None]:
        return empty(shape, x.dtype, device), empty(shape, index_type, device) if with_indices else None

    if x.size == 0:
        return unwritten()
    if not (x.is_contiguous or images.channels_last):
        # PyTorch's channels-last tensors have the other layout's shape. They need no copy, and keep their format.
        moved = _move_axis(x, x.ndim - len(axes) - 1, x.ndim - 1)
        if moved.is_contiguous:
            values, indices = _pool(operation, moved, window, kind, "channels_last", with_indices)
            back = partial(_move_axis, source=x.ndim - 1, target=x.ndim - len(axes) - 1)
            return back(values), None if indices is None else back(indices)
    if wants_only_shapes():
        return unwritten()
    channels = images.channels if images.channels_last else 1
    if not with_indices and _prefers_transposed(axes, channels, device.target.lanes):
        taps = [AxisTaps(axis.outputs, axis.size, axis.extent, axis) for axis in axes]
        if can_reduce_transposed(images, x, taps):
            rule = TapRule(_window_taps, (kind,), has_weights=kind != "max", has_divisors=kind != "max")
            reduce_transposed(
                target := empty(shape, x.dtype, device),
                images,
                x,
                rule,
                taps,
                row_advance=(axes[-1].stride, 1),
            )
            return target, None
    planes = images.batch * images.channels // channels
    lengths, values, indices = list(images.lengths), x, None
    passes = _schedule(x, images, axes, with_indices)
    for pooled_axes in passes:
        batch = planes * math.prod(lengths[: pooled_axes.start])
        inner = math.prod(lengths[pooled_axes.stop :]) * channels
        before = (batch, *lengths[pooled_axes], inner)
        lengths[pooled_axes] = [axis.outputs for axis in axes[pooled_axes]]
        after = (batch, *lengths[pooled_axes], inner)
        # Means stay in the registers' precision until the last pass.
        dtype = x.dtype if kind == "max" or pooled_axes is passes[-1] else register
        arrays = PassArrays(
            source=with_dense_rows(values, before),
            target=empty(after, dtype, device),
            indices=empty(after, index_type, device) if with_indices else None,
            carried=None if indices is None else indices.restrided(before),
        )
        _run_pass(kind, arrays, axes[pooled_axes], math.prod(images.lengths[pooled_axes.stop :]))
        values, indices = arrays.target, arrays.indices
    return values.restrided(shape), None if indices is None else indices.restrided(shape)


@primitive
def pooled(x: Array, *, window: Window, kind: PoolKind, layout: str, operation: str) -> Array:
    """The primitive behind the pooling functions. `operation` is the name that errors open with."""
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
