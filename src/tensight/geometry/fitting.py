"""What the public functions share: checking their options, and running a search on one pair or on a padded batch."""

from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensight.array import from_host
from tensight.array.interop.kinds import default_device
from tensight.backends import Device
from tensight.geometry.match_table import SEED_MODULUS
from tensight.geometry.models import GeometricModel
from tensight.geometry.operands import Matches, as_matches
from tensight.geometry.search import MOST_SAMPLES, RansacOptions, estimate, most_matches
from tensight.geometry.single_pair import PairEstimate, search_device_points, search_host_points
from tensight.geometry.verify import Estimates

# An abstract class is slow to check, so the usual type comes first.
_REAL, _INTEGRAL = (float, Real), (int, Integral)


def check_options(
    operation: str, model: GeometricModel, threshold: object, seed: object, max_samples: object = None
) -> RansacOptions:
    """Check the options, and return them as the search takes them. None stands for the model's default."""
    threshold = model.threshold if threshold is None else threshold
    max_samples = model.samples if max_samples is None else max_samples
    if not (isinstance(threshold, _REAL) and 1e-12 <= float(threshold) <= 1e12):
        raise ValueError(f"{operation}: threshold must be a positive, finite number, not {threshold!r}")
    if not (isinstance(seed, _INTEGRAL) and int(seed) >= 0):
        raise ValueError(f"{operation}: seed must be an integer, 0 or more, not {seed!r}")
    if not (isinstance(max_samples, _INTEGRAL) and 1 <= int(max_samples) <= MOST_SAMPLES):
        raise ValueError(
            f"{operation}: max_samples must be an integer from 1 to {MOST_SAMPLES:,}, not {max_samples!r}"
        )
    return RansacOptions(float(threshold), int(seed) % SEED_MODULUS, int(max_samples))


def _check_count(operation: str, model: GeometricModel, count: int, device: Device) -> None:
    if count > (most := most_matches(device, model)):
        raise ValueError(f"{operation}: {device} takes {most:,} matches a pair, not {count:,}")


def fit_pair(
    operation: str,
    model: GeometricModel,
    points: tuple[Any, Any],
    options: RansacOptions,
    exact_count: int = 0,
    lenses: NDArray[np.float32] | None = None,
) -> tuple[PairEstimate, Matches]:
    """One pair's model. If it has exactly `exact_count` matches, a model that fits them all needs no test."""
    matches = as_matches(operation, model, *points)
    first, second = matches.arrays
    device = default_device() if matches.is_host else first.device
    _check_count(operation, model, first.shape[0], device)
    records = None if lenses is None else from_host(lenses[None], device)
    if matches.is_host:
        return search_host_points(first, second, records, device, model, options, exact_count), matches
    return search_device_points(first, second, records, model, options, exact_count), matches


def as_batch(operation: str, model: GeometricModel, points: tuple[Any, Any], counts: Any) -> Matches:
    matches = as_matches(operation, model, *points, *([] if counts is None else [counts]), is_padded=True)
    first, _, *sizes = matches.arrays
    _check_count(operation, model, first.shape[1], first.device)
    if sizes and sizes[0].dtype.kind not in "iu":
        raise TypeError(f"{operation}: counts must be integers, not {sizes[0].dtype}")
    if sizes and sizes[0].shape != (first.shape[0],):
        raise ValueError(
            f"{operation}: counts must have shape ({first.shape[0]},), one for each pair, not {sizes[0].shape}"
        )
    return matches


def fit_batch(
    model: GeometricModel,
    matches: Matches,
    options: RansacOptions,
    exact_count: int = 0,
    lenses: NDArray[np.float32] | None = None,
) -> Estimates:
    first, second, *sizes = matches.arrays
    records = None if lenses is None else from_host(lenses, first.device)
    return estimate(first, second, sizes[0] if sizes else None, model, *options, exact_count, records)
