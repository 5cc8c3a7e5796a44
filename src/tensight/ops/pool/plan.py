"""Splits pooling into passes, and chooses each one's tile."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

from tensight import kernel as k
from tensight.array import Array, empty, launch, replayed
from tensight.backends import Device
from tensight.ops.copy import contiguous
from tensight.ops.pool.kernels import Side, Tile, pool_line, pool_tiles
from tensight.ops.pool.reduction import Arrays, Kind
from tensight.ops.reductions import reduced
from tensight.ops.windows import Axis, Images, Window, as_images

_LONGEST_UNROLLED = 64
_LARGEST_FUSED = 225
GROUP = None
BLOCK = 128


@cache
def _padded(block: int, padded: bool) -> k.Kernel:
    return dataclasses.replace(pool_tiles, padded=padded, block=(block, 1))


def _side(axis: Axis, outputs: int, ragged: bool) -> Side:
    reach = axis.extent + (0 if ragged else (outputs - 1) * axis.stride)
    return Side(outputs, axis.size, axis.stride, axis.dilation, axis.before, reach - axis.overhang, ragged)


def make_tile(axes: Sequence[Axis], outputs: Sequence[int], widest: int, channels: bool, gpu: bool, alignment: int) -> Tile:
    sides = [_side(axis, count, axis.outputs % count != 0) for axis, count in zip(axes, outputs, strict=True)]
    row = axes[-1]
    if channels:
        return Tile(tuple(sides), widest, widest)
    if not gpu:
        sides[-1] = _side(row, 1, False)
        return Tile(tuple(sides), row.extent if row.stride == 1 else row.stride if row.stride <= 4 else 1)
    return Tile(
        tuple(sides),
        math.gcd(widest, alignment, row.length, outputs[-1] * row.stride),
        math.gcd(widest, row.outputs, outputs[-1]),
    )


def _taps(side: Side) -> int:
    return len({window * side.stride + tap * side.dilation for window in range(side.outputs) for tap in range(side.size)})


def choose_tile(arrays: Arrays, axes: Sequence[Axis], channels: bool) -> Tile:
    source = arrays.source
    gpu, inner = source.device.target.is_gpu, source.shape[-1]
    widest = 16 // max(source.dtype.itemsize, arrays.target.dtype.itemsize)
    alignment = math.gcd(widest, source.alignment // source.dtype.itemsize)
    most_outputs, most_loads = (64, 512) if gpu else (16, 256)
    if arrays.indices is not None:
        most_outputs, most_loads = most_outputs // 4, most_loads // 4
    best = []
    for wide in [w for w in (1, 2, 4, 8, 16) if w <= math.gcd(alignment, inner)] if channels and gpu else [1]:
        for outputs in itertools.product((1, 2, 4, 8, 16), repeat=len(axes)):
            if not gpu and not channels and outputs[-1] > 1:
                continue
            tile = make_tile(axes, outputs, wide if channels else widest, channels, gpu, alignment)
            count, loads = math.prod(outputs) * wide, math.prod(map(_taps, tile.sides)) * wide
            if math.prod(outputs) > 1 and (count > most_outputs or loads > most_loads):
                continue
            tiles = math.prod(-(-axis.outputs // o) for axis, o in zip(axes, outputs, strict=True))
            cost = tiles / wide * (loads * (1 + 3 / tile.load_width) + count * 4 / tile.store_width + 30)
            best.append((cost * (1 + 0.1 * math.log2(count)), tile))
    return min(best)[1]


def _batches(arrays: Arrays) -> Iterator[Arrays]:
    """Parts of a pass that are small enough for the device to bind."""
    each = max(array.nbytes // len(array) for array in arrays if array is not None)
    step = max(1, arrays.source.device.window_limit // each)
    for first in range(0, len(arrays.source), step):
        yield Arrays(*(None if array is None else array[first : first + step] for array in arrays))


def _fold(axis: Axis, channels: int) -> Axis:
    """An axis of stride 1 and the channels after it, as one axis."""
    length, size, _, dilation, before, after, outputs = (number * channels for number in axis)
    return Axis(length, axis.size, 1, dilation, before, after, outputs)


def _run_pass(kind: Kind, arrays: Arrays, axes: Sequence[Axis], carried_span: int) -> None:
    device, inner = arrays.source.device, arrays.source.shape[-1]
    channels = inner > 1 or arrays.carried is not None
    if inner <= 4 and inner % 2 and axes[-1].stride == 1 and arrays.indices is None:
        axes, channels = [*axes[:-1], _fold(axes[-1], inner)], False  # too few channels to fill the lanes
    tile = None if axes[0].size > _LONGEST_UNROLLED else choose_tile(arrays, axes, channels)
    sizes = [axis.outputs for axis in axes]
    if tile:
        sizes = [-(-size // side.outputs) for size, side in zip(sizes, tile.sides, strict=True)]
    if channels:
        sizes.append(inner // (tile.load_width if tile else 1))
    for part in _batches(arrays):
        items = len(part.source) * math.prod(sizes)
        grid = (items, 1) if device.target.is_gpu else (sizes[-1], items // sizes[-1])
        shared = (inner if channels else None, carried_span)
        if tile is None:
            (axis,) = axes
            launch(pool_line, grid, part, axis, *shared, kind=kind, stride=axis.stride, dilation=axis.dilation)
        else:
            kernel = _padded(BLOCK, not device.target.is_gpu)
            launch(kernel, grid, part, tuple(axes), *shared, part.source.size, math.gcd(GROUP or 0, sizes[-1]), kind=kind, tile=tile)


def _passes(axes: Sequence[Axis]) -> list[slice]:
    """The runs of axes that are pooled together, last axes first."""
    passes: list[slice] = []
    for number, axis in reversed(list(enumerate(axes))):
        if passes and axis.size == axis.stride == 1 and axis.outputs == axis.length:
            continue
        sizes = [other.size for other in axes[number : passes[-1].stop]] if passes else []
        if sizes and math.prod(sizes) <= _LARGEST_FUSED and max(sizes) <= _LONGEST_UNROLLED:
            passes[-1] = slice(number, passes[-1].stop)
        else:
            passes.append(slice(number, number + 1))
    return passes


def check_axes(operation: str, window: Window, images: Images, device: Device) -> tuple[Axis, ...]:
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
        if axis.size > device.loop_limit:
            raise ValueError(
                f"{operation}: kernel_size {window.size} is past the {device.loop_limit:,} loop iterations "
                f"that {device} allows"
            )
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
    axes = check_axes(operation, window, images, device)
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
    planes = images.batch * images.channels // channels
    lengths, values, indices = list(images.lengths), contiguous(x), None
    passes = _passes(axes)
    for run in passes:
        batch, inner = planes * math.prod(lengths[: run.start]), math.prod(lengths[run.stop :]) * channels
        before = (batch, *lengths[run], inner)
        lengths[run] = [axis.outputs for axis in axes[run]]
        after = (batch, *lengths[run], inner)
        dtype = x.dtype if kind == "max" or run is passes[-1] else register
        arrays = Arrays(
            source=values.restrided(before),
            target=empty(after, dtype, device),
            indices=empty(after, index_type, device) if with_indices else None,
            carried=None if indices is None else indices.restrided(before),
        )
        _run_pass(kind, arrays, axes[run], math.prod(images.lengths[run.stop :]))
        values, indices = arrays.target, arrays.indices
    return values.restrided(shape), None if indices is None else indices.restrided(shape)


@replayed
def pooled(x: Array, *, window: Window, kind: Kind, layout: str, operation: str) -> Array:
    """The core of the pooling functions. `operation` is the name that errors open with."""
    return _pool(operation, x, window, kind, layout)[0]


@replayed
def pooled_with_indices(x: Array, *, window: Window, layout: str, operation: str) -> tuple[Array, Any]:
    return _pool(operation, x, window, "max", layout, True)


@replayed
def global_mean(x: Array, dimensions: int, keepdims: bool, layout: str) -> Array:
    images = as_images("global_avg_pool", x.shape, dimensions, layout)
    if not k.is_float(x.dtype):
        raise TypeError(f"global_avg_pool: x must hold floats, not {x.dtype}")
    if 0 in images.lengths:
        raise ValueError(f"global_avg_pool: x of shape {x.shape} has no pixels")
    first = x.ndim - dimensions - images.channels_last
    return reduced("mean", x, tuple(range(first, first + dimensions)), keepdims)
