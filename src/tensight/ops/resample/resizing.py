"""`resize`. A kernel tabulates each axis's taps, from positions in exact integers, so large images lose no accuracy."""

from typing import Any, NamedTuple

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.copy import copy
from tensight.algorithms.cpu_separable import can_reduce_transposed, reduce_transposed
from tensight.algorithms.dry_runs import wants_only_shapes
from tensight.algorithms.image_batches import bindable_batches, with_dense_rows
from tensight.algorithms.rounding import ceil_div
from tensight.algorithms.taps import AxisTaps, DeviceTapTable, OutputTaps, Tap, TapRule, sum_type, tap_tables
from tensight.algorithms.views import reshaped_view
from tensight.algorithms.windows import Layout, PerAxis, as_images, per_axis, plane_as_image
from tensight.array import Array, empty, limits, operands
from tensight.array.typing import ArrayT, HostData
from tensight.backends import Device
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


class _AxisScale(NamedTuple):
    """Output i is centred `(i * spacing + offset) / unit` input pixels past the centre of the first."""

    length: Any
    spacing: Any
    offset: Any
    unit: Any
    taps: Any


def _centre(axis: _AxisScale, output: k.Value) -> tuple[k.Value, k.Value]:
    """An output's centre as a whole pixel, and the rest in 1 / `unit` of a pixel. Both are exact."""
    offset = axis.offset + axis.unit  # a pixel more, so that nothing negative is divided
    if k.target().kind != "webgpu":
        exact = output.to(k.i64) * axis.spacing + offset
        quotient = exact // axis.unit
        return (quotient - 1).to(output.dtype), (exact - quotient * axis.unit).to(output.dtype)
    # Without 64-bit integers, multiply a bit at a time, and carry whole pixels out of the rest as it grows.
    whole, rest = k.var(0, k.i32), k.var(0, k.i32)

    def add(pixels: k.Value, units: k.Value) -> None:
        carries = units >= axis.unit - rest
        whole.set(whole + pixels + carries.to(k.i32))
        rest.set(rest + k.where(carries, units - axis.unit, units))

    for done in k.loop(0, 31):
        add(whole.get(), rest.get())
        term = (output >> 30 - done & 1) * axis.spacing
        add(term // axis.unit, term % axis.unit)
    add(offset // axis.unit - 1, offset % axis.unit)
    return whole.get(), rest.get()


def _output_taps(
    axis: _AxisScale, output: k.Value, mode: Interpolation, antialias: bool, precision: k.DType
) -> OutputTaps:
    """In a kernel, one output's taps along an axis. Weights are worked out in `precision`."""
    whole, rest = _centre(axis, output)
    if mode == "nearest":
        nearest = k.clamp(whole + (rest >= axis.unit - rest).to(whole.dtype), 0, axis.length - 1)
        return OutputTaps(nearest, lambda _: Tap(nearest))
    # The filter reaches `TAPS[mode] / 2` times this far, in 1 / `unit` of a pixel.
    stretch = k.maximum(axis.spacing, axis.unit) if antialias else axis.unit
    start = whole + 1 - ceil_div(TAPS[mode] // 2 * stretch - rest, axis.unit)
    start = k.maximum(start, 0) if antialias else start

    def weight(position: k.Value) -> k.Value:
        distance = abs((position - whole) * axis.unit - rest)
        slope = filters.SMOOTH_CUBIC if antialias else filters.SHARP_CUBIC
        value = filters.weight_at(mode, distance, stretch, slope, precision)
        return k.where(position < axis.length, value, 0) if antialias else value

    total = k.var(0.0, precision)
    if antialias:
        for number in k.loop(0, axis.taps):
            total.set(total + weight(start + number))

    def tap(number: k.Operand) -> Tap:
        value = weight(start + number)
        return Tap(k.clamp(start + number, 0, axis.length - 1), value / total if antialias else value)

    return OutputTaps(start, tap)


def _axis_taps(
    x: Array, length: int, outputs: int, mode: Interpolation, align_corners: bool, antialias: bool
) -> AxisTaps:
    if align_corners:
        spacing, offset, unit = length - 1, 0, symbolic.max(outputs - 1, 1)
    else:
        spacing, offset, unit = 2 * length, length - outputs, 2 * outputs
    taps = TAPS[mode]
    if antialias:
        taps = symbolic.min(length, ceil_div(taps * symbolic.max(spacing, unit), unit))
    subject = lambda: f"resize: antialiasing {length} pixels down to {outputs}"  # noqa: E731
    limits.check_iterations(x.device, 8 * taps, subject, "; resize in two steps")
    return AxisTaps(outputs, taps, taps, _AxisScale(length, spacing, offset, unit, taps))


def _tap_rule(x: Array, mode: Interpolation, antialias: bool) -> TapRule:
    precision = sum_type(x.dtype) if x.device.kind == "webgpu" else k.f64  # an adapter may have no float64
    return TapRule(_output_taps, (mode, antialias, precision), has_weights=mode != "nearest")


@primitive
def resize_taps(
    device: Device,
    dtype: k.DType,
    length: int,
    outputs: int,
    mode: Interpolation,
    align_corners: bool,
    antialias: bool,
) -> tuple[Array, Array | None]:
    """The positions and weights of `resized` along an axis, as (taps, outputs). "nearest" has no weights."""
    like = empty((0,), dtype, device)
    axis = _axis_taps(like, length, outputs, mode, align_corners, antialias)
    positions, weights, *_ = tap_tables(like, _tap_rule(like, mode, antialias), [axis])[0].table
    return copy(positions), None if weights is None else copy(weights)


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
    if x.size == 0 or wants_only_shapes():
        return empty(shape, x.dtype, x.device)
    rule = _tap_rule(x, mode, antialias)
    axes = [
        _axis_taps(x, length, outputs, mode, align_corners, antialias)
        for length, outputs in zip(images.lengths, size, strict=True)
    ]
    channels, taps = images.channels if images.channels_last else 1, [axis.taps for axis in axes]
    is_dense = (
        not x.device.target.is_gpu
        and channels <= _MOST_TRANSPOSED_CHANNELS
        and images.lengths[1] <= size[1] * taps[1] * _MOST_COLUMNS_PER_TAP
    )
    if is_dense and can_reduce_transposed(images, x, axes):
        if antialias and images.view(x).strides[3] >= 2 * channels:
            x = copy(x)  # the gaps between the pixels would be filtered too
        target, scale = empty(shape, x.dtype, x.device), axes[1].rule_args
        reduce_transposed(target, images, x, rule, axes, row_advance=(scale.spacing, scale.unit))
        return target
    planes = images.batch * images.channels // channels
    source = with_dense_rows(x, (planes, *images.lengths, channels), any_stride=channels == 1)
    rows, columns = tap_tables(x, rule, axes)
    most = _MOST_JOINT_TAPS if channels <= FEW_CHANNELS else _MOST_JOINT_TAPS_IN_VECTORS
    if not antialias or (x.device.target.is_gpu and taps[0] * taps[1] <= most):
        return _resize_pass(source, (rows, columns), x.dtype).restrided(shape)
    # A pass for each axis, the vertical one first if it leaves fewer rows.
    first, second = ((rows, None), (None, columns))[:: 1 if size[0] < images.lengths[0] else -1]
    return _resize_pass(_resize_pass(source, first, sum_type(x.dtype)), second, x.dtype).restrided(shape)


def can_resize_into(
    target: Array, x: Array, size: tuple[int, ...], mode: Interpolation, _: bool, antialias: bool, layout: str
) -> bool:
    """Whether `resize_into` can write `resized(x, ...)` to a slice of a larger array."""
    if layout != "channels_last" or antialias or x.ndim != 4 or x.shape[3] <= _MOST_TRANSPOSED_CHANNELS:
        return False
    pixels = reshaped_view(target, (target.size // x.shape[3], x.shape[3]))
    return pixels is not None and pixels.strides[1] == 1 and limits.can_bind(x)


def resize_into(
    target: Array, x: Array, size: tuple[int, ...], mode: Interpolation, align_corners: bool, *_: Any
) -> None:
    if not wants_only_shapes():
        axes = [
            _axis_taps(x, *lengths, mode, align_corners, False)
            for lengths in zip(x.shape[1:3], size, strict=True)
        ]
        tables = tuple(tap_tables(x, _tap_rule(x, mode, False), axes))
        resample(target, with_dense_rows(x, x.shape), True, _locate, tables)


@operation(image_axes=2)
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
        x: Shape (channels, height, width), with or without a batch axis before, or a plain (height, width)
            image. Floats; 8- and 16-bit integers, which are rounded and clipped; or any dtype for "nearest".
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
    images = plane_as_image("resize", array, layout)
    found = resized(images, size, mode, bool(align_corners), bool(antialias), layout)
    result: ArrayT = restore(found if images is array else found.restrided(size))
    return result
