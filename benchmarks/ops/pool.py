"""Rows for pooling."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import tensight as ts
from benchmarks.machine import native_device
from benchmarks.row import Contest, Contestant, Device, Row, Target, Work, require
from benchmarks.timing import BURST, repeated


class Pooling(NamedTuple):
    """A square or cubic window, padded by half its side."""

    kind: str
    shape: tuple[int, ...]
    """Channels first."""
    size: int
    stride: int
    dtype: str = "float32"
    layout: str = "channels_first"

    def __str__(self) -> str:
        text = f"{self.kind} pool {self.shape} k{self.size} s{self.stride}"
        text += "" if self.dtype == "float32" else f", {self.dtype}"
        return f"{text}, {self.layout.replace('_', ' ')}"

    @property
    def dimensions(self) -> int:
        return len(self.shape) - 2

    @property
    def padding(self) -> int:
        return self.size // 2

    @property
    def work(self) -> Work:
        outputs = math.prod(self.shape[:2]) * math.prod(-(-side // self.stride) for side in self.shape[2:])
        return Work(0, (math.prod(self.shape) + outputs) * np.dtype(self.dtype).itemsize)

    def arranged(self, x: np.ndarray) -> np.ndarray:
        """A channels-first array in this layout."""
        return np.ascontiguousarray(np.moveaxis(x, 1, -1)) if self.layout == "channels_last" else x


class Case(NamedTuple):
    pooling: Pooling
    target: Target | None
    peers: tuple[str, ...]
    """The strongest for this work, besides eager PyTorch."""


GPU_CASES = [
    Case(Pooling("max", (64, 64, 112, 112), 3, 2), Target(0.95, 1.2), ("torch.compile",)),
    Case(Pooling("max", (64, 64, 112, 112), 3, 2, "float16"), Target(1.2, 2), ("torch.compile",)),
    Case(Pooling("max", (16, 1, 1080, 1920), 9, 1), Target(3, 6), ("JAX",)),
    Case(Pooling("max", (64, 512, 40, 40), 13, 1, "float16"), Target(5, 15), ("JAX",)),
    Case(Pooling("avg", (64, 256, 56, 56), 3, 1), Target(1, 1.6), ("torch.compile",)),
    Case(Pooling("max", (4, 64, 32, 112, 112), 3, 2), Target(0.95, 1.3), ("JAX",)),
    Case(Pooling("avg", (4, 64, 32, 112, 112), 3, 1), Target(2, 3), ("JAX",)),
    Case(Pooling("max", (23, 48, 135, 241), 5, 2), None, ("JAX",)),
    Case(Pooling("avg", (3, 40, 19, 67, 93), 3, 2), None, ("JAX",)),
]
CPU_CASES = [
    Case(Pooling("max", (8, 64, 112, 112), 3, 2), Target(1.5, 3), ("ONNX Runtime",)),
    Case(Pooling("max", (1, 1, 1080, 1920), 9, 1), Target(0.9, 2), ("OpenCV",)),
    Case(Pooling("max", (2, 32, 32, 64, 64), 3, 2), Target(1.2, 2), ("ONNX Runtime",)),
    Case(Pooling("avg", (2, 32, 32, 64, 64), 3, 2), Target(4, 12), ()),
    Case(Pooling("max", (3, 48, 135, 241), 5, 2), None, ("ONNX Runtime",)),
    Case(Pooling("avg", (3, 40, 19, 67, 93), 3, 2), None, ()),
]


def rows(device: Device) -> Iterator[Row]:
    for case in CPU_CASES if device.kind == "cpu" else GPU_CASES:
        if device.kind == "webgpu":
            # WebGPU is held to the speed of a native copy, where windows are small.
            small = case.pooling.size <= 3
            case = Case(
                case.pooling,
                Target(0.5, 0.85) if small and case.target else None,
                ("CUDA copy",) if small else (),
            )
        for layout in ["channels_first", "channels_last"][: case.pooling.shape[1]]:
            pooling = case.pooling._replace(layout=layout)
            calls = BURST if device.kind == "webgpu" else 1
            name, work = str(pooling) + f", {calls} calls" * (calls > 1), Work(0, calls * pooling.work.bytes)
            yield Row(name, partial(_contest, pooling, case.peers, device, calls), work, case.target)


def _draw(pooling: Pooling) -> np.ndarray:
    """Channels first in shape, and in the row's layout in memory. Shifted copies are quicker to make."""
    image = np.random.default_rng(0).standard_normal((1, *pooling.shape[1:]), np.float32)
    image = pooling.arranged(image.astype(pooling.dtype))
    x = np.concatenate([np.roll(image, 7 * number) for number in range(pooling.shape[0])])
    return np.moveaxis(x, -1, 1) if pooling.layout == "channels_last" else x


def _reference(pooling: Pooling, x: np.ndarray) -> np.ndarray:
    """In float64, with NaN for padding."""
    x, reduce = x.astype(np.float64), np.nanmax if pooling.kind == "max" else np.nanmean
    for axis in range(x.ndim):
        padding = [(pooling.padding * (axis == other),) * 2 for other in range(x.ndim)]
        padded = np.pad(x, padding, constant_values=np.nan).swapaxes(0, axis)
        taps = [padded[tap : tap + x.shape[axis] : pooling.stride] for tap in range(pooling.size)]
        x = reduce(taps, axis=0).swapaxes(0, axis)
    return x


def _contest(pooling: Pooling, names: tuple[str, ...], device: Device, calls: int) -> Contest:
    from benchmarks.ops import pool_peers

    x, native = _draw(pooling), native_device(device)
    expected = _reference(pooling, x[-1, -1])

    def check(plane: Any) -> None:
        error = np.abs(np.asarray(plane) - expected).max()
        require(error <= (0 if pooling.kind == "max" else 1e-6), f"the last plane is off by {error:.1e}")

    def check_ours(result: ts.Array) -> None:
        whole = [slice(None)] * pooling.dimensions
        check(result[(-1, *whole, -1)] if pooling.layout == "channels_last" else result[-1, -1])

    peers: dict[str, Callable[[], Contestant]] = {}
    if native:
        for name in names if device.kind == "webgpu" else ("PyTorch", *names):
            peers[name] = partial(pool_peers.PEERS[name], pooling, x, native, check)
    function = getattr(ts, f"{pooling.kind}_pool{pooling.dimensions}d")
    source = ts.asarray(pooling.arranged(x), device=str(device))
    ours = partial(function, source, pooling.size, pooling.stride, pooling.padding, layout=pooling.layout)
    return Contest(Contestant(repeated(ours, calls), check_ours), peers)
