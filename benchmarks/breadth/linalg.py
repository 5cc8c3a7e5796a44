"""Cases for the factorisations and norms of `ts.linalg`. The SVD's and the LU's are in `products`."""

from collections.abc import Iterator
from functools import partial

import torch

import tensight as ts
from benchmarks.breadth.case import Case, Draw, Operation
from benchmarks.breadth.products import _matrices

# The part of each result that has one right value.
_COMPARED = {"eigh": lambda found: found[0], "qr": lambda found: found[1], "slogdet": lambda found: found[1]}


def _of_matrices(name: str, d: Draw) -> Case:
    # Fewer for those that PyTorch takes a matrix at a time.
    share = 3 if name in ("cholesky", "slogdet") else 30 if d.device == "cpu" else 300
    count, order, dtype = _matrices(d, d.elements / share)
    return Case(
        [d.operand((count, order, order), dtype, "definite" if name == "cholesky" else "dominant").varying(0)],
        getattr(ts.linalg, name), getattr(torch.linalg, name),
        compared=_COMPARED.get(name, lambda found: found), slack=50,
    )  # fmt: skip


def _norm(d: Draw) -> Case:
    width, axis = d.turn((3, 128, 2, 1000)), d.turn((1, 1, 0, None))
    return Case(
        [d.operand((max(1, d.elements // width), width), d.turn(("float32", "float64"))).varying(0)],
        partial(ts.linalg.norm, axis=axis), partial(torch.linalg.norm, dim=axis), f"axis={axis}",
        lambda xp, x: xp.linalg.norm(x, axis=axis), slack=100,
    )  # fmt: skip


def operations() -> Iterator[Operation]:
    for name in ("eigh", "eigvalsh", "qr", "cholesky", "slogdet", "pinv", "svdvals"):
        yield Operation(f"linalg.{name}", "linear algebra", 6, partial(_of_matrices, name))
    yield Operation("linalg.norm", "linear algebra", 8, _norm)
