"""Making a case's arrays for each library, and comparing results."""

import math
from typing import Any

import numpy as np
import torch

import tensight as ts
from benchmarks.breadth.case import Case, Operand
from benchmarks.row import require

INTERFACES = {
    "cpu": ("ts.Array", "NumPy", "PyTorch"),
    "cuda": ("ts.Array", "PyTorch", "CuPy"),
    "webgpu": ("ts.Array",),
}
_ROUNDING = {torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.float32: 5e-6, torch.float64: 1e-12}


def _memory_shape(operand: Operand) -> tuple[int, ...]:
    *outer, last = operand.shape
    if operand.layout == "transposed":
        return (*outer[:-1], last, outer[-1])
    return (*outer, {"cropped": last + 3, "stepped": 2 * last}.get(operand.layout, last))


def memory(operand: Operand, device: str) -> torch.Tensor:
    """What the operand is a view of."""
    shape, dtype, values = _memory_shape(operand), getattr(torch, operand.dtype), operand.values
    if dtype == torch.bool:
        return torch.rand(shape, device=device) < 0.5
    if not dtype.is_floating_point:
        return torch.randint(*((0, 120) if values == "normal" else values), shape, device=device).to(dtype)
    data = torch.empty(shape, device=device)
    data = data.normal_() if isinstance(values, str) else data.uniform_(*values)
    if values in ("dominant", "definite"):
        data *= (0.3 if values == "dominant" else 0.08) / operand.shape[-1] ** 0.5
        viewed(data, operand).diagonal(0, -2, -1).add_(1)
    return data.to(dtype)


def viewed(data: Any, operand: Operand) -> Any:
    if operand.layout == "transposed":
        return data.mT
    return (
        data
        if operand.layout == "compact"
        else data[..., slice(1, -2) if operand.layout == "cropped" else slice(0, None, 2)]
    )


def from_start(vector: Any, operand: Operand) -> Any:
    """The operand as a view of the start of any library's vector."""
    shape = _memory_shape(operand)
    return viewed(vector[: math.prod(shape)].reshape(shape), operand)


def converted(data: torch.Tensor, interface: str, device: str) -> Any:
    if interface == "PyTorch":
        return data
    if interface == "CuPy":
        import cupy

        return cupy.from_dlpack(data)
    if interface == "ts.Array" and device.startswith("cuda"):
        # Through bytes, as CuPy's DLPack has no bfloat16; and by CuPy, to leave PyTorch's allocator behind.
        whole = ts.asarray(converted(data.view(torch.uint8), "CuPy", device))
        return ts.Array(whole.buffer, ts.asarray(data).dtype, tuple(data.shape), data.stride())
    on_host = np.asarray(ts.asarray(data))
    return on_host if interface == "NumPy" else ts.asarray(on_host, device=device)


def _as_tensor(result: Any) -> torch.Tensor:
    if isinstance(result, torch.Tensor):
        return result
    if isinstance(result, ts.Array) and result.device.kind == "cuda":
        return torch.from_dlpack(result)
    if hasattr(result, "__cuda_array_interface__"):
        return torch.from_dlpack(result)
    host = np.array(result)
    return (
        torch.from_numpy(host.view(np.int16)).view(torch.bfloat16)
        if host.dtype.name == "bfloat16"
        else torch.from_numpy(host)
    )


def compare(case: Case, ours: Any, theirs: torch.Tensor) -> None:
    """A guard against timing a wrong answer. The tests hold the accuracy to float64."""
    expected = case.compared(theirs)
    found = _as_tensor(case.compared(ours)).to(expected.device)
    require(found.shape == expected.shape, f"shape {tuple(found.shape)}, not {tuple(expected.shape)}")
    rounding = _ROUNDING.get(expected.dtype, 0)
    if expected.dtype == torch.uint8 and case.slack > 1:
        rounding = 0.01 / case.slack  # resampled bytes
    if rounding < 1e-5 and case.slack >= 300:
        rounding = max(rounding, _ROUNDING[torch.float32])
    found, expected = (x.double().nan_to_num(posinf=1e5) for x in (found, expected))  # float16 can overflow
    error = float(
        torch.linalg.vector_norm(found - expected) / torch.linalg.vector_norm(expected).clamp(1e-30)
    )
    require(error <= min(0.1, rounding * case.slack), f"relative error {error:.1e}")
