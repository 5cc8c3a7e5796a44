"""Runs SIFT's stages over an image's batches of tiles. The host reads one set of counts for each batch."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tensight import kernel as k
from tensight.algorithms.copy import contiguous, copy
from tensight.algorithms.rounding import ceil_div
from tensight.array import Array, empty, from_host, limits
from tensight.graph import fetched, primitive
from tensight.ops.sorting import top_indices
from tensight.vision.keypoints import Features, merged, no_features, unpadded
from tensight.vision.sift import scale_space
from tensight.vision.sift.describe import DESCRIPTOR_WIDTH, describe
from tensight.vision.sift.detect import CONTRAST, detect
from tensight.vision.sift.orient import orient
from tensight.vision.sift.patch import DetectedBatch
from tensight.vision.sift.tiles import OctaveTile, as_table, batches

PYRAMID_BYTES = {"cpu": 256 << 20, "cuda": 1 << 30, "webgpu": 512 << 20}
# These give a batch's first capacities. The few photos that overflow them are run again with larger ones.
PIXELS_PER_EXTREMUM = 96
PIXELS_PER_FEATURE = 192
# Once the batches so far hold more features than this, those over the caller's limit are dropped early.
_MAX_HELD = 60_000

_batches = lru_cache(maxsize=64)(batches)


@primitive
def _sift_batch(
    source: Array,
    next_octave: Array | None,
    mask: Array | None,
    *,
    tiles: tuple[OctaveTile, ...],
    max_extrema: int,
    max_features: int,
    limit: int | None,
    contrast: float,
) -> tuple[Features, NDArray[np.int32]]:
    """Padded features, and the counts of extrema, of oriented keypoints and, with a `limit`, of those kept."""
    device = source.device
    counts, table = empty((2 if limit is None else 3,), k.i32, device), from_host(as_table(tiles), device)
    pyramid = scale_space.build(source, tiles, next_octave)
    batch = DetectedBatch(
        pyramid, table, detect(pyramid, tiles, table, mask, contrast, max_extrema, counts[:1])
    )
    oriented = orient(batch, counts[:1], counts[1:2])
    selected = (
        None
        if limit is None
        else top_indices(oriented.scores, counts[1:2], min(limit, max_extrema), counts[2:])
    )
    # The counts are copied, since a fetched array may lie in host memory and the kernels read them often.
    return describe(batch, oriented, selected, counts[-1:], max_features), fetched(copy(counts))


@primitive
def _copied(features: Features) -> Features:
    return Features(*map(copy, features))


def _batch_features(
    tiles: tuple[OctaveTile, ...],
    source: Array,
    next_octave: Array | None,
    mask: Array | None,
    limit: int | None,
    contrast: float,
) -> Features:
    """One batch's features. It is run again, with larger capacities, until nothing overflows."""
    max_extrema = 256 + tiles[0].layer_size // PIXELS_PER_EXTREMUM
    max_features = 256 + tiles[0].layer_size // PIXELS_PER_FEATURE
    while True:
        max_features = min(max_features, max_extrema, limit or max_features)
        padded, counts = _sift_batch(
            source,
            next_octave,
            mask,
            tiles=tiles,
            max_extrema=max_extrema,
            max_features=max_features,
            limit=limit,
            contrast=contrast,
        )
        totals = counts.tolist()
        found = totals[-1]
        if max(totals) <= max_extrema and found <= max_features:
            break
        # Powers of two, so that similar photos share a cached plan.
        max_extrema = max(max_extrema, 1 << max(totals).bit_length())
        max_features = max(max_features, 1 << found.bit_length())
    features = unpadded(padded, found)
    # A view would keep all the padding alive for as long as the features are.
    return features if 2 * found >= max_features else _copied(features)


def sift(image: Array, mask: Array | None, limit: int | None, contrast: float = CONTRAST) -> Features:
    """The features of an (H, W) or (H, W, C) image, or the `limit` strongest, ordered by octave and position."""
    device, (height, width) = image.device, image.shape[:2]
    plan = _batches(width, height, min(PYRAMID_BYTES[device.kind], limits.most_per_launch(device, nbytes=1)))
    if not plan:
        return no_features(DESCRIPTOR_WIDTH, device)
    source, mask = contiguous(image), None if mask is None else contiguous(mask)
    next_octave, octave = None, -1
    parts: list[Features] = []
    for tiles in plan:
        last = tiles[-1]
        if tiles[0].octave != octave:
            source, octave = source if next_octave is None else next_octave, tiles[0].octave
            halved = (ceil_div(last.octave_height, 2), ceil_div(last.octave_width, 2))
            next_octave = empty(halved, k.f32, device) if last.octave < plan[-1][-1].octave else None
        parts.append(_batch_features(tiles, source, next_octave, mask, limit, contrast))
        if limit is not None and sum(len(part.scores) for part in parts) > max(limit, _MAX_HELD):
            parts = [merged(parts, limit)]
    return merged(parts, limit)
