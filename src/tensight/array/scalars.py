"""Floats that a plan takes at run time, so that a new value needs no new plan."""

import math
import operator
import struct
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

from tensight import symbolic
from tensight.array.recording import recording
from tensight.array.trees import tree_map
from tensight.backends import RuntimeWord
from tensight.kernel import DType, Word, bfloat16, f16, f32, f64, is_float

Evaluate = Callable[[Sequence[Any]], Any]
"""From a call's floats to a number."""

FLOAT_TYPES = (float, np.float16, np.float32, np.float64)

planning: ContextVar[set[int] | None] = ContextVar("planning", default=None)
"""For the call that is being planned, the numbers of the floats whose values the plan depends on."""

_HALF, _SINGLE, _DOUBLE, _LONG, _WORD, _WORDS = map(struct.Struct, ("<e", "<f", "<d", "<q", "<i", "<ii"))
_UNSIGNED = struct.Struct("<Q")


class Scalar:
    """Stands for a float argument while a plan is made, and records the arithmetic that is done on it.

    Any other use, such as a comparison or `math.exp`, gets the real value and pins it: the plan then serves only
    calls with that value. It is no subclass of `float`, because C functions would read that without pinning it.
    """

    __slots__ = ("_pins", "_sources", "_value", "evaluate")

    def __init__(self, value: Any, evaluate: Evaluate, sources: frozenset[int], pins: set[int]) -> None:
        """`sources` numbers the floats that it is made from. Pinning adds them to `pins`."""
        self._value, self.evaluate, self._sources, self._pins = value, evaluate, sources, pins

    def pinned(self) -> Any:
        self._pins |= self._sources
        return self._value

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """So that `isinstance(x, float)` answers as it would for the real value."""
        return type(self._value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        is_of_type = name in ("dtype", "shape", "ndim") or not hasattr(self._value, name)
        return getattr(self._value if is_of_type else self.pinned(), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self._value), (self.pinned(),)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.pinned(), dtype)

    def __array_ufunc__(self, ufunc: Any, kind: str, *inputs: Any, **options: Any) -> Any:
        # Without this NumPy would take a Python float for a float64 array, and promote differently.
        return getattr(ufunc, kind)(*pin(inputs), **pin(options))

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return function(*pin(args), **pin(options))

    def late(self, dtype: DType) -> "RuntimeNumber | None":
        """None if the plan that is being made is not the one that is given this float, or needs it as an integer."""
        is_given = planning.get() is self._pins and recording.get() is not None
        return RuntimeNumber(self.evaluate, dtype) if is_given and is_float(dtype) else None


def is_scalar(x: object) -> bool:
    return type(x) is Scalar


def pin(tree: Any) -> Any:
    """The same tree with real values in place of its `Scalar`s."""
    return tree_map(Scalar.pinned, is_scalar, tree)


def _recorded(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Scalar, *others: Any) -> Any:
        given = (*others, self) if is_reflected else (self, *others)
        if not all(isinstance(x, int | float | np.floating) for x in others):
            return NotImplemented if _defers_to(others[0]) else function(*pin(given))
        # One of them may have been kept from an earlier trace.
        if any(type(x) is Scalar and x._pins is not self._pins for x in others):
            return function(*pin(given))
        parts = [x.evaluate if type(x) is Scalar else (lambda _, x=x: x) for x in given]
        value = function(*(x._value if type(x) is Scalar else x for x in given))
        sources = frozenset[int]().union(*(x._sources for x in given if type(x) is Scalar))
        return Scalar(value, lambda floats: function(*[part(floats) for part in parts]), sources, self._pins)

    return method


def _defers_to(other: object) -> bool:
    """Our arrays' reflected operators take a `Scalar` as it is."""
    return getattr(other, "takes_scalars", False) is True


def _pinning(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Scalar, *others: Any) -> Any:
        if others and _defers_to(others[0]):
            return NotImplemented
        return function(*pin((*others, self) if is_reflected else (self, *others)))

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    _wrap = _pinning if _name == "pow" else _recorded  # a power may be complex, depending on the value
    setattr(Scalar, f"__{_name}__", _wrap(getattr(operator, _name)))
    setattr(Scalar, f"__r{_name}__", _wrap(getattr(operator, _name), True))
for _name in ("neg", "pos", "abs"):
    setattr(Scalar, f"__{_name}__", _recorded(getattr(operator, _name)))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Scalar, f"__{_name}__", _pinning(getattr(operator, _name)))
_CONVERSIONS = float, int, bool, hash, repr, str, format, round, divmod, math.floor, math.ceil, math.trunc
for _function in _CONVERSIONS:
    setattr(Scalar, f"__{_function.__name__}__", _pinning(_function))


def _rounded_bytes(layout: struct.Struct, number: Any) -> bytes:
    try:
        return layout.pack(number)
    except OverflowError:
        return layout.pack(math.copysign(math.inf, number))


def _single(number: Any) -> int:
    return _WORD.unpack(_rounded_bytes(_SINGLE, number))[0]  # type: ignore[no-any-return]


def _half(number: Any) -> int:
    return _single(_HALF.unpack(_rounded_bytes(_HALF, number))[0])


def _bfloat(number: Any) -> int:
    return _single(bfloat16().type(number))


def _part(layout: struct.Struct, part: int, number: Any) -> int:
    return _WORDS.unpack(layout.pack(number))[part]  # type: ignore[no-any-return]


def _converters(dtype: DType) -> list[Callable[[Any], int]]:
    """Functions that give a number's bits as a kernel holds it. Half precision is rounded, and then widened."""
    if dtype.kind == "u" and dtype.itemsize >= 4:
        return [partial(_part, _UNSIGNED, part) for part in range(dtype.itemsize // 4)]
    if dtype.itemsize == 8:
        return [partial(_part, _DOUBLE if dtype == f64 else _LONG, part) for part in (0, 1)]
    return [_single if dtype == f32 else _half if dtype == f16 else _bfloat if is_float(dtype) else int]


class RuntimeNumber:
    """An operand of a kernel that each call computes anew, from its floats or from its sizes, in some dtype."""

    __slots__ = ("_source", "dtype")

    def __init__(self, source: Evaluate | symbolic.Size | symbolic.Real, dtype: DType) -> None:
        self._source, self.dtype = source, dtype

    def __repr__(self) -> str:
        return "scalar"

    def with_sizes(self, replaced: Callable[[Any], Any]) -> "RuntimeNumber":
        return RuntimeNumber(replaced(self._source), self.dtype)

    def words(self) -> tuple[RuntimeWord | Word, ...]:
        source, converters = self._source, _converters(self.dtype)
        if callable(source):
            return tuple(RuntimeWord(partial(_converted, convert, source)) for convert in converters)
        return tuple(symbolic.typed(Word, symbolic.computed(convert, source)) for convert in converters)


def _converted(convert: Callable[[Any], int], evaluate: Evaluate, floats: Sequence[Any]) -> int:
    return convert(evaluate(floats))


def integer_operand(x: int, dtype: DType) -> np.generic | RuntimeNumber:
    """A size or a stride, which the dtype must hold, as a source of a map."""
    return size_as_operand(x, dtype) or dtype.type(x)


def size_as_operand(x: Any, dtype: DType | None) -> RuntimeNumber | None:
    """None unless x is a symbolic size, or is made from some, and the dtype surely holds it."""
    if (
        not symbolic.is_symbolic(x)
        or (dtype := np.dtype(x.__class__) if dtype is None else dtype).kind == "b"
    ):
        return None
    is_held = is_float(dtype) or (isinstance(x, int) and np.iinfo(dtype).min <= x <= np.iinfo(dtype).max)
    return RuntimeNumber(x, dtype) if is_held else None
