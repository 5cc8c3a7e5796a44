"""LLVM 22 gives a masked `vpternlog` the wrong truth table, which `backends/cpu/fences.py` prevents.

Few test machines have AVX-512, so the functions here are short enough to evaluate their instructions in NumPy.
"""

import ctypes
import re

import llvmlite.binding as llvm
import numpy as np
import pytest

from tensight.backends.cpu import compiler

AVX512 = compiler.Processor("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f,+avx512bw")
_DATA = 1024  # the address of the function's argument; its constants lie below

cases = pytest.mark.parametrize(
    ("bits", "form", "otherwise"),
    [
        (bits, form, otherwise)
        for bits in (32, 64)
        for form in ("or", "xor", "float", "copysign")
        for otherwise in ("a", "b", "zero")
    ],
)


def function(bits, form, otherwise):
    """Of three vectors in a row, the third becomes `where(a < b, copysign(a, b), otherwise)`, as tanh ends."""
    lanes, sign = 512 // bits, -(1 << bits - 1)
    ints, floats = f"<{lanes} x i{bits}>", f"<{lanes} x {'float' if bits == 32 else 'double'}>"
    chosen = ints if form in ("or", "xor") else floats
    signed = {
        "or": f"or {ints} %size, %sign",
        "xor": f"xor {ints} %a, %flip",
        "float": f"bitcast {ints} %joined to {floats}",
        "copysign": f"call {floats} @llvm.copysign.v{lanes}f{bits}({floats} %a.as, {floats} %b.as)",
    }[form]
    return f"""
        define void @run(ptr %data) "min-legal-vector-width"="512" {{
          %second = getelementptr i8, ptr %data, i64 64
          %third = getelementptr i8, ptr %data, i64 128
          %a = load {ints}, ptr %data, align 4
          %b = load {ints}, ptr %second, align 4
          %a.as = bitcast {ints} %a to {chosen}
          %b.as = bitcast {ints} %b to {chosen}
          %zero.as = bitcast {ints} zeroinitializer to {chosen}
          %size = and {ints} %a, splat (i{bits} {~sign})
          %sign = and {ints} %b, splat (i{bits} {sign})
          %joined = or {ints} %size, %sign
          %differ = xor {ints} %a, %b
          %flip = and {ints} %differ, splat (i{bits} {sign})
          %signed = {signed}
          %less = icmp slt {ints} %a, %b
          %result = select <{lanes} x i1> %less, {chosen} %signed, {chosen} %{otherwise}.as
          store {chosen} %result, ptr %third, align 4
          ret void
        }}"""


def is_right(run, bits, otherwise):
    data = np.random.default_rng(0).integers(0, 256, 192, np.uint8)
    a, b, found = data.view(f"i{bits // 8}").reshape(3, -1)
    sign = np.iinfo(a.dtype).min
    expected = np.where(a < b, a & ~sign | b & sign, {"a": a, "b": b, "zero": 0}[otherwise])
    run(data)
    return np.array_equal(found, expected)


def evaluate(assembly, data, bits):
    """Run straight-line AT&T assembly on `data`. An instruction that is not known here is an error."""
    dtype, memory = np.dtype(f"i{bits // 8}"), np.concatenate([np.zeros(_DATA, np.uint8), data])
    state, end = {"%rdi": _DATA}, 0

    def place(operand):
        offset, base, copies = re.fullmatch(r"(\d*)\((%\w+)\)(?:\{1to(\d+)\})?", operand).groups()
        return memory[state[base] + int(offset or 0) :][: 64 // int(copies or 1)]

    def read(operand):
        return np.resize(place(operand), 64).view(dtype) if "(" in operand else state[operand]

    for line in assembly.splitlines():
        name, *operands = re.split(r",?\s+", line.split("#")[0].strip())
        flags = [operands.pop() for operand in operands[::-1] if operand.startswith("{")]
        if name.startswith(".LCPI"):
            state[f"${name[:-1]}"] = end
        elif name in (".long", ".quad"):
            size = 4 if name == ".long" else 8
            memory[end : end + size] = list((int(operands[0], 0) % 256**size).to_bytes(size, "little"))
            end += size
        elif name == "movabsq":
            state[operands[1]] = state[operands[0]]
        elif name.startswith("vpcmpgt"):
            state[operands[2]] = read(operands[1]) > read(operands[0])
        elif name not in ("", "run:", "vzeroupper", "retq") and not name.startswith("."):
            if name.startswith("vpternlog"):
                table, inputs = int(operands[0][1:]), list(map(read, operands[1:]))
                result = np.zeros_like(inputs[0])
                for row in (row for row in range(8) if table >> row & 1):
                    result |= np.bitwise_and.reduce([x if row >> n & 1 else ~x for n, x in enumerate(inputs)])
            elif name.startswith("vpbroadcast"):
                result = read(f"{operands[0]}{{1to{16 if name.endswith('d') else 8}}}")
            else:
                assert name.startswith("vmov"), line
                result = read(operands[0])
            if flags:
                result = np.where(state[flags[-1][1:-1]], result, 0 if "{z}" in flags else read(operands[-1]))
            if "(" in operands[-1]:
                place(operands[-1])[:] = result.view(np.uint8)
            else:
                state[operands[-1]] = result
    data[:] = memory[_DATA:]


@pytest.fixture
def is_compiled_right(monkeypatch):
    monkeypatch.setattr(
        llvm.TargetMachine, "emit_object", lambda self, module: self.emit_assembly(module).encode()
    )

    def check(bits, form, otherwise):
        assembly = compiler.build(function(bits, form, otherwise), AVX512).decode()
        return is_right(lambda data: evaluate(assembly, data, bits), bits, otherwise)

    return check


@cases
def test_a_select_of_merged_bits_is_compiled_right_for_avx512(is_compiled_right, bits, form, otherwise):
    assert is_compiled_right(bits, form, otherwise)


@cases
def test_a_select_of_merged_bits_runs_right_on_this_processor(bits, form, otherwise):
    native = compiler.load(function(bits, form, otherwise))
    run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(native.address)
    assert is_right(lambda data: run(data.ctypes.data), bits, otherwise)


@pytest.mark.skipif(llvm.llvm_version_info[:2] != (22, 1), reason="the fault was seen in LLVM 22.1")
def test_llvm_is_wrong_without_the_fences(is_compiled_right, monkeypatch):
    monkeypatch.setattr(compiler, "fenced", lambda text: None)
    assert not is_compiled_right(32, "or", "b")
