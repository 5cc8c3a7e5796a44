"""Rows for work that every array library spells in one line: each is a peer, and each a way into tensight."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from importlib import import_module
from typing import Any

import numpy as np

import tensight as ts
from benchmarks.machine import native_device
from benchmarks.row import CannotRunError, Contest, Contestant, Device, Row, Target, Work
from benchmarks.timing import device_wait, repeated

Check = Callable[[np.ndarray], str | None]


@dataclass(frozen=True)
class Case:
    name: str
    shapes: tuple[tuple[int, ...], ...]
    dtype: str
    ours: Callable[..., Any]
    peers: Mapping[str, Callable[..., Any]]
    """By the names in `_LIBRARIES`. Each is called with its module and its arrays."""
    checker: Callable[..., Check]
    """From the host inputs to a check of the result."""
    work: Work | None = None
    target: Target | None = None
    interfaces: Sequence[str] = ()
    """Libraries whose arrays tensight is timed on as well."""
    repeats: int = field(default=1, kw_only=True)
    """Calls before each wait, for a row that measures throughput."""
    exempt: Sequence[str] = field(default=(), kw_only=True)
    """Interfaces that the target does not apply to."""


@dataclass(frozen=True)
class _Library:
    module: Any
    put: Callable[[np.ndarray], Any]
    get: Callable[[Any], np.ndarray]
    wait: Callable[[Any], object] = lambda result: None
    prepare: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda function: function


def _device_wait(native: str) -> Callable[[Any], object]:
    wait = device_wait(native)
    return lambda result: wait()


@contextmanager
def tf32(is_allowed: bool) -> Iterator[None]:
    """PyTorch's switches are global, and other rows count on their being off."""
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = is_allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False


def _torch(native: str, compiled: bool = False) -> _Library:
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    return _Library(
        torch,
        lambda x: torch.from_numpy(x).to(native),
        lambda x: x.cpu().numpy(),
        (lambda result: None) if native == "cpu" else _device_wait(native),
        partial(_torch_compile, torch) if compiled else lambda function: function,
    )


def _torch_compile(torch: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()  # one function at several shapes would otherwise turn dynamic
    return torch.compile(function, dynamic=False)


def _cupy(native: str) -> _Library:
    import cupy

    return _Library(cupy, cupy.asarray, cupy.asnumpy, _device_wait(native))


def _jax(native: str) -> _Library:
    import jax

    jax.config.update("jax_default_matmul_precision", "highest")
    place = jax.devices(native.partition(":")[0])[0]
    put = partial(jax.device_put, device=place)
    return _Library(import_module("jax.numpy"), put, np.asarray, jax.block_until_ready, jax.jit)


def _on_host(name: str, native: str) -> _Library:
    return _Library(import_module(name), np.asarray, np.asarray)


_LIBRARIES = {
    "PyTorch": _torch,
    "torch.compile": partial(_torch, compiled=True),
    "cuDNN": _torch,
    "CuPy": _cupy,
    "CUDA copy": _cupy,
    "JAX": _jax,
    "NumPy": partial(_on_host, "numpy"),
    "OpenCV": partial(_on_host, "cv2"),
    "ONNX Runtime": partial(_on_host, "benchmarks.ops.onnx_runtime"),
}


@lru_cache(maxsize=1)
def _inputs(shapes: tuple[tuple[int, ...], ...], dtype: str) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    if dtype == "uint8":
        return [rng.integers(0, 256, shape, np.uint8) for shape in shapes]
    return [(rng.random(shape, np.float32) * 3.4 - 1.7).astype(dtype, copy=False) for shape in shapes]


def case_rows(case: Case, device: Device) -> Iterator[Row]:
    @cache
    def prepared(name: str) -> Callable[..., Any]:
        library = _LIBRARIES[name](native_device(device))
        return library.prepare(partial(case.peers[name], library.module))

    @cache
    def check() -> Check:
        return case.checker(*_inputs(case.shapes, case.dtype))

    def peer(name: str) -> Contestant:
        library, function = _LIBRARIES[name](native_device(device)), prepared(name)
        arrays = [library.put(x) for x in _inputs(case.shapes, case.dtype)]

        run = repeated(partial(function, *arrays), case.repeats)

        def call() -> Any:
            library.wait(result := run())
            return result

        return (
            Contestant(call) if name == "CUDA copy" else Contestant(call, lambda x: check()(library.get(x)))
        )

    def contest(interface: str | None) -> Contest:
        try:
            ours = _Library(ts, partial(ts.asarray, device=str(device)), np.asarray)
            library = ours if interface is None else _LIBRARIES[interface](native_device(device))
        except ModuleNotFoundError as error:
            raise CannotRunError(f"{error.name} is not installed") from None
        call = repeated(partial(case.ours, *map(library.put, _inputs(case.shapes, case.dtype))), case.repeats)
        peers = {name: partial(peer, name) for name in case.peers if native_device(device)}
        return Contest(Contestant(call, lambda result: check()(library.get(result))), peers)

    for interface in (None, *case.interfaces):
        name = case.name + (f", on {interface} arrays" if interface else "")
        yield Row(
            name, partial(contest, interface), case.work, None if interface in case.exempt else case.target
        )
