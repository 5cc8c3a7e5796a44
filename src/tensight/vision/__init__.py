"""Reading and warping photos, extracting, matching and tracking points, and the geometry of cameras."""

from tensight import lazy

__getattr__, __dir__, __all__ = lazy.attach(globals())
