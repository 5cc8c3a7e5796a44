"""A user's function as an extractor, which shows suppression, selection and sampling on known maps."""

import numpy as np
import pytest
from scipy import ndimage

import tensight as ts
from tensight.vision import DenseExtractor

SHAPE = (45, 70)
IMAGE = np.zeros(SHAPE, np.uint8)
SCORES = np.random.default_rng(0).random(SHAPE, np.float32) - 0.2
DESCRIPTORS = np.random.default_rng(1).standard_normal((37, 9, 10), np.float32)


def maps(image):
    return SCORES, DESCRIPTORS


def extract(*args, **options):
    return ts.vision.Features(*map(np.asarray, ts.vision.extract(*args, **options)))


def peaks(radius, threshold, border):
    def widest(values):
        return ndimage.maximum_filter(values, 2 * radius + 1, mode="nearest")

    kept = widest(SCORES) == SCORES
    for _ in range(2):
        near = widest(kept)
        left = np.where(near, 0, SCORES)
        kept |= (left == widest(left)) & ~near
    points = np.argwhere(kept & (threshold < SCORES))
    return points[((points >= border) & (points < np.array(SHAPE) - border)).all(axis=1)].T


@pytest.mark.parametrize("rules", [None, {"radius": 1, "threshold": 0.3, "border": 0}])
def test_features_agree_with_scipy(device, rules):
    found = extract(IMAGE, maps if rules is None else DenseExtractor(maps, **rules), device=device)
    y, x = peaks(**rules or {"radius": 4, "threshold": 0, "border": 4})
    np.testing.assert_array_equal(found.keypoints, np.stack([x, y], axis=1))
    np.testing.assert_array_equal(found.scores, SCORES[y, x])
    unit, at = DESCRIPTORS / np.linalg.norm(DESCRIPTORS, axis=0), [(y + 0.5) / 5 - 0.5, (x + 0.5) / 7 - 0.5]
    expected = np.array([ndimage.map_coordinates(plane, at, order=1, mode="nearest") for plane in unit])
    np.testing.assert_allclose(found.descriptors, (expected / np.linalg.norm(expected, axis=0)).T, atol=1e-5)


@pytest.mark.parametrize("wanted", [1, 7, 200, 10**6])
def test_the_limit_applies_after_the_mask(device, wanted):
    mask = np.indices(SHAPE)[1] > 30
    y, x = peaks(4, 0, 4)
    scores = SCORES[y, x][mask[y, x]]
    found = extract(IMAGE, maps, mask=mask, max_keypoints=wanted, device=device)
    np.testing.assert_array_equal(found.scores, scores[np.sort(np.argsort(-scores)[:wanted])])


@pytest.mark.parametrize(("channels", "dtype"), [(1, np.uint16), (3, np.uint8), (4, np.float32)])
def test_the_function_gets_rgb_planes(device, channels, dtype):
    white = 1 if dtype is np.float32 else np.iinfo(dtype).max
    image, seen = (np.random.default_rng(0).random((*SHAPE, channels)) * white).astype(dtype), []

    def function(planes):
        seen.append(np.asarray(planes))
        return planes[:1] * 0, planes[None]

    assert extract(ts.asarray(image, device=device), function, device=device).descriptors.shape == (0, 3)
    expected = image.transpose(2, 0, 1) / white
    expected = 0.5 + (expected[:3] - 0.5) * expected[3] if channels == 4 else expected
    np.testing.assert_allclose(seen[0], np.broadcast_to(expected, (3, *SHAPE)), atol=1e-6)


@pytest.mark.parametrize(
    ("extractor", "options", "message"),
    [
        (lambda image: SCORES, {}, "a pair"),
        (lambda image: (SCORES.T, DESCRIPTORS), {}, "height and width"),
        (lambda image: (SCORES, SCORES), {}, r"\(C, h, w\)"),
        (maps, {"weights": "x"}, "no weights"),
        (3, {}, "a name or a function"),
    ],
)
def test_mistakes_are_explained(extractor, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        extract(IMAGE, extractor, device="cpu", **options)


@pytest.mark.parametrize(("name", "value"), [("radius", 17), ("threshold", -1), ("border", 0.5)])
def test_rules_are_checked(name, value):
    with pytest.raises(ValueError, match=name):
        DenseExtractor(maps, **{name: value})
