"""Rows for `ts.nn.Sequential`: SuperPoint's encoder and descriptor head, with seeded weights."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

import tensight as ts
from benchmarks.machine import native_device
from benchmarks.row import Contest, Contestant, Device, Row, Target, Work, require
from benchmarks.timing import device_wait


class Stage(NamedTuple):
    channels: int
    outputs: int
    size: int = 3
    relu: bool = True
    pool: bool = False


ENCODER = (
    Stage(1, 64), Stage(64, 64, pool=True), Stage(64, 64), Stage(64, 64, pool=True),
    Stage(64, 128), Stage(128, 128, pool=True), Stage(128, 128), Stage(128, 128),
)  # fmt: skip
WITH_HEAD = (*ENCODER, Stage(128, 256), Stage(256, 256, 1, relu=False))
_REACH = 64  # more pixels than an output sees to each side


@cache
def _weights(stage: Stage, number: int) -> tuple[np.ndarray, np.ndarray]:
    rng, shape = np.random.default_rng(number), (stage.outputs, stage.channels, stage.size, stage.size)
    spread = (2 / (stage.channels * stage.size**2)) ** 0.5
    return rng.standard_normal(shape, np.float32) * spread, rng.standard_normal(shape[0], np.float32) / 10


def _ours(stages: tuple[Stage, ...], layout: Any) -> ts.nn.Sequential:
    layers: list[Any] = []
    for number, stage in enumerate(stages):
        layers.append(ts.nn.Conv2d(*_weights(stage, number), padding=stage.size // 2))
        layers += [ts.nn.ReLU()] * stage.relu + [ts.nn.MaxPool2d(2)] * stage.pool
    return ts.nn.Sequential(layers, layout=layout)


def _checker(stages: tuple[Stage, ...], x: np.ndarray) -> Callable[[np.ndarray], str]:
    """Compares the top left corner with NumPy in float64."""
    y = x[0, :, : 2 * _REACH, : 2 * _REACH].astype(np.float64)
    for number, stage in enumerate(stages):
        (weight, bias), half = _weights(stage, number), (stage.size // 2,) * 2
        padded = np.pad(y, [(0, 0), half, half])
        windows = np.lib.stride_tricks.sliding_window_view(padded, weight.shape[2:], (1, 2))
        y = np.tensordot(weight, windows, ((1, 2, 3), (0, 3, 4))) + bias[:, None, None]
        y = np.maximum(y, 0) if stage.relu else y
        y = y.reshape(len(y), -1, 2, y.shape[2] // 2, 2).max((2, 4)) if stage.pool else y
    side = y.shape[1] // 2
    expected = y[:, :side, :side]

    def check(found: np.ndarray) -> str:
        error = np.linalg.norm(found[0, :, :side, :side] - expected) / np.linalg.norm(expected)
        require(error <= (5e-3 if x.dtype == np.float16 else 1e-5), f"relative error {error:.1e}")
        return f"relative error {error:.1e}"

    return check


def _torch(
    stages: tuple[Stage, ...], x: np.ndarray, check: Any, native: str, form: str, compiled: bool = False
) -> Contestant:
    import torch

    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True

    def moved(array: np.ndarray) -> Any:
        tensor = torch.from_numpy(array.astype(x.dtype)).to(native)
        return tensor.to(memory_format=getattr(torch, form)) if array.ndim == 4 else tensor

    image, weights = moved(x), [tuple(map(moved, _weights(stage, n))) for n, stage in enumerate(stages)]

    def network(y: Any) -> Any:
        for stage, (weight, bias) in zip(stages, weights, strict=True):
            y = torch.conv2d(y, weight, bias, padding=stage.size // 2)
            y = y.relu_() if stage.relu else y
            y = torch.max_pool2d(y, 2) if stage.pool else y
        return y

    run = torch.compile(network, dynamic=False) if compiled else network

    def call() -> Any:
        out = run(image)
        device_wait(native)()
        return out

    return Contestant(call, lambda out: check(out.cpu().numpy()))


def _onnx_runtime(stages: tuple[Stage, ...], x: np.ndarray, check: Any) -> Contestant:

    from benchmarks.ops.onnx_runtime import chain

    nodes: list[tuple[str, tuple[np.ndarray, ...], dict[str, Any]]] = []
    for number, stage in enumerate(stages):
        nodes.append(("Conv", _weights(stage, number), {"pads": [stage.size // 2] * 4}))
        nodes += [("Relu", (), {})] * stage.relu
        nodes += [("MaxPool", (), {"kernel_shape": [2, 2], "strides": [2, 2]})] * stage.pool
    return Contestant(partial(chain(x.shape, nodes), x), check)


def _contest(
    stages: tuple[Stage, ...], shape: tuple[int, ...], layout: str, dtype: str, device: Device
) -> Contest:
    x, last = np.random.default_rng(0).random(shape, np.float32).astype(dtype), layout == "channels_last"
    check, native = _checker(stages, x), native_device(device)
    image = ts.ascontiguousarray(ts.asarray(x.transpose(0, 2, 3, 1) if last else x, device=str(device)))
    ours = Contestant(
        partial(_ours(stages, layout), image),
        lambda out: check(np.asarray(out).transpose(0, 3, 1, 2) if last else np.asarray(out)),
    )
    peers: dict[str, Callable[[], Contestant]] = {}
    if native:
        peers["PyTorch"] = partial(_torch, stages, x, check, native, "contiguous_format")
        peers["PyTorch, channels last"] = partial(_torch, stages, x, check, native, "channels_last")
    if device.kind == "cuda":
        peers["torch.compile"] = partial(_torch, stages, x, check, native, "contiguous_format", True)
        peers["torch.compile, channels last"] = partial(
            _torch, stages, x, check, native, "channels_last", True
        )
    if native == "cpu":
        peers["ONNX Runtime"] = partial(_onnx_runtime, stages, x, check)
    return Contest(ours, peers)


def _row(
    stages: tuple[Stage, ...],
    size: tuple[int, int, int],
    layout: str,
    target: Any,
    device: Device,
    dtype: str = "float32",
) -> Row:
    (batch, height, width), operations = size, 0
    for stage in stages:
        operations += 2 * batch * height * width * stage.channels * stage.outputs * stage.size**2
        height, width = height >> stage.pool, width >> stage.pool
    part = "encoder" if stages == ENCODER else "encoder and descriptor head"
    name = f"SuperPoint {part}, {'x'.join(map(str, size))}, {layout}"
    name += "" if dtype == "float32" else f", {dtype}"
    build = partial(_contest, stages, (batch, 1, *size[1:]), layout, dtype, device)
    return Row(name, build, Work(operations, np.dtype(dtype).itemsize * int(np.prod(size)), dtype), target)


def rows(device: Device) -> Iterator[Row]:
    if device.kind == "cpu":
        stages, size, target = ENCODER, (1, 480, 640), Target(2, 3.5)
    else:
        stages, size = WITH_HEAD, (1, 1200, 1600)
        target = Target(3, 6) if device.kind == "cuda" else Target(0.35, 1)
    for layout in ("channels_first", "channels_last"):
        yield _row(stages, size, layout, target, device)
        if device.kind == "cuda":
            yield _row(stages, size, layout, Target(1, 2), device, "float16")
    yield _row(stages, (2, 301, 413), "channels_first", None, device)
