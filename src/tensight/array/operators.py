"""Python's operators, NumPy's methods and NumPy's protocols for arrays. All lead to the public functions."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, cast

import numpy as np

from tensight import locks
from tensight.array.recording import recording
from tensight.array.trees import tree_map

_PRIVATE = dict.fromkeys(("pick", "assign", "update"), "tensight.ops.indexing")
_NOT_AS_IN_NUMPY = frozenset(["resize", "top_k"])
_MAKERS = frozenset(["arange", "array", "asarray", "empty", "eye", "full", "identity", "ones", "zeros"])
"""NumPy calls these with no array, on behalf of the one that it was given as `like`."""
_WRITERS = frozenset(["copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask"])
_SAVERS = frozenset(["save", "savetxt", "savez", "savez_compressed"])
_OF_SHAPE = frozenset(["diag_indices_from", "tril_indices_from", "triu_indices_from"])
# NumPy's keywords that ours lack, with the values that change no result.
_NO_EFFECT = {
    "out": (None,),
    "order": (None, "K", "A", "C"),
    "subok": (True, False),
    "casting": ("same_kind",),
}


class _Operations(dict[str, Callable[..., Any]]):
    """The functions that methods and NumPy's protocols lead to. They are in the layers above, and load on first use."""

    def __missing__(self, name: str) -> Callable[..., Any]:
        function = self[name] = attrgetter(name)(locks.imported(_PRIVATE.get(name, "tensight")))
        return cast(Callable[..., Any], function)

    def of_numpy(self, name: str) -> Callable[..., Any]:
        """Ours in place of the function that NumPy calls this, such as "linalg.inv" or "add.at"."""
        try:
            if name not in _NOT_AS_IN_NUMPY:
                return self[name.removeprefix("lib.stride_tricks.")]
        except AttributeError:
            pass
        advice = "to run NumPy's on the host, convert with numpy.asarray(x) first"
        if recording.get() is not None:
            advice = "call it outside the compiled function, or use other operations"
        raise TypeError(f"tensight has no numpy.{name}; {advice}")


operations = _Operations({name: attrgetter(name) for name in ("shape", "ndim", "size")})
operations |= {"iscomplexobj": lambda _: False, "isrealobj": lambda _: True}


def _on_host(
    function: Callable[..., Any], args: Any, options: dict[str, Any], convert: Any = np.asarray
) -> Any:
    """NumPy's own function, with what `convert` makes of our arrays."""
    args, options = tree_map(convert, lambda x: isinstance(x, Operators), (args, options))
    return function(*args, **options)


def _store(name: str, out: Any, result: Any) -> Any:
    """Put a result into NumPy's `out`, which may be an array on the host."""
    # Our sums of unsigned integers are signed.
    are_integers = result.dtype.kind in "iu" and out.dtype.kind in "iu"
    if out.shape != result.shape or not (are_integers or np.can_cast(result.dtype, out.dtype, "same_kind")):
        raise ValueError(
            f"{name}: out is {out.dtype} of shape {out.shape}, but the result is {result.dtype} of shape {result.shape}"
        )
    out[...] = result
    return out


def _called(name: str, function: Callable[..., Any], args: Any, options: dict[str, Any]) -> Any:
    """Call one of our functions with NumPy's keywords."""
    out = options.pop("out", None)
    if name not in ("reshape", "ravel"):
        options = {key: x for key, x in options.items() if key not in _NO_EFFECT or x not in _NO_EFFECT[key]}
    result = function(*args, **options)
    return result if out is None else _store(name, out, result)


def method(name: str) -> Callable[..., Any]:
    def call(*args: Any, **options: Any) -> Any:
        if options and not _NO_EFFECT.keys().isdisjoint(options):
            return _called(name, operations[name], args, options)
        return operations[name](*args, **options)

    return call


def _pair(name: str) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    """An operator and its reflected form."""
    return lambda a, b: operations[name](a, b), lambda a, b: operations[name](b, a)


class Flat:
    """What `x.flat` gives. As in NumPy, reading copies, and assigned values repeat if there are too few."""

    def __init__(self, base: Any) -> None:
        self.base = base

    def __len__(self) -> int:
        return int(self.base.size)

    def __iter__(self) -> Any:
        return iter(self.base.ravel())

    def __getitem__(self, index: Any) -> Any:
        return self.base.ravel()[index].copy()

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, int | np.integer):
            self.base.put(index, value)
        else:  # indexing has checked the bounds
            self.base.put(operations["arange"](self.base.size, device=self.base.device)[index], value, "clip")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.base.ravel(), dtype, copy=copy)

    def __eq__(self, other: object) -> Any:
        return self.base.ravel() == other

    def __ne__(self, other: object) -> Any:
        return self.base.ravel() != other


class Operators:
    __slots__ = ()
    takes_scalars = True  # so that a `Scalar`'s operators defer to ours
    __array_priority__ = 200  # above CuPy's, so that its operators defer to ours

    __add__, __radd__ = _pair("add")
    __sub__, __rsub__ = _pair("subtract")
    __mul__, __rmul__ = _pair("multiply")
    __truediv__, __rtruediv__ = _pair("divide")
    __floordiv__, __rfloordiv__ = _pair("floor_divide")
    __mod__, __rmod__ = _pair("remainder")
    __divmod__, __rdivmod__ = _pair("divmod")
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
    astype, clip, round, conj, conjugate = map(method, ("astype", "clip", "round", "conj", "conj"))
    sum, prod, mean, std, var = map(method, ("sum", "prod", "mean", "std", "var"))
    max, min, argmax, argmin, any, all = map(method, ("max", "min", "argmax", "argmin", "any", "all"))
    cumsum, cumprod, dot, trace, diagonal = map(method, ("cumsum", "cumprod", "dot", "trace", "diagonal"))
    squeeze, swapaxes, ravel, copy, repeat = map(method, ("squeeze", "swapaxes", "ravel", "copy", "repeat"))
    take, put, nonzero, searchsorted = map(method, ("take", "put", "nonzero", "searchsorted"))
    argsort, argpartition = map(method, ("argsort", "argpartition"))

    def __hash__(self) -> int:
        raise TypeError("unhashable type: 'Array'; for a key, take its number with int(x) or x.item()")

    @property
    def flat(self) -> Flat:
        """The elements in row-major order, to index, assign or iterate."""
        return Flat(self)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        if api_version not in (None, "2021.12", "2022.12", "2023.12", "2024.12", "2025.12"):
            raise ValueError(f"tensight follows the array API standard up to 2025.12, not {api_version!r}")
        return locks.imported("tensight")

    def __array_ufunc__(self, ufunc: Any, kind: str, *inputs: Any, **options: Any) -> Any:
        if kind == "at" and isinstance(inputs[0], np.ndarray):
            return _on_host(ufunc.at, inputs, options)
        function = operations.of_numpy(
            name := ufunc.__name__ if kind == "__call__" else f"{ufunc.__name__}.{kind}"
        )
        if not options:
            return function(*inputs)
        outs = options.pop("out", (None,))
        if len(outs) > 1:
            return tuple(
                x if out is None else _store(name, out, x)
                for out, x in zip(outs, function(*inputs, **options), strict=True)
            )
        if kind == "__call__" and type(outs[0]) is type(self) and name not in ("matmul", "vecdot"):
            return function(*inputs, out=outs[0], **options)
        if outs[0] is not None and kind == "__call__" and "where" in options:
            mask = options.pop("where")
            return _store(name, outs[0], operations["where"](mask, function(*inputs, **options), outs[0]))
        return _called(name, function, inputs, options | {"out": outs[0]})

    def __array_function__(self: Any, function: Any, types: Any, args: Any, options: dict[str, Any]) -> Any:
        name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
        if name in _SAVERS or (name in _WRITERS and args and isinstance(args[0], np.ndarray)):
            return _on_host(function, args, options)
        if name in _OF_SHAPE:
            return _on_host(function, args, options, lambda x: np.broadcast_to(0, x.shape))
        if name == "where" and len(args) == 1:
            name = "nonzero"
        return _called(
            name,
            operations.of_numpy(name),
            args,
            {"device": self.device} | options if name in _MAKERS else {**options},
        )
