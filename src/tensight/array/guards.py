"""Guards: reading from a call's arguments the key of its plan, and its arrays' handles (their addresses).

This is most of what a small call costs, so it runs as straight-line Python, written for each combination of types.
"""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from tensight.array.recording import host_device
from tensight.array.scalars import FLOAT_TYPES
from tensight.backends import Device
from tensight.backends.precision import is_fast

Found = tuple[Any, list[Any]] | None
Read = Callable[[tuple[Any, ...], dict[str, Any]], Found]

_MOST_UNROLLED = 16  # items of a tuple or a list
_MOST_SIGNATURES = 16


class Guard(NamedTuple):
    """Python source that reads a value of some type. `{x}` is the value, and `{x}_a` and the like are free names."""

    key: str
    """All that a plan depends on, but for an array's shape and strides."""
    handle: str = ""
    first: str = ""
    """Statements that come before. They may `return None`, for a value whose call cannot be cached."""
    using: Any = None
    """What `{x}_using` stands for."""
    strides: str = ""
    """An array's strides, or "None" if it is always contiguous. Its shape is `{x}.shape`."""
    strides_in_bytes: bool = False
    once: str = ""
    """A statement like `first`, which a call needs for only one value of the type."""


_BY_VALUE = Guard("{x}")
REFUSED = Guard("None", first="return None")
"""The guard of a type whose calls are never cached."""
ARRAY_GUARD = Guard(
    "{x}.dtype, {x}_r, id({x}_b.device)",
    "{x}_h",
    "{x}_b = {x}.buffer\n"
    "{x}_r, {x}_h = {x}.offset, {x}_b.handle or {x}.handle\n"
    "if {x}_r: {x}_h = {x}.handle + -({x}_r := {x}.remainder) * {x}.dtype.itemsize",
    strides="{x}.strides",
)
"""The guard of an `Array`."""


class Signature:
    """The first item of a key, which stands for the arguments' types and says what the other items are.

    Next come the key's `size_count` sizes: the shape and the strides of each array, and then each int.
    """

    __slots__ = ("family", "has_long_sequence", "size_count", "strides_in_bytes")
    family: Callable[[Any], Hashable]
    """From a key, all but its sizes."""
    has_long_sequence: bool
    """The sizes within one are not among the `size_count`."""
    size_count: int
    strides_in_bytes: list[bool]
    """For each array."""


class LongSequence:
    """Stands for the type of a tuple or a list that has too many items for a line each."""


def item_by_item(guard_of: Callable[[type], Guard], longest: float = math.inf) -> Guard:
    """The guard of a `LongSequence`, which loops over its items. It refuses one with more than `longest`."""
    reader = Reader(guard_of)

    def read(items: Any) -> Found:
        keys, handles = [], []
        for item in items:
            if len(items) > longest or (found := reader.read((item,), {})) is None:
                return None
            keys.append(found[0])
            handles += found[1]
        return tuple(keys), handles

    return Guard("{x}[0]", "*{x}[1]", "if not ({x} := {x}_using({x})): return None", read)


def plain_guard(cls: type) -> Guard | None:
    """For the types of options. Floats go by their bits, as 0.0 equals -0.0 and NaN is unequal to itself."""
    if cls in (int, bool, str, type(None), type) or issubclass(cls, np.dtype):
        return _BY_VALUE
    if issubclass(cls, np.generic):
        return Guard("{x}.tobytes()")
    if issubclass(cls, Device):
        return Guard("id({x})")
    return Guard("{x}.hex()") if cls is float else None


def _signature(x: Any) -> Any:
    """A leaf's type; or a branch's type, its keys and its items' signatures, which a long sequence goes without."""
    if isinstance(x, dict):
        return type(x), tuple(x), tuple(map(_signature, x.values()))
    if isinstance(x, tuple | list):
        return type(x), None, tuple(map(_signature, x)) if len(x) <= _MOST_UNROLLED else None
    return type(x)


class _ReaderSource:
    """The text of a function that reads arguments of one signature, and passes any others to `otherwise`.

    No text of the caller's goes into it.
    """

    def __init__(self, guard_of: Callable[[type], Guard]) -> None:
        self._guard_of = guard_of
        self.names: dict[str, Any] = {"host_device": host_device.get, "is_fast": is_fast.get}
        self.checks: list[str] = []
        self.first: list[str] = []
        self._said: set[str] = set()
        self.layouts: list[tuple[str, Guard]] = []
        self.integers: list[str] = []
        self.has_long_sequence = False
        self.keys: list[str] = []
        self.handles: list[str] = []
        self.floats: list[str] = []

    def _pass_on_if(self, condition: str) -> None:
        self.checks.append(f"if {condition}: return otherwise(args, options)")

    def _leaf(self, x: str, guard: Guard) -> None:
        self.names[f"{x}_using"] = guard.using
        self.first += [guard.once.format(x=x)] * (bool(guard.once) and guard.once not in self._said)
        self._said.add(guard.once)
        self.first += guard.first.format(x=x).splitlines()
        self.layouts += [(x, guard)] * bool(guard.strides)
        self.keys.append(guard.key.format(x=x))
        self.handles += filter(None, [guard.handle.format(x=x)])

    def value(self, x: str, signature: Any, takes_floats: bool) -> None:
        is_branch = type(signature) is tuple
        self.names[f"{x}_type"] = signature[0] if is_branch else signature
        self._pass_on_if(f"type({x}) is not {x}_type")
        if takes_floats and signature in FLOAT_TYPES:
            self.floats.append(x)
        elif signature is int:
            self.integers.append(x)
        elif not is_branch:
            self._leaf(x, self._guard_of(signature))
        elif signature[2] is not None:
            self.items(x, signature[1], signature[2], False)
        else:
            self._pass_on_if(f"len({x}) <= {_MOST_UNROLLED}")
            self._leaf(x, self._guard_of(LongSequence))
            self.has_long_sequence = True

    def items(
        self, x: str, keys: tuple[Any, ...] | None, signatures: tuple[Any, ...], takes_floats: bool
    ) -> None:
        if not signatures:
            return self._pass_on_if(x)
        self.names[f"{x}_keys"] = keys
        self._pass_on_if(f"len({x}) != {len(signatures)}" if keys is None else f"tuple({x}) != {x}_keys")
        names = [f"{x}_{number}" for number in range(len(signatures))]
        self.checks.append(f"{', '.join(names)}, = {x}{'' if keys is None else '.values()'}")
        for name, signature in zip(names, signatures, strict=True):
            self.value(name, signature, takes_floats)
        return None


@functools.lru_cache(1024)
def _generated(
    guard_of: Callable[[type], Guard], takes_floats: bool, args: Any, options: Any
) -> Callable[[Read], Read]:
    """Generates the reader of a signature. The result takes the reader to fall back on."""
    source = _ReaderSource(guard_of)
    source.items("args", None, args, takes_floats)
    source.items("options", options[1], options[2], takes_floats)
    layouts = [text.format(x=x) for x, guard in source.layouts for text in ("{x}.shape", guard.strides)]
    source.names["signature"] = signature = Signature()
    signature.size_count, signature.has_long_sequence = (
        len(layouts + source.integers),
        source.has_long_sequence,
    )
    signature.strides_in_bytes = [guard.strides_in_bytes for _, guard in source.layouts]
    ranks = "".join(f"len(key[{item}]), " for item in range(1, len(layouts), 2))
    signature.family = eval(f"lambda key: (key[0], {ranks}key[{1 + signature.size_count}:])")
    key = ", ".join(["signature", *layouts, *source.integers, *source.keys, "is_fast()"])
    key = key.replace(", host_device()", "", max(key.count(", host_device()") - 1, 0))  # once is enough
    result = f"return ({key},), [{', '.join(source.handles + source.floats)}]"
    body = "".join(f"  {line}\n" for line in (*source.checks, *source.first, result))
    exec(f"def before(otherwise):\n def read(args, options):\n{body} return read", source.names)
    before: Callable[[Read], Read] = source.names["before"]
    return before


class Reader:
    """`read(args, options)` gives a call's key and handles, or None if a `Guard` refuses one of its values.

    With `takes_floats`, arguments that are floats are not in the key, but follow the handles.
    """

    def __init__(self, guard_of: Callable[[type], Guard], takes_floats: bool = False) -> None:
        self._guard_of, self._takes_floats, self._known = guard_of, takes_floats, 0
        self.read: Read = self._learn

    def _learn(self, args: tuple[Any, ...], options: dict[str, Any]) -> Found:
        """Put a reader for these arguments at the front of the chain. A chain that grows too long starts afresh."""
        before = _generated(
            self._guard_of, self._takes_floats, tuple(map(_signature, args)), _signature(options)
        )
        self._known += 1
        self.read = read = before(self.read if self._known % _MOST_SIGNATURES else self._learn)
        return read(args, options)
