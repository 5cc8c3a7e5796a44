"""The layers."""

import math
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from tensight import kernel as k
from tensight.algorithms.windows import Layout, Padding, PerAxis, as_images, check_window, per_axis
from tensight.array import Array, asarray
from tensight.array.typing import ArrayLike
from tensight.nn.base import Layer
from tensight.ops.conv.api import conv2d
from tensight.ops.elementwise.api import gelu, maximum, sigmoid, silu, tanh
from tensight.ops.matmul.api import matmul
from tensight.ops.pool import api as pool
from tensight.ops.reduction.normalization import softmax
from tensight.transforms.fuse import fuse


def _in_dtype_of(parameter: NDArray[Any] | None, x: Array) -> Any:
    return None if parameter is None else asarray(parameter, x.dtype)


class Conv2d(Layer):
    """A convolution with fixed weights.

    Args:
        weight: (outputs, channels / groups, height, width), in either layout.
        bias: (outputs,).
        stride, padding, dilation, groups: As in `conv2d`.

    >>> ts.nn.Conv2d(np.ones((8, 3, 3, 3)), stride=2)(np.ones((3, 9, 9), np.float32)).shape
    (8, 4, 4)
    """

    def __init__(
        self,
        weight: ArrayLike,
        bias: ArrayLike | None = None,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
    ) -> None:
        self._weight = self._parameter("weight", weight, ("outputs", "channels", "height", "width"))
        outputs = len(self._weight)
        self._bias = None if bias is None else self._parameter("bias", bias, (outputs,))
        self._window = check_window("Conv2d", 2, self._weight.shape[2:], stride, padding, dilation)
        (self._groups,) = per_axis("Conv2d", "groups", groups, 1)
        if outputs % self._groups:
            raise ValueError(f"Conv2d: groups must divide the {outputs} outputs, not {groups}")

    def apply(self, x: Array, layout: Layout) -> Array:
        found = as_images("Conv2d", x.shape, 2, layout).channels
        channels = self._weight.shape[1] * self._groups
        if found != channels:
            raise ValueError(f"it takes {channels} channels, not {found} ({layout})")
        _, stride, dilation, padding, _ = self._window
        return conv2d(
            x, _in_dtype_of(self._weight, x), _in_dtype_of(self._bias, x),
            stride=stride, padding=padding, dilation=dilation, groups=self._groups, layout=layout,
        )  # fmt: skip


class Dense(Layer):
    """A fully connected layer: `x @ weight.T + bias`.

    Args:
        weight: (outputs, inputs).
        bias: (outputs,).

    >>> ts.nn.Dense([[1, 1], [1, -1]], [0, 10])(np.float32([3, 2]))
    array([ 5., 11.], dtype=float32)
    """

    def __init__(self, weight: ArrayLike, bias: ArrayLike | None = None) -> None:
        self._weight = self._parameter("weight", weight, ("outputs", "inputs"))
        self._bias = None if bias is None else self._parameter("bias", bias, (len(self._weight),))

    def apply(self, x: Array, layout: Layout = "channels_last") -> Array:
        if x.shape[-1:] != self._weight.shape[1:]:
            raise ValueError(f"it takes vectors of length {self._weight.shape[1]}")
        return matmul(x, _in_dtype_of(self._weight, x).T, bias=_in_dtype_of(self._bias, x))


class ReLU(Layer):
    """The greater of x and 0."""

    def apply(self, x: Array, layout: Layout) -> Array:
        return maximum(x, 0)


class GELU(Layer):
    """The exact form, with the error function."""

    def apply(self, x: Array, layout: Layout) -> Array:
        return gelu(x)


class Sigmoid(Layer):
    """1 / (1 + exp(-x))."""

    def apply(self, x: Array, layout: Layout) -> Array:
        return sigmoid(x)


class SiLU(Layer):
    """x times its sigmoid."""

    def apply(self, x: Array, layout: Layout) -> Array:
        return silu(x)


class Tanh(Layer):
    """The hyperbolic tangent."""

    def apply(self, x: Array, layout: Layout) -> Array:
        return tanh(x)


@fuse
def _scale_and_shift(x: Any, scale: Any, shift: Any) -> Any:
    return (x * scale + shift).astype(x.dtype)


class BatchNorm2d(Layer):
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, with a trained value of each for every channel.

    Args:
        mean, variance: (channels,): the running statistics from training.
        weight, bias: (channels,). Without them, 1 and 0.
        eps: Added to the variance.
    """

    def __init__(
        self,
        mean: ArrayLike,
        variance: ArrayLike,
        weight: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        eps: float = 1e-5,
    ) -> None:
        mean = self._parameter("mean", mean, ("channels",))
        padded_variance = self._parameter("variance", variance, mean.shape).astype(np.float64) + eps
        if not (padded_variance > 0).all():
            raise ValueError("BatchNorm2d: variance + eps must be positive")
        scale = (1 if weight is None else self._parameter("weight", weight, mean.shape)) / np.sqrt(
            padded_variance
        )
        shift = (0 if bias is None else self._parameter("bias", bias, mean.shape)) - mean * scale
        self.scale, self.shift = scale, shift

    def apply(self, x: Array, layout: Layout) -> Array:
        images, channels = as_images("BatchNorm2d", x.shape, 2, layout), len(self.scale)
        if images.channels != channels:
            raise ValueError(f"it takes {channels} channels, not {images.channels}")
        shape = (channels,) if images.channels_last else (channels, 1, 1)
        scale, shift = (asarray(c.reshape(shape), k.register_type(x.dtype)) for c in (self.scale, self.shift))
        return cast(Array, _scale_and_shift(x, scale, shift))


class _Pool2d(Layer):
    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        *,
        ceil_mode: bool = False,
    ) -> None:
        stride = kernel_size if stride is None else stride
        self.window = check_window(type(self).__name__, 2, kernel_size, stride, padding, 1, ceil_mode)


class MaxPool2d(_Pool2d):
    """The maximum of each window, as in `max_pool2d`. The stride defaults to the window's size."""

    def apply(self, x: Array, layout: Layout) -> Array:
        size, stride, _, padding, ceil_mode = self.window
        return pool.max_pool2d(x, size, stride, padding, ceil_mode=ceil_mode, layout=layout)


class AvgPool2d(_Pool2d):
    """As `avg_pool2d`, but padding counts as zeros by default, as it does in the networks that PyTorch trains."""

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        *,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode=ceil_mode)
        self.count_include_pad = count_include_pad

    def apply(self, x: Array, layout: Layout) -> Array:
        size, stride, _, padding, ceil_mode = self.window
        return pool.avg_pool2d(
            x,
            size,
            stride,
            padding,
            ceil_mode=ceil_mode,
            count_include_pad=self.count_include_pad,
            layout=layout,
        )


class GlobalAvgPool(Layer):
    """The mean of each channel: (batch, channels), or (channels,) for one image."""

    def apply(self, x: Array, layout: Layout) -> Array:
        return pool.global_avg_pool(x, layout=layout)


class Flatten(Layer):
    """Each image as a vector. In either layout the order is PyTorch's, channel by channel."""

    def apply(self, x: Array, layout: Layout) -> Array:
        if x.ndim <= 2:
            return x
        images = as_images("Flatten", x.shape, 2, layout)
        size = images.channels * math.prod(images.lengths)
        return cast(Array, images.view(x).reshape((images.batch, size) if images.batched else (size,)))


class Softmax(Layer):
    """Over the channels of images, or along vectors."""

    def apply(self, x: Array, layout: Layout) -> Array:
        return softmax(x, -3 if x.ndim > 2 and layout == "channels_first" else -1)
