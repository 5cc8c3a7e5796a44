"""Checking the caller's matches, and bringing them to the form that a search takes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensight.array import operands
from tensight.array.interop.kinds import default_device
from tensight.geometry.models import GeometricModel
from tensight.geometry.points import WORLD_POINT, PointKind

_HOST_TYPES = np.ndarray, list, tuple


def is_host_data(x: object) -> bool:
    """A masked array is not, so that it is left for `operands` to refuse."""
    return isinstance(x, _HOST_TYPES) and not hasattr(x, "mask")


def narrowed(x: Any) -> Any:
    """Host data converted to 32 bits, which every device has."""
    if not is_host_data(x):
        return x
    x = np.asarray(x)
    if x.dtype == np.float64:
        with np.errstate(over="ignore"):
            return x.astype(np.float32)
    return x.clip(-(2**31), 2**31 - 1).astype(np.int32) if x.dtype == np.int64 else x


def as_world_points(points: Any) -> Any:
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


def _check_shapes(operation: str, model: GeometricModel, first: Any, second: Any, ndim: int) -> None:
    shape0, shape1 = tuple(getattr(first, "shape", ())), tuple(getattr(second, "shape", ()))
    width0, width1 = model.kinds[0].axes, model.kinds[1].axes
    if len(shape0) == ndim and shape0[-1] == width0 and shape1 == (*shape0[:-1], width1):
        return
    leading = "n" if ndim == 2 else "pairs, capacity"
    if width0 == width1:
        raise ValueError(
            f"{operation}: points0 and points1 must both be ({leading}, {width0}), not {shape0} and {shape1}"
        )
    raise ValueError(  # the caller gives the pixels first, and a model takes them second
        f"{operation}: points2d and points3d must be ({leading}, 2) and ({leading}, 3), not {shape1} and {shape0}"
    )


def _from_host(points: Any, kind: PointKind, keeps_double: bool) -> Any:
    if points.dtype.kind not in "iuf":
        return points  # for `operands` to refuse
    if kind is WORLD_POINT:
        points = points if points.dtype == np.float32 else np.asarray(points, np.float64)
        return points if keeps_double else as_world_points(points)
    if points.dtype == np.float32:
        return points
    with np.errstate(over="ignore"):
        return points.astype(np.float32)


def as_matches(
    operation: str, model: GeometricModel, points0: Any, points1: Any, *counts: Any, is_padded: bool = False
) -> Matches:
    """One pair's host data stays in NumPy, to be uploaded in one piece."""
    on_host = is_host_data(points0), is_host_data(points1)
    sides = [np.asarray(points0) if on_host[0] else points0, np.asarray(points1) if on_host[1] else points1]
    _check_shapes(operation, model, sides[0], sides[1], 2 + is_padded)
    is_host, is_double = all(on_host) and all(map(is_host_data, counts)), False
    if any(on_host):
        # A batch's 3D points are split much sooner by a device, if it has float64.
        keeps_double = is_host and is_padded and default_device().supports(np.dtype(np.float64))
        for n, kind in enumerate(model.kinds):
            if on_host[n]:
                is_double |= kind is WORLD_POINT and sides[n].dtype == np.float64
                sides[n] = _from_host(sides[n], kind, keeps_double)
        if is_host and not is_padded and sides[0].dtype == sides[1].dtype == np.float32:
            return Matches(sides, np.asarray, True, is_double)
    arrays, restore = operands(operation, *sides, *map(narrowed, counts))
    for n, kind in enumerate(model.kinds):
        if kind is WORLD_POINT and arrays[n].shape[-1] == 3:
            is_double |= arrays[n].dtype == np.float64
            arrays[n] = as_world_points(arrays[n])
    return Matches(arrays, restore, is_host and is_padded, is_double)
