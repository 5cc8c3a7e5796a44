"""A short set of operations, and ways to run their machine code for a processor that this machine is not."""

import ctypes
import subprocess
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tensight as ts
from support.periodic import draw
from tensight.backends import BufferRange
from tensight.backends.cpu import compiler
from tensight.backends.cpu.device import CpuDevice
from tensight.backends.device import HandleWord
from tensight.backends.slots import number_bits
from tensight.kernel import bfloat16
from tensight.kernel.codegen.llvm import print_llvm


class Machine(NamedTuple):
    processor: compiler.Processor
    emulator: tuple
    linker: str
    loader: Path
    """The dynamic loader, beside which the C library lies."""


AARCH64 = Machine(
    compiler.Processor("aarch64-unknown-linux-gnu", "cortex-a72", "+neon"),
    ("qemu-aarch64", "-cpu", "cortex-a72"),
    "aarch64-linux-gnu-ld",
    Path("/usr/aarch64-linux-gnu/lib/ld-linux-aarch64.so.1"),
)
NEHALEM = Machine(
    compiler.Processor("x86_64-unknown-linux-gnu", "nehalem", "-avx,-f16c,-fma"),
    ("qemu-x86_64", "-cpu", "Nehalem"),
    "ld",
    Path("/lib64/ld-linux-x86-64.so.2").resolve(),
)


def _operations(device):
    def on(*shape, dtype="f4"):
        return ts.asarray(draw(shape, dtype), device=device)

    x, rows, image = on(1031), on(37, 67), on(1, 16, 19, 23)
    halves = ts.asarray(np.arange(1 << 16, dtype="u2").view("f2"), device=device)
    yield "to float16", True, (x * 1e4).astype("f2")
    yield "from float16", True, halves.astype("f4")
    yield "bfloat16", True, x.astype(bfloat16()).astype("f4")
    yield "rint", True, ts.rint(halves.astype("f4"))
    yield "floor", True, ts.floor(x.astype("f8") * 9)
    yield "floor_divide", True, on(1031, dtype="i4") // 7
    yield "exp", False, ts.exp(x)
    yield "sin", False, ts.sin(x * 1e4)
    yield "gelu", False, ts.gelu(x * 3)
    yield "sum", False, rows.sum(0)
    yield "cumsum", True, ts.cumsum(on(1031, dtype="i1"))
    yield "mask", True, x[x > 0]
    yield "top_k", True, ts.top_k(rows, 5)[1]
    yield "softmax", False, ts.softmax(rows)
    yield "matmul", False, rows @ rows.T
    yield "attention", False, ts.attention(*[on(2, 35, 24)] * 3)
    yield "conv2d", False, ts.conv2d(image, on(16, 16, 3, 3), padding=1)
    yield "max_pool2d", True, ts.max_pool2d(image.astype("f2"), 3, 2)
    yield "resize", False, ts.resize(image, (11, 31))
    yield "svd", False, ts.linalg.svd(on(9, 3, 3), compute_uv=False)
    for metric in "l2", "hamming":
        descriptors = on(150, 32, dtype="i1")
        yield metric, True, ts.nearest(descriptors[:50], descriptors[50:], metric=metric).indices


def results(device):
    return {name: np.asarray(result) for name, _, result in _operations(device)}


def check(found):
    """Against this machine's results, which the rest of the suite compares with float64."""
    for name, is_exact, result in _operations("cpu"):
        expected = np.asarray(result)
        if is_exact:
            np.testing.assert_array_equal(found[name], expected, err_msg=name, strict=True)
        else:
            np.testing.assert_allclose(
                found[name], expected, 1e-6, 2e-6 * np.abs(expected).max(), err_msg=name
            )


def pretend(name, features):
    """Make this process, which has used no device yet, compile for an older processor of its own kind."""
    compiler.llvm.get_host_cpu_name = lambda: name
    compiler.llvm.get_host_cpu_features = lambda: compiler.llvm.targets.FeatureMap(
        {feature[1:]: feature[0] == "+" for feature in features.split(",")}
    )
    compiler.host.cache_clear()


_BASE, _SLOTS_BYTES = 1 << 32, 4096
# Maps its standard input, a file, at _BASE. That holds the number of vectors, the slots, and then the arrays.
_MAIN = f"""
define void @_start() "stackrealign" {{
  %size = call i64 @lseek(i32 0, i64 0, i32 2)
  %file = call ptr @mmap(ptr inttoptr (i64 {_BASE} to ptr), i64 %size, i32 3, i32 17, i32 0, i64 0)
  %vectors = load i64, ptr %file
  %slots = getelementptr i64, ptr %file, i64 1
  call void @run(ptr %slots, i64 0, i64 %vectors)
  call void @_exit(i32 0)
  unreachable
}}
declare i64 @lseek(i32, i64, i32)
declare ptr @mmap(ptr, i64, i32, i32, i32, i64)
declare void @run(ptr, i64, i64)
declare void @_exit(i32)
"""


class Emulated(CpuDevice):
    """Links each kernel into a program, and runs each launch under qemu on a copy of its arrays.

    Python stays outside the emulator, where NumPy's BLAS may be set to instructions that the emulated processor lacks.
    """

    def __init__(self, machine, folder):
        super().__init__(machine.processor.target)
        self._machine, self._folder, self._numbers, self.launches = machine, folder, count(), 0
        (folder / "main.o").write_bytes(compiler.build(_MAIN, machine.processor))

    def compile(self, kernel, variant):
        (processor, _, linker, loader), program = self._machine, self._folder / f"kernel{next(self._numbers)}"
        code = compiler.build(print_llvm(kernel.trace(variant, self.target)), processor)
        program.with_suffix(".o").write_bytes(code)
        inputs = [self._folder / "main.o", program.with_suffix(".o"), loader.with_name("libc.so.6")]
        options = ["-o", program, "-rpath", loader.parent, "-dynamic-linker", loader]
        subprocess.run([linker, *inputs, *options], check=True)
        return program

    def prepare(self, steps):
        return lambda handles: [self._launch(step, handles) for step in steps]

    def _launch(self, step, handles):
        spans = {}
        for window in (arg for arg in step.args if isinstance(arg, BufferRange)):
            low, high = spans.get(window.memory, (window.low, window.high))
            spans[window.memory] = min(low, window.low), max(high, window.high)
        before, starts = bytearray(_SLOTS_BYTES), {}
        for memory, (low, high) in spans.items():
            before += bytes((handles[memory] + low - len(before)) % 64)  # the copy is aligned as the array is
            starts[memory] = len(before) - low
            before += ctypes.string_at(handles[memory] + low, high - low)
        width, height = step.grid
        given = [handles[x.number] if type(x) is HandleWord else x for x in step.args]
        args = [
            _BASE + starts[x.memory] + x.first if isinstance(x, BufferRange) else number_bits(x)
            for x in given
        ]
        slots = np.int64([-(-width // self.target.lanes) * height, width, height, *args]).tobytes()
        before[: len(slots)] = slots
        (path := self._folder / "memory").write_bytes(before)
        with path.open("r+b") as file:
            subprocess.run([*self._machine.emulator, step.code], stdin=file, check=True)
        after, self.launches = path.read_bytes(), self.launches + 1
        for memory, (low, high) in spans.items():
            span = slice(starts[memory] + low, starts[memory] + high)
            if after[span] != before[span]:  # an input may be read-only
                ctypes.memmove(handles[memory] + low, after[span], high - low)
