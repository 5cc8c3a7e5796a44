"""Arrays as a kernel sees them."""

import copy
from collections.abc import Sequence
from typing import Literal

import numpy as np

from tensight.kernel.ir import Access, DType, Memory, Op, bool_, f16, i32, is_bfloat16, register_type
from tensight.kernel.math import narrow
from tensight.kernel.values import Operand, Value, convert, emit, tracing


class Ref:
    """Memory indexed in elements from an array's first. Narrow types load as int32 or float32."""

    def __init__(self, memory: Memory) -> None:
        self.memory, self.dtype = memory, memory.dtype
        self._start: Operand | None = None
        # No printer needs to know bfloat16, and LLVM moves float16 one element at a time.
        if is_bfloat16(memory.dtype) or (memory.dtype == f16 and not tracing.get().target.is_gpu):
            memory.dtype = np.dtype(np.uint16)

    @property
    def _is_interleaved(self) -> bool:
        """The lanes' own arrays are, on the CPU, so that an index that they share is one vector access."""
        return self.memory.space == "local" and not tracing.get().target.is_gpu

    @property
    def _is_in_bits(self) -> bool:
        return self.dtype != self.memory.dtype

    def shifted(self, start: Operand) -> "Ref":
        """The same memory, indexed from element `start`."""
        view = copy.copy(self)
        view._start = start if self._start is None else self._start + start
        return view

    def _index(self, index: Operand) -> Op:
        trace = tracing.get()
        self.memory.used = True
        if self._start is not None:
            index = self._start + index
        if self._is_interleaved:
            index = emit("lane", i32) + index * trace.target.lanes
        return convert(index, trace.index_type)

    def _access(self, width: int, aligned: bool) -> Access:
        """A GPU moves narrow elements as whole words where it can."""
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
        return [narrow.from_bits(part, self.dtype) for part in parts] if self._is_in_bits else parts

    def _write(self, kind: str, access: Access, index: Operand, given: Sequence[Operand]) -> None:
        self.memory.written = True
        values = [Value(convert(value, register_type(self.dtype))) for value in given]
        if access.packed:
            values = narrow.pack(values, self.dtype)
        elif self._is_in_bits:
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
        """Store a part of more than the CPU's caches can hold. It then need not fetch the lines that it overwrites."""
        self._write("store", Access(self.memory, streamed=True), index, [value])

    def store_packed(self, index: Operand, value: Value, mask: Value) -> None:
        """The CPU's form of `subgroup.pack`."""
        self.memory.written = True
        emit("store_packed", value.dtype, self._index(index), value.op, mask.op, attr=Access(self.memory))

    def prefetch(self, index: Operand) -> None:
        """Tell a CPU that walks too many rows at once to guess what comes next. `index` may be out of bounds."""
        if not tracing.get().target.is_gpu:
            emit("prefetch", bool_, self._index(index), attr=Access(self.memory))

    def atomic(self, operation: Literal["add", "max"], index: Operand, value: Operand) -> None:
        """Update an int32 element that other items update too. Integer results do not depend on order."""
        if self.dtype != i32 or self.memory.space != "argument":
            raise TypeError(f"atomics need an int32 argument, not {self.memory.space} {self.dtype}")
        self.memory.atomic = True
        self._write(f"atomic_{operation}", Access(self.memory), index, [value])


def _scratch(space: Literal["local", "shared"], size: int, dtype: DType) -> Ref:
    trace = tracing.get()
    trace.scratch.append(Memory(f"{space}{len(trace.scratch)}", dtype, space, size))
    return Ref(trace.scratch[-1])


def local(size: int, dtype: DType) -> Ref:
    """An uninitialised array of the item's own."""
    target = tracing.get().target
    return _scratch("local", size if target.is_gpu else size * target.lanes, dtype)


def shared(size: int, dtype: DType, *, reused_as: str | None = None) -> Ref:
    """An uninitialised array of the workgroup's, or on the CPU of the vector's.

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
