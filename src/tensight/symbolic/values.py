"""`Size` and `Real`: an int and a float that record what is done with them."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tensight.symbolic import polynomial
from tensight.symbolic.polynomial import Polynomial, add, constant, is_constant, multiply
from tensight.symbolic.trace import UNBOUNDED, Bounds, SizeTrace, Variable

_MOST_TERMS = 12  # a longer polynomial becomes a variable, or products of such would grow without limit


class Symbol:
    """Neither kind is a subclass of int or float, because C functions would read that without a guard."""

    __slots__ = ("trace", "value")
    trace: SizeTrace
    value: Any
    """In the call that is being traced."""

    def pinned(self) -> Any:
        """Its value, with a guard that no other passes."""
        raise NotImplementedError

    def _check(self) -> None:
        if self.trace.is_over:
            raise RuntimeError(
                "this number is a symbolic size or integer argument of a function under grad or compile(dynamic=True), "
                "and has no value outside it; return it from the function instead of storing it"
            )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.value, name):
            raise AttributeError(f"{type(self.value).__name__!r} object has no attribute {name!r}")
        return getattr(self.pinned(), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.value), (self.pinned(),)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.pinned(), dtype)

    def __array_ufunc__(self, ufunc: Any, kind: str, *inputs: Any, **options: Any) -> Any:
        if any(map(_takes_symbols, inputs)):
            return NotImplemented
        return getattr(ufunc, kind)(*map(pinned, inputs), **options)

    def __bool__(self: Any) -> bool:
        return bool(self != 0)

    def __pos__(self) -> Any:
        return self

    def __divmod__(self: Any, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> Any:
        return other // self, other % self


class Size(Symbol):
    __slots__ = ("kind", "polynomial")

    def __init__(self, trace: SizeTrace, p: Polynomial, value: int, kind: type = int) -> None:
        self.trace, self.polynomial, self.value, self.kind = trace, p, value, kind

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """So that `isinstance(x, int)` answers as it would for the real value."""
        return self.kind

    def pinned(self) -> Any:
        if not is_constant(self.polynomial):
            self._check()
            self.trace.require(self.polynomial, self.value, self.value)
            # From now on it is a plain number, which a cache may keep after the trace.
            self.polynomial = constant(self.value)
        return self.kind(self.value)

    __index__ = __int__ = lambda self: int(self.pinned())

    def __neg__(self: Any) -> Any:
        return 0 - self

    def __invert__(self: Any) -> Any:
        return -1 - self

    def __abs__(self: Any) -> Any:
        return self if self >= 0 else -self

    def __round__(self, digits: int | None = None) -> Any:
        return self if digits is None else round(self.pinned(), digits)

    __floor__ = __ceil__ = __trunc__ = Symbol.__pos__

    def bit_length(self) -> int:
        """A real int, with a guard on the size's range."""
        length: int = self.value.bit_length()
        if not is_constant(self.polynomial):
            self._check()
            low, high = (1 << length) >> 1, (1 << length) - 1
            self.trace.require(self.polynomial, *((low, high) if self.value >= 0 else (-high, -low)))
        return length


class Real(Symbol):
    """A float that depends on sizes. It is one variable, which Python computes just as the planner did."""

    __slots__ = ("number",)

    def __init__(self, trace: SizeTrace, number: int, value: float) -> None:
        self.trace, self.number, self.value = trace, number, value

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return float

    def pinned(self) -> Any:
        if self.number >= 0:
            opaque("{} == {}", (self, self.value), True).pinned()
            self.number = -1
        return self.value

    def __int__(self) -> int:
        return operator.index(math.trunc(self))

    def __neg__(self) -> Any:
        return opaque("-{}", (self,), -self.value)

    def __abs__(self) -> Any:
        return opaque("abs({})", (self,), abs(self.value))

    def __round__(self, digits: int | None = None) -> Any:
        return opaque("round({}, {})", (self, digits), round(self.value, digits))

    def __trunc__(self) -> Any:
        return opaque("int({})", (self,), int(self.value))

    def __floor__(self) -> Any:
        return opaque("{}({})", (math.floor, self), math.floor(self.value))

    def __ceil__(self) -> Any:
        return opaque("{}({})", (math.ceil, self), math.ceil(self.value))


def is_variable(x: Any) -> bool:
    """Whether it is a symbol that has not been pinned."""
    return not is_constant(x.polynomial) if type(x) is Size else type(x) is Real and x.number >= 0


def value_of(x: Any) -> Any:
    return x.value if type(x) is Size or type(x) is Real else x


def pinned(x: Any) -> Any:
    return x.pinned() if type(x) is Size or type(x) is Real else x


def bounds_of(x: Any) -> Bounds:
    return x.trace.bounds(x.polynomial) if type(x) is Size else (x, x)


def _takes_symbols(x: Any) -> bool:
    """Our arrays' reflected operators take a symbol as it is."""
    return getattr(type(x), "takes_scalars", False) is True


def _key(x: Any, found: list[Symbol]) -> Any:
    """Equal for arguments that print alike. Their symbols go into `found`."""
    if is_variable(x):
        found.append(x)
        return frozenset(x.polynomial.items()) if type(x) is Size else (Real, x.number)
    if isinstance(x, tuple | list):
        return type(x), *[_key(item, found) for item in x]
    return (x.__class__, repr(x)) if isinstance(x, int | float) else x


def _frozen(x: Any) -> Any:
    """A copy that stays as it is if the original is pinned later, and so can be printed before that guard."""
    if isinstance(x, tuple | list):
        return getattr(type(x), "_make", type(x))(map(_frozen, x))
    if not is_variable(x):
        return pinned(x)
    return Size(x.trace, x.polynomial, x.value) if type(x) is Size else Real(x.trace, x.number, x.value)


def opaque(template: str, args: tuple[Any, ...], value: Any, bounds: Bounds = UNBOUNDED) -> Any:
    """A new variable: the Python expression `template.format(*args)`, whose value is now `value`."""
    key = template, _key(args, symbols := list[Symbol]())
    if not symbols or bounds[0] == bounds[1]:
        return value
    symbols[0]._check()
    number = (trace := symbols[0].trace).variable(key, Variable(template, _frozen(args), value, bounds))
    return Real(trace, number, value) if isinstance(value, float) else Size(trace, {(number,): 1}, int(value))


def input_size(trace: SizeTrace, name: str, value: int, low: Any, high: Any) -> Size:
    """A size that the printed function has in the local variable `name`. It serves values within these bounds."""
    size = Size(trace, {(trace.variable(name, Variable(name, (), value, UNBOUNDED)),): 1}, value)
    trace.require(size.polynomial, low, high)
    return size


def input_sizes(trace: SizeTrace) -> tuple[Any, ...]:
    """All that `input_size` has made."""
    return tuple(Size(trace, {(n,): 1}, x.value) for n, x in enumerate(trace.variables) if not x.args)


def _size(trace: SizeTrace, p: Polynomial, value: int) -> Any:
    if is_constant(p):
        return value
    size = Size(trace, p, value)
    return opaque("{}", (size,), value, trace.bounds(p)) if len(p) > _MOST_TERMS else size


def _polynomial_of(x: Any) -> Polynomial:
    return x.polynomial if type(x) is Size else constant(x)


def _divided(trace: SizeTrace, a: Any, divisor: int) -> tuple[Any, Any]:
    """The quotient and the remainder by a positive constant. The part of `a` that it divides stays a polynomial."""
    p, (quotient, remainder) = a.polynomial, divmod(a.value, divisor)
    if not (rest := {term: n for term, n in p.items() if term and n % divisor}):
        return _size(
            trace, {term: n // divisor for term, n in p.items() if n // divisor}, quotient
        ), remainder
    whole = {term: n // divisor for term, n in p.items() if term not in rest and n // divisor}
    # What is left is `common * inner + below`, with 0 <= below < common.
    common = math.gcd(divisor, *rest.values())
    (shift, below), step = divmod(p.get((), 0) % divisor, common), divisor // common
    inner = add({term: n // common for term, n in rest.items()}, constant(shift))
    value = trace.evaluate(inner)
    symbol, (low, high) = Size(trace, inner, value), trace.bounds(inner)
    bounds = tuple(each if math.isinf(each) else each // step for each in (low, high))
    part = opaque("{} // {}", (symbol, step), value // step, bounds)
    left = (
        symbol - part * step
        if bounds[0] == bounds[1]
        else opaque("{} % {}", (symbol, step), value % step, (0, step - 1))
    )
    return _size(trace, add(whole, _polynomial_of(part)), quotient), left * common + below


def _divide(trace: SizeTrace, a: Any, b: Any, wants_remainder: bool) -> Any:
    value = divmod(value_of(a), value_of(b))[wants_remainder]
    if type(b) is not Size and b > 0:
        return _divided(trace, a, b)[wants_remainder]
    if b > 0 and (exact := polynomial.exact_quotient(_polynomial_of(a), b.polynomial)) is not None:
        return 0 if wants_remainder else _size(trace, exact, value)
    bounds, (least, most) = UNBOUNDED, bounds_of(b)
    if least > 0 and wants_remainder:
        bounds = 0, most - 1
    elif least > 0:
        corners = [
            x if math.isinf(x) else x // y if y < math.inf else -(x < 0)
            for x in bounds_of(a)
            for y in (least, most)
        ]
        bounds = min(corners), max(corners)
    return opaque("{} % {}" if wants_remainder else "{} // {}", (a, b), value, bounds)


def _compare(trace: SizeTrace, sign: str, a: Any, b: Any, holds: bool) -> bool:
    difference = add(_polynomial_of(a), _polynomial_of(b), -1)
    if sign in ("==", "!="):
        if holds == (sign == "=="):
            trace.require(difference, 0, 0)
        else:
            trace.require_nonzero(difference)
    else:
        first_above = int(sign in ("<=", ">"))  # the answer changes between this difference and the one below
        if value_of(a) - value_of(b) >= first_above:
            trace.require(difference, low=first_above)
        else:
            trace.require(difference, high=first_above - 1)
    return holds


def _on_integers(trace: SizeTrace, sign: str, a: Any, b: Any, value: Any) -> Any:
    if sign in ("+", "-"):
        return _size(trace, add(_polynomial_of(a), _polynomial_of(b), 1 if sign == "+" else -1), value)
    if sign == "*":
        return _size(trace, multiply(_polynomial_of(a), _polynomial_of(b)), value)
    if sign in ("//", "%"):
        return _divide(trace, a, b, sign == "%")
    if sign in ("<<", ">>"):
        return a * (1 << pinned(b)) if sign == "<<" else a // (1 << pinned(b))
    if sign == "**" and pinned(b) >= 0:
        return math.prod([a] * pinned(b))
    if sign == "&" and type(b) is int and b >= 0 and not b & b + 1:
        return a % (b + 1)
    return opaque(f"{{}} {sign} {{}}", (a, b), value)


def _operator(
    function: Callable[[Any, Any], Any], sign: str, is_reflected: bool
) -> Callable[[Any, Any], Any]:
    is_comparison = sign in _COMPARISONS.values()

    def method(self: Any, other: Any) -> Any:
        if type(other) not in _NUMBERS:
            if not isinstance(other, int) or _takes_symbols(other):
                return _with_foreign(function, self, other, is_reflected)
            other = int(other)
        a, b = (
            x if is_variable(x) else pinned(x) for x in ((other, self) if is_reflected else (self, other))
        )
        value = function(value_of(a), value_of(b))
        symbols = [x for x in (a, b) if type(x) is Size or type(x) is Real]
        if not symbols:
            return value
        for symbol in symbols:
            symbol._check()
        trace = symbols[0].trace
        if symbols[-1].trace is not trace or isinstance(value, complex):
            return function(pinned(a), pinned(b))
        if not (isinstance(a, float) or isinstance(b, float)):
            return (
                _compare(trace, sign, a, b, value)
                if is_comparison
                else _on_integers(trace, sign, a, b, value)
            )
        if sign in ("/", "//", "%"):
            bool(b)  # guards against a division by zero
        result = opaque(f"{{}} {sign} {{}}", (a, b), value)
        return bool(result.pinned()) if is_comparison else result

    return method


def _with_foreign(function: Callable[[Any, Any], Any], symbol: Symbol, other: Any, is_reflected: bool) -> Any:
    is_unrelated = function in (operator.eq, operator.ne) and isinstance(other, str | tuple | list | None)
    if is_unrelated or _takes_symbols(other):
        return NotImplemented
    return function(other, symbol.pinned()) if is_reflected else function(symbol.pinned(), other)


def _pinning(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: function(self.pinned(), *others)


_NUMBERS = (int, float, Size, Real)
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_ARITHMETIC = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "lshift": "<<", "rshift": ">>", "and": "&", "or": "|", "xor": "^",
}  # fmt: skip
for _name, _sign in (_ARITHMETIC | _COMPARISONS).items():
    _function = getattr(operator, f"__{_name}__")
    setattr(Symbol, f"__{_name}__", _operator(_function, _sign, False))
    if _name in _ARITHMETIC:
        setattr(Symbol, f"__r{_name}__", _operator(_function, _sign, True))
for _function in (float, hash, repr, str, format):
    setattr(Symbol, f"__{_function.__name__}__", _pinning(_function))
