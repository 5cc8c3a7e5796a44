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


class DeviceTask(Protocol[Result]):
    """What to do with each item: first on the host, in any thread, and then on a device."""

    def prepare(self, item: Any, /) -> Any: ...

    def work(self, prepared: Any, device: Device, /) -> Iterator[Result]: ...


class TaskRunner(Protocol):
    @property
    def description(self) -> str: ...

    @property
    def workers(self) -> int: ...

    def run(self, task: DeviceTask[Result], items: Iterable[Any], prefetch: int) -> Iterator[Result]:
        """The items' results, in order. In this process, `prefetch` items are prepared ahead of the device."""


def prefetched(submit: Callable[[Any], Any], items: Iterable[Any], prefetch: int) -> Iterator[Any]:
    """The results of the futures that `submit` makes, in order, with `prefetch` more of them under way."""
    waiting: deque[Any] = deque()
    for item in items:
        waiting.append(submit(item))
        if len(waiting) > prefetch:
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()


@contextmanager
def thread_pool(name: str) -> Iterator[ThreadPoolExecutor]:
    pool = ThreadPoolExecutor(THREADS, name)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


class _LocalRunner:
    workers = 1

    def __init__(self, device: Device, pool: ThreadPoolExecutor) -> None:
        self._device, self._pool = device, pool
        self.description = f"{device} ({device.description})"

    def run(self, task: DeviceTask[Result], items: Iterable[Any], prefetch: int) -> Iterator[Result]:
        for prepared in prefetched(lambda item: self._pool.submit(task.prepare, item), items, prefetch):
            yield from task.work(prepared, self._device)


@contextmanager
def local_runner(device: Device) -> Iterator[TaskRunner]:
    with thread_pool("tensight-decode") as pool:
        yield _LocalRunner(device, pool)
