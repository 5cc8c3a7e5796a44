"""Rows for first results with empty kernel caches. Each runs in a new process, whose start is not counted."""

import time
from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np

import tensight as ts
from benchmarks.ops import resnet, sizes
from benchmarks.ops.quality import data_folder
from benchmarks.processes import empty_caches, python, scratch_folder, with_empty_caches
from benchmarks.report import figure
from benchmarks.row import Contest, Contestant, Device, Row, Target
from benchmarks.timing import seconds_of_each

_BATCHES = 1, 8


def rows(device: Device) -> Iterator[Row]:
    def row(name: str, build: Callable[[], Contest], must: float, goal: float) -> Row:
        target = Target(must, goal, absolute=True) if device.kind == "cuda" else None
        return Row(name, build, target=target, times_itself=True)

    for name in ("add", "matmul", "attention", "convolution"):
        yield row(
            f"all compiling over {sizes.WARM_SIZES} sizes of {name}", partial(_sizes, name, str(device)), 3, 1
        )
    run = cache(partial(with_empty_caches, _time_resnet, str(device)))
    yield row("ResNet-50's first result, float32", partial(_resnet, run, 0), 8, 3)
    yield row("ResNet-50's first result at another batch size", partial(_resnet, run, 1), 3, 0.1)
    yield row("what an empty cache adds to `tensight collect`", partial(_collect, str(device)), 4, 2)


def _time_sizes(name: str, device: str) -> tuple[float, np.ndarray]:
    """What the first pass over the sizes takes beyond the second, and the last size's result."""
    case = sizes.cases(device)[name]
    memory = [ts.asarray(x, device=device) for x in case.memory()]
    calls = [partial(case.ours, *case.operands(memory, size)) for size in case.sizes()[: sizes.WARM_SIZES]]
    first, second = (sum(seconds_of_each(calls, memory[0].device.synchronize)) for _ in range(2))
    return first - second, np.asarray(calls[-1]())


def _sizes(name: str, device: str) -> Contest:
    case, (seconds, result) = sizes.cases(device)[name], with_empty_caches(_time_sizes, name, device)
    operands = case.operands(case.memory(), case.sizes()[sizes.WARM_SIZES - 1])
    return Contest(Contestant(lambda: seconds, lambda _: case.verify(result, operands)))


def _time_resnet(device: str) -> list[tuple[float, np.ndarray]]:
    network, found = ts.compile(partial(resnet.plain, resnet.seeded())), []
    for batch in _BATCHES:
        x, start = ts.asarray(resnet.images(batch), device=device), time.perf_counter()
        result = np.asarray(network(x))
        found.append((time.perf_counter() - start, result))
    return found


def _resnet(run: Callable[[], list[tuple[float, np.ndarray]]], turn: int) -> Contest:
    seconds, result = run()[turn]
    return Contest(Contestant(lambda: seconds, lambda _: resnet.check("float32", result)))


def _collect(device: str) -> Contest:
    photos, caches = str(data_folder("fountain") / "images"), empty_caches()

    def collect() -> None:
        python("-m", "tensight", "collect", photos, "-o", str(scratch_folder()), "--device", device, **caches)

    cold, warm = seconds_of_each([collect, collect], lambda: None)
    return Contest(Contestant(lambda: cold - warm, lambda _: f"{figure(warm, 'seconds')} with a warm one"))
