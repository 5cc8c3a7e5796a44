"""What an extractor returns, and choosing among features."""

from typing import NamedTuple

from tensight import kernel as k
from tensight.algorithms.copy import join, take_rows
from tensight.array import Array, empty, launch
from tensight.backends import Device
from tensight.geometry.results import WithAttributes
from tensight.graph import primitive
from tensight.ops.sorting import top_indices


class _FeatureArrays(NamedTuple):
    keypoints: Array
    """(n, 2): x and y in the image's pixels, with the first pixel's centre at (0, 0)."""
    scores: Array
    """(n,): how strong each is. For SIFT, its contrast."""
    descriptors: Array
    """(n, width), each of length 1."""
    scales: Array
    """(n,): the standard deviation, in pixels, of the blur that each was found at. From a network, the
    factor by which the image was reduced, which is most often 1."""
    angles: Array
    """(n,): radians from 0 to 2 pi, turning from the x axis toward the y axis. 0 from a network."""


class Features(WithAttributes, _FeatureArrays):
    """An image's features: a named tuple of five float32 arrays, on the device that found them.

    They are `keypoints`, `scores`, `descriptors`, `scales` and `angles`. `extract` also sets the attributes below,
    which have their defaults in features that are built from arrays. `_replace` keeps or changes them.
    """

    extractor: str | None = None
    """The extractor's name, or "function" for your own."""
    weights: str | None = None
    """A digest of its weights, if it has any."""
    image_size: tuple[int, int] | None = None
    """The image's width and height."""
    quarter_turns: int = 0
    """How often the image was turned anticlockwise before its descriptors were computed. `keypoints` and `image_size`
    are in the unturned image."""


def no_features(width: int, device: Device) -> Features:
    return Features(*(empty((0, *shape), k.f32, device) for shape in ((2,), (), (width,), (), ())))


def unpadded(padded: Features, count: int) -> Features:
    """Views of the first `count` features, or all of them if there are no more."""
    if count >= padded.scores.shape[0]:
        return padded
    return Features(*(field.restrided((count, *field.shape[1:]), field.strides) for field in padded))


def merged(parts: list[Features], limit: int | None) -> Features:
    """All the parts' features, or the `limit` that score highest, in the order that they had."""
    is_within = limit is None or sum(len(part.scores) for part in parts) <= limit
    return (
        parts[0]
        if is_within and len(parts) == 1
        else _merge_features(tuple(parts), None if is_within else limit)
    )


@k.kernel()
def _store_count(total: k.Ref, count: k.Value) -> None:
    total[0] = count


@primitive
def _merge_features(parts: tuple[Features, ...], limit: int | None) -> Features:
    features = Features(*map(join, zip(*parts, strict=True)))
    if limit is None:
        return features
    count, device = features.scores.shape[0], features.scores.device
    total = empty((1,), k.i32, device)
    launch(_store_count, 1, total, count)
    rows = top_indices(features.scores, total, limit, empty((1,), k.i32, device))[:limit]
    return Features(*(take_rows(field, rows) for field in features))
