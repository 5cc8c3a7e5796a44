"""Runs a list of steps on a stream: one by one at first, and as a graph once the list proves to recur."""

import threading
from collections.abc import Callable, Sequence
from ctypes import c_int, c_void_p

from tensight import locks
from tensight.backends.cuda.driver import Driver
from tensight.backends.cuda.graphs import GraphCache
from tensight.backends.cuda.kernels import KernelSequence
from tensight.backends.device import Step


class Launcher:
    """Runs one program. Its argument table is filled in place, so a lock admits one thread at a time."""

    def __init__(self, driver: Driver, steps: Sequence[Step], stream: Callable[[], int]) -> None:
        self._driver, self._current_stream, self._stream = driver, stream, 0
        self._lock = locks.interruptible(threading.Lock())
        self._kernels = KernelSequence(steps)
        self._graphs = GraphCache(driver, self._kernels)

    def run(self, handles: list[int]) -> None:
        stream, driver = self._current_stream(), self._driver
        with self._lock:
            # A caller's own graph can capture kernels but not graphs, and never the default stream.
            if not (stream and self._is_capturing(stream)):
                graph = self._graphs.ready.get(key := tuple(handles)) or self._graphs.consider(key)
                if graph:
                    if status := driver.launch_graph(graph.executable, c_void_p(stream) if stream else None):
                        driver.check(status)
                    return
            self._kernels.fill(handles)
            self._launch_each(stream)

    def run_resized(self, slots: bytes, grids: Sequence[tuple[int, int, int]]) -> None:
        """Run a symbolic plan, whose arguments and grids change at each call. It never becomes a graph."""
        stream = self._current_stream()
        with self._lock:
            self._kernels.replace(slots, grids)
            self._launch_each(stream)

    def _launch_each(self, stream: int) -> None:
        if stream != self._stream:
            self._stream = -1  # no stream, in case an interrupt leaves the configs half updated
            for config in self._kernels.configs:
                config.stream = stream
            self._stream = stream
        for call in self._kernels.calls:
            if status := self._driver.launch(*call):
                self._driver.check(status)

    def _is_capturing(self, stream: int) -> bool:
        self._driver.check(self._driver.is_capturing(stream, capturing := c_int()))
        return bool(capturing.value)
