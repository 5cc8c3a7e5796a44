"""Runs SIFT's stages over an image's batches of tiles. The host reads one set of counts for each batch."""

import numpy as np
from numpy.typing import NDArray

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.copy import contiguous, copy
from tensight.algorithms.rounding import ceil_div
from tensight.array import Array, empty, limits
from tensight.graph import fetched, primitive
from tensight.ops.sorting import top_indices
from tensight.vision.keypoints import Features, merged, no_features, unpadded
from tensight.vision.sift import scale_space
from tensight.vision.sift.contrast import CONTRAST, measure_contrast
from tensight.vision.sift.describe import DESCRIPTOR_WIDTH, describe
from tensight.vision.sift.detect import detect
from tensight.vision.sift.orient import orient
from tensight.vision.sift.patch import DetectedBatch
from tensight.vision.sift.tiles import Batch, as_table, batches

PYRAMID_BYTES = {"cpu": 256 << 20, "cuda": 1 << 30, "webgpu": 512 << 20}
# These give a batch's first capacities. The few photos that overflow them are run again with larger ones.
PIXELS_PER_EXTREMUM = 96
PIXELS_PER_FEATURE = 192
# Once the batches so far hold more features than this, those over the caller's limit are dropped early.
_MAX_HELD = 60_000


def _octave_size(source: Array, octave: int) -> tuple[int, int]:
    """The width and height of an octave, from its source: the image for octave 0, and otherwise its first layer."""
    height, width = source.shape[:2]
    return (2 * width, 2 * height) if octave == 0 else (width, height)


@primitive
def _sift_batch(
    image: Array,
    source: Array,
    next_octave: Array | None,
    mask: Array | None,
    *,
    batch: Batch,
    max_extrema: int,
    max_features: int,
    limit: int | None,
    contrast: float,
) -> tuple[Features, NDArray[np.int32]]:
    """Padded features, and the counts of extrema, of oriented keypoints and, with a `limit`, of those kept."""
    device, tiles = source.device, batch.tiles(*_octave_size(source, batch.octave))
    counts, table = empty((2 if limit is None else 3,), k.i32, device), as_table(tiles, device)
    threshold = measure_contrast(image, mask, contrast)
    pyramid = scale_space.build(source, tiles, next_octave)
    detected = DetectedBatch(
        pyramid, table, detect(pyramid, tiles, table, mask, threshold, max_extrema, counts[:1])
    )
    oriented, selected = orient(detected, counts[:1], counts[1:2]), None
    if limit is not None:
        selected = top_indices(oriented.scores, counts[1:2], symbolic.min(limit, max_extrema), counts[2:])
    # The counts are copied, since a fetched array may lie in host memory and the kernels read them often.
    copied = empty(counts.shape, k.i32, device)
    return describe(detected, oriented, selected, counts, copied, max_features), fetched(copied)


@primitive
def _copied(features: Features) -> Features:
    return Features(*map(copy, features))


def _batch_features(
    batch: Batch,
    image: Array,
    source: Array,
    next_octave: Array | None,
    mask: Array | None,
    limit: int | None,
    contrast: float,
) -> Features:
    """One batch's features. It is run again, with larger capacities, until nothing overflows."""
    pixels = batch.first_tile(*_octave_size(source, batch.octave)).layer_size
    max_extrema, max_features = 256 + pixels // PIXELS_PER_EXTREMUM, 256 + pixels // PIXELS_PER_FEATURE
    while True:
        max_features = min(max_features, max_extrema, limit or max_features)
        padded, counts = _sift_batch(
            image,
            source,
            next_octave,
            mask,
            batch=batch,
            max_extrema=max_extrema,
            max_features=max_features,
            limit=limit,
            contrast=contrast,
        )
        totals = counts.tolist()
        found = totals[-1]
        if max(totals) <= max_extrema and found <= max_features:
            break
        # With room to spare, since the extrema that were dropped have directions that are not counted yet.
        max_extrema = max(max_extrema, 1 << max(totals).bit_length())
        max_features = max(max_features, 1 << found.bit_length())
    features = unpadded(padded, found)
    # A view would keep all the padding alive for as long as the features are.
    return features if 2 * found >= max_features else _copied(features)


def sift(image: Array, mask: Array | None, limit: int | None, contrast: float = CONTRAST) -> Features:
    """The features of an (H, W) or (H, W, C) image, or the `limit` strongest, ordered by octave and position."""
    device, (height, width) = image.device, image.shape[:2]
    plan = batches(width, height, min(PYRAMID_BYTES[device.kind], limits.most_per_launch(device, nbytes=1)))
    if not plan:
        return no_features(DESCRIPTOR_WIDTH, device)
    source = image = contiguous(image)
    mask = None if mask is None else contiguous(mask)
    next_octave, octave = None, -1
    parts: list[Features] = []
    for batch in plan:
        if batch.octave != octave:
            source, octave = source if next_octave is None else next_octave, batch.octave
            next_octave = None
            if octave < plan[-1].octave:
                width, height = _octave_size(source, octave)
                next_octave = empty((ceil_div(height, 2), ceil_div(width, 2)), k.f32, device)
        parts.append(_batch_features(batch, image, source, next_octave, mask, limit, contrast))
        if limit is not None and sum(len(part.scores) for part in parts) > max(limit, _MAX_HELD):
            parts = [merged(parts, limit)]
    return merged(parts, limit)
