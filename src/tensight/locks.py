"""Locks that neither `fork` nor Ctrl-C leaves held.

A forked child has only the thread that called `fork`, so a lock that another thread held would stay held for ever.
`fork` therefore acquires these locks first, and releases them in both processes.
"""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from operator import attrgetter
from typing import Any, TypeVar, cast

Result = TypeVar("Result")
Lock = TypeVar("Lock")


class _ReleasedOnInterrupt:
    """From Python 3.14 on, `with lock` can raise `KeyboardInterrupt` after it has the lock but before its block."""

    def __init__(self, lock: Any) -> None:
        self._lock = lock

    def __enter__(self) -> None:
        taken: list[bool] = []
        try:
            # Both steps happen in C, so no signal handler can run between acquiring and appending.
            taken += map(self._lock.acquire, (True,))
        except BaseException:
            if taken:
                self._lock.release()
            raise

    # These are the lock's own, since a method in Python could be interrupted before its first line.
    __exit__, acquire, release, locked = (
        property(attrgetter(f"_lock.{name}")) for name in ("__exit__", "acquire", "release", "locked")
    )


def interruptible(lock: Lock) -> Lock:
    """The lock, in a form that `with` releases wherever an interrupt comes."""
    return cast(Lock, _ReleasedOnInterrupt(lock)) if sys.version_info >= (3, 14) else lock


_registered: list[Any] = []
_taken_for_fork: list[Any] = []
_entrance = interruptible(threading.RLock())
_under_way: list[Any] = []
"""A lock for each call of `delaying_fork`, which that call holds."""


def held_across_fork(lock: Any = None) -> AbstractContextManager[object]:
    """A reentrant lock that `fork` waits for, for state that would be unusable if copied half-way through a change.

    Pass `lock` to register another library's lock instead of a new one. `fork` acquires the locks in the order that
    they were registered, so a thread that nests two must use the same order.
    """
    held: AbstractContextManager[object] = interruptible(lock or threading.RLock())
    _registered.append(held)
    return held


def delaying_fork(action: Callable[[], Result]) -> Result:
    """Call `action`, which `fork` waits for. Many threads may do so at once, but none that holds a registered lock."""
    own = interruptible(threading.RLock())
    try:
        with own:
            with _entrance:
                _under_way.append(own)
            return action()
    finally:
        if own in _under_way:
            _under_way.remove(own)


def _before_fork() -> None:
    _entrance.acquire()
    _taken_for_fork.append(_entrance)
    for lock in _under_way[:]:
        with lock:
            pass
    for lock in _registered:  # the list may grow while this waits
        lock.acquire()
        _taken_for_fork.append(lock)


def _after_fork() -> None:
    for _ in range(len(_taken_for_fork)):
        _taken_for_fork.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)

setup = held_across_fork()
"""Held during one-time initialisation: importing a module, or finding and starting a device."""


def imported(name: str) -> Any:
    """Import a module under `setup`. A child that was forked during an import would wait for ever for it to finish."""
    with setup:
        return import_module(name)
