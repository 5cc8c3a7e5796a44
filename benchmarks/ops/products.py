"""Rows for `ts.matmul` and `ts.einsum`. Each result's error from float64 is printed beside its time."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

import tensight as ts
from benchmarks.ops.libraries import Case, Check, case_rows
from benchmarks.row import Device, Row, Target, Work, require

TOLERANCES = {"float16": 1e-3, "float32": 2e-6, "float64": 1e-14}
_SAMPLED = 12


def relative_error(found: np.ndarray, exact: np.ndarray) -> str:
    error = np.linalg.norm(found - exact) / np.linalg.norm(exact)
    require(error <= TOLERANCES[found.dtype.name], f"error {error:.1e}")
    return f"error {error:.1e}"


def _checker(equation: str, *inputs: np.ndarray) -> Check:
    """Checks a lattice of the outputs."""
    left, output = equation.split("->")

    def sampled(x: np.ndarray, labels: str) -> np.ndarray:
        steps = (
            max(1, size // _SAMPLED) if label in output else 1
            for label, size in zip(labels, x.shape, strict=True)
        )
        return x[tuple(slice(None, None, step) for step in steps)]

    samples = (sampled(x, labels).astype(float) for x, labels in zip(inputs, left.split(","), strict=True))
    exact = np.einsum(equation, *samples, optimize=True)
    return lambda found: relative_error(sampled(found, output), exact)


def _einsum(
    equation: str, sizes: dict[str, int], dtype: str = "float32", target: Target | None = None
) -> Case:
    *terms, output = equation.replace("->", ",").split(",")
    shapes = tuple(tuple(sizes[label] for label in term) for term in terms)
    elements = sum(math.prod(sizes[label] for label in set(term)) for term in (*terms, output))
    return Case(
        f"einsum {equation} {' by '.join(map(str, shapes))}, {dtype}",
        shapes,
        dtype,
        partial(ts.einsum, equation),
        dict.fromkeys(("PyTorch", "JAX"), lambda module, *arrays: module.einsum(equation, *arrays)),
        partial(_checker, equation),
        Work(2 * math.prod(sizes.values()), elements * np.dtype(dtype).itemsize, dtype),
        target,
    )


def _matmul(
    m: int, k: int, n: int, dtype: str = "float32", target: Target | None = None, batch: int = 0
) -> Case:
    equation = "bij,bjk->bik" if batch else "ij,jk->ik"
    case = _einsum(equation, {"b": batch or 1, "i": m, "j": k, "k": n}, dtype, target)
    name = f"matmul {' by '.join(map(str, case.shapes))}, {dtype}"
    return replace(case, name=name, ours=ts.matmul, peers={"PyTorch": lambda module, a, b: a @ b})


def _cases(kind: str) -> list[Case]:
    untuned = [_matmul(1237, 2011, 3001), _matmul(100_003, 64, 48), _matmul(60, 300_001, 70)]
    if kind == "webgpu":
        return [_matmul(4096, 4096, 4096, target=Target(0.4, 1)), *untuned]
    if kind == "cpu":
        cases = [
            _matmul(2048, 2048, 2048, target=Target(0.95, 1)),
            _matmul(4, 4, 4, target=Target(4, 10), batch=100_000),
        ]
        cases += [_matmul(3, 3, 3, batch=100_003), *untuned]
        return [replace(case, peers={**case.peers, "NumPy": case.peers["PyTorch"]}) for case in cases]
    return [
        replace(_matmul(4096, 4096, 4096, target=Target(2.5, 4)), interfaces=("PyTorch",)),
        _matmul(4096, 4096, 4096, "float64", Target(0.9, 1)),
        _matmul(12608, 768, 3072, "float16", Target(0.9, 1)),
        _einsum("abcd,aebf->cedf", dict.fromkeys("abcdef", 64), target=Target(2.3, 3.5)),
        _einsum("abcd,ec->abed", dict.fromkeys("abcde", 96), "float16", Target(1.5, 3.5)),
        _einsum("bij,bjk->bik", {"b": 2_000_000, "i": 4, "j": 4, "k": 4}, target=Target(1, 1.8)),
        _einsum("bchw,bchw->bhw", {"b": 16, "c": 256, "h": 120, "w": 160}, target=Target(0.9, 1)),
        _einsum("i,j->ij", {"i": 8192, "j": 8192}, target=Target(0.95, 1.4)),
        _einsum("bii->b", {"b": 200_000, "i": 16}, target=Target(0.95, 1.4)),
        replace(
            _einsum("ij,jk->ik", dict.fromkeys("ijk", 8), target=Target(1.5, 3)), interfaces=("PyTorch",)
        ),
        _matmul(1370, 384, 1536),
        *untuned,
    ]


def rows(device: Device) -> Iterator[Row]:
    for case in _cases(device.kind):
        yield from case_rows(case, device)
