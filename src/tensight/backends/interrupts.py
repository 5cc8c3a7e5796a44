"""Defers Python's signal handlers during code that a `KeyboardInterrupt` at an arbitrary line would leave broken."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps each result in an enum, at ten times the cost
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")

# Ctrl-C, and the signals whose handlers programs raise from for time limits and shutdowns.
_NAMES = ("INT", "TERM", "ALRM", "HUP", "QUIT", "USR1", "USR2", "VTALRM", "PROF", "BREAK")
_SIGNALS = [getattr(_signal, f"SIG{name}") for name in _NAMES if hasattr(_signal, f"SIG{name}")]


def uninterrupted(action: Callable[..., Result], *args: Any) -> Result:
    """Call `action(*args)`. A signal that arrives meanwhile is handled afterwards, so Ctrl-C raises only then."""
    if threading.current_thread() is not threading.main_thread():  # only that one runs handlers
        return action(*args)
    handlers = {number: handler for number in _SIGNALS if callable(handler := _signal.getsignal(number))}
    arrived: list[int] = []
    is_running = True

    def postpone(number: int, frame: Any) -> None:
        if is_running:
            # Keeping `frame` would make a reference cycle, in which wgpu's memoryviews crash Python's collector.
            arrived.append(number)
        else:  # one restored handler raised before this one was restored
            _signal.signal(number, handlers[number])
            handlers[number](number, frame)

    try:
        for number in handlers:
            _signal.signal(number, postpone)
        return action(*args)
    finally:
        is_running = False
        for number, handler in handlers.items():
            _signal.signal(number, handler)
        for number in arrived:
            handlers[number](number, sys._getframe(1))
