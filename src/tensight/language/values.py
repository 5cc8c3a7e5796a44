"""A kernel's numbers, whose operators have Python's meanings. The internal `k.Value` inside has C's."""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tensight import kernel as k
from tensight.algorithms.predicates import Rule
from tensight.array.dtypes import NAMES, named
from tensight.kernel.values import tracing, type_of
from tensight.language.scope import scope
from tensight.ops.elementwise.expression import convert
from tensight.ops.elementwise.rules import RULES

Number: TypeAlias = "Value | int | float | np.generic"

# The elementwise rules for these wrap around, through casts that would hide from the CPU's printer that an index steps
# by one across the lanes.
_INDEX_ARITHMETIC: dict[str, Rule] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
}
_ON_BOOLS: dict[str, Rule] = {
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
}


def operand(x: Any) -> k.Operand:
    """A number as the internal language takes it. A variable is read now."""
    if isinstance(x, Value):
        return k.Value(x._raw.op)
    if not isinstance(number := x.item() if isinstance(x, np.generic) else x, int | float):
        advice = "index it, as in image[y, x]"
        if getattr(x, "ndim", None) == 0:
            advice = "read a 0-d array as x[()], or pass the kernel x.item()"
        raise TypeError(
            f"a kernel computes on numbers, one at a time, not on this {type(x).__name__}; {advice}"
        )
    return number


def dtype_named(dtype: DTypeLike) -> k.DType:
    """Python's `int` and `float` stand for the kernel's own types."""
    if dtype is int or dtype is float:
        return scope().float_type if dtype is float else tracing.get().index_type
    if (found := named(dtype)).name not in NAMES or found in scope().lacking:
        raise TypeError(f"a kernel on this device cannot use {found}")
    return found


def common_type(*operands: k.Operand) -> k.DType:
    float_type = scope().float_type
    if any(isinstance(x, k.Value) and x.dtype.kind == "f" for x in operands):
        return type_of(*operands)
    if any(isinstance(x, float) for x in operands):
        return float_type
    try:
        dtype = type_of(*operands)
    except TypeError:
        raise TypeError("a kernel mixes signed and unsigned integers; convert one with astype") from None
    return k.i32 if dtype == k.bool_ and any(type(x) is int for x in operands) else dtype


def as_type(x: k.Operand, dtype: k.DType) -> k.Value:
    """As NumPy's `astype`, which refuses a Python integer that does not fit."""
    if isinstance(x, k.Value):
        return x if x.dtype == dtype else convert(x, dtype)
    with np.errstate(over="ignore"):
        return k.constant(np.array(x, dtype).item(), k.register_type(dtype))


@cache
def _computed_kind(name: str, kind: str) -> str:
    """Whether NumPy's function computes in floats ("f"), given integers ("i") or floats."""
    ufunc = getattr(np, name)
    try:
        return str(ufunc.resolve_dtypes((*[np.dtype(f"{kind}4")] * ufunc.nin, None))[0].kind)
    except TypeError:
        raise TypeError(f"{name}: not defined for floats") from None


def apply(name: str, *given: Number) -> "Value":
    """One of NumPy's functions, by name, on numbers that are first converted to one type."""
    args = [operand(x) for x in given]
    dtype, rule = common_type(*args), _INDEX_ARITHMETIC.get(name, RULES[name])
    if name == "power" and not isinstance(exponent := args[1], k.Value):
        dtype = common_type(*args, 0.0) if exponent < 0 else dtype
        if exponent in (2, 0.5):
            rule, args = RULES["square" if exponent == 2 else "sqrt"], args[:1]
    if dtype == k.bool_ and name in _ON_BOOLS:
        rule = _ON_BOOLS[name]
    elif _computed_kind(name, "f" if dtype.kind == "f" else "i") == "f":
        dtype = common_type(*args, 0.0)
    elif dtype == k.bool_:
        dtype = k.i32
    return Value(rule(*(as_type(x, dtype) for x in args)))


def _operator(name: str) -> Callable[..., "Value"]:
    return lambda *operands: apply(name, *operands)


def _operators(name: str) -> tuple[Callable[..., "Value"], Callable[..., "Value"]]:
    """An operator and its reflected form."""
    return _operator(name), lambda self, other: apply(name, other, self)


def _refused(use: str, advice: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any) -> NoReturn:
        raise TypeError(f"this number is known only when the kernel runs, so Python cannot {use}; {advice}")

    return refuse


class Value:
    """A number that is known when the kernel runs. Its operators have Python's meanings."""

    __slots__ = ("_raw", "_unclipped")

    def __init__(self, raw: k.Value, unclipped: k.Value | None = None) -> None:
        """`unclipped` is what it was clipped from, which it equals in most threads."""
        self._raw, self._unclipped = raw, unclipped

    @property
    def dtype(self) -> np.dtype[Any]:
        """bool, or a type of 32 or 64 bits: narrower elements are widened when they are read."""
        return self._raw.dtype

    def astype(self, dtype: DTypeLike) -> "Value":
        """Convert as NumPy does. A float is truncated, and must fit the integer type."""
        return Value(as_type(operand(self), dtype_named(dtype)))

    def __repr__(self) -> str:
        return f"<{self.dtype}, known when the kernel runs>"

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> "Value":
        if method != "__call__" or options or ufunc.__name__ not in RULES:
            raise TypeError(f"numpy.{ufunc.__name__} cannot be used like this in a kernel")
        # NumPy hands on the scalar of a comparison as a 0-d array.
        given: list[Any] = [x.item() if isinstance(x, np.ndarray) and not x.ndim else x for x in inputs]
        return apply(ufunc.__name__, *given)

    def __divmod__(self, other: Number) -> tuple["Value", "Value"]:
        return self // other, self % other

    def __rdivmod__(self, other: Number) -> tuple["Value", "Value"]:
        return other // self, other % self

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("remainder")
    __pow__, __rpow__ = _operators("power")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __xor__, __rxor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__ = _operators("left_shift")
    __rshift__, __rrshift__ = _operators("right_shift")
    __lt__, __gt__ = _operators("less")
    __le__, __ge__ = _operators("less_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __neg__, __pos__, __abs__, __invert__ = map(_operator, ("negative", "positive", "absolute", "invert"))

    __bool__ = _refused(
        "branch on it",
        "use if_ or where for `if`, while_ for `while`, minimum and maximum for min, max and sorted, "
        "&, | and ~ for and, or and not, and (a < x) & (x < b) for a < x < b",
    )
    __index__ = _refused(
        "count or index with it",
        "use loop for range, a local array or an argument for a list, and a keyword-only option for a fixed size",
    )
    __float__ = _refused(
        "make a float of it", "use astype(float), and the language's sqrt and the like for math's"
    )
    __int__ = __trunc__ = _refused("make an int of it", "use astype(int)")
    __round__ = __floor__ = __ceil__ = _refused("round it", "use the language's rint, floor or ceil")


def _in_place(name: str) -> Callable[["Variable", Number], "Variable"]:
    def update(self: "Variable", other: Number) -> "Variable":
        self.set(apply(name, self, other))
        return self

    return update


class Variable(Value):
    """A number that branches and loops can change, with `set` or with `+=` and the like. `var` makes one."""

    __slots__ = ()
    _raw: k.Var

    def get(self) -> Value:
        """What it holds now, which later changes leave alone."""
        return Value(self._raw.get())

    def set(self, value: Number) -> None:
        """Give it a new value, which is converted to its dtype."""
        new = operand(value)
        kind = common_type(new).kind
        if kind not in {"b": "b", "f": "biuf"}.get(self.dtype.kind, "biu"):
            raise TypeError(
                f"a variable of {self.dtype} cannot hold a {common_type(new)}; start it as var(0.0) or give var a "
                "dtype, or convert the value with astype"
            )
        self._raw.set(as_type(new, self.dtype))

    __iadd__, __isub__, __imul__, __itruediv__ = map(_in_place, ("add", "subtract", "multiply", "divide"))
    __ifloordiv__, __imod__, __ipow__ = map(_in_place, ("floor_divide", "remainder", "power"))
    __iand__, __ior__, __ixor__ = map(_in_place, ("bitwise_and", "bitwise_or", "bitwise_xor"))
    __ilshift__, __irshift__ = map(_in_place, ("left_shift", "right_shift"))
