"""Printing a symbolic plan as one straight-line Python function."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tensight.symbolic.polynomial import Polynomial, Terms
from tensight.symbolic.trace import Guard, SizeTrace
from tensight.symbolic.values import Real, Size, is_variable, pinned


class Miss(tuple[Any, ...]):
    """What a printed function returns, before it does anything, if a guard fails. It says which, and how."""

    __slots__ = ()


class Code:
    """The Python expression `template.format(*args)`, whose arguments may hold symbols and other `Code`."""

    __slots__ = ("args", "template")

    def __init__(self, template: str, *args: Any) -> None:
        self.template, self.args = template, args

    @staticmethod
    def call(function: Any, *args: Any) -> "Code":
        """A call. That of a `functools.partial` goes straight to its function."""
        while type(function) is partial and not function.keywords:
            function, args = function.func, (*function.args, *args)
        return Code(f"{{}}({', '.join(['{}'] * len(args))})", function, *args)


def is_symbolic(x: Any) -> bool:
    """Whether it is, or through tuples, lists and partials holds, a symbol or `Code`."""
    if isinstance(x, tuple | list):
        return any(map(is_symbolic, x))
    if type(x) is partial:
        return is_symbolic((x.func, x.args, *x.keywords.values()))
    return type(x) is Code or is_variable(x)


class Printer:
    """Only what is asked for is printed, once. No text of a caller's goes into the source: objects go by name."""

    def __init__(self, trace: SizeTrace) -> None:
        self._trace, self._lines = trace, list[str]()
        self._objects: dict[str, Any] = {"Miss": Miss}
        self._locals: dict[str, str] = {}
        self._variables: dict[int, str] = {}

    def line(self, template: str, *args: Any) -> None:
        text = template.format(*map(self.source, args))
        self._lines += text.splitlines()

    def assigned(self, template: str, *args: Any) -> Code:
        """A new local variable."""
        name = Code(f"r{len(self._lines)}")
        self.line(f"{{}} = {template}", name, *args)
        return name

    def unpack_inputs(self, name: str) -> None:
        """Take the trace's inputs from a tuple of that name, as `input_sizes` gives it."""
        self.line(f"[{', '.join(x.template for x in self._trace.variables if not x.args)}] = {name}")

    def _local(self, text: str) -> str:
        if not text.isidentifier() and text not in self._locals:
            self._locals[text] = name = f"v{len(self._locals)}"
            self._lines.append(f"{name} = {text}")
        return self._locals.get(text, text)

    def _variable(self, number: int) -> str:
        if number not in self._variables:
            template, args, *_ = self._trace.variables[number]
            self._variables[number] = self._local(template.format(*map(self.source, args)))
        return self._variables[number]

    def _polynomial(self, p: Polynomial) -> str:
        text = ""
        for monomial, coefficient in sorted(p.items(), key=lambda item: (item[1] < 0, not item[0], item[0])):
            factors = [self._local(" * ".join(map(self._variable, monomial)))] if monomial else []
            factors += [str(abs(coefficient))] * (abs(coefficient) != 1 or not monomial)
            text += f" {'-' if coefficient < 0 else '+'} {' * '.join(factors)}"
        return self._local(text.removeprefix(" +").strip())

    def _named(self, x: Any) -> str:
        self._objects[name := f"c{len(self._objects)}"] = x
        return name

    def source(self, x: Any) -> str:
        """An expression for it. Whatever that needs is printed first."""
        if type(x) is Size or type(x) is Real:
            if not is_variable(x):
                return self.source(pinned(x))
            return self._polynomial(x.polynomial) if type(x) is Size else self._variable(x.number)
        if type(x) is Code:
            return x.template.format(*map(self.source, x.args))
        if type(x) in (int, bool, type(None)):
            return f"({x})" if x and x < 0 else repr(x)
        if type(x) is list:  # a new one for each call
            return f"[{', '.join(map(self.source, x))}]"
        if not _holds_symbols(x):
            return self._named(x)
        if type(x) is partial:
            keywords = (
                f"**{{{self._named(name)}: {self.source(value)}}}" for name, value in x.keywords.items()
            )
            return f"{self._named(partial)}({', '.join([*map(self.source, (x.func, *x.args)), *keywords])})"
        items = f"({''.join(f'{self.source(item)}, ' for item in x)})"
        return items if type(x) is tuple else f"{self._named(tuple.__new__)}({self._named(type(x))}, {items})"

    def _guard(self, number: int, terms: Terms, guard: Guard) -> None:
        low, high, excluded = guard.low, guard.high, guard.excluded
        if _is_compound(terms) and all(self._trace.is_input(n) for monomial, _ in terms for n in monomial):
            # The inputs' own guards come first, and may have made this one needless since it was added.
            least, most = self._trace.implied(terms)
            low, high = (-math.inf if least >= low else low), (math.inf if most <= high else high)
        failures = [f"< {low}"] * (low > -math.inf) + [f"> {high}"] * (high < math.inf)
        failures += [f"== {value}" for value in sorted(excluded) if low <= value <= high]
        if low == high:
            name = self._polynomial(dict(terms))
            self._lines.append(f"if {name} != {low}: return Miss(({number}, {name}))")
            return
        for failure in failures:
            self.line(f"if {self._polynomial(dict(terms))} {failure}: return {{}}", Miss((number, failure)))

    def guards(self) -> None:
        """Print them all, and end the trace: nothing after this may add one."""
        self._trace.is_over = True
        guards = sorted(self._trace.guards.items(), key=lambda item: not self._is_on_input(item[0]))
        for number, (terms, guard) in enumerate(guards):
            if guard != self._trace.assumed.get(terms):
                self._guard(number, terms, guard)

    def _is_on_input(self, terms: Terms) -> bool:
        return not _is_compound(terms) and self._trace.is_input(terms[0][0][0])

    def function(self, parameters: str) -> Callable[..., Any]:
        body = "".join(f" {line}\n" for line in self._lines)
        exec(compile(f"def plan({parameters}):\n{body}", "<symbolic plan>", "exec"), self._objects)
        # Taken out of its own globals, so that no reference cycle keeps the plan's constants alive.
        function: Any = self._objects.pop("plan")
        function.source = body
        return function  # type: ignore[no-any-return]


def _is_compound(terms: Terms) -> bool:
    return len(terms) > 1 or len(terms[0][0]) > 1


def _holds_symbols(x: Any) -> bool:
    """Pinned ones too, which C functions may refuse."""
    if isinstance(x, tuple | list):
        return any(map(_holds_symbols, x))
    if type(x) is partial:
        return _holds_symbols((x.func, x.args, *x.keywords.values()))
    return type(x) in (Code, Size, Real)
