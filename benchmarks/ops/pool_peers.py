"""Pooling by other libraries. Each takes a channels-first array, and a check for its result's last plane."""

from collections.abc import Callable
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks.limits import cuda_copy
from benchmarks.row import Contestant
from benchmarks.timing import BURST, device_wait, repeated

if TYPE_CHECKING:
    from benchmarks.ops.pool import Pooling

Check = Callable[[Any], None]


def _torch(
    pooling: "Pooling", x: np.ndarray, device: str, check: Check, compiled: bool = False
) -> Contestant:
    import torch

    tensor, wait = torch.from_numpy(x).to(device), device_wait(device)
    function = getattr(torch.nn.functional, f"{pooling.kind}_pool{pooling.dimensions}d")
    options = {"count_include_pad": False} if pooling.kind == "avg" else {}
    size, stride, padding = pooling.size, pooling.stride, pooling.padding

    def eager(tensor: torch.Tensor) -> torch.Tensor:
        return function(tensor, size, stride, padding, **options)

    pool = torch.compile(eager, fullgraph=True, dynamic=False) if compiled else eager

    def call() -> torch.Tensor:
        result = pool(tensor)
        wait()
        return result

    return Contestant(call, lambda result: check(result[-1, -1].cpu().numpy()))


def _jax(pooling: "Pooling", x: np.ndarray, device: str, check: Check) -> Contestant:
    import jax

    last = pooling.layout == "channels_last"

    def along(spatial: Any, other: Any) -> list[Any]:
        axes = [spatial] * pooling.dimensions
        return [other, *axes, other] if last else [other, other, *axes]

    window = (along(pooling.size, 1), along(pooling.stride, 1), along((pooling.padding,) * 2, (0, 0)))

    @jax.jit
    def pool(x: jax.Array, counts: jax.Array) -> jax.Array:
        if pooling.kind == "max":
            return jax.lax.reduce_window(x, -np.inf, jax.lax.max, *window)
        return jax.lax.reduce_window(x, 0.0, jax.lax.add, *window) / counts

    taps = [
        np.convolve(np.ones(side), np.ones(pooling.size), "same")[:: pooling.stride] for side in x.shape[2:]
    ]
    counts = reduce(np.multiply.outer, taps).astype(x.dtype)[None, None]
    platform, _, index = device.partition(":")
    resident = jax.device_put(
        list(map(pooling.arranged, (x, counts))), jax.devices(platform)[int(index or 0)]
    )
    return Contestant(
        lambda: pool(*resident).block_until_ready(),
        lambda result: check(result[-1, ..., -1] if last else result[-1, -1]),
    )


def _onnx_runtime(pooling: "Pooling", x: np.ndarray, device: str, check: Check) -> Contestant:
    """Always channels first, the only layout that ONNX has."""
    from benchmarks.ops import onnx_runtime

    count = pooling.dimensions
    call = partial(
        onnx_runtime.run, "MaxPool" if pooling.kind == "max" else "AveragePool", np.ascontiguousarray(x),
        kernel_shape=(pooling.size,) * count, strides=(pooling.stride,) * count, pads=(pooling.padding,) * 2 * count,
    )  # fmt: skip
    return Contestant(call, lambda result: check(result[-1, -1]))


def _opencv(pooling: "Pooling", x: np.ndarray, device: str, check: Check) -> Contestant:
    """The maximum of one plane at stride 1, which is a dilation."""
    import cv2

    return Contestant(partial(cv2.dilate, x[0, 0], np.ones((pooling.size,) * 2, np.uint8)), check)


def _copy(pooling: "Pooling", x: np.ndarray, device: str, check: Check) -> Contestant:
    """A CUDA copy that moves as many bytes as the pooling must."""
    copies, wait = repeated(cuda_copy(int(pooling.work.bytes)), BURST), device_wait(device)
    return Contestant(lambda: (copies(), wait()))


PEERS = {
    "PyTorch": _torch,
    "torch.compile": partial(_torch, compiled=True),
    "JAX": _jax,
    "ONNX Runtime": _onnx_runtime,
    "OpenCV": _opencv,
    "CUDA copy": _copy,
}
