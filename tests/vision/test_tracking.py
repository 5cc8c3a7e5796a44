import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist, pdist
from skimage import data

import tensight as ts
from benchmarks.ops.tracking_scenes import opencv_track, stereo, warped
from support.counting import counting
from tensight.vision import build_pyramid, find_corners, track

PHOTO = data.camera()[100:331, 150:451]


def tracked(device, *args, **options):
    with ts.on(device):
        return track(*args, **options)


@pytest.mark.parametrize("shift", [1, 12])
def test_tracks_are_as_accurate_as_opencv_s(shift, every_path):
    motion = warped(PHOTO, 200, shift=shift)
    ours, theirs = (
        motion.errors(*found) for found in (tracked(every_path, *motion[:3]), opencv_track(*motion[:3]))
    )
    assert np.median(ours) <= 1.05 * np.median(theirs)
    assert np.mean(ours < 0.5) >= np.mean(theirs < 0.5) - 0.02


def test_a_real_stereo_pair_is_tracked_better_than_by_opencv():
    motion = stereo(1000)
    ours, theirs = (motion.errors(*found) for found in (track(*motion[:3]), opencv_track(*motion[:3])))
    assert np.mean(ours < 1) > np.mean(theirs < 1)
    assert np.mean(ours[np.isfinite(ours)] > 1) < np.mean(theirs[np.isfinite(theirs)] > 1)


def test_a_change_of_exposure_moves_nothing(device):
    motion = warped(PHOTO, 100)
    bright = tracked(device, *motion[:3])
    dim = tracked(device, motion.image0, motion.image1.astype(np.uint16) * 4 + 29000, motion.points)
    assert_array_equal(dim.valid, bright.valid)
    assert_allclose(dim.points[dim.valid], bright.points[dim.valid], atol=0.02)


@pytest.mark.parametrize("window", [16, 21])
@pytest.mark.sweep("webgpu", keep=lambda window: window == 16)
def test_a_whole_shift_is_exact_up_to_the_edges(window, device):
    scene = np.uint8(np.kron(np.random.default_rng(0).integers(0, 256, (40, 40)), np.ones((3, 3))))
    points = np.mgrid[0:100:11, 0:91:10].reshape(2, -1).T + np.float32([0.25, 0.0])
    found = tracked(device, scene[2:93, 3:103], scene[:91, 4:104], points, window=window)
    truth = points + np.float32([-1, 2])
    assert_array_equal(found.valid, (truth[:, 0] >= -0.5) & (truth[:, 1] <= 90))
    assert_allclose(found.points[found.valid], truth[found.valid], atol=0.02)


def test_what_cannot_be_followed_is_not_valid(device):
    first = PHOTO.copy()
    first[:60, :60], first[:60, 30:60] = 50, 200
    second = first.copy()
    second[100:, 150:] = PHOTO[::-1, ::-1][100:, 150:]
    covered = find_corners(PHOTO[120:, 170:], 30) + np.float32([170, 120])
    points = [[12, 12], [30, 30], [np.nan, 5], [5, np.inf], [-3, 40], [1e30, 0], *covered]
    assert tracked(device, first, second, points).valid.sum() <= 1
    assert not tracked(device, first, second, points[:6], max_error=None).valid.any()
    assert tracked(device, first[:1, :1], first[:1, :1], [[0, 0]]).valid.tolist() == [False]
    assert tracked(device, first, second, []).points.shape == (0, 2)


def test_a_guess_reaches_past_the_pyramid(device):
    points = find_corners(PHOTO[:, 150:290], 40) + np.float32([150, 0])
    found = tracked(device, PHOTO, np.roll(PHOTO, -140, 1), points, guess=points - [138, 1], levels=2)
    assert found.valid.mean() > 0.8
    assert_allclose(found.points[found.valid], points[found.valid] - [140, 0], atol=0.05)


def test_pyramids_give_the_bits_of_their_images_and_are_not_built_again(device):
    motion = warped(PHOTO, 50)
    expected = tracked(device, *motion[:3])
    pyramids = [build_pyramid(image, device=device) for image in motion[:2]]
    points = ts.asarray(motion.points[:49], device=device)
    with counting() as counts:
        found = track(*pyramids, points)
    assert counts.launches <= 2
    assert found.points.device == points.device
    for ours, wanted in zip(found, expected, strict=True):
        assert_array_equal(np.asarray(ours), wanted[:49])
    assert type(track(pyramids[0], motion.image1, motion.points).points) is np.ndarray


def test_points_past_webgpu_s_launch_limit_are_tracked_in_parts(minimal_webgpu, monkeypatch):
    motion = warped(PHOTO, 50)
    expected = tracked(minimal_webgpu, *motion[:3])
    monkeypatch.setattr(minimal_webgpu, "launch_limit", 2_000_000)
    pyramids = [build_pyramid(image, device=minimal_webgpu) for image in motion[:2]]
    with counting() as counts:
        found = track(*pyramids, motion.points)
    assert counts.launches > 2
    for ours, wanted in zip(found, expected, strict=True):
        assert_array_equal(ours, wanted)


def test_colour_floats_are_tracked_as_their_grey():
    colour = data.astronaut()[:150, 150:350].astype(np.float32) / 255
    grey, points = colour @ np.float32([0.299, 0.587, 0.114]), find_corners(colour, 30)
    assert_allclose(*(track(x[:-3], x[3:], points).points for x in (colour, grey)), atol=1e-3)


def test_corners_are_opencv_s_but_spread_over_the_image(device):
    image = PHOTO.copy()
    image[:, 150:] = image[:, 150:] // 4 + 90
    with ts.on(device):
        corners = find_corners(image, 60, quality=0.001)
    assert (corners.shape, corners.dtype) == ((60, 2), np.float32)
    assert pdist(corners).min() >= 8
    scores = cv2.cornerMinEigenVal(image, 3)
    x, y = corners.astype(int).T
    assert (scores[y, x] >= 0.999 * cv2.dilate(scores, None)[y, x]).all()
    strongest = cv2.goodFeaturesToTrack(image, 60, 0.001, 8)[:, 0]
    assert np.mean(x >= 152) > 0.3 > np.mean(strongest[:, 0] >= 152)


def test_new_corners_keep_to_a_mask_and_away_from_old_ones(device):
    mask = np.zeros(PHOTO.shape, bool)
    mask[:, 100:] = True
    with ts.on(device):
        old = find_corners(PHOTO, 30)
        new = find_corners(build_pyramid(PHOTO), min_distance=12.5, mask=mask, avoid=[*old, [np.nan, 0]])
        assert (
            find_corners(np.full((40, 50), 77, np.uint8)).shape == find_corners(PHOTO[:2, :3]).shape == (0, 2)
        )
    assert len(new) > 20
    assert min(cdist(old, new).min(), pdist(new).min()) >= 12.5
    assert new[:, 0].min() >= 100


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: track(PHOTO, PHOTO[1:], [[1, 1]]), "one height and width"),
        (lambda: track(PHOTO, PHOTO, np.zeros((5, 1, 2))), r"points must be \(n, 2\)"),
        (
            lambda: track(PHOTO, PHOTO, [[1, 1]], guess=np.zeros((2, 2))),
            "guess must have the shape of points",
        ),
        (lambda: track(PHOTO, PHOTO, [[1, 1]], window=33), "window must be"),
        (lambda: track(PHOTO, PHOTO, [[1, 1]], levels=0), "levels must be"),
        (lambda: track(PHOTO, PHOTO, [[1, 1]], max_error=-1), "max_error must be"),
        (lambda: find_corners(PHOTO, -1), "max_corners must be"),
        (lambda: find_corners(PHOTO, min_distance=np.nan), "min_distance must be"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
