"""The back ends, which allocate memory and compile and launch kernels. This module finds devices and looks them up.

A back end is imported when its devices are first asked for, so `import tensight` loads no driver and no compiler.
"""

import copyreg
import re
import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from tensight import locks
from tensight.backends.device import (
    Allocator,
    ArraySpec,
    Buffer,
    BufferRange,
    Device,
    DeviceError,
    LibraryCall,
    RuntimeWord,
    Step,
    StridedLayout,
    TritonKernel,
    address_of,
    hint,
    hints,
)
from tensight.backends.program import Program

__all__ = [
    "Allocator",
    "ArraySpec",
    "Buffer",
    "BufferRange",
    "Device",
    "DeviceError",
    "LibraryCall",
    "Program",
    "RuntimeWord",
    "Status",
    "Step",
    "StridedLayout",
    "TritonKernel",
    "address_of",
    "devices",
    "empty_cache",
    "get_device",
    "hint",
    "hints",
    "survey",
    "synchronize",
]  # fmt: skip

_KINDS = ("cuda", "webgpu", "cpu")
# Those of Mesa's drivers, NVIDIA's (on Jetson too), WSL's, and the vendors' own for Mali, Adreno, Vivante and PowerVR.
_GPU_FILES = ("dri/render*", "nvidia*", "nvmap", "dxg", "mali*", "kgsl*", "galcore", "pvr*")
_found: dict[str, list[Device | str] | str] = {}  # what `_find` gave for each kind


class Status(NamedTuple):
    """One row of `tensight devices`."""

    name: str
    usable: bool
    detail: str
    """What a usable device is; otherwise why it does not work and what to install."""


def _find(kind: str) -> list[Device | str] | str:
    """The devices of a kind, by index. A string, in place of one device or of the list, says why it cannot work."""
    if kind not in _found:
        with locks.setup:
            try:
                if kind not in _found:
                    _found[kind] = found = import_module(f"tensight.backends.{kind}.device").find()
                    for device in found:  # a device pickles as its name
                        copyreg.pickle(type(device), lambda each: (get_device, (str(each),)))
            except DeviceError as error:
                _found[kind] = str(error)
    return _found[kind]


def _usable(kind: str) -> list[Device]:
    found = _find(kind)
    return [] if isinstance(found, str) else [device for device in found if isinstance(device, Device)]


def devices() -> list[Device]:
    """List the devices that work on this machine.

    The first call loads the GPU drivers. The command `tensight devices` also says why a device is missing.

    Returns:
        The devices, best first: CUDA, WebGPU hardware, the CPU, and last any software WebGPU adapter. The first is
        the one that `device="auto"` picks.

    Example:
        >>> "cpu" in [str(device) for device in ts.devices()]
        True
    """
    return sorted((device for kind in _KINDS for device in _usable(kind)), key=lambda device: device.software)


def survey() -> list[Status]:
    """The usable devices, best first, and then the kinds and devices that do not work."""
    statuses = [Status(str(device), True, device.description) for device in devices()]
    for kind in _KINDS:
        found = _find(kind)
        named = (
            [(kind, found)] if isinstance(found, str) else [(f"{kind}:{n}", x) for n, x in enumerate(found)]
        )
        statuses += [Status(name, False, reason) for name, reason in named if isinstance(reason, str)]
    return statuses


def get_device(device: str | Device) -> Device:
    """The device that "auto", "cpu", "cuda", "webgpu" or a numbered name such as "cuda:1" stands for."""
    if isinstance(device, Device):
        return device
    if not isinstance(device, str):
        raise TypeError(f'device must be a name such as "cuda:0", or one of ts.devices(), not {device!r}')
    return _named(device)


def _may_have_gpu() -> bool:
    """On Linux, a GPU's driver works through a device file. Looking for one is far quicker than starting wgpu."""
    return sys.platform != "linux" or any(
        path for pattern in _GPU_FILES for path in Path("/dev").glob(pattern)
    )


@cache
def _named(name: str) -> Device:
    if name == "auto":
        kinds = (kind for kind in _KINDS if kind != "webgpu" or _may_have_gpu())
        return next(device for kind in kinds for device in _usable(kind) if not device.software)
    parts = re.fullmatch(r"(cuda|webgpu|cpu)(?::([0-9]+))?", name)
    if parts is None:
        raise ValueError(f'unknown device {name!r}; use "auto", "cpu", "cuda", "webgpu" or one like "cuda:1"')
    found, index = _find(parts[1]), int(parts[2] or 0)
    if isinstance(found, str):
        raise DeviceError(f"device {name!r} is not available: {found}")
    if index >= len(found):
        usable = ", ".join(map(str, _usable(parts[1]))) or "none that works"
        raise DeviceError(f"device {name!r} is not available: this machine has {usable}")
    if isinstance(device := found[index], str):
        raise DeviceError(f"device {name!r} is not available: {device}")
    return device


def synchronize() -> None:
    """Wait until every device has finished the work given to it.

    Calls on a GPU return before their work is done, so call this before stopping a timer. Reading an array on the
    host waits by itself.

    Example:
        >>> x = ts.ones(3) * 2
        >>> ts.synchronize()
    """
    for kind in list(_found):
        for device in _usable(kind):
            device.synchronize()


def empty_cache() -> None:
    """Give back the memory that freed arrays have left in each device's pool, so that other programs can use it.

    On CUDA that is CuPy's pool. Results for PyTorch's tensors come from its pool, which `torch.cuda.empty_cache` frees.

    Example:
        >>> total = ts.ones((1000, 1000)).sum()
        >>> ts.empty_cache()
    """
    for kind in list(_found):
        for device in _usable(kind):
            device.empty_cache()
