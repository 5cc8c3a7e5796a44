"""Rows for data and options on which a fast path could be slow: the float32 guard, and `precision("fast")`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import tensight as ts
from benchmarks.machine import native_device
from benchmarks.ops.libraries import tf32
from benchmarks.row import Contest, Contestant, Device, Row, Target, require
from benchmarks.timing import device_wait

_SIDE = 3072


def _normal(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def _with_nan(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    arrays = _normal(*shapes)
    arrays[0].flat[arrays[0].size // 3] = np.nan
    return arrays


def _matrices(kind: str) -> list[np.ndarray]:
    a, b, c, d = _normal(*[(_SIDE, _SIDE)] * 4)
    if kind == "a Gaussian kernel matrix squared":
        points = np.sort(a[0]) * 8
        return [np.exp(-((points[:, None] - points) ** 2) / 2)] * 2
    return {
        "normal entries": lambda: [a, b],
        "triangular": lambda: [np.triu(a), np.triu(b)],
        "one NaN": partial(_with_nan, a.shape, b.shape),
        "entries times exp(3 N(0, 1))": lambda: [a * np.exp(3 * c), b * np.exp(3 * d)],
    }[kind]()


def _contest(
    name: str, make: Callable[[], list[np.ndarray]], options: Any, is_fast: bool, device: Device
) -> Contest:
    import torch

    tensors, wait = [torch.from_numpy(x).cuda() for x in make()], device_wait(native_device(device))
    attention = torch.nn.functional.scaled_dot_product_attention
    peer = partial(attention if name == "attention" else getattr(torch, name), **options)
    expected = peer(*(x.double() for x in tensors))

    def ours() -> Any:
        with ts.precision("fast" if is_fast else "exact"):
            return getattr(ts, name)(*tensors, **options)

    def theirs() -> Any:
        with tf32(is_fast):
            return (peer(*tensors), wait())[0]

    def check(found: Any) -> str:
        require(torch.equal(found.isnan(), expected.isnan()), "NaN in other places")
        error = ((found - expected).nan_to_num().norm() / expected.nan_to_num().norm()).item()
        require(error <= (1e-3 if is_fast or found.itemsize == 2 else 2e-6), f"error {error:.1e}")
        return f"error {error:.1e}"

    return Contest(
        Contestant(ours, check), {"PyTorch" + ", TF32" * is_fast: lambda: Contestant(theirs, check)}
    )


def rows(device: Device) -> Iterator[Row]:
    if device.kind != "cuda":
        return

    def row(label: str, make: Any, target: Target | None, is_fast: bool = False, **options: Any) -> Row:
        contest = partial(_contest, label.split()[0], make, options, is_fast, device)
        return Row(label + ', precision("fast")' * is_fast, contest, target=target)

    for kind, target in {
        "normal entries": None,
        "triangular": Target(2.5, 3.3),
        "one NaN": Target(1.5, 3),
        "entries times exp(3 N(0, 1))": Target(0.8, 1.7),
        "a Gaussian kernel matrix squared": Target(0.8, 1.7),
    }.items():
        yield row(f"matmul {_SIDE}^3, {kind}", partial(_matrices, kind), target)
    square, pointwise = ((32, 128, 56, 56), (128, 128, 3, 3)), ((48, 512, 28, 28), (128, 512, 1, 1))
    yield row(f"conv2d 3x3 of {square[0]}, one NaN", partial(_with_nan, *square), Target(1.5, 3), padding=1)
    yield row(f"conv2d 1x1 of {pointwise[0]} to 128", partial(_normal, *pointwise), Target(1.8, 3))
    yield row("matmul 4096^3", partial(_normal, *[(4096, 4096)] * 2), Target(1.2, 2), True)
    yield row(f"conv2d 3x3 of {square[0]}", partial(_normal, *square), Target(1.2, 2), True, padding=1)
    yield row(f"conv2d 1x1 of {pointwise[0]} to 128", partial(_normal, *pointwise), Target(1.2, 2), True)
    yield row("attention (8, 6, 1370, 64)", partial(_normal, *[(8, 6, 1370, 64)] * 3), None, True)
    long_heads = [(2, 16, 3000, 128)] * 3
    yield row(
        f"attention {long_heads[0]}, float16",
        lambda: [x.astype("f2") for x in _normal(*long_heads)],
        Target(1, 1.2),
    )
