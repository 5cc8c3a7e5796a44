"""DLPack. NumPy and CuPy build the capsules, and CuPy orders the consumer's stream after ours."""

import ctypes
from typing import Any

import numpy as np

from tensight.backends import Device
from tensight.kernel import is_bfloat16

_DEVICE_TYPES = {"cpu": 1, "cuda": 2}
_PLACES = {1: "cpu", 2: "cuda", 3: "cpu", 13: "cuda"}  # 3 is CUDA's pinned host memory, 13 its managed memory
_UNSUPPORTED = {4: "OpenCL", 7: "Vulkan", 8: "Metal", 10: "ROCm", 14: "oneAPI", 15: "WebGPU"}
_BFLOAT = 4
_TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}


def device_code(device: Device) -> tuple[int, int]:
    if device.kind not in _DEVICE_TYPES:
        raise BufferError(f"an array on {device} cannot be shared; bring it to the host with numpy.asarray")
    return _DEVICE_TYPES[device.kind], device.index


def place_of(x: Any, operation: str) -> str:
    """The kind of device that another library's array is on."""
    code = int(x.__dlpack_device__()[0])
    if code not in _PLACES:
        raise TypeError(
            f"{operation}: an array on {_UNSUPPORTED.get(code, f'DLPack device type {code}')} cannot be shared, "
            "only one on the CPU or CUDA; copy it to the host first"
        )
    return _PLACES[code]


def export(view: Any, device: Device, options: dict[str, Any]) -> Any:
    if not is_bfloat16(view.dtype):
        with device.library_stream():
            return view.__dlpack__(**options)
    # NumPy cannot export bfloat16, so it exports the same bits and we relabel them.
    capsule = export(view.view(np.uint16), device, options)
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name := get_name(capsule))
    ctypes.c_uint8.from_address(tensor + _TYPE_CODE_OFFSETS[name]).value = _BFLOAT
    return capsule
