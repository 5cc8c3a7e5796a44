"""`roi_align`: pooling boxes of images to a fixed size."""

import math
from functools import reduce
from itertools import product
from typing import Any, Literal, cast

from tensight import kernel as k
from tensight.algorithms.copy import contiguous
from tensight.algorithms.image_batches import (
    GridDivisors,
    bindable_batches,
    flat_index,
    thread_grid,
    thread_position,
)
from tensight.algorithms.taps import sum_type
from tensight.algorithms.windows import Layout, PerAxis, as_images, per_axis
from tensight.array import Array, empty, launch, limits, operands
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.graph import operation, primitive
from tensight.kernel.math.elementary import divide


def _taps(at: k.Value, length: k.Value) -> list[tuple[k.Value, k.Value]]:
    """The two pixels around a sample, and their weights. A sample over a pixel outside the image has none."""
    is_inside = (at >= -1.0) & (at <= length.to(at.dtype))
    at = k.clamp(at, 0.0, (length - 1).to(at.dtype))
    low = k.floor(at)
    first = k.clamp(low.to(length.dtype), 0, length - 1)
    weights = (k.where(is_inside, weight, 0.0) for weight in (1.0 - (at - low), at - low))
    return list(zip((first, k.minimum(first + 1, length - 1)), weights, strict=True))


@k.kernel()
def _pool_regions(
    out: k.Ref, x: k.Ref, boxes: k.Ref, shape: tuple[k.Value, ...], strides: tuple[Any, ...],
    divisors: GridDivisors, samples: k.Value, *, scale: float, aligned: bool, is_max: bool,
) -> None:  # fmt: skip
    """A thread makes one channel of one bin. `x` has this `shape` and these `strides`, with its channels last.

    The channels' stride is None if it is 1, so that the CPU loads whole vectors.
    """
    box, *cell, channel = position = thread_position(divisors)
    dtype, (batch, height, width, _) = sum_type(out.dtype), shape
    image, *corners = values = [boxes[box * 5 + n].to(dtype) for n in range(5)]
    is_valid = reduce(k.Value.__and__, map(k.is_finite, values)) & (image >= 0.0) & (image < batch.to(dtype))
    image, axes = k.where(is_valid, image, 0.0).to(batch.dtype), []
    for number, length in enumerate((height, width)):
        start, end = (k.where(is_valid, corners[n - number], 0.0) * scale - 0.5 * aligned for n in (1, 3))
        side = divide(
            end - start if aligned else k.maximum(end - start, 1.0), divisors[number].size.to(dtype)
        )
        start += cell[number].to(dtype) * side
        count = k.where(samples > 0, samples.to(dtype), k.maximum(-k.floor(-side), 0.0))
        step = divide(side, k.maximum(count, 1.0))
        # A box far larger than the image has a sample or two for each pixel. Those outside add nothing.
        is_long = (samples <= 0) & (side > 1.0)
        first = k.where(is_long, k.clamp(k.floor((-2.0 - start) / step) - 1.0, 0.0, count), 0.0)
        used = k.where(is_long, k.minimum(count - first, (2 * length + 12).to(dtype)), count)
        axes.append((start + (first + 0.5) * step, step, used.to(length.dtype), count))
    (top, down, rows, all_rows), (left, across, columns, all_columns) = axes
    is_whole = (rows.to(dtype) * columns.to(dtype) == all_rows * all_columns) & (rows * columns > 0)
    total = k.var(k.where(is_whole, k.constant(-math.inf if is_max else 0.0, dtype), 0.0))
    plane = image * strides[0] + (channel if strides[3] is None else channel * strides[3])
    for row in k.loop(0, rows):
        vertical = _taps(top + row.to(dtype) * down, height)
        for column in k.loop(0, columns):
            terms = [
                k.where(a * b == 0.0, 0.0, x[plane + i * strides[1] + j * strides[2]] * (a * b))
                for (i, a), (j, b) in product(vertical, _taps(left + column.to(dtype) * across, width))
            ]
            total.set(reduce(k.maximum_or_nan, terms, total.get()) if is_max else total + k.add_up(terms))
    result = total.get() if is_max else total / k.maximum(all_rows * all_columns, 1.0)
    out[flat_index([each.size for each in divisors], position[1:], box)] = k.where(is_valid, result, math.nan)


@primitive
def pooled_regions(x: Array, boxes: Array, size: tuple[int, ...], samples: int, **options: Any) -> Array:
    """The primitive behind `roi_align`. `x` and the result have their channels last."""
    out = empty((boxes.shape[0], *size, x.shape[3]), x.dtype, x.device)
    most = (
        samples**2
        if samples > 0
        else math.prod(n // bins + 2 for n, bins in zip(x.shape[1:3], size, strict=True))
    )
    limits.check_iterations(x.device, most, lambda: f"roi_align: pooling images of {x.shape[1:3]} to {size}")
    # A copy makes a pixel's channels neighbours, which pays only if the boxes read many of the pixels.
    reads = 4 * most * boxes.shape[0] * math.prod(size)
    x = x if 4 * reads < math.prod(x.shape[:3]) and limits.can_bind(x) else contiguous(x)
    strides = (*x.strides[:3], None if x.strides[3] == 1 else x.strides[3])
    for part, own in bindable_batches(out, contiguous(boxes)) if out.size else ():
        grid, divisors = thread_grid(x.device, part.shape)
        launch(_pool_regions, grid, part, x, own, x.shape, strides, divisors, samples, **options)
    return out


@operation
def roi_align(
    x: ArrayT | HostData,
    boxes: ArrayLike,
    output_size: PerAxis,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    mode: Literal["mean", "max"] = "mean",
    layout: Layout = "channels_first",
) -> ArrayT:
    """Divide boxes of images into bins, and average bilinear samples in each, as torchvision's function does.

    Args:
        x: Floats of shape (batch, channels, height, width).
        boxes: Floats of shape (n, 5), each (image, x1, y1, x2, y2). One that names no image, or is not finite, gives
            NaN.
        output_size: The bins' (rows, columns), or one integer for both.
        spatial_scale: What takes the boxes' coordinates to pixels of `x`.
        sampling_ratio: The samples along each side of a bin. If it is 0 or less, one for each pixel, rounded up.
        aligned: Take pixels' centres to be at 0.5, 1.5 and so on, not at whole numbers, and allow boxes under a pixel.
        mode: "max" takes the greatest of the samples' weighted pixels, as ONNX's RoiAlign does.
        layout: "channels_last" for an `x` of (batch, height, width, channels). The result follows it.

    Returns:
        An array of shape (n, channels, rows, columns), in the dtype of `x`.

    >>> ts.roi_align(np.arange(16.0).reshape(1, 1, 4, 4), [[0.0, 0, 0, 4, 4]], 2, aligned=True).tolist()
    [[[[2.5, 4.5], [10.5, 12.5]]]]
    """
    name = "roi_align"
    (array, regions), restore = operands(name, x, boxes)
    images, size = as_images(name, array.shape, 2, layout), per_axis(name, "output_size", output_size, 2)
    if regions.shape[1:] != (5,) or 0 in (images.batch, *images.lengths):
        raise ValueError(
            f"{name}: x needs pixels, and boxes a shape of (n, 5); they have {array.shape} and {regions.shape}"
        )
    if not (k.is_float(array.dtype) and k.is_float(regions.dtype)):
        raise TypeError(f"{name}: x and boxes must hold floats, not {array.dtype} and {regions.dtype}")
    if mode not in ("mean", "max"):
        raise ValueError(f'{name}: mode must be "mean" or "max", not {mode!r}')
    (samples,) = per_axis(name, "sampling_ratio", sampling_ratio, 1, least=-(2**31))
    result = pooled_regions(
        images.view(array).permuted((0, 2, 3, 1)), regions, size, samples, scale=float(spatial_scale),
        aligned=bool(aligned), is_max=mode == "max",
    )  # fmt: skip
    return cast(
        ArrayT, restore(result if images.channels_last else contiguous(result.permuted((0, 3, 1, 2))))
    )
