"""What the benchmarks run on: hardware and library versions."""

import os
import platform
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

from benchmarks.row import Device

LIBRARIES = (
    "tensight",
    "numpy",
    "llvmlite",
    "wgpu",
    "cupy",
    "triton",
    "torch",
    "jax",
    "faiss",
    "cv2",
    "poselib",
    "kornia",
)


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def native_device(device: Device) -> str | None:
    """PyTorch's name for the same hardware, or None where neither CUDA nor the CPU stands for it."""
    if device.kind != "webgpu":
        return str(device)
    return "cuda:0" if "nvidia" in device.description.lower() else None


def hardware(device: Device) -> str:
    host = f"{_processor()}, {core_count()} cores"
    return f"{host} ({device.description})" if device.kind == "cpu" else f"{device.description}; host: {host}"


def versions() -> dict[str, str]:
    """The versions of Python and of the libraries that the run has loaded so far."""
    loaded = {name: _version(name) for name in LIBRARIES if name in sys.modules}
    return {"python": platform.python_version(), **loaded}


@cache
def _version(name: str) -> str:
    try:
        return str(getattr(sys.modules[name], "__version__", None) or metadata.version(name))
    except metadata.PackageNotFoundError:
        return "unknown"


@cache
def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
