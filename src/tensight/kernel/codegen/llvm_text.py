"""Spelling LLVM IR: types, constants, and the instructions of one function."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from tensight.kernel.ir import DType, bool_

_FLOATS = {2: "half", 4: "float", 8: "double"}


def scalar_type(dtype: DType, *, stored: bool = False) -> str:
    if dtype.kind == "f":
        return _FLOATS[dtype.itemsize]
    return "i1" if dtype == bool_ and not stored else f"i{8 * dtype.itemsize}"


def vector_type(element: str, count: int) -> str:
    return f"<{count} x {element}>"


def suffix(element: str, count: int | None) -> str:
    """How an overloaded intrinsic names a type."""
    name = {"half": "f16", "float": "f32", "double": "f64"}.get(element, element)
    return name if count is None else f"v{count}{name}"


def literal(number: float, dtype: DType) -> str:
    if dtype.kind == "f":
        return f"0x{np.float64(dtype.type(number)).view(np.uint64):016X}"
    return str(number).lower()


def vector_literal(element: str, items: Iterable[object]) -> str:
    return "<" + ", ".join(f"{element} {item}" for item in items) + ">"


class LlvmWriter:
    """Collects instructions, naming their results and labels."""

    def __init__(self) -> None:
        self.entry: list[str] = []
        """Stack allocations, which LLVM turns into registers only if they are in the entry block."""
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self._name_count = 0

    def fresh(self, stem: str) -> str:
        self._name_count += 1
        return f"{stem}{self._name_count}"

    def do(self, instruction: str) -> None:
        """Append an instruction that has no result."""
        self.lines.append("  " + instruction)

    def value(self, instruction: str) -> str:
        """Append an instruction, and return the name of its result."""
        name = self.fresh("%v")
        self.do(f"{name} = {instruction}")
        return name

    def alloca(self, what: str) -> str:
        name = self.fresh("%stack")
        self.entry.append(f"  {name} = alloca {what}, align 64")
        return name

    def call(self, result: str, function: str, *args: tuple[str, str]) -> str:
        """Call an intrinsic with (type, value) pairs."""
        self.declarations[f"declare {result} @{function}({', '.join(kind for kind, _ in args)})"] = None
        text = f"call {result} @{function}({', '.join(' '.join(arg) for arg in args)})"
        if result != "void":
            return self.value(text)
        self.do(text)
        return ""

    def shuffle(self, kind: str, first: str, second: str, picks: Iterable[int]) -> str:
        picks = list(picks)
        pattern = f"{vector_type('i32', len(picks))} {vector_literal('i32', picks)}"
        return self.value(f"shufflevector {kind} {first}, {kind} {second}, {pattern}")

    def joined(self, element: str, size: int, parts: list[str], picks: Iterable[int]) -> str:
        """A shuffle of any number of vectors, each of `size` elements. `picks` index their concatenation."""
        while len(parts) > 2:
            pairs = zip(parts[::2], [*parts[1::2], "poison"], strict=False)
            parts = [self.shuffle(vector_type(element, size), *pair, range(2 * size)) for pair in pairs]
            size *= 2
        return self.shuffle(vector_type(element, size), parts[0], parts[-1], picks)

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")

    def branch(self, condition: str, taken: str, otherwise: str) -> None:
        self.do(f"br i1 {condition}, label %{taken}, label %{otherwise}")

    def jump(self, label: str) -> None:
        self.do(f"br label %{label}")

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        inside, after = self.fresh("then"), self.fresh("after")
        self.branch(condition, inside, after)
        self.start(inside)
        yield
        self.jump(after)
        self.start(after)

    @contextmanager
    def counting(self, start: str, stop: str) -> Iterator[str]:
        """A loop over int64 from `start` up to `stop`."""
        counter, head = self.alloca("i64"), self.fresh("count")
        self.do(f"store i64 {start}, ptr {counter}")
        self.jump(head)
        self.start(head)
        now = self.value(f"load i64, ptr {counter}")
        body, after = self.fresh("body"), self.fresh("after")
        self.branch(self.value(f"icmp slt i64 {now}, {stop}"), body, after)
        self.start(body)
        yield now
        self.do(f"store i64 {self.value(f'add nsw i64 {now}, 1')}, ptr {counter}")
        self.jump(head)
        self.start(after)
