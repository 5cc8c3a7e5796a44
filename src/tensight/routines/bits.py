"""Bits packed in bytes, as in binary descriptors and masks."""

from typing import Literal

import numpy as np

from tensight.algorithms.views import with_axis
from tensight.array import Array, asarray
from tensight.array.docstrings import as_in_numpy
from tensight.array.typing import ArrayT, HostData
from tensight.ops.shape.joining import stack
from tensight.ops.shape.padding import pad
from tensight.ops.shape.views import reshape
from tensight.routines.base import arrays, routine
from tensight.routines.shapes import along

BitOrder = Literal["big", "little"]


def _shifts(name: str, order: str) -> range:
    if order not in ("big", "little"):
        raise ValueError(f'{name}: bitorder must be "big" or "little", not {order!r}')
    return range(7, -1, -1) if order == "big" else range(8)


def _padded(array: Array, axis: int, count: int) -> Array:
    return pad(array, [(0, count if n == axis else 0) for n in range(array.ndim)]) if count else array


@as_in_numpy
@routine
def packbits(a: ArrayT | HostData, /, axis: int | None = None, bitorder: BitOrder = "big") -> ArrayT:
    """A byte for each eight elements along an axis, with a bit set for each that is not 0.

    >>> ts.packbits([1, 0, 0, 0, 0, 0, 0, 1, 1])
    array([129, 128], dtype=uint8)
    """
    (given,), restore = arrays("packbits", a)
    if given.dtype.kind not in "biu":
        raise TypeError(f"packbits: takes bools or integers, not {given.dtype}")
    array, axis = with_axis("packbits", given, axis)
    array = _padded(array, axis, -array.shape[axis] % 8)
    first, *others = (
        asarray(along(array, axis, slice(n, None, 8)) != 0, np.uint8) << shift
        for n, shift in enumerate(_shifts("packbits", bitorder))
    )
    return restore(sum(others, first))


@as_in_numpy
@routine
def unpackbits(
    a: ArrayT | HostData, /, axis: int | None = None, count: int | None = None, bitorder: BitOrder = "big"
) -> ArrayT:
    """Each byte's bits, as eight zeros and ones along an axis. `count` cuts that axis, or pads it with zeros.

    >>> ts.unpackbits(np.uint8([129]), count=3)
    array([1, 0, 0], dtype=uint8)
    """
    (given,), restore = arrays("unpackbits", a)
    if given.dtype != np.uint8:
        raise TypeError(f"unpackbits: takes uint8, not {given.dtype}")
    array, axis = with_axis("unpackbits", given, axis)
    length = 8 * array.shape[axis]
    if count is not None and count < -length:
        raise ValueError(f"unpackbits: cannot drop {-count} of {length} bits")
    bits = stack([array >> shift & 1 for shift in _shifts("unpackbits", bitorder)], axis + 1)
    bits = reshape(bits, (*array.shape[:axis], length, *array.shape[axis + 1 :]))
    if count is not None:
        bits = (
            _padded(bits, axis, count - length) if count >= length else along(bits, axis, slice(count)).copy()
        )
    return restore(bits)
