"""Windows resets a GPU that one submission keeps busy for two seconds, so each stays within `launch_limit`."""

import math

import numpy as np
import pytest

import tensight as ts
from support.devices import required
from support.neighbours import check_nearest
from support.offline import CompileOnly
from support.products import check_attention, check_float32_product
from tensight.backends.webgpu.device import WebGpuDevice
from tensight.kernel import Target

LIMIT = 1 << 20


def draw(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype("f4") for shape in shapes]


@pytest.fixture
def limited(monkeypatch):
    """A device with a small limit, and the work in each of its submissions."""
    real = required("webgpu")
    device, submissions = WebGpuDevice(real.index, real.adapter), [0]
    device.launch_limit = LIMIT
    queue = device._queue
    dispatch, submit = queue.dispatch, queue._gpu.queue.submit

    def counted(*args):
        dispatch(*args)
        submissions[-2 if queue._encoder is None else -1] += args[-1]  # the call may have submitted it

    monkeypatch.setattr(queue, "dispatch", counted)
    monkeypatch.setattr(queue._gpu.queue, "submit", lambda buffers: (submissions.append(0), submit(buffers)))
    return device, submissions


@pytest.mark.parametrize(("queries", "keys"), [(300, 100), (1000, 4)])
def test_attention(limited, queries, keys):
    device, submissions = limited
    check_attention(device, *draw((5, queries, 32), *[(5, keys, 32)] * 2), causal=True)
    assert max(submissions) <= LIMIT < 5 * queries * keys * 64 <= sum(submissions)


@pytest.mark.parametrize(
    "shapes",
    [[(200, 150), (150, 170)], [(900, 4, 64), (900, 64, 8)], [(5000, 8), (8, 60)]],
    ids=["square", "few rows", "short sums"],
)
def test_a_product(limited, shapes):
    device, submissions = limited
    check_float32_product(device, *draw(*shapes))
    assert max(submissions) <= LIMIT < math.prod(shapes[0]) * shapes[1][-1] <= sum(submissions)


def test_products_in_a_row(limited):
    device, submissions = limited
    (host,) = draw((96, 96))
    a = power = ts.asarray(host, device=device)
    for _ in range(7):
        power = power @ a
    exact = np.linalg.matrix_power(host.astype(float), 8)
    np.testing.assert_allclose(power, exact, atol=1e-5 * abs(exact).max())
    assert [work for work in submissions if work] == [96**3] * 7


def test_convolutions_and_inverses(limited):
    device, submissions = limited
    images, weight, matrices = draw((6, 8, 30, 30), (8, 8, 3, 3), (2000, 6, 6))
    found = ts.conv2d(ts.asarray(images, device=device), ts.asarray(weight, device=device))
    np.testing.assert_allclose(found, ts.conv2d(images, weight), atol=1e-4)
    assert max(submissions) <= LIMIT < found.size * 72 <= sum(submissions)
    matrices, before = matrices + 10 * np.eye(6, dtype="f4"), sum(submissions)
    found = ts.linalg.inv(ts.asarray(matrices, device=device))
    np.testing.assert_allclose(found, np.linalg.inv(matrices), atol=1e-6)
    assert max(submissions) <= LIMIT < sum(submissions) - before


def test_nearest_neighbours(limited):
    device, submissions = limited
    check_nearest(device, *draw((200, 32), (500, 32)), 2, "l2")
    assert max(submissions) <= LIMIT < 200 * 500 * 32 <= sum(submissions)


class Planned(CompileOnly):
    """Has WebGPU's limit, and only notes the work of each launch."""

    launch_limit = WebGpuDevice.launch_limit

    def __init__(self):
        super().__init__(Target("webgpu", 32))
        self.parallelism, self.work = 4096, []

    def compile(self, kernel, variant):
        return kernel

    def prepare(self, steps):
        self.work += [step.work for step in steps]
        return super().prepare(steps)


@pytest.mark.parametrize(
    ("call", "shape", "work"),
    [
        (lambda x: ts.attention(x, x, x), (12, 16384, 64), 12 * 16384**2 * 128),
        (lambda x: ts.attention(x, x, x), (65536, 64), 65536**2 * 128),
        (lambda x: x @ x, (5000, 5000), 5000**3),
        (lambda x: ts.einsum("ik,jk->ij", x, x), (5000, 5000), 5000**3),
        (lambda x: ts.nearest(x, x), (50_000, 128), 50_000**2 * 128),
    ],
    ids=["attention", "one head", "matmul", "einsum", "nearest"],
)
def test_large_calls_are_planned_within_the_real_limit(call, shape, work):
    device = Planned()
    call(ts.asarray(np.zeros(shape, "f4"), device=device))
    assert max(device.work) <= device.launch_limit < work <= sum(device.work)


def test_targets_are_split_where_one_block_of_queries_is_too_much_work():
    device = Planned()
    device.launch_limit = LIMIT
    ts.nearest(*(ts.asarray(x, device=device) for x in draw((200, 32), (500, 32))), 2)
    assert max(device.work) <= LIMIT < 200 * 500 * 32 <= sum(device.work)
