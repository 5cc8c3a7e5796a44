"""Checking the caller's matches, and bringing them to the form that a search takes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensight.array import operands
from tensight.geometry.models import GeometricModel
from tensight.geometry.points import WORLD_POINT


def is_host_data(x: object) -> bool:
    """A masked array is not, so that it is left for `operands` to refuse."""
    return isinstance(x, np.ndarray | list | tuple) and not hasattr(x, "mask")


def narrowed(x: Any) -> Any:
    """Host data converted to 32 bits, which every device has."""
    if not is_host_data(x):
        return x
    x = np.asarray(x)
    if x.dtype == np.float64:
        with np.errstate(over="ignore"):
            return x.astype(np.float32)
    return x.clip(-(2**31), 2**31 - 1).astype(np.int32) if x.dtype == np.int64 else x


def _split(points: Any) -> Any:
    """NumPy's or our (..., 3) points as the (..., 6) floats of a `WorldPoint`."""
    xp = points.__array_namespace__()
    with np.errstate(over="ignore", invalid="ignore"):
        high = points.astype(np.float32)
        low = (points - high).astype(np.float32) if points.dtype == np.float64 else xp.zeros_like(high)
    return xp.concat([high, low], axis=-1)


class Matches(NamedTuple):
    """Both sides' points, and perhaps their counts: all NumPy's, or all `Array`s on one device."""

    arrays: Sequence[Any]
    restore: Callable[[Any], Any]
    """Makes a result the caller's kind of array."""
    is_host: bool
    """Whether the caller gave only host data."""
    is_double: bool
    """Whether 3D points came in float64."""


def _check_shapes(operation: str, names: str, leading: str, widths: list[int], shapes: list[Any]) -> None:
    ndim = leading.count(",") + 2
    if shapes[0][:-1] == shapes[1][:-1] and [(len(s), *s[-1:]) for s in shapes] == [
        (ndim, w) for w in widths
    ]:
        return
    if widths[0] == widths[1]:
        wanted = f"both be ({leading}, {widths[0]})"
    else:  # the caller gives the pixels first, and a model takes them second
        wanted, shapes = f"be ({leading}, 2) and ({leading}, 3)", shapes[::-1]
    raise ValueError(f"{operation}: {names} must {wanted}, not {shapes[0]} and {shapes[1]}")


def as_matches(
    operation: str, model: GeometricModel, points0: Any, points1: Any, *counts: Any, is_padded: bool = False
) -> Matches:
    """One pair's host data stays in NumPy, to be uploaded in one piece."""
    widths = [3 if kind is WORLD_POINT else 2 for kind in model.kinds]
    sides = [np.asarray(x) if is_host_data(x) else x for x in (points0, points1)]
    names = "points0 and points1" if widths[0] == widths[1] else "points2d and points3d"
    shapes = [tuple(getattr(x, "shape", ())) for x in sides]
    _check_shapes(operation, names, "pairs, capacity" if is_padded else "n", widths, shapes)
    is_double, on_host = False, [is_host_data(x) and x.dtype.kind in "iuf" for x in sides]
    for n, x in enumerate(sides):
        if on_host[n] and widths[n] == 3:
            is_double |= x.dtype == np.float64
            sides[n] = _split(np.asarray(x, np.float64))
        elif on_host[n] and x.dtype != np.float32:
            with np.errstate(over="ignore"):
                sides[n] = x.astype(np.float32)
    if all(on_host) and not is_padded:
        return Matches(sides, np.asarray, True, is_double)
    arrays, restore = operands(operation, *sides, *map(narrowed, counts))
    for n in range(2):
        if widths[n] == 3 and not on_host[n]:
            is_double |= arrays[n].dtype == np.float64
            arrays[n] = _split(arrays[n])
    return Matches(arrays, restore, all(on_host) and all(map(is_host_data, counts)), is_double)
