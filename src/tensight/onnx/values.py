"""Values on the host: constants, and the arithmetic on shapes that exporters spell out.

A value is an `Array`, a NumPy array, `Numbers`, or a list of values for an ONNX sequence.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import tensight as ts
from tensight import kernel as k
from tensight import symbolic
from tensight.array import Array, from_host
from tensight.array.dtypes import fitted, named
from tensight.array.interop.kinds import default_device
from tensight.array.recording import recording

MOST_ON_HOST = 64
"""Elements. Work on larger constants joins the graph, which folds it."""


class Numbers(NamedTuple):
    """A small tensor as Python numbers, which may be symbolic sizes. In this form it can enter and leave a plan."""

    dtype_name: str
    shape: tuple[int, ...]
    items: tuple[Any, ...]

    @property
    def dtype(self) -> np.dtype[Any]:
        return named(self.dtype_name)

    @property
    def size(self) -> int:
        return len(self.items)

    @property
    def ndim(self) -> int:
        return len(self.shape)


def as_numbers(x: Any) -> Numbers:
    return x if type(x) is Numbers else Numbers(x.dtype.name, x.shape, tuple(x.ravel().tolist()))


def on_host(dtype: Any, shape: Sequence[int], items: Sequence[Any]) -> Any:
    """A NumPy array, or `Numbers` if any item is symbolic."""
    shape = tuple(symbolic.concrete(tuple(shape)))
    if symbolic.is_symbolic(tuple(items)):
        return Numbers(named(dtype).name, shape, tuple(items))
    return np.array(symbolic.concrete(list(items)), named(dtype)).reshape(shape)


def pinned(x: Any) -> Any:
    """With real values in place of any symbolic sizes."""
    return on_host(x.dtype, x.shape, symbolic.concrete(x.items)) if type(x) is Numbers else x


def as_python(x: Any) -> Any:
    """A number, or a list of them."""
    if type(x) is Numbers and x.ndim < 2:
        return list(x.items) if x.ndim else x.items[0]
    return pinned(x).tolist()


def device_dtype(dtype: Any) -> np.dtype[Any]:
    return fitted(dtype, default_device())


def widened(x: Any) -> Any:
    """In the dtype that kernels compute in, which for half precision is float32."""
    return x.astype(k.register_type(x.dtype), copy=False)


def narrowed(x: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """In a smaller dtype of its kind. Finite numbers stay so, since models write the largest for "no bound"."""
    if x.dtype == dtype:
        return x
    limits = np.iinfo(dtype) if dtype.kind in "iu" else ts.finfo(dtype)
    return np.where(np.isfinite(x), np.clip(x, x.dtype.type(limits.min), x.dtype.type(limits.max)), x).astype(
        dtype
    )


def on_device(x: Any, dtype: np.dtype[Any] | None = None) -> Any:
    """A value as an `Array`. One from the host gets `dtype` if that is given."""
    if type(x) is list:
        return list(map(on_device, x))
    if type(x) is Array:
        return x
    dtype = device_dtype(x.dtype) if dtype is None else dtype
    if type(x) is Numbers:
        items = [ts.full((), item, dtype) for item in x.items]
        return (ts.stack(items) if items[1:] else items[0]).reshape(x.shape)
    context: Any = recording.get()
    if context is not None and x.size > 1 << 12 and x.dtype.kind == "f":
        return context.constant(
            x, context.device, dtype
        )  # weights are converted only if no plan has them yet
    return from_host(narrowed(x, dtype), default_device())


def moved(function: Callable[..., Any], inputs: list[Any], data: Sequence[int]) -> Any:
    """Apply a function that only moves the elements of the `data` inputs. It is given their numbers to move."""
    items, given = list[Any](), list(inputs)
    for place, x in enumerate(inputs):
        if place in data:
            given[place] = np.arange(len(items), len(items) + x.size).reshape(x.shape)
            items += as_numbers(x).items
        else:
            given[place] = pinned(x)

    def gathered(found: Any) -> Any:
        if isinstance(found, tuple | list):
            return type(found)(map(gathered, found))
        return on_host(inputs[data[0]].dtype, np.shape(found), [items[n] for n in np.ravel(found)])

    return gathered(function(*given))


def _truncated_quotient(a: int, b: int) -> int:
    return a // b if (a < 0) == (b < 0) else -(-a // b)


# On integers these keep a size a polynomial, so that later comparisons of sizes need no guard.
_ON_SIZES: dict[str, Callable[..., Any]] = {
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": _truncated_quotient, "Neg": operator.neg,
    "Max": symbolic.max, "Min": symbolic.min, "Abs": abs, "Equal": operator.eq, "Less": operator.lt,
    "Greater": operator.gt, "LessOrEqual": operator.le, "GreaterOrEqual": operator.ge,
}  # fmt: skip


def _in_numpy(function: Callable[..., Any], dtypes: list[Any], *items: Any) -> Any:
    with np.errstate(all="ignore"):
        result = np.asarray(function(*map(np.array, items, dtypes))).item()
    return int(result) if type(result) is bool else result


def mapped(name: str, function: Callable[..., Any], inputs: list[Any]) -> Any:
    """Apply the function of an elementwise operator to values with symbolic sizes in them."""
    parts, dtypes = list(map(as_numbers, inputs)), [x.dtype for x in inputs]
    places = np.broadcast_arrays(*(np.arange(x.size).reshape(x.shape) for x in parts))
    with np.errstate(all="ignore"):
        dtype = np.asarray(function(*(np.ones((), each) for each in dtypes))).dtype
    are_sizes = all(each.kind == "i" and each.itemsize >= 4 for each in dtypes)
    results = []
    for numbers in zip(*(each.ravel() for each in places), strict=True):
        items = [x.items[number] for x, number in zip(parts, numbers, strict=True)]
        if name == "Where":
            result = items[1] if items[0] else items[2]
        elif name == "Cast" and are_sizes and dtype.kind == "i" and abs(items[0]) <= np.iinfo(dtype).max:
            result = items[0]
        elif are_sizes and name in _ON_SIZES:
            result = _ON_SIZES[name](*items)
        else:
            result = symbolic.computed(partial(_in_numpy, function, dtypes), *items)
        results.append(bool(result) if dtype.kind == "b" else result)
    return on_host(dtype, places[0].shape, results)


def is_small(shape: Sequence[Any]) -> bool:
    """Whether a new constant of this shape stays on the host."""
    return not symbolic.is_symbolic(tuple(shape)) and math.prod(shape) <= MOST_ON_HOST
