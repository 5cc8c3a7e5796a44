import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensight as ts
from support import processes
from support.devices import required
from support.neighbours import check_nearest, descriptors
from tensight import backends
from tensight.backends.cuda.compiler import Cubin
from tensight.backends.cuda.kernels import CompiledKernel
from tensight.backends.cuda.launches import Launcher
from tensight.backends.pool import MemoryPool

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")


def test_devices_are_listed_best_first_and_auto_takes_the_first(device):
    found = ts.devices()
    assert backends.get_device(device) in found
    assert backends.get_device("auto") is found[0]
    assert not found[0].software
    assert all(backends.get_device(str(each)) is each for each in found)


def test_a_wrong_or_missing_device_is_an_error_not_a_fallback(device):
    with pytest.raises(ValueError, match="unknown device 'gpu'"):
        ts.asarray([1], device="gpu")
    with pytest.raises(ts.DeviceError, match=f"{device}:99.* this machine has"):
        ts.asarray([1], device=f"{device}:99")


def test_hidden_cuda_says_why():
    program = """
        import tensight as ts
        try: ts.asarray([1], device="cuda")
        except ts.DeviceError as error: print(error)
    """
    assert "driver" in processes.run(program, CUDA_VISIBLE_DEVICES="")


def test_importing_loads_no_other_array_library_and_no_back_end():
    program = """
        import sys, tensight
        heavy = ("torch", "jax", "cv2", "cupy", "triton", "wgpu", "llvmlite", "ml_dtypes")
        print([name for name in heavy if name in sys.modules])
    """
    assert processes.run(program) == "[]"


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no CPU affinity")
@pytest.mark.parametrize(("setup", "asked"), [("pass", "1"), ("os.sched_setaffinity(0, cores[:1])", "8")])
def test_threads_follow_omp_num_threads_and_affinity(setup, asked):
    program = f"""
        import os, threading, numpy as np, tensight as ts
        cores = sorted(os.sched_getaffinity(0))
        {setup}
        a = np.random.default_rng(0).random((2000, 128), np.float32)
        assert (ts.nearest(a, a).indices[:, 0] == np.arange(2000)).all()
        print(threading.active_count())
    """
    assert processes.run(program, OMP_NUM_THREADS=asked) == "1"


def test_work_on_the_thread_pool_is_complete_when_a_call_returns():
    """Short calls from several threads, with pauses in which the workers fall asleep."""

    def repeat(size):
        x = np.arange(size, dtype=np.int32)
        for step in range(300):
            assert ts.sum(ts.add(x, step % 3)) == size * (size - 1) // 2 + step % 3 * size
            time.sleep(0.001 * (step % 50 == 0))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(repeat, [150_000, 400_001, 1_000_003]))


def test_threads_may_call_operations_at_once(device):
    def work(seed):
        rng = np.random.default_rng(seed)
        for _ in range(6):
            check_nearest(device, descriptors(rng, 150, 128, "f4"), descriptors(rng, 400, 128, "f4"), 2)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


@needs_fork
def test_after_fork_the_cpu_works_and_a_gpu_says_why_not(device):
    program = f"""
        import os, sys, numpy as np, tensight as ts
        a = np.random.default_rng(0).random((600, 128), np.float32)
        def works(device):
            with ts.on(device):
                return (ts.nearest(a, a).indices[:, 0] == np.arange(600)).all()
        assert works("{device}")
        if os.fork() == 0:
            try: print(works("{device}"))
            except ts.DeviceError as error: print(error)
            print(works("cpu"), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0 and works("{device}")
    """
    first, second = processes.run(program).splitlines()
    assert first == "True" if device == "cpu" else "after fork" in first and "spawn" in first
    assert second == "True"


def test_work_is_ordered_on_the_caller_s_cuda_stream(cupy):
    slow_fill = cupy.RawKernel(
        """extern "C" __global__ void fill(float* out) {
            for (long long start = clock64(); clock64() - start < 20000000;) {}
            out[threadIdx.x] = threadIdx.x;
        }""",
        "fill",
    )
    for _ in range(32):  # enough for the launches to become a graph
        with cupy.cuda.Stream(non_blocking=True):
            a, b = cupy.zeros((256, 1), "f4"), cupy.arange(255, -1, -1, dtype="f4")[:, None]
            slow_fill((1,), (256,), (a,))
            doubled = ts.nearest(a, b).indices * 2
            assert doubled.get().ravel().tolist() == list(range(510, -1, -2))


@pytest.mark.parametrize(("block", "grid"), [((32, 1), (32, 2**32 + 1)), (None, (1, 65536))])
def test_a_launch_past_cuda_s_grid_is_refused_not_wrapped(block, grid):
    step = backends.Step(CompiledKernel(None, Cubin(b"", "kernel", 32, block=block)), grid, [0])
    with pytest.raises(ValueError, match="past CUDA's grid"):
        Launcher(None, [step], int)


def test_freed_memory_is_reused_and_live_memory_is_not(device):
    allocate = backends.get_device(device).allocate

    def where(buffer):
        return getattr(buffer.handle, "block", buffer.handle)

    first = allocate(1_234_567)
    place = where(first)
    assert where(allocate(1_234_567)) != place
    del first
    assert place in [where(buffer) for buffer in [allocate(1_234_567) for _ in range(4)]]


def test_the_pool_keeps_to_its_limit_and_empties_itself_before_giving_up():
    held = []

    def create(size):
        if sum(held) + size > 100:
            raise MemoryError
        held.append(size)
        return size

    pool = MemoryPool(create, held.remove, limit=50)
    for size in (10, 20, 30, 5):
        pool.take(size)
    assert sorted(held) == [5, 30]
    lease = pool.take(95)
    assert held == [lease.block.size]
    with pytest.raises(MemoryError):
        pool.take(10)


def test_keeping_results_does_not_move_a_program_s_scratch(monkeypatch):
    x = ts.ones(50, "float32", device=required("webgpu"))
    chain, bound = ts.compile(lambda x: (((x + 1) * 2 + 3) * 4).copy()), []
    kept = [chain(x)]
    create = x.device._gpu.create_bind_group
    monkeypatch.setattr(x.device._gpu, "create_bind_group", lambda **how: bound.append(0) or create(**how))
    kept += [chain(x) for _ in range(10)]
    assert len(bound) == 10  # only the last step's, which writes the result
    assert {result.tolist()[0] for result in kept} == {28}
