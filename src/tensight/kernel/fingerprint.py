"""A key for all that a kernel's printed source depends on, found without tracing the kernel.

It is made of the package's files, which fix what each of its functions and classes does, and of the values that the
kernel and its variant hold. Only the package's own code is known to depend on nothing else. Other code could read a
global, a file or the clock, so a kernel that holds any has no fingerprint, and is traced in each process.
"""

import functools
import hashlib
import os
import sys
import types
from abc import ABC
from pathlib import Path
from typing import Any

import numpy as np

from tensight import startup

_LITERALS = frozenset([int, bool, str, bytes, type(None), range])
_PURE_MODULES = frozenset(["builtins", "math", "_operator", "numpy", "ml_dtypes"])
_DEEPEST = 50  # a function may hold itself


class _UnknownError(Exception):
    """What an object does cannot be told from its name and contents."""


@functools.cache
def _installation() -> str | None:
    """The package's files, by size and time. None if one has changed since the import, and so may not be what runs."""
    folders, files = [str(Path(__file__).parents[1])], []
    for folder in folders:
        for entry in os.scandir(folder):
            if entry.name.endswith(".py"):
                files.append(
                    (entry.path, (status := entry.stat()).st_size, status.st_mtime_ns, status.st_ctime_ns)
                )
            elif entry.name != "__pycache__" and entry.is_dir():
                folders.append(entry.path)
    if max(changed for *_, changed in files) > startup.IMPORTED_AT:
        return None
    # The time of the last change of status is left out, since it differs between containers of one image.
    listing = sorted(file[:3] for file in files)
    return hashlib.sha256(repr([listing, sys.version, np.__version__]).encode()).hexdigest()


def _is_ours(module: object) -> bool:
    return str(module).partition(".")[0] == "tensight"


def _keeps_state_in_dict(kind: type) -> bool:
    return kind in (object, ABC) or (_is_ours(kind.__module__) and "__slots__" not in vars(kind))


def _described(x: Any, depth: int) -> Any:
    """Nested tuples of literals, which differ for any two objects that could give different code."""
    kind = type(x)
    if kind in _LITERALS:
        return x
    if kind is float or isinstance(x, np.generic):
        return kind.__name__, np.asarray(x).tobytes()
    if isinstance(x, np.dtype) and x.names is None:
        return "dtype", x.str, x.type.__name__
    if depth > _DEEPEST:
        raise _UnknownError
    name, parts = _name_and_parts(x)
    return name, *[_described(part, depth + 1) for part in parts]


def _name_and_parts(x: Any) -> tuple[Any, Any]:
    kind = type(x)
    if kind in (tuple, list):
        return kind.__name__, x
    if kind is dict:
        return "dict", x.items()
    if kind is types.FunctionType and _is_ours(x.__globals__.get("__name__")):
        code, cells = x.__code__, [cell.cell_contents for cell in x.__closure__ or ()]
        constants = [each for each in code.co_consts if type(each) in (*_LITERALS, float)]
        # More than the line is needed, since two lambdas may share one.
        place = (
            code.co_filename,
            code.co_firstlineno,
            code.co_linetable,
            code.co_code,
            code.co_names,
            constants,
        )
        return place, (x.__name__, cells, x.__defaults__, x.__kwdefaults__)
    if kind is functools.partial:
        return "partial", (x.func, x.args, x.keywords)
    if kind is types.MethodType:
        return "method", (x.__func__, x.__self__)
    if isinstance(x, type | types.BuiltinFunctionType) and "<locals>" not in x.__qualname__:
        if _is_ours(x.__module__) or x.__module__ in _PURE_MODULES:
            return (x.__module__, x.__qualname__), ()
    elif _is_ours(kind.__module__) and isinstance(x, tuple):
        return "named", (kind, *x)
    elif _is_ours(kind.__module__) and all(map(_keeps_state_in_dict, kind.__mro__)):
        return "instance", (kind, vars(x))
    raise _UnknownError


def fingerprint(*parts: object) -> str | None:
    """For a printer, and a kernel with its variant and target. None if there can be no sure one."""
    try:
        return (installation := _installation()) and installation + repr(_described(parts, 0))
    except (
        _UnknownError,
        OSError,
        ValueError,
    ):  # the package is not a folder, or a closure has an unset variable
        return None
