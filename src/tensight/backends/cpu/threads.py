"""Runs a table of steps on several threads, with one hand-off for the whole table.

Each thread walks the table in native code. It claims chunks of a step until none is left, and then waits for
the chunks that others hold. No thread waits for another to arrive, so a busy or late one costs nothing.
"""

import ctypes
import os
import sys
import threading
from array import array
from queue import SimpleQueue
from typing import NamedTuple

from tensight.backends.cpu.compiler import load


class Header(NamedTuple):
    """The slots before each step's arguments. A zero `function` ends the table."""

    function: int
    length: int
    """Slots from this header to the next."""
    vectors: int
    chunk: int
    claimed: int = 0
    finished: int = 0


_RUNNER = """
define void @run(ptr %table, ptr %yield) nounwind {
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
  %claimed = getelementptr i64, ptr %header, i64 4
  %finished = getelementptr i64, ptr %header, i64 5
  %arguments = getelementptr i64, ptr %header, i64 6
  %vectors = load i64, ptr %vectors.slot
  %chunk = load i64, ptr %chunk.slot
  br label %claim
claim:
  %begin = atomicrmw add ptr %claimed, i64 %chunk monotonic
  %some = icmp slt i64 %begin, %vectors
  br i1 %some, label %work, label %wait
work:
  %reach = add i64 %begin, %chunk
  %end = call i64 @llvm.smin.i64(i64 %reach, i64 %vectors)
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
  %length = load i64, ptr %length.slot
  %following = getelementptr i64, ptr %header, i64 %length
  br label %step
exit:
  ret void
}
declare i64 @llvm.smin.i64(i64, i64)
"""


def thread_count() -> int:
    """The processors that this process may use, or OMP_NUM_THREADS if that is fewer."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(count, int(asked)) if asked.isdecimal() and int(asked) > 0 else count


class Threads:
    """The workers sleep between tables, so they do not slow another library's threads."""

    def __init__(self) -> None:
        self._native = load(_RUNNER)
        self._walk = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(self._native.address)
        if sys.platform == "win32":
            give_way = ctypes.windll.kernel32.SwitchToThread
        else:
            give_way = ctypes.CDLL(None).sched_yield
        self._yield = ctypes.cast(give_way, ctypes.c_void_p).value
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._tables: SimpleQueue[array[int]] = SimpleQueue()
        self._workers = 0

    def _serve(self) -> None:
        while True:
            table = self._tables.get()
            self._walk(table.buffer_info()[0], self._yield)

    def run(self, table: "array[int]", most: int) -> None:
        """Run the table on up to `most` threads, the calling one among them."""
        helpers = min(most, thread_count()) - 1 if most > 1 else 0
        while self._workers < helpers:
            self._workers += 1
            threading.Thread(target=self._serve, name="tensight", daemon=True).start()
        try:
            for _ in range(helpers):
                self._tables.put(table)
        finally:  # even on Ctrl-C: the buffers must outlive the work that was handed out
            self._walk(table.buffer_info()[0], self._yield)
