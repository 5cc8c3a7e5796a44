"""`Sequential`: layers in a row, fused where they can be, and replayed."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.copy import copy
from tensight.algorithms.windows import Layout, as_images
from tensight.array import Array, operands, replayed
from tensight.nn.convolution import Conv2d, apply_all
from tensight.nn.layers import Layer


class _Function(Layer):
    def __init__(self, function: Callable[[Array], Array]) -> None:
        self._function = function

    def apply(self, x: Array, layout: Layout) -> Array:
        return self._function(x)


class _Step(NamedTuple):
    name: str
    layer: Layer


def _named(layers: Iterable[Any], layout: Layout, prefix: str = "") -> Iterator[_Step]:
    for number, layer in enumerate(layers):
        if isinstance(layer, Sequential) and layer.layout == layout:
            yield from _named(layer.layers, layout, f"{prefix}{number}.")
        elif isinstance(layer, Layer):
            yield _Step(f"layer {prefix}{number} ({type(layer).__name__})", layer)
        elif callable(layer) and not isinstance(layer, type):
            name = getattr(layer, "__name__", type(layer).__name__)
            yield _Step(f"layer {prefix}{number} ({name})", _Function(layer))
        else:
            raise TypeError(
                f"Sequential: layer {prefix}{number} must be a layer or a function, not {layer!r}"
            )


def _fused(steps: Iterable[_Step]) -> list[_Step]:
    fused: list[_Step] = []
    for step in steps:
        if fused and (both := fused[-1].layer.joined(step.layer)):
            fused[-1] = _Step(fused[-1].name, both)
        else:
            fused.append(step)
    return fused


@contextmanager
def _blamed(name: str, shape: tuple[int, ...]) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Sequential: {name} cannot take shape {shape}: {error}") from error


def _apply(steps: Iterable[_Step], x: Array, layout: Layout) -> Array:
    """Convolutions wait for the last in their row, and run together."""
    waiting: list[Conv2d] = []
    shape = x.shape
    for name, layer in steps:
        with _blamed(name, shape):
            if isinstance(layer, Conv2d):
                shape = layer.result(shape, layout)
                waiting.append(layer)
            else:
                x = layer.apply(apply_all(waiting, x, layout) if waiting else x, layout)
                shape, waiting = x.shape, []
    return apply_all(waiting, x, layout) if waiting else x


class Sequential:
    """A network whose layers run in order, on an image or a batch of them.

    It runs where its input is, in the input's dtype, and returns the same kind of array. Integers are taken as
    float32, unscaled. It may be called inside `compile`.

    Args:
        layers: Layers, other `Sequential`s, or functions of one `Array`; or one list of these.
        layout: Where the channel axis of images is. The weights have the same shapes in both.

    >>> import numpy as np
    >>> from tensight.nn import Conv2d, MaxPool2d, ReLU
    >>> network = Sequential(Conv2d(np.ones((8, 3, 3, 3)), padding=1), ReLU(), MaxPool2d(2))
    >>> network(np.ones((3, 32, 48), np.float32)).shape
    (8, 16, 24)
    """

    def __init__(self, *layers: Any, layout: Layout = "channels_first") -> None:
        as_images("Sequential", (1, 1, 1), 2, layout)
        self.layers = tuple(layers[0]) if len(layers) == 1 and isinstance(layers[0], list | tuple) else layers
        self.layout: Layout = layout
        steps = _fused(_named(self.layers, layout))

        # It holds no reference to the network, whose device memory is so freed as soon as it is dropped.
        @replayed
        def run(x: Array) -> Array:
            return _apply(steps, x if k.is_float(x.dtype) else copy(x, k.f32), layout)

        self._run = run

    def __getstate__(self) -> tuple[Any, ...]:
        return self.layers, self.layout

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Sequential.__init__(self, state[0], layout=state[1])

    def __call__(self, x: Any) -> Any:
        (array,), restore = operands("Sequential", x)
        return restore(self._run(array))
