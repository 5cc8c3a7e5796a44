"""The convolution layer, which absorbs the batch norm, activation and pooling that follow it."""

import copy
from collections.abc import Sequence
from typing import Any

from tensight import kernel as k
from tensight.algorithms.windows import Images, Layout, Padding, PerAxis, as_images, check_window, per_axis
from tensight.array import Array, from_host
from tensight.backends import Device
from tensight.kernel import DType
from tensight.nn.constant import prepared
from tensight.nn.layers import Activation, BatchNorm2d, Layer, MaxPool2d, ReLU
from tensight.ops.conv import ConvEpilogue, Convolution, Filters, Method, choose, convolve, pack, result_of

_HALVING = check_window("MaxPool2d", 2, 2, 2)


class Conv2d(Layer):
    """As `conv2d`, for a weight of shape (outputs, channels / groups, height, width)."""

    def __init__(
        self,
        weight: Any,
        bias: Any = None,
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
        self._epilogue = ConvEpilogue()
        self._packed: dict[tuple[Device, DType, Method], Filters] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_packed": {}}  # a copy or a pickle packs for itself

    def joined(self, following: Layer) -> Layer | None:
        both, (activation, pools) = copy.copy(self), self._epilogue
        if isinstance(following, BatchNorm2d) and not (activation or pools):
            scale, shift = following.scale.host, following.shift.host
            if len(scale) != len(self._weight):
                return None
            both._weight = self._weight * scale[:, None, None, None]
            both._bias = shift if self._bias is None else shift + self._bias * scale
        # A ReLU gives the same before a maximum as after it.
        elif isinstance(following, ReLU if pools else Activation) and not activation:
            both._epilogue = ConvEpilogue(following.name, pools)
        elif isinstance(following, MaxPool2d) and following.window == _HALVING and not pools:
            both._epilogue = ConvEpilogue(activation, True)
        else:
            return None
        return both

    def apply(self, x: Array, layout: Layout) -> Array:
        return apply_all([self], x, layout)

    def result(self, shape: tuple[int, ...], layout: Layout) -> tuple[int, ...]:
        """The shape that it gives for this one, which it checks."""
        images, (outputs, channels) = as_images("Conv2d", shape, 2, layout), self._weight.shape[:2]
        if images.channels != channels * self._groups:
            raise ValueError(f"it takes {channels * self._groups} channels, not {images.channels} ({layout})")
        axes = self._window.over("Conv2d", images.lengths)
        if self._epilogue.pool:
            _HALVING.over("MaxPool2d", [axis.outputs for axis in axes])
        return result_of(images, self._window, outputs, self._epilogue).shape

    def planned(self, like: Array, images: Images, following: Method | None) -> Convolution:
        """For images with the device and dtype of `like`."""
        sizes = len(self._weight), self._groups
        method = choose(
            like.device, like.dtype, images, self._window, *sizes, self._epilogue, following, is_kept=True
        )
        return Convolution(
            self._filters(like.device.physical, like.dtype, method), self._window, self._epilogue
        )

    def _filters(self, device: Device, dtype: DType, method: Method) -> Filters:
        def packed() -> Filters:
            bias = (
                None if self._bias is None else from_host(self._bias.astype(k.register_type(dtype)), device)
            )
            return pack(from_host(self._weight.astype(dtype), device), bias, method, dtype, self._groups)

        return prepared(self._packed, (device, dtype, method), device, packed)


def apply_all(layers: Sequence[Conv2d], x: Array, layout: Layout) -> Array:
    """Layers in a row, which on tensor cores is faster than one at a time."""
    shapes = [x.shape]
    for layer in layers:
        shapes.append(layer.result(shapes[-1], layout))
    plans: list[Convolution] = []
    for layer, shape in zip(reversed(layers), reversed(shapes[:-1]), strict=True):
        following = plans[0].filters.method if plans else None
        plans.insert(0, layer.planned(x, as_images("Conv2d", shape, 2, layout), following))
    return convolve(x, layout, *plans)
