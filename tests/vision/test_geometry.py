import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensight as ts
from benchmarks.ops.geometry_scenes import ERRORS, mapped, sampson_errors, scene, transfer_errors
from tensight.geometry import search
from tensight.vision import find_fundamental, find_homography

FIND = {"homography": find_homography, "fundamental": find_fundamental}
THRESHOLDS = {"homography": 3, "fundamental": 1}
both = pytest.mark.parametrize("geometry", FIND)


def find(geometry, device, points0, points1, **options):
    with ts.on(device):
        return FIND[geometry](points0, points1, **options)


def scattered(count, seed=0):
    return np.random.default_rng(seed).uniform(0, 1000, (count, 2))


def assert_no_model(found, count):
    assert found.model is None
    assert_array_equal(found.inliers, np.zeros(count, dtype=bool), strict=True)


@both
def test_the_model_is_found_among_three_times_as_many_outliers(geometry, every_path):
    made = scene(geometry, 2000, 0.25)
    model, inliers = find(geometry, every_path, *made[:2])
    assert made.error(geometry, model) < 0.1
    assert inliers[made.right].mean() > 0.99
    assert inliers[~made.right].mean() < 0.02


@both
@pytest.mark.parametrize("count", [30, 255, 257, 1001])
def test_the_inliers_are_the_matches_within_the_threshold(geometry, count, device):
    made = scene(geometry, count, 0.8, noise=0.7)
    model, inliers = find(geometry, device, *made[:2], threshold=1.5)
    errors = ERRORS[geometry](model, *made[:2])
    clear = np.abs(errors - 1.5) > 0.01
    assert_array_equal(inliers[clear], errors[clear] < 1.5)
    assert inliers.mean() > 0.4


@both
def test_exact_matches_give_the_model_to_float32_rounding(geometry, device):
    made = scene(geometry, 200, 0.6, noise=0)
    assert made.error(geometry, find(geometry, device, *made[:2]).model) < 1e-3


@both
def test_the_search_seldom_fails_at_a_quarter_inliers(geometry):
    scenes = [scene(geometry, 2000, 0.25, seed) for seed in range(100)]
    errors = [made.error(geometry, FIND[geometry](*made[:2]).model) for made in scenes]
    assert np.quantile(errors, 0.97) < 0.15


def test_the_matrices_have_their_documented_form(device):
    homography = find("homography", device, *scene("homography", 100, 0.8)[:2]).model
    assert (homography.shape, homography.dtype, homography[2, 2]) == ((3, 3), np.float32, 1)
    fundamental = find("fundamental", device, *scene("fundamental", 100, 0.8)[:2]).model.astype(np.float64)
    assert np.linalg.norm(fundamental) == pytest.approx(1)
    values = np.linalg.svd(fundamental * np.outer([1e3, 1e3, 1], [1e3, 1e3, 1]), compute_uv=False)
    assert values[2] < 1e-6 * values[1]


@pytest.mark.parametrize("seed", range(4))
def test_a_dominant_plane_does_not_hide_the_rest_of_the_scene(seed, device):
    made = scene("fundamental", 1000, 0.7, seed, flat=0.95)
    model, _ = find("fundamental", device, *made[:2])
    assert made.error("fundamental", model, made.right & ~made.flat) < 0.4


@pytest.mark.parametrize("noise", [0, 0.3])
def test_a_flat_scene_gets_a_fundamental_matrix_that_fits_it(noise, device):
    made = scene("fundamental", 500, 0.7, noise=noise, flat=1)
    model, inliers = find("fundamental", device, *made[:2])
    assert made.error("fundamental", model) < 0.15
    assert inliers[made.right].mean() > 0.98
    assert inliers[~made.right].mean() < 0.1


@both
@pytest.mark.parametrize(
    "matrix",
    [
        [[1, 0, 0], [0, 1, 0], [0, 0, 1]],
        [[1, 0, 16], [0, 1, -8], [0, 0, 1]],
        [[0, -4, 0], [4, 0, 0], [0, 0, 1]],
        [[-1, 0, 999], [0, 1, 0], [0, 0, 1]],
        [[0, 0, 1e5], [0, 300, 0], [1, 0, 0]],
    ],
    ids=["same", "shifted", "rotated and zoomed", "mirrored", "origin to infinity"],
)
def test_special_warps_keep_every_match(geometry, matrix, device):
    points = scattered(100).round() + 200
    moved = mapped(np.array(matrix), points)
    model, inliers = find(geometry, device, points, moved)
    assert inliers.all()
    assert ERRORS[geometry](model, points, moved).max() < 0.01


@pytest.mark.parametrize("shift", [(1, 0, 0), (0, 1, 0), (0, 0, 1)], ids=["sideways", "upward", "forward"])
def test_a_camera_that_moves_along_an_axis(shift, device):
    world = np.random.default_rng(0).uniform((-3, -2, 4), (3, 2, 10), (200, 3))
    points0, points1 = (900 * view[:, :2] / view[:, 2:] for view in (world, world + shift))
    model, _ = find("fundamental", device, points0, np.vstack([points1[:150], points1[150:][::-1]]))
    assert sampson_errors(model, points0, points1).mean() < 0.02


@both
@pytest.mark.parametrize(("scale", "offset"), [(1e-3, 0), (1e3, 0), (1, 2e4)])
def test_the_units_and_the_origin_do_not_matter(geometry, scale, offset, device):
    made = scene(geometry, 300, 0.6)
    points = [some * scale + offset for some in made[:2]]
    inliers = find(geometry, device, *points, threshold=THRESHOLDS[geometry] * scale).inliers
    assert np.mean(inliers == made.right) > 0.98


@both
def test_wild_and_non_finite_points_are_outliers_that_disturb_nothing(geometry, device):
    made = scene(geometry, 300, 0.8)
    spoilt = made.points0.copy()
    spoilt[:60:10, 0] = [np.nan, np.inf, -np.inf, 3e38, 1e8, -1e6]
    spoilt[100:200] = np.nan
    model, inliers = find(geometry, device, spoilt, made.points1)
    assert made.error(geometry, model) < 0.2
    assert not inliers[:40:10].any()
    assert not inliers[100:200].any()


@both
@pytest.mark.parametrize("count", [0, 1, 3, 5, 7, 8, 20, 300])
def test_too_few_or_unrelated_points_give_no_model(geometry, count, device):
    assert_no_model(find(geometry, device, scattered(count, 1), scattered(count, 2)), count)


@both
def test_unrelated_points_give_no_model_however_they_are_spread(geometry):
    for seed in range(30):
        rng = np.random.default_rng(seed)
        count = int(10 ** rng.uniform(1, 3.5))
        even = scattered(count, seed), scattered(count, seed + 100)
        clumped = [some[rng.integers(0, 5, count)] + rng.normal(0, 8, (count, 2)) for some in even]
        repeated = [some[np.arange(count) // 3] for some in even]
        many_to_few = even[0], even[1][rng.integers(0, 6, count)]
        for points in even, clumped, repeated, many_to_few:
            assert_no_model(FIND[geometry](*points), count)


@both
def test_points_that_coincide_or_lie_in_line_give_no_model(geometry, device):
    line = scattered(50)[:, :1] * [1, 0.5]
    for points in np.ones((50, 2)), line, np.full((50, 2), np.nan):
        assert_no_model(find(geometry, device, points, points + 5), 50)


def test_a_masked_array_is_refused():
    points = np.ma.masked_greater(scattered(20), 100)
    with pytest.raises(TypeError, match="find_homography: a masked array"):
        ts.vision.find_homography(points, points)


@pytest.mark.parametrize("count", [0, 100])
def test_points_on_a_device_give_the_result_of_those_on_the_host(count, device):
    points = [each[:count].astype(np.float32) for each in scene("homography", 100, 0.7)[:2]]
    with ts.on(device):
        expected = ts.vision.find_homography(*points, seed=3)
    found = ts.vision.find_homography(*(ts.asarray(each, device=device) for each in points), seed=3)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_four_matches_give_the_homography_through_them(device):
    square, sheet = [[0, 0], [100, 0], [100, 100], [0, 100]], [[31, 20], [400, 55], [380, 290], [10, 350]]
    model, inliers = find("homography", device, square, sheet)
    assert inliers.all()
    assert transfer_errors(model, np.array(square), np.array(sheet)).max() < 1e-3


@pytest.mark.parametrize(("geometry", "count"), [("homography", 6), ("fundamental", 12)])
def test_a_few_right_matches_are_enough(geometry, count, device):
    assert find(geometry, device, *scene(geometry, count, 1, noise=0.1)[:2]).inliers.all()


@both
def test_a_dense_grid_of_matches_is_not_taken_for_repeats(geometry):
    grid = np.indices((60, 80)).reshape(2, -1).T
    assert FIND[geometry](grid, grid * 1.1 + 3).inliers.all()


@both
def test_a_seed_gives_the_same_bits_every_time(geometry, device):
    points = scene(geometry, 300, 0.5)[:2]
    first, *others = (find(geometry, device, *points, seed=2**70) for _ in range(4))
    for other in others:
        assert_array_equal(other.model, first.model)
        assert_array_equal(other.inliers, first.inliers)


def test_seeds_draw_different_samples_and_more_samples_find_more():
    points = scene("homography", 500, 0.2)[:2]
    few, many = (
        sum(find_homography(*points, seed=seed, max_samples=most).model is not None for seed in range(20))
        for most in (200, 10_000)
    )
    assert 0 < few < many == 20


def test_device_arrays_of_any_layout_give_device_arrays(device):
    made = scene("homography", 100, 0.7)
    expected = find("homography", device, *made[:2])
    table = ts.asarray(np.hstack(made[:2])[::-1].copy(), device=device)
    found = find_homography(table[::-1, :2], table[::-1, 2:])
    for array, wanted in zip(found, expected, strict=True):
        assert array.device is table.device
        assert_array_equal(np.asarray(array), wanted, strict=True)


def test_new_counts_and_seeds_reuse_the_search_s_plan(monkeypatch):
    points0, points1 = scene("homography", 120, 0.9)[:2]
    find_homography(points0, points1)
    monkeypatch.setattr(search, "_rounds", lambda *args: pytest.fail("planned again"))
    assert find_homography(points0[:99], points1[:99], seed=9).model is not None


def test_integer_points_are_taken():
    points = scattered(30).astype(np.int16)
    assert_allclose(find_homography(points, points + 9).model[:2, 2], 9, atol=1e-3)


@both
@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        (((9, 2), (8, 2)), {}, r"points0 and points1 .* \(9, 2\) and \(8, 2\)"),
        (((9, 3), (9, 3)), {}, r"points0 and points1 must both be \(n, 2\)"),
        (((), ()), {}, "points0 and points1"),
        (((9, 2), (9, 2)), {"threshold": 0}, "threshold"),
        (((9, 2), (9, 2)), {"threshold": np.nan}, "threshold"),
        (((9, 2), (9, 2)), {"threshold": "1"}, "threshold"),
        (((9, 2), (9, 2)), {"seed": -1}, "seed"),
        (((9, 2), (9, 2)), {"seed": 0.5}, "seed"),
        (((9, 2), (9, 2)), {"max_samples": 0}, "max_samples"),
    ],
)
def test_bad_arguments_are_named(geometry, shapes, options, message):
    with pytest.raises(ValueError, match=f"find_{geometry}: {message}"):
        FIND[geometry](*map(np.zeros, shapes), **options)


def test_more_matches_than_the_device_takes_are_refused():
    points = np.broadcast_to(np.float32(0), (2**24 + 1, 2))
    with pytest.raises(ValueError, match="find_homography: cpu takes 16,777,216 matches"):
        find_homography(points, points)


def test_replace_keeps_planar():
    for result in ts.vision.Geometry(None, 1), ts.vision.PaddedGeometry(None, 1, 2):
        changed = result._replace(planar=True)._replace(inliers=3)
        assert (changed.planar, changed.inliers, bool(result.planar)) == (True, 3, False)
