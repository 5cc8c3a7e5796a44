"""Copies, joins and padding."""

from typing import Any

import numpy as np

import tensight as ts
from tensight.algorithms.views import reshaped
from tensight.array import Array
from tensight.autodiff.backward import Backward, rule
from tensight.autodiff.views import Place
from tensight.routines.shapes import along


@rule("copy", "identity")
def _copy(backward: Backward, g: Array, y: Array, source: Array, *args: Any, **options: Any) -> None:
    backward.add(source, reshaped(g, source.shape))


@rule("embedded")
def _embedded(
    backward: Backward, g: Array, y: Array, size: int, places: tuple[Place, ...], parts: tuple[Array, ...]
) -> None:
    flat = ts.ascontiguousarray(g)
    for place, part in zip(places, parts, strict=True):
        backward.add(part, flat.restrided(*place))


@rule("joined")
def _joined(
    backward: Backward, g: Array, y: Array, name: str, arrays: tuple[Array, ...], axis: int | None, dtype: Any
) -> None:
    start = 0
    for array in arrays:
        size = 1 if name == "stack" else array.size if axis is None else array.shape[axis]
        backward.add(array, reshaped(along(g, (axis or 0) % g.ndim, slice(start, start + size)), array.shape))
        start += size


@rule("padded")
def _padded(backward: Backward, g: Array, y: Array, x: Array, widths: Any, mode: Any, value: Any) -> None:
    if mode == "constant":
        backward.add(
            x, g[(*(slice(ends[0], ends[0] + n) for ends, n in zip(widths, x.shape, strict=True)), ...)]
        )
        return

    def by_indexing(x: Array) -> Array:
        for axis, ends in enumerate(widths):
            x = ts.take(x, np.pad(np.arange(x.shape[axis]), ends, mode), axis) if any(ends) else x
        return x

    backward.through(by_indexing, g, x)
