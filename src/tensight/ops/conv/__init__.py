"""Two-dimensional convolution.

`conv2d` does everything in one call. A layer that keeps its weights calls `choose` and `pack` once, and then
`convolve`, which can also pool.
"""

from tensight.ops.conv.job import Ending
from tensight.ops.conv.operation import conv2d
from tensight.ops.conv.plan import Filters, Method, choose, convolve, pack

__all__ = ["Ending", "Filters", "Method", "choose", "conv2d", "convolve", "pack"]
