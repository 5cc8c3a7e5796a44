"""Makes Ctrl-C exit without a traceback while the `tensight` command is still importing the package.

Python runs the package's `__init__` before any line of the command, so no `try` of the command's can cover those
imports. `__init__` therefore imports this module first. In any other program it changes nothing.
"""

import _thread
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

IMPORTED_AT = time.time_ns()
INTERRUPTED = 130
"""The exit status by which shells report SIGINT."""


def _is_command() -> bool:
    """Whether this process was started as `tensight` or as `python -m tensight`."""
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # Python is still looking for the module, whose name comes just before its arguments
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "tensight"
    return os.path.basename(program) in ("tensight", "tensight.exe")  # noqa: PTH119 (pathlib is slow to import)


def _exit_at_once(*_: object) -> None:
    """Exit without raising: there is nothing to clean up, and an extension module could turn that into ImportError."""
    os._exit(INTERRUPTED)


def _interrupt_again() -> None:
    time.sleep(0.01)  # until the main thread has left the finalizer
    _thread.interrupt_main()


@contextmanager
def interruptible() -> Iterator[None]:
    """Within the block Ctrl-C raises `KeyboardInterrupt` as usual, so that a command can save its work."""
    if signal.getsignal(signal.SIGINT) is not _exit_at_once:
        yield
        return
    usual = sys.unraisablehook

    def hook(unraisable: "sys.UnraisableHookArgs") -> None:
        """Send a lost Ctrl-C again. Python drops an exception raised in a finalizer, and every import runs one."""
        if unraisable.exc_type is KeyboardInterrupt:
            _thread.start_new_thread(_interrupt_again, ())  # `threading` takes locks, which may be held
        else:
            usual(unraisable)

    sys.unraisablehook = hook
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, _exit_at_once)
        sys.unraisablehook = usual


# A worker process inherits the command's `sys.argv`, but runs under multiprocessing, and may import on any thread.
if (
    _is_command()
    and "multiprocessing" not in sys.modules
    and signal.getsignal(signal.SIGINT) is signal.default_int_handler
):
    signal.signal(signal.SIGINT, _exit_at_once)
