"""Cases for the heavier elementwise functions beyond those in `arrays`, and for `out=`."""

from collections.abc import Iterator
from functools import partial

import torch

import tensight as ts
from benchmarks.breadth.arrays import _any, _elementwise
from benchmarks.breadth.case import FLOATS, Case, Draw, Operation

_WIDE = ("float32", "float64")
_FUNCTIONS = [
    (1, FLOATS, "normal", "arcsinh"),
    (1, _WIDE, "normal", "sinc nan_to_num"),
    (1, FLOATS, (1, 7), "arccosh"),
    (1, FLOATS, (-0.9, 0.9), "arctanh"),
    (2, _WIDE, "normal", "logaddexp isclose fmax nextafter"),
    (2, _WIDE, (1, 7), "fmod"),
]


def _add_into(d: Draw) -> Case:
    x = _any(d, FLOATS)
    return Case(
        [x, d.operand(x.shape, x.dtype), d.operand(x.shape, x.dtype)],
        lambda a, b, out: ts.add(a, b, out=out),
        lambda a, b, out: torch.add(a, b, out=out),
        numpy_like=lambda xp, a, b, out: xp.add(a, b, out=out),
    )


def _add_in_place(d: Draw) -> Case:
    """It adds zeros, so that every call leaves the same result."""
    x = _any(d, FLOATS)
    zeros = d.operand(x.shape, x.dtype, (0, 0))
    return Case(
        [x, zeros],
        lambda a, b: ts.add(a, b, out=a),
        torch.Tensor.add_,
        numpy_like=lambda xp, a, b: xp.add(a, b, out=a),
    )


def operations() -> Iterator[Operation]:
    for inputs, dtypes, values, names in _FUNCTIONS:
        for name in names.split():
            yield Operation(name, "elementwise", 2, partial(_elementwise, name, inputs, dtypes, values))
    yield Operation("add(out=)", "elementwise", 2, _add_into)
    yield Operation("add in place", "elementwise", 4, _add_in_place)
