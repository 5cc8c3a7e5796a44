"""The few driver calls that launching needs. CuPy repacks arguments at each launch, and cannot edit a graph."""

import ctypes
import sys
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from tensight.backends.device import DeviceError
from tensight.backends.fork import ForkGuard

_OUT_OF_MEMORY = 2
MAX_DYNAMIC_SHARED_BYTES = 8  # a function attribute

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
    """Each function returns a status for `check`."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        out, node = POINTER(c_void_p), POINTER(KernelNode)
        self.load_module = self._bind("cuModuleLoadData", out, c_char_p)
        self.get_function = self._bind("cuModuleGetFunction", out, c_void_p, c_char_p)
        self.set_attribute = self._bind("cuFuncSetAttribute", c_void_p, c_int, c_int)
        # Without declared types ctypes converts nothing, which halves the cost of these calls.
        self.launch, self.launch_graph = self._library.cuLaunchKernelEx, self._library.cuGraphLaunch
        self.is_capturing = self._bind("cuStreamIsCapturing", c_void_p, POINTER(c_int))
        self.create_graph = self._bind("cuGraphCreate", out, c_uint)
        self.add_node = self._bind("cuGraphAddKernelNode", out, c_void_p, out, c_size_t, node)
        self.instantiate = self._bind("cuGraphInstantiateWithFlags", out, c_void_p, ctypes.c_ulonglong)
        self.update_node = self._bind("cuGraphExecKernelNodeSetParams", c_void_p, c_void_p, node)
        self.destroy_executable = self._bind("cuGraphExecDestroy", c_void_p)
        self.destroy_graph = self._bind("cuGraphDestroy", c_void_p)
        self._describe = self._bind("cuGetErrorString", c_int, POINTER(c_char_p))

    def _bind(self, name: str, *argument_types: Any) -> Any:
        function = getattr(self._library, name)
        function.argtypes = argument_types
        return function

    def check(self, status: int) -> None:
        if status:
            text = c_char_p(b"unknown error")
            self._describe(status, text)
            kind = MemoryError if status == _OUT_OF_MEMORY else DeviceError
            raise kind(f"CUDA failed with error {status}: {(text.value or b'').decode()}")
