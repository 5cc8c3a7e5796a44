"""The typed IR that a kernel is traced into and that the printers read."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from tensight import locks

DType: TypeAlias = np.dtype[Any]

bool_: DType = np.dtype(np.bool_)
i32: DType = np.dtype(np.int32)
u32: DType = np.dtype(np.uint32)
i64: DType = np.dtype(np.int64)
u64: DType = np.dtype(np.uint64)
f16: DType = np.dtype(np.float16)
f32: DType = np.dtype(np.float32)
f64: DType = np.dtype(np.float64)

COMPARISONS = frozenset({"lt", "le", "eq", "ne"})


@cache
def bfloat16() -> DType:
    """The dtype. It is a function because `ml_dtypes` takes longer to import than all the rest of the package."""
    dtype: DType = np.dtype(locks.imported("ml_dtypes").bfloat16)
    return dtype


def is_bfloat16(dtype: DType) -> bool:
    return dtype.kind == "V" and dtype.name == "bfloat16"


def is_float(dtype: DType) -> bool:
    """Whether it is a float type, including bfloat16, to which NumPy gives the kind "V"."""
    return dtype.kind == "f" or is_bfloat16(dtype)


def register_type(stored: DType) -> DType:
    """The type that an element has once loaded: the narrow types, those under 32 bits, exist only in memory."""
    if stored.itemsize >= 4 or stored == bool_:
        return stored
    return f32 if is_float(stored) else i32


class Word(int):
    """A kernel argument that is 32 raw bits. Unlike a plain `int`, it is never widened to the index type."""


SHUFFLES = ("shuffle", "shuffle_xor", "shuffle_up", "ballot")
"""The kinds of statement by which a GPU's lanes exchange values."""
WARP = 32
"""The number of threads in a subgroup on a GPU."""


class Target(NamedTuple):
    """What a kernel may know about the machine that it is traced for."""

    kind: Literal["cpu", "cuda", "webgpu"]
    lanes: int
    """The number of threads in a subgroup, which on the CPU is the number of 32-bit lanes in a vector."""
    pair_dot: bool = False
    """Whether one instruction multiplies and adds pairs of 16-bit integers: x86's `pmaddwd`."""
    quad_dot: bool = False
    """Whether one does so for four pairs of bytes: VNNI's `vpdpbusd`."""
    bfloat_dot: bool = False
    """Whether one does so for pairs of bfloat16, with vectors of 16 lanes: AVX-512's `vdpbf16ps`."""
    slow_gather: bool = False
    """Whether a gather that misses the cache takes several times as long as a load for each lane, as on AMD's Zen."""
    registers: int = 1
    """How many of a CPU's registers hold `lanes` values of 32 bits."""
    has_warps: bool = False
    """On WebGPU, whether the hardware's subgroups always have `WARP` threads."""
    has_float16: bool = False
    """On WebGPU, whether an array's elements can be float16, so that one is stored without changing its whole word."""

    def can_shuffle(self, dtype: DType) -> bool:
        """Whether lanes can exchange such values without going through shared memory."""
        return self.kind != "webgpu" or (self.has_warps and dtype.itemsize == 4)

    @property
    def is_gpu(self) -> bool:
        return self.kind != "cpu"

    @property
    def is_avx512(self) -> bool:
        """AVX-512 has full-speed masked accesses for elements of any size, and an `ldexp` instruction."""
        return self.kind == "cpu" and self.lanes >= 16 * self.registers


@dataclass(eq=False, slots=True)
class Memory:
    """An array that a kernel indexes: an argument, a thread's local array, or a workgroup's shared one."""

    name: str
    dtype: DType
    space: Literal["argument", "local", "shared"]
    size: int = 0
    """In elements. An argument's size is not known, and stays 0."""
    used: bool = False
    written: bool = False
    atomic: bool = False


@dataclass(eq=False, slots=True)
class Op:
    """One statement, in SSA form: if it gives a value, the `Op` also stands for that value, of type `dtype`.

    | kind | args | attr |
    |---|---|---|
    | const, scalar | | the number; the argument's name |
    | x, y, lane | | |
    | var, read, assign | (initial); (var); (var, value) | |
    | if | (condition), with two blocks | |
    | loop | with a block that ends in `while`, and the body | |
    | load, store | (index, mask?); (index, *values) | `Access` |
    | prefetch | (index) | `Access` |
    | part | (load) | which of its elements |
    | atomic_add, atomic_max | (index, value) | `Access` |
    | shuffle_xor, shuffle_up | (value) | the lane distance |
    | compress_store | (index, value, mask) | `Access` |
    | library1, library2 | the operands | the name of CUDA's function |
    | barrier, ballot, first_lane, every, and arithmetic | the operands | |
    """

    kind: str
    dtype: DType
    args: tuple["Op", ...] = ()
    attr: Any = None
    blocks: tuple[list["Op"], ...] = ()
    number: int = 0
    """Its position in the trace, from which the printers name its value."""


class Access(NamedTuple):
    """A load or store of `width` consecutive elements. `aligned` promises that the address divides by their size."""

    memory: Memory
    width: int = 1
    aligned: bool = False
    packed: bool = False
    """Whether `width` counts 32-bit words of narrow elements, which are loaded and stored as int32."""
    streamed: bool = False
    """Whether the CPU may use a non-temporal store, which bypasses its caches."""


@dataclass(frozen=True, slots=True)
class Function:
    """A traced kernel. It is called with the grid's width and height, then with `parameters`."""

    name: str
    parameters: tuple[Memory | Op, ...]
    scratch: tuple[Memory, ...]
    """Its local and shared arrays."""
    body: list[Op]
    index_type: DType
    target: Target
    block: tuple[int, int]
    """The shape of a GPU workgroup."""
    subgroup: bool
    """Whether each row of the grid is one subgroup."""
    padded: bool
    """Whether the grid's width may be rounded up to whole vectors or workgroups."""


def walk(block: list[Op]) -> Iterator[Op]:
    """Every statement of a block, nested ones included."""
    for op in block:
        yield op
        for inner in op.blocks:
            yield from walk(inner)
