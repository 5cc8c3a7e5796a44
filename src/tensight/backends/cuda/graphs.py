"""A list of kernels as CUDA graphs. Launching a graph of any length takes half as long as launching one kernel."""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import c_void_p

from tensight.backends.cuda.driver import Driver, KernelNode, fork_guard
from tensight.backends.cuda.kernels import KernelSequence

Handles = tuple[int, ...]

_MOST_GRAPHS_PER_PROGRAM = 4  # a loop's arrays alternate among a few addresses
_MOST_COUNTED = 64  # lists of handles whose runs are counted, after which the counts start again
_MOST_GRAPHS_IN_PROCESS = 512  # each takes about 0.1 MB of the GPU's memory
_LAUNCHES_PER_BUILD = 30  # building a graph takes roughly as long as this many launches
_FEWEST_TO_UPDATE = 5  # kernels; launching fewer is quicker than changing a graph's arguments


class _CudaGraph:
    """An instantiated graph that runs the kernels one after another."""

    def __init__(self, driver: Driver, kernels: Sequence[KernelNode]) -> None:
        graph, self.executable = c_void_p(), c_void_p()
        driver.check(driver.create_graph(graph, 0))
        weakref.finalize(self, _destroy, driver, graph, self.executable).atexit = False
        self.nodes: list[c_void_p] = []
        for kernel in kernels:
            after = ctypes.pointer(self.nodes[-1]) if self.nodes else None
            driver.check(driver.add_node(node := c_void_p(), graph, after, after is not None, kernel))
            self.nodes.append(node)
        driver.check(driver.instantiate(self.executable, graph, 0))
        _live_graphs.add(self)


_live_graphs: weakref.WeakSet[_CudaGraph] = weakref.WeakSet()


def _destroy(driver: Driver, graph: c_void_p, executable: c_void_p) -> None:
    if not fork_guard.inherited:
        driver.destroy_executable(executable)
        driver.destroy_graph(graph)


class GraphCache:
    """The graphs of one program. A graph holds its kernels' arguments, so each recurring list of handles has one."""

    def __init__(self, driver: Driver, kernels: KernelSequence) -> None:
        self._driver, self._kernels = driver, kernels
        self.ready: dict[Handles, _CudaGraph] = {}
        self._run_counts: dict[Handles, int] = {}
        self._runs = 0

    def consider(self, given: Handles) -> _CudaGraph | None:
        """Count a run on handles that have no graph. Returns a new or updated one, or None if that would not pay."""
        handles = tuple(map(int, given))  # a handle may be a subclass of int that keeps its memory alive
        if len(self._run_counts) >= _MOST_COUNTED:
            self._run_counts.clear()
        earlier, count = self._run_counts.get(handles, 0), len(self._kernels.calls)
        self._run_counts[handles], self._runs = earlier + 1, self._runs + 1
        recurs = earlier >= 2 and earlier * count >= _LAUNCHES_PER_BUILD
        is_long = count >= _FEWEST_TO_UPDATE and self._runs > 2
        if not (recurs or is_long):
            return None
        has_capacity = (
            len(self.ready) < _MOST_GRAPHS_PER_PROGRAM and len(_live_graphs) < _MOST_GRAPHS_IN_PROCESS
        )
        if (recurs and has_capacity) or (is_long and not self.ready):
            self._kernels.fill(handles)
            graph = _CudaGraph(self._driver, self._kernels.nodes)
        elif self.ready:
            graph = self._updated_oldest(handles)
        else:
            return None
        if recurs:
            del self._run_counts[handles]
        self.ready[handles] = graph
        return graph

    def _updated_oldest(self, handles: Handles) -> _CudaGraph:
        """The oldest graph, with new arguments."""
        self._kernels.fill(handles)
        graph, kernels = self.ready.pop(old := next(iter(self.ready))), self._kernels.nodes
        for step in set().union(*(steps for n, steps in self._kernels.users.items() if handles[n] != old[n])):
            self._driver.check(self._driver.update_node(graph.executable, graph.nodes[step], kernels[step]))
        return graph
