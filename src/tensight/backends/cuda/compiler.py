"""Builds cubins from our kernels and from Triton's. Neither needs a GPU."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from tensight.backends.builds import Build, Code, Compiler, finished
from tensight.backends.cuda import triton
from tensight.backends.device import DeviceError, TritonKernel
from tensight.kernel import Kernel, Target, Variant
from tensight.kernel.codegen.cuda import print_cuda
from tensight.kernel.ir import Function

TARGET = Target("cuda", 32)
_OLDEST_IN_CUDA_12 = 50  # sm_50


class Cubin(NamedTuple):
    """A compiled kernel, and what is needed to launch it."""

    image: bytes
    name: str
    threads: int
    shared_bytes: int = 0
    is_passed: Sequence[bool] = ()
    """For Triton, which arguments are passed rather than compiled in."""
    scratch_bytes: int = 0
    """Global memory that each of Triton's programs needs for its tensor descriptors."""
    block: tuple[int, int] | None = None
    """The width and height of a block, in threads. None for Triton, whose grid counts blocks."""


@cache
def architecture(capability: int) -> str:
    """What NVRTC builds for. A card newer than it knows gets PTX, which the driver compiles as it loads it."""
    from cupy.cuda import nvrtc

    known = nvrtc.getSupportedArchs()
    if capability in known:
        return f"sm_{capability}"
    if capability > min(known):
        return f"compute_{max(each for each in known if each < capability)}"
    advice = (
        "; install tensight's cuda12 extra in place of cuda13" if capability >= _OLDEST_IN_CUDA_12 else ""
    )
    raise DeviceError(f"CUDA {nvrtc.getVersion()[0]} compiles only for sm_{min(known)} and later{advice}")


def build(
    kernel: Kernel | TritonKernel, variant: Variant, capability: int, cuda_major: int | None = None
) -> Cubin:
    """`capability` is 90 for sm_90. `cuda_major` is that of the driver that must load the result, if any."""
    return finished(start(kernel, variant, capability, cuda_major, lambda cubin: cubin))


def start(
    kernel: Kernel | TritonKernel,
    variant: Variant,
    capability: int,
    cuda_major: int | None,
    load: Callable[[Cubin], Code],
) -> Code | Build:
    """`load` of what `build` returns, if the disk cache has that, and otherwise a `Build` that gives the same."""
    if isinstance(kernel, TritonKernel):
        return triton.start(kernel, variant, capability, cuda_major, lambda *fields: load(Cubin(*fields)))
    from cupy.cuda import nvrtc

    def loaded(image: bytes, name: str, width: int, height: int) -> Code:
        return load(Cubin(image, f"{name}_kernel", width * height, block=(width, height)))

    arch = architecture(capability)
    compiler = Compiler(_printed, partial(_nvrtc, arch=arch), (arch, str(nvrtc.getVersion())))
    return compiler.start(kernel, variant, TARGET, loaded)


def _printed(function: Function) -> tuple[str, list[Any]]:
    return print_cuda(function), [function.name, *function.block]


def _nvrtc(source: str, arch: str) -> bytes:
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, [f"--gpu-architecture={arch}", "--std=c++17"])
        # CuPy drops the last byte, taking it for a string's terminator.
        return bytes((nvrtc.getCUBIN if arch.startswith("sm_") else nvrtc.getPTX)(program)) + b"\0"
    except nvrtc.NVRTCError:
        log = nvrtc.getProgramLog(program)
        raise DeviceError(f"NVRTC could not compile a kernel for {arch}: {log}") from None
    finally:
        nvrtc.destroyProgram(program)
