"""Convolution: the images' gradient is a transposed convolution, and the filters' a product with the windows."""

from typing import Any

import tensight as ts
from tensight import kernel as k
from tensight.algorithms.epilogue import Epilogue
from tensight.algorithms.windows import Layout, Window, as_images
from tensight.array import Array
from tensight.autodiff.backward import Backward, rule
from tensight.autodiff.rules.products import before_activation
from tensight.autodiff.rules.reduction import widened
from tensight.ops.conv.lower import convolution
from tensight.ops.matmul.kernels import cpu_filter_gradient, cuda_filter_gradient
from tensight.routines.transposed_convolution import transposed_convolution


def _window_products(g: Array, windows: Array) -> Array:
    by_group = g.reshape(g.shape[0], groups := windows.shape[1], g.shape[1] // groups, *g.shape[2:])
    return ts.einsum("bgoyx,bgcijyx->gocij", by_group, windows)


@rule("window_products")
def _window_products_kernel(backward: Backward, g: Array, y: Array, *operands: Any) -> None:
    backward.through(_window_products, g, *operands)


def _filter_gradient(g: Array, x: Array, window: Window, groups: int) -> Array:
    """`g` and `x` have shape (batch, channels, height, width)."""
    rows, columns = axes = window.over("conv2d", x.shape[2:])
    if has_kernel := cpu_filter_gradient.suits(g, groups):
        x = widened(x)  # it would otherwise convert each pixel at each use
    x = ts.pad(x, ((0, 0), (0, 0), *((axis.before, axis.overhang) for axis in axes)))
    (batch, channel, down, across), channels = x.strides, x.shape[1] // groups
    windows = x.restrided(
        (x.shape[0], groups, channels, *window.size, *g.shape[2:]),
        (
            batch, channel * channels, channel, down * rows.dilation, across * columns.dilation, down * rows.stride,
            across * columns.stride,
        ),
    )  # fmt: skip
    products = cpu_filter_gradient.window_products if has_kernel else _window_products
    return products(g, windows).reshape(-1, channels, *window.size)  # type: ignore[no-any-return]


@rule("filter_gradient")
def _filter_gradient_kernel(backward: Backward, g: Array, y: Array, *operands: Any) -> None:
    backward.through(_filter_gradient, g, *operands)


@rule("convolution")
def _convolution(
    backward: Backward, g: Array, y: Array, x: Array, weight: Array, epilogue: Epilogue, *, window: Window, groups: int,
    layout: Layout, dtype: k.DType,
) -> None:  # fmt: skip
    def sums() -> Array:
        return convolution(
            x, weight, Epilogue(epilogue.bias), window=window, groups=groups, layout=layout, dtype=dtype
        )

    g = before_activation(backward, g, y, epilogue, sums)
    images, results = (as_images("conv2d", each.shape, 2, layout) for each in (x, g))
    if not (x.size and g.size):
        return
    if backward.wants(epilogue.bias):
        backward.add(epilogue.bias[:, None, None], results.view(g))
    if backward.wants(weight):
        has_kernel = cuda_filter_gradient.suits(g, weight, groups)
        function = cuda_filter_gradient.filter_gradient if has_kernel else _filter_gradient
        backward.add(
            weight, function(results.view(g), images.view(x).astype(dtype, copy=False), window, groups)
        )
    if backward.wants(x):
        backward.add(
            x, transposed_convolution(g, weight, window.over("conv2d", images.lengths), groups, layout)
        )
