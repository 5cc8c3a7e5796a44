"""A work-stealing thread pool that runs a whole program's launches with one hand-off.

The launches are laid out as a table of int64 slots. Each step in it is a `StepHeader`, the kernel's arguments, and a
counter for each of the equal parts into which the step's vectors are divided.

The calling thread and the workers each walk the table in native code. A thread claims chunks of its own part of a step,
whose data its cache may still hold, and then steals from the other parts. When none is left it waits for the chunks
that others are running. No thread waits for another to arrive, so a busy or late one costs nothing.

Waking a thread takes longer than many calls do, so after a table the workers spin briefly, watching for the next.
"""

import ctypes
import os
import sys
import threading
from array import array
from collections import deque
from queue import SimpleQueue
from typing import NamedTuple

from tensight import locks
from tensight.backends.builds import thread_count
from tensight.backends.cpu.compiler import load
from tensight.backends.interrupts import uninterrupted

_SPINS_BEFORE_SLEEP = 100  # each yields the processor, which takes about half a microsecond
# A table with work for fewer threads than this runs on its caller alone, rather than wait for a busy pool.
_WORTH_WAITING = 64


class StepHeader(NamedTuple):
    """The slots before each step's arguments. A zero `function` ends the table."""

    function: int
    length: int
    """Slots from this header to the next."""
    vectors: int
    """The size of the grid, in vectors."""
    chunk: int
    """How many vectors a thread claims at once."""
    parts: int
    """After the arguments comes a slot for each part, which counts the vectors that have been claimed from it."""
    finished: int = 0
    """Counts the vectors that are done."""


_RUNNER = """
; Runs the whole of each step on this thread. It only reads the table.
define void @run_alone(ptr %table) nounwind {
entry:
  br label %step
step:
  %header = phi ptr [%table, %entry], [%following, %work]
  %function = load ptr, ptr %header
  %over = icmp eq ptr %function, null
  br i1 %over, label %exit, label %work
work:
  %length.slot = getelementptr i64, ptr %header, i64 1
  %vectors.slot = getelementptr i64, ptr %header, i64 2
  %arguments = getelementptr i64, ptr %header, i64 6
  %length = load i64, ptr %length.slot
  %vectors = load i64, ptr %vectors.slot
  %following = getelementptr i64, ptr %header, i64 %length
  call void %function(ptr %arguments, i64 0, i64 %vectors)
  br label %step
exit:
  ret void
}

; Takes part in each step of a table. %thread says which part of a step to start on.
define void @run(ptr %table, ptr %yield, i64 %thread) nounwind {
entry:
  br label %step
step:
  %header = phi ptr [%table, %entry], [%following, %advance]
  %function = load ptr, ptr %header
  %over = icmp eq ptr %function, null
  br i1 %over, label %exit, label %read
read:
  %length.slot = getelementptr i64, ptr %header, i64 1
  %vectors.slot = getelementptr i64, ptr %header, i64 2
  %chunk.slot = getelementptr i64, ptr %header, i64 3
  %parts.slot = getelementptr i64, ptr %header, i64 4
  %finished = getelementptr i64, ptr %header, i64 5
  %arguments = getelementptr i64, ptr %header, i64 6
  %vectors = load i64, ptr %vectors.slot
  %chunk = load i64, ptr %chunk.slot
  %parts = load i64, ptr %parts.slot
  %length = load i64, ptr %length.slot
  %following = getelementptr i64, ptr %header, i64 %length
  br label %part
part:
  %visited = phi i64 [0, %read], [%further, %exhausted]
  %rotated = add i64 %thread, %visited
  %number = urem i64 %rotated, %parts
  %back = sub i64 %number, %parts
  %claimed = getelementptr i64, ptr %following, i64 %back
  %low = mul i64 %number, %vectors
  %high = add i64 %low, %vectors
  %first = udiv i64 %low, %parts
  %last = udiv i64 %high, %parts
  br label %claim
claim:
  %taken = atomicrmw add ptr %claimed, i64 %chunk monotonic
  %begin = add i64 %first, %taken
  %some = icmp slt i64 %begin, %last
  br i1 %some, label %work, label %exhausted
exhausted:
  %further = add i64 %visited, 1
  %others = icmp slt i64 %further, %parts
  br i1 %others, label %part, label %wait
work:
  %chunk.end = add i64 %begin, %chunk
  %end = call i64 @llvm.smin.i64(i64 %chunk.end, i64 %last)
  call void %function(ptr %arguments, i64 %begin, i64 %end)
  %count = sub i64 %end, %begin
  %before = atomicrmw add ptr %finished, i64 %count release
  br label %claim
wait:
  %done = load atomic i64, ptr %finished acquire, align 8
  %all = icmp eq i64 %done, %vectors
  br i1 %all, label %advance, label %pause
pause:
  %ignored = call i32 %yield()
  br label %wait
advance:
  br label %step
exit:
  ret void
}

; %shared is three words: the current table or null, the number of tables so far, and how many workers are in one.
; Publishes a table to the workers and runs it. Returns how many workers may still be reading a table.
define i64 @publish_and_run(ptr %table, ptr %yield, ptr %shared) nounwind {
  %serial = getelementptr i64, ptr %shared, i64 1
  %inside = getelementptr i64, ptr %shared, i64 2
  store atomic ptr %table, ptr %shared seq_cst, align 8
  %earlier = atomicrmw add ptr %serial, i64 1 seq_cst
  call void @run(ptr %table, ptr %yield, i64 0)
  store atomic ptr null, ptr %shared seq_cst, align 8
  %late = load atomic i64, ptr %inside seq_cst, align 8
  ret i64 %late
}

; Runs each table that is published. Returns once none has come for %max.spins yields.
define void @run_published(i64 %thread, i64 %max.spins, ptr %yield, ptr %shared) nounwind {
entry:
  %serial = getelementptr i64, ptr %shared, i64 1
  %inside = getelementptr i64, ptr %shared, i64 2
  br label %watch
watch:
  %seen = phi i64 [-1, %entry], [%seen, %idle], [%latest, %leave]
  %spins = phi i64 [0, %entry], [%more, %idle], [0, %leave]
  %latest = load atomic i64, ptr %serial seq_cst, align 8
  %same = icmp eq i64 %latest, %seen
  br i1 %same, label %idle, label %enter
idle:
  %ignored = call i32 %yield()
  %more = add i64 %spins, 1
  %spinning = icmp slt i64 %more, %max.spins
  br i1 %spinning, label %watch, label %exit
enter:
  %before = atomicrmw add ptr %inside, i64 1 seq_cst
  %table = load atomic ptr, ptr %shared seq_cst, align 8
  %closed = icmp eq ptr %table, null
  br i1 %closed, label %leave, label %work
work:
  call void @run(ptr %table, ptr %yield, i64 %thread)
  br label %leave
leave:
  %after = atomicrmw sub ptr %inside, i64 1 seq_cst
  br label %watch
exit:
  ret void
}
declare i64 @llvm.smin.i64(i64, i64)
"""


class ThreadPool:
    """Workers start when first needed, and sleep once calls stop, so they do not slow another library's threads."""

    def __init__(self) -> None:
        self._native = load(_RUNNER)
        address, number = ctypes.c_void_p, ctypes.c_int64
        find = self._native.engine.get_function_address
        self.run_alone = ctypes.CFUNCTYPE(None, address)(find("run_alone"))
        """Runs a table, given as bytes or by its address, on the calling thread."""
        self._publish_and_run = ctypes.CFUNCTYPE(number, address, address, address)(find("publish_and_run"))
        self._run_published = ctypes.CFUNCTYPE(None, number, number, address, address)(find("run_published"))
        if sys.platform == "win32":
            yield_processor = ctypes.windll.kernel32.SwitchToThread
        else:
            yield_processor = ctypes.CDLL(None).sched_yield
        self._yield = ctypes.cast(yield_processor, address)
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)
        # A worker may still be polling `_shared` while the interpreter shuts down, so the pool is never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _reset(self) -> None:
        self._shared = (ctypes.c_int64 * 3)()
        """What the native code calls `%shared`."""
        self._caller_lock = locks.interruptible(threading.Lock())
        """Held by the one caller whose table the workers are running."""
        self._tables_in_use: list[array[int]] = []
        """Tables that a late worker may still be reading."""
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        """Sleeping workers wait on this. Each entry wakes one."""
        self._awake: deque[None] = deque()
        """An atomic counter: it has an entry for each worker that is watching for tables."""
        self._started = self._calls = 0
        self._thread_limit = thread_count()

    def _worker_loop(self, number: int) -> None:
        while True:
            self._wakeups.get()
            calls = None
            while calls != self._calls:  # otherwise a caller may have counted on this worker
                calls = self._calls
                self._awake.append(None)
                self._run_published(number, _SPINS_BEFORE_SLEEP, self._yield, self._shared)
                self._awake.pop()

    def _wake(self, workers: int) -> None:
        self._thread_limit = thread_count()
        workers = min(workers, self._thread_limit - 1)
        while self._started < workers:
            uninterrupted(self._start_worker)
        # Only workers change `_awake`, so an interrupt here cannot leave a sleeping one counted as awake.
        for _ in range(workers - len(self._awake) - self._wakeups.qsize()):
            self._wakeups.put(None)

    def _start_worker(self) -> None:
        self._started += 1
        threading.Thread(
            target=self._worker_loop, args=(self._started,), name="tensight", daemon=True
        ).start()

    def run(self, table: "array[int]", useful_threads: int) -> None:
        """Run a table that has work for `useful_threads` threads, the calling one among them."""
        # One caller at a time uses the workers. Another waits for them, unless its work is too short to be worth that.
        if (
            useful_threads < 2
            or self._thread_limit < 2
            or (useful_threads < _WORTH_WAITING and self._caller_lock.locked())
        ):
            self.run_alone(table.buffer_info()[0])
            return
        with self._caller_lock:
            self._tables_in_use.append(table)
            self._calls += 1
            if len(self._awake) + self._wakeups.qsize() + 1 < min(useful_threads, self._thread_limit):
                self._wake(useful_threads - 1)
            if not self._publish_and_run(table.buffer_info()[0], self._yield, self._shared):
                self._tables_in_use.clear()
