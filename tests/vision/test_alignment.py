"""Refining matches on the images."""

import numpy as np
import pytest
from scipy import ndimage
from skimage import data

import tensight as ts
from tensight.vision.alignment import aligned_points

FIRST = data.gravel()[:200, :240]
LINEAR, SHIFT = np.array([[0.95, -0.35], [0.3, 1.1]]), np.array([75.3, 4.6])


def second():
    """`FIRST` under the affine map, darker, in colour and in 16 bits."""
    sources = (np.indices((320, 300)).T - SHIFT) @ np.linalg.inv(LINEAR).T
    grey = ndimage.map_coordinates(FIRST.astype(float), sources.transpose(2, 0, 1)[::-1], order=3)
    return np.uint16(grey[..., None] * [40, 60, 50] + 9000)


@pytest.mark.slow_in_software
def test_noisy_matches_are_moved_to_their_true_places_and_wrong_ones_are_left(device):
    rng = np.random.default_rng(0)
    points0 = np.float32(rng.uniform(10, [230, 190], (300, 2)))
    true = points0 @ LINEAR.T + SHIFT
    points1 = np.float32(true + rng.uniform(-1, 1, true.shape))
    points1[:20] = [*true[100:117], (0, 0), (319, 299), (319, 0)]
    found = aligned_points(
        [ts.asarray(image, device=device) for image in (FIRST, second())], points0, points1, 1.0
    )
    errors = np.linalg.norm(found - true, axis=1)[20:]
    assert np.median(errors) < 0.1
    assert (errors < 0.2).mean() > 0.95
    assert (found[:20] == points1[:20]).all(axis=1).sum() >= 18


def test_refined_points_are_still_the_keypoints_that_indices_name():
    plain, refined = (
        ts.vision.match_images(FIRST, second(), refine=refine, device="cpu") for refine in (None, True)
    )
    before, after = (
        np.median(np.linalg.norm(found.points0 @ LINEAR.T + SHIFT - found.points1, axis=1))
        for found in (plain, refined)
    )
    assert after < 0.5 * before
    np.testing.assert_array_equal(refined.indices, plain.indices)
    np.testing.assert_array_equal(refined.keypoints1[refined.indices[:, 1]], refined.points1)
