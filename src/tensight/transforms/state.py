"""The Python state that a traced function reads, so that a change to it is seen.

That is what its own code names: its globals and closure variables, the attributes of those and of its arguments, and
the same for the functions and methods that it names, unless they are another installed library's. Anything deeper is
read once.
"""

import dis
import functools
import inspect
import sys
import sysconfig
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from tensight.array import Array

_MISSING = object()
_PLAIN = (int, float, complex, str, bytes, bool, type(None), np.generic)
_INSTALLED = ("<frozen", *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))


class Watched(NamedTuple):
    read: Callable[[], Any]
    value: Any


def _is_equal(a: Any, b: Any) -> bool:
    """Numbers and strings count by value, so that computing one again is no change. Anything else, by identity."""
    if type(a) is int and type(b) is int:
        return a == b
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and all(map(_is_equal, a, b))
    return a is b or (type(a) is type(b) and isinstance(a, _PLAIN) and repr(a) == repr(b))


def is_unchanged(state: Iterable[tuple[Callable[[], Any], Any]]) -> bool:
    for read, value in state:  # noqa: SIM110 (a generator would double the cost of this, at every call)
        if (now := read()) is not value and not _is_equal(now, value):
            return False
    return True


@functools.lru_cache(1024)
def _names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals and the attributes that a function loads, its inner functions included."""
    loads = [(op.opname, op.argval) for op in dis.get_instructions(code)]
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    own = (
        frozenset(name for op, name in loads if op in kinds)
        for kinds in (("LOAD_GLOBAL", "LOAD_NAME"), ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"))
    )
    names, attributes = (mine.union(*(theirs[n] for theirs in inner)) for n, mine in enumerate(own))
    return names, attributes


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has not been assigned yet
        return _MISSING


def _is_ours(value: Any) -> bool:
    """The library's own objects do not change, and a compiled function watches for itself when it is called."""
    module = value.__globals__.get("__name__") if isinstance(value, FunctionType) else type(value).__module__
    return str(module).startswith("tensight.")


def _is_followed(function: FunctionType, module: dict[str, Any] | None) -> bool:
    """Whether a function that code in `module` names is the user's: of the same package, or not of an installed one."""
    own, other = (
        str(names.get("__name__")).partition(".")[0] for names in (function.__globals__, module or {})
    )
    return module is None or own == other or not function.__code__.co_filename.startswith(_INSTALLED)


def _is_torch_module(value: Any) -> bool:
    """Their parameters are watched however deep they are, since a replaced one would silently get no gradient."""
    return isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))


def _is_stored(owner: Any, name: str) -> bool:
    """Whether an object keeps an attribute: as its own, as a PyTorch module does, or as an item that reads as one."""
    own = {} if isinstance(owner, type) else getattr(owner, "__dict__", {})
    if not hasattr(type(owner), "__getattr__"):
        return name in own
    tables = own, own.get("_parameters"), own.get("_buffers"), own.get("_modules"), owner
    return any(isinstance(table, dict) and name in table for table in tables)


class State:
    def __init__(self, function: Any, arguments: Iterable[Any]) -> None:
        self.watched: list[Watched] = []
        self.names: set[str] = set()
        """The globals and built-ins that the code loads."""
        self._attributes: set[str] = set()
        self._objects: dict[int, Any] = {}
        self._seen: set[Any] = set()
        self._add_callable(function)
        for argument in arguments:
            self._add(argument, None)
        count = -1
        while count != len(self._seen):  # a method that is found may name more attributes
            count = len(self._seen)
            for owner in list(self._objects.values()):
                for name in sorted(self._attributes):
                    self._add_attribute(owner, name)

    def _watch(self, place: Any, read: Callable[[], Any]) -> Any:
        """The value now, or `_MISSING` if the place is watched already."""
        if place in self._seen:
            return _MISSING
        self._seen.add(place)
        self.watched.append(Watched(read, value := read()))
        return value

    def _add_callable(self, function: Any) -> None:
        if _is_ours(function):
            return
        if isinstance(function, functools.partial):
            self._add_callable(function.func)
            for argument in (*function.args, *function.keywords.values()):
                self._add(argument, None)
        elif isinstance(function, MethodType):
            self._add_callable(function.__func__)
            self._add(function.__self__, None)
        elif isinstance(function, FunctionType):
            self._add_function(function)
        elif callable(function):
            self._objects[id(function)] = function
            self._attributes.add("__call__")

    def _add_function(self, function: FunctionType) -> None:
        if function in self._seen or _is_ours(function):
            return
        self._seen.add(function)
        (names, attributes), module = _names(function.__code__), function.__globals__
        self.names |= names
        self._attributes |= attributes
        for name in sorted(names & module.keys()):
            self._add(self._watch((id(module), name), functools.partial(module.get, name, _MISSING)), module)
        for cell in function.__closure__ or ():
            self._add(self._watch(id(cell), functools.partial(_contents, cell)), module)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._add(default, module)
        if "__wrapped__" in vars(function):  # it has a decorator
            self._add_callable(vars(function)["__wrapped__"])

    def _add(self, value: Any, module: dict[str, Any] | None) -> None:
        """`module` holds the globals of the code that names the value, if code does."""
        if isinstance(value, FunctionType):
            if _is_followed(value, module):
                self._add_function(value)
        elif isinstance(value, MethodType | functools.partial):
            self._add_callable(value)
        elif not (value is _MISSING or isinstance(value, (*_PLAIN, Array, np.ndarray)) or _is_ours(value)):
            self._objects[id(value)] = value
            if _is_torch_module(value) and hasattr(type(value), "__getitem__"):  # such as a `ModuleList`
                self._attributes |= {*value._modules, *value._parameters}
            self._attributes |= {"__call__"} if callable(value) and not isinstance(value, type) else set()

    def _add_attribute(self, owner: Any, name: str) -> None:
        # Only stored values are read: a property or a `__getattr__` could do anything.
        found = inspect.getattr_static(owner, name, _MISSING)
        if isinstance(owner, ModuleType) and isinstance(found, FunctionType):
            self._add(found, {})
        if isinstance(owner, ModuleType) and not isinstance(found, (*_PLAIN, tuple, Array, np.ndarray)):
            return
        if _is_stored(owner, name) or inspect.ismemberdescriptor(found):
            value = self._watch((id(owner), name), functools.partial(getattr, owner, name, _MISSING))
            if isinstance(value, FunctionType | MethodType | functools.partial):
                self._add_callable(value)
            elif _is_torch_module(value):
                self._add(value, None)
            return
        if isinstance(found, property | functools.cached_property):
            self._add_callable(found.fget if isinstance(found, property) else found.func)
        elif isinstance(found, staticmethod | classmethod):
            self._add_callable(found.__func__)
        elif isinstance(found, FunctionType):
            self._add_function(found)
            for base in type(owner).__mro__[1:]:  # which `super()` may reach
                if isinstance(inherited := vars(base).get(name), FunctionType):
                    self._add(inherited, found.__globals__)
        elif found is not _MISSING and not hasattr(type(found), "__get__"):  # a class's attribute
            self._watch((id(owner), name), functools.partial(getattr, owner, name, _MISSING))
