"""Rows for `ts.resize` and `ts.grid_sample`."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import tensight as ts
from benchmarks.machine import native_device
from benchmarks.row import CannotRunError, Contest, Contestant, Device, Row, Work, require
from benchmarks.timing import device_wait


class Case(NamedTuple):
    operation: str
    shape: tuple[int, int, int, int]
    """Channels first."""
    size: tuple[int, int]
    mode: str
    antialias: bool = False


def rows(device: Device) -> Iterator[Row]:
    batch = 1 if device.kind == "cpu" else 16
    for case in [
        Case("resize", (batch, 64, 120, 160), (240, 320), "bilinear"),
        Case("resize", (batch, 3, 720, 1280), (1080, 1920), "bicubic"),
        Case("resize", (batch, 3, 1080, 1920), (224, 224), "bilinear", antialias=True),
        Case("grid_sample", (batch, 256, 60, 80), (1, 4096), "bilinear"),
    ]:
        work = Work(0, 4 * (math.prod(case.shape) + math.prod(case.shape[:2] + case.size)))
        name = f"{case.operation} {case.shape} to {case.size}, {'antialiased ' * case.antialias}{case.mode}"
        for layout in ("channels_first", "channels_last"):
            yield Row(f"{name}, {layout.replace('_', ' ')}", partial(_contest, case, layout, device), work)


def _contest(case: Case, layout: str, device: Device) -> Contest:
    try:
        import torch
    except ModuleNotFoundError:
        raise CannotRunError("the reference needs PyTorch") from None
    rng, last, native = np.random.default_rng(0), layout == "channels_last", native_device(device)
    x = rng.random(case.shape, np.float32)
    grid = rng.uniform(-1, 1, (len(x), *case.size, 2)).astype(np.float32)

    def by_torch(x: torch.Tensor, grid: torch.Tensor) -> torch.Tensor:
        if case.operation == "resize":
            result = torch.nn.functional.interpolate(x, case.size, mode=case.mode, antialias=case.antialias)
        else:
            result = torch.nn.functional.grid_sample(x, grid, case.mode, align_corners=False)
        device_wait(str(result.device))()
        return result

    expected = by_torch(torch.from_numpy(x[-1:, -1:]).double(), torch.from_numpy(grid[-1:]).double())

    def check(plane: Any) -> None:
        error = np.abs(np.asarray(plane) - expected[0, 0].numpy()).max()
        require(error < 2e-5, f"the last plane is off by {error:.1e}")

    def peer() -> Contestant:
        form = torch.channels_last if last else torch.contiguous_format
        inputs = torch.from_numpy(x).to(native, memory_format=form), torch.from_numpy(grid).to(native)
        return Contestant(partial(by_torch, *inputs), lambda result: check(result[-1, -1].cpu()))

    source = ts.asarray(np.ascontiguousarray(np.moveaxis(x, 1, -1)) if last else x, device=str(device))
    if case.operation == "resize":
        call = partial(ts.resize, source, case.size, mode=case.mode, antialias=case.antialias, layout=layout)
    else:
        call = partial(
            ts.grid_sample, source, ts.asarray(grid, device=str(device)), mode=case.mode, layout=layout
        )
    ours = Contestant(call, lambda result: check(result[-1, :, :, -1] if last else result[-1, -1]))
    return Contest(ours, {"PyTorch": peer} if native else {})
