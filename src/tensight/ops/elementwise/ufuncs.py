"""Makes a rule a public function that is called as NumPy's ufuncs are, with their keywords and methods."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, TypeAlias, TypedDict, Unpack, cast, overload

from numpy.typing import DTypeLike

from tensight import locks
from tensight.array import Array, operands
from tensight.array.operators import operations
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.graph import operation
from tensight.ops.elementwise.builder import ExpressionBuilder, device_of
from tensight.ops.elementwise.output import applied, stored

Out: TypeAlias = ArrayLike | tuple[ArrayLike] | None

_REDUCTIONS = {
    "reduce": {
        "add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min", "logical_and": "all", "logical_or": "any",
    },
    "accumulate": {"add": "cumsum", "multiply": "cumprod"},
}  # fmt: skip
_SCANNED = ("maximum", "minimum", "fmax", "fmin", "bitwise_and", "bitwise_or", "bitwise_xor")
"""These have `accumulate` too, though no function of its own."""

_DOCSTRING = """{meaning}

Applied to each element as `numpy.{name}` is, on the device that the data is on.

Args:
    {args}
    out: An array to store the result in, which may overlap the operands.
    where: Bools. Where they are false, `out` keeps its value, and a new array has 0.
    dtype: The dtype to compute in, and that of the result.
    casting: Which conversions to `dtype` and to that of `out` are allowed, as in `numpy.can_cast`.

Returns:
    `out`, or a new array of {shape}, with the dtype that NumPy would give.

>>> ts.{name}({example})
array({result})
"""


@operation(takes_floats=True)
def apply(rule: str, *args: Any) -> Array:
    """Apply one of `RULES`, by name, to `Array`s and numbers."""
    builder = ExpressionBuilder(rule, device_of(args))
    return builder.run(builder.apply(rule, *args))


def call(rule: str, first: ArrayT | HostData, *others: ArrayLike) -> ArrayT:
    """`apply`, for any library's arrays."""
    arrays, restore = operands(rule, first, *others, numbers=True)
    return cast(ArrayT, restore(apply(rule, *arrays)))


def _call_with_keywords(
    rule: str, args: tuple[Any, ...], out: Any, where: Any, dtype: Any, casting: str
) -> Any:
    if out is None and where is True and dtype is None and casting == "same_kind":
        return call(rule, *args)
    return applied(rule, args, out, where, dtype, casting)


def _reduction(
    name: str,
    method: str,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    **options: Any,
) -> Any:
    """A ufunc's `reduce` or `accumulate`."""
    if method == "accumulate" and name in _SCANNED:
        running = locks.imported("tensight.routines.sequences").ufunc_accumulate(array, axis, name=name)
        running = running if dtype is None else operations["astype"](running, dtype)
        return stored(f"{name}.{method}", running, out, "unsafe")
    if name not in (known := _REDUCTIONS[method]):
        raise TypeError(f"tensight has no {name}.{method}")
    takes_dtype = name in ("add", "multiply")
    options |= {"dtype": dtype} if takes_dtype and dtype is not None else {}
    options |= {"keepdims": keepdims} if keepdims else {}
    result = operations[known[name]](array, axis, **options)
    result = result if takes_dtype or dtype is None else operations["astype"](result, dtype)
    return stored(f"{name}.{method}", result, out, "unsafe")


def _outer(name: str, a: Any, b: Any, /, **options: Any) -> Any:
    (first, second), restore = operands(f"{name}.outer", a, b)
    result = operations[name](first[(..., *[None] * second.ndim)], second, **options)
    return restore(result) if options.get("out") is None else result


def _at(name: str, array: Any, index: Any, values: Any = None, /) -> None:
    locks.imported("tensight.routines.selection").ufunc_at(name, array, index, values)


class _Keywords(TypedDict, total=False):
    where: ArrayLike
    dtype: DTypeLike | None
    casting: str


class UnaryFunction(Protocol):
    """The type of `exp` and the like."""

    def __call__(self, x: ArrayT | HostData, /, out: Out = None, **options: Unpack[_Keywords]) -> ArrayT: ...
    def at(self, array: ArrayLike, index: object, /) -> None: ...


class BinaryFunction(Protocol):
    """The type of `add` and the like. Either operand may be the one whose kind of array the result has."""

    @overload
    def __call__(self, a: ArrayLike, b: Array, /, out: Out = None, **options: Unpack[_Keywords]) -> Array: ...
    @overload
    def __call__(
        self, a: ArrayT, b: ArrayLike, /, out: Out = None, **options: Unpack[_Keywords]
    ) -> ArrayT: ...
    @overload
    def __call__(
        self, a: HostData, b: ArrayT | HostData, /, out: Out = None, **options: Unpack[_Keywords]
    ) -> ArrayT: ...
    def reduce(
        self, array: ArrayT | HostData, axis: int | tuple[int, ...] | None = 0, **options: Any
    ) -> ArrayT: ...
    def accumulate(self, array: ArrayT | HostData, axis: int = 0, **options: Any) -> ArrayT: ...
    def outer(self, a: ArrayT | HostData, b: ArrayLike, /, **options: Any) -> ArrayT: ...
    def at(self, array: ArrayLike, index: object, values: ArrayLike, /) -> None: ...


def _as_operation(function: Callable[..., Any], name: str, **text: str) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__module__ = "tensight.ops.elementwise.api"  # where pickle finds it
    function.__doc__ = _DOCSTRING.format(name=name, **text)
    # Some exponents have kernels of their own, so the plan of a power depends on the number anyway.
    public: Any = operation(takes_floats=name != "power")(function)
    public.at = partial(_at, name)
    return public


def unary(name: str, meaning: str, example: str, result: str) -> UnaryFunction:
    """The public function for a rule. Its docstring has the arguments of an `example`, and their printed `result`."""

    def function(
        x: ArrayT | HostData,
        /,
        out: Out = None,
        *,
        where: ArrayLike = True,
        dtype: DTypeLike | None = None,
        casting: str = "same_kind",
    ) -> ArrayT:
        return cast(ArrayT, _call_with_keywords(name, (x,), out, where, dtype, casting))

    args, shape = "x: An array, or Python numbers.", "the shape of `x`"
    public: UnaryFunction = _as_operation(
        function, name, meaning=meaning, args=args, shape=shape, example=example, result=result
    )
    return public


def binary(name: str, meaning: str, example: str, result: str) -> BinaryFunction:
    """As `unary`, for a rule of two operands."""

    def function(
        a: ArrayT | HostData,
        b: ArrayLike,
        /,
        out: Out = None,
        *,
        where: ArrayLike = True,
        dtype: DTypeLike | None = None,
        casting: str = "same_kind",
    ) -> ArrayT:
        return cast(ArrayT, _call_with_keywords(name, (a, b), out, where, dtype, casting))

    args, shape = "a, b: Arrays or Python numbers, which broadcast together.", "their common shape"
    public = _as_operation(
        function, name, meaning=meaning, args=args, shape=shape, example=example, result=result
    )
    public.reduce, public.accumulate = (
        partial(_reduction, name, method) for method in ("reduce", "accumulate")
    )
    public.outer = partial(_outer, name)
    return cast(BinaryFunction, public)
