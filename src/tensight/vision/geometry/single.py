"""One pair's search, as a batch of one whose capacity is a power of two.

Recording a search takes longer than running it, and this way a new count or seed needs no new recording. They
travel with the points in one float32 array, a parcel: the bits of the count and the seed, then each image's points.
"""

import numpy as np
from numpy.typing import NDArray

from tensight import kernel as k
from tensight.array import Array, empty, launch, replayed
from tensight.backends import Device
from tensight.ops.copy import as_bits
from tensight.ops.rounding import power_of_two
from tensight.vision.geometry.models import Model
from tensight.vision.geometry.search import most_matches, plain, search

_HEADER = 2


def _capacity(count: int, device: Device) -> int:
    return min(power_of_two(count), most_matches(device))


def parcel_on_host(
    points0: NDArray[np.float32], points1: NDArray[np.float32], seed: int, device: Device
) -> NDArray[np.float32]:
    count, capacity = len(points0), _capacity(len(points0), device)
    parcel = np.empty(_HEADER + 4 * capacity, np.float32)
    parcel[:_HEADER].view(np.int32)[:] = count, seed
    rows = parcel[_HEADER:].reshape(2, capacity, 2)
    rows[0, :count], rows[1, :count] = points0, points1
    return parcel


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


@replayed
def parcel_on_device(points0: Array, points1: Array, seed: int) -> Array:
    count, capacity = len(points0), _capacity(len(points0), points0.device)
    parcel = empty((_HEADER + 4 * capacity,), k.f32, points0.device)
    points = tuple(as_bits(plain(each, k.f32)) for each in (points0, points1))
    launch(_wrap, 2 * capacity, as_bits(parcel), points, count, seed, capacity)
    return parcel


@replayed
def search_parcel(
    parcel: Array, model: Model, threshold: float, max_samples: int, trusted: int
) -> tuple[Array, Array, Array]:
    """The matrix, the padded inliers and their count."""
    numbers, points = as_bits(parcel), parcel.restrided((2, 1, len(parcel) // 4, 2), skip=_HEADER)
    found = search(points[0], points[1], numbers[:1], model, threshold, numbers[1:2], max_samples, trusted)
    return found.models[0], found.inliers[0], found.inlier_counts
