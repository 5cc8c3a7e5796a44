import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import least_squares

import tensight as ts
from benchmarks.ops.pose_scenes import CAMERA, pinhole, pose_scene, rotation_about
from tensight.vision import Camera, triangulate

PARAMS = {
    "SIMPLE_PINHOLE": [500, 320, 240],
    "PINHOLE": [500, 510, 320, 240],
    "SIMPLE_RADIAL": [500, 320, 240, -0.12],
    "RADIAL": [500, 320, 240, -0.2, 0.05],
    "OPENCV": [500, 510, 320, 240, -0.28, 0.07, 0.002, -0.001],
    "FULL_OPENCV": [500, 510, 320, 240, 0.5, -0.1, 0.002, -0.001, 0.01, 0.8, -0.05, 0.02],
    "SIMPLE_RADIAL_FISHEYE": [300, 320, 240, 0.03],
    "RADIAL_FISHEYE": [300, 320, 240, 0.03, -0.01],
    "OPENCV_FISHEYE": [300, 310, 320, 240, 0.03, -0.01, 0.004, -0.001],
    "THIN_PRISM_FISHEYE": [300, 310, 320, 240, 0.03, -0.01, 0.002, -0.001, 0.004, -0.001, 0.003, -0.002],
}
POINTS = np.vstack([[0, 0, 2], pose_scene(99, 1).world])


@pytest.mark.parametrize("model", PARAMS)
def test_projection_is_colmap_s_in_float64(model):
    theirs = pytest.importorskip("pycolmap").Camera(model=model, width=640, height=480, params=PARAMS[model])
    camera = Camera(model, 640, 480, PARAMS[model])
    assert_allclose(pixels := camera.project(POINTS), theirs.img_from_cam(POINTS), atol=1e-9, rtol=0)
    assert_allclose(camera.unproject(pixels), POINTS / np.linalg.norm(POINTS, axis=1)[:, None], atol=1e-12)


@pytest.mark.parametrize("model", PARAMS)
def test_every_pixel_comes_back_from_its_ray_in_float32(model, device):
    camera, pixels = Camera(model, 640, 480, PARAMS[model]), np.mgrid[:641:32, :481:32].T.astype(np.float32)
    rays = camera.unproject(ts.asarray(pixels, device=device))
    assert_allclose(np.asarray(rays), camera.unproject(pixels.astype(np.float64)), atol=2e-6)
    assert_allclose(np.asarray(camera.project(rays)), pixels, atol=1e-3)


def test_what_a_lens_does_not_see_is_nan(device):
    barrel, fisheye = (
        Camera(model, 640, 480, PARAMS[model]) for model in ("SIMPLE_RADIAL", "SIMPLE_RADIAL_FISHEYE")
    )
    points = np.float32([[1, 0, -0.2], [0, 0, 0], [np.nan, 0, 1], [2.8, 0, 1], [1, 0, 1]])
    with ts.on(device):
        assert np.isnan(barrel.project(points)[:, 0]).tolist() == [True, True, True, True, False]
        assert np.isnan(fisheye.project(points)[:, 0]).tolist() == [False, True, True, False, False]
        assert np.isnan(
            barrel.unproject(np.float32([[900, 240], [np.inf, 0], [860, 240]]))[:, 0]
        ).tolist() == [1, 1, 0]
        assert barrel.project(points[:0]).shape == (0, 2)


def test_a_camera_is_a_value():
    camera = Camera("pinhole", 640, 480, np.float32(PARAMS["PINHOLE"]))
    assert {camera} == {pickle.loads(pickle.dumps(camera)), Camera("PINHOLE", 640, 480, PARAMS["PINHOLE"])}
    assert_array_equal(camera.matrix, [[500, 0, 320], [0, 510, 240], [0, 0, 1]])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("FOV", 9, 9, [1]), "model must be one of"),
        (("PINHOLE", 9, 0, [1, 1, 1, 1]), "width and height"),
        (("PINHOLE", 9, 9, [1, 1, 1]), r"PINHOLE has 4 params \(fx, fy, cx, cy\), not 3"),
        (("PINHOLE", 9, 9, [1, -1, 1, 1]), "a focal length must be positive, not -1"),
        (("PINHOLE", 9, 9, [1, 1, np.nan, 1]), "params must be finite"),
    ],
)
def test_an_impossible_camera_is_refused(args, message):
    with pytest.raises(ValueError, match=f"Camera: {message}"):
        Camera(*args)


def views(count, baseline=1.0):
    rng = np.random.default_rng(0)
    rotations = np.array([rotation_about(vector) for vector in rng.normal(0, 0.05, (count, 3))])
    translations = rng.normal(0, baseline, (count, 3)) * [1, 1, 0.3]
    return pinhole(POINTS @ rotations.mT + translations[:, None]), rotations, translations


@pytest.mark.parametrize("count", [2, 5])
def test_triangulation_minimises_the_reprojection_errors(count, device):
    pixels, rotations, translations = views(count)
    pixels += np.random.default_rng(1).normal(0, 1, pixels.shape)
    pixels[: count - 2, ::2] = np.nan
    with ts.on(device):
        found = triangulate(pixels, rotations, translations, CAMERA)
    assert found.in_front.all()

    def residuals(point, n):
        return (pinhole(rotations @ point + translations) - pixels[:, n])[
            np.isfinite(pixels[:, n, 0])
        ].ravel()

    for n in range(6):
        seen, best = np.isfinite(pixels[:, n, 0]), least_squares(residuals, POINTS[n], args=[n])
        assert_allclose(found.points[n], best.x, atol=1e-4)
        assert found.errors[n] == pytest.approx(
            np.linalg.norm(best.fun.reshape(-1, 2), axis=1).mean(), abs=1e-3
        )
        rays = (best.x + (rotations.mT @ translations[..., None])[..., 0])[seen]
        rays /= np.linalg.norm(rays, axis=1, keepdims=True)
        assert found.angles[n] == pytest.approx(np.degrees(np.arccos((rays @ rays.T).min())), abs=1e-3)


@pytest.mark.parametrize(("baseline", "tolerance"), [(1, 2e-5), (0.002, 0.01)])
def test_triangulation_keeps_map_coordinates_and_short_baselines(baseline, tolerance, device):
    pixels, rotations, translations = views(3, baseline)
    origin = np.array([450_000.3, 5_400_000.7, 310.1])
    with ts.on(device):
        found = triangulate(list(pixels), rotations, translations - rotations @ origin, [CAMERA] * 3)
    assert_allclose(found.points - origin, POINTS, atol=tolerance, rtol=0)


@pytest.mark.parametrize("first", ["zeros", "NaN", "far"])
def test_a_first_view_that_is_of_no_use_costs_nothing(first, device):
    pixels, rotations, translations = views(3)
    origin = np.array([4e6, 5e5, 3e6])
    translations -= rotations @ origin
    if first == "far":
        pixels[0], translations[0] = np.nan, translations[0] + 1e5
    else:
        rotations[0] = translations[0] = 0 if first == "zeros" else np.nan
    with ts.on(device):
        found = triangulate(pixels, rotations, translations, CAMERA)
    assert_allclose(found.points - origin, POINTS, atol=1e-4, rtol=0)


def test_points_behind_seen_once_or_without_a_baseline(every_path):
    rotations, translations = [np.eye(3)] * 3, np.array([[0, 0, 0], [-1, 0, 0], [0, 0, 0]])
    pixels = pinhole(np.array([[1, 1, 5], [1, 1, -5], [1, 1, 5], [1, 1, 5]]) + translations[:, None])
    pixels[1:, 2] = pixels[1, 3] = np.nan
    with ts.on(every_path):
        found = triangulate(pixels, rotations, translations, CAMERA)
    assert found.in_front.tolist() == [True, False, False, False]
    assert_allclose(found.points, [[1, 1, 5], [1, 1, -5], [np.nan] * 3, [np.nan] * 3], atol=1e-5)
    assert_allclose(found.errors, [0, 0, np.nan, np.nan], atol=1e-3)


def test_a_batch_of_scenes_on_a_device_with_a_camera_for_each_view(device):
    _, rotations, translations = views(4)
    cameras = [Camera(model, 640, 480, PARAMS[model]) for model in ("OPENCV", "OPENCV_FISHEYE")]
    local = POINTS[1:] @ rotations.mT + translations[:, None]
    pixels = np.array([cameras[n % 2].project(local[n]) for n in range(4)])
    given = (
        ts.asarray(x.reshape(2, 2, *x.shape[1:]), "float32", device)
        for x in (pixels, rotations, translations)
    )
    found = triangulate(*given, cameras)
    assert_allclose(np.asarray(found.points), [POINTS[1:]] * 2, atol=1e-3)
    rotations[3], translations[3] = 2 * rotations[3], 2 * translations[3]
    given = (
        ts.asarray(x.reshape(2, 2, *x.shape[1:]), "float32", device)
        for x in (pixels, rotations, translations)
    )
    expected = [POINTS[1:], POINTS[1:] * np.nan]
    assert_allclose(np.asarray(triangulate(*given, cameras).points), expected, atol=1e-3)


def test_bad_views_are_named():
    pixels, rotations, translations = views(2)
    with pytest.raises(ValueError, match=r"must be \(views, n, 2\), \(views, 3, 3\) and \(views, 3\)"):
        triangulate(pixels, rotations[0], translations, CAMERA)
    with pytest.raises(ValueError, match="two views or more"):
        triangulate(pixels[:1], rotations[:1], translations[:1], CAMERA)
    with pytest.raises(ValueError, match="cameras must be one camera, or 2, not 3"):
        triangulate(pixels, rotations, translations, [CAMERA] * 3)
    for factor in 2, -1:
        with pytest.raises(ValueError, match=r"rotations\[1\] is not a rotation"):
            triangulate(pixels, [rotations[0], factor * rotations[1]], translations, CAMERA)
    with pytest.raises(TypeError, match="rotations holds None"):
        triangulate(pixels, [np.eye(3), None], translations, CAMERA)
