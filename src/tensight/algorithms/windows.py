"""Sliding windows in any number of dimensions: their arguments, their padding and how many of them fit.

Pooling and convolution share these rules. They are PyTorch's, with TensorFlow's and ONNX's `"same"`.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from tensight import symbolic
from tensight.algorithms.rounding import ceil_div
from tensight.array import Array

Layout: TypeAlias = Literal["channels_first", "channels_last"]
PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = Literal["valid", "same"] | int | Sequence[int | Sequence[int]]

_SPATIAL_NAMES = ("depth", "height", "width")


class WindowAxis(NamedTuple):
    """The windows along one axis. Tap t of window i is element `i * stride - before + t * dilation`."""

    length: int
    size: int
    stride: int
    dilation: int
    before: int
    after: int
    """With `before`, the padding asked for. With `ceil_mode`, the last window may reach beyond it."""
    outputs: int

    @property
    def extent(self) -> int:
        """The elements from a window's first tap to its last."""
        return (self.size - 1) * self.dilation + 1

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the last element."""
        return symbolic.max(0, (self.outputs - 1) * self.stride - self.before + self.extent - self.length)


class Window(NamedTuple):
    """A window's checked arguments, one for each spatial axis, before the input's shape is known. Hashable."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...] | Literal["same"]
    ceil_mode: bool = False

    def over(self, operation: str, lengths: Sequence[int]) -> tuple[WindowAxis, ...]:
        """The windows along spatial axes of these lengths. `operation` is the name that errors open with."""
        axes = tuple(self._axis(number, length) for number, length in enumerate(lengths))
        if any(axis.outputs < 1 or axis.length < 1 for axis in axes):
            raise ValueError(
                f"{operation}: a window of size {self.size} with dilation {self.dilation} and padding "
                f"{self.padding!r} leaves no output on an input of spatial shape {tuple(lengths)}"
            )
        return axes

    def _axis(self, number: int, length: int) -> WindowAxis:
        size, stride, dilation = self.size[number], self.stride[number], self.dilation[number]
        extent = (size - 1) * dilation + 1
        if self.padding == "same":
            outputs = ceil_div(length, stride)
            total = symbolic.max(0, (outputs - 1) * stride + extent - length)
            return WindowAxis(length, size, stride, dilation, total // 2, total - total // 2, outputs)
        before, after = self.padding[number]
        slack = before + length + after - extent
        outputs = (slack + (stride - 1 if self.ceil_mode else 0)) // stride + 1
        if self.ceil_mode and (outputs - 1) * stride >= before + length:
            outputs -= 1  # a window must start before the input ends
        return WindowAxis(length, size, stride, dilation, before, after, outputs)


class ImageShape(NamedTuple):
    """An array's shape, read as a batch of images or volumes."""

    batch: int
    """1 where the array has no batch axis."""
    channels: int
    lengths: tuple[int, ...]
    """The sizes of the spatial axes."""
    channels_last: bool
    batched: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """The array's shape. `_replace(channels=..., lengths=...).shape` is that of a result."""
        image = (*self.lengths, self.channels) if self.channels_last else (self.channels, *self.lengths)
        return (self.batch, *image) if self.batched else image

    def view(self, x: Array) -> Array:
        """`x`, an array of this shape, as (batch, channels, *lengths) whatever its layout."""
        batch, *image = x.strides if self.batched else (0, *x.strides)
        strides = (batch, image[-1], *image[:-1]) if self.channels_last else (batch, *image)
        return x.restrided((self.batch, self.channels, *self.lengths), strides)


def as_images(operation: str, shape: Sequence[int], dimensions: int, layout: str) -> ImageShape:
    """Read `shape` as images with `dimensions` spatial axes, with or without a batch axis."""
    if layout not in ("channels_first", "channels_last"):
        raise ValueError(f'{operation}: layout must be "channels_first" or "channels_last", not {layout!r}')
    last, batched = layout == "channels_last", len(shape) == dimensions + 2
    if not batched and len(shape) != dimensions + 1:
        spatial = ", ".join(_SPATIAL_NAMES[-dimensions:])
        image = f"{spatial}, channels" if last else f"channels, {spatial}"
        raise ValueError(f"{operation}: x must have shape ({image}) or (batch, {image}), not {tuple(shape)}")
    batch, *sizes = shape if batched else (1, *shape)
    channels = sizes.pop(-1 if last else 0)
    return ImageShape(batch, channels, tuple(sizes), last, batched)


def plane_as_image(operation: str, x: Array, layout: str) -> Array:
    """A plain (height, width) plane as an image of one channel, in this layout. Other arrays stay as they are."""
    if x.ndim != 2:
        return x
    return x[..., None] if as_images(operation, (1, 1, 1), 2, layout).channels_last else x[None]


def per_axis(operation: str, name: str, given: Any, count: int, *, least: int = 1) -> tuple[int, ...]:
    """Check an argument that is one integer or `count` of them, and return it as a tuple of `count`."""
    try:
        numbers = tuple(map(symbolic.index, given if _is_sequence(given) else [given] * count))
    except TypeError:
        raise TypeError(f"{operation}: {name} must be an integer or {count} of them, not {given!r}") from None
    if len(numbers) != count:
        raise ValueError(f"{operation}: {name} must be an integer or {count} of them, not {given!r}")
    if min(numbers) < least:
        raise ValueError(f"{operation}: {name} must be at least {least}, not {given!r}")
    return numbers


def check_window(
    operation: str,
    dimensions: int,
    size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Window:
    """Check a caller's arguments, and return them as a `Window`."""
    return Window(
        per_axis(operation, "kernel_size", size, dimensions),
        per_axis(operation, "stride", stride, dimensions),
        per_axis(operation, "dilation", dilation, dimensions),
        _check_padding(operation, padding, dimensions),
        bool(ceil_mode),
    )


def _is_sequence(given: Any) -> bool:
    return isinstance(given, tuple | list) or getattr(given, "ndim", 0) > 0


def _check_padding(
    operation: str, padding: Any, dimensions: int
) -> tuple[tuple[int, int], ...] | Literal["same"]:
    if isinstance(padding, str):
        if padding not in ("valid", "same"):
            raise ValueError(f'{operation}: padding must be "valid", "same" or integers, not {padding!r}')
        return "same" if padding == "same" else ((0, 0),) * dimensions
    if not _is_sequence(padding):
        padding = [padding] * dimensions
    if len(padding) != dimensions:
        raise ValueError(
            f"{operation}: padding must have an integer or a (before, after) pair for each of {dimensions} "
            f"axes, not {padding!r}"
        )
    pairs = [per_axis(operation, "padding", sides, 2, least=0) for sides in padding]
    return tuple((before, after) for before, after in pairs)
