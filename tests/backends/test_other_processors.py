"""Machine code for processors that lack some of this one's instructions, or have others."""

import os
import platform
import shutil
import subprocess
import sys

import pytest

import tensight as ts
from support import other_processors, processes
from tensight.backends.cpu import compiler
from tensight.backends.cpu.symbols import undefined_symbols

needs_x86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="this is not an x86")

CALLING = """
define void @run(ptr %at) {
  call void @absent_everywhere(ptr %at)
  call void @own(ptr %at)
  ret void
}
define void @own(ptr %at) noinline {
  store i32 1, ptr %at
  ret void
}
declare void @absent_everywhere(ptr)
"""


@pytest.mark.parametrize("triple", ["x86_64-unknown-linux-gnu", "arm64-apple-darwin", "x86_64-apple-darwin"])
def test_an_object_file_s_undefined_symbols_are_listed(triple):
    code = compiler.build(CALLING, compiler.Processor(triple, "generic", ""))
    assert undefined_symbols(code) == ["absent_everywhere"]


def test_code_that_calls_a_missing_function_is_refused():
    with pytest.raises(ts.DeviceError, match="calls absent_everywhere, which no library"):
        compiler.load(CALLING)


@needs_x86
@pytest.mark.parametrize(
    "machine", ["core2 -sse4.1,-f16c", "x86-64 +avx2,-f16c,-fma"], ids=["old", "virtual"]
)
def test_an_x86_without_f16c_or_fma_rounds_as_numpy_does(machine):
    if "+avx2" in machine and "+avx2" not in compiler.host().features:
        pytest.skip("this processor has no AVX2")
    program = f"""
        import numpy as np, tensight as ts
        from support import other_processors
        other_processors.pretend(*{machine!r}.split())

        def same(found, expected):
            found, known = np.asarray(found), ~np.isnan(expected)
            assert found.dtype == expected.dtype and (np.isnan(found) != known).all()
            assert found[known].tobytes() == expected[known].tobytes()

        halves = np.arange(1 << 16, dtype="u2").view("f2")
        same(ts.asarray(halves).astype("f4"), exact := halves.astype("f4"))
        ties = (exact[:-1] + exact[1:]) / 2
        bits = np.concatenate([exact, ties, np.float32([65520, -65520, 1e-45, 3e38])]).view("u4")
        bits = np.concatenate([bits - 1, bits, bits + 1, np.random.default_rng(0).integers(0, 1 << 32, 9999, "u4")])
        x = bits.view("f4")
        same(ts.asarray(x).astype("f2"), x.astype("f2"))
        same(ts.floor(halves), np.floor(halves))
        same(ts.rint(wide := x.astype("f8")), np.rint(wide))
        print(ts.asarray(x).device.description)
    """
    assert processes.run(program).startswith(machine.split()[0])


def _require(**found):
    """Keywords are Debian's packages."""
    if missing := [name.replace("_", "-") for name, is_there in found.items() if not is_there]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"install Debian's {', '.join(missing)}")


def _check_emulated(machine, folder):
    device = other_processors.Emulated(machine, folder)
    found = other_processors.results(device)
    assert device.launches >= len(found)
    other_processors.check(found)


@pytest.mark.exhaustive
@needs_x86
def test_operations_on_an_emulated_x86_without_avx(tmp_path):
    machine = other_processors.NEHALEM
    _require(qemu_user=shutil.which(machine.emulator[0]), binutils=shutil.which(machine.linker))
    ask = "import llvmlite.binding as b; print(b.get_host_cpu_name(), b.get_host_cpu_features().flatten())"
    name, features = subprocess.check_output(
        [*machine.emulator, sys.executable, "-c", ask], text=True
    ).split()
    assert {"-avx", "-f16c", "-fma"} <= set(features.split(","))
    detected = machine.processor._replace(name=name, features=features)
    _check_emulated(machine._replace(processor=detected), tmp_path)


@pytest.mark.exhaustive
def test_operations_on_an_emulated_aarch64(tmp_path):
    machine = other_processors.AARCH64
    _require(
        qemu_user=shutil.which(machine.emulator[0]),
        binutils_aarch64_linux_gnu=shutil.which(machine.linker),
        libc6_arm64_cross=machine.loader.exists(),
    )
    _check_emulated(machine, tmp_path)
