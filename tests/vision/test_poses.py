import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensight as ts
from benchmarks.ops.pose_scenes import CAMERA, pinhole, pose_error, pose_scene, rotation_about, rotation_error
from support.counting import counting
from tensight.vision import (
    Camera,
    find_absolute_pose,
    find_affine,
    find_fundamental,
    find_homography,
    find_relative_pose,
    find_rigid,
)

MAP_ORIGIN = np.array([450_000.3, 5_400_000.7, 310.1])
FISHEYE = Camera("OPENCV_FISHEYE", 1000, 1000, [250, 251, 500, 490, 0.02, -0.004, 0, 0])


@pytest.fixture
def on_device(device):
    with ts.on(device):
        yield


def relative(made, **options):
    return find_relative_pose(made.points0, made.points1, CAMERA, CAMERA, **options)


def centre_error(pose, made, origin=0):
    return np.linalg.norm(pose.rotation.T @ pose.translation + origin - made.rotation.T @ made.translation)


def moved(made, scale=1.0):
    """The scene's points in the second camera's frame, with 1 cm of noise, and wrong where its matches are."""
    rng = np.random.default_rng(1)
    points = scale * made.world @ made.rotation.T + made.translation + rng.normal(0, 0.01, made.world.shape)
    return np.where(made.right[:, None], points, rng.permutation(points))


@pytest.mark.parametrize(("share", "noise", "limit"), [(0.25, 0.3, 0.3), (0.6, 0, 1e-3)])
def test_a_relative_pose_is_found_among_outliers(share, noise, limit, on_device):
    made = pose_scene(500, share, noise=noise)
    pose = relative(made, max_samples=8192)
    assert pose_error(pose, made.rotation, made.translation) < limit
    assert pose.inliers[made.right].mean() > 0.98
    assert pose.inliers[~made.right].mean() < 0.02
    assert not pose.planar
    assert not pose.rotation_only
    assert_allclose(pose.rotation @ pose.rotation.T, np.eye(3), atol=1e-10)
    assert np.linalg.norm(pose.translation) == pytest.approx(1)


@pytest.mark.parametrize("shift", [(1, 0, 0), (0, -1, 0), (0, 0, 1), (0, 0, -0.1), (0.1, 0, 0)])
@pytest.mark.parametrize("turn", [(0, 0, 0), (0, 0, 1e6)], ids=["upright", "upside down"])
def test_a_motion_along_an_axis_is_no_special_case(shift, turn):
    world, rotation = pose_scene(300, 1).world, rotation_about(np.array(turn))
    pose = find_relative_pose(
        pinhole(world), pinhole(world @ rotation.T + shift), CAMERA, CAMERA, threshold=0.5
    )
    assert pose_error(pose, rotation, np.array(shift)) < 0.01


def test_a_match_behind_the_cameras_is_no_inlier(on_device):
    made = pose_scene(300, 1, noise=0)
    made.points1[:30] = pinhole(-made.world[:30] @ made.rotation.T + made.translation)
    assert_array_equal(relative(made).inliers, np.arange(300) >= 30)


@pytest.mark.parametrize("noise", [0, 0.3, 0.8])
def test_a_plane_and_a_camera_that_only_turned_are_told_apart(noise, on_device):
    flat, turned = pose_scene(300, 0.7, noise=noise, flat=1), pose_scene(300, 0.7, noise=noise, baseline=0)
    assert relative(flat, max_samples=512)[3:] == (True, False)
    pose = relative(turned, max_samples=512)
    assert pose[3:] == (False, True)
    assert rotation_error(pose.rotation, turned.rotation) < 0.05
    assert not pose.translation.any()
    assert pose.inliers[turned.right].mean() > 0.7
    assert not pose.inliers[~turned.right].any()


def test_a_dominant_plane_with_parallax_beside_it_gives_the_true_pose():
    for seed in range(20):
        made = pose_scene(300, 0.7, seed, flat=0.85)
        assert pose_error(pose := relative(made), made.rotation, made.translation) < 0.6, seed
        assert not pose.planar


@pytest.mark.slow_in_software
@pytest.mark.parametrize(
    ("options", "planar"),
    [({}, False), ({"flat": 0.85}, False), ({"flat": 1}, True), ({"baseline": 0}, True)],
)
def test_a_fundamental_matrix_says_whether_it_rests_on_one_plane(options, planar, on_device):
    points = pose_scene(300, 0.7, **options)[:2]
    _, _ = found = find_fundamental(*points)
    assert found.planar is planar
    assert ts.vision.find_geometry_padded(*np.array(points)[:, None]).planar.tolist() == [planar]


def test_fisheye_cameras_use_the_rays_behind_them(on_device):
    made, rng = pose_scene(300, 0.7), np.random.default_rng(0)
    world = rng.normal(0, 5, (3000, 3))
    views = np.array([world, world @ made.rotation.T + made.translation])
    cosines = (views[..., 2] / np.linalg.norm(views, axis=2)).min(axis=0)
    views = views[:, cosines > -0.3][:, :300].astype(np.float32)
    points0, points1 = FISHEYE.project(views) + rng.normal(0, 0.2, (2, 300, 2))
    points1[~made.right] = rng.uniform(100, 900, (90, 2))
    behind = made.right & (views[1, :, 2] < 0)
    assert behind.sum() > 20
    for pose in (
        find_relative_pose(points0, points1, FISHEYE, FISHEYE),
        find_absolute_pose(points1, views[0], FISHEYE),
    ):
        assert pose_error(pose, made.rotation, made.translation) < 0.2
        assert pose.inliers[behind].mean() > 0.95


@pytest.mark.parametrize(("share", "flat"), [(0.15, 0), (0.6, 1)])
def test_an_absolute_pose_loses_nothing_in_map_coordinates(share, flat, on_device):
    made = pose_scene(500, share, flat=flat)
    near = find_absolute_pose(made.points1, made.world, CAMERA)
    assert centre_error(near, made) < 0.005
    assert_array_equal(near.inliers, made.right)
    world = made.world + MAP_ORIGIN
    world[np.flatnonzero(~made.right)[::2]] = 0  # as a missing point is often written
    far = find_absolute_pose(made.points1, world, CAMERA)
    assert centre_error(far, made, MAP_ORIGIN) == pytest.approx(centre_error(near, made), abs=2e-5)


@pytest.mark.parametrize("unit", [1e-3, 1e4, 1e12])
def test_the_world_s_unit_does_not_matter(unit):
    made = pose_scene(100, 0.6, noise=0)
    pose = find_absolute_pose(made.points1, made.world * unit, CAMERA)
    assert_allclose(pose.translation / unit, made.translation, atol=1e-4)


def test_a_marker_s_four_corners_give_its_pose(on_device):
    corners, rotation = (
        np.array([[0, 0, 0], [0.1, 0, 0], [0.1, 0.1, 0], [0, 0.1, 0]]),
        rotation_about([0.2, 0.1, 0.3]),
    )
    for turn in np.eye(3), rotation:
        pose = find_absolute_pose(pinhole(corners @ turn.T + [0.05, 0, 0.8]), corners, CAMERA, max_samples=64)
        assert pose_error(pose, turn, np.array([0.05, 0, 0.8])) < 0.02


@pytest.mark.parametrize(("side", "width", "tilt"), [(7, 25, 0), (7, 80, 1.3), (2, 15, 0.4)])
def test_a_small_exact_target_is_not_taken_for_a_line(side, width, tilt):
    grid = np.column_stack([np.indices((side, side)).reshape(2, -1).T / (side - 1), np.zeros(side**2)])
    rotation, shift = rotation_about([tilt, 0, 1e-9]), np.array([0, 0, CAMERA[0, 0] / width])
    pixels = pinhole(grid @ rotation.T + shift)
    assert pose_error(find_absolute_pose(pixels, grid, CAMERA), rotation, shift) < 0.5
    assert find_homography(100 * grid[:, :2], pixels).inliers.all()


def test_a_corridor_in_earth_centred_millimetres_is_not_taken_for_a_line():
    points, rotation = (
        np.random.default_rng(0).uniform(0, (2e5, 4e3, 4e3), (300, 3)),
        pose_scene(9, 1).rotation,
    )
    found = find_rigid(points + 4e9, points @ rotation.T - 4e9, threshold=1e3, scale=True)
    assert rotation_error(found.rotation, rotation) < 1e-3


def test_a_distorted_camera_is_allowed_for():
    made, camera = (
        pose_scene(200, 1),
        Camera("OPENCV", 1600, 1080, [900, 880, 800, 540, -0.2, 0.05, 0.002, -0.001]),
    )
    pixels = camera.project(made.world @ made.rotation.T + made.translation)
    for pose in (
        find_absolute_pose(pixels, made.world, camera),
        find_relative_pose(pinhole(made.world), pixels, CAMERA, camera),
    ):
        assert pose_error(pose, made.rotation, made.translation) < 1e-3


@pytest.mark.slow_in_software
@pytest.mark.parametrize("scale", [1.0, 2.5])
def test_a_rigid_motion_or_a_similarity_between_map_coordinates(scale, on_device):
    made = pose_scene(300, 0.3)
    source, target = made.world - MAP_ORIGIN, moved(made, scale) + MAP_ORIGIN
    found = find_rigid(source, target, threshold=0.05, scale=scale != 1)
    assert found.scale == pytest.approx(scale, rel=1e-3 if scale != 1 else 0)
    assert rotation_error(found.rotation, made.rotation) < 0.1
    errors = np.linalg.norm(found.scale * source @ found.rotation.T + found.translation - target, axis=1)
    assert_array_equal(found.inliers, errors < 0.05)
    assert errors[made.right].mean() < 0.018  # that of the noise is 0.016


@pytest.mark.slow_in_software
def test_an_affine_map_is_the_least_squares_fit_of_its_inliers(on_device):
    made, matrix = pose_scene(300, 0.3), np.array([[1.2, -0.4, 30], [0.3, 0.7, -200]])
    source = np.column_stack([made.points0, np.ones(300)])
    target = np.where(made.right[:, None], source @ matrix.T, made.points1)
    target += np.random.default_rng(0).normal(0, 0.3, (300, 2))
    model, inliers = find_affine(made.points0, target)
    assert_array_equal(inliers, made.right)
    best = np.linalg.lstsq(source[inliers], target[inliers])[0]
    assert_allclose(source @ model.T, np.column_stack([source @ best, np.ones(300)]), atol=0.02)
    assert_allclose(find_affine(made.points0[:3], (source @ matrix.T)[:3]).model[:2], matrix, rtol=1e-4)


def test_affine_maps_come_in_batches():
    points = np.array(pose_scene(60, 1)[:2])
    found = ts.vision.find_geometry_padded(points, 2 * points + 5, [60, 3], geometry="affine")
    assert_allclose(found.models, [[[2, 0, 5], [0, 2, 5], [0, 0, 1]], np.zeros((3, 3))], atol=1e-3)


def test_a_few_points_off_a_line_are_enough():
    points = np.vstack(
        [np.linspace((100, 100), (900, 500), 10), [[50, 700], [800, 40], [500, 600], [300, 20]]]
    )
    assert find_homography(points, 1.1 * points + 9).inliers.all()


FITS = {
    "relative": lambda a, b, x, y: find_relative_pose(a, b, CAMERA, CAMERA, max_samples=512),
    "absolute": lambda a, b, x, y: find_absolute_pose(b, x, CAMERA, max_samples=512),
    "similarity": lambda a, b, x, y: find_rigid(x, y, threshold=0.05, scale=True, max_samples=512),
    "affine": lambda a, b, x, y: find_affine(a, b, max_samples=512),
    "homography": lambda a, b, x, y: find_homography(a, b, max_samples=512),
    "fundamental": lambda a, b, x, y: find_fundamental(a, b, max_samples=512),
}


def degenerate_matches():
    """Two views' pixels and two frames' points that determine no model, by name."""
    made, rng = pose_scene(100, 0), np.random.default_rng(0)
    line = np.linspace((-2, -1, 5), (2, 1, 8), 100)
    unrelated = made.points0, made.points1, made.world, moved(made)

    def seen(world, noise=0.0):
        other = world @ made.rotation.T + made.translation
        pixels = [pinhole(view) + rng.normal(0, noise, (len(world), 2)) for view in (world, other)]
        return *pixels, world, other + rng.normal(0, noise / 100, other.shape)

    return {
        "none": seen(made.world[:0]),
        "two": seen(made.world[:2]),
        "one, repeated": seen(made.world[np.zeros(100, int)]),
        "three, repeated": seen(made.world[np.arange(100) % 3]),
        "in line": seen(line),
        "nearly in line": seen(line, 0.3),
        "nearly in line, a few less so": seen(line, np.where(np.arange(100) % 25, 0.02, 0.8)[:, None]),
        "in line, among outliers": [
            np.concatenate(each) for each in zip(seen(line, 0.3), unrelated, strict=True)
        ],
        "not finite": [each * np.where(np.arange(100) % 2, np.nan, np.inf)[:, None] for each in unrelated],
        "unrelated": unrelated,
    }


@pytest.mark.parametrize(
    "name",
    [*list(FITS)[:2], *(pytest.param(name, marks=pytest.mark.slow_in_software) for name in list(FITS)[2:])],
)
def test_degenerate_matches_give_no_model(name, on_device):
    for case, matches in degenerate_matches().items():
        found = FITS[name](*matches)
        assert found[0] is None, case
        assert_array_equal(found.inliers, np.zeros(len(matches[0]), bool), strict=True)


@pytest.mark.slow_in_software
@pytest.mark.parametrize("kind", ["relative_pose", "absolute_pose", "rigid"])
def test_a_batch_gives_the_bits_of_its_single_sets(kind, on_device):
    scenes, counts = (
        [pose_scene(130, share, seed) for seed, share in enumerate([0.6, 1, 0.9, 0])],
        [130, 2, 40, 90],
    )
    sides = {
        "relative_pose": lambda m: m[:2],
        "absolute_pose": lambda m: m[1:3],
        "rigid": lambda m: (m.world, moved(m, 2)),
    }
    first, second = (
        np.stack([sides[kind](m)[0] for m in scenes]),
        np.stack([sides[kind](m)[1] for m in scenes]),
    )
    matrices = np.array([CAMERA + np.diag([n, n, 0]) for n in range(4)])
    cameras = {"relative_pose": [matrices] * 2, "absolute_pose": [matrices], "rigid": []}[kind]
    options = {"seed": 5, "max_samples": 512} | (
        {"threshold": 0.05, "scale": True} if kind == "rigid" else {}
    )
    batch = getattr(ts.vision, f"find_{kind}_padded")(first, second, *cameras, counts, **options)
    assert (batch.inlier_counts > 0).tolist() == [True, False, True, False]
    for n, count in enumerate(counts):
        alone = getattr(ts.vision, f"find_{kind}")(
            first[n, :count], second[n, :count], *(c[n] for c in cameras), **options
        )
        assert_array_equal(batch.rotations[n], 0 if alone.rotation is None else alone.rotation)
        assert_array_equal(batch.translations[n], 0 if alone.rotation is None else alone.translation)
        assert_array_equal(batch.inliers[n], np.pad(alone.inliers, (0, 130 - count)))


@pytest.mark.slow_in_software
def test_arrays_on_a_device_give_arrays_there_also_when_compiled(device):
    made = pose_scene(100, 0.7)
    pixels, world = (ts.asarray(x, "float32", device) for x in made[1:3])
    pose = find_absolute_pose(pixels, world, CAMERA)
    assert [(x.device, x.dtype) for x in pose] == [
        (world.device, np.dtype(name)) for name in ("f4", "f4", "?")
    ]
    assert pose_error(pose, made.rotation, made.translation) < 0.2
    batch = ts.compile(lambda a, b: ts.vision.find_absolute_pose_padded(a, b, CAMERA))(
        pixels[None], world[None]
    )
    assert_allclose(np.asarray(batch.translations)[0], np.asarray(pose.translation), atol=1e-5)


@pytest.mark.slow_in_software
@pytest.mark.parametrize("has_float64", [True, False])
def test_a_batch_keeps_map_coordinates_with_or_without_float64_on_the_device(
    has_float64, device, monkeypatch
):
    made = pose_scene(100, 0.7, noise=0)
    with ts.on(device) as chosen:
        if not has_float64:
            monkeypatch.setattr(chosen, "supports", lambda dtype: dtype.itemsize < 8)
        found = ts.vision.find_absolute_pose_padded(made.points1[None], made.world[None] + MAP_ORIGIN, CAMERA)
    assert centre_error(ts.vision.AbsolutePose(*(each[0] for each in found[:3])), made, MAP_ORIGIN) < 1e-4


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
def test_float64_on_a_device_keeps_map_coordinates(device):
    made = pose_scene(100, 0.7, noise=0)
    pose = find_absolute_pose(
        *(ts.asarray(x, device=device) for x in (made.points1, made.world + MAP_ORIGIN)), CAMERA
    )
    assert centre_error(type(pose)(*map(np.asarray, pose)), made, MAP_ORIGIN) < 1e-4


def test_new_cameras_counts_and_seeds_plan_nothing():
    made = pose_scene(120, 0.9)
    relative(made)
    with counting() as counts:
        find_relative_pose(made.points0[:99], made.points1[:99], FISHEYE, CAMERA, seed=7)
    assert counts.plans == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda a, x: find_relative_pose(a, a[1:], CAMERA, CAMERA),
            r"must both be \(n, 2\), not \(9, 2\) and \(8, 2\)",
        ),
        (
            lambda a, x: find_absolute_pose(x, a, CAMERA),
            r"points2d and points3d must be \(n, 2\) and \(n, 3\), not \(9, 3\)",
        ),
        (lambda a, x: find_rigid(x, a, threshold=1), r"must both be \(n, 3\)"),
        (lambda a, x: find_rigid(x, x, threshold=None), "threshold must be"),
        (lambda a, x: find_relative_pose(a, a, CAMERA, CAMERA.T), r"camera1 must be \[\[fx, skew, cx\]"),
        (lambda a, x: find_absolute_pose(a, x, np.diag([0, 1, 1])), "positive focal lengths"),
        (lambda a, x: find_absolute_pose(a, x, np.eye(4)), "camera must be a Camera or a 3x3 matrix"),
        (lambda a, x: ts.vision.find_absolute_pose_padded([a], [x], [CAMERA] * 2), "one camera, or 1, not 2"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.zeros((9, 2)), np.zeros((9, 3)))
