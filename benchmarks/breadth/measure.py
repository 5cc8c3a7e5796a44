"""Listing the rows, and measuring one."""

import statistics
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch

from benchmarks import timing
from benchmarks.breadth import (
    arrays,
    elementwise,
    everyday,
    layers,
    linalg,
    new_sizes,
    operands,
    photos,
    products,
    scatter,
    sorting,
    windows,
)
from benchmarks.breadth.case import Case, Draw, Operation
from benchmarks.breadth.ranking import Measured
from benchmarks.row import WrongResultError
from benchmarks.timing import device_wait, median_seconds, seconds_of_each

torch.backends.cudnn.allow_tf32 = False


@cache
def operations() -> dict[str, Operation]:
    modules = arrays, elementwise, everyday, sorting, scatter, windows, layers, products, linalg, photos
    return {each.name: each for module in modules for each in module.operations()}


def measure(
    which: tuple[str, int], seed: int, device: str, all_peers: bool, timed: bool, with_new_sizes: bool = False
) -> Measured:
    """Unless it is `timed`, each contestant runs once, which checks ours and fills the kernel caches."""
    operation, number = operations()[which[0]], which[1]
    draw = Draw(seed, operation.name, number, device)
    case = operation.draw(draw)
    is_plain = all(operand.dtype != "bfloat16" for operand in case.operands)
    interface = draw.turn(operands.INTERFACES[device.partition(":")[0]]) if case.operands else "NumPy"
    interface = "ts.Array" if interface == "CuPy" and not is_plain else interface
    shown = list(dict.fromkeys(map(str, case.operands)))
    row = Measured(
        operation.name,
        number,
        operation.family,
        draw.size,
        interface,
        "; ".join(filter(None, [*shown, case.options])),
    )
    torch.manual_seed(number)
    memory = [operands.memory(operand, draw.native) for operand in case.operands]

    def given(library: str) -> list[Any]:
        whole = (operands.converted(data, library, device) for data in memory)
        return [*map(operands.viewed, whole, case.operands), *case.sides]

    calls = {"tensight": partial(case.ours, *given(interface))}
    if case.torch:
        calls["PyTorch"] = partial(case.torch, *given("PyTorch"))
    if case.opencv:
        calls["OpenCV"] = case.opencv
    # NumPy has no fast float16, and no BLAS for it: its products would take minutes.
    is_slow = draw.native == "cpu" and any(operand.dtype == "float16" for operand in case.operands)
    if all_peers and case.numpy_like and is_plain and not is_slow:
        library = "NumPy" if draw.native == "cpu" else "CuPy"
        calls[library] = partial(case.numpy_like, import_module(library.lower()), *given(library))
    try:
        with torch.inference_mode():
            result = calls["tensight"]()
            if case.torch:
                _check(case, result, given("PyTorch"))
            del result
            for name, call in calls.items():
                wait = device_wait(device if name == "tensight" else draw.native)
                if timed:
                    row.seconds[name] = median_seconds(call, wait, threaded=draw.native == "cpu")
                elif name == "CuPy":
                    call()
        if with_new_sizes and case.torch:
            _measure_new_sizes(row, case, draw, timed)
    except Exception as error:
        row.failure = " ".join(f"{type(error).__name__}: {error}".split())[:160]
    return row


def _check(case: Case, result: Any, tensors: list[Any]) -> None:
    """PyTorch's long float32 sums can be off in the third digit, so a difference is settled in float64."""
    try:
        operands.compare(case, result, case.torch(*tensors))
    except WrongResultError:
        wide = (x.double() if torch.is_tensor(x) and x.dtype == torch.float32 else x for x in tensors)
        expected = case.torch(*wide)
        if not torch.is_tensor(expected) or expected.dtype != torch.float64:
            raise
        operands.compare(case, result, expected.float())


def _measure_new_sizes(row: Measured, case: Case, draw: Draw, timed: bool) -> None:
    sizes = new_sizes.draw(case, draw.rng)
    if not sizes:
        return
    largest = new_sizes.largest(sizes)
    memory = [operands.memory(new_sizes.resized(x, largest), draw.native).view(-1) for x in case.operands]

    def calls(function: Callable[..., Any], library: str) -> list[Callable[[], Any]]:
        vectors = [operands.converted(data, library, draw.device) for data in memory]
        return [
            partial(
                function,
                *map(operands.from_start, vectors, (new_sizes.resized(x, size) for x in case.operands)),
                *(size.get(side, side) for side in case.sides),
            )
            for size in sizes
        ]

    ours, theirs = calls(case.dynamic or case.ours, row.interface), calls(case.torch, "PyTorch")
    warm, budget, threaded = len(sizes) // 3, timing.TIMING_SECONDS, draw.native == "cpu"
    wait = device_wait(draw.device)
    with torch.inference_mode():
        first = seconds_of_each(ours[:warm] if timed else ours, wait)
        if timed:
            median = statistics.median(seconds_of_each(ours[warm:], wait, budget, threaded))
            row.compiling = max(0, sum(first) - warm * median)
            peer = seconds_of_each(theirs[warm:], device_wait(draw.native), budget, threaded)
            row.new_sizes = {"tensight": median, "PyTorch": statistics.median(peer)}
        operands.compare(case, ours[warm](), theirs[warm]())
