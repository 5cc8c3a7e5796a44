"""What a layer is, and the layers that need no prepared weights."""

import math
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tensight import kernel as k
from tensight.algorithms.epilogue import Epilogue, apply_epilogue
from tensight.algorithms.views import reshaped
from tensight.algorithms.windows import Layout, Padding, PerAxis, as_images, check_window
from tensight.array import Array, asarray
from tensight.nn.constant import Constant, unrecorded
from tensight.ops.elementwise.api import fuse
from tensight.ops.pool import api as pool
from tensight.ops.reduction.normalization import softmax


class Layer:
    """A step of a `Sequential`."""

    def apply(self, x: Array, layout: Layout) -> Array:
        raise NotImplementedError

    def joined(self, following: "Layer") -> "Layer | None":
        """One layer that does the work of this one and the next, if there is such."""
        return None

    def _parameter(self, name: str, given: Any, shape: tuple[int | str, ...]) -> NDArray[Any]:
        """A copy on the host. A word in `shape` stands for any length."""
        with unrecorded():
            host = np.asarray(asarray(given))
        if host.ndim != len(shape) or any(
            type(n) is int and n != m for n, m in zip(shape, host.shape, strict=True)
        ):
            wanted = str(shape).replace("'", "")
            raise ValueError(f"{type(self).__name__}: {name} must have shape {wanted}, not {host.shape}")
        return host.astype(np.float64 if host.dtype == np.float64 else np.float32)


class Activation(Layer):
    name: ClassVar[str]

    def apply(self, x: Array, layout: Layout) -> Array:
        return apply_epilogue(x, Epilogue(activation=self.name), x.dtype)


class ReLU(Activation):
    """The greater of x and 0."""

    name = "relu"


class GELU(Activation):
    """The exact form, with the error function."""

    name = "gelu"


class Sigmoid(Activation):
    """1 / (1 + exp(-x))."""

    name = "sigmoid"


class SiLU(Activation):
    """x times its sigmoid."""

    name = "silu"


class Tanh(Activation):
    """The hyperbolic tangent."""

    name = "tanh"


@fuse
def _scaled(x: Any, scale: Any, shift: Any) -> Any:
    return x * scale + shift


class BatchNorm2d(Layer):
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, with a trained value of each for every channel."""

    def __init__(self, mean: Any, variance: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5):
        mean = self._parameter("mean", mean, ("channels",))
        spread = self._parameter("variance", variance, mean.shape).astype(np.float64) + eps
        if not (spread > 0).all():
            raise ValueError("BatchNorm2d: variance + eps must be positive")
        scale = (1 if weight is None else self._parameter("weight", weight, mean.shape)) / np.sqrt(spread)
        shift = (0 if bias is None else self._parameter("bias", bias, mean.shape)) - mean * scale
        self.scale, self.shift = Constant(scale), Constant(shift)

    def apply(self, x: Array, layout: Layout) -> Array:
        images, channels = as_images("BatchNorm2d", x.shape, 2, layout), len(self.scale.host)
        if images.channels != channels:
            raise ValueError(f"it takes {channels} channels, not {images.channels}")
        shape = (channels,) if images.channels_last else (channels, 1, 1)
        scale, shift = (
            reshaped(c.on(x.device, k.register_type(x.dtype)), shape) for c in (self.scale, self.shift)
        )
        out: Array = _scaled(x, scale, shift).astype(x.dtype)
        return out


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
    """As `max_pool2d`."""

    def apply(self, x: Array, layout: Layout) -> Array:
        size, stride, _, padding, ceil_mode = self.window
        out: Array = pool.max_pool2d(x, size, stride, padding, ceil_mode=ceil_mode, layout=layout)
        return out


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
        out: Array = pool.avg_pool2d(
            x,
            size,
            stride,
            padding,
            ceil_mode=ceil_mode,
            count_include_pad=self.count_include_pad,
            layout=layout,
        )
        return out


class GlobalAvgPool(Layer):
    """The mean of each channel: (batch, channels), or (channels,) for one image."""

    def apply(self, x: Array, layout: Layout) -> Array:
        out: Array = pool.global_avg_pool(x, layout=layout)
        return out


class Flatten(Layer):
    """Each image as a vector. In either layout the order is PyTorch's, channel by channel."""

    def apply(self, x: Array, layout: Layout) -> Array:
        if x.ndim <= 2:
            return x
        images = as_images("Flatten", x.shape, 2, layout)
        size = images.channels * math.prod(images.lengths)
        return reshaped(images.view(x), (images.batch, size) if images.batched else (size,))


class Softmax(Layer):
    """Over the channels of images, or along vectors."""

    def apply(self, x: Array, layout: Layout) -> Array:
        out: Array = softmax(x, -3 if x.ndim > 2 and layout == "channels_first" else -1)
        return out
