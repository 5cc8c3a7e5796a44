"""The one thread that uses the database, so that the device does not wait for the disk."""

import sqlite3
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

Result = TypeVar("Result")

COMMIT_SECONDS = 1.0
_BACKLOG = 8


class DatabaseWriter:
    """Runs jobs in order, and commits only between them, so a job is kept whole or not at all.

    Ctrl-C cannot land inside a job, since Python raises it in the main thread.
    """

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db, self._committed = db, time.monotonic()
        self._thread = ThreadPoolExecutor(1, "tensight-database")
        self._posted: deque[Future[Any]] = deque()
        self._failure: Exception | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        """Whatever stopped the run, the finished work is saved."""
        last = self.submit(self._db.commit)
        self._thread.shutdown()
        if kind is None:
            last.result()

    def submit(self, job: Callable[..., Result], *args: Any) -> Future[Result]:
        return self._thread.submit(self._do, job, *args)

    def ask(self, job: Callable[..., Result], *args: Any) -> Result:
        return self.submit(job, *args).result()

    def post(self, job: Callable[..., object], *args: Any) -> None:
        """Waits only when the disk has fallen behind."""
        self._posted.append(self.submit(job, *args))
        while len(self._posted) > _BACKLOG:
            self._posted.popleft().result()

    def flush(self) -> None:
        self.ask(self._db.commit)

    def _do(self, job: Callable[..., Result], *args: Any) -> Result:
        if self._failure is not None:  # later jobs may build on the one that failed
            raise self._failure
        try:
            if not self._db.in_transaction:
                self._db.execute("BEGIN")
            result = job(*args)
            if time.monotonic() - self._committed >= COMMIT_SECONDS:
                self._db.commit()
                self._committed = time.monotonic()
        except Exception as error:
            self._failure = error  # closing the database rolls back
            raise
        return result
