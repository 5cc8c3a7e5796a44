import numpy as np
import pytest
from PIL import Image
from skimage import data

import tensight as ts
from tensight.backends import get_device
from tensight.vision.sift import pipeline

PHOTO = data.camera()[40:290, 130:431]


def extract(image, device, **options):
    return ts.vision.Features(*map(np.asarray, ts.vision.extract(image, device=device, **options)))


def twins(first, second):
    """The share of one set of features that the other has too, descriptors and all."""
    distances, indices = ts.nearest(first.descriptors, second.descriptors)
    apart = np.linalg.norm(first.keypoints - second.keypoints[indices[:, 0]], axis=1)
    return ((distances[:, 0] < 0.05) & (apart < 0.02)).mean()


def assert_same(first, second):
    for one, other in zip(first, second, strict=True):
        np.testing.assert_array_equal(one, other)


@pytest.mark.sweep("webgpu", keep=lambda sigma: sigma == 3.3)
@pytest.mark.parametrize("sigma", [2, 3.3, 7, 15])
@pytest.mark.parametrize("centre", [(80, 70), (80.5, 70.5), (77.3, 73.8)])
def test_a_blob_is_found_where_it_is_and_at_its_size(device, centre, sigma):
    y, x = np.mgrid[:150, :161]
    image = 0.8 - 0.6 * np.exp(-((x - centre[0]) ** 2 + (y - centre[1]) ** 2) / (2 * sigma**2))
    found = extract(image, device)
    assert len(np.unique(found.keypoints, axis=0)) == 1
    np.testing.assert_allclose(found.keypoints[0], centre, atol=0.02 * sigma)
    # The difference of two Gaussians peaks between their scales, and a keypoint is given the smaller.
    np.testing.assert_allclose(found.scales, sigma / 2 ** (1 / 6), rtol=0.04)


def test_features_are_well_formed_and_none_is_repeated(device):
    found = extract(PHOTO, device)
    count = len(found.scores)
    assert count > 300
    assert [field.shape for field in found] == [(count, 2), (count,), (count, 128), (count,), (count,)]
    assert all(field.dtype == np.float32 for field in found)
    np.testing.assert_allclose(np.linalg.norm(found.descriptors, axis=1), 1, atol=1e-5)
    assert ((found.keypoints >= 0) & (found.keypoints <= (300, 249))).all()
    assert ((found.angles >= 0) & (found.angles <= np.float32(2 * np.pi))).all()
    assert len(np.unique(found.descriptors, axis=0)) == count


def test_a_quarter_turn_moves_keypoints_and_angles_with_no_bias(device):
    upright, turned = extract(PHOTO, device), extract(np.rot90(PHOTO, -1), device)
    first, second = ts.match(upright.descriptors, turned.descriptors, ratio=0.7, mutual=True).indices.T
    assert len(first) > 0.8 * len(upright.scores)
    x, y = upright.keypoints[first].T
    error = turned.keypoints[second] - np.stack([len(PHOTO) - 1 - y, x], 1)
    assert abs(np.median(error, axis=0)).max() < 0.01
    assert np.median((turned.angles[second] - upright.angles[first]) % (2 * np.pi)) == pytest.approx(
        np.pi / 2, abs=0.01
    )


def test_halving_a_photo_halves_its_keypoints_with_no_bias(device):
    photo = data.camera()
    found = ts.vision.match_images(photo, np.asarray(Image.fromarray(photo).reduce(2)), device=device)
    assert len(found.points0) > 100
    assert abs(np.median((found.points0 + 0.5) / 2 - 0.5 - found.points1, axis=0)).max() < 0.03


def test_every_run_gives_the_same_bits(device):
    first = extract(PHOTO, device)
    for _ in range(3):
        extract(255 - PHOTO, device)  # leaves other values in the scratch memory
        assert_same(extract(PHOTO, device), first)


def test_every_device_finds_the_same_features(every_path):
    found, expected = extract(PHOTO, every_path), extract(PHOTO, "cpu")
    assert min(twins(found, expected), twins(expected, found)) > 0.98


def test_max_keypoints_keeps_the_strongest(device):
    everything = extract(PHOTO, device)
    for wanted in (1, 100, 10**12):
        rows = np.sort(np.argsort(-everything.scores, kind="stable")[:wanted])
        found = extract(PHOTO, device, max_keypoints=wanted)
        np.testing.assert_array_equal(found.keypoints, everything.keypoints[rows])
        np.testing.assert_allclose(found.descriptors, everything.descriptors[rows], atol=1e-3)


def test_a_mask_keeps_exactly_the_keypoints_on_it(device):
    mask = np.random.default_rng(0).random(PHOTO.shape) < 0.5
    everything = extract(PHOTO, device)
    column, row = np.rint(everything.keypoints).astype(int).T
    np.testing.assert_allclose(
        extract(PHOTO, device, mask=mask).keypoints, everything.keypoints[mask[row, column]], atol=1e-3
    )
    assert len(extract(PHOTO, device, mask=mask, max_keypoints=50).scores) == 50


def test_every_form_of_an_image_gives_the_same_features(device):
    expected = extract(PHOTO, device)
    colour = np.repeat(PHOTO[..., None], 3, 2)
    opaque = np.dstack([colour, np.full_like(PHOTO, 255)])
    flipped_twice = ts.asarray(PHOTO[::-1, ::-1].copy(), device=device)[::-1, ::-1]
    for image in (
        PHOTO / 255,
        PHOTO.astype(np.uint16) * 257,
        colour,
        ts.asarray(opaque, device=device),
        flipped_twice,
    ):
        assert twins(expected, extract(image, device)) > 0.98


def test_a_new_size_compiles_nothing(device):
    extract(PHOTO, device)
    compiled = len(get_device(device)._compiled)
    for height, width in [(97, 301), (250, 64), (33, 35), (201, 199)]:
        extract(PHOTO[:height, :width], device)
    assert len(get_device(device)._compiled) == compiled


@pytest.mark.parametrize("wanted", [None, 200])
def test_tiles_give_the_features_of_the_whole(device, monkeypatch, wanted):
    whole = extract(PHOTO, device, max_keypoints=wanted)
    monkeypatch.setitem(pipeline.PYRAMID_BYTES, device, 3 << 20)
    assert len(pipeline.batches(301, 250, 3 << 20)) > 10
    tiled = extract(PHOTO, device, max_keypoints=wanted)
    assert abs(len(tiled.scores) - len(whole.scores)) <= 1
    assert twins(tiled, whole) > 0.99


def test_overflowing_a_capacity_loses_nothing(device, monkeypatch):
    expected = extract(PHOTO, device)
    monkeypatch.setattr(pipeline, "PIXELS_PER_EXTREMUM", 10**9)
    monkeypatch.setattr(pipeline, "PIXELS_PER_FEATURE", 10**9)
    assert len(expected.scores) > 256
    assert_same(extract(PHOTO, device), expected)


@pytest.mark.exhaustive
def test_the_capacity_for_very_many_features_fits_a_binding(minimal_webgpu):
    expected, image = extract(PHOTO, minimal_webgpu), ts.asarray(PHOTO, device=minimal_webgpu)
    (batch,) = pipeline.batches(301, 250, minimal_webgpu.binding_limit)
    options = {"max_extrema": 1 << 15, "max_features": 1 << 15, "limit": None, "contrast": pipeline.CONTRAST}
    padded, counts = pipeline._sift_batch(image, image, None, None, batch=batch, **options)
    np.testing.assert_allclose(np.asarray(padded.descriptors[: counts[-1]]), expected.descriptors, atol=1e-3)


@pytest.mark.slow_in_software
def test_what_is_found_does_not_depend_on_gain_or_offset(device):
    expected = extract(PHOTO, device)
    for changed in (PHOTO.astype(np.uint16) * 16, PHOTO.astype(np.uint16) * 4 + 29_000):
        gaps = np.linalg.norm(expected.keypoints[:, None] - extract(changed, device).keypoints, axis=2)
        assert min((gaps.min(axis=axis) < 0.05).mean() for axis in (0, 1)) > 0.97


def test_a_photo_at_a_tenth_of_its_brightness_keeps_its_inliers():
    left, right, _ = data.stereo_motorcycle()
    bright, dark = (
        ts.vision.match_images(left, np.uint8(np.rint(right * gain)), device="cpu").inliers.sum()
        for gain in (1.0, 0.1)
    )
    assert dark > 0.9 * bright


def test_neither_a_timestamp_nor_masked_pixels_set_the_threshold(device):
    dark, stamped, half = (PHOTO // 8 for _ in range(3))
    stamped[240:, :90:2], half[:, 150:] = 255, 255
    mask = np.indices(PHOTO.shape)[1] < 150

    def count(image, **options):
        return (extract(image, device, **options).keypoints < [130, 220]).all(axis=1).sum()

    assert count(stamped) == pytest.approx(count(dark), rel=0.05)
    assert count(half, mask=mask) == pytest.approx(count(dark, mask=mask), rel=0.05)


def test_contrast_is_a_share_of_the_image_s_standard_deviation():
    for contrast in 0.02, 0.1:
        weakest = extract(PHOTO, "cpu", contrast=contrast).scores.min()
        assert weakest == pytest.approx(contrast * PHOTO.std() / 255, rel=0.05)
    with pytest.raises(ValueError, match="contrast must be"):
        extract(PHOTO, "cpu", contrast=-1)


@pytest.mark.parametrize("shape", [(1, 1), (3, 500), (7, 7), (100, 100)])
def test_blank_and_tiny_images_have_no_features(device, shape):
    found = extract(np.full(shape, 77, np.uint8), device)
    assert (found.keypoints.shape, found.descriptors.shape) == ((0, 2), (0, 128))


def test_a_thin_image_and_noise_are_handled(device):
    noise = np.random.default_rng(0).integers(0, 256, (12, 700), np.uint8)
    found = extract(noise, device)
    assert len(found.scores) > 0
    assert np.isfinite(found.descriptors).all()


@pytest.mark.exhaustive
def test_a_photo_larger_than_a_binding_s_pyramid(minimal_webgpu):
    photo = np.asarray(Image.fromarray(data.gravel()).resize((1400, 1024)))
    assert len(pipeline.batches(1400, 1024, minimal_webgpu.binding_limit)) > 1
    assert twins(extract(photo, minimal_webgpu, max_keypoints=999), extract(photo, "cpu")) > 0.98


@pytest.mark.parametrize(
    ("options", "message"),
    [({"extractor": "orb"}, "'orb'"), ({"weights": "x"}, "no weights"), ({"max_keypoints": 0}, "positive")],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=f"extract: .*{message}"):
        ts.vision.extract(PHOTO, **options)


@pytest.mark.exhaustive
def test_matches_on_photos_with_known_homographies(device, shared_data):
    if get_device(device).software:
        pytest.skip("30 photos take minutes on a software adapter; its features are compared with the CPU's")
    correct = total = 0
    for scene in sorted((shared_data / "homography").iterdir()):
        first = ts.vision.extract(scene / "img1.png", device=device)
        for number in range(2, 7):
            found = ts.vision.match_features(
                first, ts.vision.extract(scene / f"img{number}.png", device=device)
            )
            mapped = (
                np.c_[found.points0, np.ones(len(found.points0))] @ np.loadtxt(scene / f"H1to{number}p").T
            )
            correct += (np.linalg.norm(mapped[:, :2] / mapped[:, 2:] - found.points1, axis=1) < 3).sum()
            total += len(found.points0)
    assert correct / 25 >= 1000
    assert correct / total >= 0.9
