"""What the CUDA C and WGSL printers share: statements, and expressions spelt from a table."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache
from operator import attrgetter
from typing import ClassVar

from tensight.kernel.ir import Access, DType, Function, Op

_name_of = cache(attrgetter("name"))  # NumPy computes a dtype's name in Python at every access

_SIGNS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^",
    "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
}  # fmt: skip

COMMON_SPELLINGS = {kind: f"{{0}} {sign} {{1}}" for kind, sign in _SIGNS.items()} | {
    "neg": "-{0}",
    "not": "!{0}",
    "min": "min({0}, {1})",
    "max": "max({0}, {1})",
    "fma": "fma({0}, {1}, {2})",
    "floor": "floor({0})",
    "read": "{0}",
    "x": "x",
    "y": "y",
}


class CLikePrinter(ABC):
    """Prints a function's body. In `spellings`, {0}... are the operands, {type} the result's type and {attr}
    the statement's attribute. An entry named `kind.dtype` wins over the one named `kind`.
    """

    types: ClassVar[Mapping[str, str]]
    spellings: ClassVar[Mapping[str, str]]

    def __init__(self, function: Function) -> None:
        self.function = function
        self.lines: list[str] = []
        self._depth = 1

    @abstractmethod
    def literal(self, number: float, dtype: DType) -> str: ...

    @abstractmethod
    def load(self, op: Op, index: str, mask: str | None) -> list[str]:
        """Expressions for the elements of a load."""

    @abstractmethod
    def store(self, access: Access, index: str, values: Sequence[str]) -> None: ...

    def type(self, dtype: DType) -> str:
        return self.types[_name_of(dtype)]

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def name(self, op: Op) -> str:
        if op.kind == "const":
            return self.literal(op.attr, op.dtype)
        if op.kind == "part":
            return f"v{op.args[0].number}_{op.attr}"
        return str(op.attr) if op.kind == "scalar" else f"v{op.number}"

    def spell(self, kind: str, dtype: DType, *operands: str, attr: object = None) -> str:
        spelling = self.spellings.get(f"{kind}.{_name_of(dtype)}") or self.spellings[kind]
        return spelling.format(*operands, type=self.type(dtype), attr=attr)

    def condition(self, test: Op, value: str) -> str:
        """The expression that an `if` or a `while` tests. A printer may emit statements to compute it."""
        return value

    def nested(self, block: list[Op]) -> None:
        self._depth += 1
        self.block(block)
        self._depth -= 1

    def block(self, block: list[Op]) -> None:
        for op in block:
            self.statement(op)

    def statement(self, op: Op) -> None:
        args = [self.name(arg) for arg in op.args]
        if op.args and all(arg.kind == "const" for arg in op.args) and op.kind not in ("load", "var"):
            # Put one constant in a variable. WGSL would otherwise evaluate the statement while compiling, where
            # overflow and 64-bit types are errors.
            self.line(self.spell("var", op.args[0].dtype, f"c{op.number}", args[0]))
            args[0] = f"c{op.number}"
        if op.kind in ("shl", "shr") and op.args[1].kind == "const":
            args[1] = str(op.args[1].attr)  # WGSL cannot convert a 64-bit constant
        match op.kind:
            case "if":
                self.line(f"if ({self.condition(op, args[0])}) {{")
                self.nested(op.blocks[0])
                if op.blocks[1]:
                    self.line("} else {")
                    self.nested(op.blocks[1])
                self.line("}")
            case "loop":
                self.line(self.spellings["loop"])
                self.nested(op.blocks[0] + op.blocks[1])
                self.line("}")
            case "while":
                self.line(f"if (!{self.condition(op, args[0])}) {{ break; }}")
            case "var":
                self.line(self.spell("var", op.dtype, self.name(op), args[0]))
            case "assign":
                self.line(f"{args[0]} = {args[1]};")
            case "load":
                for part, element in enumerate(self.load(op, args[0], args[1] if args[1:] else None)):
                    self.line(self.spell("let", op.dtype, f"v{op.number}_{part}", element))
            case "store":
                self.store(op.attr, args[0], args[1:])
            case "atomic_add" | "atomic_max":
                self.line(self.spell(op.kind, op.dtype, *args, attr=op.attr.memory.name))
            case "barrier":
                self.line(self.spellings["barrier"])
            case "part":
                pass
            case _:
                value = self.spell(op.kind, op.dtype, *args, attr=op.attr)
                self.line(self.spell("let", op.dtype, self.name(op), value))
