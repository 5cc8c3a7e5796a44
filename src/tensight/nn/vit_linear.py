"""A transformer's dense layer, by the faster kernel for its device."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensight.array import Array
from tensight.nn.constant import Constant, unrecorded
from tensight.nn.convolution import Conv2d
from tensight.nn.layers import GELU, Layer
from tensight.ops.matmul import matmul


class Linear:
    """`x @ weight.T + bias`, then GELU if asked for, plus a residual."""

    def __init__(self, weight: NDArray[np.float32], bias: NDArray[np.float32], gelu: bool = False) -> None:
        self._weight, self._bias, self._gelu = Constant(weight), Constant(bias), gelu

    @cached_property
    def _convolution(self) -> Layer:
        with unrecorded():
            layer = Conv2d(self._weight.host[..., None, None], self._bias.host)
        return (layer.joined(GELU()) if self._gelu else None) or layer

    def __call__(self, x: Array, residual: Array | None = None) -> Any:
        if x.device.kind != "cpu":
            weight, bias = self._weight.like(x), self._bias.like(x)
            return matmul(
                x, weight.T, bias=bias, activation="gelu" if self._gelu else None, residual=residual
            )
        # BLAS would pack the weights on every call, and its idle threads would spin against ours.
        out = self._convolution.apply(x.reshape(1, -1, x.shape[-1]), "channels_last").reshape(
            *x.shape[:-1], -1
        )
        return out if residual is None else out + residual
