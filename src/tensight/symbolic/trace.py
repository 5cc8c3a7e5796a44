"""What is recorded while a plan is made on symbolic sizes: its variables, and its guards."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from tensight.symbolic.polynomial import Polynomial, Terms, is_constant, primitive

Bounds: TypeAlias = tuple[Any, Any]
"""The least and the greatest value, each an int or an infinity."""

UNBOUNDED: Bounds = (-math.inf, math.inf)


class Variable(NamedTuple):
    """An input, or the result of anything but addition and multiplication. It is `template.format(*args)`."""

    template: str
    args: tuple[Any, ...]
    value: Any
    """In the call that is being traced."""
    bounds: Bounds
    """Those that follow from its definition."""


@dataclass
class Guard:
    """All that a plan has assumed about one polynomial."""

    low: Any = -math.inf
    high: Any = math.inf
    excluded: set[int] = field(default_factory=set)


def product_bounds(a: Bounds, b: Bounds) -> Bounds:
    corners = [x and y and x * y for x in a for y in b]  # zero times an infinite bound is zero
    return min(corners), max(corners)


class SizeTrace:
    """Guards are kept as a range for each polynomial, so the many that limit one size cost one comparison."""

    def __init__(self) -> None:
        self.variables: list[Variable] = []
        self.guards: dict[Terms, Guard] = {}
        """In the order in which they were first needed: an earlier one may keep a later one from dividing by zero."""
        self.assumed: dict[Terms, Guard] = {}
        """Those that every call is known to pass, and that so need not be printed."""
        self.is_over = False
        self._numbers: dict[Hashable, int] = {}

    def variable(self, key: Hashable, variable: Variable) -> int:
        """The number of the variable with this key, which is added if it is new."""
        if key not in self._numbers:
            self._numbers[key] = len(self.variables)
            self.variables.append(variable)
        return self._numbers[key]

    def is_input(self, number: int) -> bool:
        return not self.variables[number].args

    def evaluate(self, p: Polynomial) -> int:
        return sum(math.prod([n, *(self.variables[each].value for each in term)]) for term, n in p.items())

    def _guarded(self, terms: Terms, bounds: Bounds) -> Bounds:
        guard = self.guards.get(terms)
        return bounds if guard is None else (max(bounds[0], guard.low), min(bounds[1], guard.high))

    def implied(self, terms: Terms) -> Bounds:
        """The bounds that follow from those of the variables."""
        low = high = 0
        for monomial, coefficient in terms:
            term = coefficient, coefficient
            for number in monomial:
                term = product_bounds(term, self._guarded((((number,), 1),), self.variables[number].bounds))
            low, high = low + term[0], high + term[1]
        return low, high

    def bounds(self, p: Polynomial) -> Bounds:
        if is_constant(p):
            return p.get((), 0), p.get((), 0)
        terms, scale, offset = primitive(p)
        low, high = product_bounds((scale, scale), self._guarded(terms, self.implied(terms)))
        return low + offset, high + offset

    def require(self, p: Polynomial, low: Any = -math.inf, high: Any = math.inf) -> None:
        """Guard that p lies within these bounds."""
        known = self.bounds(p)
        if low <= known[0] and known[1] <= high:
            return
        terms, scale, offset = primitive(p)
        low, high = (low - offset, high - offset) if scale > 0 else (offset - high, offset - low)
        guard = self.guards.setdefault(terms, Guard())
        if low > -math.inf:
            guard.low = max(guard.low, -(-low // abs(scale)))
        if high < math.inf:
            guard.high = min(guard.high, high // abs(scale))

    def require_nonzero(self, p: Polynomial) -> None:
        low, high = self.bounds(p)
        if low == 0:
            self.require(p, low=1)
        elif high == 0:
            self.require(p, high=-1)
        elif low < 0 < high:
            terms, scale, offset = primitive(p)
            if offset % scale == 0:
                self.guards.setdefault(terms, Guard()).excluded.add(-offset // scale)
