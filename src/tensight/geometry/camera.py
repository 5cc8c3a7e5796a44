"""`Camera`: COLMAP's camera models, with projection and its inverse as array operations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensight import kernel as k
from tensight.array import Array, asarray, from_host, operands
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.geometry.lens import Lens, projected, unprojected
from tensight.geometry.operands import is_host_data

PARAMETERS = {
    "SIMPLE_PINHOLE": "f cx cy",
    "PINHOLE": "fx fy cx cy",
    "SIMPLE_RADIAL": "f cx cy k1",
    "RADIAL": "f cx cy k1 k2",
    "OPENCV": "fx fy cx cy k1 k2 p1 p2",
    "FULL_OPENCV": "fx fy cx cy k1 k2 p1 p2 k3 d1 d2 d3",
    "SIMPLE_RADIAL_FISHEYE": "f cx cy k1",
    "RADIAL_FISHEYE": "f cx cy k1 k2",
    "OPENCV_FISHEYE": "fx fy cx cy k1 k2 k3 k4",
    "THIN_PRISM_FISHEYE": "fx fy cx cy k1 k2 p1 p2 k3 k4 sx1 sy1",
}
"""Each model's parameters, in COLMAP's order, by their names in `Lens`."""

_ANGLES = np.linspace(0, np.pi, 4097)[1:]  # from the axis, at which a lens is checked


def _limit(lens: Lens) -> float:
    """The squared radius of the last ideal point before the radial distortion folds back, or the lens's view ends."""
    radii = _ANGLES if lens.is_fisheye else np.tan(_ANGLES[:-1] / 2)
    with np.errstate(all="ignore"):
        above = np.polyval([lens.k4, lens.k3, lens.k2, lens.k1, 1], radii**2)
        distorted = radii * above / np.polyval([lens.d3, lens.d2, lens.d1, 1], radii**2)
        (folds,) = np.nonzero(~(np.diff(distorted) > 0))
    return float(radii[folds[0] if len(folds) else -1] ** 2)


@dataclass(frozen=True, init=False)
class Camera:
    """A camera's intrinsics. It looks along z, with x to the right and y down.

    The first pixel's centre is (0, 0), so subtract 0.5 from a principal point that comes from COLMAP.

    Args:
        model: One of COLMAP's names: "SIMPLE_PINHOLE", "PINHOLE", "SIMPLE_RADIAL", "RADIAL", "OPENCV", "FULL_OPENCV",
            "SIMPLE_RADIAL_FISHEYE", "RADIAL_FISHEYE", "OPENCV_FISHEYE" or "THIN_PRISM_FISHEYE".
        width, height: The image's, in pixels.
        params: In COLMAP's order: f, or fx and fy; cx and cy; then the distortion coefficients.

    >>> camera = ts.vision.Camera("SIMPLE_RADIAL", 640, 480, [500, 320, 240, -0.1])
    >>> camera.project([1.0, 0.0, 2.0]).round(2).tolist()
    [563.75, 240.0]
    >>> ray = camera.unproject([563.75, 240.0])
    >>> (ray / ray[2]).round(4).tolist()
    [0.5, 0.0, 1.0]
    """

    model: str
    width: int
    height: int
    params: tuple[float, ...]

    def __init__(self, model: str, width: int, height: int, params: ArrayLike) -> None:
        if not (isinstance(model, str) and model.upper() in PARAMETERS):
            raise ValueError(f"Camera: model must be one of {', '.join(PARAMETERS)}, not {model!r}")
        if not all(isinstance(side, Integral) and int(side) > 0 for side in (width, height)):
            raise ValueError(
                f"Camera: width and height must be positive integers, not {width!r} and {height!r}"
            )
        model, values = model.upper(), on_host("Camera", "params", params)
        names = PARAMETERS[model].replace("d1 d2 d3", "k4 k5 k6").split()  # as COLMAP calls them
        if values.shape != (len(names),):
            given = len(values) if values.ndim == 1 else f"shape {values.shape}"
            raise ValueError(f"Camera: {model} has {len(names)} params ({', '.join(names)}), not {given}")
        if not np.isfinite(values).all():
            raise ValueError(f"Camera: params must be finite, not {values.tolist()}")
        if (focal := values[: names.index("cx")].min()) <= 0:
            raise ValueError(f"Camera: a focal length must be positive, not {focal:g}")
        vars(self).update(model=model, width=int(width), height=int(height), params=tuple(values.tolist()))

    @cached_property
    def _record(self) -> NDArray[np.float64]:
        values = dict(zip(PARAMETERS[self.model].split(), self.params, strict=True))
        if "f" in values:
            values["fx"] = values["fy"] = values.pop("f")
        is_distorted = any(value for name, value in values.items() if name not in ("fx", "fy", "cx", "cy"))
        lens = Lens(**values, is_fisheye="FISHEYE" in self.model, is_distorted=is_distorted)
        return np.array(lens._replace(limit=_limit(lens)) if is_distorted else lens, np.float64)

    @property
    def matrix(self) -> NDArray[np.float64]:
        """K, the (3, 3) matrix of the focal lengths and the principal point."""
        fx, fy, cx, cy = self._record[:4]
        return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])

    def project(self, points: ArrayT | HostData) -> ArrayT:
        """The pixels at which the camera sees points.

        Args:
            points: (..., 3), in the camera's frame.

        Returns:
            (..., 2), as (x, y): float64 for float64 points, and otherwise float32. NaN for a point that the lens does
            not see: behind it, unless it is a fisheye, or so far to the side that its distortion folds back.
        """
        array, lens, restore = self._operands("project", points, 3)
        result: ArrayT = restore(projected(array, lens))
        return result

    def unproject(self, pixels: ArrayT | HostData) -> ArrayT:
        """The directions in which pixels look.

        Args:
            pixels: (..., 2), as (x, y).

        Returns:
            (..., 3) unit vectors in the camera's frame, in the dtype that `project` gives. NaN for a pixel that no
            direction projects to.
        """
        array, lens, restore = self._operands("unproject", pixels, 2)
        rays = unprojected(array.reshape(1, math.prod(array.shape[:-1]), 2), lens[None], True)
        result: ArrayT = restore(rays.reshape(*array.shape[:-1], 3))
        return result

    def _operands(self, name: str, given: Any, width: int) -> tuple[Array, Array, Any]:
        (array,), restore = operands(name, given)
        if array.shape[-1:] != (width,):
            raise ValueError(f"Camera.{name}: expected shape (..., {width}), not {array.shape}")
        dtype = k.f64 if array.dtype == k.f64 else k.f32
        array = array if array.dtype == dtype else array.astype(dtype)
        return array, from_host(self._record.astype(dtype), array.device), restore


CameraLike: TypeAlias = Camera | ArrayLike
"""A `Camera`, or a pinhole camera's (3, 3) matrix K."""
Cameras: TypeAlias = CameraLike | Sequence[CameraLike]
"""One camera for all, or one for each: a sequence, or an array of matrices."""


def on_host(operation: str, name: str, x: Any) -> NDArray[np.float64]:
    """A few numbers, from any library and device."""
    array = np.asarray(asarray(x) if hasattr(x, "shape") and not is_host_data(x) else x)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{operation}: {name} must hold numbers, not {x!r:.60}")
    return array.astype(np.float64)


@lru_cache(maxsize=1024)
def _pinhole_record(operation: str, name: str, matrix: bytes) -> NDArray[np.float64]:
    fx, skew, cx, zero, fy, cy, *last = entries = np.frombuffer(matrix).tolist()
    if not (all(map(math.isfinite, entries)) and fx > 0 and fy > 0 and [zero, *last] == [0, 0, 0, 1]):
        raise ValueError(
            f"{operation}: {name} must be [[fx, skew, cx], [0, fy, cy], [0, 0, 1]], finite and with positive focal "
            f"lengths, not {np.reshape(entries, (3, 3)).tolist()}"
        )
    return np.array(Lens(fx, fy, cx, cy, skew))


def _pinhole_records(operation: str, name: str, given: Any) -> NDArray[np.float64]:
    if not (hasattr(given, "shape") or isinstance(given, list | tuple)):
        raise TypeError(f"{operation}: {name} must be a Camera or a 3x3 matrix, not {type(given).__name__}")
    matrices = on_host(operation, name, given)
    if matrices.shape[-2:] != (3, 3):
        raise ValueError(f"{operation}: {name} must be a Camera or a 3x3 matrix, not shape {matrices.shape}")
    records = [_pinhole_record(operation, name, entries.tobytes()) for entries in matrices.reshape(-1, 9)]
    return np.array(records).reshape(*matrices.shape[:-2], len(Lens._fields))


def lens_records(operation: str, name: str, cameras: Any, shape: tuple[int, ...] = ()) -> NDArray[np.float32]:
    """Check cameras, and give their `Lens` records, broadcast to so many."""

    def records(given: Any) -> NDArray[np.float64]:
        if isinstance(given, Camera):
            return given._record
        if isinstance(given, list | tuple) and any(isinstance(each, Camera) for each in given):
            return np.stack([records(each) for each in given])
        return _pinhole_records(operation, name, given)

    found = records(cameras).astype(np.float32)
    if (counts := found.shape[:-1]) == shape:
        return found
    if counts and counts != shape[-len(counts) :]:
        wanted = f"one camera, or {' by '.join(map(str, shape))}" if shape else "one camera"
        raise ValueError(f"{operation}: {name} must be {wanted}, not {' by '.join(map(str, counts))}")
    return np.broadcast_to(found, (*shape, found.shape[-1])).copy()
