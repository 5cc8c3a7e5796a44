"""Python's operators and NumPy's ufuncs for arrays."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, cast

from tensight import locks
from tensight.array.recording import recording

_PRIVATE = dict.fromkeys(("pick", "assign", "update"), "tensight.ops.indexing")
_SYNONYMS = {"amax": "max", "amin": "min"}
_NOT_AS_IN_NUMPY = frozenset(["resize", "top_k", "arange", "asarray", "eye", "full", "ones", "zeros"])


class _Operations(dict[str, Callable[..., Any]]):
    """The functions that methods and NumPy's protocols lead to. They are in the layers above, and load on first use."""

    def __missing__(self, name: str) -> Callable[..., Any]:
        home = locks.imported(_PRIVATE.get(name, "tensight"))
        function = self[name] = attrgetter(_SYNONYMS.get(name, name))(home)
        return cast(Callable[..., Any], function)

    def of_numpy(self, name: str) -> Callable[..., Any] | None:
        """Ours in place of the function that NumPy calls this, such as "linalg.inv"; or None."""
        try:
            return None if name in _NOT_AS_IN_NUMPY else self[name]
        except AttributeError:
            return None


operations = _Operations({name: attrgetter(name) for name in ("shape", "ndim", "size")})


def method(name: str) -> Callable[..., Any]:
    return lambda *args, **options: operations[name](*args, **options)


def _pair(name: str) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    """An operator and its reflected form."""
    return lambda a, b: operations[name](a, b), lambda a, b: operations[name](b, a)


class Operators:
    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]
    takes_scalars = True  # so that a `Scalar`'s operators defer to ours
    __array_priority__ = 200  # above CuPy's, so that its operators defer to ours

    __add__, __radd__ = _pair("add")
    __sub__, __rsub__ = _pair("subtract")
    __mul__, __rmul__ = _pair("multiply")
    __truediv__, __rtruediv__ = _pair("divide")
    __floordiv__, __rfloordiv__ = _pair("floor_divide")
    __mod__, __rmod__ = _pair("remainder")
    __pow__, __rpow__ = _pair("power")
    __matmul__, __rmatmul__ = _pair("matmul")
    __and__, __rand__ = _pair("bitwise_and")
    __or__, __ror__ = _pair("bitwise_or")
    __xor__, __rxor__ = _pair("bitwise_xor")
    __lshift__, __rlshift__ = _pair("left_shift")
    __rshift__, __rrshift__ = _pair("right_shift")
    __lt__, __gt__ = _pair("less")
    __le__, __ge__ = _pair("less_equal")
    __eq__, __ne__ = method("equal"), method("not_equal")
    __neg__, __pos__, __abs__, __invert__ = map(method, ("negative", "positive", "absolute", "invert"))
    astype, clip = method("astype"), method("clip")

    def __array_ufunc__(self, ufunc: Any, kind: str, *inputs: Any, **options: Any) -> Any:
        if kind != "__call__" or options or not (ours := operations.of_numpy(ufunc.__name__)):
            call = ufunc.__name__ if kind == "__call__" else f"{ufunc.__name__}.{kind}"
            raise missing(f"numpy.{call}" + (f" with {', '.join(options)}=" if options else ""))
        return ours(*inputs)

    def __array_function__(self, function: Any, types: Any, args: Any, options: dict[str, Any]) -> Any:
        name = f"{function.__module__}.{function.__name__}"
        if not (ours := operations.of_numpy(name.removeprefix("numpy."))):
            raise missing(name)
        return ours(*args, **options)


def missing(name: str) -> TypeError:
    if recording.get() is not None:
        return TypeError(
            f"tensight has no {name}; call it outside the compiled function, or use other operations"
        )
    return TypeError(
        f"tensight has no {name}; to run NumPy's on the host, convert with numpy.asarray(x) first"
    )
