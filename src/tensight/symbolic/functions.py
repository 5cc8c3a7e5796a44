"""Functions of ints that keep symbolic sizes symbolic. On plain ints they do what their namesakes do."""

import builtins
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from tensight.symbolic.printing import Code, is_symbolic
from tensight.symbolic.values import Size, bounds_of, is_variable, opaque, pinned, value_of

Result = TypeVar("Result")
Tree = TypeVar("Tree")


def _mapped(function: Callable[[Any], Any], x: Any) -> Any:
    if type(x) is list or type(x) is tuple or (isinstance(x, tuple) and hasattr(x, "_make")):
        return getattr(type(x), "_make", type(x))([_mapped(function, item) for item in x])
    return function(x)


def concrete(tree: Tree) -> Tree:
    """Nested tuples and lists, with each symbol in them pinned and replaced by its value."""
    result: Tree = _mapped(pinned, tree)
    return result


def example(tree: Tree) -> Tree:
    """The same with no guard. It is only for choices that cannot change a result, such as where scratch memory lies."""
    result: Tree = _mapped(value_of, tree)
    return result


def index(x: Any) -> int:
    """`operator.index`."""
    return cast(int, x) if type(x) is Size else operator.index(x)


def typed(kind: Callable[[int], Result], number: int) -> Result:
    """`kind(number)`, for a subclass of int that says how a kernel takes it."""
    x: Any = number
    result: Any = Size(x.trace, x.polynomial, x.value, kind) if is_variable(x) else kind(pinned(x))  # type: ignore[arg-type]
    return result  # type: ignore[no-any-return]


def computed(function: Callable[..., Result], *args: Any, least: float = -math.inf) -> Result:
    """`function(*args)`, an int or a float. A symbolic plan calls the function each time, rather than trace it.

    It must be pure, and raise nothing. `least` is a lower bound of its result, which saves guards.
    """
    template = f"{{}}({', '.join(['{}'] * len(args))})"
    result: Result = opaque(template, (function, *args), function(*example(args)), (least, math.inf))
    return result


def deferred(function: Callable[..., Result], *args: Any) -> Result:
    """`function(*args)`, which may be any object. In a symbolic plan it can only be handed on to a library call."""
    result: Any = Code.call(function, *args) if is_symbolic(args) else function(*concrete(args))
    return result  # type: ignore[no-any-return]


def _extreme(numbers: Sequence[Any], is_max: bool) -> Any:
    choose = builtins.max if is_max else builtins.min
    best, *others = numbers
    for other in others:
        if not any(type(x) is Size and is_variable(x) for x in (best, other)) or isinstance(
            best + other, float
        ):
            best = choose(best, other)
            continue
        low, high = bounds_of(best - other)
        if low >= 0 or high <= 0:
            best = best if (low >= 0) == is_max else other
        else:
            bounds = tuple(map(choose, bounds_of(best), bounds_of(other)))
            template = "{0} if {0} > {1} else {1}" if is_max else "{0} if {0} < {1} else {1}"
            best = opaque(template, (best, other), choose(value_of(best), value_of(other)), bounds)
    return best


def max(*numbers: int) -> int:
    result: int = _extreme(numbers, True) if Size in map(type, numbers) else builtins.max(numbers)
    return result


def min(*numbers: int) -> int:
    result: int = _extreme(numbers, False) if Size in map(type, numbers) else builtins.min(numbers)
    return result


def gcd(*numbers: int) -> int:
    """A real int. Give it a small constant too, as for an alignment: the guard is on the remainders by that."""
    if Size not in map(type, numbers):
        return math.gcd(*numbers)
    common = math.gcd(*[pinned(x) for x in numbers if not is_variable(x)])
    rests = [x % common if common else x for x in numbers if is_variable(x)]
    return int(computed(math.gcd, common, *rests))


def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    """`numpy.broadcast_shapes`."""
    result = [1] * builtins.max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and size != result[axis]:
                raise ValueError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(result)
