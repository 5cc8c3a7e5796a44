"""Running tasks in this process or on a cluster, a bounded number at a time, with the results in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

from tensight.backends import Device, get_device

Result = TypeVar("Result", covariant=True)

_MOST_THREADS = 16
_PREFETCH_BYTES = 1 << 30


def thread_count() -> int:
    """Of many cores, two are left for the threads that drive the device and the database."""
    cores = get_device("cpu").parallelism
    return min(_MOST_THREADS, max(cores - 2, min(cores, 4)))


class DeviceTask(Protocol[Result]):
    """What to do with each item: first on the host, in any thread, and then on a device.

    A task may also have a method `memory`, for the bytes that preparing an item takes.
    """

    def prepare(self, item: Any, /) -> Any: ...

    def work(self, prepared: Any, device: Device, /) -> Iterator[Result]: ...


class TaskRunner(Protocol):
    @property
    def description(self) -> str: ...

    @property
    def workers(self) -> int: ...

    def run(self, task: DeviceTask[Result], items: Iterable[Any], prefetch: int) -> Iterator[Result]:
        """The items' results, in order. In this process, `prefetch` items are prepared ahead of the device."""


def prefetched(
    submit: Callable[[Any], Any],
    items: Iterable[Any],
    prefetch: int,
    memory: Callable[[Any], int] | None = None,
) -> Iterator[Any]:
    """The results of the futures that `submit` makes, in order, with up to `prefetch` more of them under way.

    Together those take a bounded `memory`. An item that takes more is submitted alone.
    """
    waiting: deque[tuple[Any, int]] = deque()
    for item in items:
        nbytes = memory(item) if memory else 0
        while waiting and nbytes + sum(taken for _, taken in waiting) > _PREFETCH_BYTES:
            yield waiting.popleft()[0].result()
        waiting.append((submit(item), nbytes))
        if len(waiting) > prefetch:
            yield waiting.popleft()[0].result()
    while waiting:
        yield waiting.popleft()[0].result()


@contextmanager
def thread_pool(name: str) -> Iterator[ThreadPoolExecutor]:
    pool = ThreadPoolExecutor(thread_count(), name)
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
        for prepared in prefetched(
            lambda item: self._pool.submit(task.prepare, item), items, prefetch, getattr(task, "memory", None)
        ):
            yield from task.work(prepared, self._device)


@contextmanager
def local_runner(device: Device) -> Iterator[TaskRunner]:
    with thread_pool("tensight-decode") as pool:
        yield _LocalRunner(device, pool)
