"""Prints a kernel as WGSL.

Binding 0 holds the grid's size and then one slot for each parameter: a number, or an array's first element
within its binding. The arrays that the kernel uses follow from binding 1; an adapter may allow only eight.
"""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from tensight.kernel.codegen.c_like import COMMON_SPELLINGS, CLikePrinter
from tensight.kernel.codegen.uniformity import has_barrier, unproven_tests
from tensight.kernel.ir import Access, DType, Function, Memory, Op, bool_, f16, f32, i32, i64, u32, u64, walk

_PRELUDE = """\
// Never written. It keeps infinities out of constant expressions, where they are errors.
var<private> opaque_zero: u32;

// One Newton step, so that the root of a perfect square is exact.
fn exact_sqrt(square: f32) -> f32 {
  let root = sqrt(square);
  return select(root, root + fma(-root, root, square) * (0.5 / root), square > 1e-30 && square < 1e38);
}

// pack2x16float may round toward zero, and is undefined on overflow.
fn to_half(value: f32) -> u32 {
  let size = bitcast<u32>(value) & 0x7fffffffu;
  var half = (size - 0x38000000u + 0xfffu + ((size >> 13u) & 1u)) >> 13u;
  if (size < 0x38800000u) { half = u32(round(abs(value) * 16777216.0)); }
  if (size >= 0x47800000u) { half = select(0x7c00u, 0x7e00u, size > 0x7f800000u); }
  return half | ((bitcast<u32>(value) >> 16u) & 0x8000u);
}
"""


# wgpu extends an integer by the signedness of the result, not by its own, so these conversions take two steps.
_WIDENED_FIRST = {(i32, u64): i64, (u32, i64): u64}


class _WgslPrinter(CLikePrinter):
    types: ClassVar[Mapping[str, str]] = {
        "bool": "bool", "int32": "i32", "uint32": "u32", "int64": "i64", "uint64": "u64",
        "float32": "f32", "float64": "f64",
    }  # fmt: skip
    spellings: ClassVar[Mapping[str, str]] = COMMON_SPELLINGS | {
        "let": "let {0}: {type} = {1};",
        "var": "var {0}: {type} = {1};",
        "loop": "loop {",
        "select": "select({2}, {1}, {0})",
        "cast": "{type}({0})",
        "bitcast": "bitcast<{type}>({0})",
        "shl": "{0} << u32({1})",
        "shr": "{0} >> u32({1})",
        "abs": "abs({0})",
        "sqrt": "sqrt({0})",
        "sqrt.float32": "exact_sqrt({0})",
        "to_half": "i32(to_half({0}))",
        "from_half": "unpack2x16float(u32({0})).x",
        "rsqrt": "inverseSqrt({0})",
        "unknown_zero": "width >> 31u",  # always 0, but the compiler cannot know that
        # The remainder of a negative number is undefined in Vulkan, and wrong on NVIDIA's cards.
        "rem": "{0} - {0} / {1} * {1}",
        "exp2": "exp2({0})",
        "rint": "round({0})",
        "popcount": "countOneBits({0})",
        "atomic_add": "atomicAdd(&{attr}[{attr}_first + {0}], {1});",
        "atomic_max": "atomicMax(&{attr}[{attr}_first + {0}], {1});",
        "shuffle": "subgroupShuffle({0}, u32({1}))",
        "shuffle_xor": "subgroupShuffleXor({0}, {attr}u)",
        "shuffle_up": "subgroupShuffle({0}, local_index % 32u - select(0u, {attr}u, local_index % 32u >= {attr}u))",
        "ballot": "bitcast<i32>(subgroupBallot({0}).x)",
        "barrier": "workgroupBarrier();",
    }

    def __init__(self, function: Function, all_writable: bool) -> None:
        super().__init__(function)
        self.broadcast = unproven_tests(function, all_writable=all_writable)
        """The tests around barriers whose condition is taken from thread 0, so that WGSL knows it to be uniform."""
        self.keeps_spare_threads = has_barrier(function.body) and (
            function.block[1] > 1 or not function.padded
        )
        """Whether threads past the grid's edge must stay for the barriers, while others of their workgroup work."""
        # A binding has one element type. If all its accesses are aligned, that is a vector of as many 32-bit words as
        # the narrowest of them. Otherwise the count is 0, and the elements are scalars.
        self.words: dict[Memory, int] = {}
        for access in (accesses := [op.attr for op in walk(function.body) if isinstance(op.attr, Access)]):
            whole = access.packed or (access.aligned and access.memory.dtype.itemsize == 4)
            words = math.gcd(access.width, 4) if whole else 0
            self.words[access.memory] = min(self.words.get(access.memory, 4), words)
        self.halves = {
            memory
            for memory in self.words
            if memory.dtype == f16 and memory.written and function.target.has_float16
        } - {access.memory for access in accesses if access.packed}
        """The float16 arrays that are written an element at a time, which with WGSL's own f16 needs no atomics."""

    def condition(self, test: Op, value: str) -> str:
        if test not in self.broadcast:
            return value
        self.line(f"if (local_index == 0u) {{ agreed = u32({value}); }}")
        self.line(f"let agreed{test.number} = workgroupUniformLoad(&agreed) != 0u;")
        return f"agreed{test.number}"

    def statement(self, op: Op) -> None:
        is_write = op.kind in ("store", "atomic_add", "atomic_max") and op.attr.memory.space != "local"
        if is_write and self.keeps_spare_threads:
            self.line("if (in_grid) {")
            super().statement(op)
            self.line("}")
        elif op.kind == "cast" and (op.args[0].dtype, op.dtype) in _WIDENED_FIRST:
            self.line(self.spell("var", op.args[0].dtype, f"c{op.number}", self.name(op.args[0])))
            wide = f"{self.type(_WIDENED_FIRST[op.args[0].dtype, op.dtype])}(c{op.number})"
            self.line(self.spell("let", op.dtype, self.name(op), self.spell("bitcast", op.dtype, wide)))
        else:
            super().statement(op)

    def enter_grid(self) -> None:
        """Defines x and y. A return that only some threads of a workgroup take may not come before a barrier."""
        across, down = self.function.block
        # An axis holds only 65,535 workgroups, so they are numbered across two.
        self.line("let number = group.y * groups.x + group.x;")
        self.line(f"let columns = u32(width + {across - 1}) / {across}u;")
        self.line(f"let top = i32(number / columns * {down}u);")
        x = f"i32(number % columns * {across}u + local_index % {across}u)"
        y = f"top + i32(local_index / {across}u)" if down > 1 else "top"
        if self.keeps_spare_threads:  # they repeat a thread at the edge, and store nothing
            self.line("if (top >= height) { return; }")
            self.line(f"let in_grid = {y} < height{'' if self.function.padded else f' && {x} < width'};")
            x, y = x if self.function.padded else f"min({x}, width - 1)", f"min({y}, height - 1)"
        self.line(f"let x = {x};")
        self.line(f"let y = {y};")
        if not self.keeps_spare_threads:
            self.line(f"if (y >= height{'' if self.function.padded else ' || x >= width'}) {{ return; }}")

    def literal(self, number: float, dtype: DType) -> str:
        if dtype == bool_:
            return str(number).lower()
        if not math.isfinite(number):
            return f"{self.type(dtype)}(bitcast<f32>({np.float32(number).view(np.uint32):#x}u | opaque_zero))"
        if dtype == u64:  # a literal without a suffix must fit int64
            return f"{number}lu"
        if dtype == i64:  # no literal is the least int64
            return f"i64({number + 1} - 1)" if number < 0 else f"i64({number})"
        return f"{self.type(dtype)}({float(np.float32(number)) if dtype == f32 else number!r})"

    def element_type(self, memory: Memory) -> str:
        if words := self.words.get(memory):
            word = self.type(memory.dtype) if memory.dtype.itemsize == 4 else "i32"
            return f"vec{words}<{word}>" if words > 1 else word
        if memory in self.halves:
            return "f16"
        # WGSL has no other types under 32 bits. Neighbouring elements share a word, so stores to it must be atomic.
        if memory.dtype.itemsize < 4:
            return "atomic<u32>" if memory.written else "u32"
        return "atomic<i32>" if memory.atomic else self.type(memory.dtype)

    def _vectors(self, access: Access, index: str) -> list[str]:
        """The binding's elements that an aligned access covers."""
        memory, words = access.memory, self.words[access.memory] or 1
        first = f"{self._position(memory, index)} / {4 * words // memory.dtype.itemsize}u"
        return [f"{memory.name}[{first} + {number}u]" for number in range(access.width // words)]

    def _position(self, memory: Memory, index: str, part: int = 0) -> str:
        first = f"{memory.name}_first + " if memory.space == "argument" else ""
        return f"u32({first}{index} + {part})"

    def _packed(self, memory: Memory, at: str) -> tuple[str, str, str]:
        """The word, first bit and bit count of a narrow element."""
        size = 8 * memory.dtype.itemsize
        return f"{memory.name}[{at} / {32 // size}u]", f"({at} % {32 // size}u * {size}u)", f"{size}u"

    def _element(self, memory: Memory, at: str) -> str:
        if memory.dtype.itemsize >= 4:
            return f"atomicLoad(&{memory.name}[{at}])" if memory.atomic else f"{memory.name}[{at}]"
        if memory in self.halves:
            return f"f32({memory.name}[{at}])"
        word, shift, size = self._packed(memory, at)
        word = f"atomicLoad(&{word})" if memory.written else word
        if memory.dtype == f16:
            return f"unpack2x16float({word} >> {shift}).x"
        if memory.dtype.kind == "i":
            return f"extractBits(bitcast<i32>({word}), {shift}, {size})"
        return f"{'bool' if memory.dtype == bool_ else 'i32'}(extractBits({word}, {shift}, {size}))"

    def load(self, op: Op, index: str, mask: str | None) -> list[str]:
        memory, width, _, packed, _ = op.attr
        if (words := self.words[memory]) or packed:
            parts = []
            for number, vector in enumerate(self._vectors(op.attr, index)):
                if not words:
                    vector = f"bitcast<i32>({f'atomicLoad(&{vector})' if memory.written else vector})"
                self.line(f"let {(name := f'w{op.number}_{number}')} = {vector};")
                parts += [f"{name}.{part}" for part in "xyzw"[:words]] if words > 1 else [name]
        else:
            parts = [self._element(memory, self._position(memory, index, part)) for part in range(width)]
        # Reading out of bounds is harmless in WGSL, so a masked load needs no branch.
        return [f"select({self.type(op.dtype)}(), {part}, {mask})" for part in parts] if mask else parts

    def store(self, access: Access, index: str, values: Sequence[str]) -> None:
        memory = access.memory
        if (words := self.words[memory]) or access.packed:
            for number, vector in enumerate(self._vectors(access, index)):
                parts = ", ".join(values[number * words : (number + 1) * words])
                plain = f"{vector} = {self.element_type(memory)}({parts});"
                self.line(plain if words else f"atomicStore(&{vector}, bitcast<u32>({values[number]}));")
            return
        for part, value in enumerate(values):
            at = self._position(memory, index, part)
            if memory.atomic:
                self.line(f"atomicStore(&{memory.name}[{at}], {value});")
            elif memory.dtype.itemsize >= 4:
                self.line(f"{memory.name}[{at}] = {value};")
            elif (
                memory in self.halves
            ):  # WGSL's own conversion may round toward zero, so it gets an exact value
                self.line(f"{memory.name}[{at}] = f16(unpack2x16float(to_half({value})).x);")
            else:
                word, shift, size = self._packed(memory, at)
                bits = f"to_half({value})" if memory.dtype == f16 else f"bitcast<u32>(i32({value}))"
                self.line(f"atomicAnd(&{word}, insertBits(~0u, 0u, {shift}, {size}));")
                self.line(f"atomicOr(&{word}, insertBits(0u, {bits}, {shift}, {size}));")


def print_wgsl(function: Function, *, all_writable: bool = False) -> str:
    """The source of a kernel. `all_writable` serves a launch that reads and writes one buffer, which WebGPU
    allows only if none of its bindings is read-only.
    """
    printer = _WgslPrinter(function, all_writable)
    across, down = function.block
    slots = [("width", i32), ("height", i32)]
    declarations: list[str] = []
    for parameter in function.parameters:
        if isinstance(parameter, Op):
            slots.append((parameter.attr, parameter.dtype))
            continue
        slots.append((f"{parameter.name}_first", i32))
        if not parameter.used:
            continue
        mode = "read_write" if parameter.written or all_writable else "read"
        declarations.append(
            f"@group(0) @binding({len(declarations) + 1}) var<storage, {mode}> "
            f"{parameter.name}: array<{printer.element_type(parameter)}>;"
        )
    fields = ", ".join(f"{name}: {printer.type(dtype)}" for name, dtype in slots)
    declarations += [f"struct Slots {{ {fields} }}", "@group(0) @binding(0) var<uniform> slots: Slots;"]
    for name, _ in slots:
        printer.line(f"let {name} = slots.{name};")
    for memory in function.scratch:
        length = -(-memory.size // (printer.words.get(memory) or 1))
        array = f"{memory.name}: array<{printer.element_type(memory)}, {length}>;"
        if memory.space == "shared":
            declarations.append(f"var<workgroup> {array}")
        else:
            printer.line(f"var {array}")
    if printer.broadcast:
        declarations.append("var<workgroup> agreed: u32;")
    printer.enter_grid()
    printer.block(function.body)
    head = (
        f"@compute @workgroup_size({across * down}) fn main(@builtin(workgroup_id) group: vec3<u32>, "
        "@builtin(num_workgroups) groups: vec3<u32>, @builtin(local_invocation_index) local_index: u32) {"
    )
    return "\n".join(
        [*["enable f16;"] * bool(printer.halves), _PRELUDE, *declarations, head, *printer.lines, "}\n"]
    )
