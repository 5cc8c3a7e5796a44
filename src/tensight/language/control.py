"""The thread's index, variables, and the branches and loops that run on the device."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, overload

from numpy.typing import DTypeLike

from tensight import kernel as k
from tensight.language.python_flow import Assignments, refuse_early_exit
from tensight.language.scope import scope
from tensight.language.values import Number, Value, Variable, as_type, common_type, dtype_named, operand
from tensight.ops.elementwise.rules import RULES


@overload
def index() -> tuple[Value, ...]: ...
@overload
def index(axis: int) -> Value: ...


def index(axis: int | None = None) -> tuple[Value, ...] | Value:
    """This thread's place in the grid, in NumPy's order of axes: `y, x = index()`. With `axis`, just that one."""
    places = tuple(map(Value, scope().place))
    return places if axis is None else places[axis]


def var(initial: Number, dtype: DTypeLike | None = None) -> Variable:
    """A variable, which is how a number gets out of a branch, or from one iteration to the next."""
    first = operand(initial)
    return Variable(k.var(as_type(first, common_type(first) if dtype is None else dtype_named(dtype))))


class _Block(AbstractContextManager[None]):
    """A block of the internal language, with checks on what the Python inside it does."""

    def __init__(
        self, name: str, start: Callable[[], AbstractContextManager[None]], condition: Any = None
    ) -> None:
        scope()
        self._name, self._start = name, start
        self._condition_reads = condition.__code__.co_freevars if hasattr(condition, "__code__") else ()

    def __enter__(self) -> None:
        refuse_early_exit(frame := sys._getframe(1), self._name)
        self._inner = self._start()
        self._inner.__enter__()
        self._assignments = Assignments(frame, self._name)

    def __exit__(self, *error: Any) -> None:
        self._inner.__exit__(*error)
        if error[0] is None:
            self._assignments.check(self._name == "while_", self._condition_reads)

    def __bool__(self) -> bool:
        raise TypeError(f"write `with {self._name}(...):`")


def _truth(condition: Number) -> k.Value:
    return as_type(operand(condition), k.bool_)


def if_(condition: Number) -> AbstractContextManager[None]:
    """A branch that each thread takes or not: `with if_(x < width):`."""
    return _Block("if_", lambda: k.if_(_truth(condition)))


def else_() -> AbstractContextManager[None]:
    """The other branch: `with else_():`, directly after the block of an `if_`."""
    return _Block("else_", k.else_)


def while_(condition: Callable[[], Number]) -> AbstractContextManager[None]:
    """A loop that a thread repeats while a function of its variables is true: `with while_(lambda: left > 0):`."""
    if not callable(condition):
        raise TypeError(
            "while_ takes a function, as in while_(lambda: left > 0), to test before each iteration"
        )
    return _Block("while_", lambda: k.while_(lambda: _truth(condition())), condition)


def loop(start: Number, stop: "Number | None" = None, step: Number = 1) -> Iterator[Value]:
    """Python's `range` as a loop that runs on the device, so its bounds may be `Value`s: `for i in loop(n):`."""
    bounds = [operand(x) for x in ((0, start, step) if stop is None else (start, stop, step))]
    if (dtype := common_type(*bounds, 0)).kind == "f":
        raise TypeError("loop takes integers; convert with astype(int)")
    first, last, stride = (as_type(x, dtype) for x in bounds)
    if isinstance(bounds[2], k.Value):
        sign: k.Operand = RULES["sign"](stride)  # a step of 0 then gives no iterations, rather than a hang
    elif not (sign := (bounds[2] > 0) - (bounds[2] < 0)):
        raise ValueError("loop: the step cannot be zero")
    for counter in k.loop(first * sign, last * sign, stride * sign):
        assignments = Assignments(sys._getframe(1), "loop")
        yield Value(counter * sign)
        assignments.check(is_loop=True)
