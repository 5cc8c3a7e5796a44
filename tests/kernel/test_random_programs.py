"""Every printer must give what NumPy gives, on random programs."""

import numpy as np
import pytest

from support.devices import build_device
from support.offline import CompileForCuda, CompileForProcessor
from support.programs import RandomProgram
from tensight.backends.cpu.compiler import Processor
from tensight.kernel.codegen import llvm, wgsl

QUICK = range(6)
seeds = pytest.mark.parametrize(
    "seed", [*QUICK, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(len(QUICK), 60))]
)


@seeds
def test_a_random_program_gives_numpy_s_results(every_path, seed):
    for found, expected in zip(*RandomProgram(seed, every_path).results(), strict=True):
        np.testing.assert_array_equal(found, expected)


@seeds
def test_a_random_program_compiles_as_cuda(seed):
    pytest.importorskip("cupy")
    RandomProgram(seed, device := CompileForCuda(75, tensor_cores=False)).results()
    assert device.built[-1].name == "program_kernel"


@pytest.mark.parametrize("seed", QUICK[:2])
@pytest.mark.parametrize(
    "processor",
    [
        Processor("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
        Processor("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f,+avx512bw"),
    ],
    ids=lambda processor: processor.name,
)
def test_a_random_program_compiles_for_other_processors(processor, seed):
    RandomProgram(seed, device := CompileForProcessor(processor)).results()
    assert device.built[-1].startswith(b"\x7fELF")


def _unsigned_shifts(patch):
    patch.setitem(llvm._INSTRUCTIONS, "shr", ("", "lshr", "lshr"))


def _unmasked_assignments(patch):
    assign = llvm._LlvmPrinter.assign
    patch.setattr(llvm._LlvmPrinter, "assign", lambda *args, masked: assign(*args, masked=False))


def _rounding_down(patch):
    patch.setitem(wgsl._WgslPrinter.spellings, "rint", "floor({0})")


@pytest.mark.parametrize(
    ("path", "plant"),
    [("cpu-neon", _unsigned_shifts), ("cpu-neon", _unmasked_assignments), ("webgpu-minimal", _rounding_down)],
)
def test_a_fault_planted_in_a_printer_is_found(monkeypatch, path, plant):
    device = build_device(path)
    plant(monkeypatch)
    assert not all(all(map(np.array_equal, *RandomProgram(seed, device).results())) for seed in range(20))
