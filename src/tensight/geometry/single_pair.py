"""One pair's search, as a batch of one whose capacity is a power of two.

A search is about ten short launches. This way a new count or seed reuses an exact plan, which CUDA replays as one
graph; a symbolic plan would launch them one by one. Both travel with the points in one float32 array, the packed input:
the bits of the count and of the seed, then each side's points.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensight import kernel as k
from tensight.algorithms.copy import as_bits, contiguous_as
from tensight.algorithms.rounding import power_of_two
from tensight.array import Array, empty, from_host, launch
from tensight.backends import Device
from tensight.geometry.models import GeometricModel
from tensight.geometry.points import WORLD_POINT
from tensight.geometry.search import RansacOptions, estimate, most_matches
from tensight.geometry.verify import Estimates
from tensight.graph import fetched, primitive

_HEADER = 2  # the count and the seed
_FLAGS = 3  # as in `Estimates.flags`


class PairEstimate(NamedTuple):
    model: Any
    """None if there is none."""
    inliers: Any
    is_planar: bool
    has_only_turned: bool


def _capacity(count: int, device: Device, model: GeometricModel) -> int:
    return min(power_of_two(count), most_matches(device, model))


def _search_packed(
    packed: Array,
    lenses: Array | None,
    model: GeometricModel,
    threshold: float,
    max_samples: int,
    exact_count: int,
) -> Estimates:
    first, second = (kind.width if kind is WORLD_POINT else 2 for kind in model.kinds)
    header, capacity = as_bits(packed), (packed.size - _HEADER) // (first + second)
    points0 = packed.restrided((1, capacity, first), skip=_HEADER)
    points1 = packed.restrided((1, capacity, second), skip=_HEADER + capacity * first)
    return estimate(
        points0, points1, header[:1], model, threshold, header[1:2], max_samples, exact_count, lenses
    )


@k.kernel()
def _ransac_pack_output(packed: k.Ref, result: k.Ref, size: k.Value, flags: k.Ref, inliers: k.Ref) -> None:
    at, _ = k.position()
    after = at - size
    flag = flags.load(after, (after >= 0) & (after < _FLAGS))
    packed[at] = result.load(at, after < 0) | flag | inliers.load(after - _FLAGS, after >= _FLAGS)


@primitive
def _search_to_host(packed: Array, *settings: Any) -> Any:
    """The bytes of the model, of the flags and of the inliers, in one NumPy array."""
    result = _search_packed(packed, *settings)
    model = Array(result.models.buffer, np.dtype(np.uint8), (4 * result.models.size,), (1,))
    out = empty((model.size + _FLAGS + result.inliers.size,), model.dtype, packed.device)
    launch(
        _ransac_pack_output, out.size, out, model, model.size, as_bits(result.flags), as_bits(result.inliers)
    )
    return fetched(out)


def search_host_points(
    points0: NDArray[np.float32],
    points1: NDArray[np.float32],
    lenses: Array | None,
    device: Device,
    model: GeometricModel,
    options: RansacOptions,
    exact_count: int,
) -> PairEstimate:
    """The points go in one upload, and the results come in one download."""
    count, capacity = len(points0), _capacity(len(points0), device, model)
    middle = _HEADER + capacity * points0.shape[1]
    packed = np.empty(middle + capacity * points1.shape[1], np.float32)
    packed[:_HEADER].view(np.int32)[:] = count, options.seed
    packed[_HEADER : _HEADER + points0.size], packed[middle : middle + points1.size] = (
        points0.ravel(),
        points1.ravel(),
    )
    settings = lenses, model, options.threshold, options.max_samples, exact_count
    result = np.ascontiguousarray(_search_to_host(from_host(packed, device), *settings))
    size = 4 * math.prod(model.result_shape)
    is_found, *flags = np.ndarray(_FLAGS, np.bool_, result, size).tolist()
    inliers = np.ndarray(count, np.bool_, result, size + _FLAGS)
    return PairEstimate(
        np.ndarray(model.result_shape, np.float32, result) if is_found else None, inliers, *flags
    )


@k.kernel()
def _ransac_pack_input(
    packed: k.Ref,
    points: tuple[k.Ref, ...],
    sizes: tuple[k.Value, ...],
    middle: k.Value,
    header: tuple[k.Value, ...],
) -> None:
    at, _ = k.position()
    starts: list[k.Operand] = [_HEADER, middle]
    for source, size, start in zip(points, sizes, starts, strict=True):
        with k.if_(at < size):
            packed[start + at] = source[at]
    with k.if_(at == 0):
        packed.store_wide(0, header)


@primitive
def _pack_input(points0: Array, points1: Array, model: GeometricModel, seed: int) -> Array:
    count, capacity = points0.shape[0], _capacity(points0.shape[0], points0.device, model)
    middle = _HEADER + capacity * points0.shape[1]
    packed = empty((middle + capacity * points1.shape[1],), k.f32, points0.device)
    points = tuple(as_bits(contiguous_as(each, k.f32)) for each in (points0, points1))
    grid = capacity * max(points0.shape[1], points1.shape[1])
    launch(
        _ransac_pack_input, grid, as_bits(packed), points, (points0.size, points1.size), middle, (count, seed)
    )
    return packed


@primitive
def _search_on_device(packed: Array, *settings: Any) -> tuple[Array, Array, Any]:
    result = _search_packed(packed, *settings)
    return result.models[0], result.inliers[0], fetched(result.flags)


def search_device_points(
    points0: Array,
    points1: Array,
    lenses: Array | None,
    model: GeometricModel,
    options: RansacOptions,
    exact_count: int,
) -> PairEstimate:
    """Only the flags are downloaded."""
    settings = lenses, model, options.threshold, options.max_samples, exact_count
    result, inliers, flags = _search_on_device(_pack_input(points0, points1, model, options.seed), *settings)
    is_found, *others = flags.tolist()[0]
    return PairEstimate(result if is_found else None, inliers.restrided(points0.shape[:1]), *others)
