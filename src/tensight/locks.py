"""Locks that a forked child never finds held by a thread that it does not have."""

import os
import threading
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any

_held: list[Any] = []
_taken_for_fork: list[Any] = []


def held_across_fork(lock: Any = None) -> AbstractContextManager[object]:
    """A reentrant lock that `fork` waits for, for state that would be unusable if copied half-way through a change.

    It is a new one, unless another library's is given. `fork` takes these in the order that they were made, so a
    thread that nests two must do the same.
    """
    held: AbstractContextManager[object] = lock or threading.RLock()
    _held.append(held)
    return held


def _before_fork() -> None:
    for lock in _held:  # the list may grow while this waits
        lock.acquire()
        _taken_for_fork.append(lock)


def _after_fork() -> None:
    for _ in range(len(_taken_for_fork)):
        _taken_for_fork.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)

setup = held_across_fork()
"""Around what is done once, on first use: importing a module, or finding and starting a device."""


def imported(name: str) -> Any:
    """A module that is loaded on first use. A child forked during an import would wait for its end for ever."""
    with setup:
        return import_module(name)
