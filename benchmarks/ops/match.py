"""Rows for `ts.match`: mutual nearest neighbours that pass the ratio test.

On purely random data almost no query passes the ratio test, which spares tensight the search back from
the targets. The planted and the mutual-only rows show what that search costs.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

import tensight as ts
from benchmarks.machine import native_device
from benchmarks.ops import host_search
from benchmarks.ops.brute_force import MatchReference
from benchmarks.ops.descriptors import Descriptors
from benchmarks.row import Contest, Contestant, Device, Row, Target


@dataclass(frozen=True)
class Case:
    data: Descriptors
    target: Target | None = None
    ratio: float | None = 0.8
    numpy_inputs: bool = False
    torch_compile: bool = False  # It takes seconds a shape, so only the main rows have it.

    def __str__(self) -> str:
        tests = "mutual only" if self.ratio is None else "mutual and ratio"
        return f"{self.data}, {tests}" + (", NumPy in and out" if self.numpy_inputs else "")


def _untuned(main: Descriptors) -> list[Case]:
    return [
        Case(main, ratio=None),
        Case(replace(main, planted=True), numpy_inputs=True),
        Case(Descriptors(5003, 7919, 96, planted=True)),
        Case(Descriptors(500, 600, planted=True)),
    ]


CASES = {
    "cuda": [
        Case(Descriptors(8192, 8192), Target(4, 8), torch_compile=True),
        Case(Descriptors(8192, 8192, planted=True), torch_compile=True),
        Case(Descriptors(32768, 32768), Target(5, 10), torch_compile=True),
        Case(Descriptors(32768, 32768, planted=True)),
        Case(Descriptors(8192, 8192, dtype="float16"), Target(1.3, 3), torch_compile=True),
        Case(Descriptors(2048, 2048, 256), Target(0.9, 2), torch_compile=True),
        *_untuned(Descriptors(8192, 8192)),
    ],
    "webgpu": [
        Case(Descriptors(8192, 8192), Target(0.8, 2)),
        Case(Descriptors(8192, 8192, planted=True)),
        *_untuned(Descriptors(8192, 8192)),
    ],
    "cpu": [
        Case(Descriptors(4096, 4096), Target(1.8, 4)),
        Case(Descriptors(4096, 4096, planted=True)),
        Case(Descriptors(4096, 4096, dtype="uint8"), Target(3, 6)),
        Case(Descriptors(4096, 4096, dtype="uint8", planted=True)),
        Case(Descriptors(4096, 4096, 32, "uint8", "hamming"), Target(2.3, 4)),
        Case(Descriptors(4096, 4096, 32, "uint8", "hamming", planted=True)),
        *_untuned(Descriptors(4096, 4096)),
    ],
}


def rows(device: Device) -> Iterator[Row]:
    for case in CASES[device.kind]:
        yield Row(str(case), partial(_contest, case, device), case.data.work(device), case.target)


def _contest(case: Case, device: Device) -> Contest:
    a, b = case.data.draw()
    reference = MatchReference(a, b, case.data.metric, case.ratio)
    inputs = (a, b) if case.numpy_inputs else [ts.asarray(x, device=str(device)) for x in (a, b)]
    match = partial(ts.match, *inputs, metric=case.data.metric, ratio=case.ratio, mutual=True)

    def match_on_device() -> Any:
        with ts.on(str(device)):
            return match()

    def check(matches: Any) -> str:
        reference.check(matches.indices, matches.distances)
        return f"{matches.indices.shape[0]:,} pairs"

    ours = Contestant(match_on_device if case.numpy_inputs and device.kind != "cpu" else match, check)
    return Contest(ours, _peers(case, device, a, b, reference))


def _peers(
    case: Case, device: Device, a: np.ndarray, b: np.ndarray, reference: MatchReference
) -> dict[str, Callable[[], Contestant]]:
    native, metric = native_device(device), case.data.metric

    def on_host(search: host_search.Search) -> Contestant:
        return Contestant(
            partial(host_search.mutual_pairs, search, a, b, metric, case.ratio), reference.check
        )

    def with_torch(compiled: bool) -> Contestant:
        from benchmarks.ops.torch_search import match_call

        call = match_call(a, b, case.ratio, native, compiled=compiled, transfers=case.numpy_inputs)
        return Contestant(call, lambda pairs: reference.check(pairs.cpu().numpy()))

    def with_jax() -> Contestant:
        from benchmarks.ops.jax_search import match_call

        return Contestant(match_call(a, b, case.ratio, native, transfers=case.numpy_inputs), reference.check)

    peers: dict[str, Callable[[], Contestant]] = {}
    if device.kind == "cpu":
        peers |= {name: partial(on_host, search) for name, search in host_search.searches(case.data).items()}
    if native and metric == "l2":
        peers["PyTorch"] = partial(with_torch, compiled=False)
    if case.torch_compile:
        peers["torch.compile"] = partial(with_torch, compiled=True)
    if device.kind == "cuda":
        peers["JAX"] = with_jax
    return peers
