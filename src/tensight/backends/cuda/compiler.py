"""Builds cubins from our kernels and from Triton's. Neither needs a GPU."""

import json
from functools import cache
from importlib import import_module, metadata, util
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tensight.backends.device import DeviceError, TritonKernel
from tensight.kernel import Kernel, Target, Variant
from tensight.kernel.cache import cached
from tensight.kernel.print_cuda import print_cuda

TARGET = Target("cuda", 32)
_TRITON_OPTIONS = ("num_warps", "num_stages")


class Cubin(NamedTuple):
    image: bytes
    name: str
    threads: int
    shared_bytes: int = 0
    block: tuple[int, int] | None = None
    """The grid items of one block. None for Triton, whose grid counts blocks."""


def build(kernel: Kernel | TritonKernel, variant: Variant, capability: int) -> Cubin:
    """`capability` is 90 for sm_90."""
    if isinstance(kernel, TritonKernel):
        source = Path(str(util.find_spec(kernel.module).origin)).read_text("utf-8")  # type: ignore[union-attr]
        key = [source, kernel.name, repr(variant), str(capability), _triton_version()]
        header, _, image = cached(key, lambda: _triton(kernel, variant, capability)).partition(b"\n")
        return Cubin(image, *json.loads(header))
    from cupy.cuda import nvrtc

    function = kernel.trace(variant, TARGET)
    source = print_cuda(function)
    image = cached([source, str(capability), str(nvrtc.getVersion())], lambda: _nvrtc(source, capability))
    return Cubin(
        image, f"{function.name}_kernel", function.block[0] * function.block[1], block=function.block
    )


@cache
def _triton_version() -> str:
    return metadata.version("triton")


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


def triton_type(form: object) -> str:
    """Triton's name for an argument of a variant."""
    if isinstance(form, np.dtype):
        return f"*{'fp' if form.kind == 'f' else form.kind}{8 * form.itemsize}"
    return "i32" if form is int else "fp32"


def _triton(kernel: TritonKernel, variant: Variant, capability: int) -> bytes:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    function = getattr(import_module(kernel.module), kernel.name)
    constants = dict(variant.constants)
    options = {name: constants.pop(name) for name in _TRITON_OPTIONS}
    types = [triton_type(form) for form in variant.arguments]
    signature = dict(zip(function.arg_names, types + ["constexpr"] * len(constants), strict=True))
    aligned = {(number,): [["tt.divisibility", 16]] for number, kind in enumerate(types) if kind[0] == "*"}
    source = ASTSource(function, signature, constants, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    header = [compiled.metadata.name, 32 * compiled.metadata.num_warps, compiled.metadata.shared]
    return json.dumps(header).encode() + b"\n" + bytes(compiled.asm["cubin"])
