"""Cases for sorting, searching, distinct values and medians."""

from collections.abc import Iterator
from functools import partial

import torch

import tensight as ts
from benchmarks.breadth.case import Case, Draw, Operand, Operation

_DTYPES = ("float32", "float32", "float64", "int32", "int64", "uint8")


def _slices(d: Draw, dtypes: tuple[str, ...]) -> tuple[Operand, int]:
    """An array and an axis: one list, rows as short as a filter's window, or any rows or columns."""
    window = d.pick(3, 9, 25)
    shape, axis = d.turn(
        [(d.shape(1), 0), ((*d.shape(1, d.elements / window), window), 1), (d.shape(2), 1), (d.shape(2), 0)]
    )
    dtype = d.turn(dtypes)
    return d.operand(
        shape, dtype, "normal" if "float" in dtype else (0, 255 if dtype == "uint8" else 10**6)
    ), axis


def _sort(name: str, d: Draw) -> Case:
    x, axis = _slices(d, _DTYPES)
    kind = "stable" if name == "argsort" else None
    return Case(
        [x], lambda x: getattr(ts, name)(x, axis), lambda x: torch.sort(x, dim=axis, stable=True)[name == "argsort"],
        str(axis), lambda xp, x: getattr(xp, name)(x, axis, kind=kind),
    )  # fmt: skip


def _median(d: Draw) -> Case:
    """The length is odd, since PyTorch does not average the two in the middle."""
    x, axis = _slices(d, ("float32", "float32", "float64"))
    x = x._replace(shape=tuple(size | (number == axis) for number, size in enumerate(x.shape)))
    x = x.varying(*(number for number in range(len(x.shape)) if number != axis))
    return Case(
        [x], lambda x: ts.median(x, axis), lambda x: x.median() if x.ndim == 1 else x.median(axis)[0],
        str(axis), lambda xp, x: xp.median(x, axis),
    )  # fmt: skip


def _unique(d: Draw) -> Case:
    x = d.operand(d.shape(1), d.turn(("int32", "int64")), (0, d.between(10, d.elements)))
    return Case(
        [x], lambda x: ts.unique(x, return_counts=True), lambda x: torch.unique(x, return_counts=True),
        "return_counts", lambda xp, x: xp.unique(x, return_counts=True), compared=lambda found: found[1],
    )  # fmt: skip


def _searchsorted(d: Draw) -> Case:
    """Each library sorts the table first, which is small beside the values."""
    table, values = (d.operand(d.shape(1, size), "float32") for size in (d.between(8, 4096), d.elements))
    return Case(
        [table, values], lambda a, v: ts.searchsorted(ts.sort(a), v),
        lambda a, v: torch.searchsorted(a.sort()[0], v.contiguous()), "after sort",
        lambda xp, a, v: xp.searchsorted(xp.sort(a), v),
    )  # fmt: skip


def _take_along_axis(d: Draw) -> Case:
    x, axis = _slices(d, _DTYPES)
    return Case(
        [x, Operand(x.shape, "int64", values=(0, x.shape[axis]))], lambda x, at: ts.take_along_axis(x, at, axis),
        lambda x, at: x.gather(axis, at), str(axis), lambda xp, x, at: xp.take_along_axis(x, at, axis),
    )  # fmt: skip


def _isin(d: Draw) -> Case:
    dtype, values = d.turn(("int32", "int64")), (0, d.between(100, 10**6))
    sizes = d.elements // 4, d.between(2, d.elements / 100)
    operands = [Operand((size,), dtype, values=values) for size in sizes]
    return Case(operands, ts.isin, torch.isin, "", lambda xp, *x: xp.isin(*x))


def operations() -> Iterator[Operation]:
    for name in ("sort", "argsort"):
        yield Operation(name, "sorting", 10, partial(_sort, name))
    yield Operation("median", "sorting", 10, _median)
    yield Operation("unique", "sorting", 5, _unique)
    yield Operation("searchsorted", "sorting", 5, _searchsorted)
    yield Operation("take_along_axis", "sorting", 5, _take_along_axis)
    yield Operation("isin", "sorting", 5, _isin)
