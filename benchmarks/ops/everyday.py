"""Rows for sorting, counting, statistics and small factorisations, beside PyTorch and NumPy or CuPy."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

import tensight as ts
from benchmarks.machine import native_device
from benchmarks.row import Contest, Contestant, Device, Row, Target, require
from benchmarks.timing import device_wait

Call = Callable[..., Any]


class _Case(NamedTuple):
    name: str
    make: Callable[[np.random.Generator], list[np.ndarray]]
    call: Call
    """Takes tensight, NumPy or CuPy, and then the operands."""
    torch: Call
    target: Target | None = Target(0.8, 2)
    has_numpy_peer: bool = True


def _added_at(xp: Any, sums: Any, labels: Any, values: Any) -> Any:
    xp.add.at(sums := xp.zeros_like(sums), labels, values)
    return sums


def _cases(is_gpu: bool) -> Iterator[_Case]:
    count = 10**7 if is_gpu else 10**6

    def normal(*shape: int) -> Callable[[np.random.Generator], list[np.ndarray]]:
        return lambda rng: [rng.standard_normal(shape, np.float32)]

    for shape in ((count,), (count // 1000, 1000), (count // 10, 9)):
        make = normal(*shape)
        yield _Case(f"sort {shape}", make, lambda xp, x: xp.sort(x), lambda _, x: x.sort()[0])
        yield _Case(
            f"argsort {shape}",
            make,
            lambda xp, x: xp.argsort(x, kind="stable"),
            lambda _, x: x.argsort(stable=True),
        )
        yield _Case(
            f"median {shape}", make, lambda xp, x: xp.median(x, -1),
            lambda _, x: x.median() if x.ndim == 1 else x.median(-1)[0],
        )  # fmt: skip
        yield _Case(f"std {shape}", make, lambda xp, x: xp.std(x, -1), lambda _, x: x.std(-1, correction=0))
    for shape, share in (((count,), 0.5), ((count // 2000, 2000), 0.01)):
        yield _Case(
            f"nonzero {shape}, {share:.0%} set", lambda rng, shape=shape, share=share: [rng.random(shape) < share],
            lambda xp, x: xp.nonzero(x)[0], lambda _, x: x.nonzero(as_tuple=True)[0],
        )  # fmt: skip
    for bins, dtype in ((256, "uint8"), (100_000, "int64")):
        yield _Case(
            f"bincount of {count:,} {dtype} in {bins:,} bins",
            lambda rng, bins=bins, dtype=dtype: [rng.integers(0, bins, count, dtype)],
            lambda xp, x: xp.bincount(x), lambda torch, x: torch.bincount(x),
        )  # fmt: skip
    for bins, row in ((1000, ()), (100_000, ()), (100_000, (3,))):
        yield _Case(
            f"add.at of {(count, *row)} float32 in {bins:,} bins",
            lambda rng, bins=bins, row=row: [
                np.zeros((bins, *row), "f4"), rng.integers(0, bins, count), rng.random((count, *row), "f4")
            ],
            _added_at, lambda torch, sums, *given: torch.zeros_like(sums).index_add_(0, *given),
        )  # fmt: skip
    for name, shape, target in (
        ("eigh", (20_000, 3, 3), Target(4, 10)), ("qr", (2000, 3, 3), Target(100, 1000)),
        ("eigh", (1000, 12, 12), Target(2, 6)), ("eigh", (1000, 32, 32), Target(2, 6)),
        ("qr", (1000, 32, 32), Target(2, 6)),
    ):  # fmt: skip
        yield _Case(
            f"{name} {shape}", normal(*shape), lambda xp, x, name=name: getattr(xp.linalg, name)(x)[name == "qr"],
            lambda torch, x, name=name: getattr(torch.linalg, name)(x)[name == "qr"], target if is_gpu else None, False,
        )  # fmt: skip


def _contest(case: _Case, device: Device) -> Contest:
    given, native = case.make(np.random.default_rng(0)), native_device(device)
    operands = [ts.asarray(x, device=str(device)) for x in given]

    def check(found: Any) -> None:
        """On a sample of the rows, where there are rows, since NumPy is slow."""
        is_by_rows = len(given) == 1 and given[0].ndim > 1 and given[0].dtype != bool
        part = slice(200) if is_by_rows else ...
        expected = case.call(np, *(x[part] for x in given))
        error = np.abs(np.asarray(found)[part] - expected).max() / np.abs(expected).max()
        require(error <= (1e-4 if expected.dtype.kind == "f" else 0), f"relative error {error:.1e}")

    def peer(library: str) -> Contestant:
        module, wait = import_module(library), device_wait(native)
        arrays = [module.asarray(x, **{"device": native} if library == "torch" else {}) for x in given]
        call = partial(case.torch if library == "torch" else case.call, module, *arrays)
        return Contestant(lambda: (call(), wait())[0])

    peers = {"PyTorch": "torch"} | ({"NumPy": "numpy"} if native == "cpu" else {"CuPy": "cupy"})
    chosen = list(peers.items())[: 1 + case.has_numpy_peer] if native else []
    return Contest(
        Contestant(partial(case.call, ts, *operands), check),
        {name: partial(peer, library) for name, library in chosen},
    )


def rows(device: Device) -> Iterator[Row]:
    for case in _cases(device.kind != "cpu"):
        yield Row(
            case.name,
            partial(_contest, case, device),
            target=None if device.kind == "webgpu" else case.target,
        )
