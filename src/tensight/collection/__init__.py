"""A folder of photos to a COLMAP database and a reconstruction."""

from tensight import lazy

__getattr__, __dir__, __all__ = lazy.attach(globals())
