"""Rows for a forward and a backward pass, through PyTorch's autograd and through `ts.grad`, beside PyTorch's own."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

import tensight as ts
from benchmarks.machine import native_device
from benchmarks.row import CannotRunError, Contest, Contestant, Device, Row, Target, require
from benchmarks.timing import device_wait


class _Case(NamedTuple):
    name: str
    shapes: list[tuple[int, ...]]
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    """Takes `torch`, and then the operands."""
    target: Target | None = None
    dtype: str = "float32"
    tolerance: float = 1e-4


def _torch_polar(torch: Any, a: Any) -> Any:
    u, _, vh = torch.linalg.svd(a)
    return u @ vh


def _cases(on_cpu: bool) -> Iterator[_Case]:
    batch = 8 if on_cpu else 32
    for channels, side, stride, groups in ((64, 56, 1, 1), (256, 14, 1, 1), (64, 56, 2, 1), (96, 56, 1, 96)):
        options = {"stride": stride, "padding": 1, "groups": groups}
        yield _Case(
            f"3x3 convolution of {(shape := (batch, channels, side, side))}, stride {stride}, {groups} group(s)",
            [shape, (channels, channels // groups, 3, 3)], partial(ts.conv2d, **options),
            lambda torch, *given, options=options: torch.conv2d(*given, **options),
            None if stride * groups > 1 else Target(1.3, 2) if on_cpu else Target(1.8, 3),
        )  # fmt: skip
    for dtype, target in (("float32", Target(1.5, 3)), ("float16", Target(0.7, 1)))[: 1 if on_cpu else 2]:
        yield _Case(
            f"attention {(shape := (batch // 4, 6, 1370, 64))}, {dtype}", [shape] * 3, ts.attention,
            lambda torch, *qkv: torch.nn.functional.scaled_dot_product_attention(*qkv), None if on_cpu else target,
            dtype, 1e-4 if dtype == "float32" else 1e-2,
        )  # fmt: skip
    yield _Case(
        "u @ vh of the SVD of 50,000 3x3", [(50_000, 3, 3)], lambda a: ts.linalg.polar(a).U, _torch_polar,
        None if on_cpu else Target(30, 100), tolerance=1e-2,
    )  # fmt: skip
    for channels, side in ((3, 256), (64, 64)):
        yield _Case(
            f"grid_sample of {(shape := (batch // 2, channels, side, side))}", [shape, (batch // 2, side, side, 2)],
            ts.grid_sample, lambda torch, *given: torch.nn.functional.grid_sample(*given, align_corners=False),
            Target(0.7, 1.5), tolerance=1e-2,
        )  # fmt: skip
    yield _Case(
        f"resize of {(shape := (batch, 32, 64, 64))} by 2", [shape], partial(ts.resize, size=128),
        lambda torch, x: torch.nn.functional.interpolate(x, 128, mode="bilinear"),
    )  # fmt: skip
    yield _Case(
        f"layer_norm {(shape := (batch * 197, 768))}", [shape, (768,)], ts.layer_norm,
        lambda torch, x, weight: torch.nn.functional.layer_norm(x, (768,), weight),
    )  # fmt: skip
    yield _Case("matmul (64, 64) by (64, 64)", [(64, 64)] * 2, ts.matmul, lambda torch, a, b: a @ b)


def _contest(case: _Case, through_torch: bool, device: Device) -> Contest:
    try:
        torch = import_module("torch")
    except ModuleNotFoundError:
        raise CannotRunError("torch is not installed") from None
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    rng, native = np.random.default_rng(0), native_device(device)
    given = [rng.uniform(-1, 1, shape).astype(case.dtype) for shape in case.shapes]
    tensors = [torch.tensor(x, device=native, requires_grad=True) for x in given]
    seed, wait = torch.randn_like(case.theirs(torch, *tensors)), device_wait(native)

    def by_autograd(function: Callable[..., Any]) -> Any:
        return torch.autograd.grad(function(*tensors), tensors, seed)

    def theirs() -> Any:
        return (by_autograd(partial(case.theirs, torch)), wait())[0]

    def check(found: Any) -> None:
        for ours, expected in zip(found if through_torch else found[1], theirs(), strict=True):
            a, b = (np.asarray(ts.asarray(x), "f8") for x in (ours, expected))
            require(
                (error := np.linalg.norm(a - b) / np.linalg.norm(b)) <= case.tolerance, f"error {error:.1e}"
            )

    arrays = [ts.asarray(x, device=str(device)) for x in (seed.cpu().numpy(), *given)]
    both = ts.value_and_grad(lambda seed, *args: ts.sum(case.ours(*args) * seed), range(1, len(arrays)))
    call = partial(by_autograd, case.ours) if through_torch else partial(both, *arrays)
    return Contest(Contestant(call, check), {"PyTorch": lambda: Contestant(theirs)})


def rows(device: Device) -> Iterator[Row]:
    if device.kind == "webgpu":  # which has no tensors of PyTorch's
        return
    for case in _cases(device.kind == "cpu"):
        for through_torch in (True, False):
            name = f"{case.name}, through {'autograd' if through_torch else 'ts.value_and_grad'}"
            yield Row(name, partial(_contest, case, through_torch, device), target=case.target)
