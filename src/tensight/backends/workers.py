"""Python processes that run builds.

They are fresh interpreters, not `multiprocessing`'s: that would import the program's main module again, and refuses
to start from a daemonic process. A worker takes longer to start than to build, so it waits ten seconds
for more work. It also ends when its input does, so none is left even if this process is killed.
"""

import atexit
import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, cast

# Replies go through a copy of standard output, since a compiler may print to that.
_SERVE = """
import os, sys
requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
sys.path[:] = sys.argv[2:]
import importlib, pickle, select
importlib.import_module(sys.argv[1])
while select.select([requests], [], [], 10)[0]:
    pickle.dump(pickle.load(requests)(), replies)
    replies.flush()
"""


def _can_start() -> bool:
    """In a frozen or an embedding application, `sys.executable` may be the application itself."""
    return not getattr(sys, "frozen", False) and Path(sys.executable or "").name.lower().startswith("python")


class Workers:
    """One process for each thread that is in `run` at once."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._all: set[subprocess.Popen[bytes]] = set()
        self._idle: deque[subprocess.Popen[bytes]] = deque()

    def run(self, function: Callable[[], bytes]) -> bytes | None:
        """`function()`, or None if it raised or no worker could run it. The caller then runs it itself."""
        if not _can_start():
            return None
        try:
            worker = self._take()
        except OSError:
            return None
        try:
            requests, replies = cast("tuple[IO[bytes], IO[bytes]]", (worker.stdin, worker.stdout))
            requests.write(pickle.dumps(function))
            requests.flush()
            result: bytes = pickle.load(replies)
        except (OSError, EOFError, ValueError, pickle.PickleError):  # ValueError if `stop` closed the pipe
            self._end(worker)
            return None
        self._idle.append(worker)
        return result

    def start_early(self, module: str) -> None:
        """If there is no worker, start one that imports `module` while this process does other work."""
        if _can_start() and not self._all:
            with suppress(OSError):  # `run` tries again, and its caller can do without
                self._idle.append(self._start(module))

    def stop(self) -> None:
        """End them all, busy or not."""
        for worker in list(self._all):
            self._end(worker)

    def _end(self, worker: "subprocess.Popen[bytes]") -> None:
        self._all.discard(worker)
        worker.kill()
        with suppress(OSError), worker:  # leaving it closes the pipes, which may be broken
            worker.wait()

    def _take(self) -> "subprocess.Popen[bytes]":
        with suppress(IndexError):
            while (worker := self._idle.pop()).poll() is not None:
                self._end(worker)
            return worker
        return self._start("sys")

    def _start(self, module: str) -> "subprocess.Popen[bytes]":
        # This copy of the package may have been found by a path that is no longer in the list.
        home, paths = str(Path(__file__).parents[2]), [str(path) for path in sys.path]
        worker = subprocess.Popen(
            [sys.executable, "-c", _SERVE, module, *(paths if home in paths else [home, *paths])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        )
        self._all.add(worker)
        return worker


shared = Workers()
atexit.register(shared.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=shared.forget)
