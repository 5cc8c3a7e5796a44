"""Running tasks on Dask. A task carries its data, so workers share no files, and Dask can redo it anywhere."""

import logging
import signal
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any

import dask
import distributed
from distributed.comm import get_address_host

from tensight.backends import Device, devices, get_device
from tensight.collection.runners import DeviceTask, Result, TaskRunner
from tensight.collection.settings import RunConfig

_WORKER_TIMEOUT = 60  # seconds to wait while the cluster has no worker
_POLL_SECONDS = 1.0  # seconds between counts of the workers
_SCHEDULER_LOST = "the scheduler went away; run again to continue"

_checked: set[str] = set()
"""The runs that this worker has checked its version and its weights for, by `run_id`."""


def rank(workers: dict[str, dict[str, Any]], address: str) -> int:
    """A worker's number among those of its machine. They are sorted by name, which a restart keeps."""
    same_host = [other for other, facts in workers.items() if facts["host"] == workers[address]["host"]]
    return sorted(same_host, key=lambda other: (str(workers[other]["name"]), other)).index(address)


@cache
def _worker_device(name: str) -> Device:
    """In a worker: the workers of a machine take its GPUs round-robin, unless `name` has a number."""
    first = get_device(name)
    if ":" in name or first.kind == "cpu" or first.software:
        return first
    same_kind = [device for device in devices() if device.kind == first.kind and not device.software]
    workers = distributed.get_client().scheduler_info(n_workers=-1)["workers"]
    return same_kind[rank(workers, distributed.get_worker().address) % len(same_kind)]


def _work(device: str, config: RunConfig, task: DeviceTask[Result], item: Any) -> list[Result]:
    if config.run_id not in _checked:
        config.check_this_process()
        _checked.add(config.run_id)
    return list(task.work(task.prepare(item), _worker_device(device)))


@contextmanager
def _cluster_errors() -> Iterator[None]:
    try:
        yield
    except distributed.KilledWorker as error:
        raise RuntimeError(
            "one task killed several workers, perhaps by their memory limit; see their logs"
        ) from error
    except (CancelledError, distributed.comm.CommClosedError) as error:
        raise ConnectionError(_SCHEDULER_LOST) from error


class _ClusterRunner:
    def __init__(self, client: Any, device: str, config: RunConfig) -> None:
        self._client, self._device, self._config = client, device, config
        self.workers = self._peak_workers = 0
        self._count_workers()

    @property
    def description(self) -> str:
        return f"{self._peak_workers} Dask worker{'s' * (self._peak_workers != 1)} ({self._device})"

    def _count_workers(self) -> None:
        """Count the workers, and raise if none appears in time. Dask itself would wait for ever."""
        deadline = time.monotonic() + _WORKER_TIMEOUT
        try:
            while not (count := len(self._client.nthreads())) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS / 10)
        except Exception as error:  # of many kinds, by how far the client has closed
            raise ConnectionError(_SCHEDULER_LOST) from error
        if not count:
            raise TimeoutError(f"the cluster had no worker for {_WORKER_TIMEOUT} s; start one and run again")
        self.workers, self._peak_workers = count, max(count, self._peak_workers)
        self._counted_at = time.monotonic()

    def _result(self, future: Any) -> Any:
        while True:
            if time.monotonic() - self._counted_at >= _POLL_SECONDS:
                self._count_workers()
            with suppress(TimeoutError):
                future.exception(_POLL_SECONDS)
            if future.done():
                return future.result()

    def run(self, task: DeviceTask[Result], items: Iterable[Any], prefetch: int) -> Iterator[Result]:
        waiting: deque[Any] = deque()
        with _cluster_errors():
            for item in items:
                if self._client.status != "running":
                    raise ConnectionError(_SCHEDULER_LOST)
                # Inside a partial, Dask does not search the item for keys and futures.
                work = partial(_work, self._device, self._config, task, item)
                waiting.append(self._client.submit(work, pure=False))
                while len(waiting) > 2 * self.workers:
                    yield from self._result(waiting.popleft())
            while waiting:
                yield from self._result(waiting.popleft())


@contextmanager
def _ignoring_ctrl_c() -> Iterator[None]:
    """A terminal sends Ctrl-C to the workers too. Those started in this block ignore it, so we can stop them."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.SIG_IGN))
        yield


@_ignoring_ctrl_c()
def _start(workers: int) -> Any:
    return distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        scheduler_port=0,
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # it serves HTTP even without a dashboard
        memory_limit=0,
        silence_logs=logging.CRITICAL,
        env={"OMP_NUM_THREADS": str(max(1, get_device("cpu").parallelism // workers))},
    )


@contextmanager
def cluster_runner(
    device: str, scheduler: str | None, workers: int | None, config: RunConfig
) -> Iterator[TaskRunner]:
    if scheduler is not None:
        try:
            get_address_host(scheduler)  # a client that fails on its address keeps the process from ending
        except ValueError as error:
            raise ValueError(f"a scheduler's address is like tcp://HOST:8786, not {scheduler!r}") from error
    with ExitStack() as stack:
        stack.enter_context(dask.config.set({"distributed.admin.large-graph-warning-threshold": "4GiB"}))
        cluster = scheduler if workers is None else stack.enter_context(_start(workers))
        client = stack.enter_context(distributed.Client(cluster, set_as_default=False))
        yield _ClusterRunner(client, device, config)
