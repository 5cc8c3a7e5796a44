"""Runs a table of steps on several threads, with one hand-off for the whole table.

Each thread walks the table in native code. It claims chunks of its own part of a step, whose data its cache
may still hold, and then of the other parts. When none is left it waits for the chunks that others hold. No thread
waits for another to arrive, so a busy or late one costs nothing.

Waking a thread takes longer than many calls do, so after a table the helpers watch for the next one briefly.
"""

import ctypes
import os
import sys
import threading
from array import array
from collections import deque
from queue import SimpleQueue
from typing import NamedTuple

from tensight.backends.cpu.compiler import load
from tensight.backends.interrupts import uninterrupted

_PATIENCE = 100  # times that an idle helper yields its processor, each about half a microsecond
_WORTH_WAITING = 64


class Header(NamedTuple):
    """The slots before each step's arguments. A zero `function` ends the table."""

    function: int
    length: int
    """Slots from this header to the next."""
    vectors: int
    chunk: int
    parts: int
    """After the arguments comes a slot for each part: the vectors that have been claimed of it."""
    finished: int = 0


_RUNNER = """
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
  %visited = phi i64 [0, %read], [%further, %spent]
  %turn = add i64 %thread, %visited
  %number = urem i64 %turn, %parts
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
  br i1 %some, label %work, label %spent
spent:
  %further = add i64 %visited, 1
  %others = icmp slt i64 %further, %parts
  br i1 %others, label %part, label %wait
work:
  %reach = add i64 %begin, %chunk
  %end = call i64 @llvm.smin.i64(i64 %reach, i64 %last)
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

; The board holds the open table or null, the number of tables so far, and the helpers inside one.
define i64 @lead(ptr %table, ptr %yield, ptr %board) nounwind {
  %serial = getelementptr i64, ptr %board, i64 1
  %inside = getelementptr i64, ptr %board, i64 2
  store atomic ptr %table, ptr %board seq_cst, align 8
  %earlier = atomicrmw add ptr %serial, i64 1 seq_cst
  call void @run(ptr %table, ptr %yield, i64 0)
  store atomic ptr null, ptr %board seq_cst, align 8
  %late = load atomic i64, ptr %inside seq_cst, align 8
  ret i64 %late
}

define void @help(i64 %thread, i64 %patience, ptr %yield, ptr %board) nounwind {
entry:
  %serial = getelementptr i64, ptr %board, i64 1
  %inside = getelementptr i64, ptr %board, i64 2
  br label %watch
watch:
  %seen = phi i64 [-1, %entry], [%seen, %idle], [%latest, %leave]
  %turns = phi i64 [0, %entry], [%more, %idle], [0, %leave]
  %latest = load atomic i64, ptr %serial seq_cst, align 8
  %same = icmp eq i64 %latest, %seen
  br i1 %same, label %idle, label %enter
idle:
  %ignored = call i32 %yield()
  %more = add i64 %turns, 1
  %patient = icmp slt i64 %more, %patience
  br i1 %patient, label %watch, label %exit
enter:
  %before = atomicrmw add ptr %inside, i64 1 seq_cst
  %table = load atomic ptr, ptr %board seq_cst, align 8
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


def thread_count() -> int:
    """The processors that this process may use, or OMP_NUM_THREADS if that is fewer."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(count, int(asked)) if asked.isdecimal() and int(asked) > 0 else count


class Threads:
    """The helpers sleep once calls stop coming, so they do not slow another library's threads."""

    def __init__(self) -> None:
        self._native = load(_RUNNER)
        address, number = ctypes.c_void_p, ctypes.c_int64
        find = self._native.engine.get_function_address
        self._walk = ctypes.CFUNCTYPE(None, address, address, number)(self._native.address)
        self._lead = ctypes.CFUNCTYPE(number, address, address, address)(find("lead"))
        self._help = ctypes.CFUNCTYPE(None, number, number, address, address)(find("help"))
        if sys.platform == "win32":
            give_way = ctypes.windll.kernel32.SwitchToThread
        else:
            give_way = ctypes.CDLL(None).sched_yield
        self._yield = ctypes.cast(give_way, address)
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)
        # A helper may still be watching the board while the interpreter shuts down, so this is never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _reset(self) -> None:
        self._board = (ctypes.c_int64 * 3)()
        self._leading = threading.Lock()
        self._held: list[array[int]] = []
        """Tables that a late helper may still be reading."""
        self._alarms: SimpleQueue[None] = SimpleQueue()
        self._awake: deque[None] = deque()
        """An item for each helper that is watching for tables."""
        self._started = self._calls = 0
        self._most = thread_count()

    def _serve(self, number: int) -> None:
        while True:
            self._alarms.get()
            calls = None
            while calls != self._calls:  # otherwise a caller may have counted on this helper
                calls = self._calls
                self._awake.append(None)
                self._help(number, _PATIENCE, self._yield, self._board)
                self._awake.pop()

    def _wake(self, helpers: int) -> None:
        self._most = thread_count()
        helpers = min(helpers, self._most - 1)
        while self._started < helpers:
            uninterrupted(self._start_helper)
        # Only helpers change `_awake`, so an interrupt here cannot leave a sleeping one counted as awake.
        for _ in range(helpers - len(self._awake) - self._alarms.qsize()):
            self._alarms.put(None)

    def _start_helper(self) -> None:
        self._started += 1
        threading.Thread(target=self._serve, args=(self._started,), name="tensight", daemon=True).start()

    def run(self, table: "array[int]", most: int) -> None:
        """Run a table that has work for `most` threads, the calling one among them."""
        # Callers take turns with the helpers, unless the work is too short to wait for.
        if most < 2 or self._most < 2 or (most < _WORTH_WAITING and self._leading.locked()):
            self._walk(table.buffer_info()[0], self._yield, 0)
            return
        with self._leading:
            self._held.append(table)
            self._calls += 1
            if len(self._awake) + self._alarms.qsize() + 1 < min(most, self._most):
                self._wake(most - 1)
            if not self._lead(table.buffer_info()[0], self._yield, self._board):
                self._held.clear()
