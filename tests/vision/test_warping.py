import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import map_coordinates
from skimage import data

import tensight as ts
from benchmarks.ops.geometry_scenes import mapped
from tensight.vision import Camera, resize, undistort, warp

PHOTO = data.astronaut()[60:151, 170:297].astype(np.float32) / 255
HOMOGRAPHY = np.array([[1.1, 0.2, -9], [-0.1, 0.9, 14], [1e-3, -5e-4, 1]])


def sampled(source_of, size):
    """The photo in float64, at the source of each (x, y)."""
    x, y = source_of(np.indices(size)[::-1].reshape(2, -1).T.astype(float)).T
    planes = [
        map_coordinates(np.float64(plane), [y, x], order=1, mode="grid-constant") for plane in PHOTO.T.mT
    ]
    return np.stack(planes, -1).reshape(*size, 3)


def test_warp_takes_each_pixel_through_the_homography(device):
    expected = sampled(lambda pixels: mapped(np.linalg.inv(HOMOGRAPHY), pixels), (101, 117))
    image = ts.asarray(PHOTO, device=device)
    for matrix in HOMOGRAPHY, -1e-20 * HOMOGRAPHY, ts.asarray(HOMOGRAPHY, "float32", device):
        assert_allclose(np.asarray(warp(image, matrix, (101, 117))), expected, atol=1e-4)


def test_a_grey_image_of_bytes_keeps_its_shape_and_its_values(device):
    grey = data.camera()[:91, :127]
    with ts.on(device):
        assert_array_equal(warp(grey, np.eye(3)), grey, strict=True)


@pytest.mark.parametrize("model", ["OPENCV", "OPENCV_FISHEYE"])
def test_undistort_gives_a_pinhole_camera_s_image(model, device):
    camera = Camera(model, 127, 91, [90, 95, 60, 47, -0.1, 0.03, 0.002, -0.001])
    wide = Camera("SIMPLE_PINHOLE", 100, 80, [50, 50, 40])
    for new, size in (None, (91, 127)), (wide, (80, 100)):
        pinhole = new or Camera("PINHOLE", 127, 91, camera.params[:4])
        expected = sampled(lambda pixels: camera.project(pinhole.unproject(pixels)), size)  # noqa: B023
        with ts.on(device):
            assert_allclose(undistort(PHOTO, camera, new), expected, atol=1e-4)


def test_undistort_shows_nothing_where_the_distortion_folds_back():
    found = undistort(np.ones((91, 127), np.float32), Camera("SIMPLE_RADIAL", 127, 91, [40, 63, 45, -0.3]))
    assert (found[45, 63], found[45, 0], found[0, 0]) == (1, 0, 0)


def test_resize_keeps_the_channels_last():
    expected = ts.resize(PHOTO.transpose(2, 0, 1), (40, 50), antialias=True)
    assert_allclose(resize(PHOTO, (40, 50)), expected.transpose(1, 2, 0), atol=1e-6)
    assert_allclose(resize(PHOTO[..., 0], (40, 50)), expected[0], atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: warp(PHOTO, np.eye(4)), r"homography must be \(3, 3\)"),
        (lambda: warp(PHOTO, np.ones((3, 3))), "finite and invertible"),
        (lambda: warp(PHOTO.transpose(2, 0, 1), np.eye(3)), "looks channels-first"),
        (lambda: warp(PHOTO, np.eye(3), padding_mode="wrap"), "warp: padding_mode must be"),
        (lambda: resize(PHOTO, (0, 5)), r"size must be two positive integers, \(height, width\)"),
        (lambda: resize(PHOTO[None], (5, 5)), "expected one image"),
        (
            lambda: undistort(PHOTO, Camera("SIMPLE_PINHOLE", 91, 127, [9, 9, 9])),
            "camera is 91 wide and 127 high",
        ),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("dtype", ["int32", "bool"])
def test_labels_and_masks_are_told_to_use_nearest(dtype):
    with pytest.raises(TypeError, match=f'warp: .* {dtype} needs mode="nearest"'):
        warp(PHOTO.astype(dtype), np.eye(3))


def test_the_homography_s_gradient_agrees_with_differences(device):
    y, x = np.indices((30, 40), np.float32)
    image = ts.asarray(x * y / 100 + x / 7 - y / 3, device=device)  # bilinear, so sampling it has no kinks
    matrix = np.array([[1.1, 0.2, -9], [-0.1, 0.9, -4], [4e-3, -2e-3, 1]])

    def exact(matrix):
        x, y = mapped(np.linalg.inv(matrix), np.indices((9, 12))[::-1].reshape(2, -1).T.astype(float)).T
        return ((x * y / 100 + x / 7 - y / 3) ** 2).sum()

    slope = ts.grad(lambda matrix: (warp(image, matrix, (9, 12)) ** 2).sum())
    expected = [
        (exact(matrix + step) - exact(matrix - step)) / 2e-7 for step in 1e-7 * np.eye(9).reshape(9, 3, 3)
    ]
    assert_allclose(np.asarray(slope(ts.asarray(matrix, "float32", device))).ravel(), expected, 2e-3)
    horizon = ts.asarray([[1, 0, 0], [0, 1, 0], [0.25, 0, 1]], "float32", device)  # column 4 has no source
    assert np.isfinite(np.asarray(slope(horizon))).all()


def test_the_image_s_gradient_is_the_transpose():
    camera = Camera("SIMPLE_RADIAL", 127, 91, [90, 60, 47, -0.1])
    for move in lambda x: warp(x, HOMOGRAPHY), lambda x: undistort(x, camera), lambda x: resize(x, (40, 50)):
        weights = move(PHOTO[::-1])
        found = ts.grad(lambda x: (move(x) * weights).sum())(PHOTO)  # noqa: B023
        assert_allclose((found * PHOTO**2).sum(), (move(PHOTO**2) * weights).sum(), 1e-4)
