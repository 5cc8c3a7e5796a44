"""Rows for `ts.linalg.svd` and `ts.linalg.inv`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import tensight as ts
from benchmarks.machine import native_device
from benchmarks.row import Contest, Contestant, Device, Row, Target, require
from benchmarks.timing import device_wait

_CHECKED = 64  # matrices of a batch


class Case(NamedTuple):
    operation: str
    shape: tuple[int, ...]
    dtype: str
    target: Target | None = None

    def __str__(self) -> str:
        *count, height, width = self.shape
        return f"{self.operation} {''.join(f'{n} x ' for n in count)}{height}x{width}, {self.dtype}"


CASES = {
    "cuda": [
        Case("svd", (100_000, 3, 3), "float32", Target(100, 500)),
        Case("svd", (20_000, 9, 9), "float64", Target(20, 75)),
        Case("svd", (4096, 32, 32), "float32", Target(3, 6)),
        Case("svd", (256, 64, 64), "float32", Target(100, 500)),
        Case("svd", (200_000, 64), "float32", Target(0.95, 5)),
        Case("svd", (2048, 2048), "float32", Target(0.95, 2)),
        Case("inv", (1_000_000, 4, 4), "float32", Target(3, 8)),
        Case("inv", (100_000, 8, 8), "float64", Target(2, 6)),
        Case("inv", (10_000, 32, 32), "float32", Target(0.9, 3)),
        Case("inv", (4096, 4096), "float64", Target(0.9, 1)),
    ],
    "webgpu": [
        Case("svd", (100_000, 3, 3), "float32", Target(20, 100)),
        Case("svd", (4096, 32, 32), "float32"),
        Case("inv", (1_000_000, 4, 4), "float32"),
    ],
    "cpu": [
        Case("svd", (100_000, 3, 3), "float32", Target(30, 120)),
        Case("svd", (20_000, 9, 9), "float32", Target(5, 15)),
        Case("svd", (1024, 32, 32), "float32"),
        Case("inv", (100_000, 4, 4), "float32", Target(4, 15)),
        Case("inv", (2000, 32, 32), "float32"),
    ],
}


def rows(device: Device) -> Iterator[Row]:
    for case in CASES[device.kind]:
        yield Row(str(case), partial(_contest, case, device), target=case.target)


def _sample(x: Any, ndim: int) -> np.ndarray:
    """Some matrices of any library's array, as float64 on the host."""
    x = x[:: max(1, len(x) // _CHECKED)] if ndim == 3 else x
    fetch = getattr(x, "cpu", None) or getattr(x, "get", None)
    return np.asarray(fetch() if fetch else x, np.float64)


def _check(case: Case, a: np.ndarray, found: Any) -> str:
    """Errors are in the Frobenius norm, and in units of the dtype's epsilon."""
    a, size, norm = _sample(a, a.ndim), a.shape[-1], partial(np.linalg.norm, axis=(-2, -1))
    if case.operation == "inv":
        x = _sample(found, a.ndim)
        errors = {"residual": norm(a @ x - np.eye(size)) / (norm(a) * norm(x))}
    else:
        u, values, vt = (_sample(part, a.ndim) for part in found)
        losses = [norm(np.swapaxes(q, -1, -2) @ q - np.eye(size)) / np.sqrt(size) for q in (u, vt)]
        errors = {"residual": norm(u * values[..., None, :] @ vt - a) / norm(a), "orthogonality": losses}
    worst = {name: np.max(error) / np.finfo(case.dtype).eps for name, error in errors.items()}
    remark = ", ".join(f"{name} {error:.2g} eps" for name, error in worst.items())
    require(all(error < 10 + 2 * np.sqrt(size) for error in worst.values()), remark)
    return remark


def _contest(case: Case, device: Device) -> Contest:
    a = np.random.default_rng(0).standard_normal(case.shape, case.dtype)
    native, check = native_device(device), partial(_check, case, a)

    def bound(linalg: Any, x: Any) -> Callable[[], Any]:
        return (
            partial(linalg.svd, x, full_matrices=False) if case.operation == "svd" else partial(linalg.inv, x)
        )

    def waited(call: Callable[[], Any], wait: Callable[[], object]) -> Contestant:
        return Contestant(lambda: (call(), wait())[0], check)

    def with_torch() -> Contestant:
        import torch

        call = bound(torch.linalg, torch.from_numpy(a).to(native))
        return waited(call, device_wait(native))

    def with_cupy() -> Contestant:
        import cupy

        return waited(bound(cupy.linalg, cupy.asarray(a)), device_wait(native))

    def with_jax() -> Contestant:
        import jax

        def call() -> Any:
            with jax.enable_x64():
                return jax.block_until_ready(invert(placed))

        with jax.enable_x64():
            invert, placed = jax.jit(jax.numpy.linalg.inv), jax.device_put(a, jax.devices("cuda")[0])
        return Contestant(call, check)

    def with_opencv() -> Contestant:
        import cv2

        def stacked(found: list[Any]) -> tuple[np.ndarray, ...]:
            values, u, vt = map(np.array, zip(*found, strict=True))
            return u, values[..., 0], vt

        return Contestant(lambda: [cv2.SVDecomp(item) for item in a], lambda found: check(stacked(found)))

    peers: dict[str, Callable[[], Contestant]] = {"PyTorch": with_torch} if native else {}
    if native == "cpu":
        peers["NumPy"] = lambda: Contestant(bound(np.linalg, a), check)
        if case.operation == "svd":
            peers["OpenCV"] = with_opencv
    elif native:
        # CuPy's SVD loops over the matrices of a batch once they are past 32 x 32, as PyTorch's does, but slower.
        if case.operation == "inv" or a.shape[-1] <= 32:
            peers["CuPy"] = with_cupy
        if case.operation == "inv":
            peers["JAX"] = with_jax
    return Contest(Contestant(bound(ts.linalg, ts.asarray(a, device=str(device))), check), peers)
