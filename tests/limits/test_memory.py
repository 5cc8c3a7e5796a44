"""Memory stays flat over many calls, and nothing keeps what the caller has dropped."""

import gc
import json
import sys
import weakref

import numpy as np
import pytest

import tensight as ts
from support import mixed_calls, processes
from support.devices import required

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def check_flat(name, count, plans):
    """Over the second half of the calls, by when the caches of plans are full."""
    program = f"""
        import json
        from support import mixed_calls
        from tensight.graph import dispatch
        dispatch.PLANS_KEPT = {plans}
        print(json.dumps(mixed_calls.run("{name}", {count})))
    """
    _, middle, _, end = json.loads(processes.run(program))
    grown = {what: end[what] - middle[what] for what in end}
    assert grown["kernels"] <= middle["kernels"] // 8, grown  # a rare class of layout may come late
    assert grown["Python blocks"] < count // 8 + 2000 * grown["kernels"], grown
    assert grown["host bytes"] < (8 + 4 * grown["kernels"]) << 20, grown
    assert grown["device bytes"] < 8 << 20, grown


@pytest.mark.exhaustive
def test_memory_is_flat_on_the_cpu():
    check_flat("cpu", 20_000, 8)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["cuda", "webgpu"])
def test_memory_is_flat_over_100_000_calls_on_a_gpu(name, monkeypatch, tmp_path):
    if required(name).software:
        pytest.skip("a software adapter would take too long")
    # With nearly all kernels cached, a compiler would first be loaded late, and take tens of megabytes.
    monkeypatch.setenv("TENSIGHT_CACHE_DIR", str(tmp_path))
    check_flat(
        name, 100_000, 16
    )  # only a size that recurs gets an exact plan, so more would not fill in time


def test_no_cache_keeps_an_operand_or_a_result():
    kept = []
    for call in mixed_calls.CALLS:
        for _ in range(3):
            x = np.ones((300, mixed_calls.WIDTH), np.float32)
            found = call(x, x)
            kept += [weakref.ref(each) for each in (x, found[0] if isinstance(found, tuple) else found)]
    del x, found
    gc.collect()
    assert not any(reference() is not None for reference in kept)


def test_new_functions_layers_and_numbers_compile_nothing(device):
    x = ts.ones((1, 4, 8, 8), "f4", device=device)

    def calls(number):
        ts.fuse(lambda a: a * number + 1)(x)
        ts.compile(lambda a: ts.clip(a, 0, number) ** number)(x)
        ts.nn.Sequential(ts.nn.Conv2d(np.full((4, 4, 3, 3), number, np.float32)), ts.nn.ReLU())(x)
        ts.attention(x, x, x, scale=number)
        return len(x.device._compiled)

    assert calls(2.5) == calls(3.5) == calls(4.5)
