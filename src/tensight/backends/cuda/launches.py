"""Runs a list of steps on a stream: one by one at first, and as a graph once the list proves to recur."""

import bisect
import ctypes
import math
import threading
import weakref
from array import array
from collections.abc import Callable, Sequence
from ctypes import c_int, c_void_p
from itertools import compress
from typing import NamedTuple

from tensight.backends.cuda.compiler import Cubin
from tensight.backends.cuda.driver import Driver, KernelNode, LaunchConfig
from tensight.backends.device import Step
from tensight.backends.fork import ForkGuard
from tensight.backends.slots import Address, append_slots

# Building a graph costs about as much as launching its kernels five times.
_RUNS_BEFORE_GRAPH = 2
_FEWEST_GRAPH_STEPS = 5
_MOST_ACROSS, _MOST_DOWN = 2**31 - 1, 65535  # blocks in a grid

fork_guard = ForkGuard("CUDA")


class Code(NamedTuple):
    function: c_void_p
    cubin: Cubin


class Launches:
    def __init__(self, driver: Driver, steps: Sequence[Step], stream: Callable[[], int]) -> None:
        self._driver, self._current_stream = driver, stream
        self._lock = threading.Lock()
        self._slots = array("q")
        self._addresses: list[Address] = []
        starts, grids = [], []
        for code, (width, height), args in steps:
            starts.append(len(self._slots))
            if block := code.cubin.block:
                grids.append((-(-width // block[0]) * -(-height // block[1]), 1, 1))
                args = [width, height, *args]
            else:
                grids.append((width, height, 1))
                *own, scratch = args
                args = [*compress(own, code.cubin.taken), scratch, 0]  # the last is for Triton's profiler
            if grids[-1][0] > _MOST_ACROSS or grids[-1][1] > _MOST_DOWN:  # ctypes would wrap it
                raise ValueError(
                    f"a launch of {grids[-1][:2]} blocks is past CUDA's grid of {_MOST_ACROSS, _MOST_DOWN}"
                )
            self._addresses += append_slots(self._slots, args)
        self._starts = starts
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
        self._runs_before_graph = _RUNS_BEFORE_GRAPH if len(steps) >= _FEWEST_GRAPH_STEPS else math.inf
        self._graph_handles: list[int] = []
        self._users: dict[int, set[int]] = {}
        """The steps that use each handle."""
        self._graph: c_void_p | None = None
        self._nodes: list[tuple[c_void_p, KernelNode]] = []

    def run(self, handles: list[int]) -> None:
        stream = self._current_stream()
        with self._lock:
            self._runs_before_graph -= 1
            if self._runs_before_graph < 0 and self._replay(handles, stream):
                return
            slots, launch = self._slots, self._driver.launch
            for slot, handle, offset in self._addresses:
                slots[slot] = handles[handle] + offset
            if stream != self._stream:
                self._stream = stream
                for config in self._configs:
                    config.stream = stream
            for call in self._calls:
                if status := launch(*call):
                    self._driver.check(status)

    def _replay(self, handles: list[int], stream: int) -> bool:
        """False if the caller is capturing a graph of their own, which takes kernels but not graphs."""
        driver, capturing = self._driver, c_int()
        driver.check(driver.is_capturing(stream, capturing))
        if capturing.value:
            return False
        if handles != self._graph_handles:
            for slot, handle, offset in self._addresses:
                self._slots[slot] = handles[handle] + offset
            if self._graph is None:
                self._graph = self._build_graph()
            else:
                moved = (steps for n, steps in self._users.items() if handles[n] != self._graph_handles[n])
                for step in set().union(*moved):
                    driver.check(driver.update_node(self._graph, *self._nodes[step]))
            self._graph_handles = list(map(int, handles))  # a handle may carry its owner
        driver.check(driver.launch_graph(self._graph, stream))
        return True

    def _build_graph(self) -> c_void_p:
        driver, graph, executable = self._driver, c_void_p(), c_void_p()
        driver.check(driver.create_graph(graph, 0))
        weakref.finalize(self, _destroy, driver, graph, executable).atexit = False
        self._nodes = []
        for slot, handle, _ in self._addresses:
            self._users.setdefault(handle, set()).add(bisect.bisect(self._starts, slot) - 1)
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
