"""Packages whose public names are imported when they are first used.

Such a package lists its names once, as the imports of its `__init__.pyi`, which type checkers read too.
"""

import copyreg
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import lazy_loader

from tensight import locks


def attach(package: dict[str, Any]) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """The `__getattr__`, `__dir__` and `__all__` of the package that has these globals."""
    find, listed, names = lazy_loader.attach_stub(package["__name__"], package["__file__"])

    # lazy_loader may give the module its own class, which Dask could not send with a function that uses the package.
    if (kind := type(sys.modules[package["__name__"]])) is not type(sys):
        copyreg.pickle(kind, lambda module: (import_module, (module.__name__,)))

    def locked(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {package['__name__']!r} has no attribute {name!r}")
        with locks.setup:
            return find(name)

    return locked, listed, names
