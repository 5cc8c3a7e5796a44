"""Loads, stores and atomics, local and shared arrays, and the workgroup barrier."""

import copy
from collections.abc import Sequence
from typing import Literal

import numpy as np

from tensight.kernel.ir import Access, DType, Memory, Op, bool_, f16, i32, is_bfloat16, register_type, u64
from tensight.kernel.math import narrow
from tensight.kernel.values import Operand, Value, convert, emit, tracing


class Ref:
    """A typed pointer, indexed in elements from an array's first. Types under 32 bits load as int32 or float32."""

    def __init__(self, memory: Memory) -> None:
        self.memory, self.dtype = memory, memory.dtype
        self._start: Operand | None = None
        # These are stored as uint16 and converted here. Then no printer needs to know bfloat16, and the CPU avoids
        # LLVM's float16, which it moves one element at a time.
        if is_bfloat16(memory.dtype) or (memory.dtype == f16 and not tracing.get().target.is_gpu):
            memory.dtype = np.dtype(np.uint16)

    @property
    def _is_interleaved(self) -> bool:
        """On the CPU the lanes' local arrays are interleaved, so the same index in all lanes is one vector access."""
        return self.memory.space == "local" and not tracing.get().target.is_gpu

    @property
    def _is_stored_as_bits(self) -> bool:
        return self.dtype != self.memory.dtype

    def shifted(self, start: Operand) -> "Ref":
        """The same memory, indexed from element `start`."""
        view = copy.copy(self)
        view._start = start if self._start is None else self._start + start
        return view

    def _index(self, index: Operand) -> Op:
        trace = tracing.get()
        self.memory.used = True
        if isinstance(self._start, Value) and not trace.target.is_gpu:
            terms = [convert(term, trace.index_type) for term in (self._start, index)]
            index = emit("add", trace.index_type, *terms, attr="shifted")
        elif self._start is not None:
            index = self._start + index
        if self._is_interleaved:
            index = emit("lane", i32) + index * trace.target.lanes
        return convert(index, trace.index_type)

    def _access(self, width: int, aligned: bool) -> Access:
        """How to move `width` elements. A GPU moves aligned narrow ones as whole 32-bit words where it can."""
        size = width * self.dtype.itemsize
        in_words = self.dtype.itemsize < 4 and size % 4 == 0 and self.memory.space == "argument"
        if aligned and in_words and tracing.get().target.is_gpu:
            return Access(self.memory, size // 4, aligned=True, packed=True)
        return Access(self.memory, width, aligned and width > 1)

    def _load(self, access: Access, index: Operand, mask: Value | None) -> list[Value]:
        dtype = i32 if access.packed else register_type(self.memory.dtype)
        masks = () if mask is None else (convert(mask, bool_),)
        load = emit("load", dtype, self._index(index), *masks, attr=access)
        parts = [emit("part", dtype, load.op, attr=part) for part in range(access.width)]
        if access.packed:
            return narrow.unpack(parts, self.dtype)
        return [narrow.from_bits(part, self.dtype) for part in parts] if self._is_stored_as_bits else parts

    def _write(self, kind: str, access: Access, index: Operand, given: Sequence[Operand]) -> None:
        self.memory.written = True
        values = [Value(convert(value, register_type(self.dtype))) for value in given]
        if access.packed:
            values = narrow.pack(values, self.dtype)
        elif self._is_stored_as_bits:
            values = [narrow.to_bits(value, self.dtype) for value in values]
        emit(kind, values[0].dtype, self._index(index), *(value.op for value in values), attr=access)

    def __getitem__(self, index: Operand) -> Value:
        return self.load(index)

    def __setitem__(self, index: Operand, value: Operand) -> None:
        self.store_wide(index, [value])

    def load(self, index: Operand, mask: Value | None = None) -> Value:
        """The element; or zero where `mask` is false, and then `index` may be out of bounds."""
        return self._load(Access(self.memory), index, mask)[0]

    def load_wide(
        self, index: Operand, width: int, *, aligned: bool = False, mask: Value | None = None
    ) -> list[Value]:
        """`width` neighbouring elements. `aligned` promises that their address divides by their size."""
        if self._is_interleaved:
            return [self.load(index + part, mask) for part in range(width)]
        return self._load(self._access(width, aligned), index, mask)

    def store_wide(self, index: Operand, values: Sequence[Operand], *, aligned: bool = False) -> None:
        if self._is_interleaved and len(values) > 1:
            for part, value in enumerate(values):
                self[index + part] = value
        else:
            self._write("store", self._access(len(values), aligned), index, values)

    def stream(self, index: Operand, value: Operand) -> None:
        """A non-temporal store, for outputs larger than the CPU's caches: it does not fetch the lines it overwrites."""
        self._write("store", Access(self.memory, streamed=True), index, [value])

    def compress_store(self, index: Operand, value: Value, mask: Value) -> None:
        """On the CPU, store the lanes where `mask` is true consecutively from `index`. Kernels call `subgroup.pack`."""
        self.memory.written = True
        emit("compress_store", value.dtype, self._index(index), value.op, mask.op, attr=Access(self.memory))

    def prefetch(self, index: Operand) -> None:
        """A software prefetch, for loops that read more rows at once than the CPU's own prefetcher follows.

        `index` may be out of bounds. On a GPU this does nothing.
        """
        if not tracing.get().target.is_gpu:
            emit("prefetch", bool_, self._index(index), attr=Access(self.memory))

    def atomic(self, operation: Literal["add", "max"], index: Operand, value: Operand) -> None:
        """Update an int32 element that other threads update too. Integer results do not depend on order.

        CUDA can also add to uint64, and in shared memory.
        """
        is_on_cuda = operation == "add" and tracing.get().target.kind == "cuda" and self.dtype in (i32, u64)
        if (self.dtype != i32 or self.memory.space != "argument") and not is_on_cuda:
            raise TypeError(f"atomics need an int32 argument, not {self.memory.space} {self.dtype}")
        self.memory.atomic = True
        self._write(f"atomic_{operation}", Access(self.memory), index, [value])


def _scratch(space: Literal["local", "shared"], size: int, dtype: DType) -> Ref:
    trace = tracing.get()
    trace.scratch.append(Memory(f"{space}{len(trace.scratch)}", dtype, space, size))
    return Ref(trace.scratch[-1])


def local(size: int, dtype: DType) -> Ref:
    """An uninitialised array that is private to each thread."""
    target = tracing.get().target
    return _scratch("local", size if target.is_gpu else size * target.lanes, dtype)


def shared(size: int, dtype: DType, *, reused_as: str | None = None) -> Ref:
    """An uninitialised array in shared memory: one for each workgroup, or on the CPU for each vector.

    Calls with the same `reused_as` and dtype get the same memory, as large as the largest asks for.
    """
    if reused_as is None:
        return _scratch("shared", size, dtype)
    name, scratch = f"{reused_as}_{dtype}", tracing.get().scratch
    if not any(memory.name == name for memory in scratch):
        scratch.append(Memory(name, dtype, "shared"))
    memory = next(memory for memory in scratch if memory.name == name)
    memory.size = max(memory.size, size)
    return Ref(memory)


def barrier() -> None:
    """Wait for the whole workgroup, and see its writes to shared memory.

    All its threads must agree about every branch and loop around the call.
    """
    emit("barrier", bool_)
