"""Runs the compiler on a program's kernels side by side.

LLVM and NVRTC work without the GIL, so threads serve. Triton's front end is Python, so its kernels go to worker
processes.
"""

import heapq
import json
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from tensight import locks
from tensight.kernel import Kernel, Target, Variant, cache
from tensight.kernel.fingerprint import fingerprint
from tensight.kernel.ir import Function

if TYPE_CHECKING:
    from tensight.backends.workers import Workers

Code = TypeVar("Code")
_MOST_THREADS = 16  # each may have a worker process of some 300 MB


def thread_count() -> int:
    """The processors that this process may use, or OMP_NUM_THREADS if that is fewer."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(count, int(asked)) if asked.isdecimal() and int(asked) > 0 else count


def start_worker(module: str) -> None:
    """If there are processors to spare, get a process ready for builds that will need `module`."""
    if thread_count() > 2:
        locks.imported("tensight.backends.workers").shared.start_early(module)


class Build(NamedTuple):
    """What `Device.compile` returns in place of a kernel's code when the compiler has yet to run."""

    run: Callable[[], bytes]
    """Runs the compiler, on any thread."""
    load: Callable[[bytes], Any]
    """Makes the code from that, on the thread that asked for it."""
    size: int = 0
    """Larger builds start first, so that the threads finish together."""
    in_worker: Callable[[], bytes] | None = None
    """For a `run` that holds the GIL, a function that does the same in another process. It must pickle."""


def finished(started: Code | Build) -> Code:
    """The code of one kernel, compiled on this thread if need be."""
    if not isinstance(started, Build):
        return started
    code: Code = started.load(locks.delaying_fork(started.run))
    return code


class Builders:
    """The threads that run one program's builds. `close` it afterwards."""

    def __init__(self) -> None:
        self.unfinished: dict[Hashable, Build] = {}
        self._waiting: list[tuple[int, int, Hashable, Build]] = []  # a heap
        self._outcomes: SimpleQueue[tuple[Hashable, bytes | BaseException | None]] = SimpleQueue()
        self._lock, self._threads = locks.interruptible(threading.Lock()), 0
        self._most_threads = min(thread_count(), _MOST_THREADS)
        self._workers: Workers | None = None

    def add(self, key: Hashable, build: Build) -> None:
        self.unfinished[key] = build
        if self._most_threads == 1:
            return
        if build.in_worker:
            self._workers = locks.imported("tensight.backends.workers").shared
        with self._lock:
            heapq.heappush(self._waiting, (-build.size, len(self.unfinished), key, build))
            needed = min(len(self._waiting), self._most_threads - self._threads)
            self._threads += needed
        for _ in range(needed):
            try:
                # Not a daemon: after Ctrl-C, Python must not unload a compiler that is still at work.
                threading.Thread(target=self._work, name="tensight-compile", daemon=False).start()
            except RuntimeError:  # the process may have no more threads, or Python is shutting down
                self._work()

    def results(self) -> Iterator[tuple[Hashable, Any]]:
        """Each build's key and code, as it finishes. Raises the error of one that fails."""
        is_parallel = self._most_threads > 1
        while self.unfinished:
            key, outcome = self._outcomes.get() if is_parallel else (next(iter(self.unfinished)), None)
            if isinstance(outcome, BaseException):
                raise outcome
            # A build that failed in a worker is run again here, where its error has a type and a traceback.
            build = self.unfinished.pop(key)
            yield key, finished(build) if outcome is None else build.load(outcome)

    def close(self) -> None:
        """Drop the builds that have not started. A thread that is inside a compiler ends when that returns."""
        with self._lock:
            self._waiting.clear()
        if self._workers and self.unfinished:
            self._workers.stop()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._threads -= 1
                    return
                *_, key, build = heapq.heappop(self._waiting)
            run: Callable[[], bytes | None] = build.run
            if self._workers and build.in_worker:
                run = partial(self._workers.run, build.in_worker)
            try:
                self._outcomes.put((key, locks.delaying_fork(run)))
            except BaseException as error:
                self._outcomes.put((key, error))


class Compiler(NamedTuple):
    """A way from a traced kernel to machine code."""

    printer: Callable[[Function], tuple[str, list[Any]]]
    """Returns the source, and what else loading and launching need to know, in a form that JSON keeps."""
    build: Callable[[str], bytes]
    version: tuple[str, ...]
    """All that `build` depends on besides the source."""

    def start(
        self, kernel: Kernel, variant: Variant, target: Target, load: Callable[..., Code]
    ) -> Code | Build:
        """`load(image, *facts)` if the disk cache has the image, and otherwise a `Build` that gives that.

        The cache keeps an image under its source. Under the kernel's fingerprint it keeps that entry's name and the
        facts, which saves tracing and printing. An edit to the package changes every fingerprint, but few sources.
        """
        key_of_kernel = fingerprint(self.printer, kernel, variant, target)
        shortcut = key_of_kernel and cache.name_of(["fingerprint", key_of_kernel, *self.version])
        if shortcut and (entry := cache.read(shortcut)):
            name, *facts = json.loads(entry)
            if (image := cache.read(name)) is not None:
                return load(image, *facts)
        source, facts = self.printer(kernel.trace(variant, target))
        name = cache.name_of(key := [source, *self.version])
        if shortcut:
            cache.write(shortcut, json.dumps([name, *facts]).encode())
        if (image := cache.read(name)) is not None:
            return load(image, *facts)
        run = partial(cache.cached, key, partial(self.build, source))
        return Build(run, lambda image: load(image, *facts), len(source))
