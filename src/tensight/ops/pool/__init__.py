"""Maximum and average pooling."""

from typing import Any

from tensight.array import operands
from tensight.ops.pool.plan import pool
from tensight.ops.pool.reduction import Kind
from tensight.ops.windows import Layout, Padding, PerAxis, Window, as_images, check_window

__all__ = ["avg_pool2d", "avg_pool3d", "global_avg_pool", "max_pool2d", "max_pool3d", "pool"]


def _window(operation: str, dimensions: int, size: PerAxis, stride: PerAxis | None, *others: Any) -> Window:
    return check_window(operation, dimensions, size, size if stride is None else stride, *others)


def _pool(operation: str, x: Any, window: Window, kind: Kind, layout: str, with_indices: bool = False) -> Any:
    (array,), restore = operands(operation, x)
    values, indices = pool(operation, array, window, kind, layout, with_indices)
    return restore(values) if indices is None else (restore(values), restore(indices))


def max_pool2d(
    x: Any,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    layout: Layout = "channels_first",
) -> Any:
    """The greatest element of each window, or NaN if it holds one. Padding is never the greatest.

    Args:
        x: Floats or integers of shape (channels, height, width), with or without a batch axis before.
        kernel_size: The window's side, or its (height, width). So are `stride` and `dilation` given.
        stride: The step from one window to the next. By default, `kernel_size`.
        padding: An integer; an integer or a (before, after) pair for each axis; "valid" for none; or "same"
            for ceil(size / stride) outputs, with an odd element of padding at the end.
        dilation: The step between the elements of a window.
        ceil_mode: Keep a last window that reaches past the padding, if it starts inside `x`.
        return_indices: Also return `row * width + column` of each maximum as int32, the lowest of any ties.
        layout: "channels_last" for a shape that ends in (height, width, channels). The result follows it.

    >>> import numpy as np
    >>> max_pool2d(np.arange(8).reshape(1, 2, 4), 2).tolist()
    [[[5, 7]]]
    """
    window = _window("max_pool2d", 2, kernel_size, stride, padding, dilation, ceil_mode)
    return _pool("max_pool2d", x, window, "max", layout, return_indices)


def max_pool3d(
    x: Any,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    layout: Layout = "channels_first",
) -> Any:
    """`max_pool2d` over (depth, height, width).

    >>> import numpy as np
    >>> max_pool3d(np.arange(16).reshape(1, 2, 2, 4), 2).tolist()
    [[[[13, 15]]]]
    """
    window = _window("max_pool3d", 3, kernel_size, stride, padding, dilation, ceil_mode)
    return _pool("max_pool3d", x, window, "max", layout, return_indices)


def avg_pool2d(
    x: Any,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    layout: Layout = "channels_first",
) -> Any:
    """The mean of each window of floats. The arguments are those of `max_pool2d`.

    Unlike PyTorch's, it leaves padding out of the mean by default. `count_include_pad` counts it as zeros.

    >>> import numpy as np
    >>> avg_pool2d(np.array([[[1.0, 2.0, 6.0]]]), (1, 3), 1, "same").tolist()
    [[[1.5, 3.0, 4.0]]]
    """
    window = _window("avg_pool2d", 2, kernel_size, stride, padding, dilation, ceil_mode)
    return _pool("avg_pool2d", x, window, "padded_mean" if count_include_pad else "mean", layout)


def avg_pool3d(
    x: Any,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    layout: Layout = "channels_first",
) -> Any:
    """`avg_pool2d` over (depth, height, width). It too leaves padding out of the mean by default.

    >>> import numpy as np
    >>> avg_pool3d(np.arange(8.0).reshape(1, 2, 2, 2), 2).tolist()
    [[[[3.5]]]]
    """
    window = _window("avg_pool3d", 3, kernel_size, stride, padding, dilation, ceil_mode)
    return _pool("avg_pool3d", x, window, "padded_mean" if count_include_pad else "mean", layout)


def global_avg_pool(x: Any) -> Any: ...
