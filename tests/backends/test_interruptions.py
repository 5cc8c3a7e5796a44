"""A fork or an interrupt may come at any point."""

import itertools
import os
import signal
import sys

import numpy as np
import pytest

import tensight as ts
from support import processes
from support.devices import required
from tensight.backends.interrupts import uninterrupted
from tensight.backends.pool import MemoryPool

needs_timers = pytest.mark.skipif(
    not hasattr(signal, "setitimer"), reason="this system has no interval timer"
)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_a_child_works_whatever_another_thread_was_doing_at_the_fork(tmp_path):
    """That thread finds the CPU, imports, compiles, and then runs on several threads."""
    program = """
        import os, signal, threading, time, numpy as np, tensight as ts
        def busy():
            for dtype in ("f4", "bfloat16", "i2", "f8"):
                ts.max(ts.exp(ts.ones(300_000, dtype)))
            while not done:
                ts.sum(ts.ones(300_000, "f4"))
        done, children = False, []
        (thread := threading.Thread(target=busy)).start()
        for pause in (0.002, 0.02, 0.05, 0.1, 0.1, 0.2, 0.3, 0.5):
            time.sleep(pause)
            if (child := os.fork()) == 0:
                signal.alarm(100)
                total = ts.sum(np.ones(300_000, "f4"))
                os._exit(0 if total == 300_000 and ts.ones(1, "bfloat16").item() == 1 else 1)
            children.append(child)
        done = True
        thread.join()
        print([os.waitpid(child, 0)[1] for child in children])
    """
    assert processes.run(program, TENSIGHT_CACHE_DIR=str(tmp_path)) == str([0] * 8)


@needs_timers
def test_an_interrupt_at_any_moment_leaves_finished_results_right(device):
    program = f"""
        import signal, sys, time, numpy as np, tensight as ts
        def interrupt(*_):
            raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        # Python drops an exception that is raised in a finalizer.
        sys.unraisablehook = lambda event: event.exc_type is KeyboardInterrupt or print(event)
        x, rng = ts.arange(200_000, dtype="i4", device="{device}"), np.random.default_rng(0)
        def later():
            for _ in range(3):
                np.asarray(ts.asarray(np.ones(9, "i4"), device=x.device) + (x + 1)[:9])
        later()
        start = time.perf_counter()
        later()
        span, caught = time.perf_counter() - start, 0
        for step in range(400):
            finished = x + step % 4
            finished += 1
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, span))
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    later()
                time.sleep(0.01)
            except KeyboardInterrupt:
                caught += 1
            assert (np.asarray(finished) == np.arange(200_000) + step % 4 + 1).all()
        print(caught > 300, signal.getsignal(signal.SIGALRM) is interrupt)
    """
    assert processes.run(program) == "True True"


@needs_timers
def test_an_interrupt_never_leaves_a_lock_held():
    program = """
        import random, signal, threading
        from tensight import locks
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        random.seed(0)
        def use(lock):
            with lock:
                pass
        held = 0
        for wrap in [locks.interruptible, locks._ReleasedOnInterrupt] * 500:
            lock = wrap(threading.Lock())
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-4))
                while True:
                    use(lock)
            except KeyboardInterrupt:
                held += lock.locked()
        print(held)
    """
    assert processes.run(program) == "0"


@needs_timers
def test_a_signal_waits_for_an_uninterrupted_call_and_then_reaches_its_handler():
    steps = []

    def action():
        signal.raise_signal(signal.SIGINT)
        uninterrupted(signal.raise_signal, signal.SIGINT)
        steps.append("finished")

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            uninterrupted(action)
        assert (steps, signal.getsignal(signal.SIGINT)) == (["finished"], signal.default_int_handler)
    finally:
        signal.signal(signal.SIGINT, before)


def test_the_pool_never_leases_a_block_twice_whichever_line_is_interrupted():
    def interrupt_at(count):
        lines = itertools.count()

        def trace(frame, event, _):
            if frame.f_code.co_qualname.startswith("MemoryPool.") and frame.f_code.co_name != "take":
                if event == "line" and next(lines) == count:
                    raise KeyboardInterrupt
                return trace
            return None

        return trace

    for count in itertools.count():
        pool = MemoryPool(lambda size: object(), lambda memory: None, limit=100)
        kept, dropped = [pool.take(10)], [pool.take(size) for size in (10, 20, 20, 30)]
        del dropped
        previous = sys.gettrace()
        sys.settrace(interrupt_at(count))
        try:
            kept += [pool.take(20), pool.take(40)]
            break
        except KeyboardInterrupt:
            kept += [pool.take(size) for size in (10, 20, 30, 40) * 3]
        finally:
            sys.settrace(previous)
        assert len({id(lease.block.memory) for lease in kept}) == len(kept)
        assert pool.idle_bytes == 0
    assert count > 20


@pytest.mark.parametrize("count", [3, 3000])
def test_the_pool_gives_back_what_is_freed_past_its_limit_at_once(count):
    held = []
    pool = MemoryPool(lambda size: held.append(size) or size, held.remove, limit=3000)
    leases = [pool.take(9000 // count) for _ in range(count)]
    del leases
    assert sum(held) == 3000


def test_the_pool_keeps_what_every_pass_needs_until_it_is_cleared():
    made, destroyed = [], []
    pool = MemoryPool(lambda size: made.append(size) or size, destroyed.append, limit=3000)
    counts = []
    for _ in range(4):
        leases = [pool.take(size) for size in (4000, 2000, 2000, 1000)]
        del leases
        counts.append(len(made))
    assert counts[1] == counts[-1]
    for size in range(5000, 6000, 100):
        pool.take(size), pool.take(size)
    assert sum(made) - sum(destroyed) <= 9000
    pool.clear()
    pool.take(4000)
    assert sum(made) == sum(destroyed)


@pytest.mark.parametrize("name", ["cpu", "webgpu"])
def test_a_device_keeps_no_more_freed_memory_than_its_limit(name, monkeypatch):
    x = ts.ones(1 << 18, "f4", device=required(name))
    pool = x.device._pool
    pool.clear()  # it would raise its limit for sizes that earlier tests made it give back
    monkeypatch.setattr(pool, "limit", 2 << 20)
    results = [x + 1 for _ in range(12)]
    before, last = sum(block.size for block in pool._owned.values()), results[-1]
    del results
    assert sum(block.size for block in pool._owned.values()) <= before - (9 << 20)
    assert np.asarray(last).min() == 2


def test_finding_the_best_device_prints_nothing():
    program = """
        import os, sys, tensight as ts
        os.environ.pop("XDG_RUNTIME_DIR", None)
        os.dup2(1, 2)
        ts.zeros(1, device="auto")
        print("XDG_RUNTIME_DIR" in os.environ)
    """
    assert processes.run(program) == "False"
