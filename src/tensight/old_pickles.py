"""Keeps pickles from release 0.1.0 loadable.

A pickle names each class and function by the module that defined it, and many have moved since. `register_modules`
puts a stub in `sys.modules` under each old name. A stub looks a name up only when it is asked for one, so it imports
nothing before then. No new module may take one of these names, since the stub would hide it.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from tensight import locks

_PUBLIC_NAMES_MOVED_TO = {
    "tensight": (
        "array.foreign", "ops.compiling", "ops.conv.operation", "ops.creation", "ops.cumsum", "ops.einsum",
        "ops.elementwise.functions", "ops.joining", "ops.match", "ops.nearest", "ops.padding", "ops.reductions",
        "ops.rows", "ops.shapes", "ops.top_k",
    ),
    "tensight.nn": ("nn.convolution", "nn.dense", "nn.vit"),
    "tensight.vision": ("vision.geometry", "vision.geometry.find", "vision.geometry.judge"),
}  # fmt: skip
"""For each public package, the old modules whose classes and functions it exports."""


class _Ending(NamedTuple):
    """Takes the values that every pickled `Conv2d` has in an attribute which `Layer.__setstate__` then drops."""

    activation: str | None
    pool: bool


_LAYER_PARTS = {
    ("tensight.nn.constant", "Constant"): ("tensight.graph.constants", "immutable"),
    ("tensight.ops.conv.job", "Ending"): (__name__, "_Ending"),
    ("tensight.ops.windows", "Window"): ("tensight.algorithms.windows", "Window"),
}
"""Private classes inside pickled layers, as (module, name): what they were, and what takes their place."""


def _find(old_module: str, package: str | None, name: str) -> Any:
    if (old_module, name) in _LAYER_PARTS:
        module, name = _LAYER_PARTS[old_module, name]
        return getattr(locks.imported(module), name)
    # Tools that scan `sys.modules` ask for names such as `__file__`, which must not cause an import.
    if package and not name.startswith("_") and name in locks.imported(package).__all__:
        return getattr(locks.imported(package), name)
    raise AttributeError(f"module {old_module!r} has no attribute {name!r}")


def forwarding(module: str, package: str, *names: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module that is in use today, and that used to define these public names of a package."""
    return lambda name: _find(module, package if name in names else None, name)


def register_modules() -> None:
    packages: dict[str, str | None] = {module: None for module, _ in _LAYER_PARTS}
    packages |= {
        f"tensight.{old}": package for package, olds in _PUBLIC_NAMES_MOVED_TO.items() for old in olds
    }
    for name, package in packages.items():
        sys.modules[name] = stub = ModuleType(name, "A name from release 0.1.0; see `tensight.old_pickles`.")
        vars(stub)["__getattr__"] = partial(_find, name, package)
