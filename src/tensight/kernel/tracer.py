"""The `kernel` decorator, and tracing a decorated function into IR."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tensight.kernel.codegen.uniformity import has_barrier
from tensight.kernel.ir import DType, Function, Memory, Op, Target, Word, f32, i32
from tensight.kernel.memory import Ref
from tensight.kernel.values import Trace, Value, tracing

SUBGROUPS_PER_WORKGROUP = 4


class Variant(NamedTuple):
    """Everything that one compiled form of a kernel depends on."""

    arguments: tuple[Any, ...]
    """For each argument an array's dtype, `int`, `float`, `Word`, None, or a tuple's (type, items)."""
    constants: tuple[tuple[str, Hashable], ...]
    index_type: DType


@dataclass(frozen=True, eq=False)
class Kernel:
    """A Python function that runs once for each item of a grid.

    Positional arguments arrive at run time, arrays as `Ref` and numbers as `Value`, alone or in tuples and
    named tuples. Keyword arguments are compiled in.
    """

    function: Callable[..., None]
    block: tuple[int, int]
    subgroup: bool
    padded: bool
    vectors: float = 1

    @property
    def name(self) -> str:
        return self.function.__name__.strip("_")

    def lanes(self, target: Target) -> int:
        return int(target.lanes * self.vectors) if target.is_avx512 else target.lanes

    @cache  # noqa: B019 (compiled code is found by a kernel's identity, and kernels live as long as their modules)
    def with_workgroup(self, width: int, height: int = 1, *, padded: bool = True) -> "Kernel":
        """The same function in GPU workgroups of another shape, which it reads with `workgroup.size`."""
        return replace(self, block=(width, height), subgroup=False, padded=padded)

    def trace(self, variant: Variant, target: Target) -> Function:
        target = target._replace(lanes=self.lanes(target))
        parameters: list[Memory | Op] = []

        def symbol(form: Any) -> Any:
            name = f"arg{len(parameters)}"
            if form is None:
                return None
            if isinstance(form, tuple):
                kind, items = form
                symbols = [symbol(item) for item in items]
                return tuple(symbols) if kind is tuple else kind(*symbols)
            if isinstance(form, np.dtype):
                parameters.append(memory := Memory(name, form, "argument"))
                return Ref(memory)
            parameters.append(
                scalar := Op("scalar", {float: f32, Word: i32}.get(form, variant.index_type), attr=name)
            )
            return Value(scalar)

        threads = self.block[0] if target.is_gpu and not self.subgroup else target.lanes
        trace = Trace(target, variant.index_type, threads)
        token = tracing.set(trace)
        try:
            self.function(*map(symbol, variant.arguments), **dict(variant.constants))
        finally:
            tracing.reset(token)
        block = self.block
        if self.subgroup:
            alone = any(memory.space == "shared" for memory in trace.scratch)
            alone = alone or (target.kind == "webgpu" and has_barrier(trace.body))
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
    *, block: tuple[int, int] = (128, 1), subgroup: bool = False, padded: bool = False, vectors: float = 1
) -> Callable[[Callable[..., None]], Kernel]:
    """Make a function a kernel.

    Args:
        block: The shape of a GPU workgroup.
        subgroup: Launch it with a number of subgroups. x is then the lane and y the subgroup.
        padded: The kernel tolerates items past the grid's width, up to a whole workgroup or vector. The CPU
            then needs no second, masked copy of it.
        vectors: How many of its vectors AVX-512 runs in step, as one. That fills registers with narrow elements,
            and overlaps long chains of arithmetic. Half of one holds as many 64-bit elements as a register.
    """
    return lambda function: Kernel(function, block, subgroup, padded, vectors)
