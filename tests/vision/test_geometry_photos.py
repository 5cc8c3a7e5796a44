"""Accuracy on photographs whose geometry is known, beside OpenCV's USAC_MAGSAC on the same matches."""

from itertools import combinations

import numpy as np
import pytest

from benchmarks.ops import quality
from benchmarks.ops.geometry import fountain_errors
from benchmarks.ops.pose_scenes import CAMERA
from tensight.vision import extract, find_fundamental, find_relative_pose, match_features

pytestmark = pytest.mark.usefixtures("shared_data")


def typical(errors, worst):
    """The geometric mean, in which a failure counts as `worst`."""
    return np.exp(np.log(errors.clip(max=worst)).mean())


def test_homographies_place_the_corners_as_well_as_magsac_s():
    ours, theirs = (
        quality.corner_errors(quality.our_matcher("cpu"), fit)
        for fit in (quality.our_fit("homography", "cpu"), quality.magsac_fit("homography"))
    )
    our_counts, their_counts = ((errors[..., None] < [1, 3, 5]).sum(axis=1) for errors in (ours, theirs))
    assert (np.median(our_counts, axis=0) >= [9, 16, 19]).all()
    assert our_counts.sum() >= their_counts.sum()
    # The two are level here, and MAGSAC's figure moves by 3% from one set of shuffles to another.
    assert typical(ours, 20) <= 1.03 * typical(theirs, 20)


def test_fundamental_matrices_agree_with_the_true_cameras_as_well_as_magsac_s():
    ours, theirs = (
        fountain_errors("cpu", fit)
        for fit in (quality.our_fit("fundamental", "cpu"), quality.magsac_fit("fundamental"))
    )
    assert np.isfinite(ours).all()
    assert typical(ours, 5) <= typical(theirs, 5)


def test_a_fundamental_matrix_rests_on_a_wall_but_not_on_the_fountain(shared_data):
    for folder, names, planar in (
        ("homography/wall", ("img1.png", "img3.png"), True),
        ("fountain/images", ("0004.jpg", "0005.jpg"), False),
    ):
        points = quality.our_matcher("cpu")(*(shared_data / folder / name for name in names))
        assert find_fundamental(*points).planar is planar


@pytest.mark.parametrize("geometry", ["fundamental", "homography"])
def test_photos_of_different_scenes_give_no_model(shared_data, geometry):
    features = [extract(path, device="cpu") for path in sorted(shared_data.glob("homography/*/img1.png"))]
    assert len(features) > 1
    for pair in combinations(features, 2):
        assert (found := match_features(*pair, geometry=geometry)).model is None
        assert find_relative_pose(found.points0, found.points1, CAMERA, CAMERA).rotation is None
