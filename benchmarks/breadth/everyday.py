"""Cases for NumPy's functions that are composed of other operations."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import tensight as ts
from benchmarks.breadth.case import Case, Draw, Operand, Operation

Call = Callable[..., Any]
_FLOATS = ("float32", "float32", "float64")


def _vecdot(xp: Any, x: Any, axis: int) -> Any:
    """CuPy has none."""
    return xp.vecdot(x, x, axis=axis) if hasattr(xp, "vecdot") else (x * x).sum(axis)


# For a function of a matrix and an axis: the call with NumPy's names, and PyTorch's.
_ALONG: dict[str, tuple[Call | None, Call]] = {
    "std": (None, lambda x, axis: x.std(axis, correction=0)),
    "var": (None, lambda x, axis: x.var(axis, correction=0)),
    "nanmean": (None, torch.nanmean),
    "nansum": (None, torch.nansum),
    "prod": (None, torch.prod),
    "cumprod": (None, torch.cumprod),
    "count_nonzero": (None, torch.count_nonzero),
    "ptp": (None, lambda x, axis: x.amax(axis) - x.amin(axis)),
    "quantile": (lambda xp, x, axis: xp.quantile(x, 0.9, axis), lambda x, axis: torch.quantile(x, 0.9, axis)),
    "diff": (lambda xp, x, axis: xp.diff(x, 1, axis), lambda x, axis: torch.diff(x, 1, axis)),
    "gradient": (lambda xp, x, axis: xp.gradient(x, axis=axis), lambda x, axis: torch.gradient(x, dim=axis)[0]),
    "trapezoid": (lambda xp, x, axis: xp.trapezoid(x, axis=axis), lambda x, axis: torch.trapezoid(x, dim=axis)),
    "roll": (lambda xp, x, axis: xp.roll(x, 3, axis), lambda x, axis: torch.roll(x, 3, axis)),
    "repeat": (lambda xp, x, axis: xp.repeat(x, 2, axis), lambda x, axis: x.repeat_interleave(2, axis)),
    "tile": (lambda xp, x, axis: xp.tile(x, (2 - axis, 1 + axis)), lambda x, axis: x.tile((2 - axis, 1 + axis))),
    "tril": (None, torch.tril),
    "vecdot": (_vecdot, lambda x, axis: torch.linalg.vecdot(x, x, dim=axis)),
    "round": (lambda xp, x, _: xp.round(x), lambda x, _: x.round()),
}  # fmt: skip
# The same for a function of points in space.
_ON_POINTS: dict[str, tuple[Call, Call]] = {
    "cross": (lambda xp, a, b: xp.cross(a, b), torch.linalg.cross),
    "cov": (
        lambda xp, a, _: xp.cov(a.T, dtype=str(a.dtype).removeprefix("torch.")),
        lambda a, _: torch.cov(a.T),
    ),
    "dot": (lambda xp, a, b: xp.dot(a.T, b), lambda a, b: a.T @ b),
    "outer": (lambda xp, a, b: xp.outer(a[:, 0], b[0]), lambda a, b: torch.outer(a[:, 0], b[0])),
    "hstack": (lambda xp, a, b: xp.hstack([a, b]), lambda a, b: torch.hstack([a, b])),
}


def _along(name: str, d: Draw) -> Case:
    ours, theirs = _ALONG[name]
    call = ours or (lambda xp, x, axis: getattr(xp, name)(x, axis))
    # PyTorch's quantile refuses more than 2**24 elements.
    shape, axis = d.shape(2, min(d.elements, 1e7) if name == "quantile" else None, least=4), d.turn((0, 1))
    x = d.operand(shape, d.turn(_FLOATS), (0.99, 1.01) if "prod" in name else "normal")
    return Case(
        [x],
        lambda x: call(ts, x, axis),
        lambda x: theirs(x, axis),
        str(axis),
        lambda xp, x: call(xp, x, axis),
        slack=20,
    )


def _on_points(name: str, d: Draw) -> Case:
    (call, theirs), points = _ON_POINTS[name], Operand((d.elements // 3, 3), d.turn(_FLOATS)).varying(0)
    return Case([points, points], partial(call, ts), theirs, "", call, slack=20)


def operations() -> Iterator[Operation]:
    yield from (
        Operation(name, "everyday", 5 if name == "std" else 2, partial(_along, name)) for name in _ALONG
    )
    yield from (Operation(name, "everyday", 2, partial(_on_points, name)) for name in _ON_POINTS)
