"""The dense layer, whose weights are prepared once for the fastest product that a device has."""

import copy
from functools import cached_property
from typing import Any

from tensight.algorithms.copy import contiguous
from tensight.algorithms.epilogue import Epilogue
from tensight.algorithms.split_float import Planes
from tensight.algorithms.views import reshaped
from tensight.algorithms.windows import Layout
from tensight.array import Array
from tensight.backends import Device
from tensight.nn.constant import Constant, prepared
from tensight.nn.convolution import Conv2d
from tensight.nn.layers import Activation, Layer
from tensight.ops.matmul.api import product
from tensight.ops.matmul.kernels import cuda_split
from tensight.ops.matmul.problem import Product
from tensight.ops.shape.views import broadcast_to

_MANY_VECTORS = 16


class Dense(Layer):
    """`x @ weight.T + bias`, for a weight of shape (outputs, inputs)."""

    def __init__(self, weight: Any, bias: Any = None) -> None:
        self._weight = Constant(self._parameter("weight", weight, ("outputs", "inputs")))
        outputs = len(self._weight.host)
        self._bias = None if bias is None else Constant(self._parameter("bias", bias, (outputs,)))
        self._activation: Activation | None = None
        self._split: dict[Device, Planes] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle prepares for itself."""
        return {name: value for name, value in vars(self).items() if name != "_convolution"} | {"_split": {}}

    def joined(self, following: Layer) -> "Dense | None":
        if self._activation or not isinstance(following, Activation):
            return None
        both = copy.copy(self)
        both._activation = following
        return both

    def apply(self, x: Array, layout: Layout) -> Array:
        return self.multiply(x)

    def multiply(self, x: Array, residual: Array | None = None) -> Array:
        """The layer's result, plus a residual that broadcasts to it."""
        outputs, inputs = self._weight.host.shape
        if x.shape[-1:] != (inputs,):
            raise ValueError(f"it takes vectors of length {inputs}")
        shape = (*x.shape[:-1], outputs)
        if x.device.kind == "cpu" and x.size >= _MANY_VECTORS * inputs > 0:
            # A product would pack the weights on every call.
            out = reshaped(
                self._convolution.apply(reshaped(x, (1, x.size // inputs, inputs)), "channels_last"), shape
            )
            return out if residual is None else out + residual
        weight, bias = self._weight.like(x), None if self._bias is None else self._bias.like(x)
        activation, form = self._activation.name if self._activation else None, Product(x, weight, 0, 1)
        if cuda_split.kept_wins(form):
            epilogue = Epilogue(
                bias, None if residual is None else contiguous(broadcast_to(residual, shape)), activation
            )
            planes = prepared(self._split, weight.device, weight.device, lambda: cuda_split.to_keep(weight))
            return cuda_split.multiply(form, epilogue, planes)
        return product(x, weight.T, bias, residual, activation)

    @cached_property
    def _convolution(self) -> Layer:
        layer = Conv2d(self._weight.host[..., None, None], None if self._bias is None else self._bias.host)
        return (layer.joined(self._activation) if self._activation else None) or layer
