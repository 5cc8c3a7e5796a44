"""One pair's search, as a batch of one whose capacity is a power of two.

Recording a search takes longer than running it, and this way a new count or seed needs no new recording. They
travel with the points in one float32 array, a parcel: the bits of the count and the seed, then each image's points.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensight import kernel as k
from tensight.algorithms.copy import as_bits, join
from tensight.algorithms.rounding import power_of_two
from tensight.array import Array, empty, from_host, launch
from tensight.backends import Device
from tensight.geometry.models import Model
from tensight.geometry.search import Options, most_matches, plain, search
from tensight.geometry.verify import PaddedGeometry
from tensight.graph import fetched, primitive

_HEADER = 2
_MATRIX_BYTES = 36


def _capacity(count: int, device: Device) -> int:
    return min(power_of_two(count), most_matches(device))


def _search(parcel: Array, model: Model, threshold: float, max_samples: int, trusted: int) -> PaddedGeometry:
    numbers, points = as_bits(parcel), parcel.restrided((2, 1, len(parcel) // 4, 2), skip=_HEADER)
    return search(points[0], points[1], numbers[:1], model, threshold, numbers[1:2], max_samples, trusted)


@primitive
def _answer_in_bytes(parcel: Array, *plan: Any) -> Any:
    found = _search(parcel, *plan)
    matrix = Array(found.models.buffer, np.dtype(np.uint8), (_MATRIX_BYTES,), (1,))
    return fetched(join([matrix, as_bits(found.inliers[0])]))


def search_host_points(
    points0: NDArray[np.float32],
    points1: NDArray[np.float32],
    device: Device,
    model: Model,
    options: Options,
    trusted: int,
) -> tuple[NDArray[np.float32] | None, NDArray[np.bool_]]:
    """The matrix, if there is one, and the inliers, by one upload and one read."""
    count, capacity = len(points0), _capacity(len(points0), device)
    parcel = np.empty(_HEADER + 4 * capacity, np.float32)
    parcel[:_HEADER].view(np.int32)[:] = count, options.seed
    rows = parcel[_HEADER:].reshape(2, capacity, 2)
    rows[0, :count], rows[1, :count] = points0, points1
    plan = model, options.threshold, options.max_samples, trusted
    answer = np.asarray(_answer_in_bytes(from_host(parcel, device), *plan))
    matrix, inliers = (
        np.ndarray((3, 3), np.float32, answer),
        np.ndarray(count, np.bool_, answer, _MATRIX_BYTES),
    )
    return matrix if np.count_nonzero(matrix) else None, inliers


@k.kernel()
def _wrap(
    parcel: k.Ref, points: tuple[k.Ref, k.Ref], count: k.Value, seed: k.Value, capacity: k.Value
) -> None:
    at, _ = k.position()
    with k.if_(at < 2 * count):
        for image, source in enumerate(points):
            parcel[_HEADER + image * 2 * capacity + at] = source[at]
    with k.if_(at == 0):
        parcel.store_wide(0, [count, seed])


@primitive
def _parcel(points0: Array, points1: Array, seed: int) -> Array:
    count, capacity = len(points0), _capacity(len(points0), points0.device)
    parcel = empty((_HEADER + 4 * capacity,), k.f32, points0.device)
    points = tuple(as_bits(plain(each, k.f32)) for each in (points0, points1))
    launch(_wrap, 2 * capacity, as_bits(parcel), points, count, seed, capacity)
    return parcel


@primitive
def _answer(parcel: Array, *plan: Any) -> tuple[Array, Array, Any]:
    found = _search(parcel, *plan)
    return found.models[0], found.inliers[0], fetched(found.inlier_counts)


def search_device_points(
    points0: Array, points1: Array, model: Model, options: Options, trusted: int
) -> tuple[Array | None, Array]:
    plan = model, options.threshold, options.max_samples, trusted
    matrix, inliers, count = _answer(_parcel(points0, points1, options.seed), *plan)
    return matrix if count.item() else None, inliers.restrided((len(points0),))
