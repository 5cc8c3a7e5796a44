"""NVIDIA cards, drivers and Tritons other than this machine's: with fakes, and by compiling offline."""

import json
import sys
import tomllib

import numpy as np
import pytest
from packaging.requirements import Requirement

import tensight as ts
from support import fake_cuda, processes
from support.offline import CompileForCuda
from tensight.backends.cuda import blas, compiler, toolchain

SURVEY = """
    import json, sys
    from support import fake_cuda
    fake_cuda.install(**{machine})
    sys.path.insert(0, {folder!r})
    from tensight import backends
    backends._found["webgpu"] = "left out"
    auto = backends.get_device("auto")
    rows = [row for row in backends.survey() if row.name.startswith("cuda")]
    print(json.dumps([str(auto), auto.tensor_cores, rows]))
"""
BOTH = {"ptxas": "12.9.86", "ptxas-blackwell": "13.4.59"}
CUDA_12 = {"driver": 12040, "nvrtc": (12, 4)}

needs_scripts = pytest.mark.skipif(sys.platform == "win32", reason="the fake ptxas is a script")


@pytest.fixture
def survey(tmp_path):
    """What "auto" picks, its `tensor_cores`, and the rows of `tensight devices` for CUDA."""

    def run(triton="3.9.0", assemblers=BOTH, **machine):
        fake_cuda.write_triton(tmp_path, triton, assemblers)
        hidden = dict.fromkeys(("PATH", "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"), "")
        program = SURVEY.format(machine=machine, folder=str(tmp_path))
        return json.loads(processes.run(program, TENSIGHT_CACHE_DIR=str(tmp_path), **hidden))

    return run


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ({"cards": [75], "driver": 11040, "lacking": ["cuLaunchKernelEx"]}, "CUDA 11.4; install driver 525"),
        ({"cards": [75], "lacking": ["cuGraphLaunch"]}, "has no cuGraphLaunch"),
        ({"cards": [61]}, "sm_61, but CUDA 13 compiles only for sm_75 and later; install tensight's cuda12"),
        ({"cards": [70]}, "install tensight's cuda12"),
        ({"cards": [86], "driver": 12080}, "update the driver, or install tensight's cuda12"),
    ],
)
def test_a_gpu_that_cannot_work_says_why_and_auto_passes_it_over(survey, machine, reason):
    auto, _, [(_, usable, detail)] = survey(**machine)
    assert (auto, usable) == ("cpu", False)
    assert reason in detail


@needs_scripts
@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ({"cards": [61], **CUDA_12}, "Ampere or later"),
        ({"cards": [130]}, "from compute_121) (tensor cores unused"),
        ({"cards": [86], "triton": "3.5.1"}, "Triton 3.5.1 is untested; install one from 3.6 to 3.9"),
        ({"cards": [86], "triton": "3.10.0"}, "Triton 3.10.0 is untested"),
        ({"cards": [86], "assemblers": {}}, "no ptxas for sm_86"),
        ({"cards": [90], "assemblers": {"ptxas": "13.0.88"}, **CUDA_12}, "needs a driver for CUDA 13"),
        ({"cards": [90], "assemblers": {"ptxas": "12.8.93"}}, "ptxas 12.8.93 is unsafe for sm_90"),
    ],
)
def test_where_only_tensor_cores_cannot_work_the_portable_kernels_run(survey, machine, reason):
    auto, tensor_cores, [(_, usable, detail)] = survey(**machine)
    assert (auto, tensor_cores, usable) == ("cuda:0", 0, True)
    assert "portable kernels run" in detail
    assert reason in detail


@needs_scripts
@pytest.mark.parametrize(
    "machine",
    [
        {"triton": "3.6.0", "assemblers": {"ptxas": "12.8.93", "ptxas-blackwell": "12.9.86"}},
        {"triton": "3.7.0+git9b1c2d3"},
        {"triton": "3.9.0", **CUDA_12},
    ],
)
def test_a_tested_triton_is_used_under_any_name_and_is_found_without_importing_it(survey, machine):
    assert survey(cards=[90], **machine) == ["cuda:0", 90, [["cuda:0", True, "Card, sm_90"]]]


def test_a_card_that_is_too_old_does_not_hide_another(survey):
    auto, _, rows = survey(cards=[61, 75])
    assert auto == "cuda:1"
    assert [row[:2] for row in rows] == [["cuda:1", True], ["cuda:0", False]]
    assert "cuda12" in rows[1][2]


def test_using_the_second_gpu_leaves_the_first_alone(tmp_path):
    program = """
        import threading, numpy as np, tensight as ts
        from support import fake_cuda
        machine = fake_cuda.install([75, 75])

        def work():
            x = ts.asarray(np.ones(9, np.float32), device="cuda:1") + 1
            with x.device.library_stream():
                machine.runtime_call()
            x.device.with_stream(lambda: 7, x.device.allocator, MemoryError).share_across_streams(x.buffer)
            ts.synchronize()
            print(machine.get_device())

        work()
        (thread := threading.Thread(target=work)).start()
        thread.join()
        print(machine.contexts, set(machine.work))
        machine.set_device(0)
        work()
        print(machine.current - 1, set(machine.work))
    """
    printed = processes.run(program, TENSIGHT_CACHE_DIR=str(tmp_path))
    assert printed.splitlines() == ["0", "0", "{1} {1}", "0", "0 {1}"]


def test_a_missing_cublas_is_named(monkeypatch):
    pathfinder = pytest.importorskip("cuda.pathfinder")

    def missing(name):
        raise pathfinder.DynamicLibNotFoundError(name)

    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", missing)
    with pytest.raises(ts.DeviceError, match="cuBLAS library was not found; install"):
        blas._library.__wrapped__()


def test_a_card_newer_than_nvrtc_gets_ptx():
    nvrtc = pytest.importorskip("cupy").cuda.nvrtc
    device = CompileForCuda(990, tensor_cores=False)
    ts.asarray(np.ones(9, np.float16), device=device) + 1
    assert f".target sm_{max(nvrtc.getSupportedArchs())}".encode() in device.built[0].image


class _WithDriver(CompileForCuda):
    def __init__(self, capability, cuda_major):
        super().__init__(capability)
        self.cuda_major = cuda_major

    def compile(self, kernel, variant):
        self.built.append(compiler.build(kernel, variant, self.capability, self.cuda_major))


@pytest.mark.filterwarnings("error:TRITON")
@pytest.mark.parametrize("capability", [90, 120])
def test_triton_s_cubin_suits_the_driver_whatever_is_in_the_cache(capability):
    pytest.importorskip("triton")
    for cuda_major in 13, 12:
        device = _WithDriver(capability, cuda_major)
        a = ts.asarray(np.ones((256, 256), np.float16), device=device)
        a @ a
        (cubin,) = [cubin for cubin in device.built if cubin.block is None]
        assembler = toolchain.find_toolchain(capability, cuda_major).assembler_version
        assert int(assembler.partition(".")[0]) <= cuda_major
        assert (b"release 13." in cubin.image) == assembler.startswith("13.")


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", [86, 120])
def test_the_largest_tiles_fit_an_rtx_card_s_shared_memory(capability):
    pytest.importorskip("triton")
    device = _WithDriver(capability, 12)

    def zeros(dtype, *shape):
        return ts.asarray(np.zeros(shape, dtype), device=device)

    for dtype, queries, head in ("f4", 64, 128), ("f4", 64, 32), ("f4", 640, 128), ("f2", 640, 256):
        keys = zeros(dtype, 2, 640, head)
        ts.attention(zeros(dtype, 2, queries, head), keys, keys, mask=zeros("f4", queries, 640))
    a = zeros("f2", 1536, 1536)
    ts.matmul(a, a, bias=a[0])
    ts.conv2d(zeros("f2", 4, 256, 128, 128), zeros("f2", 256, 256, 3, 3), padding=1)
    ts.nearest(zeros("f4", 3000, 128), zeros("f4", 3000, 128))
    sizes = [cubin.shared_bytes for cubin in device.built if cubin.block is None]
    assert len(sizes) >= 7
    assert 48 << 10 < max(sizes) <= 99 << 10


def _versions(requirements, name, **system):
    parsed = [each for each in map(Requirement, requirements) if each.name == name]
    applying = [each.specifier for each in parsed if not each.marker or each.marker.evaluate(system)]
    return lambda version: bool(applying) and all(version in specifier for specifier in applying)


def test_requirements_can_be_met_beside_any_pytorch_and_on_an_intel_mac():
    project = tomllib.loads((processes.ROOT / "pyproject.toml").read_text())["project"]
    for extra in "cuda12", "cuda13":
        allows = _versions(project["optional-dependencies"][extra], "triton", sys_platform="linux")
        assert all(map(allows, ("3.1.0", "3.5.1", "3.12.0")))
    for machine, has_later_wheels in ("x86_64", False), ("arm64", True):
        allows = _versions(
            project["dependencies"], "llvmlite", sys_platform="darwin", platform_machine=machine
        )
        assert allows("0.45.1")
        assert allows("0.46.0") == has_later_wheels
