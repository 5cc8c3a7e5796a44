"""One pair's search, as a batch of one whose capacity is a power of two.

A search is about ten short launches. This way a new count or seed reuses an exact plan, which CUDA replays as one
graph; a symbolic plan would launch them one by one. Both travel with the points in one float32 array, the packed input:
the bits of the count and of the seed, then each image's points.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensight import kernel as k
from tensight.algorithms.copy import as_bits
from tensight.algorithms.rounding import power_of_two
from tensight.array import Array, empty, from_host, launch
from tensight.backends import Device
from tensight.geometry.models import GeometricModel
from tensight.geometry.search import RansacOptions, contiguous_as, most_matches, search
from tensight.geometry.verify import PaddedGeometry
from tensight.graph import fetched, primitive

_HEADER = 2  # the count and the seed
_MATRIX_BYTES = 36


def _capacity(count: int, device: Device) -> int:
    return min(power_of_two(count), most_matches(device))


def _search_packed(
    packed: Array, model: GeometricModel, threshold: float, max_samples: int, exact_count: int
) -> PaddedGeometry[Array]:
    header, points = as_bits(packed), packed.restrided((2, 1, packed.size // 4, 2), skip=_HEADER)
    return search(points[0], points[1], header[:1], model, threshold, header[1:2], max_samples, exact_count)


@k.kernel()
def _ransac_pack_output(packed: k.Ref, matrix: k.Ref, inliers: k.Ref) -> None:
    at, _ = k.position()
    is_matrix = at < _MATRIX_BYTES
    packed[at] = matrix.load(at, is_matrix) | inliers.load(at - _MATRIX_BYTES, ~is_matrix)


@primitive
def _search_to_host(packed: Array, *settings: Any) -> Any:
    """The bytes of the matrix and then of the inliers, in one NumPy array."""
    result = _search_packed(packed, *settings)
    matrix = Array(result.models.buffer, np.dtype(np.uint8), (_MATRIX_BYTES,), (1,))
    out = empty((_MATRIX_BYTES + result.inliers.size,), matrix.dtype, packed.device)
    launch(_ransac_pack_output, out.size, out, matrix, as_bits(result.inliers))
    return fetched(out)


def search_host_points(
    points0: NDArray[np.float32],
    points1: NDArray[np.float32],
    device: Device,
    model: GeometricModel,
    options: RansacOptions,
    exact_count: int,
) -> tuple[NDArray[np.float32] | None, NDArray[np.bool_]]:
    """The matrix, if there is one, and the inliers, by one upload and one download."""
    count, capacity = len(points0), _capacity(len(points0), device)
    packed = np.empty(_HEADER + 4 * capacity, np.float32)
    packed[:_HEADER].view(np.int32)[:] = count, options.seed
    rows = packed[_HEADER:].reshape(2, capacity, 2)
    rows[0, :count], rows[1, :count] = points0, points1
    settings = model, options.threshold, options.max_samples, exact_count
    result = np.ascontiguousarray(_search_to_host(from_host(packed, device), *settings))
    matrix = np.ndarray((3, 3), np.float32, result)
    inliers = np.ndarray(count, np.bool_, result, _MATRIX_BYTES)
    return matrix if np.count_nonzero(matrix) else None, inliers


@k.kernel()
def _ransac_pack_input(
    packed: k.Ref, points: tuple[k.Ref, k.Ref], count: k.Value, seed: k.Value, capacity: k.Value
) -> None:
    at, _ = k.position()
    with k.if_(at < 2 * count):
        for image, source in enumerate(points):
            packed[_HEADER + image * 2 * capacity + at] = source[at]
    with k.if_(at == 0):
        packed.store_wide(0, [count, seed])


@primitive
def _pack_input(points0: Array, points1: Array, seed: int) -> Array:
    count, capacity = points0.shape[0], _capacity(points0.shape[0], points0.device)
    packed = empty((_HEADER + 4 * capacity,), k.f32, points0.device)
    points = tuple(as_bits(contiguous_as(each, k.f32)) for each in (points0, points1))
    launch(_ransac_pack_input, 2 * capacity, as_bits(packed), points, count, seed, capacity)
    return packed


@primitive
def _search_on_device(packed: Array, *settings: Any) -> tuple[Array, Array, Any]:
    result = _search_packed(packed, *settings)
    return result.models[0], result.inliers[0], fetched(result.inlier_counts)


def search_device_points(
    points0: Array, points1: Array, model: GeometricModel, options: RansacOptions, exact_count: int
) -> tuple[Array | None, Array]:
    """The matrix, if there is one, and the inliers. Only the number of inliers is downloaded."""
    settings = model, options.threshold, options.max_samples, exact_count
    matrix, inliers, count = _search_on_device(_pack_input(points0, points1, options.seed), *settings)
    return matrix if count.item() else None, inliers.restrided((len(points0),))
