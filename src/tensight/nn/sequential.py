"""`Sequential`: layers in a row, compiled together."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensight.algorithms.windows import Layout
from tensight.array import Array
from tensight.array.typing import ArrayT, HostData
from tensight.nn.base import Layer, as_floats, check_layout, compile_network
from tensight.transforms.compile import call_watched, compile

LayerLike: TypeAlias = Callable[[Array], Any]
"""A layer, a `Sequential`, or a function of one `Array`."""


class _NamedLayer(NamedTuple):
    name: str
    """For error messages, such as "layer 2.0 (Conv2d)"."""
    function: Callable[[Array], Array]
    is_built_in: bool = False


def _flattened(layers: Iterable[Any], layout: Layout, prefix: str = "") -> Iterator[_NamedLayer]:
    """The layers in order, with nested networks of the same layout unpacked."""
    for number, layer in enumerate(layers):
        name = f"layer {prefix}{number} ({getattr(layer, '__name__', type(layer).__name__)})"
        if isinstance(layer, Sequential) and layer.layout == layout:
            yield from _flattened(layer.layers, layout, f"{prefix}{number}.")
        elif isinstance(layer, Layer):
            yield _NamedLayer(name, partial(layer.apply, layout=layout), True)
        elif callable(layer) and not isinstance(layer, type):
            yield _NamedLayer(name, layer)
        else:
            raise TypeError(
                f"Sequential: layer {prefix}{number} must be a layer or a function, not {layer!r}"
            )


def _apply(layers: list[_NamedLayer], x: Array) -> Array:
    x = as_floats(x)
    for name, function, _ in layers:
        try:
            x = call_watched(function, ((x,), {}))
        except ValueError as error:
            raise ValueError(f"Sequential: {name} cannot take shape {x.shape}: {error}") from error
    return x


class Sequential:
    """A network whose layers run in order, on an image or a batch of them.

    It runs where its input is, in the input's dtype, and returns the same kind of array. Integers are taken as
    float32, unscaled. It may be called inside `compile`. A network of layers soon serves new sizes of input without
    planning again; for one that holds functions, `compile(network, dynamic=True)` does that.

    Args:
        layers: Layers, other `Sequential`s, or functions of one `Array`; or one list of these.
        layout: Where the channel axis of images is. The weights have the same shapes in both.

    >>> from tensight.nn import Conv2d, MaxPool2d, ReLU, Sequential
    >>> network = Sequential(Conv2d(np.ones((8, 3, 3, 3)), padding=1), ReLU(), MaxPool2d(2))
    >>> network(np.ones((3, 32, 48), np.float32)).shape
    (8, 16, 24)
    """

    def __init__(self, *layers: LayerLike | Sequence[LayerLike], layout: Layout = "channels_first") -> None:
        check_layout("Sequential", layout)
        self.layers: tuple[Any, ...] = (
            tuple(layers[0]) if len(layers) == 1 and isinstance(layers[0], list | tuple) else layers
        )
        self.layout: Layout = layout
        layers_in_order = list(_flattened(self.layers, layout))
        # A user's function may keep a shape that it sees, so it is given symbolic sizes only if the user asks.
        transform = compile_network if all(layer.is_built_in for layer in layers_in_order) else compile
        # The compiled function does not refer to `self`, so dropping the network frees its device memory at once.
        self._run: Callable[[Any], Any] = transform(partial(_apply, layers_in_order))

    def __getstate__(self) -> tuple[Any, ...]:
        return self.layers, self.layout

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Sequential.__init__(self, state[0], layout=state[1])

    def __call__(self, x: ArrayT | HostData) -> ArrayT:
        out: ArrayT = self._run(np.asarray(x) if isinstance(x, list | tuple) else x)
        return out
