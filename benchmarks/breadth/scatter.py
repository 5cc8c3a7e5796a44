"""Cases for finding, counting and writing by index."""

from collections.abc import Iterator
from typing import Any

import torch

import tensight as ts
from benchmarks.breadth.case import Case, Draw, Operand, Operation
from tensight.routines.selection import ufunc_at


def _nonzero(d: Draw) -> Case:
    mask = d.operand(d.shape(d.pick(1, 2, 2, 3)), "bool")
    return Case([mask], ts.argwhere, torch.nonzero, "", lambda xp, x: xp.argwhere(x))


def _bincount(d: Draw) -> Case:
    dtype, bins = d.turn((("uint8", 255), ("int64", 10), ("int32", 5000), ("int64", d.elements // 10)))
    labels = Operand((d.elements,), dtype, values=(0, bins))
    return Case([labels], ts.bincount, torch.bincount, f"{bins} bins", lambda xp, x: xp.bincount(x))


def _histogram(d: Draw) -> Case:
    bins = d.pick(16, 256)
    return Case(
        [Operand((d.elements,), "float32")],
        lambda x: ts.histogram(x, bins, (-4, 4))[0],
        lambda x: torch.histc(x, bins, -4, 4).long(),
        f"{bins} bins",
        lambda xp, x: xp.histogram(x, bins, (-4, 4))[0],
        # PyTorch may put a value that is next to an edge in the other bin, and counts in float32.
        compared=lambda counts: torch.as_tensor(float(counts.sum())),
    )


def _add_at(d: Draw) -> Case:
    row = d.turn(((), (3,), (), (64,)))
    count = d.elements // (row[0] if row else 1)
    bins = max(1, d.turn((10, count // 100, count // 4)))

    def ours(sums: Any, labels: Any, values: Any) -> Any:
        ufunc_at("add", sums := ts.copy(sums), labels, values)
        return sums

    def numpy_like(xp: Any, sums: Any, labels: Any, values: Any) -> Any:
        xp.add.at(sums := sums.copy(), labels, values)
        return sums

    operands = [
        Operand((bins, *row), "float32", data_axes=()),
        Operand((count,), "int64", values=(0, bins)),
        Operand((count, *row), "float32", data_axes=(0,)),
    ]
    return Case(operands, ours, lambda sums, *updates: sums.index_add(0, *updates), "", numpy_like, slack=100)


def operations() -> Iterator[Operation]:
    for name, draw in {
        "nonzero": _nonzero,
        "bincount": _bincount,
        "histogram": _histogram,
        "add.at": _add_at,
    }.items():
        yield Operation(name, "scatter", 8, draw)
