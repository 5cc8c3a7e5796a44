"""A caching allocator. On the CPU fresh pages cost more than most kernels, and on WebGPU so do new bind groups."""

import heapq
import itertools
import os
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, NamedTuple

from tensight import locks
from tensight.backends.interrupts import uninterrupted


class MemoryBlock(NamedTuple):
    """One allocation from the device. `serial` identifies it, and orders blocks by age."""

    serial: int
    size: int
    memory: Any


class Lease(NamedTuple):
    """Owns a block that is in use, and returns it to the pool when dropped.

    It is a tuple so that an interrupt can never leave it half constructed.
    """

    block: MemoryBlock
    pool: "MemoryPool"

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # This can run in the middle of the pool's own code, so it never waits for the lock.
        block, pool = self
        pool.returned.append(block)
        pool.idle_bytes += block.size
        if pool.idle_bytes > pool.limit and not is_finalizing():
            uninterrupted(pool.shrink)


def size_class(nbytes: int) -> int:
    """Round a size up, by at most an eighth or 256 bytes, so that similar sizes share blocks."""
    step = 1 << nbytes.bit_length() - 4 if nbytes >= 4096 else 256
    return nbytes + -nbytes % step or step


class MemoryPool:
    """Keeps up to `limit` bytes of freed blocks. `create` raises MemoryError when the device is full.

    A program that needs more than that in every pass would create and destroy blocks all the time. So the limit
    grows by each block that has to be made again, up to the most that was ever in use at once.
    """

    def __init__(self, create: Callable[[int], Any], destroy: Callable[[Any], None], limit: int) -> None:
        self._create, self._destroy, self.limit = create, destroy, limit
        self._least_limit, self._held_bytes, self._most_in_use = limit, 0, 0
        self._trimmed = Counter[int]()
        """How many blocks of each size were destroyed to stay within the limit."""
        self._free: dict[int, list[MemoryBlock]] = {}  # heaps by size, the least recently freed size first
        self.returned: deque[MemoryBlock] = deque()
        """Freed blocks that are not in `_free` yet."""
        # A lease may die in a reference cycle, and the collector must not take its block down with it.
        self._owned: dict[int, MemoryBlock] = {}
        self._serials = itertools.count()
        self.idle_bytes = 0
        self._is_changing = False
        """Stays set if an interrupt or a fork cuts a change short."""
        self._new_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._new_lock)

    def _new_lock(self) -> None:
        self._lock = locks.interruptible(threading.Lock())

    def take(self, size: int) -> Lease:
        with self._lock:
            self._begin()
            block = self._pop(size) if size in self._free else self._fresh(size)
            lease = Lease(block, self)
            if self.idle_bytes > self.limit:
                self._trim(self.limit)
            self._is_changing = False
        return lease

    def shrink(self) -> None:
        """Free what is idle beyond the limit. If the pool is in use, its next use does that."""
        if self._lock.acquire(blocking=False):
            try:
                self._begin()
                self._trim(self.limit)
                self._is_changing = False
            finally:
                self._lock.release()

    def clear(self) -> None:
        """Free all that is idle."""
        with self._lock:
            self._begin()
            self._trim(0)
            self.limit, self._most_in_use = self._least_limit, 0
            self._is_changing = False

    def _begin(self) -> None:
        """Start a change: move the returned blocks into `_free`, and repair it if the last change was interrupted."""
        was_cut_short, self._is_changing = self._is_changing, True
        while self.returned:
            block = self.returned.popleft()
            blocks = self._free[block.size] = self._free.pop(block.size, [])
            # The oldest block goes out first, so a repeated call gets the same ones in the same roles.
            heapq.heappush(blocks, block)
        if was_cut_short:  # that may have leaked a block, but never left one both free and leased
            self._free = {size: blocks for size, blocks in self._free.items() if blocks}
            self.idle_bytes = sum(size * len(blocks) for size, blocks in self._free.items())

    def _pop(self, size: int) -> MemoryBlock:
        block = heapq.heappop(self._free[size])
        if not self._free[size]:
            del self._free[size]
        self.idle_bytes -= size
        return block

    def _fresh(self, size: int) -> MemoryBlock:
        try:
            memory = self._create(size)
        except MemoryError:
            self._trim(0)
            memory = self._create(size)
        block = MemoryBlock(next(self._serials), size, memory)
        self._owned[block.serial] = block
        self._held_bytes += size
        self._most_in_use = max(self._most_in_use, self._held_bytes - self.idle_bytes)
        if self._trimmed[size]:
            self._trimmed[size] -= 1
            self.limit = max(self.limit, min(self.limit + size, self._most_in_use))
        return block

    def _trim(self, limit: int) -> None:
        while self.idle_bytes > limit and self._free:
            block = self._owned.pop(self._pop(next(iter(self._free))).serial)
            self._held_bytes -= block.size
            self._trimmed[block.size] += 1
            self._destroy(block.memory)
        if not limit:
            self._trimmed.clear()
