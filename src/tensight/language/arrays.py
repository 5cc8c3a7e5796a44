"""Arrays as a kernel sees them: its arguments, and a thread's local ones."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, Literal, NoReturn, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tensight import kernel as k
from tensight.algorithms.views import as_shape
from tensight.array.core import compact_strides
from tensight.kernel.values import tracing
from tensight.language.scope import scope
from tensight.language.values import Number, Value, as_type, common_type, dtype_named, operand

Index: TypeAlias = "Number | tuple[Number, ...]"

_MOST_LOCAL = 1024  # elements; every lane of a CPU vector has its own on the stack, and a GPU spills them
_MOST_UNROLLED = 32


class ArrayRef:
    """An array inside a kernel. `array[y, x]` reads or writes one element, and takes an integer for each axis.

    A negative Python integer counts from the end. A negative `Value` is out of bounds.
    """

    def __init__(
        self,
        name: str,
        ref: k.Ref,
        dtype: k.DType,
        shape: Sequence[k.Operand],
        strides: Sequence[k.Operand],
        is_writable: bool,
    ) -> None:
        self._name, self._ref, self._is_writable = name, ref, is_writable
        self._shape, self._strides = tuple(shape), tuple(strides)
        self._is_local = ref.memory.space == "local"
        self.dtype: np.dtype[Any] = dtype
        self.ndim = len(shape)
        self.shape: tuple[Any, ...] = tuple(Value(n) if isinstance(n, k.Value) else n for n in shape)
        """`Value`s for an argument, so that a new size compiles nothing. Python's integers for a local array."""

    @property
    def size(self) -> Number:
        """The number of its elements."""
        count: Number = math.prod(self.shape)
        return count

    def __repr__(self) -> str:
        return f"<{self._name}: {self.ndim} axes of {self.dtype}>"

    def __len__(self) -> NoReturn:
        raise TypeError(f"{self._name} has no len() in a kernel; use .shape[0]")

    def __iter__(self) -> Iterator[Value]:
        raise TypeError(f"Python cannot iterate over {self._name} in a kernel; use loop, and index it")

    def _position(self, given: Any, axis: int) -> k.Value:
        """One axis's index, as a signed integer that has not been narrowed."""
        if (
            not isinstance(given, Value | int | np.integer)
            or common_type(at := operand(given)).kind not in "iu"
        ):
            raise IndexError(
                f"{self._name} takes integers as indices, not {given!r}; a kernel has no slices, and converts with "
                "astype(int)"
            )
        if isinstance(at, k.Value):
            return at.to(k.i64 if at.dtype.itemsize == 8 else tracing.get().index_type)
        size = self._shape[axis]
        if isinstance(size, int) and not -size <= at < size:
            raise IndexError(
                f"index {at} is out of bounds for axis {axis} of {self._name}, of shape {self.shape}"
            )
        constant = as_type(at, tracing.get().index_type)
        return constant + size if at < 0 else constant

    def _locate(self, index: Index) -> tuple[list[k.Value], k.Value | None]:
        """The index along each axis and, if bounds are checked, whether the element exists."""
        items = index if isinstance(index, tuple) else (index,)
        if len(items) != self.ndim:
            raise IndexError(
                f"{self._name} has {self.ndim} axes, and needs an index for each, not {len(items)}"
            )
        positions, bounds = [self._position(item, axis) for axis, item in enumerate(items)], scope().bounds
        local_shape = self._shape if self._is_local else None
        return positions, bounds and bounds.is_inside(self._name, positions, self._shape, local_shape)

    def _offset(self, positions: Sequence[k.Value]) -> k.Operand:
        dtype = tracing.get().index_type
        return sum(at.to(dtype) * stride for at, stride in zip(positions, self._strides, strict=True))

    def __getitem__(self, index: Index) -> Value:
        positions, inside = self._locate(index)
        dtype = k.register_type(self.dtype)
        if inside is None and not (self._is_local or k.target().is_gpu):
            for axis, item in enumerate(index if isinstance(index, tuple) else (index,)):
                unclipped = getattr(item, "_unclipped", None)
                if unclipped is not None and isinstance(self._strides[axis], int):
                    return Value(self._load_clipped(positions, axis, unclipped))
        return Value(self._ref.load(self._offset(positions), inside).to(dtype))

    def _load_clipped(self, positions: list[k.Value], axis: int, unclipped: k.Value) -> k.Value:
        """On the CPU a clipped index needs a gather. Away from the borders no lane is clipped, and one load does."""
        element, unclipped = k.var(0, k.register_type(self.dtype)), unclipped.to(positions[axis].dtype)
        with k.if_(k.all_lanes(unclipped == positions[axis])):
            element.set(self._ref[self._offset([*positions[:axis], unclipped, *positions[axis + 1 :]])])
        with k.else_():
            element.set(self._ref[self._offset(positions)])
        return element.get()

    def __setitem__(self, index: Index, value: Number) -> None:
        self._write(index, value, None)

    def _write(self, index: Index, value: Number, atomic: Literal["add", "max"] | None) -> None:
        if not self._is_writable:
            raise TypeError(
                f"{self._name} is an input, which cannot be written; a kernel's outputs are its first arguments, and "
                "kernel(outputs=2) gives it two"
            )
        element = operand(value)
        if atomic and (self._is_local or self.dtype != k.i32 or common_type(element).kind == "f"):
            raise TypeError(
                f"atomic_{atomic} takes an int32 output and an integer, not {self._name} of {self.dtype} and "
                f"{common_type(element)}"
            )
        # A store narrows by itself, but a local array holds whole registers.
        is_narrowed = self._is_local or not isinstance(element, k.Value)
        element = as_type(element, self.dtype if is_narrowed else k.register_type(self.dtype))
        positions, inside = self._locate(index)
        with nullcontext() if inside is None else k.if_(inside):
            if atomic:
                self._ref.atomic(atomic, self._offset(positions), element)
            else:
                self._ref[self._offset(positions)] = element


def local(shape: int | tuple[int, ...], dtype: DTypeLike = float) -> ArrayRef:
    """A thread's own array of zeros, which unlike a list takes `Value`s as indices. It has up to 1,024 elements."""
    shape, dtype = as_shape(shape), dtype_named(dtype)
    if min(shape, default=1) < 1 or (size := math.prod(shape)) > _MOST_LOCAL:
        raise ValueError(
            f"local: an array has from 1 to {_MOST_LOCAL} elements, which shape {shape} does not"
        )
    ref = k.local(size, k.i32 if dtype == k.bool_ else k.register_type(dtype))
    for at in range(size) if size <= _MOST_UNROLLED else k.loop(0, size):
        ref[at] = 0
    return ArrayRef("a local array", ref, dtype, shape, compact_strides(shape), True)


def atomic_add(array: ArrayRef, index: Index, value: Number) -> None:
    """`array[index] += value`, for an element of an int32 output that other threads update too."""
    array._write(index, value, "add")


def atomic_max(array: ArrayRef, index: Index, value: Number) -> None:
    """`array[index] = maximum(array[index], value)`, for an element of an int32 output that others update too."""
    array._write(index, value, "max")
