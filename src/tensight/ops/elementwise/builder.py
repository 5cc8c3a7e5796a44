"""Builds an expression from NumPy's functions, with NumPy's rules for dtypes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensight import kernel as k
from tensight.algorithms.map.schedule import TargetElement, map_into
from tensight.array import Array
from tensight.array.dtypes import as_dtype, check_dtype, check_holds, fitted, loop_types, result_type
from tensight.array.scalars import Scalar, size_as_operand
from tensight.backends import Device
from tensight.ops.elementwise.expression import Expression, ExpressionStep, Operand, elementwise, specs_for

_COMPARISONS = frozenset(["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"])
_DIVISIONS = ("remainder", "floor_divide", "fmod")
_CANCELLING = _COMPARISONS | {"add", "subtract", *_DIVISIONS}
"""The rules whose result can change altogether if an operand is rounded."""
_SIMPLE_POWERS = {2: "square", 0.5: "sqrt", -1: "reciprocal"}
_TYPED_AS = {
    **dict.fromkeys(("erf", "gelu", "hardsigmoid", "hardswish", "sigmoid", "silu"), "exp"),
    **dict.fromkeys(("isposinf", "isneginf"), "isinf"),
}
"""For rules that are no ufuncs, the ufunc whose dtypes they have."""


class Symbol(NamedTuple):
    """A value of the expression that is being built."""

    number: int
    """That of the step that gives it."""
    dtype: k.DType


def type_of(x: Any) -> Any:
    """The dtype of a symbol, an array or a NumPy scalar; `int` or `float` for Python's numbers, which adapt."""
    return k.bool_ if type(x) is bool else x.__class__ if x.__class__ in (int, float) else x.dtype


def device_of(args: Sequence[Any]) -> Device:
    return next(arg.device for arg in args if type(arg) is Array)


class ExpressionBuilder:
    """Collects the steps and sources of an `Expression`, and then runs it. `operation` names it in errors."""

    def __init__(self, operation: str, device: Device) -> None:
        self._operation, self._device = operation, device
        self._steps: list[ExpressionStep] = []
        self._sources: list[Operand] = []

    def _add(self, step: ExpressionStep) -> Symbol:
        self._steps.append(step)
        return Symbol(len(self._steps) - 1, step.types[-1])

    def symbol(self, x: Any, dtype: k.DType | None = None) -> Symbol:
        """Add an array or a number as a source. A number is first converted to `dtype`, and a symbol is returned."""
        if type(x) is Symbol:
            return x
        if type(x) is Scalar and (late := x.late(np.dtype(x.__class__) if dtype is None else dtype)):
            x = late
            check_dtype(x.dtype, self._device)
        elif number := size_as_operand(x, dtype):
            x = number
            check_dtype(x.dtype, self._device)
        elif type(x) is not Array:
            with np.errstate(over="ignore"):
                x = np.array(x, dtype)[()]
            check_dtype(x.dtype, self._device)
        self._sources.append(x)
        return self._add(ExpressionStep(None, (), (x.dtype,)))

    def apply(self, rule: str, *given: Any) -> Symbol:
        """Add one of NumPy's functions, by name, of symbols, arrays and numbers."""
        args: list[Any] = [x if isinstance(x, int | float | np.generic) else self.symbol(x) for x in given]
        kinds = list(map(type_of, args))
        types = self._checked_types(rule, kinds)
        if rule not in _COMPARISONS:
            check_holds(self._operation, kinds, types[:-1], self._device)
        if rule in _CANCELLING and (side := self._rounded_integer(args, types[0])) is not None:
            return self._integers_with_floats(rule, args[side], args[1 - side], is_swapped=side == 1)
        if rule == "invert" and types[0] == k.bool_:
            rule = "logical_not"
        elif rule in _COMPARISONS and types[0].kind in "iu":
            # A Python integer is compared as it is, even where the array's dtype could not hold it.
            types[:2] = self._compared_as(args, types[0])
            for side, x in enumerate(args):
                if x.__class__ is int and not np.iinfo(types[side]).min <= x <= np.iinfo(types[side]).max:
                    beyond = math.inf if x > 0 else -math.inf
                    return self._integers_with_floats(
                        rule, self.symbol(args[1 - side]), beyond, is_swapped=side == 0
                    )
        elif rule == "power" and type(args[1]) is not Symbol:
            if args[1] < 0 and not k.is_float(types[0]):
                raise ValueError("power: integers cannot be raised to a negative integer power")
            if args[1] in _SIMPLE_POWERS and k.is_float(types[0]):
                rule, args, types = _SIMPLE_POWERS[args[1]], args[:1], types[1:]
        numbers = [self.symbol(x, dtype).number for x, dtype in zip(args, types, strict=False)]
        return self._add(ExpressionStep(rule, tuple(numbers), tuple(types)))

    def apply_as(self, rule: str, dtype: Any, casting: str, *given: Any) -> Symbol:
        """`apply`, with a ufunc's `dtype=` and `casting=`: the arguments are first converted to suit that result."""
        dtype = None if dtype is None else as_dtype(dtype, self._device)
        types = self._checked_types(rule, list(map(type_of, given)), dtype, casting)
        if dtype is None or dtype == k.bool_ == self._checked_types(rule, list(map(type_of, given)))[-1]:
            return self.apply(rule, *given)
        args = [self.astype(self.symbol(x, to), to) for x, to in zip(given, types, strict=False)]
        return self.apply(rule, *args)

    def _compared_as(self, args: list[Any], first: k.DType) -> list[k.DType]:
        """The types in which two integers are compared exactly. They differ if no one type holds both."""
        kinds = [type_of(x) for x in args]
        dtypes = [kind for kind in kinds if isinstance(kind, np.dtype)]
        if k.u32 in dtypes or k.u64 in dtypes:
            unsigned = fitted(k.u64 if any(dtype.itemsize == 8 for dtype in dtypes) else k.u32, self._device)
            is_signed = [isinstance(kind, np.dtype) and kind.kind == "i" for kind in kinds]
            return [
                fitted(k.register_type(kind), self._device) if signed else unsigned
                for kind, signed in zip(kinds, is_signed, strict=True)
            ]
        magnitude = max(abs(x) if x.__class__ is int else 0 for x in args)
        return [result_type([first, k.i32 if magnitude < 2**31 else k.i64], self._device)] * 2

    def _rounded_integer(self, args: list[Any], common: k.DType) -> int | None:
        """The position of an integer array that would be computed in float32 where NumPy uses float64, if any."""
        for side, (x, other) in enumerate((args, args[::-1])):
            is_mixed = type(other) is not Symbol or k.is_float(other.dtype)
            if common == k.f32 and type(x) is Symbol and x.dtype.kind in "iub" and is_mixed:
                return side if x.dtype.itemsize >= 4 or isinstance(other, float) else None
        return None

    def _integers_with_floats(self, rule: str, integer: Symbol, other: Any, is_swapped: bool) -> Symbol:
        """Apply a rule to integers and floats without float64, so that comparisons are exact and sums round last.

        The float is split into a whole part, which is subtracted from the integers as an integer, and the rest.
        `is_swapped` says that the integers are the rule's second argument.
        """
        dtype = integer.dtype if integer.dtype.itemsize >= 4 else k.i32
        limits, is_array = np.iinfo(dtype), type(other) is Symbol
        if rule in _DIVISIONS:
            if integer.dtype.itemsize < 4:  # float32 holds these
                pair = [self.astype(integer, k.f32), other]
            elif not is_array and not is_swapped and float(other).is_integer() and 0 < other < limits.max:
                pair = [integer, int(other)]
            else:
                raise TypeError(
                    f"{rule}: {self._device} has no float64, and float32 would round the {integer.dtype} values; "
                    'convert them with astype("float32") if it does not'
                )
            return self.astype(self.apply(rule, *(pair[::-1] if is_swapped else pair)), k.f32)

        def node(name: str, result: k.DType, *args: Symbol) -> Symbol:
            types = [k.f32 if k.is_float(x.dtype) else dtype for x in args]
            return self._add(ExpressionStep(name, tuple(x.number for x in args), (*types, result)))

        other = other if is_array else float(other)
        if rule == "add":
            other = self.apply("negative", other) if is_array else -other
        if is_array:
            whole = node("whole_part", dtype, integer, other)
            rest = node("rest_part", k.f32, whole, other)
        else:
            nearest = 0 if math.isnan(other) else round(min(max(other, limits.min), limits.max))
            left = float(int(other) - nearest) if other.is_integer() else other - nearest
            if rule in _COMPARISONS and left:  # only its sign counts, which must not underflow
                left = left if math.isnan(left) else math.copysign(0.5, left)
            whole, rest = self.symbol(nearest, dtype), self.symbol(left, k.f32)
        difference = node("difference", k.f32, integer, whole, rest)
        if rule == "add" or (rule == "subtract" and not is_swapped):
            return difference
        return self.apply(rule, 0.0, difference) if is_swapped else self.apply(rule, difference, 0.0)

    def _checked_types(
        self, rule: str, kinds: list[Any], dtype: k.DType | None = None, casting: str = "same_kind"
    ) -> list[k.DType]:
        try:
            return self._types(rule, kinds, dtype, casting)
        except TypeError as error:
            names = " and ".join(getattr(kind, "__name__", str(kind)) for kind in kinds)
            result = "" if dtype is None else f" with dtype={dtype}"
            cast = "" if dtype is None and casting == "same_kind" else f" under casting={casting!r}"
            raise TypeError(f"{rule}: not defined for {names}{result}{cast}") from error

    def _types(self, rule: str, kinds: list[Any], dtype: k.DType | None, casting: str) -> list[k.DType]:
        """The dtypes that a rule's arguments are converted to, and then that of its result."""
        if rule == "where":
            return [result_type(kinds[:1], self._device), *[result_type(kinds[1:], self._device)] * 3]
        if rule == "imag":
            return kinds * 2
        if rule == "sinc":
            return [result_type([*kinds, float], self._device) if dtype is None else dtype] * 2
        if rule.startswith("logical") and (dtype is None or dtype == k.bool_):
            return [*(result_type([kind], self._device) for kind in kinds), k.bool_]
        return loop_types(getattr(np, _TYPED_AS.get(rule, rule)), kinds, self._device, dtype, casting)

    def astype(self, x: Any, dtype: Any) -> Symbol:
        symbol = self.symbol(x)
        return self._add(
            ExpressionStep("astype", (symbol.number,), (symbol.dtype, as_dtype(dtype, self._device)))
        )

    def _expression(self, results: Sequence[Symbol]) -> Expression:
        return Expression(tuple(self._steps), tuple(result.number for result in results))

    def run(self, result: Symbol) -> Array:
        """Compute a symbol into a new array, by one `elementwise` primitive."""
        return self.run_all([result])[0]

    def run_all(self, results: Sequence[Symbol]) -> tuple[Array, ...]:
        arrays = [x for x in self._sources if type(x) is Array]
        specs = specs_for(self._operation, arrays, [result.dtype for result in results])
        return elementwise(self._expression(results), tuple(self._sources), specs)

    def run_into(self, target: Array, result: Symbol) -> None:
        """Compute a symbol straight into an array. It is no primitive, so not for traces.

        The target may itself be a source, but no other may overlap it.
        """
        sources = [TargetElement() if x is target else x for x in self._sources]
        map_into([target], self._expression([self.astype(result, target.dtype)]), sources)
