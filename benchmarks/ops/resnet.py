"""Rows for ResNet-50 with seeded weights: as plain functions under `ts.compile`, and as `ts.nn` layers."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

import tensight as ts
from benchmarks.machine import native_device
from benchmarks.row import Contest, Contestant, Device, Row, Work, require
from benchmarks.timing import device_wait

_OPERATIONS = 8.2e9  # for an image of 224x224
_EPS = 1e-5


class Normed(NamedTuple):
    """A convolution and its batch norm, whose four vectors have shape (channels, 1, 1)."""

    weight: Any
    mean: Any
    variance: Any
    gain: Any
    bias: Any
    stride: int


class Weights(NamedTuple):
    stem: Normed
    blocks: list[list[Normed]]
    """Three convolutions each, and a fourth where the bypass has one."""
    head: tuple[Any, Any]


@cache
def seeded(width: int = 64, stages: tuple[int, ...] = (3, 4, 6, 3)) -> Weights:
    rng = np.random.default_rng(0)

    def normed(inputs: int, outputs: int, size: int, stride: int = 1) -> Normed:
        weight = rng.standard_normal((outputs, inputs, size, size), np.float32) / (size * inputs**0.5)
        mean, bias = rng.standard_normal((2, outputs, 1, 1), np.float32) / 10
        variance, gain = rng.uniform(0.5, 1.5, (2, outputs, 1, 1)).astype(np.float32)
        return Normed(weight, mean, variance, gain, bias, stride)

    stem, blocks, channels = normed(3, width, 7, 2), [], width
    for stage, count in enumerate(stages):
        for number in range(count):
            inner, stride = width << stage, 2 if stage and not number else 1
            path = [normed(channels, inner, 1), normed(inner, inner, 3, stride), normed(inner, 4 * inner, 1)]
            blocks.append(path if number else [*path, normed(channels, 4 * inner, 1, stride)])
            channels = 4 * inner
    head = rng.standard_normal((1000, channels), np.float32) / 50, rng.standard_normal(1000, np.float32)
    return Weights(stem, blocks, head)


def plain(
    weights: Weights,
    x: Any,
    conv2d: Callable[..., Any] = ts.conv2d,
    max_pool2d: Callable[..., Any] = ts.max_pool2d,
    relu: Callable[[Any], Any] = lambda x: ts.maximum(x, 0),
) -> Any:
    """The network as a user would first write it. Given another library's three functions, it runs on that."""

    def normed(x: Any, layer: Normed) -> Any:
        y = conv2d(x, layer.weight, stride=layer.stride, padding=layer.weight.shape[-1] // 2)
        return (y - layer.mean) / (layer.variance + _EPS) ** 0.5 * layer.gain + layer.bias

    x = max_pool2d(relu(normed(x, weights.stem)), 3, 2, 1)
    for first, second, third, *bypass in weights.blocks:
        y = normed(relu(normed(relu(normed(x, first)), second)), third)
        x = relu(y + (normed(x, *bypass) if bypass else x))
    return x.mean(axis=(2, 3)) @ weights.head[0].T + weights.head[1]


def _layered(weights: Weights) -> Callable[[Any], Any]:
    nn = ts.nn

    def normed(layer: Normed) -> list[Any]:
        convolution = nn.Conv2d(layer.weight, None, layer.stride, layer.weight.shape[-1] // 2)
        return [convolution, nn.BatchNorm2d(*(vector.ravel() for vector in layer[1:5]), eps=_EPS)]

    stem = nn.Sequential(*normed(weights.stem), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    blocks = [
        (
            nn.Sequential(*normed(first), nn.ReLU(), *normed(second), nn.ReLU(), *normed(third)),
            nn.Sequential(normed(*bypass)) if bypass else lambda x: x,
        )
        for first, second, third, *bypass in weights.blocks
    ]
    head = nn.Sequential(nn.GlobalAvgPool(), nn.Dense(*weights.head))
    joined = ts.fuse(lambda a, b: ts.maximum(a + b, 0))

    def network(x: Any) -> Any:
        x = stem(x)
        for path, bypass in blocks:
            x = joined(path(x), bypass(x))
        return head(x)

    return network


def _converted(tree: Any, convert: Callable[[np.ndarray], Any]) -> Any:
    if isinstance(tree, list | tuple):
        return getattr(type(tree), "_make", type(tree))(_converted(each, convert) for each in tree)
    return convert(tree) if isinstance(tree, np.ndarray) else tree


def _on_torch(x: np.ndarray, native: str, dtype: str) -> Callable[[], Any]:
    import torch

    torch.backends.cudnn.allow_tf32 = False
    weights, batch = _converted((seeded(), x), lambda array: torch.from_numpy(array.astype(dtype)).to(native))
    return partial(plain, weights, batch, torch.conv2d, torch.max_pool2d, torch.relu)


def images(batch: int) -> np.ndarray:
    """The first is the same in every batch."""
    return np.random.default_rng(1).standard_normal((batch, 3, 224, 224), np.float32)


def check(dtype: str, found: Any) -> str:
    expected = _on_torch(images(1), "cpu", "float64")().numpy()
    error = np.linalg.norm(np.asarray(found)[:1] - expected) / np.linalg.norm(expected)
    require(error <= (1e-2 if dtype == "float16" else 1e-5), f"relative error {error:.1e}")
    return f"relative error {error:.1e}"


def _contest(is_plain: bool, batch: int, dtype: str, device: Device) -> Contest:
    x, native = images(batch), native_device(device)

    def peer() -> Contestant:
        run = _on_torch(x, native, dtype)
        return Contestant(lambda: (run(), device_wait(native)())[0], lambda found: check(dtype, found.cpu()))

    if is_plain:
        network = partial(plain, _converted(seeded(), lambda array: array.astype(dtype)))
    else:
        network = _layered(seeded())
    ours = partial(ts.compile(network), ts.asarray(x, dtype, device=str(device)))
    return Contest(Contestant(ours, partial(check, dtype)), {"PyTorch": peer} if native else {})


def rows(device: Device) -> Iterator[Row]:
    sizes = [(1, "float32")] + [(32, "float32"), (1, "float16"), (32, "float16")] * (device.kind == "cuda")
    for batch, dtype in sizes:
        for form in ("plain functions", "layers"):
            build = partial(_contest, form != "layers", batch, dtype, device)
            work = Work(batch * _OPERATIONS, 25.6e6 * np.dtype(dtype).itemsize, dtype)
            yield Row(f"ResNet-50 as {form}, batch {batch}, {dtype}", build, work)
