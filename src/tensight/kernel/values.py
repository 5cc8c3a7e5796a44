"""Symbolic values: using one in Python appends statements to the kernel being traced."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

from tensight.kernel.ir import COMPARISONS, DType, Memory, Op, Target, bool_, f32, i32

Operand: TypeAlias = "Value | int | float"

_LOGICAL = frozenset({"and", "or", "not", "eq", "ne"})


class KernelTrace:
    """The statements of the kernel being traced."""

    def __init__(self, target: Target, index_type: DType, workgroup_size: int) -> None:
        self.target = target
        self.workgroup_size = workgroup_size
        self.index_type = index_type
        self.body: list[Op] = []
        self.open_blocks = [self.body]
        self.scratch: list[Memory] = []
        self._defining_blocks: list[list[Op]] = []
        """For each statement, by its `number`, the block that holds it."""

    def append(self, op: Op) -> Op:
        """Add a statement to the innermost open block, after checking that its operands are in scope."""
        for arg in op.args:
            if arg.kind not in ("const", "scalar"):
                defined_in = self._defining_blocks[arg.number]
                if not any(defined_in is block for block in self.open_blocks):
                    raise TypeError(
                        "a value made inside a branch or loop is used outside it; keep it in a var"
                    )
        op.number = len(self._defining_blocks)
        self._defining_blocks.append(self.open_blocks[-1])
        self.open_blocks[-1].append(op)
        return op

    @contextmanager
    def inside(self, block: list[Op]) -> Iterator[None]:
        self.open_blocks.append(block)
        try:
            yield
        finally:
            self.open_blocks.pop()


tracing: ContextVar[KernelTrace] = ContextVar("tracing")


def emit(kind: str, dtype: DType, *args: Op, attr: Any = None) -> "Value":
    """Append a statement to the kernel being traced, and return its value."""
    return Value(tracing.get().append(Op(kind, dtype, args, attr)))


def type_of(*operands: Operand) -> DType:
    """The type that operands are combined in. Python numbers adapt to the values beside them."""
    types = {operand.dtype for operand in operands if isinstance(operand, Value)}
    floats = [dtype for dtype in types if dtype.kind == "f"]
    if floats:
        return max(floats, key=lambda dtype: dtype.itemsize)
    if any(isinstance(operand, float) for operand in operands):
        return f32
    if not types:
        return bool_ if all(isinstance(operand, bool) for operand in operands) else tracing.get().index_type
    if len(types) > 1:
        types.discard(bool_)
    widest = [dtype for dtype in types if dtype.itemsize == 8] or list(types)
    if len(widest) > 1:
        raise TypeError(f"a kernel mixes {' and '.join(sorted(map(str, widest)))}; convert one with .to()")
    return widest[0]


def convert(operand: Operand, dtype: DType) -> Op:
    if not isinstance(operand, Value):
        number = {"f": float, "b": bool}.get(dtype.kind, int)(operand)
        return Op("const", dtype, attr=number % 256**dtype.itemsize if dtype.kind == "u" else number)
    if operand.dtype == dtype:
        return operand.op
    return (operand != 0).op if dtype == bool_ else emit("cast", dtype, operand.op).op


def combine(kind: str, *operands: Operand) -> "Value":
    """Emit an arithmetic or logical operation, after promoting its operands to one type."""
    dtype = type_of(*operands)
    if dtype == bool_ and kind not in _LOGICAL:
        dtype = i32  # as in C. WGSL has no arithmetic on bools, and LLVM's would keep one bit
    args = [convert(operand, dtype) for operand in operands]
    return emit(kind, bool_ if kind in COMPARISONS else dtype, *args)


def _on_integers(sign: str, *operands: Operand) -> tuple[Operand, ...]:
    if type_of(*operands).kind == "f":
        raise TypeError(f"a kernel's {sign} takes integers; for floats, use / and floor")
    return operands


class Value:
    """A number that is known when the kernel runs. `//` and `%` take integers and round toward zero, as in C."""

    __slots__ = ("_op",)
    __array_ufunc__ = None  # so that NumPy leaves `numpy.float64(2) * value` to `__rmul__`

    def __init__(self, op: Op) -> None:
        self._op = op

    @property
    def op(self) -> Op:
        return self._op

    @property
    def dtype(self) -> DType:
        return self._op.dtype

    def to(self, dtype: DType) -> "Value":
        """Convert. Floats are truncated, and must fit the integer type."""
        return Value(convert(self, dtype))

    def bits(self, dtype: DType) -> "Value":
        """The same bits as another type of the same size."""
        return emit("bitcast", dtype, self.op)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value has no truth while it is traced; use if_, where, & and |")

    def __add__(self, other: Operand) -> "Value":
        return Value(self.op) if isinstance(other, int) and other == 0 else combine("add", self, other)

    def __mul__(self, other: Operand) -> "Value":
        return Value(self.op) if isinstance(other, int) and other == 1 else combine("mul", self, other)

    def __sub__(self, other: Operand) -> "Value":
        return combine("sub", self, other)

    def __rsub__(self, other: Operand) -> "Value":
        return combine("sub", other, self)

    def __truediv__(self, other: Operand) -> "Value":
        return combine("div", self.to(type_of(self, other, 0.0)), other)

    def __rtruediv__(self, other: Operand) -> "Value":
        return combine("div", other, self.to(type_of(self, other, 0.0)))

    def __floordiv__(self, other: Operand) -> "Value":
        return combine("div", *_on_integers("//", self, other))

    def __mod__(self, other: Operand) -> "Value":
        return combine("rem", *_on_integers("%", self, other))

    def __and__(self, other: Operand) -> "Value":
        return combine("and", self, other)

    def __or__(self, other: Operand) -> "Value":
        return combine("or", self, other)

    def __xor__(self, other: Operand) -> "Value":
        return self != other if self.dtype == bool_ else combine("xor", self, other)

    def _shifted(self, kind: str, count: Operand) -> "Value":
        dtype = i32 if self.dtype == bool_ else self.dtype
        return emit(kind, dtype, convert(self, dtype), convert(count, dtype))

    def __lshift__(self, other: Operand) -> "Value":
        return self._shifted("shl", other)

    def __rshift__(self, other: Operand) -> "Value":
        return self._shifted("shr", other)

    def __lt__(self, other: Operand) -> "Value":
        return combine("lt", self, other)

    def __le__(self, other: Operand) -> "Value":
        return combine("le", self, other)

    def __gt__(self, other: Operand) -> "Value":
        return combine("lt", other, self)

    def __ge__(self, other: Operand) -> "Value":
        return combine("le", other, self)

    def __eq__(self, other: Operand) -> "Value":  # type: ignore[override]
        return combine("eq", self, other)

    def __ne__(self, other: Operand) -> "Value":  # type: ignore[override]
        return combine("ne", self, other)

    def __neg__(self) -> "Value":
        return combine("neg", self) if self.dtype.kind == "f" else 0 - self

    def __abs__(self) -> "Value":
        if self.dtype.kind == "u":
            return Value(self.op)
        return combine("abs", self) if self.dtype.kind == "f" else combine("max", self, -self)

    def __invert__(self) -> "Value":
        return combine("not", self) if self.dtype == bool_ else self ^ -1

    __radd__ = __add__
    __rmul__ = __mul__
    __rand__ = __and__
    __ror__ = __or__


class Var(Value):
    """A value that branches and loops can change. Each use reads what it holds at that moment."""

    __slots__ = ()

    @property
    def op(self) -> Op:
        return emit("read", self.dtype, self._op).op

    def get(self) -> Value:
        """What it holds now, unaffected by a later `set`."""
        return Value(self.op)

    def set(self, value: Operand) -> None:
        emit("assign", self.dtype, self._op, convert(value, self.dtype))
