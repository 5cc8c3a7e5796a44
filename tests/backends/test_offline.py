"""Code for hardware that this machine may not have: it must at least compile, and Triton's must interpret."""

import os

import numpy as np
import pytest

import tensight as ts
from support import processes
from support.offline import CompileForCuda, CompileForProcessor
from support.tour import STOPS
from tensight.backends.cpu.compiler import Processor, host
from tensight.ops.neighbors.lower import SetPairs
from tensight.ops.neighbors.match import match_sets

SEARCHES = [("l2", "f4", 128), ("l2", "u1", 33), ("cosine", "f2", 256), ("hamming", "u1", 61)]
SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}


def search(device):
    for metric, dtype, width in SEARCHES:
        a = ts.asarray(np.zeros((300, width), dtype), device=device)
        ts.match(a, a, metric=metric, ratio=0.8, mutual=True)
    spans = ts.asarray(np.zeros((4, 3), np.int32), device=device)
    match_sets(ts.asarray(np.zeros((300, 128), np.uint8), device=device), SetPairs(spans, 100), 0.8)


def extract(device):
    ts.vision.extract(np.zeros((64, 64, 3), np.uint8), mask=np.ones((64, 64)), max_keypoints=9, device=device)


@pytest.fixture
def nvrtc():
    pytest.importorskip("cupy")
    pytest.importorskip("triton")


@pytest.mark.sweep(keep=lambda capability: capability == 90)
@pytest.mark.parametrize("capability", [80, 89, 90])
def test_tensor_core_kernels_compile_and_fit_the_card(nvrtc, capability):
    device = CompileForCuda(capability)
    search(device)
    triton = [cubin for cubin in device.built if cubin.block is None]
    assert len(triton) >= len(SEARCHES)
    assert all(cubin.image.startswith(b"\x7fELF") for cubin in device.built)
    assert max(cubin.shared_bytes for cubin in triton) <= SHARED_MEMORY[capability]


@pytest.mark.exhaustive
def test_portable_kernels_compile_as_cuda(nvrtc):
    device = CompileForCuda(75, tensor_cores=False)
    search(device)
    extract(device)
    assert {"coarse_search_tiled_kernel", "gaussian_blurs_kernel", "sift_descriptor_histograms_kernel"} <= {
        cubin.name for cubin in device.built
    }


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "processor",
    [
        Processor("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
        Processor("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f,+avx512bw"),
        Processor("x86_64-unknown-linux-gnu", "haswell", "+avx2"),
        Processor("x86_64-unknown-linux-gnu", "alderlake", "+avx2,+avxvnni"),
    ],
    ids=lambda processor: processor.name,
)
def test_kernels_compile_for_other_processors(processor):
    device = CompileForProcessor(processor)
    # The suite itself builds and runs every family for this machine's kind of processor, up to its width.
    is_covered = (
        processor.target.pair_dot == host().target.pair_dot and processor.target.lanes <= host().target.lanes
    )
    for name in ("matching", "sift") if is_covered else STOPS:
        STOPS[name](device)
    assert len(device.built) > 20
    assert all(code.startswith(b"\x7fELF") for code in device.built)


@pytest.mark.exhaustive
def test_triton_s_coarse_search_finds_the_neighbours_in_the_interpreter(nvrtc):
    program = f"""
        import numpy as np
        from support.neighbours import check_match, check_nearest, check_sets, descriptors, with_partners
        from support.offline import Interpreted
        rng, device = np.random.default_rng(0), Interpreted(90)
        for metric, dtype, width in {SEARCHES}:
            a = descriptors(rng, 150, width, dtype)
            b = with_partners(rng, a, descriptors(rng, 700, width, dtype))
            check_nearest(device, a, b, 3, metric)
            assert check_match(device, a, b, metric, ratio=0.9, mutual=True) > 10
        assert check_sets(device, "u1", 400) > 100
        print(device.interpreted)
    """
    assert processes.run(program, TRITON_INTERPRET="1") == str(3 * len(SEARCHES) + 2)


def test_triton_needs_no_compiler_and_no_pytorch_and_asks_for_a_folder(nvrtc, tmp_path):
    program = f"""
        import os, sys, numpy as np, tensight as ts
        from support.offline import CompileForCuda
        a = ts.asarray(np.zeros((300, 32), "u1"), device=CompileForCuda(90))
        try: ts.nearest(a, a)
        except ts.DeviceError as error: print(error)
        os.environ["TRITON_CACHE_DIR"] = {str(tmp_path)!r}
        ts.nearest(a, a)
        print("torch" in sys.modules)
    """
    printed = processes.run(program, PATH="", TRITON_CACHE_DIR=os.devnull, TENSIGHT_CACHE_DIR=os.devnull)
    assert printed.endswith("set TRITON_CACHE_DIR\nFalse")
