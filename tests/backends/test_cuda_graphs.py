"""Each run must give its kernels that run's addresses, whether by direct launches or by a new or updated graph."""

import ctypes
import weakref

import numpy as np
import pytest

import tensight as ts
from support.devices import required
from tensight.backends import BufferRange, Step
from tensight.backends.cuda import graphs
from tensight.backends.cuda.compiler import Cubin
from tensight.backends.cuda.kernels import CompiledKernel
from tensight.backends.cuda.launches import Launcher


def address_in(arguments):
    """The address of the kernel's one array, which follows the grid's two sizes."""
    return ctypes.cast(arguments, ctypes.POINTER(ctypes.POINTER(ctypes.c_int64)))[2][0]


class FakeDriver:
    """Copies arguments when CUDA's would, and lists the addresses that kernels ran on."""

    def __init__(self):
        self.ran, self.graphs, self.direct, self.capturing = [], [], 0, False

    def check(self, status):
        assert not status

    def is_capturing(self, stream, answer):
        answer.value = self.capturing

    def launch(self, config, function, arguments, extra):
        self.direct += 1
        self.ran.append(address_in(arguments))

    def create_graph(self, graph, flags):
        self.graphs.append([])
        graph.value = len(self.graphs)

    def add_node(self, node, graph, after, count, kernel):
        self.graphs[graph.value - 1].append(address_in(kernel.arguments))
        node.value = len(self.graphs[graph.value - 1])

    def instantiate(self, executable, graph, flags):
        executable.value = graph.value

    def update_node(self, executable, node, kernel):
        self.graphs[executable.value - 1][node.value - 1] = address_in(kernel.arguments)

    def launch_graph(self, executable, stream):
        assert not self.capturing
        self.ran += self.graphs[executable.value - 1]

    destroy_executable = destroy_graph = id


@pytest.fixture(autouse=True)
def _no_other_graphs(monkeypatch):
    monkeypatch.setattr(graphs, "_live_graphs", weakref.WeakSet())


def prepared(count):
    code, driver = CompiledKernel(None, Cubin(b"", "kernel", 32, block=(32, 1))), FakeDriver()
    steps = [Step(code, (1, 1), [BufferRange(number % 3, number, 0, 0)]) for number in range(count)]
    return driver, Launcher(driver, steps, lambda: 7).run


@pytest.mark.parametrize("choices", [1, 2, 5])
@pytest.mark.parametrize("count", [1, 3, 8])
def test_every_run_has_its_own_addresses(count, choices):
    (driver, run), rng = prepared(count), np.random.default_rng(count)
    for _ in range(3000):
        handles, driver.capturing = (1000 * rng.integers(choices, size=3)).tolist(), rng.random() < 0.1
        run(handles)
        assert driver.ran == [handles[number % 3] + number for number in range(count)]
        driver.ran.clear()
    assert len(driver.graphs) <= 4


def test_a_loop_settles_into_graphs_and_new_addresses_make_none():
    driver, run = prepared(1)
    for iteration in range(200):
        run([1000 * iteration])
    assert not driver.graphs
    for iteration in range(200):
        run([16 * (iteration % 2)])
    assert len(driver.graphs) == 2
    assert driver.direct < 270


def test_short_lists_make_no_graphs_past_the_limit(monkeypatch):
    monkeypatch.setattr(graphs, "_MOST_GRAPHS_IN_PROCESS", 0)
    driver, run = prepared(2)
    for _ in range(100):
        run([16, 32])
    assert (driver.graphs, driver.direct) == ([], 200)


@pytest.mark.parametrize("arrays", [1, 3, 7])
def test_a_loop_on_the_gpu_is_right_at_every_iteration(arrays):
    given = [ts.full(100, n, "int32", device=required("cuda")) for n in range(arrays)]
    total = ts.zeros_like(given[0])
    for iteration in range(300):
        total = total + given[iteration % arrays] * 2
    assert total.tolist() == [2 * sum(iteration % arrays for iteration in range(300))] * 100
