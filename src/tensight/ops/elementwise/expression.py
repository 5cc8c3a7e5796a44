"""The elementwise primitive: an expression over arrays that broadcast together, as one kernel."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.axes import memory_order
from tensight.algorithms.epilogue import accumulator_type
from tensight.algorithms.map.schedule import map_into
from tensight.algorithms.predicates import truth
from tensight.array import Array, empty
from tensight.array.core import compact_strides
from tensight.array.scalars import RuntimeNumber
from tensight.backends import ArraySpec
from tensight.graph import primitive
from tensight.kernel.math.narrow import rounded
from tensight.ops.elementwise.rules import COMPUTE_BOUND, RULES

Operand: TypeAlias = Array | np.generic | RuntimeNumber

_ROUNDING = ("astype", "stored")  # the only rules whose half-precision results are rounded in registers


def convert(value: k.Value, dtype: k.DType) -> k.Value:
    """Convert a value as NumPy's `astype` would, if it fits the dtype."""
    return truth(value) if dtype == k.bool_ else rounded(value, dtype)


class ExpressionStep(NamedTuple):
    """One value of an expression: a source, or a rule applied to earlier steps."""

    rule: str | None
    """A key of `RULES`, or None to read the next source."""
    args: tuple[int, ...]
    """The numbers of earlier steps."""
    types: tuple[k.DType, ...]
    """The dtypes that the arguments are converted to, and then that of the result."""


class Expression(NamedTuple):
    """A straight-line program. Called in a kernel on an element of each source, it gives one of each result."""

    steps: tuple[ExpressionStep, ...]
    results: tuple[int, ...]
    """The numbers of the steps that are its outputs."""

    @property
    def is_compute_bound(self) -> bool:
        return any(step.rule in COMPUTE_BOUND for step in self.steps)

    def _is_only_stored(self, number: int) -> bool:
        """Whether no further arithmetic uses a step's value before it is rounded."""
        return all(step.rule == "stored" for step in self.steps if number in step.args)

    def __call__(self, *sources: k.Value) -> list[k.Value]:
        values: list[k.Value] = []
        remaining = iter(sources)
        for rule, args, (*types, result) in self.steps:
            if rule is None:
                values.append(next(remaining))
                continue
            is_half = k.is_float(result) and result.itemsize == 2
            if rule == "gelu" and is_half and self._is_only_stored(len(values)):
                rule = "half_gelu"
            computed = [accumulator_type(dtype) for dtype in types]
            given = [values[arg].to(dtype) for arg, dtype in zip(args, computed, strict=True)]
            value = RULES[rule](*given, result) if rule == "nextafter" else RULES[rule](*given)
            # Half-precision results are rounded only when stored, or asked to be.
            values.append(value.to(k.f32) if is_half and rule not in _ROUNDING else convert(value, result))
        return [values[number] for number in self.results]

    def unfusing(self) -> "Expression":
        """A copy for use inside a longer expression, whose results have the bits that they would have if stored.

        Otherwise a product could become part of a fused multiply-add, and `a * a - b * b` be negative for a = b.
        """
        steps, results = list(self.steps), []
        for number in self.results:
            rule, _, (*_, dtype) = steps[number]
            if rule is not None and k.is_float(dtype):
                if f"unfused_{rule}" in RULES:
                    steps[number] = steps[number]._replace(rule=f"unfused_{rule}")
                steps.append(ExpressionStep("stored", (number,), (dtype, dtype)))
                number = len(steps) - 1
            results.append(number)
        return Expression(tuple(steps), tuple(results))

    def describe(self, sources: Sequence[str]) -> str:
        """The expression as nested calls, given its sources' names. A value that is used again gets a name too."""
        texts, remaining, named = list[str](), iter(sources), list[str]()
        for number, (rule, args, types) in enumerate(self.steps):
            inside = ", ".join(
                [*(texts[arg] for arg in args), *([str(types[-1])] if rule == "astype" else [])]
            )
            text = next(remaining) if rule is None else inside if rule == "stored" else f"{rule}({inside})"
            uses = sum(step.args.count(number) for step in self.steps) + self.results.count(number)
            if rule is not None and uses > 1 and not text.isidentifier():
                named.append(f"t{len(named)} = {text}; ")
                text = f"t{len(named) - 1}"
            texts.append(text)
        return ("".join(named) + ", ".join(texts[number] for number in self.results)).replace("unfused_", "")


def conversion(source: k.DType, target: k.DType) -> Expression:
    """The expression that only converts its one source."""
    return Expression(
        (ExpressionStep(None, (), (source,)), ExpressionStep("astype", (0,), (source, target))), (1,)
    )


def specs_for(operation: str, arrays: list[Array], dtypes: Sequence[k.DType]) -> tuple[ArraySpec, ...]:
    """A result's layout for each dtype: the shape that the arrays broadcast to, in their order in memory."""
    shapes = [x.shape for x in arrays]
    try:
        shape = symbolic.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"{operation}: shapes {' and '.join(map(str, shapes))} do not broadcast") from None
    order = memory_order(shape, arrays)
    steps = compact_strides([shape[axis] for axis in order])
    strides = tuple(steps[order.index(axis)] for axis in range(len(shape)))
    return tuple(ArraySpec(shape, strides, dtype) for dtype in dtypes)


@primitive
def elementwise(
    expression: Expression, sources: tuple[Operand, ...], specs: tuple[ArraySpec, ...]
) -> tuple[Array, ...]:
    """Evaluate an expression into new arrays of the given layouts. At least one source must be an array."""
    device = next(x.device for x in sources if type(x) is Array)
    targets = tuple(empty(shape, dtype, device).restrided(shape, strides) for shape, strides, dtype in specs)
    map_into(targets, expression, sources)
    return targets
