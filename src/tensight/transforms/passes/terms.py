"""Reading the elementwise nodes of a graph as one formula, to look for patterns in."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensight import kernel as k
from tensight.array import Array
from tensight.graph.nodes import Node, Uses, is_same_view
from tensight.ops.elementwise.expression import elementwise

_DEEPEST = 4  # levels of sums and products that are taken apart


class Call(NamedTuple):
    rule: str
    args: tuple[Any, ...]
    dtype: k.DType


Term: TypeAlias = Any
"""A `Call`, or an operand of one: an `Array` or a number."""


class Affine(NamedTuple):
    """`term * scale + shift`."""

    term: Term
    scale: float = 1.0
    shift: float = 0.0


def is_number(term: Term) -> bool:
    return isinstance(term, np.generic)


def is_near(found: float, wanted: float, dtype: k.DType) -> bool:
    """Whether a constant is `wanted`, as nearly as a few roundings to the dtype leave it."""
    eps = 2.0**-7 if k.is_bfloat16(dtype) else float(np.finfo(dtype).eps)
    return abs(found - wanted) <= 2 * eps * abs(wanted)


class Terms:
    def __init__(self, uses: Uses) -> None:
        self.uses = uses
        self._calls: dict[Node, Term] = {}

    def producer(self, term: Term) -> Node | None:
        """The node whose one result is just this array, if nothing that it reads or makes is changed in place."""
        node = self.uses.producer.get(term.buffer) if type(term) is Array else None
        if node is None or len(node.results) > 1 or not is_same_view(term, node.results[0]):
            return None
        return None if self.uses.is_written([term, *node.operands]) else node

    def _formula(self, node: Node) -> Term:
        if node not in self._calls:
            expression, sources, terms = node.args[0], iter(node.args[1]), list[Term]()
            for rule, args, types in expression.steps:
                terms.append(
                    next(sources) if rule is None else Call(rule, tuple(terms[n] for n in args), types[-1])
                )
            self._calls[node] = terms[expression.results[0]]
        return self._calls[node]

    def opened(self, term: Term) -> Term:
        """The `Call` that gives a term, if there is one. It looks through a conversion of floats that loses nothing."""
        while True:
            if (node := self.producer(term)) and node.primitive is elementwise:
                term = self._formula(node)
            elif type(term) is Call and term.rule == "astype" and _holds(term.dtype, term.args[0].dtype):
                term = term.args[0]
            else:
                return term

    def args(self, term: Term, rule: str) -> tuple[Term, ...]:
        """Its arguments if it is a call of this rule on floats, and otherwise none."""
        call = self.opened(term)
        return call.args if type(call) is Call and call.rule == rule and k.is_float(call.dtype) else ()

    def is_same(self, a: Term, b: Term) -> bool:
        a, b = self.opened(a), self.opened(b)
        return a is b or (type(a) is type(b) is Array and is_same_view(a, b))

    def scaled(self, term: Term) -> Affine | None:
        """One step of `affine_forms`."""
        call = self.opened(term)
        if type(call) is not Call or len(call.args) != 2 or not k.is_float(call.dtype):
            return None
        for x, number in (call.args, call.args[::-1])[: 2 if call.rule in ("add", "multiply") else 1]:
            if is_number(number) and np.isfinite(number) and number:
                value = float(number)
                forms = {
                    "add": (1, value),
                    "subtract": (1, -value),
                    "multiply": (value, 0),
                    "divide": (1 / value, 0),
                }
                return Affine(x, *forms[call.rule]) if call.rule in forms else None
        return None

    def affine_forms(self, term: Term) -> list[Affine]:
        """The term, and then with more and more of the arithmetic on numbers that it ends in taken out."""
        forms = [found := Affine(term)]
        while len(forms) <= _DEEPEST and (step := self.scaled(found.term)):
            found = Affine(step.term, found.scale * step.scale, found.shift + found.scale * step.shift)
            forms.append(found)
        return forms

    def affine(self, term: Term) -> Affine:
        return self.affine_forms(term)[-1]


def _holds(wide: k.DType, narrow: k.DType) -> bool:
    return wide == narrow or (k.is_float(wide) and k.is_float(narrow) and wide.itemsize > narrow.itemsize)
