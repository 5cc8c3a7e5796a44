"""Rows for elementwise work, permuted copies, sums, and the cost of a call."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import tensight as ts
from benchmarks.limits import cuda_copy
from benchmarks.ops.libraries import Case, Check, case_rows
from benchmarks.row import Device, Row, Target, Work, require
from benchmarks.timing import BURST

_FRAMEWORKS = ("PyTorch", "CuPy", "JAX")


def _like(reference: Callable[..., np.ndarray], tolerance: float, *inputs: np.ndarray) -> Check:
    """Compares a lattice of elements, since the whole would take longer than the timing."""
    expected = reference(*inputs)
    sample = tuple(slice(None, None, 7 if size > 100 else 1) for size in expected.shape)

    def check(found: np.ndarray) -> None:
        require(found.shape == expected.shape, f"shape {found.shape}, not {expected.shape}")
        require(
            np.allclose(found[sample], expected[sample], rtol=0, atol=tolerance), "values differ from NumPy's"
        )

    return check


def _bytes(shape: tuple[int, ...], dtype: str, passes: int) -> Work:
    return Work(0, passes * math.prod(shape) * np.dtype(dtype).itemsize)


def _permute(shape: tuple[int, ...], order: tuple[int, ...], dtype: str, target: Target | None) -> Case:
    def with_torch(torch: Any, x: Any) -> Any:
        return x.permute(order).contiguous()

    peers = {
        "PyTorch": with_torch,
        "torch.compile": with_torch,
        "CuPy": lambda cupy, x: cupy.ascontiguousarray(x.transpose(order)),
        "JAX": lambda jnp, x: x.transpose(order),
        "NumPy": lambda numpy, x: numpy.ascontiguousarray(x.transpose(order)),
    }
    if order == (1, 0):
        peers["OpenCV"] = lambda cv2, x: cv2.transpose(x)
    if dtype == "float32":
        peers["ONNX Runtime"] = lambda onnx, x: onnx.run("Transpose", x, perm=order)
    return Case(
        f"permuted copy {shape} by {order}, {dtype}",
        (shape,),
        dtype,
        partial(_permuted_copy, order),
        peers,
        partial(_like, lambda x: x.transpose(order), 0),
        _bytes(shape, dtype, 2),
        target,
    )


def _permuted_copy(order: tuple[int, ...], x: Any) -> Any:
    return ts.ascontiguousarray(ts.transpose(x, order))


def _sum(shape: tuple[int, ...], axis: int | None, target: Target | None) -> Case:
    terms = math.prod(shape) if axis is None else shape[axis]
    return Case(
        f"sum {shape}, {'all axes' if axis is None else f'axis {axis}'}",
        (shape,),
        "float32",
        partial(ts.sum, axis=axis),
        dict.fromkeys(("PyTorch", "CuPy", "JAX", "NumPy"), lambda module, x: x.sum(axis)),
        partial(_like, lambda x: np.asarray(x.sum(axis, float)), 1e-5 * math.sqrt(terms)),
        _bytes(shape, "float32", 1),
        target,
    )


def _add(shape: tuple[int, ...], target: Target | None) -> Case:
    peers = dict.fromkeys(("PyTorch", "CuPy", "NumPy"), lambda module, a, b: a + b)
    work = _bytes(shape, "float32", 3) if math.prod(shape) > 1000 else None
    return Case(
        f"add {shape}", (shape, shape), "float32", ts.add, peers, partial(_like, np.add, 0), work, target
    )


def _add_new_number() -> Case:
    """The numbers differ by far less than the check's tolerance."""
    numbers = (0.5 + 1e-15 * n for n in itertools.count())
    peers = dict.fromkeys(("PyTorch", "CuPy", "NumPy"), lambda module, x: x + next(numbers))
    check = partial(_like, lambda x: x + 0.5, 1e-6)
    return Case(
        "add (64,) and a new number", ((64,),), "float32", lambda x: ts.add(x, next(numbers)), peers, check
    )


def _chain(shape: tuple[int, ...]) -> Case:
    def chain(module: Any, x: Any) -> Any:
        return module.sqrt(module.abs(x * 2 + 1)) * x - 0.5

    return Case(
        f"compiled chain of six elementwise operations {shape}",
        (shape,),
        "float32",
        ts.compile(partial(chain, ts)),
        dict.fromkeys(("PyTorch", "torch.compile", "CuPy", "NumPy"), chain),
        partial(_like, partial(chain, np), 1e-5),
        _bytes(shape, "float32", 2),
    )


def _symmetrise(size: int, target: Target | None) -> Case:
    return Case(
        f"x + x.T ({size}, {size})",
        ((size, size),),
        "float32",
        lambda x: ts.add(x, ts.transpose(x)),
        dict.fromkeys(("PyTorch", "CuPy", "NumPy"), lambda module, x: x + x.T),
        partial(_like, lambda x: x + x.T, 0),
        _bytes((size, size), "float32", 3),
        target,
    )


def _against_copying(case: Case) -> Case:
    """WebGPU's bandwidth, against CUDA moving as many bytes."""
    moved = case.work.bytes if case.work else 8

    def copy(cupy: Any, *inputs: Any) -> Any:
        return cuda_copy(int(moved))()

    name, work = f"{case.name}, {BURST} calls", Work(0, BURST * moved)
    return replace(
        case, name=name, work=work, peers={"CUDA copy": copy}, target=Target(0.5, 0.85), repeats=BURST
    )


def _cases(kind: str) -> list[Case]:
    big, square = (8192, 8192), (1, 0)
    untuned = [_permute((3001, 5003), square, "float32", None), _sum((1237, 33, 829), 1, None)]
    untuned += [_add_new_number(), _chain((4096, 4096))]
    if kind == "cpu":
        layouts = [
            _permute((4096, 4096), square, "float32", Target(1, 3)),
            _permute((4, 1080, 1920, 3), (0, 3, 1, 2), "uint8", None),
        ]
        sums = [_sum((4096, 4096), axis, None) for axis in (0, 1)]
        return [
            *layouts,
            *sums,
            _symmetrise(4096, None),
            _add((4096, 4096), None),
            _add((64,), None),
            *untuned,
        ]
    transposed, sums = (
        _permute(big, square, "float32", Target(0.9, 1.1)),
        [_sum(big, axis, Target(0.9, 1.05)) for axis in (0, 1, None)],
    )
    if kind == "webgpu":
        return [
            *map(_against_copying, (_add(big, None), *sums, transposed)),
            _add(big, None),
            _add((64,), None),
        ]
    targeted = [
        transposed,
        _permute((32, 24, 32, 40, 48), (4, 2, 0, 3, 1), "float32", Target(0.9, 1.2)),
        _permute((32, 1080, 1920, 3), (0, 3, 1, 2), "uint8", Target(1.5, 2.5)),
        *sums,
        _symmetrise(8192, Target(1.8, 2.5)),
        replace(_add((64,), Target(0.55, 1)), exempt=("JAX",)),
    ]
    return [*(replace(case, interfaces=_FRAMEWORKS) for case in targeted), *untuned]


def rows(device: Device) -> Iterator[Row]:
    on_cpu = ("PyTorch", "NumPy", "OpenCV", "ONNX Runtime")
    for case in _cases(device.kind):
        peers = {
            name: peer
            for name, peer in case.peers.items()
            if (name in on_cpu) == (device.kind == "cpu") or name == "PyTorch"
        }
        yield from case_rows(
            replace(case, peers=peers, interfaces=("NumPy",) if device.kind == "cpu" else case.interfaces),
            device,
        )
