"""Says on standard error that kernels are compiling, once that has taken long enough to be noticed."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from tensight.backends.device import compile_listeners

_QUIET_SECONDS = 2.0


class _CompileReport:
    """A compile listener. It prints a line after every few seconds that are spent compiling."""

    def __init__(self) -> None:
        self._unreported, self._last_change, self._waiting, self._done = 0.0, 0.0, 0, 0

    def __call__(self, waiting: int) -> None:
        now = monotonic()
        self._unreported += now - self._last_change if self._waiting else 0
        self._done += max(self._waiting - waiting, 0)
        self._last_change, self._waiting = now, waiting
        if self._unreported >= _QUIET_SECONDS:
            self._unreported = 0
            print(
                f"compiling kernels, which later runs reuse: {self._done} done", file=sys.stderr, flush=True
            )


@contextmanager
def compiling_shown() -> Iterator[None]:
    compile_listeners.append(report := _CompileReport())
    try:
        yield
    finally:
        compile_listeners.remove(report)
