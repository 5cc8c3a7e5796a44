"""The public functions of maximum and average pooling."""

from typing import Any, Literal, overload

from tensight.algorithms.windows import Layout, Padding, PerAxis, Window, check_window, plane_as_image
from tensight.array import Array, operands
from tensight.array.typing import ArrayT, HostData
from tensight.graph import operation
from tensight.ops.pool.kernels.reduction import PoolKind
from tensight.ops.pool.lower import global_mean, pooled, pooled_with_indices


def _window(operation: str, dimensions: int, size: PerAxis, stride: PerAxis | None, *others: Any) -> Window:
    return check_window(operation, dimensions, size, size if stride is None else stride, *others)


def _pool(
    operation: str, x: Any, window: Window, kind: PoolKind, layout: str, with_indices: bool = False
) -> Any:
    (array,), restore = operands(operation, x)
    images = plane_as_image(operation, array, layout) if len(window.size) == 2 else array

    def finished(result: Array) -> Any:
        return restore(
            result if images is array else result[..., 0] if layout == "channels_last" else result[0]
        )

    if with_indices:
        return tuple(
            map(finished, pooled_with_indices(images, window=window, layout=layout, operation=operation))
        )
    return finished(pooled(images, window=window, kind=kind, layout=layout, operation=operation))


@overload
def max_pool2d(
    x: ArrayT | HostData, kernel_size: PerAxis, stride: PerAxis | None = ..., padding: Padding = ..., *,
    dilation: PerAxis = ..., ceil_mode: bool = ..., return_indices: Literal[False] = ...,
    layout: Layout = ...,
) -> ArrayT: ...  # fmt: skip
@overload
def max_pool2d(
    x: ArrayT | HostData, kernel_size: PerAxis, stride: PerAxis | None = ..., padding: Padding = ..., *,
    dilation: PerAxis = ..., ceil_mode: bool = ..., return_indices: Literal[True], layout: Layout = ...,
) -> tuple[ArrayT, ArrayT]: ...  # fmt: skip
@overload
def max_pool2d(
    x: ArrayT | HostData, kernel_size: PerAxis, stride: PerAxis | None = ..., padding: Padding = ..., *,
    dilation: PerAxis = ..., ceil_mode: bool = ..., return_indices: bool, layout: Layout = ...,
) -> ArrayT | tuple[ArrayT, ArrayT]: ...  # fmt: skip


@operation(image_axes=2)
def max_pool2d(
    x: ArrayT | HostData,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    layout: Layout = "channels_first",
) -> ArrayT | tuple[ArrayT, ArrayT]:
    """The greatest element of each window, or NaN if it holds one. Padding is never the greatest.

    Args:
        x: Floats or integers of shape (channels, height, width), with or without a batch axis before. Or a plain
            (height, width) image.
        kernel_size: The window's side, or its (height, width). `stride` and `dilation` take the same forms.
        stride: The step from one window to the next. By default, `kernel_size`.
        padding: An integer; an integer or a (before, after) pair for each axis; "valid" for none; or "same"
            for ceil(size / stride) outputs, with an odd element of padding at the end.
        dilation: The step between the elements of a window.
        ceil_mode: Keep a last window that reaches past the padding, if it starts inside `x`.
        return_indices: Also return `row * width + column` of each maximum, the lowest of any ties.
        layout: "channels_last" for a shape that ends in (height, width, channels).

    Returns:
        The maxima, with the dtype and the layout of `x`. With `return_indices`, a tuple of those and their
        indices, which are int32, or int64 past 2^31 positions.

    >>> ts.max_pool2d(np.arange(8).reshape(1, 2, 4), 2).tolist()
    [[[5, 7]]]
    >>> values, indices = ts.max_pool2d(np.array([[[3, 9, 4, 1]]]), (1, 2), return_indices=True)
    >>> values.tolist(), indices.tolist()
    ([[[9, 4]]], [[[1, 2]]])
    """
    window = _window("max_pool2d", 2, kernel_size, stride, padding, dilation, ceil_mode)
    result: ArrayT | tuple[ArrayT, ArrayT] = _pool("max_pool2d", x, window, "max", layout, return_indices)
    return result


@overload
def max_pool3d(
    x: ArrayT | HostData, kernel_size: PerAxis, stride: PerAxis | None = ..., padding: Padding = ..., *,
    dilation: PerAxis = ..., ceil_mode: bool = ..., return_indices: Literal[False] = ...,
    layout: Layout = ...,
) -> ArrayT: ...  # fmt: skip
@overload
def max_pool3d(
    x: ArrayT | HostData, kernel_size: PerAxis, stride: PerAxis | None = ..., padding: Padding = ..., *,
    dilation: PerAxis = ..., ceil_mode: bool = ..., return_indices: Literal[True], layout: Layout = ...,
) -> tuple[ArrayT, ArrayT]: ...  # fmt: skip
@overload
def max_pool3d(
    x: ArrayT | HostData, kernel_size: PerAxis, stride: PerAxis | None = ..., padding: Padding = ..., *,
    dilation: PerAxis = ..., ceil_mode: bool = ..., return_indices: bool, layout: Layout = ...,
) -> ArrayT | tuple[ArrayT, ArrayT]: ...  # fmt: skip


@operation(image_axes=3)
def max_pool3d(
    x: ArrayT | HostData,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    layout: Layout = "channels_first",
) -> ArrayT | tuple[ArrayT, ArrayT]:
    """The greatest element of each window of a volume: `max_pool2d` over (depth, height, width).

    Args:
        x: Floats or integers of shape (channels, depth, height, width), with or without a batch axis before.
        kernel_size: The window's side, or its (depth, height, width). `stride` and `dilation` take the same forms.
        stride, padding, dilation, ceil_mode: As for `max_pool2d`. The stride is `kernel_size` by default.
        return_indices: Also return each maximum's row-major position in its volume, the lowest of any ties.
        layout: "channels_last" for a shape that ends in (depth, height, width, channels).

    Returns:
        The maxima, with the dtype and the layout of `x`. With `return_indices`, a tuple of those and their
        indices, which are int32, or int64 past 2^31 positions.

    >>> ts.max_pool3d(np.arange(16).reshape(1, 2, 2, 4), 2).tolist()
    [[[[13, 15]]]]
    """
    window = _window("max_pool3d", 3, kernel_size, stride, padding, dilation, ceil_mode)
    result: ArrayT | tuple[ArrayT, ArrayT] = _pool("max_pool3d", x, window, "max", layout, return_indices)
    return result


@operation(image_axes=2)
def avg_pool2d(
    x: ArrayT | HostData,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    layout: Layout = "channels_first",
) -> ArrayT:
    """The mean of each window. Unlike PyTorch's, it leaves padding out of the mean by default.

    Args:
        x: Floats of shape (channels, height, width), with or without a batch axis before. Or a plain
            (height, width) image.
        kernel_size: The window's side, or its (height, width). `stride` and `dilation` take the same forms.
        stride, padding, dilation, ceil_mode: As for `max_pool2d`. The stride is `kernel_size` by default.
        count_include_pad: Count padding in the mean, as zeros.
        layout: "channels_last" for a shape that ends in (height, width, channels).

    Returns:
        The means, with the dtype and the layout of `x`. Half precision is summed in float32.

    >>> ts.avg_pool2d(np.array([[[1.0, 2.0, 6.0]]]), (1, 3), 1, "same").tolist()
    [[[1.5, 3.0, 4.0]]]
    """
    window = _window("avg_pool2d", 2, kernel_size, stride, padding, dilation, ceil_mode)
    result: ArrayT = _pool("avg_pool2d", x, window, "padded_mean" if count_include_pad else "mean", layout)
    return result


@operation(image_axes=3)
def avg_pool3d(
    x: ArrayT | HostData,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    layout: Layout = "channels_first",
) -> ArrayT:
    """The mean of each window of a volume. Unlike PyTorch's, it leaves padding out of the mean by default.

    Args:
        x: Floats of shape (channels, depth, height, width), with or without a batch axis before.
        kernel_size: The window's side, or its (depth, height, width). `stride` and `dilation` take the same forms.
        stride, padding, dilation, ceil_mode: As for `max_pool2d`. The stride is `kernel_size` by default.
        count_include_pad: Count padding in the mean, as zeros.
        layout: "channels_last" for a shape that ends in (depth, height, width, channels).

    Returns:
        The means, with the dtype and the layout of `x`. Half precision is summed in float32.

    >>> ts.avg_pool3d(np.arange(8.0).reshape(1, 2, 2, 2), 2).tolist()
    [[[[3.5]]]]
    """
    window = _window("avg_pool3d", 3, kernel_size, stride, padding, dilation, ceil_mode)
    result: ArrayT = _pool("avg_pool3d", x, window, "padded_mean" if count_include_pad else "mean", layout)
    return result


@operation
def global_avg_pool(
    x: ArrayT | HostData, *, dimensions: int = 2, keepdims: bool = False, layout: Layout = "channels_first"
) -> ArrayT:
    """The mean of each channel over a whole image or volume.

    Args:
        x: Floats of shape (channels, *spatial), with or without a batch axis before.
        dimensions: The number of spatial axes: 1, 2 or 3.
        keepdims: Keep the spatial axes, with size 1.
        layout: "channels_last" for a shape that ends in (*spatial, channels).

    Returns:
        The means, of shape (batch, channels) or (channels,), in the dtype of `x`.

    >>> ts.global_avg_pool(np.arange(8.0).reshape(2, 2, 2)).tolist()
    [1.5, 5.5]
    """
    if dimensions not in (1, 2, 3):
        raise ValueError(f"global_avg_pool: dimensions must be 1, 2 or 3, not {dimensions!r}")
    (array,), restore = operands("global_avg_pool", x)
    result: ArrayT = restore(global_mean(array, dimensions, bool(keepdims), layout))
    return result
