"""Memory over thousands of sizes, and giving it back."""

import gc
import sys

import numpy as np
import pytest

import tensight as ts
from tensight.backends import get_device


def pooled_bytes(device):
    if device == "cuda":
        return sys.modules["cupy"].get_default_memory_pool().free_bytes()
    return get_device(device)._pool.idle_bytes


@pytest.mark.sweep("webgpu")
def test_growing_sizes_keep_a_few_times_the_largest_and_empty_cache_frees_that(device):
    x = ts.asarray(np.ones((20_000, 64), np.float32), device=device)
    ts.empty_cache()
    before = pooled_bytes(device)
    for count in range(200, 20_000, 100 if device == "webgpu" else 10):
        assert (x[:count] * 2).shape == (count, 64)
    assert x.nbytes <= pooled_bytes(device) - before <= 14 * x.nbytes
    ts.empty_cache()
    assert pooled_bytes(device) <= before


def test_thousands_of_sizes_leave_no_python_objects():
    x = np.ones((6000, 8), np.float32)

    def blocks_after(counts):
        for count in counts:
            ts.softmax(ts.add(x[:count], count / 7).T)
        gc.collect()
        return sys.getallocatedblocks()

    warm = blocks_after(range(1000, 6000, 7))
    assert blocks_after(range(1000, 6000)) - warm < 3000
