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
from tensight.collection.recipe import Recipe
from tensight.collection.runners import Result, Runner, Task

_PATIENCE = 60  # seconds to wait while the cluster has no worker
_POLL = 1.0  # seconds between counts of the workers
_LOST = "the scheduler went away; run again to continue"

_check_once = cache(Recipe.check_here)


def rank(workers: dict[str, dict[str, Any]], address: str) -> int:
    """A worker's place among those of its machine. Names come first, since they outlast a restart."""
    near = [other for other, facts in workers.items() if facts["host"] == workers[address]["host"]]
    return sorted(near, key=lambda other: (str(workers[other]["name"]), other)).index(address)


@cache
def _own_device(name: str) -> Device:
    first = get_device(name)
    if ":" in name or first.kind == "cpu" or first.software:
        return first
    alike = [device for device in devices() if device.kind == first.kind and not device.software]
    workers = distributed.get_client().scheduler_info(n_workers=-1)["workers"]
    return alike[rank(workers, distributed.get_worker().address) % len(alike)]


def _work(device: str, recipe: Recipe, task: Task[Result], item: Any) -> list[Result]:
    _check_once(recipe)
    return list(task.work(task.prepare(item), _own_device(device)))


@contextmanager
def _naming_failure() -> Iterator[None]:
    try:
        yield
    except distributed.KilledWorker as error:
        raise RuntimeError(
            "one task killed several workers, perhaps by their memory limit; see their logs"
        ) from error
    except (CancelledError, distributed.comm.CommClosedError) as error:
        raise ConnectionError(_LOST) from error


class _Cluster:
    def __init__(self, client: Any, device: str, recipe: Recipe) -> None:
        self._client, self._device, self._recipe = client, device, recipe
        self.workers = self._most = 0
        self._count()

    @property
    def description(self) -> str:
        return f"{self._most} Dask worker{'s' * (self._most != 1)} ({self._device})"

    def _count(self) -> None:
        """Workers come and go. Dask itself would wait for ever once all are gone."""
        deadline = time.monotonic() + _PATIENCE
        try:
            while not (count := len(self._client.nthreads())) and time.monotonic() < deadline:
                time.sleep(_POLL / 10)
        except Exception as error:  # of many kinds, by how far the client has closed
            raise ConnectionError(_LOST) from error
        if not count:
            raise TimeoutError(f"the cluster had no worker for {_PATIENCE} s; start one and run again")
        self.workers, self._most, self._counted = count, max(count, self._most), time.monotonic()

    def _result(self, future: Any) -> Any:
        while True:
            if time.monotonic() - self._counted >= _POLL:
                self._count()
            with suppress(TimeoutError):
                future.exception(_POLL)
            if future.done():
                return future.result()

    def run(self, task: Task[Result], items: Iterable[Any], lead: int) -> Iterator[Result]:
        waiting: deque[Any] = deque()
        with _naming_failure():
            for item in items:
                if self._client.status != "running":
                    raise ConnectionError(_LOST)
                # Inside a partial, Dask does not search the item for keys and futures.
                work = partial(_work, self._device, self._recipe, task, item)
                waiting.append(self._client.submit(work, pure=False))
                while len(waiting) > 2 * self.workers:
                    yield from self._result(waiting.popleft())
            while waiting:
                yield from self._result(waiting.popleft())


@contextmanager
def _ignoring_ctrl_c() -> Iterator[None]:
    """A terminal sends Ctrl-C to the workers too. Those started in here ignore it, and leave it to us."""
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
def on_cluster(device: str, scheduler: str | None, workers: int | None, recipe: Recipe) -> Iterator[Runner]:
    if scheduler is not None:
        try:
            get_address_host(scheduler)  # a client that fails on its address keeps the process from ending
        except ValueError as error:
            raise ValueError(f"a scheduler's address is like tcp://HOST:8786, not {scheduler!r}") from error
    with ExitStack() as stack:
        stack.enter_context(dask.config.set({"distributed.admin.large-graph-warning-threshold": "4GiB"}))
        cluster = scheduler if workers is None else stack.enter_context(_start(workers))
        client = stack.enter_context(distributed.Client(cluster, set_as_default=False))
        yield _Cluster(client, device, recipe)
