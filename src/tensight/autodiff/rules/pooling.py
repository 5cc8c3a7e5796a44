"""Pooling, and its backward pass, which is linear."""

import math
from typing import Any

import tensight as ts
from tensight.algorithms.windows import ImageShape, Window, as_images
from tensight.array import Array
from tensight.autodiff.backward import Backward, rule
from tensight.ops.pool.gradient import pool_gradient
from tensight.ops.pool.lower import pooled


@rule("pooled", "pooled_with_indices")
def _pooled(
    backward: Backward,
    g: Array,
    y: Array,
    x: Array,
    *,
    window: Window,
    layout: str,
    operation: str,
    kind: Any = "max",
) -> None:
    backward.add(x, pool_gradient(operation, g, x, window, kind, layout))


@rule("pool_backward")
def _pool_backward(
    backward: Backward, g: Array, y: Array, operation: str, given: Array, indices: Array | None, images: ImageShape,
    window: Window, kind: Any,
) -> None:  # fmt: skip
    layout = "channels_last" if images.channels_last else "channels_first"
    if indices is None:
        backward.add(given, pooled(g, window=window, kind=kind, layout=layout, operation=operation))
        return
    results = as_images(operation, given.shape, len(window.size), layout)
    pixels = images.view(g).reshape(images.batch, images.channels, math.prod(images.lengths))
    places = results.view(indices).reshape(images.batch, images.channels, math.prod(results.lengths))
    found = ts.take_along_axis(pixels, places, 2, mode="clip")
    backward.add(results.view(given), found.reshape(images.batch, images.channels, *results.lengths))
