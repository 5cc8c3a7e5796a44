"""Wall-clock timing."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import tensight as ts
from benchmarks.turns import alone

TIMING_SECONDS = 0.3
FEWEST_CALLS = 3
BURST = 48
"""Calls before each wait, where WebGPU's bandwidth is measured: its wait takes longer than one call."""
SLOW = 5  # Past this many times the timing's length, fewer calls will do.


@cache
def device_wait(native: str) -> Callable[[], None]:
    """The wait that tensight is timed with, for peers too: the libraries' own differ by microseconds."""
    return ts.zeros(1, device=native).device.synchronize


def repeated(call: Callable[[], Any], times: int) -> Callable[[], Any]:
    return call if times == 1 else lambda: deque((call() for _ in range(times)), maxlen=1)[0]


def _seconds(call: Callable[[], object], synchronize: Callable[[], object]) -> float:
    start = time.perf_counter()
    result = call()
    synchronize()
    elapsed = time.perf_counter() - start
    del result  # Held until here, so that no output is freed while the device still writes it.
    return elapsed


def seconds_of_each(
    calls: Iterable[Callable[[], object]],
    synchronize: Callable[[], object],
    budget: float = math.inf,
    threaded: bool = False,
) -> list[float]:
    """Times each call once, until the budget is spent. A call that compiles counts towards it as the quickest does."""
    if threaded:
        _wait_for_idle_threads()
    synchronize()  # for whatever made the operands
    times, quickest = [], math.inf
    for call in calls:
        times.append(_seconds(call, synchronize))
        quickest = min(quickest, times[-1])
        is_spent = quickest * len(times) > budget * (1 if len(times) >= FEWEST_CALLS else 10 * SLOW)
        if is_spent and len(times) >= 3:  # a median of fewer could be the one call that was traced
            break
    return times


@alone()
def median_seconds(
    call: Callable[[], object], synchronize: Callable[[], object], threaded: bool = True
) -> float:
    """The median time of a warm call, each one waited for. `threaded` if the host's thread pools are in use."""
    if threaded:
        _wait_for_idle_threads()
    total = 0.0
    while total < TIMING_SECONDS / 6:
        total += _seconds(call, synchronize)
    times, total = [], 0.0
    while total < (TIMING_SECONDS if len(times) >= FEWEST_CALLS else SLOW * TIMING_SECONDS):
        times.append(_seconds(call, synchronize))
        total += times[-1]
    return statistics.median(times)


def _wait_for_idle_threads() -> None:
    """Thread pools spin for a while after their work, which would slow the next contestant."""
    pause = 0.02
    for _ in range(25):
        before = time.process_time()
        time.sleep(pause)
        if time.process_time() - before < pause / 10:
            return
