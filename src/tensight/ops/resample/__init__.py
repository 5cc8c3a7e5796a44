"""Reading images between their pixels."""

from tensight.ops.resample.resizing import resize, resized
from tensight.ops.resample.warping import grid_sample, grid_sampled

__all__ = ["grid_sample", "grid_sampled", "resize", "resized"]
