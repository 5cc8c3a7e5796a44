"""Two-dimensional convolution.

`conv2d` does everything in one call. A layer that keeps its weights calls `choose` and `pack` once, and then
`convolve`, which can also pool, and takes several layers in a row.
"""

from tensight.ops.conv.job import Ending
from tensight.ops.conv.operation import conv2d
from tensight.ops.conv.plan import Convolution, Filters, Method, choose, convolve, pack, result_of

__all__ = ["Convolution", "Ending", "Filters", "Method", "choose", "conv2d", "convolve", "pack", "result_of"]
