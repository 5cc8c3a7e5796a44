"""Maximum and average pooling."""

from tensight import old_pickles

__getattr__ = old_pickles.forwarding(
    __name__, "tensight", "avg_pool2d", "avg_pool3d", "global_avg_pool", "max_pool2d", "max_pool3d"
)
