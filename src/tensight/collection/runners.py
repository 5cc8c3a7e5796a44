"""Running tasks in this process or on a cluster, a bounded number at a time, with the results in order."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

from tensight.backends import Device

Result = TypeVar("Result", covariant=True)

THREADS = min(16, os.cpu_count() or 1)


class Task(Protocol[Result]):
    """What to do with each item: first on the host, in any thread, and then on a device."""

    def prepare(self, item: Any, /) -> Any: ...

    def work(self, prepared: Any, device: Device, /) -> Iterator[Result]: ...


class Runner(Protocol):
    @property
    def description(self) -> str: ...

    @property
    def workers(self) -> int: ...

    def run(self, task: Task[Result], items: Iterable[Any], lead: int) -> Iterator[Result]:
        """`lead` is how many items a single device should have prepared for it."""


def ahead(submit: Callable[[Any], Any], items: Iterable[Any], lead: int) -> Iterator[Any]:
    """The results of the futures that `submit` makes, in order, with `lead` more of them under way."""
    waiting: deque[Any] = deque()
    for item in items:
        waiting.append(submit(item))
        if len(waiting) > lead:
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()


@contextmanager
def threads(name: str) -> Iterator[ThreadPoolExecutor]:
    pool = ThreadPoolExecutor(THREADS, name)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


class _Local:
    workers = 1

    def __init__(self, device: Device, pool: ThreadPoolExecutor) -> None:
        self._device, self._pool = device, pool
        self.description = f"{device} ({device.description})"

    def run(self, task: Task[Result], items: Iterable[Any], lead: int) -> Iterator[Result]:
        for prepared in ahead(lambda item: self._pool.submit(task.prepare, item), items, lead):
            yield from task.work(prepared, self._device)


@contextmanager
def locally(device: Device) -> Iterator[Runner]:
    with threads("tensight-decode") as pool:
        yield _Local(device, pool)
