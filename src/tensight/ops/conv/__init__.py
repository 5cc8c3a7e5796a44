"""Two-dimensional convolution."""

from tensight.ops.conv.api import conv2d

__all__ = ["conv2d"]
