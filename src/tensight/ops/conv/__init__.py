"""Two-dimensional convolution.

A call goes from `api` (checks) to `lower` (primitives), which asks `choice` for a method and `splitting` for pieces
that the device can launch. Each method is a module of `kernels`, and is given a `problem.ConvProblem`.
"""

from tensight.ops.conv.api import conv2d

__all__ = ["conv2d"]
