"""Builds cubins from our kernels and from Triton's. Neither needs a GPU."""

from collections.abc import Sequence
from typing import NamedTuple

from tensight.backends.cuda import triton
from tensight.backends.device import DeviceError, TritonKernel
from tensight.kernel import Kernel, Target, Variant
from tensight.kernel.cache import cached
from tensight.kernel.print_cuda import print_cuda

TARGET = Target("cuda", 32)


class Cubin(NamedTuple):
    image: bytes
    name: str
    threads: int
    shared_bytes: int = 0
    taken: Sequence[bool] = ()
    """For Triton, which arguments are passed rather than compiled in."""
    scratch_bytes: int = 0
    """Global memory that each of Triton's programs needs for its tensor descriptors."""
    block: tuple[int, int] | None = None
    """The grid items of one block. None for Triton, whose grid counts blocks."""


def build(kernel: Kernel | TritonKernel, variant: Variant, capability: int) -> Cubin:
    """`capability` is 90 for sm_90."""
    if isinstance(kernel, TritonKernel):
        image, header = triton.build(kernel, variant, capability)
        return Cubin(image, *header)
    from cupy.cuda import nvrtc

    function = kernel.trace(variant, TARGET)
    source = print_cuda(function)
    image = cached([source, str(capability), str(nvrtc.getVersion())], lambda: _nvrtc(source, capability))
    return Cubin(
        image, f"{function.name}_kernel", function.block[0] * function.block[1], block=function.block
    )


def _nvrtc(source: str, capability: int) -> bytes:
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, [f"--gpu-architecture=sm_{capability}", "--std=c++17"])
        # CuPy drops the last byte, taking it for a string's terminator.
        return bytes(nvrtc.getCUBIN(program)) + b"\0"
    except nvrtc.NVRTCError:
        log = nvrtc.getProgramLog(program)
        raise DeviceError(f"NVRTC could not compile a kernel for sm_{capability}: {log}") from None
    finally:
        nvrtc.destroyProgram(program)
