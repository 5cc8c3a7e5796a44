from itertools import permutations

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from skimage import data

from tensight.vision import extract, match_features, matching
from tensight.vision.matching import match_images

SHIFT = np.array([16, 8])


@pytest.fixture(scope="module")
def pair():
    """Two crops of one photo: a point of the first lies at that point minus SHIFT in the second."""
    photo = data.astronaut()
    return photo[20:220, 120:360], photo[28:228, 136:376]


@pytest.fixture(scope="module")
def baseline(pair):
    return match_images(*pair, device="cpu")


@pytest.fixture
def no_device_work(monkeypatch):
    monkeypatch.setattr(matching, "placed", lambda *args, **options: pytest.fail("reached the device"))


def share_correct(matches):
    return np.mean(np.linalg.norm(matches.points0 - SHIFT - matches.points1, axis=1) < 1)


def test_a_shifted_photo_is_matched_on_every_device(pair, device):
    matches = match_images(*pair, device=device)
    assert len(matches.points0) > 50
    assert share_correct(matches) > 0.95
    assert matches.inliers.mean() > 0.95


def test_the_homography_of_a_shifted_photo_is_the_shift(pair):
    matches = match_images(*pair, geometry="homography", threshold=1, ratio=None, mutual=False, device="cpu")
    assert_allclose(matches.model[:2, 2], -SHIFT, atol=0.05)
    assert_array_equal(matches.inliers, np.linalg.norm(matches.points0 - SHIFT - matches.points1, axis=1) < 1)
    assert not matches.inliers.all()


def test_without_geometry_every_match_counts_as_an_inlier(pair, baseline):
    matches = match_images(*pair, geometry=None, device="cpu")
    assert matches.model is None
    assert_array_equal(matches.inliers, np.ones(len(baseline.points0), dtype=bool), strict=True)


def test_the_result_is_numpy_with_one_row_for_each_match(baseline):
    count = len(baseline.points0)
    assert (baseline.model.shape, baseline.model.dtype) == ((3, 3), np.float64)
    assert all(type(field) is np.ndarray for field in baseline)
    assert baseline.points0.shape == baseline.points1.shape == (count, 2)
    assert baseline.distances.shape == (count,)
    assert (baseline.inliers.shape, baseline.inliers.dtype) == ((count,), bool)
    assert set(map(tuple, baseline.points0)) < set(map(tuple, baseline.keypoints0))
    assert set(map(tuple, baseline.points1)) < set(map(tuple, baseline.keypoints1))


def test_files_give_the_same_matches_as_their_pixels(pair, baseline, tmp_path):
    for name, pixels in zip(("a.png", "b.png"), pair, strict=True):
        Image.fromarray(pixels).save(tmp_path / name)
    matches = match_images(tmp_path / "a.png", str(tmp_path / "b.png"), device="cpu")
    assert_array_equal(matches.points0, baseline.points0)
    assert_array_equal(matches.points1, baseline.points1)


def test_each_mask_applies_to_its_own_image(pair):
    rows, columns = np.indices(pair[0].shape[:2])
    matches = match_images(*pair, mask0=columns < 120, mask1=rows < 100, device="cpu")
    assert matches.keypoints0[:, 0].max() < 121 < matches.keypoints1[:, 0].max()
    assert matches.keypoints1[:, 1].max() < 101 < matches.keypoints0[:, 1].max()


def test_max_keypoints_limits_each_image(pair):
    matches = match_images(*pair, max_keypoints=30, device="cpu")
    assert len(matches.keypoints0) == len(matches.keypoints1) == 30


def test_without_filters_every_keypoint_is_matched(pair):
    matches = match_images(*pair, ratio=None, mutual=False, device="cpu")
    assert len(matches.points0) == len(matches.keypoints0)


def test_max_distance_drops_the_distant_matches(pair, baseline):
    limit = float(baseline.distances.max()) / 2
    matches = match_images(*pair, max_distance=limit, device="cpu")
    assert_array_equal(matches.points0, baseline.points0[baseline.distances < limit])


@pytest.mark.parametrize("shape", [(64, 64), (1, 1)], ids=["blank", "1x1"])
def test_a_photo_without_features_gives_no_matches(pair, shape):
    empty = np.full(shape, 200, dtype=np.uint8)
    for images in ((empty, pair[0]), (pair[0], empty), (empty, empty)):
        matches = match_images(*images, device="cpu")
        assert matches.points0.shape == matches.points1.shape == (0, 2)
        assert matches.inliers.shape == matches.distances.shape == (0,)
        assert matches.model is None


def test_unrelated_photos_give_no_model_and_hardly_a_match(pair):
    matches = match_images(pair[0], data.gravel()[:200, :240], device="cpu")
    assert matches.model is None
    assert len(matches.points0) < 0.1 * len(matches.keypoints0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("geometry", ["fundamental", "homography"])
@pytest.mark.parametrize("mutual", [True, False])
def test_unfiltered_matches_of_unrelated_photos_give_no_model(geometry, mutual):
    photos = [data.astronaut(), data.camera(), data.brick(), data.coffee(), data.text()]
    for first, second in permutations([extract(photo, device="cpu") for photo in photos], 2):
        matches = match_features(first, second, geometry=geometry, ratio=0.95, mutual=mutual)
        assert matches.model is None
        assert not matches.inliers.any()


@pytest.mark.usefixtures("no_device_work")
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("geometry", "affine"),
        ("threshold", 0),
        ("seed", -1),
        ("max_keypoints", 0),
        ("max_keypoints", 2.5),
        ("ratio", 0),
        ("ratio", 1.5),
        ("ratio", float("nan")),
        ("ratio", "0.8"),
        ("max_distance", -1),
        ("max_distance", float("nan")),
    ],
)
def test_a_bad_option_is_named_before_any_device_work(pair, name, value):
    with pytest.raises(ValueError, match=f"match_images: {name}"):
        match_images(*pair, **{name: value})


@pytest.mark.usefixtures("no_device_work")
def test_a_bad_second_image_or_mask_is_found_before_any_device_work(pair, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.png"):
        match_images(pair[0], tmp_path / "absent.png")
    with pytest.raises(ValueError, match=r"mask: shape \(3, 3\)"):
        match_images(*pair, mask1=np.ones((3, 3)))
