"""A call's sizes as symbols, and the printed function that checks another call's sizes against them."""

import struct
from collections.abc import Callable, Iterator
from typing import Any

from tensight.array.core import Array
from tensight.array.guards import Signature
from tensight.array.trees import tree_map
from tensight.symbolic import Code, Miss, Printer, SizeTrace, input_size

Place = tuple[int, int | None]
"""Where a number is in a key: the item, and the axis if that is a shape or strides."""

# A trace serves sizes up to so many times its own, or up to `_SMALL`. With that bound, the many checks against
# 2^31 and the like hold without a guard.
_GROWTH, _SMALL = 8, 256
_bits = struct.Struct("d").pack


def numbers_in(key: tuple[Any, ...]) -> Iterator[tuple[Place, int]]:
    for item in range(1, 1 + key[0].size_count):
        if type(key[item]) is int:
            yield (item, None), key[item]
        else:
            yield from (((item, axis), number) for axis, number in enumerate(key[item] or ()))


class SymbolicCall:
    """Only the numbers at the `varying` places become symbols, and equal ones share a symbol. 0 and 1 stay as they are.

    The printed function first checks that a key has that same pattern, and then the guards of the trace.
    """

    def __init__(self, key: tuple[Any, ...], varying: Callable[[Place], bool]) -> None:
        self.trace, self._key, self._is_varying = SizeTrace(), key, varying
        self._signature: Signature = key[0]
        self._symbols: dict[int, Any] = {}
        self._definitions: list[str] = []
        self._pattern: dict[int, Any] = {}
        """What each of the key's items that holds sizes must equal."""

    def _symbol(self, place: Place, value: int, unit: int = 1) -> Any:
        """The key holds `value * unit`."""
        if abs(value) < 2 or not self._is_varying(place):
            return value
        if abs(value) not in self._symbols:
            (item, axis), name, scale = place, f"s{len(self._symbols)}", unit if value > 0 else -unit
            source = f"key[{item}]" + (f"[{axis}]" if axis is not None else "")
            self._definitions.append(f"{name} = {source}" + (f" // {scale}" if scale != 1 else ""))
            most = max(_GROWTH * abs(value), _SMALL)
            self._symbols[abs(value)] = input_size(self.trace, name, abs(value), 2, most)
        return self._symbols[abs(value)] if value > 0 else -self._symbols[abs(value)]

    def _strides(self, item: int, array: Array, shape: tuple[Any, ...], unit: int) -> tuple[Any, ...]:
        """A stride that spans the axes inside it is their product, rather than a symbol of its own."""
        strides: list[Any] = list(array.strides)
        products: dict[int, Any] = {1: 1}
        for axis in sorted(range(array.ndim), key=lambda axis: (abs(strides[axis]), array.shape[axis] > 1)):
            value = array.strides[axis]
            sign = -1 if value < 0 else 1
            is_own = abs(value) not in products
            step = sign * self._symbol((item, axis), value, unit) if is_own else products[abs(value)]
            strides[axis] = sign * step
            if value:
                products[abs(value) * array.shape[axis]] = step * shape[axis]
        return tuple(strides)

    def arrays(self, given: list[Array]) -> list[Array]:
        found = []
        for number, (array, in_bytes) in enumerate(zip(given, self._signature.strides_in_bytes, strict=True)):
            item, unit = 1 + 2 * number, array.dtype.itemsize if in_bytes else 1
            shape = tuple(self._symbol((item, axis), size) for axis, size in enumerate(array.shape))
            strides = self._strides(item + 1, array, shape, unit)
            self._pattern[item] = shape
            if self._key[item + 1] is not None:
                self._pattern[item + 1] = tuple(stride * unit for stride in strides)
            found.append(Array(array.buffer, array.dtype, shape, strides, array.offset, array.read_only))
        return found

    def integers(self, arguments: Any) -> Any:
        """The arguments with symbols for their ints."""
        items = iter(range(1 + 2 * len(self._signature.strides_in_bytes), 1 + self._signature.size_count))

        def symbol(value: int) -> Any:
            item = next(items)
            self._pattern[item] = self._symbol((item, None), value)
            return self._pattern[item]

        return tree_map(symbol, lambda x: type(x) is int, arguments)

    def printer(self, handles: list[Code], pinned_floats: dict[int, Any]) -> Printer:
        """Ends the trace, and starts a function of `key` and `handles` with all its guards.

        `handles` are the names to unpack those into, and `pinned_floats` the values that some of them must have.
        """
        printer = Printer(self.trace)
        for definition in self._definitions:
            printer.line(definition)
        for item, pattern in self._pattern.items():
            printer.line(f"if key[{item}] != {{}}: return {{}}", pattern, Miss(("layout", item)))
        printer.guards()
        printer.line("{} = handles", handles)
        for number, value in pinned_floats.items():
            bits = printer.assigned("{}({})", _bits, handles[number])
            printer.line(f"if {{0}} != {{1}}: return Miss(({number}, {{0}}))", bits, _bits(value))
        return printer
