"""DLPack export. NumPy and CuPy build the capsules, and CuPy orders the consumer's stream after ours."""

import ctypes
from typing import Any

import numpy as np

from tensight.backends import Device
from tensight.kernel import is_bfloat16

_DEVICE_TYPES = {"cpu": 1, "cuda": 2}
_BFLOAT = 4
_TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}


def device_code(device: Device) -> tuple[int, int]:
    if device.kind not in _DEVICE_TYPES:
        raise BufferError(f"an array on {device} cannot be shared; bring it to the host with numpy.asarray")
    return _DEVICE_TYPES[device.kind], device.index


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
