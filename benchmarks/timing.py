"""Wall-clock timing."""

import statistics
import time
from collections.abc import Callable

TIMING_SECONDS = 0.3
FEWEST_CALLS = 3
SLOW_SECONDS = 1.5  # Past this, fewer calls will do.


def median_seconds(call: Callable[[], object], synchronize: Callable[[], object]) -> float:
    """The median time of a warm call, each one waited for."""

    def once() -> float:
        start = time.perf_counter()
        result = call()
        synchronize()
        elapsed = time.perf_counter() - start
        del result  # Held until here, so that no output is freed while the device still writes it.
        return elapsed

    _wait_for_idle_threads()
    total = 0.0
    while total < TIMING_SECONDS / 6:
        total += once()
    times, total = [], 0.0
    while total < (TIMING_SECONDS if len(times) >= FEWEST_CALLS else SLOW_SECONDS):
        times.append(once())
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
