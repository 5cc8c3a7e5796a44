"""The `tensight` command."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence

import click

from tensight.cli.commands import app
from tensight.cli.compiling import compiling_shown
from tensight.startup import INTERRUPTED, interruptible

__all__ = ["main"]


def main(args: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 0, 1 for a failure, 2 for a wrong command line, or 130 for Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A file name need not fit the terminal's encoding.
    # Switch off Mesa's device-selection layer, which prints errors without a desktop. We order GPUs ourselves.
    os.environ.setdefault("NODEVICE_SELECT", "1")
    if args is None:
        args = sys.argv[1:]
        # The command owns the process, and garbage collection over its modules would take a fifth of a short run.
        gc.freeze()
        atexit.register(gc.freeze)
    try:
        with (
            interruptible(),
            compiling_shown(),
            app.make_context("tensight", [*args] or ["--help"]) as context,
        ):
            app.invoke(context)
        return 0
    except click.exceptions.Exit as error:
        return error.exit_code
    except KeyboardInterrupt:
        return INTERRUPTED
    except click.ClickException as error:
        return _fail(error.format_message(), error.exit_code)
    except MemoryError as error:
        detail = f" ({error})" if str(error) else ""
        return _fail(f"out of memory{detail}; try smaller photos or another --device")
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (ValueError, RuntimeError, ImportError) as error:
        return _fail(str(error))


def _fail(message: str, status: int = 1) -> int:
    print("tensight:", *(line.strip() for line in message.splitlines()), file=sys.stderr)
    return status
