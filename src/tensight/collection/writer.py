"""The one thread that uses the database, so that the device does not wait for the disk."""

import sqlite3
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

Result = TypeVar("Result")

COMMIT_SECONDS = 1.0
_BACKLOG = 8  # calls that `enqueue` may leave unfinished


class DatabaseWriter:
    """Runs functions in order, and commits only between them, so each is saved whole or not at all.

    Ctrl-C cannot land inside one, since Python raises it in the main thread.
    """

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db, self._committed = db, time.monotonic()
        self._thread = ThreadPoolExecutor(1, "tensight-database")
        self._pending: deque[Future[Any]] = deque()
        self._failure: Exception | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        """Whatever stopped the run, the finished work is saved."""
        last = self.submit(self._db.commit)
        self._thread.shutdown()
        if kind is None:
            last.result()

    def submit(self, function: Callable[..., Result], *args: Any) -> Future[Result]:
        return self._thread.submit(self._run_in_transaction, function, *args)

    def call(self, function: Callable[..., Result], *args: Any) -> Result:
        return self.submit(function, *args).result()

    def enqueue(self, function: Callable[..., object], *args: Any) -> None:
        """Run it in the background. This waits only when the disk has fallen behind."""
        self._pending.append(self.submit(function, *args))
        while len(self._pending) > _BACKLOG:
            self._pending.popleft().result()

    def flush(self) -> None:
        self.call(self._db.commit)

    def _run_in_transaction(self, function: Callable[..., Result], *args: Any) -> Result:
        if self._failure is not None:  # later calls may build on the one that failed
            raise self._failure
        try:
            if not self._db.in_transaction:
                self._db.execute("BEGIN")
            result = function(*args)
            if time.monotonic() - self._committed >= COMMIT_SECONDS:
                self._db.commit()
                self._committed = time.monotonic()
        except Exception as error:
            self._failure = error  # closing the database rolls back
            raise
        return result
