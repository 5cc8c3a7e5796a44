"""Matches of which many share one point, as a matcher without a mutual check gives them."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensight as ts
from benchmarks.ops.geometry_scenes import scene

FIND = {"homography": ts.vision.find_homography, "fundamental": ts.vision.find_fundamental}
both = pytest.mark.parametrize("geometry", FIND)


def with_repeats(geometry, seed, image, times=1, jitter=0.0):
    """Of each 100 matches 25 are right, 40 share a point in one image and 35 are random. Also which are right."""
    rng, made = np.random.default_rng(seed), scene(geometry, 25 * times, 1.0, seed, noise=0.2)
    wrong = [rng.uniform(each.min(0), each.max(0), (75 * times, 2)) for each in made[:2]]
    wrong[image][: 40 * times] = wrong[image][0] + jitter * rng.normal(size=(40 * times, 2))
    order = rng.permutation(100 * times) if seed % 2 else np.arange(100 * times)
    points = [np.concatenate(parts)[order].astype(np.float32) for parts in zip(made[:2], wrong, strict=True)]
    return *points, order < 25 * times


@both
@pytest.mark.parametrize("image", [0, 1])
@pytest.mark.parametrize(("times", "jitter"), [(1, 0.0), (1, 0.3), (10, 0.0)])
def test_many_matches_of_one_point_do_not_hide_the_model(geometry, image, times, jitter, device):
    for seed in range(10 if times == 1 else 2):
        *points, right = with_repeats(geometry, seed, image, times, jitter)
        with ts.on(device):
            model, inliers = FIND[geometry](*points, seed=seed)
        assert model is not None, seed
        assert inliers[right].mean() > 0.85, seed
        assert inliers[~right].mean() < 0.1, seed


@both
def test_a_batch_with_repeats_has_the_bits_of_its_single_pairs(geometry, device):
    pairs = [with_repeats(geometry, seed, seed % 2)[:2] for seed in range(3)]
    padded = np.pad(np.stack(pairs, 1), [(0, 0), (0, 0), (0, 50), (0, 0)], "edge")
    with ts.on(device):
        found = ts.vision.find_geometry_padded(*padded, [100] * 3, geometry=geometry)
        for number, points in enumerate(pairs):
            model, inliers = FIND[geometry](*points)
            assert_array_equal(found.models[number], model)
            assert_array_equal(found.inliers[number, :100], inliers)


@both
@pytest.mark.parametrize("image", [0, 1])
def test_repeats_among_random_matches_give_no_model(geometry, image, device):
    for seed in range(4):
        *points, right = with_repeats(geometry, seed, image, 1 + seed)
        with ts.on(device):
            assert FIND[geometry](*(each[~right] for each in points)).model is None
