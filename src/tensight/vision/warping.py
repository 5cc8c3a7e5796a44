"""`warp`, `undistort` and `resize`, for images as `read_image` gives them: (H, W) or (H, W, channels)."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, get_args

import numpy as np

from tensight import kernel as k
from tensight.algorithms.copy import contiguous_as
from tensight.array import Array, empty, from_host, launch, operands
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.geometry.camera import Camera, CameraLike, lens_records, on_host
from tensight.geometry.lens import Lens
from tensight.geometry.operands import is_host_data
from tensight.geometry.vectors import Vector, apply, choose, cofactors, transpose
from tensight.graph import primitive
from tensight.ops.resample.filters import Interpolation
from tensight.ops.resample.resizing import resize as resize_planes
from tensight.ops.resample.sampling import check_mode
from tensight.ops.resample.warping import PaddingMode, grid_sample

_OUTSIDE = -1e6  # a grid's coordinate for a pixel that has no source

_Source = Callable[[k.Ref, Vector], tuple[Vector, k.Value]]
"""From a transform's numbers and an output's (x, y), the input's pixel and whether there is one."""


def _through_homography(matrix: k.Ref, pixel: Vector) -> tuple[Vector, k.Value]:
    x, y, w = apply(transpose(cofactors(matrix.load_wide(0, 9))), [*pixel, 1])
    return [x / w, y / w], w != 0.0


def _through_lenses(lenses: k.Ref, pixel: Vector) -> tuple[Vector, k.Value]:
    ray, has_ray = Lens.load(lenses, 1).unproject(pixel)
    source, is_seen = Lens.load(lenses, 0).project(ray)
    return source, has_ray & is_seen


@k.kernel(block=(32, 8), padded=True)
def _sampling_grid(
    grid: k.Ref, width: k.Value, transform: k.Ref, size: tuple[k.Value, ...], *, source: _Source
) -> None:
    x, y = k.position()
    with k.if_(x < width):
        pixel, is_valid = source(transform, [x.to(k.f32), y.to(k.f32)])
        point = [
            (2.0 * at + 1.0) / length.to(k.f32) - 1.0 for at, length in zip(pixel, size[::-1], strict=True)
        ]
        is_valid &= k.is_finite(point[0] + point[1])
        grid.store_wide(2 * (y * width + x), choose(is_valid, point, [_OUTSIDE] * 2))


@primitive
def _warping_grid(
    transform: Array, source: _Source, source_size: tuple[int, ...], size: tuple[int, ...]
) -> Array:
    """`grid_sample`'s grid for an output of `size`."""
    grid = empty((*size, 2), k.f32, transform.device)
    launch(
        _sampling_grid,
        (size[1], size[0]),
        grid,
        size[1],
        contiguous_as(transform, k.f32),
        source_size,
        source=source,
    )
    return grid


def _check_image(operation: str, image: Array, mode: str) -> None:
    check_mode(operation, mode, image.dtype)
    if image.ndim not in (2, 3) or 0 in image.shape:
        raise ValueError(
            f"{operation}: expected one image of shape (H, W) or (H, W, channels), not {image.shape}"
        )
    if image.ndim == 3 and image.shape[0] <= 4 < min(image.shape[1:]):
        raise ValueError(
            f"{operation}: shape {image.shape} looks channels-first; put the channels last with transpose(1, 2, 0)"
        )


def _as_size(operation: str, size: Any) -> tuple[int, int]:
    if not (
        isinstance(size, Sequence | np.ndarray)
        and len(size) == 2
        and all(isinstance(n, Integral) and int(n) > 0 for n in size)
    ):
        raise ValueError(f"{operation}: size must be two positive integers, (height, width), not {size!r}")
    return int(size[0]), int(size[1])


def _with_channels(function: Callable[..., Array], image: Array, *args: Any, **options: Any) -> Array:
    result = function(
        image[..., None] if image.ndim == 2 else image, *args, layout="channels_last", **options
    )
    return result[..., 0] if image.ndim == 2 else result


def warp(
    image: ArrayT | HostData,
    homography: ArrayLike,
    size: Sequence[int] | None = None,
    *,
    mode: Interpolation = "bilinear",
    padding_mode: PaddingMode = "zeros",
) -> ArrayT:
    """An image, moved by a homography: what is at the pixel p goes to H p.

    So with `find_homography(points0, points1).model`, it lays the first image over the second.

    Args:
        image: (H, W) or (H, W, channels), of floats or of 8- or 16-bit integers. "nearest" takes any dtype.
        homography: (3, 3).
        size: The result's (height, width). None for the image's own.
        mode, padding_mode: As in `ts.grid_sample`.

    Returns:
        An image of that size, with the channels and the dtype of `image`.

    >>> ts.vision.warp(np.uint8([[10, 20, 30]]), [[1, 0, 1], [0, 1, 0], [0, 0, 1]], (1, 4)).tolist()
    [[0, 10, 20, 30]]
    """
    if padding_mode not in get_args(PaddingMode):
        raise ValueError(f"warp: padding_mode must be one of {get_args(PaddingMode)}, not {padding_mode!r}")
    if homography is None:
        raise TypeError("warp: homography is None, as from a search that found no model")
    if (shape := tuple(np.shape(homography))) != (3, 3):
        raise ValueError(f"warp: homography must be (3, 3), not {shape}")
    if is_host_data(homography):  # looking at one on a device would mean waiting for it
        given = on_host("warp", "homography", homography)
        if not (np.isfinite(given).all() and np.linalg.slogdet(given).sign):
            raise ValueError(f"warp: homography must be finite and invertible, not {given.tolist()}")
        (pixels,), restore = operands("warp", image)
        # Scaling by a power of two is exact, and keeps the cofactors within float32's range.
        matrix = from_host(
            np.ldexp(given, -np.frexp(np.abs(given).max())[1]).astype(np.float32), pixels.device
        )
    else:
        (pixels, matrix), restore = operands("warp", image, homography)
    _check_image("warp", pixels, mode)
    grid = _warping_grid(
        matrix,
        _through_homography,
        pixels.shape[:2],
        pixels.shape[:2] if size is None else _as_size("warp", size),
    )
    result: ArrayT = restore(_with_channels(grid_sample, pixels, grid, mode=mode, padding_mode=padding_mode))
    return result


def undistort(
    image: ArrayT | HostData,
    camera: CameraLike,
    new_camera: CameraLike | None = None,
    *,
    mode: Interpolation = "bilinear",
) -> ArrayT:
    """An image as a camera without distortion would have taken it, from the same place.

    Args:
        image: As in `warp`. It has the size of `camera`.
        camera: The `Camera` that took it.
        new_camera: A `Camera` of any model and size, or a 3x3 matrix K, for the result. None is `camera.matrix`. A
            shorter focal length keeps more of a wide view.
        mode: As in `ts.grid_sample`.

    Returns:
        An image with the channels and the dtype of `image`. It is 0 where `camera` saw nothing.

    >>> camera = ts.vision.Camera("SIMPLE_RADIAL", 5, 1, [2, 2, 0, -0.25])
    >>> ts.vision.undistort(np.uint8([[0, 40, 80, 120, 160]]), camera).tolist()
    [[20, 42, 80, 118, 140]]
    """
    (pixels,), restore = operands("undistort", image)
    _check_image("undistort", pixels, mode)
    size = pixels.shape[:2]
    if isinstance(camera, Camera) and size != (camera.height, camera.width):
        raise ValueError(
            f"undistort: the camera is {camera.width} wide and {camera.height} high, "
            f"but the image has shape {pixels.shape}"
        )
    if new_camera is None:
        new_camera = camera.matrix if isinstance(camera, Camera) else camera
    lenses = np.stack(
        [lens_records("undistort", "camera", camera), lens_records("undistort", "new_camera", new_camera)]
    )
    new_size = (new_camera.height, new_camera.width) if isinstance(new_camera, Camera) else size
    grid = _warping_grid(from_host(lenses, pixels.device), _through_lenses, size, new_size)
    result: ArrayT = restore(_with_channels(grid_sample, pixels, grid, mode=mode))
    return result


def resize(
    image: ArrayT | HostData, size: Sequence[int], *, mode: Interpolation = "bilinear", antialias: bool = True
) -> ArrayT:
    """`ts.resize` for one image whose channels, if it has any, come last.

    Args:
        image: As in `warp`.
        size: The new (height, width).
        mode: "nearest", "bilinear" or "bicubic".
        antialias: Average every pixel that an output covers when shrinking. "nearest" does not.

    Returns:
        An image of that size, with the channels and the dtype of `image`.

    >>> ts.vision.resize(np.zeros((480, 640, 3), np.float32), (240, 320)).shape
    (240, 320, 3)
    """
    (pixels,), restore = operands("resize", image)
    _check_image("resize", pixels, mode)
    options = {"mode": mode, "antialias": antialias and mode != "nearest"}
    result: ArrayT = restore(_with_channels(resize_planes, pixels, _as_size("resize", size), **options))
    return result
