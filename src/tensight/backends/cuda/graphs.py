"""A list of kernels as CUDA graphs. Launching a graph of any length takes half as long as launching one kernel."""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import c_void_p

from tensight.backends.cuda.driver import Driver, KernelNode, fork_guard
from tensight.backends.cuda.kernels import Kernels

Handles = tuple[int, ...]

_MOST_GRAPHS = 4  # a loop's arrays take turns among a few addresses
_MOST_SIGHTINGS = 64
_LAUNCHES_PER_BUILD = 10  # what making a graph costs, roughly
_FEWEST_TO_REPOINT = 5  # kernels; fewer are launched sooner than a graph's arguments are changed


class _Graph:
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


def _destroy(driver: Driver, graph: c_void_p, executable: c_void_p) -> None:
    if not fork_guard.inherited:
        driver.destroy_executable(executable)
        driver.destroy_graph(graph)


class Graphs:
    """A graph holds its kernels' arguments, so there is one for each list of handles that recurs."""

    def __init__(self, driver: Driver, kernels: Kernels) -> None:
        self._driver, self._kernels = driver, kernels
        self.ready: dict[Handles, _Graph] = {}
        self._sightings: dict[Handles, int] = {}
        self._runs = 0

    def consider(self, given: Handles) -> _Graph | None:
        """For handles that have no graph: one that now holds them, or None if it would not repay its cost."""
        handles = tuple(map(int, given))  # a handle may carry its owner
        if len(self._sightings) >= _MOST_SIGHTINGS:
            self._sightings.clear()
        earlier, count = self._sightings.get(handles, 0), len(self._kernels.calls)
        self._sightings[handles], self._runs = earlier + 1, self._runs + 1
        recurs = earlier >= 2 and earlier * count >= _LAUNCHES_PER_BUILD
        if not (recurs or (count >= _FEWEST_TO_REPOINT and self._runs > 2)):
            return None
        self._kernels.fill(handles)
        if not self.ready or (recurs and len(self.ready) < _MOST_GRAPHS):
            graph = _Graph(self._driver, self._kernels.nodes)
        else:
            graph = self._repointed(handles)
        if recurs:
            del self._sightings[handles]
        self.ready[handles] = graph
        return graph

    def _repointed(self, handles: Handles) -> _Graph:
        """The oldest graph, with the arguments that were just filled in."""
        graph, kernels = self.ready.pop(old := next(iter(self.ready))), self._kernels.nodes
        for step in set().union(*(steps for n, steps in self._kernels.users.items() if handles[n] != old[n])):
            self._driver.check(self._driver.update_node(graph.executable, graph.nodes[step], kernels[step]))
        return graph
