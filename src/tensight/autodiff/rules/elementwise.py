"""The gradient of an expression is another expression, which computes again whichever of its values it needs."""

import math
from collections.abc import Callable
from typing import Any, cast

from tensight import kernel as k
from tensight.array import Array
from tensight.autodiff.backward import Backward, rule
from tensight.ops.elementwise.expression import Expression, ExpressionStep, Operand, elementwise, specs_for

_TESTS = ("equal", "greater", "less", "isnan", "signbit")


class _Program:
    """An expression and its sources, to which steps are added."""

    def __init__(self, expression: Expression, sources: tuple[Operand, ...]) -> None:
        self.steps = list(expression.steps)
        reads = [number for number, step in enumerate(self.steps) if step.rule is None]
        self.sources = dict(zip(reads, sources, strict=True))

    def add(self, step: ExpressionStep) -> int:
        self.steps.append(step)
        return len(self.steps) - 1

    def read(self, source: Operand) -> int:
        self.sources[number := self.add(ExpressionStep(None, (), (source.dtype,)))] = source
        return number

    def run(self, result: int, dtype: k.DType) -> Array:
        """Compute one step, without the steps and the sources that it does not need."""
        if result in self.sources:
            return self.sources[result]  # type: ignore[return-value]
        needed = {self.add(ExpressionStep("astype", (result,), (self.steps[result].types[-1], dtype)))}
        for number in reversed(range(len(self.steps))):
            needed.update(self.steps[number].args if number in needed else ())
        kept = {old: new for new, old in enumerate(sorted(needed))}
        steps = tuple(
            self.steps[n]._replace(args=tuple(kept[arg] for arg in self.steps[n].args)) for n in kept
        )
        sources = tuple(self.sources[n] for n in kept if n in self.sources)
        specs = specs_for("gradient", [x for x in sources if type(x) is Array], [dtype])
        return elementwise(Expression(steps, (len(steps) - 1,)), sources, specs)[0]


def _operator(name: str, is_reflected: bool = False) -> Callable[["_Term", Any], "_Term"]:
    return lambda self, other: self.apply(name, *((other, self) if is_reflected else (self, other)))


class _Term:
    """A step of a program, with arithmetic that adds more steps in one dtype. `x.cos()` applies the rule "cos"."""

    def __init__(self, program: _Program, number: int, dtype: k.DType) -> None:
        self.program, self.number, self.dtype = program, number, dtype

    def apply(self, name: str, *args: Any) -> "_Term":
        program, dtype = self.program, self.dtype
        numbers = tuple(x.number if type(x) is _Term else program.read(dtype.type(x)) for x in args)
        types = [dtype] * len(args) + [k.bool_ if name in _TESTS else dtype]
        types[0] = program.steps[numbers[0]].types[-1] if name == "where" else dtype
        return _Term(program, program.add(ExpressionStep(name, numbers, tuple(types))), dtype)

    def __getattr__(self, name: str) -> Callable[..., "_Term"]:
        return lambda *others: self.apply(name, self, *others)

    def __neg__(self) -> "_Term":
        return self.negative()

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)


def _share(g: _Term, wins: _Term, a: _Term, b: _Term) -> _Term:
    """Of a maximum or a minimum. Equal arguments get half each."""
    return wins.where(g, a.isnan().where(g, a.equal(b).where(g * 0.5, 0)))


def _sinc(g: _Term, y: _Term, x: _Term) -> _Term:
    # Near 0 the closed form cancels, so a series takes over.
    t, is_small = x * math.pi, x.absolute().less(0.1 if x.dtype == k.f32 else 0.01)
    series = t * (-1 / 3 + t.square() * (1 / 30 + t.square() * (-1 / 840 + t.square() * (1 / 45360))))
    return g * is_small.where(series * math.pi, (t.cos() - y) / is_small.where(1, x))


def _density(x: _Term) -> _Term:
    return cast(_Term, (x.square() * -0.5).exp() * (2 * math.pi) ** -0.5)


def _nonzero(x: _Term) -> _Term:
    return x.equal(0).where(1, x)


DERIVATIVES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("astype", "stored", "positive", "conjugate"), lambda g, y, x: g),
    **dict.fromkeys(("floor", "ceil", "trunc", "rint", "sign", "imag"), lambda g, y, x: None),
    "floor_divide": lambda g, y, a, b: (None, None),
    "add": lambda g, y, a, b: (g, g),
    "subtract": lambda g, y, a, b: (g, -g),
    "multiply": lambda g, y, a, b: (g * b, g * a),
    "divide": lambda g, y, a, b: (g / b, -g * (y / b)),
    "remainder": lambda g, y, a, b: (g, -g * a.floor_divide(b)),
    "fmod": lambda g, y, a, b: (g, -g * ((a - y) / b).rint()),
    "power": lambda g, y, a, b: (
        g * b * (b.equal(0).where(_nonzero(a), a)).power(b - 1),
        g * y * _nonzero(a).log(),
    ),
    "negative": lambda g, y, x: -g,
    **dict.fromkeys(("absolute", "fabs"), lambda g, y, x: g * x.sign()),
    "heaviside": lambda g, y, x, at_zero: (None, x.equal(0).where(g, 0)),
    "deg2rad": lambda g, y, x: g.deg2rad(),
    "rad2deg": lambda g, y, x: g.rad2deg(),
    "square": lambda g, y, x: g * (x + x),
    "reciprocal": lambda g, y, x: -g * y * y,
    "sqrt": lambda g, y, x: g / (y + y),
    "cbrt": lambda g, y, x: g / (3 * y * y),
    "maximum": lambda g, y, a, b: (_share(g, a.greater(b), a, b), _share(g, b.greater(a), b, a)),
    "minimum": lambda g, y, a, b: (_share(g, a.less(b), a, b), _share(g, b.less(a), b, a)),
    **dict.fromkeys(("fmax", "fmin"), lambda g, y, a, b: (y.equal(a).where(g, 0), y.equal(a).where(0, g))),
    "copysign": lambda g, y, a, b: (g * a.sign() * y.sign(), None),
    "nextafter": lambda g, y, a, b: (g, None),
    "where": lambda g, y, condition, a, b: (None, condition.where(g, 0), condition.where(0, g)),
    "rest_part": lambda g, y, whole, x: (None, g),
    "difference": lambda g, y, x, whole, rest: (None, None, -g),
    "sigmoid": lambda g, y, x: g * y * (-x).sigmoid(),
    "silu": lambda g, y, x: g * x.sigmoid() * (1 + x * (-x).sigmoid()),
    "gelu": lambda g, y, x: g * (x.normal_cdf() + x * _density(x)),
    "normal_cdf": lambda g, y, x: g * _density(x),
    "exp": lambda g, y, x: g * y,
    "exp2": lambda g, y, x: g * y * math.log(2),
    "expm1": lambda g, y, x: g * x.exp(),
    "log": lambda g, y, x: g / x,
    "log2": lambda g, y, x: g / (x * math.log(2)),
    "log10": lambda g, y, x: g / (x * math.log(10)),
    "log1p": lambda g, y, x: g / (1 + x),
    "logaddexp": lambda g, y, a, b: (g * (a - b).sigmoid(), g * (b - a).sigmoid()),
    "sinh": lambda g, y, x: g * x.cosh(),
    "cosh": lambda g, y, x: g * x.sinh(),
    "tanh": lambda g, y, x: g * (1 - y) * (1 + y),
    "arcsinh": lambda g, y, x: g / x.hypot(1),
    "arccosh": lambda g, y, x: g / ((x - 1).sqrt() * (x + 1).sqrt()),
    "arctanh": lambda g, y, x: g / ((1 - x) * (1 + x)),
    "sin": lambda g, y, x: g * x.cos(),
    "cos": lambda g, y, x: -g * x.sin(),
    "tan": lambda g, y, x: g * (1 + y * y),
    "arcsin": lambda g, y, x: g / ((1 - x) * (1 + x)).sqrt(),
    "arccos": lambda g, y, x: -g / ((1 - x) * (1 + x)).sqrt(),
    "arctan": lambda g, y, x: g / (1 + x * x),
    "arctan2": lambda g, y, a, b: (g * (b / (r := _nonzero(a.hypot(b)))) / r, -g * (a / r) / r),
    "hypot": lambda g, y, a, b: (g * (a / _nonzero(y)), g * (b / _nonzero(y))),
    "sinc": _sinc,
}
"""For each rule that gives floats: from its gradient, its result and its arguments to a gradient or None for each."""


@rule("elementwise", several=True)
def _elementwise(
    backward: Backward, gradients: list[Any], results: Any, expression: Expression, sources: Any, specs: Any
) -> None:
    program, totals = _Program(expression, sources), dict[int, int]()

    def add(number: int, term: int) -> None:
        if k.is_float(dtype := program.steps[number].types[-1]):
            is_first, types = number not in totals, (k.register_type(dtype),) * 3
            totals[number] = (
                term if is_first else program.add(ExpressionStep("add", (totals[number], term), types))
            )

    for number, gradient in zip(expression.results, gradients, strict=True):
        if gradient is not None:
            add(number, program.read(gradient))
    for number, (name, args, types) in reversed(list(enumerate(expression.steps))):
        if name is not None and number in totals:
            terms = (_Term(program, n, k.register_type(types[-1])) for n in (totals[number], number, *args))
            found = DERIVATIVES[name.removeprefix("unfused_")](*terms)
            for arg, term in zip(args, found if len(args) > 1 else [found], strict=True):
                if term is not None:
                    add(arg, term.number)
    for number, source in list(program.sources.items()):
        if number in totals and backward.wants(source):
            backward.add(source, program.run(totals[number], source.dtype))
