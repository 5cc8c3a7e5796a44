"""The CPU as a device."""

import ctypes
import struct
import sys
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from tensight import locks, symbolic
from tensight.backends.builds import Build, Compiler, thread_count
from tensight.backends.cpu.compiler import NativeFunction, build, host, link, version
from tensight.backends.cpu.threads import StepHeader, ThreadPool
from tensight.backends.device import (
    SMALL_RESULT,
    Allocator,
    ArraySpec,
    Buffer,
    Bytes,
    Device,
    Step,
    StridedLayout,
    address_of,
)
from tensight.backends.pool import MemoryPool, size_class
from tensight.backends.slots import append_slots, symbolic_slots
from tensight.kernel import Kernel, Target, Variant
from tensight.kernel.codegen.llvm import print_llvm
from tensight.kernel.ir import Function, Op

_CACHE_LINE = 64
_IDLE_LIMIT = 1 << 30  # bytes of freed memory that the pool keeps
# Work is estimated as the number of IR statements that run; about 10,000 take a microsecond.
_WORK_PER_CHUNK = 40_000
_WORK_PER_THREAD = 100_000
_WORK_PER_ACCESS = 4
_CHUNKS_PER_THREAD = 12
_MOST_PARTS = 16
_GUESSED_ITERATIONS = 12  # of any loop, since its bounds are known only at run time


class _CompiledKernel(NamedTuple):
    native: NativeFunction
    work: int
    """The estimated work of one vector of threads."""
    lanes: int


class _HostMemory(NamedTuple):
    address: int
    """The start of the first whole cache line in `storage`."""
    storage: Bytes


class _ArrayInterface:
    """Presents raw memory to NumPy. It becomes the array's base, and so keeps `owner` alive."""

    __slots__ = ("__array_interface__", "owner")
    __array_interface__: dict[str, Any]
    owner: object


def _estimated_work(block: list[Op]) -> int:
    own = sum(_WORK_PER_ACCESS if op.kind in ("load", "store") else 1 for op in block)
    return own + sum(
        (_GUESSED_ITERATIONS if op.kind == "loop" else 1) * sum(map(_estimated_work, op.blocks))
        for op in block
    )


def _printed(function: Function) -> tuple[str, list[Any]]:
    return print_llvm(function), [_estimated_work(function.body), function.target.lanes]


def _create(size: int) -> _HostMemory:
    storage = np.empty(min(size + _CACHE_LINE, sys.maxsize), np.uint8)
    return _HostMemory(-(-storage.ctypes.data // _CACHE_LINE) * _CACHE_LINE, storage)


class CpuDevice(Device):
    """Runs kernels as SIMD code on a thread pool. `target` may ask for narrower vectors than the processor has."""

    def __init__(self, target: Target | None = None) -> None:
        super().__init__()
        self.target = target or host().target
        self.parallelism = thread_count()
        self.description = f"{host().name}, {32 * self.target.lanes}-bit vectors, {self.parallelism} threads"
        self._pool = MemoryPool(_create, lambda memory: None, _IDLE_LIMIT)
        self._threads: ThreadPool | None = None

    def compile(self, kernel: Kernel, variant: Variant) -> _CompiledKernel | Build:
        compiler = Compiler(_printed, partial(build, processor=host()), version())
        return compiler.start(kernel, variant, self.target, partial(self._load, kernel.is_long))

    def _load(self, is_long: bool, image: bytes, work: int, lanes: int) -> _CompiledKernel:
        work = max(work * lanes // self.target.lanes, _WORK_PER_THREAD if is_long else 0)
        return _CompiledKernel(link(image), work, lanes)

    def allocator(self, nbytes: int, like: ArraySpec | None = None) -> Allocator:
        if like is None or not 0 < nbytes <= SMALL_RESULT:
            return partial(self._pool.take, symbolic.computed(size_class, nbytes)), attrgetter(
                "block.memory.address"
            )
        # A small result is a NumPy array from the start, which is quicker to make and to hand over.
        shape, strides, dtype = like
        steps = tuple([stride * dtype.itemsize for stride in strides])
        create: Any = np.ndarray
        return partial(create, shape, dtype, None, 0, steps), address_of

    def upload(self, data: Bytes) -> Buffer:
        buffer = self.allocate(data.nbytes)
        ctypes.memmove(buffer.handle, data.ctypes.data, data.nbytes)
        return buffer

    def download(self, handle: int, data: Bytes) -> None:
        ctypes.memmove(data.ctypes.data, handle, data.nbytes)

    def view(self, handle: int, layout: StridedLayout, owner: object = None, read_only: bool = False) -> Any:
        dtype, shape, strides = layout
        is_named = dtype.kind != "V"  # NumPy's interface has no name for bfloat16
        holder = _ArrayInterface()
        holder.owner = owner
        holder.__array_interface__ = {
            "version": 3,
            "typestr": dtype.str if is_named else f"|V{dtype.itemsize}",
            "shape": shape,
            "strides": strides,
            "data": (handle, read_only),
        }
        return np.asarray(holder) if is_named else np.asarray(holder).view(dtype)

    def _table(self, steps: Sequence[Step]) -> tuple[list[Any], int]:
        """The entries of the table that `threads.py` describes, and how many threads it has work for."""
        entries: list[Any] = []
        counts = [-(-width // code.lanes) * height for code, (width, height), *_ in steps]
        # The estimate guesses how long loops are. A launch that counts its multiply-adds knows better.
        works = [
            symbolic.max(vectors * step.code.work, step.work // self.target.lanes)
            for vectors, step in zip(counts, steps, strict=True)
        ]
        total = sum(works)
        is_shared = total >= 2 * _WORK_PER_THREAD
        most_parts = min(self.parallelism, _MOST_PARTS) if is_shared else 0
        for vectors, work, (code, (width, height), args, _) in zip(counts, works, steps, strict=True):
            chunks = symbolic.min(work // _WORK_PER_CHUNK, _CHUNKS_PER_THREAD * self.parallelism)
            chunks = symbolic.max(chunks, 1) if is_shared else 1
            length = len(StepHeader._fields) + 2 + len(args) + most_parts  # 2 for the width and the height
            chunk, parts = -(-vectors // chunks), symbolic.min(chunks, most_parts)
            entries += [*StepHeader(code.native.address, length, vectors, chunk, parts), width, height, *args]
            entries += [0] * most_parts
        return [*entries, 0], total // _WORK_PER_THREAD if is_shared else 1

    def _thread_pool(self) -> ThreadPool:
        if self._threads is None:
            with locks.setup:
                self._threads = self._threads or ThreadPool()
        return self._threads

    def prepare(self, steps: Sequence[Step]) -> Callable[[list[int]], None]:
        """Each run copies the table, and fills in the addresses."""
        (entries, useful_threads), template, threads = self._table(steps), array("q"), self._thread_pool()
        addresses = append_slots(template, entries)

        def run(handles: list[int]) -> None:
            table = template[:]
            for slot, handle, offset in addresses:
                table[slot] = handles[handle] + offset
            threads.run(table, useful_threads)

        return run

    def prepare_symbolic(self, steps: Sequence[Step], handles: list[symbolic.Code]) -> symbolic.Code:
        entries, useful_threads = self._table(steps)
        packed = symbolic.Code.call(struct.Struct(f"{len(entries)}q").pack, *symbolic_slots(entries, handles))
        if type(useful_threads) is int and useful_threads == 1:
            return symbolic.Code.call(self._thread_pool().run_alone, packed)
        return symbolic.Code.call(
            self._thread_pool().run, symbolic.Code.call(array, "q", packed), useful_threads
        )

    def empty_cache(self) -> None:
        self._pool.clear()

    def synchronize(self) -> None:
        """The CPU's work is done when a call returns."""


def find() -> list[Device]:
    return [CpuDevice()]
