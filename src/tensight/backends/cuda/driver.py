"""The few driver calls that launching needs. CuPy repacks arguments at each launch, and cannot edit a graph."""

import ctypes
import sys
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from tensight.backends.device import DeviceError
from tensight.backends.fork import ForkGuard

_OUT_OF_MEMORY = 2  # CUDA_ERROR_OUT_OF_MEMORY
_OLDEST_CUDA, _UPDATE = 12, "install driver 525 or later"
MAX_DYNAMIC_SHARED_BYTES = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
INSTALL_TOOLKIT = 'install the CUDA toolkit, or "cupy-cuda13x[ctk]" or "cupy-cuda12x[ctk]" with pip'

fork_guard = ForkGuard("CUDA")


class KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS, in its first version."""

    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("arguments", c_void_p),
        ("extra", c_void_p),
    )


class LaunchConfig(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


class Driver:
    """The CUDA driver API, through ctypes. Each function returns a status for `check`."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        except OSError:
            raise DeviceError(
                "no NVIDIA driver was found. With an NVIDIA GPU, install its driver and tensight's cuda12 or "
                "cuda13 extra"
            ) from None
        self._describe = self._bind("cuGetErrorString", c_int, POINTER(c_char_p))
        self.check(self._bind("cuDriverGetVersion", POINTER(c_int))(version := c_int()))
        self.cuda_major = version.value // 1000
        """The driver loads code from any compiler of this major version of CUDA, or of an earlier one."""
        if self.cuda_major < _OLDEST_CUDA:
            raise DeviceError(
                f"the NVIDIA driver is for CUDA {self.cuda_major}.{version.value % 1000 // 10}; {_UPDATE}"
            )
        out, node = POINTER(c_void_p), POINTER(KernelNode)
        self.get_device = self._bind("cuDeviceGet", POINTER(c_int), c_int)
        self.retain_context = self._bind("cuDevicePrimaryCtxRetain", out, c_int)
        self.load_module = self._bind("cuModuleLoadData", out, c_char_p)
        self.get_function = self._bind("cuModuleGetFunction", out, c_void_p, c_char_p)
        self.set_attribute = self._bind("cuFuncSetAttribute", c_void_p, c_int, c_int)
        # Without declared types ctypes converts nothing, which halves the cost of these calls.
        self.launch, self.launch_graph = self._bind("cuLaunchKernelEx"), self._bind("cuGraphLaunch")
        self.is_capturing = self._bind("cuStreamIsCapturing", c_void_p, POINTER(c_int))
        self.create_graph = self._bind("cuGraphCreate", out, c_uint)
        self.add_node = self._bind("cuGraphAddKernelNode", out, c_void_p, out, c_size_t, node)
        self.instantiate = self._bind("cuGraphInstantiateWithFlags", out, c_void_p, ctypes.c_ulonglong)
        self.update_node = self._bind("cuGraphExecKernelNodeSetParams", c_void_p, c_void_p, node)
        self.destroy_executable = self._bind("cuGraphExecDestroy", c_void_p)
        self.destroy_graph = self._bind("cuGraphDestroy", c_void_p)

    def _bind(self, name: str, *argument_types: Any) -> Any:
        function = getattr(self._library, name, None)
        if function is None:
            raise DeviceError(f"the NVIDIA driver has no {name}; {_UPDATE}")
        if argument_types:
            function.argtypes = argument_types
        return function

    def check(self, status: int) -> None:
        if status:
            text = c_char_p(b"unknown error")
            self._describe(status, text)
            kind = MemoryError if status == _OUT_OF_MEMORY else DeviceError
            raise kind(f"CUDA failed with error {status}: {(text.value or b'').decode()}")
