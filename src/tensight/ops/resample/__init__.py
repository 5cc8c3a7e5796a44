"""Resampling: reading images between their pixels, with `resize` and `grid_sample`."""

from tensight.ops.resample.resizing import resize, resized
from tensight.ops.resample.warping import grid_sample, grid_sampled

__all__ = ["grid_sample", "grid_sampled", "resize", "resized"]
