"""Array operations for computer vision on CUDA, WebGPU and the CPU."""

from tensight import startup as startup  # first, so that it covers all later imports

# isort: split
from tensight import lazy, old_pickles

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy.attach(globals())

old_pickles.register_modules()
