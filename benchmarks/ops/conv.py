"""Rows for `ts.conv2d`: filters over one image, and network layers. A layer's time includes packing its weights."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

import tensight as ts
from benchmarks.machine import native_device
from benchmarks.ops.libraries import Case, Check, case_rows
from benchmarks.row import Contest, Contestant, Device, Row, Target, Work, require
from benchmarks.timing import device_wait

_TOLERANCES = {"float32": 2e-6, "float16": 1e-3}


def _checker(groups: int, x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None = None) -> Check:
    """Compares the first, middle and last rows of the last image with float64. All are channels first."""
    x, weight = x.reshape(-1, *(1, *x.shape)[-3:])[-1], weight.reshape((1, 1, *weight.shape)[-4:])
    size, rows = weight.shape[-1], [0, x.shape[1] // 2, x.shape[1] - 1]
    padded = np.pad(x, [(0, 0), *[(size // 2, size // 2)] * 2])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (1, 2))[:, rows]
    grouped = (array.reshape(groups, -1, *array.shape[1:]).astype(np.float64) for array in (windows, weight))
    expected = np.einsum("gcyxij,gocij->goyx", *grouped, optimize=True).reshape(len(weight), len(rows), -1)
    if bias is not None:
        expected = np.maximum(expected + bias[:, None, None], 0)

    def check(found: np.ndarray) -> str:
        sample = found.reshape(-1, *(1, *found.shape)[-3:])[-1][:, rows]
        error = np.linalg.norm(sample - expected) / np.linalg.norm(expected)
        require(error <= _TOLERANCES[x.dtype.name], f"relative error {error:.1e}")
        return f"relative error {error:.1e}"

    return check


def _filter(side: int, size: int, target: Target | None, device: Device) -> Iterator[Row]:
    def with_torch(torch: Any, x: Any, weight: Any) -> Any:
        return torch.conv2d(x[None, None], weight[None, None], padding=size // 2)

    def with_cupy(cupy: Any, x: Any, weight: Any) -> Any:
        return import_module("cupyx.scipy.ndimage").correlate(x, weight, mode="constant")

    def with_opencv(cv2: Any, x: np.ndarray, weight: np.ndarray) -> Any:
        return cv2.filter2D(x, -1, weight, borderType=cv2.BORDER_CONSTANT)

    case = Case(
        f"filter {side}x{side}, {size}x{size}",
        ((side, side), (size, size)),
        "float32",
        partial(ts.conv2d, padding="same"),
        {"PyTorch": with_torch} | ({"OpenCV": with_opencv} if device.kind == "cpu" else {"CuPy": with_cupy}),
        partial(_checker, 1),
        Work(2 * (side * size) ** 2, 8 * side**2),
        target,
    )
    return case_rows(case, device)


@dataclass(frozen=True)
class Layer:
    """A 3x3 convolution with a bias and a ReLU."""

    shape: tuple[int, int, int, int]
    outputs: int
    dtype: str = "float32"
    groups: int = 1
    target: Target | None = None

    def draw(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        shapes = self.shape, (self.outputs, self.shape[1] // self.groups, 3, 3), (self.outputs,)
        return [(rng.random(shape, np.float32) - 0.5).astype(self.dtype, copy=False) for shape in shapes]

    def row(self, layout: str, device: Device) -> Row:
        batch, channels, height, width = self.shape
        pixels, kind = batch * height * width, "3x3" if self.groups == 1 else "depthwise 3x3"
        name = f"{kind}, {channels} to {self.outputs}, {batch}x{height}x{width}, {self.dtype}, {layout}"
        size = np.dtype(self.dtype).itemsize * pixels * (channels + self.outputs)
        work = Work(18 * pixels * channels * self.outputs / self.groups, size, self.dtype)
        return Row(name, partial(self._contest, layout, device), work, self.target)

    def _contest(self, layout: str, device: Device) -> Contest:
        x, weight, bias = arrays = self.draw()
        check, last, native = _checker(self.groups, *arrays), layout == "channels_last", native_device(device)
        inputs = [
            ts.asarray(a, device=str(device)) for a in (x.transpose(0, 2, 3, 1) if last else x, weight, bias)
        ]
        options = {"padding": 1, "groups": self.groups, "activation": "relu", "layout": layout}
        ours = Contestant(
            partial(ts.conv2d, *map(ts.ascontiguousarray, inputs), **options),
            lambda out: check(np.asarray(out).transpose(0, 3, 1, 2) if last else np.asarray(out)),
        )
        # Whatever our layout, each peer may use its best.
        peers: dict[str, Callable[[], Contestant]] = {}
        if native:
            peers["PyTorch"] = partial(self._torch, arrays, check, native, "contiguous_format")
            peers["PyTorch, channels last"] = partial(self._torch, arrays, check, native, "channels_last")
        if native == "cpu":
            peers["ONNX Runtime"] = partial(self._onnx_runtime, arrays, check)
        return Contest(ours, peers)

    def _torch(self, arrays: list[np.ndarray], check: Check, native: str, form: str) -> Contestant:
        import torch

        torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
        x, weight, bias = (torch.from_numpy(array).to(native) for array in arrays)
        x, weight = (tensor.contiguous(memory_format=getattr(torch, form)) for tensor in (x, weight))

        def call() -> Any:
            out = torch.conv2d(x, weight, bias, padding=1, groups=self.groups).relu_()
            device_wait(native)()
            return out

        return Contestant(call, lambda out: check(out.cpu().numpy()))

    def _onnx_runtime(self, arrays: list[np.ndarray], check: Check) -> Contestant:
        from benchmarks.ops.onnx_runtime import chain

        steps = [("Conv", arrays[1:], {"pads": [1] * 4, "group": self.groups}), ("Relu", (), {})]
        return Contestant(partial(chain(self.shape, steps), arrays[0]), check)


def rows(device: Device) -> Iterator[Row]:
    if device.kind == "cpu":
        targets, side = (None, None), 2048
        layers = [
            Layer((1, 64, 240, 320), 64, target=Target(2, 3)),
            Layer((1, 128, 60, 80), 256),
            Layer((2, 48, 101, 135), 80),
            Layer((1, 1, 480, 640), 64),
            Layer((4, 128, 56, 56), 128, groups=128),
        ]
    else:
        targets, side = (Target(4, 7), Target(5, 11)) if device.kind == "cuda" else (None, None), 4096
        layers = [Layer((1, 64, 600, 800), 64), Layer((1, 128, 300, 400), 128), Layer((1, 1, 600, 800), 64)]
        layers += [replace(layer, dtype="float16") for layer in layers if device.kind == "cuda"]
        layers += [Layer((32, 256, 14, 14), 256), Layer((32, 128, 56, 56), 128, groups=128)]
    for length in (side, side - 3):
        for size, target in zip((5, 15), targets, strict=True):
            yield from _filter(length, size, target if length == side else None, device)
    for layer in layers:
        for layout in ("channels_first", "channels_last"):
            yield layer.row(layout, device)
