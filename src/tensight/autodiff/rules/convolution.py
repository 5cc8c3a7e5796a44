"""Convolution: the images' gradient is a transposed convolution, and the filters' a product with the windows."""

import tensight as ts
from tensight import kernel as k
from tensight.algorithms.epilogue import Epilogue
from tensight.algorithms.windows import Layout, Window, as_images
from tensight.array import Array
from tensight.autodiff.backward import Backward, rule
from tensight.autodiff.rules.products import before_activation
from tensight.ops.conv.lower import convolution
from tensight.routines.transposed_convolution import transposed_convolution


def _filter_gradient(g: Array, x: Array, weight: Array, window: Window, groups: int) -> Array:
    """`g` and `x` have shape (batch, channels, height, width)."""
    rows, columns = axes = window.over("conv2d", x.shape[2:])
    x = ts.pad(x, ((0, 0), (0, 0), *((axis.before, axis.overhang) for axis in axes)))
    (batch, channel, down, across), channels = x.strides, weight.shape[1]
    windows = x.restrided(
        (x.shape[0], groups, channels, *window.size, *g.shape[2:]),
        (
            batch, channel * channels, channel, down * rows.dilation, across * columns.dilation, down * rows.stride,
            across * columns.stride,
        ),
    )  # fmt: skip
    by_group = g.reshape(g.shape[0], groups, g.shape[1] // groups, *g.shape[2:])
    return ts.einsum("bgoyx,bgcijyx->gocij", by_group, windows).reshape(weight.shape)  # type: ignore[no-any-return]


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
        backward.add(
            weight,
            _filter_gradient(
                results.view(g), images.view(x).astype(dtype, copy=False), weight, window, groups
            ),
        )
    if backward.wants(x):
        backward.add(
            x, transposed_convolution(g, weight, window.over("conv2d", images.lengths), groups, layout)
        )
