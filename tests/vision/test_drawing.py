import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensight as ts
from tensight.vision.drawing import draw_matches

BLACK = np.zeros((60, 80), dtype=np.uint8)
NO_POINTS = np.empty((0, 2))


def colourfulness(picture):
    """Zero on grey images and on the paper around them, so it shows the marks alone."""
    spread = np.ptp(np.asarray(picture), axis=2)
    return np.where(spread > 8, spread, 0)


def centres_in_each_half(weights):
    centres = []
    for half in np.array_split(weights, 2, axis=1):
        centres.append([np.average(axis, weights=half) for axis in np.indices(half.shape)])
    return centres


def test_dots_land_on_their_pixels_in_images_of_unequal_size():
    small, large = BLACK.copy(), np.zeros((240, 320), dtype=np.uint8)
    small[20, 30] = large[150, 90] = 255
    spots = np.asarray(draw_matches(small, large, NO_POINTS, NO_POINTS))[:-32, :, 0]
    dots = colourfulness(draw_matches(small, large, [[30, 20]], [[90, 150]], max_lines=0))
    assert_allclose(centres_in_each_half(dots), centres_in_each_half(spots * (spots > 40)), atol=0.75)


def test_a_line_is_unbroken_and_anti_aliased():
    marks = colourfulness(draw_matches(BLACK, BLACK, [[10, 10]], [[70, 50]]))[:, 300:1600]
    assert marks.any(axis=0).all()
    assert len(np.unique(marks)) > 5


@pytest.mark.parametrize(("good", "channel"), [(True, 1), (False, 0)])
def test_good_matches_are_green_and_bad_ones_red(good, channel):
    picture = draw_matches(BLACK, BLACK, [[10, 10]], [[70, 50]], good=[good])
    assert np.asarray(picture)[colourfulness(picture) > 0].mean(axis=0).argmax() == channel


def test_good_and_bad_matches_differ_in_shape_too():
    dot, cross = (
        colourfulness(draw_matches(BLACK, BLACK, [[10, 10]], [[70, 50]], good=[good], max_lines=0)) > 100
        for good in (True, False)
    )
    assert (dot ^ cross).sum() > dot.sum() / 2


def test_thousands_of_matches_leave_the_images_visible():
    points = np.random.default_rng(0).uniform(0, (79, 59), (10_000, 2))
    assert np.mean(colourfulness(draw_matches(BLACK, BLACK, points, points)) > 0) < 0.4


@pytest.mark.parametrize("shape", [(1, 1), (2, 9000), (9000, 2), (3000, 4000)])
def test_the_picture_is_screen_sized_whatever_the_images(shape):
    picture = draw_matches(np.zeros(shape, dtype=np.uint8), BLACK, [[0, 0]], [[0, 0]])
    assert picture.mode == "RGB"
    assert 900 < picture.width < 2000
    assert 700 < picture.height < 900


def test_every_depth_and_a_device_array_look_the_same():
    grey = np.random.default_rng(0).integers(0, 256, BLACK.shape, dtype=np.uint8)
    expected = draw_matches(grey, BLACK, NO_POINTS, NO_POINTS)
    for image in (grey * np.uint16(257), grey / 255, ts.asarray(grey[..., None], device="cpu")):
        assert_array_equal(draw_matches(image, BLACK, NO_POINTS, NO_POINTS), expected)


@pytest.mark.parametrize(
    ("points1", "options", "message"),
    [
        (NO_POINTS, {}, r"\(1, 2\) and \(0, 2\)"),
        ([[np.nan, 0]], {}, "finite"),
        ([[0, 0]], {"good": [True, False]}, "good must have shape"),
        ([[0, 0]], {"max_lines": -1}, "max_lines"),
    ],
)
def test_bad_arguments_are_named(points1, options, message):
    with pytest.raises(ValueError, match=message):
        draw_matches(BLACK, BLACK, [[0, 0]], points1, **options)
