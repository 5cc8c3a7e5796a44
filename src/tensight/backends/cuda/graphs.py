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
_MOST_IN_ALL = 512  # each takes about 0.1 MB of the GPU's memory
_LAUNCHES_PER_BUILD = 30  # what making a graph costs, roughly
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
        _alive.add(self)


_alive: weakref.WeakSet[_Graph] = weakref.WeakSet()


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
        is_long = count >= _FEWEST_TO_REPOINT and self._runs > 2
        if not (recurs or is_long):
            return None
        has_room = len(self.ready) < _MOST_GRAPHS and len(_alive) < _MOST_IN_ALL
        if (recurs and has_room) or (is_long and not self.ready):
            self._kernels.fill(handles)
            graph = _Graph(self._driver, self._kernels.nodes)
        elif self.ready:
            graph = self._repointed(handles)
        else:
            return None
        if recurs:
            del self._sightings[handles]
        self.ready[handles] = graph
        return graph

    def _repointed(self, handles: Handles) -> _Graph:
        """The oldest graph, with new arguments."""
        self._kernels.fill(handles)
        graph, kernels = self.ready.pop(old := next(iter(self.ready))), self._kernels.nodes
        for step in set().union(*(steps for n, steps in self._kernels.users.items() if handles[n] != old[n])):
            self._driver.check(self._driver.update_node(graph.executable, graph.nodes[step], kernels[step]))
        return graph
