"""Fakes of NVIDIA's driver, CuPy and Triton's files. They replace the real ones, so use a fresh interpreter."""

import ctypes
import sys
import threading
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace

NVRTC_ARCHITECTURES = {
    (12, 4): (50, 52, 60, 61, 70, 75, 80, 86, 87, 89, 90),
    (13, 0): (75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121),
}


class Machine(threading.local):
    """Each thread's current context, by CUDA 12's rules. The context of GPU n is the number n + 1, and 0 is none.

    `contexts` collects the GPUs on which one was created, and `work` the GPU that was current at each call.
    """

    current = default = 0

    def __init__(self, contexts, work):
        self.contexts, self.work = contexts, work

    def retain(self, context, device):
        self.contexts.add(device.value)
        context.value = device.value + 1

    def get_device(self):
        return self.current - 1 if self.current else self.default

    def set_device(self, index):
        self.contexts.add(index)
        self.current, self.default = index + 1, index

    def runtime_call(self, *_, **__):
        """With no context, the runtime starts one on the default GPU."""
        if not self.current:
            self.set_device(self.default)
        self.driver_call()
        return SimpleNamespace(ptr=0)

    def driver_call(self, *_):
        self.work.append(self.current - 1)

    @contextmanager
    def device(self, index):
        previous = self.get_device()
        self.set_device(index)
        yield
        self.set_device(previous)


class _Library:
    def __init__(self, machine, version, lacking):
        self._lacking = lacking
        self._functions = {
            "cuDriverGetVersion": lambda out: setattr(out, "value", version),
            "cuDeviceGet": lambda out, index: setattr(out, "value", index),
            "cuDevicePrimaryCtxRetain": machine.retain,
        }
        self._other = machine.driver_call

    def __getattr__(self, name):
        if name in self._lacking:
            raise AttributeError(f"undefined symbol: {name}")
        return lambda *args: self._functions.get(name, self._other)(*args) or 0


def install(cards, driver=13000, nvrtc=(13, 0), lacking=()):
    """`cards` are capabilities, `driver` is CUDA's version as the driver gives it, and `lacking` names functions."""
    machine, load = Machine(set(), []), ctypes.CDLL

    def load_library(name, *args, **options):
        is_driver = name in ("libcuda.so.1", "nvcuda.dll")
        return _Library(machine, driver, lacking) if is_driver else load(name, *args, **options)

    def properties(index):
        major, minor = divmod(cards[index], 10)
        return {"name": b"Card", "major": major, "minor": minor, "multiProcessorCount": 20}

    class Event:
        __init__ = record = __del__ = lambda *_, **__: machine.runtime_call() and None
        ptr = 0

    ctypes.CDLL = load_library
    sys.modules["cupy"] = cupy = ModuleType("cupy")
    sys.modules["cupy.cuda"] = cupy.cuda = cuda = ModuleType("cupy.cuda")
    cupy.ndarray, cuda.Device, cuda.Event = type("ndarray", (), {}), machine.device, Event
    cuda.alloc = machine.runtime_call
    cuda.get_current_stream = lambda index: SimpleNamespace(ptr=0)
    cuda.driver = SimpleNamespace(
        ctxGetCurrent=lambda: machine.current,
        ctxSetCurrent=lambda context: setattr(machine, "current", context),
    )
    cuda.runtime = SimpleNamespace(
        getDeviceCount=lambda: len(cards),
        getDeviceProperties=properties,
        getDevice=machine.get_device,
        setDevice=machine.set_device,
        memcpyDefault=4,
        **dict.fromkeys(
            ("memcpyAsync", "streamSynchronize", "streamWaitEvent", "deviceSynchronize"), machine.runtime_call
        ),
    )
    cuda.nvrtc = SimpleNamespace(
        getVersion=lambda: nvrtc,
        getSupportedArchs=lambda: NVRTC_ARCHITECTURES[nvrtc],
        createProgram=lambda *_: None,
        compileProgram=lambda *_: None,
        getCUBIN=lambda program: b"",
        destroyProgram=lambda program: None,
    )
    return machine


def write_triton(folder, version, assemblers):
    """Write a fake Triton that has no package metadata and cannot be imported. `assemblers` maps names to versions."""
    tools = folder / "triton/backends/nvidia/bin"
    tools.mkdir(parents=True)
    (folder / "triton/__init__.py").write_text(f"__version__ = '{version}'\nraise SystemExit('imported')\n")
    for name, release in assemblers.items():
        (tools / name).write_text(f"#!{sys.executable} -S\nprint('Cuda compilation tools, V{release}')\n")
        (tools / name).chmod(0o755)
