"""The gradients of pooling. Each input element collects from its windows in a fixed order, so results repeat."""

import math
from typing import Any

from tensight import kernel as k
from tensight.algorithms.copy import contiguous
from tensight.algorithms.image_batches import (
    Items,
    bindable_batches,
    digits,
    flat_index,
    item_position,
    numbered,
)
from tensight.algorithms.rounding import ceil_div
from tensight.algorithms.windows import Axis, Images, Window, as_images, check_window
from tensight.array import Array, empty, launch, limits
from tensight.graph import primitive
from tensight.ops.pool.kernels.reduction import Kind, all_of, divisor
from tensight.ops.pool.lower import pooled_with_indices

_MOST_UNROLLED = 9


def _most_windows(axis: Axis) -> Any:
    """How many windows an element may be in."""
    return ceil_div(axis.size, axis.stride) if axis.dilation == 1 else axis.size


def _window_of(axis: Axis, position: k.Value, number: Any) -> tuple[k.Value, k.Value]:
    """One of the windows that may hold an element, and whether it does."""
    padded = position + axis.before
    if axis.dilation == 1:
        output = (padded if axis.stride == 1 else padded // axis.stride) - number
        holds = (output >= 0) & (padded - output * axis.stride < axis.size)
    else:
        start = padded - number * axis.dilation
        output = k.maximum(start, 0) // axis.stride
        holds = output * axis.stride == start
    return output, holds & (output < axis.outputs)


@k.kernel()
def _collect(
    target: k.Ref, gradient: k.Ref, indices: k.Ref | None, axes: tuple[Axis, ...], inner: k.Value | None,
    items: Items, *, kind: Kind, steps: tuple[tuple[int, int], ...], unrolled: tuple[int, ...] | None,
) -> None:  # fmt: skip
    axes = tuple(axis._replace(stride=a, dilation=b) for axis, (a, b) in zip(axes, steps, strict=True))
    lengths = [axis.length for axis in axes]
    batch, *positions = item_position(items)
    channel = None if inner is None else positions.pop()
    total = k.var(0, k.register_type(gradient.dtype))

    def address(sizes: list[Any], where: Any) -> Any:
        pixel = flat_index(sizes, where, batch)
        return pixel if inner is None else pixel * inner + channel

    counts = unrolled or list(map(_most_windows, axes))
    for number in range(math.prod(counts)) if unrolled else k.loop(0, math.prod(counts)):
        outputs, holds = zip(*map(_window_of, axes, positions, digits(number, counts[1:])), strict=True)
        at, wanted = address([axis.outputs for axis in axes], outputs), all_of(holds)
        share = gradient.load(at, wanted)
        if indices is None:
            count = math.prod(
                divisor(kind, *pair).to(total.dtype) for pair in zip(axes, outputs, strict=True)
            )
            share = share / k.where(wanted, count, 1)
        else:
            share = k.where(indices.load(at, wanted) == flat_index(lengths, positions), share, 0)
        total.set(total + share)
    target[address(lengths, positions)] = total


@primitive
def _spread(
    operation: str, gradient: Array, indices: Array | None, images: Images, window: Window, kind: Kind
) -> Array:
    device = gradient.device
    if gradient.size == 0:
        return empty(images.shape, gradient.dtype, device)
    axes = window.over(operation, images.lengths)
    runs = [slice(0, len(axes))]
    if kind != "max" and math.prod(map(_most_windows, axes)) > _MOST_UNROLLED:
        runs = [slice(number, number + 1) for number in range(len(axes))]
    channels = images.channels if images.channels_last else 1
    planes, lengths = images.batch * images.channels // channels, [axis.outputs for axis in axes]
    values = contiguous(gradient)
    for run in runs:
        batch, inner = planes * math.prod(lengths[: run.start]), math.prod(lengths[run.stop :]) * channels
        shape = (batch, *lengths[run], inner)
        lengths[run] = images.lengths[run]
        dtype = gradient.dtype if run is runs[-1] else k.register_type(gradient.dtype)
        target = empty((batch, *lengths[run], inner), dtype, device)
        counts = tuple(map(_most_windows, axes[run]))
        limits.check_iterations(
            device, math.prod(counts), f"{operation}: the gradient for kernel_size {window.size}"
        )
        found = None if indices is None else contiguous(indices).restrided(shape)
        for parts in bindable_batches(target, values.restrided(shape), found):
            grid, items = numbered(device, parts[0].shape if inner > 1 else parts[0].shape[:-1])
            launch(
                _collect, grid, *parts, axes[run], inner if inner > 1 else None, items, kind=kind,
                steps=tuple((axis.stride, axis.dilation) for axis in axes[run]),
                unrolled=counts if math.prod(counts) <= _MOST_UNROLLED else None,
            )  # fmt: skip
        values = target
    return values.restrided(images.shape)


def pool_gradient(
    operation: str, gradient: Array, x: Array, window: Window, kind: Kind, layout: str
) -> Array:
    """The gradient of `x`, given that of its pooled values.

    The maxima are found again here, which spares the forward pass the time and the memory of their indices.
    """
    indices = None
    if kind == "max":
        _, indices = pooled_with_indices(x, window=window, layout=layout, operation=operation)
    return _spread(
        operation, gradient, indices, as_images(operation, x.shape, len(window.size), layout), window, kind
    )


def global_gradient(gradient: Array, images: Images) -> Array:
    """That of a global mean, which is an average with one window."""
    window = check_window("global_avg_pool", len(images.lengths), images.lengths, images.lengths)
    return _spread("global_avg_pool", gradient, None, images, window, "mean")
