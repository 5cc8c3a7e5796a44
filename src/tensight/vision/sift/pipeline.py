"""Runs SIFT's stages over an image's batches of tiles. The host reads one set of counts for each batch."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tensight import kernel as k
from tensight.algorithms.copy import contiguous, copy
from tensight.algorithms.radix_select import largest
from tensight.algorithms.rounding import ceil_div
from tensight.array import Array, empty, from_host, limits
from tensight.graph import fetched, primitive
from tensight.vision.keypoints import Features, merged, no_features, unpadded
from tensight.vision.sift import scale_space
from tensight.vision.sift.describe import WIDTH, describe
from tensight.vision.sift.detect import CONTRAST, detect
from tensight.vision.sift.orient import orient
from tensight.vision.sift.patch import Scene
from tensight.vision.sift.tiles import Tile, as_table, batches

PYRAMID_BYTES = {"cpu": 256 << 20, "cuda": 1 << 30, "webgpu": 512 << 20}
# First guesses at a batch's room, which few photos outgrow.
PIXELS_PER_EXTREMUM = 96
PIXELS_PER_FEATURE = 192
_MOST_HELD = 60_000  # features, before the weakest are dropped

_batches = lru_cache(maxsize=64)(batches)


@primitive
def _run_batch(
    source: Array,
    following: Array | None,
    mask: Array | None,
    *,
    tiles: tuple[Tile, ...],
    extrema: int,
    features: int,
    wanted: int | None,
    contrast: float,
) -> tuple[Features, NDArray[np.int32]]:
    """Padded features, and the counts of extrema, of oriented keypoints and, if `wanted`, of those kept."""
    device = source.device
    counts, table = empty((2 if wanted is None else 3,), k.i32, device), from_host(as_table(tiles), device)
    pyramid = scale_space.build(source, tiles, following)
    scene = Scene(pyramid, table, detect(pyramid, tiles, table, mask, contrast, extrema, counts[:1]))
    oriented = orient(scene, counts[:1], counts[1:2])
    picks = (
        None if wanted is None else largest(oriented.scores, counts[1:2], min(wanted, extrema), counts[2:])
    )
    # A copy, since what is fetched may lie on the host, and the kernels keep reading these.
    return describe(scene, oriented, picks, counts[-1:], features), fetched(copy(counts))


@primitive
def _copied(features: Features) -> Features:
    return Features(*map(copy, features))


def _features_of(
    tiles: tuple[Tile, ...],
    source: Array,
    following: Array | None,
    mask: Array | None,
    wanted: int | None,
    contrast: float,
) -> Features:
    extrema = 256 + tiles[0].layer_size // PIXELS_PER_EXTREMUM
    room = 256 + tiles[0].layer_size // PIXELS_PER_FEATURE
    while True:
        room = min(room, extrema, wanted or room)
        padded, counts = _run_batch(
            source,
            following,
            mask,
            tiles=tiles,
            extrema=extrema,
            features=room,
            wanted=wanted,
            contrast=contrast,
        )
        listed = counts.tolist()
        found = listed[-1]
        if max(listed) <= extrema and found <= room:
            break
        # Powers of two, so that similar photos replay the same plan.
        extrema, room = max(extrema, 1 << max(listed).bit_length()), max(room, 1 << found.bit_length())
    features = unpadded(padded, found)
    # A view would keep all the padding alive for as long as the features are.
    return features if 2 * found >= room else _copied(features)


def sift(image: Array, mask: Array | None, wanted: int | None, contrast: float = CONTRAST) -> Features:
    """The features of an (H, W) or (H, W, C) image, or the `wanted` strongest, ordered by octave and position."""
    device, (height, width) = image.device, image.shape[:2]
    plan = _batches(width, height, min(PYRAMID_BYTES[device.kind], limits.most_per_launch(device, nbytes=1)))
    if not plan:
        return no_features(WIDTH, device)
    source, mask = contiguous(image), None if mask is None else contiguous(mask)
    following, octave = None, -1
    parts: list[Features] = []
    for tiles in plan:
        last = tiles[-1]
        if tiles[0].octave != octave:
            source, octave = source if following is None else following, tiles[0].octave
            halved = (ceil_div(last.octave_height, 2), ceil_div(last.octave_width, 2))
            following = empty(halved, k.f32, device) if last.octave < plan[-1][-1].octave else None
        parts.append(_features_of(tiles, source, following, mask, wanted, contrast))
        if wanted is not None and sum(len(part.scores) for part in parts) > max(wanted, _MOST_HELD):
            parts = [merged(parts, wanted)]
    return merged(parts, wanted)
