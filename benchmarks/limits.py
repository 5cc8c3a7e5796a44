"""The hardware's measured limits: copy bandwidth and matmul rate."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, lru_cache, partial

import numpy as np

from benchmarks.machine import core_count
from benchmarks.row import Work
from benchmarks.timing import median_seconds


@dataclass(frozen=True)
class Limits:
    bytes_per_second: float  # Read plus written.
    operations_per_second: float
    dtype: str

    def least_seconds(self, work: Work) -> float:
        return max(work.bytes / self.bytes_per_second, work.operations / self.operations_per_second)


def measure_limits(native: str, dtype: str) -> Limits:
    """The limits of "cpu" or "cuda:N", each measured once a run."""
    if native == "cpu":
        return Limits(_cpu_bandwidth(), _cpu_matmul_rate(dtype), dtype)
    index = int(native.removeprefix("cuda:"))
    return Limits(_gpu_bandwidth(index), _gpu_matmul_rate(index, dtype), dtype)


@lru_cache(maxsize=1)
def cuda_copy(moved: int) -> Callable[[], None]:
    """A copy on the GPU that reads and writes `moved` bytes in all. CuPy's own `copy` is half as fast."""
    import cupy

    source, target = cupy.random.random((2, moved // 8), "float32")
    return partial(cupy.copyto, target, source)


def _random_square(dtype: str) -> np.ndarray:
    # Zeros draw less power, and so multiply faster than real data.
    return np.random.default_rng(0).standard_normal((2048, 2048), np.float32).astype(dtype)


@cache
def _cpu_bandwidth() -> float:
    source = np.ones((core_count(), 2**28 // core_count()), np.uint8)
    copy = np.empty_like(source)
    with ThreadPoolExecutor(core_count()) as pool:  # One core cannot fill the memory bus.
        seconds = median_seconds(lambda: list(pool.map(np.copyto, copy, source)), lambda: None)
    return 2 * source.nbytes / seconds


@cache
def _cpu_matmul_rate(dtype: str) -> float:
    square = _random_square(dtype)
    product = np.empty_like(square)
    return 2 * len(square) ** 3 / median_seconds(lambda: np.matmul(square, square, out=product), lambda: None)


@cache
def _gpu_bandwidth(index: int) -> float:
    import cupy

    with cupy.cuda.Device(index) as gpu:
        return 2**30 / median_seconds(cuda_copy(2**30), gpu.synchronize)


@cache
def _gpu_matmul_rate(index: int, dtype: str) -> float:
    import cupy

    with cupy.cuda.Device(index) as gpu:
        square = cupy.tile(cupy.asarray(_random_square(dtype)), (4, 4))
        return 2 * len(square) ** 3 / median_seconds(lambda: square @ square, gpu.synchronize)
