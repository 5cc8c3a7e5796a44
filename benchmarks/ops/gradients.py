"""Rows for a forward and a backward pass, through PyTorch's autograd and through `ts.grad`, beside PyTorch's own.

Each is timed on one shape, and with a size that is new at every call.
"""

import math
import random
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import product
from typing import Any, NamedTuple

import numpy as np

import tensight as ts
from benchmarks.machine import native_device
from benchmarks.row import CannotRunError, Contest, Contestant, Device, Row, Target, require
from benchmarks.timing import device_wait, seconds_of_each

_WARM_SIZES, _TIMED_SIZES = 70, 50
_MOST_SECONDS = 2  # for the warm sizes, and again for the timed ones


class _Case(NamedTuple):
    name: str
    shapes: list[tuple[int, ...]]
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    """Takes `torch`, and then the operands."""
    varying: dict[int, tuple[int, ...]]
    """For some operands, the axes whose lengths change. They all change alike."""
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
            lambda torch, *given, options=options: torch.conv2d(*given, **options), {0: (2, 3)},
            None if stride * groups > 1 else Target(1.3, 2) if on_cpu else Target(1.8, 3),
        )  # fmt: skip
    for dtype, target in (("float32", Target(1.5, 3)), ("float16", Target(0.7, 1)))[: 1 if on_cpu else 2]:
        yield _Case(
            f"attention {(shape := (batch // 4, 6, 1370, 64))}, {dtype}", [shape] * 3, ts.attention,
            lambda torch, *qkv: torch.nn.functional.scaled_dot_product_attention(*qkv),
            dict.fromkeys(range(3), (2,)), None if on_cpu else target, dtype, 1e-4 if dtype == "float32" else 1e-2,
        )  # fmt: skip
    yield _Case(
        "u @ vh of the SVD of 50,000 3x3", [(50_000, 3, 3)], lambda a: ts.linalg.polar(a).U, _torch_polar,
        {0: (0,)}, None if on_cpu else Target(30, 100), tolerance=1e-2,
    )  # fmt: skip
    for channels, side in ((3, 256), (64, 64)):
        yield _Case(
            f"grid_sample of {(shape := (batch // 2, channels, side, side))}", [shape, (batch // 2, side, side, 2)],
            ts.grid_sample, lambda torch, *given: torch.nn.functional.grid_sample(*given, align_corners=False),
            {0: (2, 3), 1: (1, 2)}, Target(0.7, 1.5), tolerance=1e-2,
        )  # fmt: skip
    yield _Case(
        f"resize of {(shape := (batch, 32, 64, 64))} by 2", [shape], partial(ts.resize, size=128),
        lambda torch, x: torch.nn.functional.interpolate(x, 128, mode="bilinear"), {0: (2, 3)},
    )  # fmt: skip
    yield _Case(
        f"layer_norm {(shape := (batch * 197, 768))}", [shape, (768,)], ts.layer_norm,
        lambda torch, x, weight: torch.nn.functional.layer_norm(x, (768,), weight), {0: (0,)},
    )  # fmt: skip
    yield _Case(
        "matmul (64, 64) by (64, 64)",
        [(64, 64)] * 2,
        ts.matmul,
        lambda _, a, b: a @ b,
        {0: (0, 1), 1: (1, 0)},
    )


def _new_shapes(case: _Case, turn: int) -> list[list[tuple[int, ...]]]:
    """The operands' shapes for each call. A length changes by up to a quarter, or by up to 8 if that is more."""
    (first, axes), *_ = case.varying.items()
    lengths = [case.shapes[first][axis] for axis in axes]
    changes = list(product(*(range(-(most := max(length // 4, 8)), most + 1) for length in lengths)))
    found = []
    for change in random.Random(0).sample(changes, 2 * (_WARM_SIZES + _TIMED_SIZES))[turn::2]:
        shapes = [list(shape) for shape in case.shapes]
        for number, axes in case.varying.items():
            for axis, step in zip(axes, change, strict=True):
                shapes[number][axis] += step
        found.append(list(map(tuple, shapes)))
    return found


def _contest(case: _Case, through_torch: bool, has_new_sizes: bool, device: Device) -> Contest:
    try:
        torch = import_module("torch")
    except ModuleNotFoundError:
        raise CannotRunError("torch is not installed") from None
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    rng, native = np.random.default_rng(0), native_device(device)
    every = _new_shapes(case, through_torch) if has_new_sizes else [case.shapes]
    # All operands are views of a few vectors, which are made before the clock starts.
    meta = [[torch.empty(shape, device="meta") for shape in shapes] for shapes in every]
    every = [
        [tuple(case.theirs(torch, *given).shape), *shapes] for given, shapes in zip(meta, every, strict=True)
    ]
    sizes = [max(map(math.prod, shapes)) for shapes in zip(*every, strict=True)]
    memory = [rng.uniform(-1, 1, size).astype(case.dtype) for size in sizes]
    tensors, wait = [torch.tensor(x, device=native) for x in memory], device_wait(native)
    arrays = [ts.asarray(x, device=str(device)) for x in memory]
    both = ts.value_and_grad(lambda seed, *args: ts.sum(case.ours(*args) * seed), range(1, len(arrays)))

    def views(vectors: list[Any], shapes: list[tuple[int, ...]]) -> list[Any]:
        return [x[: math.prod(shape)].reshape(shape) for x, shape in zip(vectors, shapes, strict=True)]

    def by_autograd(function: Callable[..., Any], shapes: list[tuple[int, ...]]) -> Callable[[], Any]:
        seed, *given = views(tensors, shapes)
        given = [x.detach().requires_grad_() for x in given]
        return lambda: torch.autograd.grad(function(*given), given, seed)

    ours = [by_autograd(case.ours, x) if through_torch else partial(both, *views(arrays, x)) for x in every]
    theirs = [by_autograd(partial(case.theirs, torch), shapes) for shapes in every]

    def check(found: Any, reference: Callable[[], Any]) -> None:
        for x, expected in zip(found if through_torch else found[1], reference(), strict=True):
            a, b = (np.asarray(ts.asarray(each), "f8") for each in (x, expected))
            require(
                (error := np.linalg.norm(a - b) / np.linalg.norm(b)) <= case.tolerance, f"error {error:.1e}"
            )

    if not has_new_sizes:
        peer = Contestant(lambda: (theirs[0](), wait())[0])
        return Contest(Contestant(ours[0], partial(check, reference=theirs[0])), {"PyTorch": lambda: peer})

    def median(calls: list[Callable[[], Any]]) -> Contestant:
        seconds_of_each(calls[:_WARM_SIZES], wait, _MOST_SECONDS)
        timed = partial(seconds_of_each, calls[_WARM_SIZES:], wait, _MOST_SECONDS, native == "cpu")
        return Contestant(lambda: statistics.median(timed()))

    checked = replace(median(ours), check=lambda _: check(ours[_WARM_SIZES - 1](), theirs[_WARM_SIZES - 1]))
    return Contest(checked, {"PyTorch": partial(median, theirs)})


def rows(device: Device) -> Iterator[Row]:
    if device.kind == "webgpu":  # which has no tensors of PyTorch's
        return
    for case, is_new, through_torch in product(_cases(device.kind == "cpu"), (False, True), (True, False)):
        name = f"{case.name}, through {'autograd' if through_torch else 'ts.value_and_grad'}"
        build = partial(_contest, case, through_torch, is_new, device)
        yield Row(name + ", new sizes" * is_new, build, target=case.target, times_itself=is_new)
