"""Rows for `ts.nearest`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import tensight as ts
from benchmarks.machine import native_device
from benchmarks.ops import host_search
from benchmarks.ops.brute_force import NearestReference
from benchmarks.ops.descriptors import Descriptors
from benchmarks.row import Contest, Contestant, Device, Row


def rows(device: Device) -> Iterator[Row]:
    data = Descriptors(4096, 4096) if device.kind == "cpu" else Descriptors(8192, 8192)
    for k in (2, 10):
        yield Row(f"{data}, k={k}", partial(_contest, data, k, device), data.work(device))


def _contest(data: Descriptors, k: int, device: Device) -> Contest:
    a, b = data.draw()
    reference = NearestReference(a, b, data.metric, k)
    native = native_device(device)

    def check(found: Any) -> None:
        reference.check(*found)

    def on_host(search: host_search.Search) -> Contestant:
        return Contestant(partial(search, a, b, k, data.metric), check)

    def with_torch() -> Contestant:
        from benchmarks.ops.torch_search import nearest_call

        return Contestant(nearest_call(a, b, k, native), lambda found: check(x.cpu().numpy() for x in found))

    def with_jax() -> Contestant:
        from benchmarks.ops.jax_search import nearest_call

        return Contestant(nearest_call(a, b, k, native), check)

    peers: dict[str, Callable[[], Contestant]] = {}
    if device.kind == "cpu":
        peers |= {name: partial(on_host, search) for name, search in host_search.searches(data).items()}
    if native:
        peers["PyTorch"] = with_torch
    if device.kind == "cuda":
        peers["JAX"] = with_jax
    inputs = [ts.asarray(x, device=str(device)) for x in (a, b)]
    return Contest(Contestant(partial(ts.nearest, *inputs, k, metric=data.metric), check), peers)
