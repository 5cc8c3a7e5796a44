"""Maximum and average pooling."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

from tensight.algorithms.windows import Layout, Padding, PerAxis, Window, as_images, check_window
from tensight.array import operands
from tensight.graph import operation
from tensight.ops.gradients import needs_gradient, with_gradient
from tensight.ops.pool.kernels.any_backward import global_gradient, pool_gradient
from tensight.ops.pool.kernels.reduction import Kind
from tensight.ops.pool.lower import global_mean, pooled, pooled_with_indices

# Checking the arguments takes longer than launching the kernel.
_remembered_window = lru_cache(256, typed=True)(check_window)


def _window(operation: str, dimensions: int, size: PerAxis, stride: PerAxis | None, *others: Any) -> Window:
    arguments: tuple[Any, ...] = (operation, dimensions, size, size if stride is None else stride, *others)
    try:
        return _remembered_window(*arguments)
    except TypeError:  # a list has no hash
        return check_window(*arguments)


def _pool(operation: str, x: Any, window: Window, kind: Kind, layout: str, with_indices: bool = False) -> Any:
    if needs_gradient(x):

        def backward(gradient: Any, inputs: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
            arrays, restore = operands(operation, gradient, *inputs)
            return [restore(pool_gradient(operation, arrays[0], arrays[1], window, kind, layout))]

        return with_gradient(lambda x: _pool(operation, x, window, kind, layout, with_indices), backward, x)
    (array,), restore = operands(operation, x)
    if with_indices:
        return tuple(
            map(restore, pooled_with_indices(array, window=window, layout=layout, operation=operation))
        )
    return restore(pooled(array, window=window, kind=kind, layout=layout, operation=operation))


@operation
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


@operation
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


@operation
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


@operation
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


@operation
def global_avg_pool(
    x: Any, *, dimensions: int = 2, keepdims: bool = False, layout: Layout = "channels_first"
) -> Any:
    """The mean of each channel over a whole image, or with `dimensions=3` over a whole volume.

    The result has shape (batch, channels), or (channels,). `keepdims` keeps the pooled axes, with size 1.

    >>> import numpy as np
    >>> global_avg_pool(np.arange(8.0).reshape(2, 2, 2)).tolist()
    [1.5, 5.5]
    """
    if dimensions not in (1, 2, 3):
        raise ValueError(f"global_avg_pool: dimensions must be 1, 2 or 3, not {dimensions!r}")
    if needs_gradient(x):

        def backward(gradient: Any, inputs: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
            (each, like), restore = operands("global_avg_pool", gradient, *inputs)
            return [
                restore(global_gradient(each, as_images("global_avg_pool", like.shape, dimensions, layout)))
            ]

        forward = partial(global_avg_pool, dimensions=dimensions, keepdims=keepdims, layout=layout)
        return with_gradient(forward, backward, x)
    (array,), restore = operands("global_avg_pool", x)
    return restore(global_mean(array, dimensions, bool(keepdims), layout))
