"""Running tasks on Dask. A task carries its data, so workers share no files, and Dask can redo it anywhere."""

import logging
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import dask
import distributed

from tensight.backends import Device, devices, get_device
from tensight.collection.recipe import Recipe
from tensight.collection.runners import Result, Runner, Task, ahead

_PATIENCE = 60  # seconds to wait for a first worker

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


class _Cluster:
    def __init__(self, client: Any, device: str, recipe: Recipe) -> None:
        self._client, self._device, self._recipe = client, device, recipe
        count = self.workers
        self.description = f"{count} Dask worker{'s' * (count != 1)} ({device})"

    @property
    def workers(self) -> int:
        return max(1, len(self._client.nthreads()))

    def run(self, task: Task[Result], items: Iterable[Any], lead: int) -> Iterator[Result]:
        def submit(item: Any) -> Any:
            # Inside a partial, Dask does not search the item for keys and futures.
            return self._client.submit(partial(_work, self._device, self._recipe, task, item), pure=False)

        for results in ahead(submit, items, 2 * self.workers):
            yield from results


def _start(workers: int) -> Any:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        scheduler_port=0,
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # it serves HTTP even without a dashboard
        memory_limit=0,
        silence_logs=logging.CRITICAL,
        env={"OMP_NUM_THREADS": str(max(1, cores // workers))},
    )


@contextmanager
def on_cluster(device: str, scheduler: str | None, workers: int | None, recipe: Recipe) -> Iterator[Runner]:
    with ExitStack() as stack:
        stack.enter_context(dask.config.set({"distributed.admin.large-graph-warning-threshold": "4GiB"}))
        cluster = scheduler if workers is None else stack.enter_context(_start(workers))
        client = stack.enter_context(distributed.Client(cluster, set_as_default=False))
        client.wait_for_workers(1, _PATIENCE)
        try:
            yield _Cluster(client, device, recipe)
        except (distributed.KilledWorker, CancelledError) as error:
            raise RuntimeError(f"the cluster failed; run again to continue. {error}") from error
