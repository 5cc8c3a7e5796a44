"""Prints a kernel as CUDA C that needs no header."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from tensight.kernel.codegen.c_like import COMMON_SPELLINGS, CLikePrinter
from tensight.kernel.ir import Access, DType, Function, Memory, Op, f16, f32, f64, u64

_PRELUDE = """\
template <class T, int N> struct alignas(sizeof(T) * N) Wide { T part[N]; };
__device__ inline float from_half(unsigned short h) {
  float f; asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h)); return f;
}
__device__ inline unsigned short to_half(float f) {
  unsigned short h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(f)); return h;
}
__device__ inline unsigned short to_bfloat(float f) {
#if __CUDA_ARCH__ >= 800
  unsigned short h; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(h) : "f"(f)); return h;
#else
  const unsigned u = __float_as_uint(f); return f != f ? 0x7FC0 : (u + (u >> 16 & 1) + 0x7FFF) >> 16;
#endif
}
__device__ inline float max_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  float f; asm("max.NaN.f32 %0, %1, %2;" : "=f"(f) : "f"(a), "f"(b)); return f;
#else
  return a > b || a != a ? a : b;
#endif
}
template <class To, class From> __device__ inline To bits(From from) {
  To to; memcpy(&to, &from, sizeof to); return to;
}
"""


class _CudaPrinter(CLikePrinter):
    types: ClassVar[Mapping[str, str]] = {
        "bool": "bool", "int8": "signed char", "uint8": "unsigned char", "int16": "short",
        "uint16": "unsigned short", "int32": "int", "uint32": "unsigned", "int64": "long long",
        "uint64": "unsigned long long", "float16": "unsigned short", "float32": "float", "float64": "double",
    }  # fmt: skip
    spellings: ClassVar[Mapping[str, str]] = COMMON_SPELLINGS | {
        "let": "const {type} {0} = {1};",
        "var": "{type} {0} = {1};",
        "loop": "while (true) {",
        "select": "{0} ? {1} : {2}",
        "cast": "({type}){0}",
        "bitcast": "bits<{type}>({0})",
        "shl": "{0} << {1}",
        "shr": "{0} >> {1}",
        "abs": "fabs({0})",
        "sqrt": "sqrt({0})",
        "unfused_add": "__{attr}add_rn({0}, {1})",
        "unfused_sub": "__{attr}sub_rn({0}, {1})",
        "unfused_mul": "__{attr}mul_rn({0}, {1})",
        "to_half": "to_half({0})",
        "from_half": "from_half({0})",
        "to_bfloat": "to_bfloat({0})",
        "library1": "{attr}({0})",
        "library2": "{attr}({0}, {1})",
        "rsqrt": "rsqrt({0})",
        "max_or_nan": "max_or_nan({0}, {1})",
        "shuffle": "__shfl_sync(~0u, {0}, {1})",
        "exp2": "exp2f({0})",
        "rint": "rint({0})",
        "popcount": "__popc({0})",
        "atomic_add": "atomicAdd({attr} + {0}, {1});",
        "atomic_max": "atomicMax({attr} + {0}, {1});",
        "barrier": "__syncthreads();",
        "ballot": "__ballot_sync(~0u, {0})",
        "shuffle_xor": "__shfl_xor_sync(~0u, {0}, {attr})",
        "shuffle_up": "__shfl_up_sync(~0u, {0}, {attr})",
    }

    def literal(self, number: float, dtype: DType) -> str:
        if dtype == f32:
            return f"__uint_as_float({np.float32(number).view(np.uint32):#x}u)"
        if dtype == f64:
            return f"__longlong_as_double({np.float64(number).view(np.int64)}ll)"
        return f"(({self.type(dtype)}){int(number)}{'ull' if dtype == u64 else 'll'})"

    def _wide(self, access: Access) -> str:
        return f"Wide<{'int' if access.packed else self.type(access.memory.dtype)}, {access.width}>"

    def load(self, op: Op, index: str, mask: str | None) -> list[str]:
        memory, width, aligned, packed, _ = access = op.attr
        elements = [f"{memory.name}[{index} + {part}]" for part in range(width)]
        if aligned:
            wide = self._wide(access)
            loaded = f"*(const {wide}*)({memory.name} + {index})"
            self.line(f"const {wide} v{op.number} = {f'{mask} ? {loaded} : {wide}()' if mask else loaded};")
            mask = None
            elements = [f"v{op.number}.part[{part}]" for part in range(width)]
        if memory.dtype == f16 and not packed:
            elements = [f"from_half({element})" for element in elements]
        return [f"{mask} ? {element} : 0" for element in elements] if mask else elements

    def store(self, access: Access, index: str, values: Sequence[str]) -> None:
        memory = access.memory
        narrow = "to_half" if memory.dtype == f16 else f"({self.type(memory.dtype)})"
        values = values if access.packed else [f"{narrow}({value})" for value in values]
        if access.aligned:
            wide = self._wide(access)
            self.line(f"*({wide}*)({memory.name} + {index}) = {wide}{{{{{', '.join(values)}}}}};")
        else:
            for part, value in enumerate(values):
                self.line(f"{memory.name}[{index} + {part}] = {value};")

    def parameter(self, parameter: Memory | Op) -> str:
        if isinstance(parameter, Op):
            return f"{self.type(parameter.dtype)} {parameter.attr}"
        const = "" if parameter.written else "const "
        return f"{const}{self.type(parameter.dtype)}* __restrict__ {parameter.name}"


def print_cuda(function: Function) -> str:
    """The source of a kernel. Its blocks are numbered along x alone, because CUDA allows only 65,535 along y."""
    printer = _CudaPrinter(function)
    index = printer.type(function.index_type)
    across, down = function.block
    parameters = ", ".join(
        [f"{index} width", f"{index} height", *map(printer.parameter, function.parameters)]
    )
    for memory in function.scratch:
        space = "__shared__ __align__(16) " if memory.space == "shared" else ""
        printer.line(f"{space}{printer.type(memory.dtype)} {memory.name}[{memory.size}];")
    printer.line(f"const unsigned columns = (width + {across - 1}) / {across};")
    # Most grids are one row or one column of blocks, and a division takes longer than a short kernel's work.
    printer.line("unsigned row = blockIdx.x < columns ? 0 : blockIdx.x;")
    printer.line("if (row && columns > 1) row /= columns;")
    printer.line(
        f"const {index} x = ({index})(blockIdx.x - row * columns) * {across} + threadIdx.x % {across};"
    )
    printer.line(f"const {index} y = ({index})row * {down} + threadIdx.x / {across};")
    printer.line(f"if (y >= height{'' if function.padded else ' || x >= width'}) return;")
    printer.block(function.body)
    head = f'extern "C" __global__ void __launch_bounds__({across * down}) {function.name}_kernel({parameters}) {{'
    return "\n".join([_PRELUDE, head, *printer.lines, "}\n"])
