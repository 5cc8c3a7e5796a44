"""Kernel arguments laid out in 8-byte slots, as the CPU and CUDA both take them."""

import struct
from array import array
from collections.abc import Iterable
from typing import Any

from tensight import symbolic
from tensight.backends.device import BufferRange, HandleWord

Address = tuple[int, int, int]
"""(slot, handle index, offset): each run sets the slot to that handle plus the offset.

A plain tuple unpacks faster than a named one.
"""


def number_bits(number: int | float) -> int:
    """An integer as it is, or a float32's bits as a signed integer."""
    return number if isinstance(number, int) else int(struct.unpack("i", struct.pack("f", number))[0])


def symbolic_slots(args: Iterable[Any], handles: list[symbolic.Code]) -> list[Any]:
    """What `append_slots` and then a run would put in each slot."""

    def slot(arg: Any) -> Any:
        if isinstance(arg, BufferRange):
            is_first = type(arg.first) is int and not arg.first
            return (
                handles[arg.memory] if is_first else symbolic.Code("{} + {}", handles[arg.memory], arg.first)
            )
        if type(arg) is HandleWord:
            return handles[arg.number]
        return symbolic.computed(number_bits, arg) if isinstance(arg, float) else arg

    return list(map(slot, args))


def append_slots(table: "array[int]", args: Iterable[Any]) -> list[Address]:
    """Append the arguments, and return the slots that are left to fill at each run."""
    addresses = []
    for arg in args:
        if isinstance(arg, BufferRange):
            addresses.append((len(table), arg.memory, arg.first))
        elif type(arg) is HandleWord:
            addresses.append((len(table), arg.number, 0))
        table.append(0 if isinstance(arg, BufferRange | HandleWord) else number_bits(arg))
    return addresses
