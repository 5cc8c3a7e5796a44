"""The gradients of pooling. Each input element sums over its windows in a fixed order, so results repeat."""

import math
from typing import Any

from tensight import kernel as k
from tensight.algorithms.copy import contiguous
from tensight.algorithms.image_batches import (
    GridDivisors,
    bindable_batches,
    flat_index,
    thread_grid,
    thread_position,
    unravel_index,
)
from tensight.algorithms.rounding import ceil_div
from tensight.algorithms.windows import ImageShape, Window, WindowAxis, as_images
from tensight.array import Array, empty, launch, limits
from tensight.graph import primitive
from tensight.ops.pool.kernels.reduction import PoolKind, all_of, tap_count
from tensight.ops.pool.lower import pooled_with_indices

_MOST_UNROLLED = 9  # windows that may hold one element; with more, a mean takes a pass for each axis


def _most_windows(axis: WindowAxis) -> Any:
    """How many windows an element may be in."""
    return ceil_div(axis.size, axis.stride) if axis.dilation == 1 else axis.size


def _window_of(axis: WindowAxis, position: k.Value, number: Any) -> tuple[k.Value, k.Value]:
    """Candidate `number` among the windows that may hold an element, and whether it does hold it."""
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
def _gather_pool_gradient(
    target: k.Ref, gradient: k.Ref, indices: k.Ref | None, axes: tuple[WindowAxis, ...],
    inner: k.Value | None, divisors: GridDivisors, *, kind: PoolKind, steps: tuple[tuple[int, int], ...],
    unrolled: tuple[int, ...] | None,
) -> None:  # fmt: skip
    """A thread sums the gradients of the windows that hold one input element. It gathers, so it needs no atomics.

    `steps` are each axis's stride and dilation, compiled in. `unrolled` is each axis's `_most_windows`, if the loop
    over them is to be unrolled.
    """
    axes = tuple(axis._replace(stride=a, dilation=b) for axis, (a, b) in zip(axes, steps, strict=True))
    lengths = [axis.length for axis in axes]
    batch, *positions = thread_position(divisors)
    channel = None if inner is None else positions.pop()
    total = k.var(0, k.register_type(gradient.dtype))

    def address(sizes: list[Any], where: Any) -> Any:
        pixel = flat_index(sizes, where, batch)
        return pixel if inner is None else pixel * inner + channel

    counts = unrolled or list(map(_most_windows, axes))
    for number in range(math.prod(counts)) if unrolled else k.loop(0, math.prod(counts)):
        outputs, holds = zip(
            *map(_window_of, axes, positions, unravel_index(number, counts[1:])), strict=True
        )
        at, wanted = address([axis.outputs for axis in axes], outputs), all_of(holds)
        term = gradient.load(at, wanted)
        if indices is None:
            count = math.prod(
                tap_count(kind, *pair).to(total.dtype) for pair in zip(axes, outputs, strict=True)
            )
            term = term / k.where(wanted, count, 1)
        else:
            term = k.where(indices.load(at, wanted) == flat_index(lengths, positions), term, 0)
        total.set(total + term)
    target[address(lengths, positions)] = total


@primitive
def pool_backward(
    operation: str, gradient: Array, indices: Array | None, images: ImageShape, window: Window, kind: PoolKind
) -> Array:
    """The gradient of an input shaped as `images`. For a maximum, `indices` are those of the forward pass."""
    device = gradient.device
    if gradient.size == 0:
        return empty(images.shape, gradient.dtype, device)
    axes = window.over(operation, images.lengths)
    passes = [slice(0, len(axes))]
    if kind != "max" and math.prod(map(_most_windows, axes)) > _MOST_UNROLLED:
        passes = [slice(number, number + 1) for number in range(len(axes))]
    channels = images.channels if images.channels_last else 1
    planes, lengths = images.batch * images.channels // channels, [axis.outputs for axis in axes]
    values = contiguous(gradient)
    for pooled_axes in passes:
        batch = planes * math.prod(lengths[: pooled_axes.start])
        inner = math.prod(lengths[pooled_axes.stop :]) * channels
        shape = (batch, *lengths[pooled_axes], inner)
        lengths[pooled_axes] = images.lengths[pooled_axes]
        dtype = gradient.dtype if pooled_axes is passes[-1] else k.register_type(gradient.dtype)
        target = empty((batch, *lengths[pooled_axes], inner), dtype, device)
        counts = tuple(map(_most_windows, axes[pooled_axes]))
        limits.check_iterations(
            device, math.prod(counts), lambda: f"{operation}: the gradient for kernel_size {window.size}"
        )
        found = None if indices is None else contiguous(indices).restrided(shape)
        for parts in bindable_batches(target, values.restrided(shape), found):
            grid, divisors = thread_grid(device, parts[0].shape if inner > 1 else parts[0].shape[:-1])
            launch(
                _gather_pool_gradient, grid, *parts, axes[pooled_axes], inner if inner > 1 else None,
                divisors, kind=kind, steps=tuple((axis.stride, axis.dilation) for axis in axes[pooled_axes]),
                unrolled=counts if math.prod(counts) <= _MOST_UNROLLED else None,
            )  # fmt: skip
        values = target
    return values.restrided(images.shape)


def pool_gradient(
    operation: str, gradient: Array, x: Array, window: Window, kind: PoolKind, layout: str
) -> Array:
    """The gradient of `x`, given that of its pooled values.

    The maxima are found again here, which spares the forward pass the time and the memory of their indices.
    """
    indices = None
    if kind == "max":
        _, indices = pooled_with_indices(x, window=window, layout=layout, operation=operation)
    images = as_images(operation, x.shape, len(window.size), layout)
    return pool_backward(operation, gradient, indices, images, window, kind)
