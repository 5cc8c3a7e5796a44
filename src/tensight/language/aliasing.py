"""Which arguments a kernel must get copies of. The printers promise compilers that no two arrays share memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tensight.array import Array
from tensight.array.recording import recording
from tensight.array.writing import may_overlap


def _stand_in(x: Array, start: int, origin: Any) -> Any:
    """A NumPy array of the same layout, `start` bytes from `origin`. It has no memory, and must not be read."""
    first = as_strided(origin, (2,), (start,))[1:]
    return as_strided(first, (*x.shape, x.dtype.itemsize), (*x.layout.strides, 1))


def _surely_overlap(a: Array, b: Array) -> bool:
    """Whether two arrays have an element in common. That is unknown for two arguments of a compiled function."""
    if a.buffer is b.buffer:
        distance = b.offset * b.dtype.itemsize - a.offset * a.dtype.itemsize
    elif a.device.addressed and a.buffer.handle is not None and b.buffer.handle is not None:
        distance = b.handle - a.handle
    else:
        return False
    origin = np.empty(1, np.uint8)
    return bool(np.shares_memory(_stand_in(a, 0, origin), _stand_in(b, int(distance), origin)))


def needs_copy(kernel: str, names: Sequence[str], arguments: Sequence[Any], outputs: int) -> tuple[bool, ...]:
    """For each argument, whether it may overlap an output that is written in place."""
    written: dict[str, Array] = {}
    in_place, copied = list[Array](), list[bool]()
    for number, (name, x) in enumerate(zip(names, arguments, strict=True)):
        is_copied = type(x) is Array and any(may_overlap(x, output) for output in in_place)
        if type(x) is Array and number < outputs:
            for other, output in written.items():
                if may_overlap(x, output) and _surely_overlap(x, output):
                    raise ValueError(f"{kernel}: the outputs {other} and {name} overlap")
            written[name] = x
            # A node of a graph writes one array in place.
            is_copied = is_copied or (bool(in_place) and recording.get() is not None)
            in_place += [] if is_copied else [x]
        copied.append(is_copied)
    return tuple(copied)
