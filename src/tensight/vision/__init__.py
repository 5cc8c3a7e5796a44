"""Reading photos, extracting features from them, matching them, and verifying the matches."""

from tensight import lazy

__getattr__, __dir__, __all__ = lazy.attach(globals())
