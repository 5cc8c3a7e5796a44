"""From a batch of pairs' matches to their rows, with the geometry that COLMAP's own verifier would store."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensight.algorithms.copy import contiguous
from tensight.algorithms.rounding import round_up
from tensight.array import Array, from_host
from tensight.array.trees import tree_map
from tensight.collection import overlays
from tensight.collection.blocks import CAPACITY_STEP, PackedBlock
from tensight.collection.colmap import Configuration, PairRow, pair_ids
from tensight.collection.rotations import cross_matrix, quaternion
from tensight.collection.settings import Settings
from tensight.collection.verification import (
    MatchLists,
    PairGeometries,
    PairPoses,
    pair_geometries,
    pair_poses,
)
from tensight.geometry.camera import lens_records

MIN_INLIERS = 15
"""COLMAP's mapper ignores a pair with fewer."""

# COLMAP's shares of the fundamental matrix's inliers: that a pose must have, and that make a plane the explanation.
_LEAST_FOR_POSE, _MOST_ON_PLANE = 0.95, 0.8


def _on_host(tree: Any) -> Any:
    return tree_map(np.asarray, lambda x: isinstance(x, Array), tree)


def _without_overlays(
    block: PackedBlock, matches: MatchLists, flags: Array, totals: Array
) -> MatchLists | None:
    """On the host, given what `stationary_matches` found. None if no pair has an overlay."""
    suspects, kept = np.flatnonzero(np.asarray(totals) >= overlays.FEWEST), None
    for pair, own_flags in zip(suspects, np.asarray(flags)[suspects] if len(suspects) else (), strict=True):
        (first, length), count = block.spans[:2, pair], matches.counts[pair]
        own, is_still = matches.indices[pair, :count], own_flags[:count]
        if overlays.is_overlay(block.points[first : first + length], block.sizes[pair, 0], own[is_still, 0]):
            kept = kept or MatchLists(*map(np.copy, matches))
            kept.counts[pair] = len(others := own[~is_still])
            kept.indices[pair, : len(others)] = others
    return kept


def _pose_columns(pose: NDArray[np.float64], is_swapped: bool) -> dict[str, NDArray[np.float64]]:
    rotation, translation = pose[:9].reshape(3, 3), pose[9:]
    if is_swapped:
        rotation, translation = rotation.T, -rotation.T @ translation
    essential = cross_matrix(*translation.tolist()) @ rotation
    return {"essential": essential, "rotation": quaternion(rotation), "translation": translation}


def _row(
    pair_id: int,
    pair: int,
    is_swapped: bool,
    matches: MatchLists,
    found: PairGeometries,
    poses: PairPoses | None,
) -> PairRow:
    """COLMAP keeps a pair with the lower id first, so if it `is_swapped` everything is reversed."""

    def stored(lists: MatchLists) -> bytes:
        return bytes(lists.indices[pair, : lists.counts[pair], :: -1 if is_swapped else 1].tobytes())

    inliers, count = found.inliers, found.inliers.counts[pair]
    is_planar, columns = found.on_plane[pair] > _MOST_ON_PLANE * count, {}
    configuration = Configuration.PLANAR_OR_PANORAMIC if is_planar else Configuration.UNCALIBRATED
    if count:
        columns["fundamental"] = found.fundamental[pair].T if is_swapped else found.fundamental[pair]
    if found.on_plane[pair]:
        columns["homography"] = (
            np.linalg.pinv(found.homography[pair]) if is_swapped else found.homography[pair]
        )
    if poses is not None and poses.inliers.counts[pair] >= max(MIN_INLIERS, _LEAST_FOR_POSE * count):
        inliers, count = poses.inliers, poses.inliers.counts[pair]
        columns |= _pose_columns(poses.poses[pair].astype(np.float64), is_swapped)
        is_planar = found.on_plane[pair] > _MOST_ON_PLANE * count
        configuration = Configuration.PLANAR if is_planar else Configuration.CALIBRATED
        configuration = Configuration.PANORAMIC if poses.only_turned[pair] else configuration
    if count < MIN_INLIERS:
        return PairRow(pair_id, stored(matches), b"", Configuration.DEGENERATE)
    blobs = {name: matrix.astype(np.float64).tobytes() for name, matrix in columns.items()}
    return PairRow(pair_id, stored(matches), stored(inliers), configuration, **blobs)


def verified_rows(
    block: PackedBlock, points: Array, matches: MatchLists, settings: Settings
) -> Iterator[PairRow]:
    """`points` are the block's, and they and the `matches` are on the device. Those may end with empty pairs.

    The device's work is done when it returns, and the rows are made as they are read.
    """
    device, counts, used = points.device, np.asarray(matches.counts), slice(len(block.pairs))
    trimmed = contiguous(matches.indices[:, : round_up(int(counts.max()) + 1, CAPACITY_STEP)])
    matches, given = MatchLists(trimmed, matches.counts), MatchLists(np.asarray(trimmed), counts)
    firsts, sizes = np.zeros((len(counts), 2), np.int32), np.ones((len(counts), 2, 2), np.float32)
    firsts[used], sizes[used] = block.spans[::2].T, block.sizes
    located, options, poses = (from_host(firsts, device), points), (settings.threshold, settings.seed), None
    stationary = overlays.stationary_matches(matches, *located, from_host(sizes, device))
    if kept := _without_overlays(block, given, *stationary):
        matches, counts = MatchLists(*(from_host(x, device) for x in kept)), kept.counts
    found = pair_geometries(matches, *located, *options)
    if known := [pair for pair, cameras in enumerate(block.cameras) if all(cameras)]:
        cameras = [camera for pair in known for camera in block.cameras[pair]]
        records = lens_records("collect", "cameras", cameras, (len(cameras),)).reshape(len(known), 2, -1)
        lenses, posed = np.repeat(records[:1], len(counts), 0), np.zeros_like(counts)
        lenses[known], posed[known] = records, counts[known]
        with_cameras = matches._replace(counts=from_host(posed, device))
        poses = pair_poses(with_cameras, *located, from_host(lenses, device), *options)
    results, swapped = _on_host((found, poses)), (block.pairs[:, 0] > block.pairs[:, 1]).tolist()
    return (
        _row(pair_id, n, swapped[n], given, *results)
        for n, pair_id in enumerate(pair_ids(block.pairs).tolist())
    )
