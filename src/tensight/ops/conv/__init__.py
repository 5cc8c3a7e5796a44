"""Two-dimensional convolution.

`conv2d` does everything in one call. A layer that keeps its weights calls `choose` and `pack` once, and then
`convolve`, which can also pool, and takes several layers in a row.
"""

from tensight.ops.conv.api import conv2d
from tensight.ops.conv.lower import Convolution, Filters, Method, choose, convolve, pack, result_of
from tensight.ops.conv.problem import ConvEpilogue

__all__ = [
    "ConvEpilogue",
    "Convolution",
    "Filters",
    "Method",
    "choose",
    "conv2d",
    "convolve",
    "pack",
    "result_of",
]
