"""Rows for data and options on which a fast path could be slow: the float32 guard, and `precision("fast")`.

Each is timed at its target's size, at sizes that nothing was tuned to, with a new size at every call, and as the first
call of a process with empty caches.
"""

import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

import tensight as ts
from benchmarks.ops.libraries import tf32
from benchmarks.processes import with_empty_caches
from benchmarks.report import figure
from benchmarks.row import Contest, Contestant, Device, Row, Target, require
from benchmarks.timing import device_wait, seconds_of_each

_WARM_SIZES, _TIMED_SIZES = 20, 40

Size = tuple[int, ...]


@dataclass(frozen=True)
class _Operation:
    name: str
    """The function's, and then any words about it."""
    shapes: Callable[..., list[Size]]
    untuned: tuple[Size, ...]
    ranges: tuple[range | int, ...]
    """For each number of a size, what it may be when it changes from call to call."""
    options: dict[str, int] = field(default_factory=dict)

    def new_sizes(self, seed: int) -> list[Size]:
        rng, count = np.random.default_rng(seed), _WARM_SIZES + _TIMED_SIZES
        columns = [
            [x] * count if isinstance(x, int) else rng.choice(x, count, False).tolist() for x in self.ranges
        ]
        return list(zip(*columns, strict=True))


# fmt: off
_MATMUL = _Operation(
    "matmul", lambda m, k, n: [(m, k), (k, n)],
    ((700, 900, 500), (1531, 2050, 1777), (5003, 1200, 6100)), (range(1500, 4001),) * 3,
)
_SQUARE = _Operation(
    "conv2d 3x3", lambda b, c, h, w, out: [(b, c, h, w), (out, c, 3, 3)],
    ((1, 48, 135, 241, 96), (5, 200, 37, 45, 160), (12, 64, 190, 250, 64)),
    (4, 96, range(100, 301), range(100, 301), 96), {"padding": 1},
)
_POINTWISE = _Operation(
    "conv2d 1x1", lambda b, c, h, w, out: [(b, c, h, w), (out, c, 1, 1)],
    ((1, 96, 135, 241, 40), (7, 320, 33, 47, 192), (20, 160, 110, 150, 288)),
    (4, 256, range(100, 301), range(100, 301), 96),
)
_ATTENTION = _Operation(
    "attention", lambda *shape: [shape] * 3,
    ((1, 3, 777, 128), (3, 5, 1901, 96), (1, 12, 7003, 128)), (2, 8, range(1500, 4001), 128),
)
# fmt: on


@dataclass(frozen=True)
class _Corner:
    operation: _Operation
    size: Size
    data: str
    target: Target | None
    is_fast: bool = False

    def label(self, size: Size | str) -> str:
        where = size if isinstance(size, str) else " by ".join(map(str, self.operation.shapes(*size)[:2]))
        return f"{self.operation.name}, {self.data}" + ', precision("fast")' * self.is_fast + f", {where}"

    def operands(self, size: Size) -> list[Any]:
        torch = import_module("torch")
        normal = partial(torch.randn, generator=torch.Generator("cuda").manual_seed(0), device="cuda")
        tensors = [normal(shape) for shape in self.operation.shapes(*size)]
        match self.data:
            case "triangular":
                return [x.triu() for x in tensors]
            case "one NaN":
                tensors[0].view(-1)[tensors[0].numel() // 3] = np.nan
            case "entries times exp(3 N(0, 1))":
                return [x * (3 * normal(x.shape)).exp() for x in tensors]
            case "Gaussian kernel matrices":
                left, middle, right = (8 * normal(count).sort().values for count in size)
                return [(-((x[:, None] - y) ** 2) / 2).exp() for x, y in ((left, middle), (middle, right))]
            case "float16":
                return [x.half() for x in tensors]
        return tensors

    def ours(self, tensors: list[Any]) -> Any:
        with ts.precision("fast" if self.is_fast else "exact"):
            return getattr(ts, self.operation.name.split()[0])(*tensors, **self.operation.options)

    def theirs(self, tensors: list[Any]) -> Any:
        torch, name = import_module("torch"), self.operation.name.split()[0]
        attention = torch.nn.functional.scaled_dot_product_attention
        with tf32(self.is_fast):
            return (attention if name == "attention" else getattr(torch, name))(
                *tensors, **self.operation.options
            )

    def check(self, tensors: list[Any], found: Any) -> str:
        expected = self.theirs([x.double() for x in tensors])
        require(found.isnan().equal(expected.isnan()), "NaN in other places")
        error = ((found - expected).nan_to_num().norm() / expected.nan_to_num().norm()).item()
        require(error <= (1e-3 if self.is_fast or found.itemsize == 2 else 2e-6), f"error {error:.1e}")
        return f"error {error:.1e}"

    def contest(self, ours: Contestant, theirs: Contestant) -> Contest:
        return Contest(ours, {"PyTorch" + ", TF32" * self.is_fast: lambda: theirs})


_CUBE, _IMAGES, _WIDE_IMAGES = (3072,) * 3, (32, 128, 56, 56, 128), (48, 512, 28, 28, 128)
_CORNERS = (
    _Corner(_MATMUL, _CUBE, "normal entries", None),
    _Corner(_MATMUL, _CUBE, "triangular", Target(2.5, 3.3)),
    _Corner(_MATMUL, _CUBE, "one NaN", Target(1.5, 3)),
    _Corner(_MATMUL, _CUBE, "entries times exp(3 N(0, 1))", Target(0.8, 1.7)),
    _Corner(_MATMUL, _CUBE, "Gaussian kernel matrices", Target(0.8, 1.7)),
    _Corner(_SQUARE, _IMAGES, "one NaN", Target(1.5, 3)),
    _Corner(_POINTWISE, _WIDE_IMAGES, "normal entries", Target(1.8, 3)),
    _Corner(_MATMUL, (4096,) * 3, "normal entries", Target(1.2, 2), is_fast=True),
    _Corner(_SQUARE, _IMAGES, "normal entries", Target(1.2, 2), is_fast=True),
    _Corner(_POINTWISE, _WIDE_IMAGES, "normal entries", Target(1.2, 2), is_fast=True),
    _Corner(_ATTENTION, (8, 6, 1370, 64), "normal entries", None, is_fast=True),
    _Corner(_ATTENTION, (2, 16, 3000, 128), "float16", Target(1, 1.2)),
)


def _repeated(corner: _Corner, size: Size) -> Contest:
    tensors, wait = corner.operands(size), device_wait("cuda")
    check = partial(corner.check, tensors)
    theirs = Contestant(lambda: (corner.theirs(tensors), wait())[0], check)
    return corner.contest(Contestant(partial(corner.ours, tensors), check), theirs)


def _seconds_at_each(corner: _Corner, function: Callable[..., Any], sizes: Iterable[Size]) -> list[float]:
    wait = device_wait("cuda")
    return [seconds_of_each([partial(function, corner.operands(size))], wait)[0] for size in sizes]


def _new_sizes(corner: _Corner) -> Contest:
    sizes = corner.operation.new_sizes(seed=_CORNERS.index(corner))  # or it would find an earlier row's plans
    ours, theirs = (_seconds_at_each(corner, f, sizes)[_WARM_SIZES:] for f in (corner.ours, corner.theirs))
    last = corner.operands(sizes[-1])

    def contestant(times: list[float], function: Callable[..., Any]) -> Contestant:
        mean = figure(statistics.fmean(times), "seconds")
        return Contestant(
            lambda: statistics.median(times), lambda _: f"mean {mean}, {corner.check(last, function(last))}"
        )

    return corner.contest(contestant(ours, corner.ours), contestant(theirs, corner.theirs))


def _time_first_calls(number: int) -> tuple[float, float, str]:
    """Ours comes first, so it pays for loading any library that both use."""
    corner = _CORNERS[number]
    tensors, wait = corner.operands(corner.size), import_module("torch").cuda.synchronize
    ours, theirs = seconds_of_each([partial(f, tensors) for f in (corner.ours, corner.theirs)], wait)
    return ours, theirs, corner.check(tensors, corner.ours(tensors))


def _first_call(number: int) -> Contest:
    ours, theirs, remark = with_empty_caches(_time_first_calls, number)
    return _CORNERS[number].contest(Contestant(lambda: ours, lambda _: remark), Contestant(lambda: theirs))


def rows(device: Device) -> Iterator[Row]:
    for number, corner in enumerate(_CORNERS if device.kind == "cuda" else ()):
        yield Row(corner.label(corner.size), partial(_repeated, corner, corner.size), target=corner.target)
        for size in corner.operation.untuned:
            yield Row(corner.label(size), partial(_repeated, corner, size))
        yield Row(corner.label("a new size at every call"), partial(_new_sizes, corner), times_itself=True)
        yield Row(corner.label("with an empty cache"), partial(_first_call, number), times_itself=True)
