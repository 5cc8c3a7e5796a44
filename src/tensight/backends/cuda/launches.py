"""Runs a list of steps on a stream: one by one at first, and as a graph once the list proves to recur."""

import ctypes
import threading
import weakref
from array import array
from collections.abc import Sequence
from ctypes import c_int, c_void_p
from itertools import compress
from typing import NamedTuple

from tensight.backends.cuda.compiler import Cubin
from tensight.backends.cuda.driver import Driver, KernelNode, LaunchConfig
from tensight.backends.device import Step
from tensight.backends.fork import ForkGuard
from tensight.backends.slots import append_slots

# Building a graph costs about as much as launching its kernels five times.
_RUNS_BEFORE_GRAPH = 2
_FEWEST_GRAPH_STEPS = 4

fork_guard = ForkGuard("CUDA")


class Code(NamedTuple):
    function: c_void_p
    cubin: Cubin


class Launches:
    def __init__(self, driver: Driver, steps: Sequence[Step]) -> None:
        self._driver = driver
        self._lock = threading.Lock()
        self._slots = array("q")
        self._uses: dict[int, list[tuple[int, int, int]]] = {}  # by handle: step, slot and offset
        starts, grids = [], []
        for number, (code, (width, height), args) in enumerate(steps):
            starts.append(len(self._slots))
            if block := code.cubin.block:
                grids.append((-(-width // block[0]) * -(-height // block[1]), 1, 1))
                args = [width, height, *args]
            else:
                grids.append((width, height, 1))
                *own, scratch = args
                args = [*compress(own, code.cubin.taken), scratch, 0]  # the last is for Triton's profiler
            for slot, handle, offset in append_slots(self._slots, args):
                self._uses.setdefault(handle, []).append((number, slot, offset))
        first = self._slots.buffer_info()[0]
        self._pointers = array("q", range(first, first + 8 * len(self._slots), 8))
        self._configs = [
            LaunchConfig(grid, (code.cubin.threads, 1, 1), code.cubin.shared_bytes)
            for (code, _, _), grid in zip(steps, grids, strict=True)
        ]
        self._calls = [
            (ctypes.byref(config), code.function, c_void_p(self._pointers.buffer_info()[0] + 8 * start), None)
            for (code, _, _), config, start in zip(steps, self._configs, starts, strict=True)
        ]
        self._stream = 0
        self._handles = dict.fromkeys(self._uses, -1)
        self._runs = 0
        self._graph: c_void_p | None = None
        self._nodes: list[tuple[c_void_p, KernelNode]] = []
        self._stale: set[int] = set()

    def run(self, handles: list[int], stream: int) -> None:
        driver = self._driver
        with self._lock:
            for handle, uses in self._uses.items():
                if (address := handles[handle]) != self._handles[handle]:
                    self._handles[handle] = address
                    for step, slot, offset in uses:
                        self._slots[slot] = address + offset
                        self._stale.add(step)
            self._runs += 1
            if len(self._calls) >= _FEWEST_GRAPH_STEPS and self._runs > _RUNS_BEFORE_GRAPH:
                capturing = c_int()
                driver.check(driver.is_capturing(stream, capturing))
                if not capturing.value:  # the caller's own capture takes kernels, not graphs
                    self._replay(stream)
                    return
            if stream != self._stream:
                self._stream = stream
                for config in self._configs:
                    config.stream = stream
            for call in self._calls:
                if status := driver.launch(*call):
                    driver.check(status)

    def _replay(self, stream: int) -> None:
        driver = self._driver
        if self._graph is None:
            self._graph = self._build_graph()
        else:
            for step in self._stale:
                driver.check(driver.update_node(self._graph, *self._nodes[step]))
        self._stale.clear()
        driver.check(driver.launch_graph(self._graph, stream))

    def _build_graph(self) -> c_void_p:
        driver, graph, executable = self._driver, c_void_p(), c_void_p()
        driver.check(driver.create_graph(graph, 0))
        weakref.finalize(self, _destroy, driver, graph, executable).atexit = False
        self._nodes = []
        for config, (_, function, arguments, _) in zip(self._configs, self._calls, strict=True):
            node = c_void_p()
            details = KernelNode(function, config.grid, config.block, config.shared_bytes, arguments)
            after = ctypes.pointer(self._nodes[-1][0]) if self._nodes else None
            driver.check(driver.add_node(node, graph, after, after is not None, details))
            self._nodes.append((node, details))
        driver.check(driver.instantiate(executable, graph, 0))
        return executable


def _destroy(driver: Driver, graph: c_void_p, executable: c_void_p) -> None:
    if not fork_guard.inherited:
        driver.destroy_executable(executable)
        driver.destroy_graph(graph)
