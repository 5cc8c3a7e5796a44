"""Reuses freed memory: on the CPU fresh pages cost more than most kernels, and on WebGPU so do bind groups."""

import heapq
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple


class Block(NamedTuple):
    serial: int
    size: int
    memory: Any


class Lease:
    """Gives its block back when the last reference to it goes."""

    __slots__ = ("_returns", "block")

    def __init__(self, block: Block, returns: deque[Block]) -> None:
        self.block = block
        self._returns = returns

    def __del__(self) -> None:
        # This can run in the middle of the pool's own code, so it takes no lock.
        self._returns.append(self.block)


def size_class(nbytes: int) -> int:
    """At most an eighth more than `nbytes`, so that near sizes share blocks."""
    step = max(256, 1 << max(nbytes.bit_length() - 4, 0))
    return -(-max(nbytes, 1) // step) * step


class Pool:
    """Keeps up to `limit` bytes of freed blocks. `create` raises MemoryError when the device is full."""

    def __init__(self, create: Callable[[int], Any], destroy: Callable[[Any], None], limit: int) -> None:
        self._create, self._destroy, self._limit = create, destroy, limit
        self._free: dict[int, list[Block]] = {}  # by size, the size used longest ago first
        self._returns: deque[Block] = deque()
        # A lease may die in a reference cycle, and the collector must not take its block down with it.
        self._owned: dict[int, Block] = {}
        self._serials = itertools.count()
        self.idle_bytes = 0
        self._new_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._new_lock)

    def _new_lock(self) -> None:
        self._lock = threading.Lock()

    def take(self, size: int) -> Lease:
        with self._lock:
            while self._returns:
                block = self._returns.popleft()
                blocks = self._free[block.size] = self._free.pop(block.size, [])
                # The oldest block goes out first, so a repeated call gets the same ones in the same roles.
                heapq.heappush(blocks, block)
                self.idle_bytes += block.size
            block = self._pop(size) if size in self._free else self._fresh(size)
            self._trim(self._limit)
        return Lease(block, self._returns)

    def _pop(self, size: int) -> Block:
        block = heapq.heappop(self._free[size])
        if not self._free[size]:
            del self._free[size]
        self.idle_bytes -= size
        return block

    def _fresh(self, size: int) -> Block:
        try:
            memory = self._create(size)
        except MemoryError:
            self._trim(0)
            memory = self._create(size)
        block = Block(next(self._serials), size, memory)
        self._owned[block.serial] = block
        return block

    def _trim(self, limit: int) -> None:
        while self.idle_bytes > limit:
            self._destroy(self._owned.pop(self._pop(next(iter(self._free))).serial).memory)
