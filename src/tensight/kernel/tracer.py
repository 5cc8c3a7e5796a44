"""The `kernel` decorator, and tracing a decorated function into IR."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tensight.kernel.ir import SHUFFLES, DType, Function, Memory, Op, Target, Word, f32, i32, walk
from tensight.kernel.memory import Ref
from tensight.kernel.values import KernelTrace, Value, tracing

SUBGROUPS_PER_WORKGROUP = 4
"""On a GPU, for a subgroup kernel that uses no shared memory."""


class Variant(NamedTuple):
    """Everything that one compiled specialisation of a kernel depends on."""

    arguments: tuple[Any, ...]
    """Each argument's type: an array's dtype, `int`, `float`, `Word`, None, or a tuple's (class, element types)."""
    constants: tuple[tuple[str, Hashable], ...]
    """The keyword arguments, as (name, value)."""
    index_type: DType
    """The type of grid positions and of `int` arguments: int32, or int64 for a launch that needs it."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """A Python function that runs once for each thread of a grid. The decorator `kernel` describes the fields.

    Positional arguments arrive at run time, arrays as `Ref` and numbers as `Value`, alone or in tuples and
    named tuples. Keyword arguments are compiled in.
    """

    function: Callable[..., None]
    block: tuple[int, int]
    subgroup: bool
    padded: bool
    vectors: float = 1
    is_long: bool = False

    @property
    def name(self) -> str:
        return self.function.__name__.strip("_")

    def lanes(self, target: Target) -> int:
        """The size of this kernel's subgroups."""
        applies = target.is_avx512 or (self.vectors > 1 and target.kind == "cpu" and target.lanes == 8)
        return int(target.lanes * self.vectors) if applies else target.lanes

    @cache  # noqa: B019 (compiled code is found by a kernel's identity, and kernels live as long as their modules)
    def with_workgroup(self, width: int, height: int = 1, *, padded: bool = True) -> "Kernel":
        """The same function in GPU workgroups of another shape, which it reads with `workgroup.size`."""
        return replace(self, block=(width, height), subgroup=False, padded=padded)

    def trace(self, variant: Variant, target: Target) -> Function:
        target = target._replace(
            lanes=self.lanes(target), registers=max(self.lanes(target) // target.lanes, 1)
        )
        parameters: list[Memory | Op] = []

        def symbol(argument_type: Any) -> Any:
            """What the function is given for an argument of this type. It adds the kernel's parameters in order."""
            name = f"arg{len(parameters)}"
            if argument_type is None:
                return None
            if isinstance(argument_type, tuple):
                kind, elements = argument_type
                symbols = [symbol(element) for element in elements]
                return tuple(symbols) if kind is tuple else kind(*symbols)
            if isinstance(argument_type, np.dtype):
                parameters.append(memory := Memory(name, argument_type, "argument"))
                return Ref(memory)
            dtype = {float: f32, Word: i32}.get(argument_type, variant.index_type)
            parameters.append(scalar := Op("scalar", dtype, attr=name))
            return Value(scalar)

        threads = self.block[0] if target.is_gpu and not self.subgroup else target.lanes
        trace = KernelTrace(target, variant.index_type, threads)
        token = tracing.set(trace)
        try:
            self.function(*map(symbol, variant.arguments), **dict(variant.constants))
        finally:
            tracing.reset(token)
        if len(trace.open_blocks) > 1:
            raise TypeError(
                f"{self.name}: Python's break or return cannot leave a loop that runs on the device; use while_ with "
                "a var in its condition, or put the rest of the loop's body under if_"
            )
        block = self.block
        if self.subgroup:
            # Shared memory and barriers span a workgroup, so a subgroup that uses them is alone in its own.
            alone = any(memory.space == "shared" for memory in trace.scratch)
            # WebGPU's shuffles are the same: a compiler that sees only one subgroup knows that its y is uniform.
            kinds = {op.kind for op in walk(trace.body)} if target.kind == "webgpu" else set()
            alone = alone or not kinds.isdisjoint(("barrier", *SHUFFLES))
            block = (target.lanes, 1 if alone else SUBGROUPS_PER_WORKGROUP)
        return Function(
            name=self.name,
            parameters=tuple(parameters),
            scratch=tuple(trace.scratch),
            body=trace.body,
            index_type=variant.index_type,
            target=target,
            block=block,
            subgroup=self.subgroup,
            padded=self.padded or self.subgroup,
        )


def kernel(
    *,
    block: tuple[int, int] = (128, 1),
    subgroup: bool = False,
    padded: bool = False,
    vectors: float = 1,
    is_long: bool = False,
) -> Callable[[Callable[..., None]], Kernel]:
    """Make a function a kernel.

    Args:
        block: The shape of a GPU workgroup.
        subgroup: Launch it with a number of subgroups. x is then the lane and y the subgroup.
        padded: The kernel tolerates threads past the grid's width, up to a whole workgroup or vector. The CPU
            then needs no second, masked copy of it.
        vectors: On x86, a factor on the number of lanes. More than 1 fills registers with narrow elements, and
            overlaps long chains of dependent arithmetic. With 0.5, which needs AVX-512, a vector of 64-bit elements is
            one register.
        is_long: Its loops are so long that even a few subgroups should be shared between the CPU's threads.
    """
    return lambda function: Kernel(function, block, subgroup, padded, vectors, is_long)
