"""Progress on standard error: bars on a terminal, and plain lines otherwise."""

import logging
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from tensight.collection.summary import Progress

_LINE_SECONDS = 10.0


class _RateMeter:
    """Formats a stage's count, rate and time left. A call with `done` at 0 starts the clock."""

    def __init__(self) -> None:
        self._start = 0.0

    def __call__(self, stage: str, done: int, total: int) -> str:
        unit = "pairs" if stage == "match" else "photos"
        if not done:
            self._start = time.perf_counter()
            return f"0/{total:,} {unit}"
        rate = done / (time.perf_counter() - self._start)
        left = timedelta(seconds=round((total - done) / rate))
        return f"{done:,}/{total:,} {unit}, {rate:,.{int(rate < 100)}f} a second, {left} left"


@contextmanager
def _bars() -> Iterator[Progress]:
    from rich import console, progress

    meter, tasks = _RateMeter(), {}
    columns = "{task.description:<9}", progress.BarColumn(24), "{task.fields[meter]}"
    with progress.Progress(*columns, console=console.Console(stderr=True)) as bars:

        def report(stage: str, done: int, total: int) -> None:
            if not done:
                tasks[stage] = bars.add_task(stage, total=total, meter="")
            bars.update(tasks[stage], completed=done, meter=meter(stage, done, total))

        yield report


@contextmanager
def _lines() -> Iterator[Progress]:
    meter, printed = _RateMeter(), 0.0

    def report(stage: str, done: int, total: int) -> None:
        nonlocal printed
        if done in (0, total) or time.monotonic() - printed >= _LINE_SECONDS:
            printed = time.monotonic()
            # One write, so that Ctrl-C cannot come between the text and its newline.
            print(f"{stage}: {meter(stage, done, total)}\n", end="", file=sys.stderr, flush=True)

    yield report


@contextmanager
def _library_messages_silenced() -> Iterator[None]:
    """Pillow warns of odd metadata without naming the file, and Dask logs tracebacks of what we report in a line."""
    logging.disable()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")
            yield
    finally:
        logging.disable(logging.NOTSET)


@contextmanager
def shown() -> Iterator[Progress]:
    with _library_messages_silenced(), _bars() if sys.stderr.isatty() else _lines() as report:
        yield report
