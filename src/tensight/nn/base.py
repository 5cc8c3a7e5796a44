"""`Layer`, the base class. A layer can be called alone, and keeps its own copy of its weights."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from tensight import kernel as k
from tensight.algorithms.windows import Layout, as_images
from tensight.array import Array, asarray
from tensight.array.recording import recording_into
from tensight.array.typing import ArrayLike, ArrayT
from tensight.graph.constants import immutable
from tensight.graph.dispatch import guard_of_hashable
from tensight.transforms.compile import Function, compiled

_OBSOLETE_ATTRIBUTES = ("_activation", "_ending", "_packed", "_split")  # in pickles from release 0.1.0


def compile_network(function: Function) -> Function:
    """`compile`, with symbolic sizes once its calls have differed in size.

    Unlike `dynamic=True`, it leaves a network that sees one size its exact plan, which is quicker to make and to run.
    """
    return cast(Function, compiled(function, guard_of_hashable, symbolic_sizes="changed"))


def as_floats(x: Array) -> Array:
    return x if k.is_float(x.dtype) else asarray(x, "float32")


def check_layout(name: str, layout: str) -> None:
    as_images(name, (1, 1, 1), 2, layout)


def _apply_to_floats(layer: "Layer", x: Array, layout: Layout) -> Array:
    check_layout(type(layer).__name__, layout)
    return layer.apply(as_floats(x), layout)


class Layer:
    """A step of a network, written in the public operations. `compile` does all the fusing and packing."""

    _compiled: Callable[..., Any] | None = None

    def apply(self, x: Array, layout: Layout) -> Array:
        """The layer's operations on a float array. They join the graph of whatever is being compiled."""
        raise NotImplementedError

    def __call__(self, x: ArrayT, *, layout: Layout = "channels_first") -> ArrayT:
        """Run it where `x` is, in the dtype of `x`, and return the same kind of array. Integers become float32."""
        if self._compiled is None:
            # Compile a copy: a reference cycle would keep the weights on the device after the layer is dropped.
            self._compiled = compile_network(partial(_apply_to_floats, copy.copy(self)))
        return cast("Callable[..., ArrayT]", self._compiled)(x, layout)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            if name not in _OBSOLETE_ATTRIBUTES:
                is_writable = isinstance(value, np.ndarray) and value.flags.writeable
                setattr(self, name, immutable(value) if is_writable else value)

    def _parameter(self, name: str, given: ArrayLike, shape: tuple[int | str, ...]) -> NDArray[Any]:
        """An immutable copy on the host, which must have `shape`. A string in that stands for any length."""
        with recording_into(None):  # a layer may be made on first use, inside a compiled function
            host = np.asarray(asarray(given.detach() if hasattr(given, "detach") else given))
        if host.ndim != len(shape) or any(
            type(n) is int and n != m for n, m in zip(shape, host.shape, strict=True)
        ):
            wanted = str(shape).replace("'", "")
            raise ValueError(f"{type(self).__name__}: {name} must have shape {wanted}, not {host.shape}")
        return immutable(host.astype(np.float64 if host.dtype == np.float64 else np.float32, copy=False))
