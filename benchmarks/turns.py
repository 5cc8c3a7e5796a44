"""Worker processes that prepare rows at once, and take turns at being timed.

On a GPU, compiling takes far longer than timing. But a call timed beside a compiler would be slow, so the other workers
are stopped meanwhile. That needs POSIX signals.
"""

import multiprocessing
import os
import signal
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

import tensight as ts

_LONGEST_WAIT = 20  # seconds
_groups: Any = None
"""In a worker, the process group of each worker that has started, and then zeros. Its lock gives the turn."""


def _join(groups: Any) -> None:
    global _groups
    os.setpgid(0, 0)  # so that the compilers which it starts are stopped with it
    ts.zeros(1, "float32", device="auto")  # later, a stopped worker might hold a lock that compiling it needs
    with groups.get_lock():
        groups[groups[:].index(0)], _groups = os.getpid(), groups


@contextmanager
def workers(count: int) -> Iterator[ProcessPoolExecutor]:
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(count, context, _join, (context.Array("i", count),))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C does not reach their process groups


def _wait_for_idle_gpu() -> None:
    """A stopped process may have left seconds of work queued, and the GPU then gives each process milliseconds."""
    quick, deadline = 0, time.perf_counter() + _LONGEST_WAIT
    while quick < 20:
        if (start := time.perf_counter()) > deadline:
            raise TimeoutError("the GPU stayed busy with other processes' work")
        ts.zeros(1, "float32", device="auto").device.synchronize()
        quick = quick + 1 if time.perf_counter() - start < 1e-3 else 0


@contextmanager
def alone() -> Iterator[None]:
    """In one of `workers`, the others are stopped for the length of the block."""
    if _groups is None:
        yield
        return
    with _groups.get_lock():
        others = set(_groups[:]) - {0, os.getpid()}
        try:
            for group in others:
                os.killpg(group, signal.SIGSTOP)
            _wait_for_idle_gpu()
            yield
        finally:
            for group in others:
                os.killpg(group, signal.SIGCONT)
