"""Rows for `ts.attention`."""

import math
from collections.abc import Iterator

import numpy as np

import tensight as ts
from benchmarks.ops.libraries import Case, Check, case_rows
from benchmarks.ops.products import relative_error
from benchmarks.row import Device, Row, Target, Work


def _checker(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> Check:
    """Checks some queries of the last head."""
    weights = np.exp(q[-1, -1, ::5].astype(float) @ k[-1, -1].T / math.sqrt(q.shape[-1]))
    exact = weights @ v[-1, -1] / weights.sum(1, keepdims=True)
    return lambda found: relative_error(found[-1, -1, ::5], exact)


def _case(kind: str, shape: tuple[int, ...], dtype: str = "float32", target: Target | None = None) -> Case:
    peers = {"PyTorch": lambda torch, *arrays: torch.nn.functional.scaled_dot_product_attention(*arrays)}
    if kind == "cpu":
        peers["ONNX Runtime"] = lambda onnx, *arrays: onnx.run("Attention", *arrays)
    elif dtype == "float16":
        peers["cuDNN"] = lambda torch, *arrays: torch.ops.aten._scaled_dot_product_cudnn_attention(
            *arrays, None, False
        )[0]
    work = Work(4 * math.prod(shape) * shape[2], 4 * math.prod(shape) * np.dtype(dtype).itemsize, dtype)
    return Case(f"{shape}, {dtype}", (shape,) * 3, dtype, ts.attention, peers, _checker, work, target)


def rows(device: Device) -> Iterator[Row]:
    kind, shapes = device.kind, [(64, 12, 197, 64), (8, 6, 1370, 64), (2, 4, 4096, 64)]
    if kind == "cuda":
        targets = [Target(1.8, 3), Target(2.7, 4.5), Target(3.5, 5.5)]
        cases = [_case(kind, shape, target=target) for shape, target in zip(shapes, targets, strict=True)]
        cases += [_case(kind, shape, "float16", Target(0.75, 1.1)) for shape in shapes]
        cases += [_case(kind, (2048, 4, 49, 32), dtype, Target(2, 4)) for dtype in ("float32", "float16")]
    elif kind == "webgpu":
        cases = [_case(kind, shapes[1], target=Target(0.35, 1))]
    else:
        cases = [_case(kind, (1, 6, 1370, 64), target=Target(0.9, 1.25)), _case(kind, (256, 4, 49, 32))]
    for case in (*cases, _case(kind, (3, 5, 777, 80))):
        yield from case_rows(case, device)
